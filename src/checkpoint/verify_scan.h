/* Checks one file's tensors and zip members as the engine's workers read it, in any order. */
#pragma once

#include "checkpoint/verify_values.h"
#include "engine/extent.h"
#include "format/header.h"

/* Ranges that are shown to it must start and end at multiples of this, or at the end of the file. */
enum { SCAN_UNIT = 4096 };

typedef struct file_scan file_scan;

/* `table` must outlive it. NULL if out of memory. */
file_scan *file_scan_create(const header *table);
void file_scan_destroy(file_scan *self); /* accepts NULL */

/* Takes each of the file's bytes once. Thread-safe. */
tl_status file_scan_add(file_scan *self, uint64_t offset, const uint8_t *bytes, size_t size, tl_error *error);

/* False if it is no zip archive, or was written without CRCs. */
bool file_scan_has_crcs(const file_scan *self);

/* The results, by index in the table. Of tied tensors, only the first has any. */
value_counts file_scan_counts(const file_scan *self, size_t tensor);
bool file_scan_member_matches(const file_scan *self, size_t member);
