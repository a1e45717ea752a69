/* What is in the page cache. */
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "os/file.h"
#include "os/system.h"

#ifndef SYS_cachestat
#define SYS_cachestat 451
#endif

/* cachestat is exact and cheap. It refuses those who could not write the file, and sees nothing through overlayfs. */
static double count_pages(os_file file, uint64_t offset, uint64_t size) {
    const uint64_t page = os_page_size(), range[2] = {offset, size};
    uint64_t counts[5]; /* the first is the cached pages */
    if (syscall(SYS_cachestat, file, range, counts, 0) != 0) return -1;
    return (double)(counts[0] * page) / (double)(round_up(offset + size, page) - round_down(offset, page));
}

/* mincore needs a mapping; this one allows no access, so a file that shrinks cannot hurt. */
static double map_pages(os_file file, uint64_t offset, uint64_t size) {
    const uint64_t page = os_page_size(), start = round_down(offset, page), end = round_up(offset + size, page);
    uint64_t cached = 0;
    unsigned char resident[4096];
    for (uint64_t at = start; at < end; at += sizeof resident * page) {
        const size_t length = smaller(end - at, sizeof resident * page);
        void *view = mmap(NULL, length, PROT_NONE, MAP_SHARED, file, (off_t)at);
        if (view == MAP_FAILED) return -1;
        const int result = mincore(view, length, resident);
        munmap(view, length);
        if (result != 0) return -1;
        for (size_t i = 0; i < length / page; i++) cached += resident[i] & 1U;
    }
    return (double)(cached * page) / (double)(end - start);
}

/* A read that refuses to wait samples one page. overlayfs, tmpfs and FUSE lack it. */
static double peek_pages(os_file file, uint64_t offset, uint64_t size) {
    const uint64_t samples = clamped(size / (16 * MIB), 2, 64);
    uint64_t cached = 0;
    for (uint64_t i = 0; i < samples; i++) {
        char byte;
        const struct iovec into = {&byte, 1};
        const ssize_t got = preadv2(file, &into, 1, (off_t)(offset + size / (2 * samples) * (2 * i + 1)), RWF_NOWAIT);
        if (got < 0 && errno != EAGAIN) return -1;
        cached += got >= 0;
    }
    return (double)cached / (double)samples;
}

os_cache_probe os_cache_probe_for(os_file file, const os_mount *mount) {
    if (!mount->layered && count_pages(file, 0, 1) >= 0) return OS_PROBE_COUNT;
    if (mount->kind != OS_MOUNT_DISK) return OS_PROBE_NONE; /* the other two ways may ask the server */

    /* To those who could not write the file, mincore says that every page is resident, even one past its end. */
    os_file_facts facts = {0};
    if (!os_file_facts_of(file, &facts) && map_pages(file, facts.size + GIB, 1) == 0) return OS_PROBE_MAP;
    return peek_pages(file, 0, 1) >= 0 ? OS_PROBE_PEEK : OS_PROBE_NONE;
}

double os_file_cached(os_file file, os_cache_probe probe, uint64_t offset, uint64_t size) {
    if (!size) return 1;
    switch (probe) {
    case OS_PROBE_COUNT: return count_pages(file, offset, size);
    case OS_PROBE_MAP: return map_pages(file, offset, size);
    case OS_PROBE_PEEK: return peek_pages(file, offset, size);
    default: return -1;
    }
}

void os_file_drop_cached(os_file file, uint64_t offset, uint64_t size) {
    posix_fadvise(file, (off_t)offset, (off_t)size, POSIX_FADV_DONTNEED);
}

void os_file_expect_sequence(os_file file) {
    posix_fadvise(file, 0, 0, POSIX_FADV_SEQUENTIAL);
}
