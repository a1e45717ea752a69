/* As much of POSIX as the tests use. Every test and mock for Windows is compiled with this in front.
 * What Windows cannot do skips the test that asks for it. */
#ifndef TESTS_SUPPORT_WINDOWS_POSIX_H
#define TESTS_SUPPORT_WINDOWS_POSIX_H

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* posix.c, which the mocks link too. */
char *posix_getenv(const char *name);
int setenv(const char *name, const char *value, int overwrite);
int unsetenv(const char *name);
int dprintf(int descriptor, const char *format, ...);
int posix_raise(int number);
int pause(void);
int posix_usleep(unsigned microseconds);
void *dlsym(void *library, const char *name);
#define getenv posix_getenv
#define raise posix_raise
#define usleep posix_usleep
#define O_CLOEXEC O_NOINHERIT
#define posix_memalign(memory, alignment, size) ((*(memory) = malloc(size)) == NULL) /* for free to take back */

/* machine.c. These take UTF-8, and work on files that are open. */
char *mkdtemp(char *pattern);
int posix_mkdir(const char *path, unsigned permissions);
int posix_remove(const char *path);
int posix_rename(const char *from, const char *to);
int posix_truncate(const char *path, off_t size);
int link(const char *from, const char *to);
int posix_utimensat(const char *path, const struct timespec times[2], int flags);
#define utimensat(folder, ...) posix_utimensat(__VA_ARGS__)
#define mkdir posix_mkdir
#define remove posix_remove
#define rename posix_rename
#undef truncate
#define truncate posix_truncate

/* For patterns with a star in each of their last two parts. */
typedef struct glob_t {
    size_t gl_pathc;
    char **gl_pathv;
} glob_t;
int glob(const char *pattern, int flags, void *on_error, glob_t *found);
void globfree(glob_t *found);

/* For one event's handle. */
struct pollfd {
    int fd;
    short events, revents;
};
enum { POLLIN = 1 };
int poll(struct pollfd *wanted, size_t count, int milliseconds);

int windows_lacks(const char *what);
#define fork() windows_lacks("fork")
#define waitpid(...) windows_lacks("fork")
#define WIFEXITED(how) 0
#define WIFSIGNALED(how) 0
#define WEXITSTATUS(how) 0
#define WTERMSIG(how) 0
#define kill(...) windows_lacks("signals")
#define alarm(seconds) windows_lacks("signals")
#define SIGKILL 9
#define signal(...) windows_lacks("signals")
#define setrlimit(...) windows_lacks("limit on a file's size")
#define mmap(address, size, ...) calloc(1, size) /* the tests map memory only to share it with a forked child */
#define msync(...) windows_lacks("mmap")
#define fcntl(...) windows_lacks("descriptors")
#define pwrite(...) windows_lacks("descriptors")
#define pipe(...) windows_lacks("descriptors")
#define pipe2(...) windows_lacks("descriptors")
#define syscall(...) windows_lacks("descriptors")
#define symlink(...) windows_lacks("symbolic links for ordinary users")
#define mkfifo(...) windows_lacks("pipes in folders")
#define lstat(...) windows_lacks("POSIX permissions")
#define umask(mask) ((mode_t)windows_lacks("POSIX permissions"))
#define chmod(...) windows_lacks("POSIX permissions")

#endif
