#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "os/system.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum { HUGE_PAGE = 2 << 20 };

size_t os_page_size(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

tl_status os_pages_allocate(size_t size, bool for_dma, void **pages, tl_error *error) {
    /* A huge page must be aligned, so map more than is needed and give back both ends. */
    const size_t page = os_page_size(), kept = round_up(larger(size, 1), page),
                 slack = size >= HUGE_PAGE ? HUGE_PAGE : 0;
    char *mapped = mmap(NULL, kept + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return FAIL(error, TL_ERROR_MEMORY, "cannot allocate %s of host memory: %s", tl_size_format(size).text,
                    strerror(errno));
    const size_t lead = slack ? round_up((uintptr_t)mapped, HUGE_PAGE) - (uintptr_t)mapped : 0;
    char *start = mapped + lead;
    if (lead) munmap(mapped, lead);
    if (slack > lead) munmap(start + kept, slack - lead);

    madvise(start, kept, MADV_HUGEPAGE);
    madvise(start, kept, MADV_DONTFORK);
    if (for_dma && madvise(start, kept, MADV_POPULATE_WRITE) != 0)
        for (size_t at = 0; at < kept; at += page) start[at] = 0;
    *pages = start;
    return TL_OK;
}

void os_pages_free(void *pages, size_t size) {
    if (pages) munmap(pages, larger(size, 1));
}

/* Applies to the units that lie wholly inside the range. */
static void advise_inside(char *memory, size_t size, size_t unit, int advice) {
    const size_t lead = round_up((uintptr_t)memory, unit) - (uintptr_t)memory;
    if (size >= lead + unit) madvise(memory + lead, round_down(size - lead, unit), advice);
}

void os_pages_prefer_huge(void *memory, size_t size) {
    advise_inside(memory, size, HUGE_PAGE, MADV_HUGEPAGE);
}

void os_pages_will_fill(void *memory, size_t size) {
    advise_inside(memory, size, os_page_size(), MADV_POPULATE_WRITE);
}
