/* What the system allows this process of a GPU's memory. */
#ifndef TL_OS_GPU_H
#define TL_OS_GPU_H

#include <tensorlift/base.h>

/* What is left of this process's budget, or UINT64_MAX if it has none. Beyond that, Windows moves GPU memory to RAM and
 * reports nothing, whatever the driver calls free. A GPU whose `luid` is all zeros is found by its name. */
uint64_t os_gpu_room(const uint8_t luid[8], const char *name);

#endif
