/* Option structs that carry their size, so that programs and libraries of different ages work together. */
#ifndef TL_BASE_OPTIONS_H
#define TL_BASE_OPTIONS_H

#include <tensorlift/base.h>

/* Copies the caller's struct, which may be NULL, over ours. Fields that it lacks become zero; a field that we lack
 * must be zero. */
tl_status options_read(void *ours, size_t our_size, const void *theirs, const char *type_name, tl_error *error);

#endif
