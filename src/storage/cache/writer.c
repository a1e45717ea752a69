#include "storage/cache/writer.h"

#include <stdlib.h>
#include <string.h>

#include "os/system.h"

/* 32 MiB, which with the engine's staging stays within 256 MiB. */
enum { SLOTS = 128 };
#define QUEUE_BYTES ((size_t)SLOTS * CACHE_BLOCK)

/* How often a waiting reader checks its cancel token and its delay. */
static const double POLL_SECONDS = 0.02;

/* A disk that stalls for this many seconds is no longer waited for: at exit, or by a download from the hub. */
static const double STOP_TIMEOUT = 5;

/* The rest of a download is worth a short wait. After that, the next open adds it to the hub cache. */
static const double DRAIN_TIMEOUT = 2;

typedef struct job {
    entry *to;
    uint64_t block, sum;
    bool filled;
} job;

struct cache_writer {
    os_mutex lock;
    os_condition work, space, drained;
    job jobs[SLOTS];
    uint8_t *bytes;      /* a block for each job */
    uint64_t head, tail; /* counts of finished and of started jobs; a job's slot is its number modulo SLOTS */
    cache_delay delay;
    double advanced_at; /* when a job last finished, or came to an empty queue */
    os_thread thread;
    bool running, stopped;
    bool abandoned; /* nobody waits for the thread */
    bool orphaned;  /* and the thread is left to free this */
};

static uint8_t *bytes_of(const cache_writer *self, uint64_t number) {
    return self->bytes + number % SLOTS * CACHE_BLOCK;
}

static void free_writer(cache_writer *self) {
    if (self->bytes) os_pages_free(self->bytes, QUEUE_BYTES);
    os_condition_destroy(&self->work);
    os_condition_destroy(&self->space);
    os_condition_destroy(&self->drained);
    os_mutex_destroy(&self->lock);
    free(self);
}

static void write_next(cache_writer *self) {
    job *next = &self->jobs[self->head % SLOTS];
    entry *to = next->to;
    os_unlock(&self->lock);
    if (atomic_load(&to->stopped))
        entry_unclaim(to, next->block, next->block + 1);
    else
        entry_store(to, next->block, bytes_of(self, self->head), next->sum);

    os_lock(&self->lock);
    next->filled = false;
    self->head++;
    self->advanced_at = os_now();
    os_signal(&self->space);
    os_broadcast(&self->drained);
    os_unlock(&self->lock);
    storage_release(&to->copy.base);
    os_lock(&self->lock);
}

static void *run(void *argument) {
    cache_writer *self = argument;
    os_lock(&self->lock);
    while (!self->stopped || self->head < self->tail) {
        if (self->jobs[self->head % SLOTS].filled)
            write_next(self);
        else
            os_wait(&self->work, &self->lock);
    }
    self->running = false;
    const bool orphaned = self->orphaned;
    os_broadcast(&self->space);
    os_unlock(&self->lock);
    if (orphaned) free_writer(self);
    return NULL;
}

cache_writer *cache_writer_create(void) {
    cache_writer *self = calloc(1, sizeof *self);
    if (!self) return NULL;
    os_mutex_init(&self->lock);
    os_condition_init(&self->work);
    os_condition_init(&self->space);
    os_condition_init(&self->drained);
    return self;
}

void cache_writer_stop(cache_writer *self) {
    os_lock(&self->lock);
    const bool has_thread = self->running && !self->stopped;
    self->stopped = true;
    os_signal(&self->work);
    while (has_thread && self->running && !self->abandoned) {
        const uint64_t before = self->head;
        const double deadline = os_now() + STOP_TIMEOUT;
        while (self->running && self->head == before && os_now() < deadline)
            os_wait_until(&self->space, &self->lock, deadline);
        self->abandoned = self->running && self->head == before;
    }
    os_unlock(&self->lock);
    if (has_thread) (self->abandoned ? os_thread_detach : os_thread_join)(self->thread);
}

void cache_writer_destroy(cache_writer *self) {
    if (!self) return;
    cache_writer_stop(self);
    os_lock(&self->lock);
    const bool orphaned = self->orphaned = self->running;
    os_unlock(&self->lock);
    if (!orphaned) free_writer(self);
}

static bool ensure_thread(cache_writer *self) {
    if (self->stopped || self->running) return !self->stopped;
    void *pages = self->bytes;
    if (!pages && os_pages_allocate(QUEUE_BYTES, false, &pages, NULL) != TL_OK) return false;
    self->bytes = pages;
    self->running = os_thread_start(&self->thread, "tl-cache", run, self, NULL) == TL_OK;
    return self->running;
}

static void count(cache_writer *self, int readers, int waiting) {
    cache_delay_update(&self->delay, os_now());
    self->delay.readers += (unsigned)readers;
    self->delay.waiting += (unsigned)waiting;
}

void cache_writer_enter(cache_writer *self) {
    os_lock(&self->lock);
    count(self, 1, 0);
    os_unlock(&self->lock);
}

void cache_writer_leave(cache_writer *self) {
    os_lock(&self->lock);
    count(self, -1, 0);
    os_unlock(&self->lock);
}

/* Other programs can use only a whole file in the hub's cache, so its blocks wait for as long as the disk works. */
static bool may_wait(cache_writer *self, const entry *to) {
    return to->dir.is_hub ? os_now() - self->advanced_at < STOP_TIMEOUT : cache_delay_update(&self->delay, os_now());
}

static bool wait_for_space(cache_writer *self, const entry *to, cancel_token *cancel) {
    while (self->tail - self->head == SLOTS) {
        if (cancel_token_is_set(cancel) || !may_wait(self, to)) return false;
        cancel_token_heartbeat(cancel);
        const int delays = !to->dir.is_hub; /* else other loads would drop their blocks for long after */
        count(self, 0, delays);
        os_wait_until(&self->space, &self->lock, os_now() + POLL_SECONDS);
        count(self, 0, -delays);
    }
    return !self->stopped;
}

bool cache_writer_offer(cache_writer *self, entry *to, uint64_t block, const uint8_t *bytes, uint64_t sum,
                        cancel_token *cancel) {
    os_lock(&self->lock);
    const bool has_space = ensure_thread(self) && wait_for_space(self, to, cancel);
    if (self->head == self->tail) self->advanced_at = os_now();
    const uint64_t number = has_space ? self->tail++ : 0;
    os_unlock(&self->lock);
    if (!has_space) return false;

    memcpy(bytes_of(self, number), bytes, block_bytes(block, to->header.size));
    storage_retain(&to->copy.base);

    os_lock(&self->lock);
    self->jobs[number % SLOTS] = (job){.to = to, .block = block, .sum = sum, .filled = true};
    os_signal(&self->work);
    os_unlock(&self->lock);
    return true;
}

void cache_writer_drain(cache_writer *self) {
    os_lock(&self->lock);
    const uint64_t end = self->tail;
    const double deadline = os_now() + DRAIN_TIMEOUT;
    while (self->head < end && os_now() < deadline) os_wait_until(&self->drained, &self->lock, deadline);
    os_unlock(&self->lock);
}

bool cache_writer_peek(cache_writer *self, const entry *of, uint64_t block, uint8_t *out) {
    bool found = false;
    os_lock(&self->lock);
    for (uint64_t number = self->head; number < self->tail && !found; number++) {
        const job *queued = &self->jobs[number % SLOTS];
        found = queued->filled && queued->to == of && queued->block == block;
        if (found) memcpy(out, bytes_of(self, number), block_bytes(block, of->header.size));
    }
    os_unlock(&self->lock);
    return found;
}
