#include "device/gpu_codec.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/gpu.h"
#include "device/gpu_kernel.h"

/* One slot is filled while the others are decoded. A launch of this many frames fills an H100 a few times over. */
enum { SLOTS = 4, SLOT_BYTES = GPU_CODEC_SCRATCH / SLOTS, MAX_JOBS = 4 * GPU_CODEC_LAUNCH_JOBS, MAX_ROWS = 512 };
_Static_assert(GPU_CODEC_LAUNCH_BYTES == SLOT_BYTES / 4, "see encode_some");

/* What a kernel reads and writes in pinned RAM. */
typedef struct launch_page {
    codec_job jobs[MAX_JOBS];
    uint32_t status[MAX_JOBS];
    codec_rows rows[MAX_ROWS];
} launch_page;

/* One launch. A caller's work is a list of them. One with no jobs only lends its page to the rows of an earlier one. */
struct gpu_work {
    gpu_work *next;
    gpu_device *device;
    launch_page *page;
    gpu_event done;
    gpu_stream stream; /* on which `done` was recorded, unless `count` is 0 */
    uint32_t count;
};

/* Freeing pinned RAM waits for the device, so launches are kept for reuse. */
enum { SLAB_LAUNCHES = 32 };
typedef struct slab {
    struct slab *next;
    launch_page *pages;
    gpu_work launches[SLAB_LAUNCHES];
} slab;

typedef struct scratch_slot {
    gpu_stream stream;
    gpu_event last_use; /* a launch's `done`, until that is recycled */
} scratch_slot;

struct gpu_scratch {
    os_mutex lock;
    uint8_t *memory;  /* set last */
    atomic_bool kept; /* since it was wanted for encoding or for rows */
    size_t launches;  /* that have not been recycled */
    gpu_stream uploads;
    gpu_event uploaded;
    scratch_slot slots[SLOTS];
    size_t next_slot;
    slab *slabs;
    gpu_work *unused;
};

tl_status gpu_scratch_create(gpu_device *device, tl_error *error) {
    if (!(device->scratch = calloc(1, sizeof *device->scratch))) return OUT_OF_MEMORY(error);
    os_mutex_init(&device->scratch->lock);
    return TL_OK;
}

static void release_handles(const gpu_driver *driver, const gpu_scratch *self) {
    for (const slab *next = self->slabs; next; next = next->next) {
        for (size_t i = 0; i < SLAB_LAUNCHES; i++)
            if (next->launches[i].done) (void)driver->call.event_destroy(next->launches[i].done);
        (void)driver->call.host_release(next->pages);
    }
    for (size_t i = 0; i < SLOTS; i++)
        if (self->slots[i].stream) (void)driver->call.stream_destroy(self->slots[i].stream);
    if (self->uploads) (void)driver->call.stream_destroy(self->uploads);
    if (self->uploaded) (void)driver->call.event_destroy(self->uploaded);
    if (self->memory) (void)driver->call.release(self->memory);
}

void gpu_scratch_destroy(gpu_device *device) {
    gpu_scratch *self = device->scratch;
    context_guard guard;
    if (!self) return;
    if (self->uploads && gpu_enter(&device->base, &guard, NULL) == TL_OK) {
        release_handles(device->driver, self);
        gpu_leave(&guard);
    }
    for (slab *next = self->slabs, *after; next; next = after) {
        after = next->next;
        free(next);
    }
    if (gpu_check_process(device->driver, NULL) == TL_OK) os_mutex_destroy(&self->lock);
    free(self);
}

/* Their priority lets a kernel start as soon as any block of the program's has ended. */
static tl_status make_stream(const gpu_device *device, gpu_stream *stream, tl_error *error) {
    enum { HIGHEST_PRIORITY = -100 }; /* the driver clamps it */
    gpu_stream made;
    if (*stream) return TL_OK;
    const gpu_result result = device->driver->kernel.stream_create(&made, GPU_STREAM_NON_BLOCKING, HIGHEST_PRIORITY);
    if (result == GPU_SUCCESS) *stream = made;
    return gpu_status(device, result, "create a stream on", error);
}

static tl_status make_event(const gpu_device *device, gpu_event *event, tl_error *error) {
    gpu_event made;
    if (*event) return TL_OK;
    const gpu_result result = device->driver->call.event_create(&made, GPU_EVENT_DISABLE_TIMING);
    if (result == GPU_SUCCESS) *event = made;
    return gpu_status(device, result, "create an event on", error);
}

static tl_status add_slab(gpu_device *device, tl_error *error) {
    gpu_scratch *self = device->scratch;
    slab *added = calloc(1, sizeof *added);
    if (!added) return OUT_OF_MEMORY(error);
    void *pages;
    const gpu_result result = device->driver->call.host_allocate(&pages, SLAB_LAUNCHES * sizeof(launch_page), 0);
    if (result != GPU_SUCCESS) {
        free(added);
        return gpu_status(device, result, "pin host memory for", error);
    }
    added->pages = pages;
    added->next = self->slabs;
    self->slabs = added;
    for (size_t i = 0; i < SLAB_LAUNCHES; i++) {
        added->launches[i] = (gpu_work){.next = self->unused, .device = device, .page = &added->pages[i]};
        self->unused = &added->launches[i];
    }
    return TL_OK;
}

static tl_status set_up(gpu_device *device, tl_error *error) {
    gpu_scratch *self = device->scratch;
    if (self->memory) return TL_OK;
    TRY(make_stream(device, &self->uploads, error));
    TRY(make_event(device, &self->uploaded, error));
    for (size_t i = 0; i < SLOTS; i++) TRY(make_stream(device, &self->slots[i].stream, error));
    if (!self->slabs) TRY(add_slab(device, error)); /* while a refusal can still leave the work to the CPU */
    void *memory;
    TRY(gpu_allocate(&device->base, GPU_CODEC_SCRATCH, &memory, error));
    self->memory = memory;
    return TL_OK;
}

tl_status gpu_codec_wait(tl_device *device, const codec_ops *codec, codec_direction direction, double seconds,
                         tl_error *error) {
    TRY(gpu_kernels_wait(device, codec, direction, seconds, error));
    gpu_device *gpu = (gpu_device *)device;
    if (direction == CODEC_ENCODE) gpu->scratch->kept = true;
    context_guard guard;
    TRY(gpu_enter(device, &guard, error));
    os_lock(&gpu->scratch->lock);
    const tl_status status = set_up(gpu, error);
    os_unlock(&gpu->scratch->lock);
    gpu_leave(&guard);
    return status;
}

tl_status gpu_codec_wait_rows(tl_device *device, const codec_ops *codec, codec_direction direction, double seconds,
                              tl_error *error) {
    gpu_kernels_prepare(device, codec, direction);
    TRY(gpu_kernel_wait(device, ROWS_KERNEL, seconds, error));
    ((gpu_device *)device)->scratch->kept = true;
    return gpu_codec_wait(device, codec, direction, seconds, error);
}

void gpu_codec_trim(tl_device *device) {
    if (device->ops != &cuda_ops) return;
    gpu_scratch *self = ((gpu_device *)device)->scratch;
    os_lock(&self->lock);
    uint8_t *unused = self->memory && !self->kept && !self->launches && gpu_is_idle(device) ? self->memory : NULL;
    if (unused) self->memory = NULL;
    os_unlock(&self->lock);
    if (unused) gpu_release(device, unused);
}

static tl_status take_launch(gpu_device *device, gpu_work **taken, tl_error *error) {
    gpu_scratch *self = device->scratch;
    while (!self->unused) TRY(add_slab(device, error));
    TRY(make_event(device, &self->unused->done, error));
    self->launches++;
    *taken = self->unused;
    self->unused = (*taken)->next;
    (*taken)->next = NULL;
    (*taken)->stream = NULL;
    (*taken)->count = 0;
    (*taken)->page->status[0] = CODEC_NO_DAMAGE;
    return TL_OK;
}

/* The jobs that are left, and where the next launch runs. */
typedef struct submission {
    gpu_device *device;
    const codec_ops *codec;
    const device_buffer *stored;
    const codec_job *jobs;
    size_t count;
    const codec_rows *rows;
    scratch_slot *callers; /* optional: its stream takes every launch, and none needs scratch space */
    scratch_slot *slot;
    uint8_t *scratch;
} submission;

/* What a job takes at the end of the slot, where its rows are packed. */
static size_t packed_room(const codec_job *job, codec_direction direction) {
    return job->decoded ? 0 : round_up(direction == CODEC_DECODE ? job->size : job->frame_size, CODEC_ALIGNMENT);
}

static tl_status launch_rows(const submission *self, const gpu_work *holder, uint32_t count, bool gathers,
                             tl_error *error) {
    const rows_batch batch = {holder->page->rows, gathers};
    return count ? gpu_kernel_launch(&self->device->base, self->slot->stream, ROWS_KERNEL, count, &batch, error)
                 : TL_OK;
}

/* Gathers or scatters the launch's jobs that have rows. */
static tl_status copy_rows(submission *self, gpu_work *launch, bool gathers, tl_error *error) {
    if (!self->rows) return TL_OK;
    gpu_work *holder = launch;
    uint32_t count = 0;
    for (uint32_t i = 0; i < launch->count; i++) {
        const codec_job *job = &launch->page->jobs[i];
        const uint32_t size = self->jobs[i].decoded ? 0 : gathers ? job->frame_size : job->size;
        for (uint32_t at = 0; at < size; at += self->rows->size * self->rows->count, self->rows++) {
            if (count == MAX_ROWS) {
                TRY(launch_rows(self, holder, count, gathers, error));
                TRY(take_launch(self->device, &holder->next, error));
                holder = holder->next;
                count = 0;
            }
            holder->page->rows[count] = *self->rows;
            holder->page->rows[count++].packed = job->decoded + at;
        }
    }
    return launch_rows(self, holder, count, gathers, error);
}

static gpu_result upload(const submission *self, size_t size) {
    const gpu_driver *driver = self->device->driver;
    const gpu_scratch *scratch = self->device->scratch;
    gpu_result result = GPU_SUCCESS;
    if (self->slot->last_use) result = driver->kernel.stream_follow(scratch->uploads, self->slot->last_use, 0);
    if (!result) result = driver->call.copy_to_device(self->scratch, self->jobs->stored, size, scratch->uploads);
    if (!result) result = driver->call.event_record(scratch->uploaded, scratch->uploads);
    return result ? result : driver->kernel.stream_follow(self->slot->stream, scratch->uploaded, 0);
}

static tl_status decode_some(submission *self, gpu_work *launch, tl_error *error) {
    const bool in_place = self->stored->on_device;
    size_t span = 0, end = SLOT_BYTES;
    for (launch->count = 0; launch->count < smaller(self->count, MAX_JOBS); launch->count++) {
        codec_job next = self->jobs[launch->count];
        const size_t at = (size_t)(next.stored - self->jobs->stored);
        const size_t reach = in_place ? 0 : larger(span, at + next.stored_size),
                     room = packed_room(&next, CODEC_DECODE);
        if (reach + room > end) break;
        span = reach;
        end -= room;
        if (!next.decoded) next.decoded = self->scratch + end;
        if (!in_place) next.stored = self->scratch + at;
        launch->page->jobs[launch->count] = next;
    }
    if (!in_place) TRY(gpu_status(self->device, upload(self, span), "copy to", error));
    const codec_batch batch = {.jobs = launch->page->jobs, .status = launch->page->status, .count = launch->count};
    TRY(gpu_kernels_launch(&self->device->base, self->slot->stream, self->codec, CODEC_DECODE, &batch, error));
    return copy_rows(self, launch, false, error);
}

/* The frames are encoded in the slot's first half and packed in its second, which bounds them whatever their size.
 * Where rows are gathered, each of the three gets a quarter. */
static tl_status encode_some(submission *self, gpu_work *launch, tl_error *error) {
    const size_t room = self->rows ? SLOT_BYTES / 4 : self->stored ? SLOT_BYTES / 2 : SLOT_BYTES;
    size_t used = 0, expected = 0, end = SLOT_BYTES;
    for (launch->count = 0; launch->count < smaller(self->count, MAX_JOBS); launch->count++) {
        codec_job next = self->jobs[launch->count];
        const uint32_t bound = self->codec->bound(next.frame_size);
        if (used + bound > room) break;
        end -= packed_room(&next, CODEC_ENCODE);
        if (!next.decoded) next.decoded = self->scratch + end;
        expected += next.stored_size;
        next.stored = self->scratch + used;
        next.stored_size = bound;
        used += bound;
        launch->page->jobs[launch->count] = next;
    }
    uint8_t *packed = self->stored ? self->scratch + room : NULL;
    const codec_batch batch = {launch->page->jobs, launch->page->status, packed, launch->count};
    gpu_stream stream = self->slot->stream;
    TRY(copy_rows(self, launch, true, error));
    TRY(gpu_kernels_launch(&self->device->base, stream, self->codec, CODEC_ENCODE, &batch, error));
    if (!packed) return TL_OK;
    const gpu_driver *driver = self->device->driver;
    const gpu_result result = self->stored->on_device
                                  ? driver->call.copy_on_device(self->jobs->stored, packed, expected, stream)
                                  : driver->call.copy_to_host(self->jobs->stored, packed, expected, stream);
    return gpu_status(self->device, result, "copy from", error);
}

static tl_status submit_one(submission *self, codec_direction direction, gpu_work *launch, tl_error *error) {
    gpu_scratch *scratch = self->device->scratch;
    const size_t slot = scratch->next_slot++ % SLOTS;
    self->slot = self->callers ? self->callers : &scratch->slots[slot];
    self->scratch = scratch->memory + slot * SLOT_BYTES;
    TRY((direction == CODEC_DECODE ? decode_some : encode_some)(self, launch, error));
    const gpu_result result = self->device->driver->call.event_record(launch->done, self->slot->stream);
    TRY(gpu_status(self->device, result, "launch a kernel on", error));
    launch->stream = self->slot->stream;
    self->slot->last_use = launch->done;
    self->jobs += launch->count;
    self->count -= launch->count;
    return TL_OK;
}

/* They have ended. An event's next use may be on the program's stream, which no upload must wait for. */
static void recycle(gpu_scratch *scratch, gpu_work *first) {
    while (first) {
        gpu_work *next = first->next;
        for (size_t i = 0; i < SLOTS; i++)
            if (scratch->slots[i].last_use == first->done) scratch->slots[i].last_use = NULL;
        first->next = scratch->unused;
        scratch->unused = first;
        scratch->launches--;
        first = next;
    }
}

static void abandon(const submission *self, gpu_work *first) {
    const gpu_device *device = self->device;
    gpu_scratch *scratch = device->scratch;
    if (self->callers) (void)device->driver->call.stream_wait(self->callers->stream);
    (void)device->driver->call.stream_wait(scratch->uploads);
    for (size_t i = 0; i < SLOTS; i++) (void)device->driver->call.stream_wait(scratch->slots[i].stream);
    recycle(scratch, first);
}

static tl_status submit(submission self, codec_direction direction, gpu_work **work, tl_error *error) {
    context_guard guard;
    TRY(gpu_enter(&self.device->base, &guard, error));
    os_lock(&self.device->scratch->lock);
    gpu_work *first = NULL;
    tl_status status = set_up(self.device, error); /* it may have been trimmed since the wait */
    if (status == TL_OK && self.callers) status = gpu_refuse_capture(self.device, self.callers->stream, error);
    for (gpu_work **link = &first; self.count && status == TL_OK;) {
        if ((status = take_launch(self.device, link, error)) != TL_OK) break;
        status = submit_one(&self, direction, *link, error);
        while (*link) link = &(*link)->next;
    }
    if (status == TL_OK)
        *work = first;
    else if (first)
        abandon(&self, first);
    os_unlock(&self.device->scratch->lock);
    gpu_leave(&guard);
    return status;
}

tl_status gpu_codec_start(tl_device *device, const codec_ops *codec, codec_direction direction,
                          const device_buffer *stored, const codec_job *jobs, size_t count, gpu_work **work,
                          tl_error *error) {
    return gpu_codec_start_rows(device, codec, direction, stored, jobs, count, NULL, work, error);
}

tl_status gpu_codec_start_rows(tl_device *device, const codec_ops *codec, codec_direction direction,
                               const device_buffer *stored, const codec_job *jobs, size_t count, const codec_rows *rows,
                               gpu_work **work, tl_error *error) {
    const submission self = {
        .device = (gpu_device *)device, .codec = codec, .stored = stored, .jobs = jobs, .count = count, .rows = rows};
    return submit(self, direction, work, error);
}

tl_status gpu_decode_on_stream(tl_device *device, const codec_ops *codec, const codec_job *jobs, size_t count,
                               void *stream, gpu_work **work, tl_error *error) {
    const submission self = {.device = (gpu_device *)device,
                             .codec = codec,
                             .stored = &(device_buffer){.on_device = true},
                             .jobs = jobs,
                             .count = count,
                             .callers = &(scratch_slot){.stream = stream}};
    return submit(self, CODEC_DECODE, work, error);
}

bool gpu_codec_is_done(gpu_work *work) {
    for (; work; work = work->next)
        if (work->count && gpu_fence_poll(&work->device->base, work->done, NULL) == TL_PENDING) return false;
    return true;
}

static tl_status wait_for(const gpu_work *work, tl_error *error) {
    gpu_device *device = work->device;
    context_guard guard;
    TRY(gpu_enter(&device->base, &guard, error));
    gpu_result failure = GPU_SUCCESS;
    for (; work; work = work->next) {
        const gpu_result result =
            work->count ? gpu_wait_for_event(device->driver, work->done, work->stream) : GPU_SUCCESS;
        if (!failure) failure = result;
    }
    gpu_leave(&guard);
    return gpu_status(device, failure, "finish a kernel on", error);
}

static tl_status release(gpu_scratch *scratch, gpu_work *work, tl_status status) {
    os_lock(&scratch->lock);
    recycle(scratch, work);
    os_unlock(&scratch->lock);
    return status;
}

tl_status gpu_decode_finish(gpu_work *work, uint64_t *damaged_seed, tl_error *error) {
    gpu_scratch *scratch = work->device->scratch;
    tl_status status = wait_for(work, error);
    for (const gpu_work *next = work; next && status == TL_OK; next = next->next) {
        if (next->page->status[0] == CODEC_NO_DAMAGE) continue;
        *damaged_seed = next->page->jobs[next->page->status[0]].seed;
        status = TL_ERROR_FORMAT;
    }
    return release(scratch, work, status);
}

tl_status gpu_encode_finish(gpu_work *work, uint32_t *sizes, tl_error *error) {
    gpu_scratch *scratch = work->device->scratch;
    const tl_status status = wait_for(work, error);
    for (const gpu_work *next = work; next; sizes += next->count, next = next->next)
        memcpy(sizes, next->page->status, next->count * sizeof *sizes);
    return release(scratch, work, status);
}
