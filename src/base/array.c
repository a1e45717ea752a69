#include "base/array.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"

bool array_reserve(void *items, size_t *capacity, size_t needed, size_t item_size) {
    if (needed <= *capacity) return true;
    const size_t grown = larger(needed, larger(2 * *capacity, 8));
    uint64_t bytes;
    if (!checked_multiply(grown, item_size, &bytes) || !bytes) return false;

    void *block;
    memcpy(&block, items, sizeof block);
    block = realloc(block, bytes);
    if (!block) return false;
    memcpy(items, &block, sizeof block);
    *capacity = grown;
    return true;
}
