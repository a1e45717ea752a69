/* Checks a download against its published hash as ranges are read, in any order and on any thread. On a mismatch, the
 * read that completes the file fails, and so do all later ones. Rereading a range with different bytes fails too. A
 * partly read file cannot be checked. */
#pragma once

#include "base/sha256.h"
#include "storage/storage.h"

/* Out-of-order ranges that an engine's checks are holding. */
typedef struct reorder_budget {
    _Atomic uint64_t in_memory, on_disk, spill_files;
} reorder_budget;

/* Sets file->check, if the file has a hash. */
tl_status hash_check_attach(storage *store, storage_file *file, tl_error *error);
void hash_check_destroy(struct hash_check *self); /* accepts NULL */

/* For verifying, while no other thread uses the file: forgets what has been read, and from now on a mismatch fails no
 * read. `wants_sha256` asks for the file's SHA-256, whether or not it has a published hash. */
tl_status hash_check_restart(storage *store, storage_file *file, bool wants_sha256, tl_error *error);

/* How many of the file's first bytes no longer wait to be hashed. */
uint64_t hash_check_position(storage_file *file);

/* Once all of a restarted file has been read: whether it matches its published hash, and its SHA-256 if wanted. */
tl_status hash_check_result(storage_file *file, bool *matches, sha256_digest *sha256, tl_error *error);

/* These wrap the file's own operations. */
tl_status hash_check_read(storage_file *file, storage_io *io, tl_error *error);
void hash_check_end_run(storage_file *file, void *cursor);

/* The error for bytes that do not match. */
tl_status hash_check_failure(const char *name, hash_kind kind, tl_error *error);
