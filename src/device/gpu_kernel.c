#include "device/gpu_kernel.h"

#include <math.h>
#include <string.h>

#include "base/error.h"
#include "device/gpu.h"

static const char ptx[] =
#include "codec/kernels/ptx.inc"
    ;

/* Asking for a function is what loads it. Left to its first launch, that would wait for the program's own kernels. */
static tl_status load_function(gpu_device *self, const char *name, tl_error *error) {
    gpu_kernels *kernels = &self->kernels;
    if (!name) return TL_OK;
    if (kernels->count == GPU_MAX_KERNELS) return FAIL(error, TL_ERROR_UNSUPPORTED, "this build has too many kernels");
    kernels->functions[kernels->count].name = name;
    gpu_function *function = &kernels->functions[kernels->count++].function;
    return gpu_status(self, self->driver->kernel.function_get(function, kernels->module, name), "load a kernel on",
                      error);
}

static tl_status load_module(gpu_device *self, tl_error *error) {
    gpu_module module;
    TRY(gpu_status(self, self->driver->kernel.module_load(&module, ptx), "load the kernels on", error));
    self->kernels.module = module;
    for (const codec_ops *const *codec = codecs; *codec; codec++)
        for (size_t direction = 0; direction < CODEC_DIRECTIONS; direction++)
            TRY(load_function(self, (*codec)->kernels[direction], error));
    return load_function(self, CODEC_PACK_KERNEL, error);
}

static void *load_in_background(void *device) {
    gpu_device *self = device;
    gpu_kernels *kernels = &self->kernels;
    context_guard guard;
    tl_status status = gpu_enter(device, &guard, &kernels->error);
    if (status == TL_OK) {
        status = load_module(self, &kernels->error);
        gpu_leave(&guard);
    }
    os_lock(&kernels->lock);
    kernels->state = status == TL_OK ? KERNELS_READY : KERNELS_FAILED;
    os_broadcast(&kernels->settled);
    os_unlock(&kernels->lock);
    return NULL;
}

static tl_status check_device(const tl_device *device, tl_error *error) {
    if (device->ops != &cuda_ops)
        return FAIL(error, TL_ERROR_UNSUPPORTED, "%s has no kernels: they need CUDA", device->label);
    return gpu_check_process(((const gpu_device *)device)->driver, error);
}

void gpu_kernels_init(gpu_kernels *kernels) {
    os_mutex_init(&kernels->lock);
    os_condition_init(&kernels->settled);
}

void gpu_kernels_close(gpu_device *device) {
    gpu_kernels *kernels = &device->kernels;
    context_guard guard;
    if (kernels->has_thread) os_thread_join(kernels->thread);
    if (kernels->module && gpu_enter(&device->base, &guard, NULL) == TL_OK) {
        (void)device->driver->kernel.module_unload(kernels->module);
        gpu_leave(&guard);
    }
    os_condition_destroy(&kernels->settled);
    os_mutex_destroy(&kernels->lock);
}

void gpu_kernels_prepare(tl_device *device) {
    if (check_device(device, NULL) != TL_OK) return;
    gpu_kernels *kernels = &((gpu_device *)device)->kernels;
    os_lock(&kernels->lock);
    if (kernels->state == KERNELS_UNWANTED) {
        kernels->has_thread =
            os_thread_start(&kernels->thread, "tl-kernels", load_in_background, device, &kernels->error) == TL_OK;
        kernels->state = kernels->has_thread ? KERNELS_LOADING : KERNELS_FAILED;
    }
    os_unlock(&kernels->lock);
}

tl_status gpu_kernels_wait(tl_device *device, double seconds, tl_error *error) {
    TRY(check_device(device, error));
    gpu_kernels *kernels = &((gpu_device *)device)->kernels;
    if (kernels->state == KERNELS_READY) return TL_OK;
    gpu_kernels_prepare(device);
    const double deadline = os_now() + seconds;
    os_lock(&kernels->lock);
    while (kernels->state == KERNELS_LOADING && os_now() < deadline)
        isinf(deadline) ? os_wait(&kernels->settled, &kernels->lock)
                        : os_wait_until(&kernels->settled, &kernels->lock, deadline);
    const gpu_kernels_state state = kernels->state;
    os_unlock(&kernels->lock);
    if (state == KERNELS_FAILED) return error_copy(error, &kernels->error);
    return state == KERNELS_READY ? TL_OK : TL_PENDING;
}

static tl_status launch(const gpu_device *self, gpu_stream stream, const char *name, codec_batch batch,
                        tl_error *error) {
    const gpu_kernels *kernels = &self->kernels;
    void *parameters[] = {&batch};
    for (size_t i = 0; name && i < kernels->count; i++) {
        if (strcmp(kernels->functions[i].name, name) != 0) continue;
        const gpu_result result = self->driver->kernel.launch(kernels->functions[i].function, batch.count, 1, 1,
                                                              KERNEL_THREADS, 1, 1, 0, stream, parameters, NULL);
        return gpu_status(self, result, "launch a kernel on", error);
    }
    return FAIL(error, TL_ERROR_UNSUPPORTED, "this codec has no such kernel for %s", self->base.label);
}

tl_status gpu_kernels_launch(tl_device *device, void *stream, const codec_ops *codec, codec_direction direction,
                             const codec_batch *batch, tl_error *error) {
    TRY(check_device(device, error));
    const gpu_device *self = (gpu_device *)device;
    if (self->kernels.state != KERNELS_READY)
        return FAIL(error, TL_ERROR_ARGUMENT, "the kernels have not been loaded on %s", device->label);
    if (!batch->count) return TL_OK;
    context_guard guard;
    TRY(gpu_enter(device, &guard, error));
    tl_status status = launch(self, stream, codec->kernels[direction], *batch, error);
    if (status == TL_OK && direction == CODEC_ENCODE && batch->packed)
        status = launch(self, stream, CODEC_PACK_KERNEL, *batch, error);
    gpu_leave(&guard);
    return status;
}
