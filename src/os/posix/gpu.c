#include "os/gpu.h"

uint64_t os_gpu_room(const uint8_t luid[8], const char *name) {
    (void)luid, (void)name;
    return UINT64_MAX;
}
