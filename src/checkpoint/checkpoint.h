/* An open checkpoint: the headers of its files, merged into one table. */
#pragma once

#include <tensorlift/checkpoint.h>
#include <tensorlift/engine.h>

#include "base/arena.h"
#include "base/name_table.h"
#include "base/sha256.h"
#include "format/header.h"
#include "storage/storage.h"

typedef struct file_identities {
    os_mutex lock;
    bool known;
    sha256_text files[]; /* empty where a file has none */
} file_identities;

struct tl_checkpoint {
    tl_engine *engine;
    tl_checkpoint_info info;
    tl_tensor *tensors;
    tl_metadata *metadata;
    name_table by_name;
    storage_file **files;
    file_identities *identities;
    arena *file_memory;   /* each file's names, shapes and values */
    const char **formats; /* of each file */
    text_list warnings;
    arena memory;
};

tl_engine *checkpoint_engine(const tl_checkpoint *checkpoint);

/* `file` is a tl_tensor.file. The checkpoint keeps the reference. */
storage_file *checkpoint_file(const tl_checkpoint *checkpoint, size_t file);

/* Validates a target like tl_load, except for its memory. `stored` receives the bytes that it reads from the file. */
tl_status checkpoint_check_target(const tl_checkpoint *checkpoint, const tl_target *target, uint64_t *stored,
                                  tl_error *error);

/* tl_load for one target, out of a file that holds just that tensor, as tl_load gives it whole. */
tl_status checkpoint_load_copy(tl_transfer *transfer, const tl_checkpoint *checkpoint, const tl_target *target,
                               storage_file *copy, tl_error *error);

typedef struct timed_bytes {
    double bytes, seconds;
} timed_bytes;

typedef struct read_timing {
    timed_bytes all;
    timed_bytes early; /* the part of it that arrived in the first third of the time allowed */
} read_timing;

/* Reads and discards the files from their start, for about `seconds` or until they end. */
tl_status checkpoint_time_reads(tl_checkpoint *checkpoint, tl_io io, double seconds, const tl_interrupt *interrupt,
                                read_timing *timing, tl_error *error);
