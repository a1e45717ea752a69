/* For callers that take one tensor at a time, and would leave a network idle in between. */
#ifndef TENSORLIFT_READER_H
#define TENSORLIFT_READER_H

#include <tensorlift/checkpoint.h>

typedef struct tl_reader tl_reader;

/* A reader follows the order in which tensors are asked for, and fetches the next ones into at most `read_ahead` bytes
 * of host memory. It does so for a remote checkpoint, and for any other if that setting was given. The checkpoint must
 * stay open as long as the reader. */
TL_API tl_status tl_reader_create(tl_checkpoint *checkpoint, tl_reader **reader, tl_error *error);

/* Loads targets as tl_load does, and blocks until their bytes are in place. Each must name memory. Many threads may
 * read at once, and one read's failure spoils no other. `interrupt` may be NULL. */
TL_API tl_status tl_reader_read(tl_reader *reader, const tl_target *targets, size_t count,
                                const tl_interrupt *interrupt, tl_error *error);

/* Drops what was fetched ahead. Accepts NULL. */
TL_API void tl_reader_destroy(tl_reader *reader);

#endif
