/* The cache around a source that counts what it is asked for, on a disk whose writes the linker lets this file stall or
 * refuse. tests/system/remote/test_cache.py has the real servers and volumes. */
#include "storage/hub/url.h"
#include "support/support.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "os/sharing.h"
#include "os/system.h"
#include "os/thread.h"
#include "storage/backend.h"
#include "storage/cache/cache.h"
#include "storage/cache/index.h"

#define BLOCK ((uint64_t)CACHE_BLOCK)
#define SIZE (9 * BLOCK + 1234)
#define LARGE (48 * MIB) /* more than the writer's queue holds */

static struct {
    _Atomic uint64_t fetched, run_end;
    atomic_bool source_stalls, source_entered;
} * seen; /* by every process */

static atomic_int writes_left; /* until the fault; 0 for none */
static bool fault_is_a_kill, forgetting;

/* Unless it is 0, this is the clock. It moves only while a reader waits for a disk that has paused. */
static _Atomic double pretended_now, disk_resumes_at;

static bool disk_is_paused(void) {
    return pretended_now < disk_resumes_at;
}

WRAP(double, os_now, void) {
    return pretended_now > 0 ? pretended_now : __real_os_now();
}

WRAP(void, os_wait_until, os_condition *condition, os_mutex *mutex, double deadline) {
    if (disk_is_paused())
        pretended_now = deadline;
    else
        __real_os_wait_until(condition, mutex, pretended_now > 0 ? __real_os_now() + 1 : deadline);
}

WRAP(int, os_file_write, os_file file, const void *buffer, size_t size, uint64_t offset) {
    while (disk_is_paused() && size == BLOCK) os_sleep(0.002);
    if (!writes_left || --writes_left) return __real_os_file_write(file, buffer, size, offset);
    __real_os_file_write(file, buffer, size / 2, offset);
    if (fault_is_a_kill) raise(SIGKILL);
    return ENOSPC;
}

static _Thread_local bool opening; /* a real source has fetched its first block by then */
static tl_error error;
static tl_engine_options settings;
static storage *store;
static const char *folder;
static uint8_t *truth;
static char warning[sizeof error.message];

static tl_status source_read(storage_file *file, storage_io *io, tl_error *unused) {
    (void)file, (void)unused;
    seen->source_entered = true;
    while (seen->source_stalls) os_sleep(0.002);
    os_sleep(0.002);
    memcpy(io->buffer, truth + io->offset, io->size);
    seen->fetched += io->offset || io->run_end > BLOCK || !opening ? io->size : 0;
    seen->run_end = io->run_end;
    io->path = "source";
    return TL_OK;
}

static void source_close(storage_file *file) {
    free(file);
}

static storage_file *open_version(const char *name, const char *identity, uint64_t size) {
    static const storage_ops ops = {.read = source_read, .close = source_close};
    storage_file *source = calloc(1, sizeof *source), *file;
    assert_ok(storage_file_init(source, &ops, name, &error));
    source->identity = identity ? text_copy(identity) : NULL;
    source->size = size;
    source->kind = VOLUME_OBJECT;
    opening = true;
    assert_ok(cached_file_open(store, name, folder, source, source, NULL, &file, &error));
    opening = false;
    return file;
}

static storage_file *open_file(const char *name, uint64_t size) {
    return open_version(name, name, size);
}

/* Reads a range as one run, in windows like the engine's, and aborts on a wrong byte. */
static tl_status read_range(storage_file *file, uint64_t offset, uint64_t end) {
    uint8_t *staging = os_aligned_allocate(STORAGE_MAX_ALIGNMENT, 4 * BLOCK);
    storage_io io = {.offset = offset, .mode = TL_IO_BUFFERED, .run_end = end, .drop_cache = forgetting};
    tl_status status = TL_OK;
    for (; io.offset < end && status == TL_OK; io.offset += io.size) {
        io.buffer = staging + io.offset % file->alignment;
        io.size = smaller(end - io.offset, 4 * BLOCK - io.offset % file->alignment);
        status = storage_read(file, &io, &error);
        if (status == TL_OK && memcmp(io.buffer, truth + io.offset, io.size) != 0) abort();
        if (io.warning) text_print(warning, sizeof warning, "%s", io.warning);
    }
    storage_end_run(file, &io);
    os_aligned_free(staging);
    return status;
}

static void restart(void) {
    if (store) storage_stop(store);
    if (store) storage_destroy(store);
    assert_ok(storage_create(&settings, &store, &error));
}

/* Reads a whole file as a short-lived process would, and returns how many bytes came from its source. */
static uint64_t load_from(storage_file *file) {
    const uint64_t before = seen->fetched;
    *warning = '\0';
    assert_ok(read_range(file, 0, file->size));
    storage_release(file);
    restart();
    return seen->fetched - before;
}

static uint64_t load(const char *name) {
    return load_from(open_file(name, SIZE));
}

/* The path of a file's copy, or of its index. */
static const char *path_of(const char *name, bool index) {
    static char path[1024];
    index_header header;
    char *source = cache_source_name(name);
    index_header_make(&header, source, SIZE);
    char *copy = index_copy_name(&header);
    text_print(path, sizeof path, "%" PRIu64 "/%s/%s", SIZE, copy, name);
    const cache_key key = cache_key_of(path);
    text_print(path, sizeof path, "%s/v1/%s/%s", folder, key.text, index ? CACHE_INDEX_NAME : copy);
    free(copy);
    free(source);
    return path;
}

static void test_a_read_that_drops_the_cache_leaves_none_of_the_copy_in_the_page_cache(void **state) {
    (void)state;
    skip_unless_cache_can_be_watched();
    assert_int_equal(load("unified"), SIZE);
    os_file copy;
    os_mount mount;
    assert_int_equal(os_file_open(path_of("unified", false), &copy), 0);
    os_file_mount(copy, false, &mount);
    if (mount.kind != OS_MOUNT_DISK) skip_because("the scratch folder is not on a disk");
    const os_cache_probe probe = os_cache_probe_for(copy, &mount);
    assert_int_equal(os_file_sync(copy), 0);
    assert_true(os_file_cached(copy, probe, 0, SIZE) > 0.9);
    forgetting = true;
    assert_int_equal(load("unified"), 0);
    forgetting = false;
    assert_true(os_file_cached(copy, probe, 0, SIZE) < 0.1);
    os_file_close(copy);
}

static void overwrite(const char *path, uint64_t offset, const void *bytes, size_t size) {
    os_file file;
    assert_int_equal(os_file_open_shared(path, 0600, &file), 0);
    assert_int_equal(os_file_write(file, bytes, size, offset), 0);
    os_file_close(file);
}

static void flip(const char *path, uint64_t offset) {
    os_file file;
    uint8_t byte = 0;
    size_t done;
    assert_int_equal(os_file_open(path, &file), 0);
    assert_int_equal(os_file_read(file, &byte, 1, offset, &done), 0);
    os_file_close(file);
    overwrite(path, offset, &(uint8_t){byte ^ 0x10}, 1);
}

static tl_cache_listing *list(void) {
    static tl_cache_listing *listing;
    tl_free(listing);
    assert_ok(cache_list_entries(folder, &settings, &listing, &error));
    return listing;
}

static int set_up(void **state) {
    (void)state;
    static unsigned count;
    char name[32];
    text_print(name, sizeof name, "cache-%u", ++count);
    folder = scratch_path(name);
    settings = (tl_engine_options){.timeout = 60};
    seen->fetched = 0;
    seen->source_stalls = seen->source_entered = fault_is_a_kill = false;
    writes_left = 0;
    restart();
    return 0;
}

static void test_the_second_read_fetches_nothing_and_says_so(void **state) {
    (void)state;
    const size_t descriptors = open_descriptors(), threads = running_threads();
    assert_int_equal(load("s3://b/m"), SIZE);
    storage_file *file = open_file("s3://b/m", SIZE);
    assert_true(storage_cached_fraction(file, 0, SIZE) == 1);
    uint8_t byte;
    storage_io io = {.offset = SIZE - 1, .size = 1, .buffer = &byte, .in_place = true};
    assert_ok(storage_read(file, &io, &error));
    assert_string_equal(io.path, "cache");
    assert_int_equal(load_from(file), 0);
    assert_string_equal(warning, "");
    assert_int_equal(open_descriptors(), descriptors);
    assert_in_range(running_threads(), threads, threads + 1); /* one that was joined can still be listed */
}

static void test_another_version_of_the_source_shares_nothing(void **state) {
    (void)state;
    assert_int_equal(load_from(open_version("s3://b/m", "etag 1", SIZE)), SIZE);
    assert_int_equal(load_from(open_version("s3://b/m", "etag 2", SIZE)), SIZE);
    assert_int_equal(load_from(open_version("s3://b/m", NULL, SIZE)), SIZE);
    assert_non_null(strstr(warning, "no ETag"));
    assert_int_equal(list()->count, 2);
}

static void test_a_partial_entry_is_resumed_and_runs_stop_at_what_it_has(void **state) {
    (void)state;
    storage_file *file = open_file("s3://b/m", SIZE);
    assert_ok(read_range(file, 6 * BLOCK + 5, 7 * BLOCK + 5));
    assert_ok(read_range(file, 7 * BLOCK + 5, 7 * BLOCK + 9)); /* from the queue, or the copy */
    storage_release(file);
    restart();
    assert_int_equal(seen->fetched, 2 * BLOCK);
    assert_int_equal(list()->entries[0]->bytes, 2 * BLOCK);

    file = open_file("s3://b/m", SIZE);
    assert_ok(read_range(file, 0, 8 * BLOCK));
    assert_int_equal(seen->run_end, 6 * BLOCK);
    load_from(file);
    assert_int_equal(seen->fetched, SIZE);
}

static void test_reads_in_place_touch_only_their_range_and_never_fetch(void **state) {
    (void)state;
    const uint64_t edges[] = {0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK, 9 * BLOCK, SIZE - 1, SIZE};
    for (int pass = 0; pass < 2; pass++, load("s3://b/m")) {
        storage_file *file = open_file("s3://b/m", SIZE);
        for (size_t from = 0; from < COUNT_OF(edges); from++) {
            for (size_t to = from + 1; to < COUNT_OF(edges); to++) {
                storage_io io = {.offset = edges[from], .size = edges[to] - edges[from], .in_place = true};
                uint8_t *guarded = calloc(io.size + 2, 1);
                io.buffer = guarded + 1;
                assert_int_equal(storage_read(file, &io, &error), pass ? TL_OK : TL_ERROR_UNSUPPORTED);
                assert_true(!pass || memcmp(io.buffer, truth + io.offset, io.size) == 0);
                assert_int_equal(guarded[0] | guarded[io.size + 1], 0);
                free(guarded);
            }
        }
        storage_release(file);
    }
    assert_int_equal(seen->fetched, SIZE);
}

static void test_a_flipped_byte_anywhere_costs_one_block_at_most(void **state) {
    (void)state;
    load("s3://b/m");
    for (uint64_t at = 0; at < index_sum_at(10); at += at < 32 || at >= 4080 ? 1 : 506) {
        flip(path_of("s3://b/m", true), at);
        assert_int_equal(load("s3://b/m"), at < index_sum_at(0) ? 0 : at < index_sum_at(9) ? BLOCK : SIZE % BLOCK);
    }
    for (uint64_t block = 0; block < 9; block++) {
        flip(path_of("s3://b/m", false), block * BLOCK + block * (BLOCK - 1) / 8);
        assert_int_equal(load("s3://b/m"), BLOCK);
        assert_non_null(strstr(warning, "damaged"));
    }
    assert_int_equal(load("s3://b/m"), 0);
    assert_string_equal(list()->entries[0]->source, "s3://b/m");
}

static void test_a_whole_block_with_its_checksum_is_wrong_elsewhere(void **state) {
    (void)state;
    load("s3://b/m");
    load("s3://b/n");
    uint64_t sum;
    size_t done;
    os_file index;
    assert_int_equal(os_file_open(path_of("s3://b/m", true), &index), 0);
    assert_int_equal(os_file_read(index, &sum, sizeof sum, index_sum_at(0), &done), 0);
    os_file_close(index);

    overwrite(path_of("s3://b/m", false), BLOCK, truth, BLOCK);
    overwrite(path_of("s3://b/m", true), index_sum_at(1), &sum, sizeof sum);
    assert_int_equal(load("s3://b/m"), BLOCK);
    overwrite(path_of("s3://b/n", true), index_sum_at(0), &sum, sizeof sum);
    assert_int_equal(load("s3://b/n"), BLOCK);
}

static void test_files_that_are_cut_or_gone_are_fetched_again(void **state) {
    (void)state;
    load("s3://b/m");
    assert_int_equal(truncate(path_of("s3://b/m", false), (off_t)(4 * BLOCK + 7)), 0);
    assert_int_equal(load("s3://b/m"), SIZE - 4 * BLOCK);
    assert_int_equal(truncate(path_of("s3://b/m", true), (off_t)index_sum_at(2) + 3), 0);
    assert_int_equal(load("s3://b/m"), SIZE - 2 * BLOCK);
    for (int index = 0; index < 2; index++) {
        assert_int_equal(remove(path_of("s3://b/m", index)), 0);
        assert_int_equal(load("s3://b/m"), SIZE);
    }
}

static pid_t load_in_child(void) {
    restart();
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child) return child;
    load("s3://b/m");
    _exit(0);
}

static int outcome_of(pid_t child) {
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

static void test_a_kill_or_a_full_disk_in_any_write_costs_a_refetch(void **state) {
    for (int attempt = 0; attempt < 2 * 21; attempt++) {
        set_up(state);
        fault_is_a_kill = attempt % 2;
        writes_left = 1 + attempt / 2;
        const pid_t child = load_in_child();
        writes_left = 0;
        assert_int_equal(outcome_of(child), fault_is_a_kill ? -SIGKILL : 0);
        const uint64_t whole_blocks = attempt / 2 ? (uint64_t)(attempt / 2 - 1) / 2 : 0; /* after the header */
        assert_int_equal(load("s3://b/m"), SIZE - whole_blocks * BLOCK);
        assert_int_equal(load("s3://b/m"), 0);
    }
}

static void test_processes_that_start_together_fetch_each_byte_once(void **state) {
    (void)state;
    pid_t children[6];
    for (size_t i = 0; i < COUNT_OF(children); i++) children[i] = load_in_child();
    for (size_t i = 0; i < COUNT_OF(children); i++) assert_int_equal(outcome_of(children[i]), 0);
    assert_int_equal(seen->fetched, SIZE);
}

static void test_a_holder_that_is_stuck_or_dead_blocks_nobody_for_long(void **state) {
    for (int dead = 0; dead < 2; dead++) {
        set_up(state);
        settings.timeout = dead ? 3600 : 0.2;
        seen->source_stalls = true;
        const pid_t holder = load_in_child();
        while (!seen->source_entered) os_sleep(0.002);
        kill(holder, dead ? SIGKILL : SIGSTOP);
        assert_int_equal(waitpid(holder, NULL, WUNTRACED), holder);
        seen->source_stalls = false;
        assert_int_equal(load("s3://b/m"), SIZE);
        assert_int_equal(load("s3://b/m"), 0);
        if (!dead) kill(holder, SIGKILL), outcome_of(holder);
    }
}

/* Returns the seconds for which a load waited. */
static double load_with_a_pause_of(double seconds) {
    storage_file *file = open_file("s3://b/m", LARGE);
    const double start = os_now();
    pretended_now = start;
    disk_resumes_at = start + seconds;
    *warning = '\0';
    assert_ok(read_range(file, 0, LARGE));
    const double waited = pretended_now - start;
    disk_resumes_at = 0;
    storage_release(file);
    restart();
    pretended_now = 0;
    return waited;
}

static void test_a_disk_that_pauses_is_waited_for_and_loses_nothing(void **state) {
    (void)state;
    assert_true(load_with_a_pause_of(0.2) > 0.199); /* a difference of two times is rounded */
    assert_int_equal(list()->entries[0]->bytes, LARGE);
    assert_string_equal(warning, "");
}

static void test_a_stalled_disk_costs_a_quarter_second_and_a_warning(void **state) {
    (void)state;
    assert_true(load_with_a_pause_of(3600) < 0.3);
    assert_int_equal(list()->entries[0]->bytes, 32 * MIB);
    assert_non_null(strstr(warning, "could not keep up"));
}

static void test_a_download_from_the_hub_waits_until_its_disk_has_stalled(void **state) {
    (void)state;
    folder = scratch_path(HUB_DOWNLOADS_PREFIX "0");
    assert_true(load_with_a_pause_of(3) > 2.99);
    assert_string_equal(warning, "");
    folder = scratch_path(HUB_DOWNLOADS_PREFIX "1");
    assert_true(load_with_a_pause_of(3600) < 6);
    assert_non_null(strstr(warning, "could not keep up"));
}

static void test_insisting_keeps_every_block_or_fails(void **state) {
    (void)state;
    storage_file *file = open_file("s3://b/m", LARGE);
    assert_ok(cache_require(file, &error));
    writes_left = 9;
    assert_fails(read_range(file, 0, LARGE), TL_ERROR_NO_SPACE, "cannot cache s3://b/m");
    storage_release(file);

    file = open_file("s3://b/m", LARGE);
    assert_ok(cache_require(file, &error));
    assert_ok(read_range(file, 0, LARGE));
    assert_int_equal(list()->entries[0]->bytes, LARGE);
    storage_release(file);
}

static void load_later(const char *name) {
    os_sleep(0.02); /* past the step of the file system's clock */
    load(name);
}

static void test_the_least_recently_used_idle_entry_goes(void **state) {
    (void)state;
    settings.cache_size = 3 * SIZE + MIB;
    load_later("s3://b/open");
    storage_file *in_use = open_file("s3://b/open", SIZE);
    storage *its_store = store;
    store = NULL;
    restart();
    const char *const order[] = {"s3://b/first", "s3://b/second", "s3://b/first", "s3://b/third"};
    for (size_t i = 0; i < COUNT_OF(order); i++) load_later(order[i]);

    const tl_cache_listing *left = list();
    assert_int_equal(left->count, 3);
    assert_true(left->bytes <= settings.cache_size);
    assert_string_equal(left->entries[0]->source, "s3://b/third");
    assert_string_equal(left->entries[1]->source, "s3://b/first");
    assert_true(left->entries[2]->in_use);

    tl_cache_listing *matched;
    assert_ok(cache_remove_entries(folder, &settings, NULL, &matched, &error));
    tl_free(matched);
    assert_int_equal(list()->count, 1);
    storage_release(in_use);
    storage_destroy(its_store);
}

static void test_a_file_that_cannot_fit_evicts_nothing_and_nor_does_a_header(void **state) {
    (void)state;
    settings.cache_size = 30 * MIB;
    load("s3://b/small");
    storage_file *file = open_file("s3://b/large", LARGE);
    assert_ok(read_range(file, 0, 100));
    assert_int_equal(load_from(file), LARGE - BLOCK);
    assert_non_null(strstr(warning, "no room"));
    assert_true(list()->bytes <= settings.cache_size);
    assert_int_equal(load("s3://b/small"), 0);
}

static void test_no_name_leads_out_of_its_entry_or_onto_the_index(void **state) {
    (void)state;
    char long_name[600] = "s3://b/";
    memset(long_name + 7, 'x', 500);
    memcpy(long_name + 507, ".ckpt", 6);
    const char *const names[] = {"s3://b/.index", "s3://b/..", "https://b/..%2F..%2Fout", long_name};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        assert_int_equal(load(names[i]), SIZE);
        assert_int_equal(load(names[i]), 0);
        assert_null(strstr(path_of(names[i], false), "/.."));
    }
    assert_true(text_ends_with_any_case(path_of(long_name, false), "x.ckpt"));
}

#define TEST(name) cmocka_unit_test_setup(name, set_up)

int main(void) {
    seen = mmap(NULL, sizeof *seen, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    truth = noise(LARGE, 1);
    const struct CMUnitTest tests[] = {
        TEST(test_the_second_read_fetches_nothing_and_says_so),
        TEST(test_another_version_of_the_source_shares_nothing),
        TEST(test_a_partial_entry_is_resumed_and_runs_stop_at_what_it_has),
        TEST(test_reads_in_place_touch_only_their_range_and_never_fetch),
        TEST(test_a_flipped_byte_anywhere_costs_one_block_at_most),
        TEST(test_a_whole_block_with_its_checksum_is_wrong_elsewhere),
        TEST(test_files_that_are_cut_or_gone_are_fetched_again),
        TEST(test_a_kill_or_a_full_disk_in_any_write_costs_a_refetch),
        TEST(test_processes_that_start_together_fetch_each_byte_once),
        TEST(test_a_holder_that_is_stuck_or_dead_blocks_nobody_for_long),
        TEST(test_a_disk_that_pauses_is_waited_for_and_loses_nothing),
        TEST(test_a_stalled_disk_costs_a_quarter_second_and_a_warning),
        TEST(test_a_download_from_the_hub_waits_until_its_disk_has_stalled),
        TEST(test_insisting_keeps_every_block_or_fails),
        TEST(test_the_least_recently_used_idle_entry_goes),
        TEST(test_a_file_that_cannot_fit_evicts_nothing_and_nor_does_a_header),
        TEST(test_a_read_that_drops_the_cache_leaves_none_of_the_copy_in_the_page_cache),
        TEST(test_no_name_leads_out_of_its_entry_or_onto_the_index),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    storage_destroy(store);
    free(truth);
    return failed;
}
