/* Every kernel against its codec's CPU form: on each CUDA device, and on "cpu" through the emulator. */
#include "c/codec/emulator.h"
#include "c/device/conformance/conformance.h"

#include "base/arithmetic.h"
#include "codec/lossless.h"
#include "device/gpu.h"
#include "device/gpu_kernel.h"
#include "support/weights.h"

enum { MAX_JOBS = 128, GUARD = 32, FULL = LOSSLESS_FRAME_BYTES };

static tl_device *device;
static gpu_device *gpu; /* NULL in the emulator */
static gpu_stream stream;
static uint64_t random_state = 1;

static uint32_t below(uint64_t bound) {
    return (uint32_t)(next_random(&random_state) % bound);
}

static tl_device *open_subject(void) {
    tl_error error;
    device_identity identity;
    tl_device *opened;
    assert_ok(device_select(subject, &identity, &error));
    assert_ok(identity.ops->open(&identity, &opened, &error));
    return opened;
}

/* Each piece is an allocation of its own, so that a sanitizer knows its bounds. */
static uint8_t *upload(const void *bytes, size_t size) {
    if (!gpu) return memcpy(malloc(larger(size, 1)), bytes, size);
    gpu_address address;
    assert_int_equal(gpu->driver->call.allocate(&address, larger(size, 1)), GPU_SUCCESS);
    if (size) assert_int_equal(gpu->driver->call.copy_to_device(address, bytes, size, stream), GPU_SUCCESS);
    assert_int_equal(gpu->driver->call.stream_wait(stream), GPU_SUCCESS);
    return address;
}

/* Frees `address`, and returns a copy for the caller to free. */
static void *download(void *address, size_t size) {
    if (!gpu) return address;
    void *bytes = malloc(larger(size, 1));
    if (size) assert_int_equal(gpu->driver->call.copy_to_host(bytes, address, size, stream), GPU_SUCCESS);
    assert_int_equal(gpu->driver->call.stream_wait(stream), GPU_SUCCESS);
    assert_int_equal(gpu->driver->call.release(address), GPU_SUCCESS);
    return bytes;
}

/* Launches with the jobs and the status words in device memory and in pinned memory by turns. */
static void launch(const codec_ops *codec, codec_direction direction, codec_batch batch) {
    static bool pinned;
    if (!gpu) {
        if (!emulate_kernel(codec->kernels[direction], &batch)) skip_because("this build cannot emulate kernels");
        if (batch.packed) assert_true(emulate_kernel(CODEC_PACK_KERNEL, &batch));
        return;
    }
    tl_error error;
    uint32_t *status = batch.status;
    struct {
        codec_job jobs[MAX_JOBS];
        uint32_t status[MAX_JOBS];
    } mine = {0}, *theirs;
    const size_t status_bytes = direction == CODEC_DECODE ? 4 : 4 * batch.count;
    memcpy(mine.jobs, batch.jobs, batch.count * sizeof *batch.jobs);
    memcpy(mine.status, status, status_bytes);
    pinned = !pinned && gpu->driver->call.host_allocate((void **)&theirs, sizeof mine, 0) == GPU_SUCCESS;
    theirs = pinned ? memcpy(theirs, &mine, sizeof mine) : upload(&mine, sizeof mine);
    batch.jobs = theirs->jobs;
    batch.status = theirs->status;
    assert_ok(gpu_kernels_wait(device, codec, direction, INFINITY, &error));
    assert_ok(gpu_kernels_launch(device, stream, codec, direction, &batch, &error));
    assert_int_equal(gpu->driver->call.stream_wait(stream), GPU_SUCCESS);
    if (!pinned) theirs = download(theirs, sizeof mine);
    memcpy(status, theirs->status, status_bytes);
    pinned ? (void)gpu->driver->call.host_release(theirs) : free(theirs);
}

/* Jobs have the host's addresses. `decoded` is ignored. Returns the index of the first damaged one. */
static uint32_t compare_decoding(const codec_ops *codec, const codec_job *given, uint32_t count) {
    codec_job jobs[MAX_JOBS];
    uint32_t shifts[MAX_JOBS], status = CODEC_NO_DAMAGE, first_damaged = CODEC_NO_DAMAGE;
    for (uint32_t i = 0; i < count; i++) {
        jobs[i] = given[i];
        shifts[i] = GUARD - (i % 2 ? below(16) : -jobs[i].skip % 16);
        uint8_t *before = noise(shifts[i] + jobs[i].size + GUARD, i);
        jobs[i].stored = upload(given[i].stored, given[i].stored_size);
        jobs[i].decoded = upload(before, shifts[i] + jobs[i].size + GUARD) + shifts[i];
        free(before);
    }
    launch(codec, CODEC_DECODE, (codec_batch){.jobs = jobs, .status = &status, .count = count});
    for (uint32_t i = 0; i < count; i++) {
        const size_t size = shifts[i] + jobs[i].size + GUARD;
        uint8_t *got = download(jobs[i].decoded - shifts[i], size), *wanted = noise(size, i);
        codec_job reference = given[i];
        reference.decoded = wanted + shifts[i];
        if (!codec->decode(&reference)) {
            first_damaged = (uint32_t)smaller(first_damaged, i);
            memcpy(reference.decoded, got + shifts[i], reference.size);
        }
        assert_memory_equal(got, wanted, size);
        free(download(jobs[i].stored, 0));
        free(got);
        free(wanted);
    }
    assert_int_equal(status, first_damaged);
    return status;
}

/* Fills each job's `stored`, for the caller to free, and its `stored_size`. */
static void encode_on_cpu(const codec_ops *codec, codec_job *jobs, uint32_t count) {
    for (codec_job *job = jobs; job < jobs + count; job++) {
        job->stored = malloc(job->stored_size = codec->bound(job->frame_size));
        job->stored_size = codec->encode(job);
    }
}

static void compare_encoding(const codec_ops *codec, const codec_job *encoded, uint32_t count) {
    codec_job jobs[MAX_JOBS];
    uint32_t sizes[MAX_JOBS] = {0}, shifts[MAX_JOBS];
    size_t total = 0, at = 0;
    uint8_t *junk = noise(codec->bound(codec->max_frame_size) + GUARD, 1);
    for (uint32_t i = 0; i < count; i++) {
        jobs[i] = encoded[i];
        jobs[i].stored = upload(junk, jobs[i].stored_size = codec->bound(jobs[i].frame_size));
        shifts[i] = i % 3 ? 0 : below(16);
        memcpy(junk + shifts[i], encoded[i].decoded, jobs[i].frame_size);
        jobs[i].decoded = upload(junk, shifts[i] + jobs[i].frame_size) + shifts[i];
        total += encoded[i].stored_size;
    }
    free(junk);
    junk = noise(total, 2);
    uint8_t *packed = upload(junk, total);
    launch(codec, CODEC_ENCODE, (codec_batch){jobs, sizes, packed, count});
    packed = download(packed, total);
    for (uint32_t i = 0; i < count; at += sizes[i++]) {
        assert_int_equal(sizes[i], encoded[i].stored_size);
        assert_memory_equal(packed + at, encoded[i].stored, sizes[i]);
        free(download(jobs[i].stored, 0));
        free(download(jobs[i].decoded - shifts[i], 0));
    }
    free(packed);
    free(junk);
}

static void release(codec_job *jobs, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) free(jobs[i].stored), free(jobs[i].decoded);
}

/* Weights of each dtype with NaNs among them, then zeros, a constant, noise, and a dtype that is stored raw. */
enum { SAMPLE_KINDS = 11 };
static codec_job sample(uint32_t kind, uint32_t size) {
    static const tl_dtype dtypes[SAMPLE_KINDS][2] = {{TL_DTYPE_BF16},
                                                     {TL_DTYPE_F16},
                                                     {TL_DTYPE_F16, TL_DTYPE_BF16},
                                                     {TL_DTYPE_F32},
                                                     {TL_DTYPE_F32, TL_DTYPE_BF16},
                                                     {TL_DTYPE_F32, TL_DTYPE_F16},
                                                     {TL_DTYPE_F8_E4M3},
                                                     {TL_DTYPE_BF16},
                                                     {TL_DTYPE_F32},
                                                     {TL_DTYPE_F16},
                                                     {TL_DTYPE_I64}};
    static uint8_t *made[SAMPLE_KINDS];
    if (!made[kind]) {
        uint8_t *bytes = made[kind] = noise(FULL, kind);
        if (kind < 7) fill_weights(bytes, FULL, dtypes[kind][0], dtypes[kind][1], kind);
        for (size_t at = 2; kind < 7 && at < FULL; at += 1000)
            memcpy(bytes + at, &(uint16_t){(uint16_t)(0x7F80 | below(65536))}, 2);
        if (kind == 7 || kind == 8) memset(bytes, kind == 7 ? 0 : 0x3F, FULL);
    }
    return (codec_job){.decoded = memcpy(malloc(size), made[kind], size),
                       .seed = random_state++,
                       .frame_size = size,
                       .size = size,
                       .dtype = dtypes[kind][0]};
}

static void test_every_size_and_range_matches_the_cpu(void **state) {
    (void)state;
    static const uint32_t sizes[] = {1, 18, 4099, 16385, 32768, 70002, FULL - 5, FULL};
    for (const codec_ops *const *codec = codecs; *codec; codec++) {
        if (!(*codec)->encode) fail_msg("%s cannot encode, so it needs frames of its own here", (*codec)->name);
        for (uint32_t kind = 0; kind < SAMPLE_KINDS; kind++) {
            codec_job jobs[MAX_JOBS];
            uint32_t count = 0;
            for (size_t i = 0; i < COUNT_OF(sizes); i++) jobs[count++] = sample(kind, sizes[i]);
            while (gpu && !subject_mock && count < 16) jobs[count++] = sample(kind, 1 + below(40000));
            encode_on_cpu(*codec, jobs, count);
            compare_encoding(*codec, jobs, count);
            for (uint32_t i = count; i < 3 * count; i++) {
                jobs[i] = jobs[i % count];
                jobs[i].skip = below(jobs[i].frame_size + 1);
                jobs[i].size = below(smaller(jobs[i].frame_size - jobs[i].skip, i < 2 * count ? 40 : 80000) + 1);
            }
            assert_int_equal(compare_decoding(*codec, jobs, 3 * count), CODEC_NO_DAMAGE);
            release(jobs, count);
        }
    }
}

static void test_the_first_damaged_job_is_reported_and_the_others_decode(void **state) {
    (void)state;
    enum { COUNT = 7 };
    codec_job sound[COUNT], jobs[COUNT];
    for (uint32_t i = 0; i < COUNT; i++) sound[i] = sample(i, 20000);
    encode_on_cpu(&lossless_codec, sound, COUNT);
    for (uint32_t first = 0; first < COUNT - 1; first++) {
        memcpy(jobs, sound, sizeof jobs);
        const uint32_t bit = below(8 * jobs[0].stored_size);
        jobs[COUNT - 1].seed++;
        if (first == 0) jobs[0].stored[bit / 8] ^= (uint8_t)(1 << bit % 8);
        if (first == 1) jobs[1].seed ^= UINT64_C(1) << 63;
        if (first == 2) jobs[2].stored_size -= 16;
        if (first == 3) jobs[3].stored_size = 0;
        if (first == 4) jobs[4].frame_size++;
        if (first == 5) jobs[5].skip = 1;
        assert_int_equal(compare_decoding(&lossless_codec, jobs, COUNT), first);
        if (first == 0) jobs[0].stored[bit / 8] ^= (uint8_t)(1 << bit % 8);
    }
    release(sound, COUNT);
}

/* Changes one part of a frame, and gives it the right checksum again. */
static void forge(codec_job *job, uint32_t part) {
    frame_header *header = (void *)job->stored;
    frame_layout layout;
    assert_true(frame_lay_out(&layout, header->size, header->kinds));
    uint16_t *frequencies = (void *)(job->stored + layout.at[layout.width - 1]);
    uint32_t *end = (uint32_t *)(job->stored + layout.ends_at) + below(layout.coded * layout.tiles), common = 0;
    while (frequencies[common] < 2) common++;
    switch (part) {
    case 0: job->stored[12 + below(4)] = (uint8_t)below(5); break;
    case 1: frequencies[below(SYMBOLS)] = (uint16_t)below(65536); break;
    case 2: frequencies[common]--, frequencies[below(SYMBOLS)]++; break;
    case 3: ((uint16_t *)memset(frequencies, 0, 2 * SYMBOLS))[below(SYMBOLS)] = SLOTS; break;
    case 4: *end += below(9) - 4; break;
    case 5: *end = below(2) ? below(job->stored_size + 4) : 0 - 2 * below(100); break;
    case 6: memset(job->stored + layout.streams_at, 0, job->stored_size - layout.streams_at); break;
    case 7: job->stored_size = 16 + 16 * below(job->stored_size / 16); break;
    case 8: header->size = job->frame_size = job->size = 1 + below(2 * job->frame_size); break;
    case 9: /* the rarest symbol over and over, which takes the most words */
        memset(frequencies, 0, 2 * SYMBOLS);
        frequencies[0] = frequencies[1] = 1, frequencies[2] = SLOTS - 2;
        memset(job->stored + layout.streams_at, 0, job->stored_size - layout.streams_at);
        for (uint32_t lane = 0; lane < LANES; lane++) job->stored[layout.streams_at + 4 * lane + 2] = 1;
        break;
    default: job->stored[16 + below(job->stored_size - 16)] ^= (uint8_t)(1 + below(255));
    }
    header->checksum = lossless_plain.checksum(job->stored, 1, job->stored_size / 8, job->seed);
}

static void test_hostile_frames_get_the_same_verdict_and_stay_in_bounds(void **state) {
    (void)state;
    uint32_t refused = 0;
    for (uint32_t trial = 0; trial < 7 * 22; trial++) {
        codec_job job = sample(trial % 7, 33000 + below(3000));
        encode_on_cpu(&lossless_codec, &job, 1);
        forge(&job, trial % 11);
        refused += compare_decoding(&lossless_codec, &job, 1) == 0;
        release(&job, 1);
    }
    assert_in_range(refused, 110, 153);
}

static void test_loading_never_blocks_and_happens_once(void **state) {
    (void)state;
    tl_error error;
    if (!gpu) skip_because("this device has no kernels to load");
    const size_t loads = subject_mock ? subject_mock->count("cuModuleLoadData") : 0;
    tl_device *fresh = open_subject();
    void *busy = busy_stream_create(fresh);
    assert_fails(gpu_kernels_launch(fresh, stream, &lossless_codec, CODEC_DECODE, &(codec_batch){0}, &error),
                 TL_ERROR_ARGUMENT, "not been loaded");
    gpu_kernels_prepare(fresh, &lossless_codec, CODEC_DECODE);
    gpu_kernels_prepare(fresh, &lossless_codec, CODEC_DECODE);
    if (subject_mock)
        assert_int_equal(gpu_kernels_wait(fresh, &lossless_codec, CODEC_DECODE, 0.01, &error), TL_PENDING);
    busy_stream_release(busy);
    assert_ok(gpu_kernels_wait(fresh, &lossless_codec, CODEC_DECODE, INFINITY, &error));
    if (subject_mock) assert_int_equal(subject_mock->count("cuModuleLoadData"), loads + 1);
    busy_stream_destroy(fresh, busy);
    fresh->ops->close(fresh);

    fresh = open_subject();
    gpu_kernels_prepare(fresh, &lossless_codec, CODEC_DECODE);
    fresh->ops->close(fresh);
}

static void test_loading_waits_for_the_default_stream_outside_the_driver(void **state) {
    (void)state;
    tl_error error;
    if (!subject_mock) skip_because("only a mock counts the driver's calls");
    tl_device *kept = open_subject(), *closed = open_subject();
    const size_t loads = subject_mock->count("cuModuleLoadData"), polls = subject_mock->count("cuEventQuery");
    subject_mock->hold(NULL, true);
    gpu_kernels_prepare(kept, &lossless_codec, CODEC_DECODE);
    gpu_kernels_prepare(closed, &lossless_codec, CODEC_DECODE);
    while (subject_mock->count("cuEventQuery") < polls + 10 && subject_mock->count("cuModuleLoadData") == loads)
        os_sleep(0.001);
    assert_int_equal(subject_mock->count("cuModuleLoadData"), loads);
    closed->ops->close(closed);
    subject_mock->hold(NULL, false);
    assert_ok(gpu_kernels_wait(kept, &lossless_codec, CODEC_DECODE, INFINITY, &error));
    assert_int_equal(subject_mock->count("cuModuleLoadData"), loads + 1);
    kept->ops->close(kept);
}

static void test_a_device_without_kernels_says_why(void **state) {
    (void)state;
    tl_error error;
    if (!gpu)
        assert_fails(gpu_kernels_wait(device, &lossless_codec, CODEC_DECODE, 0, &error), TL_ERROR_UNSUPPORTED,
                     "need CUDA");
    static const char *const faults[] = {"cuLinkCreate:0:218", "cuLinkAddData:0:218", "cuLinkComplete:0:218",
                                         "cuModuleLoadData:0:218", "cuModuleGetFunction:1:218"};
    for (size_t i = 0; gpu && subject_mock && i < COUNT_OF(faults); i++) {
        tl_device *fresh = open_subject();
        subject_mock->set("FAIL", faults[i]);
        assert_fails(gpu_kernels_wait(fresh, &lossless_codec, CODEC_DECODE, INFINITY, &error), TL_ERROR_DEVICE,
                     "error 218");
        subject_mock->set("FAIL", NULL);
        assert_fails(gpu_kernels_wait(fresh, &lossless_codec, CODEC_DECODE, 0, &error), TL_ERROR_DEVICE, "error 218");
        fresh->ops->close(fresh);
    }
}

static void test_loading_is_tried_again_after_the_gpu_was_full(void **state) {
    (void)state;
    tl_error error;
    if (!subject_mock) skip_because("only a mock fails on demand");
    static const char *const faults[] = {"cuModuleLoadData:0:2", "cuModuleGetFunction:0:2"};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        const size_t live = subject_mock->count("live");
        tl_device *fresh = open_subject();
        subject_mock->set("FAIL", faults[i]);
        assert_fails(gpu_kernel_wait(fresh, ROWS_KERNEL, INFINITY, &error), TL_ERROR_DEVICE_FULL, "load kernels");
        subject_mock->set("FAIL", NULL);
        for (int tries = 0; tries < 3000 && gpu_kernel_wait(fresh, ROWS_KERNEL, INFINITY, NULL); tries++)
            os_sleep(0.01);
        assert_ok(gpu_kernel_wait(fresh, ROWS_KERNEL, 0, &error));
        fresh->ops->close(fresh);
        assert_int_equal(subject_mock->count("live"), live);
    }
}

static void launch_rows(const codec_rows *rows, uint32_t count, bool gathers) {
    tl_error error;
    const rows_batch batch = {(codec_rows *)(void *)upload(rows, count * sizeof *rows), gathers};
    const bool ran = gpu || emulate_rows(&batch, count);
    if (gpu) assert_ok(gpu_kernel_wait(device, ROWS_KERNEL, INFINITY, &error));
    if (gpu) assert_ok(gpu_kernel_launch(device, stream, ROWS_KERNEL, count, &batch, &error));
    free(download((void *)batch.rows, count * sizeof *rows));
    if (!ran) skip_because("this build cannot emulate kernels");
}

static void test_rows_are_gathered_and_scattered_at_any_alignment(void **state) {
    (void)state;
    enum { ITEMS = 12, ROOM = 40000, BYTES = ITEMS * ROOM };
    for (int gathers = 0; gathers < 2; gathers++) {
        uint8_t *apart = noise(BYTES, 1), *together = noise(BYTES, 2);
        uint8_t *strided = upload(apart, BYTES), *packed = upload(together, BYTES);
        codec_rows rows[ITEMS];
        for (uint32_t i = 0; i < ITEMS; i++) {
            const uint32_t unit = i % 3 == 0 ? 16 : i % 3, count = i < 3 ? 1 : 1 + below(40);
            const uint32_t size = unit * (1 + below(30000 / count / unit)), stride = size + unit * below(8);
            const size_t from = i * ROOM + unit * below(8), to = i * ROOM + unit * below(8);
            rows[i] = (codec_rows){strided + from, packed + to, stride, size, count};
            for (size_t row = 0; row < count; row++) {
                uint8_t *one = apart + from + row * stride, *other = together + to + row * size;
                memcpy(gathers ? other : one, gathers ? one : other, size);
            }
        }
        launch_rows(rows, ITEMS, gathers);
        strided = download(strided, BYTES), packed = download(packed, BYTES);
        assert_true(!memcmp(strided, apart, BYTES) && !memcmp(packed, together, BYTES));
        free(strided), free(packed), free(apart), free(together);
    }
}

static int run_group(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_size_and_range_matches_the_cpu),
        cmocka_unit_test(test_the_first_damaged_job_is_reported_and_the_others_decode),
        cmocka_unit_test(test_hostile_frames_get_the_same_verdict_and_stay_in_bounds),
        cmocka_unit_test(test_rows_are_gathered_and_scattered_at_any_alignment),
        cmocka_unit_test(test_loading_never_blocks_and_happens_once),
        cmocka_unit_test(test_loading_waits_for_the_default_stream_outside_the_driver),
        cmocka_unit_test(test_a_device_without_kernels_says_why),
        cmocka_unit_test(test_loading_is_tried_again_after_the_gpu_was_full),
    };
    tl_error error;
    context_guard guard;
    if (strncmp(subject, "cuda", 4) != 0 && strcmp(subject, "cpu") != 0) return 0;
    device = open_subject();
    gpu = device->ops == &cuda_ops ? (gpu_device *)device : NULL;
    if (gpu) {
        assert_ok(gpu_enter(device, &guard, &error));
        assert_int_equal(gpu->driver->call.stream_create(&stream, GPU_STREAM_NON_BLOCKING), GPU_SUCCESS);
    }
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    if (gpu) {
        assert_int_equal(gpu->driver->call.stream_destroy(stream), GPU_SUCCESS);
        gpu_leave(&guard);
    }
    device->ops->close(device);
    return failures;
}

int main(int count, char **arguments) {
    return run_on_devices(run_group, count, arguments);
}
