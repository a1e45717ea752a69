/* Which file system a file is on. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/checksum.h"
#include "os/mounts.h"
#include "os/posix/variant.h"

#define FUSE_MAGIC 0x65735546
#define OVERLAY_MAGIC 0x794C7630

static const struct {
    uint32_t magic;
    os_mount_kind kind;
    const char *type;
    bool lasting_inodes, large_folios;
} file_systems[] = {
    {0x0000EF53, OS_MOUNT_DISK, "ext4", true, true},        {0x58465342, OS_MOUNT_DISK, "xfs", true, true},
    {0x9123683E, OS_MOUNT_DISK, "btrfs", true, true},       {0x2FC12FC1, OS_MOUNT_DISK, "zfs", true, false},
    {OVERLAY_MAGIC, OS_MOUNT_DISK, "overlay", false, true}, {0x01021994, OS_MOUNT_RAM, "tmpfs", false, false},
    {0x858458F6, OS_MOUNT_RAM, "ramfs", false, false},      {0x00006969, OS_MOUNT_NETWORK, "nfs", true, false},
    {0xFF534D42, OS_MOUNT_NETWORK, "cifs", false, false},   {0xFE534D42, OS_MOUNT_NETWORK, "smb3", false, false},
    {0x00C36400, OS_MOUNT_NETWORK, "ceph", true, false},    {0x01021997, OS_MOUNT_NETWORK, "9p", false, false},
    {0x0BD00BD0, OS_MOUNT_NETWORK, "lustre", true, false},  {0x47504653, OS_MOUNT_NETWORK, "gpfs", true, false},
    {0x19830326, OS_MOUNT_NETWORK, "beegfs", true, false},  {0x18031977, OS_MOUNT_NETWORK, "wekafs", true, false},
    {0x5346414F, OS_MOUNT_NETWORK, "afs", false, false},    {FUSE_MAGIC, OS_MOUNT_NETWORK, "fuse", false, false},
};

/* Copies the field that `skip` spaces lead to, undoing escapes such as \040. */
static void copy_field(char *out, size_t capacity, const char *line, unsigned skip) {
    for (; *line && skip; line++) skip -= *line == ' ';
    size_t length = 0;
    while (*line && *line != ' ' && *line != '\n' && length + 1 < capacity) {
        const bool escaped = *line == '\\' && strspn(line + 1, "01234567") >= 3;
        out[length++] = (char)(escaped ? (line[1] - '0') * 64 + (line[2] - '0') * 8 + (line[3] - '0') : *line);
        line += escaped ? 4 : 1;
    }
    out[length] = '\0';
}

/* A line reads "ID PARENT MAJOR:MINOR ROOT POINT OPTIONS... - TYPE SOURCE OPTIONS". */
static int read_mount_table(uint64_t device, os_mount *mount) {
    FILE *table = fopen("/proc/self/mountinfo", "re");
    if (!table) return errno;
    char wanted[32], number[32], *line = NULL;
    size_t capacity = 0;
    text_print(wanted, sizeof wanted, "%u:%u", major(device), minor(device));
    errno = 0;
    while (!mount->point[0] && getline(&line, &capacity, table) > 0) {
        const char *dash = strstr(line, " - ");
        copy_field(number, sizeof number, line, 2);
        if (!dash || strcmp(number, wanted) != 0) continue;
        copy_field(mount->point, sizeof mount->point, line, 4);
        copy_field(mount->type, sizeof mount->type, dash, 2);
        copy_field(mount->source, sizeof mount->source, dash, 3);
    }
    const int cause = mount->point[0] ? 0 : errno;
    free(line);
    (void)fclose(table);
    return cause;
}

uint64_t os_mount_table_checksum(void) {
    FILE *table = fopen("/proc/self/mountinfo", "re");
    if (!table) return 0;
    char line[1024];
    uint64_t sum = 0;
    while (fgets(line, sizeof line, table)) sum = checksum_seeded(line, strlen(line), sum);
    (void)fclose(table);
    return sum;
}

/* By its number; or without one, by the start of the name that the mount table gave, such as "nfs4". */
static void recognise(uint32_t magic, os_mount *mount) {
    for (size_t i = 0; i < COUNT_OF(file_systems); i++) {
        if (magic ? file_systems[i].magic != magic : !text_starts_with(mount->type, file_systems[i].type)) continue;
        mount->kind = file_systems[i].kind;
        mount->lasting_inodes = file_systems[i].lasting_inodes;
        mount->large_folios = file_systems[i].large_folios;
        mount->layered = file_systems[i].magic == OVERLAY_MAGIC;
        if (magic) text_print(mount->type, sizeof mount->type, "%s", file_systems[i].type);
    }
}

void os_file_mount(os_file file, bool in_full, os_mount *mount) {
    struct statfs found;
    const uint32_t magic = fstatfs(file, &found) == 0 ? (uint32_t)found.f_type : 0;
    *mount = (os_mount){.kind = OS_MOUNT_DISK, .type = "unknown"};
    recognise(magic, mount);
    if (!in_full && magic && mount->kind != OS_MOUNT_NETWORK) return;

    os_stat facts = {0};
    if ((mount->error = os_file_stat(file, &facts))) return;
    const int cause = read_mount_table(facts.device, mount);
    if (os_is_system_error(cause)) mount->error = cause; /* else there is no table */
    if (!magic) recognise(0, mount);
    if (text_starts_with(mount->type, "fuse")) mount->kind = os_fuse_kind(mount->type, mount->source);
}

static bool is_local_type(const char *type) {
    static const char *const local[] = {
        "ext2",     "ext3",    "ext4",     "xfs",    "btrfs",    "zfs",     "f2fs",       "bcachefs",  "overlay",
        "squashfs", "erofs",   "vfat",     "exfat",  "ntfs3",    "tmpfs",   "ramfs",      "rootfs",    "devtmpfs",
        "devpts",   "proc",    "sysfs",    "cgroup", "cgroup2",  "mqueue",  "nsfs",       "hugetlbfs", "bpf",
        "debugfs",  "tracefs", "configfs", "pstore", "efivarfs", "fusectl", "securityfs", "selinuxfs", "binfmt_misc"};
    for (size_t i = 0; i < COUNT_OF(local); i++)
        if (strcmp(type, local[i]) == 0) return true;
    return false;
}

static bool list_remote_points(text_list *points) {
    FILE *table = fopen("/proc/self/mountinfo", "re");
    if (!table) return false;
    char type[32], point[PATH_MAX], *line = NULL;
    size_t capacity = 0;
    bool listed = true;
    for (errno = 0; listed && getline(&line, &capacity, table) > 0; errno = 0) {
        const char *dash = strstr(line, " - ");
        copy_field(type, sizeof type, dash ? dash : "", 2);
        copy_field(point, sizeof point, line, 4);
        listed = is_local_type(type) || text_list_add(points, point, NULL) == TL_OK;
    }
    listed &= !errno;
    free(line);
    (void)fclose(table);
    text_list_sort(points);
    return listed;
}

os_file os_mounts_watch(void) {
    os_file table;
    return posix_open("/proc/self/mountinfo", O_RDONLY, 0, &table) ? OS_NO_FILE : table;
}

/* The open table reports each mount and unmount once, as an exceptional condition. */
static bool refresh(os_mounts *self) {
    if (self->table == OS_NO_FILE) return false;
    if (poll(&(struct pollfd){.fd = self->table, .events = POLLPRI}, 1, 0) == 0 && self->current) return true;
    text_list_release(&self->remote);
    self->remote = (text_list){0};
    return self->current = list_remote_points(&self->remote);
}

static bool is_remote_point(const os_mounts *self, const char *path) {
    for (size_t i = 0; i < self->remote.count; i++)
        if (strcasecmp(self->remote.items[i], path) == 0) return true;
    return false;
}

/* Resolves an absolute path as the kernel would, and stops short of any remote mount. `rest` has room for PATH_MAX. */
static bool walks_locally(const os_mounts *self, char *rest) {
    enum { MAX_LINKS = 40 };
    char walked[PATH_MAX], target[PATH_MAX];
    size_t end = 0, links = 0;
    for (const char *name = rest; *(name += strspn(name, "/"));) {
        const size_t length = strcspn(name, "/"), parent = end;
        const char *after = name + length;
        if (length <= 2 && strncmp(name, "..", length) == 0) {
            while (length == 2 && end && walked[--end] != '/') continue;
            name = after;
            continue;
        }
        if ((end += 1 + length) >= PATH_MAX) return false;
        text_print(walked + parent, PATH_MAX - parent, "/%.*s", (int)length, name);
        if (is_remote_point(self, walked)) return false;
        const ssize_t size = readlink(walked, target, sizeof target);
        name = after;
        if (size < 0 && errno == EINVAL) continue; /* it is no link */
        if (size < 0) return errno == ENOENT;
        if (++links > MAX_LINKS || (size_t)size + strlen(after) >= PATH_MAX) return false;
        text_print(target + size, PATH_MAX - (size_t)size, "%s", after);
        text_print(rest, PATH_MAX, "%s", target);
        name = rest;
        end = *rest == '/' ? 0 : parent;
    }
    return true;
}

os_locality os_path_locality(os_mounts *mounts, const char *path) {
    char rest[PATH_MAX];
    *rest = '\0';

    /* This fails in a mount that has been detached, which the table no longer shows. */
    if (!refresh(mounts) || (*path != '/' && !getcwd(rest, sizeof rest))) return OS_MAY_HANG;
    if (!mounts->remote.count) return OS_ALL_LOCAL;
    if (is_remote_point(mounts, "/") || strlen(rest) + 1 + strlen(path) >= PATH_MAX) return OS_MAY_HANG;
    text_append(rest, sizeof rest, "/%s", path);
    return walks_locally(mounts, rest) ? OS_PATH_LOCAL : OS_MAY_HANG;
}
