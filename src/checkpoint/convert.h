/* The steps of a conversion. The plan says what goes where, whatever the output's format. */
#pragma once

#include <tensorlift/convert.h>
#include <tensorlift/save.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/locate.h"

/* One checkpoint to write: the whole source, or one component of a pipeline. */
typedef struct convert_output {
    const char *folder; /* within a destination that is a folder: "unet/", or "" */
    const char *stem;   /* of its name there: "model" */
    tl_declaration *tensors;
    size_t *sources; /* for each, its index in the source */
    size_t count;
    const char **metadata; /* key, value, key, value... */
    size_t metadata_count; /* pairs */
    tl_writer *writer;
} convert_output;

typedef struct conversion {
    tl_engine *engine;
    tl_convert_options options;
    open_state found; /* the source's models, and the listings of its folders */
    tl_checkpoint *source;

    convert_output *outputs;
    size_t output_count;
    size_t tensor_count;
    uint64_t bytes, source_bytes;

    uint64_t written;
    double reported_at;
    text_list files; /* relative to the folder that they end up in */
    text_list warnings;
    tl_conversion *result;
    arena memory;
} conversion;

/* convert_plan.c: chooses the tensors, their names and types, and the metadata. */
tl_status convert_plan(conversion *self, bool to_folder, tl_error *error);

/* convert_copy.c: moves an output's tensors to its writer, through a ring of buffers. */
tl_status convert_copy(conversion *self, const convert_output *output, tl_error *error);

/* convert_companions.c: copies the configuration and the tokenizer of a source that is a folder into `folder`. */
tl_status convert_companions(conversion *self, const char *folder, tl_error *error);

/* convert_config.c: the text of a config.json that describes the converted weights, for the caller to free; NULL if out
 * of memory. Every other byte stays as it is. */
char *convert_config(const char *text, size_t *size, tl_dtype dtype);
