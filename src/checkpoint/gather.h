/* Presents strided tensors to the engine as a file in which each is packed, so that each is one plain extent. */
#pragma once

#include "checkpoint/slice.h"
#include "storage/storage.h"

/* A file of no tensors yet. It keeps a reference to `source`. */
tl_status gather_open(storage_file *source, storage_file **file, tl_error *error);

/* Appends the slice of a tensor that starts at `offset` in the source, and says where it lies `at` in the file. Call it
 * only before the file is read. */
tl_status gather_add(storage_file *file, uint64_t offset, const slice_layout *layout, uint64_t *at, tl_error *error);
