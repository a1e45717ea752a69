/* The SHA-256 hashes that were noted for a file: by huggingface_hub as it downloaded it, or in a file beside it. */
#pragma once

#include "storage/storage.h"

typedef struct recorded_hash {
    published_hash hash; /* none if the record should hold this file's, and does not */
    char *record;        /* the path or redacted URL that holds it; NULL for the name of a blob */
    bool is_hubs;
    bool is_doubtful; /* it may be another file's, so only a match means anything */
} recorded_hash;

/* Zeroed, it is empty. */
typedef struct recorded_hashes {
    recorded_hash items[8];
    size_t count;
} recorded_hashes;

/* `location` is a file's path or URL. Can block. Release `found` even on failure. */
tl_status recorded_hashes_find(storage *store, const char *location, cancel_token *cancel, recorded_hashes *found,
                               tl_error *error);
void recorded_hashes_release(recorded_hashes *self);
