#include "base/name_table.h"

#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

#include "base/error.h"

typedef struct name_entry {
    const char *name;
    size_t item;
} name_entry;

static const char *name_of(const void *items, size_t item_size, size_t item) {
    return *(const char *const *)((const char *)items + item * item_size);
}

static size_t bucket_of(const name_table *table, const char *name) {
    return XXH3_64bits(name, strlen(name)) % table->buckets;
}

static int compare_entries(const void *left, const void *right) {
    const name_entry *a = left, *b = right;
    const int order = strcmp(a->name, b->name);
    return order ? order : (a->item > b->item) - (a->item < b->item);
}

tl_status name_table_build(name_table *table, const void *items, size_t count, size_t item_size, tl_error *error) {
    *table = (name_table){0};
    if (!count) return TL_OK;
    name_entry *entries = table->entries = calloc(count, sizeof *entries);
    size_t *starts = table->starts = calloc(count + 1, sizeof *starts);
    if (!entries || !starts) return OUT_OF_MEMORY(error);
    table->buckets = count;

    /* A counting sort: each bucket's end is found first, and filling it moves that back to its start. */
    for (size_t i = 0; i < count; i++) starts[bucket_of(table, name_of(items, item_size, i))]++;
    for (size_t bucket = 1; bucket <= count; bucket++) starts[bucket] += starts[bucket - 1];
    for (size_t i = 0; i < count; i++) {
        const char *name = name_of(items, item_size, i);
        entries[--starts[bucket_of(table, name)]] = (name_entry){name, i};
    }
    for (size_t bucket = 0; bucket < count; bucket++) {
        const size_t size = starts[bucket + 1] - starts[bucket];
        if (size > 1) qsort(entries + starts[bucket], size, sizeof *entries, compare_entries);
    }
    return TL_OK;
}

size_t name_table_find(const name_table *table, const char *name) {
    if (!table->buckets) return NO_SUCH_NAME;
    const size_t bucket = bucket_of(table, name);
    size_t found = NO_SUCH_NAME;
    for (size_t low = table->starts[bucket], high = table->starts[bucket + 1]; low < high;) {
        const size_t middle = low + (high - low) / 2;
        const int order = strcmp(name, table->entries[middle].name);
        if (order == 0) found = table->entries[middle].item;
        if (order < 0)
            high = middle;
        else
            low = middle + 1;
    }
    return found;
}

bool name_table_repeat(const name_table *table, size_t *first, size_t *second) {
    for (size_t bucket = 0; bucket < table->buckets; bucket++)
        for (size_t at = table->starts[bucket] + 1; at < table->starts[bucket + 1]; at++) {
            if (strcmp(table->entries[at - 1].name, table->entries[at].name) != 0) continue;
            *first = table->entries[at - 1].item;
            *second = table->entries[at].item;
            return true;
        }
    return false;
}

void name_table_release(name_table *table) {
    free(table->entries);
    free(table->starts);
    *table = (name_table){0};
}
