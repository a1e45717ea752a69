/* The RAM cache: an LRU of blocks in one buffer. It deals in offsets, and never touches the memory. */
#pragma once

#include "kv/list.h"
#include "kv/table.h"

typedef struct kv_ram_block {
    kv_node node;
    uint64_t layout, dtypes;
    uint64_t offset, size;
    storage_file *decoded; /* NULL; or its layers, if it holds frames. Released with the block */
    uint64_t gap;          /* free bytes after it */
    unsigned users;
    bool published; /* complete, so it can be found */
    kv_link by_offset, with_gap, lru;
} kv_ram_block;

/* It points into itself, so it must not move. */
typedef struct kv_ram {
    kv_ram_block start; /* an empty block, the head of the three lists */
    kv_table table;
    uint64_t capacity;
    uint64_t bytes, unused_bytes;
} kv_ram;

void kv_ram_init(kv_ram *self, uint64_t capacity);
void kv_ram_release(kv_ram *self);

kv_ram_block *kv_ram_find(const kv_ram *self, const kv_name *name);

/* Evicts unused blocks as needed. The new block has one user, and cannot be found until it is published. NULL if it
 * does not fit. */
kv_ram_block *kv_ram_allocate(kv_ram *self, const kv_name *name, uint64_t layout, uint64_t size);
void kv_ram_publish(kv_ram *self, kv_ram_block *block);

void kv_ram_withdraw(kv_ram *self, kv_ram_block *block); /* it can no longer be found */

/* Keeps only the first `size` bytes of a block that has a user. */
void kv_ram_shrink(kv_ram *self, kv_ram_block *block, uint64_t size);

/* A block is not evicted while it has a user. */
void kv_ram_ref(kv_ram *self, kv_ram_block *block);
void kv_ram_unref(kv_ram *self, kv_ram_block *block);
