/* Whatever its bytes, an entry's header that is found sound describes its file exactly. */
#undef NDEBUG
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/checksum.h"
#include "kv/header.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

enum { CHECKSUM_AT = 16, SIZE_AT = 24, NAME_AT = 40 };

static void judge(const uint8_t *bytes, size_t size) {
    kv_name name = {0};
    if (size >= KV_PREAMBLE) memcpy(&name, bytes + NAME_AT, sizeof name);
    assert(kv_header_extent(bytes, size) >= size);
    kv_header_parent(bytes, size);
    kv_header header;
    if (kv_header_judge(bytes, size, size, &name) != KV_SOUND || !kv_header_decode(bytes, &header)) return;

    assert(header.layer_count && header.size <= size);
    uint64_t left = size - header.size;
    for (size_t i = 0; i < header.layer_count; left -= header.layers[i++].size) assert(header.layers[i].size <= left);
    assert(!left);
    free(header.layers);
}

/* Once as it is, and once with the right checksum, which no fuzzer would find. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    judge(bytes, size);
    uint64_t header_size = 0;
    if (size >= KV_PREAMBLE) memcpy(&header_size, bytes + SIZE_AT, sizeof header_size);
    uint8_t *mended = header_size >= SIZE_AT && header_size <= size ? malloc(size) : NULL;
    if (!mended) return 0;
    const uint64_t sum = checksum(bytes + SIZE_AT, header_size - SIZE_AT);
    memcpy(mended, bytes, size);
    memcpy(mended + CHECKSUM_AT, &sum, sizeof sum);
    judge(mended, size);
    free(mended);
    return 0;
}
