#include "os/event.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "os/file.h"

tl_status os_event_create(os_event *event, tl_error *error) {
    int ends[2];
    if (pipe(ends) != 0) return os_file_error(error, errno, "make", "a pipe");
    for (size_t i = 0; i < 2; i++) fcntl(ends[i], F_SETFD, FD_CLOEXEC);
    *event = (os_event){ends[0], ends[1]};
    return TL_OK;
}

void os_event_set(const os_event *event) {
    while (write((int)event->writable, "", 1) < 0 && errno == EINTR) continue;
}

void os_event_destroy(const os_event *event) {
    close((int)event->readable);
    close((int)event->writable);
}
