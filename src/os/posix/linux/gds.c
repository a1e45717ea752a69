#include "os/gds.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "os/system.h"

typedef struct path {
    char text[PATH_MAX];
} path;

PRINTF_LIKE(1) static path rooted(const char *format, ...) {
    const char *root = getenv("TENSORLIFT_TEST_GDS_ROOT");
    path result;
    text_print(result.text, sizeof result.text, "%s", root ? root : "");
    const size_t length = strlen(result.text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.text + length, sizeof result.text - length, format, arguments);
    va_end(arguments);
    return result;
}

static bool exists(const char *name) {
    return access(name, F_OK) == 0;
}

static bool holds(const char *name, const char *words) {
    char text[4096];
    return os_read_text(name, text, sizeof text) && strcasestr(text, words);
}

static bool variable_is_true(const char *name) {
    const char *value = getenv(name);
    return value && (text_equal_any_case(value, "true") || strcmp(value, "1") == 0);
}

static bool has_static_bar(void) {
#if defined(__x86_64__)
    return holds(rooted("/proc/driver/nvidia/params").text, "RMForceStaticBar1=1");
#else
    return true; /* NVIDIA asks for the option on x86 alone */
#endif
}

void os_gds_machine_now(os_gds_machine *machine) {
    *machine = (os_gds_machine){.wsl = holds(rooted("/proc/sys/kernel/osrelease").text, "microsoft"),
                                .module_list = access(rooted("/proc/modules").text, R_OK) == 0,
                                .gpu_driver = exists(rooted("/proc/driver/nvidia").text),
                                .nvidia_fs_device = exists(rooted("/dev/nvidia-fs0").text),
                                .static_bar = has_static_bar(),
                                .p2pdma_variable = variable_is_true("CUFILE_USE_PCIP2PDMA"),
                                .compatibility_variable = variable_is_true("CUFILE_FORCE_COMPAT_MODE")};
    os_read_text(rooted("/proc/driver/nvidia-fs/version").text, machine->nvidia_fs, sizeof machine->nvidia_fs);
    const char *config = getenv("CUFILE_ENV_PATH_JSON");
    const path usual = rooted("/etc/cufile.json");
    os_read_text(config ? config : usual.text, machine->config, sizeof machine->config);
}

static void read_mount(const char *number, os_gds_volume *volume) {
    FILE *table = fopen(rooted("/proc/self/mountinfo").text, "re");
    if (!table) return;
    char *line = NULL, found[32];
    size_t capacity = 0;
    while (!volume->type[0] && getline(&line, &capacity, table) > 0) {
        const char *dash = strstr(line, " - ");
        if (dash && sscanf(line, "%*s %*s %31s", found) == 1 && strcmp(found, number) == 0)
            sscanf(dash, " - %31s %*s %511s", volume->type, volume->options);
    }
    free(line);
    fclose(table);
}

static os_disk_kind plain_disk_kind(const char *link) {
    char place[PATH_MAX];
    if (!realpath(link, place) || !text_starts_with(strrchr(place, '/'), "/nvme")) return OS_DISK_OTHER;
    return strstr(place, "/nvme-subsystem/") ? OS_DISK_NVME_MULTIPATH : OS_DISK_NVME;
}

/* A stripe is as good as its worst member. */
static os_disk_kind stripe_kind(const char *number) {
    glob_t members;
    if (glob(rooted("/sys/dev/block/%s/slaves/*", number).text, 0, NULL, &members) != 0) return OS_DISK_OTHER;
    os_disk_kind worst = OS_DISK_NVME;
    for (size_t i = 0; i < members.gl_pathc; i++) {
        const os_disk_kind kind = plain_disk_kind(members.gl_pathv[i]);
        if (kind < worst) worst = kind;
    }
    globfree(&members);
    return worst;
}

void os_gds_volume_of(uint64_t device, os_gds_volume *volume) {
    char number[32], place[PATH_MAX];
    text_print(number, sizeof number, "%u:%u", major(device), minor(device));
    *volume = (os_gds_volume){.udev = exists(rooted("/run/udev/data/b%s", number).text)};
    read_mount(number, volume);
    if (!realpath(rooted("/sys/dev/block/%s", number).text, place)) return;
    text_print(volume->disk_name, sizeof volume->disk_name, "%s", strrchr(place, '/') + 1);
    const bool striped = holds(rooted("/sys/dev/block/%s/md/level", number).text, "raid0");
    volume->disk = striped ? stripe_kind(number) : plain_disk_kind(place);
}

static bool open_under(const char *prefix, const char *pattern, void **library) {
    if (!prefix || !*prefix) return false;
    char wanted[PATH_MAX];
    glob_t found;
    text_print(wanted, sizeof wanted, "%s/%s/libcufile.so.0", prefix, pattern);
    if (glob(wanted, GLOB_BRACE, NULL, &found) != 0) return false;
    const bool opened = os_library_open(found.gl_pathv[0], library, NULL) == TL_OK;
    globfree(&found);
    return opened;
}

/* Installed from a wheel, this library sits somewhere in the same site-packages as NVIDIA's wheels. */
static bool open_beside_us(void **library) {
    static const char anchor = 0;
    Dl_info ours;
    char place[PATH_MAX];
    if (!dladdr(&anchor, &ours) || !realpath(ours.dli_fname, place)) return false;
    char *packages = strstr(place, "-packages/");
    if (!packages) return false;
    packages[strlen("-packages")] = '\0';
    return open_under(place, "nvidia/*/lib", library);
}

/* By its bare name first: a process must not get a second copy beside the one that PyTorch has loaded. */
tl_status os_cufile_open(void **library, tl_error *error) {
    const char *const environment = "lib{,/python3*/site-packages/nvidia/*/lib}";
    if (os_library_open("libcufile.so.0", library, NULL) == TL_OK || open_beside_us(library) ||
        open_under(getenv("VIRTUAL_ENV"), environment, library) ||
        open_under(getenv("CONDA_PREFIX"), environment, library) || open_under(getenv("CUDA_HOME"), "lib64", library) ||
        open_under(rooted("/usr/local/cuda").text, "lib64", library))
        return TL_OK;
    return FAIL(error, TL_ERROR_NOT_FOUND,
                "libcufile.so.0 is not on the library path, in the Python environment or in the CUDA toolkit");
}

void os_keep_standard_input(void (*run)(void *), void *argument) {
    const int spare = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    run(argument);
    if (spare < 0) return;

    /* This takes the lowest free number, where dup2 could close what another thread has just opened. */
    const int again = fcntl(spare, F_DUPFD, 0);
    if (again > STDIN_FILENO) close(again);
    close(spare);
}

/* setenv may free the array that another thread is walking. This leaves the old one as it is. */
void os_variable_default(const char *name, const char *value) {
    if (getenv(name)) return;
    size_t count = 0;
    while (environ && environ[count]) count++;
    const size_t entry_size = strlen(name) + strlen(value) + sizeof "=";
    char **longer = malloc((count + 2) * sizeof *longer + entry_size);
    if (!longer) return;
    for (size_t i = 0; i < count; i++) longer[i] = environ[i];
    longer[count] = (char *)(longer + count + 2);
    longer[count + 1] = NULL;
    text_print(longer[count], entry_size, "%s=%s", name, value);
    __atomic_store_n(&environ, longer, __ATOMIC_RELEASE);
}
