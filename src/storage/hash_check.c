/* SHA takes bytes in order, and parallel connections bring them out of order. So a range that is early waits in a
 * reorder buffer, and whichever reader brings the next byte hashes all that has become contiguous. When the buffer is
 * full, readers wait for that byte if it is on its way, and else spill to a temporary file. A CRC needs none of this,
 * since the CRC of an early range stands for its bytes.
 *
 * Reads are widened to whole blocks. That takes in the padding between tensors, and lets a block that is downloaded
 * again be compared with the copy that was hashed. */
#include "storage/hash_check.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/checksum.h"
#include "base/crc.h"
#include "os/file.h"
#include "os/thread.h"
#include "storage/backend.h"
#include "storage/framed.h"
#include "storage/hasher.h"

enum {
    BLOCK = 64 << 10,
    MAX_EXTENT = 16 << 20,
    MAX_SPILL_FILES = 16,
};
static const uint64_t MAX_SPILLED = 16 * GIB;

/* The usual gap between two reads of a run, and its limit on a busy machine. */
static const double BETWEEN_READS_SECONDS = 0.1, GIVE_UP_SECONDS = 2;

typedef enum extent_state {
    EXTENT_BORROWED, /* `bytes` is its reader's buffer */
    EXTENT_COPIED,   /* `bytes` is its own */
    EXTENT_SPILLED,  /* `value` is its offset in the spill file */
    EXTENT_SUMMED,   /* `value` is its CRC */
    EXTENT_LOST,
} extent_state;

typedef struct extent {
    uint64_t start, end, value;
    uint8_t *bytes;
    extent_state state;
    bool busy; /* a thread works on it without the lock */
} extent;

typedef struct active_read {
    struct active_read *next;
    uint64_t start, end;
} active_read;

/* A run's cursor. It keeps the last block, since the next read may start there and a connection cannot seek back. */
typedef struct run {
    void *cursor; /* the file's own */
    const char *path, *reason;
    uint64_t block_start;
    uint8_t block[BLOCK];
} run;

typedef enum verdict { VERDICT_PENDING, VERDICT_VALID, VERDICT_DAMAGED } verdict;

typedef struct hash_check {
    storage *store;
    storage_file *file;
    bool only_reports; /* so a mismatch goes to `matches`, and not into the verdict */
    _Atomic verdict verdict;

    os_mutex lock; /* for all that follows */
    os_condition changed;
    hasher hasher, sha256; /* they belong to the thread that has made the first extent busy; the second is optional */
    bool matches;
    uint64_t hashed, seen; /* the second counts the extents too */
    double hashed_at;
    extent **extents; /* beyond `hashed`, sorted and disjoint */
    size_t count, capacity;
    active_read *reads;
    uint64_t *checksums; /* of each block as it first came, or 0 */
    uint64_t in_memory, spilled, spill_end;
    os_file spill;
    bool lost; /* some bytes could be held nowhere */
    bool out_of_memory;
} hash_check;

static bool try_charge(_Atomic uint64_t *used, uint64_t amount, uint64_t limit) {
    if (atomic_fetch_add(used, amount) + amount <= limit) return true;
    atomic_fetch_sub(used, amount);
    return false;
}

static bool open_spill(hash_check *self) {
    _Atomic uint64_t *files = &self->store->reorder.spill_files;
    if (self->spill != OS_NO_FILE) return true;
    if (!try_charge(files, 1, MAX_SPILL_FILES)) return false;
    if (!os_file_create_scratch(smaller(self->file->size, MAX_SPILLED), &self->spill)) return true;
    self->spill = OS_NO_FILE;
    atomic_fetch_sub(files, 1);
    return false;
}

static void close_spill_if_empty(hash_check *self) {
    if (self->spilled || self->spill == OS_NO_FILE) return;
    os_file_close(self->spill);
    self->spill = OS_NO_FILE;
    atomic_fetch_sub(&self->store->reorder.spill_files, 1);
    atomic_fetch_sub(&self->store->reorder.on_disk, self->spill_end);
    self->spill_end = 0;
}

static void drop_contents(hash_check *self, extent *range) {
    const uint64_t size = range->end - range->start;
    if (range->state == EXTENT_COPIED) {
        free(range->bytes);
        self->in_memory -= size;
        atomic_fetch_sub(&self->store->reorder.in_memory, size);
    } else if (range->state == EXTENT_SPILLED) {
        self->spilled -= size;
        close_spill_if_empty(self);
    }
    range->state = EXTENT_LOST;
}

static void give_up(hash_check *self) {
    self->lost = true;
    for (size_t i = 0; i < self->count; i++)
        if (!self->extents[i]->busy) drop_contents(self, self->extents[i]);
}

static void begin_work(hash_check *self, extent *range) {
    range->busy = true;
    os_unlock(&self->lock);
}

static void end_work(hash_check *self, extent *range) {
    os_lock(&self->lock);
    range->busy = false;
    os_broadcast(&self->changed);
}

static void wait_for_change(hash_check *self, cancel_token *cancel) {
    cancel_token_heartbeat(cancel); /* the awaited thread has its own timeout */
    os_wait_until(&self->changed, &self->lock, os_now() + BETWEEN_READS_SECONDS / 2);
}

static bool needs_order(const hash_check *self) {
    return !hash_is_crc(self->hasher.expected.kind) || self->sha256.expected.kind;
}

static void hash_bytes(hash_check *self, const uint8_t *bytes, uint64_t crc, uint32_t size) {
    hasher_add(&self->hasher, bytes, crc, size);
    if (self->sha256.expected.kind) hasher_add(&self->sha256, bytes, 0, size);
}

static bool hash_spilled(hash_check *self, const extent *range) {
    uint8_t block[128 << 10];
    for (uint64_t at = 0, size = range->end - range->start; at < size; at += sizeof block) {
        size_t done;
        const size_t wanted = smaller(sizeof block, size - at);
        if (os_file_read(self->spill, block, wanted, range->value + at, &done) || done < wanted) return false;
        hash_bytes(self, block, 0, (uint32_t)done);
    }
    return true;
}

static bool hash_extent(hash_check *self, const extent *range) {
    if (range->state == EXTENT_SPILLED) return hash_spilled(self, range);
    hash_bytes(self, range->bytes, range->value, (uint32_t)(range->end - range->start));
    return true;
}

static void set_verdict(hash_check *self, bool valid) {
    if (self->file->ops->checked) self->file->ops->checked(self->file, valid);
    if (valid)
        atomic_compare_exchange_strong(&self->verdict, &(verdict){VERDICT_PENDING}, VERDICT_VALID);
    else
        self->verdict = VERDICT_DAMAGED;
}

static void finish(hash_check *self) {
    self->matches = hasher_matches(&self->hasher);
    if (self->sha256.expected.kind) hasher_matches(&self->sha256);
    set_verdict(self, self->matches || self->only_reports);
}

static extent *next_to_hash(const hash_check *self) {
    return self->count && self->extents[0]->start == self->hashed ? self->extents[0] : NULL;
}

/* Hashes what has become contiguous, unless another thread is doing so. */
static void drain(hash_check *self, cancel_token *cancel) {
    for (extent *first; !self->lost && (first = next_to_hash(self)) && !first->busy;) {
        begin_work(self, first);
        const bool hashed = hash_extent(self, first);
        cancel_token_heartbeat(cancel);
        if (hashed && first->end == self->file->size) finish(self);
        end_work(self, first);

        self->hashed = first->end;
        self->hashed_at = os_now();
        drop_contents(self, first);
        free(first);
        memmove(self->extents, self->extents + 1, --self->count * sizeof(extent *));
        if (!hashed) give_up(self);
    }
}

/* Keeps a range in memory, or its CRC. */
static bool buffer_extent(hash_check *self, extent *range) {
    const uint64_t size = range->end - range->start;
    const bool is_summed = !needs_order(self);
    _Atomic uint64_t *budget = &self->store->reorder.in_memory;
    if (!is_summed && !try_charge(budget, size, self->store->settings->staging)) return false;
    begin_work(self, range);
    uint8_t *copy = is_summed ? NULL : malloc(size);
    if (copy) memcpy(copy, range->bytes, size);
    if (is_summed) range->value = crc_of(self->hasher.expected.kind, range->bytes, size);
    end_work(self, range);
    if (!copy && !is_summed) {
        atomic_fetch_sub(budget, size);
        return false;
    }
    range->bytes = copy;
    range->state = copy ? EXTENT_COPIED : EXTENT_SUMMED;
    self->in_memory += copy ? size : 0;
    return true;
}

static bool spill(hash_check *self, extent *range) {
    const uint64_t size = range->end - range->start;
    if (!open_spill(self)) return false;
    if (!try_charge(&self->store->reorder.on_disk, size, MAX_SPILLED)) {
        close_spill_if_empty(self);
        return false;
    }
    range->state = EXTENT_SPILLED;
    range->value = self->spill_end;
    self->spill_end += size;
    self->spilled += size;
    begin_work(self, range);
    const int cause = os_file_write(self->spill, range->bytes, size, range->value);
    end_work(self, range);
    return !cause;
}

static bool is_being_read(const hash_check *self, uint64_t offset) {
    for (const active_read *each = self->reads; each; each = each->next)
        if (each->start <= offset && offset < each->end) return true;
    return false;
}

/* Returns once the reader's buffer is no longer needed. A drain may free the extent, so it is known by its end. */
static void hash_or_buffer(hash_check *self, extent *range, cancel_token *cancel) {
    const double began = os_now();
    for (const uint64_t end = range->end;;) {
        drain(self, cancel);
        if (self->hashed >= end) return;
        if (!range->busy) {
            if (!self->lost && buffer_extent(self, range)) return;
            const bool advancing = next_to_hash(self) || is_being_read(self, self->hashed);
            const bool stalled = !advancing && os_now() - self->hashed_at > BETWEEN_READS_SECONDS;
            const bool cancelled = cancel_token_is_set(cancel);

            /* Waiting for memory that other files hold would limit this one to a single connection. */
            const bool crowded_out = self->in_memory < self->store->settings->staging / 2;
            if (!self->lost && (stalled || crowded_out || cancelled) && spill(self, range)) return;
            if (self->lost || cancelled || range->state == EXTENT_SPILLED ||
                (stalled && os_now() - fmax(began, self->hashed_at) > GIVE_UP_SECONDS)) {
                give_up(self);
                return;
            }
        }
        wait_for_change(self, cancel);
    }
}

/* Where an extent that starts at `offset` belongs. */
static size_t insertion_index(const hash_check *self, uint64_t offset) {
    size_t low = 0;
    for (size_t high = self->count; low < high;) {
        const size_t middle = (low + high) / 2;
        if (self->extents[middle]->start > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static void add_new(hash_check *self, const storage_io *io, uint64_t at, uint64_t end) {
    while (at < end) {
        const uint64_t size = smaller(smaller(end, hasher_part_end(&self->hasher, at)) - at, MAX_EXTENT);
        extent *range = malloc(sizeof *range);
        self->seen += size;
        if (range && array_reserve(&self->extents, &self->capacity, self->count + 1, sizeof(extent *))) {
            const size_t index = insertion_index(self, at);
            *range = (extent){at, at + size, .bytes = io->buffer + (at - io->offset)};
            memmove(self->extents + index + 1, self->extents + index, (self->count++ - index) * sizeof(extent *));
            self->extents[index] = range;
            hash_or_buffer(self, range, io->cancel);
        } else {
            free(range);
            self->out_of_memory = true;
        }
        at += size;
    }
}

/* Takes whole blocks. Called without the lock. */
static void add(hash_check *self, const storage_io *io) {
    for (uint64_t at = io->offset, end = at + io->size; at < end;) {
        uint64_t sums[MAX_EXTENT / BLOCK];
        const size_t count = smaller(round_up(end - at, BLOCK) / BLOCK, COUNT_OF(sums));
        for (size_t i = 0; i < count; i++)
            sums[i] = checksum(io->buffer + (at - io->offset) + i * BLOCK, smaller(end - at - i * BLOCK, BLOCK)) | 1;

        bool differs = false;
        os_lock(&self->lock);
        uint64_t *known = self->checksums + at / BLOCK;
        for (size_t i = 0; i < count;) {
            const size_t first = i;
            for (; i < count && !known[i]; i++) known[i] = sums[i];
            add_new(self, io, at + first * BLOCK, smaller(at + i * BLOCK, end));
            for (; i < count && known[i]; i++) differs |= known[i] != sums[i];
        }
        os_unlock(&self->lock);
        if (differs) set_verdict(self, false);
        at += count * BLOCK;
    }
}

/* The last reader waits for the verdict, since the thread that is hashing may serve another transfer. */
static tl_status await_verdict(hash_check *self, storage_io *io, tl_error *error) {
    for (;;) {
        drain(self, io->cancel);
        if (self->out_of_memory) return OUT_OF_MEMORY(error);
        if (self->seen < self->file->size || self->verdict != VERDICT_PENDING) return TL_OK;
        if (self->lost) break;
        TRY(cancel_token_check(io->cancel, error));
        wait_for_change(self, io->cancel);
    }
    io->warning = "a download could not be checked against its hash: it was read out of order, and TMPDIR had no room "
                  "for it. `tensorlift cache add` checks it.";
    return TL_OK;
}

static tl_status read_blocks(hash_check *self, storage_io *io, tl_error *error) {
    active_read ours = {.start = io->offset, .end = io->offset + io->size};
    os_lock(&self->lock);
    ours.next = self->reads;
    self->reads = &ours;
    os_unlock(&self->lock);
    tl_status status = self->file->ops->read(self->file, io, error);
    if (status == TL_OK) add(self, io);

    os_lock(&self->lock);
    active_read **link = &self->reads;
    while (*link != &ours) link = &(*link)->next;
    *link = ours.next;
    os_broadcast(&self->changed);
    if (status == TL_OK) status = await_verdict(self, io, error);
    os_unlock(&self->lock);
    return status;
}

tl_status hash_check_read(storage_file *file, storage_io *io, tl_error *error) {
    hash_check *self = file->check;
    if (io->in_place) return FAIL(error, TL_ERROR_UNSUPPORTED, "it is hashed in a staging buffer");
    run *held = io->cursor;
    if (!held) {
        if (!(io->cursor = held = malloc(sizeof *held))) return OUT_OF_MEMORY(error);
        held->cursor = NULL;
        held->path = held->reason = NULL;
        held->block_start = UINT64_MAX;
    }
    storage_io wide = *io;
    wide.cursor = held->cursor;
    wide.offset = round_down(io->offset, BLOCK);
    wide.buffer -= io->offset % BLOCK;
    wide.run_end = smaller(round_up(io->run_end, BLOCK), file->size);
    const uint64_t asked_end = io->offset + io->size, end = smaller(round_up(asked_end, BLOCK), file->size);
    if (held->block_start == wide.offset) {
        const size_t size = smaller(BLOCK, end - wide.offset);
        memcpy(wide.buffer, held->block, size);
        wide.buffer += size;
        wide.offset += size;
        wide.path = held->path;
        wide.reason = held->reason;
    }
    wide.size = end - wide.offset;
    tl_status status = wide.size && self->verdict != VERDICT_DAMAGED ? read_blocks(self, &wide, error) : TL_OK;
    if (self->verdict == VERDICT_DAMAGED) status = hash_check_failure(file->name, file->hash.kind, error);
    held->cursor = wide.cursor;
    io->path = held->path = wide.path;
    io->reason = held->reason = wide.reason;
    io->warning = wide.warning;

    if (status != TL_OK || asked_end >= io->run_end) {
        hash_check_end_run(file, held);
        io->cursor = NULL;
    } else if (asked_end < end) {
        held->block_start = round_down(asked_end, BLOCK);
        memcpy(held->block, io->buffer + (ptrdiff_t)(held->block_start - io->offset), end - held->block_start);
    }
    return status;
}

void hash_check_end_run(storage_file *file, void *cursor) {
    run *held = cursor;
    if (held->cursor) file->ops->end_run(file, held->cursor);
    free(held);
}

tl_status hash_check_failure(const char *name, hash_kind kind, tl_error *error) {
    return FAIL(error, TL_ERROR_CHANGED,
                "%s is damaged: its bytes do not match the %s that its server publishes. Load it again; if this "
                "repeats, the copy on the server, or on a mirror or proxy in between, is damaged.",
                name, hash_name(kind));
}

bool storage_wants_order(const storage_file *file) {
    if (file->frames) file = file->frames->stored;
    return file->check && file->check->verdict == VERDICT_PENDING && needs_order(file->check);
}

static tl_status attach(storage *store, storage_file *file, const published_hash *expected, tl_error *error) {
    hash_check *self = file->check = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    self->store = store;
    self->file = file;
    self->spill = OS_NO_FILE;
    os_mutex_init(&self->lock);
    os_condition_init(&self->changed);
    file->alignment = (uint32_t)larger(file->alignment, BLOCK);
    self->checksums = calloc(file->size / BLOCK + 1, sizeof *self->checksums);
    if (!self->checksums) return OUT_OF_MEMORY(error);
    return hasher_init(&self->hasher, expected, file->size, error);
}

tl_status hash_check_attach(storage *store, storage_file *file, tl_error *error) {
    return !file->hash.kind || !file->size || file->check ? TL_OK : attach(store, file, &file->hash, error);
}

tl_status hash_check_restart(storage *store, storage_file *file, bool wants_sha256, tl_error *error) {
    static const published_hash any_sha256 = {.kind = HASH_SHA256};
    hash_check_destroy(file->check);
    file->check = NULL;
    if (!file->size || (!file->hash.kind && !wants_sha256)) return TL_OK;
    const published_hash *expected = file->hash.kind ? &file->hash : &any_sha256;
    TRY(attach(store, file, expected, error));
    file->check->only_reports = true;
    const bool needs_second = wants_sha256 && (expected->kind != HASH_SHA256 || expected->part_size);
    return needs_second ? hasher_init(&file->check->sha256, &any_sha256, file->size, error) : TL_OK;
}

uint64_t hash_check_position(storage_file *file) {
    hash_check *self = file->check;
    os_lock(&self->lock);
    const uint64_t position = self->lost ? file->size : self->hashed;
    os_unlock(&self->lock);
    return position;
}

tl_status hash_check_result(storage_file *file, bool *matches, sha256_digest *sha256, tl_error *error) {
    const hash_check *self = file->check;
    if (self->verdict != VERDICT_VALID)
        return FAIL(error, TL_ERROR_NO_SPACE,
                    "cannot hash %s: it came out of order, and TMPDIR had no room for it. Set TENSORLIFT_REQUESTS=1.",
                    file->name);
    *matches = self->matches;
    memcpy(sha256->bytes, self->sha256.expected.kind ? self->sha256.found : self->hasher.found, sizeof sha256->bytes);
    return TL_OK;
}

void hash_check_destroy(hash_check *self) {
    if (!self) return;
    give_up(self);
    while (self->count) free(self->extents[--self->count]);
    free(self->extents);
    free(self->checksums);
    hasher_release(&self->hasher);
    hasher_release(&self->sha256);
    os_condition_destroy(&self->changed);
    os_mutex_destroy(&self->lock);
    free(self);
}
