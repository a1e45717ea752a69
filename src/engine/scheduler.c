#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "device/gpu_codec.h"
#include "engine/state.h"
#include "os/system.h"

enum {
    MAX_IDLE_IO_QUEUES = 32, /* an unused I/O queue remembers its queue depth for the next transfer */
    MAX_LOCAL_DELIVERIES = 8,
    MAX_DISK_DEPTH = 64,

    /* Reading so many unwanted bytes costs about as much as another request. */
    LOCAL_GAP = 64 << 10,
    REMOTE_GAP = 1 << 20,

    /* Of cached bytes for a GPU. All buffers in use then fit the CPU's last cache, which is a tenth faster than
     * with 4 MiB; with 1 MiB the calls to the driver cost more than that gains. */
    WARM_CHUNK = 2 << 20,

    /* Enough to keep PCIe busy while a worker wakes, and little for a more urgent copy to queue behind. */
    PINNED_DEPTH = 4,
    PINNED_CHUNK = 16 << 20,

    MIN_FRAMES_CHUNK = 1 << 20, /* holds any frame, with its padding */
};

static size_t priority_of(const tl_transfer *transfer) {
    return (size_t)(transfer->options.priority - TL_PRIORITY_BACKGROUND);
}

/* One volume leaves a quarter of the buffers to the others, and so does each that dies holding its share. */
static unsigned volume_share(const tl_engine *engine, unsigned stuck) {
    const size_t free_to_use = engine->staging.capacity - smaller(stuck, engine->staging.capacity);
    return (unsigned)clamped(free_to_use * 3 / 4, 1, MAX_WORKERS / 2);
}

static io_queue *io_queue_for(tl_engine *engine, const part *user) {
    const storage_file *file = user->file;
    const bool writes = user->batch->way == IO_WRITE;
    size_t unused = 0;
    io_queue **link = &engine->scheduler.io_queues;
    while (*link) {
        io_queue *next = *link;
        if (next->writes == writes && next->pinned == user->pinned && next->depth_controller.kind == file->kind &&
            !strcmp(next->volume, file->volume))
            return next;
        if (!next->users && ++unused > MAX_IDLE_IO_QUEUES) {
            *link = next->next;
            free(next);
        } else {
            link = &next->next;
        }
    }
    io_queue *added = *link = calloc(1, sizeof *added);
    if (!added) return NULL;
    const bool shallow = !volume_is_remote(file->kind) && !engine->settings.requests;
    const uint64_t most = smaller(volume_share(engine, 0), shallow ? MAX_DISK_DEPTH : MAX_WORKERS);
    memcpy(added->volume, file->volume, sizeof added->volume);
    added->writes = writes;
    added->pinned = user->pinned;
    added->depth_controller =
        depth_start(file->kind, false, user->pinned ? PINNED_DEPTH : engine->settings.requests, (unsigned)most);
    added->buffered_controller = depth_start(file->kind, true, engine->settings.requests, (unsigned)most);
    added->mapped_controller = depth_start(file->kind, false, engine->settings.requests, (unsigned)most);
    return added;
}

static void leave_io_queues(batch *self) {
    for (size_t i = 0; i < self->part_count && self->parts[i].io_queue; i++) self->parts[i].io_queue->users--;
}

static void enqueue(part *self) {
    tl_transfer *transfer = self->batch->transfer;
    part **newest = &self->io_queue->newest[priority_of(transfer)],
         **link = *newest ? &(*newest)->next : &self->io_queue->queue;
    while (*link && priority_of((*link)->batch->transfer) >= priority_of(transfer)) link = &(*link)->next;
    self->next = *link;
    *link = *newest = self;
    self->queued = true;
    self->io_queue->waiting += self->waiting;
    self->batch->references++;
    self->io_queue->pending[priority_of(transfer)]++;
}

/* The caller holds the batch, so this never ends it. */
static void dequeue(part *self) {
    tl_transfer *transfer = self->batch->transfer;
    part **link = &self->io_queue->queue;
    while (*link != self) link = &(*link)->next;
    *link = self->next;
    if (self->io_queue->newest[priority_of(transfer)] == self) self->io_queue->newest[priority_of(transfer)] = NULL;
    self->queued = false;
    self->io_queue->waiting -= self->waiting;
    self->batch->references--;
    self->io_queue->pending[priority_of(transfer)]--;
}

void batch_unref(batch *self) {
    if (--self->references) return;
    tl_transfer *transfer = self->transfer;
    batch **link = &transfer->open;
    while (*link != self) link = &(*link)->next;
    *link = self->next;
    if (!*link) transfer->open_end = link;
    self->next = transfer->finished;
    transfer->finished = self;
    leave_io_queues(self);
    window_pool *windows = &transfer->engine->windows;
    windows->awaited |= !transfer->open && transfer->windows && windows->held;

    const double now = os_now();
    stats_close_batch(&transfer->stats, now);
    if (!transfer->hidden) stats_close_batch(&transfer->engine->stats, now);
    const tl_error *failure = self->failure.code ? &self->failure : &transfer->failure;
    if (self->listen) self->listen(self->listen_context, failure->code ? failure : NULL);
    os_broadcast(&transfer->changed);
}

void schedule_start(batch *self) {
    tl_engine *engine = self->transfer->engine;
    self->fenced = false;
    self->added_at = os_now();
    for (size_t i = 0; i < self->part_count; i++) enqueue(&self->parts[i]);
    batch_unref(self);
    workers_call(engine);
}

tl_status schedule_batch(batch *added, tl_error *error) {
    tl_transfer *transfer = added->transfer;
    tl_engine *engine = transfer->engine;
    if (transfer->failure.code) return error_copy(error, &transfer->failure);
    if (!added->on_caller) TRY(workers_ensure(engine, error));
    if (added->fenced) TRY(poller_call(engine, error));
    for (size_t i = 0; i < added->part_count; i++) {
        part *next = &added->parts[i];
        next->io_queue = io_queue_for(engine, next);
        if (!next->io_queue) {
            leave_io_queues(added);
            return OUT_OF_MEMORY(error);
        }
        next->io_queue->users++;
    }
    if (engine->fallback[0]) transfer_warn(transfer, engine->fallback);
    transfer->caller_waits = false;
    added->number = transfer->batches++;
    added->added_at = os_now();
    added->references = 1;
    *transfer->open_end = added;
    transfer->open_end = &added->next;

    stats_open_batch(&transfer->stats, added->bytes, added->added_at);
    if (!transfer->hidden) stats_open_batch(&engine->stats, added->bytes, added->added_at);
    if (!transfer->hidden && added->number == 0) engine->stats.transfers++;
    if (!added->fenced && !added->on_caller) schedule_start(added);
    return TL_OK;
}

static void drop_waiting_work(batch *self) {
    if (!self->fenced) self->references++; /* else it has the fences' reference, which goes now */
    self->fenced = false;
    for (size_t i = 0; i < self->part_count; i++)
        if (self->parts[i].queued) dequeue(&self->parts[i]);
    batch_unref(self);
}

void batch_fail(batch *self, const tl_error *cause) {
    tl_engine *engine = self->transfer->engine;
    if (!self->listen) {
        transfer_fail(self->transfer, cause);
    } else if (!self->failure.code && !self->transfer->failure.code) {
        self->failure = *cause;
        for (worker *next = engine->workers.all; next; next = next->next)
            if (next->request.part && next->request.part->batch == self) worker_cancel(next);
        drop_waiting_work(self);
        workers_call(engine);
    }
}

void transfer_fail(tl_transfer *self, const tl_error *cause) {
    if (self->failure.code) return;
    self->failure = *cause;
    for (batch *next = self->open, *after; next; next = after) {
        after = next->next;
        drop_waiting_work(next);
    }
    for (worker *next = self->engine->workers.all; next; next = next->next)
        if (next->request.part && next->request.part->batch->transfer == self) worker_cancel(next);
    os_broadcast(&self->changed);
    workers_call(self->engine); /* it may have been holding a lesser transfer back */
}

void transfer_warn(tl_transfer *self, const char *warning) {
    (void)text_list_warn(&self->stats.warnings, NULL, "%s", warning);
    (void)text_list_warn(&self->engine->stats.warnings, NULL, "%s", warning);
}

void transfer_count_bytes(tl_transfer *self, uint64_t bytes) {
    self->stats.bytes += bytes;
    if (!self->hidden) self->engine->stats.bytes += bytes;
}

void transfer_measure_ram(tl_transfer *self) {
    if (self->ram_available) return;
    os_unlock(&self->engine->lock);
    const uint64_t available = os_ram_now().available;
    os_lock(&self->engine->lock);
    if (!self->ram_available) self->ram_available = larger(available, 1);
}

size_t max_requests(const tl_engine *engine) {
    return smaller(engine->staging.capacity, MAX_WORKERS);
}

/* The highest priority that has work on the queue's volume, where reads and writes compete. */
static size_t top_priority(const tl_engine *engine, const io_queue *own) {
    size_t top = 0;
    for (const io_queue *each = engine->scheduler.io_queues; each; each = each->next)
        for (size_t rank = top + 1; rank < PRIORITIES; rank++)
            if (each->pending[rank] && (each == own || !strcmp(each->volume, own->volume))) top = rank;
    return top;
}

/* Whether the transfer must first finish a request that it already has. */
static bool must_yield(const tl_engine *engine, const part *next, size_t top) {
    const tl_transfer *transfer = next->batch->transfer;
    if (!transfer->running) return false;
    if (priority_of(transfer) < top) return true;

    /* Its requests keep their buffers until the caller waits, which may be never. */
    if (!next->batch->calls_back) return false;
    const uint64_t most = volume_is_remote(next->file->kind) ? MAX_WORKERS : MAX_LOCAL_DELIVERIES;
    return transfer->running >= smaller(most, engine->staging.capacity / 3) ||
           engine->scheduler.calling_back >= max_requests(engine) * 2 / 3;
}

/* Huge folios pay in a later zero-copy load, which is for GPUs. In a VM they made a cold load to the CPU 1.6 times as
 * long: a free huge page has gone back to the host, and small ones often have not. */
bool fills_huge_folios(const part *self) {
    return self->file->fills_by_mapping && !self->batch->fills_ram;
}

depth_controller *controller_of(const part *self) {
    const bool buffered =
        self->file->kind == VOLUME_DISK && !self->io_queue->writes && !self->batch->transfer->reads_direct;
    if (!buffered) return &self->io_queue->depth_controller;
    return fills_huge_folios(self) ? &self->io_queue->mapped_controller : &self->io_queue->buffered_controller;
}

static bool follows_cold_read(const part *next) {
    const tl_transfer *transfer = next->batch->transfer;
    const segment *first = &next->plan.segments[0];
    return transfer->fetching == next->file && extent_file_offset(first->whole, first->from) < transfer->fetching_until;
}

static bool likely_warm(const part *next) {
    return next->warm && !follows_cold_read(next);
}

static request_kind kind_of_next(const tl_engine *engine, const part *next) {
    return !likely_warm(next) ? REQUEST_COLD : window_ready(engine, next) ? REQUEST_WINDOW : REQUEST_WARM;
}

static bool has_capacity(const tl_engine *engine, const part *next) {
    const io_queue *own = next->io_queue;
    const uint64_t depth = smaller(controller_of(next)->depth, volume_share(engine, engine->workers.stuck));
    const bool in_driver = engine->windows.running || engine->windows.releasing; /* which takes one CPU core */
    switch (kind_of_next(engine, next)) {
    case REQUEST_COLD: return own->running + own->stuck < depth;
    case REQUEST_WARM: return engine->workers.busy + in_driver < engine->settings.threads && own->stuck < depth;
    default: return true;
    }
}

static bool goes_before(const part *a, const part *b) {
    const size_t rank_a = priority_of(a->batch->transfer), rank_b = priority_of(b->batch->transfer);
    return rank_a != rank_b ? rank_a > rank_b : a->batch->added_at < b->batch->added_at;
}

static part *next_part(const tl_engine *engine) {
    if (engine->staging.reserved == engine->staging.capacity) return NULL;
    part *best = NULL;
    for (const io_queue *each = engine->scheduler.io_queues; each; each = each->next) {
        part *head = each->queue;
        const size_t top = head ? top_priority(engine, each) : 0;
        while (head && must_yield(engine, head, top)) head = head->next;
        if (head && has_capacity(engine, head) && (!best || goes_before(head, best))) best = head;
    }
    return best;
}

bool request_ready(const tl_engine *engine) {
    return next_part(engine) != NULL;
}

bool request_would_map(const tl_engine *engine) {
    const part *next = next_part(engine);
    return next && kind_of_next(engine, next) == REQUEST_WINDOW;
}

static uint64_t chunk_size_of(const tl_engine *engine, const part *from) {
    if (from->writer) return smaller(engine->settings.chunk_size, GPU_CODEC_LAUNCH_BYTES);
    if (from->pinned) return PINNED_CHUNK;
    /* Timing storage sees only whole chunks: 16 runs that share a slow link would end none in the time that it has. */
    if (from->file->kind == VOLUME_OBJECT && from->batch->way == IO_DISCARD && from->batch->transfer->hidden)
        return 256 * KIB;
    return from->batch->reshapes && !from->framed ? engine->settings.chunk_size / 2 : engine->settings.chunk_size;
}

plan_limits chunk_limits(const tl_engine *engine, const part *from) {
    const uint64_t gap = volume_is_remote(from->file->kind) ? REMOTE_GAP : LOCAL_GAP;
    return (plan_limits){.size = chunk_size_of(engine, from),
                         .alignment = from->file->alignment,
                         .gap = from->batch->way == IO_WRITE ? 0 : gap,
                         .output = engine->settings.chunk_size / 2,
                         .segments = from->writer ? GPU_CODEC_LAUNCH_JOBS : MAX_SEGMENTS};
}

static plan_limits request_limits(const tl_engine *engine, const part *from, request_kind kind) {
    plan_limits limits = chunk_limits(engine, from);
    if (from->writer) return limits; /* one chunk, or the next request would wait for this one's writes */
    const tl_device *device = from->plan.segments[0].whole->memory.device;
    if (kind == REQUEST_WINDOW) limits.size = WINDOW_BYTES;
    if (kind == REQUEST_WARM && device && !device->ops->host_memory && !from->framed)
        limits.size = smaller(limits.size, WARM_CHUNK);
    if (kind != REQUEST_COLD) return limits;

    const depth_controller *own = controller_of(from);
    uint64_t size = depth_request_size(own, limits.size, from->io_queue->waiting);

    /* What the runs bring ahead of the hash, half of each on average, must fit its reorder buffer. */
    if (storage_wants_order(from->file))
        size = smaller(size, larger(engine->settings.staging / own->depth, limits.size));
    if (from->framed) size = larger(size, smaller(limits.size, MIN_FRAMES_CHUNK));
    if (size > limits.size)
        limits.output = UINT64_MAX / 4; /* a run is cut again, into chunks that fit a staging buffer */
    limits.size = round_down(larger(size, 2 * limits.alignment), size > limits.size ? limits.size : limits.alignment);
    return limits;
}

void request_count(worker *self, int change) {
    unsigned *const counts[] = {[REQUEST_COLD] = &self->request.io_queue->running,
                                [REQUEST_WARM] = &self->engine->workers.busy,
                                [REQUEST_WINDOW] = &self->engine->windows.running};
    *counts[self->request.kind] += (unsigned)change;
}

bool request_begin(worker *self) {
    part *from = next_part(self->engine);
    if (from) request_take(self, from);
    return from != NULL;
}

void request_take(worker *self, part *from) {
    tl_engine *engine = self->engine;
    const request_kind kind = kind_of_next(engine, from);
    const plan_limits limits = request_limits(engine, from, kind);
    self->request = (request){.part = from,
                              .io_queue = from->io_queue,
                              .file = from->file,
                              .kind = kind,
                              .follows_cold_read = follows_cold_read(from),
                              .io = {.cancel = &self->cancel}};
    self->request.range = plan_take(&from->plan, &limits, self->segments);
    from->waiting -= self->request.range.bytes;
    if (from->queued) from->io_queue->waiting -= self->request.range.bytes;
    from->batch->references++;
    if (from->queued && !from->plan.count) dequeue(from);

    tl_transfer *transfer = from->batch->transfer;
    transfer->running++;
    from->io_queue->pending[priority_of(transfer)]++;
    engine->staging.reserved++;
    engine->scheduler.calling_back += from->batch->calls_back;
    request_count(self, 1);
    atomic_store(&self->cancel.cancelled, false);
}

void request_end(worker *self) {
    batch *owner = self->request.part->batch;
    request_count(self, -1);
    owner->transfer->running--;
    self->engine->scheduler.calling_back -= owner->calls_back;
    self->request.io_queue->pending[priority_of(owner->transfer)]--;
    self->request.part = NULL;
    batch_unref(owner);
}
