/* What Tensorlift calls in the CUDA driver and in HIP. Every call returns a gpu_result.
 *
 * The parameters are written with the gpu_* types, which this file leaves open: gpu.h gives them plain meanings, and
 * the tests give them the vendors' own, to compare each line with the vendors' headers. */
#pragma once

/* X(field, CUDA's symbol, HIP's symbol, parameters...) */
#define GPU_SHARED_CALLS(X)                                                                                            \
    X(init, cuInit, hipInit, unsigned)                                                                                 \
    X(version, cuDriverGetVersion, hipDriverGetVersion, int *)                                                         \
    X(device_count, cuDeviceGetCount, hipGetDeviceCount, int *)                                                        \
    X(device_get, cuDeviceGet, hipDeviceGet, int *, int)                                                               \
    X(device_name, cuDeviceGetName, hipDeviceGetName, char *, int, int)                                                \
    X(device_uuid, cuDeviceGetUuid_v2, hipDeviceGetUuid, gpu_uuid *, int)                                              \
    X(device_pci, cuDeviceGetPCIBusId, hipDeviceGetPCIBusId, char *, int, int)                                         \
    X(device_memory, cuDeviceTotalMem_v2, hipDeviceTotalMem, size_t *, int)                                            \
    X(device_attribute, cuDeviceGetAttribute, hipDeviceGetAttribute, int *, gpu_attribute, int)                        \
    X(memory_info, cuMemGetInfo_v2, hipMemGetInfo, size_t *, size_t *)                                                 \
    X(allocate, cuMemAlloc_v2, hipMalloc, gpu_address *, size_t)                                                       \
    X(release, cuMemFree_v2, hipFree, gpu_address)                                                                     \
    X(host_register, cuMemHostRegister_v2, hipHostRegister, void *, size_t, unsigned)                                  \
    X(host_unregister, cuMemHostUnregister, hipHostUnregister, void *)                                                 \
    X(host_allocate, cuMemHostAlloc, hipHostMalloc, void **, size_t, unsigned)                                         \
    X(host_release, cuMemFreeHost, hipHostFree, void *)                                                                \
    X(copy_to_device, cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, gpu_address, gpu_source, size_t, gpu_stream)           \
    X(copy_to_host, cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, void *, gpu_address, size_t, gpu_stream)                 \
    X(copy_on_device, cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, gpu_address, gpu_address, size_t, gpu_stream)          \
    X(stream_create, cuStreamCreate, hipStreamCreateWithFlags, gpu_stream *, unsigned)                                 \
    X(stream_destroy, cuStreamDestroy_v2, hipStreamDestroy, gpu_stream)                                                \
    X(stream_query, cuStreamQuery, hipStreamQuery, gpu_stream)                                                         \
    X(stream_wait, cuStreamSynchronize, hipStreamSynchronize, gpu_stream)                                              \
    X(stream_capturing, cuStreamIsCapturing, hipStreamIsCapturing, gpu_stream, gpu_capture_status *)                   \
    X(swap_capture_mode, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, gpu_capture_mode *)    \
    X(event_create, cuEventCreate, hipEventCreateWithFlags, gpu_event *, unsigned)                                     \
    X(event_destroy, cuEventDestroy_v2, hipEventDestroy, gpu_event)                                                    \
    X(event_record, cuEventRecord, hipEventRecord, gpu_event, gpu_stream)                                              \
    X(event_query, cuEventQuery, hipEventQuery, gpu_event)

/* X(field, symbol, parameters...) */
#define CUDA_CALLS(X)                                                                                                  \
    X(error_text, cuGetErrorString, gpu_result, const char **)                                                         \
    X(context_retain, cuDevicePrimaryCtxRetain, gpu_context *, int)                                                    \
    X(context_release, cuDevicePrimaryCtxRelease_v2, int)                                                              \
    X(context_push, cuCtxPushCurrent_v2, gpu_context)                                                                  \
    X(context_pop, cuCtxPopCurrent_v2, gpu_context *)                                                                  \
    X(pointer_attributes, cuPointerGetAttributes, unsigned, gpu_pointer_attribute *, void **, gpu_address)

/* A launch takes the function, 3 counts of blocks, 3 of threads, bytes of shared memory, a stream and the arguments. */
#define CUDA_KERNEL_CALLS(X)                                                                                           \
    X(link_create, cuLinkCreate_v2, unsigned, gpu_link_option *, void **, gpu_link *)                                  \
    X(link_add, cuLinkAddData_v2, gpu_link, gpu_link_input, void *, size_t, const char *, unsigned, gpu_link_option *, \
      void **)                                                                                                         \
    X(link_complete, cuLinkComplete, gpu_link, void **, size_t *)                                                      \
    X(link_destroy, cuLinkDestroy, gpu_link)                                                                           \
    X(module_load, cuModuleLoadData, gpu_module *, const void *)                                                       \
    X(stream_create, cuStreamCreateWithPriority, gpu_stream *, unsigned, int)                                          \
    X(stream_follow, cuStreamWaitEvent, gpu_stream, gpu_event, unsigned)                                               \
    X(module_unload, cuModuleUnload, gpu_module)                                                                       \
    X(function_get, cuModuleGetFunction, gpu_function *, gpu_module, const char *)                                     \
    X(launch, cuLaunchKernel, gpu_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
      gpu_stream, void **, void **)

/* It succeeds on Windows alone. */
#define CUDA_LUID_CALLS(X) X(device_luid, cuDeviceGetLuid, char *, unsigned *, int)

/* Drivers before 12.8 have neither; 13.0 dropped a parameter. */
#define CUDA_BATCH_CALLS(X)                                                                                            \
    X(copy_batch_12, cuMemcpyBatchAsync, gpu_address *, gpu_address *, size_t *, size_t, gpu_copy_attributes *,        \
      size_t *, size_t, size_t *, gpu_stream)                                                                          \
    X(copy_batch_13, cuMemcpyBatchAsync_v2, gpu_address *, gpu_address *, size_t *, size_t, gpu_copy_attributes *,     \
      size_t *, size_t, gpu_stream)

#define HIP_CALLS(X)                                                                                                   \
    X(current_device, hipGetDevice, int *)                                                                             \
    X(use_device, hipSetDevice, int)                                                                                   \
    X(take_last_error, hipGetLastError, void)

/* X(number, CUDA's name): after one of these, all work gives it again. Those that HIP has mean the same there. */
#define GPU_FATAL_RESULTS(X)                                                                                           \
    X(226, CONTAINED)                                                                                                  \
    X(700, ILLEGAL_ADDRESS)                                                                                            \
    X(702, LAUNCH_TIMEOUT)                                                                                             \
    X(710, ASSERT)                                                                                                     \
    X(714, HARDWARE_STACK_ERROR)                                                                                       \
    X(715, ILLEGAL_INSTRUCTION)                                                                                        \
    X(716, MISALIGNED_ADDRESS)                                                                                         \
    X(717, INVALID_ADDRESS_SPACE)                                                                                      \
    X(718, INVALID_PC)                                                                                                 \
    X(719, LAUNCH_FAILED)                                                                                              \
    X(721, TENSOR_MEMORY_LEAK)                                                                                         \
    X(810, MPS_CLIENT_TERMINATED)                                                                                      \
    X(911, EXTERNAL_DEVICE)

/* The same in both interfaces. */
enum {
    GPU_SUCCESS = 0,
    GPU_OUT_OF_MEMORY = 2,
    GPU_NOT_INITIALISED = 3,
    GPU_NO_DEVICE = 100,
    GPU_INVALID_DEVICE = 101,
    GPU_INVALID_HANDLE = 400,
    GPU_NOT_READY = 600,
    GPU_CONTEXT_DESTROYED = 709,
    GPU_CAPTURE_IMPLICIT = 906,

    GPU_STREAM_NON_BLOCKING = 1,
    GPU_EVENT_DISABLE_TIMING = 2,
    GPU_CAPTURE_NONE = 0,
    GPU_CAPTURE_MODE_RELAXED = 2,
};

enum {
    CUDA_STUB_LIBRARY = 34,
    CUDA_DEVICE_UNAVAILABLE = 46,
    CUDA_SYSTEM_NOT_READY = 802,
    CUDA_NOT_FORWARD_COMPATIBLE = 804,

    CUDA_INTEGRATED = 18,
    CUDA_HOST_POINTER_FOR_REGISTERED = 91,
    CUDA_MEMORY_POOLS = 115,
    CUDA_REGISTER_READ_ONLY = 8,
    CUDA_POINTER_MEMORY_TYPE = 2,
    CUDA_POINTER_IS_MANAGED = 8,
    CUDA_POINTER_DEVICE = 9,
    CUDA_POINTER_RANGE_START = 11,
    CUDA_POINTER_RANGE_SIZE = 12,
    CUDA_MEMORY_ON_DEVICE = 2,
    CUDA_SOURCE_IN_STREAM_ORDER = 1,
    CUDA_LINK_INPUT_PTX = 1,

    HIP_INTEGRATED = 16,
    HIP_MEMORY_POOLS = 88,
};

typedef struct cuda_copy_attributes {
    unsigned source_order;
    struct {
        unsigned type;
        int id;
    } source_hint, destination_hint;
    unsigned flags;
} cuda_copy_attributes;
