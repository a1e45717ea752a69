/* First fit. A store's blocks have few sizes, so dropping one nearly always leaves a gap for the next. */
#include "kv/ram.h"

#include <stdlib.h>

#include "base/arithmetic.h"

enum { ALIGNMENT = 256 };

static void set_gap(kv_ram *self, kv_ram_block *block, uint64_t gap) {
    block->gap = gap;
    if (block == &self->start) return;
    kv_unlink(&block->with_gap);
    if (gap) kv_link_before(self->start.with_gap.after, &block->with_gap);
}

void kv_ram_init(kv_ram *self, uint64_t capacity) {
    *self = (kv_ram){.start.gap = capacity, .capacity = capacity};
    kv_list_init(&self->start.by_offset);
    kv_list_init(&self->start.with_gap);
    kv_list_init(&self->start.idle);
}

static void leave_idle(kv_ram *self, kv_ram_block *block) {
    if (block->idle.after) self->idle_bytes -= block->size;
    kv_unlink(&block->idle);
}

/* Returns the block whose gap has grown. */
static kv_ram_block *drop(kv_ram *self, kv_ram_block *block) {
    kv_ram_block *before = KV_OWNER(block->by_offset.before, kv_ram_block, by_offset);
    set_gap(self, before, before->gap + block->size + block->gap);
    if (block->listed) kv_table_remove(&self->table, &block->node);
    leave_idle(self, block);
    kv_unlink(&block->by_offset);
    kv_unlink(&block->with_gap);
    self->bytes -= block->size;
    free(block);
    return before;
}

void kv_ram_release(kv_ram *self) {
    for (kv_link *next = self->start.by_offset.after, *after; next != &self->start.by_offset; next = after) {
        after = next->after;
        free(KV_OWNER(next, kv_ram_block, by_offset));
    }
    free(self->table.buckets);
}

kv_ram_block *kv_ram_find(const kv_ram *self, const kv_name *name) {
    return kv_table_find(&self->table, name);
}

static kv_ram_block *make_gap(kv_ram *self, uint64_t size) {
    if (size > self->capacity - self->bytes + self->idle_bytes) return NULL;
    kv_ram_block *next = &self->start;
    do {
        if (next->gap >= size) return next;
        next = KV_OWNER(next->with_gap.after, kv_ram_block, with_gap);
    } while (next != &self->start);

    for (kv_link *oldest = self->start.idle.after, *after; oldest != &self->start.idle; oldest = after) {
        after = oldest->after;
        next = drop(self, KV_OWNER(oldest, kv_ram_block, idle));
        if (next->gap >= size) return next;
    }
    return NULL;
}

kv_ram_block *kv_ram_claim(kv_ram *self, const kv_name *name, uint64_t layout, uint64_t size) {
    size = round_up(larger(size, 1), ALIGNMENT);
    kv_ram_block *before = make_gap(self, size), *block = before ? malloc(sizeof *block) : NULL;
    if (!block) return NULL;
    *block = (kv_ram_block){
        .node.name = *name, .layout = layout, .offset = before->offset + before->size, .size = size, .users = 1};
    kv_link_before(before->by_offset.after, &block->by_offset);
    set_gap(self, block, before->gap - size);
    set_gap(self, before, 0);
    self->bytes += size;
    return block;
}

void kv_ram_list(kv_ram *self, kv_ram_block *block) {
    kv_ram_block *old = kv_ram_find(self, &block->node.name);
    if (old) {
        kv_table_remove(&self->table, &old->node);
        old->listed = false;
        if (!old->users) drop(self, old);
    }
    block->listed = kv_table_add(&self->table, &block->node);
}

void kv_ram_use(kv_ram *self, kv_ram_block *block) {
    block->users++;
    leave_idle(self, block);
}

void kv_ram_let_go(kv_ram *self, kv_ram_block *block) {
    if (--block->users) return;
    self->idle_bytes += block->size;
    kv_link_before(&self->start.idle, &block->idle);
    if (!block->listed) drop(self, block);
}
