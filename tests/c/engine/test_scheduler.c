/* Who goes when: fences, priorities, limits, runs and callbacks. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "c/engine/rig.h"
#include "os/thread.h"

/* Time for something to happen that must not. */
static void linger(void) {
    os_sleep(0.1);
}

static void test_a_fence_keeps_memory_untouched_and_holds_up_no_other_transfer(void **state) {
    (void)state;
    tl_error error;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    script disk = {.bytes = self.bytes, .cached_fraction = true};
    storage_file *file = scripted_file(&disk, RIG_BYTES, VOLUME_DISK, "disk");
    rig busy = self;
    busy.memory.stream = self.driver->stream_create(0);
    self.driver->hold(busy.memory.stream, true);

    tl_transfer *fenced = rig_start(&busy, file, 0, 8 * MIB, (tl_transfer_options){.priority = TL_PRIORITY_URGENT});
    tl_transfer *dropped = rig_start(&busy, file, 8 * MIB, 8 * MIB, PLAIN);
    rig_finish(&self, rig_start(&self, file, 16 * MIB, 8 * MIB, PLAIN), 16 * MIB, 8 * MIB);
    assert_int_equal(tl_transfer_wait(fenced, 0.05, &error), TL_PENDING);
    tl_transfer_destroy(dropped);
    assert_true(all_zero(rig_view(&self), 16 * MIB));

    self.driver->hold(busy.memory.stream, false);
    rig_finish(&self, fenced, 0, 8 * MIB);
    assert_true(all_zero(rig_view(&self) + 8 * MIB, 8 * MIB));
    self.driver->stream_destroy(busy.memory.stream);
    storage_release(file);
    rig_close(&self);
}

static void test_each_batch_has_its_own_completion(void **state) {
    (void)state;
    tl_error error;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    script slow = {.bytes = self.bytes, .blocked = true}, quick = {.bytes = self.bytes};
    storage_file *first = scripted_file(&slow, RIG_BYTES, VOLUME_NETWORK, "slow");
    extent second = {.file = scripted_file(&quick, RIG_BYTES, VOLUME_DISK, "quick"),
                     .offset = MIB,
                     .size = MIB,
                     .memory = self.memory};
    second.memory.offset = MIB;
    tl_transfer *transfer = rig_start(&self, first, 0, MIB, PLAIN);
    assert_ok(add_extents(transfer, IO_READ, &second, 1, &error));
    assert_ok(add_extents(transfer, IO_READ, NULL, 0, &error));

    assert_ok(tl_transfer_wait_batch(transfer, 2, 0, &error));
    assert_ok(tl_transfer_wait_batch(transfer, 1, 60, &error));
    assert_true(memcmp(rig_view(&self) + MIB, self.bytes + MIB, MIB) == 0);
    assert_int_equal(tl_transfer_wait_batch(transfer, 0, 0, &error), TL_PENDING);
    assert_fails(tl_transfer_wait_batch(transfer, 3, 0, &error), TL_ERROR_ARGUMENT, "no batch");
    slow.blocked = false;
    rig_finish(&self, transfer, 0, 2 * MIB);
    storage_release(first);
    storage_release(second.file);
    rig_close(&self);
}

static void test_cached_reads_are_limited_by_threads_and_cold_ones_by_requests(void **state) {
    (void)state;
    for (int cached = 0; cached < 2; cached++) {
        rig self = rig_open("cuda:0", (tl_engine_options){.threads = 3, .requests = 7});
        script disk = {.bytes = self.bytes, .cached_fraction = cached, .blocked = true};
        storage_file *file = scripted_file(&disk, RIG_BYTES, VOLUME_DISK, "disk");
        tl_transfer *transfer = rig_start(&self, file, 0, RIG_BYTES, PLAIN);
        await_that(disk.inside >= (cached ? 3 : 7));
        linger();
        disk.blocked = false;
        rig_finish(&self, transfer, 0, RIG_BYTES);
        assert_int_equal(disk.most_inside, cached ? 3 : 7);
        storage_release(file);
        rig_close(&self);
    }
}

static bool never_called(void *context, const tl_piece *segment) {
    (void)context, (void)segment;
    return false;
}

static void test_a_callback_that_no_target_uses_limits_nothing(void **state) {
    (void)state;
    tl_error error;
    rig self = rig_open("cuda:0", (tl_engine_options){.threads = 16});
    script disk = {.bytes = self.bytes, .cached_fraction = true, .blocked = true};
    const extent whole = {
        .file = scripted_file(&disk, RIG_BYTES, VOLUME_DISK, "disk"), .size = RIG_BYTES, .memory = self.memory};
    const tl_transfer_options options = {.size = sizeof options, .receive = never_called};
    tl_transfer *transfer;
    assert_ok(tl_transfer_create(self.engine, &options, &transfer, &error));
    assert_ok(add_extents(transfer, IO_READ, &whole, 1, &error));
    await_that(disk.inside == 16);
    disk.blocked = false;
    rig_finish(&self, transfer, 0, RIG_BYTES);
    storage_release(whole.file);
    rig_close(&self);
}

static void test_a_lesser_transfer_keeps_to_one_request_while_an_urgent_one_runs(void **state) {
    (void)state;
    rig self = rig_open("cpu", (tl_engine_options){.requests = 4});
    script urgent = {.bytes = self.bytes, .blocked = true}, lesser = {.bytes = self.bytes, .blocked = true};
    storage_file *first = scripted_file(&urgent, RIG_BYTES, VOLUME_NETWORK, "one");
    storage_file *second = scripted_file(&lesser, RIG_BYTES, VOLUME_NETWORK, "one");
    tl_transfer *high = rig_start(&self, first, 0, MIB, PLAIN);
    tl_transfer *low =
        rig_start(&self, second, MIB, 16 * MIB, (tl_transfer_options){.priority = TL_PRIORITY_BACKGROUND});
    await_that(lesser.inside);
    linger();
    assert_int_equal(lesser.inside, 1);
    urgent.blocked = false;
    rig_finish(&self, high, 0, MIB);
    await_that(lesser.inside == 4);
    lesser.blocked = false;
    rig_finish(&self, low, MIB, 16 * MIB);
    storage_release(first);
    storage_release(second);
    rig_close(&self);
}

static void test_urgent_work_on_one_volume_does_not_hold_back_another(void **state) {
    (void)state;
    rig self = rig_open("cpu", (tl_engine_options){.requests = 4});
    script urgent = {.bytes = self.bytes, .blocked = true}, lesser = {.bytes = self.bytes, .blocked = true};
    storage_file *first = scripted_file(&urgent, RIG_BYTES, VOLUME_NETWORK, "one");
    storage_file *second = scripted_file(&lesser, RIG_BYTES, VOLUME_NETWORK, "other");
    tl_transfer *high = rig_start(&self, first, 0, MIB, (tl_transfer_options){.priority = TL_PRIORITY_URGENT});
    tl_transfer *low =
        rig_start(&self, second, MIB, 16 * MIB, (tl_transfer_options){.priority = TL_PRIORITY_BACKGROUND});
    await_that(lesser.inside == 4);
    urgent.blocked = lesser.blocked = false;
    rig_finish(&self, high, 0, MIB);
    rig_finish(&self, low, MIB, 16 * MIB);
    storage_release(first);
    storage_release(second);
    rig_close(&self);
}

static void test_an_urgent_transfer_goes_to_the_front_of_its_volume(void **state) {
    (void)state;
    rig self = rig_open("cpu", (tl_engine_options){.requests = 1});
    script early = {.bytes = self.bytes, .blocked = true}, late = {.bytes = self.bytes, .blocked = true};
    storage_file *first = scripted_file(&early, RIG_BYTES, VOLUME_NETWORK, "shared");
    storage_file *second = scripted_file(&late, RIG_BYTES, VOLUME_NETWORK, "shared");
    tl_transfer *low = rig_start(&self, first, MIB, 16 * MIB, PLAIN);
    await_that(early.inside);
    tl_transfer *high = rig_start(&self, second, 0, MIB, (tl_transfer_options){.priority = TL_PRIORITY_URGENT});
    early.blocked = false;
    await_that(late.inside);
    assert_int_equal(early.reads, 1);
    late.blocked = false;
    rig_finish(&self, high, 0, MIB);
    rig_finish(&self, low, MIB, 16 * MIB);
    storage_release(first);
    storage_release(second);
    rig_close(&self);
}

static void test_objects_are_read_in_forward_runs_and_each_byte_once(void **state) {
    (void)state;
    for (volume_kind kind = VOLUME_OBJECT; kind <= VOLUME_SEQUENTIAL; kind++) {
        rig self = rig_open("cuda:0", (tl_engine_options){.requests = 2});
        script server = {.bytes = self.bytes};
        storage_file *file = scripted_file(&server, RIG_BYTES, kind, "server");
        rig_finish(&self, rig_start(&self, file, 3, RIG_BYTES - 3, PLAIN), 3, RIG_BYTES - 3);
        assert_in_range(server.runs, 1, kind == VOLUME_OBJECT ? 8 : 1);
        assert_int_equal(server.open_runs, 0);
        assert_int_equal(server.backward_steps, 0);
        assert_int_equal(server.bytes_read, RIG_BYTES - 3);
        storage_release(file);
        rig_close(&self);
    }
}

typedef struct receiver {
    pthread_t thread;
    script *source;
    unsigned calls;
} receiver;

static bool stop_once_others_have_read(void *context, const tl_piece *segment) {
    receiver *self = context;
    assert_true(pthread_equal(pthread_self(), self->thread));
    assert_int_equal(segment->size, MIB);
    await_that(self->source->reads > 2);
    return ++self->calls < 2;
}

static void test_callbacks_run_on_the_waiting_thread_while_reads_go_on_and_can_abort(void **state) {
    (void)state;
    tl_error error;
    rig self = rig_open("cpu", (tl_engine_options){.threads = 1});
    script disk = {.bytes = self.bytes, .cached_fraction = true};
    storage_file *file = scripted_file(&disk, RIG_BYTES, VOLUME_DISK, "disk");
    receiver got = {pthread_self(), &disk, 0};
    tl_transfer *transfer = rig_start(&self, file, 0, RIG_BYTES,
                                      (tl_transfer_options){.receive = stop_once_others_have_read, .context = &got});

    /* Until somebody waits, it holds a few buffers and no other transfer. */
    rig_finish(&self, rig_start(&self, file, 0, 2 * MIB, PLAIN), 0, 2 * MIB);
    assert_int_equal(got.calls, 0);
    assert_fails(tl_transfer_wait(transfer, TL_FOREVER, &error), TL_ERROR_CANCELLED, "callback");
    assert_int_equal(got.calls, 2);
    assert_true(disk.reads < 16);
    tl_transfer_destroy(transfer);
    storage_release(file);
    rig_close(&self);
}

static void test_callback_transfers_that_nobody_waits_for_leave_buffers_to_others(void **state) {
    (void)state;
    tl_error error;
    rig self = rig_open("cpu", (tl_engine_options){.threads = 1, .staging = 24 * MIB});
    script disk = {.bytes = self.bytes, .cached_fraction = true};
    storage_file *file = scripted_file(&disk, RIG_BYTES, VOLUME_DISK, "disk");
    tl_transfer *unattended[4];
    for (size_t i = 0; i < COUNT_OF(unattended); i++)
        unattended[i] = rig_start(&self, file, 0, RIG_BYTES, (tl_transfer_options){.receive = never_called});
    tl_transfer *wanted = rig_start(&self, file, 0, 2 * MIB, PLAIN);
    const tl_status status = tl_transfer_wait(wanted, 60, &error);
    for (size_t i = 0; i < COUNT_OF(unattended); i++) tl_transfer_destroy(unattended[i]);
    rig_finish(&self, wanted, 0, 2 * MIB);
    assert_int_equal(status, TL_OK);
    storage_release(file);
    rig_close(&self);
}

static void test_a_stalled_link_draws_in_no_more_than_two_buffers_for_each_thread(void **state) {
    (void)state;
    tl_error error;
    tl_stats *stats;
    rig self = rig_open("cuda:0", (tl_engine_options){.threads = 3});
    script disk = {.bytes = self.bytes, .cached_fraction = true};
    storage_file *file = scripted_file(&disk, RIG_BYTES, VOLUME_DISK, "disk");
    self.driver->pause(true);
    tl_transfer *transfer = rig_start(&self, file, 0, RIG_BYTES, PLAIN);
    await_that(self.driver->count("pending") >= 2);
    linger();
    assert_ok(tl_transfer_stats(transfer, &stats, &error));
    self.driver->pause(false);
    assert_in_range(stats->staging_bytes, 2 * MIB, 6 * MIB);
    tl_free(stats);
    rig_finish(&self, transfer, 0, RIG_BYTES);
    storage_release(file);
    rig_close(&self);
}

static void test_a_cancel_is_not_over_until_copies_in_flight_are(void **state) {
    (void)state;
    tl_error error;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    script disk = {.bytes = self.bytes, .cached_fraction = true};
    storage_file *file = scripted_file(&disk, RIG_BYTES, VOLUME_DISK, "disk");
    self.driver->pause(true);
    tl_transfer *transfer = rig_start(&self, file, 0, RIG_BYTES, PLAIN);
    await_that(self.driver->count("pending"));
    tl_transfer_cancel(transfer);
    assert_int_equal(tl_transfer_wait(transfer, 0.4, &error), TL_PENDING);
    self.driver->pause(false);
    assert_fails(tl_transfer_wait(transfer, 60, &error), TL_ERROR_CANCELLED, "cancelled");
    assert_int_equal(self.driver->count("pending"), 0);
    assert_fails(add_extents(transfer, IO_READ, NULL, 0, &error), TL_ERROR_CANCELLED, "cancelled");
    tl_transfer_destroy(transfer);
    storage_release(file);
    rig_close(&self);
}

static void test_a_wrong_batch_is_refused_whole_and_the_transfer_goes_on(void **state) {
    (void)state;
    tl_error error;
    rig self = rig_open("cpu", (tl_engine_options){0});
    script disk = {.bytes = self.bytes};
    storage_file *file = scripted_file(&disk, MIB, VOLUME_DISK, "disk");
    tl_transfer *transfer = rig_start(&self, file, 0, 10, PLAIN);
    extent extents[] = {{.file = file, .size = MIB, .memory = self.memory},
                        {.file = file, .offset = UINT64_MAX, .size = 2, .memory = self.memory}};
    assert_fails(add_extents(transfer, IO_READ, extents, 2, &error), TL_ERROR_ARGUMENT, "past the end");
    extents[1] = (extent){.file = file, .size = 4, .row = 1, .stride = UINT64_C(1) << 63, .memory = self.memory};
    assert_fails(add_extents(transfer, IO_READ, extents, 2, &error), TL_ERROR_ARGUMENT, "past the end");
    extents[1] = (extent){.file = file, .size = 4};
    assert_fails(add_extents(transfer, IO_READ, extents, 2, &error), TL_ERROR_ARGUMENT, "callback");
    rig_finish(&self, transfer, 0, 10);
    assert_true(all_zero(rig_view(&self) + 10, MIB));
    storage_release(file);
    rig_close(&self);
}

static void test_the_parents_engine_fails_at_once_in_a_forked_child(void **state) {
    (void)state;
    skip_without_fork();
    rig self = rig_open("cpu", (tl_engine_options){0});
    script volume = {.bytes = self.bytes, .blocked = true};
    storage_file *file = scripted_file(&volume, RIG_BYTES, VOLUME_NETWORK, "volume");
    tl_transfer *transfer = rig_start(&self, file, 0, RIG_BYTES, PLAIN), *another;
    const pid_t child = fork();
    if (child == 0) {
        const bool refused = tl_transfer_wait(transfer, TL_FOREVER, NULL) == TL_ERROR_FORKED &&
                             tl_transfer_create(self.engine, NULL, &another, NULL) == TL_ERROR_FORKED;
        tl_transfer_destroy(transfer);
        tl_engine_destroy(self.engine);
        _exit(refused ? 0 : 1);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    volume.blocked = false;
    rig_finish(&self, transfer, 0, RIG_BYTES);
    storage_release(file);
    rig_close(&self);
}

typedef struct caller {
    const rig *rig;
    storage_file *file;
    uint64_t offset;
    bool right;
} caller;

static void *load_and_cancel_in_turn(void *argument) {
    caller *self = argument;
    self->right = true;
    for (int round = 0; round < 40; round++) {
        uint8_t *own = rig_view(self->rig) + self->offset;
        memset(own, 0, 4 * MIB);
        tl_transfer *transfer =
            rig_start(self->rig, self->file, self->offset, 4 * MIB, (tl_transfer_options){.priority = round % 3 - 1});
        if (round % 2)
            self->right &=
                tl_transfer_wait(transfer, 60, NULL) == TL_OK && !memcmp(own, self->rig->bytes + self->offset, 4 * MIB);
        else
            (void)tl_transfer_wait(transfer, round * 20e-6, NULL);
        tl_transfer_destroy(transfer);
    }
    return NULL;
}

static void test_many_threads_share_an_engine_and_leave_nothing_behind(void **state) {
    (void)state;
    enum { CALLERS = 6 };
    mock_cuda();
    const size_t descriptors = open_descriptors(), threads_before = running_threads();
    rig self = rig_open("cuda:0", (tl_engine_options){.threads = 4, .staging = 12 * MIB});
    script scripts[CALLERS] = {0};
    caller callers[CALLERS];
    pthread_t threads[CALLERS];
    for (unsigned i = 0; i < CALLERS; i++) {
        scripts[i].bytes = self.bytes;
        scripts[i].cached_fraction = i % 2;
        callers[i] =
            (caller){&self, scripted_file(&scripts[i], RIG_BYTES, VOLUME_DISK + i / 2, "shared"), 4 * MIB * i, false};
        assert_int_equal(pthread_create(&threads[i], NULL, load_and_cancel_in_turn, &callers[i]), 0);
    }
    for (size_t i = 0; i < CALLERS; i++) {
        pthread_join(threads[i], NULL);
        assert_true(callers[i].right);
        storage_release(callers[i].file);
    }
    rig_close(&self);
    await_that(running_threads() <= threads_before);
    assert_int_equal(open_descriptors(), descriptors);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_fence_keeps_memory_untouched_and_holds_up_no_other_transfer),
        cmocka_unit_test(test_each_batch_has_its_own_completion),
        cmocka_unit_test(test_cached_reads_are_limited_by_threads_and_cold_ones_by_requests),
        cmocka_unit_test(test_a_callback_that_no_target_uses_limits_nothing),
        cmocka_unit_test(test_a_lesser_transfer_keeps_to_one_request_while_an_urgent_one_runs),
        cmocka_unit_test(test_urgent_work_on_one_volume_does_not_hold_back_another),
        cmocka_unit_test(test_an_urgent_transfer_goes_to_the_front_of_its_volume),
        cmocka_unit_test(test_objects_are_read_in_forward_runs_and_each_byte_once),
        cmocka_unit_test(test_callbacks_run_on_the_waiting_thread_while_reads_go_on_and_can_abort),
        cmocka_unit_test(test_a_stalled_link_draws_in_no_more_than_two_buffers_for_each_thread),
        cmocka_unit_test(test_a_cancel_is_not_over_until_copies_in_flight_are),
        cmocka_unit_test(test_a_wrong_batch_is_refused_whole_and_the_transfer_goes_on),
        cmocka_unit_test(test_the_parents_engine_fails_at_once_in_a_forked_child),
        cmocka_unit_test(test_many_threads_share_an_engine_and_leave_nothing_behind),
        cmocka_unit_test(test_callback_transfers_that_nobody_waits_for_leave_buffers_to_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
