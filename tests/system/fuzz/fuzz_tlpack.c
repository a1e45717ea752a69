/* .tlpack files: as they are, and with every checksum put right, as a forger would. */
#include "base/checksum.h"
#include "checkpoint/unpack.h"
#include "frames.h"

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
