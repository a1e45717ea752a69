/* Loading into a Vulkan device and buffers of the caller's. This header needs Vulkan's own, and nothing else does. */
#ifndef TENSORLIFT_VULKAN_H
#define TENSORLIFT_VULKAN_H

#include <vulkan/vulkan_core.h>

#include <tensorlift/device.h>

/* The handles must outlive the engine. The instance and the device need Vulkan 1.1 or later. */
typedef struct tl_vulkan_options {
    size_t size;
    PFN_vkGetInstanceProcAddr get_instance_proc_addr; /* by default that of the system's loader */
    VkInstance instance;
    VkPhysicalDevice physical_device;
    VkDevice device;

    /* All copies go to this queue, after the work that is already on it. Its family must be able to transfer. */
    VkQueue queue;
    uint32_t queue_family;

    /* Called around each submission, on the engine's threads. Give both if anything else uses the queue. */
    void (*lock)(void *context);
    void (*unlock)(void *context);
    void *context;

    /* The device has VK_EXT_external_memory_host enabled, which lets direct reads land in the staging buffers. */
    bool external_memory_host;

    /* For the buffers of tl_memory_allocate: uses besides transfer and storage, and the other queue families that
     * will touch them. The array is copied. */
    VkBufferUsageFlags usage;
    const uint32_t *other_families;
    size_t other_family_count;
} tl_vulkan_options;

/* Makes a device of the caller's handles. The engine owns the result, and destroys only what it has made itself. */
TL_API tl_status tl_vulkan_adopt(tl_engine *engine, const tl_vulkan_options *options, tl_device **device,
                                 tl_error *error);

/* A part of a buffer. */
typedef struct tl_vulkan_range {
    VkBuffer buffer;
    VkDeviceSize offset, size;
} tl_vulkan_range;

/* Shows ranges of the caller's buffers, laid end to end, as one piece of an adopted device's memory. They need
 * TRANSFER_DST usage to be loaded into and TRANSFER_SRC to be read, and must belong to, or be shared with, the queue's
 * family. The array is copied. tl_memory_free releases the result and leaves the buffers alone. */
TL_API tl_status tl_vulkan_wrap(tl_device *device, const tl_vulkan_range *ranges, size_t count, tl_memory *memory,
                                tl_error *error);

/* Finds where `bytes` bytes of an adopted device's memory begin. `range` is shorter than that if they go on in another
 * buffer: add its size to the memory's offset, and ask again. The buffer stays the memory's, and may hold other
 * allocations too. */
TL_API tl_status tl_vulkan_locate(tl_memory memory, uint64_t bytes, tl_vulkan_range *range, tl_error *error);

#endif
