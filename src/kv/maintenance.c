/* tl_kv_survey: counts, verifies and trims a store's folders, with no open store. */
#include <math.h>
#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/options.h"
#include "engine/engine.h"
#include "kv/folders.h"
#include "kv/index.h"
#include "os/system.h"

enum { SHARDS_AT_ONCE = 8, CHECKS_AT_ONCE = 32, REMOVALS_AT_ONCE = 64 };

typedef struct maintenance {
    tl_engine *engine;
    tl_kv_survey_options options;
    kv_folder_list folders;
    kv_index index;
    tl_kv_usage usage;
} maintenance;

/* Scans a shard, or verifies or removes an entry. */
typedef struct folder_task {
    engine_task base;
    kv_scan scan;
    kv_entry_ref entry;
    kv_entry_info found;
    kv_checksums *checksums;
    tl_status status; /* of reading its layers */
} folder_task;

static void clean_up(engine_task *base) {
    folder_task *self = (folder_task *)base;
    engine_release_file(base->engine, self->found.file);
    kv_scan_release(&self->scan);
    kv_header_release(&self->found.header);
    free(self->checksums);
}

/* False when memory runs out. */
static bool create_task(const maintenance *self, task_function *run, const char *folder, kv_name name,
                        engine_task **task) {
    folder_task *created = task_create(self->engine, sizeof *created, run, clean_up, folder);
    if (created) created->entry = (kv_entry_ref){created->base.subject, name};
    *task = (engine_task *)created;
    return created != NULL;
}

static tl_status run_open(engine_task *base, storage *store, cancel_token *cancel, tl_error *error) {
    (void)cancel;
    folder_task *self = (folder_task *)base;
    self->found = kv_entry_open(&self->entry, store, error);
    return self->found.result == TL_KV_FAILED && error->code != TL_ERROR_PERMISSION ? error->code : TL_OK;
}

static tl_status run_compare(engine_task *base, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store, (void)cancel, (void)error;
    folder_task *self = (folder_task *)base;
    kv_entry_info *found = &self->found;
    if (self->status != TL_OK) found->result = self->status == TL_ERROR_CHANGED ? TL_KV_VANISHED : TL_KV_FAILED;
    if (self->status == TL_ERROR_FORMAT) found->result = TL_KV_DAMAGED;
    for (uint32_t i = 0; self->checksums && found->result == TL_KV_OK && i < found->header.layer_count; i++)
        if (kv_checksums_sum(self->checksums, i) != found->header.layers[i].sum) found->result = TL_KV_DAMAGED;
    if (found->file && found->result == TL_KV_DAMAGED) found->removed = shared_file_discard(found->file);
    storage_release(found->file);
    found->file = NULL;
    return TL_OK;
}

static void on_batch_end(void *context, const tl_error *failure) {
    ((folder_task *)context)->status = failure ? failure->code : TL_OK;
}

/* Decoding a frame verifies it. */
static tl_status read_frames(tl_transfer *transfer, folder_task *self, tl_error *error) {
    const kv_header *header = &self->found.header;
    storage_file *decoded;
    TRY(kv_frames_open(header, self->found.file, header->frames.stored_at[0], &decoded, error));
    extent *whole = malloc(sizeof *whole);
    if (whole) *whole = (extent){.file = decoded, .size = decoded->size};
    const tl_status status =
        whole ? transfer_add_apart(transfer, IO_DISCARD, whole, 1, on_batch_end, self, error) : OUT_OF_MEMORY(error);
    engine_release_file(self->base.engine, decoded);
    return status;
}

static tl_status read_layers(tl_transfer *transfer, folder_task *self, tl_error *error) {
    const kv_header *header = &self->found.header;
    if (self->found.result != TL_KV_OK) return TL_OK;
    if (header->frames.count) return read_frames(transfer, self, error);
    extent *extents = calloc(header->layer_count, sizeof *extents);
    uint64_t offset = header->size;
    for (uint32_t i = 0; extents && i < header->layer_count; offset += extents[i++].size)
        extents[i] = (extent){.file = self->found.file, .offset = offset, .size = header->layers[i].size};
    if (extents && (self->checksums = kv_checksums_attach(header, extents, NULL)))
        return transfer_add_apart(transfer, IO_DISCARD, extents, header->layer_count, on_batch_end, self, error);
    free(extents);
    return OUT_OF_MEMORY(error);
}

/* The caller releases the tasks, even after a failure. */
static tl_status check_entries(const maintenance *self, const char *folder, const kv_scan_entry *entries, size_t count,
                               engine_task **tasks, tl_error *error) {
    const tl_interrupt *interrupt = &self->options.interrupt;
    TRY(interrupt_check(interrupt, error));
    for (size_t i = 0; i < count; i++)
        if (!create_task(self, run_open, folder, entries[i].name, &tasks[i])) return OUT_OF_MEMORY(error);
    TRY(tasks_run(tasks, count, interrupt, error));

    const tl_io io = engine_settings(self->engine)->io;
    const tl_transfer_options options = {
        .size = sizeof options, .io = io_is_on_device(io) ? TL_IO_AUTO : io, .priority = TL_PRIORITY_BACKGROUND};
    tl_transfer *transfer;
    TRY(tl_transfer_create(self->engine, &options, &transfer, error));
    tl_status status = TL_OK;
    for (size_t i = 0; status == TL_OK && i < count; i++)
        status = read_layers(transfer, (folder_task *)tasks[i], error);
    if (status == TL_OK) status = transfer_finish(transfer, interrupt, error);
    tl_transfer_destroy(transfer);
    TRY(status);

    for (size_t i = 0; i < count; i++) tasks[i]->run = run_compare;
    return tasks_run(tasks, count, interrupt, error);
}

/* Drops from `scan` the entries that are gone, or that it removes as damaged. */
static tl_status verify(maintenance *self, kv_scan *scan, tl_error *error) {
    tl_kv_usage *usage = &self->usage;
    size_t kept = 0;
    for (size_t first = 0; first < scan->count; first += CHECKS_AT_ONCE) {
        engine_task *tasks[CHECKS_AT_ONCE] = {NULL};
        const size_t count = smaller(CHECKS_AT_ONCE, scan->count - first);
        const tl_status status = check_entries(self, scan->folder, scan->entries + first, count, tasks, error);
        for (size_t i = 0; status == TL_OK && i < count; i++) {
            const kv_entry_info *found = &((folder_task *)tasks[i])->found;
            usage->damaged_entries += found->result == TL_KV_DAMAGED;
            usage->foreign_entries += found->result == TL_KV_FOREIGN || found->result == TL_KV_FAILED;
            usage->removed_entries += found->removed;
            usage->removed_bytes += found->removed ? scan->entries[first + i].size : 0;
            if (!found->removed && found->result != TL_KV_ABSENT && found->result != TL_KV_VANISHED)
                scan->entries[kept++] = scan->entries[first + i];
        }
        tasks_release(tasks, count);
        TRY(status);
    }
    scan->count = kept;
    return TL_OK;
}

static tl_status run_scan(engine_task *base, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store;
    return kv_scan_run(&((folder_task *)base)->scan, cancel, error);
}

/* The caller releases the tasks, even after a failure. */
static tl_status scan_shards(maintenance *self, size_t folder, unsigned first, engine_task **tasks, tl_error *error) {
    const shared_folder *facts = &self->folders.items[folder];
    TRY(interrupt_check(&self->options.interrupt, error));
    for (unsigned i = 0; i < SHARDS_AT_ONCE; i++) {
        if (!create_task(self, run_scan, facts->path, (kv_name){0}, &tasks[i])) return OUT_OF_MEMORY(error);
        kv_scan *scan = &((folder_task *)tasks[i])->scan;
        *scan = (kv_scan){.folder = tasks[i]->subject,
                          .shard = first + i,
                          .remote = facts->remote,
                          .for_eviction = self->options.trim};
        os_random(&scan->writer, sizeof scan->writer);
    }
    TRY(tasks_run(tasks, SHARDS_AT_ONCE, &self->options.interrupt, error));
    for (size_t i = 0; i < SHARDS_AT_ONCE; i++) {
        kv_scan *scan = &((folder_task *)tasks[i])->scan;
        if (self->options.verify) TRY(verify(self, scan, error));
        self->usage.unfinished_entries += scan->temp_files;
        self->usage.unfinished_bytes += scan->temp_bytes;
        self->usage.removed_entries += scan->swept;
        self->usage.removed_bytes += scan->swept_bytes;
        if (!kv_index_merge(&self->index, folder, scan, (kv_interval){-INFINITY, INFINITY}))
            return OUT_OF_MEMORY(error);
    }
    return TL_OK;
}

static void count_entries(maintenance *self) {
    self->usage.entries = self->usage.bytes = 0;
    for (size_t i = 0; i < self->folders.count; i++) {
        self->usage.entries += self->index.folders[i].entries;
        self->usage.bytes += self->index.folders[i].bytes;
    }
}

static tl_status run_remove(engine_task *base, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store, (void)cancel;
    return kv_entry_remove(&((folder_task *)base)->entry, error);
}

static tl_status evict_some(maintenance *self, tl_error *error) {
    engine_task *tasks[REMOVALS_AT_ONCE];
    size_t count = 0;
    bool created = true;
    for (kv_record *victim; created && count < REMOVALS_AT_ONCE && self->usage.bytes > self->options.capacity &&
                            (victim = kv_index_evict(&self->index, 0));) {
        const char *folder = self->folders.items[victim->folder].path;
        created = create_task(self, run_remove, folder, victim->node.name, &tasks[count++]);
        self->usage.removed_entries++;
        self->usage.removed_bytes += victim->size;
        kv_index_set(&self->index, victim, KV_GONE, 0);
        count_entries(self);
    }
    const tl_status status = created ? tasks_run(tasks, count, &self->options.interrupt, error) : OUT_OF_MEMORY(error);
    tasks_release(tasks, count);
    return status == TL_OK ? interrupt_check(&self->options.interrupt, error) : status;
}

/* A linear search, since namespaces are few. */
static tl_status count_namespaces(maintenance *self, tl_error *error) {
    uint64_t *seen = NULL;
    size_t count = 0, capacity = 0;
    bool fits = true;
    for (size_t i = 0; i < self->folders.count * KV_SHARDS; i++) {
        const kv_table *table = &self->index.folders[i / KV_SHARDS].shards[i % KV_SHARDS];
        for (const kv_record *next = kv_table_next(table, NULL); fits && next;
             next = kv_table_next(table, &next->node)) {
            size_t at = 0;
            while (at < count && seen[at] != next->node.name.ns) at++;
            if (at == count && next->state == KV_STORED && (fits = ARRAY_RESERVE(seen, capacity, count + 1)))
                seen[count++] = next->node.name.ns;
        }
    }
    free(seen);
    self->usage.namespaces = count;
    return fits ? TL_OK : OUT_OF_MEMORY(error);
}

static tl_status maintain(maintenance *self, tl_error *error) {
    const tl_kv_survey_options *options = &self->options;
    TRY(kv_folders_open(self->engine, options->folders, options->folder_count, KV_MUST_EXIST, &options->interrupt,
                        &self->folders, error));
    TRY(kv_index_init(&self->index, self->folders.count, error));
    for (size_t i = 0; i < self->folders.count * KV_SHARDS; i += SHARDS_AT_ONCE) {
        engine_task *tasks[SHARDS_AT_ONCE] = {NULL};
        const tl_status status = scan_shards(self, i / KV_SHARDS, (unsigned)(i % KV_SHARDS), tasks, error);
        tasks_release(tasks, SHARDS_AT_ONCE);
        TRY(status);
    }
    count_entries(self);
    while (options->trim && options->capacity && self->usage.bytes > options->capacity) TRY(evict_some(self, error));
    return count_namespaces(self, error);
}

tl_status tl_kv_survey(tl_engine *engine, const tl_kv_survey_options *options, tl_kv_usage **usage, tl_error *error) {
    maintenance self = {.engine = engine};
    TRY(engine_check(engine, error));
    TRY(options_read(&self.options, sizeof self.options, options, "tl_kv_survey_options", error));
    tl_status status = maintain(&self, error);
    if (status == TL_OK && !(*usage = malloc(sizeof **usage))) status = OUT_OF_MEMORY(error);
    if (status == TL_OK) **usage = self.usage;
    kv_index_release(&self.index);
    kv_folders_release(&self.folders);
    return status;
}
