/* Paths and addresses as text. */
#include <string.h>

#include "storage/storage.h"

size_t storage_scheme_length(const char *location) {
    const size_t length = strspn(location, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+");
    return length > 1 && text_starts_with(location + length, "://") ? length + 3 : 0;
}

/* Where the last part starts and ends, without trailing slashes. */
static void last_part(const char *path, size_t *start, size_t *end) {
    *end = strlen(path);
    while (*end > 1 && path[*end - 1] == '/') --*end;
    for (*start = *end; *start && path[*start - 1] != '/';) --*start;
}

char *storage_join(const char *folder, const char *relative) {
    const size_t length = strlen(folder);
    return text_format("%s%s%s", folder, !length || folder[length - 1] == '/' ? "" : "/", relative);
}

char *storage_parent(const char *location) {
    size_t start, end;
    last_part(location, &start, &end);
    return start ? text_format("%.*s", (int)(start > 1 ? start - 1 : 1), location) : text_copy(".");
}

char *storage_base_name(const char *location) {
    size_t start, end;
    last_part(location, &start, &end);
    return text_format("%.*s", (int)(end - start), location + start);
}

char *storage_display(const char *location) {
    return text_copy(location);
}
