/* The one thread that watches the clock: it opens fences, and gives up on storage that has stopped answering.
 *
 * Fences are polled here rather than waited for on a copy stream, where one would hold up every other transfer. */
#include <math.h>

#include "engine/state.h"

/* How long a cancelled call may take to come back by itself. */
static const double GRACE_SECONDS = 0.25;
static const double QUICKEST_POLL = 20e-6, SLOWEST_POLL = 500e-6;

tl_status stall_error(const tl_engine *engine, const char *subject, tl_error *error) {
    return FAIL(error, TL_ERROR_TIMEOUT,
                "%s has not answered for %g seconds. Check its mount or server, or raise TENSORLIFT_TIMEOUT.", subject,
                engine->settings.timeout);
}

static tl_status poll_fences(const batch *self, tl_error *error) {
    for (size_t i = 0; i < self->fence_count; i++) {
        const fence *next = &self->fences[i];
        if (next->mark) TRY(next->device->ops->fence_poll(next->device, next->mark, error));
    }
    return TL_OK;
}

static batch *first_fenced(const tl_transfer *transfer) {
    batch *next = transfer->open;
    while (next && !next->fenced) next = next->next;
    return next;
}

/* The hold keeps the batch, and so its transfer, from being freed while the lock is open. Returns whether it is
 * still fenced; the caller drops the hold. */
static bool stays_fenced(tl_engine *engine, batch *self) {
    self->holds++;
    os_unlock(&engine->lock);
    tl_error error;
    const tl_status status = poll_fences(self, &error);
    os_lock(&engine->lock);
    if (status == TL_OK && self->fenced) schedule_unfence(self);
    if (status != TL_OK && status != TL_PENDING) batch_fail(self, &error);
    return self->fenced;
}

/* Returns how soon to look again: the longer a fence has stood, the less a little delay matters. */
static double open_fences(tl_engine *engine) {
    double pause = TICK_SECONDS;
    for (tl_transfer *transfer = engine->transfers; transfer; transfer = transfer->next) {
        bool blocked = false;
        for (batch *next; !blocked && (next = first_fenced(transfer));) {
            blocked = stays_fenced(engine, next);
            if (blocked) pause = fmin(pause, fmin((os_now() - next->added_at) / 32, SLOWEST_POLL));
            batch_drop_hold(next);
        }
    }
    return fmax(pause, QUICKEST_POLL);
}

static void abandon_silent_workers(tl_engine *engine, double now) {
    for (worker *next = engine->workers; next; next = next->next) {
        if (!next->exposed) continue;
        if (atomic_load(&next->watch.cancelled)) {
            if (now - next->cancelled_at > GRACE_SECONDS) worker_abandon(next, false);
        } else if (!next->patient && now - atomic_load(&next->watch.alive_at) > engine->settings.timeout) {
            worker_abandon(next, true);
        }
    }
}

/* Work that cannot even start, because stuck workers hold all of its volume's places, or of the engine's. */
static void fail_starved_transfers(tl_engine *engine, double now) {
    for (lane *each = engine->lanes; engine->stuck && each; each = each->next) {
        const part *head = each->queue;
        if (!each->stuck && engine->stuck < most_requests(engine)) continue;
        if (!head || each->running || head->batch->transfer->running) continue;
        if (now - fmax(each->progress_at, head->batch->added_at) <= engine->settings.timeout) continue;
        tl_error error;
        stall_error(engine, head->file->name, &error);
        batch_fail(head->batch, &error);
    }
}

static bool has_work(const tl_engine *engine) {
    for (const tl_transfer *next = engine->transfers; next; next = next->next)
        if (next->open) return true;
    return engine->errands || engine->chores || engine->chores_running || engine->closing_count || engine->closers;
}

/* Workers leave copies for each other, and all of them may since have gone into long reads. */
static void reap_forgotten_copies(tl_engine *engine, double now) {
    while (engine->staging.copying && now - engine->staging.copying->copy_began > TICK_SECONDS)
        staging_reap(engine, &engine->staging.copying);
}

static void *watch(void *argument) {
    tl_engine *engine = argument;
    os_lock(&engine->lock);
    while (!engine->monitor_stopping) {
        reap_forgotten_copies(engine, os_now());
        engine->monitor_called = false;
        workers_join_retired(engine);
        const double pause = open_fences(engine), now = os_now();
        abandon_silent_workers(engine, now);
        fail_starved_transfers(engine, now);
        workers_call(engine);
        if (engine->monitor_called || engine->monitor_stopping) continue;

        engine->monitor_asleep = !has_work(engine);
        if (engine->monitor_asleep)
            os_wait(&engine->monitor_wake, &engine->lock);
        else
            os_wait_until(&engine->monitor_wake, &engine->lock, now + pause);
    }
    os_unlock(&engine->lock);
    return NULL;
}

void monitor_call(tl_engine *engine) {
    engine->monitor_called = true;
    os_signal(&engine->monitor_wake);
}

tl_status monitor_watch(tl_engine *engine, tl_error *error) {
    if (!engine->monitor_started) TRY(os_thread_start(&engine->monitor, "tensorlift-mon", watch, engine, error));
    engine->monitor_started = true;
    if (engine->monitor_asleep) monitor_call(engine);
    return TL_OK;
}

void monitor_stop(tl_engine *engine) {
    if (!engine->monitor_started) return;
    engine->monitor_stopping = true;
    monitor_call(engine);
    os_unlock(&engine->lock);
    os_thread_join(engine->monitor);
    os_lock(&engine->lock);
}
