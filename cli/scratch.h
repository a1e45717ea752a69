/* A checkpoint for measuring with, where the user names none. */
#ifndef CLI_SCRATCH_H
#define CLI_SCRATCH_H

#include "source.h"

/* source_open on a new checkpoint of about `bytes` bytes. Its file has no name afterwards, so it goes with the
 * process, however that ends. */
tl_status source_open_scratch(source *self, uint64_t bytes, tl_error *error);

#endif
