/* A file that takes the writes of an original, in any order and on any thread, and stores a .tlpack in a temp file. */
#pragma once

#include <tensorlift/dtype.h>

#include "storage/storage.h"

/* Where a tensor lies in the original. */
typedef struct pack_tensor {
    uint64_t offset, size;
    tl_dtype dtype;
} pack_tensor;

typedef struct pack_plan {
    uint64_t size;        /* of the original */
    pack_tensor *tensors; /* they may overlap; pack_open sorts them */
    size_t tensor_count;
    const void *head; /* the original's first bytes, which are then not to be written */
    size_t head_size;

    /* For frames that wait for an earlier one. Beyond it they wait in the temp file, which costs a read and a write. */
    uint64_t max_held;
    storage_file *shares_with; /* an earlier such file whose limit is this one's too, or NULL */
} pack_plan;

/* Retains `temp`, whose size does not matter. Does no I/O. Each byte must be written once. */
tl_status pack_open(storage_file *temp, const pack_plan *plan, storage_file **file, tl_error *error);

/* After the last write: completes the temp file, and gives it its final size. Can block. */
tl_status pack_finish(storage_file *file, cancel_token *cancel, tl_error *error);
