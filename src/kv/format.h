/* The stored format, as in docs/stored-formats.md: names (FOLDER/SHARD/NAMESPACE-ID.kv), headers and checksums. No I/O.
 */
#pragma once

#include <tensorlift/kv.h>

#include "base/sha256.h"
#include "engine/extent.h"
#include "storage/framed.h"

/* Few enough to create on opening, and enough for a mount that serialises lookups within a folder. */
enum { KV_SHARDS = 64 };

/* From SHA-256, so that nobody can craft a prompt that collides with another's. */
typedef struct kv_name {
    uint64_t ns;
    uint64_t id[2]; /* covers the namespace too; zero for no entry */
} kv_name;

kv_name kv_name_of(const sha256_digest *name_space, tl_kv_key key);

static inline bool kv_name_is_set(const kv_name *name) {
    return name->id[0] || name->id[1];
}

static inline bool kv_name_equal(const kv_name *a, const kv_name *b) {
    return a->id[0] == b->id[0] && a->id[1] == b->id[1] && a->ns == b->ns;
}

static inline unsigned kv_name_shard(const kv_name *name) {
    return (unsigned)((name->id[0] >> 56) % KV_SHARDS);
}

/* Consistent hashing: a folder added at the end takes its share of the names, and the rest stay put. */
size_t kv_name_folder(const kv_name *name, size_t folder_count);

/* The caller frees each; NULL when memory runs out. */
char *kv_shard_path(const char *folder, unsigned shard);
char *kv_entry_path(const char *folder, const kv_name *name);
char *kv_temp_path(const char *folder, const kv_name *name, uint64_t writer);

/* Both are false for the name of any other file. */
bool kv_parse_entry_name(const char *text, kv_name *name);
bool kv_parse_temp_name(const char *text, uint64_t *writer);

enum {
    KV_PREAMBLE = 80, /* the bytes before the table of layers */
    KV_PAGE = 4096,
    KV_MAX_LAYERS = 1 << 16,
    KV_MAX_FRAMES = 1 << 16,
    KV_SUM_UNIT = 64 << 10, /* a layer's sum adds up the checksums of such units */
};

typedef struct kv_layer {
    uint64_t size, sum; /* the sum is 0 in version 2 */
} kv_layer;

/* The frames of a version 2 entry. Its arrays are one allocation, which starts at `stored_at`. */
typedef struct kv_frames {
    size_t count;        /* 0 in version 1 */
    uint64_t *stored_at; /* in the file, and then the file's size */
    uint32_t *sizes;
} kv_frames;

bool kv_frames_allocate(kv_frames *self, size_t count);

static inline uint64_t kv_frames_in(uint64_t layer_size) {
    return layer_size / LOSSLESS_FRAME_BYTES + (layer_size % LOSSLESS_FRAME_BYTES != 0);
}

/* Of frame 0. */
uint64_t kv_frame_seed(const kv_name *name);

typedef struct kv_header {
    kv_name name, parent;
    kv_layer *layers; /* in version 1, their bytes follow the header, with no gaps */
    uint32_t layer_count;
    uint64_t size;
    uint64_t dtypes; /* as in tl_kv_job_options */
    kv_frames frames;
} kv_header;

void kv_header_release(kv_header *self);

/* Shows a version 2 entry's layers as one file. In `stored`, the first frame lies at `offset`. */
tl_status kv_frames_open(const kv_header *header, storage_file *stored, uint64_t offset, storage_file **decoded,
                         tl_error *error);

typedef enum kv_validity {
    KV_VALID,
    KV_CORRUPT, /* an entry of a known version */
    KV_FOREIGN, /* another key's entry, or no entry */
    KV_UNKNOWN_VERSION,
} kv_validity;

uint64_t kv_header_size(uint32_t layer_count, uint64_t payload);

/* The same with the `dtypes` word. */
uint64_t kv_typed_header_size(uint32_t layer_count, uint64_t payload);

/* The same for version 2. */
uint64_t kv_framed_header_size(uint32_t layer_count, uint64_t frame_count);

static inline bool kv_dtypes_match(uint64_t a, uint64_t b) {
    return !a || !b || a == b;
}

/* `out` holds header->size bytes. */
void kv_header_encode(const kv_header *header, uint8_t *out);

/* How much of a file kv_header_validate needs, going by its first `size` bytes. Never less than `size`. */
size_t kv_header_read_size(const uint8_t *bytes, size_t size);

/* `bytes` starts a file that should be the entry `name`: kv_header_read_size bytes, or the whole of a shorter file. */
kv_validity kv_header_validate(const uint8_t *bytes, size_t size, uint64_t file_size, const kv_name *name);

/* For a valid header. Release the result in any case. False when memory runs out. */
bool kv_header_decode(const uint8_t *bytes, kv_header *header);

/* Whether a store of any version wrote this file. */
bool kv_header_is_entry(const uint8_t *bytes, size_t size);

/* Read from the preamble unchecked, which is enough to order evictions. */
kv_name kv_header_parent(const uint8_t *bytes, size_t size);

/* A hash of the layers' count and sizes. */
uint64_t kv_header_layout(const kv_header *header);

/* The checksums of a version 1 entry's layers, computed by the engine's workers as the bytes pass. */
typedef struct kv_checksums kv_checksums;

/* Hooks into `layers`, one extent for each. Unless `copy` is NULL, the bytes are copied there too. Only the header's
 * name and sizes are read. The caller frees the result, which is NULL when memory runs out. */
kv_checksums *kv_checksums_attach(const kv_header *header, extent *layers, uint8_t *copy);

/* Once the layer's batch has ended. */
uint64_t kv_checksums_sum(const kv_checksums *self, uint32_t layer);
