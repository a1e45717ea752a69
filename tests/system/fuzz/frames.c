#include "frames.h"

#include "base/arithmetic.h"
#include "codec/lossless.h"

enum { MAX_READ = 3 * LOSSLESS_FRAME_BYTES };

void seal_frames(const frame_table *table, uint8_t *bytes) {
    for (size_t i = 0; i < table->count; i++) {
        uint8_t *frame = bytes + table->stored_at[i];
        const size_t words = frame_stored_size(table, i) / 8;
        memcpy(frame, &(uint64_t){lossless_plain.checksum(frame, 1, words, table->seed + i)}, 8);
    }
}

void read_twice(storage_file *file) {
    const size_t size = smaller(file->size, MAX_READ), third = size / 3;
    uint8_t *whole = malloc(size), *part = malloc(third);
    tl_error error;
    if (succeeded(storage_read_bytes(file, 0, size, whole, NULL, &error), &error)) {
        assert(storage_read_bytes(file, third, third, part, NULL, &error) == TL_OK);
        assert(memcmp(whole + third, part, third) == 0);
    }
    free(whole);
    free(part);
}
