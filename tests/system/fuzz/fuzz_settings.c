/* The variables and small files that describe a machine and its user's wishes. */
#include <limits.h>

#include "base/arithmetic.h"
#include "doctor/model_paths.h"
#include "engine/settings.h"
#include "launch/allocator_policy.h"
#include "os/posix/linux/cgroup.h"
#include "os/system.h"
#include "os/thread.h"
#include "storage/gds/conditions.h"
#include "storage/http/url.h"
#include "storage/s3/protocol.h"
#include "storage/sum_file.h"
#include "world.h"

/* The words are pairs: a variable's name without its TENSORLIFT_, and its value. */
static void check_variables(const input *given) {
    char names[MAX_WORDS / 2][64];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        text_print(names[i], sizeof names[i], "TENSORLIFT_%s", given->words[2 * i]);
        world_add_variable(names[i], given->words[2 * i + 1]);
    }
    tl_engine_options settings;
    arena strings = {0};
    tl_error error;
    if (succeeded(settings_read(NULL, &settings, &strings, &error), &error)) {
        assert(io_name(settings.io) && settings.threads && settings.timeout > 0);
        assert(settings.chunk_size && settings.chunk_size % MIB == 0 && settings.staging >= settings.chunk_size);
    }
    arena_release(&strings);
    world_clear();
}

static void check_signed_request(const aws_settings *settings) {
    builder url = {0};
    text_list headers = {0};
    tl_error error;
    s3_add_url(&url, settings, settings->region, "bucket", "a key");
    if (settings->source == AWS_KEYS)
        assert(s3_sign("GET", url.bytes, &settings->keys, settings->region, 0, &headers, &error) == TL_OK);
    for (size_t i = 0; i < headers.count; i++) assert(!strpbrk(headers.items[i], "\r\n"));
    text_list_release(&headers);
    builder_release(&url);
}

/* The config file, the credentials file, the profile's name and the config file's path. */
static void check_aws(const input *given) {
    world_add_text("/.aws/config", given->words[0]);
    world_add_text("/.aws/credentials", given->words[1]);
    world_add_variable("AWS_PROFILE", given->words[2]);
    world_add_variable("AWS_CONFIG_FILE", given->words[3]);
    aws_settings settings;
    tl_error error;
    if (succeeded(aws_settings_read(&settings, &error), &error)) {
        assert(aws_is_region(settings.region) && (!settings.endpoint || url_split(settings.endpoint).valid));
        check_signed_request(&settings);
    }
    aws_settings_release(&settings);
    world_clear();
}

static void check_control_groups(const input *given) {
    static const char *const files[] = {"/proc/self/cgroup", "/proc/meminfo",          "/cpu.max",
                                        "/memory.max",       "/memory.high",           "/memory.current",
                                        "/memory.stat",      "/memory.limit_in_bytes", "/memory.usage_in_bytes",
                                        "/cpu.cfs_quota_us", "/cpu.cfs_period_us"};
    for (size_t i = 0; i < COUNT_OF(files); i++) world_add_text(files[i], given->words[i]);
    const os_ram ram = cgroup_ram("");
    assert(ram.total && (!ram.limited || ram.available <= ram.total));
    assert(cgroup_cpu_count("") >= 0 && os_cpu_count() >= 1);
    world_clear();
}

/* The mount table, in which the device is 0:0, and cufile.json. */
static void check_mounts(const input *given) {
    world_add_text("/proc/self/mountinfo", given->words[0]);
    os_mount mount;
    os_file_mount(OS_NO_FILE, true, &mount);
    assert(strlen(mount.point) < sizeof mount.point && strlen(mount.type) < sizeof mount.type);

    os_gds_machine machine = {.module_list = true};
    os_gds_volume volume;
    text_print(machine.config, sizeof machine.config, "%s", given->words[1]);
    os_gds_volume_of(0, &volume);
    const gds_verdict verdict = gds_check_conditions(&machine, &volume);
    assert(verdict.count < GDS_MAX_CONDITIONS);
    for (size_t i = 0; i < verdict.count; i++) assert_printable(verdict.conditions[i].finding);
    assert(!gds_config_enables(given->words[1], "key") || strstr(given->words[1], "\"key\""));
    world_clear();
}

/* A NUMA node's processors, and a PCI link's width and speed. */
static void check_topology(const input *given) {
    world_add_text("/cpulist", given->words[0]);
    world_add_text("_link_width", given->words[1]);
    world_add_text("_link_speed", given->words[2]);
    os_thread_move_to_node(0, UINT_MAX); /* no node has so many, so the thread stays */
    const os_pci_link link = os_pci_link_now("0000:3b:00.0");
    assert(link.lanes <= 32 && link.speed >= 0);
    world_clear();
}

/* PyTorch's variable, then a command line. */
static void check_allocator(const input *given) {
    const char *settings = given->words[0];
    char *changed = settings_with_async_backend(settings);
    const char *open = strrchr(settings, '[');
    if (!open || strchr(open, ']')) { /* PyTorch refuses the others */
        assert(!strcmp(setting_in(changed, "backend").text, ASYNC_BACKEND));
        assert(!strcmp(conflict_in_settings(changed).text, conflict_in_settings(settings).text));
    }
    assert_printable(conflict_in_command((const char *const *)given->words + 1).text);
    free(changed);
}

static void check_model_path(void *unused, const char *key, const char *base, const char *path) {
    (void)unused;
    assert(*path && !strchr(key, '\n') && !strchr(base, '\n') && !strchr(path, '\n'));
}

static void check_model_paths(const input *given) {
    char *text = text_copy(given->words[0]);
    assert(model_paths_parse(text, check_model_path, NULL) <= strlen(given->words[0]));
    free(text);
}

/* The text, and the name that is looked for. */
static void check_sum_file(const input *given) {
    char *text = text_copy(given->words[0]);
    const sum_entry entry = sum_file_find(text, given->words[1]);
    assert(entry.hash.kind == (entry.match ? HASH_SHA256 : HASH_NONE));
    free(text);
}

const fuzz_case fuzz_cases[] = {{'v', check_variables},   {'a', check_aws},       {'c', check_control_groups},
                                {'m', check_mounts},      {'t', check_allocator}, {'n', check_topology},
                                {'y', check_model_paths}, {'s', check_sum_file},  {0}};
