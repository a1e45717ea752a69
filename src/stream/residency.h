/* The mechanism of streaming: which blocks are in device slots, and the transfers that put them there from
 * storage or from a copy (copies.h). It knows nothing of the order in which blocks are used: a policy sets the fields
 * that are marked as hints, and says which block to fetch. All of it belongs to the caller's thread. */
#pragma once

#include "base/arena.h"
#include "base/text.h"
#include "engine/pinned.h"
#include "stream/packed.h"
#include "stream/plan.h"

typedef struct stream_block stream_block;
typedef struct stream_model stream_model;
typedef struct stream_table stream_table;
typedef struct part_pool part_pool;

/* Device memory for one block: either that block's own, or one of the slots that streamed blocks share. */
typedef struct stream_slot {
    tl_memory memory; /* its stream is the last reader's */
    uint64_t size;    /* 0 while it has no memory */
    bool read;        /* by that stream, since it was filled */
    stream_block *block;
} stream_slot;

typedef struct block_copy {
    enum { COPY_PLAIN, COPY_PACKED, COPY_ON_DEVICE } form;
    bool ready;
    bool wanted;           /* a hint: RAM should be pinned for it */
    pinned_block *ram;     /* for the first two forms */
    stream_slot on_device; /* for the third */
    tl_transfer *download; /* that is making a plain one */
    block_frames frames;
    storage_file *decoded; /* a view of the second */
} block_copy;

struct stream_block {
    /* Constant. */
    stream_model *model;
    size_t number;
    const char *name;
    tl_target *targets;
    size_t target_count;
    uint64_t stored_bytes;
    stream_table *table; /* if it has parts */

    /* Hints. Times are on residency.clock, and a `next_use` in the past means that none is predicted. */
    plan_item plan;
    uint64_t last_use, next_use;

    stream_slot *slot; /* NULL, `own`, or a shared one */
    stream_slot own;
    tl_transfer *fetch;        /* into the slot; one for each block, so that a wrong prefetch can be cancelled alone */
    struct gpu_work *decoding; /* in its place, for a copy on the device */
    bool unused;               /* since it was fetched */
    bool claimed;              /* the caller may have changed the slot, so it is never copied to RAM */
    bool grown;                /* it was replaced, and takes more than the plan allows for */
    bool partial;              /* it is held, and only some of its parts are in the slot */
    unsigned holds;

    block_copy copy;

    /* Stats. */
    uint64_t uses;
    double waited;
};

static inline bool block_is_fetching(const stream_block *block) {
    return block->fetch || block->decoding;
}

struct stream_model {
    stream_model *next;
    arena memory;
    const char *name;
    tl_checkpoint *checkpoint;
    stream_block *blocks;
    size_t count;
    uint64_t bytes, stored_bytes;
    plan_needs needs;
    uint64_t cyclic_bytes; /* a hint: of the blocks that are not routed */
    part_pool *pools;
    bool active; /* a hint: the plan includes it, so other models' blocks are evicted first */

    enum { COMPRESSION_OFF, COMPRESSION_ON, COMPRESSION_REFUSED } compression; /* the second is a hint */
    uint64_t measured_bytes, packed_bytes; /* of the blocks whose frames have been measured */
};

typedef struct residency {
    /* Constant. */
    tl_device *device;
    tl_io io;
    tl_slot_allocator allocator;
    bool unified; /* the device's memory is the host's RAM */

    /* Hints. */
    tl_budget budget;
    const char *budget_name; /* the argument that sets the device's budget, for advice */
    uint64_t scratch;        /* the part of the device's budget that the caller allocates */
    uint64_t codec_scratch;  /* and the part in which frames are decoded */
    uint64_t streamed_bytes; /* what is fetched at every step */
    uint64_t reread_bytes;   /* what comes from storage at every step */
    uint64_t clock;          /* counts the uses of blocks */

    stream_model *models;
    tl_budget used;
    plan_slots slot_plan;
    stream_slot slots[MAX_SLOTS + MAX_TABLE_SLOTS]; /* the last are for routed tables */

    /* Blocks to evict, in order: one scan serves many evictions. It has room for every block. */
    struct victim {
        stream_block *block;
        int cost;
    } * victims;
    size_t victim_count, victim_capacity, next_victim;

    /* Every copy to or from a cached part is ordered on one stream. */
    void *parts_stream;
    bool parts_queued; /* since that stream was last waited for */
    tl_routed_report routed;

    /* A failed allocation sets these, for the policy to act on. */
    bool replan;
    uint64_t oom_limit;   /* the device budget that was in use then, or 0 */
    tl_error alloc_error; /* the driver's reason, if it gave one */

    uint64_t bytes_from_ram, bytes_from_storage, bytes_unused;
    uint64_t misses; /* blocks that were demanded, not prefetched */
    text_list warnings;
} residency;

/* Iterates over every block of every model.
 * NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared here */
#define EACH_BLOCK(name, owner)                                                                                        \
    for (stream_block *name = block_after(owner, NULL); (name); (name) = block_after(owner, name))
/* NOLINTEND(bugprone-macro-parentheses) */
stream_block *block_after(const residency *self, stream_block *block);

/* Both give a block a slot and start to fill it. A prefetch evicts nothing that is needed sooner, and may do nothing.
 */
void residency_prefetch(residency *self, stream_block *block);
tl_status residency_demand(residency *self, stream_block *block, tl_error *error);
tl_status residency_assign(residency *self, stream_block *block, tl_error *error); /* a slot, left unfilled */
void residency_end_fetch(residency *self, stream_block *block, tl_status status); /* as the block is about to be used */

/* Before a hold: a slot from a larger budget may leave no room for the blocks within this one. */
void residency_leave_large_slot(residency *self, stream_block *block);

void residency_evict(residency *self, stream_block *block);          /* from the device; cancels its fetch */
bool residency_reserve_victims(residency *self, size_t block_count); /* whenever blocks come or go */
void residency_set_slots(residency *self, plan_slots plan);
void residency_trim_device(residency *self, uint64_t keep);
void slot_retire(stream_slot *slot); /* a shared slot becomes its block's own, and so is never refilled */
bool residency_claim(residency *self, stream_block *block); /* a held one, if it is to stay on the device */
void residency_replace(residency *self, stream_block *block, tl_memory memory, uint64_t size); /* a claimed one */

/* Device memory within the budget, for which only what is not in the plan is evicted. */
bool residency_allocate(residency *self, stream_slot *slot, uint64_t size);
void residency_free(residency *self, stream_slot *slot);
