#include "device/fence_set.h"

#include <math.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/error.h"
#include "os/thread.h"

static const double MIN_POLL_INTERVAL = 20e-6, MAX_POLL_INTERVAL = 500e-6;

typedef struct stream_fence {
    tl_device *device;
    void *stream;
    device_fence *fence; /* NULL if the stream was idle */
    bool passed;
} stream_fence;

tl_status fence_set_add(fence_set *self, tl_device *device, void *stream, tl_error *error) {
    if (!device || !device->ops->fence_create) return TL_OK;
    for (size_t i = 0; i < self->count; i++)
        if (self->items[i].device == device && self->items[i].stream == stream) return TL_OK;
    if (!ARRAY_RESERVE(self->items, self->capacity, self->count + 1)) return OUT_OF_MEMORY(error);
    device_fence *fence = NULL;
    TRY(device->ops->fence_create(device, stream, &fence, error));
    self->items[self->count++] = (stream_fence){device, stream, fence, .passed = !fence};
    self->waiting += fence != NULL;
    return TL_OK;
}

tl_status fence_set_poll(fence_set *self, tl_error *error) {
    for (stream_fence *each = self->items; self->waiting; each++) {
        if (each->passed) continue;
        TRY(each->device->ops->fence_poll(each->device, each->fence, error));
        each->passed = true;
        self->waiting--;
    }
    return TL_OK;
}

double fence_poll_interval(double seconds_waited) {
    return fmin(fmax(seconds_waited / 32, MIN_POLL_INTERVAL), MAX_POLL_INTERVAL);
}

void fence_set_release(fence_set *self) {
    for (size_t i = 0; i < self->count; i++)
        if (self->items[i].fence)
            self->items[i].device->ops->fence_destroy(self->items[i].device, self->items[i].fence);
    free(self->items);
    *self = (fence_set){0};
}

tl_status device_wait_for_stream(tl_device *device, void *stream, tl_error *error) {
    fence_set work = {0};
    const double began = os_now();
    tl_status status = fence_set_add(&work, device, stream, error);
    if (status == TL_OK)
        while ((status = fence_set_poll(&work, error)) == TL_PENDING) os_sleep(fence_poll_interval(os_now() - began));
    fence_set_release(&work);
    return status;
}
