/* The instruction sets behind dtype_convert, so that a test can hold each to the same bits. */
#ifndef TL_BASE_CONVERT_H
#define TL_BASE_CONVERT_H

#include <tensorlift/dtype.h>

typedef struct converter {
    const char *name;
    bool (*usable)(void); /* left out where every processor has it */
    size_t lanes;
    void (*run)(uint8_t *out, tl_dtype to, const uint8_t *in, tl_dtype from, size_t count); /* a multiple of lanes */
} converter;

/* Fastest first. The last is plain C, with one lane. */
extern const converter converters[];
extern const size_t converter_count;

void converter_run(const converter *self, void *out, tl_dtype to, const void *in, tl_dtype from, size_t count);

#endif
