/* Staging buffers, and the copies between them and the device. These are device_ops' own. */
#ifndef TL_DEVICE_VULKAN_SLOT_H
#define TL_DEVICE_VULKAN_SLOT_H

#include "device/device.h"

tl_status vulkan_slot_create(tl_device *device, size_t size, bool on_device, device_slot **slot, tl_error *error);
void vulkan_slot_destroy(device_slot *slot);
tl_status vulkan_upload(device_slot *slot, const device_copy *copies, size_t count, tl_error *error);
tl_status vulkan_download(device_slot *slot, const device_copy *copies, size_t count, tl_error *error);
tl_status vulkan_wait(device_slot *slot, tl_error *error);

#endif
