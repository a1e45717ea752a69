#include "base/builder.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"

/* Where `size` more bytes go, or NULL. */
static char *extend(builder *self, size_t size) {
    self->failed = self->failed || !ARRAY_RESERVE(self->bytes, self->capacity, self->size + size + 1);
    if (self->failed) return NULL;
    self->size += size;
    self->bytes[self->size] = '\0';
    return self->bytes + self->size - size;
}

void builder_add(builder *self, const void *bytes, size_t size) {
    char *place = extend(self, size);
    if (place && size) memcpy(place, bytes, size);
}

void builder_print(builder *self, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);

    if (length < 0) self->failed = true;
    char *place = extend(self, (size_t)length);
    if (!place) return;
    va_start(arguments, format);
    (void)vsnprintf(place, (size_t)length + 1, format, arguments);
    va_end(arguments);
}

char *builder_finish(builder *self) {
    char *text = extend(self, 0) ? self->bytes : NULL;
    if (text) self->bytes = NULL;
    builder_release(self);
    return text;
}

void builder_release(builder *self) {
    free(self->bytes);
    *self = (builder){0};
}
