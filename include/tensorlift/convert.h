/* Rewriting any checkpoint as safetensors or .tlpack: cast, filtered, sharded, merged or compressed. */
#ifndef TENSORLIFT_CONVERT_H
#define TENSORLIFT_CONVERT_H

#include <tensorlift/dtype.h>

typedef struct tl_convert_options {
    size_t size;
    tl_dtype dtype;          /* F32, F16 or BF16, for the tensors that are tl_tensor.convertible */
    const char *const *only; /* patterns, as for tl_checkpoint_select */
    size_t only_count;       /* 0 takes the whole model */
    uint64_t shard_size;     /* as in tl_writer_options; 0 gives each model one file */
    const char *variant;     /* as in tl_checkpoint_options */
    tl_progress progress;    /* of the tensor bytes that are written */
    tl_interrupt interrupt;
    bool compress; /* a destination that is a folder gets .tlpack files */
} tl_convert_options;

typedef struct tl_conversion {
    size_t tensor_count;
    uint64_t bytes;           /* of the tensors, as written */
    uint64_t source_bytes;    /* the same before the cast */
    const char *const *files; /* the paths of all that was written */
    size_t file_count;
    const char *const *warnings; /* such as what was left out; safe to print on a terminal */
    size_t warning_count;
    uint64_t stored_bytes; /* what the files of the weights take */
} tl_conversion;

/* Converts `source`, which is anything that tl_checkpoint_open takes. A `destination` that ends in ".safetensors" or
 * ".tlpack" is a file, which must not exist. Any other is a new or empty folder, which also gets the configuration and
 * the tokenizer of a source that is a folder. The result appears whole and synced, or not at all, and nothing is ever
 * replaced. With no dtype, patterns or shard size, compressing keeps each file's bytes, and converting back restores
 * them: a GGUF or PyTorch file's under its own extension.
 * Blocks. Release `result` with tl_free; pass NULL to do without it. */
TL_API tl_status tl_convert(tl_engine *engine, const char *source, const char *destination,
                            const tl_convert_options *options, tl_conversion **result, tl_error *error);

#endif
