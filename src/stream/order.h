/* Learns the order in which blocks are used. Pure.
 *
 * The guess is that what followed the most similar moment in the past will follow again. That covers a step's end, a
 * block that is used twice in a step, passes that take turns in skipping blocks, and models that call each other. */
#ifndef TL_STREAM_ORDER_H
#define TL_STREAM_ORDER_H

#include <stddef.h>
#include <stdint.h>

enum { ORDER_MEMORY = 1 << 14 };

/* Zeroed, it is empty. Uses are numbered from 1, so that 0 means never. */
typedef struct order {
    struct {
        size_t block;
        uint64_t earlier; /* the same block's use before this one */
    } uses[ORDER_MEMORY];
    uint64_t now;
    uint64_t echo; /* the earlier use that is most like the latest, or 0 */
} order;

/* Records a use of a block that was last used at `earlier`, and returns its number. */
uint64_t order_note(order *self, size_t block, uint64_t earlier);

/* The block that is expected so many uses after the latest, counting from 1. Only if `echo` is set. */
size_t order_expect(const order *self, uint64_t ahead);

#endif
