/* The statistics of an engine or a transfer. The caller does the locking. */
#ifndef TL_ENGINE_LEDGER_H
#define TL_ENGINE_LEDGER_H

#include <tensorlift/engine.h>

#include "base/text.h"

/* Zeroed, it is empty. */
typedef struct ledger {
    uint64_t transfers, bytes, bytes_queued, staging_bytes;
    unsigned open_batches;
    double seconds, busy_since;
    struct ledger_path *paths;
    size_t path_count, path_capacity;
    text_list warnings;
} ledger;

void ledger_open_batch(ledger *self, uint64_t bytes, double now);
void ledger_close_batch(ledger *self, double now);

/* Counts a request, whose `seconds` and `requests` are ignored. If memory runs out the path goes unrecorded. */
void ledger_add_request(ledger *self, const tl_path *request, double began, double ended);

tl_status ledger_snapshot(const ledger *self, double now, tl_stats **stats, tl_error *error);
void ledger_release(ledger *self);

#endif
