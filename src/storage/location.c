/* Paths and URLs as strings. Only an HTTP URL is percent-encoded or has a query. The query carries over to its parent
 * and children, as a container's access token must. */
#include <stdlib.h>
#include <string.h>

#include "os/path.h"
#include "storage/http/url.h"
#include "storage/storage.h"

size_t storage_scheme_length(const char *location) {
    if (!strchr(location, ':')) return 0; /* strspn builds a table first */
    const size_t length = strspn(location, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+");
    return length > 1 && text_starts_with(location + length, "://") ? length + 3 : 0;
}

static bool separates(const char *location, size_t at) {
    return storage_scheme_length(location) ? location[at] == '/' : os_is_separator(location[at]);
}

/* Offsets in a location. */
typedef struct path_parts {
    size_t root;           /* where the path starts: after the host or bucket of a URL, or after a drive */
    size_t name, name_end; /* its last part, without trailing slashes */
    size_t end;
} path_parts;

static path_parts find_path(const char *location) {
    const size_t scheme = storage_scheme_length(location);
    path_parts path = {.root = scheme ? scheme + strcspn(location + scheme, "/") : os_path_drive_length(location),
                       .end = strlen(location)};
    if (url_is_http(location)) {
        const url_parts url = url_split(location);
        path.root = (size_t)(url.path - location);
        path.end = (size_t)(url.query - location);
    }
    path.name_end = path.end;
    while (path.name_end > path.root + 1 && separates(location, path.name_end - 1)) path.name_end--;
    for (path.name = path.name_end; path.name > path.root && !separates(location, path.name - 1);) path.name--;
    return path;
}

char *storage_join(const char *folder, const char *relative) {
    const size_t end = find_path(folder).end;
    builder joined = {0};
    builder_add(&joined, folder, end);
    const bool bare_drive = end == 2 && os_path_drive_length(folder); /* "C:" is not "C:/" */
    if (end && !bare_drive && !separates(folder, end - 1)) builder_add(&joined, "/", 1);
    if (url_is_http(folder))
        url_encode(&joined, relative, "/");
    else
        builder_print(&joined, "%s", relative);
    builder_print(&joined, "%s", folder + end);
    return builder_finish(&joined);
}

char *storage_parent(const char *location) {
    const path_parts path = find_path(location);
    if (!path.name) return text_copy(".");
    const size_t end = path.name > path.root + 1 ? path.name - 1 : path.name;
    return text_format("%.*s%s", (int)end, location, location + path.end);
}

char *storage_sibling(const char *location, const char *name) {
    char *folder = storage_parent(location);
    char *joined = folder ? storage_join(folder, name) : NULL;
    free(folder);
    return joined;
}

size_t storage_name_offset(const char *location) {
    return find_path(location).name;
}

char *storage_base_name(const char *location) {
    const path_parts path = find_path(location);
    const size_t length = path.name_end - path.name;
    return url_is_http(location) ? url_decode(location + path.name, length)
                                 : text_format("%.*s", (int)length, location + path.name);
}

char *storage_display(const char *location) {
    const size_t scheme = storage_scheme_length(location);
    if (!scheme) return text_copy(location);
    if (!text_starts_with_any_case(location, "s3://") && !text_starts_with_any_case(location, "hf://"))
        return url_display(location);

    /* These two take no credentials, but people try. */
    const char *rest = location + scheme, *at = strrchr(rest, '@');
    const bool has_user = at && strcspn(rest, ":@") < strcspn(rest, "/");
    return has_user ? text_format("%.*s...%s", (int)scheme, location, at) : text_copy(location);
}
