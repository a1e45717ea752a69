/* Linux-only process and thread calls. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/posix/variant.h"
#include "os/program.h"
#include "os/system.h"

#ifndef SYS_close_range
#define SYS_close_range 436
#endif

const char *os_program_name(void) {
    return program_invocation_name;
}

char **variant_environment(void) {
    return environ;
}

int variant_pipe(int ends[2]) {
    return pipe2(ends, O_CLOEXEC);
}

void variant_end_with_parent(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

bool variant_close_from(int first) {
    return syscall(SYS_close_range, first, ~0U, 0) == 0;
}

bool variant_random(void *out, size_t size) {
    return getrandom(out, size, GRND_NONBLOCK) == (ssize_t)size;
}

void variant_name_thread(os_thread thread, const char *name) {
    pthread_setname_np(thread, name);
}

void os_condition_init(os_condition *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

double variant_condition_time(double deadline) {
    return deadline;
}

os_host os_host_now(void) {
    os_host host = {0};
    os_stat network = {0};
    host.known = os_read_text("/proc/sys/kernel/random/boot_id", host.boot, sizeof host.boot) && *host.boot &&
                 os_read_text("/proc/sys/kernel/hostname", host.name, sizeof host.name) &&
                 !os_path_stat("/proc/self/ns/net", &network);
    host.network = network.inode;
    return host;
}

/* The task's flags are the seventh field after its name, which may hold anything. Emulators leave them zero. */
bool os_may_be_forked(void) {
    enum { FORKED_WITHOUT_EXEC = 0x40 };
    char line[256];
    const char *field = os_read_text("/proc/self/stat", line, sizeof line) ? strrchr(line, ')') : NULL;
    for (int i = 0; i < 7 && field; i++) field = strchr(field + 1, ' ');
    const unsigned long flags = field ? strtoul(field, NULL, 10) : 0;
    return !flags || flags & FORKED_WITHOUT_EXEC;
}
