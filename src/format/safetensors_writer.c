#include "format/safetensors_writer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/builder.h"
#include "format/header.h"
#include "os/system.h"

enum { LENGTH_BYTES = 8 };

/* JSON by hand: jansson spells escapes differently from the package, and would hold a tree of the whole header. */
static void put(builder *out, const char *text) {
    builder_add(out, text, strlen(text));
}

static void put_number(builder *out, uint64_t number) {
    char digits[20], *first = digits + sizeof digits; /* printf would take most of a header's time */
    do *--first = (char)('0' + number % 10);
    while (number /= 10);
    builder_add(out, first, (size_t)(digits + sizeof digits - first));
}

static void put_string(builder *out, const char *text) {
    static const char special[] = "\"\\\b\f\n\r\t", escaped[] = "\"\\bfnrt";
    put(out, "\"");
    for (;; text++) {
        const char *plain = text;
        while ((uint8_t)*text >= ' ' && *text != '"' && *text != '\\') text++;
        builder_add(out, plain, (size_t)(text - plain));
        if (!*text) break;
        const char *known = strchr(special, *text);
        if (known)
            builder_print(out, "\\%c", escaped[known - special]);
        else
            builder_print(out, "\\u%04x", (uint8_t)*text);
    }
    put(out, "\"");
}

/* Moves the text into the layout, as the start of a file. */
static tl_status finish_text(layout *self, builder *text, layout_file *file, tl_error *error) {
    file->head = text->failed ? NULL : arena_text(&self->memory, text->bytes, text->size);
    file->size = file->head_size = text->size;
    builder_release(text);
    return file->head ? TL_OK : OUT_OF_MEMORY(error);
}

/* What passed a reader's limit could be saved, and never loaded again. */
static tl_status check_limit(size_t count, int most, const char *what, tl_error *error) {
    if (count <= (size_t)most) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "a checkpoint can have %d %s, not %zu: save it with fewer", most, what,
                count);
}

static tl_status check_text(const char *text, const char *what, tl_error *error) {
    if (!text) return FAIL(error, TL_ERROR_ARGUMENT, "a %s is NULL", what);
    uint32_t code;
    for (size_t at = 0, size = strlen(text), width; at < size; at += width) {
        width = text_decode(text + at, size - at, &code);
        if (!width) return FAIL(error, TL_ERROR_ARGUMENT, "the %s \"%s\" is not UTF-8, as JSON needs", what, text);
    }
    return TL_OK;
}

static int by_text(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Checks `count` names that lie `stride` bytes apart. */
static tl_status check_names(const void *first, size_t count, size_t stride, const char *what, tl_error *error) {
    const char **names = calloc(count + 1, sizeof *names);
    if (!names) return OUT_OF_MEMORY(error);
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && status == TL_OK; i++) {
        memcpy(&names[i], (const char *)first + i * stride, sizeof *names);
        status = check_text(names[i], what, error);
    }
    if (status == TL_OK) qsort(names, count, sizeof *names, by_text);
    for (size_t i = 1; i < count && status == TL_OK; i++)
        if (strcmp(names[i - 1], names[i]) == 0)
            status = FAIL(error, TL_ERROR_ARGUMENT, "the %s \"%s\" is given twice", what, names[i]);
    free(names);
    return status;
}

static tl_status check_metadata(const tl_writer_options *options, tl_error *error) {
    if (!options->metadata) return TL_OK;
    TRY(check_limit(options->metadata_count, MAX_METADATA, "metadata entries", error));
    for (size_t i = 0; i < options->metadata_count; i++)
        TRY(check_text(options->metadata[2 * i + 1], "metadata value", error));
    return check_names(options->metadata, options->metadata_count, 2 * sizeof(char *), "metadata key", error);
}

static tl_status measure_tensor(const tl_declaration *tensor, uint64_t *bytes, tl_error *error) {
    const char *name = tensor->name;
    if (strcmp(name, "__metadata__") == 0)
        return FAIL(error, TL_ERROR_ARGUMENT, "safetensors keeps the name %s for itself: rename that tensor", name);
    const tl_dtype_info *type = tl_dtype_describe(tensor->dtype);
    if (!type || (tensor->rank && !tensor->shape))
        return FAIL(error, TL_ERROR_ARGUMENT, "tensor \"%s\" needs a dtype and a shape", name);
    if (type->quantized)
        return FAIL(error, TL_ERROR_UNSUPPORTED,
                    "tensor \"%s\" is %s, which safetensors cannot hold: expand it, or save its blocks as U8", name,
                    type->name);

    if (tensor->rank > MAX_DIMENSIONS)
        return FAIL(error, TL_ERROR_ARGUMENT, "tensor \"%s\" has %u dimensions, and the limit is %d: reshape it", name,
                    tensor->rank, MAX_DIMENSIONS);

    uint64_t elements;
    if (!shape_count_elements(tensor->shape, tensor->rank, &elements) ||
        !checked_multiply(elements / type->block_elements, type->block_bytes, bytes) || *bytes > MAX_DATA_BYTES)
        return FAIL(error, TL_ERROR_ARGUMENT, "tensor \"%s\" has a shape that no file could hold", name);
    if (elements % type->block_elements)
        return FAIL(error, TL_ERROR_ARGUMENT, "tensor \"%s\" has %" PRIu64 " %s elements, which end inside a byte",
                    name, elements, type->name);
    return TL_OK;
}

static tl_status assign_files(layout *self, const tl_declaration *tensors, uint64_t shard_size, tl_error *error) {
    uint64_t filled = 0;
    self->file_count = 1;
    for (size_t i = 0; i < self->tensor_count; i++) {
        layout_tensor *tensor = &self->tensors[i];
        TRY(measure_tensor(&tensors[i], &tensor->bytes, error));
        tensor->dtype = tensors[i].dtype;
        self->bytes += tensor->bytes;
        if (self->bytes > MAX_DATA_BYTES)
            return FAIL(error, TL_ERROR_ARGUMENT, "the tensors are more than any disk holds");
        tensor->name = arena_text(&self->memory, tensors[i].name, strlen(tensors[i].name));
        if (!tensor->name) return OUT_OF_MEMORY(error);

        if (shard_size && filled && tensor->bytes && filled + tensor->bytes > shard_size) {
            self->file_count++;
            filled = 0;
        }
        filled += tensor->bytes;
        tensor->file = self->file_count - 1;
    }
    return check_limit(self->file_count, MAX_FILES, "shards", error);
}

typedef struct entry {
    const tl_declaration *declared;
    layout_tensor *placed;
} entry;

/* The widest type comes first, which aligns every tensor. tl_dtype numbers the types in the package's own order. */
static int by_type_and_name(const void *left, const void *right) {
    const tl_declaration *a = ((const entry *)left)->declared, *b = ((const entry *)right)->declared;
    if (a->dtype != b->dtype) return a->dtype > b->dtype ? -1 : 1;
    return strcmp(a->name, b->name);
}

static void put_pair(builder *out, const char *key, const char *value) {
    put_string(out, key);
    put(out, ":");
    put_string(out, value);
}

static void put_metadata(builder *out, const tl_writer_options *options, const char *save_id) {
    put(out, "\"__metadata__\":{");
    /* accelerate takes a file with no table for PyTorch's, and refuses one whose table names no format. */
    if (!options->metadata) put_pair(out, "format", "pt");
    size_t count = !options->metadata;
    for (size_t i = 0; options->metadata && i < options->metadata_count; i++) {
        const char *const *pair = &options->metadata[2 * i];
        if (*save_id && strcmp(pair[0], SAVE_ID_KEY) == 0) continue;
        if (count++) put(out, ",");
        put_pair(out, pair[0], pair[1]);
    }
    if (*save_id && count) put(out, ",");
    if (*save_id) put_pair(out, SAVE_ID_KEY, save_id);
    put(out, "}");
}

static void put_tensor(builder *out, const entry *tensor) {
    put_string(out, tensor->declared->name);
    put(out, ":{\"dtype\":");
    put_string(out, tl_dtype_describe(tensor->declared->dtype)->name);
    put(out, ",\"shape\":[");
    for (uint32_t i = 0; i < tensor->declared->rank; i++) {
        if (i) put(out, ",");
        put_number(out, tensor->declared->shape[i]);
    }
    put(out, "],\"data_offsets\":[");
    put_number(out, tensor->placed->offset);
    put(out, ",");
    put_number(out, tensor->placed->offset + tensor->placed->bytes);
    put(out, "]}");
}

static tl_status lay_out_file(layout *self, entry *entries, size_t count, const tl_writer_options *options,
                              layout_file *file, tl_error *error) {
    qsort(entries, count, sizeof *entries, by_type_and_name);
    builder text = {0};
    uint64_t data_bytes = 0;
    builder_add(&text, (const char[LENGTH_BYTES]){0}, LENGTH_BYTES);
    put(&text, "{");
    const bool has_table = options->metadata || *self->save_id;
    if (has_table) put_metadata(&text, options, self->save_id);
    for (size_t i = 0; i < count; i++) {
        entries[i].placed->offset = data_bytes;
        data_bytes += entries[i].placed->bytes;
        if (i || has_table) put(&text, ",");
        put_tensor(&text, &entries[i]);
    }
    put(&text, "}");
    builder_add(&text, "       ", round_up(text.size, LENGTH_BYTES) - text.size);
    TRY(finish_text(self, &text, file, error));

    const uint64_t length = file->head_size - LENGTH_BYTES;
    if (length > MAX_SAFETENSORS_HEADER_BYTES)
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "the header would take %s, and safetensors allows 100 MB: save in shards, or with less metadata",
                    tl_size_format(length).text);
    for (size_t i = 0; i < LENGTH_BYTES; i++) file->head[i] = (char)(length >> 8 * i);
    for (size_t i = 0; i < count; i++) entries[i].placed->offset += file->head_size;
    file->size += data_bytes;
    return TL_OK;
}

static tl_status lay_out_files(layout *self, const tl_declaration *tensors, const tl_writer_options *options,
                               tl_error *error) {
    self->files = arena_allocate(&self->memory, self->file_count, sizeof *self->files);
    entry *entries = calloc(self->tensor_count + 1, sizeof *entries);
    tl_status status = self->files && entries ? TL_OK : OUT_OF_MEMORY(error);
    for (size_t file = 0, next = 0; file < self->file_count && status == TL_OK; file++) {
        size_t count = 0;
        for (; next < self->tensor_count && self->tensors[next].file == file; next++)
            entries[count++] = (entry){&tensors[next], &self->tensors[next]};
        status = lay_out_file(self, entries, count, options, &self->files[file], error);
    }
    free(entries);
    return status;
}

tl_status layout_make(const tl_declaration *tensors, size_t count, const tl_writer_options *options, layout *made,
                      tl_error *error) {
    *made = (layout){.tensor_count = count};
    if (count && !tensors) return FAIL(error, TL_ERROR_ARGUMENT, "the declarations are NULL");
    TRY(check_limit(count, MAX_TENSORS, "tensors", error));
    TRY(check_names(count ? &tensors->name : NULL, count, sizeof *tensors, "tensor name", error));
    TRY(check_metadata(options, error));
    made->tensors = arena_allocate(&made->memory, count + 1, sizeof *made->tensors);
    if (!made->tensors) return OUT_OF_MEMORY(error);
    TRY(assign_files(made, tensors, options->shard_size, error));
    if (made->file_count > 1) {
        if (options->metadata) TRY(check_limit(options->metadata_count, MAX_METADATA - 1, "metadata entries", error));
        uint64_t id[2];
        os_random(id, sizeof id);
        text_print(made->save_id, sizeof made->save_id, "%016" PRIx64 "%016" PRIx64, id[0], id[1]);
    }
    return lay_out_files(made, tensors, options, error);
}

tl_status layout_index(layout *self, const char *const *file_names, layout_file *index, tl_error *error) {
    for (size_t i = 0; i < self->file_count; i++) TRY(check_text(file_names[i], "shard name", error));
    builder text = {0};
    put(&text, "{\n  \"metadata\": {\n    \"total_size\": ");
    put_number(&text, self->bytes);
    put(&text, ",\n    \"" SAVE_ID_KEY "\": ");
    put_string(&text, self->save_id);
    put(&text, "\n  },\n  \"weight_map\": {");
    for (size_t i = 0; i < self->tensor_count; i++) {
        put(&text, i ? ",\n    " : "\n    ");
        put_string(&text, self->tensors[i].name);
        put(&text, ": ");
        put_string(&text, file_names[self->tensors[i].file]);
    }
    put(&text, "\n  }\n}\n");
    TRY(finish_text(self, &text, index, error));
    return check_limit(index->size, MAX_HEADER_BYTES, "bytes in its index", error);
}

void layout_release(layout *self) {
    arena_release(&self->memory);
    *self = (layout){0};
}
