/* Writing safetensors checkpoints: declare the tensors, add their bytes in batches, wait, commit. */
#ifndef TENSORLIFT_SAVE_H
#define TENSORLIFT_SAVE_H

#include <tensorlift/device.h>
#include <tensorlift/dtype.h>

typedef struct tl_writer tl_writer;

typedef struct tl_declaration {
    const char *name;
    const uint64_t *shape; /* in elements, outermost first */
    uint32_t rank;
    tl_dtype dtype;
} tl_declaration;

typedef struct tl_writer_options {
    size_t size;
    const char *const *metadata; /* key, value, key, value...; NULL writes no table, which differs from an empty one */
    size_t metadata_count;       /* pairs */

    /* The most tensor bytes in one file; a larger tensor gets a file to itself. Where one file is not enough,
     * "DIR/model.safetensors" becomes "DIR/model-00001-of-00003.safetensors"... and
     * "DIR/model.safetensors.index.json"; for "model.fp16.safetensors", "model.safetensors.index.fp16.json". The
     * shards and their index then have "tensorlift.save_id" in their metadata, which is new for each save. */
    uint64_t shard_size;
    tl_interrupt interrupt; /* for opening and for committing */

    /* If not 0, `path` is a plain file's name, as for the safetensors package: it may have any extension, and an index
     * beside it stays. */
    uint64_t file_only;
} tl_writer_options;

/* Lays out the files and reserves their space. Until the commit, whatever is at `path` stays intact and readable.
 * A path that ends in ".tlpack" is compressed, and reserves nothing. Refuses another format's extension, and will not
 * replace a file of another format. The arguments are copied. Blocks. */
TL_API tl_status tl_writer_open(tl_engine *engine, const char *path, const tl_declaration *tensors, size_t count,
                                const tl_writer_options *options, tl_writer **writer, tl_error *error);

/* The same, into a memory buffer of the size that tl_writer_size returns. */
TL_API tl_status tl_writer_open_memory(tl_engine *engine, void *bytes, size_t size, const tl_declaration *tensors,
                                       size_t count, const tl_writer_options *options, tl_writer **writer,
                                       tl_error *error);
TL_API tl_status tl_writer_size(const tl_declaration *tensors, size_t count, const tl_writer_options *options,
                                uint64_t *size, tl_error *error);

/* Packed, row-major bytes of a tensor. */
typedef struct tl_source {
    size_t tensor;   /* an index into the declarations */
    uint64_t offset; /* within the tensor; its parts are added in order */
    uint64_t bytes;
    tl_memory memory;
} tl_source;

/* Adds one batch to a transfer, and returns without waiting for it. The memory must stay valid and unchanged until
 * the batch has ended. If the call fails, no batch was added. */
TL_API tl_status tl_save(tl_transfer *transfer, tl_writer *writer, const tl_source *sources, size_t count,
                         tl_error *error);

/* Syncs the files and renames them into place, with the group, mode and ACL of those that they replace. Removes an
 * older index of that name, and its shards. After a crash, a reader finds the old checkpoint or the new one, never a
 * mixture (on a mount that cannot rename over a file, perhaps under another name). Fails unless every declared byte has
 * been written. Blocks. */
TL_API tl_status tl_writer_commit(tl_writer *writer, tl_error *error);

/* Discards the files unless they were committed. Accepts NULL. */
TL_API void tl_writer_close(tl_writer *writer);

#endif
