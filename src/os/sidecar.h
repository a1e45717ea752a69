/* A sidecar: a process that works beside this one, and beside the program that this one then becomes by exec. Only
 * Linux has them. */
#pragma once

#include "base/builder.h"

typedef struct os_sidecar os_sidecar;

/* How the program and its descendants reach the sidecar. */
typedef struct os_sidecar_address {
    char text[64];
} os_sidecar_address;

/* Calls `run` in a forked copy of this process, which must have one thread, and ends that copy when it returns. The
 * copy has none of this process's descriptors, nor its terminal or process group. No wait() finds it, and it causes no
 * SIGCHLD. It does not inherit `variable`. Returns 0 or an errno value, which is ENOSYS on other systems. */
int os_sidecar_start(void (*run)(os_sidecar *self, const void *argument), const void *argument, const char *variable,
                     os_sidecar_address *address);

/* Sends a path, made absolute and with its terminator. It never blocks or touches a mount, and may lose the path. */
void os_sidecar_send_path(const char *address, const char *path);

/* The rest is for the sidecar. */

/* Waits up to `seconds`, and with `paths` only until some arrive, which it adds there. False once the program has
 * ended. */
bool os_sidecar_wait(const os_sidecar *self, double seconds, builder *paths);

/* Gives the calling thread, and those that it starts, the lowest CPU and I/O priority. */
void os_sidecar_lower_priority(void);

enum { OS_MAX_FAMILY = 64 };

/* The program and its descendants. */
typedef struct os_family {
    int ids[OS_MAX_FAMILY];
    size_t count;
} os_family;

/* Adds those that have started, and drops those that have ended. Start from a zeroed one. */
void os_family_update(const os_sidecar *self, os_family *family);

/* Whether the main thread of any of them waits for storage right now. */
bool os_family_is_blocked(const os_family *family);

typedef struct os_family_reads {
    uint64_t from_storage; /* which some network file systems do not count */
    uint64_t by_calls;     /* cached bytes too, but no mapped ones */
} os_family_reads;

os_family_reads os_family_bytes_read(const os_family *family);

/* Visits each file that they have open or mapped, unless it is for writing. `device` is 0 unless the file is mapped. */
typedef void os_file_visitor(void *context, const char *path, uint64_t device);
void os_family_visit_files(const os_family *family, os_file_visitor *visit, void *context);
