/* How large the budgets are, and where each block stays within them. Pure functions. */
#pragma once

#include <tensorlift/stream.h>

enum { MAX_SLOTS = 16, MAX_TABLE_SLOTS = 8, MAX_DEPTH = 16 };

typedef struct plan_item {
    uint64_t bytes, scratch;
    uint64_t packed_bytes; /* if it may be compressed; else 0 */
    uint32_t depth;        /* below MAX_DEPTH */
    bool rare;             /* it gets only the memory that the others leave */
    bool was_resident;

    /* The result. */
    tl_tier tier;
    bool packed; /* its copy, in RAM or on the device */
} plan_item;

typedef struct plan_needs {
    uint64_t scratch;    /* of the budget, what the caller allocates */
    uint64_t min_budget; /* the smallest budget that works, `scratch` included */
    uint64_t largest[MAX_DEPTH];
    uint32_t deepest;
} plan_needs;

plan_needs plan_measure(const plan_item *items, size_t count);

/* The largest slot that a block at that depth may be held in, if the blocks within it are to fit in `vram` too. That
 * leaves out the scratch. */
uint64_t plan_max_slot(const plan_needs *needs, uint32_t depth, uint64_t vram);

/* The slots that the streamed blocks share, largest first. */
typedef struct plan_slots {
    uint64_t sizes[MAX_SLOTS];
    size_t count;
    uint64_t table_size; /* routed tables have slots of their own */
    size_t table_count;
} plan_slots;

/* Sets each item's tier. The items come in the order of their use, and `budget.vram` is at least their `min_budget`.
 * Decoding takes the GPU's time, so only as much is compressed as brings a pass's transfers down to `hidden_bytes`. */
plan_slots plan_tiers(plan_item *items, size_t count, tl_budget budget, uint64_t hidden_bytes);

/* The same for items beside routed tables, which need `tables.scratch` and a slot of `tables.slot_bytes`. The items
 * come first, and *budget is left with what the tables' caches may take. */
typedef struct plan_tables {
    uint64_t slot_bytes, scratch;
} plan_tables;

plan_slots plan_beside_tables(plan_item *items, size_t count, plan_tables tables, tl_budget *budget,
                              uint64_t hidden_bytes);

/* The default budgets. `available` is the free memory plus what the streamer holds.
 *
 * On a device, `measured` says that `available` is the lowest of a whole pass, and so leaves out the activations. */
uint64_t plan_default_vram(uint64_t available, uint64_t total, bool measured);
uint64_t plan_default_ram(uint64_t available, uint64_t total);

/* Whether a default has moved far enough to be worth a new plan. */
bool plan_is_outdated(uint64_t budget, uint64_t wanted, uint64_t total);
