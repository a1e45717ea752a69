#include "stream/order.h"

#include <stdbool.h>

enum {
    CANDIDATES = 8,
    LONGEST_CONTEXT = 256, /* uses; a few passes through a large model's blocks */
};

static bool remembered(const order *self, uint64_t use) {
    return use && self->now - use < ORDER_MEMORY;
}

static size_t block_at(const order *self, uint64_t use) {
    return self->uses[use % ORDER_MEMORY].block;
}

/* For how many uses before `then` the past agrees with the present. */
static unsigned likeness(const order *self, uint64_t then) {
    unsigned back = 1;
    while (back < LONGEST_CONTEXT && remembered(self, then - back) &&
           block_at(self, then - back) == block_at(self, self->now - back))
        back++;
    return back;
}

uint64_t order_note(order *self, size_t block, uint64_t earlier) {
    self->now++;
    self->uses[self->now % ORDER_MEMORY].block = block;
    self->uses[self->now % ORDER_MEMORY].earlier = earlier;

    unsigned best = 0;
    self->echo = 0;
    for (unsigned tried = 0; tried < CANDIDATES && best < LONGEST_CONTEXT && remembered(self, earlier); tried++) {
        const unsigned score = likeness(self, earlier);
        if (score > best) best = score, self->echo = earlier;
        earlier = self->uses[earlier % ORDER_MEMORY].earlier;
    }
    return self->now;
}

size_t order_expect(const order *self, uint64_t ahead) {
    return block_at(self, self->echo + 1 + (ahead - 1) % (self->now - self->echo));
}
