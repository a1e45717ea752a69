/* The symbols of the mock libcuda and libamdhip64. They are declared here anew, not taken from the library's
 * table, so that a slip in that table shows. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

#if MOCK_HIP
#define SYMBOL(cuda, hip) hip
#else
#define SYMBOL(cuda, hip) cuda
#endif

/* Defines a symbol. The block that follows runs under the lock, unless the call fails first. */
#define CALL(name, what, parameters, arguments) DEFINE(name, what, parameters, arguments)
#define DEFINE(name, what, parameters, arguments)                                                                      \
    static result run_##name parameters;                                                                               \
    EXPORTED result name parameters;                                                                                   \
    result name parameters {                                                                                           \
        const result refusal = begin(#name, what);                                                                     \
        return end(refusal ? refusal : run_##name arguments);                                                          \
    }                                                                                                                  \
    static result run_##name parameters

enum { RELAXED_CAPTURE = 2, NON_BLOCKING = 1 };
static _Thread_local unsigned capture_mode;

void spare_captures(void) {
    if (capture_mode != RELAXED_CAPTURE && any_stream_is_capturing()) misuse("a call invalidated a global capture");
}

static bool is_on_device(uintptr_t address, size_t size) {
    const region *within = region_holding(address, size);
    return within && within->device >= 0;
}

static const char *explain(result code) {
    switch (code) {
    case INVALID_VALUE: return "invalid argument";
    case OUT_OF_MEMORY: return "out of memory";
    case INVALID_DEVICE: return "invalid device ordinal";
    default: return "unknown error";
    }
}

static void count_context(int device) {
    tally("contexts", 1);
    log_line("context", device);
}

CALL(SYMBOL(cuInit, hipInit), NEEDS_NOTHING, (unsigned flags), (flags)) {
    return flags ? INVALID_VALUE : start_driver();
}

CALL(SYMBOL(cuDriverGetVersion, hipDriverGetVersion), NEEDS_NOTHING, (int *version), (version)) {
    *version = (int)number_setting("VERSION", 13000);
    return SUCCESS;
}

CALL(SYMBOL(cuDeviceGetCount, hipGetDeviceCount), NEEDS_INIT, (int *count), (count)) {
    *count = card_count();
    return SUCCESS;
}

CALL(SYMBOL(cuDeviceGet, hipDeviceGet), NEEDS_INIT, (int *device, int index), (device, index)) {
    *device = index;
    return card_at(index) ? SUCCESS : INVALID_DEVICE;
}

CALL(SYMBOL(cuDeviceGetName, hipDeviceGetName), NEEDS_INIT, (char *name, int size, int device), (name, size, device)) {
    snprintf(name, (size_t)size, "%s", card_at(device)->name);
    return SUCCESS;
}

CALL(SYMBOL(cuDeviceGetUuid_v2, hipDeviceGetUuid), NEEDS_INIT, (uint8_t * uuid, int device), (uuid, device)) {
    card_uuid(card_at(device), uuid);
    return SUCCESS;
}

#if defined(_WIN32) && !MOCK_HIP
CALL(cuDeviceGetLuid, NEEDS_INIT, (char *luid, unsigned *nodes, int device), (luid, nodes, device)) {
    memcpy(luid, &(int64_t){card_at(device)->bus}, sizeof(int64_t));
    *nodes = 1;
    return SUCCESS;
}
#endif

CALL(SYMBOL(cuDeviceGetPCIBusId, hipDeviceGetPCIBusId), NEEDS_INIT, (char *text, int size, int device),
     (text, size, device)) {
    snprintf(text, (size_t)size, MOCK_HIP ? "0000:%02x:00.0" : "0000:%02X:00.0", card_at(device)->bus);
    return SUCCESS;
}

CALL(SYMBOL(cuDeviceTotalMem_v2, hipDeviceTotalMem), NEEDS_INIT, (size_t * bytes, int device), (bytes, device)) {
    *bytes = card_memory(device);
    return SUCCESS;
}

CALL(SYMBOL(cuDeviceGetAttribute, hipDeviceGetAttribute), NEEDS_INIT, (int *value, unsigned attribute, int device),
     (value, attribute, device)) {
    enum { CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91 };
    if (!MOCK_HIP && attribute == CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) {
        *value = !number_setting("WSL", 0);
        return SUCCESS;
    }
    const bool integrated = attribute == SYMBOL(18, 16);
    *value = integrated ? card_at(device)->integrated : card_at(device)->memory_pools;
    return integrated || attribute == SYMBOL(115, 88) ? SUCCESS : INVALID_VALUE;
}

CALL(SYMBOL(cuMemGetInfo_v2, hipMemGetInfo), NEEDS_SOUND_CONTEXT, (size_t * unused, size_t *total), (unused, total)) {
    *unused = memory_unused(current_device());
    *total = card_memory(current_device());
    return SUCCESS;
}

CALL(SYMBOL(cuMemAlloc_v2, hipMalloc), NEEDS_SOUND_CONTEXT, (uintptr_t * address, size_t size), (address, size)) {
    spare_captures();
    return memory_allocate(current_device(), size, address);
}

CALL(SYMBOL(cuMemFree_v2, hipFree), NEEDS_CONTEXT, (uintptr_t address), (address)) {
    spare_captures();
    return memory_release(address, true, true);
}

CALL(SYMBOL(cuMemHostRegister_v2, hipHostRegister), NEEDS_SOUND_CONTEXT, (void *host, size_t size, unsigned flags),
     (host, size, flags)) {
    spare_captures();
    enum { READ_ONLY = 8 };
    return flags & ~(unsigned)READ_ONLY ? INVALID_VALUE : memory_pin(host, size, false);
}

CALL(SYMBOL(cuMemHostUnregister, hipHostUnregister), NEEDS_CONTEXT, (void *host), (host)) {
    spare_captures();
    return memory_release((uintptr_t)host, false, false);
}

CALL(SYMBOL(cuMemHostAlloc, hipHostMalloc), NEEDS_SOUND_CONTEXT, (void **host, size_t size, unsigned flags),
     (host, size, flags)) {
    spare_captures();
    if (flags) return INVALID_VALUE;
    return posix_memalign(host, 1 << 16, size) ? OUT_OF_MEMORY : memory_pin(*host, size, true);
}

CALL(SYMBOL(cuMemFreeHost, hipHostFree), NEEDS_CONTEXT, (void *host), (host)) {
    spare_captures();
    return memory_release((uintptr_t)host, false, true);
}

#define COPY(name, to_device, from_device)                                                                             \
    CALL(name, NEEDS_SOUND_CONTEXT, (uintptr_t to, uintptr_t from, size_t size, stream * on), (to, from, size, on)) {  \
        if (is_on_device(to, 1) != (to_device) || is_on_device(from, 1) != (from_device)) return INVALID_VALUE;        \
        return stream_copy(on, to, from, size);                                                                        \
    }

COPY(SYMBOL(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync), true, false)
COPY(SYMBOL(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync), false, true)
COPY(SYMBOL(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync), true, true)

CALL(SYMBOL(cuStreamCreate, hipStreamCreateWithFlags), NEEDS_SOUND_CONTEXT, (stream * *made, unsigned flags),
     (made, flags)) {
    *made = stream_create(current_device(), !(flags & NON_BLOCKING));
    return SUCCESS;
}

CALL(SYMBOL(cuStreamDestroy_v2, hipStreamDestroy), NEEDS_CONTEXT, (stream * which), (which)) {
    stream_destroy(which);
    return SUCCESS;
}

CALL(SYMBOL(cuStreamQuery, hipStreamQuery), NEEDS_SOUND_CONTEXT, (stream * which), (which)) {
    spare_captures();
    return stream_finish(which, false);
}

CALL(SYMBOL(cuStreamSynchronize, hipStreamSynchronize), NEEDS_SOUND_CONTEXT, (stream * which), (which)) {
    spare_captures();
    return stream_finish(which, true);
}

CALL(SYMBOL(cuStreamIsCapturing, hipStreamIsCapturing), NEEDS_CONTEXT, (stream * which, unsigned *status),
     (which, status)) {
    *status = stream_is_capturing(which);
    return SUCCESS;
}

CALL(SYMBOL(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode), NEEDS_INIT, (unsigned *mode),
     (mode)) {
    const unsigned before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return SUCCESS;
}

CALL(SYMBOL(cuEventCreate, hipEventCreateWithFlags), NEEDS_SOUND_CONTEXT, (event * *made, unsigned flags),
     (made, flags)) {
    if (flags > 3) return INVALID_VALUE;
    *made = event_create(current_device());
    return SUCCESS;
}

CALL(SYMBOL(cuEventDestroy_v2, hipEventDestroy), NEEDS_CONTEXT, (event * which), (which)) {
    event_destroy(which);
    return SUCCESS;
}

CALL(SYMBOL(cuEventRecord, hipEventRecord), NEEDS_SOUND_CONTEXT, (event * which, stream *on), (which, on)) {
    return event_record(which, on);
}

CALL(SYMBOL(cuEventQuery, hipEventQuery), NEEDS_SOUND_CONTEXT, (event * which), (which)) {
    spare_captures();
    return event_finish(which, false);
}

#if MOCK_HIP

static _Thread_local int thread_device;

/* HIP sets a device up when a call first needs it. */
int current_device(void) {
    static bool started[MAX_CARDS];
    if (!started[thread_device]) count_context(thread_device);
    started[thread_device] = true;
    return thread_device;
}

size_t current_depth(void) {
    return (size_t)thread_device;
}

CALL(hipGetDevice, NEEDS_INIT, (int *device), (device)) {
    *device = thread_device;
    return SUCCESS;
}

CALL(hipSetDevice, NEEDS_INIT, (int device), (device)) {
    if (!card_at(device)) return INVALID_DEVICE;
    thread_device = device;
    return SUCCESS;
}

EXPORTED result hipGetLastError(void);
result hipGetLastError(void) {
    return take_last_error();
}

EXPORTED const char *hipGetErrorString(result code);
const char *hipGetErrorString(result code) {
    return explain(code);
}

#else

/* A context is its count of references. */
static int contexts[MAX_CARDS];
static _Thread_local int *stack[8];
static _Thread_local size_t depth;

int current_device(void) {
    return depth ? (int)(stack[depth - 1] - contexts) : -1;
}

size_t current_depth(void) {
    return depth;
}

CALL(cuDevicePrimaryCtxRetain, NEEDS_INIT, (int **context, int device), (context, device)) {
    if (!card_at(device)) return INVALID_DEVICE;
    if (contexts[device]++ == 0) count_context(device);
    tally("live", 1);
    *context = &contexts[device];
    return SUCCESS;
}

CALL(cuDevicePrimaryCtxRelease_v2, NEEDS_INIT, (int device), (device)) {
    if (contexts[device]-- == 0) misuse("a context is released more often than it was retained");
    tally("live", -1);
    return SUCCESS;
}

CALL(cuCtxPushCurrent_v2, NEEDS_INIT, (int *context), (context)) {
    if (!context || !*context || depth == COUNT_OF(stack)) misuse("a dead context is pushed, or none is ever popped");
    stack[depth++] = context;
    return SUCCESS;
}

CALL(cuCtxPopCurrent_v2, NEEDS_CONTEXT, (int **context), (context)) {
    *context = stack[--depth];
    return SUCCESS;
}

CALL(cuPointerGetAttributes, NEEDS_INIT, (unsigned count, const unsigned *asked, void **answers, uintptr_t address),
     (count, asked, answers, address)) {
    enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9, RANGE_START = 11, RANGE_SIZE = 12 };
    const region *within = region_holding(address, 1);
    for (unsigned i = 0; i < count; i++) {
        switch (asked[i]) {
        case MEMORY_TYPE: *(unsigned *)answers[i] = within ? 1U + (within->device >= 0) : 0; break;
        case IS_MANAGED: *(unsigned *)answers[i] = 0; break;
        case DEVICE_ORDINAL: *(int *)answers[i] = within ? within->device : -2; break;
        case RANGE_START: *(uintptr_t *)answers[i] = within ? within->start : 0; break;
        case RANGE_SIZE: *(size_t *)answers[i] = within ? within->size : 0; break;
        default: return INVALID_VALUE;
        }
    }
    return SUCCESS;
}

static bool is_registered(uintptr_t address) {
    const region *within = region_holding(address, 1);
    return within && within->device < 0 && !within->bytes;
}

/* The copies of a batch have no order, so these run backwards. */
static result copy_batch(const uintptr_t *to, const uintptr_t *from, const size_t *sizes, size_t count,
                         const unsigned *source_order, const size_t *firsts, size_t attribute_count, stream *on) {
    if (!on || !count || attribute_count != 1 || firsts[0] || *source_order != 1) return INVALID_VALUE;
    for (size_t i = count; i--;) {
        if (!sizes[i] || (!is_on_device(to[i], 1) && !is_on_device(from[i], 1))) return INVALID_VALUE;
        if (number_setting("WSL", 0) && (is_registered(to[i]) || is_registered(from[i]))) {
            ruin_context();
            return SUCCESS;
        }
        const result outcome = stream_copy(on, to[i], from[i], sizes[i]);
        if (outcome != SUCCESS) return outcome;
    }
    return SUCCESS;
}

CALL(cuMemcpyBatchAsync, NEEDS_SOUND_CONTEXT,
     (uintptr_t * to, uintptr_t *from, size_t *sizes, size_t count, unsigned *attributes, size_t *firsts,
      size_t attribute_count, size_t *failed, stream *on),
     (to, from, sizes, count, attributes, firsts, attribute_count, failed, on)) {
    if (number_setting("VERSION", 13000) < 12080) misuse("this version has no cuMemcpyBatchAsync");
    *failed = SIZE_MAX;
    return copy_batch(to, from, sizes, count, attributes, firsts, attribute_count, on);
}

CALL(cuMemcpyBatchAsync_v2, NEEDS_SOUND_CONTEXT,
     (uintptr_t * to, uintptr_t *from, size_t *sizes, size_t count, unsigned *attributes, size_t *firsts,
      size_t attribute_count, stream *on),
     (to, from, sizes, count, attributes, firsts, attribute_count, on)) {
    if (number_setting("VERSION", 13000) < 13000) misuse("this version has no cuMemcpyBatchAsync_v2");
    return copy_batch(to, from, sizes, count, attributes, firsts, attribute_count, on);
}

/* A link is a copy of its one input, which stands for the machine code too. */
CALL(cuLinkCreate_v2, NEEDS_SOUND_CONTEXT, (unsigned count, void *options, void *values, char ***link),
     (count, options, values, link)) {
    if (count || options || values) return INVALID_VALUE;
    *link = must_have(calloc(1, sizeof **link));
    tally("live", 1);
    return SUCCESS;
}

CALL(cuLinkAddData_v2, NEEDS_SOUND_CONTEXT,
     (char **link, unsigned type, const char *ptx, size_t size, const char *name, unsigned count, void *options,
      void *values),
     (link, type, ptx, size, name, count, options, values)) {
    enum { INPUT_PTX = 1 };
    (void)name;
    if (*link || type != INPUT_PTX || !size || ptx[size - 1] || count || options || values) return INVALID_VALUE;
    *link = must_have(strdup(ptx));
    sleep_unlocked((unsigned)number_setting("COMPILE", 0));
    return SUCCESS;
}

CALL(cuLinkComplete, NEEDS_SOUND_CONTEXT, (char **link, char **code, size_t *size), (link, code, size)) {
    if (!*link) return INVALID_VALUE;
    *code = *link;
    *size = strlen(*link) + 1;
    return SUCCESS;
}

CALL(cuLinkDestroy, NEEDS_INIT, (char **link), (link)) {
    free(*link);
    free(link);
    tally("live", -1);
    return SUCCESS;
}

CALL(cuStreamCreateWithPriority, NEEDS_SOUND_CONTEXT, (stream * *made, unsigned flags, int priority),
     (made, flags, priority)) {
    (void)priority;
    *made = stream_create(current_device(), !(flags & NON_BLOCKING));
    return SUCCESS;
}

CALL(cuStreamWaitEvent, NEEDS_SOUND_CONTEXT, (stream * which, event *awaited, unsigned flags),
     (which, awaited, flags)) {
    if (!flags) stream_follow(which, awaited);
    return flags ? INVALID_VALUE : SUCCESS;
}

CALL(cuModuleLoadData, NEEDS_SOUND_CONTEXT, (module * *loaded, const char *ptx), (loaded, ptx)) {
    spare_captures();
    return module_load(loaded, ptx);
}

CALL(cuModuleUnload, NEEDS_CONTEXT, (module * which), (which)) {
    spare_captures();
    module_unload(which);
    return SUCCESS;
}

CALL(cuModuleGetFunction, NEEDS_SOUND_CONTEXT, (function * *found, module *within, const char *name),
     (found, within, name)) {
    return module_function(within, name, found);
}

/* NOLINTNEXTLINE(readability-function-size) */
CALL(cuLaunchKernel, NEEDS_SOUND_CONTEXT,
     (function * kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads, unsigned threads_y,
      unsigned threads_z, unsigned shared, stream *on, void **parameters, void **extra),
     (kernel, blocks, blocks_y, blocks_z, threads, threads_y, threads_z, shared, on, parameters, extra)) {
    if (blocks_y != 1 || blocks_z != 1 || threads_y != 1 || threads_z != 1 || shared || extra) return INVALID_VALUE;
    return kernel_launch(kernel, blocks, threads, parameters, on);
}

EXPORTED result cuGetErrorString(result code, const char **text);
result cuGetErrorString(result code, const char **text) {
    *text = explain(code);
    return SUCCESS;
}

#endif
