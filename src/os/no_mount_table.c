/* For systems where a volume cannot be replaced while a call is stuck in it, or that keep no table to tell by. */
#include "os/file.h"

uint64_t os_mount_table_checksum(void) {
    return 0;
}
