/* What lies behind this process's addresses. Only Linux tells; elsewhere, and on any failure, nothing is known. */
#pragma once

#include "os/file.h"

/* OS_NO_FILE if the page table cannot be read, or cannot be trusted. It is closed as a file. */
os_file os_page_table_open(void);

/* True if no page of the range is the process's own. In a file's mapping, it then holds what the file holds. */
bool os_pages_unwritten(os_file page_table, const void *memory, uint64_t size);

typedef struct os_mapped_range {
    uintptr_t start, end;
    uint64_t offset, device, inode;
    char *path; /* it may name another file by now */
} os_mapped_range;

/* The readable mappings of files that overlap a range of addresses, in order. Free each path, and the array. */
os_mapped_range *os_mapped_ranges(uintptr_t start, uintptr_t end, size_t *count);
