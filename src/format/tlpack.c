#include "format/tlpack.h"

#include <inttypes.h>
#include <string.h>

#include "base/checksum.h"
#include "codec/codec.h"
#include "format/reader.h"

/* As a safetensors header's length it is absurd, and 0xFF is neither a pickle opcode nor UTF-8. */
static const uint8_t MAGIC[8] = {0xFF, 'T', 'L', 'P', 'A', 'C', 'K', '\n'};

enum { VERSION = 1 };

/* Every version starts with these 48 bytes. */
typedef struct stored_header {
    uint8_t magic[sizeof MAGIC];
    uint64_t version;
    tlpack_header container;
    uint64_t checksum;
} stored_header;

typedef struct table_end {
    uint64_t checksum;
    uint8_t magic[sizeof MAGIC];
} table_end;

_Static_assert(sizeof(stored_header) == TLPACK_HEADER_BYTES && TLPACK_HEADER_BYTES % CODEC_ALIGNMENT == 0, "layout");

static uint64_t header_checksum(const stored_header *stored) {
    return checksum(stored, offsetof(stored_header, checksum));
}

static uint64_t table_checksum(const tlpack_header *container, const void *table) {
    return checksum_seeded(table, container->frame_count * sizeof(tlpack_entry), container->seed);
}

static tl_status report_lost_end(const file_start *start, tl_error *error) {
    return FAIL(error, TL_ERROR_FORMAT,
                "%s is cut short, or its end is damaged: its %" PRIu64
                " bytes do not end with a frame table. Download it again.",
                start->name, start->file_size);
}

bool tlpack_recognizes(const file_start *start) {
    return start->size >= sizeof MAGIC && memcmp(start->bytes, MAGIC, sizeof MAGIC) == 0;
}

size_t tlpack_table_bytes(const tlpack_header *container) {
    return container->frame_count * sizeof(tlpack_entry) + sizeof(table_end);
}

tl_status tlpack_parse_header(const file_start *start, tlpack_header *out, tl_error *error) {
    stored_header stored;
    if (start->size < sizeof stored) return report_lost_end(start, error);
    memcpy(&stored, start->bytes, sizeof stored);
    if (stored.checksum != header_checksum(&stored))
        return DAMAGED(error, start->name, "its header does not match its checksum");
    if (stored.version != VERSION)
        return FAIL(error, TL_ERROR_UNSUPPORTED,
                    "%s is a .tlpack file of version %" PRIu64 ", and this Tensorlift reads version %d. Upgrade "
                    "Tensorlift.",
                    start->name, stored.version, VERSION);
    *out = stored.container;
    if (out->frame_count > MAX_FRAMES) return OVER_LIMIT(error, start->name, MAX_FRAMES, "frames");
    const uint64_t min_size = sizeof stored + out->frame_count * LOSSLESS_HEADER_BYTES + tlpack_table_bytes(out);
    return start->file_size < min_size ? report_lost_end(start, error) : TL_OK;
}

static bool suits_codec(tlpack_entry entry) {
    return entry.decoded && entry.decoded <= LOSSLESS_FRAME_BYTES && entry.stored >= LOSSLESS_HEADER_BYTES &&
           entry.stored <= lossless_codec.bound(entry.decoded) && entry.stored % CODEC_ALIGNMENT == 0;
}

tl_status tlpack_parse_table(const file_start *start, const tlpack_header *container, const uint8_t *table,
                             uint64_t *decoded_at, uint64_t *stored_at, tl_error *error) {
    const size_t count = container->frame_count;
    table_end end;
    memcpy(&end, table + count * sizeof(tlpack_entry), sizeof end);
    if (memcmp(end.magic, MAGIC, sizeof MAGIC) != 0) return report_lost_end(start, error);
    if (end.checksum != table_checksum(container, table))
        return DAMAGED(error, start->name, "its frame table does not match its checksum");

    decoded_at[0] = 0;
    stored_at[0] = TLPACK_HEADER_BYTES;
    for (size_t i = 0; i < count; i++) {
        tlpack_entry entry;
        memcpy(&entry, table + i * sizeof entry, sizeof entry);
        if (!suits_codec(entry)) return DAMAGED(error, start->name, "frame %zu has impossible sizes", i);
        decoded_at[i + 1] = decoded_at[i] + entry.decoded;
        stored_at[i + 1] = stored_at[i] + entry.stored;
    }
    const uint64_t described = stored_at[count] + tlpack_table_bytes(container);
    if (described != start->file_size)
        return DAMAGED(error, start->name, "its frame table describes %" PRIu64 " bytes, and the file has %" PRIu64,
                       described, start->file_size);
    if (decoded_at[count] != container->size)
        return DAMAGED(error, start->name, "its frames hold %" PRIu64 " bytes, and its header says %" PRIu64,
                       decoded_at[count], container->size);
    return TL_OK;
}

void tlpack_write_header(const tlpack_header *container, uint8_t out[TLPACK_HEADER_BYTES]) {
    stored_header stored = {.version = VERSION, .container = *container};
    memcpy(stored.magic, MAGIC, sizeof MAGIC);
    stored.checksum = header_checksum(&stored);
    memcpy(out, &stored, sizeof stored);
}

void tlpack_seal_table(const tlpack_header *container, tlpack_entry *table) {
    table_end end = {.checksum = table_checksum(container, table)};
    memcpy(end.magic, MAGIC, sizeof MAGIC);
    memcpy(table + container->frame_count, &end, sizeof end);
}
