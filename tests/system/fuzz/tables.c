#include "tables.h"

#include "base/arithmetic.h"

static void check_value(const tl_value *value) {
    assert(value->type <= TL_VALUE_F64);
    if (value->type == TL_VALUE_STRING) assert(value->as.string[value->size] == '\0');
    if (value->type == TL_VALUE_BOOL) assert(value->as.u <= 1);
    for (uint64_t i = 0; value->type == TL_VALUE_ARRAY && i < value->size; i++) {
        const tl_value item = tl_value_item(value, i);
        assert(item.type == value->item_type);
        check_value(&item);
    }
}

static void check_size(const tl_tensor *tensor) {
    const tl_dtype_info *type = tl_dtype_describe(tensor->dtype);
    uint64_t elements = 1;
    assert(type && tensor->rank <= MAX_DIMENSIONS);
    for (uint32_t i = 0; i < tensor->rank; i++) assert(checked_multiply(elements, tensor->shape[i], &elements));
    uint64_t last = 0;
    for (uint32_t i = 0; tensor->strides && i < tensor->rank; i++) last += (tensor->shape[i] - 1) * tensor->strides[i];
    assert(tensor->stored_bytes == (tensor->strides ? (last + 1) * type->block_bytes : tensor->bytes));
    assert((unsigned __int128)elements * type->block_bytes == (unsigned __int128)tensor->bytes * type->block_elements);
}

static void check_table(const header *table, uint64_t file_size) {
    uint64_t end = 8; /* no header is shorter */
    for (size_t i = 0; i < table->tensor_count; i++) {
        const tl_tensor *tensor = &table->tensors[i];
        check_size(tensor);
        assert(tensor->offset <= file_size && tensor->stored_bytes <= file_size - tensor->offset);
        if (!tensor->bytes) continue;
        assert(tensor->offset >= end || strcmp(table->format, "pytorch") == 0);
        end = larger(end, tensor->offset + tensor->stored_bytes);
    }
    for (const archive_member *next = table->members; next && next < table->members + table->member_count; next++)
        assert(next->offset <= file_size && next->size <= file_size - next->offset);
    assert(table->excess <= file_size - end);
    assert(table->split.count < 2 || table->split.number < table->split.count);
    for (size_t i = 0; i < table->metadata_count; i++) check_value(&table->metadata[i].value);
    for (size_t i = 0; i < table->warnings.count; i++) assert_printable(table->warnings.items[i]);
}

bool parse_and_check(const uint8_t *bytes, size_t size, uint64_t file_size, header *out) {
    tl_error error;
    tl_status status = TL_PENDING;
    file_reads reads = {.start = smaller(file_size, MIN_FILE_START)};
    for (uint64_t had = 0; status == TL_PENDING;) {
        if (had && (reads.done == reads.count ? had >= size : size < file_size)) break;
        for (size_t i = reads.done; i < reads.count; i++) {
            file_range *range = &reads.ranges[i];
            assert(range->offset <= size && range->size <= size - range->offset);
            range->bytes = exact_copy(bytes + range->offset, range->size);
        }
        had = reads.start < size ? reads.start : larger(size, smaller(reads.start, MIN_FILE_START));
        uint8_t *piece = memcpy(calloc(had, 1), bytes, smaller(had, size));
        status = header_parse(&(file_start){"the-file", piece, had, file_size}, out, &reads, &error);
        free(piece);
        assert(status != TL_PENDING || reads.done < reads.count || (reads.start > had && reads.start <= file_size));
    }
    file_reads_release(&reads);
    if (status == TL_PENDING) return false;
    if (!succeeded(status, &error)) {
        assert(strstr(error.message, "the-file") || strstr(error.message, "..."));
        return false;
    }
    check_table(out, file_size);
    return true;
}

void check_file(const input *given) {
    header table;
    if (parse_and_check(given->bytes, given->size, given->size, &table)) header_release(&table);
}
