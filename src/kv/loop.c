#include <math.h>
#include <stdlib.h>

#include "kv/store.h"

/* How often to check for stalled folders. */
static const double TICK_SECONDS = 0.05;

static const double UNPINNING_POLL_SECONDS = 250e-6;

/* How long closing waits for tasks, so that on healthy storage none outlives the store. */
static const double GRACE_SECONDS = 0.25;

void kv_loop_wake(tl_kv *store) {
    store->loop.woken = true;
    os_signal(&store->loop.wake);
}

static void clean_up(engine_task *base) {
    kv_task *self = (kv_task *)base;
    kv_header_release(&self->found.header);
    kv_scan_release(&self->scan);
}

/* False if the store has closed, so that no loop will take the task. */
static bool return_to_loop(kv_task *self) {
    tl_kv *store = self->store;
    kv_loop *loop = &store->loop;
    os_lock(&store->lock);
    const bool closed = loop->closed, last = --loop->tasks == 0;
    if (!closed) {
        self->next = loop->finished_tasks;
        loop->finished_tasks = self;
        kv_loop_wake(store);
    }
    os_unlock(&store->lock);
    if (closed && last) kv_free(store);
    return !closed;
}

static tl_status run_task(engine_task *base, storage *files, cancel_token *cancel, tl_error *error) {
    (void)files, (void)cancel, (void)error;
    kv_task *self = (kv_task *)base;
    if (!cancel_token_is_set(&self->store->loop.closing)) self->run(self);
    if (return_to_loop(self)) return TL_OK;
    storage_release(self->found.file);
    task_release(base);
    return TL_OK;
}

kv_task *kv_task_create(tl_kv *store, kv_folder *folder, kv_step *run, kv_step *finish) {
    kv_task *self = task_create(store->engine, sizeof *self, run_task, clean_up, "");
    if (!self) return NULL;
    self->store = store;
    self->folder = folder;
    self->run = run;
    self->finish = finish;
    self->entry.folder = folder->path;
    self->found.result = TL_KV_FAILED;
    return self;
}

void kv_task_start(kv_task *self) {
    tl_kv *store = self->store;
    if (self->item) kv_item_set_task(self->item, self);
    if (!self->is_scan && !self->folder->tasks.running++) self->folder->tasks.answered_at = kv_now(store);
    os_lock(&store->lock);
    store->loop.tasks++;
    os_unlock(&store->lock);
    if (task_post(&self->base, &self->error) != TL_OK) return_to_loop(self);
}

static void finish_task(kv_task *self) {
    if (self->item) kv_item_set_task(self->item, NULL);
    self->folder->tasks.running -= !self->is_scan;
    self->folder->tasks.answered_at = kv_now(self->store);
    kv_space_update(self);
    if (self->finish) self->finish(self);
    engine_release_file(self->store->engine, self->found.file);
    task_release(&self->base);
}

bool kv_folder_is_stalled(const tl_kv *store, const kv_folder *folder) {
    const double timeout = fmin(store->options.timeout, engine_settings(store->engine)->timeout);
    return folder->tasks.running && kv_now(store) - folder->tasks.answered_at >= timeout;
}

static void stop_job(tl_kv_job *job, tl_kv_result result) {
    job->stopped = true;
    if (job->transfer) tl_transfer_cancel(job->transfer);
    if (job->ram_transfer) tl_transfer_cancel(job->ram_transfer);
    for (size_t i = 0; i < job->count; i++) kv_item_abort(&job->items[i], result);
}

static void time_out(tl_kv_job *job) {
    static const char *const kinds[] = {[KV_LOOKUP] = "lookup", [KV_GET] = "get", [KV_PUT] = "put"};
    const kv_item *first = job->items;
    while (first->state == KV_ITEM_DONE) first++;
    const bool fenced = !job->started && job->fences.count;
    tl_error error;
    error_set(&error, TL_ERROR_TIMEOUT,
              "a %s was still waiting for %s after %g seconds. Check %s, or raise the timeout.", kinds[job->kind],
              fenced ? "the work on its stream" : kv_item_folder(first)->path, job->timeout,
              fenced ? "the device" : "its disk or mount");
    kv_set_last_error(job->store, &error);
    stop_job(job, TL_KV_TIMEOUT);
}

/* Until its fences pass, a job holds nothing that another could need. */
static void try_to_start(tl_kv_job *job, double now) {
    tl_error error;
    const tl_status status = fence_set_poll(&job->fences, &error);
    if (status == TL_PENDING) {
        job->poll_at = now + fence_poll_interval(now - job->began);
    } else if (status != TL_OK) {
        kv_set_last_error(job->store, &error);
        stop_job(job, TL_KV_FAILED);
    } else {
        job->started = true;
        (job->kind == KV_PUT ? kv_put_begin : kv_get_begin)(job);
    }
}

/* Returns when to poll it again. */
static double poll_job(tl_kv_job *job, double now) {
    const double deadline = job->began + job->timeout;
    if (job->stopped || !job->unfinished) return INFINITY;
    if (atomic_load(&job->cancelled))
        stop_job(job, TL_KV_CANCELLED);
    else if (now >= deadline)
        time_out(job);
    else if (!job->started && now >= job->poll_at)
        try_to_start(job, now);
    return fmin(deadline, job->started ? now + TICK_SECONDS : job->poll_at);
}

static void update_totals(tl_kv *store) {
    const uint64_t stored = kv_stored_bytes(store);
    os_lock(&store->lock);
    store->stats.totals.stored_bytes = stored;
    store->stats.totals.ram_bytes = store->ram.bytes;
    os_unlock(&store->lock);
}

/* Releases last to first, so that the RAM cache's LRU drops the end of a prefix before its start. */
static void end_job(tl_kv_job *job) {
    tl_kv *store = job->store;
    tl_transfer_destroy(job->transfer);
    tl_transfer_destroy(job->ram_transfer);
    for (size_t i = job->count; i-- > 0;) {
        if (job->items[i].ram) kv_ram_unref(&store->ram, job->items[i].ram);
        if (job->items[i].pin) kv_index_unpin(&store->index, job->items[i].pin);
    }
    if (job->parent_pin) kv_index_unpin(&store->index, job->parent_pin);
    kv_unlink(&job->link);
    update_totals(store);
    kv_job_complete(job);
}

/* A zero-copy get outlasts its keys until its pages are unpinned, which waits for the GPU. */
static bool end_finished_jobs(tl_kv *store, double *due) {
    bool any = false;
    for (kv_link *link = store->loop.jobs.next, *next; link != &store->loop.jobs; link = next) {
        tl_kv_job *job = kv_job_at(link);
        next = link->next;
        if (job->unfinished) continue;
        if (job->transfer && tl_transfer_wait(job->transfer, 0, NULL) == TL_PENDING) {
            *due = fmin(*due, kv_now(store) + UNPINNING_POLL_SECONDS);
            continue;
        }
        end_job(job);
        any = true;
    }
    return any;
}

/* Returns when to run again if no event comes first. */
static double advance(tl_kv *store) {
    kv_link *jobs = &store->loop.jobs;
    const double now = kv_now(store);
    double due = INFINITY;
    for (kv_link *link = jobs->next; link != jobs; link = link->next) due = fmin(due, poll_job(kv_job_at(link), now));
    end_finished_jobs(store, &due);
    do {
        kv_items_start_queued(store);
        for (kv_link *link = jobs->next; link != jobs; link = link->next) kv_get_add_batches(kv_job_at(link));
        for (kv_link *link = jobs->next; link != jobs && kv_put_start_writes(kv_job_at(link));) link = link->next;
    } while (end_finished_jobs(store, &due));
    kv_space_trim(store);
    update_totals(store);
    return fmin(due, kv_scans_advance(store));
}

static void handle_events(tl_kv *store, double due) {
    kv_loop *loop = &store->loop;
    os_lock(&store->lock);
    if (!loop->woken) os_wait_until(&loop->wake, &store->lock, due - store->clock_offset);
    loop->woken = false;
    while (!kv_list_is_empty(&loop->new_jobs)) {
        kv_link *first = loop->new_jobs.next;
        kv_unlink(first);
        kv_insert_before(&loop->jobs, first);
    }
    kv_task *task = loop->finished_tasks;
    kv_batch *batch = loop->finished_batches;
    loop->finished_tasks = NULL;
    loop->finished_batches = NULL;
    os_unlock(&store->lock);

    for (kv_batch *next; batch; batch = next) {
        next = batch->next;
        kv_batch_finish(batch);
    }
    for (kv_task *next; task; task = next) {
        next = task->next;
        finish_task(task);
    }
}

void *kv_loop_run(void *store) {
    tl_kv *self = store;
    while (!cancel_token_is_set(&self->loop.closing)) handle_events(self, advance(self));
    return NULL;
}

void kv_loop_close(tl_kv *store) {
    kv_loop *loop = &store->loop;
    tl_engine *engine = store->engine;
    const double deadline = os_now() + GRACE_SECONDS;
    os_lock(&store->lock);
    while (loop->tasks && os_now() < deadline) os_wait_until(&loop->wake, &store->lock, deadline);
    kv_task *task = loop->finished_tasks;
    const bool last = !loop->tasks;
    loop->closed = true;
    os_unlock(&store->lock);

    for (kv_task *next; task; task = next) {
        next = task->next;
        engine_release_file(engine, task->found.file);
        task_release(&task->base);
    }
    if (last) kv_free(store);
}
