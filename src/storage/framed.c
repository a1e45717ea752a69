#include "storage/framed.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "storage/backend.h"

/* Of stored bytes at a time: several frames, which are decoded while the core's own cache has them. */
enum { STEP_BYTES = 1 << 20 };

typedef struct framed_file {
    storage_file base;
    frame_table table;
    uint64_t offsets[];
} framed_file;

/* A run keeps its buffer, so that a frame that two reads share is fetched once and a connection never goes back. */
typedef struct bounce {
    void *cursor;        /* the stored file's */
    uint64_t start, end; /* the stored bytes that it holds */
    const char *path, *reason;
    uint8_t room[];
} bounce;

size_t frame_holding(const frame_table *table, uint64_t decoded_offset) {
    size_t low = 0;
    for (size_t high = table->count; high - low > 1;) {
        const size_t middle = low + (high - low) / 2;
        if (table->decoded_at[middle] <= decoded_offset)
            low = middle;
        else
            high = middle;
    }
    return low;
}

tl_status frame_damaged(const frame_table *table, size_t frame, tl_error *error) {
    return FAIL(error, TL_ERROR_FORMAT,
                "%s is damaged: frame %zu, at byte %" PRIu64 ", fails its check. Download or copy it again.",
                table->stored->name, frame, table->stored_at[frame]);
}

/* Where the last frame of a decoded range ends in the stored file. */
static uint64_t stored_end(const frame_table *table, uint64_t decoded_end) {
    return table->stored_at[frame_holding(table, decoded_end - 1) + 1];
}

static uint8_t *first_byte(bounce *self, uint64_t start, uint32_t alignment) {
    return self->room + -(uintptr_t)self->room % alignment + start % alignment;
}

/* Makes the buffer hold a stored range. */
static tl_status fetch(const frame_table *table, bounce *self, storage_io *io, uint64_t start, uint64_t end,
                       tl_error *error) {
    const uint32_t alignment = table->stored->alignment;
    uint8_t *bytes = first_byte(self, start, alignment);
    const size_t kept = start >= self->start && start < self->end ? smaller(self->end, end) - start : 0;
    if (kept) memmove(bytes, first_byte(self, self->start, alignment) + (start - self->start), kept);
    self->start = self->end = start;

    storage_io stored = *io;
    stored.offset = start + kept;
    stored.size = end - stored.offset;
    stored.buffer = bytes + kept;
    stored.run_end = stored_end(table, larger(io->run_end, io->offset + io->size));
    stored.cursor = self->cursor;
    const tl_status status = storage_read(table->stored, &stored, error);
    self->cursor = stored.cursor;
    TRY(status);
    self->end = end;
    if (stored.size) self->path = stored.path, self->reason = stored.reason;
    io->path = self->path;
    io->reason = self->reason;
    io->warning = stored.warning;
    return TL_OK;
}

static bool decode(const frame_table *table, size_t frame, uint8_t *stored, const storage_io *io) {
    const uint64_t start = table->decoded_at[frame], end = table->decoded_at[frame + 1];
    const uint64_t from = larger(start, io->offset), to = smaller(end, io->offset + io->size);
    return table->codec->decode(&(codec_job){
        .stored = stored,
        .decoded = io->buffer + (from - io->offset),
        .seed = table->seed + frame,
        .stored_size = frame_stored_size(table, frame),
        .frame_size = (uint32_t)(end - start),
        .skip = (uint32_t)(from - start),
        .size = (uint32_t)(to - from),
    });
}

static tl_status read_frames(const frame_table *table, bounce *self, storage_io *io, tl_error *error) {
    const size_t last = frame_holding(table, io->offset + io->size - 1);
    for (size_t frame = frame_holding(table, io->offset); frame <= last;) {
        const uint64_t start = table->stored_at[frame];
        size_t end = frame + 1;
        while (end <= last && table->stored_at[end + 1] - start <= STEP_BYTES) end++;
        TRY(cancel_token_check(io->cancel, error));
        TRY(fetch(table, self, io, start, table->stored_at[end], error));
        uint8_t *bytes = first_byte(self, start, table->stored->alignment);
        for (; frame < end; frame++)
            if (!decode(table, frame, bytes + (table->stored_at[frame] - start), io))
                return frame_damaged(table, frame, error);
        cancel_token_heartbeat(io->cancel);
    }
    return TL_OK;
}

static void framed_end_run(storage_file *file, void *cursor) {
    storage_end_run(file->frames->stored, &(storage_io){.cursor = ((bounce *)cursor)->cursor});
    free(cursor);
}

static tl_status framed_supports(storage_file *file, tl_io mode, tl_error *error) {
    (void)file, (void)mode;
    return FAIL(error, TL_ERROR_UNSUPPORTED, "it is compressed");
}

static tl_status framed_read(storage_file *file, storage_io *io, tl_error *error) {
    if (io_is_on_device(io->mode)) return framed_supports(file, io->mode, error);
    const storage_file *stored = file->frames->stored;
    bounce *self = io->cursor;
    if (!self) {
        self = malloc(sizeof *self + smaller(STEP_BYTES, stored->size) + 3 * (size_t)stored->alignment);
        if (!self) return OUT_OF_MEMORY(error);
        *self = (bounce){0};
    }
    const tl_status status = read_frames(file->frames, self, io, error);
    io->cursor = status == TL_OK && io->run_end > io->offset + io->size ? self : NULL;
    if (!io->cursor) framed_end_run(file, self);
    return status;
}

static double framed_cached_fraction(storage_file *file, uint64_t offset, uint64_t size) {
    const frame_table *table = file->frames;
    const uint64_t start = table->stored_at[frame_holding(table, offset)];
    return storage_cached_fraction(table->stored, start, size ? stored_end(table, offset + size) - start : 0);
}

static void framed_close(storage_file *file) {
    storage_release(file->frames->stored);
    free(file);
}

tl_status framed_open(const frame_table *table, storage_file **file, tl_error *error) {
    static const storage_ops ops = {.read = framed_read,
                                    .end_run = framed_end_run,
                                    .cached_fraction = framed_cached_fraction,
                                    .supports = framed_supports,
                                    .close = framed_close};
    const size_t entries = table->count + 1, bytes = entries * sizeof(uint64_t);
    const size_t size_bytes = table->sizes ? table->count * sizeof *table->sizes : 0;
    framed_file *self = calloc(1, sizeof *self + 2 * bytes + size_bytes);
    if (!self) return OUT_OF_MEMORY(error);
    const storage_file *stored = storage_retain(table->stored);
    self->table = *table;
    self->table.decoded_at = memcpy(self->offsets, table->decoded_at, bytes);
    self->table.stored_at = memcpy(self->offsets + entries, table->stored_at, bytes);
    if (table->sizes) self->table.sizes = memcpy(self->offsets + 2 * entries, table->sizes, size_bytes);

    storage_file *base = &self->base;
    base->frames = &self->table;
    base->size = table->decoded_at[table->count];
    base->kind = stored->kind;
    base->has_modes = stored->has_modes;
    base->weak_identity = stored->weak_identity;
    memcpy(base->volume, stored->volume, sizeof base->volume);
    tl_status status = storage_file_init(base, &ops, stored->name, error);
    if (status == TL_OK && stored->identity && !(base->identity = text_copy(stored->identity)))
        status = OUT_OF_MEMORY(error);
    if (status == TL_OK)
        *file = base;
    else
        storage_release(base);
    return status;
}
