/* /proc/self/pagemap and /proc/self/maps. */
#include "os/memory_map.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "os/system.h"

static const uint64_t PRESENT = 1ULL << 63, SWAPPED = 1ULL << 62, FILE_PAGE = 1ULL << 61;

static bool read_entries(os_file table, uint64_t page, size_t count, uint64_t *entries) {
    size_t done;
    const size_t size = count * sizeof *entries;
    return !os_file_read(table, entries, size, page * sizeof *entries, &done) && done == size;
}

static bool is_own(uint64_t entry) {
    return (entry & SWAPPED) || (entry & (PRESENT | FILE_PAGE)) == PRESENT;
}

/* A sandbox that answered with zeros would hide every write, so it must first show one: this stack's. */
os_file os_page_table_open(void) {
    os_file table;
    uint64_t entry = 0;
    if (os_file_open("/proc/self/pagemap", &table)) return OS_NO_FILE;
    if (read_entries(table, (uintptr_t)&entry / os_page_size(), 1, &entry) && is_own(entry)) return table;
    os_file_close(table);
    return OS_NO_FILE;
}

bool os_pages_unwritten(os_file page_table, const void *memory, uint64_t size) {
    uint64_t entries[1024];
    const uint64_t end = ((uintptr_t)memory + size - 1) / os_page_size() + 1;
    for (uint64_t page = (uintptr_t)memory / os_page_size(); page < end; page += COUNT_OF(entries)) {
        const size_t count = smaller(end - page, COUNT_OF(entries));
        if (!read_entries(page_table, page, count, entries)) return false;
        for (size_t i = 0; i < count; i++)
            if (is_own(entries[i])) return false;
    }
    return true;
}

/* A line reads "START-END PERMISSIONS OFFSET MAJOR:MINOR INODE PATH". False unless it is a readable file's. */
static bool parse_line(char *line, os_mapped_range *range) {
    range->start = strtoull(line, &line, 16);
    range->end = strtoull(line + 1, &line, 16);
    if (!text_starts_with(line, " r") || !(line = strchr(line + 1, ' '))) return false;
    range->offset = strtoull(line, &line, 16);
    const unsigned major = (unsigned)strtoul(line, &line, 16);
    if (*line != ':') return false;
    const unsigned minor = (unsigned)strtoul(line + 1, &line, 16);
    range->device = makedev(major, minor);
    range->inode = strtoull(line, &line, 10);
    range->path = line + strspn(line, " ");
    line[strcspn(line, "\n")] = '\0';
    return range->inode && range->path[0] == '/';
}

/* New mappings have low addresses, so this stops before the lines of most libraries. */
os_mapped_range *os_mapped_ranges(uintptr_t start, uintptr_t end, size_t *count) {
    *count = 0;
    FILE *table = fopen("/proc/self/maps", "re");
    if (!table) return NULL;
    os_mapped_range *ranges = NULL, next = {0};
    char *line = NULL;
    size_t capacity = 0, line_capacity = 0;
    while (next.end < end && getline(&line, &line_capacity, table) > 0) {
        if (!parse_line(line, &next) || next.end <= start || next.start >= end) continue;
        if (!ARRAY_RESERVE(ranges, capacity, *count + 1) || !(next.path = text_copy(next.path))) break;
        ranges[(*count)++] = next;
    }
    free(line);
    (void)fclose(table);
    return ranges;
}
