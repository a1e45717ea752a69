/* Separate ranges of host memory as one read-only file, which holds them end to end. */
#pragma once

#include "storage/storage.h"

/* The file starts empty, and has room for `capacity` ranges. */
tl_status storage_open_ranges(size_t capacity, storage_file **file, tl_error *error);

/* Appends a range, before the file is first read. What lies between two ranges is never touched. */
void storage_append_range(storage_file *file, const void *bytes, uint64_t size);
