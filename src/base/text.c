#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"

enum { MAX_WARNINGS = 32 };

char *text_format(const char *format, ...) {
    char start[256];
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(start, sizeof start, format, arguments);
    va_end(arguments);

    char *text = length < 0 ? NULL : malloc((size_t)length + 1);
    if (!text) return NULL;
    if ((size_t)length < sizeof start) return memcpy(text, start, (size_t)length + 1);
    va_start(arguments, format);
    (void)vsnprintf(text, (size_t)length + 1, format, arguments);
    va_end(arguments);
    return text;
}

char *text_copy(const char *text) {
    const size_t size = strlen(text) + 1;
    char *copy = malloc(size);
    return copy ? memcpy(copy, text, size) : NULL;
}

void text_print(char *out, size_t capacity, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(out, capacity, format, arguments);
    va_end(arguments);
}

static int lowered(char letter) {
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

void text_append(char *out, size_t capacity, const char *format, ...) {
    const size_t used = strlen(out);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(out + used, capacity - used, format, arguments);
    va_end(arguments);
}

bool text_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_starts_with_any_case(const char *text, const char *prefix) {
    while (*prefix && lowered(*text) == lowered(*prefix)) text++, prefix++;
    return !*prefix;
}

bool text_equal_any_case(const char *a, const char *b) {
    return strlen(a) == strlen(b) && text_starts_with_any_case(a, b);
}

bool text_ends_with_any_case(const char *text, const char *suffix) {
    const size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && text_starts_with_any_case(text + length - suffix_length, suffix);
}

size_t text_decode(const char *text, size_t size, uint32_t *code) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (!size) return 0;
    const uint8_t first = (uint8_t)text[0];
    *code = first;
    if (first < 0x80) return 1;

    const size_t length = first >= 0xF0 ? 4 : first >= 0xE0 ? 3 : 2;
    if (first < 0xC0 || first >= 0xF8 || length > size) return 0;
    *code = first & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xC0) != 0x80) return 0;
        *code = *code << 6 | (text[i] & 0x3F);
    }
    return *code < least[length] || *code > 0x10FFFF || (*code >= 0xD800 && *code <= 0xDFFF) ? 0 : length;
}

bool text_is_utf16(const uint8_t *bytes, size_t size) {
    return size >= 2 && (!bytes[0] != !bytes[1] || !memcmp(bytes, "\xFF\xFE", 2) || !memcmp(bytes, "\xFE\xFF", 2));
}

static uint32_t utf16_unit(const uint8_t *bytes, size_t size, size_t at) {
    const size_t high = bytes[0] && bytes[0] != 0xFE;
    return at + 1 < size ? (uint32_t)bytes[at + high] << 8 | bytes[at + 1 - high] : 0;
}

size_t text_encode(uint32_t code, char *out) {
    static const uint8_t leads[] = {0, 0, 0xC0, 0xE0, 0xF0};
    const size_t length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i; i--, code >>= 6) out[i] = (char)(0x80 | (code & 0x3F));
    out[0] = (char)(leads[length] | code);
    return length;
}

size_t text_from_utf16(const uint8_t *bytes, size_t size, char *out) {
    size_t length = 0;
    for (size_t at = 0; at + 1 < size; at += 2) {
        uint32_t code = utf16_unit(bytes, size, at);
        if ((code & 0xFC00) == 0xD800 && (utf16_unit(bytes, size, at + 2) & 0xFC00) == 0xDC00) {
            at += 2;
            code = 0x10000 + ((code & 0x3FF) << 10 | (utf16_unit(bytes, size, at) & 0x3FF));
        }
        length += text_encode(code, out + length);
    }
    return length;
}

static bool drives_a_terminal(uint32_t code) {
    return code < 0x20 || (code >= 0x7F && code < 0xA0) || (code >= 0x2028 && code <= 0x202E) ||
           (code >= 0x2066 && code <= 0x2069);
}

size_t tl_text_escape(char *out, size_t capacity, const char *text, size_t size) {
    size_t length = 0, stored = 0;
    for (size_t at = 0; at < size;) {
        uint32_t code;
        const size_t width = text_decode(text + at, size - at, &code);
        char escape[8] = "";
        if (!width || drives_a_terminal(code))
            text_print(escape, sizeof escape, width > 1 ? "\\u%04x" : "\\x%02x", width ? code : (uint8_t)text[at]);

        const size_t adding = *escape ? strlen(escape) : width;
        if (stored == length && length + adding < capacity) { /* cut between characters only */
            memcpy(out + stored, *escape ? escape : text + at, adding);
            stored += adding;
        }
        length += adding;
        at += width ? width : 1;
    }
    if (capacity) out[stored] = '\0';
    return length;
}

const char *text_read_decimal(const char *text, double *value) {
    double digits = 0, divisor = 1;
    bool any = false, in_fraction = false;
    for (;; text++) {
        if (*text >= '0' && *text <= '9') {
            any = true;
            if (divisor > 1e20) continue; /* a double has no room for more, and both could grow to infinity */
            digits = digits * 10 + (*text - '0');
            divisor *= in_fraction ? 10 : 1;
        } else if (*text == '.' && !in_fraction) {
            in_fraction = true;
        } else {
            *value = digits / divisor;
            return any ? text : NULL;
        }
    }
}

tl_status text_list_add(text_list *list, const char *text, tl_error *error) {
    char *copy = ARRAY_RESERVE(list->items, list->capacity, list->count + 1) ? text_copy(text) : NULL;
    if (!copy) return OUT_OF_MEMORY(error);
    list->items[list->count++] = copy;
    return TL_OK;
}

tl_status text_list_warn(text_list *list, tl_error *error, const char *format, ...) {
    if (list->count >= MAX_WARNINGS) return TL_OK;
    char raw[1024], safe[1024];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);

    tl_text_redact(raw);
    tl_text_escape(safe, sizeof safe, raw, strlen(raw));
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i], safe) == 0) return TL_OK;
    return text_list_add(list, safe, error);
}

static int compare_items(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

void text_list_sort(text_list *list) {
    if (list->count) qsort(list->items, list->count, sizeof *list->items, compare_items);
}

void text_list_release(text_list *list) {
    for (size_t i = 0; i < list->count; i++) free(list->items[i]);
    free(list->items);
    *list = (text_list){0};
}
