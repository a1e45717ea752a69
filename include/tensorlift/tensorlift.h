/* Tensorlift moves tensors between storage and GPUs. This header includes the whole interface but vulkan.h.
 *
 * Conventions
 * - A function that can fail returns a tl_status and, unless that is TL_OK, fills the caller's tl_error, which may be
 *   NULL. Its other outputs are then unset.
 * - An options struct starts with its own size, and a zero field means the default. NULL means all defaults.
 *   Write `tl_engine_options options = {.size = sizeof options, .threads = 4};`.
 * - In a later release any struct may gain fields at its end, where zero means the old behaviour, and an enum may gain
 *   values. So zero a struct before filling it, and rebuild your program with each minor release.
 * - What `describe` returns lasts as long as its handle. What `stats` returns is a snapshot: release it with tl_free.
 * - Text is UTF-8. Every function may be called from any thread, except on a handle that is being destroyed. */
#ifndef TENSORLIFT_TENSORLIFT_H
#define TENSORLIFT_TENSORLIFT_H

#include <tensorlift/base.h>
#include <tensorlift/cache.h>
#include <tensorlift/checkpoint.h>
#include <tensorlift/convert.h>
#include <tensorlift/dequantize.h>
#include <tensorlift/device.h>
#include <tensorlift/doctor.h>
#include <tensorlift/dtype.h>
#include <tensorlift/engine.h>
#include <tensorlift/kv.h>
#include <tensorlift/launch.h>
#include <tensorlift/measure.h>
#include <tensorlift/reader.h>
#include <tensorlift/save.h>
#include <tensorlift/stream.h>
#include <tensorlift/transfer.h>
#include <tensorlift/verify.h>

#endif
