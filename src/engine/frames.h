/* Reads of a file with frames (storage/framed.h) that skip its own `read`. The engine moves the stored frames like any
 * bytes, and the sink decodes them straight into their targets: on a GPU by a kernel, so PCIe carries fewer bytes. */
#pragma once

#include "codec/codec.h"
#include "engine/extent.h"

struct gpu_work;
struct move;

/* Replaces each extent that can go this way by one for each of its frames. It may wait for the kernel to load, while
 * the GPU is idle and unless the extent is scattered. On failure the array is as it was. */
tl_status frames_expand(const tl_engine *engine, extent **extents, size_t *count, tl_error *error);

/* A chunk that a GPU is decoding. */
typedef struct decoding {
    struct gpu_work *work; /* NULL for none */
    const struct frame_table *table;
} decoding;

/* Starts the worker's jobs, one for each of the chunk's frames, on the GPU. It fills in their `decoded`. */
tl_status frames_launch(const struct move *self, const codec_ops *codec, codec_direction way, struct gpu_work **work,
                        tl_error *error);

/* The sink. It sets `started` for a GPU, and otherwise has finished when it returns. */
tl_status frames_decode(struct move *self, decoding *started, tl_error *error);
tl_status frames_finish(decoding *started, tl_error *error);
