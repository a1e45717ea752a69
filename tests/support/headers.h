/* Checkpoint files, written a field at a time so that a test can get any field wrong. */
#ifndef TESTS_HEADERS_H
#define TESTS_HEADERS_H

#include "format/header.h"

/* Zeroed, it is empty. `bytes` is the caller's to free. */
typedef struct file_image {
    uint8_t *bytes;
    size_t size, capacity;
} file_image;

void image_add(file_image *image, const void *bytes, size_t size);
void image_add_number(file_image *image, uint64_t number, size_t width);

/* A header, in which ' stands for ", and `data_bytes` of noise(data_bytes, 1). */
file_image safetensors_image(const char *json, size_t data_bytes);
const char *safetensors_file(const char *name, const char *json, size_t data_bytes);

/* With " for each ', for the caller to free. */
char *requoted(const char *json);

/* Parses as opening does, from the least start on, and frees the image. `reads` may be NULL. */
tl_status parse_image(file_image image, header *out, size_t *reads, tl_error *error);

#endif
