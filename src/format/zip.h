/* Finds the members of a zip archive, zip64 included, in as few reads as possible. It decompresses nothing. */
#pragma once

#include "format/header.h"

typedef struct zip_entry {
    archive_member member; /* its offset is 0 until zip_locate */
    uint64_t header;       /* the offset of its local header */
    uint64_t end;          /* where the next member, or the directory, starts */
    bool is_encoded;       /* compressed or encrypted */
    bool has_descriptor;   /* its sizes follow its data */
} zip_entry;

typedef struct zip_directory {
    zip_entry *entries; /* by offset */
    size_t count;
} zip_directory;

/* Both may return TL_PENDING, as header_parse does. The entries and their names are put in `memory`. */
tl_status zip_list(const file_start *start, file_reads *reads, arena *memory, zip_directory *out, tl_error *error);
tl_status zip_locate(const file_start *start, file_reads *reads, zip_directory *directory, tl_error *error);
