/* Finds the files behind host memory that is an unwritten mapping of them.
 *
 * Reading such a file is twice as fast as faulting its pages in, and spares the 40 ms a GB that unmapping them takes.
 */
#pragma once

#include <tensorlift/device.h>

#include "storage/storage.h"

enum { MAX_MAPPED_FILES = 16 };

typedef struct mapped_files {
    storage_file *files[MAX_MAPPED_FILES]; /* NULL for one that cannot be used. The caller releases them */
    size_t count;
} mapped_files;

typedef struct file_place {
    storage_file *file;
    uint64_t offset;
} file_place;

/* Sets the place of each copy whose bytes a local file provably holds. `opened` and `places` start zeroed. */
void storage_find_mapped(storage *store, const tl_copy *copies, size_t count, mapped_files *opened, file_place *places);
