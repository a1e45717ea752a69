/* What every C test uses. */
#ifndef TESTS_SUPPORT_H
#define TESTS_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include <tensorlift/tensorlift.h>

/* Both expect a `tl_error error` in scope, which `call` fills. */
#define assert_ok(call) check_status((call), TL_OK, "", &error, __FILE__, __LINE__)
#define assert_fails(call, code, words) check_status((call), (code), (words), &error, __FILE__, __LINE__)
void check_status(tl_status got, tl_status wanted, const char *words, const tl_error *error, const char *file,
                  int line);

/* Skips the running test, and says why. */
#define skip_because(reason) (print_message("skipped: %s\n", (reason)), skip())

/* The portable build has direct I/O and a way to drop cached pages on macOS alone, where these tests do not run. */
#if defined(TENSORLIFT_PORTABLE) || defined(_WIN32)
enum { LINUX_BUILD = false };
#else
enum { LINUX_BUILD = true };
#endif
#define skip_unless_linux_build() (LINUX_BUILD ? (void)0 : skip_because("this build leaves out what only Linux has"))
#define skip_unless_cache_can_be_watched()                                                                             \
    (getenv("UNDER_QEMU") ? skip_because("qemu does not tell what is in the page cache") : skip_unless_linux_build())

/* What a probe says of a child that met SIGSEGV. And on Windows fork itself skips a test, which is too late for one
 * that has started threads. */
#ifdef _WIN32
#define CRASHED "crashed with exception 0xC0000005"
#define skip_without_fork() fork()
#else
#define CRASHED "crashed with signal 11"
#define skip_without_fork() ((void)0)
#endif

/* Starts the body that replaces a function which wrap_functions names in CMakeLists.txt. It may call __real_NAME. */
#define WRAP(type, name, ...)                                                                                          \
    type __real_##name(__VA_ARGS__);                                                                                   \
    type __wrap_##name(__VA_ARGS__);                                                                                   \
    type __wrap_##name(__VA_ARGS__)

/* A path in a folder that is this program's own, and that goes when it ends. The string lasts as long. */
const char *scratch_path(const char *name);

/* Bytes that depend on the seed alone, for the caller to free. */
uint8_t *noise(size_t size, uint64_t seed);

/* Writes a scratch file, and returns its path. */
const char *scratch_file(const char *name, const void *bytes, size_t size);

/* How many this process has now. */
size_t open_descriptors(void);
size_t running_threads(void);

#endif
