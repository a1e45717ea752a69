#include "checkpoint/gather.h"

#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/arithmetic.h"
#include "base/array.h"
#include "os/system.h"
#include "storage/backend.h"

enum {
    READ_BYTES = 4 << 20,   /* of the source at a time */
    LOCAL_REACH = 1 << 20,  /* what a request may read beyond its share, rather than use a band */
    TILE_RUNS = 1024,       /* few enough for both sides of a transposition to stay in the core's cache */
    SPACING = 64 << 20,     /* between views, so that each has its own requests */
    BAND_BYTES = 128 << 20, /* each band of a transposed tensor may cost a pass over all of it */
};

/* A request for a few rows of a transposed tensor touches all of its storage. So the first request gathers a whole
 * band of the result, and the last one frees it. */
typedef struct band {
    cancellable_mutex lock;
    uint8_t *bytes;
    uint64_t unread;
} band;

typedef struct axis {
    uint64_t count, from, to; /* the last two are strides in bytes: in the source, and in the result */
} axis;

typedef struct view {
    uint64_t at, size, offset;
    axis *axes; /* innermost first; the first is the bytes of a run */
    uint32_t rank;
    band *bands;
    size_t band_count; /* 0 if each request can gather for itself */
} view;

typedef struct gathered_file {
    storage_file base;
    storage_file *source;
    view *views;
    size_t count, capacity;
    arena memory;
} gathered_file;

/* One request's work on a box of a view. The functions below narrow the counts, and restore them. */
typedef struct gathering {
    storage_file *source;
    axis axes[MAX_DIMENSIONS + 1];
    uint32_t rank;
    uint8_t *buffer;
    size_t capacity;
    cancel_token *cancel;
    tl_error *error;
} gathering;

static uint64_t reach_of(const axis *axes, uint32_t rank) {
    uint64_t reach = 1;
    for (uint32_t i = 0; i < rank; i++) reach += (axes[i].count - 1) * axes[i].from;
    return reach;
}

static inline void copy_runs(const axis *along, size_t run, const uint8_t *from, uint8_t *to) {
    for (uint64_t i = 0, count = along->count, in = along->from, out = along->to; i < count; i++)
        memcpy(to + i * out, from + i * in, run);
}

/* Loops over the first `rank` axes, with `inner` innermost. */
static void copy_tile(const axis *axes, uint32_t rank, const axis *inner, const uint8_t *from, uint8_t *to) {
    while (rank > 1 && (&axes[rank - 1] == inner || axes[rank - 1].count == 1)) rank--;
    if (rank > 1) {
        const axis *outer = &axes[rank - 1];
        for (uint64_t i = 0; i < outer->count; i++)
            copy_tile(axes, rank - 1, inner, from + i * outer->from, to + i * outer->to);
        return;
    }
    switch (axes->count) { /* a constant size makes each copy one instruction */
    case 1: copy_runs(inner, 1, from, to); break;
    case 2: copy_runs(inner, 2, from, to); break;
    case 4: copy_runs(inner, 4, from, to); break;
    default: copy_runs(inner, axes->count, from, to);
    }
}

static void copy_box(gathering *self, const uint8_t *from, uint8_t *to) {
    axis single = {.count = 1}, *longest = &single;
    uint64_t runs = 1;
    for (axis *next = self->axes + 1; next < self->axes + self->rank; next++) {
        runs *= next->count;
        if (next->count > longest->count) longest = next;
    }
    if (runs <= TILE_RUNS) {
        const bool writes_in_order = self->rank > 1 && self->axes[1].count >= 16;
        copy_tile(self->axes, self->rank, writes_in_order ? &self->axes[1] : longest, from, to);
        return;
    }
    const uint64_t count = longest->count, half = longest->count = count / 2;
    copy_box(self, from, to);
    longest->count = count - half;
    copy_box(self, from + half * longest->from, to + half * longest->to);
    longest->count = count;
}

static tl_status read_and_copy(gathering *self, uint64_t offset, size_t size, uint8_t *to) {
    TRY(cancel_token_check(self->cancel, self->error));
    if (!ARRAY_RESERVE(self->buffer, self->capacity, size)) return OUT_OF_MEMORY(self->error);
    TRY(storage_read_bytes(self->source, offset, size, self->buffer, self->cancel, self->error));
    copy_box(self, self->buffer, to);
    cancel_token_heartbeat(self->cancel);
    return TL_OK;
}

/* Halves the box where it is widest in the source, until one read covers it without large gaps. */
static tl_status gather_box(gathering *self, uint64_t offset, uint8_t *to) {
    axis *widest = self->axes;
    for (axis *next = self->axes; next < self->axes + self->rank; next++)
        if (reach_of(next, 1) > reach_of(widest, 1)) widest = next;
    const uint64_t reach = reach_of(self->axes, self->rank), inner = reach - reach_of(widest, 1) + 1;
    const uint64_t max_gap = volume_is_remote(self->source->kind) ? MIB : 16 * KIB;
    if (reach <= READ_BYTES && widest->from <= inner + max_gap) return read_and_copy(self, offset, reach, to);

    const uint64_t count = widest->count, half = widest->count = count / 2;
    TRY(gather_box(self, offset, to));
    widest->count = count - half;
    TRY(gather_box(self, offset + half * widest->from, to + half * widest->to));
    widest->count = count;
    return TL_OK;
}

/* Gathers a range of a view's result as the largest boxes that fit: at most two for each axis. */
static tl_status gather_range(gathering *self, const view *from, uint64_t start, uint64_t size, uint8_t *out) {
    for (uint64_t done = 0; done < size;) {
        const uint64_t at = start + done;
        uint64_t offset = from->offset + at % from->axes->count;
        self->axes[0] = (axis){from->axes->count, 1, 1};
        self->rank = 1;
        for (const axis *next = from->axes + 1; next < from->axes + from->rank; next++) {
            offset += at / next->to % next->count * next->from;
            if (at % next->to == 0 && next->to <= size - done) self->axes[self->rank++] = *next;
        }
        axis *outer = &self->axes[self->rank - 1];
        outer->count = smaller(outer->count - at / outer->to % outer->count, (size - done) / outer->to);
        TRY(gather_box(self, offset, out + done));
        done += outer->count * outer->to;
    }
    return TL_OK;
}

/* The range lies within the band, which is locked. */
static tl_status read_band(gathering *self, const view *from, uint64_t start, uint64_t size, uint8_t *out) {
    band *own = &from->bands[start / BAND_BYTES];
    if (!own->bytes) {
        const uint64_t first = round_down(start, BAND_BYTES);
        own->unread = smaller(BAND_BYTES, from->size - first);
        if (size == own->unread) return gather_range(self, from, start, size, out);
        uint8_t *bytes = malloc(own->unread);
        if (bytes) os_pages_prefer_huge(bytes, own->unread);
        const tl_status status =
            bytes ? gather_range(self, from, first, own->unread, bytes) : OUT_OF_MEMORY(self->error);
        if (status != TL_OK) {
            free(bytes);
            return status;
        }
        own->bytes = bytes;
    }
    memcpy(out, own->bytes + start % BAND_BYTES, size);
    own->unread -= smaller(own->unread, size);
    if (own->unread) return TL_OK;
    free(own->bytes);
    own->bytes = NULL;
    return TL_OK;
}

static tl_status read_view(gathering *self, const view *from, uint64_t start, uint64_t end, uint8_t *out) {
    if (!from->band_count) return gather_range(self, from, start, end - start, out);
    for (uint64_t size; start < end; start += size, out += size) {
        size = smaller(end - start, BAND_BYTES - start % BAND_BYTES);
        cancellable_mutex *lock = &from->bands[start / BAND_BYTES].lock;
        TRY(cancellable_lock(lock, self->cancel, self->error));
        const tl_status status = read_band(self, from, start, size, out);
        cancellable_unlock(lock);
        TRY(status);
    }
    return TL_OK;
}

static tl_status gathered_read(storage_file *file, storage_io *io, tl_error *error) {
    const gathered_file *self = (gathered_file *)file;
    io->path = "gather";
    io->reason = "the tensor is stored with strides";
    size_t low = 0;
    for (size_t high = self->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (self->views[middle].at + self->views[middle].size <= io->offset)
            low = middle + 1;
        else
            high = middle;
    }
    gathering work = {.source = self->source, .cancel = io->cancel, .error = error};
    const uint64_t end = io->offset + io->size;
    tl_status status = TL_OK;
    for (const view *next = self->views + low; next < self->views + self->count && next->at < end && !status; next++) {
        const uint64_t start = larger(io->offset, next->at);
        status = read_view(&work, next, start - next->at, smaller(end - next->at, next->size),
                           io->buffer + (start - io->offset));
    }
    free(work.buffer);
    return status;
}

static void gathered_close(storage_file *file) {
    gathered_file *self = (gathered_file *)file;
    for (size_t i = 0; i < self->count; i++)
        for (size_t j = 0; j < self->views[i].band_count; j++) {
            free(self->views[i].bands[j].bytes);
            cancellable_destroy(&self->views[i].bands[j].lock);
        }
    storage_release(self->source);
    free(self->views);
    arena_release(&self->memory);
    free(self);
}

tl_status gather_open(storage_file *source, storage_file **file, tl_error *error) {
    static const storage_ops ops = {.read = gathered_read, .close = gathered_close};
    gathered_file *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    const tl_status status = storage_file_init(&self->base, &ops, source->name, error);
    if (status != TL_OK) {
        storage_release(&self->base);
        return status;
    }
    self->source = storage_retain(source);
    self->base.kind = source->kind;
    memcpy(self->base.volume, source->volume, sizeof source->volume);
    *file = &self->base;
    return TL_OK;
}

tl_status gather_add(storage_file *file, uint64_t offset, const slice_layout *layout, uint64_t *at, tl_error *error) {
    gathered_file *self = (gathered_file *)file;
    view added = {.at = round_up(file->size, SPACING) + SPACING,
                  .size = layout->bytes,
                  .offset = offset + layout->offset,
                  .rank = layout->axis_count + 1};
    added.axes = arena_allocate(&self->memory, added.rank, sizeof *added.axes);
    if (!added.axes || !ARRAY_RESERVE(self->views, self->capacity, self->count + 1)) return OUT_OF_MEMORY(error);
    added.axes[0] = (axis){layout->run, 1, 1};
    for (uint32_t i = 0; i < layout->axis_count; i++)
        added.axes[i + 1] =
            (axis){layout->axes[i].count, layout->axes[i].stride, added.axes[i].count * added.axes[i].to};

    if (reach_of(added.axes + 1, added.rank - 1 - (added.rank > 1)) > LOCAL_REACH) {
        added.band_count = round_up(added.size, BAND_BYTES) / BAND_BYTES;
        added.bands = arena_allocate(&self->memory, added.band_count, sizeof *added.bands);
        if (!added.bands) return OUT_OF_MEMORY(error);
        for (size_t i = 0; i < added.band_count; i++) cancellable_init(&added.bands[i].lock);
    }
    self->views[self->count++] = added;
    *at = added.at;
    file->size = added.at + added.size;
    return TL_OK;
}
