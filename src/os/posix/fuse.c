#include <string.h>

#include "base/arithmetic.h"
#include "os/file.h"

os_mount_kind os_fuse_kind(const char *type, const char *source) {
    static const char *const buckets[] = {"gcsfuse", "s3fs",     "goofys", "geesefs", "mountpoint-s3",
                                          "rclone",  "blobfuse", "ossfs",  "cosfs",   "hf-mount"};
    for (size_t i = 0; i < COUNT_OF(buckets); i++)
        if (strstr(type, buckets[i]) || text_starts_with(source, buckets[i])) return OS_MOUNT_BUCKET;
    return text_starts_with(type, "fuseblk") || strstr(type, "overlayfs") ? OS_MOUNT_DISK : OS_MOUNT_NETWORK;
}
