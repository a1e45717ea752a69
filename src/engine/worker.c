/* A worker starts when there is work for it, and those beyond `threads` retire when there is none. */
#include <stdlib.h>

#include "base/arithmetic.h"
#include "engine/state.h"
#include "os/system.h"

/* A disk that hesitates once can draw in dozens of workers, and a server runs for months. */
static const double MAX_IDLE_SECONDS = 5;

/* glibc reserves 64 MiB for each thread that allocates; then come its stack and two staging buffers. */
static const uint64_t WORKER_ADDRESS_SPACE = 74 * MIB;

static void move_to_device_node(worker *self) {
    const tl_device *device = self->request.range.contents.segments[0].whole->memory.device;
    const int node = device ? device->numa_node : -1;
    if (node != self->node) os_thread_move_to_node(node, (self->engine->settings.threads + 1) / 2);
    self->node = node;
}

/* Clears up after a request that was given up while this worker was inside it. */
static void clean_up_abandoned(worker *self) {
    tl_engine *engine = self->engine;
    request *job = &self->request;
    os_unlock(&engine->lock);
    storage_end_run(job->file, &job->io);
    storage_release(job->file);
    os_lock(&engine->lock);
    job->io_queue->stuck--;
    job->io_queue->users--;
    job->io_queue->progress_at = os_now();
}

void worker_run_request(worker *self) {
    tl_engine *engine = self->engine;
    workers_call(engine);
    os_unlock(&engine->lock);
    tl_error error;
    move_to_device_node(self);
    const tl_status status = move_request(self, &error);
    os_lock(&engine->lock);

    request *job = &self->request;
    if (self->abandoned)
        clean_up_abandoned(self);
    else if (status != TL_OK && status != TL_PENDING)
        batch_fail(job->part->batch, &error);

    if (status == TL_PENDING)
        staging_leave_copying(engine, job->staging_buffer, job->part->batch);
    else
        staging_give_back(engine, job->staging_buffer);
    job->staging_buffer = NULL;
    if (job->part) request_end(self);
}

static bool run_request(worker *self) {
    if (!request_begin(self)) return false;
    worker_run_request(self);
    return true;
}

/* If every CPU core is taken, one of those workers will come by. */
static bool reap(tl_engine *engine, staging_buffer **link) {
    if (!*link || engine->workers.busy >= engine->settings.threads) return false;
    staging_reap(engine, link);
    return true;
}

static staging_buffer **next_filled_by(const worker *self, staging_buffer **link) {
    while (*link && (*link)->last_worker != self->number) link = &(*link)->next;
    return link;
}

/* Workers leave copies for each other, and all of them may since have gone into long reads. */
static bool has_overdue_copy(const tl_engine *engine) {
    const staging_buffer *oldest = engine->staging.copying;
    return oldest && engine->workers.busy < engine->settings.threads && os_now() - oldest->copy_began > TICK_SECONDS;
}

/* A worker fills two staging buffers in turn. One that has gone on to something slow leaves its last copy to the
 * others. */
static bool reap_what_is_due(const worker *self) {
    tl_engine *engine = self->engine;
    staging *pool = &engine->staging;
    if (has_overdue_copy(engine) ||
        (pool->copying && pool->copies_started - pool->copying->sequence > 4 * (uint64_t)engine->settings.threads))
        return reap(engine, &pool->copying);
    staging_buffer **older = next_filled_by(self, &pool->copying);
    return *older && *next_filled_by(self, &(*older)->next) && reap(engine, older);
}

static bool do_some_work(worker *self) {
    return reap_what_is_due(self) || windows_release(self->engine) || task_run_next(self) || run_request(self) ||
           reap(self->engine, &self->engine->staging.copying);
}

static bool has_spare_workers(const tl_engine *engine) {
    return engine->workers.count - engine->workers.stuck > engine->settings.threads;
}

/* False if nobody called, and it is to retire. */
static bool wait_for_work(worker *self) {
    tl_engine *engine = self->engine;
    self->idle = true;
    self->next_idle = engine->workers.idle;
    engine->workers.idle = self;
    const double deadline = os_now() + MAX_IDLE_SECONDS;
    while (self->idle && os_now() < deadline) os_wait_until(&self->wake, &engine->lock, deadline);
    if (self->idle && has_spare_workers(engine)) return false;
    while (self->idle) os_wait(&self->wake, &engine->lock);
    engine->workers.waking--;
    return true;
}

void worker_free(worker *self) {
    os_condition_destroy(&self->wake);
    free(self);
}

void workers_join_retired(tl_engine *engine) {
    while (engine->workers.retired) {
        worker *first = engine->workers.retired;
        engine->workers.retired = first->next;
        os_unlock(&engine->lock);
        os_thread_join(first->thread);
        worker_free(first);
        os_lock(&engine->lock);
    }
}

/* It is joined rather than detached, since the library may be unloaded as soon as the engine has ended. */
static void retire(worker *self) {
    tl_engine *engine = self->engine;
    worker **link = &engine->workers.idle;
    while (*link != self) link = &(*link)->next_idle;
    *link = self->next_idle;
    for (link = &engine->workers.all; *link != self;) link = &(*link)->next;
    *link = self->next;
    engine->workers.count--;

    self->next = engine->workers.retired;
    engine->workers.retired = self;
    (void)poller_call(engine, NULL); /* else the engine's end joins it */
}

static void *work(void *argument) {
    worker *self = argument;
    tl_engine *engine = self->engine;
    os_thread_move_to_node(-1, 1); /* it inherited the CPU cores of whichever thread started it */
    os_lock(&engine->lock);
    engine->workers.waking--;
    while (!self->detached) {
        const bool worked = do_some_work(self);
        engine->workers.stuck -= self->abandoned;
        self->abandoned = false;
        if (!worked && engine->stopping) break;
        if (!worked && !wait_for_work(self)) {
            retire(self);
            break;
        }
    }
    self->exited = true;
    os_broadcast(&engine->workers.changed);
    if (self->detached)
        engine_drop_reference(engine);
    else
        os_unlock(&engine->lock);
    return NULL;
}

static unsigned free_number(const tl_engine *engine) {
    bool taken[MAX_WORKERS] = {false};
    for (const worker *next = engine->workers.all; next; next = next->next) taken[next->number] = true;
    unsigned number = 0;
    while (taken[number]) number++;
    return number;
}

static tl_status start_worker(tl_engine *engine, tl_error *error) {
    worker *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    self->engine = engine;
    self->number = free_number(engine);
    self->node = -1;
    os_condition_init(&self->wake);
    const tl_status status = os_thread_start(&self->thread, "tensorlift", work, self, error);
    if (status != TL_OK) {
        worker_free(self);
        return status;
    }
    self->next = engine->workers.all;
    engine->workers.all = self;
    engine->workers.count++;
    engine->workers.waking++;
    return TL_OK;
}

/* The one that rested last, whose caches are warmest. */
static void wake_worker(tl_engine *engine) {
    worker *called = engine->workers.idle;
    engine->workers.idle = called->next_idle;
    engine->workers.waking++;
    called->idle = false;
    os_signal(&called->wake);
}

tl_status workers_ensure(tl_engine *engine, tl_error *error) {
    TRY(watchdog_watch(engine, error));
    if (engine->workers.count > engine->workers.stuck) return TL_OK;
    if (engine->workers.count < MAX_WORKERS) return start_worker(engine, error);
    return FAIL(error, TL_ERROR_TIMEOUT,
                "all %d workers are stuck on storage that does not answer: repair or unmount it", MAX_WORKERS);
}

/* Under `ulimit -v`, workers keep to an eighth of what the program has left. Those that may be waiting for a callback
 * do not count, and a blocking call gets one more, so that nothing waits forever. */
static bool has_address_space(const tl_engine *engine) {
    const uint64_t left = os_address_space_left(),
                   excused = engine->workers.stuck + engine->scheduler.calling_back + task_ready(engine);
    const uint64_t workers = engine->workers.count - smaller(excused, engine->workers.count);
    return left == UINT64_MAX || !workers || 8 * (workers + 1) <= left / WORKER_ADDRESS_SPACE + workers;
}

/* One at a time, since each that finds work calls the next. Failing to start one only leaves more to the others. */
void workers_call(tl_engine *engine) {
    if (engine->workers.waking || engine->stopping) return;
    if (!task_ready(engine) && !request_ready(engine) && !has_overdue_copy(engine)) return;
    if (engine->workers.idle)
        wake_worker(engine);
    else if (engine->workers.count < MAX_WORKERS && has_address_space(engine))
        (void)start_worker(engine, NULL);
}

void worker_begin_blocking(worker *self, bool no_timeout) {
    self->blocking = true;
    self->no_timeout = no_timeout;
    cancel_token_heartbeat(&self->cancel);
    if (self->engine->stopping) worker_cancel(self);
}

void worker_cancel(worker *self) {
    if (!atomic_exchange(&self->cancel.cancelled, true)) self->cancelled_at = os_now();
    os_signal(&self->wake);
}

static void abandon_request(worker *self, bool stalled) {
    request *job = &self->request;
    if (stalled) {
        tl_error error;
        (void)stall_error(self->engine, job->file->name, &error);
        batch_fail(job->part->batch, &error);
    }
    storage_retain(job->file);
    job->io_queue->stuck++;
    job->io_queue->users++;
    request_end(self);
}

void worker_abandon(worker *self, bool stalled) {
    tl_engine *engine = self->engine;
    worker_cancel(self);
    self->blocking = false;
    self->abandoned = true;
    engine->workers.stuck++;
    if (self->request.part)
        abandon_request(self, stalled);
    else
        task_abandon(self, stalled);
    os_broadcast(&engine->workers.changed);
}

static bool all_stopped(const tl_engine *engine) {
    for (const worker *next = engine->workers.all; next; next = next->next)
        if (!next->exited && !next->abandoned) return false;
    return true;
}

void workers_stop(tl_engine *engine) {
    engine->stopping = true;
    while (engine->workers.idle) wake_worker(engine);
    for (worker *next = engine->workers.all; next; next = next->next)
        if (next->blocking) worker_cancel(next);
    while (!all_stopped(engine)) os_wait(&engine->workers.changed, &engine->lock);

    for (worker *next = engine->workers.all; next; next = next->next) {
        next->detached = !next->exited;
        engine->references += next->detached;
    }
    os_unlock(&engine->lock);
    for (worker *next = engine->workers.all; next; next = next->next)
        (next->detached ? os_thread_detach : os_thread_join)(next->thread);
    os_lock(&engine->lock);
    workers_join_retired(engine);
}
