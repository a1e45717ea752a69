/* The memory in which parts of tables are cached: slabs of equal cells, on the device and in pinned RAM. A model's
 * tables share a pool if their parts have one size. routed.h decides which part is in which cell. */
#pragma once

#include "stream/residency.h"
#include "stream/routed.h"

typedef enum cache_level { IN_DEVICE, IN_RAM, CACHE_LEVELS } cache_level;

typedef struct slab {
    stream_slot on_device;
    pinned_block *ram;
} slab;

struct part_pool {
    /* Constant. */
    part_pool *next;
    stream_model *model;
    bool is_lookup, has_single_parts;
    bool is_nested; /* a table is used while another block is held */
    uint64_t cell_bytes, bytes, largest_table;
    uint32_t part_count, slab_cells;
    size_t table_count;
    stream_block *last_table;

    /* Hints. */
    bool routed;
    size_t max_slabs[CACHE_LEVELS];

    uint64_t whole_uses, sparse_uses;
    part_cache caches[CACHE_LEVELS];
    slab *slabs;
    size_t slab_count[CACHE_LEVELS]; /* the last in RAM may not be pinned yet, and then have no cells */
    stream_block *fetching;          /* heads a list of the tables whose fetch may be reading cells */
    const stream_block *latest_whole;
    bool backwards; /* whole tables are being used from last to first, as for gradients */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared here */
#define EACH_POOL(name, owner) for (part_pool *name = pool_after(owner, NULL); (name); (name) = pool_after(owner, name))
/* NOLINTEND(bugprone-macro-parentheses) */
part_pool *pool_after(const residency *self, const part_pool *pool);

/* Finds or makes the model's pool for such a table. NULL if out of memory. */
part_pool *pool_for(stream_model *model, uint64_t cell_bytes, size_t parts, bool is_lookup);
bool pool_allocate(part_pool *pool); /* once all of its tables have been counted */

/* Whether its tables are used by parts, as far as their uses so far tell. */
bool pool_is_sparse(const part_pool *pool);

/* Also if the budget is too small for slots that other blocks share: the layer around a table could take its slot. */
bool pool_prefers_routing(const residency *self, const part_pool *pool);

/* Shares a budget among the routed pools. Those of idle models keep their slabs until the memory is needed. */
void pools_set_budget(residency *self, tl_budget budget);

void pool_pin(residency *self, part_pool *pool); /* in the background, as far as its share allows */

/* Whether a cell is free, after taking another slab if need be. */
bool pool_has_room(residency *self, part_pool *pool, cache_level level);

/* A cell's slab, and its offset there. */
const slab *pool_cell(const part_pool *pool, uint32_t cell, uint64_t *offset);

/* Each must precede any copy on a stream that touches a cell. The first orders it after those before it, and the
 * second, for a cell that is overwritten, ends the engine's reading of cells. */
tl_status pools_follow_stream(residency *self, void *stream, tl_error *error);
void pool_cancel_fetches(residency *self, part_pool *pool);

tl_status pools_finish_copies(residency *self, tl_error *error);

bool pools_free_slab(residency *self, cache_level level, bool even_planned);
void pool_empty(residency *self, part_pool *pool);
uint64_t pools_pinned_bytes(const residency *self);
