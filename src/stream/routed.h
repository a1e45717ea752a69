/* The policy for parts that a router chooses, such as experts: which of them a cache of equal cells keeps. Pure, and
 * constant in time for each use.
 *
 * A new part joins the recent ones. When it is the oldest of those, it competes with the oldest of the frequent ones,
 * by a count of uses that decays and outlives eviction. LRU alone would forget a popular expert after one quiet spell,
 * and would never hit if a token used more experts than there are cells. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/arena.h"

#define NO_CELL UINT32_MAX
enum { MAX_CACHED_PARTS = 1 << 30 };

typedef struct part_cache {
    struct cached_part *parts;
    struct cache_cell *cells;
    uint32_t cell_count, recent_count;
    uint32_t now; /* counts uses, and wraps */
} part_cache;

/* It starts with no cells. False if out of memory. */
bool part_cache_init(part_cache *self, uint32_t part_count, arena *memory);

/* Adds or removes cells at the end. There are never more than parts. */
void part_cache_resize(part_cache *self, uint32_t cell_count);

uint32_t part_cache_find(const part_cache *self, uint32_t part); /* its cell, or NO_CELL */
bool part_cache_is_full(const part_cache *self);

/* Counts a use, whether or not the part has a cell. */
void part_cache_use(part_cache *self, uint32_t part);

/* Gives a cell to a part that has none: a free one, or else another part's. */
void part_cache_admit(part_cache *self, uint32_t part);
void part_cache_forget(part_cache *self, uint32_t part);
