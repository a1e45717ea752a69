/* The pool of pinned RAM: host memory that a device reaches by DMA, shown as a file whose `memory` is its address.
 * Extents between such a file and its device are zero-copy, unless they are inspected. If the driver refuses to pin
 * the memory it works all the same, and those transfers warn. */
#pragma once

#include "device/device.h"
#include "storage/storage.h"

/* Takes about 0.2 ms a MiB, and freeing can wait for the device. Call storage_release before the engine ends. */
tl_status pinned_allocate(tl_device *device, uint64_t size, storage_file **file, tl_error *error);

/* The same in the background, in order, on the device's NUMA node. */
typedef struct pinned_block {
    struct pinned_block *next;
    tl_device *device;
    uint64_t size;
    storage_file *_Atomic file; /* NULL until it is ready */
    bool pinning;               /* under the engine's lock */
    atomic_bool failed;
    tl_error failure;
} pinned_block;

pinned_block *pinned_request(tl_device *device, uint64_t size); /* NULL when memory runs out */
void pinned_wait(pinned_block *block);                          /* until it is ready, or has failed */
void pinned_release(pinned_block *block);                       /* ready or not */
