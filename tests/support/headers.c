#include "support/headers.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "support/support.h"

void image_add(file_image *image, const void *bytes, size_t size) {
    if (!ARRAY_RESERVE(image->bytes, image->capacity, image->size + size + 1)) abort();
    memcpy(image->bytes + image->size, bytes, size);
    image->size += size;
}

void image_add_number(file_image *image, uint64_t number, size_t width) {
    image_add(image, &number, width);
}

char *requoted(const char *json) {
    char *text = text_copy(json);
    for (char *quote = text; (quote = strchr(quote, '\''));) *quote = '"';
    return text;
}

file_image safetensors_image(const char *json, size_t data_bytes) {
    char *text = requoted(json);
    uint8_t *data = noise(data_bytes, 1);
    file_image image = {0};
    image_add_number(&image, strlen(text), 8);
    image_add(&image, text, strlen(text));
    image_add(&image, data, data_bytes);
    free(text);
    free(data);
    return image;
}

const char *safetensors_file(const char *name, const char *json, size_t data_bytes) {
    const file_image image = safetensors_image(json, data_bytes);
    const char *path = scratch_file(name, image.bytes, image.size);
    free(image.bytes);
    return path;
}

tl_status parse_image(file_image image, header *out, size_t *reads, tl_error *error) {
    tl_status status = TL_PENDING;
    file_reads wanted = {.start = smaller(image.size, MIN_FILE_START)};
    for (size_t count = 1; status == TL_PENDING; count++) {
        const size_t size = wanted.start;
        uint8_t *exact = malloc(larger(size, 1)); /* so that the sanitizer sees a read past what was given */
        if (size) memcpy(exact, image.bytes, size);
        status = header_parse(&(file_start){"m", exact, size, image.size}, out, &wanted, error);
        free(exact);
        if (status == TL_PENDING && wanted.done == wanted.count) assert_in_range(wanted.start, size + 1, image.size);
        for (size_t i = wanted.done; i < wanted.count; i++) {
            file_range *range = &wanted.ranges[i];
            assert_in_range(range->offset + range->size, 1, image.size);
            range->bytes = memcpy(malloc(range->size), image.bytes + range->offset, range->size);
        }
        if (reads) *reads = count;
    }
    file_reads_release(&wanted);
    free(image.bytes);
    return status;
}
