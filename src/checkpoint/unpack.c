#include "checkpoint/unpack.h"

#include <stdlib.h>

#include "storage/framed.h"

/* `memory` has room for both arrays of offsets, and then for the table. */
static tl_status open_frames(storage_file **file, const file_start *start, const tlpack_header *container,
                             uint64_t *memory, cancel_token *cancel, tl_error *error) {
    const size_t count = container->frame_count, size = tlpack_table_bytes(container);
    uint64_t *decoded_at = memory, *stored_at = memory + count + 1;
    uint8_t *table = (uint8_t *)(stored_at + count + 1);
    storage_file *stored = *file;
    TRY(storage_read_bytes(stored, stored->size - size, size, table, cancel, error));
    TRY(tlpack_parse_table(start, container, table, decoded_at, stored_at, error));
    TRY(framed_open(&(frame_table){stored, &lossless_codec, container->seed, count, decoded_at, stored_at, NULL}, file,
                    error));
    storage_release(stored);
    return TL_OK;
}

tl_status unpack_file(storage_file **file, const file_start *start, cancel_token *cancel, tl_error *error) {
    tlpack_header container;
    TRY(tlpack_parse_header(start, &container, error));
    uint64_t *memory = malloc(2 * (container.frame_count + 1) * sizeof *memory + tlpack_table_bytes(&container));
    const tl_status status =
        memory ? open_frames(file, start, &container, memory, cancel, error) : OUT_OF_MEMORY(error);
    free(memory);
    return status;
}
