/* CUDA and HIP: staging buffers, and the copies to and from them. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/text.h"
#include "device/gpu.h"
#include "os/system.h"

/* Up to so many copies, a call for each is quicker than one for all. */
enum { FEW_COPIES = 3 };

typedef enum buffer_memory {
    NO_MEMORY,
    REGISTERED_PAGES,
    CALLERS_PAGES, /* registered too */
    DRIVER_PAGES,
    UNPINNED_PAGES,
    DEVICE_MEMORY,
} buffer_memory;

typedef struct gpu_buffer {
    device_buffer base;
    gpu_device *device;
    buffer_memory memory;
    void *allocation; /* `bytes` may start later, to be aligned */
    gpu_event done;
    gpu_stream busy_on; /* the stream of a batch that nobody has waited for, or NULL */

    struct gpu_buffer *whole; /* if it is a slice of that, which owns the memory */
    atomic_uint slices;
} gpu_buffer;

/* Registering huge pages takes half as long as having the driver allocate them. */
static tl_status take_host_memory(gpu_buffer *self, tl_error *error) {
    const gpu_driver *driver = self->device->driver;
    const size_t size = self->base.size;
    TRY(os_pages_allocate(size, true, &self->allocation, error));

    void *pinned;
    const gpu_result registered = driver->call.host_register(self->allocation, size, 0);
    if (registered == GPU_SUCCESS) {
        self->memory = REGISTERED_PAGES;
    } else if (driver->call.host_allocate(&pinned, size, 0) == GPU_SUCCESS) {
        os_pages_free(self->allocation, size);
        self->allocation = pinned;
        self->memory = DRIVER_PAGES;
    } else {
        self->memory = UNPINNED_PAGES;
        text_print(self->base.slower, sizeof self->base.slower,
                   "%s refused to pin host memory (%.48s), so copies are slower. Raise `ulimit -l`, or free some RAM.",
                   driver->title, driver->explain(registered));
    }
    self->base.bytes = self->allocation;
    return TL_OK;
}

/* Large allocations come aligned, and padding one would cost a whole 2 MiB page of the GPU's. */
static tl_status take_device_memory(gpu_buffer *self, tl_error *error) {
    tl_device *device = self->base.device;
    const size_t page = os_page_size();
    TRY(gpu_allocate(device, self->base.size, &self->allocation, error));
    if ((uintptr_t)self->allocation % page) {
        gpu_release(device, self->allocation);
        TRY(gpu_allocate(device, self->base.size + page, &self->allocation, error));
    }
    self->memory = DEVICE_MEMORY;
    self->base.bytes = (uint8_t *)self->allocation + (page - (uintptr_t)self->allocation % page) % page;
    return TL_OK;
}

static tl_status register_callers_pages(gpu_buffer *self, tl_error *error) {
    self->allocation = self->base.bytes;
    const gpu_result result =
        self->device->driver->call.host_register(self->allocation, self->base.size, CUDA_REGISTER_READ_ONLY);
    if (result == GPU_SUCCESS) self->memory = CALLERS_PAGES;
    return gpu_status(self->device, result, "register pages with", error);
}

static bool is_registered(const gpu_buffer *self) {
    return self->memory == REGISTERED_PAGES || self->memory == CALLERS_PAGES;
}

static tl_status init_buffer(gpu_buffer *self, tl_error *error) {
    gpu_event done;
    const gpu_result result = self->device->driver->call.event_create(&done, GPU_EVENT_DISABLE_TIMING);
    TRY(gpu_status(self->device, result, "create an event on", error));
    self->done = done;
    if (self->whole) return TL_OK;
    if (self->base.bytes) return register_callers_pages(self, error);
    return self->base.on_device ? take_device_memory(self, error) : take_host_memory(self, error);
}

static void release_buffer(const gpu_buffer *self) {
    const gpu_driver *driver = self->device->driver;
    if (self->busy_on) (void)driver->call.stream_wait(self->busy_on);
    if (self->done) (void)driver->call.event_destroy(self->done);
    if (self->whole) return;
    if (self->memory == DEVICE_MEMORY) (void)driver->call.release(self->allocation);
    if (self->memory == DRIVER_PAGES) (void)driver->call.host_release(self->allocation);
    if (is_registered(self)) (void)driver->call.host_unregister(self->allocation);
    if (self->memory == REGISTERED_PAGES || self->memory == UNPINNED_PAGES)
        os_pages_free(self->allocation, self->base.size);
}

static tl_status make_buffer(const device_buffer *wanted, gpu_buffer *whole, device_buffer **staging, tl_error *error) {
    tl_device *device = wanted->device;
    gpu_buffer *self = malloc(sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    *self = (gpu_buffer){.base = *wanted, .device = (gpu_device *)device, .whole = whole};
    if (whole) self->memory = whole->memory;

    context_guard guard;
    tl_status status = gpu_enter(device, &guard, error);
    if (status == TL_OK) {
        status = init_buffer(self, error);
        if (status != TL_OK) release_buffer(self);
        gpu_leave(&guard);
    }
    if (status != TL_OK) {
        free(self);
        return status;
    }
    if (whole) whole->slices++;
    *staging = &self->base;
    return TL_OK;
}

tl_status gpu_buffer_create(tl_device *device, size_t size, bool on_device, device_buffer **staging, tl_error *error) {
    return make_buffer(&(device_buffer){.device = device, .size = size, .on_device = on_device}, NULL, staging, error);
}

tl_status gpu_buffer_register(tl_device *device, void *pages, size_t size, device_buffer **buffer, tl_error *error) {
    return make_buffer(&(device_buffer){.device = device, .bytes = pages, .size = size}, NULL, buffer, error);
}

tl_status gpu_buffer_slice(device_buffer *whole, size_t at, size_t size, device_buffer **slice, tl_error *error) {
    device_buffer wanted = *whole;
    wanted.bytes += at;
    wanted.size = size;
    return make_buffer(&wanted, (gpu_buffer *)whole, slice, error);
}

/* Returns the buffer of which it was a slice, or NULL. */
static gpu_buffer *drop_reference(gpu_buffer *self) {
    gpu_buffer *whole = self->whole;
    if (self->slices--) return NULL;
    context_guard guard;
    /* A forked child never got the pages, and may have something else at their address by now. */
    if (gpu_enter(self->base.device, &guard, NULL) == TL_OK) {
        release_buffer(self);
        gpu_leave(&guard);
    }
    free(self);
    return whole;
}

void gpu_buffer_destroy(device_buffer *staging) {
    for (gpu_buffer *next = (gpu_buffer *)staging; next;) next = drop_reference(next);
}

/* Copies that alternate between streams lose 10% of PCIe bandwidth, so large ones all take the first. But the driver
 * lets one thread at a time add to a stream, and takes longer to add many small ones than PCIe to carry them. */
static size_t enter_stream_pool(gpu_copy_streams *pools, size_t copies) {
    size_t best = 0;
    for (size_t i = 1; copies > FEW_COPIES && i < GPU_STREAMS; i++)
        if (pools->submitting[i] < pools->submitting[best]) best = i;
    pools->submitting[best]++;
    return best;
}

static tl_status stream_of(gpu_device *device, gpu_stream *pool, gpu_stream *stream, tl_error *error) {
    gpu_result result = GPU_SUCCESS;
    os_lock(&device->lock);
    *stream = *pool;
    if (!*stream) result = device->driver->call.stream_create(stream, GPU_STREAM_NON_BLOCKING);
    if (result == GPU_SUCCESS) *pool = *stream;
    os_unlock(&device->lock);
    return gpu_status(device, result, "create a stream on", error);
}

static gpu_result copy_one_by_one(const gpu_buffer *self, bool upload, const gpu_batch *batch, gpu_stream stream) {
    const gpu_driver *driver = self->device->driver;
    gpu_result result = GPU_SUCCESS;
    for (size_t i = 0; i < batch->count && result == GPU_SUCCESS; i++) {
        if (self->base.on_device)
            result = driver->call.copy_on_device(batch->to[i], batch->from[i], batch->sizes[i], stream);
        else if (upload)
            result = driver->call.copy_to_device(batch->to[i], batch->from[i], batch->sizes[i], stream);
        else
            result = driver->call.copy_to_host(batch->to[i], batch->from[i], batch->sizes[i], stream);
    }
    return result;
}

/* A batch hands its addresses to the GPU untranslated. Under WSL2 the GPU knows registered pages by other addresses, so
 * the driver accepts such a batch, and then loses the context to an illegal address. */
static bool can_batch(const gpu_buffer *self) {
    const gpu_device *device = self->device;
    if (!device->driver->copy_batch || device->batch_refused) return false;
    return is_registered(self) ? device->batches_registered : self->memory != UNPINNED_PAGES;
}

/* One call for all is five times as fast for segments of 32 KiB. What a refused call did start is merely copied twice.
 */
static gpu_result copy_batch(const gpu_buffer *self, bool upload, gpu_batch *batch, gpu_stream stream) {
    gpu_device *device = self->device;
    const bool together = batch->count > FEW_COPIES && can_batch(self);
    if (together && device->driver->copy_batch(device, batch, stream)) return GPU_SUCCESS;
    const gpu_result result = copy_one_by_one(self, upload, batch, stream);
    if (together && result == GPU_SUCCESS) device->batch_refused = true;
    return result;
}

/* Neighbours stay apart: they may lie in two allocations, and a driver refuses a copy that spans both. */
static gpu_result enqueue(const gpu_buffer *self, bool upload, const device_copy *copies, size_t count,
                          gpu_stream stream) {
    gpu_batch batch;
    gpu_address *staged = upload ? batch.from : batch.to;
    gpu_address *remote = upload ? batch.to : batch.from;
    gpu_result result = GPU_SUCCESS;
    for (size_t i = 0; i < count && result == GPU_SUCCESS;) {
        for (batch.count = 0; i < count && batch.count < GPU_BATCH_CAPACITY; i++) {
            if (!copies[i].size) continue;
            staged[batch.count] = self->base.bytes + copies[i].at;
            remote[batch.count] = (uint8_t *)copies[i].base + copies[i].offset;
            batch.sizes[batch.count++] = copies[i].size;
        }
        result = copy_batch(self, upload, &batch, stream);
    }
    return result;
}

static tl_status submit(gpu_buffer *self, const gpu_buffer *bytes, bool upload, const device_copy *copies, size_t count,
                        gpu_stream *pool, tl_error *error) {
    gpu_device *device = self->device;
    gpu_stream stream;
    TRY(stream_of(device, pool, &stream, error));
    gpu_result result = enqueue(bytes, upload, copies, count, stream);
    if (result == GPU_SUCCESS) result = device->driver->call.event_record(self->done, stream);
    if (result == GPU_SUCCESS)
        self->busy_on = stream;
    else
        (void)device->driver->call.stream_wait(stream);
    return gpu_status(device, result, upload ? "copy to" : "copy from", error);
}

tl_status gpu_copy_pinned(device_buffer *staging, const device_buffer *pinned, bool upload, const device_copy *copies,
                          size_t count, tl_error *error) {
    gpu_buffer *self = (gpu_buffer *)staging;
    context_guard guard;
    TRY(gpu_enter(staging->device, &guard, error));
    gpu_copy_streams *pools = upload ? &self->device->uploads : &self->device->downloads;
    const size_t pool = enter_stream_pool(pools, count);
    const tl_status status =
        submit(self, (const gpu_buffer *)pinned, upload, copies, count, &pools->streams[pool], error);
    pools->submitting[pool]--;
    gpu_leave(&guard);
    return status;
}

tl_status gpu_upload(device_buffer *staging, const device_copy *copies, size_t count, tl_error *error) {
    return gpu_copy_pinned(staging, staging, true, copies, count, error);
}

tl_status gpu_download(device_buffer *staging, const device_copy *copies, size_t count, tl_error *error) {
    return gpu_copy_pinned(staging, staging, false, copies, count, error);
}

/* One by one, since a batch may not go on the default stream, which is PyTorch's. */
tl_status gpu_copy_on_stream(tl_device *device, void *stream, const stream_copy *copies, size_t count,
                             tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    context_guard guard;
    TRY(gpu_enter(device, &guard, error));
    gpu_result result = GPU_SUCCESS;
    for (const stream_copy *next = copies; next < copies + count && result == GPU_SUCCESS; next++) {
        void *from = (void *)next->from;
        if (next->kind == COPY_TO_DEVICE)
            result = self->driver->call.copy_to_device(next->to, from, next->size, stream);
        else if (next->kind == COPY_TO_HOST)
            result = self->driver->call.copy_to_host(next->to, from, next->size, stream);
        else
            result = self->driver->call.copy_on_device(next->to, from, next->size, stream);
    }
    gpu_leave(&guard);
    return gpu_status(self, result, "queue a copy on", error);
}

tl_status gpu_stream_wait(tl_device *device, void *stream, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    context_guard guard;
    TRY(gpu_enter(device, &guard, error));
    const gpu_result result = self->driver->call.stream_wait(stream);
    if (result != GPU_SUCCESS) (void)self->driver->call.stream_wait(stream);
    gpu_leave(&guard);
    return gpu_status(self, result, "finish a copy on", error);
}

/* The driver's own wait either spins, on a CPU core that a reader could use, or needs an interrupt for every copy,
 * which costs 4% of PCIe bandwidth. */
gpu_result gpu_wait_for_event(const gpu_driver *driver, gpu_event event, gpu_stream stream) {
    static const double SHORTEST_NAP = 20e-6, LONGEST_NAP = 1e-3;
    const double began = os_now();
    gpu_result result;
    while ((result = driver->call.event_query(event)) == GPU_NOT_READY)
        os_sleep(fmin(SHORTEST_NAP + (os_now() - began) / 8, LONGEST_NAP));
    if (result != GPU_SUCCESS) (void)driver->call.stream_wait(stream);
    return result;
}

tl_status gpu_wait(device_buffer *staging, tl_error *error) {
    gpu_buffer *self = (gpu_buffer *)staging;
    if (!self->busy_on) return TL_OK;
    const gpu_driver *driver = self->device->driver;
    context_guard guard;
    TRY(gpu_enter(staging->device, &guard, error));

    const gpu_result result = gpu_wait_for_event(driver, self->done, self->busy_on);
    self->busy_on = NULL;
    gpu_leave(&guard);
    return gpu_status(self->device, result, "finish a copy on", error);
}

static tl_status read_back(gpu_device *device, gpu_address from, size_t size, void *out, tl_error *error) {
    gpu_stream stream;
    TRY(stream_of(device, &device->downloads.streams[0], &stream, error));
    const gpu_result copied = device->driver->call.copy_to_host(out, from, size, stream);
    const gpu_result waited = device->driver->call.stream_wait(stream);
    if (waited != GPU_SUCCESS) (void)device->driver->call.stream_wait(stream); /* the copy must not outlive `out` */
    return gpu_status(device, copied != GPU_SUCCESS ? copied : waited, "copy from", error);
}

tl_status gpu_buffer_read(device_buffer *staging, size_t at, size_t size, void *out, tl_error *error) {
    context_guard guard;
    TRY(gpu_enter(staging->device, &guard, error));
    const tl_status status = read_back(((gpu_buffer *)staging)->device, staging->bytes + at, size, out, error);
    gpu_leave(&guard);
    return status;
}
