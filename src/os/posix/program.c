#include "os/program.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "os/posix/variant.h"

enum { POLL_MS = 50 };

static int spawn_with(const char *const *arguments, const posix_spawn_file_actions_t *files, pid_t *child) {
    posix_spawnattr_t attributes;
    int cause = posix_spawnattr_init(&attributes);
    if (cause) return cause;

    sigset_t none; /* a child inherits its thread's mask, and a worker blocks every signal */
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    cause = posix_spawnp(child, arguments[0], files, &attributes, (char *const *)arguments, variant_environment());
    posix_spawnattr_destroy(&attributes);
    return cause;
}

static int spawn(const char *const *arguments, int output, pid_t *child) {
    posix_spawn_file_actions_t files;
    int cause = posix_spawn_file_actions_init(&files);
    if (cause) return cause;

    cause = posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    if (!cause) cause = posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!cause) cause = posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    if (!cause) cause = spawn_with(arguments, &files, child);
    posix_spawn_file_actions_destroy(&files);
    return cause;
}

static int collect(int input, bool (*stop)(void *), void *context, builder *output) {
    while (!stop(context)) {
        struct pollfd waiting = {.fd = input, .events = POLLIN};
        if (poll(&waiting, 1, POLL_MS) <= 0) continue;

        char bytes[4096];
        const ssize_t got = read(input, bytes, sizeof bytes);
        if (got == 0) return output->failed ? ENOMEM : 0;
        if (got > 0) builder_add(output, bytes, (size_t)got);
        if (got < 0 && errno != EINTR) return errno;
    }
    return ECANCELED;
}

int os_program_run(const char *const *arguments, bool (*stop)(void *), void *context, builder *output) {
    int ends[2];
    if (variant_pipe(ends) != 0) return errno;

    pid_t child = 0;
    int cause = spawn(arguments, ends[1], &child);
    close(ends[1]);
    if (!cause) {
        cause = collect(ends[0], stop, context, output);
        if (cause) kill(child, SIGKILL);
        while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
    }
    close(ends[0]);
    return cause;
}

void os_keep_from_programs(int descriptor) {
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
}
