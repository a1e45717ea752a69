/* The interface between header.c and the formats. */
#pragma once

#include "format/header.h"

typedef struct format_reader {
    const char *name;
    bool (*recognizes)(const file_start *start);
    tl_status (*parse)(const file_start *start, header *out, file_reads *reads, tl_error *error);
} format_reader;

extern const format_reader safetensors_reader, gguf_reader, pytorch_reader;

/* Points at a range of the file, or asks for it and returns TL_PENDING. Several may be asked for in one parse. */
tl_status file_bytes(const file_start *start, file_reads *reads, uint64_t offset, size_t size, const uint8_t **bytes,
                     tl_error *error);

/* The tensor's name must be in the header's arena; its shape is copied there, and its size is worked out. */
tl_status header_add_tensor(header *self, const file_start *start, tl_tensor tensor, tl_error *error);
tl_status header_add_metadata(header *self, const file_start *start, tl_metadata entry, tl_error *error);

/* The order of a header's tensors. 0 for the same view, and for empty tensors at one offset. */
int tensors_compare_views(const tl_tensor *a, const tl_tensor *b);

/* Makes the offsets, which count from `data_start`, the file's own, and checks for gaps and overlaps. */
tl_status header_lay_out(header *self, const file_start *start, uint64_t data_start, uint64_t alignment,
                         tl_error *error);

/* Wraps the cause in `error` with the file's name and the fix. */
void report_damage(tl_error *error, const char *name);

tl_status report_cut_short(const file_start *start, uint64_t described, tl_error *error);

/* Like FAIL, with TL_ERROR_FORMAT. */
#define DAMAGED(error, name, ...)                                                                                      \
    (error_set((error), TL_ERROR_FORMAT, __VA_ARGS__), report_damage((error), (name)), TL_ERROR_FORMAT)
#define OVER_LIMIT(error, name, limit, what)                                                                           \
    FAIL((error), TL_ERROR_FORMAT, "%s is damaged or too large: it passes the limit of %d %s. Download it again.",     \
         (name), (limit), (what))

/* Says what a file that no format recognises is, and what to do about it. */
tl_status diagnose(const file_start *start, tl_error *error);
