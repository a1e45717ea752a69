/* No sidecar starts on other systems, so only the first two are ever called. */
#include <errno.h>

#include "os/sidecar.h"

int os_sidecar_start(void (*run)(os_sidecar *, const void *), const void *argument, const char *variable,
                     os_sidecar_address *address) {
    (void)run, (void)argument, (void)variable, (void)address;
    return ENOSYS;
}

void os_sidecar_send_path(const char *address, const char *path) {
    (void)address, (void)path;
}

bool os_sidecar_wait(const os_sidecar *self, double seconds, builder *paths) {
    (void)self, (void)seconds, (void)paths;
    return false;
}

void os_sidecar_lower_priority(void) {}

void os_family_update(const os_sidecar *self, os_family *family) {
    (void)self, (void)family;
}

bool os_family_is_blocked(const os_family *family) {
    (void)family;
    return false;
}

os_family_reads os_family_bytes_read(const os_family *family) {
    (void)family;
    return (os_family_reads){0};
}

void os_family_visit_files(const os_family *family, os_file_visitor *visit, void *context) {
    (void)family, (void)visit, (void)context;
}
