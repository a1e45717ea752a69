/* The steps of a conversion. The plan says what goes where, whatever the output's format. */
#pragma once

#include <tensorlift/convert.h>
#include <tensorlift/save.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/locate.h"
#include "format/tlpack.h"

/* One checkpoint to write: the whole source, or one component of a pipeline. */
typedef struct convert_output {
    const char *folder; /* within a destination that is a folder: "unet/", or "" */
    const char *name;   /* there: "model.safetensors" */
    tl_declaration *tensors;
    size_t *sources;       /* for each, its index in the source */
    size_t count;          /* an original counts as one */
    const char **metadata; /* key, value, key, value... */
    size_t metadata_count; /* pairs */
    tl_writer *writer;

    /* In place of the tensors and the metadata: a file whose bytes are kept, and the tensors in it. */
    storage_file *original;
    const tl_tensor *const *original_tensors;
    size_t original_count;
} convert_output;

typedef struct conversion {
    tl_engine *engine;
    tl_convert_options options;
    open_state found; /* the source's models, and the listings of its folders */
    tl_checkpoint *source;

    convert_output *outputs;
    size_t output_count;
    size_t tensor_count;
    uint64_t bytes, source_bytes, stored_bytes;

    uint64_t written, total; /* the latter is 0 unless the outputs have originals */
    double reported_at;
    text_list files; /* relative to the folder that they end up in */
    text_list warnings;
    tl_conversion *result;
    arena memory;
} conversion;

/* convert_plan.c: chooses the tensors, their names and types, and the metadata. */
tl_status convert_plan(conversion *self, bool to_folder, tl_error *error);

/* The name that transformers or diffusers expects for weights from this file, without its extension. */
const char *convert_stem(const char *name);

static inline const char *convert_extension(const conversion *self) {
    return self->options.compress ? TLPACK_EXTENSION : ".safetensors";
}

/* convert_exact.c: gives each file an output with an original if the conversion only compresses or restores. Otherwise
 * it adds no output. */
tl_status convert_plan_exact(conversion *self, const char *destination, bool to_folder, tl_error *error);
void convert_release_originals(conversion *self);

/* Whether a name from a server's listing or an index stays inside the destination. */
bool convert_is_plain_name(const char *name);

/* convert_copy.c: moves an output's tensors to its writer, through a ring of buffers. */
tl_status convert_copy(conversion *self, const convert_output *output, tl_error *error);

/* convert_companions.c: copies the configuration and the tokenizer of a source that is a folder into `folder`. */
tl_status convert_companions(conversion *self, const char *folder, tl_error *error);

/* convert_config.c: the text of a config.json that describes the converted weights, for the caller to free; NULL if out
 * of memory. Every other byte stays as it is. */
char *convert_config(const char *text, size_t *size, tl_dtype dtype);
