/* Portable process and thread calls. */
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "os/posix/variant.h"
#include "os/program.h"
#include "os/system.h"

#ifdef __APPLE__
#include <crt_externs.h>

const char *os_program_name(void) {
    return getprogname();
}

char **variant_environment(void) {
    return *_NSGetEnviron();
}
#else
const char *os_program_name(void) {
    return "";
}

char **variant_environment(void) {
    return environ;
}
#endif

int variant_pipe(int ends[2]) {
    if (pipe(ends) != 0) return -1;
    os_keep_from_programs(ends[0]);
    os_keep_from_programs(ends[1]);
    return 0;
}

void variant_end_with_parent(void) {}

bool variant_close_from(int first) {
    (void)first;
    return false;
}

bool variant_random(void *out, size_t size) {
    return getentropy(out, size) == 0;
}

/* macOS lets a thread name only itself. */
void variant_name_thread(os_thread thread, const char *name) {
    (void)thread, (void)name;
}

/* macOS has no choice of clock. It turns the deadline into a duration, so setting the date does not move it. */
void os_condition_init(os_condition *condition) {
    pthread_cond_init(condition, NULL);
}

/* A wait may end early, so a long one is cut to what any system can count in nanoseconds. */
double variant_condition_time(double deadline) {
    struct timespec date;
    clock_gettime(CLOCK_REALTIME, &date);
    return fmin(deadline - os_now(), 1e6) + (double)date.tv_sec + (double)date.tv_nsec * 1e-9;
}

bool os_may_be_forked(void) {
    return true;
}
