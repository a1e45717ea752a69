/* Between UTF-8 and the system's UTF-16. */
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "os/windows/win32.h"

static const wchar_t VERBATIM[] = L"\\\\?\\", VERBATIM_SHARE[] = L"\\\\?\\UNC\\", DEVICE[] = L"\\\\.\\";

wchar_t *wide_from(const char *text) {
    const int count = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, NULL, 0);
    if (count <= 0) return NULL;
    wchar_t *wide = malloc((size_t)count * sizeof *wide);
    if (wide)
        MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, count);
    else
        SetLastError(ERROR_OUTOFMEMORY);
    return wide;
}

char *utf8_from(const wchar_t *text) {
    const int size = WideCharToMultiByte(CP_UTF8, 0, text, -1, NULL, 0, NULL, NULL);
    char *narrow = size > 0 ? malloc((size_t)size) : NULL;
    if (narrow) WideCharToMultiByte(CP_UTF8, 0, text, -1, narrow, size, NULL, NULL);
    return narrow;
}

static bool starts_with(const wchar_t *text, const wchar_t *prefix) {
    return wcsncmp(text, prefix, wcslen(prefix)) == 0;
}

/* `path` has room in front for the longest prefix. */
static const wchar_t *make_verbatim(wchar_t *path) {
    if (starts_with(path, VERBATIM) || starts_with(path, DEVICE)) return path;
    const bool share = starts_with(path, L"\\\\");
    const wchar_t *prefix = share ? VERBATIM_SHARE : VERBATIM;
    return wmemcpy(path + (share ? 2 : 0) - wcslen(prefix), prefix, wcslen(prefix));
}

/* The prefix turns off all that the system does to a path, so that comes first: "..", the working folder, slashes. */
static int complete(const wchar_t *given, wchar_t **native) {
    const size_t room = wcslen(VERBATIM_SHARE);
    for (DWORD capacity = MAX_PATH;;) {
        wchar_t *full = malloc((room + capacity) * sizeof *full);
        if (!full) return ENOMEM;
        const DWORD length = GetFullPathNameW(given, capacity, full + room, NULL);
        if (length && length < capacity) {
            const wchar_t *start = make_verbatim(full + room);
            *native = wmemmove(full, start, wcslen(start) + 1);
            return 0;
        }
        free(full);
        if (!length) return ENOENT;
        capacity = length + 1;
    }
}

static bool has_too_long_a_name(const wchar_t *path) {
    enum { LONGEST_NAME = 255 };
    for (; *path; path += wcsspn(path, L"\\/")) {
        const size_t length = wcscspn(path, L"\\/");
        if (length > LONGEST_NAME) return true;
        path += length;
    }
    return false;
}

int native_path(const char *path, wchar_t **native) {
    *native = NULL;
    wchar_t *given = wide_from(path);
    if (!given) return last_cause();
    const int cause = has_too_long_a_name(given) ? ENAMETOOLONG : complete(given, native);
    free(given);
    return cause;
}

char *plain_path(const wchar_t *native) {
    const bool share = starts_with(native, VERBATIM_SHARE);
    const bool drive = starts_with(native, VERBATIM) && native[4] && native[5] == L':';
    char *plain = utf8_from(native + (share ? wcslen(VERBATIM_SHARE) - 2 : drive ? wcslen(VERBATIM) : 0));
    if (plain && share) plain[0] = '/';
    for (char *at = plain; at && (at = strchr(at, '\\'));) *at = '/';
    return plain;
}
