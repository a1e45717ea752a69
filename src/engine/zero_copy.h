/* DMA from the page cache. A request maps a window of its file and registers it with the driver, so that no CPU core
 * copies the bytes. Unregistering waits for all of the GPU's work, our own copies included, so windows are held and
 * then released together.
 *
 * The other CPU cores go on staging, but each of their calls waits for a registration. Queueing their uploads for the
 * next window gained nothing measurable: they slow the registering thread by as much as they carry. */
#pragma once

#include "engine/scheduler.h"
#include "engine/zero_copy_policy.h"

/* Registering one holds up every thread's kernel launches for about 1.4 ms. Smaller ones cost more for each byte. */
enum { WINDOW_BYTES = 64 << 20 };

typedef struct window {
    struct window *next;
    tl_transfer *transfer;
    os_mapping mapping;
    device_buffer *buffer;
} window;

typedef struct window_pool {
    window *held;
    uint64_t held_bytes;
    unsigned running; /* requests */
    bool releasing;
    bool awaited; /* a transfer has nothing left but held windows */

    zero_copy_trial trial;
    double seconds_releasing; /* in all */
    double last_copy_ended;
    os_mutex registering; /* without the engine's lock. It starts each window's copy before the next is registered */
} window_pool;

/* Whether the settings and the device, which may be NULL, allow it at all. */
bool zero_copy_is_allowed(const tl_transfer *transfer, const tl_device *device);

/* Whether the part's next request should be a window, and can start now. */
bool window_ready(const tl_engine *engine, const part *next);

/* Releases the held windows if no more can follow at once. Unlocks meanwhile. */
bool windows_release(tl_engine *engine);

/* These are called without the lock. */
struct move;

/* Moves the request's whole range. TL_ERROR_UNSUPPORTED leaves it to the staged path. */
tl_status move_window(struct move *self, tl_error *error);

/* Tells the policy of a cached chunk that was staged. Returns why it was not part of a window, or "". */
const char *window_observe_staged(const struct move *self, double cpu_seconds);
