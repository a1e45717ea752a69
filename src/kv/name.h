/* What an entry is called, and where it lies: FOLDER/SHARD/NAMESPACE-ID.kv. Text and arithmetic alone. */
#ifndef TL_KV_NAME_H
#define TL_KV_NAME_H

#include <tensorlift/kv.h>

#include "base/sha256.h"

/* Few enough to make as a store opens, and enough for a mount that answers one lookup at a time in each folder. */
enum { KV_SHARDS = 64 };

/* From SHA-256, so that nobody can choose a prompt that takes another's name. */
typedef struct kv_name {
    uint64_t space;
    uint64_t id[2]; /* covers the namespace too; zero where there is no entry to name */
} kv_name;

kv_name kv_name_of(const sha256_digest *name_space, tl_kv_key key);

static inline bool kv_name_is_set(const kv_name *name) {
    return name->id[0] || name->id[1];
}

static inline bool kv_name_equal(const kv_name *a, const kv_name *b) {
    return a->id[0] == b->id[0] && a->id[1] == b->id[1] && a->space == b->space;
}

static inline unsigned kv_name_shard(const kv_name *name) {
    return (unsigned)((name->id[0] >> 56) % KV_SHARDS);
}

/* A folder that is added at the end takes its share of the names, and the others stay where they were. */
size_t kv_name_folder(const kv_name *name, size_t folder_count);

/* Each is the caller's to free, or NULL when memory runs out. A draft's name tells which store is writing it. */
char *kv_shard_path(const char *folder, unsigned shard);
char *kv_entry_path(const char *folder, const kv_name *name);
char *kv_draft_path(const char *folder, const kv_name *name, uint64_t writer);

/* Both are false for the name of any other file. */
bool kv_parse_entry_name(const char *text, kv_name *name);
bool kv_parse_draft_name(const char *text, uint64_t *writer);

#endif
