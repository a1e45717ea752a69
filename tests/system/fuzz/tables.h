/* What holds for the table of tensors that any format gives. */
#ifndef TESTS_FUZZ_TABLES_H
#define TESTS_FUZZ_TABLES_H

#include "format/header.h"
#include "harness.h"

/* A fuzzer seldom makes a file as long as its header says, so inputs also pass for the start of one this long. */
#define HUGE_FILE (UINT64_C(1) << 40)

/* Parses the start of a file in growing pieces, as opening does. If that succeeds, the tensors must lie in the file and
 * apart unless they are views, and `out` is the caller's to release. */
bool parse_and_check(const uint8_t *bytes, size_t size, uint64_t file_size, header *out);

/* Takes the input for a whole file. */
void check_file(const input *given);

#endif
