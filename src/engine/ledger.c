#include "engine/ledger.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/array.h"

/* A reason may name a file, and a long-lived engine may see any number of those. */
enum { MOST_REASONS = 64 };

typedef struct ledger_path {
    tl_path totals; /* owns its strings */
    double counted_until;
} ledger_path;

void ledger_open_batch(ledger *self, uint64_t bytes, double now) {
    self->bytes_queued += bytes;
    if (self->open_batches++ == 0) self->busy_since = now;
}

void ledger_close_batch(ledger *self, double now) {
    if (--self->open_batches == 0) self->seconds += now - self->busy_since;
}

static void release_path(ledger_path *path) {
    free((char *)path->totals.io);
    free((char *)path->totals.reason);
}

static ledger_path *find_path(ledger *self, const tl_path *request, const char *reason) {
    for (size_t i = 0; i < self->path_count; i++) {
        const tl_path *known = &self->paths[i].totals;
        if (known->written == request->written && !strcmp(known->io, request->io) && !strcmp(known->reason, reason))
            return &self->paths[i];
    }
    return NULL;
}

static ledger_path *path_for(ledger *self, const tl_path *request) {
    const char *reason = request->reason;
    ledger_path *found = find_path(self, request, reason);
    if (!found && self->path_count >= MOST_REASONS) found = find_path(self, request, reason = "other reasons");
    if (found || !ARRAY_RESERVE(self->paths, self->path_capacity, self->path_count + 1)) return found;

    found = &self->paths[self->path_count];
    *found = (ledger_path){
        .totals = {.io = text_copy(request->io), .reason = text_copy(reason), .written = request->written}};
    if (found->totals.io && found->totals.reason) {
        self->path_count++;
        return found;
    }
    release_path(found);
    return NULL;
}

void ledger_add_request(ledger *self, const tl_path *request, double began, double ended) {
    ledger_path *path = path_for(self, request);
    if (!path) return;
    path->totals.bytes += request->bytes;
    path->totals.requests++;

    /* Requests overlap, and time counts once. */
    path->totals.seconds += fmax(0, ended - fmax(began, path->counted_until));
    path->counted_until = fmax(ended, path->counted_until);
}

static void pack(parcel *out, const void *from) {
    const ledger *self = from;
    tl_stats *stats = parcel_add(out, NULL, sizeof *stats);
    const tl_path **paths = parcel_add(out, NULL, self->path_count * sizeof(tl_path *));
    const char **warnings = parcel_add(out, NULL, self->warnings.count * sizeof *warnings);
    for (size_t i = 0; i < self->path_count; i++) {
        tl_path path = self->paths[i].totals;
        path.io = parcel_text(out, path.io);
        path.reason = parcel_text(out, path.reason);
        const tl_path *packed = parcel_add(out, &path, sizeof path);
        if (paths) paths[i] = packed;
    }
    for (size_t i = 0; i < self->warnings.count; i++) {
        const char *packed = parcel_text(out, self->warnings.items[i]);
        if (warnings) warnings[i] = packed;
    }
    if (!stats) return;
    *stats = (tl_stats){.transfers = self->transfers,
                        .bytes = self->bytes,
                        .bytes_queued = self->bytes_queued,
                        .staging_bytes = self->staging_bytes,
                        .seconds = self->seconds,
                        .paths = paths,
                        .path_count = self->path_count,
                        .warnings = warnings,
                        .warning_count = self->warnings.count};
}

tl_status ledger_snapshot(const ledger *self, double now, tl_stats **stats, tl_error *error) {
    *stats = parcel_pack(pack, self);
    if (!*stats) return OUT_OF_MEMORY(error);
    if (self->open_batches) (*stats)->seconds += now - self->busy_since;
    return TL_OK;
}

void ledger_release(ledger *self) {
    for (size_t i = 0; i < self->path_count; i++) release_path(&self->paths[i]);
    free(self->paths);
    text_list_release(&self->warnings);
}
