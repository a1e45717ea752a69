/* The field offsets are those of PKWARE's APPNOTE.TXT. */
#include "format/zip.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "format/reader.h"

enum {
    LOCAL_BYTES = 30,
    ENTRY_BYTES = 46,
    END_BYTES = 22,
    LOCATOR_BYTES = 20,
    END64_BYTES = 56,
    TAIL_BYTES = 192 << 10, /* the longest comment, or the directory of 2,000 members */
    ENCRYPTED = 1,
    DESCRIPTOR = 8,
    TORCH_ALIGNMENT = 64,
    MAX_ZIP64_FIELD_BYTES = 28,
};

static uint64_t number(const uint8_t *at, size_t width) {
    uint64_t value = 0;
    memcpy(&value, at, width);
    return value;
}

/* Finds one of a header's extra fields, and sets `size` to its own. */
static const uint8_t *find_field(const uint8_t *fields, size_t *size, const char id[static 2]) {
    for (size_t at = 0, own; at + 4 <= *size; at += 4 + own) {
        own = number(fields + at + 2, 2);
        if (memcmp(fields + at, id, 2) != 0 || own > *size - at - 4) continue;
        *size = own;
        return fields + at + 4;
    }
    return NULL;
}

typedef struct directory_place {
    uint64_t count, size, offset;
} directory_place;

static tl_status find_directory(const file_start *start, file_reads *reads, directory_place *place, tl_error *error) {
    const size_t size = smaller(start->file_size, TAIL_BYTES);
    const uint64_t base = start->file_size - size;
    const uint8_t *tail;
    TRY(file_bytes(start, reads, base, size, &tail, error));
    size_t after = size;
    while (after >= END_BYTES && memcmp(tail + after - END_BYTES, "PK\5\6", 4) != 0) after--;
    if (after < END_BYTES)
        return FAIL(error, TL_ERROR_FORMAT,
                    "%s is cut short or unfinished: it starts as a zip archive, as PyTorch writes, and lacks the "
                    "directory at its end. Download it again.",
                    start->name);

    const uint8_t *end = tail + after - END_BYTES;
    *place = (directory_place){number(end + 10, 2), number(end + 12, 4), number(end + 16, 4)};
    if (end - tail >= LOCATOR_BYTES + END64_BYTES && !memcmp(end - LOCATOR_BYTES, "PK\6\7", 4) &&
        !memcmp(end - LOCATOR_BYTES - END64_BYTES, "PK\6\6", 4)) {
        end -= LOCATOR_BYTES + END64_BYTES;
        *place = (directory_place){number(end + 32, 8), number(end + 40, 8), number(end + 48, 8)};
    }
    const uint64_t reach = base + (uint64_t)(end - tail);
    if (place->size > reach || place->offset != reach - place->size)
        return DAMAGED(error, start->name, "its zip directory is not where it says, so bytes were lost or added");
    if (place->size > MAX_HEADER_BYTES)
        return OVER_LIMIT(error, start->name, MAX_HEADER_BYTES, "bytes in a zip directory");
    if (place->count <= place->size / ENTRY_BYTES) return TL_OK;
    return DAMAGED(error, start->name, "its zip directory is too small for its members");
}

/* False unless `left` bytes hold a whole entry. The name is left to the caller. */
static bool read_entry(const uint8_t *at, size_t left, zip_entry *entry, size_t *size) {
    if (left < ENTRY_BYTES || memcmp(at, "PK\1\2", 4) != 0) return false;
    const size_t name_size = number(at + 28, 2);
    size_t wide_size = number(at + 30, 2);
    *size = ENTRY_BYTES + name_size + wide_size + number(at + 32, 2);
    if (*size > left) return false;

    uint64_t places[] = {number(at + 24, 4), number(at + 20, 4), number(at + 42, 4)};
    const uint8_t *wide = find_field(at + ENTRY_BYTES + name_size, &wide_size, "\1");
    for (size_t i = 0, used = 0; i < COUNT_OF(places) && wide; i++) {
        if (places[i] != UINT32_MAX) continue;
        if (used + 8 > wide_size) return false;
        places[i] = number(wide + used, 8);
        used += 8;
    }
    const uint64_t flags = number(at + 8, 2);
    *entry = (zip_entry){.member = {.size = places[1], .crc32 = (uint32_t)number(at + 16, 4)},
                         .header = places[2],
                         .is_encoded = number(at + 10, 2) || flags & ENCRYPTED,
                         .has_descriptor = flags & DESCRIPTOR};
    return (entry->is_encoded || places[0] == places[1]) && !memchr(at + ENTRY_BYTES, 0, name_size);
}

static int by_offset(const void *left, const void *right) {
    const zip_entry *a = left, *b = right;
    return (a->header > b->header) - (a->header < b->header);
}

static uint64_t after_name(const zip_entry *entry) {
    return entry->header + LOCAL_BYTES + strlen(entry->member.name);
}

tl_status zip_list(const file_start *start, file_reads *reads, arena *memory, zip_directory *out, tl_error *error) {
    directory_place place;
    const uint8_t *bytes;
    TRY(find_directory(start, reads, &place, error));
    TRY(file_bytes(start, reads, place.offset, place.size, &bytes, error));
    *out = (zip_directory){arena_allocate(memory, place.count, sizeof *out->entries), place.count};
    if (!out->entries) return OUT_OF_MEMORY(error);
    for (size_t i = 0, at = 0, size; i < out->count; i++, at += size) {
        zip_entry *entry = &out->entries[i];
        if (!read_entry(bytes + at, place.size - at, entry, &size))
            return DAMAGED(error, start->name, "entry %zu of its zip directory is malformed", i + 1);
        entry->member.name = arena_text(memory, (const char *)bytes + at + ENTRY_BYTES, number(bytes + at + 28, 2));
        if (!entry->member.name) return OUT_OF_MEMORY(error);
    }
    qsort(out->entries, out->count, sizeof *out->entries, by_offset);
    for (size_t i = out->count; i--;) {
        zip_entry *entry = &out->entries[i];
        entry->end = i + 1 < out->count ? entry[1].header : place.offset;
        if (entry->header > entry->end || entry->member.size > entry->end ||
            after_name(entry) > entry->end - entry->member.size)
            return DAMAGED(error, start->name, "its member \"%s\" overlaps what follows it", entry->member.name);
    }
    return TL_OK;
}

/* PyTorch's writer aligns each member with a field named "FB". */
static bool is_written_by_torch(const file_start *start) {
    if (start->size < LOCAL_BYTES) return false;
    const size_t fields = LOCAL_BYTES + number(start->bytes + 26, 2);
    size_t size = number(start->bytes + 28, 2);
    return fields + size <= start->size && find_field(start->bytes + fields, &size, "FB");
}

/* Only a member's local header says where its data starts, and reading each is a round trip. But PyTorch leaves no
 * gaps: the data ends at a descriptor of 16 or 24 bytes before the next member, and starts at the first aligned offset
 * after its padding field. Returns the offset on which both ends agree, or 0. */
static uint64_t deduce_offset(const zip_entry *entry, bool by_torch) {
    const uint64_t earliest = after_name(entry), room = entry->end - entry->member.size - earliest;
    if (!room || !entry->member.size) return earliest;
    for (uint64_t descriptor = 16; by_torch && entry->has_descriptor && descriptor <= 24; descriptor += 8) {
        const uint64_t fields = room - smaller(room, descriptor);
        if ((earliest + fields) % TORCH_ALIGNMENT == 0 && fields >= 4 &&
            fields < 4 + TORCH_ALIGNMENT + (descriptor == 24 ? MAX_ZIP64_FIELD_BYTES : 0))
            return earliest + fields;
    }
    return 0;
}

static tl_status read_offset(const file_start *start, file_reads *reads, zip_entry *entry, tl_error *error) {
    const uint8_t *local;
    TRY(file_bytes(start, reads, entry->header, LOCAL_BYTES, &local, error));
    archive_member *member = &entry->member;
    member->offset = after_name(entry) + number(local + 28, 2);
    if (!memcmp(local, "PK\3\4", 4) && number(local + 26, 2) == strlen(member->name) &&
        member->offset + member->size <= entry->end)
        return TL_OK;
    return DAMAGED(error, start->name, "its member \"%s\" is not where the zip directory says", member->name);
}

tl_status zip_locate(const file_start *start, file_reads *reads, zip_directory *directory, tl_error *error) {
    const bool by_torch = is_written_by_torch(start);
    tl_status outcome = TL_OK;
    for (zip_entry *entry = directory->entries; entry < directory->entries + directory->count; entry++) {
        entry->member.offset = deduce_offset(entry, by_torch);
        const tl_status status = entry->member.offset ? TL_OK : read_offset(start, reads, entry, error);
        if (status != TL_OK && status != TL_PENDING) return status;
        if (status == TL_PENDING) outcome = status;
    }
    return outcome;
}
