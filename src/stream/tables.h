/* Moves the parts of routed tables: into a slot from the caches (pools.h) or storage, and from there into the caches.
 *
 * Cached parts are copied on the caller's stream, so the CPU goes on queueing kernels meanwhile. Decoding is bound by
 * that queueing, and waiting for the engine would add each layer's time on PCIe to it. */
#pragma once

#include "stream/pools.h"

struct stream_table {
    part_pool *pool;
    size_t parts;
    uint32_t first_part; /* in the pool */
    const size_t *target_parts;

    /* Target numbers. Those that serve every part end at `ends[0]`, and those of part N at `ends[N + 1]`. */
    size_t *order, *ends;
    bool has_own_targets; /* else `ends` has only that one entry */

    stream_block *before, *after; /* in the pool */
    stream_block *next_fetching;
    bool is_fetching;
};

typedef struct part_list {
    const size_t *numbers; /* NULL for 0, 1, 2... */
    size_t count;
    const tl_interrupt *interrupt;
} part_list;

tl_status table_create(stream_block *block, const tl_block *given, tl_error *error); /* after its targets */
tl_status table_check_parts(const stream_block *block, const part_list *parts, tl_error *error);

/* By parts. The first adds a hold if it succeeds. */
tl_status table_hold_parts(residency *self, stream_block *block, const part_list *parts, void *stream, tl_error *error);
tl_status table_read_parts(residency *self, stream_block *block, const part_list *parts, tl_memory into,
                           tl_error *error);
tl_status table_complete(residency *self, stream_block *block, tl_error *error); /* a partial one, for any stream */

/* Whole, as for a long prompt. That evicts no cached part. */
tl_status table_demand(residency *self, stream_block *block, tl_error *error);
tl_status table_start_fetch(residency *self, stream_block *block, tl_priority priority, tl_error *error);
void table_fill_free_cells(residency *self, stream_block *block);
void table_prefetch_after(residency *self, const stream_block *block);
