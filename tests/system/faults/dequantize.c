/* Dequantising: the right values, or an error. */
#include <string.h>

#include "device/device.h"
#include "system/faults/inject.h"
#include "system/faults/model.h"

/* Enough for two threads on the CPU. */
enum { ROWS = 1024, COLUMNS = 1024, VALUES = ROWS * COLUMNS, SCALE_AT = VALUES, OUT_AT = SCALE_AT + 16 };
enum { BYTES = OUT_AT + 4 * VALUES };

static tl_status expand(tl_memory memory, tl_error *error) {
    const int8_t *values = (const int8_t *)model_bytes(OLD);
    uint8_t *bytes = view_of(memory, BYTES);
    memcpy(bytes, values, VALUES);
    memcpy(bytes + SCALE_AT, &(float){2}, sizeof(float));
    memset(bytes + OUT_AT, 0xFF, BYTES - OUT_AT);
    const tl_quantized weight = {.size = sizeof weight,
                                 .scheme = TL_SCHEME_SCALED,
                                 .rows = ROWS,
                                 .columns = COLUMNS,
                                 .values = {memory.base, VALUES, TL_DTYPE_I8},
                                 .scales = {(uint8_t *)memory.base + SCALE_AT, sizeof(float), TL_DTYPE_F32}};
    memory.offset = OUT_AT;
    const tl_status status = tl_dequantize(&weight, TL_DTYPE_F32, memory, TL_FOREVER, error);
    if (status == TL_ERROR_UNSUPPORTED && inject_struck(NULL)) return TL_OK; /* the caller then does without kernels */
    TRY(status);
    const device_ops *ops = memory.device->ops;
    if (ops->stream_wait && ops->stream_wait(memory.device, NULL, NULL) != TL_OK)
        TRY(ops->stream_wait(memory.device, NULL, error));
    const float *found = (const float *)(bytes + OUT_AT);
    for (size_t i = 0; i < VALUES; i++) require((int)found[i] == 2 * values[i], "wrong values");
    return TL_OK;
}

static tl_status dequantize(const run *self, tl_error *error) {
    tl_memory memory;
    TRY(tl_memory_allocate(self->device, BYTES, &memory, error));
    const tl_status status = expand(memory, error);
    tl_memory_free(memory);
    return status;
}

const scenario dequantize_scenarios[] = {
    {"dequantize/cpu", "cpu", .full = true, .reaches = "pthread_create", .attempt = dequantize},
    {"dequantize/gpu", "cuda:0", .full = true, .reaches = "cuLaunchKernel", .attempt = dequantize},
    {0},
};
