/* Write-behind: one thread drains a small queue of fetched blocks, so that a load does not wait for the disk. */
#pragma once

#include "storage/cache/entry.h"

/* NULL if out of memory. The thread and the queue come with the first block. */
cache_writer *cache_writer_create(void);

/* Writes what is queued, unless the disk has stopped answering, and drops whatever is offered later. */
void cache_writer_stop(cache_writer *self);
void cache_writer_destroy(cache_writer *self); /* accepts NULL */

/* A reader brackets its fetching and queueing with these. */
void cache_writer_enter(cache_writer *self);
void cache_writer_leave(cache_writer *self);

/* Queues a copy of a claimed block, or returns false. cache_delay bounds its wait for space, except in the hub's
 * cache. */
bool cache_writer_offer(cache_writer *self, entry *to, uint64_t block, const uint8_t *bytes, uint64_t sum,
                        cancel_token *cancel);

/* Waits for the blocks that are queued now, for 2 seconds at most. */
void cache_writer_drain(cache_writer *self);

/* Copies a block out of the queue, if it is there. */
bool cache_writer_peek(cache_writer *self, const entry *of, uint64_t block, uint8_t *out);
