/* An item's bytes: between the caller's memory, its entry and the RAM cache, in batches of the engine's. */
#pragma once

#include "kv/item.h"

/* Cuts the layers into batches, and gives the item a block of the RAM cache if it can fill one. */
tl_status kv_io_plan(kv_item *item, tl_error *error);

/* A batch that ends comes back to the loop, for kv_batch_finish. */
tl_status kv_io_add_next_batch(kv_item *item, tl_error *error);
tl_status kv_io_decode_from_ram(kv_batch *batch, tl_error *error); /* once it has filled its part of the RAM cache */

/* Lets gets find the copy that a put has left in the RAM cache. */
void kv_io_publish_copy(kv_item *item, const kv_header *header);

/* None of its batches may be running. */
void kv_io_release(kv_item *item);
