#include "support/standin.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/text.h"

static void show_every_device(void) {
    static const char *const names[] = {"CUDA_VISIBLE_DEVICES",    "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
                                        "GGML_VK_VISIBLE_DEVICES", "SD_VK_DEVICE",        "TENSORLIFT_DEVICE"};
    static bool done;
    for (size_t i = 0; i < COUNT_OF(names) && !done; i++) unsetenv(names[i]);
    done = true;
}

/* The loader answers a later request for "libcuda.so.1" with the library that is already open under that name. */
void *standin_library(const char *path) {
    char whole[4096] = "";
    if (readlink("/proc/self/exe", whole, sizeof whole - 1) <= 0) abort();
    *strrchr(whole, '/') = '\0';
    text_append(whole, sizeof whole, "/standin/%s", path);
    show_every_device();
    void *library = dlopen(whole, RTLD_NOW | RTLD_LOCAL);
    if (library) return library;
    fprintf(stderr, "cannot load a stand-in: %s\n", dlerror());
    abort();
}

const standin *standin_cuda(void) {
    return dlsym(standin_library("libcuda.so.1"), "standin_controls");
}

const standin *standin_hip(void) {
    return dlsym(standin_library("libamdhip64.so.7"), "standin_controls");
}
