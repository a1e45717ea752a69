#include "os/sidecar.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

#include "os/posix/variant.h"
#include "os/system.h"

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

enum { START_MS = 1000, POLL_MS = 50, PIPE_BYTES = 1 << 20 };

struct os_sidecar {
    void (*run)(os_sidecar *self, const void *argument);
    const void *argument;
    const char *variable;
    pid_t program;
    int pidfd;    /* negative before Linux 5.3, and in some sandboxes */
    int inbox[2]; /* a pipe that only the sidecar keeps; senders open it through /proc */
    int reply[2]; /* carries the sidecar's id to the program */
};

typedef struct proc_path {
    char text[64];
} proc_path;

static proc_path in_proc(int process, const char *name) {
    proc_path path;
    text_print(path.text, sizeof path.text, "/proc/%d/%s", process, name);
    return path;
}

static bool read_link(const char *path, char *out, size_t capacity) {
    const ssize_t length = readlink(path, out, capacity - 1);
    out[length < 0 ? 0 : length] = '\0';
    return length > 0;
}

/* The letter that ps shows, or 0 if the process has ended. `parent` may be NULL. */
static char state_of(int process, int *parent) {
    char line[256];
    const char *name_end = os_read_text(in_proc(process, "stat").text, line, sizeof line) ? strrchr(line, ')') : NULL;
    if (!name_end || strlen(name_end) < 5 || name_end[2] == 'Z') return 0;
    if (parent) *parent = (int)strtol(name_end + 4, NULL, 10);
    return name_end[2];
}

static void close_all_but(int kept) {
    for (int descriptor = 0; descriptor < kept; descriptor++) close(descriptor);
    if (variant_close_from(kept + 1)) return;
    const long most = sysconf(_SC_OPEN_MAX);
    for (int descriptor = kept + 1; descriptor < most && descriptor < 65536; descriptor++) close(descriptor);
}

static _Noreturn void be_sidecar(os_sidecar *self) {
    close_all_but(self->inbox[1]);
    prctl(PR_SET_NAME, "tl-sidecar");
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    unsetenv(self->variable);
    char path[64];
    text_print(path, sizeof path, "/proc/self/fd/%d", self->inbox[1]);
    self->inbox[0] = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    self->pidfd = (int)syscall(SYS_pidfd_open, self->program, 0);
    if (self->inbox[0] >= 0) self->run(self, self->argument);
    _exit(0);
}

/* This child has no exit signal, so wait() passes it over. It normally ends at once, and init adopts the sidecar. But a
 * container's first process, or a subreaper, would adopt the sidecar itself. Then this child stays as its parent, and
 * must not end first: once the program has called exec, that would send SIGCHLD after all. */
static _Noreturn void be_parent(os_sidecar *self, bool stays) {
    setsid();
    const pid_t sidecar = fork();
    if (sidecar == 0) be_sidecar(self);
    if (write(self->reply[1], &sidecar, sizeof sidecar) < 0 || !stays) _exit(0);

    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    (void)signal(SIGCHLD, SIG_IGN);
    variant_end_with_parent();
    close_all_but(-1);
    while (getppid() == self->program) poll(NULL, 0, -1);
    _exit(0);
}

static int start(os_sidecar *self, os_sidecar_address *address) {
    int adopts = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &adopts);
    const bool stays = adopts || self->program == 1;

    /* With shared descriptors, the child's end flushes no file, which could hang on a dead mount. */
    const pid_t child = (pid_t)syscall(SYS_clone, stays ? 0UL : CLONE_FILES, 0UL, 0UL, 0UL, 0UL);
    if (child == 0) be_parent(self, stays);
    if (child < 0) return errno;
    while (!stays && waitpid(child, NULL, __WALL) < 0 && errno == EINTR) continue;

    pid_t sidecar = -1;
    struct stat inbox;
    if (poll(&(struct pollfd){.fd = self->reply[0], .events = POLLIN}, 1, START_MS) <= 0 ||
        read(self->reply[0], &sidecar, sizeof sidecar) < 0 || sidecar < 0 || fstat(self->inbox[1], &inbox) != 0)
        return EAGAIN;
    text_print(address->text, sizeof address->text, "%d/fd/%d pipe:[%llu]", sidecar, self->inbox[1],
               (unsigned long long)inbox.st_ino);
    return 0;
}

int os_sidecar_start(void (*run)(os_sidecar *, const void *), const void *argument, const char *variable,
                     os_sidecar_address *address) {
    os_sidecar self = {run, argument, variable, getpid(), -1, {-1, -1}, {-1, -1}};
    char seen_as[32]; /* /proc may be missing, or another namespace's */
    if (!read_link("/proc/self", seen_as, sizeof seen_as) || strtol(seen_as, NULL, 10) != self.program) return ENOSYS;

    int cause = variant_pipe(self.inbox) == 0 && variant_pipe(self.reply) == 0 ? 0 : errno;
    if (!cause) fcntl(self.inbox[1], F_SETPIPE_SZ, PIPE_BYTES);
    if (!cause) cause = start(&self, address);
    for (int i = 0; i < 2; i++) {
        os_file_close(self.inbox[i]);
        os_file_close(self.reply[i]);
    }
    return cause;
}

/* The sidecar's id may be another process's by now, so the address also names the pipe. Opening it for reading too
 * rules out SIGPIPE, and up to PIPE_BUF bytes arrive whole or not at all. */
void os_sidecar_send_path(const char *address, const char *path) {
    const char *pipe_name = strchr(address, ' ');
    char link[64], target[64], message[PIPE_BUF] = "";
    if (!pipe_name || !text_starts_with(pipe_name, " pipe:[")) return;
    text_print(link, sizeof link, "/proc/%.*s", (int)(pipe_name - address), address);
    if (!read_link(link, target, sizeof target) || strcmp(target, pipe_name + 1) != 0) return;

    if (*path != '/' && !getcwd(message, sizeof message)) return;
    text_append(message, sizeof message, "%s%s", *message ? "/" : "", path);
    const int inbox = open(link, O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (inbox < 0) return;
    const ssize_t sent = write(inbox, message, strlen(message) + 1);
    (void)sent;
    close(inbox);
}

bool os_sidecar_wait(const os_sidecar *self, double seconds, builder *paths) {
    const double deadline = os_now() + seconds;
    for (;;) {
        struct pollfd events[] = {{.fd = self->pidfd, .events = POLLIN},
                                  {.fd = paths ? self->inbox[0] : -1, .events = POLLIN}};
        const double left = 1000 * (deadline - os_now());
        poll(events, 2, self->pidfd < 0 && left > POLL_MS ? POLL_MS : left > 0 ? (int)left + 1 : 0);
        const bool ended = self->pidfd < 0 ? !state_of(self->program, NULL) : events[0].revents != 0;

        char bytes[PIPE_BUF];
        for (ssize_t got; paths && (got = read(self->inbox[0], bytes, sizeof bytes)) > 0;)
            builder_add(paths, bytes, (size_t)got);
        if (ended || events[1].revents || os_now() >= deadline) return !ended;
    }
}

void os_sidecar_lower_priority(void) {
    enum { IOPRIO_WHO_PROCESS = 1, IOPRIO_IDLE = 3 << 13, LOWEST = 19 };
    syscall(SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IOPRIO_IDLE);
    setpriority(PRIO_PROCESS, 0, LOWEST);
}

static bool is_member(const os_family *family, int process) {
    for (size_t i = 0; i < family->count; i++)
        if (family->ids[i] == process) return true;
    return false;
}

/* Not every kernel lists a process's children. Descendants have higher ids than the program, until the ids wrap. */
void os_family_update(const os_sidecar *self, os_family *family) {
    char load[128];
    const char *newest = os_read_text("/proc/loadavg", load, sizeof load) ? strrchr(load, ' ') : NULL;
    const long lowest = newest && strtol(newest, NULL, 10) > self->program ? self->program : 0;

    os_family now = {{self->program}, 1};
    for (size_t i = 1; i < family->count; i++)
        if (state_of(family->ids[i], NULL)) now.ids[now.count++] = family->ids[i];
    DIR *folder = opendir("/proc");
    for (const struct dirent *entry; folder && now.count < OS_MAX_FAMILY && (entry = readdir(folder));) {
        int process = (int)strtol(entry->d_name, NULL, 10), parent = 0;
        if (process <= lowest || process == getpid() || is_member(&now, process)) continue;
        if (state_of(process, &parent) && is_member(&now, parent)) now.ids[now.count++] = process;
    }
    if (folder) closedir(folder);
    *family = now;
}

bool os_family_is_blocked(const os_family *family) {
    for (size_t i = 0; i < family->count; i++)
        if (state_of(family->ids[i], NULL) == 'D') return true;
    return false;
}

static uint64_t count_after(const char *text, const char *key) {
    const char *found = strstr(text, key);
    return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

os_family_reads os_family_bytes_read(const os_family *family) {
    os_family_reads sum = {0};
    for (size_t i = 0; i < family->count; i++) {
        char text[512];
        if (!os_read_text(in_proc(family->ids[i], "io").text, text, sizeof text)) continue;
        sum.from_storage += count_after(text, "read_bytes:");
        sum.by_calls += count_after(text, "rchar:");
    }
    return sum;
}

/* A descriptor's link has the permissions that the file was opened with. Neither call reaches the file's mount. */
static void visit_descriptors(int process, os_file_visitor *visit, void *context) {
    const proc_path descriptors = in_proc(process, "fd");
    DIR *folder = opendir(descriptors.text);
    if (!folder) return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char link[96], path[PATH_MAX];
        struct stat found;
        text_print(link, sizeof link, "%s/%s", descriptors.text, entry->d_name);
        if (read_link(link, path, sizeof path) && *path == '/' && lstat(link, &found) == 0 &&
            !(found.st_mode & S_IWUSR))
            visit(context, path, 0);
    }
    closedir(folder);
}

/* A line reads "START-END rwxp OFFSET MAJOR:MINOR INODE PATH", with s in place of p if the mapping is shared. */
static void visit_mappings(int process, os_file_visitor *visit, void *context) {
    FILE *maps = fopen(in_proc(process, "maps").text, "re");
    if (!maps) return;
    char line[PATH_MAX + 128];
    while (fgets(line, sizeof line, maps)) {
        line[strcspn(line, "\n")] = '\0';
        const char *access = strchr(line, ' '), *path = strchr(line, '/');
        const char *device = access && path && path > access + 6 ? strchr(access + 6, ' ') : NULL;
        if (!device || (access[2] == 'w' && access[4] == 's')) continue;
        char *colon;
        const unsigned major = (unsigned)strtoul(device, &colon, 16);
        visit(context, path, makedev(major, (unsigned)strtoul(colon + 1, NULL, 16)));
    }
    (void)fclose(maps);
}

void os_family_visit_files(const os_family *family, os_file_visitor *visit, void *context) {
    for (size_t i = 0; i < family->count; i++) {
        visit_descriptors(family->ids[i], visit, context);
        visit_mappings(family->ids[i], visit, context);
    }
}
