/* Runs on the best Vulkan device there is, which without a GPU is lavapipe. Any word from the validation layers fails
 * the test that caused it. */
#include "os/vendors.h"
#include "support/support.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/arithmetic.h"
#include "device/vulkan/vulkan.h"
#include "engine/engine.h"
#include "os/system.h"

#define SMALL_LIMIT (256 * KIB)

/* A program that has Vulkan up before it calls Tensorlift. */
static struct {
    vulkan_api vk;
    PFN_vkGetInstanceProcAddr find;
    vulkan_physical physical;
    char name[24];
    VkDevice device;
    VkQueue queue;
    uint32_t family;
    os_mutex queue_lock;
    unsigned locks, unlocks;
} host;

#define HOST(function) ((PFN_vk##function)host.find(host.vk.instance, "vk" #function))

static tl_error no_vulkan;
static bool validating;
static int layer_log[2];
static tl_engine *engine;

/* The layer keeps some of its records of each submission. */
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void);
const char *__lsan_default_suppressions(void) {
    return "leak:libVkLayer_khronos_validation";
}

static bool has_validation_layer(void) {
    VkLayerProperties layers[64];
    uint32_t count = COUNT_OF(layers);
    HOST(EnumerateInstanceLayerProperties)(&count, layers);
    for (uint32_t i = 0; i < count; i++)
        if (strcmp(layers[i].layerName, "VK_LAYER_KHRONOS_validation") == 0) return true;
    return false;
}

/* Through variables, so that it covers the instances that the library makes. */
static void turn_validation_on(void) {
    assert_int_equal(pipe2(layer_log, O_NONBLOCK), 0);
    fcntl(layer_log[0], F_SETPIPE_SZ, (int)MIB);
    char settings[512];
    text_print(settings, sizeof settings,
               "khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG\n"
               "khronos_validation.report_flags = error,warn,perf\n"
               "khronos_validation.enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT,"
               "VALIDATION_CHECK_ENABLE_SYNCHRONIZATION_VALIDATION_QUEUE_SUBMIT\n"
               "khronos_validation.log_filename = /proc/self/fd/%d\n",
               layer_log[1]);
    setenv("VK_LAYER_SETTINGS_PATH", scratch_file("vk_layer_settings.txt", settings, strlen(settings)), 1);
    setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation", 1);
    validating = true;
}

static const char *layer_messages(void) {
    static char text[MIB + 1];
    const ssize_t size = validating ? read(layer_log[0], text, MIB) : 0;
    text[size > 0 ? size : 0] = '\0';
    return text;
}

static tl_status find_best_device(tl_error *error) {
    void *loader;
    TRY(os_library_open(os_vulkan_library, &loader, error));
    os_library_symbol(loader, "vkGetInstanceProcAddr", &host.find);
    if (has_validation_layer()) turn_validation_on();

    VkPhysicalDevice handles[VULKAN_MOST_DEVICES];
    uint32_t count;
    TRY(vulkan_start(&host.vk, error));
    TRY(vulkan_enumerate(&host.vk, handles, &count, error));
    for (uint32_t i = 0; i < count; i++) {
        vulkan_physical next;
        TRY(vulkan_describe(&host.vk, handles[i], i, &next, error));
        if (i == 0 || next.identity.kind < host.physical.identity.kind) host.physical = next;
    }
    text_print(host.name, sizeof host.name, "vulkan:%u", host.physical.identity.index);
    return TL_OK;
}

static int start_host(void **state) {
    (void)state;
    unsetenv("GGML_VK_VISIBLE_DEVICES");
    if (find_best_device(&no_vulkan) != TL_OK) return 0;
    print_message("on %s, %s validation\n", host.physical.identity.name, validating ? "with" : "without");

    tl_error error;
    const float priority = 1;
    const char *const import = VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME;
    host.family = (uint32_t)vulkan_choose_family(host.physical.families, host.physical.family_count);
    const VkDeviceQueueCreateInfo queues[] = {
        {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueFamilyIndex = host.family, 1, &priority},
        {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueFamilyIndex = 0, 1, &priority}};
    const VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                     .queueCreateInfoCount = host.family ? 2 : 1,
                                     .pQueueCreateInfos = queues,
                                     .enabledExtensionCount = host.physical.import_alignment > 0,
                                     .ppEnabledExtensionNames = &import};
    assert_int_equal(host.vk.CreateDevice(host.physical.handle, &info, NULL, &host.device), VK_SUCCESS);
    assert_ok(vulkan_bind_device(&host.vk, host.device, &error));
    host.vk.GetDeviceQueue(host.device, host.family, 0, &host.queue);
    os_mutex_init(&host.queue_lock);
    return 0;
}

static int begin(void **state) {
    (void)state;
    const tl_engine_options options = {.size = sizeof options, .threads = 4, .chunk_size = MIB};
    return (int)tl_engine_create(&options, &engine, NULL);
}

static int end(void **state) {
    (void)state;
    tl_engine_destroy(engine);
    unsetenv("TENSORLIFT_VULKAN_BUFFER_SIZE");
    unsetenv("TENSORLIFT_VULKAN_STAGING");
    const char *messages = layer_messages();
    fputs(messages, stderr);
    return *messages != '\0';
}

static tl_device *open_ours(void) {
    if (no_vulkan.code) skip_because(no_vulkan.message);
    tl_error error;
    tl_device *device;
    assert_ok(tl_device_open(engine, host.name, &device, &error));
    return device;
}

static void lock_queue(void *context) {
    os_lock(context);
    host.locks++;
}

static void unlock_queue(void *context) {
    host.unlocks++;
    os_unlock(context);
}

static tl_vulkan_options host_options(void) {
    if (no_vulkan.code) skip_because(no_vulkan.message);
    static const uint32_t main_family = 0;
    return (tl_vulkan_options){.size = sizeof(tl_vulkan_options),
                               .instance = host.vk.instance,
                               .physical_device = host.physical.handle,
                               .device = host.device,
                               .queue = host.queue,
                               .queue_family = host.family,
                               .lock = lock_queue,
                               .unlock = unlock_queue,
                               .context = &host.queue_lock,
                               .external_memory_host = host.physical.import_alignment > 0,
                               .other_families = &main_family,
                               .other_family_count = 1};
}

static tl_device *adopt(void) {
    const tl_vulkan_options options = host_options();
    tl_error error;
    tl_device *device;
    assert_ok(tl_vulkan_adopt(engine, &options, &device, &error));
    return device;
}

typedef struct host_buffer {
    VkBuffer handle;
    VkDeviceMemory memory;
    uint8_t *bytes;
} host_buffer;

/* Zeroed and mapped, so that a test sees what is in it without the library's help. */
static host_buffer host_buffer_create(uint64_t size) {
    host_buffer made;
    const VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                     .size = size,
                                     .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    assert_int_equal(host.vk.CreateBuffer(host.device, &info, NULL, &made.handle), VK_SUCCESS);
    VkMemoryRequirements needs;
    host.vk.GetBufferMemoryRequirements(host.device, made.handle, &needs);
    const int type = vulkan_choose_memory(&host.physical.memory, needs.memoryTypeBits, VULKAN_FOR_STAGING);
    const VkMemoryAllocateInfo allocation = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, NULL, needs.size, (uint32_t)type};
    assert_int_equal(host.vk.AllocateMemory(host.device, &allocation, NULL, &made.memory), VK_SUCCESS);
    assert_int_equal(host.vk.BindBufferMemory(host.device, made.handle, made.memory, 0), VK_SUCCESS);
    assert_int_equal(host.vk.MapMemory(host.device, made.memory, 0, size, 0, (void **)&made.bytes), VK_SUCCESS);
    memset(made.bytes, 0, size);
    return made;
}

static void host_buffer_destroy(host_buffer buffer) {
    host.vk.DestroyBuffer(host.device, buffer.handle, NULL);
    host.vk.FreeMemory(host.device, buffer.memory, NULL);
}

typedef struct host_work {
    VkCommandPool pool;
    VkCommandBuffer commands;
} host_work;

static host_work host_record(void) {
    host_work work;
    const VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = host.family};
    assert_int_equal(host.vk.CreateCommandPool(host.device, &pool, NULL, &work.pool), VK_SUCCESS);
    const VkCommandBufferAllocateInfo one = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = work.pool,
                                             .commandBufferCount = 1};
    assert_int_equal(host.vk.AllocateCommandBuffers(host.device, &one, &work.commands), VK_SUCCESS);
    const VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    assert_int_equal(host.vk.BeginCommandBuffer(work.commands, &info), VK_SUCCESS);
    return work;
}

static void host_submit(host_work work) {
    const VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_TRANSFER_WRITE_BIT,
                                     VK_ACCESS_HOST_READ_BIT};
    host.vk.CmdPipelineBarrier(work.commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                               &barrier, 0, NULL, 0, NULL);
    assert_int_equal(host.vk.EndCommandBuffer(work.commands), VK_SUCCESS);
    const VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1,
                               .pCommandBuffers = &work.commands};
    assert_int_equal(host.vk.QueueSubmit(host.queue, 1, &info, VK_NULL_HANDLE), VK_SUCCESS);
}

static void host_finish(host_work work) {
    assert_int_equal(HOST(QueueWaitIdle)(host.queue), VK_SUCCESS);
    host.vk.DestroyCommandPool(host.device, work.pool, NULL);
}

static tl_memory at(tl_memory memory, uint64_t offset) {
    memory.offset += offset;
    return memory;
}

static void check_contents(tl_memory memory, const uint8_t *wanted, size_t size) {
    tl_error error;
    uint8_t *got = noise(size, 99);
    assert_ok(tl_memory_read(memory, got, size, &error));
    assert_true(memcmp(got, wanted, size) == 0);
    free(got);
}

/* Thousands of pieces of odd sizes, each at an odd place, from a file. */
static void check_scattered_load(tl_device *device, tl_io io) {
    enum { SIZE = 5 * MIB + 3, MOST = 4000 };
    tl_error error;
    tl_memory memory;
    storage_file *file;
    tl_transfer *transfer;
    uint8_t *stored = noise(SIZE, 1), *wanted = noise(SIZE + MOST, 2);
    assert_ok(tl_memory_allocate(device, SIZE + MOST, &memory, &error));
    assert_ok(tl_memory_write(memory, wanted, SIZE + MOST, &error));
    assert_ok(storage_open(engine_storage(engine), scratch_file("weights", stored, SIZE), NULL, NULL, &file, &error));

    span *spans = calloc(MOST, sizeof *spans);
    assert_non_null(spans);
    for (uint64_t i = 0, offset = 0; i < MOST; offset += spans[i++].size) {
        const uint64_t size = i == MOST - 1 ? SIZE - offset : 1 + i * 7919 % 1500;
        spans[i] = (span){.file = file, .offset = offset, .size = size, .memory = at(memory, offset + i / 2)};
        memcpy(wanted + offset + i / 2, stored + offset, size);
    }
    const tl_transfer_options options = {.size = sizeof options, .io = io};
    assert_ok(tl_transfer_create(engine, &options, &transfer, &error));
    assert_ok(transfer_add(transfer, TO_MEMORY, spans, MOST, &error));
    const tl_status status = tl_transfer_wait(transfer, TL_FOREVER, &error);
    tl_transfer_destroy(transfer);
    storage_release(file);
    if (status == TL_OK) check_contents(memory, wanted, SIZE + MOST);
    tl_memory_free(memory);
    free(stored), free(wanted);
    if (io == TL_IO_DIRECT && status == TL_ERROR_UNSUPPORTED) skip_because(error.message);
    assert_ok(status);
}

static void test_the_layers_report_a_hazard(void **state) {
    (void)state;
    if (no_vulkan.code || !validating) skip_because("the Khronos validation layer is not installed");
    const host_buffer buffer = host_buffer_create(256);
    const host_work work = host_record();
    for (uint32_t i = 0; i < 2; i++) HOST(CmdFillBuffer)(work.commands, buffer.handle, 0, 256, i);
    host_finish(work);
    host_buffer_destroy(buffer);
    assert_non_null(strstr(layer_messages(), "SYNC-HAZARD-WRITE-AFTER-WRITE"));
}

static void test_scattered_pieces_cross_the_allocation_limit(void **state) {
    (void)state;
    setenv("TENSORLIFT_VULKAN_BUFFER_SIZE", "256KiB", 1);
    check_scattered_load(open_ours(), TL_IO_BUFFERED);
}

static void test_mapped_staging_serves_where_pages_cannot_be_imported(void **state) {
    (void)state;
    setenv("TENSORLIFT_VULKAN_STAGING", "mapped", 1);
    check_scattered_load(open_ours(), TL_IO_BUFFERED);
}

static void test_direct_reads_land_in_the_staging_buffers(void **state) {
    (void)state;
    check_scattered_load(open_ours(), TL_IO_DIRECT);
}

static void test_an_allocation_passes_the_drivers_own_limit(void **state) {
    (void)state;
    tl_device *device = open_ours();
    const uint64_t limit = host.physical.largest_buffer;
    if (limit > host.physical.identity.memory / 4) skip_because("this driver's limit is not far below its memory");
    tl_error error;
    tl_memory memory;
    uint8_t *bytes = noise(2 * MIB, 3);
    assert_ok(tl_memory_allocate(device, limit + MIB, &memory, &error));
    assert_ok(tl_memory_write(at(memory, limit - MIB - 1), bytes, 2 * MIB, &error));
    check_contents(at(memory, limit - MIB - 1), bytes, 2 * MIB);
    tl_memory_free(memory);
    free(bytes);
}

static void test_a_million_small_allocations_take_few_of_the_drivers(void **state) {
    (void)state;
    enum { COUNT = 1000000, STEP = 9973 };
    tl_error error;
    vulkan_device *device = (vulkan_device *)open_ours();
    static tl_memory all[COUNT];
    for (size_t i = 0; i < COUNT; i++) assert_ok(tl_memory_allocate(&device->base, sizeof i, &all[i], &error));
    assert_in_range(device->allocations, 1, 16);
    for (size_t i = 0; i < COUNT; i += STEP) assert_ok(tl_memory_write(all[i], &i, sizeof i, &error));
    for (size_t i = 0; i < COUNT; i += STEP) check_contents(all[i], (const uint8_t *)&i, sizeof i);
    for (size_t i = 0; i < COUNT; i++) tl_memory_free(all[i]);
}

static void test_running_out_is_an_error_that_keeps_nothing(void **state) {
    (void)state;
    setenv("TENSORLIFT_VULKAN_BUFFER_SIZE", "256KiB", 1);
    tl_error error;
    tl_memory memory;
    vulkan_device *device = (vulkan_device *)open_ours();
    assert_fails(tl_memory_allocate(&device->base, UINT64_MAX / 2, &memory, &error), TL_ERROR_DEVICE_FULL, "in all");
    device->physical.most_allocations = 3;
    assert_fails(tl_memory_allocate(&device->base, MIB, &memory, &error), TL_ERROR_DEVICE_FULL, "no more allocations");
    assert_int_equal(device->allocations, 0);
}

static void test_a_load_fills_the_callers_buffers_and_nothing_around(void **state) {
    (void)state;
    enum { SIZE = 2 * MIB, FIRST = SIZE - 1001, SECOND = 70001 };
    tl_device *device = adopt();
    const host_buffer first = host_buffer_create(SIZE), second = host_buffer_create(SIZE);
    const tl_vulkan_range ranges[] = {{first.handle, 1000, FIRST}, {first.handle, 0, 0}, {second.handle, 3, SECOND}};
    uint8_t *bytes = noise(FIRST + SECOND, 4);
    tl_error error;
    tl_memory memory;
    uint64_t digest;
    host.locks = host.unlocks = 0;
    assert_ok(tl_vulkan_wrap(device, ranges, COUNT_OF(ranges), &memory, &error));
    assert_ok(tl_memory_write(memory, bytes, FIRST + SECOND, &error));
    assert_ok(tl_memory_digest(memory, FIRST + SECOND, NULL, &digest, &error));
    assert_fails(tl_memory_write(at(memory, 1), bytes, FIRST + SECOND, &error), TL_ERROR_ARGUMENT, "pass the end");
    tl_memory_free(memory);

    const host_work work = host_record();
    host_submit(work);
    host_finish(work);
    assert_int_equal(digest, XXH3_64bits(bytes, FIRST + SECOND));
    assert_memory_equal(first.bytes + 1000, bytes, FIRST);
    assert_memory_equal(second.bytes + 3, bytes + FIRST, SECOND);
    assert_int_equal(first.bytes[999] | first.bytes[SIZE - 1] | second.bytes[2] | second.bytes[3 + SECOND], 0);
    assert_true(host.locks > 0 && host.locks == host.unlocks);
    host_buffer_destroy(first), host_buffer_destroy(second);
    free(bytes);
}

static void test_the_caller_reads_our_buffers_across_the_limit(void **state) {
    (void)state;
    enum { SIZE = 3 * SMALL_LIMIT + 5 };
    setenv("TENSORLIFT_VULKAN_BUFFER_SIZE", "256KiB", 1);
    tl_error error;
    tl_memory memory;
    assert_ok(tl_memory_allocate(adopt(), SIZE, &memory, &error));
    uint8_t *bytes = noise(SIZE, 5);
    assert_ok(tl_memory_write(memory, bytes, SIZE, &error));

    const host_buffer copy = host_buffer_create(SIZE);
    const host_work work = host_record();
    unsigned buffers = 0;
    tl_vulkan_range range;
    for (uint64_t done = 0; done < SIZE; done += range.size, buffers++) {
        assert_ok(tl_vulkan_locate(at(memory, done), SIZE - done, &range, &error));
        host.vk.CmdCopyBuffer(work.commands, range.buffer, copy.handle, 1,
                              &(VkBufferCopy){range.offset, done, range.size});
    }
    host_submit(work);
    host_finish(work);
    assert_int_equal(buffers, 4);
    assert_memory_equal(copy.bytes, bytes, SIZE);
    host_buffer_destroy(copy);
    tl_memory_free(memory);
    free(bytes);
}

static void test_copies_come_after_the_work_on_the_callers_queue(void **state) {
    (void)state;
    tl_error error;
    tl_memory memory;
    tl_vulkan_range range;
    assert_ok(tl_memory_allocate(adopt(), 8 * MIB, &memory, &error));
    assert_ok(tl_vulkan_locate(memory, 8 * MIB, &range, &error));
    const host_work work = host_record();
    HOST(CmdFillBuffer)(work.commands, range.buffer, range.offset, range.size, 0x2D2D2D2D);
    host_submit(work);
    assert_ok(tl_memory_write(at(memory, 8 * MIB - 5), "late", 4, &error));
    check_contents(at(memory, 8 * MIB - 6), (const uint8_t *)"-late-", 6);
    host_finish(work);
    tl_memory_free(memory);
}

static void test_wrong_handles_and_settings_are_named(void **state) {
    (void)state;
    tl_error error;
    tl_device *device;
    tl_memory memory, stray;
    tl_vulkan_options options = host_options();
    options.unlock = NULL;
    assert_fails(tl_vulkan_adopt(engine, &options, &device, &error), TL_ERROR_ARGUMENT, "both lock and unlock");
    options = host_options(), options.queue_family = 99;
    assert_fails(tl_vulkan_adopt(engine, &options, &device, &error), TL_ERROR_ARGUMENT, "no queue family 99");
    assert_fails(tl_vulkan_adopt(engine, NULL, &device, &error), TL_ERROR_ARGUMENT, "needs an instance");
    setenv("TENSORLIFT_VULKAN_BUFFER_SIZE", "1", 1);
    assert_fails(tl_device_open(engine, host.name, &device, &error), TL_ERROR_ARGUMENT, "at least 4096");
    unsetenv("TENSORLIFT_VULKAN_BUFFER_SIZE");

    device = adopt();
    assert_ok(tl_memory_allocate(device, 16, &memory, &error));
    tl_vulkan_range range;
    assert_ok(tl_vulkan_locate(memory, 16, &range, &error));
    assert_fails(tl_vulkan_wrap(open_ours(), &range, 1, &stray, &error), TL_ERROR_ARGUMENT, "from tl_vulkan_adopt");
    range.size = VK_WHOLE_SIZE;
    assert_fails(tl_vulkan_wrap(device, &range, 1, &stray, &error), TL_ERROR_ARGUMENT, "VK_WHOLE_SIZE");
    stray = (tl_memory){.device = open_ours(), .base = memory.base};
    assert_fails(tl_memory_write(stray, "x", 1, &error), TL_ERROR_ARGUMENT, "not memory of");
    tl_memory_free(memory);
}

static void test_a_forked_child_is_told_to_spawn(void **state) {
    (void)state;
    open_ours();
    const pid_t child = fork();
    if (child == 0) {
        tl_error error;
        tl_device_info *info;
        _exit(tl_device_find(host.name, &info, &error) == TL_OK || !strstr(error.message, "spawn"));
    }
    int status;
    assert_true(waitpid(child, &status, 0) == child && status == 0);
}

/* Last, when the layers name every object that was left on the host's device. */
static void test_nothing_is_left_on_the_callers_device(void **state) {
    (void)state;
    if (no_vulkan.code) skip_because(no_vulkan.message);
    host.vk.DestroyDevice(host.device, NULL);
    vulkan_stop(&host.vk);
    assert_string_equal(layer_messages(), "");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, begin, end)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_the_layers_report_a_hazard),
        TEST(test_scattered_pieces_cross_the_allocation_limit),
        TEST(test_mapped_staging_serves_where_pages_cannot_be_imported),
        TEST(test_direct_reads_land_in_the_staging_buffers),
        TEST(test_an_allocation_passes_the_drivers_own_limit),
        TEST(test_a_million_small_allocations_take_few_of_the_drivers),
        TEST(test_running_out_is_an_error_that_keeps_nothing),
        TEST(test_a_load_fills_the_callers_buffers_and_nothing_around),
        TEST(test_the_caller_reads_our_buffers_across_the_limit),
        TEST(test_copies_come_after_the_work_on_the_callers_queue),
        TEST(test_wrong_handles_and_settings_are_named),
        TEST(test_a_forked_child_is_told_to_spawn),
        TEST(test_nothing_is_left_on_the_callers_device),
    };
    return cmocka_run_group_tests(tests, start_host, NULL);
}
