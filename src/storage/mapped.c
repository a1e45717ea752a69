#include "storage/mapped.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "os/memory_map.h"
#include "storage/file.h"

/* One fault maps this much, so a smaller copy has nothing to gain. */
static const uint64_t MIN_BYTES = 64 * KIB;

typedef struct search {
    storage *store;
    mapped_files *opened;
    const os_mapped_range *opened_for[MAX_MAPPED_FILES];
    os_mapped_range *ranges;
    size_t range_count;
} search;

static bool is_mapped_file(const os_stat *facts, const os_mapped_range *range) {
    return facts->type == OS_REGULAR && facts->device == range->device && facts->inode == range->inode;
}

/* Only on a local file system do a mapping and a later open share their pages for certain. An overlay may have copied
 * the file up since. The first check keeps a device from being opened. */
static storage_file *open_mapped(storage *store, const os_mapped_range *range) {
    os_stat facts;
    storage_file *file;
    tl_error ignored;
    if (os_path_stat(range->path, &facts) || !is_mapped_file(&facts, range)) return NULL;
    if (file_backend.open(store, range->path, NULL, &file, &ignored) != TL_OK) return NULL;
    const mounted_file *found = (mounted_file *)file;
    if (is_mapped_file(&found->opened, range) && !volume_is_remote(file->kind) && !found->mount.layered) return file;
    storage_release(file);
    return NULL;
}

static storage_file *file_of(search *self, const os_mapped_range *range) {
    mapped_files *opened = self->opened;
    for (size_t i = 0; i < opened->count; i++)
        if (self->opened_for[i]->device == range->device && self->opened_for[i]->inode == range->inode)
            return opened->files[i];
    if (opened->count == MAX_MAPPED_FILES) return NULL;
    self->opened_for[opened->count] = range;
    return opened->files[opened->count++] = open_mapped(self->store, range);
}

static int compare_address(const void *address, const void *item) {
    const os_mapped_range *range = item;
    return (uintptr_t)address < range->start ? -1 : (uintptr_t)address >= range->end;
}

static file_place place_of(search *self, const tl_copy *copy) {
    const uintptr_t start = (uintptr_t)copy->host;
    const os_mapped_range *range = bsearch(copy->host, self->ranges, self->range_count, sizeof *range, compare_address);
    if (!range || copy->bytes > range->end - start) return (file_place){0};
    const file_place place = {file_of(self, range), range->offset + (start - range->start)};
    return place.file && place.offset + copy->bytes <= place.file->size ? place : (file_place){0};
}

/* Marks the copies that may be files' with an offset of 1, and gives the addresses that they span. */
static void mark_unwritten(const tl_copy *copies, size_t count, file_place *places, uintptr_t *start, uintptr_t *end) {
    const os_file table = os_page_table_open();
    for (size_t i = 0; table != OS_NO_FILE && i < count; i++) {
        if (copies[i].bytes < MIN_BYTES || !os_pages_unwritten(table, copies[i].host, copies[i].bytes)) continue;
        places[i].offset = 1;
        *start = smaller(*start, (uintptr_t)copies[i].host);
        *end = larger(*end, (uintptr_t)copies[i].host + copies[i].bytes);
    }
    os_file_close(table);
}

void storage_find_mapped(storage *store, const tl_copy *copies, size_t count, mapped_files *opened,
                         file_place *places) {
    uintptr_t start = UINTPTR_MAX, end = 0;
    mark_unwritten(copies, count, places, &start, &end);
    if (!end) return;
    search self = {.store = store, .opened = opened};
    self.ranges = os_mapped_ranges(start, end, &self.range_count);
    for (size_t i = 0; self.range_count && i < count; i++)
        if (places[i].offset) places[i] = place_of(&self, &copies[i]);
    for (size_t i = 0; i < self.range_count; i++) free(self.ranges[i].path);
    free(self.ranges);
}
