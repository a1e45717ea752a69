/* Frames on their way to or from a CUDA device, which decodes or encodes them in a small scratch space. This work has
 * streams of its own, so a kernel that waits behind the program's holds up no plain copy. Any thread may call these. */
#pragma once

#include "codec/codec.h"
#include "device/device.h"

/* Of the device's memory, from first use until the device closes. */
enum { GPU_CODEC_SCRATCH = 64 << 20 };

/* gpu_kernels_wait, and then the scratch space. An error means that the CPU must do the work. */
tl_status gpu_codec_wait(tl_device *device, const codec_ops *codec, codec_direction direction, double seconds,
                         tl_error *error);

typedef struct gpu_work gpu_work;

/* Each job's `stored` lies in `stored`, which is pinned or on the device, and none lies before an earlier job's. There
 * is at least one, and the array is free on return. On failure nothing is running.
 *
 * To encode, each `stored_size` is what the frame is known to take, and the frames are adjacent. With no buffer they
 * are only measured. */
tl_status gpu_codec_start(tl_device *device, const codec_ops *codec, codec_direction direction,
                          const device_buffer *stored, const codec_job *jobs, size_t count, gpu_work **work,
                          tl_error *error);

bool gpu_codec_is_done(gpu_work *work);

/* These wait, and free the work. A damaged frame is TL_ERROR_FORMAT, with its job's seed and no message. */
tl_status gpu_decode_finish(gpu_work *work, uint64_t *damaged_seed, tl_error *error);
tl_status gpu_encode_finish(gpu_work *work, uint32_t *sizes, tl_error *error);
