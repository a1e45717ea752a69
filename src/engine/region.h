/* Where the bytes of a scattered extent lie in memory. Pure arithmetic. */
#pragma once

#include "engine/extent.h"

/* How many bytes it holds, and how far they reach past its offset. False if either is beyond counting. */
bool region_measure(const region *self, uint64_t *bytes, uint64_t *reach);

/* A place among the bytes of a list of regions. */
typedef struct region_cursor {
    const region *at;
    uint64_t position; /* within that region */
} region_cursor;

/* Bytes that follow each other in memory. */
typedef struct region_run {
    void *base;
    uint64_t offset, size;
} region_run;

/* `position` is below the regions' total. */
region_cursor region_seek(const region *first, uint64_t position);

/* Steps over the next run, or over its first `most` bytes. A run never leaves its region, since the next may lie in
 * another allocation. */
region_run region_next(region_cursor *self, uint64_t most);

/* The same, and over as many equal runs as follow at even steps. Returns the first. */
region_run region_next_rows(region_cursor *self, uint64_t most, uint64_t *count, uint64_t *stride);
