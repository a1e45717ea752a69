/* Checks of a file with frames. */
#ifndef TESTS_FUZZ_FRAMES_H
#define TESTS_FUZZ_FRAMES_H

#include "harness.h"
#include "storage/framed.h"

/* Puts each frame's checksum right, in `bytes`, which the stored file shows. */
void seal_frames(const frame_table *table, uint8_t *bytes);

/* A range that cuts frames gives the same bytes as the whole. */
void read_twice(storage_file *file);

#endif
