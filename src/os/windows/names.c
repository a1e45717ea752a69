/* Names and folders. Since Windows 10, NTFS can replace and remove a file that is open. Elsewhere (FAT, most servers)
 * such a file keeps its name until its last handle closes, so there it is first moved out of the way. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "os/path.h"
#include "os/system.h"
#include "os/thread.h"
#include "os/windows/win32.h"

#define ASIDE_PREFIX ".tensorlift-gone-"

/* mingw-w64's headers lack these. */
enum { DISPOSITION_EX = 21, DISPOSE = 0x1, DISPOSE_AT_ONCE = 0x2, DISPOSE_READ_ONLY = 0x10 };
enum { RENAME_EX = 22, RENAME_REPLACES = 0x1, RENAME_AT_ONCE = 0x2, RENAME_OVER_READ_ONLY = 0x40 };

enum { MAX_REPLACEMENTS = 16 };

/* Virus scanners and indexers hold a new file for a moment. The pauses add up to half a second. */
static bool waits_for_holder(int cause, unsigned *attempt) {
    if (cause != EBUSY || *attempt == 9) return false;
    os_sleep(0.001 * (1U << (*attempt)++));
    return true;
}

static int open_name(const char *path, HANDLE *handle) {
    int cause;
    unsigned attempt = 0;
    do cause = handle_open(path, DELETE | FILE_READ_ATTRIBUTES, FILE_FLAG_OPEN_REPARSE_POINT, handle);
    while (waits_for_holder(cause, &attempt));
    return cause;
}

static int rename_handle(HANDLE handle, const char *to, DWORD flags) {
    wchar_t *native;
    int cause = native_path(to, &native);
    if (cause) return cause;
    const size_t bytes = wcslen(native) * sizeof *native, size = sizeof(FILE_RENAME_INFO) + bytes;
    FILE_RENAME_INFO *info = calloc(1, size);
    if (info) {
        memcpy(info, &flags, sizeof flags); /* the older form has only the first of them */
        info->FileNameLength = (DWORD)bytes;
        memcpy((char *)info + offsetof(FILE_RENAME_INFO, FileName), native, bytes + sizeof *native);
    }
    const FILE_INFO_BY_HANDLE_CLASS form = flags & RENAME_AT_ONCE ? RENAME_EX : FileRenameInfo;
    cause = info ? outcome(SetFileInformationByHandle(handle, form, info, (DWORD)size)) : ENOMEM;
    free(info);
    free(native);
    return cause;
}

/* Gives a file a name in its own folder that no listing shows. `aside` is the caller's to free. */
static int move_aside(HANDLE handle, const char *path, char **aside) {
    size_t name = strlen(path);
    while (name > os_path_drive_length(path) && !os_is_separator(path[name - 1])) name--;
    uint64_t unique;
    os_random(&unique, sizeof unique);
    *aside = text_format("%.*s" ASIDE_PREFIX "%016" PRIx64, (int)name, path, unique);
    return *aside ? rename_handle(handle, *aside, 0) : ENOMEM;
}

static int delete_on_close(HANDLE handle) {
    FILE_DISPOSITION_INFO info = {TRUE};
    return outcome(SetFileInformationByHandle(handle, FileDispositionInfo, &info, sizeof info));
}

static int delete_file(HANDLE handle, const char *path) {
    wchar_t *native;
    const int cause = delete_on_close(handle);
    if (cause != EACCES || native_path(path, &native)) return cause;
    SetFileAttributesW(native, FILE_ATTRIBUTE_NORMAL); /* it may be read-only */
    free(native);
    return delete_on_close(handle);
}

static bool is_file(HANDLE handle) {
    os_stat facts = {0};
    return !handle_stat(handle, &facts) && facts.type == OS_REGULAR;
}

static int remove_by_steps(HANDLE handle, const char *path) {
    if (!is_file(handle)) return delete_on_close(handle);
    char *aside;
    const bool moved = !move_aside(handle, path, &aside);
    const int cause = delete_file(handle, moved ? aside : path);
    if (cause && moved) rename_handle(handle, path, 0);
    free(aside);
    return cause;
}

int os_path_remove(const char *path) {
    HANDLE handle;
    int cause = open_name(path, &handle);
    if (cause) return cause;
    DWORD flags = DISPOSE | DISPOSE_AT_ONCE | DISPOSE_READ_ONLY;
    if (!SetFileInformationByHandle(handle, (FILE_INFO_BY_HANDLE_CLASS)DISPOSITION_EX, &flags, sizeof flags))
        cause = remove_by_steps(handle, path);
    CloseHandle(handle);
    return cause;
}

/* For an instant the path names nothing; it never names a part of either file. */
static int replace_by_steps(HANDLE handle, const char *path) {
    HANDLE old;
    int cause = open_name(path, &old);
    if (cause) return cause == ENOENT ? rename_handle(handle, path, RENAME_REPLACES) : cause;
    char *aside = NULL;
    cause = is_file(old) ? move_aside(old, path, &aside) : EISDIR;
    if (!cause) {
        cause = rename_handle(handle, path, RENAME_REPLACES);
        if (!cause || rename_handle(old, path, 0) == EEXIST) delete_file(old, aside);
    }
    free(aside);
    CloseHandle(old);
    return cause;
}

/* A folder cannot move while a file inside it is open, and a virus scanner reads each new one. Failing would lose a
 * whole conversion, so the pauses add up to 16 seconds. */
static int rename_folder(HANDLE handle, const char *to) {
    for (unsigned attempt = 0;; attempt++) {
        const int cause = rename_handle(handle, to, 0);
        if ((cause != EACCES && cause != EBUSY) || attempt == 14) return cause;
        os_sleep(0.001 * (1U << attempt));
    }
}

static int rename_file(HANDLE handle, const char *to) {
    int cause = rename_handle(handle, to, RENAME_REPLACES | RENAME_AT_ONCE | RENAME_OVER_READ_ONLY);
    if (cause) cause = rename_handle(handle, to, RENAME_REPLACES);
    if (cause == EACCES || cause == EBUSY) {
        /* Between two steps, another may take the name or remove the file. */
        unsigned attempts = 0;
        do cause = replace_by_steps(handle, to);
        while ((cause == EACCES || cause == ENOENT) && ++attempts < MAX_REPLACEMENTS);
    }
    return cause;
}

int os_path_rename(const char *from, const char *to) {
    HANDLE handle;
    int cause = open_name(from, &handle);
    if (cause) return cause;
    os_stat facts = {0};
    const bool is_folder = !handle_stat(handle, &facts) && facts.type == OS_FOLDER;
    cause = is_folder ? rename_folder(handle, to) : rename_file(handle, to);
    CloseHandle(handle);
    return cause;
}

int os_path_symlink(const char *target, const char *path) {
    (void)target, (void)path;
    return EOPNOTSUPP;
}

int os_path_link(const char *from, const char *to) {
    wchar_t *existing, *added = NULL;
    int cause = native_path(from, &existing);
    if (!cause) cause = native_path(to, &added);
    if (!cause) cause = outcome(CreateHardLinkW(added, existing, NULL));
    free(existing);
    free(added);
    return cause;
}

/* It cuts `path` for a while, to make a parent. */
static int make_with_parents(wchar_t *path) {
    int cause = outcome(CreateDirectoryW(path, NULL));
    wchar_t *last = wcsrchr(path, L'\\');
    if (cause == ENOENT && last && last > path + wcslen(L"\\\\?\\C:")) {
        *last = L'\0';
        cause = make_with_parents(path);
        *last = L'\\';
        if (!cause) cause = outcome(CreateDirectoryW(path, NULL));
    }
    const DWORD attributes = cause ? GetFileAttributesW(path) : INVALID_FILE_ATTRIBUTES;
    return attributes != INVALID_FILE_ATTRIBUTES && attributes & FILE_ATTRIBUTE_DIRECTORY ? 0 : cause;
}

int os_folder_make(const char *path, uint32_t permissions) {
    (void)permissions;
    wchar_t *native;
    int cause = native_path(path, &native);
    if (!cause) cause = make_with_parents(native);
    free(native);
    return cause;
}

/* Only some file systems take this, and nothing else would do it. */
int os_folder_sync(const char *path) {
    HANDLE folder;
    if (handle_open(path, GENERIC_WRITE, 0, &folder)) return 0;
    FlushFileBuffers(folder);
    CloseHandle(folder);
    return 0;
}

static int add_name(const WIN32_FIND_DATAW *entry, text_list *names) {
    char *name = utf8_from(entry->cFileName), marked[4 * MAX_PATH];
    if (!name) return ENOMEM;
    const bool shown = strcmp(name, ".") != 0 && strcmp(name, "..") != 0 && !text_starts_with(name, ASIDE_PREFIX);
    text_print(marked, sizeof marked, "%s%s", name, entry->dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY ? "/" : "");
    free(name);
    return !shown || text_list_add(names, marked, NULL) == TL_OK ? 0 : ENOMEM;
}

static int add_matches(const wchar_t *pattern, text_list *names) {
    WIN32_FIND_DATAW entry;
    HANDLE search =
        FindFirstFileExW(pattern, FindExInfoBasic, &entry, FindExSearchNameMatch, NULL, FIND_FIRST_EX_LARGE_FETCH);
    if (search == INVALID_HANDLE_VALUE) return GetLastError() == ERROR_FILE_NOT_FOUND ? 0 : last_cause();
    int cause;
    do cause = add_name(&entry, names);
    while (!cause && FindNextFileW(search, &entry));
    if (!cause && GetLastError() != ERROR_NO_MORE_FILES) cause = last_cause();
    FindClose(search);
    return cause;
}

int os_folder_list(const char *path, text_list *names) {
    return os_folder_find(path, "", names);
}

int os_folder_find(const char *path, const char *start, text_list *names) {
    if (!*path) return ENOENT;
    char *pattern = text_format("%s%s%s*", path, path[strlen(path) - 1] == ':' ? "" : "/", start);
    wchar_t *native = NULL;
    int cause = pattern ? native_path(pattern, &native) : ENOMEM;
    if (!cause) cause = add_matches(native, names);
    free(native);
    free(pattern);
    return cause;
}
