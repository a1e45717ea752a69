/* NVIDIA GPUs, through the driver's own library and the primary context that PyTorch and ggml use too. */
#include "base/arithmetic.h"
#include "base/error.h"
#include "device/gpu.h"
#include "os/vendors.h"

static gpu_driver driver;
static struct {
    CUDA_CALLS(GPU_FIELD)
    CUDA_BATCH_CALLS(GPU_FIELD)
    CUDA_LUID_CALLS(GPU_FIELD)
} cuda;

static void cuda_load(void) {
#define SHARED(field, symbol, hip, ...) {#symbol, (void *)&driver.call.field, false},
#define REQUIRED(field, symbol, ...) {#symbol, (void *)&cuda.field, false},
#define KERNEL(field, symbol, ...) {#symbol, (void *)&driver.kernel.field, false},
#define OPTIONAL(field, symbol, ...) {#symbol, (void *)&cuda.field, true},
    static const gpu_symbol symbols[] = {GPU_SHARED_CALLS(SHARED) CUDA_CALLS(REQUIRED) CUDA_BATCH_CALLS(OPTIONAL)
                                             CUDA_LUID_CALLS(OPTIONAL) CUDA_KERNEL_CALLS(KERNEL)};
    gpu_load(&driver, os_cuda_libraries, symbols, COUNT_OF(symbols));
}

static const char *cuda_explain(gpu_result result) {
    const char *text = NULL;
    return cuda.error_text(result, &text) == GPU_SUCCESS && text ? text : "unknown error";
}

static bool cuda_luid(int handle, uint8_t luid[8]) {
    unsigned nodes;
    return cuda.device_luid && cuda.device_luid((char *)luid, &nodes, handle) == GPU_SUCCESS;
}

static gpu_result cuda_retain(gpu_device *device) {
    return cuda.context_retain(&device->context, device->handle);
}

static void cuda_disown(gpu_device *device) {
    (void)cuda.context_release(device->handle);
}

static gpu_result cuda_push(const gpu_device *device, context_guard *guard) {
    (void)guard;
    return cuda.context_push(device->context);
}

static void cuda_pop(const context_guard *guard) {
    (void)guard;
    gpu_context popped;
    (void)cuda.context_pop(&popped);
}

static bool cuda_copy_batch(const gpu_device *device, gpu_batch *batch, gpu_stream stream) {
    gpu_copy_attributes attributes = {.source_order = CUDA_SOURCE_IN_STREAM_ORDER};
    size_t first = 0, failed;
    if (cuda.copy_batch_13 && device->driver_version >= 13000)
        return cuda.copy_batch_13(batch->to, batch->from, batch->sizes, batch->count, &attributes, &first, 1, stream) ==
               GPU_SUCCESS;
    if (cuda.copy_batch_12 && device->driver_version >= 12080)
        return cuda.copy_batch_12(batch->to, batch->from, batch->sizes, batch->count, &attributes, &first, 1, &failed,
                                  stream) == GPU_SUCCESS;
    return false;
}

static gpu_driver driver = {
    .ops = &cuda_ops,
    .title = "CUDA",
    .vendor = VENDOR_NVIDIA,
    .integrated = CUDA_INTEGRATED,
    .memory_pools = CUDA_MEMORY_POOLS,
    .host_pointer_for_registered = CUDA_HOST_POINTER_FOR_REGISTERED,
    .load = cuda_load,
    .explain = cuda_explain,
    .push = cuda_push,
    .pop = cuda_pop,
    .luid = cuda_luid,
    .retain = cuda_retain,
    .disown = cuda_disown,
    .copy_batch = cuda_copy_batch,
    .once = OS_ONCE_INIT,
};

static tl_status cuda_list(device_list *list, tl_error *error) {
    return gpu_list(&driver, list, error);
}

static tl_status cuda_open(const device_identity *identity, tl_device **device, tl_error *error) {
    return gpu_open(&driver, identity, device, error);
}

typedef struct pointer_facts {
    unsigned type, managed;
    int device;
    uintptr_t start;
    size_t size;
} pointer_facts;

/* Needs no context. An address that the driver does not know gives zeros; false means that it would not say. */
static bool query_pointer(uint8_t *address, pointer_facts *facts) {
    gpu_pointer_attribute questions[] = {CUDA_POINTER_MEMORY_TYPE, CUDA_POINTER_IS_MANAGED, CUDA_POINTER_DEVICE,
                                         CUDA_POINTER_RANGE_START, CUDA_POINTER_RANGE_SIZE};
    void *answers[] = {&facts->type, &facts->managed, &facts->device, &facts->start, &facts->size};
    *facts = (pointer_facts){0};
    return cuda.pointer_attributes(COUNT_OF(questions), questions, answers, address) == GPU_SUCCESS;
}

static tl_status cuda_check(const tl_memory *memory, uint64_t *good, tl_error *error) {
    const tl_device *device = memory->device;
    const uint64_t bytes = *good;
    if (!bytes) return TL_OK;
    uint8_t *first = (uint8_t *)memory->base + memory->offset;
    pointer_facts facts;
    if (!query_pointer(first, &facts) || facts.managed) return TL_OK;
    if (facts.type != CUDA_MEMORY_ON_DEVICE)
        return FAIL(error, TL_ERROR_ARGUMENT, "%p is not memory on %s: it is the host's, or has been freed",
                    (void *)first, device->label);
    if (facts.device != (int)device->identity.index)
        return FAIL(error, TL_ERROR_ARGUMENT, "%p is memory on cuda:%d, not on %s", (void *)first, facts.device,
                    device->label);

    const uint64_t rest = facts.start + facts.size - (uintptr_t)first;
    if (bytes <= rest) {
        *good = rest;
        return TL_OK;
    }
    /* The range is an allocation or a reservation of addresses, and one mapped area may span several of those. */
    if (bytes <= device->identity.memory && (!query_pointer(first + bytes - 1, &facts) || facts.type)) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "%s at %p run past the end of their allocation on %s",
                tl_size_format(bytes).text, (void *)first, device->label);
}

const device_ops cuda_ops = {
    .name = "cuda",
    .list = cuda_list,
    .open = cuda_open,
    .check = cuda_check,
    .buffer_slice = gpu_buffer_slice,
    .buffer_register = gpu_buffer_register,
    .is_idle = gpu_is_idle,
    .enter = gpu_enter,
    .leave = gpu_leave,
    .buffer_read = gpu_buffer_read,
    GPU_SHARED_OPS,
};
