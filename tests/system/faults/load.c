/* Loading: the right bytes, or an error. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <xxhash.h>

#include "engine/state.h"
#include "system/faults/inject.h"
#include "system/faults/model.h"

enum { CUT_TENSOR = 1, FIRST_COLUMN = 3, COLUMN_STEP = 2, COLUMNS = 100 };

static void require_old(const uint8_t *bytes, size_t tensor) {
    require(memcmp(bytes, model_bytes(OLD) + model_offset(tensor), model_size(tensor)) == 0, "wrong bytes");
}

static tl_status load_whole(const run *self, tl_error *error) {
    model_version found;
    return model_load(self->engine, self->device, model_source(self).text, NULL, &found, error);
}

static tl_status load_uncached(const run *self, tl_error *error) {
    const tl_checkpoint_options options = {.size = sizeof options, .cache = ""};
    model_version found;
    return model_load(self->engine, self->device, model_source(self).text, &options, &found, error);
}

/* Each of these is given the targets of a whole load. */
typedef tl_status way_to_load(const run *self, tl_checkpoint *checkpoint, tl_target *targets, tl_error *error);

static tl_status convert_columns(const run *self, tl_checkpoint *checkpoint, tl_target *targets, tl_error *error) {
    const uint64_t *shape = model_tensors[CUT_TENSOR].shape;
    const tl_range slice[] = {{0, shape[0], 1}, {FIRST_COLUMN, FIRST_COLUMN + COLUMNS * COLUMN_STEP, COLUMN_STEP}};
    tl_target *cut = &targets[CUT_TENSOR];
    cut->slice = slice;
    cut->dtype = TL_DTYPE_BF16;
    cut->bytes = shape[0] * COLUMNS * sizeof(uint16_t);
    TRY(load_targets(self->engine, checkpoint, NULL, cut, 1, error));

    const uint16_t *loaded = (uint16_t *)view_of(cut->memory, cut->bytes);
    const uint32_t *stored = (const uint32_t *)(model_bytes(OLD) + model_offset(CUT_TENSOR));
    for (size_t i = 0; i < shape[0] * COLUMNS; i++)
        require(loaded[i] == stored[i / COLUMNS * shape[1] + FIRST_COLUMN + i % COLUMNS * COLUMN_STEP] >> 16,
                "wrong bytes");
    return TL_OK;
}

/* So many pieces of one window go to the driver in one call. */
static tl_status row_by_row(const run *self, tl_checkpoint *checkpoint, tl_target *targets, tl_error *error) {
    enum { ROWS = 8 };
    const uint64_t columns = model_tensors[0].shape[1], row_bytes = columns * sizeof(float);
    tl_range slices[ROWS][2];
    tl_target rows[ROWS];
    for (uint64_t i = 0; i < ROWS; i++) {
        slices[i][0] = (tl_range){i, i + 1, 1};
        slices[i][1] = (tl_range){0, columns, 1};
        rows[i] = targets[0];
        rows[i].slice = slices[i];
        rows[i].bytes = row_bytes;
        rows[i].memory.offset += i * row_bytes;
    }
    TRY(load_targets(self->engine, checkpoint, NULL, rows, ROWS, error));
    require(memcmp(view_of(targets[0].memory, ROWS * row_bytes), model_bytes(OLD), ROWS * row_bytes) == 0,
            "wrong bytes");
    return TL_OK;
}

static bool receive(void *context, const tl_piece *piece) {
    require(memcmp(piece->bytes, (const uint8_t *)piece->context + piece->offset, piece->size) == 0, "wrong bytes");
    *(uint64_t *)context += piece->size;
    return true;
}

static tl_status call_back(const run *self, tl_checkpoint *checkpoint, tl_target *targets, tl_error *error) {
    uint64_t received = 0;
    const tl_transfer_options options = {.size = sizeof options, .receive = receive, .context = &received};
    for (size_t i = 0; i < TENSORS; i++) {
        targets[i].memory = (tl_memory){0};
        targets[i].context = (void *)(model_bytes(OLD) + model_offset(i));
    }
    TRY(load_targets(self->engine, checkpoint, &options, targets, TENSORS, error));
    require(received == model_offset(TENSORS), "the pieces do not add up");
    return TL_OK;
}

static tl_status read_in_turn(const run *self, tl_checkpoint *checkpoint, tl_target *targets, tl_error *error) {
    (void)self;
    tl_reader *reader;
    TRY(tl_reader_create(checkpoint, &reader, error));
    tl_status status = TL_OK;
    for (size_t i = 0; i < TENSORS && (status = tl_reader_read(reader, &targets[i], 1, NULL, error)) == TL_OK; i++)
        require_old(view_of(targets[i].memory, targets[i].bytes), i);
    tl_reader_destroy(reader);
    return status;
}

static tl_status digest(const run *self, tl_checkpoint *checkpoint, tl_target *targets, tl_error *error) {
    uint64_t sum;
    TRY(load_targets(self->engine, checkpoint, NULL, targets, 1, error));
    TRY(tl_memory_digest(targets[0].memory, targets[0].bytes, NULL, &sum, error));
    require(sum == XXH3_64bits(model_bytes(OLD), model_size(0)), "a wrong digest");
    return TL_OK;
}

static const uint8_t *mapping;

static void map_source(const run *self) {
    const int file = open(model_source(self).text, O_RDONLY);
    const long before = held.mapped_bytes;
    mapping = mmap(NULL, (size_t)lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    require(mapping != MAP_FAILED, "cannot map the model");
    held.mapped_bytes = before; /* it lasts as long as the process */
    close(file);
}

/* The last tensor comes from the heap, and the others from a mapping of the file. */
static tl_status upload(const run *self, tl_checkpoint *checkpoint, tl_target *targets, tl_error *error) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(checkpoint);
    tl_copy copies[TENSORS];
    for (size_t i = 0; i < TENSORS; i++) {
        const uint8_t *mapped = mapping + info->tensors[targets[i].tensor]->offset;
        copies[i] = (tl_copy){i + 1 < TENSORS ? mapped : model_bytes(OLD) + model_offset(i), targets[i].memory,
                              targets[i].bytes};
    }
    tl_transfer *transfer;
    TRY(tl_transfer_create(self->engine, NULL, &transfer, error));
    tl_status status = tl_upload(transfer, copies, TENSORS, error);
    if (status == TL_OK) status = tl_transfer_wait(transfer, TL_FOREVER, error);
    tl_transfer_destroy(transfer);
    for (size_t i = 0; status == TL_OK && i < TENSORS; i++)
        require_old(view_of(targets[i].memory, targets[i].bytes), i);
    return status;
}

/* A long load pins its buffers in groups. */
static tl_status load_as_if_long(const run *self, tl_checkpoint *checkpoint, tl_target *targets, tl_error *error) {
    const tl_transfer_options options = {.size = sizeof options, .total_bytes = 100 * MIB};
    TRY(load_targets(self->engine, checkpoint, &options, targets, TENSORS, error));
    for (size_t i = 0; i < TENSORS; i++) require_old(view_of(targets[i].memory, targets[i].bytes), i);
    return TL_OK;
}

enum { COLUMNS_AS_BF16, ROW_BY_ROW, CALLBACK, READER, DIGEST, UPLOAD, AS_IF_LONG };

static tl_status load_otherwise(const run *self, tl_error *error) {
    static way_to_load *const ways[] = {[COLUMNS_AS_BF16] = convert_columns,
                                        [ROW_BY_ROW] = row_by_row,
                                        [CALLBACK] = call_back,
                                        [READER] = read_in_turn,
                                        [DIGEST] = digest,
                                        [UPLOAD] = upload,
                                        [AS_IF_LONG] = load_as_if_long};
    tl_checkpoint *checkpoint;
    tl_memory memory = {0};
    tl_target targets[TENSORS];
    TRY(tl_checkpoint_open(self->engine, model_source(self).text, NULL, &checkpoint, error));
    tl_status status = tl_memory_allocate(self->device, model_offset(TENSORS), &memory, error);
    if (status == TL_OK) {
        memset(view_of(memory, model_offset(TENSORS)), 0, model_offset(TENSORS));
        model_targets(checkpoint, memory, targets);
        status = ways[self->scenario->variant](self, checkpoint, targets, error);
    }
    tl_memory_free(memory);
    tl_checkpoint_close(checkpoint);
    return status;
}

/* The engine maps nothing if it was slow to look at the GPU. */
static tl_status load_until_mapped(const run *self, tl_checkpoint *checkpoint, tl_memory memory, tl_error *error) {
    const uint64_t size = model_offset(TENSORS);
    const tl_transfer_options large = {.size = sizeof large, .total_bytes = GIB};
    const tl_target all = {.memory = memory, .bytes = tl_checkpoint_describe(checkpoint)->bytes};
    for (int tries = 0; tries < 100; tries++) {
        memset(view_of(memory, all.bytes), 0, all.bytes);
        TRY(load_targets(self->engine, checkpoint, &large, &all, 1, error));
        for (size_t i = 0; i < all.bytes / size; i++)
            require(memcmp(view_of(memory, all.bytes) + i * size, model_bytes(OLD), size) == 0, "wrong bytes");
        bool mapped;
        TRY(find_zero_copy(self->engine, &mapped, error));
        if (mapped || inject_struck(NULL)) return TL_OK;
    }
    complain("nothing went by zero-copy");
}

static tl_status load_zero_copy(const run *self, tl_error *error) {
    tl_checkpoint *checkpoint;
    tl_memory memory = {0};
    self->engine->windows.trial = (zero_copy_trial){.staged = {.bytes = 1e9, .seconds = 100}}; /* slow CPU cores */
    TRY(tl_checkpoint_open(self->engine, model_source(self).text, NULL, &checkpoint, error));
    tl_status status = tl_memory_allocate(self->device, tl_checkpoint_describe(checkpoint)->bytes, &memory, error);
    if (status == TL_OK) status = load_until_mapped(self, checkpoint, memory, error);
    tl_memory_free(memory);
    tl_checkpoint_close(checkpoint);
    return status;
}

static void take_a_role(const run *self) {
    (void)self;
    setenv("AWS_PROFILE", "role", 1);
}

static void stage_in_mapped_memory(const run *self) {
    (void)self;
    setenv("TENSORLIFT_VULKAN_STAGING", "mapped", 1);
}

const scenario load_scenarios[] = {
    {"load/file", "cuda:0", "model.safetensors", .reaches = "cuMemcpyHtoDAsync_v2", .attempt = load_whole},
    {"load/shards", "cpu", "shards", .reaches = "opendir", .attempt = load_whole},
    {"load/index-nfs", "cpu", "shards/model.safetensors", .network_volume = true, .reaches = "getline",
     .attempt = load_whole},
    {"load/gguf-direct", "cpu", "model.gguf", .io = TL_IO_DIRECT, .reaches = "pread", .attempt = load_whole},
    {"load/pytorch-nfs", "cuda:0", "model.pt", .network_volume = true, .reaches = "getline", .attempt = load_whole},
    {"load/zero-copy", "cuda:0", "repeats.safetensors", .reaches = "madvise", .attempt = load_zero_copy},
    {"load/zero-copy-tlpack", "cuda:0", "repeats.tlpack", .full = true, .reaches = "madvise",
     .attempt = load_zero_copy},
    {"load/pytorch-http", "cpu", "http:model.pt", .full = true, .reaches = "curl_multi_perform", .attempt = load_whole},
    {"load/pytorch-legacy", "cpu", "legacy.pt", .full = true, .reaches = "pread", .attempt = load_whole},
    {"load/tlpack-columns", "cuda:0", "model.tlpack", COLUMNS_AS_BF16, .full = true, .reaches = "pread",
     .attempt = load_otherwise},
    {"load/tlpack-gds", "cuda:0", "model.tlpack", .gds = true, .full = true, .reaches = "cuLaunchKernel",
     .attempt = load_whole},
    {"load/tlpack-gpu", "cuda:0", "model.tlpack", .reaches = "cuLaunchKernel", .attempt = load_whole},
    {"load/tlpack-http", "cpu", "http:model.tlpack", .reaches = "curl_multi_perform", .attempt = load_whole},
    {"load/gds", "cuda:0", "model.gguf", .gds = true, .reaches = "cufile_Read", .attempt = load_whole},
    {"load/http", "cpu", "http:model.gguf", .reaches = "curl_multi_perform", .attempt = load_whole},
    {"load/s3-folder", "cpu", "s3://bucket/shards", .reaches = "curl_multi_perform", .attempt = load_whole},
    {"load/s3-role", "cpu", "s3://bucket/model.gguf", .reaches = "posix_spawnp", .prepare = take_a_role,
     .attempt = load_whole},
    {"load/hub", "cpu", "hf://org/repo/shards", .reaches = "curl_multi_perform", .attempt = load_uncached},
    {"load/hip", "hip:0", "model.gguf", .reaches = "hipMemcpyHtoDAsync", .attempt = load_whole},
    {"load/vulkan", LAVAPIPE, "model.gguf", .reaches = "vkQueueSubmit", .attempt = load_whole},
    {"load/vulkan-mapped", LAVAPIPE, "model.gguf", .reaches = "vkMapMemory", .prepare = stage_in_mapped_memory,
     .attempt = load_whole},
    {"load/columns", "cuda:0", "model.gguf", COLUMNS_AS_BF16, .reaches = "pread", .attempt = load_otherwise},
    {"load/rows", "cuda:0", "model.gguf", ROW_BY_ROW, .reaches = "cuMemcpyBatchAsync_v2", .attempt = load_otherwise},
    {"load/groups", "cuda:0", "model.gguf", AS_IF_LONG, .threads = 6, .full = true, .reaches = "cuEventCreate",
     .attempt = load_otherwise},
    {"load/callback", "cpu", "model.gguf", CALLBACK, .reaches = "pread", .attempt = load_otherwise},
    {"load/reader-nfs", "cpu", "model.gguf", READER, .network_volume = true, .reaches = "getline",
     .attempt = load_otherwise},
    {"load/digest", "cuda:0", "model.gguf", DIGEST, .reaches = "XXH3_createState", .attempt = load_otherwise},
    {"load/upload", "cuda:0", "model.gguf", UPLOAD, .reaches = "getline", .prepare = map_source,
     .attempt = load_otherwise},
    {0},
};
