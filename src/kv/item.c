/* How one key of a job waits its turn, and gets its result. */
#include <stdlib.h>

#include "kv/state.h"

kv_folder *kv_folder_of(const tl_kv *store, const kv_name *name) {
    return &store->folders[kv_name_folder(name, store->paths.count)];
}

static void let_go(kv_item *item) {
    tl_kv_job *job = item->job;
    kv_unlink(&item->queued);
    if (item->task) {
        item->task->item = NULL;
        job->asking--;
    }
    if (item->holds_place && job->kind == KV_PUT) kv_put_release(item);
    if (item->holds_place && job->kind == KV_GET) kv_folder_of(job->store, &item->name)->reads--;
    kv_motion_release(item);
    engine_release_file(job->store->engine, item->file);
    free(item->stored);
}

void kv_settle(kv_item *item, tl_kv_result result) {
    tl_kv_job *job = item->job;
    let_go(item);
    item->settled = true;
    job->unsettled--;
    os_lock(&job->store->lock);
    item->result = result;
    if (job->layer_waiters) os_broadcast(&job->changed);
    os_unlock(&job->store->lock);

    const size_t index = (size_t)(item - job->items), skipped_from = job->first_miss;
    if (!job->prefix || result == TL_KV_OK || index >= skipped_from) return;
    job->first_miss = index;
    for (size_t i = index + 1; i < skipped_from; i++) kv_drop(&job->items[i], TL_KV_SKIPPED);
}

void kv_settle_failed(kv_item *item, const tl_error *error) {
    kv_note_error(item->job->store, error);
    kv_drop(item, error->code == TL_ERROR_NO_SPACE  ? TL_KV_FULL
                  : error->code == TL_ERROR_TIMEOUT ? TL_KV_TIMEOUT
                                                    : TL_KV_FAILED);
}

void kv_drop(kv_item *item, tl_kv_result result) {
    if (item->settled) return;
    if (!item->verdict) item->verdict = result;
    if (!item->motion.running) kv_settle(item, item->verdict);
}

static void refuse(kv_item *item, const kv_folder *folder) {
    tl_error error;
    error_set(&error, TL_ERROR_TIMEOUT, "%s has not answered for %.3g seconds. Check its disk or mount.", folder->path,
              kv_now(item->job->store) - folder->answered_at);
    kv_settle_failed(item, &error);
}

/* Puts leave half of a folder's places to reads. */
static void start_from(tl_kv *store, kv_folder *folder, kv_kind kind) {
    kv_link *queue = &folder->queues[kind];
    while (!kv_list_is_empty(queue)) {
        kv_item *first = KV_OWNER(queue->after, kv_item, queued);
        if (folder->tasks >= (kind == KV_PUT ? folder->width / 2 : folder->width)) {
            if (!kv_folder_is_silent(store, folder)) return;
            refuse(first, folder);
            continue;
        }
        /* Each folder has its share of the descriptors, so that a dead one cannot hold them all. */
        if (kind == KV_GET && folder->reads * store->paths.count >= KV_OPEN_READS) return;
        kv_unlink(&first->queued);
        (kind == KV_PUT ? kv_put_ask : kv_get_ask)(first);
    }
}

void kv_start_queued(tl_kv *store) {
    for (kv_kind kind = 0; kind < KV_KINDS; kind++)
        for (size_t i = 0; i < store->paths.count; i++) start_from(store, &store->folders[i], kind);
}
