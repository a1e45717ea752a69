/* GGUF: counts, typed metadata, tensor descriptions, then aligned data. Nothing says how long the header is. */
#include <inttypes.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "format/reader.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Both formats are little-endian, and their bytes are loaded as they are"
#endif

enum { MAGIC_BYTES = 4, NEWEST_VERSION = 3, DEFAULT_ALIGNMENT = 32 };

typedef struct parser {
    const file_start *start;
    size_t at;
    size_t count_bytes; /* of a count, a length or a dimension */
    uint64_t expected;  /* the least that the header is known to take */
    header *out;
    tl_error *error;
} parser;

/* 0 for a string or an array. */
static const uint8_t value_bytes[] = {
    [TL_VALUE_U8] = 1,  [TL_VALUE_I8] = 1,  [TL_VALUE_U16] = 2, [TL_VALUE_I16] = 2,
    [TL_VALUE_U32] = 4, [TL_VALUE_I32] = 4, [TL_VALUE_F32] = 4, [TL_VALUE_BOOL] = 1,
    [TL_VALUE_U64] = 8, [TL_VALUE_I64] = 8, [TL_VALUE_F64] = 8,
};

static bool is_signed(tl_value_type type) {
    return type == TL_VALUE_I8 || type == TL_VALUE_I16 || type == TL_VALUE_I32 || type == TL_VALUE_I64;
}

static tl_value number_at(const uint8_t *bytes, tl_value_type type) {
    tl_value value = {.type = type};
    memcpy(&value.as.u, bytes, value_bytes[type]);
    if (type == TL_VALUE_BOOL) value.as.u = value.as.u != 0;
    if (is_signed(type) && value_bytes[type] < 8 && bytes[value_bytes[type] - 1] & 0x80)
        value.as.u |= UINT64_MAX << 8 * value_bytes[type];
    if (type == TL_VALUE_F32) {
        float single;
        memcpy(&single, bytes, sizeof single);
        value.as.f = single;
    }
    return value;
}

/* Numbers stay packed as in the file; strings and arrays are kept as values. */
tl_value tl_value_item(const tl_value *array, uint64_t index) {
    const size_t width = value_bytes[array->item_type];
    if (!width) return ((const tl_value *)array->as.items)[index];
    return number_at((const uint8_t *)array->as.items + index * width, array->item_type);
}

/* Checks that `count` items of at least `width` bytes have been read, before allocating for them. */
static tl_status expect(parser *self, uint64_t count, uint64_t width) {
    const file_start *start = self->start;
    uint64_t end;
    if (!checked_multiply(count, width, &end) || !checked_add(end, self->at, &end) || end > MAX_HEADER_BYTES)
        return OVER_LIMIT(self->error, start->name, MAX_HEADER_BYTES, "bytes in a GGUF header");
    if (end > start->file_size)
        return FAIL(self->error, TL_ERROR_FORMAT,
                    "%s is cut short: it ends inside its header, after %s. Download it again.", start->name,
                    tl_size_format(start->file_size).text);
    self->expected = larger(self->expected, end);
    return end > start->size ? TL_PENDING : TL_OK;
}

static tl_status read_number(parser *self, size_t width, uint64_t *number) {
    TRY(expect(self, 1, width));
    *number = 0;
    memcpy(number, self->start->bytes + self->at, width);
    self->at += width;
    return TL_OK;
}

static tl_status keep_bytes(parser *self, uint64_t count, size_t width, const char **copy) {
    TRY(expect(self, count, width));
    *copy = arena_text(&self->out->memory, (const char *)self->start->bytes + self->at, count * width);
    self->at += count * width;
    return *copy ? TL_OK : OUT_OF_MEMORY(self->error);
}

static tl_status read_string(parser *self, const char **text, uint64_t *size) {
    TRY(read_number(self, self->count_bytes, size));
    return keep_bytes(self, *size, 1, text);
}

static tl_status read_name(parser *self, const char **name) {
    uint64_t size;
    TRY(read_string(self, name, &size));
    if (strlen(*name) == size) return TL_OK;
    return DAMAGED(self->error, self->start->name, "the name \"%s\" in its header holds a zero byte", *name);
}

static tl_status read_type(parser *self, const char *key, tl_value_type *type) {
    uint64_t number;
    TRY(read_number(self, 4, &number));
    if (number >= COUNT_OF(value_bytes))
        return DAMAGED(self->error, self->start->name, "metadata \"%s\" has the unknown type %" PRIu64, key, number);
    *type = (tl_value_type)number;
    return TL_OK;
}

static tl_status read_value(parser *self, const char *key, tl_value_type type, int depth, tl_value *value) {
    *value = (tl_value){.type = type};
    if (type == TL_VALUE_STRING) return read_string(self, &value->as.string, &value->size);
    if (type != TL_VALUE_ARRAY) {
        uint64_t bits;
        TRY(read_number(self, value_bytes[type], &bits));
        *value = number_at((const uint8_t *)&bits, type);
        return TL_OK;
    }

    if (depth == MAX_ARRAY_DEPTH) return OVER_LIMIT(self->error, self->start->name, MAX_ARRAY_DEPTH, "nested arrays");
    TRY(read_type(self, key, &value->item_type));
    TRY(read_number(self, self->count_bytes, &value->size));
    if (value_bytes[value->item_type])
        return keep_bytes(self, value->size, value_bytes[value->item_type], &value->as.string);

    TRY(expect(self, value->size, self->count_bytes));
    tl_value *items = arena_allocate(&self->out->memory, value->size, sizeof *items);
    if (!items) return OUT_OF_MEMORY(self->error);
    for (uint64_t i = 0; i < value->size; i++) TRY(read_value(self, key, value->item_type, depth + 1, &items[i]));
    value->as.items = items;
    return TL_OK;
}

static tl_status read_metadata(parser *self) {
    tl_metadata entry;
    tl_value_type type;
    TRY(read_name(self, &entry.key));
    TRY(read_type(self, entry.key, &type));
    TRY(read_value(self, entry.key, type, 0, &entry.value));
    return header_add_metadata(self->out, self->start, entry, self->error);
}

static tl_status read_tensor(parser *self) {
    uint64_t shape[MAX_DIMENSIONS], rank, ggml_type;
    tl_tensor tensor = {.shape = shape};
    TRY(read_name(self, &tensor.name));
    TRY(read_number(self, 4, &rank));
    if (rank > MAX_DIMENSIONS)
        return DAMAGED(self->error, self->start->name, "tensor \"%s\" passes the limit of %d dimensions", tensor.name,
                       MAX_DIMENSIONS);
    tensor.rank = (uint32_t)rank;
    while (rank) TRY(read_number(self, self->count_bytes, &shape[--rank])); /* stored innermost first */
    TRY(read_number(self, 4, &ggml_type));
    TRY(read_number(self, 8, &tensor.offset));

    const tl_dtype_info *type = dtype_by_ggml_type((uint32_t)ggml_type);
    if (!type)
        return FAIL(self->error, TL_ERROR_UNSUPPORTED,
                    "tensor \"%s\" in %s has ggml type %" PRIu64 ", which ggml has withdrawn, or only a fork or a "
                    "newer release has. Download another quantisation, or upgrade Tensorlift.",
                    tensor.name, self->start->name, ggml_type);
    tensor.dtype = type->dtype;
    return header_add_tensor(self->out, self->start, tensor, self->error);
}

static tl_status read_version(parser *self) {
    uint64_t version;
    TRY(read_number(self, 4, &version));
    if (version && version % (1 << 24) == 0)
        return FAIL(self->error, TL_ERROR_UNSUPPORTED,
                    "%s is a big-endian GGUF file, made for IBM Z. Download the little-endian one, or convert it with "
                    "gguf-convert-endian.",
                    self->start->name);
    if (!version) return DAMAGED(self->error, self->start->name, "its GGUF version is 0");
    if (version > NEWEST_VERSION)
        return FAIL(self->error, TL_ERROR_UNSUPPORTED,
                    "%s has GGUF version %" PRIu64
                    ", and Tensorlift reads 1 to %d. Upgrade it, or download the file again.",
                    self->start->name, version, NEWEST_VERSION);
    self->count_bytes = version == 1 ? 4 : 8;
    return TL_OK;
}

/* Leaves `number` alone if the key is absent. These settings decide which bytes load, so they may not be in doubt. */
static tl_status find_setting(const parser *self, const char *key, uint64_t least, uint64_t most, uint64_t *number) {
    bool found = false;
    for (size_t i = 0; i < self->out->metadata_count; i++) {
        if (strcmp(self->out->metadata[i].key, key) != 0) continue;
        const tl_value *value = &self->out->metadata[i].value;
        const bool whole = value_bytes[value->type] && value->type != TL_VALUE_F32 && value->type != TL_VALUE_F64;
        if (!whole || value->as.u < least || value->as.u > most || (found && value->as.u != *number))
            return DAMAGED(self->error, self->start->name, "%s is not one whole number from %" PRIu64 " to %" PRIu64,
                           key, least, most);
        *number = value->as.u;
        found = true;
    }
    return TL_OK;
}

static tl_status apply_settings(const parser *self) {
    header *out = self->out;
    uint64_t alignment = DEFAULT_ALIGNMENT;
    TRY(find_setting(self, "general.alignment", 1, UINT32_MAX, &alignment));
    TRY(find_setting(self, "split.count", 0, MAX_FILES, &out->split.count));
    if (out->split.count > 1) {
        TRY(find_setting(self, "split.no", 0, out->split.count - 1, &out->split.number));
        TRY(find_setting(self, "split.tensors.count", 0, UINT32_MAX, &out->split.tensors));
    }
    return header_lay_out(out, self->start, round_up(self->at, alignment), alignment, self->error);
}

static tl_status read_header(parser *self) {
    uint64_t tensors, entries;
    TRY(read_version(self));
    TRY(read_number(self, self->count_bytes, &tensors));
    TRY(read_number(self, self->count_bytes, &entries));
    if (tensors > MAX_TENSORS) return OVER_LIMIT(self->error, self->start->name, MAX_TENSORS, "tensors");
    if (entries > MAX_METADATA) return OVER_LIMIT(self->error, self->start->name, MAX_METADATA, "metadata entries");
    self->out->has_metadata = true;

    TRY(expect(self, tensors, self->count_bytes + 16));
    for (uint64_t i = 0; i < entries; i++) TRY(read_metadata(self));
    for (uint64_t i = 0; i < tensors; i++) TRY(read_tensor(self));
    return apply_settings(self);
}

static tl_status parse(const file_start *start, header *out, file_reads *reads, tl_error *error) {
    parser self = {.start = start, .at = MAGIC_BYTES, .out = out, .error = error};
    const tl_status status = read_header(&self);

    /* A vocabulary with its scores and merges takes up to eight times the lengths of its tokens, which are what the
     * first read gets to know of. Growing by a factor also keeps the repeated parsing linear. */
    const uint64_t guess = smaller(8 * self.expected, 2 * self.expected + 16 * MIB);
    reads->start = smaller(guess, smaller(start->file_size, MAX_HEADER_BYTES));
    return status;
}

static bool recognizes(const file_start *start) {
    return start->size >= MAGIC_BYTES && memcmp(start->bytes, "GGUF", MAGIC_BYTES) == 0;
}

const format_reader gguf_reader = {.name = "gguf", .recognizes = recognizes, .parse = parse};
