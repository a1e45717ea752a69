/* An entry's file. Every call here can hang on a dead mount, so only the engine's workers make one. */
#ifndef TL_KV_ENTRY_H
#define TL_KV_ENTRY_H

#include "kv/header.h"
#include "storage/storage.h"

/* A draft holds a lock here while it lives: far from its bytes, since SMB enforces locks. */
#define KV_DRAFT_LOCK (UINT64_C(1) << 62)

/* An entry, and the folder that it belongs in. */
typedef struct kv_place {
    const char *folder;
    kv_name name;
} kv_place;

typedef struct kv_finding {
    tl_kv_result result; /* with TL_KV_FAILED, `error` says why */
    bool untouchable;    /* it is of another version, so not even a put may replace it */
    bool removed;        /* it was damaged, and is gone */
    kv_header header;    /* with TL_KV_OK; the caller frees its layers in any case */
    storage_file *file;  /* with TL_KV_OK, if it was asked for */
} kv_finding;

/* Reads and judges the header. Given a `store`, it also opens the entry for the engine. */
kv_finding kv_entry_find(const kv_place *place, storage *store, tl_error *error);

/* The same from the name and the length alone, where reading a header would take three round trips in place of one. */
kv_finding kv_entry_glance(const kv_place *place, tl_error *error);

/* Marks it as used, for every process to see. */
void kv_entry_touch(const kv_place *place);

/* Removes an open entry whose bytes were wrong, unless another has taken its name. False if it is still there. */
bool kv_entry_discard(storage_file *file);

/* Returns an errno value. Fine if there is none. */
int kv_entry_remove(const kv_place *place);

/* Makes a shard's folder, and the store's if need be. Returns an errno value. */
int kv_shard_make(const char *folder, unsigned shard, bool share);

/* Makes a file of `size` bytes under a name of its own. Releasing it removes it, unless it was published. */
tl_status kv_draft_create(const kv_place *place, storage *store, uint64_t size, uint64_t writer, bool share,
                          storage_file **draft, tl_error *error);

/* Writes the header in front of the layers, and gives the draft the entry's name in one step. */
tl_status kv_draft_publish(storage_file *draft, const char *folder, const kv_header *header, tl_error *error);

#endif
