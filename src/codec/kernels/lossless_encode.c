#include "codec/kernels/lossless.h"

typedef struct block_encoder {
    uint32_t tables[MAX_PLANES][SYMBOLS];
    uint32_t wishes[MAX_PLANES];
    uint32_t stream_sizes[MAX_STREAMS];
} block_encoder;

DEVICE uint32_t choose_kinds(block_encoder *self, const codec_job *job, uint32_t width) {
    const uint32_t elements = frame_units(job->frame_size, width);
    const uint32_t padded = frame_units(elements, ROW_ELEMENTS) * ROW_ELEMENTS;
    for (uint32_t i = thread_index(); i < width * SYMBOLS; i += KERNEL_THREADS)
        self->tables[i / SYMBOLS][i % SYMBOLS] = 0;
    block_sync();
    uint32_t ahead[MAX_PLANES];
    read_decoded(job, 4 * thread_index() * width, ahead, width);
    for (uint32_t element = 4 * thread_index(); element < padded; element += 4 * KERNEL_THREADS) {
        uint32_t words[MAX_PLANES] = {ahead[0], ahead[1], ahead[2], ahead[3]};
        read_decoded(job, (element + 4 * KERNEL_THREADS) * width, ahead, width);
        frame_split(words, width);
        UNROLLED for (uint32_t i = 0; i < 4 * width; i++) {
            atomic_increment(&self->tables[i / 4][words[i / 4] >> 8 * (i % 4) & 255]);
        }
    }
    block_sync();
    if (lane_index() == 0 && warp_index() < width)
        self->wishes[warp_index()] = frame_model(self->tables[warp_index()], elements);
    block_sync();
    return frame_choose(self->wishes, width);
}

/* Returns the stream's size. It is written backwards from `end`, so a first run, with `size` as 0, only measures. */
DEVICE uint32_t encode_stream(const block_encoder *self, const codec_job *job, const frame_layout *layout,
                              uint32_t stream, uint32_t end, uint32_t size, uint32_t width) {
    uint32_t plane = 0, coded = 0;
    UNROLLED for (uint32_t i = 0; i < width; i++) {
        if (frame_kind(layout->kinds, i) == PLANE_CODED && coded++ == stream % layout->coded) plane = i;
    }
    const uint32_t tile = stream / layout->coded, room = size ? (size - STATE_BYTES) / 2 : 0;
    uint16_t *stop = (uint16_t *)(job->stored + end);
    uint32_t rows = frame_tile_rows(layout, tile), state = MIN_STATE, written = 0, ahead[MAX_PLANES];
    uint32_t at = (tile * TILE_ELEMENTS + (rows - 1) * ROW_ELEMENTS + 4 * lane_index()) * width;
    read_decoded(job, at, ahead, width);
    for (; rows; rows--) {
        uint32_t words[MAX_PLANES] = {ahead[0], ahead[1], ahead[2], ahead[3]}, symbols = 0;
        if (rows > 1) read_decoded(job, at -= ROW_ELEMENTS * width, ahead, width);
        frame_split(words, width);
        UNROLLED for (uint32_t i = 0; i < width; i++) symbols |= words[i] & -(uint32_t)(i == plane);
        UNROLLED for (uint32_t step = 0; step < 4; step++) {
            const uint32_t range = self->tables[plane][symbols >> 8 * (3 - step) & 255];
            const bool full = rans_is_full(state, range);
            const uint32_t ballot = warp_ballot(full);
            written += (uint32_t)__builtin_popcount(ballot);
            if (full && written <= room) *(stop - (written - lanes_before(ballot))) = (uint16_t)state;
            state = rans_push(full ? state >> 16 : state, range);
        }
    }
    if (size) {
        uint16_t *halves = stop - size / 2 + 2 * lane_index();
        halves[0] = (uint16_t)state;
        halves[1] = (uint16_t)(state >> 16);
    }
    return STATE_BYTES + 2 * written;
}

/* The raw planes, and the coded ones' frequencies. */
DEVICE void write_sections(const block_encoder *self, const codec_job *job, const frame_layout *layout,
                           uint32_t width) {
    for (uint32_t element = 4 * thread_index(); element < frame_padded(layout->elements);
         element += 4 * KERNEL_THREADS) {
        uint32_t words[MAX_PLANES];
        read_decoded(job, element * width, words, width);
        frame_split(words, width);
        UNROLLED for (uint32_t plane = 0; plane < width; plane++) {
            if (frame_kind(layout->kinds, plane) == PLANE_RAW)
                *(uint32_t *)(job->stored + (layout->at[plane] + element)) = words[plane];
        }
    }
    UNROLLED for (uint32_t plane = 0; plane < width; plane++) {
        uint16_t *frequencies = (uint16_t *)(job->stored + layout->at[plane]);
        if (frame_kind(layout->kinds, plane) == PLANE_CODED && thread_index() < SYMBOLS)
            frequencies[thread_index()] = (uint16_t)rans_frequency(self->tables[plane][thread_index()]);
    }
}

/* Writes all but the header and the last padding, and returns where that ends; or 0 if a raw frame is as small. */
DEVICE uint32_t encode_planes(block_encoder *self, const codec_job *job, frame_layout *layout, uint32_t width) {
    (void)frame_lay_out(layout, job->frame_size, choose_kinds(self, job, width));
    const uint32_t streams = layout->coded * layout->tiles;
    for (uint32_t stream = warp_index(); stream < streams; stream += WARPS) {
        const uint32_t size = encode_stream(self, job, layout, stream, 0, 0, width);
        if (lane_index() == 0) self->stream_sizes[stream] = size;
    }
    block_sync();
    const uint32_t size = lane_index() < streams ? self->stream_sizes[lane_index()] : 0;
    const uint32_t end = layout->streams_at + warp_running_sum(size), last_end = warp_read(end, LANES - 1);
    if (last_end > frame_bound(job->frame_size) - CODEC_ALIGNMENT) return 0;
    if (thread_index() < streams) ((uint32_t *)(job->stored + layout->ends_at))[thread_index()] = end;
    for (uint32_t stream = warp_index(); stream < streams; stream += WARPS)
        (void)encode_stream(self, job, layout, stream, warp_read(end, stream), self->stream_sizes[stream], width);
    write_sections(self, job, layout, width);
    return last_end;
}

DEVICE uint32_t encode_frame(const codec_job *job) {
    BLOCK_SHARED block_encoder self;
    if (!frame_can_encode(job) || (uintptr_t)job->stored % CODEC_ALIGNMENT) return 0;
    frame_layout layout;
    uint32_t end = 0;
    if (frame_width(job->dtype) == 1) end = encode_planes(&self, job, &layout, 1);
    if (frame_width(job->dtype) == 2) end = encode_planes(&self, job, &layout, 2);
    if (frame_width(job->dtype) == 4) end = encode_planes(&self, job, &layout, 4);
    if (!end) {
        (void)frame_lay_out(&layout, job->frame_size, frame_all_raw(1));
        write_sections(&self, job, &layout, 1);
        end = layout.streams_at;
    }
    const uint32_t size = frame_padded(end);
    frame_header *header = (frame_header *)job->stored;
    if (end + thread_index() < size) job->stored[end + thread_index()] = 0;
    if (thread_index() == 0) {
        const frame_header unsealed = {0, job->frame_size, layout.kinds};
        *header = unsealed;
    }
    block_sync();
    const uint64_t checksum = block_checksum(job, size);
    if (thread_index() == 0) header->checksum = checksum;
    return size;
}

KERNEL(lossless_encode) {
    const codec_job job = block_job(&batch);
    const uint32_t size = encode_frame(&job);
    if (thread_index() == 0) batch.status[block_index()] = size;
}

KERNEL(pack_frames) {
    const codec_job job = block_job(&batch);
    uint64_t before = 0;
    for (uint32_t i = thread_index(); i < block_index(); i += KERNEL_THREADS) before += batch.status[i];
    u32x4 *to = (u32x4 *)(batch.packed + block_sum(before));
    const uint32_t count = batch.status[block_index()] / sizeof *to;
    for (uint32_t i = thread_index(); i < count; i += KERNEL_THREADS) to[i] = ((const u32x4 *)job.stored)[i];
}
