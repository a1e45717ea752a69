#include <malloc.h>

#include "base/arithmetic.h"
#include "os/system.h"
#include "os/windows/win32.h"

size_t os_page_size(void) {
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    return system.dwPageSize;
}

void *os_aligned_allocate(size_t alignment, size_t size) {
    return _aligned_malloc(size, alignment);
}

void os_aligned_free(void *memory) {
    _aligned_free(memory);
}

tl_status os_pages_allocate(size_t size, bool for_dma, void **pages, tl_error *error) {
    volatile char *start = *pages = VirtualAlloc(NULL, larger(size, 1), MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!start)
        return FAIL(error, TL_ERROR_MEMORY,
                    "cannot allocate %s of host memory. Close other programs, or enlarge the paging file.",
                    tl_size_format(size).text);
    for (size_t at = 0, page = os_page_size(); for_dma && at < size; at += page) start[at] = 0;
    return TL_OK;
}

void os_pages_free(void *pages, size_t size) {
    (void)size;
    if (pages) VirtualFree(pages, 0, MEM_RELEASE);
}

/* Large pages take a privilege that users lack, and nothing faults in a range at once. */
void os_pages_prefer_huge(void *memory, size_t size) {
    (void)memory, (void)size;
}

void os_pages_will_fill(void *memory, size_t size) {
    (void)memory, (void)size;
}
