#include "stream/routed.h"

#include <math.h>

/* The first entries of `cells` are the heads of circular lists, newest first. */
enum { FREE, RECENT, FREQUENT, LISTS };

/* The share of the cells that go by recency alone, and the uses for each cell after which a count has halved. With
 * less recency or a longer memory, routing that drifts misses more often than under LRU: see bench/experts.py. */
static const double RECENT_SHARE = 0.5;
enum { HALF_LIFE = 2 };

typedef struct cached_part {
    uint32_t entry; /* in `cells`; 0 for none */
    uint32_t used_at;
    float count; /* as it was then */
} cached_part;

typedef struct cache_cell {
    uint32_t newer, older, list, part;
} cache_cell;

static void unlink_cell(part_cache *self, uint32_t entry) {
    const cache_cell *cell = &self->cells[entry];
    self->cells[cell->newer].older = cell->older;
    self->cells[cell->older].newer = cell->newer;
    self->recent_count -= cell->list == RECENT;
}

static void link_cell(part_cache *self, uint32_t entry, uint32_t list) {
    cache_cell *cell = &self->cells[entry], *head = &self->cells[list];
    *cell = (cache_cell){.newer = list, .older = head->older, .list = list, .part = cell->part};
    self->cells[head->older].newer = entry;
    head->older = entry;
    self->recent_count += list == RECENT;
}

static void move_cell(part_cache *self, uint32_t entry, uint32_t list) {
    unlink_cell(self, entry);
    link_cell(self, entry, list);
}

/* The list's head, if it is empty. */
static uint32_t oldest(const part_cache *self, uint32_t list) {
    return self->cells[list].newer;
}

bool part_cache_init(part_cache *self, uint32_t part_count, arena *memory) {
    *self = (part_cache){.parts = arena_allocate(memory, part_count, sizeof *self->parts),
                         .cells = arena_allocate(memory, (size_t)part_count + LISTS, sizeof *self->cells)};
    if (!self->parts || !self->cells) return false;
    for (uint32_t list = 0; list < LISTS; list++) self->cells[list] = (cache_cell){.newer = list, .older = list};
    return true;
}

void part_cache_resize(part_cache *self, uint32_t cell_count) {
    while (self->cell_count < cell_count) link_cell(self, LISTS + self->cell_count++, FREE);
    while (self->cell_count > cell_count) {
        const uint32_t entry = LISTS + --self->cell_count;
        if (self->cells[entry].list != FREE) self->parts[self->cells[entry].part].entry = 0;
        unlink_cell(self, entry);
    }
}

uint32_t part_cache_find(const part_cache *self, uint32_t part) {
    return self->parts[part].entry ? self->parts[part].entry - LISTS : NO_CELL;
}

bool part_cache_is_full(const part_cache *self) {
    return oldest(self, FREE) == FREE;
}

static float count_now(const part_cache *self, uint32_t part) {
    const float age = (float)(self->now - self->parts[part].used_at);
    return self->parts[part].count * exp2f(-age / (float)(HALF_LIFE * (self->cell_count + 1)));
}

void part_cache_use(part_cache *self, uint32_t part) {
    cached_part *used = &self->parts[part];
    self->now++;
    used->count = count_now(self, part) + 1;
    used->used_at = self->now;
    if (used->entry) move_cell(self, used->entry, self->cells[used->entry].list);
}

void part_cache_forget(part_cache *self, uint32_t part) {
    if (self->parts[part].entry) move_cell(self, self->parts[part].entry, FREE);
    self->parts[part].entry = 0;
}

static void evict(part_cache *self) {
    uint32_t winner = oldest(self, FREQUENT), loser = oldest(self, RECENT);
    if (loser == RECENT ||
        (winner != FREQUENT && count_now(self, self->cells[loser].part) > count_now(self, self->cells[winner].part))) {
        winner = loser;
        loser = oldest(self, FREQUENT);
    }
    if (winner >= LISTS) move_cell(self, winner, FREQUENT);
    part_cache_forget(self, self->cells[loser].part);
}

void part_cache_admit(part_cache *self, uint32_t part) {
    if (!self->cell_count) return;
    if (part_cache_is_full(self)) evict(self);
    const uint32_t entry = self->parts[part].entry = oldest(self, FREE);
    self->cells[entry].part = part;
    move_cell(self, entry, RECENT);
    if (self->recent_count > RECENT_SHARE * self->cell_count) move_cell(self, oldest(self, RECENT), FREQUENT);
}
