#include "storage/http/environment.h"

#include <stdlib.h>
#include <string.h>

#include "base/builder.h"
#include "os/file.h"
#include "os/path.h"
#include "os/system.h"

enum { MOST_FILE_BYTES = 16 << 20 };

const char *environment_value(const char *name) {
    const char *value = os_variable(name);
    return value && *value ? value : NULL;
}

const char *environment_either(const char *name, const char *other_name) {
    const char *value = environment_value(name);
    return value ? value : environment_value(other_name);
}

bool environment_means_yes(const char *text) {
    return text && (strcmp(text, "1") == 0 || text_equal_any_case(text, "on") || text_equal_any_case(text, "yes") ||
                    text_equal_any_case(text, "true"));
}

char *environment_path(const char *path, const char *suffix) {
    if (path[0] != '~' || (path[1] && !os_is_separator(path[1]))) return text_format("%s%s", path, suffix);
    const char *home = os_home_folder();
    return text_format("%s%s%s", home ? home : "", path + 1, suffix);
}

char *environment_trim(char *text) {
    const char *start = text + strspn(text, " \t\r\n");
    size_t length = strlen(start);
    while (length && strchr(" \t\r\n", start[length - 1])) length--;
    memmove(text, start, length);
    text[length] = '\0';
    return text;
}

static void add_file(builder *out, const char *path) {
    os_file file;
    if (os_file_open(path, &file) != 0) return;
    char bytes[4096];
    size_t done = sizeof bytes;
    while (done == sizeof bytes && out->size < MOST_FILE_BYTES && !out->failed &&
           os_file_read(file, bytes, sizeof bytes, out->size, &done) == 0)
        builder_add(out, bytes, done);
    os_file_close(file);
}

tl_status environment_read(const char *path, char **text, tl_error *error) {
    char *whole = environment_path(path, "");
    builder content = {.failed = !whole};
    if (whole) add_file(&content, whole);
    free(whole);
    *text = builder_finish(&content);
    if (!*text) return OUT_OF_MEMORY(error);
    if (text_starts_with(*text, "\xEF\xBB\xBF")) memset(*text, ' ', 3); /* the byte order mark of Windows' editors */
    environment_trim(*text);
    return TL_OK;
}

const char *environment_ca_file(void) {
    const char *file = environment_either("CURL_CA_BUNDLE", "SSL_CERT_FILE");
    return file ? file : environment_value("REQUESTS_CA_BUNDLE");
}

const char *environment_overlooked_proxy(void) {
    /* Under CGI, which REQUEST_METHOD gives away, a stranger's Proxy header arrives as this variable. */
    return os_variable("http_proxy") || os_variable("REQUEST_METHOD") ? NULL : environment_value("HTTP_PROXY");
}
