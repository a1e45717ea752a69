/* Saving: the name gives the old checkpoint or the new one, whole, and nothing else is left in the folder. */
#include <string.h>

#include "system/faults/inject.h"
#include "system/faults/model.h"

enum {
    SHARDED = 1,
    MERGED = 2 /* one file over shards */,
    PACKED = 3 /* shards of .tlpack over others */,
    SHARD_SIZE = 1070000,
    SHARDED_FILES = 3 /* two, and the index */
};

static path target(const run *self) {
    return path_in(self, self->scenario->variant == PACKED ? "model.tlpack" : "model.safetensors");
}

static bool saves_shards(const run *self) {
    return self->scenario->variant == SHARDED || self->scenario->variant == PACKED;
}

static tl_status add_and_commit(const run *self, tl_writer *writer, tl_memory memory, tl_error *error) {
    tl_source sources[TENSORS];
    for (size_t i = 0; i < TENSORS; i++) {
        sources[i] = (tl_source){.tensor = i, .bytes = model_size(i), .memory = memory};
        sources[i].memory.offset += model_offset(i);
    }
    tl_transfer *transfer;
    TRY(tl_transfer_create(self->engine, NULL, &transfer, error));
    tl_status status = tl_save(transfer, writer, sources, TENSORS, error);
    if (status == TL_OK) status = tl_transfer_wait(transfer, TL_FOREVER, error);
    tl_transfer_destroy(transfer);
    return status == TL_OK ? tl_writer_commit(writer, error) : status;
}

static tl_status save(const run *self, model_version which, bool sharded, tl_error *error) {
    const tl_writer_options options = {.size = sizeof options,
                                       .metadata = (const char *[]){"step", "9"},
                                       .metadata_count = 1,
                                       .shard_size = sharded ? SHARD_SIZE : 0};
    tl_memory memory;
    tl_writer *writer = NULL;
    TRY(tl_memory_allocate(self->device, model_offset(TENSORS), &memory, error));
    memcpy(view_of(memory, model_offset(TENSORS)), model_bytes(which), model_offset(TENSORS));
    tl_status status =
        tl_writer_open(self->engine, target(self).text, model_tensors, TENSORS, &options, &writer, error);
    if (status == TL_OK) status = add_and_commit(self, writer, memory, error);
    tl_writer_close(writer);
    tl_memory_free(memory);
    return status;
}

static void save_old(const run *self) {
    tl_error error;
    require_ok(save(self, OLD, self->scenario->variant != 0, &error));
}

static tl_status save_new(const run *self, tl_error *error) {
    return save(self, NEW, saves_shards(self), error);
}

static void inspect(const run *self, tl_status outcome) {
    tl_error error;
    tl_device *cpu;
    model_version found = OLD;
    require_ok(tl_device_open(self->engine, "cpu", &cpu, &error));
    const tl_status status = model_load(self->engine, cpu, target(self).text, NULL, &found, &error);
    require(status == TL_OK || (status == TL_ERROR_NOT_FOUND && !self->scenario->prepare),
            "there is no whole checkpoint: %s", error.message);
    require(outcome != TL_OK || found == NEW, "the save succeeded, and the old checkpoint is still there");

    /* Once new shards are the checkpoint, what a failure leaves of the old ones goes with the next save. */
    const bool sharded = saves_shards(self) || (self->scenario->variant == MERGED && found == OLD);
    if (inject_struck("remove") || (self->scenario->variant && outcome != TL_OK && found == NEW)) return;
    const size_t files = status != TL_OK ? 0 : sharded ? SHARDED_FILES : 1;
    /* A lock file may be removed only by a process that has seen it under its name. */
    const size_t locks = inject_struck("fstat64") || inject_struck("lstat64") ? files_like(self, "*.saving") : 0;
    require_soon(files_like(self, "*") == files + locks, "the folder holds %zu files, not %zu", files_like(self, "*"),
                 files);
}

#define SAVING .attempt = save_new, .inspect = inspect

const scenario save_scenarios[] = {
    {"save/new", "cuda:0", .reaches = "fallocate64", SAVING},
    {"save/over-direct", "cpu", .io = TL_IO_DIRECT, .reaches = "rename", .prepare = save_old, SAVING},
    {"save/gds", "cuda:0", .gds = true, .reaches = "cufile_Write", SAVING},
    {"save/hip", "hip:0", .reaches = "hipMemcpyDtoHAsync", SAVING},
    {"save/vulkan", LAVAPIPE, .reaches = "vkQueueSubmit", SAVING},
    {"save/shards-disk", "cpu", NULL, SHARDED, .reaches = "remove", .prepare = save_old, SAVING},
    {"save/shards-nfs", "cpu", NULL, SHARDED, .network_volume = true, .reaches = "link", .prepare = save_old, SAVING},
    {"save/merge", "cpu", NULL, MERGED, .reaches = "getxattr", .prepare = save_old, SAVING},
    {"save/tlpack", "cuda:0", NULL, PACKED, .reaches = "ftruncate64", .prepare = save_old, SAVING},
    {0},
};
