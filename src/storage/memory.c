/* Host memory as a file, so that the engine can transfer it like any other. */
#include "storage/memory.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "storage/backend.h"

typedef struct memory_range {
    const uint8_t *bytes;
    uint64_t offset, size; /* in the file */
} memory_range;

typedef struct memory_file {
    storage_file base;
    void (*release)(void *context);
    void *context;
    size_t range_count;
    memory_range ranges[]; /* in place of `base.memory` */
} memory_file;

static void name_path(storage_io *io) {
    io->path = "memory";
    io->reason = "the other end is in host memory";
}

static tl_status memory_read(storage_file *file, storage_io *io, tl_error *error) {
    (void)error;
    name_path(io);
    memcpy(io->buffer, file->memory + io->offset, io->size);
    return TL_OK;
}

static tl_status memory_write(storage_file *file, storage_io *io, tl_error *error) {
    (void)error;
    name_path(io);
    memcpy(file->memory + io->offset, io->buffer, io->size);
    return TL_OK;
}

static void memory_close(storage_file *file) {
    memory_file *self = (memory_file *)file;
    if (self->release) self->release(self->context);
    free(self);
}

static const memory_range *range_at(const memory_file *self, uint64_t offset) {
    size_t low = 0, high = self->range_count;
    while (high - low > 1) {
        const size_t middle = low + (high - low) / 2;
        *(self->ranges[middle].offset <= offset ? &low : &high) = middle;
    }
    return &self->ranges[low];
}

static tl_status ranges_read(storage_file *file, storage_io *io, tl_error *error) {
    (void)error;
    name_path(io);
    const memory_range *next = range_at((memory_file *)file, io->offset);
    for (size_t done = 0; done < io->size; next++) {
        const uint64_t lead = io->offset + done - next->offset, size = smaller(next->size - lead, io->size - done);
        memcpy(io->buffer + done, next->bytes + lead, size);
        done += size;
    }
    return TL_OK;
}

static const storage_ops memory_ops = {.read = memory_read, .write = memory_write, .close = memory_close};
static const storage_ops ranges_ops = {.read = ranges_read, .close = memory_close};

static tl_status create(const storage_ops *ops, size_t ranges, storage_file **file, tl_error *error) {
    memory_file *self = calloc(1, sizeof *self + ranges * sizeof *self->ranges);
    if (!self) return OUT_OF_MEMORY(error);
    const tl_status status = storage_file_init(&self->base, ops, "the data in memory", error);
    if (status != TL_OK) {
        storage_release(&self->base);
        return status;
    }
    self->base.kind = VOLUME_RAM;
    text_print(self->base.volume, sizeof self->base.volume, "memory");
    *file = &self->base;
    return TL_OK;
}

tl_status storage_open_memory(void *bytes, uint64_t size, storage_file **file, tl_error *error) {
    return storage_own_memory(bytes, size, NULL, NULL, file, error);
}

tl_status storage_own_memory(void *bytes, uint64_t size, void (*release)(void *context), void *context,
                             storage_file **file, tl_error *error) {
    TRY(create(&memory_ops, 0, file, error));
    memory_file *self = (memory_file *)*file;
    self->release = release;
    self->context = context;
    self->base.memory = bytes;
    self->base.size = size;
    return TL_OK;
}

tl_status storage_open_ranges(size_t capacity, storage_file **file, tl_error *error) {
    return create(&ranges_ops, capacity, file, error);
}

void storage_append_range(storage_file *file, const void *bytes, uint64_t size) {
    memory_file *self = (memory_file *)file;
    memory_range *last = self->range_count ? &self->ranges[self->range_count - 1] : NULL;
    if (last && last->bytes + last->size == bytes)
        last->size += size;
    else if (size)
        self->ranges[self->range_count++] = (memory_range){bytes, file->size, size};
    file->size += size;
}
