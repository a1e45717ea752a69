/* First fit. A store's blocks are of similar sizes, and neighbours of similar ages, so few evictions make a gap. */
#include "kv/ram.h"

#include <stdlib.h>

#include "base/arithmetic.h"

enum { ALIGNMENT = 256 };

static void set_gap(kv_ram *self, kv_ram_block *block, uint64_t gap) {
    block->gap = gap;
    if (block == &self->start) return;
    kv_unlink(&block->with_gap);
    if (gap) kv_insert_before(self->start.with_gap.next, &block->with_gap);
}

void kv_ram_init(kv_ram *self, uint64_t capacity) {
    *self = (kv_ram){.start.gap = capacity, .capacity = capacity};
    kv_list_init(&self->start.by_offset);
    kv_list_init(&self->start.with_gap);
    kv_list_init(&self->start.lru);
}

static void leave_lru(kv_ram *self, kv_ram_block *block) {
    if (block->lru.next) self->unused_bytes -= block->size;
    kv_unlink(&block->lru);
}

/* Returns the block whose gap has grown. */
static kv_ram_block *evict(kv_ram *self, kv_ram_block *block) {
    kv_ram_block *before = KV_CONTAINER(block->by_offset.previous, kv_ram_block, by_offset);
    set_gap(self, before, before->gap + block->size + block->gap);
    if (block->published) kv_table_remove(&self->table, &block->node);
    leave_lru(self, block);
    kv_unlink(&block->by_offset);
    kv_unlink(&block->with_gap);
    self->bytes -= block->size;
    storage_release(block->decoded);
    free(block);
    return before;
}

void kv_ram_release(kv_ram *self) {
    for (kv_link *at = self->start.by_offset.next, *next; at != &self->start.by_offset; at = next) {
        next = at->next;
        kv_ram_block *block = KV_CONTAINER(at, kv_ram_block, by_offset);
        storage_release(block->decoded);
        free(block);
    }
    free(self->table.buckets);
}

kv_ram_block *kv_ram_find(const kv_ram *self, const kv_name *name) {
    return kv_table_find(&self->table, name);
}

static kv_ram_block *make_gap(kv_ram *self, uint64_t size) {
    if (size > self->capacity - self->bytes + self->unused_bytes) return NULL;
    kv_ram_block *at = &self->start;
    do {
        if (at->gap >= size) return at;
        at = KV_CONTAINER(at->with_gap.next, kv_ram_block, with_gap);
    } while (at != &self->start);

    for (kv_link *oldest = self->start.lru.next, *next; oldest != &self->start.lru; oldest = next) {
        next = oldest->next;
        at = evict(self, KV_CONTAINER(oldest, kv_ram_block, lru));
        if (at->gap >= size) return at;
    }
    return NULL;
}

kv_ram_block *kv_ram_allocate(kv_ram *self, const kv_name *name, uint64_t layout, uint64_t size) {
    size = round_up(larger(size, 1), ALIGNMENT);
    kv_ram_block *before = make_gap(self, size), *block = before ? malloc(sizeof *block) : NULL;
    if (!block) return NULL;
    *block = (kv_ram_block){
        .node.name = *name, .layout = layout, .offset = before->offset + before->size, .size = size, .users = 1};
    kv_insert_before(before->by_offset.next, &block->by_offset);
    set_gap(self, block, before->gap - size);
    set_gap(self, before, 0);
    self->bytes += size;
    return block;
}

void kv_ram_shrink(kv_ram *self, kv_ram_block *block, uint64_t size) {
    const uint64_t spare = block->size - round_up(size, ALIGNMENT);
    block->size -= spare;
    self->bytes -= spare;
    set_gap(self, block, block->gap + spare);
}

void kv_ram_withdraw(kv_ram *self, kv_ram_block *block) {
    if (block->published) kv_table_remove(&self->table, &block->node);
    block->published = false;
    if (!block->users) evict(self, block);
}

void kv_ram_publish(kv_ram *self, kv_ram_block *block) {
    kv_ram_block *old = kv_ram_find(self, &block->node.name);
    if (old) kv_ram_withdraw(self, old);
    block->published = kv_table_add(&self->table, &block->node);
}

void kv_ram_ref(kv_ram *self, kv_ram_block *block) {
    block->users++;
    leave_lru(self, block);
}

void kv_ram_unref(kv_ram *self, kv_ram_block *block) {
    if (--block->users) return;
    self->unused_bytes += block->size;
    kv_insert_before(&self->start.lru, &block->lru);
    if (!block->published) evict(self, block);
}
