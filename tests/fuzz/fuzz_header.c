/* Any bytes give an error with a message, or tensors that lie in the file and apart. */
#undef NDEBUG
#include <assert.h>
#include <string.h>

#include "base/arithmetic.h"
#include "format/header.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static void walk(const tl_value *value) {
    if (value->type == TL_VALUE_STRING) assert(value->as.string[value->size] == '\0');
    for (uint64_t i = 0; value->type == TL_VALUE_ARRAY && i < value->size; i++) {
        const tl_value item = tl_value_item(value, i);
        walk(&item);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    file_start start = {"fuzz", bytes, smaller(size, FILE_START_LEAST), size};
    header out;
    uint64_t needed;
    tl_error error = {0};
    tl_status status;
    while ((status = header_parse(&start, &out, &needed, &error)) == TL_PENDING) {
        assert(needed > start.size && needed <= size);
        start.size = needed;
    }
    assert(status == TL_OK || (error.code == status && strstr(error.message, "fuzz")));

    uint64_t end = 0;
    for (const tl_tensor *tensor = out.tensors; out.tensors && tensor < out.tensors + out.tensor_count; tensor++) {
        assert(tensor->offset <= size && tensor->bytes <= size - tensor->offset);
        assert(!tensor->bytes || tensor->offset >= end);
        end = larger(end, tensor->bytes ? tensor->offset + tensor->bytes : 0);
    }
    for (size_t i = 0; i < out.metadata_count; i++) walk(&out.metadata[i].value);
    header_release(&out);
    return 0;
}
