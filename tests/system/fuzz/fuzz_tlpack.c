/* .tlpack files: as they are, and with every checksum put right, as a forger would. */
#include "base/arithmetic.h"
#include "base/checksum.h"
#include "checkpoint/unpack.h"
#include "codec/lossless.h"
#include "harness.h"
#include "storage/framed.h"

enum { MAX_READ = 3 * LOSSLESS_FRAME_BYTES };

static void seal_frames(const frame_table *table, uint8_t *bytes) {
    for (size_t i = 0; i < table->count; i++) {
        uint8_t *frame = bytes + table->stored_at[i];
        const size_t words = (table->stored_at[i + 1] - table->stored_at[i]) / 8;
        memcpy(frame, &(uint64_t){lossless_plain.checksum(frame, 1, words, table->seed + i)}, 8);
    }
}

/* A range that cuts frames gives the same bytes as the whole. */
static void read_twice(storage_file *file) {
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

static void open_and_read(uint8_t *bytes, size_t size, bool forges) {
    const file_start start = {"the-file", bytes, size, size};
    storage_file *file;
    tl_error error;
    if (!tlpack_recognizes(&start) || storage_open_memory(bytes, size, &file, &error) != TL_OK) return;
    if (succeeded(unpack_file(&file, &start, NULL, &error), &error)) {
        assert(file->frames->stored_at[file->frames->count] < size);
        if (forges) seal_frames(file->frames, bytes);
        read_twice(file);
    }
    storage_release(file);
}

static void check_as_given(const input *given) {
    open_and_read((uint8_t *)given->bytes, given->size, false);
}

static void check_forged(const input *given) {
    if (given->size < TLPACK_HEADER_BYTES) return;
    uint8_t *bytes = exact_copy(given->bytes, given->size);
    memcpy(bytes + TLPACK_HEADER_BYTES - 8, &(uint64_t){checksum(bytes, TLPACK_HEADER_BYTES - 8)}, 8);
    tlpack_header container;
    tl_error error;
    if (tlpack_parse_header(&(file_start){"the-file", bytes, given->size, given->size}, &container, &error) == TL_OK) {
        const size_t size = tlpack_table_bytes(&container);
        tlpack_entry *table = exact_copy(bytes + given->size - size, size);
        tlpack_seal_table(&container, table);
        memcpy(bytes + given->size - size, table, size);
        free(table);
    }
    open_and_read(bytes, given->size, true);
    free(bytes);
}

const fuzz_case fuzz_cases[] = {{'g', check_as_given}, {'f', check_forged}, {0}};
