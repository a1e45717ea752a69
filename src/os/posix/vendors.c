#include "os/vendors.h"

#include <stddef.h>

const char *const os_cuda_libraries[] = {"libcuda.so.1", NULL};
const char *const os_hip_libraries[] = {
    "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so", NULL};
const char *const os_curl_libraries[] = {"libcurl.so.4", "libcurl-gnutls.so.4", NULL};
const char os_vulkan_library[] = "libvulkan.so.1";
const char os_curl_advice[] = "Install it: the package is libcurl4 on Debian and Ubuntu.";
const char os_python_program[] = "python3";
