/* Opening a checkpoint, and loading its tensors. */
#ifndef TENSORLIFT_CHECKPOINT_H
#define TENSORLIFT_CHECKPOINT_H

#include <tensorlift/device.h>
#include <tensorlift/dtype.h>

typedef struct tl_checkpoint tl_checkpoint;

typedef struct tl_checkpoint_options {
    size_t size;
    const char *variant; /* which of a folder's variants, such as "fp16" or "Q4_K_M" */
    const char *cache;   /* in place of the engine's; "" for none */
    bool single_file;    /* the source is one file: look for no index and no other part */
    tl_interrupt interrupt;
    bool raw; /* parse nothing: the source is any one file, and its bytes are one U8 tensor, "data" */
} tl_checkpoint_options;

/* Reads the headers of `source`: a safetensors, GGUF or PyTorch file, a shard index, a model folder, or an http(s)://,
 * s3:// or hf:// URL. Blocks. The files stay open, and every later read checks that they have not changed. */
TL_API tl_status tl_checkpoint_open(tl_engine *engine, const char *source, const tl_checkpoint_options *options,
                                    tl_checkpoint **checkpoint, tl_error *error);

/* The same for one file's bytes, which must stay as they are until the checkpoint's last transfer has ended. */
TL_API tl_status tl_checkpoint_open_memory(tl_engine *engine, const void *bytes, size_t size,
                                           tl_checkpoint **checkpoint, tl_error *error);

/* Batches that are under way go on. Accepts NULL. */
TL_API void tl_checkpoint_close(tl_checkpoint *checkpoint);

typedef struct tl_tensor {
    const char *name;
    const uint64_t *shape; /* in elements, outermost first in every format */
    uint32_t rank;
    tl_dtype dtype;
    uint64_t bytes;   /* when loaded: packed and row-major */
    size_t file;      /* an index into tl_checkpoint_info.files */
    uint64_t offset;  /* of its first byte in that file */
    bool convertible; /* F32, F16 or BF16, and not the scale of an FP8 or quantised tensor: a change of a whole
                         model's dtype should apply to it */

    /* In a PyTorch checkpoint tensors are views, which may overlap. tl_load always gives a packed result. */
    const uint64_t *strides;      /* in elements, as it lies in the file; NULL if packed and row-major */
    uint64_t stored_bytes;        /* from `offset` to the end of its last element; `bytes` if it has no strides */
    const struct tl_tensor *tied; /* the first tensor that is the very same view, if that is another; else NULL */
} tl_tensor;

/* GGUF's own numbers. A safetensors file has strings only, and a PyTorch file no arrays. */
typedef enum tl_value_type {
    TL_VALUE_U8 = 0,
    TL_VALUE_I8 = 1,
    TL_VALUE_U16 = 2,
    TL_VALUE_I16 = 3,
    TL_VALUE_U32 = 4,
    TL_VALUE_I32 = 5,
    TL_VALUE_F32 = 6,
    TL_VALUE_BOOL = 7,
    TL_VALUE_STRING = 8,
    TL_VALUE_ARRAY = 9,
    TL_VALUE_U64 = 10,
    TL_VALUE_I64 = 11,
    TL_VALUE_F64 = 12,
} tl_value_type;

typedef struct tl_value {
    tl_value_type type;
    tl_value_type item_type; /* of an array */
    uint64_t size;           /* a string's bytes, or an array's items */
    union {
        uint64_t u;         /* unsigned types, and BOOL */
        int64_t i;          /* signed types */
        double f;           /* F32 and F64 */
        const char *string; /* terminated, but it may hold zero bytes or invalid UTF-8 */
        const void *items;  /* private: use tl_value_item */
    } as;
} tl_value;

/* An item of an array; `index` must be below its size. */
TL_API tl_value tl_value_item(const tl_value *array, uint64_t index);

typedef struct tl_metadata {
    const char *key;
    tl_value value;
} tl_metadata;

typedef struct tl_checkpoint_info {
    const char *format;              /* "safetensors", "gguf" or "pytorch" */
    const tl_tensor *const *tensors; /* by file, then by offset */
    size_t tensor_count;
    uint64_t bytes;           /* of all tensors */
    const char *const *files; /* paths, or URLs without their secrets */
    size_t file_count;
    const tl_metadata *const *metadata;
    size_t metadata_count;
    bool has_metadata;           /* tells an empty table from none */
    const char *const *warnings; /* harmless flaws; safe to print on a terminal */
    size_t warning_count;
    bool remote;         /* some file is on a network volume or behind a URL */
    const char *wrapper; /* "state_dict." or the like, if the model is one nested dict of a PyTorch file; else NULL */

    /* The size of the .tlpack files among `files`, and of the originals in them, which `format` and offsets describe.
     */
    uint64_t compressed_bytes, original_bytes;
} tl_checkpoint_info;

/* Valid until the checkpoint is closed. */
TL_API const tl_checkpoint_info *tl_checkpoint_describe(const tl_checkpoint *checkpoint);

/* Opaque text for one of tl_checkpoint_info.files, valid until the checkpoint is closed. Two files have equal
 * identities, in any process on any host, only if they are one version of one file. Unequal ones prove nothing: a local
 * file's changes when the machine restarts. NULL where versions cannot be told apart. It holds no secrets.
 *
 * A remote file's version is what its server says it is. Where that is only a date and a size, as on many web servers
 * and FUSE mounts, a later replacement can be given the same: compare those identities only while both are open. */
TL_API const char *tl_checkpoint_file_identity(const tl_checkpoint *checkpoint, size_t file);

/* A tensor's index in tl_checkpoint_info.tensors, or TL_ERROR_NOT_FOUND. */
TL_API tl_status tl_checkpoint_find(const tl_checkpoint *checkpoint, const char *name, size_t *tensor, tl_error *error);

/* Sets selected[i], for every tensor, to whether its name equals or matches one of the patterns (`*`, `?`, `[a-z]`).
 * A pattern that matches nothing is TL_ERROR_ARGUMENT. */
TL_API tl_status tl_checkpoint_select(const tl_checkpoint *checkpoint, const char *const *patterns, size_t count,
                                      bool *selected, tl_error *error);

/* Sets choice[i], for every tensor, to the index of the longest prefix that its name starts with, or to `count`. A
 * prefix ends at a dot in the name, so "text_encoder" leaves "text_encoder_2.x" alone; "" takes every name. Another
 * prefix that takes no name is TL_ERROR_ARGUMENT. */
TL_API tl_status tl_checkpoint_place(const tl_checkpoint *checkpoint, const char *const *prefixes, size_t count,
                                     size_t *choice, tl_error *error);

typedef enum tl_scale_kind {
    TL_SCALE_NONE = 0,
    TL_SCALE_WEIGHT = 1,  /* a quantised weight in the same module may be wrong without it */
    TL_SCALE_RUNTIME = 2, /* a marker, or a scale of activations: not needed to dequantise a weight */
} tl_scale_kind;

/* Classifies a tensor by its name, since no format marks scales. */
TL_API tl_scale_kind tl_scale_kind_of(const char *name);

typedef struct tl_hub_url {
    const char *kind; /* "models", "datasets", "spaces" or "kernels" */
    const char *owner, *repository;
    const char *revision; /* decoded; "main" if the URL has none */
    const char *path;     /* "" for the top folder */
} tl_hub_url;

/* Splits an hf:// URL as tl_checkpoint_open does. Release the result with tl_free. */
TL_API tl_status tl_hub_url_parse(const char *text, tl_hub_url **url, tl_error *error);

/* The indexes start, start + step, ... below stop. A step of 0 counts as 1. */
typedef struct tl_range {
    uint64_t start, stop, step;
} tl_range;

/* What to load, and where its packed, row-major result goes. */
typedef struct tl_target {
    size_t tensor;         /* an index into tl_checkpoint_info.tensors */
    const tl_range *slice; /* NULL, or a range for each dimension; it may not cut a block */
    tl_dtype dtype;        /* TL_DTYPE_STORED, or a conversion among F32, F16 and BF16 */
    tl_memory memory;      /* with no device, the result goes to the transfer's `receive` */
    uint64_t bytes;        /* the size of the result, which must be right: it guards the caller's memory */
    void *context;         /* for `receive` */
} tl_target;

/* Adds one batch to a transfer, and returns without waiting for it. The targets are copied. Their memory must stay
 * valid, and must not overlap, until the batch has ended. If the call fails, no batch was added. */
TL_API tl_status tl_load(tl_transfer *transfer, tl_checkpoint *checkpoint, const tl_target *targets, size_t count,
                         tl_error *error);

#endif
