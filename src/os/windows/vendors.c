#include "os/vendors.h"

#include <stddef.h>

const char *const os_cuda_libraries[] = {"nvcuda.dll", NULL};
const char *const os_hip_libraries[] = {"amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll", NULL};
const char *const os_curl_libraries[] = {"libcurl.dll", "libcurl-x64.dll", "libcurl-4.dll", NULL};
const char os_vulkan_library[] = "vulkan-1.dll";
const char os_curl_advice[] = "Put the bin folder of curl for Windows (https://curl.se/windows/) on PATH.";
const char os_python_program[] = "python.exe";
