/* Open files. Every handle is overlapped: on any other, the system lets one request run at a time. */
#include <stdlib.h>

#include "base/arithmetic.h"
#include "os/path.h"
#include "os/windows/win32.h"

/* Network file systems refuse requests of 64 MiB. */
enum { LARGEST_REQUEST = 32 << 20 };

static int create_handle(const char *path, DWORD access, DWORD disposition, DWORD flags, HANDLE *handle) {
    wchar_t *native;
    *handle = INVALID_HANDLE_VALUE;
    int cause = native_path(path, &native);
    if (!cause) *handle = CreateFileW(native, access, SHARE_ALL, NULL, disposition, flags, NULL);
    if (!cause) cause = outcome(*handle != INVALID_HANDLE_VALUE);
    free(native);
    return cause;
}

int handle_open(const char *path, DWORD access, DWORD flags, HANDLE *handle) {
    return create_handle(path, access, OPEN_EXISTING, flags | FILE_FLAG_BACKUP_SEMANTICS, handle);
}

static int adopt(HANDLE handle, os_file *file) {
    open_file *self = calloc(1, sizeof *self);
    if (!self) {
        CloseHandle(handle);
        return ENOMEM;
    }
    self->handle = handle;
    *file = (os_file)self;
    return 0;
}

static void note_drive(open_file *self, const char *path) {
    wchar_t *native;
    char *whole = native_path(path, &native) ? NULL : plain_path(native);
    if (whole) text_print(self->drive, sizeof self->drive, "%.*s", (int)os_path_drive_length(whole), whole);
    free(whole);
    free(native);
}

int file_open(const char *path, DWORD access, DWORD disposition, DWORD flags, os_file *file) {
    HANDLE handle;
    *file = OS_NO_FILE;
    int cause = create_handle(path, access, disposition, flags | FILE_FLAG_OVERLAPPED, &handle);
    if (!cause) cause = adopt(handle, file);
    if (!cause) note_drive(file_of(*file), path);
    return cause;
}

int os_file_open(const char *path, os_file *file) {
    return file_open(path, GENERIC_READ, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, file);
}

int os_file_reopen(os_file file, const char *path, bool direct, bool writable, os_file *again) {
    (void)path;
    *again = OS_NO_FILE;
    HANDLE handle = ReOpenFile(handle_of(file), GENERIC_READ | (writable ? GENERIC_WRITE : 0), SHARE_ALL,
                               FILE_FLAG_OVERLAPPED | (direct ? FILE_FLAG_NO_BUFFERING : 0));
    const int cause = outcome(handle != INVALID_HANDLE_VALUE);
    if (cause) return cause == ENOENT ? ESTALE : cause;

    /* A server opens by name, so a replaced file has to be told by its facts. */
    if (is_same_file(handle, handle_of(file))) return adopt(handle, again);
    CloseHandle(handle);
    return ESTALE;
}

/* Who may use a new file follows from its folder. */
int os_file_create(const char *path, os_creation how, uint32_t permissions, os_file *file) {
    (void)permissions;
    *file = OS_NO_FILE;
    if (how == OS_CREATE_UNNAMED) return EOPNOTSUPP;
    return file_open(path, GENERIC_READ | GENERIC_WRITE, how == OS_CREATE_NEW ? CREATE_NEW : CREATE_ALWAYS, 0, file);
}

int os_file_link(os_file file, const char *path) {
    (void)file, (void)path;
    return EOPNOTSUPP;
}

int os_file_close(os_file file) {
    if (file == OS_NO_FILE) return 0;
    open_file *self = file_of(file);
    const int cause = outcome(CloseHandle(self->handle));
    free(self->held);
    free(self);
    return cause;
}

int overlap_begin(OVERLAPPED *request, uint64_t offset) {
    *request = (OVERLAPPED){.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    request->hEvent = CreateEventW(NULL, TRUE, FALSE, NULL); /* the handle's own would answer to any thread's request */
    return outcome(request->hEvent != NULL);
}

DWORD overlap_end(OVERLAPPED *request, HANDLE handle, BOOL finished, DWORD *done) {
    *done = 0;
    DWORD code = finished ? 0 : GetLastError();
    if (finished || code == ERROR_IO_PENDING)
        code = GetOverlappedResult(handle, request, done, TRUE) ? 0 : GetLastError();
    CloseHandle(request->hEvent);
    return code;
}

int os_file_read_once(os_file file, void *buffer, size_t size, uint64_t offset, size_t *done) {
    OVERLAPPED request;
    *done = 0;
    const int cause = overlap_begin(&request, offset);
    if (cause) return cause;
    HANDLE handle = handle_of(file);
    DWORD got;
    const BOOL finished = ReadFile(handle, buffer, (DWORD)smaller(size, LARGEST_REQUEST), NULL, &request);
    const DWORD code = overlap_end(&request, handle, finished, &got);
    *done = got;
    return code == ERROR_HANDLE_EOF ? 0 : cause_of(code);
}

static int write_once(HANDLE handle, const void *buffer, size_t size, uint64_t offset, DWORD *put) {
    OVERLAPPED request;
    const int cause = overlap_begin(&request, offset);
    if (cause) return cause;
    const BOOL finished = WriteFile(handle, buffer, (DWORD)smaller(size, LARGEST_REQUEST), NULL, &request);
    return cause_of(overlap_end(&request, handle, finished, put));
}

int os_file_write(os_file file, const void *buffer, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        DWORD put = 0;
        const int cause = write_once(handle_of(file), (const char *)buffer + done, size - done, offset + done, &put);
        if (cause || !put) return cause ? cause : ENOSPC;
        done += put;
    }
    return 0;
}

/* Unless the file is sparse, its size claims the space. */
int os_file_reserve(os_file file, uint64_t size) {
    FILE_END_OF_FILE_INFO end = {.EndOfFile.QuadPart = (LONGLONG)size};
    const int cause = outcome(SetFileInformationByHandle(handle_of(file), FileEndOfFileInfo, &end, sizeof end));
    return cause == EINVAL ? EFBIG : cause;
}

void os_file_start_writeback(os_file file) {
    (void)file;
}

int os_file_sync(os_file file) {
    return outcome(FlushFileBuffers(handle_of(file)));
}

/* All that a file can carry over is that it is read-only. */
int os_file_set_permissions(os_file file, uint32_t permissions) {
    FILE_BASIC_INFO info = {.FileAttributes =
                                FILE_ATTRIBUTE_ARCHIVE | (permissions & 0200 ? 0 : FILE_ATTRIBUTE_READONLY)};
    return outcome(SetFileInformationByHandle(handle_of(file), FileBasicInfo, &info, sizeof info));
}

int os_file_watch_writes(os_file *watcher, os_file file) { /* NOLINT(readability-non-const-parameter) */
    (void)watcher, (void)file;
    return -1;
}
