/* The files of a checkpoint that is being saved: their names, and how they take an older checkpoint's place. */
#ifndef TL_CHECKPOINT_SAVE_FILES_H
#define TL_CHECKPOINT_SAVE_FILES_H

#include "base/arena.h"
#include "storage/storage.h"

/* A sharded checkpoint has two indexes, which follow its shards in arrays of its files. The interim one lists the
 * shards by hidden names, which no older checkpoint can have, and stands in while they take their final ones. */
enum { FINAL_INDEX, INTERIM_INDEX, INDEX_COUNT };

/* Names within one folder. */
typedef struct save_names {
    const char *single;   /* "model.safetensors" */
    const char *index;    /* "model.safetensors.index.json" */
    const char **shards;  /* "model-00001-of-00003.safetensors"; or `single` alone */
    const char **interim; /* ".model-00001-of-00003.RANDOM.safetensors" */
    size_t shard_count;
    arena memory;
} save_names;

/* Release `memory` whether or not this succeeds. */
tl_status save_names_make(const char *path, size_t shard_count, save_names *names, tl_error *error);

static inline size_t save_file_count(const save_names *names) {
    return names->shard_count > 1 ? names->shard_count + INDEX_COUNT : 1;
}

/* Whether `name` is that of a shard, final or interim, in some checkpoint saved as `single`. */
bool save_is_shard_name(const char *single, const char *name);

/* Publishes synced drafts, and removes what is left of an older checkpoint of that name, sharded or not. At every step
 * the folder shows one of the two whole; or for a moment neither, where files cannot have two names. Blocks. */
tl_status save_replace(storage *store, const save_names *names, storage_file *const *drafts, storage_watch *watch,
                       tl_error *error);

#endif
