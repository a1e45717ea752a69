/* The device operations that CUDA and HIP share. cuda.c and hip.c each supply a gpu_driver for what differs. */
#pragma once

#include <stdatomic.h>

#include "device/device.h"
#include "device/gpu_calls.h"
#include "os/thread.h"

typedef unsigned gpu_result, gpu_attribute, gpu_pointer_attribute, gpu_capture_status, gpu_capture_mode;
typedef void *gpu_address; /* CUDA's is an integer, which every 64-bit calling convention passes alike */
typedef void *gpu_context, *gpu_stream, *gpu_event, *gpu_link, *gpu_module, *gpu_function;
typedef unsigned gpu_link_option, gpu_link_input;
typedef const void *gpu_source;
typedef uint8_t gpu_uuid;
typedef cuda_copy_attributes gpu_copy_attributes;

#define GPU_FIELD(field, symbol, ...) gpu_result (*field)(__VA_ARGS__);
#define GPU_SHARED_FIELD(field, cuda, hip, ...) GPU_FIELD(field, cuda, __VA_ARGS__)

typedef struct gpu_symbol {
    const char *name;
    void *function; /* the address of a function pointer */
    bool optional;
} gpu_symbol;

/* Copies in the form that the drivers take them. */
enum { GPU_BATCH_CAPACITY = 512 };
typedef struct gpu_batch {
    gpu_address to[GPU_BATCH_CAPACITY], from[GPU_BATCH_CAPACITY];
    size_t sizes[GPU_BATCH_CAPACITY];
    size_t count;
} gpu_batch;

typedef struct gpu_device gpu_device;

typedef struct gpu_driver {
    const device_ops *ops;
    const char *title; /* "CUDA" */
    uint32_t vendor;
    gpu_attribute integrated, memory_pools;
    gpu_attribute host_pointer_for_registered; /* comes with copy_batch */

    void (*load)(void); /* calls gpu_load */
    const char *(*explain)(gpu_result result);
    gpu_result (*push)(const gpu_device *device, context_guard *guard);
    void (*pop)(const context_guard *guard);

    /* Optional. A batch that fails may have started some of its copies. */
    bool (*luid)(int handle, uint8_t luid[8]);
    gpu_result (*retain)(gpu_device *device);
    void (*disown)(gpu_device *device);
    bool (*copy_batch)(const gpu_device *device, gpu_batch *batch, gpu_stream stream);

    os_once once;
    tl_error load_error;
    _Atomic uint64_t process; /* the one that started the driver, or 0 */
    struct {
        GPU_SHARED_CALLS(GPU_SHARED_FIELD)
    } call;
    struct {
        CUDA_KERNEL_CALLS(GPU_FIELD)
    } kernel; /* CUDA's alone */
} gpu_driver;

/* The streams of one direction, each made when first needed. */
enum { GPU_STREAMS = 4 };
typedef struct gpu_copy_streams {
    gpu_stream streams[GPU_STREAMS];
    atomic_uint submitting[GPU_STREAMS]; /* threads that are in the driver for each */
} gpu_copy_streams;

/* gpu_kernel.c's. Destroying waits for any module that is loading. */
typedef struct gpu_kernels gpu_kernels;
tl_status gpu_kernels_create(gpu_device *device, tl_error *error);
void gpu_kernels_destroy(gpu_device *device);

/* gpu_codec.c's. */
typedef struct gpu_scratch gpu_scratch;
tl_status gpu_scratch_create(gpu_device *device, tl_error *error);
void gpu_scratch_destroy(gpu_device *device);

struct gpu_device {
    tl_device base;
    gpu_driver *driver;
    int handle;
    int driver_version;
    gpu_context context;
    bool batches_registered; /* the GPU knows registered memory by the host's address */
    atomic_bool batch_refused;
    gpu_kernels *kernels;
    gpu_scratch *scratch;

    os_mutex lock; /* guards the stream pools */
    gpu_copy_streams uploads, downloads;
};

/* Opens one of `libraries`, which end in NULL, and records the outcome in `load_error`. */
void gpu_load(gpu_driver *driver, const char *const *libraries, const gpu_symbol *symbols, size_t count);

/* Loads and initialises the driver, unless that has been done. */
tl_status gpu_start(gpu_driver *driver, tl_error *error);

/* False also if the driver does not say. */
bool gpu_has_attribute(const gpu_driver *driver, int handle, gpu_attribute attribute);

tl_status gpu_list(gpu_driver *driver, device_list *list, tl_error *error);
tl_status gpu_open(gpu_driver *driver, const device_identity *identity, tl_device **device, tl_error *error);

/* Fails in a forked child, where the driver must be left alone. */
tl_status gpu_check_process(const gpu_driver *driver, tl_error *error);

/* These two bracket every use of a device. */
tl_status gpu_enter(tl_device *device, context_guard *guard, tl_error *error);
void gpu_leave(context_guard *guard);

/* TL_OK for GPU_SUCCESS; otherwise "cannot ACTION cuda:0: the driver's words, and the way out". */
tl_status gpu_status(const gpu_device *device, gpu_result result, const char *action, tl_error *error);

void gpu_close(tl_device *device);
tl_status gpu_allocate(tl_device *device, uint64_t bytes, void **base, tl_error *error);
void gpu_release(tl_device *device, void *base);
tl_status gpu_memory_free(tl_device *device, uint64_t *unused, uint64_t *total, tl_error *error);
tl_status gpu_fence_create(tl_device *device, void *stream, device_fence **fence, tl_error *error);
tl_status gpu_fence_poll(tl_device *device, device_fence *fence, tl_error *error);
void gpu_fence_destroy(tl_device *device, device_fence *fence);
bool gpu_is_idle(tl_device *device);

tl_status gpu_buffer_create(tl_device *device, size_t size, bool on_device, device_buffer **staging, tl_error *error);
tl_status gpu_buffer_slice(device_buffer *whole, size_t at, size_t size, device_buffer **slice, tl_error *error);
tl_status gpu_buffer_register(tl_device *device, void *pages, size_t size, device_buffer **buffer, tl_error *error);
void gpu_buffer_destroy(device_buffer *staging);
tl_status gpu_upload(device_buffer *staging, const device_copy *copies, size_t count, tl_error *error);
tl_status gpu_download(device_buffer *staging, const device_copy *copies, size_t count, tl_error *error);
tl_status gpu_copy_pinned(device_buffer *staging, const device_buffer *pinned, bool upload, const device_copy *copies,
                          size_t count, tl_error *error);
tl_status gpu_copy_on_stream(tl_device *device, void *stream, const stream_copy *copies, size_t count, tl_error *error);
tl_status gpu_stream_wait(tl_device *device, void *stream, tl_error *error);
tl_status gpu_refuse_capture(const gpu_device *self, gpu_stream stream, tl_error *error); /* in its context */
/* Even after a failure, the work on `stream`, where the event was recorded, has stopped. */
gpu_result gpu_wait_for_event(const gpu_driver *driver, gpu_event event, gpu_stream stream);
tl_status gpu_wait(device_buffer *staging, tl_error *error);
tl_status gpu_buffer_read(device_buffer *staging, size_t at, size_t size, void *out, tl_error *error);

#define GPU_SHARED_OPS                                                                                                 \
    .close = gpu_close, .allocate = gpu_allocate, .release = gpu_release, .memory_free = gpu_memory_free,              \
    .buffer_create = gpu_buffer_create, .buffer_destroy = gpu_buffer_destroy, .upload = gpu_upload,                    \
    .download = gpu_download, .copy_pinned = gpu_copy_pinned, .wait = gpu_wait, .fence_create = gpu_fence_create,      \
    .fence_poll = gpu_fence_poll, .fence_destroy = gpu_fence_destroy, .copy_on_stream = gpu_copy_on_stream,            \
    .stream_wait = gpu_stream_wait
