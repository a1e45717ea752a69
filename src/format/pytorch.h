/* Between pytorch.c, which finds a checkpoint's pickle and storages, and pytorch_tensors.c, which reads that pickle. */
#pragma once

#include "base/name_table.h"
#include "format/pickle.h"

/* Where each storage lies in the file, by its key. */
typedef struct storage_table {
    archive_member *items;
    size_t count;
    name_table by_key;
} storage_table;

/* What a persistent ID says of a storage. */
typedef struct storage_reference {
    pickle_label key;
    tl_dtype dtype;
    uint64_t bytes;
    uint64_t view_offset, view_bytes; /* the part that is meant: all, except in files of PyTorch 0.3 and older */
} storage_reference;

/* Whether the value is a persistent ID that refers to a storage. */
bool pytorch_is_storage(const pickle *graph, pickle_id value);
tl_status pytorch_read_storage(const pickle *graph, pickle_id value, storage_reference *out, tl_error *error);

/* Adds every tensor under `root` by its dotted name, and the scalars at the top as metadata. */
tl_status pytorch_flatten(pickle *graph, pickle_id root, const storage_table *storages, const file_start *start,
                          header *out, tl_error *error);

#define SAVE_AGAIN "If you trust it, load it with PyTorch, and save "
