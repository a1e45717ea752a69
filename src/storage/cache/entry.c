#include "storage/cache/entry.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/checksum.h"
#include "os/sharing.h"
#include "storage/hasher.h"
#include "storage/lock.h"

enum { OPEN_ATTEMPTS = 5 };

static uint64_t size_of(const entry *self) {
    return self->header.size;
}

static void stop_caching(entry *self, const tl_error *why) {
    os_lock(&self->lock);
    if (!atomic_load(&self->stopped)) self->stop_reason = *why;
    atomic_store(&self->stopped, true);
    os_unlock(&self->lock);
}

static void stop_for_errno(entry *self, int cause) {
    tl_error why;
    (void)os_file_error(&why, cause, "write to", self->dir.path);
    stop_caching(self, &why);
}

/* The index's mtime is the LRU timestamp. This write also repairs a damaged header. */
static int mark_used(const entry *self) {
    return os_file_write(self->index, &self->header, sizeof self->header, 0);
}

static void entry_close(storage_file *file) {
    entry *self = (entry *)file;
    if (self->index != OS_NO_FILE && !self->read_only) mark_used(self);
    if (atomic_load(&self->drop_cache)) file_drop_cached(&self->copy, 0, size_of(self));
    file_finish(&self->copy);
    lock_release(self->index);
    if (self->index != OS_NO_FILE) cache_dir_drop_published(&self->dir, &self->key, &self->header);
    cache_dir_close(&self->dir);
    os_mutex_destroy(&self->lock);
    free(self->sums);
    free(self->first_sums);
    free(self);
}

static const storage_ops entry_ops = {.close = entry_close};

static int open_files(entry *self, const char *folder, const char *copy_path, cancel_token *cancel, os_file *copy) {
    const cache_dir *on = &self->dir;
    char *index_path = storage_join(folder, CACHE_INDEX_NAME);
    const lock_request request = {index_path, self->read_only ? 0 : on->file_permissions, false, on->timeout, cancel};
    int cause = !index_path ? ENOMEM : self->read_only ? 0 : os_folder_make_shared(folder, on->folder_permissions);
    if (!cause) cause = lock_take(&request, &self->index);
    if (!cause)
        cause = self->read_only ? os_file_open(copy_path, copy)
                                : os_file_open_shared(copy_path, on->file_permissions, copy);
    if (cause) {
        lock_release(self->index);
        self->index = OS_NO_FILE;
    }
    free(index_path);
    return cause;
}

/* It can fail for an instant while another process evicts it, or has made it and not yet opened it to the group. */
static int open_with_retries(entry *self, const char *folder, const char *copy_path, cancel_token *cancel,
                             os_file *copy) {
    int cause, attempt = 0;
    do cause = open_files(self, folder, copy_path, cancel, copy);
    while ((cause == ENOENT || cause == EACCES) && ++attempt < OPEN_ATTEMPTS && lock_pause(0, cancel));
    if (cause != EROFS && cause != EACCES && cause != EPERM) return cause;

    self->read_only = true;
    stop_for_errno(self, cause);
    return open_files(self, folder, copy_path, cancel, copy) ? cause : 0;
}

static tl_status attach(entry *self, storage *store, const storage_file *file, const char *name, cancel_token *cancel,
                        tl_error *error) {
    char *subject = text_format("%" PRIu64 "/%s/%s", file->size, name, file->identity);
    if (!subject) return OUT_OF_MEMORY(error);
    self->key = cache_key_of(subject);
    free(subject);

    char *folder = storage_join(self->dir.path, self->key.text);
    char *copy_path = folder ? storage_join(folder, name) : NULL;
    os_file copy = OS_NO_FILE;
    const int cause = copy_path ? open_with_retries(self, folder, copy_path, cancel, &copy) : ENOMEM;
    /* Opened as writable, so that other processes' writes do not count as a changed file. */
    const tl_status status = cause ? os_file_error(error, cause, "write to", self->dir.path)
                                   : file_init(&self->copy, &entry_ops, store, copy, copy_path, true, error);
    free(copy_path);
    free(folder);
    return status;
}

static void adopt_sum(void *context, uint64_t block, uint64_t sum) {
    uint64_t absent = SUM_ABSENT; /* a checksum that failed once is not reloaded */
    atomic_compare_exchange_strong(&((entry *)context)->sums[block], &absent, sum);
}

static uint64_t seal_for(const entry *self, const _Atomic uint64_t *sums, const published_hash *hash) {
    uint64_t seal = checksum(hash->bytes, hash_size(hash->kind));
    for (uint64_t block = 0; block < blocks_in(size_of(self)); block++)
        seal = checksum((const uint64_t[]){seal, sums[block]}, 2 * sizeof seal);
    return seal;
}

static void check_seal(entry *self, const published_hash *hash) {
    uint64_t stored = 0;
    os_file_read(self->index, &stored, sizeof stored, index_seal_at(size_of(self)), &(size_t){0});
    self->sealed = entry_is_whole(self) && stored == seal_for(self, self->sums, hash);
    for (uint64_t block = 0; self->sealed && block < blocks_in(size_of(self)); block++)
        self->first_sums[block] = self->sums[block];
}

static tl_status prepare(entry *self, storage *store, const char *folder, const storage_file *file,
                         cancel_token *cancel, tl_error *error) {
    TRY(cache_dir_open(folder, store->settings, true, &self->dir, error));
    const uint64_t blocks = blocks_in(file->size);
    self->sums = calloc(blocks + 1, sizeof *self->sums);
    if (file->hash.kind && !(self->first_sums = calloc(blocks + 1, sizeof *self->first_sums)))
        return OUT_OF_MEMORY(error);
    char *name = self->sums ? index_copy_name(&self->header) : NULL;
    if (!name) return OUT_OF_MEMORY(error);
    const tl_status status = attach(self, store, file, name, cancel, error);
    free(name);
    TRY(status);

    const int cause = self->read_only ? 0 : mark_used(self);
    if (cause) stop_for_errno(self, cause);
    index_for_each(self->index, 0, blocks, adopt_sum, self);
    for (uint64_t block = 0; block < blocks; block++) self->wanted += entry_has(self, block) ? CACHE_BLOCK : 0;
    /* A blob is read unchecked, so a download must be hashed as it is now. */
    if (self->first_sums && !self->dir.is_hub) check_seal(self, &file->hash);
    return TL_OK;
}

tl_status entry_open(storage *store, const char *folder, const storage_file *file, const char *source,
                     cancel_token *cancel, entry **opened, tl_error *error) {
    entry *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    self->index = self->copy.handle = OS_NO_FILE;
    atomic_init(&self->copy.direct, OS_NO_FILE);
    os_mutex_init(&self->lock);
    index_header_make(&self->header, source, file->size);

    const tl_status status = prepare(self, store, folder, file, cancel, error);
    if (status == TL_OK)
        *opened = self;
    else if (self->copy.base.ops)
        storage_release(&self->copy.base);
    else
        entry_close(&self->copy.base);
    return status;
}

bool entry_has(const entry *self, uint64_t block) {
    return atomic_load(&self->sums[block]) > SUM_DAMAGED;
}

bool entry_is_whole(const entry *self) {
    uint64_t block = 0;
    while (block < blocks_in(size_of(self)) && entry_has(self, block)) block++;
    return block == blocks_in(size_of(self));
}

bool entry_is_as_read(const entry *self) {
    for (uint64_t block = 0; self->first_sums && block < blocks_in(size_of(self)); block++)
        if (self->sums[block] != self->first_sums[block]) return false;
    os_stat info;
    return entry_is_whole(self) && !os_file_stat(self->copy.handle, &info) && info.size == size_of(self) &&
           !os_file_flush(self->copy.handle);
}

/* The blocks may still be in the writer's queue, or have been dropped: the seal holds once the same ones are there. */
void entry_seal(entry *self, const published_hash *hash) {
    const uint64_t seal = seal_for(self, self->first_sums, hash);
    if (!self->read_only) os_file_write(self->index, &seal, sizeof seal, index_seal_at(size_of(self)));
}

static void remove_if_ours(const entry *self, const char *path) {
    if (path && os_file_has_name(self->copy.handle, path)) os_path_remove(path);
}

void entry_discard(entry *self) {
    tl_error why;
    error_set(&why, TL_ERROR_CHANGED, "a copy in the cache was damaged or out of date, and has been removed");
    stop_caching(self, &why);
    if (self->read_only || !os_file_has_name(self->copy.handle, self->copy.base.name)) return;
    os_file_resize(self->index, sizeof self->header);
    char *whole = entry_whole_path(self);
    remove_if_ours(self, whole);
    remove_if_ours(self, self->copy.base.name);
    free(whole);
}

char *entry_whole_path(const entry *self) {
    char *name = index_copy_name(&self->header);
    char *path = name ? text_format("%s/%s/" CACHE_WHOLE_NAME "/%s", self->dir.path, self->key.text, name) : NULL;
    free(name);
    return path;
}

static uint64_t sum_of(const entry *self, uint64_t block, const uint8_t *bytes) {
    return index_sum(&self->key, block, bytes, block_bytes(block, size_of(self)));
}

static uint64_t record_first_sum(const entry *self, uint64_t block, uint64_t sum) {
    if (self->first_sums) atomic_compare_exchange_strong(&self->first_sums[block], &(uint64_t){SUM_ABSENT}, sum);
    return sum;
}

uint64_t entry_sum(const entry *self, uint64_t block, const uint8_t *bytes) {
    return record_first_sum(self, block, sum_of(self, block, bytes));
}

/* Returns the bytes read. */
static size_t read_copy(entry *self, uint64_t first, uint64_t end, tl_io mode, uint8_t *out) {
    const uint64_t offset = first * CACHE_BLOCK;
    const size_t size = smaller(end * CACHE_BLOCK, size_of(self)) - offset;
    storage_io io = {.offset = offset, .size = size, .buffer = out, .mode = mode};
    if (mode == TL_IO_DIRECT && file_read(&self->copy.base, &io, NULL) == TL_OK) return size;
    size_t done;
    os_file_read(self->copy.handle, out, size, offset, &done);
    return done;
}

/* Checks every block, so that a damaged range is refetched in one request. */
static void read_and_verify(entry *self, uint64_t first, uint64_t end, tl_io mode, uint8_t *out, uint64_t *first_bad) {
    const size_t done = read_copy(self, first, end, mode, out);
    for (uint64_t block = first; block < end; block++) {
        const size_t at = (block - first) * CACHE_BLOCK;
        const bool came = at + block_bytes(block, size_of(self)) <= done;
        const uint64_t sum = atomic_load(&self->sums[block]);
        if (came && sum_of(self, block, out + at) == sum) {
            record_first_sum(self, block, sum);
            continue;
        }
        atomic_store(&self->sums[block], SUM_DAMAGED);
        atomic_store(&self->damaged, true);
        *first_bad = smaller(*first_bad, block);
    }
}

uint64_t entry_read(entry *self, uint64_t first, uint64_t end, tl_io mode, uint8_t *out) {
    uint64_t held = first;
    while (held < end && entry_has(self, held)) held++;

    /* From disk, one long read is fastest. From the page cache, each block is verified while it is in the CPU cache. */
    const uint64_t offset = first * CACHE_BLOCK, size = smaller(held * CACHE_BLOCK, size_of(self)) - offset;
    const bool from_disk = held > first + 1 && (mode == TL_IO_DIRECT ||
                                                os_file_cached(self->copy.handle, self->copy.probe, offset, size) == 0);
    const uint64_t step = from_disk ? held - first : 1;
    uint64_t first_bad = held;
    for (uint64_t block = first; block < held; block += step)
        read_and_verify(self, block, block + step, mode, out + (block - first) * CACHE_BLOCK, &first_bad);
    return first_bad;
}

static uint64_t end_of_missing(entry *self, uint64_t first, uint64_t end) {
    index_for_each(self->index, first, end, adopt_sum, self);
    while (first < end && !entry_has(self, first)) first++;
    return first;
}

/* Claims the longest free range, to within a factor of 2. */
static uint64_t try_claim(entry *self, uint64_t first, uint64_t end) {
    uint64_t count = end - first;
    while (count && !os_file_lock(self->index, index_sum_at(first), count * sizeof(uint64_t), true)) count /= 2;
    return first + count;
}

void entry_unclaim(entry *self, uint64_t first, uint64_t end) {
    if (first < end) os_file_unlock(self->index, index_sum_at(first), (end - first) * sizeof(uint64_t));
}

static int64_t last_written(const entry *self) {
    os_stat info = {0};
    os_file_stat(self->copy.handle, &info);
    return info.modified_ns;
}

uint64_t entry_claim(entry *self, uint64_t first, uint64_t end, cancel_token *cancel) {
    int64_t written = 0;
    for (double start = os_now(), progress_at = start;;) {
        const uint64_t missing = end_of_missing(self, first, end);
        if (missing == first || atomic_load(&self->stopped)) return missing;
        const uint64_t claimed = try_claim(self, first, missing);
        if (claimed > first) {
            const uint64_t still_missing =
                end_of_missing(self, first, claimed); /* its last holder may have just ended */
            entry_unclaim(self, still_missing, claimed);
            return still_missing;
        }

        const int64_t written_now = last_written(self);
        if (written_now != written) progress_at = os_now();
        written = written_now;
        if (os_now() - progress_at > self->dir.timeout) atomic_store(&self->ignores_claims, true);
        if (atomic_load(&self->ignores_claims)) return missing;
        if (!lock_pause(os_now() - start, cancel)) return first;
    }
}

static void reserve_space(entry *self, uint64_t wanted, cancel_token *cancel) {
    const bool whole = wanted > CACHE_HEADER_RESERVE;
    const uint64_t reservation = whole ? LOCK_RESERVED_ALL : LOCK_RESERVED_HEADER;
    if (cache_dir_reserve(&self->dir, self->index, reservation, cancel, &self->stop_reason) == TL_OK)
        atomic_store(&self->reserved, whole ? UINT64_MAX : CACHE_HEADER_RESERVE);
    else
        atomic_store(&self->stopped, true);
}

bool entry_accepts(entry *self, uint64_t bytes, cancel_token *cancel) {
    const uint64_t wanted = atomic_fetch_add(&self->wanted, bytes) + bytes;
    if (wanted > atomic_load(&self->reserved) && !atomic_load(&self->stopped)) {
        os_lock(&self->lock);
        if (wanted > atomic_load(&self->reserved) && !atomic_load(&self->stopped)) reserve_space(self, wanted, cancel);
        os_unlock(&self->lock);
    }
    return !atomic_load(&self->stopped);
}

enum { WRITEBACK_BLOCKS = (32 << 20) / CACHE_BLOCK };

void entry_store(entry *self, uint64_t block, const uint8_t *bytes, uint64_t sum) {
    if (atomic_load(&self->published)) {
        entry_unclaim(self, block, block + 1);
        return;
    }
    int cause = os_file_write(self->copy.handle, bytes, block_bytes(block, size_of(self)), block * CACHE_BLOCK);
    if (!cause) cause = os_file_write(self->index, &sum, sizeof sum, index_sum_at(block));
    if (cause)
        stop_for_errno(self, cause);
    else
        atomic_store(&self->sums[block], sum);
    entry_unclaim(self, block, block + 1);
    /* A download is synced before its last read ends, and little should be left to write by then. */
    if (self->dir.is_hub && (block + 1) % WRITEBACK_BLOCKS == 0) os_file_start_writeback(self->copy.handle);
    /* Starts writeback. Dirty pages cannot be dropped, so entry_close drops them again. */
    if (atomic_load(&self->drop_cache)) file_drop_cached(&self->copy, block * CACHE_BLOCK, CACHE_BLOCK);
}

/* Each costs a round trip, but for the first: opening a URL has fetched that block. */
enum { SAMPLES = 4, SAMPLE_BYTES = 16 << 10 };

typedef struct validation {
    entry *entry;
    cancel_token *cancel;
    uint8_t ours[CACHE_BLOCK], theirs[CACHE_BLOCK];
} validation;

static bool read_block(validation *self, uint64_t block) {
    cancel_token_heartbeat(self->cancel);
    return entry_read(self->entry, block, block + 1, TL_IO_BUFFERED, self->ours) > block;
}

static tl_status compare_samples(validation *self, storage_file *source, bool *valid, tl_error *error) {
    const uint64_t last = blocks_in(source->size) - 1;
    uint64_t samples = storage_scheme_length(source->name) ? 1 : 0;
    if (source->weak_identity && source->kind != VOLUME_SEQUENTIAL) samples = smaller(SAMPLES, last + 1);
    for (uint64_t i = 0; i < samples && *valid; i++) {
        const uint64_t block = i ? last * i / (samples - 1) : 0;
        const size_t size = block_bytes(block, source->size), skipped = i ? size - smaller(size, SAMPLE_BYTES) : 0;
        if (!read_block(self, block)) continue;
        TRY(storage_read_bytes(source, block * CACHE_BLOCK + skipped, size - skipped, self->theirs, self->cancel,
                               error));
        *valid = memcmp(self->ours + skipped, self->theirs, size - skipped) == 0;
    }
    return TL_OK;
}

/* A damaged block leaves the copy no longer whole, and so to be checked as it is read. */
static tl_status hash_copy(validation *self, hasher *sum, bool *valid, tl_error *error) {
    for (uint64_t block = 0; block < blocks_in(sum->size); block++) {
        TRY(cancel_token_check(self->cancel, error));
        if (!read_block(self, block)) return TL_OK;
        for (const uint64_t start = sum->position, end = start + block_bytes(block, sum->size); sum->position < end;)
            hasher_add(sum, self->ours + (sum->position - start), 0,
                       (uint32_t)(smaller(end, hasher_part_end(sum, sum->position)) - sum->position));
    }
    *valid = hasher_matches(sum);
    self->entry->sealed = *valid;
    if (*valid) entry_seal(self->entry, &sum->expected);
    return TL_OK;
}

tl_status entry_validate(entry *self, storage_file *source, const published_hash *hash, cancel_token *cancel,
                         bool *valid, tl_error *error) {
    if (!self->header.size) return TL_OK;
    validation *job = malloc(sizeof *job);
    if (!job) return OUT_OF_MEMORY(error);
    job->entry = self;
    job->cancel = cancel;
    tl_status status = source ? compare_samples(job, source, valid, error) : TL_OK;
    if (status == TL_OK && *valid && hash->kind && entry_is_whole(self) && !self->sealed) {
        hasher sum;
        status = hasher_init(&sum, hash, self->header.size, error);
        if (status == TL_OK) status = hash_copy(job, &sum, valid, error);
        hasher_release(&sum);
    }
    free(job);
    return status;
}
