#include "storage/http/environment.h"

#include <stdlib.h>
#include <string.h>

#include "base/builder.h"
#include "os/file.h"
#include "os/path.h"
#include "os/system.h"
#include "storage/http/url.h"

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

/* Adds the value of the $NAME or ${NAME} at `text` and returns its length; 0 if it is none, or is not set. */
static size_t add_variable(builder *out, const char *text) {
    if (*text != '$') return 0;
    const size_t braces = text[1] == '{', length = strspn(text + 1 + braces, URL_ALPHANUMERIC "_");
    char name[128];
    if (!length || length >= sizeof name || (braces && text[2 + length] != '}')) return 0;
    text_print(name, sizeof name, "%.*s", (int)length, text + 1 + braces);
    const char *value = os_variable(name);
    if (value) builder_print(out, "%s", value);
    return value ? 1 + length + 2 * braces : 0;
}

char *environment_path(const char *path) {
    builder out = {0};
    if (path[0] == '~' && (!path[1] || os_is_separator(path[1]))) {
        const char *home = os_home_folder();
        builder_print(&out, "%s", home ? home : "");
        path++;
    }
    while (*path) {
        const size_t taken = add_variable(&out, path);
        if (!taken) builder_add(&out, path, 1);
        path += taken ? taken : 1;
    }
    return builder_finish(&out);
}

char *environment_trim(char *text) {
    const char *start = text + strspn(text, " \t\r\n");
    size_t length = strlen(start);
    while (length && strchr(" \t\r\n", start[length - 1])) length--;
    memmove(text, start, length);
    text[length] = '\0';
    return text;
}

/* Returns 0 or an errno value. */
static int add_file(builder *out, const char *path) {
    os_file file;
    int cause = os_file_open(path, &file);
    if (cause) return cause;
    char bytes[4096];
    for (size_t done = sizeof bytes; done == sizeof bytes && out->size < MOST_FILE_BYTES && !out->failed;) {
        cause = os_file_read(file, bytes, sizeof bytes, out->size, &done);
        if (cause) break;
        builder_add(out, bytes, done);
    }
    os_file_close(file);
    return cause;
}

tl_status environment_read(char *path, char **text, tl_error *error) {
    builder content = {.failed = !path};
    const int cause = path ? add_file(&content, path) : 0;
    const bool is_lost = cause && (content.size || os_is_mishap(cause));
    const tl_status status = is_lost ? os_file_error(error, cause, "read", path) : TL_OK;
    free(path);
    *text = NULL;
    if (status != TL_OK) {
        builder_release(&content);
        return status;
    }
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
