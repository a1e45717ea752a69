/* The engine, as the features built on it see it. */
#pragma once

#include <tensorlift/transfer.h>

#include "engine/extent.h"
#include "engine/pinned.h"
#include "engine/task.h"

/* So many bytes of local files are moved on the caller's thread. From the page cache that takes about 0.1 ms. */
enum { SHORT_PATH_BYTES = 1 << 20 };

/* Fails in a forked child. Every public function that takes one of the engine's handles starts with this. */
tl_status engine_check(const tl_engine *engine, tl_error *error);

/* In a tl_path's reason, this comes before why cached bytes were staged. */
#define NO_ZERO_COPY "no zero-copy: "

/* With every default filled in. */
const tl_engine_options *engine_settings(const tl_engine *engine);
storage *engine_storage(const tl_engine *engine);
tl_engine *transfer_engine(const tl_transfer *transfer);
tl_io transfer_io(const tl_transfer *transfer);

/* Hands the engine a device that a back end built around the caller's own handles. */
void engine_adopt_device(tl_engine *engine, tl_device *device);

/* Frees the space in which GPUs have decoded frames, if the engine is idle. */
void engine_trim_devices(tl_engine *engine);

/* Leaves a new transfer out of the engine's statistics: it only serves another, or measures. */
void transfer_hide(tl_transfer *transfer);

/* Says that a new transfer's bytes will be read again, which makes it worth caching those of a remote mount. */
void transfer_expect_repeat(tl_transfer *transfer);

/* Says that a new transfer's caller waits for each batch at once, so a small one may block it even on a cold disk. */
void transfer_expect_wait(tl_transfer *transfer);

/* Zero-copy takes long ranges only. Where both of these hold, a caller who could cut a file into small batches should
 * add it whole. The second calls storage. */
bool transfer_prefers_zero_copy(tl_transfer *transfer, const tl_device *device);
bool file_suits_zero_copy(storage_file *file);

/* Adds to the warnings in its statistics. */
void transfer_add_warnings(tl_transfer *transfer, const char *const *warnings, size_t count);

/* Adds a batch. It takes the array, which came from malloc, whether or not it succeeds, and holds its own references
 * to the files. */
tl_status transfer_add(tl_transfer *transfer, direction way, extent *extents, size_t count, tl_error *error);

/* Hears that a batch has ended, and that nothing touches its memory any more. `failure` is NULL if all went well. It
 * runs on any thread with the engine locked, so it must be quick and call nothing of the engine's; and a lock that it
 * takes must not be held during any call to the engine. */
typedef void batch_listener(void *context, const tl_error *failure);

/* The same for a batch that fails alone: the transfer goes on, and its waits do not report the failure. Cancelling the
 * transfer still ends every batch. Unless this call fails, `listen` runs exactly once, possibly before it returns. */
tl_status transfer_add_apart(tl_transfer *transfer, direction way, extent *extents, size_t count,
                             batch_listener *listen, void *context, tl_error *error);

/* Waits for every batch, or until `interrupt`, which may be NULL, stops the transfer. */
tl_status transfer_finish(tl_transfer *transfer, const tl_interrupt *interrupt, tl_error *error);
