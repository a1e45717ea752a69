/* Codecs turn stored frames into tensor bytes. Each has a CPU form, which is its reference, and kernels in kernels/
 * that give the same bytes. This header builds for the GPU too. */
#pragma once

#include <tensorlift/dtype.h>

enum {
    CODEC_ALIGNMENT = 16,              /* of a stored frame's size, and on a GPU of its address */
    LOSSLESS_FRAME_BYTES = 256 * 1024, /* the most that one lossless frame decodes to */
    LOSSLESS_HEADER_BYTES = 16,
};

/* One frame's work. Its addresses are those of whoever runs it: the CPU, or the GPU. */
typedef struct codec_job {
    /* Decoding reads `stored_size` bytes here. Encoding needs that to be at least the codec's `bound`. */
    uint8_t *stored;
    /* Decoding writes `size` bytes here, and encoding reads `frame_size`, which must not change meanwhile. Any
     * alignment works. A GPU is fastest when `decoded - skip` is a multiple of 16. */
    uint8_t *decoded;
    uint64_t seed; /* of the checksum: a frame decodes only with the seed that encoded it */
    uint32_t stored_size;
    uint32_t frame_size; /* the whole frame's decoded size, at least 1 */
    uint32_t skip, size; /* decoding: the range of the decoded frame to write */
    uint32_t dtype;      /* encoding: the elements' tl_dtype. It changes only how well they compress */
} codec_job;

typedef enum codec_direction { CODEC_DECODE, CODEC_ENCODE, CODEC_DIRECTIONS } codec_direction;

#define CODEC_NO_DAMAGE UINT32_MAX

/* Many jobs at once, as every kernel takes them. For a GPU, each address is in its own or in pinned memory. */
typedef struct codec_batch {
    const codec_job *jobs;
    /* Decoding: one word, set to CODEC_NO_DAMAGE beforehand, that falls to the index of the first damaged job.
     * Encoding: a word for each job, which receives what `encode` returns. */
    uint32_t *status;
    /* Encoding, optional: receives the stored frames in order, without gaps. It is aligned like a frame, has room for
     * the sum of their bounds, and overlaps no job. */
    uint8_t *packed;
    uint32_t count;
} codec_batch;

typedef struct codec_ops {
    const char *name;
    uint32_t max_frame_size;

    /* False if the frame is damaged or is not the job's, which leaves the job's range undefined. Whatever the stored
     * bytes hold, nothing outside the job's two ranges is read or written. */
    bool (*decode)(const codec_job *job);

    /* Optional. The stored size; or 0, with nothing written, if the job's sizes are out of range. */
    uint32_t (*encode)(const codec_job *job);
    uint32_t (*bound)(uint32_t frame_size); /* the largest stored size */

    /* By direction. A kernel takes a codec_batch, and runs one block of KERNEL_THREADS for each job. */
    const char *kernels[CODEC_DIRECTIONS];
} codec_ops;

enum { KERNEL_THREADS = 512 };
#define CODEC_PACK_KERNEL "pack_frames" /* fills `packed`, after an encoding kernel of the same file */

extern const codec_ops lossless_codec;

/* Every codec, and then NULL. */
extern const codec_ops *const codecs[];
