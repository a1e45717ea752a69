/* Many small allocations that end together. */
#pragma once

#include <stddef.h>

/* Zeroed, it is empty. */
typedef struct arena {
    struct arena_block *blocks;
} arena;

/* These return NULL if out of memory. */
void *arena_allocate(arena *self, size_t count, size_t item_size); /* zeroed, and aligned to 8 */
char *arena_text(arena *self, const char *text, size_t size);      /* a terminated copy */

void arena_release(arena *self);

/* A result that the caller releases with one tl_free: a struct with its arrays and strings behind it. Build it twice,
 * with the same calls: first with `bytes` NULL, which only adds up `size`; then into a block of that size. */
typedef struct packer {
    char *bytes;
    size_t size;
} packer;

/* These return NULL while measuring. */
void *packer_add(packer *self, const void *item, size_t size); /* a copy; or zeroed room, if `item` is NULL */
const char *packer_text(packer *self, const char *text);
const char *const *packer_texts(packer *out, const char *const *texts, size_t count);

/* Runs `build` both times, and returns the block, or NULL if out of memory. */
void *pack_into_one_block(void (*build)(packer *out, const void *from), const void *from);
