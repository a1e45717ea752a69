#include "format/reader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/array.h"

static const format_reader *const readers[] = {&gguf_reader, &safetensors_reader, &pytorch_reader};

static int compare_ranges(const void *left, const void *right) {
    const file_range *a = left, *b = right;
    if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
    return (a->size > b->size) - (a->size < b->size);
}

/* Only the last range that starts at or before the offset is tried. If this very range was asked for, that has it. */
tl_status file_bytes(const file_start *start, file_reads *reads, uint64_t offset, size_t size, const uint8_t **bytes,
                     tl_error *error) {
    size_t low = 0;
    for (size_t high = reads->done; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (reads->ranges[middle].offset <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    const file_range *near = low ? &reads->ranges[low - 1] : NULL;
    if (!size || offset + size <= start->size) {
        *bytes = start->bytes + (size ? offset : 0);
        return TL_OK;
    }
    if (near && offset + size <= near->offset + near->size) {
        *bytes = near->bytes + (offset - near->offset);
        return TL_OK;
    }
    if (!ARRAY_RESERVE(reads->ranges, reads->capacity, reads->count + 1)) return OUT_OF_MEMORY(error);
    reads->ranges[reads->count++] = (file_range){.offset = offset, .size = size};
    return TL_PENDING;
}

void file_reads_release(file_reads *self) {
    for (size_t i = 0; i < self->count; i++) free(self->ranges[i].bytes);
    free(self->ranges);
    *self = (file_reads){0};
}

tl_status header_parse(const file_start *start, header *out, file_reads *reads, tl_error *error) {
    *out = (header){0};
    if (reads->done < reads->count) qsort(reads->ranges, reads->count, sizeof *reads->ranges, compare_ranges);
    reads->done = reads->count;
    for (size_t i = 0; i < COUNT_OF(readers); i++) {
        if (!readers[i]->recognizes(start)) continue;
        out->format = readers[i]->name;
        const tl_status status = readers[i]->parse(start, out, reads, error);
        if (status != TL_OK) header_release(out);
        out->is_unsupported = status == TL_ERROR_UNSUPPORTED;
        return status;
    }
    return diagnose(start, error);
}

void header_release(header *self) {
    free(self->tensors);
    free(self->metadata);
    text_list_release(&self->warnings);
    arena_release(&self->memory);
    *self = (header){0};
}

const char *header_find_text(const header *self, const char *key) {
    for (size_t i = self->metadata_count; i--;) {
        const tl_value *value = &self->metadata[i].value;
        if (strcmp(self->metadata[i].key, key) == 0) return value->type == TL_VALUE_STRING ? value->as.string : NULL;
    }
    return NULL;
}

void report_damage(tl_error *error, const char *name) {
    if (error)
        error_set(error, TL_ERROR_FORMAT, "%s is damaged: %s. Download it again, or export it anew.", name,
                  error->message);
}

tl_status report_cut_short(const file_start *start, uint64_t described, tl_error *error) {
    return FAIL(error, TL_ERROR_FORMAT,
                "%s is cut short by %s: its header describes %s, the file has %s. Download it again.", start->name,
                tl_size_format(described - start->file_size).text, tl_size_format(described).text,
                tl_size_format(start->file_size).text);
}

/* Even an empty tensor's other dimensions must have a product, for strides to be worked out from them. */
bool shape_count_elements(const uint64_t *shape, uint32_t rank, uint64_t *elements) {
    bool empty = false;
    *elements = 1;
    for (uint32_t i = 0; i < rank; i++) {
        empty |= shape[i] == 0;
        if (!checked_multiply(*elements, larger(shape[i], 1), elements) || *elements > INT64_MAX) return false;
    }
    if (empty) *elements = 0;
    return true;
}

tl_status header_add_tensor(header *self, const file_start *start, tl_tensor tensor, tl_error *error) {
    if (self->tensor_count == MAX_TENSORS) return OVER_LIMIT(error, start->name, MAX_TENSORS, "tensors");
    const tl_dtype_info *type = tl_dtype_describe(tensor.dtype);
    uint64_t elements;
    if (!shape_count_elements(tensor.shape, tensor.rank, &elements) ||
        !checked_multiply(elements / type->block_elements, type->block_bytes, &tensor.bytes))
        return DAMAGED(error, start->name, "the shape of tensor \"%s\" overflows 64 bits", tensor.name);

    const uint64_t in_blocks = type->quantized && tensor.rank ? tensor.shape[tensor.rank - 1] : elements;
    if (in_blocks % type->block_elements)
        return DAMAGED(error, start->name, "the shape of tensor \"%s\" does not fill whole blocks of %u %s elements",
                       tensor.name, type->block_elements, type->name);

    uint64_t *shape = arena_allocate(&self->memory, tensor.rank, sizeof *shape);
    if (!shape || !ARRAY_RESERVE(self->tensors, self->tensor_capacity, self->tensor_count + 1))
        return OUT_OF_MEMORY(error);
    if (!tensor.strides) tensor.stored_bytes = tensor.bytes;
    tensor.shape = memcpy(shape, tensor.shape, tensor.rank * sizeof *shape);
    self->tensors[self->tensor_count++] = tensor;
    return TL_OK;
}

tl_status header_add_metadata(header *self, const file_start *start, tl_metadata entry, tl_error *error) {
    if (self->metadata_count == MAX_METADATA) return OVER_LIMIT(error, start->name, MAX_METADATA, "metadata entries");
    if (!ARRAY_RESERVE(self->metadata, self->metadata_capacity, self->metadata_count + 1)) return OUT_OF_MEMORY(error);
    self->metadata[self->metadata_count++] = entry;
    return TL_OK;
}

int tensors_compare_views(const tl_tensor *a, const tl_tensor *b) {
    if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
    if (a->bytes != b->bytes) return a->bytes < b->bytes ? -1 : 1;
    if (!a->bytes) return 0;
    if (a->dtype != b->dtype) return a->dtype < b->dtype ? -1 : 1;
    if (a->rank != b->rank) return a->rank < b->rank ? -1 : 1;
    if (!a->strides != !b->strides) return a->strides ? 1 : -1;
    const int order = memcmp(a->shape, b->shape, a->rank * sizeof *a->shape);
    return order || !a->strides ? order : memcmp(a->strides, b->strides, a->rank * sizeof *a->strides);
}

bool tensors_are_tied(const tl_tensor *a, const tl_tensor *b) {
    return a->bytes && tensors_compare_views(a, b) == 0;
}

static int compare_places(const void *left, const void *right) {
    const tl_tensor *a = left, *b = right;
    const int order = tensors_compare_views(a, b);
    return order ? order : strcmp(a->name, b->name);
}

static void sort_by_offset(header *self) {
    size_t sorted = 1;
    while (sorted < self->tensor_count && compare_places(&self->tensors[sorted - 1], &self->tensors[sorted]) <= 0)
        sorted++;
    if (sorted < self->tensor_count) qsort(self->tensors, self->tensor_count, sizeof *self->tensors, compare_places);
}

tl_status header_lay_out(header *self, const file_start *start, uint64_t data_start, uint64_t alignment,
                         tl_error *error) {
    sort_by_offset(self);
    const char *last = NULL;
    uint64_t end = 0;
    for (size_t i = 0; i < self->tensor_count; i++) {
        tl_tensor *tensor = &self->tensors[i];
        const uint64_t offset = tensor->offset;
        if (offset > MAX_DATA_BYTES || tensor->bytes > MAX_DATA_BYTES)
            return DAMAGED(error, start->name, "tensor \"%s\" lies beyond the end of any file", tensor->name);
        tensor->offset = smaller(data_start + offset, start->file_size); /* an empty one may point anywhere */
        if (!tensor->bytes) continue;
        if (offset < end) return DAMAGED(error, start->name, "tensors \"%s\" and \"%s\" overlap", last, tensor->name);
        if (offset > round_up(end, alignment))
            return DAMAGED(error, start->name, "it has %" PRIu64 " surplus bytes before tensor \"%s\"",
                           offset - round_up(end, alignment), tensor->name);
        end = offset + tensor->bytes;
        last = tensor->name;
    }
    if (end && data_start + end > start->file_size) return report_cut_short(start, data_start + end, error);

    self->excess = start->file_size - smaller(start->file_size, data_start + round_up(end, alignment));
    return TL_OK;
}
