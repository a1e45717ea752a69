#include "support/gds_machine.h"

#include <stdio.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "os/file.h"
#include "support/support.h"

typedef struct text {
    char text[1024];
} text;

static text with_device(const char *prefix, const char *pattern) {
    struct stat folder;
    assert_int_equal(stat(scratch_path(""), &folder), 0);
    const char *mark = strstr(pattern, "MAJ:MIN");
    text result;
    if (mark)
        text_print(result.text, sizeof result.text, "%s%.*s%u:%u%s", prefix, (int)(mark - pattern), pattern,
                   major(folder.st_dev), minor(folder.st_dev), mark + strlen("MAJ:MIN"));
    else
        text_print(result.text, sizeof result.text, "%s%s", prefix, pattern);
    return result;
}

static text place(const char *path) {
    const text whole = with_device(getenv("TENSORLIFT_TEST_GDS_ROOT"), path);
    text folder = whole;
    *strrchr(folder.text, '/') = '\0';
    assert_int_equal(os_folder_make(folder.text, 0700), 0);
    return whole;
}

void gds_machine_write(const char *path, const char *contents) {
    FILE *file = fopen(place(path).text, "w");
    assert_non_null(file);
    fputs(with_device("", contents).text, file);
    assert_int_equal(fclose(file), 0);
}

void gds_machine_link(const char *path, const char *folder) {
    assert_int_equal(os_folder_make(place(folder).text, 0700), 0);
    unlink(place(path).text);
    assert_int_equal(symlink(place(folder).text, place(path).text), 0);
}

void gds_machine_remove(const char *path) {
    assert_int_equal(remove(place(path).text), 0);
}

void gds_machine_make(void) {
    static unsigned made;
    char name[32];
    text_print(name, sizeof name, "machine-%u", made++);
    setenv("TENSORLIFT_TEST_GDS_ROOT", scratch_path(name), 1);
    unsetenv("CUFILE_ENV_PATH_JSON");
    unsetenv("CUFILE_FORCE_COMPAT_MODE");
    unsetenv("CUFILE_USE_PCIP2PDMA");
    gds_machine_write("/proc/sys/kernel/osrelease", "6.8.0-51-generic\n");
    gds_machine_write("/proc/modules", "nvidia 104071168 0 - Live\n");
    gds_machine_write("/proc/driver/nvidia/params", "RegistryDwords: \"\"\n");
    gds_machine_write("/proc/driver/nvidia-fs/version", "2.26\n");
    gds_machine_write("/dev/nvidia-fs0", "");
    gds_machine_write("/proc/self/mountinfo",
                      "25 1 4095:9 / /proc rw - proc proc rw\n"
                      "29 1 MAJ:MIN / / rw,relatime shared:1 - ext4 /dev/nvme0n1p2 rw,data=ordered\n");
    gds_machine_link("/sys/dev/block/MAJ:MIN", "/sys/devices/pci0000:00/0000:00:1d.0/nvme/nvme0/nvme0n1/nvme0n1p2");
    gds_machine_write("/run/udev/data/bMAJ:MIN", "E:ID_FS_TYPE=ext4\n");
}
