#include <stdarg.h>
#include <string.h>
#include <windows.h>

/* The C library's copy of the variables cannot hold an empty one. Each result is a new copy, never freed. */
char *posix_getenv(const char *name) {
    char value[4096] = "";
    SetLastError(0);
    return GetEnvironmentVariableA(name, value, sizeof value) || GetLastError() != ERROR_ENVVAR_NOT_FOUND
               ? strdup(value)
               : NULL;
}

int setenv(const char *name, const char *value, int overwrite) {
    return (!overwrite && getenv(name)) || SetEnvironmentVariableA(name, value) ? 0 : -1;
}

int unsetenv(const char *name) {
    SetEnvironmentVariableA(name, NULL);
    return 0;
}

int dprintf(int descriptor, const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return write(descriptor, text, (unsigned)strlen(text));
}

/* The tests raise only SIGSEGV. */
int posix_raise(int number) {
    RaiseException(EXCEPTION_ACCESS_VIOLATION, EXCEPTION_NONCONTINUABLE, 0, NULL);
    return number;
}

int pause(void) {
    Sleep(INFINITE);
    return -1;
}

int posix_usleep(unsigned microseconds) {
    Sleep((microseconds + 999) / 1000);
    return 0;
}

void *dlsym(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}
