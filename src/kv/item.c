#include <stdlib.h>
#include <string.h>

#include "kv/item_io.h"
#include "kv/store.h"

/* Entries open at once, each with a second descriptor for direct I/O. */
enum { MAX_OPEN_READS = 160, MAX_OPEN_WRITES = 32 };

static kv_folder *folder_of(const tl_kv *store, const kv_name *name) {
    return &store->folders[kv_name_folder(name, store->paths.count)];
}

kv_folder *kv_item_folder(const kv_item *item) {
    return folder_of(item->job->store, &item->name);
}

static uint64_t entry_size(const kv_item *item) {
    return item->shape->entry_size;
}

void kv_item_set_task(kv_item *item, kv_task *task) {
    item->job->tasks += task ? 1 : (size_t)-1;
    item->task = task;
}

static void release(kv_item *item) {
    tl_kv *store = item->job->store;
    kv_unlink(&item->queued);
    if (item->task) {
        item->task->item = NULL;
        kv_item_set_task(item, NULL);
    }
    if (item->state == KV_ITEM_READING) kv_item_folder(item)->items.open_reads--;
    if (item->state == KV_ITEM_CREATING) kv_space_unclaim(kv_item_folder(item), entry_size(item), false);
    if (item->state == KV_ITEM_CREATING || item->state == KV_ITEM_WRITING)
        kv_space_release(store, item->pin, entry_size(item));

    kv_io_release(item);
    engine_release_file(store->engine, item->file);
    if (item->header) kv_header_release(item->header);
    free(item->header);
    item->header = NULL;
}

/* None of its batches may be running. */
static void finish(kv_item *item, tl_kv_result result) {
    tl_kv_job *job = item->job;
    if (result == TL_KV_OK && item->io.added) job->moved_bytes += item->shape->bytes;
    job->ram_hits += result == TL_KV_OK && item->state == KV_ITEM_FROM_RAM;
    release(item);
    item->state = KV_ITEM_DONE;
    job->unfinished--;
    os_lock(&job->store->lock);
    item->result = result;
    if (job->layer_waiters) os_broadcast(&job->changed);
    os_unlock(&job->store->lock);

    const size_t index = (size_t)(item - job->items), skipped_from = job->first_miss;
    if (!job->prefix || result == TL_KV_OK || index >= skipped_from) return;
    job->first_miss = index;
    for (size_t i = index + 1; i < skipped_from; i++) kv_item_abort(&job->items[i], TL_KV_SKIPPED);
}

void kv_item_abort(kv_item *item, tl_kv_result result) {
    if (item->state == KV_ITEM_DONE) return;
    if (!item->failure) item->failure = result;
    if (!item->io.running) finish(item, item->failure);
}

static tl_kv_result failure_of(tl_status status) {
    return status == TL_ERROR_NO_SPACE ? TL_KV_FULL : status == TL_ERROR_TIMEOUT ? TL_KV_TIMEOUT : TL_KV_FAILED;
}

static void fail(kv_item *item, const tl_error *error) {
    kv_set_last_error(item->job->store, error);
    kv_item_abort(item, failure_of(error->code));
}

static void fail_for_memory(kv_item *item) {
    tl_error error;
    (void)OUT_OF_MEMORY(&error);
    fail(item, &error);
}

/* When memory runs out, it fails the item and returns NULL. */
static kv_task *create_task(kv_item *item, kv_step *run, kv_step *then) {
    kv_task *task = kv_task_create(item->job->store, kv_item_folder(item), run, then);
    if (!task) {
        fail_for_memory(item);
        return NULL;
    }
    task->item = item;
    task->entry.name = item->name;
    if (!item->shape) return task;
    task->size = entry_size(item);
    task->layout = item->shape->layout;
    task->dtypes = item->shape->header.dtypes;
    task->frame_count = item->shape->frame_count;
    return task;
}

static void start_task(kv_item *item, kv_item_state state, kv_step *run, kv_step *then) {
    item->state = state;
    kv_task *task = create_task(item, run, then);
    if (task) kv_task_start(task);
}

static void enqueue(kv_item *item) {
    kv_insert_before(&kv_item_folder(item)->items.queues[item->job->kind], &item->queued);
}

static void run_touch(kv_task *self) {
    kv_entry_touch(&self->entry);
}

/* Only other processes need the new mtime, so a busy folder skips it. */
static void touch(tl_kv *store, const kv_name *name) {
    kv_folder *folder = folder_of(store, name);
    kv_task *task = folder->tasks.running < folder->tasks.limit ? kv_task_create(store, folder, run_touch, NULL) : NULL;
    if (!task) return;
    task->entry.name = *name;
    kv_task_start(task);
}

/* Touches the entry if it has the item's layout and dtypes. */
static void open_matching(kv_task *self, storage *files) {
    self->found = kv_entry_open(&self->entry, files, &self->error);
    const kv_header *header = &self->found.header;
    if (self->found.result != TL_KV_OK) return;
    const bool same_layout = kv_header_layout(header) == self->layout;
    if (same_layout && kv_dtypes_match(header->dtypes, self->dtypes)) {
        kv_entry_touch(&self->entry);
        return;
    }
    self->found.result = TL_KV_FOREIGN;
    error_set(&self->error, TL_ERROR_ARGUMENT,
              "a block in %s was put with other %s than the get asked for. Give each kind a namespace of its own.",
              self->entry.folder, same_layout ? "dtypes" : "layer sizes");
}

static void start_io(kv_item *item) {
    tl_error error;
    if (kv_io_plan(item, &error) != TL_OK || kv_io_add_next_batch(item, &error) != TL_OK) fail(item, &error);
    item->job->has_batches_to_add |= item->io.count > 1;
}

/* Lookups and gets */

static void start_read(kv_item *item) {
    tl_kv *store = item->job->store;
    kv_record *record = kv_index_find(&store->index, &item->name);
    if (record) kv_index_use(&store->index, record, kv_now(store));
    start_io(item);
}

void kv_get_begin(tl_kv_job *job) {
    tl_kv *store = job->store;
    const kv_item *last_from_ram = NULL;
    for (kv_item *item = job->items; item < job->items + job->admitted; item++) {
        kv_ram_block *block = kv_ram_find(&store->ram, &item->name);
        if (block && job->kind == KV_LOOKUP) {
            finish(item, TL_KV_OK);
        } else if (block && block->layout == item->shape->layout &&
                   kv_dtypes_match(block->dtypes, item->shape->header.dtypes)) {
            kv_ram_ref(&store->ram, block);
            item->ram = block;
            item->state = KV_ITEM_FROM_RAM;
            start_read(item);
            last_from_ram = item;
        } else {
            enqueue(item);
        }
    }
    if (last_from_ram) touch(store, &last_from_ram->name); /* only leaves are evicted, so this keeps the whole prefix */
}

static void run_lookup(kv_task *self) {
    self->found = self->folder->remote ? kv_entry_stat(&self->entry, &self->error)
                                       : kv_entry_open(&self->entry, NULL, &self->error);
}

static void run_open(kv_task *self) {
    open_matching(self, engine_storage(self->base.engine));
    self->mappable = self->found.result == TL_KV_OK && file_suits_zero_copy(self->found.file);
}

static void after_open(kv_task *self) {
    kv_item *item = self->item;
    kv_entry_info *found = &self->found;
    if (!item) return;
    if (found->result == TL_KV_FAILED) {
        fail(item, &self->error);
    } else if (found->result != TL_KV_OK || item->job->kind == KV_LOOKUP) {
        if (found->result == TL_KV_FOREIGN && self->error.code) kv_set_last_error(self->store, &self->error);
        finish(item, found->result);
    } else if (!(item->header = malloc(sizeof *item->header))) {
        fail_for_memory(item);
    } else {
        item->file = found->file;
        item->io.mappable = self->mappable;
        *item->header = found->header;
        *found = (kv_entry_info){0};
        start_read(item);
    }
}

/* The engine serves batches in order. So an entry's first batch goes as soon as it is open, and the rest go round-robin
 * over the keys. While entries are still opening, a round goes only if storage would otherwise be idle. */
void kv_get_add_batches(tl_kv_job *job) {
    while (job->has_batches_to_add && !(job->tasks && job->batches)) {
        job->has_batches_to_add = false;
        for (kv_item *item = job->items; item < job->items + job->admitted; item++) {
            if (item->failure || item->io.added == item->io.count) continue;
            tl_error error;
            if (kv_io_add_next_batch(item, &error) != TL_OK) fail(item, &error);
            job->has_batches_to_add = true;
        }
    }
}

static void verify(kv_batch *batch) {
    kv_item *item = batch->item;
    kv_item_io *io = &item->io;
    for (uint32_t layer = batch->first; io->checksums && layer < batch->end; layer++)
        if (kv_checksums_sum(io->checksums, layer) != item->header->layers[layer].sum) item->failure = TL_KV_DAMAGED;
    batch->verified = !item->failure;
    while (io->verified < io->count && io->batches[io->verified].verified) io->verified++;
    if (!io->verified) return;

    tl_kv_job *job = item->job;
    os_lock(&job->store->lock);
    item->layers_ready = io->batches[io->verified - 1].end;
    if (job->layer_waiters) os_broadcast(&job->changed);
    os_unlock(&job->store->lock);
}

static void run_discard(kv_task *self) {
    self->found.removed = shared_file_discard(self->found.file);
}

static void after_discard(kv_task *self) {
    if (self->item) finish(self->item, TL_KV_DAMAGED);
}

static void start_discard(kv_item *item) {
    kv_task *task = create_task(item, run_discard, after_discard);
    if (!task) return;
    task->found.file = storage_retain(item->file);
    kv_task_start(task);
}

/* Puts */

/* A job's keys are pinned until it ends, so that the end of a prefix never evicts its start. */
void kv_put_begin(tl_kv_job *job) {
    if (kv_name_is_set(&job->parent)) {
        job->parent_pin = kv_index_pin(&job->store->index, &job->parent);
        touch(job->store, &job->parent);
    }
    for (size_t i = 0; i < job->admitted; i++) enqueue(&job->items[i]);
}

static void run_check(kv_task *self) {
    open_matching(self, NULL);
    if (self->found.result != TL_KV_OK) kv_space_measure(self);
}

static void after_check(kv_task *self) {
    kv_item *item = self->item;
    if (!item) return;
    if (self->found.result == TL_KV_OK) kv_index_use(&self->store->index, item->pin, kv_now(self->store));
    if (self->found.result == TL_KV_FAILED)
        fail(item, &self->error);
    else if (self->found.result == TL_KV_OK || self->found.unknown_version)
        finish(item, self->found.result);
    else
        item->state = KV_ITEM_NEEDS_SPACE;
}

static void run_create(kv_task *self) {
    const tl_kv *store = self->store;
    const tl_status status = kv_entry_create(&self->entry, engine_storage(self->base.engine), self->size, store->writer,
                                             store->options.share, &self->found.file, &self->error);

    /* The file may grow beyond its reserved size: by the last write's padding, or where blocks exceed a page. */
    if (status == TL_OK && self->frame_count)
        self->found.file->size += (self->frame_count + 1) * self->found.file->alignment;
}

/* Its sums or frames are filled in as it is written. False when memory runs out. */
static bool create_header(kv_item *item) {
    const kv_shape *shape = item->shape;
    kv_header *header = item->header = malloc(sizeof *header);
    if (!header) return false;
    *header = shape->header;
    header->name = item->name;
    header->parent = item == item->job->items ? item->job->parent : item[-1].name;
    const size_t size = header->layer_count * sizeof *header->layers;
    if (!(header->layers = malloc(size))) return false;
    memcpy(header->layers, shape->header.layers, size);
    return !shape->frame_count || kv_frames_allocate(&header->frames, shape->frame_count);
}

static void after_create(kv_task *self) {
    kv_item *item = self->item;
    if (!item) return;
    item->state = KV_ITEM_WRITING;
    item->file = self->found.file;
    self->found.file = NULL;
    kv_space_unclaim(self->folder, self->size, item->file != NULL);
    if (!item->file)
        fail(item, &self->error);
    else if (create_header(item))
        start_io(item);
    else
        fail_for_memory(item);
}

/* The bytes of the items that could start right after this one, so that their evictions overlap. */
static uint64_t bytes_following(const kv_item *item) {
    const tl_kv_job *job = item->job;
    uint64_t bytes = 0;
    for (unsigned writes = job->store->eviction.writes + 1; writes < MAX_OPEN_WRITES; writes++) {
        if (++item == job->items + job->admitted || item->state != KV_ITEM_NEEDS_SPACE) break;
        bytes += entry_size(item);
    }
    return bytes;
}

bool kv_put_start_writes(tl_kv_job *job) {
    tl_kv *store = job->store;
    for (; job->kind == KV_PUT && job->next_to_write < job->admitted; job->next_to_write++) {
        kv_item *item = &job->items[job->next_to_write];
        if (item->state == KV_ITEM_DONE) continue;
        if (item->state != KV_ITEM_NEEDS_SPACE) return true;
        if (job->full) { /* the rest of a prefix is of no use */
            finish(item, TL_KV_FULL);
            continue;
        }
        if (store->eviction.writes == MAX_OPEN_WRITES) return false;
        tl_error error;
        const tl_status status =
            kv_space_reserve(store, kv_item_folder(item), item->pin, entry_size(item), bytes_following(item), &error);
        if (status == TL_PENDING) return false;
        if ((job->full = status != TL_OK))
            fail(item, &error);
        else
            start_task(item, KV_ITEM_CREATING, run_create, after_create);
    }
    return true;
}

static void run_publish(kv_task *self) {
    if (kv_entry_publish(self->found.file, self->entry.folder, &self->found.header, &self->error) == TL_OK)
        self->found.result = TL_KV_OK;
    kv_space_measure(self);
}

/* The entry counts even if its job has stopped waiting. */
static void after_publish(kv_task *self) {
    kv_item *item = self->item;
    const kv_header *header = &self->found.header;
    if (self->found.result != TL_KV_OK) {
        if (item) fail(item, &self->error);
        return;
    }
    const uint64_t size = self->found.file->size;
    kv_space_add_entry(self->store, self->folder, &(kv_scan_entry){header->name, header->parent, size, 0});
    if (item && item->ram) kv_io_publish_copy(item, header);
    if (item) finish(item, TL_KV_OK);
}

static void start_publish(kv_item *item) {
    kv_task *task = create_task(item, run_publish, after_publish);
    if (!task) return;
    for (uint32_t i = 0; item->io.checksums && i < item->header->layer_count; i++)
        item->header->layers[i].sum = kv_checksums_sum(item->io.checksums, i);
    task->found.header = *item->header;
    *item->header = (kv_header){0};
    task->found.file = storage_retain(item->file);
    kv_task_start(task);
}

/* Dispatch */

static tl_kv_result result_of(const kv_batch *batch) {
    if (batch->status == TL_ERROR_FORMAT && batch->item->job->kind == KV_GET) return TL_KV_DAMAGED;
    return batch->status == TL_ERROR_CHANGED ? TL_KV_VANISHED : failure_of(batch->status);
}

void kv_batch_finish(kv_batch *batch) {
    kv_item *item = batch->item;
    tl_kv_job *job = item->job;
    if (!item->failure && batch->status != TL_OK) item->failure = result_of(batch);
    tl_error error;
    if (!item->failure && batch->fills_ram) {
        if (kv_io_decode_from_ram(batch, &error) != TL_OK) fail(item, &error);
    } else if (!item->failure && job->kind == KV_GET) {
        verify(batch);
    }
    job->batches--;
    if (--item->io.running || (!item->failure && item->io.added < item->io.count)) return;

    if (item->failure == TL_KV_DAMAGED && item->ram) kv_ram_withdraw(&job->store->ram, item->ram);
    if (item->failure == TL_KV_DAMAGED && item->file) {
        start_discard(item);
    } else if (!item->failure && item->state == KV_ITEM_WRITING) {
        start_publish(item);
    } else {
        if (!item->failure && item->ram && item->state == KV_ITEM_READING) kv_ram_publish(&job->store->ram, item->ram);
        finish(item, item->failure);
    }
}

static void start(kv_item *item, kv_folder *folder) {
    kv_unlink(&item->queued);
    if (item->job->kind == KV_LOOKUP) {
        start_task(item, KV_ITEM_CHECKING, run_lookup, after_open);
    } else if (item->job->kind == KV_GET) {
        folder->items.open_reads++;
        start_task(item, KV_ITEM_READING, run_open, after_open);
    } else if ((item->pin = kv_index_pin(&item->job->store->index, &item->name))) {
        start_task(item, KV_ITEM_CHECKING, run_check, after_check);
    } else {
        fail_for_memory(item);
    }
}

/* Puts leave half of a folder's tasks to reads. */
static void start_queue(tl_kv *store, kv_folder *folder, kv_kind kind) {
    for (kv_link *queue = &folder->items.queues[kind]; !kv_list_is_empty(queue);) {
        kv_item *first = KV_CONTAINER(queue->next, kv_item, queued);
        if (folder->tasks.running < (kind == KV_PUT ? folder->tasks.limit / 2 : folder->tasks.limit)) {
            /* Each folder has its share of the descriptors, so that a dead one cannot hold them all. */
            if (kind == KV_GET && folder->items.open_reads * store->paths.count >= MAX_OPEN_READS) return;
            start(first, folder);
            continue;
        }
        if (!kv_folder_is_stalled(store, folder)) return;
        tl_error error;
        error_set(&error, TL_ERROR_TIMEOUT, "%s has not answered for %.3g seconds. Check its disk or mount.",
                  folder->path, kv_now(store) - folder->tasks.answered_at);
        fail(first, &error);
    }
}

void kv_items_start_queued(tl_kv *store) {
    for (kv_kind kind = 0; kind < KV_KINDS; kind++)
        for (size_t i = 0; i < store->paths.count; i++) start_queue(store, &store->folders[i], kind);
}
