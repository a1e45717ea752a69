/* The public functions of vulkan.h. */
#include "device/vulkan/memory.h"

#include "base/options.h"
#include "engine/engine.h"

static tl_status check_device(const tl_device *device, const char *function, tl_error *error) {
    if (!device || device->ops != &vulkan_ops || !device->adopted)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s needs a device from tl_vulkan_adopt", function);
    return engine_check(device->engine, error);
}

tl_status tl_vulkan_adopt(tl_engine *engine, const tl_vulkan_options *options, tl_device **device, tl_error *error) {
    TRY(engine_check(engine, error));
    if (!device) return FAIL(error, TL_ERROR_ARGUMENT, "tl_vulkan_adopt needs a place for its result");
    tl_vulkan_options ours;
    TRY(options_read(&ours, sizeof ours, options, "tl_vulkan_options", error));
    TRY(vulkan_adopt(&ours, device, error));
    engine_adopt_device(engine, *device);
    return TL_OK;
}

tl_status tl_vulkan_wrap(tl_device *device, const tl_vulkan_range *ranges, size_t count, tl_memory *memory,
                         tl_error *error) {
    TRY(check_device(device, "tl_vulkan_wrap", error));
    if (!memory || (count && !ranges))
        return FAIL(error, TL_ERROR_ARGUMENT, "tl_vulkan_wrap needs ranges, and a place for its result");
    *memory = (tl_memory){.device = device};
    return vulkan_wrap(device, ranges, count, &memory->base, error);
}

tl_status tl_vulkan_locate(tl_memory memory, uint64_t bytes, tl_vulkan_range *range, tl_error *error) {
    TRY(check_device(memory.device, "tl_vulkan_locate", error));
    if (!range || bytes == 0)
        return FAIL(error, TL_ERROR_ARGUMENT, "tl_vulkan_locate needs at least one byte, and a place for its result");
    TRY(vulkan_check_memory(&memory, &bytes, error));
    *range = vulkan_locate(memory.base, memory.offset, bytes);
    return TL_OK;
}
