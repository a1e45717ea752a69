/* Our declarations of the CUDA driver's interface, against NVIDIA's. */
#include "c/device/declarations.h"

#if __has_include(<cuda.h>)
#include <cuda.h>
#endif

#if CUDA_VERSION >= 13000
#include <cudaTypedefs.h>

typedef CUresult gpu_result;
typedef CUdevice_attribute gpu_attribute;
typedef CUpointer_attribute gpu_pointer_attribute;
typedef CUstreamCaptureStatus gpu_capture_status;
typedef CUstreamCaptureMode gpu_capture_mode;
typedef CUdeviceptr gpu_address;
typedef CUcontext gpu_context;
typedef CUstream gpu_stream;
typedef CUevent gpu_event;
typedef CUlinkState gpu_link;
typedef CUjit_option gpu_link_option;
typedef CUjitInputType gpu_link_input;
typedef CUmodule gpu_module;
typedef CUfunction gpu_function;
typedef const void *gpu_source;
typedef CUuuid gpu_uuid;
typedef CUmemcpyAttributes gpu_copy_attributes;

static void test_functions_match_the_header(void **state) {
    (void)state;
#define SHARED(field, symbol, hip, ...)                                                                                \
    ASSERT_DECLARED(field, symbol, __VA_ARGS__) assert_string_equal(#symbol, SPELLED(symbol));
    GPU_SHARED_CALLS(SHARED)
    CUDA_CALLS(ASSERT_DECLARED)
    CUDA_CALLS(ASSERT_NEWEST)
    CUDA_KERNEL_CALLS(ASSERT_DECLARED)
    CUDA_KERNEL_CALLS(ASSERT_NEWEST)
    CUDA_LUID_CALLS(ASSERT_DECLARED)
#undef cuMemcpyBatchAsync
#define cuMemcpyBatchAsync (*(PFN_cuMemcpyBatchAsync_v12080)NULL)
    CUDA_BATCH_CALLS(ASSERT_DECLARED)
}

static void test_constants_match_the_header(void **state) {
    (void)state;
    assert_int_equal(GPU_SUCCESS, CUDA_SUCCESS);
    assert_int_equal(GPU_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
    assert_int_equal(GPU_NOT_INITIALISED, CUDA_ERROR_NOT_INITIALIZED);
    assert_int_equal(GPU_NO_DEVICE, CUDA_ERROR_NO_DEVICE);
    assert_int_equal(GPU_INVALID_DEVICE, CUDA_ERROR_INVALID_DEVICE);
    assert_int_equal(GPU_NOT_READY, CUDA_ERROR_NOT_READY);
    assert_int_equal(GPU_CAPTURE_IMPLICIT, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    assert_int_equal(GPU_INVALID_HANDLE, CUDA_ERROR_INVALID_HANDLE);
    assert_int_equal(GPU_CONTEXT_DESTROYED, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    assert_int_equal(CUDA_DEVICE_UNAVAILABLE, CUDA_ERROR_DEVICE_UNAVAILABLE);
    assert_int_equal(CUDA_SYSTEM_NOT_READY, CUDA_ERROR_SYSTEM_NOT_READY);
    assert_int_equal(CUDA_NOT_FORWARD_COMPATIBLE, CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE);
#define ASSERT_NUMBER(number, name) assert_int_equal(number, CUDA_ERROR_##name);
    GPU_FATAL_RESULTS(ASSERT_NUMBER)
    assert_int_equal(GPU_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
    assert_int_equal(GPU_EVENT_DISABLE_TIMING, CU_EVENT_DISABLE_TIMING);
    assert_int_equal(GPU_CAPTURE_NONE, CU_STREAM_CAPTURE_STATUS_NONE);
    assert_int_equal(GPU_CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);
    assert_int_equal(CUDA_LINK_INPUT_PTX, CU_JIT_INPUT_PTX);
    assert_int_equal(CUDA_STUB_LIBRARY, CUDA_ERROR_STUB_LIBRARY);
    assert_int_equal(CUDA_INTEGRATED, CU_DEVICE_ATTRIBUTE_INTEGRATED);
    assert_int_equal(CUDA_HOST_POINTER_FOR_REGISTERED, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
    assert_int_equal(CUDA_REGISTER_READ_ONLY, CU_MEMHOSTREGISTER_READ_ONLY);
    assert_int_equal(CUDA_MEMORY_POOLS, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
    assert_int_equal(CUDA_POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    assert_int_equal(CUDA_POINTER_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_MANAGED);
    assert_int_equal(CUDA_POINTER_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    assert_int_equal(CUDA_POINTER_RANGE_START, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
    assert_int_equal(CUDA_POINTER_RANGE_SIZE, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
    assert_int_equal(CUDA_MEMORY_ON_DEVICE, CU_MEMORYTYPE_DEVICE);
    assert_int_equal(CUDA_SOURCE_IN_STREAM_ORDER, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);

    assert_int_equal(sizeof(CUdeviceptr), sizeof(void *));
    assert_int_equal(sizeof(CUuuid), 16);
    assert_int_equal(sizeof(cuda_copy_attributes), sizeof(CUmemcpyAttributes));
    assert_int_equal(offsetof(cuda_copy_attributes, source_order), offsetof(CUmemcpyAttributes, srcAccessOrder));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_functions_match_the_header),
        cmocka_unit_test(test_constants_match_the_header),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#else

static void test_declarations_match_the_header(void **state) {
    (void)state;
    skip_because("no cuda.h of version 13 or later is installed");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_declarations_match_the_header)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#endif
