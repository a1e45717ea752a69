#include "checkpoint/announce.h"

#include "os/sidecar.h"
#include "os/system.h"

void announce_open(const storage_file *file) {
    if (!file || !file->has_modes || file->size < MIN_PREFETCH_BYTES) return;
    const char *address = os_getenv(PREFETCH_PIPE_VARIABLE);
    if (address) os_sidecar_send_path(address, file->name);
}
