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
    double pause, retry_at; /* after a failure */

    /* The loading thread's, until `state` moves on. */
    tl_error error;
    gpu_module handle;
    gpu_function functions[MAX_KERNELS];
} kernel_module;

struct gpu_kernels {
    os_mutex lock; /* never held in the driver */
    os_condition settled;
    atomic_bool closing;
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
    self->closing = true;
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

/* Loading code waits for every running kernel, and meanwhile the driver holds up all other threads' copies. So this
 * waits first, for the default stream, where PyTorch works. A stream that keeps refilling is running short kernels.
 * Waiting for the whole context would ruin any graph that is being captured. */
static void await_lull(gpu_device *device) {
    enum { MAX_ROUNDS = 4 };
    device_fence *fence;
    for (int round = 0; round < MAX_ROUNDS; round++) {
        if (gpu_fence_create(&device->base, NULL, &fence, NULL) != TL_OK || !fence) return;
        while (!device->kernels->closing && gpu_fence_poll(&device->base, fence, NULL) == TL_PENDING) os_sleep(0.001);
        gpu_fence_destroy(&device->base, fence);
    }
}

static tl_status check_open(const gpu_device *device, tl_error *error) {
    return device->kernels->closing ? FAIL(error, TL_ERROR_CANCELLED, "%s was closed", device->base.label) : TL_OK;
}

static tl_status compile_and_load(kernel_module *module, gpu_link link, tl_error *error) {
    gpu_device *device = module->device;
    const gpu_driver *driver = device->driver;
    const char *const *names = module->source->kernels, *ptx = module->source->ptx;
    void *code;
    size_t size;
    gpu_result result =
        driver->kernel.link_add(link, CUDA_LINK_INPUT_PTX, (void *)ptx, strlen(ptx) + 1, names[0], 0, NULL, NULL);
    if (result == GPU_SUCCESS) result = driver->kernel.link_complete(link, &code, &size);
    if (result != GPU_SUCCESS) return gpu_status(device, result, "compile kernels for", error);

    await_lull(device);
    TRY(check_open(device, error));
    gpu_module handle = module->handle; /* from an attempt that failed later */
    if (!handle) TRY(gpu_status(device, driver->kernel.module_load(&handle, code), "load kernels on", error));
    module->handle = handle;

    /* Asking for a function is what loads it. Otherwise its first launch would. */
    for (size_t i = 0; names[i] && result == GPU_SUCCESS; i++)
        result = driver->kernel.function_get(&module->functions[i], handle, names[i]);
    return gpu_status(device, result, "load kernels on", error);
}

/* The linker compiles the PTX. Loading could too, but would hold up the copies for all that time. */
static tl_status load(kernel_module *module, tl_error *error) {
    const gpu_driver *driver = module->device->driver;
    gpu_link link;
    TRY(gpu_status(module->device, driver->kernel.link_create(0, NULL, NULL, &link), "compile kernels for", error));
    const tl_status status = compile_and_load(module, link, error);
    (void)driver->kernel.link_destroy(link);
    return status;
}

/* Memory may be short only for a moment, so that is tried again, ever more rarely. Called with the lock. */
static void settle(kernel_module *module, tl_status status) {
    static const double FIRST_PAUSE = 0.1;
    module->pause = fmax(2 * module->pause, FIRST_PAUSE);
    const bool may_pass = status == TL_ERROR_DEVICE_FULL || status == TL_ERROR_MEMORY;
    module->retry_at = may_pass ? os_now() + module->pause : INFINITY;
    module->state = status == TL_OK ? MODULE_READY : MODULE_FAILED;
    os_broadcast(&module->device->kernels->settled);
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
    settle(module, status);
    os_unlock(&kernels->lock);
    return NULL;
}

/* Where the module keeps that kernel; or NULL. */
static const gpu_function *function_named(const kernel_module *module, const char *name) {
    for (size_t i = 0; name && module->source->kernels[i]; i++)
        if (!strcmp(module->source->kernels[i], name)) return &module->functions[i];
    return NULL;
}

static tl_status find_module(tl_device *device, const char *name, kernel_module **module, tl_error *error) {
    if (device->ops != &cuda_ops)
        return FAIL(error, TL_ERROR_UNSUPPORTED, "%s has no kernels: they need CUDA", device->label);
    const gpu_device *gpu = (gpu_device *)device;
    TRY(gpu_check_process(gpu->driver, error));
    for (*module = gpu->kernels->modules; *module < gpu->kernels->modules + COUNT_OF(sources); ++*module)
        if (function_named(*module, name)) return TL_OK;
    return FAIL(error, TL_ERROR_UNSUPPORTED, "this codec has no such kernel");
}

static void start_loading(kernel_module *module) {
    os_mutex *lock = &module->device->kernels->lock;
    os_lock(lock);
    if (module->state == MODULE_UNWANTED || (module->state == MODULE_FAILED && os_now() > module->retry_at)) {
        if (module->has_thread) os_thread_join(module->thread);
        module->state = MODULE_LOADING;
        tl_status status = check_open(module->device, &module->error);
        if (status == TL_OK)
            status = os_thread_start(&module->thread, "tl-kernels", load_in_background, module, &module->error);
        module->has_thread = status == TL_OK;
        if (status != TL_OK) settle(module, status);
    }
    os_unlock(lock);
}

void gpu_kernels_prepare(tl_device *device, const codec_ops *codec, codec_direction direction) {
    kernel_module *module;
    if (find_module(device, codec->kernels[direction], &module, NULL) == TL_OK) start_loading(module);
}

tl_status gpu_kernels_wait(tl_device *device, const codec_ops *codec, codec_direction direction, double seconds,
                           tl_error *error) {
    return gpu_kernel_wait(device, codec->kernels[direction], seconds, error);
}

static tl_status await_module(const kernel_module *module, double deadline, tl_error *error) {
    gpu_kernels *kernels = module->device->kernels;
    os_lock(&kernels->lock);
    while (module->state == MODULE_LOADING && os_now() < deadline)
        os_wait_until(&kernels->settled, &kernels->lock, fmin(deadline, os_now() + 60));
    tl_status status = module->state == MODULE_READY ? TL_OK : TL_PENDING;
    if (module->state == MODULE_FAILED) status = error_copy(error, &module->error);
    os_unlock(&kernels->lock);
    return status;
}

tl_status gpu_kernel_wait(tl_device *device, const char *name, double seconds, tl_error *error) {
    kernel_module *module;
    TRY(find_module(device, name, &module, error));
    if (module->state == MODULE_READY) return TL_OK;
    start_loading(module);
    return await_module(module, os_now() + seconds, error);
}

void gpu_kernels_stop(tl_device *device, double seconds) {
    if (device->ops != &cuda_ops) return;
    gpu_kernels *kernels = ((gpu_device *)device)->kernels;
    const double deadline = os_now() + seconds;
    kernels->closing = true;
    for (size_t i = 0; i < COUNT_OF(sources); i++) (void)await_module(&kernels->modules[i], deadline, NULL);
}

tl_status gpu_kernel_launch(tl_device *device, void *stream, const char *name, uint32_t blocks, const void *argument,
                            tl_error *error) {
    kernel_module *module;
    TRY(find_module(device, name, &module, error));
    if (module->state != MODULE_READY)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s has not been loaded on %s", name, device->label);
    if (!blocks) return TL_OK;
    context_guard guard;
    TRY(gpu_enter(device, &guard, error));
    void *parameters[] = {(void *)argument};
    const gpu_result result = module->device->driver->kernel.launch(*function_named(module, name), blocks, 1, 1,
                                                                    KERNEL_THREADS, 1, 1, 0, stream, parameters, NULL);
    const tl_status status = gpu_status(module->device, result, "launch a kernel on", error);
    gpu_leave(&guard);
    return status;
}

tl_status gpu_kernels_launch(tl_device *device, void *stream, const codec_ops *codec, codec_direction direction,
                             const codec_batch *batch, tl_error *error) {
    TRY(gpu_kernel_launch(device, stream, codec->kernels[direction], batch->count, batch, error));
    if (direction != CODEC_ENCODE || !batch->packed) return TL_OK;
    return gpu_kernel_launch(device, stream, CODEC_PACK_KERNEL, batch->count, batch, error);
}
