/* Which file system a file is on. POSIX has no way to ask, so elsewhere than on macOS each counts as a disk. */
#include "os/file.h"

#ifdef __APPLE__
#include <string.h>
#include <sys/mount.h>

static void describe(os_file file, os_mount *mount) {
    struct statfs found;
    if (fstatfs(file, &found) != 0) return;
    text_print(mount->type, sizeof mount->type, "%s", found.f_fstypename);
    text_print(mount->point, sizeof mount->point, "%s", found.f_mntonname);
    text_print(mount->source, sizeof mount->source, "%s", found.f_mntfromname);
    mount->lasting_inodes = strcmp(mount->type, "apfs") == 0 || strcmp(mount->type, "nfs") == 0;
    if (strstr(mount->type, "fuse"))
        mount->kind = os_fuse_kind(mount->type, mount->source);
    else if (!(found.f_flags & MNT_LOCAL))
        mount->kind = OS_MOUNT_NETWORK;
}
#else
static void describe(os_file file, os_mount *mount) {
    (void)file, (void)mount;
}
#endif

void os_file_mount(os_file file, bool in_full, os_mount *mount) {
    (void)in_full;
    *mount = (os_mount){.kind = OS_MOUNT_DISK, .type = "an unknown file system"};
    describe(file, mount);
}
