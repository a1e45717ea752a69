/* Frames on their way to or from a CUDA device, which decodes or encodes them in a small scratch space. This work has
 * streams of its own, so a kernel that waits behind the program's holds up no plain copy. Any thread may call these. */
#pragma once

#include "codec/codec.h"
#include "codec/rows.h"
#include "device/device.h"

/* Of the device's memory, from first use until the device closes, or gpu_codec_trim. */
enum { GPU_CODEC_SCRATCH = 64 << 20 };

/* gpu_kernels_wait, and then the scratch space. An error means that the CPU must do the work. */
tl_status gpu_codec_wait(tl_device *device, const codec_ops *codec, codec_direction direction, double seconds,
                         tl_error *error);

/* The same for gpu_codec_start_rows. With 0 seconds, it starts loading all that is needed. */
tl_status gpu_codec_wait_rows(tl_device *device, const codec_ops *codec, codec_direction direction, double seconds,
                              tl_error *error);

/* Frees the scratch space, unless it is in use or a streamer or KV store has asked for it, as those count on it.
 * Freeing waits for the program's kernels, so it is also kept while the default stream is busy. */
void gpu_codec_trim(tl_device *device);

typedef struct gpu_work gpu_work;

/* Each job's `stored` lies in `stored`, which is pinned or on the device, and none lies before an earlier job's. There
 * is at least one, and the array is free on return. On failure nothing is running.
 *
 * To encode, each `stored_size` is what the frame is known to take, and the frames are adjacent. With no buffer they
 * are only measured. */
tl_status gpu_codec_start(tl_device *device, const codec_ops *codec, codec_direction direction,
                          const device_buffer *stored, const codec_job *jobs, size_t count, gpu_work **work,
                          tl_error *error);

/* Jobs that fit these limits, by their bounds, are encoded in one launch. Their sizes then need not be known: each
 * `stored_size` may be the bound, and the frames arrive without gaps all the same. */
enum { GPU_CODEC_LAUNCH_BYTES = 4 << 20, GPU_CODEC_LAUNCH_JOBS = 128 };

/* The same where a job's `decoded` may be NULL. Its bytes are then the next of `rows`, whose `packed` is ignored. */
tl_status gpu_codec_start_rows(tl_device *device, const codec_ops *codec, codec_direction direction,
                               const device_buffer *stored, const codec_job *jobs, size_t count, const codec_rows *rows,
                               gpu_work **work, tl_error *error);

/* Decodes within the device, in order with the work on a stream of the caller's. */
tl_status gpu_decode_on_stream(tl_device *device, const codec_ops *codec, const codec_job *jobs, size_t count,
                               void *stream, gpu_work **work, tl_error *error);

bool gpu_codec_is_done(gpu_work *work);

/* These wait, and free the work. A damaged frame is TL_ERROR_FORMAT, with its job's seed and no message. */
tl_status gpu_decode_finish(gpu_work *work, uint64_t *damaged_seed, tl_error *error);
tl_status gpu_encode_finish(gpu_work *work, uint32_t *sizes, tl_error *error);
