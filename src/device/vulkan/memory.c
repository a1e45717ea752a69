#include "device/vulkan/memory.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/arithmetic.h"
#include "device/vulkan/buffer.h"

/* Many drivers allow only 4,096 allocations, so small ones share blocks. That many of the smallest that do not share
 * would fill 64 GiB. */
#define LARGEST_SHARED (16 * MIB)
#define FIRST_BLOCK (1 * MIB)
#define LARGEST_BLOCK (64 * MIB)

/* The most that Vulkan lets a device ask of a descriptor's offset. */
enum { ALIGNMENT = 256 };

/* Filled from front to back, and freed with its last allocation. The device's lock guards one that is shared. */
typedef struct vulkan_block {
    vulkan_buffer buffer;
    uint64_t size, used;
    size_t users;
} vulkan_block;

typedef struct extent {
    uint64_t start; /* in the allocation */
    tl_vulkan_range range;
    vulkan_block *block; /* NULL if the buffer is the caller's */
} extent;

typedef struct allocation {
    const tl_device *device;
    uint64_t size;
    size_t count;
    extent extents[];
} allocation;

static tl_status allocation_create(const tl_device *device, size_t capacity, allocation **created, tl_error *error) {
    uint64_t bytes;
    if (!checked_multiply(capacity, sizeof(extent), &bytes) || !checked_add(bytes, sizeof(allocation), &bytes))
        return OUT_OF_MEMORY(error);
    *created = calloc(1, bytes);
    if (!*created) return OUT_OF_MEMORY(error);
    (*created)->device = device;
    return TL_OK;
}

static void append(allocation *self, tl_vulkan_range range, vulkan_block *block) {
    self->extents[self->count++] = (extent){.start = self->size, .range = range, .block = block};
    self->size += range.size;
}

static tl_status block_create(vulkan_device *device, uint64_t size, vulkan_block **created, tl_error *error) {
    vulkan_block *block = calloc(1, sizeof *block);
    if (!block) return OUT_OF_MEMORY(error);
    block->size = round_up(size, ALIGNMENT);
    const tl_status status = vulkan_buffer_for_tensors(device, block->size, &block->buffer, error);
    if (status == TL_OK)
        *created = block;
    else
        free(block);
    return status;
}

static void block_take(vulkan_block *block, uint64_t bytes, allocation *into) {
    append(into, (tl_vulkan_range){.buffer = block->buffer.handle, .offset = block->used, .size = bytes}, block);
    block->used += round_up(bytes, ALIGNMENT);
    block->users++;
}

static void block_leave(vulkan_device *device, vulkan_block *block) {
    os_lock(&device->blocks_lock);
    const bool empty = --block->users == 0;
    if (empty && device->open_block == block) device->open_block = NULL;
    os_unlock(&device->blocks_lock);
    if (!empty) return;
    vulkan_buffer_destroy(device, &block->buffer);
    free(block);
}

/* Each block is twice the last, so that a few tensors do not claim a large one. */
static tl_status open_block_for(vulkan_device *device, uint64_t bytes, tl_error *error) {
    const vulkan_block *last = device->open_block;
    if (last && last->size - last->used >= bytes) return TL_OK;
    const uint64_t roomy = clamped(last ? 2 * last->size : 0, larger(bytes, FIRST_BLOCK), LARGEST_BLOCK);
    const tl_status status = block_create(device, smaller(roomy, device->buffer_size), &device->open_block, error);
    return status == TL_ERROR_DEVICE_FULL ? block_create(device, bytes, &device->open_block, error) : status;
}

static tl_status take_shared(vulkan_device *device, uint64_t bytes, allocation *into, tl_error *error) {
    os_lock(&device->blocks_lock);
    const tl_status status = open_block_for(device, bytes, error);
    if (status == TL_OK) block_take(device->open_block, bytes, into);
    os_unlock(&device->blocks_lock);
    return status;
}

static tl_status fill(vulkan_device *device, uint64_t bytes, allocation *into, tl_error *error) {
    if (bytes == 0) return TL_OK;
    if (bytes <= smaller(LARGEST_SHARED, device->buffer_size)) return take_shared(device, bytes, into, error);
    while (into->size < bytes) {
        const uint64_t part = smaller(bytes - into->size, device->buffer_size);
        vulkan_block *block;
        TRY(block_create(device, part, &block, error));
        block_take(block, part, into);
    }
    return TL_OK;
}

tl_status vulkan_allocate(tl_device *device, uint64_t bytes, void **base, tl_error *error) {
    vulkan_device *self = (vulkan_device *)device;
    if (bytes > device->identity.memory)
        return FAIL(error, TL_ERROR_DEVICE_FULL, "cannot allocate %s on %s, which has %s in all",
                    tl_size_format(bytes).text, device->label, tl_size_format(device->identity.memory).text);
    allocation *created;
    TRY(allocation_create(device, bytes / self->buffer_size + 1, &created, error));
    const tl_status status = fill(self, bytes, created, error);
    if (status == TL_OK) {
        *base = created;
    } else {
        error_prefix(error, "cannot allocate %s on %s: ", tl_size_format(bytes).text, device->label);
        vulkan_release(device, created);
    }
    return status;
}

void vulkan_release(tl_device *device, void *base) {
    allocation *self = base;
    for (size_t i = 0; i < self->count; i++)
        if (self->extents[i].block) block_leave((vulkan_device *)device, self->extents[i].block);
    free(self);
}

static tl_status check_ranges(const tl_vulkan_range *ranges, size_t count, tl_error *error) {
    uint64_t total = 0, end;
    for (size_t i = 0; i < count; i++) {
        if (!ranges[i].buffer) return FAIL(error, TL_ERROR_ARGUMENT, "range %zu has no buffer", i);
        if (ranges[i].size == VK_WHOLE_SIZE || !checked_add(ranges[i].offset, ranges[i].size, &end) ||
            !checked_add(total, ranges[i].size, &total))
            return FAIL(error, TL_ERROR_ARGUMENT, "range %zu is too long: give its size in bytes, not VK_WHOLE_SIZE",
                        i);
    }
    return TL_OK;
}

tl_status vulkan_wrap(tl_device *device, const tl_vulkan_range *ranges, size_t count, void **base, tl_error *error) {
    TRY(check_ranges(ranges, count, error));
    allocation *created;
    TRY(allocation_create(device, count, &created, error));
    for (size_t i = 0; i < count; i++)
        if (ranges[i].size) append(created, ranges[i], NULL);
    *base = created;
    return TL_OK;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): a handle is no address, so it says nothing of its neighbours */
tl_status vulkan_check_memory(const tl_memory *memory, uint64_t *good, tl_error *error) {
    const uint64_t bytes = *good;
    const allocation *self = memory->base;
    if (!self || self->device != memory->device)
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "this is not memory of %s: take it from tl_memory_allocate or tl_vulkan_wrap",
                    memory->device->label);
    if (memory->offset > self->size || bytes > self->size - memory->offset)
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "%" PRIu64 " bytes at offset %" PRIu64 " pass the end of an allocation of %" PRIu64 " bytes on %s",
                    bytes, memory->offset, self->size, memory->device->label);
    return TL_OK;
}

tl_vulkan_range vulkan_locate(const void *base, uint64_t offset, uint64_t bytes) {
    const allocation *self = base;
    size_t low = 0, high = self->count;
    while (high - low > 1) {
        const size_t middle = low + (high - low) / 2;
        if (self->extents[middle].start <= offset)
            low = middle;
        else
            high = middle;
    }
    const tl_vulkan_range *whole = &self->extents[low].range;
    const uint64_t skipped = offset - self->extents[low].start;
    return (tl_vulkan_range){
        .buffer = whole->buffer, .offset = whole->offset + skipped, .size = smaller(bytes, whole->size - skipped)};
}
