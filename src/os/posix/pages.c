#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "os/posix/variant.h"
#include "os/system.h"

size_t os_page_size(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

void *os_aligned_allocate(size_t alignment, size_t size) {
    return aligned_alloc(alignment, size);
}

void os_aligned_free(void *memory) {
    free(memory);
}

tl_status os_pages_allocate(size_t size, bool for_dma, void **pages, tl_error *error) {
    /* A huge page must be aligned, so map more than is needed and give back both ends. */
    const size_t page = os_page_size(), kept = round_up(larger(size, 1), page), huge = variant_huge_page();
    const size_t slack = size >= huge ? huge : 0;
    char *mapped = mmap(NULL, kept + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return FAIL(error, TL_ERROR_MEMORY, "cannot allocate %s of host memory: %s", tl_size_format(size).text,
                    strerror(errno));
    const size_t lead = slack ? round_up((uintptr_t)mapped, slack) - (uintptr_t)mapped : 0;
    char *start = mapped + lead;
    if (lead) munmap(mapped, lead);
    if (slack > lead) munmap(start + kept, slack - lead);

    if (!variant_prepare_pages(start, kept, for_dma) && for_dma)
        for (size_t at = 0; at < kept; at += page) start[at] = 0;
    *pages = start;
    return TL_OK;
}

void os_pages_free(void *pages, size_t size) {
    if (pages) munmap(pages, larger(size, 1));
}
