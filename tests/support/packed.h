/* .tlpack files with frames of a test's choice. */
#ifndef TESTS_SUPPORT_PACKED_H
#define TESTS_SUPPORT_PACKED_H

#include "support/headers.h"

/* Cuts the original into frames of `frame_size`, and codes them all as BF16. */
file_image tlpack_image(file_image original, size_t frame_size, uint64_t seed);

/* A safetensors file whose one tensor, "w", has `size` bytes of BF16 weights. */
file_image weights_image(size_t size);

#endif
