/* Containers' limits, mounts and the page cache. */
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "os/file.h"
#include "os/posix/cgroup.h"
#include "support/support.h"

static void put(const char *name, const char *text) {
    char folder[256];
    text_print(folder, sizeof folder, "%.*s", (int)(strrchr(name, '/') - name), name);
    assert_int_equal(os_folder_make(scratch_path(folder), 0700), 0);
    scratch_file(name, text, strlen(text));
}

static const char MACHINE[] = "MemTotal: 67108864 kB\nMemFree: 1 kB\nMemAvailable: 33554432 kB\n";

static void test_the_tightest_of_nested_groups_sets_the_limits(void **state) {
    (void)state;
    put("v2/proc/meminfo", MACHINE);
    put("v2/proc/self/cgroup", "0::/pod/app\n");
    put("v2/sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
    put("v2/sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
    put("v2/sys/fs/cgroup/pod/app/memory.max", "max\n");
    put("v2/sys/fs/cgroup/pod/memory.max", "8000\n");
    put("v2/sys/fs/cgroup/pod/memory.current", "7000\n");
    put("v2/sys/fs/cgroup/pod/memory.stat", "anon 2000\ninactive_file 4000\nactive_file 1000\n");
    const os_ram ram = cgroup_ram(scratch_path("v2"));
    assert_true(cgroup_processors(scratch_path("v2")) == 2.5);
    assert_true(ram.limited && ram.total == 8000 && ram.available == 6000);
}

static void test_a_version_1_container_finds_its_group_at_the_top(void **state) {
    (void)state;
    put("v1/proc/meminfo", MACHINE);
    put("v1/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n0::/\n");
    put("v1/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
    put("v1/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    put("v1/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    const os_ram ram = cgroup_ram(scratch_path("v1"));
    assert_true(cgroup_processors(scratch_path("v1")) == 2);
    assert_true(!ram.limited && ram.total == 64 * GIB && ram.available == 32 * GIB);
}

static void test_fuse_mounts_are_told_apart(void **state) {
    (void)state;
    assert_int_equal(os_fuse_kind("fuse.gcsfuse", "models"), OS_MOUNT_BUCKET);
    assert_int_equal(os_fuse_kind("fuse", "mountpoint-s3"), OS_MOUNT_BUCKET);
    assert_int_equal(os_fuse_kind("fuse.sshfs", "host:/s3fs"), OS_MOUNT_NETWORK);
    assert_int_equal(os_fuse_kind("fuseblk", "/dev/sda2"), OS_MOUNT_DISK);
}

static void test_each_probe_tells_cached_from_cold(void **state) {
    (void)state;
    uint8_t *bytes = noise(16 * MIB, 1);
    os_file file;
    os_mount mount;
    assert_int_equal(os_file_open(scratch_file("probed", bytes, 16 * MIB), &file), 0);
    free(bytes);
    os_file_mount(file, true, &mount);
    if (mount.kind != OS_MOUNT_DISK || mount.layered) skip_because("the scratch folder is not on a plain disk");
    assert_int_equal(os_file_sync(file), 0);
    assert_int_not_equal(os_cache_probe_for(file, &mount), OS_PROBE_NONE);
    for (os_cache_probe probe = os_cache_probe_for(file, &mount); probe <= OS_PROBE_PEEK; probe++) {
        os_file_drop_cached(file, 8 * MIB, 0);
        assert_true(os_file_cached(file, probe, 5, 4 * MIB) == 1);
        assert_true(os_file_cached(file, probe, 12 * MIB, 4 * MIB) <= (probe == OS_PROBE_PEEK ? 0.5 : 0));
    }
    os_file_close(file);
}

/* open(2): a fork during a direct read into private pages that the child inherits can corrupt them. */
static void test_a_forked_child_shares_no_buffer_that_direct_io_may_use(void **state) {
    (void)state;
    tl_error error;
    for (int for_dma = 0; for_dma < 2; for_dma++) {
        void *pages;
        assert_ok(os_pages_allocate(MIB, for_dma, &pages, &error));
        const pid_t child = fork();
        if (child == 0) _exit(msync(pages, MIB, MS_ASYNC) == 0);
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        os_pages_free(pages, MIB);
        assert_int_equal(status, 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_tightest_of_nested_groups_sets_the_limits),
        cmocka_unit_test(test_a_version_1_container_finds_its_group_at_the_top),
        cmocka_unit_test(test_fuse_mounts_are_told_apart),
        cmocka_unit_test(test_each_probe_tells_cached_from_cold),
        cmocka_unit_test(test_a_forked_child_shares_no_buffer_that_direct_io_may_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
