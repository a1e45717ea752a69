#include "base/arena.h"

#include <stdlib.h>
#include <string.h>

#include <tensorlift/base.h>

#include "base/arithmetic.h"

/* Blocks double, since clearing a large one costs more than most arenas' whole use. */
enum { FIRST_BLOCK_BYTES = 2 << 10, BLOCK_BYTES = 64 << 10, ALIGNMENT = 8 };

typedef struct arena_block {
    struct arena_block *next;
    size_t used, size;
    _Alignas(ALIGNMENT) char bytes[];
} arena_block;

void *arena_allocate(arena *self, size_t count, size_t item_size) {
    uint64_t size;
    if (!checked_multiply(count, item_size, &size) || size > SIZE_MAX / 2) return NULL;
    size = round_up(size, ALIGNMENT);

    arena_block *block = self->blocks;
    if (!block || block->size - block->used < size) {
        /* A large item gets a block to itself, behind the one that small items are filling. */
        const bool alone = size > BLOCK_BYTES / 4;
        arena_block **link = alone && block ? &block->next : &self->blocks;
        const size_t bytes =
            alone ? size : larger(size, block ? smaller(2 * block->size, BLOCK_BYTES) : FIRST_BLOCK_BYTES);
        block = calloc(1, sizeof *block + bytes);
        if (!block) return NULL;
        block->size = bytes;
        block->next = *link;
        *link = block;
    }
    block->used += size;
    return block->bytes + block->used - size;
}

char *arena_text(arena *self, const char *text, size_t size) {
    char *copy = arena_allocate(self, size + 1, 1);
    if (copy && size) memcpy(copy, text, size);
    return copy;
}

void arena_release(arena *self) {
    while (self->blocks) {
        arena_block *block = self->blocks;
        self->blocks = block->next;
        free(block);
    }
}

void *packer_add(packer *self, const void *item, size_t size) {
    char *place = self->bytes ? self->bytes + self->size : NULL;
    if (place && item) memcpy(place, item, size);
    self->size += round_up(size, ALIGNMENT);
    return place;
}

const char *packer_text(packer *self, const char *text) {
    return packer_add(self, text, strlen(text) + 1);
}

void *pack_into_one_block(void (*build)(packer *out, const void *from), const void *from) {
    packer measured = {0};
    build(&measured, from);
    packer packed = {.bytes = calloc(1, measured.size)};
    if (packed.bytes) build(&packed, from);
    return packed.bytes;
}

void tl_free(void *memory) {
    free(memory);
}

const char *const *packer_texts(packer *out, const char *const *texts, size_t count) {
    const char **list = packer_add(out, NULL, count * sizeof *list);
    for (size_t i = 0; i < count; i++) {
        const char *text = packer_text(out, texts[i]);
        if (list) list[i] = text;
    }
    return list;
}
