/* Stubs for what only Linux has. `other_system` stops all further GPUDirect Storage calls. */
#include <errno.h>

#include "os/gds.h"
#include "os/mapping.h"
#include "os/memory_map.h"
#include "os/mounts.h"
#include "os/system.h"

void os_gds_machine_now(os_gds_machine *machine) {
    *machine = (os_gds_machine){.other_system = true};
}

void os_gds_volume_of(uint64_t device, os_gds_volume *volume) {
    (void)device;
    *volume = (os_gds_volume){0};
}

tl_status os_cufile_open(void **library, tl_error *error) {
    *library = NULL;
    return FAIL(error, TL_ERROR_NOT_FOUND, "cuFile is not on this system");
}

void os_keep_standard_input(void (*run)(void *), void *argument) {
    run(argument);
}

void os_variable_default(const char *name, const char *value) {
    (void)name, (void)value;
}

/* Elsewhere a volume cannot be replaced under a stuck call, or there is no mount table. */
uint64_t os_mount_table_checksum(void) {
    return 0;
}

os_file os_mounts_watch(void) {
    return OS_NO_FILE;
}

os_locality os_path_locality(os_mounts *mounts, const char *path) {
    (void)mounts, (void)path;
    return OS_MAY_HANG;
}

os_host os_host_now(void) {
    return (os_host){0};
}

os_file os_page_table_open(void) {
    return OS_NO_FILE;
}

bool os_pages_unwritten(os_file page_table, const void *memory, uint64_t size) {
    (void)page_table, (void)memory, (void)size;
    return false;
}

os_mapped_range *os_mapped_ranges(uintptr_t start, uintptr_t end, size_t *count) {
    (void)start, (void)end;
    *count = 0;
    return NULL;
}

int os_file_map(os_file file, uint64_t offset, size_t size, os_mapping *mapping) {
    (void)file, (void)offset, (void)size, (void)mapping;
    return ENOSYS;
}

void os_file_unmap(const os_mapping *mapping) {
    (void)mapping;
}
