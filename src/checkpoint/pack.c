/* Each worker encodes the frames that its write completes. Then one at a time appends the frames that are next. */
#include "checkpoint/pack.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "format/tlpack.h"
#include "os/system.h"
#include "storage/backend.h"
#include "storage/framed.h"
#include "storage/temp_file.h"

enum {
    MIN_OWN_FRAMES = 64 << 10,   /* a smaller tensor shares frames, */
    MIN_OF_ONE_DTYPE = 16 << 10, /* even with other dtypes where a cut would leave less than this */
};

/* Buffers are reused: with one from malloc for each frame, page faults took longer than encoding. */
typedef union frame_buffer {
    union frame_buffer *next_spare;
    uint8_t bytes[LOSSLESS_HEADER_BYTES + LOSSLESS_FRAME_BYTES];
} frame_buffer;

typedef struct frame {
    /* The original's bytes while parts are missing; then the stored ones; NULL once those are in the temp file. */
    _Atomic(uint8_t *) bytes;
    _Atomic uint32_t filled, stored_size; /* the latter is 0 until it is encoded */
    tl_dtype dtype;
} frame;

typedef struct packing_file {
    storage_file base;
    storage_file *temp;
    tlpack_header container;
    frame *frames;
    uint64_t *decoded_at;
    size_t frame_capacity, offset_capacity;

    struct packing_file *payer; /* whose buffers it uses: this one, or another that it retains */
    os_mutex spares_lock;
    frame_buffer *spares;
    _Atomic uint64_t held; /* the size of the buffers in use */
    uint64_t max_held;

    cancellable_mutex lock; /* for what follows, and the temp file */
    size_t next;            /* to append */
    uint64_t end;           /* where that goes; 0 before the first call */
} packing_file;

/* NULL if out of memory. */
static uint8_t *take_buffer(packing_file *payer) {
    os_lock(&payer->spares_lock);
    frame_buffer *taken = payer->spares;
    if (taken) payer->spares = taken->next_spare;
    os_unlock(&payer->spares_lock);
    if (!taken && !(taken = malloc(sizeof *taken))) return NULL;
    payer->held += sizeof *taken;
    return taken->bytes;
}

/* Accepts NULL. */
static void return_buffer(packing_file *payer, void *bytes) {
    frame_buffer *spare = bytes;
    if (!spare) return;
    os_lock(&payer->spares_lock);
    spare->next_spare = payer->spares;
    payer->spares = spare;
    os_unlock(&payer->spares_lock);
    payer->held -= sizeof *spare;
}

/* Cuts frames up to `end`. */
static bool cut(packing_file *self, uint64_t end, tl_dtype dtype) {
    for (size_t i; self->decoded_at[i = self->container.frame_count] < end; self->container.frame_count++) {
        if (!ARRAY_RESERVE(self->frames, self->frame_capacity, i + 1) ||
            !ARRAY_RESERVE(self->decoded_at, self->offset_capacity, i + 2))
            return false;
        self->frames[i] = (frame){.dtype = dtype};
        self->decoded_at[i + 1] = smaller(self->decoded_at[i] + LOSSLESS_FRAME_BYTES, end);
    }
    return true;
}

static int by_offset(const void *left, const void *right) {
    const pack_tensor *a = left, *b = right;
    if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
    return (a->size < b->size) - (a->size > b->size);
}

static bool cut_all(packing_file *self, const pack_plan *plan) {
    if (!ARRAY_RESERVE(self->decoded_at, self->offset_capacity, 1)) return false;
    self->decoded_at[0] = 0;
    qsort(plan->tensors, plan->tensor_count, sizeof *plan->tensors, by_offset);
    tl_dtype shared = TL_DTYPE_STORED;
    for (const pack_tensor *next = plan->tensors; next < plan->tensors + plan->tensor_count; next++) {
        const uint64_t at = self->decoded_at[self->container.frame_count];
        if (!next->size || next->offset + next->size <= at) continue;
        const uint64_t uncut = next->offset - smaller(at, next->offset);
        const bool is_large = next->size >= MIN_OWN_FRAMES;
        const bool starts = is_large || !at || (next->dtype != shared && uncut >= MIN_OF_ONE_DTYPE);
        if (starts && !cut(self, next->offset, shared)) return false;
        if (starts || next->size >= uncut) shared = next->dtype;
        if (is_large && !cut(self, next->offset + next->size, next->dtype)) return false;
    }
    return cut(self, plan->size, shared);
}

static uint32_t decoded_size(const packing_file *self, size_t number) {
    return (uint32_t)(self->decoded_at[number + 1] - self->decoded_at[number]);
}

static size_t frame_at(const packing_file *self, uint64_t offset) {
    return frame_holding(&(frame_table){.count = self->container.frame_count, .decoded_at = self->decoded_at}, offset);
}

/* Where a frame would start if none shrank. It can wait there, since appending never gets that far before its turn. */
static uint64_t parking_place(const packing_file *self, size_t number) {
    return TLPACK_HEADER_BYTES + self->decoded_at[number] + number * (LOSSLESS_HEADER_BYTES + CODEC_ALIGNMENT);
}

static bool encode(packing_file *self, size_t number, const uint8_t *decoded) {
    frame *own = &self->frames[number];
    codec_job job = {.decoded = (uint8_t *)decoded,
                     .seed = self->container.seed + number,
                     .frame_size = decoded_size(self, number),
                     .dtype = own->dtype};
    job.stored_size = sizeof(frame_buffer);
    if (!(job.stored = take_buffer(self->payer))) return false;
    const uint32_t size = lossless_codec.encode(&job);
    return_buffer(self->payer, atomic_exchange(&own->bytes, job.stored));
    own->stored_size = size;
    return true;
}

static bool add_part(packing_file *self, size_t number, uint32_t at, const uint8_t *bytes, uint32_t size) {
    frame *own = &self->frames[number];
    const uint32_t whole = decoded_size(self, number);
    if (size == whole) return encode(self, number, bytes);
    uint8_t *parts = own->bytes;
    if (!parts) {
        uint8_t *made = take_buffer(self->payer);
        if (!made) return false;
        if (atomic_compare_exchange_strong(&own->bytes, &parts, made))
            parts = made;
        else
            return_buffer(self->payer, made);
    }
    memcpy(parts + at, bytes, size);
    return atomic_fetch_add(&own->filled, size) + size < whole || encode(self, number, parts);
}

static tl_status add_range(packing_file *self, uint64_t offset, const uint8_t *bytes, uint64_t size, tl_error *error) {
    for (size_t number = frame_at(self, offset); size; number++) {
        const uint32_t part = (uint32_t)smaller(size, self->decoded_at[number + 1] - offset);
        if (!add_part(self, number, (uint32_t)(offset - self->decoded_at[number]), bytes, part))
            return OUT_OF_MEMORY(error);
        offset += part, bytes += part, size -= part;
    }
    return TL_OK;
}

static tl_status write_at(const packing_file *self, uint64_t offset, const void *bytes, size_t size, tl_error *error) {
    storage_io io = {.offset = offset, .size = size, .buffer = (uint8_t *)bytes, .mode = TL_IO_BUFFERED};
    return storage_write(self->temp, &io, error);
}

static tl_status write_frame(packing_file *self, size_t number, uint64_t offset, tl_error *error) {
    frame *own = &self->frames[number];
    TRY(write_at(self, offset, own->bytes, own->stored_size, error));
    return_buffer(self->payer, atomic_exchange(&own->bytes, NULL));
    return TL_OK;
}

static tl_status move_parked(const packing_file *self, tl_error *error) {
    const uint32_t size = self->frames[self->next].stored_size;
    uint8_t *bytes = take_buffer(self->payer);
    tl_status status =
        bytes ? temp_file_read(self->temp, parking_place(self, self->next), size, bytes, error) : OUT_OF_MEMORY(error);
    if (status == TL_OK) status = write_at(self, self->end, bytes, size, error);
    return_buffer(self->payer, bytes);
    return status;
}

static tl_status append(packing_file *self, cancel_token *cancel, tl_error *error) {
    const size_t count = self->container.frame_count;
    /* Sparse, so that a disk needs room only for what is stored. */
    if (!self->end)
        TRY(temp_file_resize(self->temp, parking_place(self, count) + tlpack_table_bytes(&self->container), error));
    self->end = larger(self->end, TLPACK_HEADER_BYTES);
    for (; self->next < count && self->frames[self->next].stored_size; self->next++) {
        const frame *own = &self->frames[self->next];
        TRY(cancel_token_check(cancel, error));
        TRY(own->bytes ? write_frame(self, self->next, self->end, error) : move_parked(self, error));
        self->end += own->stored_size;
        cancel_token_heartbeat(cancel);
    }
    return TL_OK;
}

static tl_status append_or_park(packing_file *self, const storage_io *io, tl_error *error) {
    TRY(append(self, io->cancel, error));
    const size_t last = frame_at(self, io->offset + io->size - 1);
    for (size_t i = frame_at(self, io->offset); i <= last && self->payer->held > self->max_held; i++)
        if (self->frames[i].stored_size && self->frames[i].bytes)
            TRY(write_frame(self, i, parking_place(self, i), error));
    return TL_OK;
}

static tl_status packing_write(storage_file *file, storage_io *io, tl_error *error) {
    packing_file *self = (packing_file *)file;
    /* The encoder reads its input twice, and a thread that is still training could change the caller's memory. */
    if (io->in_place) return FAIL(error, TL_ERROR_UNSUPPORTED, "it needs a staging buffer");
    io->path = "buffered";
    io->reason = "compressed frames are not aligned";
    TRY(add_range(self, io->offset, io->buffer, io->size, error));
    TRY(cancellable_lock(&self->lock, io->cancel, error));
    const tl_status status = append_or_park(self, io, error);
    cancellable_unlock(&self->lock);
    return status;
}

static tl_status write_table(const packing_file *self, tl_error *error) {
    const size_t size = tlpack_table_bytes(&self->container);
    tlpack_entry *table = malloc(size);
    if (!table) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < self->container.frame_count; i++)
        table[i] = (tlpack_entry){decoded_size(self, i), self->frames[i].stored_size};
    tlpack_seal_table(&self->container, table);
    const tl_status status = write_at(self, self->end, table, size, error);
    free(table);
    return status == TL_OK ? temp_file_resize(self->temp, self->end + size, error) : status;
}

/* The header comes last, so that what a kill leaves of a temp file cannot pass for a checkpoint. */
tl_status pack_finish(storage_file *file, cancel_token *cancel, tl_error *error) {
    packing_file *self = (packing_file *)file;
    TRY(append(self, cancel, error));
    TRY(write_table(self, error));
    uint8_t start[TLPACK_HEADER_BYTES];
    tlpack_write_header(&self->container, start);
    return write_at(self, 0, start, sizeof start, error);
}

static void packing_close(storage_file *file) {
    packing_file *self = (packing_file *)file;
    for (size_t i = 0; i < self->container.frame_count; i++) return_buffer(self->payer, self->frames[i].bytes);
    for (frame_buffer *spare; (spare = self->spares); free(spare)) self->spares = spare->next_spare;
    if (self->payer != self) storage_release(&self->payer->base);
    storage_release(self->temp);
    cancellable_destroy(&self->lock);
    os_mutex_destroy(&self->spares_lock);
    free(self->frames);
    free(self->decoded_at);
    free(self);
}

static tl_status init(packing_file *self, const pack_plan *plan, tl_error *error) {
    static const storage_ops ops = {.write = packing_write, .close = packing_close};
    TRY(storage_file_init(&self->base, &ops, self->temp->name, error));
    self->base.size = self->container.size = plan->size;
    self->base.kind = self->temp->kind;
    memcpy(self->base.volume, self->temp->volume, sizeof self->base.volume);
    self->max_held = plan->max_held;
    os_random(&self->container.seed, sizeof self->container.seed);
    const bool may_fit = plan->size / LOSSLESS_FRAME_BYTES <= MAX_FRAMES;
    if (may_fit && !cut_all(self, plan)) return OUT_OF_MEMORY(error);
    if (!may_fit || self->container.frame_count > MAX_FRAMES)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s would pass the limit of %d frames. Give a shard size.",
                    self->base.name, MAX_FRAMES);
    return add_range(self, 0, plan->head, plan->head_size, error);
}

tl_status pack_open(storage_file *temp, const pack_plan *plan, storage_file **file, tl_error *error) {
    packing_file *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    self->temp = storage_retain(temp);
    self->payer = plan->shares_with ? (packing_file *)storage_retain(plan->shares_with) : self;
    cancellable_init(&self->lock);
    os_mutex_init(&self->spares_lock);
    const tl_status status = init(self, plan, error);
    if (status == TL_OK)
        *file = &self->base;
    else
        storage_release(&self->base);
    return status;
}
