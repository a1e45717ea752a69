#include "os/system.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/text.h"
#include "os/posix/variant.h"

/* Every call into an engine asks, and the system calls would add a quarter to a small read. 0 if it is not kept. */
static _Atomic uint64_t process_id;

static void note_process_id(void) {
    process_id = (uint64_t)getpid();
}

static void follow_forks(void) {
    if (pthread_atfork(NULL, NULL, note_process_id) == 0) note_process_id();
}

uint64_t os_process_id(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, follow_forks);
    return process_id ? process_id : (uint64_t)getpid();
}

const char *os_getenv(const char *name) {
    return getenv(name);
}

bool os_read_text(const char *path, char *out, size_t capacity) {
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    size_t length = 0;
    ssize_t got;
    do {
        got = read(file, out + length, capacity - 1 - length);
        if (got > 0) length += (size_t)got;
    } while (got > 0 || (got < 0 && errno == EINTR));
    close(file);
    out[length && out[length - 1] == '\n' ? length - 1 : length] = '\0';
    return got == 0;
}

tl_status os_library_open(const char *name, void **library, tl_error *error) {
    *library = variant_open_library(name, RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
    return *library ? TL_OK : FAIL(error, TL_ERROR_NOT_FOUND, "%s", dlerror());
}

bool os_library_is_open(const char *name) {
    void *library = variant_open_library(name, RTLD_LAZY | RTLD_NOLOAD);
    if (library) dlclose(library);
    return library != NULL;
}

bool os_library_symbol(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

void os_random(void *out, size_t size) {
    if (variant_random(out, size)) return;

    /* A sandbox refused the call. Names need to differ, not to be secret. */
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t state = ((uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec) ^ os_process_id() << 40;
    state ^= (uintptr_t)&now;
    for (size_t i = 0; i < size; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        ((uint8_t *)out)[i] = (uint8_t)(state >> 56);
    }
}

uint64_t os_descriptor_limit(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? limit.rlim_cur : UINT64_MAX;
}

uint64_t os_address_space_left(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return UINT64_MAX;
    return limit.rlim_cur - smaller(variant_address_space_used(), limit.rlim_cur);
}

uint64_t os_gpu_budget_left(const uint8_t luid[8], const char *name) {
    (void)luid, (void)name;
    return UINT64_MAX;
}
