#include "device/gpu_kernel.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/gpu.h"

enum { MAX_KERNELS = 32 }; /* in one file */
static const struct source {
    const char *kernels[MAX_KERNELS + 1];
    const char *ptx;
} sources[] = {
#include "codec/kernels/ptx.inc"
};

typedef enum module_state { MODULE_UNWANTED, MODULE_LOADING, MODULE_READY, MODULE_FAILED } module_state;

typedef struct kernel_module {
    gpu_device *device;
    const struct source *source;
    _Atomic module_state state;
    bool has_thread;
    os_thread thread;

    /* The loading thread's, until `state` moves on. */
    tl_error error;
    gpu_module handle;
    gpu_function functions[MAX_KERNELS];
} kernel_module;

struct gpu_kernels {
    os_mutex lock; /* never held in the driver */
    os_condition settled;
    kernel_module modules[COUNT_OF(sources)];
};

tl_status gpu_kernels_create(gpu_device *device, tl_error *error) {
    gpu_kernels *self = device->kernels = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    os_mutex_init(&self->lock);
    os_condition_init(&self->settled);
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        self->modules[i].device = device;
        self->modules[i].source = &sources[i];
    }
    return TL_OK;
}

void gpu_kernels_destroy(gpu_device *device) {
    gpu_kernels *self = device->kernels;
    if (!self) return;
    if (gpu_check_process(device->driver, NULL) == TL_OK) {
        for (kernel_module *module = self->modules; module < self->modules + COUNT_OF(sources); module++) {
            context_guard guard;
            if (module->has_thread) os_thread_join(module->thread);
            if (!module->handle || gpu_enter(&device->base, &guard, NULL) != TL_OK) continue;
            (void)device->driver->kernel.module_unload(module->handle);
            gpu_leave(&guard);
        }
        os_condition_destroy(&self->settled);
        os_mutex_destroy(&self->lock);
    }
    free(self);
}

/* Asking for a function is what loads it. Left to its first launch, that would wait for the program's own kernels. */
static tl_status load(kernel_module *module, tl_error *error) {
    const gpu_device *device = module->device;
    const char *const *names = module->source->kernels;
    gpu_module handle;
    TRY(gpu_status(device, device->driver->kernel.module_load(&handle, module->source->ptx), "load kernels on", error));
    module->handle = handle;
    for (size_t i = 0; names[i]; i++)
        TRY(gpu_status(device, device->driver->kernel.function_get(&module->functions[i], handle, names[i]),
                       "load kernels on", error));
    return TL_OK;
}

static void *load_in_background(void *argument) {
    kernel_module *module = argument;
    gpu_kernels *kernels = module->device->kernels;
    context_guard guard;
    tl_status status = gpu_enter(&module->device->base, &guard, &module->error);
    if (status == TL_OK) {
        status = load(module, &module->error);
        gpu_leave(&guard);
    }
    os_lock(&kernels->lock);
    module->state = status == TL_OK ? MODULE_READY : MODULE_FAILED;
    os_broadcast(&kernels->settled);
    os_unlock(&kernels->lock);
    return NULL;
}

/* Where the module keeps that kernel; or NULL. */
static const gpu_function *function_named(const kernel_module *module, const char *name) {
    for (size_t i = 0; name && module->source->kernels[i]; i++)
        if (!strcmp(module->source->kernels[i], name)) return &module->functions[i];
    return NULL;
}

static tl_status find_module(tl_device *device, const codec_ops *codec, codec_direction direction,
                             kernel_module **module, tl_error *error) {
    if (device->ops != &cuda_ops)
        return FAIL(error, TL_ERROR_UNSUPPORTED, "%s has no kernels: they need CUDA", device->label);
    const gpu_device *gpu = (gpu_device *)device;
    TRY(gpu_check_process(gpu->driver, error));
    for (*module = gpu->kernels->modules; *module < gpu->kernels->modules + COUNT_OF(sources); ++*module)
        if (function_named(*module, codec->kernels[direction])) return TL_OK;
    return FAIL(error, TL_ERROR_UNSUPPORTED, "the %s codec has no such kernel", codec->name);
}

static void start_loading(kernel_module *module) {
    os_mutex *lock = &module->device->kernels->lock;
    os_lock(lock);
    if (module->state == MODULE_UNWANTED) {
        module->has_thread =
            os_thread_start(&module->thread, "tl-kernels", load_in_background, module, &module->error) == TL_OK;
        module->state = module->has_thread ? MODULE_LOADING : MODULE_FAILED;
    }
    os_unlock(lock);
}

void gpu_kernels_prepare(tl_device *device, const codec_ops *codec, codec_direction direction) {
    kernel_module *module;
    if (find_module(device, codec, direction, &module, NULL) == TL_OK) start_loading(module);
}

tl_status gpu_kernels_wait(tl_device *device, const codec_ops *codec, codec_direction direction, double seconds,
                           tl_error *error) {
    kernel_module *module;
    TRY(find_module(device, codec, direction, &module, error));
    if (module->state == MODULE_READY) return TL_OK;
    start_loading(module);
    gpu_kernels *kernels = module->device->kernels;
    const double deadline = os_now() + seconds;
    os_lock(&kernels->lock);
    while (module->state == MODULE_LOADING && os_now() < deadline)
        os_wait_until(&kernels->settled, &kernels->lock, fmin(deadline, os_now() + 60));
    const module_state state = module->state;
    os_unlock(&kernels->lock);
    if (state == MODULE_FAILED) return error_copy(error, &module->error);
    return state == MODULE_READY ? TL_OK : TL_PENDING;
}

static tl_status launch(const kernel_module *module, gpu_stream stream, const char *name, codec_batch batch,
                        tl_error *error) {
    const gpu_function *function = function_named(module, name);
    if (!function) return FAIL(error, TL_ERROR_UNSUPPORTED, "this codec lacks the kernel %s", name);
    void *parameters[] = {&batch};
    const gpu_result result = module->device->driver->kernel.launch(*function, batch.count, 1, 1, KERNEL_THREADS, 1, 1,
                                                                    0, stream, parameters, NULL);
    return gpu_status(module->device, result, "launch a kernel on", error);
}

tl_status gpu_kernels_launch(tl_device *device, void *stream, const codec_ops *codec, codec_direction direction,
                             const codec_batch *batch, tl_error *error) {
    kernel_module *module;
    TRY(find_module(device, codec, direction, &module, error));
    if (module->state != MODULE_READY)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s has not been loaded on %s", codec->kernels[direction], device->label);
    if (!batch->count) return TL_OK;
    context_guard guard;
    TRY(gpu_enter(device, &guard, error));
    tl_status status = launch(module, stream, codec->kernels[direction], *batch, error);
    if (status == TL_OK && direction == CODEC_ENCODE && batch->packed)
        status = launch(module, stream, CODEC_PACK_KERNEL, *batch, error);
    gpu_leave(&guard);
    return status;
}
