#include "os/mapping.h"

#include <errno.h>
#include <sys/mman.h>

#include "base/arithmetic.h"
#include "os/system.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

/* Populating gives an error where an access would raise SIGBUS. */
int os_file_map(os_file file, uint64_t offset, size_t size, os_mapping *mapping) {
    const size_t lead = offset % os_page_size(), length = round_up(lead + size, os_page_size());
    void *pages = mmap(NULL, length, PROT_READ, MAP_SHARED, file, (off_t)(offset - lead));
    if (pages == MAP_FAILED) return errno;
    madvise(pages, length, MADV_DONTFORK);
    madvise(pages, length, MADV_HUGEPAGE);
    if (madvise(pages, length, MADV_POPULATE_READ) != 0) {
        const int cause = errno;
        munmap(pages, length);
        return cause;
    }
    *mapping = (os_mapping){pages, length, lead};
    return 0;
}

void os_file_unmap(const os_mapping *mapping) {
    if (mapping->pages) munmap(mapping->pages, mapping->size);
}
