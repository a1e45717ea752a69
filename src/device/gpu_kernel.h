/* The codecs' kernels on a device. Any thread may call these, with any device; only CUDA's can run kernels.
 *
 * Each file of codec/kernels/ is a module, loaded when first wanted, since the driver compiles it on a machine that has
 * not seen it. Loading also waits for the program's running kernels. For those on any but the default stream, the
 * driver holds up other threads' copies meanwhile: so prepare early, while the GPU is idle. */
#pragma once

#include "codec/codec.h"
#include "device/device.h"

/* Starts loading a codec's kernel on a thread of its own, unless that has been done. Never blocks. */
void gpu_kernels_prepare(tl_device *device, const codec_ops *codec, codec_direction direction);

/* Prepares, and waits for at most `seconds`, which may be 0 or INFINITY. TL_PENDING while it loads. An error says why
 * the CPU must do that work for this device. It is final, unless memory was short. */
tl_status gpu_kernels_wait(tl_device *device, const codec_ops *codec, codec_direction direction, double seconds,
                           tl_error *error);

/* Queues a batch on a stream of the device, once gpu_kernels_wait has given TL_OK. The struct is free on
 * return; what it points to, when the stream has passed it, and that holds after a failure too. Without
 * `batches_registered` (gpu.h), pinned memory must be the driver's own allocation, not registered pages. */
tl_status gpu_kernels_launch(tl_device *device, void *stream, const codec_ops *codec, codec_direction direction,
                             const codec_batch *batch, tl_error *error);

/* The same for any kernel, by its name. It takes one `argument`, and runs `blocks` of KERNEL_THREADS. */
tl_status gpu_kernel_wait(tl_device *device, const char *name, double seconds, tl_error *error);
tl_status gpu_kernel_launch(tl_device *device, void *stream, const char *name, uint32_t blocks, const void *argument,
                            tl_error *error);

/* No module loads after this. It waits for at most `seconds` until none is in the driver. */
void gpu_kernels_stop(tl_device *device, double seconds);
