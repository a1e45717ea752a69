/* Parses a file's header into its table of tensors. Nothing in this folder does I/O. */
#pragma once

#include <tensorlift/checkpoint.h>

#include "base/arena.h"
#include "base/text.h"

/* Each is far above anything real. docs/limits.md states them. */
enum {
    MAX_SAFETENSORS_HEADER_BYTES = 100000000, /* the format's own */
    MAX_HEADER_BYTES = 256 << 20,             /* of a GGUF header, a shard index, a pickle or a zip directory */
    MAX_TENSORS = 4000000,                    /* in one file or index */
    MAX_METADATA = 1000000,
    MAX_DIMENSIONS = 64,
    MAX_ARRAY_DEPTH = 16, /* in GGUF */
    MAX_JSON_DEPTH = 128,
    MAX_PICKLE_DEPTH = 128,
    MAX_PICKLE_VALUES = 16000000,
    MAX_EXPANSION = 256, /* views may add up to so many times their file's size, plus 4 GiB */
    MAX_FILES = 99999,
};
#define MAX_DATA_BYTES (UINT64_MAX / 4) /* so that an offset and a size add up safely */

/* In the metadata of each shard and of their index: 32 hex digits that are new for each sharded save. */
#define SAVE_ID_KEY "tensorlift.save_id"

/* False if they pass 63 bits. */
bool shape_count_elements(const uint64_t *shape, uint32_t rank, uint64_t *elements);

/* Whether two tensors of one file are the same view of the same bytes. Empty ones never are. */
bool tensors_are_tied(const tl_tensor *a, const tl_tensor *b);

/* As much of a file as has been read. */
typedef struct file_start {
    const char *name; /* for messages */
    const uint8_t *bytes;
    size_t size; /* at least MIN_FILE_START, unless the file is smaller */
    uint64_t file_size;
} file_start;

enum { MIN_FILE_START = 1024 };

typedef struct file_range {
    uint64_t offset;
    size_t size;
    uint8_t *bytes; /* from malloc; NULL until it has been read */
} file_range;

/* What a parser has asked for, beyond what it was first given. Zeroed, it is empty. */
typedef struct file_reads {
    uint64_t start; /* the size that file_start should have; at most the file's */
    file_range *ranges;
    size_t count, capacity;
    size_t done; /* the ranges from here on are for the caller to read */
} file_reads;

void file_reads_release(file_reads *self);

/* A file inside a zip archive. None is compressed. */
typedef struct archive_member {
    const char *name;
    uint64_t offset, size; /* of its data */
    uint32_t crc32;        /* 0 in every member if torch.save was told to compute none */
} archive_member;

/* Zeroed, it is empty. It points into none of the bytes that it came from. */
typedef struct header {
    const char *format;
    tl_tensor *tensors; /* by offset, equal views together; names may repeat. no `file`, `convertible` or `tied` */
    size_t tensor_count, tensor_capacity;
    tl_metadata *metadata; /* keys may repeat */
    size_t metadata_count, metadata_capacity;
    bool has_metadata;
    bool is_unsupported; /* after a failure: the file may be sound, but holds what cannot be read */
    struct {
        uint64_t number, count; /* from 0; a count below 2 means a whole model */
        uint64_t tensors;       /* in all parts; 0 if the file does not say */
    } split;
    archive_member *members; /* by offset, in `memory`; none unless the file is a zip archive */
    size_t member_count;
    const char *wrapper; /* see tl_checkpoint_info; static */
    uint64_t excess;     /* bytes after the last tensor and its padding: damage, whose cause the caller looks for */
    text_list warnings;
    arena memory; /* names, shapes and values */
} header;

/* Detects the format from the content. TL_PENDING asks for another call with the same `reads`, once the caller has
 * read what that now wants: a longer start, or more ranges. Release `out` only after TL_OK. */
tl_status header_parse(const file_start *start, header *out, file_reads *reads, tl_error *error);
void header_release(header *self);

/* The last value of a metadata key, or NULL if that is absent or no string. */
const char *header_find_text(const header *self, const char *key);
