/* Checking a checkpoint for damage. */
#ifndef TENSORLIFT_VERIFY_H
#define TENSORLIFT_VERIFY_H

#include <tensorlift/base.h>

typedef struct tl_verify_options {
    size_t size;
    const char *variant; /* as in tl_checkpoint_options */
    tl_interrupt interrupt;
    tl_progress progress;
} tl_verify_options;

typedef struct tl_verified_file {
    const char *name; /* a path, or a URL without its secrets */
    uint64_t bytes;
    const char *const *checks; /* what it was compared with, such as "the hub's SHA-256"; none if nothing was known */
    size_t check_count;
    bool damaged;
} tl_verified_file;

typedef struct tl_damage {
    const char *file;
    const char *message;       /* names the file and the cause; safe to print on a terminal */
    const char *tensor;        /* NULL, or the one that is damaged */
    uint64_t nans, infinities; /* in a quantised tensor, among its blocks' scales */
} tl_damage;

typedef struct tl_verify_report {
    uint64_t bytes;
    const tl_verified_file *const *files;
    size_t file_count;
    const tl_damage *const *damage;
    size_t damage_count;
    const char *const *warnings; /* safe to print on a terminal */
    size_t warning_count;
} tl_verify_report;

/* Reads all of the files that tl_checkpoint_open would choose, and checks them against every hash that can be found,
 * and for NaNs and infinities. Blocks. It neither uses nor fills the local cache.
 *
 * Damage is no failure: TL_OK means that `report` lists all of it, so look at `damage_count`. Release the report with
 * tl_free. */
TL_API tl_status tl_verify(tl_engine *engine, const char *source, const tl_verify_options *options,
                           tl_verify_report **report, tl_error *error);

#endif
