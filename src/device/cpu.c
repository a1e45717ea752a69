/* The host's own memory as a device. Its copies have finished when they return. */
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/device.h"
#include "os/system.h"

static tl_status cpu_open(const device_identity *identity, tl_device **device, tl_error *error) {
    *device = calloc(1, sizeof **device);
    if (!*device) return OUT_OF_MEMORY(error);
    device_init(*device, identity);
    return TL_OK;
}

static void cpu_close(tl_device *device) {
    free(device);
}

static tl_status cpu_allocate(tl_device *device, uint64_t bytes, void **base, tl_error *error) {
    enum { CACHE_LINE = 64 };
    const bool possible = bytes <= SIZE_MAX / 2;
    *base = possible ? os_aligned_allocate(CACHE_LINE, round_up(larger(bytes, 1), CACHE_LINE)) : NULL;
    if (*base) return TL_OK;
    return FAIL(error, TL_ERROR_MEMORY, "out of host memory: %s were asked for, and there are %s in all",
                tl_size_format(bytes).text, tl_size_format(device->identity.memory).text);
}

static void cpu_release(tl_device *device, void *base) {
    (void)device;
    os_aligned_free(base);
}

static tl_status cpu_buffer_create(tl_device *device, size_t size, bool on_device, device_buffer **staging,
                                   tl_error *error) {
    if (on_device) return FAIL(error, TL_ERROR_UNSUPPORTED, "the CPU has no device memory to stage in");
    void *pages;
    TRY(os_pages_allocate(size, false, &pages, error));
    *staging = malloc(sizeof **staging);
    if (!*staging) {
        os_pages_free(pages, size);
        return OUT_OF_MEMORY(error);
    }
    **staging = (device_buffer){.device = device, .bytes = pages, .size = size};
    return TL_OK;
}

static void cpu_buffer_destroy(device_buffer *staging) {
    os_pages_free(staging->bytes, staging->size);
    free(staging);
}

static tl_status cpu_upload(device_buffer *staging, const device_copy *copies, size_t count, tl_error *error) {
    (void)error;
    for (size_t i = 0; i < count; i++) {
        const device_copy *copy = &copies[i];
        if (copy->size) memcpy((uint8_t *)copy->base + copy->offset, staging->bytes + copy->at, copy->size);
    }
    return TL_OK;
}

static tl_status cpu_download(device_buffer *staging, const device_copy *copies, size_t count, tl_error *error) {
    (void)error;
    for (size_t i = 0; i < count; i++) {
        const device_copy *copy = &copies[i];
        if (copy->size) memcpy(staging->bytes + copy->at, (const uint8_t *)copy->base + copy->offset, copy->size);
    }
    return TL_OK;
}

static tl_status cpu_copy_on_stream(tl_device *device, void *stream, const stream_copy *copies, size_t count,
                                    tl_error *error) {
    (void)device, (void)stream, (void)error;
    for (size_t i = 0; i < count; i++) memcpy(copies[i].to, copies[i].from, copies[i].size);
    return TL_OK;
}

static tl_status cpu_wait(device_buffer *staging, tl_error *error) {
    (void)staging, (void)error;
    return TL_OK;
}

const device_ops cpu_ops = {
    .name = "cpu",
    .host_memory = true,
    .open = cpu_open,
    .close = cpu_close,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .buffer_create = cpu_buffer_create,
    .buffer_destroy = cpu_buffer_destroy,
    .upload = cpu_upload,
    .download = cpu_download,
    .copy_on_stream = cpu_copy_on_stream,
    .wait = cpu_wait,
};
