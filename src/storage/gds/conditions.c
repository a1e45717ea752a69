#include "storage/gds/conditions.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/arithmetic.h"
#include "storage/gds/cufile.h"

PRINTF_LIKE(5)
static void gds_verdict_add(gds_verdict *verdict, const char *name, bool met, const char *fix, const char *format,
                            ...) {
    gds_condition *added = &verdict->conditions[verdict->count++];
    *added = (gds_condition){.name = name, .met = met, .fix = met ? "" : fix};
    char finding[sizeof added->finding];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding, sizeof finding, format, arguments);
    va_end(arguments);
    tl_text_escape(added->finding, sizeof added->finding, finding, strlen(finding));
}

/* No JSON parser takes the comments that NVIDIA's own file is full of. */
bool gds_config_enables(const char *json, const char *key) {
    const size_t length = strlen(key);
    for (const char *at = json; *at;) {
        if (text_starts_with(at, "//")) {
            at += strcspn(at, "\n");
        } else if (text_starts_with(at, "/*")) {
            const char *end = strstr(at + 2, "*/");
            at = end ? end + 2 : at + strlen(at);
        } else if (*at++ == '"') {
            const bool named = strncmp(at, key, length) == 0 && at[length] == '"';
            at += strcspn(at, "\"");
            at += *at != '\0';
            if (named && text_starts_with(at + strspn(at, " \t\r\n:"), "true")) return true;
        }
    }
    return false;
}

static bool has_nvidia_fs(const os_gds_machine *machine) {
    return machine->nvidia_fs[0] && machine->nvidia_fs_device;
}

static bool wants_p2pdma(const os_gds_machine *machine) {
    return machine->p2pdma_variable || gds_config_enables(machine->config, "use_pci_p2pdma");
}

static void check_kernel_path(const os_gds_machine *machine, gds_verdict *verdict) {
    const char *const name = "kernel path";
    if (has_nvidia_fs(machine))
        gds_verdict_add(verdict, name, true, "", "nvidia-fs %s is loaded", machine->nvidia_fs);
    else if (wants_p2pdma(machine) && machine->static_bar)
        gds_verdict_add(verdict, name, true, "", "P2PDMA is set up");
    else if (machine->nvidia_fs[0])
        gds_verdict_add(verdict, name, false, "Pass the /dev/nvidia-fs* devices to the container.",
                        "nvidia-fs is loaded, but /dev/nvidia-fs0 is missing");
    else if (wants_p2pdma(machine))
        gds_verdict_add(verdict, name, false,
                        "Give the nvidia module RMForceStaticBar1=1 in NVreg_RegistryDwords, or install nvidia-fs.",
                        "nvidia-fs is not loaded, and the GPU driver is not set up for P2PDMA");
    else
        gds_verdict_add(verdict, name, false, "Install nvidia-fs, or for NVMe disks set up P2PDMA.",
                        "nvidia-fs is not loaded, and P2PDMA is off");
}

bool gds_safe_to_open(const os_gds_machine *machine) {
    return !machine->wsl && machine->module_list;
}

/* cuFile aborts under WSL, and without /proc/modules it spins forever. */
static void check_system(const os_gds_machine *machine, gds_verdict *verdict) {
    if (machine->wsl)
        gds_verdict_add(verdict, "system", false, "Run on Linux itself.", "cuFile does not run under WSL");
    else
        gds_verdict_add(verdict, "system", machine->module_list, "Use a kernel, or a sandbox, that has that file.",
                        "%s", machine->module_list ? "Linux" : "cuFile cannot start without /proc/modules");
}

static void check_machine(const os_gds_machine *machine, gds_verdict *verdict) {
    check_system(machine, verdict);
    gds_verdict_add(verdict, "GPU driver", machine->gpu_driver, "It takes an NVIDIA GPU and its driver.",
                    "NVIDIA's kernel module is %s", machine->gpu_driver ? "loaded" : "not loaded");
    check_kernel_path(machine, verdict);
    const bool forced = machine->compatibility_variable || gds_config_enables(machine->config, "force_compat_mode");
    gds_verdict_add(verdict, "settings", !forced,
                    "Unset CUFILE_FORCE_COMPAT_MODE, and force_compat_mode in cufile.json.", "compatibility mode is %s",
                    forced ? "forced" : "not forced");
}

static bool has_option(const os_gds_volume *volume, const char *option) {
    const size_t length = strlen(option);
    for (const char *at = volume->options; *at; at += strcspn(at, ","), at += *at == ',')
        if (strcspn(at, ",") == length && memcmp(at, option, length) == 0) return true;
    return false;
}

static bool is_local(const os_gds_volume *volume) {
    return strcmp(volume->type, "ext4") == 0 || strcmp(volume->type, "xfs") == 0;
}

static bool is_cluster(const os_gds_volume *volume) {
    static const char *const types[] = {"beegfs", "gpfs", "lustre", "scatefs", "wekafs"};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(volume->type, types[i]) == 0) return true;
    return false;
}

static void check_file_system(const os_gds_volume *volume, gds_verdict *verdict) {
    const char *const name = "file system";
    if (strcmp(volume->type, "nfs") == 0 || strcmp(volume->type, "nfs4") == 0) {
        const bool rdma = has_option(volume, "proto=rdma") || has_option(volume, "proto=rdma6");
        gds_verdict_add(verdict, name, rdma, "Mount it with proto=rdma.", "NFS is mounted %s RDMA",
                        rdma ? "over" : "without");
    } else if (strcmp(volume->type, "ext4") == 0 && !has_option(volume, "data=ordered")) {
        /* It is the default, but cuFile looks for the words in the mount table. */
        gds_verdict_add(verdict, name, false, "Mount it with data=ordered.", "ext4 was not mounted with data=ordered");
    } else {
        const bool known = is_local(volume) || is_cluster(volume);
        gds_verdict_add(verdict, name, known,
                        "Keep the files on ext4 or XFS on NVMe, on NFS over RDMA, or on Lustre, WEKA, GPFS or BeeGFS.",
                        "%s has %s direct path to a GPU", volume->type[0] ? volume->type : "this file system",
                        known ? "a" : "no");
    }
}

static void check_disk(const os_gds_machine *machine, const os_gds_volume *volume, gds_verdict *verdict) {
    const char *disk = volume->disk_name[0] ? volume->disk_name : "the disk";
    const bool nvme = volume->disk >= OS_DISK_NVME_MULTIPATH;
    if (volume->disk == OS_DISK_NVME_MULTIPATH && !has_nvidia_fs(machine))
        gds_verdict_add(verdict, "disk", false, "Give the nvme_core module multipath=N, or install nvidia-fs.",
                        "%s uses NVMe multipath, which P2PDMA cannot", disk);
    else
        gds_verdict_add(verdict, "disk", nvme, "Keep the files on an NVMe disk, or a RAID 0 of them, without LVM.",
                        "%s is %s", disk, nvme ? "NVMe" : "not NVMe");
    gds_verdict_add(verdict, "udev", volume->udev, "Mount /run/udev into the container, read-only.",
                    "/run/udev has %s record of %s", volume->udev ? "a" : "no", disk);
}

gds_verdict gds_check_conditions(const os_gds_machine *machine, const os_gds_volume *volume) {
    gds_verdict verdict = {0};
    if (machine->other_system) {
        gds_verdict_add(&verdict, "system", false, "It takes Linux.", "GPUDirect Storage is not on this system");
        return verdict;
    }
    check_machine(machine, &verdict);
    if (volume) check_file_system(volume, &verdict);
    if (volume && is_local(volume)) check_disk(machine, volume, &verdict);
    return verdict;
}

const gds_condition *gds_first_unmet(const gds_verdict *verdict) {
    for (size_t i = 0; i < verdict->count; i++)
        if (!verdict->conditions[i].met) return &verdict->conditions[i];
    return NULL;
}

static void check_library(const os_gds_machine *machine, gds_verdict *verdict) {
    if (machine->other_system || machine->wsl) return;
    const cufile_api *cufile;
    tl_error why;
    const bool counts = cufile_load(&cufile, &why) == TL_OK && cufile_check_counters(cufile, &why) == TL_OK;
    gds_verdict_add(verdict, "library", counts, CUFILE_INSTALL, "%s", counts ? "cuFile is installed" : why.message);
}

tl_status gds_examine(const char *path, gds_verdict *verdict, tl_error *error) {
    os_gds_machine machine;
    os_gds_volume volume;
    os_gds_machine_now(&machine);
    if (path) {
        os_stat info = {0};
        const int cause = os_path_stat(path, &info);
        if (cause) return os_file_error(error, cause, "examine", path);
        os_gds_volume_of(info.device, &volume);
    }
    *verdict = gds_check_conditions(&machine, path ? &volume : NULL);
    check_library(&machine, verdict);
    return TL_OK;
}
