#include "storage/sum_file.h"

#include <string.h>

#include "base/text.h"
#include "storage/http/response.h"
#include "storage/http/url.h"

#define HEX URL_DIGITS "abcdefABCDEF"
enum { DIGITS = 64 };

/* Before Windows 10, certutil put a space after each byte. */
static void join_spaced_bytes(char *line) {
    if (strspn(line, HEX " ") != strlen(line) || strspn(line, HEX) != 2) return;
    char *out = line;
    for (const char *at = line; *at; at++)
        if (*at != ' ') *out++ = *at;
    *out = '\0';
}

/* The first word that is 64 hex digits, or NULL. */
static char *find_digits(char *at) {
    for (; *(at += strcspn(at, URL_ALPHANUMERIC)); at += strspn(at, URL_ALPHANUMERIC))
        if (strspn(at, URL_ALPHANUMERIC) == DIGITS && strspn(at, HEX) == DIGITS) return at;
    return NULL;
}

static sum_match match_path(char *path, const char *name) {
    path += strspn(path, " \t*\",");
    size_t length = strlen(path);
    while (length && strchr(" \t\"", path[length - 1])) length--;
    path[length] = '\0';
    if (text_starts_with(path, "./") || text_starts_with(path, ".\\")) path += 2;
    if (!text_ends_with_any_case(path, name)) return SUM_UNNAMED;
    const size_t folder = strlen(path) - strlen(name);
    return !folder ? SUM_EXACT : strchr("/\\", path[folder - 1]) ? SUM_BY_PATH : SUM_UNNAMED;
}

/* "SHA256 (PATH) = DIGITS", or else a path follows the digits, if there is one. */
static sum_entry read_line(char *line, const char *name) {
    join_spaced_bytes(line);
    char *open = strchr(line, '('), *close = strrchr(line, ')');
    const bool is_tagged = open && close > open && close[1 + strspn(close + 1, " ")] == '=';
    char *digits = find_digits(is_tagged ? close : line), copy[DIGITS + 1];
    if (!digits) return (sum_entry){0};
    text_print(copy, sizeof copy, "%.*s", DIGITS, digits);
    if (is_tagged) *close = '\0';
    return (sum_entry){hash_from_hex(copy), match_path(is_tagged ? open + 1 : digits + DIGITS, name), false};
}

sum_entry sum_file_find(char *text, const char *name) {
    sum_entry best = {0};
    for (char *line = text, *end; *line; line = end) {
        end = line + strcspn(line, "\r\n");
        if (*end) *end++ = '\0';
        const sum_entry next = *line == '#' ? (sum_entry){0} : read_line(line, name);
        if (next.match > best.match) best = next;
        if (next.match == best.match) best.contradicted |= memcmp(next.hash.bytes, best.hash.bytes, DIGITS / 2) != 0;
    }
    return best;
}
