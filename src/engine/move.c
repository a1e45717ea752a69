/* Carries out a request: picks each chunk's pipeline, calls storage, and records what happened. */
#include "engine/move.h"

#include <string.h>

#include "base/arithmetic.h"
#include "engine/frame_writer.h"
#include "engine/settings.h"
#include "os/system.h"

/* Where the system will not say what is cached, a single read this fast must have been. */
static const double MIN_CACHED_THROUGHPUT = 1.5e9;

/* How far the kernel may read ahead: two windows, each twice the 16 MiB that some machines set. */
static const uint64_t READ_AHEAD_REACH = 64 * MIB;

/* Below this, a system call for each segment costs more than a copy through a staging buffer. */
static const uint64_t MIN_SEGMENT_PER_CALL = 32 * KIB;

/* From here to leave_storage the batch and the transfer may be freed at any moment, if `may_hang`. */
static void enter_storage(worker *self, bool may_hang) {
    if (!may_hang) return;
    os_lock(&self->engine->lock);
    worker_begin_blocking(self, false);
    os_unlock(&self->engine->lock);
}

static tl_status leave_storage(worker *self, bool may_hang, tl_status status, tl_error *error) {
    if (!may_hang) return status;
    os_lock(&self->engine->lock);
    self->blocking = false;
    const bool abandoned = self->abandoned;
    os_unlock(&self->engine->lock);
    return abandoned ? FAIL(error, TL_ERROR_CANCELLED, "abandoned") : status;
}

/* Why these bytes cannot go between storage and the device directly, or NULL. */
static const char *gds_obstacle(const move *self) {
    if (!self->device || !text_starts_with(self->device->ops->name, "cuda")) return "it needs a CUDA device";
    for (size_t i = 0; i < self->chunk.contents.count; i++)
        if (extent_reshapes(self->chunk.contents.segments[i].whole)) return "converting and slicing need the CPU";
    return NULL;
}

static void look_up_cold_facts(move *self, route_facts *facts) {
    tl_engine *engine = self->worker->engine;
    tl_transfer *transfer = self->transfer;
    os_lock(&engine->lock);
    transfer_measure_ram(transfer);
    const uint64_t total = transfer->options.total_bytes ? transfer->options.total_bytes : transfer->stats.bytes_queued;
    facts->ram_needed = self->batch->fills_ram ? 2 * total : total;
    facts->ram_available = transfer->ram_available;
    facts->trial = transfer->trial;
    os_unlock(&engine->lock);
}

static route_facts plain_facts(const move *self) {
    const tl_engine_options *settings = &self->worker->engine->settings;
    const storage_file *file = self->worker->request.file;
    const bool large_enough = file->size >= settings->gds_min_file_size;
    return (route_facts){.asked = self->transfer->options.io,
                         .way = self->batch->way,
                         .kind = file->kind,
                         .cached = self->cached,
                         .small_file = file->kind == VOLUME_DISK && file->size <= SHORT_PATH_BYTES,
                         .repeated = self->transfer->repeated,
                         .unified = self->device && self->device->identity.kind == TL_DEVICE_INTEGRATED,
                         .gds = large_enough ? settings->gds : TL_GDS_OFF,
                         .gds_fits = !gds_obstacle(self)};
}

/* Moves the request to the count that it turns out to belong in, and tells the scheduler what to expect next. */
static void set_warm(worker *self, bool warm) {
    request *job = &self->request;
    const request_kind kind = warm ? REQUEST_WARM : REQUEST_COLD;
    if (job->kind == kind) return;
    os_lock(&self->engine->lock);
    request_count(self, -1);
    job->kind = kind;
    job->part->warm = warm;
    request_count(self, 1);
    workers_call(self->engine);
    os_unlock(&self->engine->lock);
}

static void update_estimates(const move *self, double ended, double cpu_seconds) {
    const request *job = &self->worker->request;
    const tl_engine *engine = self->worker->engine;
    tl_transfer *transfer = self->transfer;
    const uint64_t bytes = self->chunk.end - self->chunk.start;
    depth_controller *own = controller_of(job->part);
    if (!self->read_ahead)
        depth_observe(own, &(depth_sample){bytes, self->began, ended, job->io_queue->running, self->opens_run});
    if (job->file->kind != VOLUME_DISK || self->batch->way == IO_WRITE) return;

    transfer->reads_direct = job->io.mode != TL_IO_BUFFERED;
    if (transfer->reads_direct) {
        transfer->fetching = NULL;
    } else if (ended - self->began > 2 * cpu_seconds) { /* it did wait for the disk */
        transfer->fetching = job->file;
        transfer->fetching_until = self->chunk.end + READ_AHEAD_REACH;
    }

    const uint64_t total = larger(transfer->options.total_bytes, transfer->stats.bytes_queued);
    trial_observe(&transfer->trial, &(trial_sample){.direct = job->io.mode != TL_IO_BUFFERED,
                                                    .bytes = bytes,
                                                    .bytes_left = total - transfer->stats.bytes,
                                                    .began = self->began,
                                                    .ended = ended,
                                                    .cpu_seconds = cpu_seconds,
                                                    .cores = (unsigned)smaller(engine->settings.threads, own->depth)});
}

static void record(const move *self, double cpu_seconds) {
    tl_engine *engine = self->worker->engine;
    const request *job = &self->worker->request;
    const double ended = os_now();
    const tl_path taken = {job->io.path, job->io.reason, self->batch->way == IO_WRITE, self->chunk.bytes, 0, 0};
    trace_add(engine->trace, &(trace_event){taken.written ? "write" : "read", taken.io, TRACE_WORKERS,
                                            self->worker->number, self->began, ended, taken.bytes});
    os_lock(&engine->lock);
    stats_add_request(&self->transfer->stats, &taken, self->began, ended);
    if (!self->transfer->hidden) stats_add_request(&engine->stats, &taken, self->began, ended);
    if (job->io.warning) transfer_warn(self->transfer, job->io.warning);
    job->io_queue->progress_at = ended;
    if (job->kind == REQUEST_COLD) update_estimates(self, ended, cpu_seconds);
    if (self->guess_if_cached) job->part->warm = (double)taken.bytes > MIN_CACHED_THROUGHPUT * (ended - self->began);
    workers_call(engine); /* the depth may have grown */
    os_unlock(&engine->lock);
}

/* Runs a stage that calls storage, and records it. Only a policy that needs the CPU time pays for reading it. */
static tl_status timed(move *self, move_stage *call, tl_error *error) {
    request *job = &self->worker->request;
    const bool on_trial = job->part->mappable && self->cached, by_cpu = on_trial || job->kind == REQUEST_COLD;
    const double cpu_began = by_cpu ? os_thread_seconds() : 0;
    self->began = os_now();
    TRY(call(self, error));
    const double cpu_seconds = by_cpu ? os_thread_seconds() - cpu_began : 0;
    const char *objection = on_trial ? window_observe_staged(self, cpu_seconds) : "";
    char reason[sizeof self->reason];
    if (*objection) {
        text_print(reason, sizeof reason, "%s; " NO_ZERO_COPY "%s", job->io.reason, objection);
        job->io.reason = memcpy(self->reason, reason, sizeof reason);
    }
    record(self, cpu_seconds);
    return TL_OK;
}

static tl_status call_storage(const move *self, direction way, tl_error *error) {
    request *job = &self->worker->request;
    return (way == IO_WRITE ? storage_write : storage_read)(job->file, &job->io, error);
}

bool move_has_large_segments(const move *self) {
    const size_t count = self->chunk.contents.count;
    return count == 1 || self->chunk.bytes / count >= MIN_SEGMENT_PER_CALL;
}

/* Straight between the file and the caller's host memory, where that saves a copy and cannot hang. */
static bool goes_in_place(const move *self) {
    const storage_file *file = self->worker->request.file;
    const tl_io mode = self->worker->request.io.mode;
    if (!self->device || !self->device->ops->host_memory || self->batch->reshapes) return false;
    if (self->batch->inspects || self->batch->scatters) return false;
    if (volume_is_remote(file->kind) ? !self->cached : mode != TL_IO_BUFFERED) return false;
    return move_has_large_segments(self);
}

static tl_status move_in_place(move *self, tl_error *error) {
    storage_io *io = &self->worker->request.io;
    for (size_t i = 0; i < self->chunk.contents.count; i++) {
        const segment *next = &self->chunk.contents.segments[i];
        const tl_memory *memory = &next->whole->memory;
        io->offset = next->whole->offset + next->from;
        io->size = next->to - next->from;
        io->buffer = (uint8_t *)memory->base + memory->offset + next->from;
        if (self->batch->way == IO_READ) segment_prepare_memory(next);
        TRY(call_storage(self, self->batch->way, error));
    }
    return TL_OK;
}

static tl_status call_through_staging(move *self, tl_error *error) {
    worker *owner = self->worker;
    request *job = &owner->request;
    const direction way = self->batch->way;
    const bool gds = io_is_on_device(job->io.mode), may_hang = gds || volume_is_remote(job->file->kind);
    tl_device *device = self->device;
    job->io.offset = self->chunk.start;
    job->io.size = self->chunk.end - self->chunk.start;
    job->io.buffer = self->bytes->bytes + self->lead;
    job->io.gpu_buffer = &job->staging_buffer->on_gpu;

    context_guard guard;
    if (gds) TRY(device->ops->enter(device, &guard, error));
    enter_storage(owner, may_hang);
    const tl_status status = call_storage(self, way, error);
    if (gds) device->ops->leave(&guard);
    return leave_storage(owner, may_hang, status, error);
}

static tl_status ask_for_gds(move *self, tl_io mode, tl_error *error) {
    const char *obstacle = gds_obstacle(self);
    if (obstacle) return FAIL(error, TL_ERROR_UNSUPPORTED, "%s", obstacle);
    worker *owner = self->worker;
    const device_ops *ops = self->device->ops; /* the device may have closed by the time a stuck call returns */
    context_guard guard;
    TRY(ops->enter(self->device, &guard, error));
    enter_storage(owner, true);
    const tl_status status = storage_supports(owner->request.file, mode, error);
    ops->leave(&guard);
    return leave_storage(owner, true, status, error);
}

static tl_status take_staging(move *self, tl_error *error) {
    worker *owner = self->worker;
    const request *job = &owner->request;
    TRY(staging_take(owner, self->device ? self->device : owner->engine->host, io_is_on_device(job->io.mode), error));
    self->bytes = self->signal = job->staging_buffer->buffer;
    self->lead = self->chunk.start % job->file->alignment;
    return TL_OK;
}

static tl_status in_place(move *self, tl_error *error) {
    storage_io *io = &self->worker->request.io;
    io->in_place = true;
    const tl_status status = timed(self, move_in_place, error);
    io->in_place = false;
    return status;
}

static tl_status read_stepped(move *self, tl_error *error) {
    TRY(take_staging(self, error));
    return timed(self, read_in_steps, error);
}

static tl_status read_staged(move *self, tl_error *error) {
    TRY(take_staging(self, error));
    return timed(self, call_through_staging, error);
}

static tl_status download(move *self, tl_error *error) {
    TRY(take_staging(self, error));
    return copy_and_wait(self, error);
}

static bool compresses(const move *self) {
    return self->worker->request.part->writer != NULL;
}

static tl_status encode(move *self, tl_error *error) {
    TRY(take_staging(self, error));
    return frame_writer_encode(self, error);
}

static tl_status write_staged(move *self, tl_error *error) {
    return timed(self, call_through_staging, error);
}

/* The first row that fits takes the chunk. */
typedef struct pipeline {
    bool (*fits)(const move *self); /* NULL in the last row */
    move_stage *source, *transform, *sink;
} pipeline;

static const pipeline reads[] = {
    {has_frames, read_staged, NULL, scatter},
    {goes_in_place, in_place, NULL, NULL},
    {goes_in_steps, read_stepped, NULL, scatter},
    {NULL, read_staged, transform_on_cpu, scatter},
};

static const pipeline writes[] = {
    {compresses, encode, NULL, write_staged},
    {goes_in_place, NULL, NULL, in_place},
    {NULL, download, transform_on_cpu, write_staged},
};

static tl_status run_pipeline(move *self, const pipeline *row, tl_error *error) {
    if (row->source) TRY(row->source(self, error));
    if (row->transform) TRY(row->transform(self, error));
    return row->sink ? row->sink(self, error) : TL_OK;
}

/* Moves a chunk with one I/O mode. TL_ERROR_UNSUPPORTED leaves another mode open. */
static tl_status attempt(move *self, tl_io mode, const char *reason, tl_error *error) {
    storage_io *io = &self->worker->request.io;
    if (io_is_on_device(mode)) TRY(ask_for_gds(self, mode, error));
    io->mode = mode;
    io->path = io_name(mode);
    io->reason = reason;
    io->warning = NULL;
    io->fill_huge = mode == TL_IO_BUFFERED && !self->cached && !self->guess_if_cached && !io->drop_cache &&
                    fills_huge_folios(self->worker->request.part);
    io->discard =
        self->batch->way == IO_DISCARD && !self->batch->inspects && storage_can_map(self->worker->request.file);
    for (const pipeline *row = self->batch->way == IO_WRITE ? writes : reads;; row++) {
        if (row->fits && !row->fits(self)) continue;
        const tl_status status = run_pipeline(self, row, error);
        if (status != TL_ERROR_UNSUPPORTED || row->fits != goes_in_place) return status; /* else it needs staging */
    }
}

static tl_status attempt_as_asked(move *self, const route *chosen, tl_error *error) {
    const tl_status status = attempt(self, chosen->mode, chosen->reason, error);
    if (status == TL_ERROR_UNSUPPORTED)
        error_prefix(error, "cannot use io=%s for %s, though io=auto would work: ", io_name(chosen->mode),
                     self->worker->request.file->name);
    return status;
}

static tl_status attempt_with_fallbacks(move *self, const route *chosen, tl_error *error) {
    const char *reason = chosen->reason;
    if (chosen->try_gds) {
        const bool preferred = self->worker->engine->settings.gds == TL_GDS_PREFER;
        const tl_status status = attempt(self, TL_IO_GDS, preferred ? "preferred" : reason, error);
        if (status != TL_ERROR_UNSUPPORTED && status != TL_ERROR_DEVICE_FULL) return status;
        text_print(self->reason, sizeof self->reason, "%s; no GPUDirect Storage: %s", reason, error->message);
        reason = self->reason;
    }
    const tl_status status = attempt(self, chosen->mode, reason, error);
    if (status != TL_ERROR_UNSUPPORTED || chosen->mode != TL_IO_DIRECT) return status;
    text_print(self->reason, sizeof self->reason, "%s", error->message);
    return attempt(self, TL_IO_BUFFERED, self->reason, error);
}

static tl_status use_storage(move *self, tl_error *error) {
    const storage_file *file = self->worker->request.file;
    const tl_io asked = self->transfer->options.io;
    route_facts facts = plain_facts(self);
    self->worker->request.io.drop_cache = route_drops_cache(&facts);
    if (!file->has_modes && !io_is_on_device(asked)) return attempt(self, TL_IO_BUFFERED, "", error);
    if (!self->cached && asked == TL_IO_AUTO && facts.way != IO_WRITE) look_up_cold_facts(self, &facts);
    const route chosen = route_choose(&facts);
    return asked == TL_IO_AUTO ? attempt_with_fallbacks(self, &chosen, error) : attempt_as_asked(self, &chosen, error);
}

static tl_status move_chunk(move *self, tl_error *error) {
    request *job = &self->worker->request;
    storage_file *file = job->file;
    const direction way = self->batch->way;
    const tl_io asked = self->transfer->options.io;
    const bool uses_cache = way != IO_WRITE && (asked == TL_IO_AUTO || asked == TL_IO_BUFFERED || !file->has_modes);
    const double share = file->kind == VOLUME_RAM ? 1
                         : uses_cache
                             ? storage_cached_fraction(file, self->chunk.start, self->chunk.end - self->chunk.start)
                             : 0;
    self->guess_if_cached = share < 0 && !volume_is_remote(file->kind);
    self->read_ahead = share >= MIN_CACHED_FRACTION && job->follows_cold_read;
    self->cached = share >= MIN_CACHED_FRACTION && !self->read_ahead;
    if (!self->guess_if_cached) set_warm(self->worker, self->cached);
    return use_storage(self, error);
}

/* The staging buffer only lends its event. */
static tl_status move_pinned(move *self, tl_error *error) {
    request *job = &self->worker->request;
    if (!has_frames(self)) {
        TRY(staging_take(self->worker, self->device, false, error));
        self->signal = job->staging_buffer->buffer;
    }
    self->bytes = job->file->pinned;
    self->lead = self->chunk.start;
    job->io.path = "memory";
    job->io.reason = "the other end is in pinned memory";
    job->io.warning = job->file->pinned->slower[0] ? job->file->pinned->slower : NULL;
    self->began = os_now();
    TRY(copy_and_wait(self, error));
    record(self, 0);
    return TL_OK;
}

static move move_of(worker *self, chunk taken) {
    const batch *owner = self->request.part->batch;
    return (move){.worker = self,
                  .batch = owner,
                  .transfer = owner->transfer,
                  .device = taken.contents.segments[0].whole->memory.device,
                  .chunk = taken};
}

static void count_arrival(const move *self) {
    os_lock(&self->worker->engine->lock);
    transfer_count_bytes(self->transfer, self->chunk.delivered);
    os_unlock(&self->worker->engine->lock);
}

static tl_status move_mapped(worker *self, tl_error *error) {
    request *job = &self->request;
    move whole = move_of(self, job->range);
    const tl_status status = move_window(&whole, error);
    if (status == TL_ERROR_UNSUPPORTED) set_warm(self, true);
    TRY(status);
    job->io.path = "zero-copy";
    job->io.reason = "already in the page cache, and too few CPU cores to copy it as fast";
    record(&whole, 0);
    count_arrival(&whole);
    return TL_OK;
}

static tl_status move_chunks(worker *self, tl_error *error) {
    tl_engine *engine = self->engine;
    request *job = &self->request;
    const plan_limits limits = chunk_limits(engine, job->part);
    plan *left = &job->range.contents;
    for (bool first = true; left->count; first = false) {
        if (cancel_token_is_set(&self->cancel)) return FAIL(error, TL_ERROR_CANCELLED, "cancelled");
        move next = move_of(self, plan_take(left, &limits, self->chunk_segments));
        next.opens_run = first && job->file->kind == VOLUME_OBJECT;
        if (left->count) job->io.run_end = job->range.end;

        tl_status status = (job->part->pinned ? move_pinned : move_chunk)(&next, error);
        if (status == TL_PENDING) {
            /* Beside a read that waits for storage a copy is short, and is not worth a second buffer. */
            if (job->kind == REQUEST_WARM && !left->count && !job->io.cursor) return TL_PENDING;
            status = staging_wait(engine, job->staging_buffer, error);
        }
        TRY(status);
        count_arrival(&next);
    }
    return TL_OK;
}

tl_status move_request(worker *self, tl_error *error) {
    request *job = &self->request;
    tl_status status = job->kind == REQUEST_WINDOW ? move_mapped(self, error) : TL_ERROR_UNSUPPORTED;
    if (status == TL_ERROR_UNSUPPORTED) status = move_chunks(self, error);
    if (!job->io.cursor || self->abandoned) return status; /* only a blocking worker's flag can change */
    enter_storage(self, true);
    storage_end_run(job->file, &job->io);
    return leave_storage(self, true, status, error);
}
