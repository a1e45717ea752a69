/* safetensors: an 8-byte length, a JSON header of that length, then the data. */
#include <inttypes.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "format/json.h"
#include "format/reader.h"

enum { LENGTH_BYTES = 8 };

typedef struct parser {
    json_walk json;
    const file_start *start;
    header *out;
    tl_error *error;
} parser;

/* One tensor's object, as far as it has been read. */
typedef struct entry {
    parser *parser;
    tl_tensor tensor;
    uint64_t shape[MAX_DIMENSIONS], offsets[2];
    uint32_t offset_count;
    bool has_dtype, has_shape, has_offsets;
} entry;

static uint64_t header_length(const file_start *start) {
    uint64_t length;
    memcpy(&length, start->bytes, sizeof length);
    return length;
}

static bool recognizes(const file_start *start) {
    if (start->size <= LENGTH_BYTES || header_length(start) > UINT32_MAX) return false;
    json_walk json = json_begin(start->bytes + LENGTH_BYTES, start->size - LENGTH_BYTES, NULL, NULL, NULL);
    return json_peek(&json) == '{';
}

static tl_status read_counts(entry *self, const char *field, uint64_t *counts, uint32_t most, uint32_t *count) {
    parser *from = self->parser;
    TRY(json_enter(&from->json, '['));
    for (*count = 0;; ++*count) {
        bool more;
        TRY(json_next_item(&from->json, &more));
        if (!more) return TL_OK;
        if (*count == most)
            return DAMAGED(from->error, from->start->name, "tensor \"%s\" passes the limit of %u %s", self->tensor.name,
                           most, field);
        TRY(json_read_count(&from->json, &counts[*count]));
    }
}

static tl_status read_dtype(entry *self) {
    parser *from = self->parser;
    TRY(json_read_text(&from->json));
    const tl_dtype_info *type = dtype_by_name(from->json.text);
    if (!type || type->quantized || strlen(type->name) != from->json.text_size)
        return FAIL(from->error, TL_ERROR_UNSUPPORTED,
                    "tensor \"%s\" in %s has the dtype \"%s\", which is none of safetensors' that Tensorlift knows. "
                    "Upgrade Tensorlift, or export the model in another dtype.",
                    self->tensor.name, from->start->name, from->json.text);
    self->tensor.dtype = type->dtype;
    return TL_OK;
}

static tl_status mark_seen(const entry *self, bool *seen) {
    const parser *from = self->parser;
    if (*seen)
        return DAMAGED(from->error, from->start->name, "tensor \"%s\" has \"%s\" twice", self->tensor.name,
                       from->json.text);
    *seen = true;
    return TL_OK;
}

static tl_status read_field(void *context) {
    entry *self = context;
    const char *field = self->parser->json.text;
    if (strcmp(field, "dtype") == 0) {
        TRY(mark_seen(self, &self->has_dtype));
        return read_dtype(self);
    }
    if (strcmp(field, "shape") == 0) {
        TRY(mark_seen(self, &self->has_shape));
        return read_counts(self, "dimensions", self->shape, MAX_DIMENSIONS, &self->tensor.rank);
    }
    if (strcmp(field, "data_offsets") == 0) {
        TRY(mark_seen(self, &self->has_offsets));
        return read_counts(self, "data offsets", self->offsets, 2, &self->offset_count);
    }
    return json_skip(&self->parser->json);
}

static tl_status read_tensor(parser *self) {
    entry found = {.parser = self};
    TRY(json_keep_text(&self->json, &self->out->memory, &found.tensor.name));
    TRY(json_members(&self->json, read_field, &found));
    if (!found.has_dtype || !found.has_shape || found.offset_count != 2)
        return DAMAGED(self->error, self->start->name, "tensor \"%s\" lacks its %s", found.tensor.name,
                       !found.has_dtype   ? "dtype"
                       : !found.has_shape ? "shape"
                                          : "two data offsets");

    const uint64_t begin = found.offsets[0], end = found.offsets[1];
    found.tensor.shape = found.shape;
    found.tensor.offset = begin;
    TRY(header_add_tensor(self->out, self->start, found.tensor, self->error));
    const uint64_t bytes = self->out->tensors[self->out->tensor_count - 1].bytes;
    if (end < begin || end - begin != bytes)
        return DAMAGED(self->error, self->start->name,
                       "the shape and dtype of tensor \"%s\" need %" PRIu64 " bytes, but its offsets are %" PRIu64
                       " and %" PRIu64,
                       found.tensor.name, bytes, begin, end);
    return TL_OK;
}

static tl_status read_metadata_entry(void *context) {
    parser *self = context;
    tl_metadata found = {.value.type = TL_VALUE_STRING};
    TRY(json_keep_text(&self->json, &self->out->memory, &found.key));
    const bool is_string = json_peek(&self->json) == '"';
    const char *first = self->json.at;
    TRY(is_string ? json_read_text(&self->json) : json_skip(&self->json));
    if (!is_string)
        TRY(text_list_warn(&self->out->warnings, self->error,
                           "metadata \"%s\" in %s is not a string, and is kept as its JSON text", found.key,
                           self->start->name));

    found.value.size = is_string ? self->json.text_size : (size_t)(self->json.at - first);
    found.value.as.string = arena_text(&self->out->memory, is_string ? self->json.text : first, found.value.size);
    if (!found.value.as.string) return OUT_OF_MEMORY(self->error);
    return header_add_metadata(self->out, self->start, found, self->error);
}

static tl_status read_metadata(parser *self) {
    const char first = json_peek(&self->json);
    if (first == '{') {
        self->out->has_metadata = true;
        return json_members(&self->json, read_metadata_entry, self);
    }
    TRY(json_skip(&self->json));
    if (first == 'n') return TL_OK; /* null */
    return text_list_warn(&self->out->warnings, self->error, "the metadata of %s is not a table, and is ignored",
                          self->start->name);
}

static tl_status read_member(void *context) {
    parser *self = context;
    return strcmp(self->json.text, "__metadata__") == 0 ? read_metadata(self) : read_tensor(self);
}

static tl_status parse(const file_start *start, header *out, file_reads *reads, tl_error *error) {
    const uint64_t length = header_length(start);
    if (length > MAX_SAFETENSORS_HEADER_BYTES)
        return OVER_LIMIT(error, start->name, MAX_SAFETENSORS_HEADER_BYTES, "bytes in a safetensors header");
    reads->start = LENGTH_BYTES + length;
    if (reads->start > start->file_size)
        return FAIL(error, TL_ERROR_FORMAT,
                    "%s is cut short: its header alone takes %s, the file has %s. Download it again.", start->name,
                    tl_size_format(reads->start).text, tl_size_format(start->file_size).text);
    if (reads->start > start->size) return TL_PENDING;

    parser self = {json_begin(start->bytes + LENGTH_BYTES, length, start->name, "its header", error), start, out,
                   error};
    tl_status status = json_members(&self.json, read_member, &self);
    if (status == TL_OK) status = json_finish(&self.json);
    json_release(&self.json);
    return status == TL_OK ? header_lay_out(out, start, reads->start, 1, error) : status;
}

const format_reader safetensors_reader = {.name = "safetensors", .recognizes = recognizes, .parse = parse};
