/* The copy that spares a streamed block its trip to storage: in pinned RAM, plain or compressed, or compressed on the
 * device. It is made from the block's slot, at a use: storage is then read only once, the GPU does the compressing, and
 * the download takes the idle direction of PCIe. A compressed copy takes two uses, since the first measures its size.
 */
#pragma once

#include "stream/residency.h"

void copy_reserve(residency *self, stream_block *block); /* its pinned RAM, if the budget allows */

/* Takes the next step towards the planned copy, for a block that has just arrived. */
void copy_advance(residency *self, stream_block *block);

/* Waits until nothing reads the block's slot for its copy. */
void copy_finish(residency *self, stream_block *block);

/* Starts to fill the slot from a copy that is `ready`. */
tl_status copy_fetch(const residency *self, stream_block *block, tl_priority priority, tl_error *error);

void copy_drop(residency *self, stream_block *block);

/* Of its compressed form: measured, or else guessed from the model's other blocks. 0 if that would save too little. */
uint64_t copy_packed_bytes(const stream_block *block);

void copies_evict_ram(residency *self, uint64_t keep, bool even_planned); /* cached parts included */
uint64_t copies_pinned_bytes(const residency *self);
void copies_collect_warnings(residency *self);
