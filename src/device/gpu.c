/* CUDA and HIP: an open device, its memory and fences. */
#include "device/gpu.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"

static tl_status attach(gpu_device *self, tl_error *error) {
    const gpu_driver *driver = self->driver;
    TRY(gpu_status(self, driver->call.device_get(&self->handle, (int)self->base.identity.index), "open", error));
    TRY(gpu_status(self, driver->call.version(&self->driver_version), "open", error));
    self->batches_registered =
        driver->copy_batch && gpu_has_attribute(driver, self->handle, driver->host_pointer_for_registered);
    TRY(gpu_kernels_create(self, error));
    TRY(gpu_scratch_create(self, error));
    return driver->retain ? gpu_status(self, driver->retain(self), "open", error) : TL_OK;
}

tl_status gpu_open(gpu_driver *driver, const device_identity *identity, tl_device **device, tl_error *error) {
    TRY(gpu_start(driver, error));
    gpu_device *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    device_init(&self->base, identity);
    self->driver = driver;
    const tl_status status = attach(self, error);
    if (status != TL_OK) {
        gpu_scratch_destroy(self);
        gpu_kernels_destroy(self);
        free(self);
        return status;
    }
    os_mutex_init(&self->lock);
    *device = &self->base;
    return TL_OK;
}

tl_status gpu_enter(tl_device *device, context_guard *guard, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    const gpu_driver *driver = guard->driver = self->driver;
    TRY(gpu_check_process(driver, error));
    TRY(gpu_status(self, driver->push(self, guard), "use", error));

    /* In any other mode, waiting for our own copies would ruin a graph that another thread is capturing. */
    guard->capture_mode = GPU_CAPTURE_MODE_RELAXED;
    (void)driver->call.swap_capture_mode(&guard->capture_mode);
    return TL_OK;
}

void gpu_leave(context_guard *guard) {
    (void)guard->driver->call.swap_capture_mode(&guard->capture_mode);
    guard->driver->pop(guard);
}

static void destroy_stream_pools(const gpu_driver *driver, const gpu_copy_streams *pools) {
    for (size_t i = 0; i < GPU_STREAMS; i++)
        if (pools->streams[i]) (void)driver->call.stream_destroy(pools->streams[i]);
}

void gpu_close(tl_device *device) {
    gpu_device *self = (gpu_device *)device;
    context_guard guard;
    gpu_scratch_destroy(self);
    gpu_kernels_destroy(self);
    const tl_status entered = gpu_enter(device, &guard, NULL);
    if (entered == TL_OK) {
        destroy_stream_pools(self->driver, &self->uploads);
        destroy_stream_pools(self->driver, &self->downloads);
        gpu_leave(&guard);
    }
    if (entered != TL_ERROR_FORKED) {
        if (self->driver->disown) self->driver->disown(self);
        os_mutex_destroy(&self->lock);
    }
    free(self);
}

static tl_status allocate(const gpu_device *self, uint64_t bytes, void **base, tl_error *error) {
    /* The drivers refuse a size of zero, and call an absurd one invalid instead of too large. */
    const gpu_result result = self->driver->call.allocate(base, larger(bytes, 1));
    const bool full = result == GPU_OUT_OF_MEMORY || (result != GPU_SUCCESS && bytes > self->base.identity.memory);
    size_t unused, total;
    if (!full || self->driver->call.memory_info(&unused, &total) != GPU_SUCCESS)
        return gpu_status(self, result, "allocate memory on", error);
    return FAIL(error, TL_ERROR_DEVICE_FULL,
                "%s (%s) is out of memory: %s were asked for, and %s of its %s are free. Load less, stop other "
                "programs that use it, or choose another device.",
                self->base.label, self->base.identity.name, tl_size_format(bytes).text, tl_size_format(unused).text,
                tl_size_format(total).text);
}

tl_status gpu_allocate(tl_device *device, uint64_t bytes, void **base, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    context_guard guard;
    TRY(gpu_enter(device, &guard, error));
    const tl_status status = allocate(self, bytes, base, error);
    gpu_leave(&guard);
    return status;
}

void gpu_release(tl_device *device, void *base) {
    const gpu_device *self = (gpu_device *)device;
    context_guard guard;
    if (gpu_enter(device, &guard, NULL) != TL_OK) return;
    (void)self->driver->call.release(base);
    gpu_leave(&guard);
}

tl_status gpu_memory_free(tl_device *device, uint64_t *unused, uint64_t *total, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    context_guard guard;
    size_t free_now = 0, all = 0;
    TRY(gpu_enter(device, &guard, error));
    const gpu_result result = self->driver->call.memory_info(&free_now, &all);
    gpu_leave(&guard);
    *unused = free_now;
    *total = all;
    return gpu_status(self, result, "ask for the free memory of", error);
}

/* This comes before any other use of a caller's stream, since even a query would invalidate the capture. */
tl_status gpu_refuse_capture(const gpu_device *self, gpu_stream stream, tl_error *error) {
    gpu_capture_status capture = GPU_CAPTURE_NONE;
    const gpu_result result = self->driver->call.stream_capturing(stream, &capture);
    if (result != GPU_CAPTURE_IMPLICIT && capture == GPU_CAPTURE_NONE)
        return gpu_status(self, result, "use the caller's stream on", error);
    return FAIL(error, TL_ERROR_ARGUMENT,
                "the stream on %s is being captured into a graph, and a transfer cannot be part of one. Start the "
                "transfer before the capture, or after it.",
                self->base.label);
}

static tl_status mark_stream(const gpu_device *self, gpu_stream stream, gpu_event *event, tl_error *error) {
    const gpu_driver *driver = self->driver;
    TRY(gpu_refuse_capture(self, stream, error));
    const gpu_result state = driver->call.stream_query(stream);
    if (state != GPU_NOT_READY) return gpu_status(self, state, "use the caller's stream on", error);

    TRY(gpu_status(self, driver->call.event_create(event, GPU_EVENT_DISABLE_TIMING), "create an event on", error));
    const gpu_result recorded = driver->call.event_record(*event, stream);
    if (recorded != GPU_SUCCESS) (void)driver->call.event_destroy(*event);
    return gpu_status(self, recorded, "use the caller's stream on", error);
}

tl_status gpu_fence_create(tl_device *device, void *stream, device_fence **fence, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    context_guard guard;
    gpu_event event = NULL;
    TRY(gpu_enter(device, &guard, error));
    const tl_status status = mark_stream(self, stream, &event, error);
    gpu_leave(&guard);
    *fence = status == TL_OK ? event : NULL;
    return status;
}

bool gpu_is_idle(tl_device *device) {
    const gpu_device *self = (gpu_device *)device;
    context_guard guard;
    if (gpu_enter(device, &guard, NULL) != TL_OK) return false;
    const bool idle =
        gpu_refuse_capture(self, NULL, NULL) == TL_OK && self->driver->call.stream_query(NULL) == GPU_SUCCESS;
    gpu_leave(&guard);
    return idle;
}

tl_status gpu_fence_poll(tl_device *device, device_fence *fence, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    context_guard guard;
    TRY(gpu_enter(device, &guard, error));
    const gpu_result state = self->driver->call.event_query(fence);
    gpu_leave(&guard);
    return state == GPU_NOT_READY ? TL_PENDING : gpu_status(self, state, "wait for the caller's stream on", error);
}

void gpu_fence_destroy(tl_device *device, device_fence *fence) {
    const gpu_device *self = (gpu_device *)device;
    context_guard guard;
    if (gpu_enter(device, &guard, NULL) != TL_OK) return;
    (void)self->driver->call.event_destroy(fence);
    gpu_leave(&guard);
}
