/* A block as lossless frames, which the GPU encodes from its slot. Each target has frames of its own, so the padding
 * between them is left out, and the same weights always give the same sizes. */
#pragma once

#include <tensorlift/transfer.h>

#include "device/device.h"
#include "storage/storage.h"

struct stream_block;

typedef struct block_frames {
    size_t count;
    uint32_t *sizes; /* two for each: the measured ones, and then the latest encoding's. In the model's arena */
    uint64_t bytes;  /* 0 until they are measured */
    struct gpu_work *work;
} block_frames;

/* Starts to encode the slot into a buffer; or, if the frames are not measured yet, only to measure them. It does
 * nothing on failure. */
void packed_start(struct stream_block *block, const device_buffer *into);

/* Waits for that. False if it failed, or gave other sizes than were measured. */
bool packed_finish(struct stream_block *block);

/* Device memory with CODEC_ALIGNMENT bytes to spare, as a buffer. */
device_buffer packed_device_buffer(tl_memory memory);

/* From the copy on the device into the slot, behind the slot's last reader. The second waits, if that was started. */
tl_status packed_decode(struct stream_block *block, tl_error *error);
tl_status packed_finish_decoding(struct stream_block *block, tl_error *error);

/* For a copy in RAM. `decoded` is the block's targets, end to end. */
tl_status packed_open(const struct stream_block *block, storage_file *stored, storage_file **decoded, tl_error *error);
tl_status packed_load(tl_transfer *transfer, const struct stream_block *block, storage_file *decoded, tl_error *error);
