#include <dlfcn.h>

#include "os/posix/variant.h"
#include "os/system.h"

#ifdef __APPLE__
#include <limits.h>
#include <mach-o/dyld.h>
#include <string.h>

#include "base/arithmetic.h"

/* "libcurl.so.4" is "libcurl.4.dylib". The loader does not look where Homebrew and the Vulkan SDK install. */
void *variant_open_library(const char *name, int flags) {
    static const char *const folders[] = {"", "/opt/homebrew/lib/", "/usr/local/lib/"};
    const char *suffix = strstr(name, ".so");
    if (!suffix || strchr(name, '/')) return dlopen(name, flags);
    void *library = NULL;
    for (size_t i = 0; i < COUNT_OF(folders) && !library; i++) {
        char path[PATH_MAX];
        text_print(path, sizeof path, "%s%.*s%s.dylib", folders[i], (int)(suffix - name), name, suffix + strlen(".so"));
        library = dlopen(path, flags);
    }
    return library;
}

size_t os_library_count(void) {
    return _dyld_image_count();
}

void os_libraries_keep(size_t count) {
    for (const char *path; (path = _dyld_get_image_name((uint32_t)count)); count++)
        dlopen(path, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}
#else
void *variant_open_library(const char *name, int flags) {
    return dlopen(name, flags);
}

/* POSIX has no list of them. */
size_t os_library_count(void) {
    return 0;
}

void os_libraries_keep(size_t count) {
    (void)count;
}
#endif
