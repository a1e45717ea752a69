/* Lays tensors out as safetensors files, byte for byte as the safetensors package does. */
#pragma once

#include <tensorlift/save.h>

#include "base/arena.h"

typedef struct layout_tensor {
    const char *name;
    size_t file;
    uint64_t offset; /* of its first byte in that file */
    uint64_t bytes;
    tl_dtype dtype;
} layout_tensor;

/* The bytes that start a file, and the size of the whole. */
typedef struct layout_file {
    char *head;
    size_t head_size;
    uint64_t size;
} layout_file;

typedef struct layout {
    layout_tensor *tensors; /* in the order of their declarations */
    size_t tensor_count;
    layout_file *files; /* at least one */
    size_t file_count;
    uint64_t bytes;   /* of all tensors */
    char save_id[33]; /* for SAVE_ID_KEY; empty if there is one file */
    arena memory;
} layout;

/* Checks the declarations and the metadata, and fills shards in the order of the declarations. The result points into
 * none of the arguments. Release it even on failure. */
tl_status layout_make(const tl_declaration *tensors, size_t count, const tl_writer_options *options, layout *made,
                      tl_error *error);

/* A shard index that gives the layout's files these names. The layout owns its text. */
tl_status layout_index(layout *self, const char *const *file_names, layout_file *index, tl_error *error);

void layout_release(layout *self);
