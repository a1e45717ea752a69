/* Mappings of a file for a driver or the kernel. The CPU never reads through one: a file that shrinks would kill the
 * process. */
#pragma once

#include "os/file.h"

typedef struct os_mapping {
    void *pages; /* NULL for none */
    size_t size;
    size_t lead; /* from `pages` to the first byte that was asked for */
} os_mapping;

/* Maps a range read-only, and reads what is not cached: into huge folios, where the file system has them. A forked
 * child does not get it. Returns 0 or an errno value, which is ENOSYS on any system but Linux. */
int os_file_map(os_file file, uint64_t offset, size_t size, os_mapping *mapping);
void os_file_unmap(const os_mapping *mapping);
