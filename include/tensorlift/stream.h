/* Runs models larger than a device's memory: their weights arrive from the checkpoint just ahead of their use.
 *
 * One thread at a time may call a streamer, and its callbacks run inside those calls. */
#ifndef TENSORLIFT_STREAM_H
#define TENSORLIFT_STREAM_H

#include <tensorlift/checkpoint.h>
#include <tensorlift/engine.h>

typedef struct tl_streamer tl_streamer;

/* A budget left zero follows the memory that is free, from step to step. Where the device's memory is the host's RAM
 * there is one budget: `vram`, else `ram`. */
typedef struct tl_budget {
    uint64_t vram; /* for weights on the device */
    uint64_t ram;  /* for pinned copies of the others */
} tl_budget;

/* The caller's allocator. Without `allocate`, memory comes from tl_memory_allocate. */
typedef struct tl_slot_allocator {
    /* Sets `base`, `offset` and `stream`; false if there is no room. */
    bool (*allocate)(void *context, uint64_t bytes, tl_memory *memory);

    /* No copy touches the memory any more, though work on `memory.stream` may still read it. */
    void (*release)(void *context, tl_memory memory);

    /* Optional: how much more it could allocate, where that is not what the driver says. */
    uint64_t (*room)(void *context);
    void *context;
} tl_slot_allocator;

typedef struct tl_streamer_options {
    size_t size;
    tl_budget budget;
    tl_io io;
    tl_slot_allocator allocator;
} tl_streamer_options;

TL_API tl_status tl_streamer_create(tl_device *device, const tl_streamer_options *options, tl_streamer **streamer,
                                    tl_error *error);

/* Releases every slot, the held ones too. Accepts NULL. */
TL_API void tl_streamer_destroy(tl_streamer *streamer);

/* In tl_block.target_parts: the first axis is cut evenly among the parts; or every part needs the whole target. */
#define TL_PARTS_CUT SIZE_MAX
#define TL_PARTS_SHARED (SIZE_MAX - 1)

/* Weights that are used together. */
typedef struct tl_block {
    const char *name;
    const tl_target *targets; /* of `memory`, only `offset` counts: the result's place in the block's slot */
    size_t target_count;
    uint64_t scratch; /* what the caller allocates while it holds the block, such as dequantised weights */
    uint32_t depth;   /* how many other blocks are held around it */

    /* A table has parts of equal size, of which a call needs few: experts, or an embedding's rows. An expert that is a
     * block of its own is a table of 1 part. Tables that do not fit are cached part by part, after the other blocks. */
    size_t parts;
    const size_t *target_parts; /* each target's part; NULL cuts them all */
    bool is_lookup;             /* it is read with tl_streamer_read_parts, and so needs no slot */
} tl_block;

/* Adds a model, with its blocks in the likely order of their use, and reads nothing yet. The blocks are copied, and
 * take the numbers from *first on. The checkpoint must stay open until the model is removed. If the budget cannot
 * work, the error gives the least that would. */
TL_API tl_status tl_streamer_add(tl_streamer *streamer, const char *name, tl_checkpoint *checkpoint,
                                 const tl_block *blocks, size_t count, size_t *first, tl_error *error);

/* Removes the model that `block` belongs to, none of whose blocks may be held. Their numbers are not used again. */
TL_API tl_status tl_streamer_remove(tl_streamer *streamer, size_t block, tl_error *error);

/* Starts the transfers that a use of `block` would, and returns at once. */
TL_API tl_status tl_streamer_prefetch(tl_streamer *streamer, size_t block, tl_error *error);

/* Waits up to `seconds` (0 polls; TL_FOREVER) until a block is on the device, for any stream to read, and holds it
 * there. After TL_PENDING or an error it is not held, and the call may be repeated. Blocks may come in any order, and
 * several may be held at once. Their memory must not be written, unless it is claimed. */
TL_API tl_status tl_streamer_acquire(tl_streamer *streamer, size_t block, double seconds, tl_memory *memory,
                                     tl_error *error);

/* Holds a table, as tl_streamer_acquire does, but only the given parts, which ascend, are sure to be in the slot: the
 * rest is garbage. Only work on `stream` may read them, since cached parts are copied in its order. The call waits for
 * storage alone. If most parts are needed, acquire the table whole: the next tables then arrive ahead of their use. */
TL_API tl_status tl_streamer_acquire_parts(tl_streamer *streamer, size_t block, const size_t *parts, size_t count,
                                           void *stream, const tl_interrupt *interrupt, tl_memory *memory,
                                           tl_error *error);

/* The same into the caller's memory and on its stream, one part after another. Nothing is held. */
TL_API tl_status tl_streamer_read_parts(tl_streamer *streamer, size_t block, const size_t *parts, size_t count,
                                        tl_memory into, const tl_interrupt *interrupt, tl_error *error);

/* Ends one hold. The slot is refilled only after the work that is now on `stream` has finished; with `retire` never,
 * since the caller still points into it: it goes back to the allocator when the block leaves it. The stream
 * must last as long as the streamer. */
TL_API tl_status tl_streamer_release(tl_streamer *streamer, size_t block, void *stream, bool retire, tl_error *error);

/* Asks to change a held block's memory, as in merging a LoRA, which is allowed if the plan keeps the block on the
 * device. The change lasts until the block is evicted: its memory then goes back to the allocator, and its next use
 * gets the stored bytes. */
TL_API tl_status tl_streamer_claim(tl_streamer *streamer, size_t block, bool *claimed, tl_error *error);

/* Moves a claimed block that is held once to other memory from the allocator, such as a dequantised copy, which must be
 * complete. The old memory goes back at once. The new counts in the budget, and goes first if the plan needs room. */
TL_API tl_status tl_streamer_replace(tl_streamer *streamer, size_t block, tl_memory memory, uint64_t bytes,
                                     tl_error *error);

/* Takes a block that is not held off the device. */
TL_API tl_status tl_streamer_evict(tl_streamer *streamer, size_t block, tl_error *error);

/* Changes the budgets, and gives back at once what exceeds them. */
TL_API tl_status tl_streamer_resize(tl_streamer *streamer, tl_budget budget, tl_error *error);

/* Gives back memory that is not held, idle models' first, until no more than `keep` is left; here 0 means nothing. The
 * budgets stay, so the next step fills them again. */
TL_API tl_status tl_streamer_trim(tl_streamer *streamer, tl_budget keep, tl_error *error);

typedef enum tl_tier {
    TL_TIER_STORAGE = 0,
    TL_TIER_RAM = 1,
    TL_TIER_DEVICE = 2,
    TL_TIER_COMPRESSED = 3, /* on the device, and decoded for each use */
    TL_TIER_ROUTED = 4,     /* a table, whose parts are cached one by one */
} tl_tier;

/* Where the plan keeps a block. A table that stays on the device needs no list of parts. */
TL_API tl_status tl_streamer_tier(tl_streamer *streamer, size_t block, tl_tier *tier, tl_error *error);

/* What tl_streamer_acquire_parts was asked for, by where it was found. */
typedef struct tl_routed_report {
    uint64_t from_device, from_ram, from_storage; /* parts */
    uint64_t bytes;                               /* of those from RAM or storage */
    uint64_t passes;                              /* through the tables, such as one for each token */
} tl_routed_report;

typedef struct tl_block_report {
    size_t number;
    const char *model, *name;
    uint64_t bytes;
    tl_tier planned, current; /* where it stays between its uses */
    uint64_t uses;
    double waited_seconds;
} tl_block_report;

typedef struct tl_streamer_report {
    tl_budget budget; /* with the defaults worked out; 0 means nothing */
    tl_budget used;
    uint64_t least_vram; /* that would work */
    const tl_block_report *const *blocks;
    size_t block_count;
    uint64_t bytes_from_ram, bytes_from_storage;
    uint64_t bytes_unused; /* of those, prefetched and never used */
    uint64_t surprises;    /* uses of a block that had not been prefetched */
    double seconds;        /* from the first use to the latest */
    double waited_seconds; /* of those, with the device idle waiting for a block */
    const char *const *warnings;
    size_t warning_count;
    const char *text; /* the plan and where the time went, for people; safe to print on a terminal */
    tl_routed_report routed;
} tl_streamer_report;

/* The plan, and where the time went. Release the report with tl_free. */
TL_API tl_status tl_streamer_stats(tl_streamer *streamer, tl_streamer_report **report, tl_error *error);

#endif
