/* The lossless codec on a GPU: a block for each frame, a warp for each tile, and a thread for each lane. */
#include "codec/kernels/kernel.h"

/* Several loads are in flight at once, since one block must read the whole frame. Decoding then finds it cached. */
DEVICE uint64_t block_checksum(const codec_job *job, uint32_t stored_size) {
    enum { LOADS = 4 };
    const uint32_t count = stored_size / sizeof(u32x4);
    uint64_t sum = 0;
    for (uint32_t first = thread_index(); first < count; first += LOADS * KERNEL_THREADS) {
        u32x4 loaded[LOADS];
        UNROLLED for (uint32_t i = 0; i < LOADS; i++) {
            loaded[i] = ((const u32x4 *)job->stored)[frame_min(first + i * KERNEL_THREADS, count - 1)];
        }
        UNROLLED for (uint32_t i = 0; i < LOADS; i++) {
            const uint32_t pair = first + i * KERNEL_THREADS;
            const uint64_t even = frame_checksum_term((uint64_t)loaded[i][1] << 32 | loaded[i][0], 2 * pair, job->seed);
            const uint64_t odd =
                frame_checksum_term((uint64_t)loaded[i][3] << 32 | loaded[i][2], 2 * pair + 1, job->seed);
            sum += pair < count ? (pair ? even : 0) + odd : 0;
        }
    }
    return block_sum(sum);
}

typedef struct block_decoder {
    frame_header header;
    uint32_t bad_table[MAX_CODED];
    uint32_t first_slots[MAX_CODED][SYMBOLS + 1];
    uint32_t slots[MAX_CODED][SLOTS];
} block_decoder;

/* A warp's work: each lane takes 8 symbols. */
DEVICE void sum_frequencies(block_decoder *self, uint32_t coded, const uint8_t *stored) {
    const u32x4 pairs = ((const u32x4 *)stored)[lane_index()];
    uint32_t frequencies[8], sum = 0, all_bits = 0;
    UNROLLED for (uint32_t i = 0; i < 8; i++) {
        frequencies[i] = pairs[i / 2] >> 16 * (i % 2) & 0xFFFF;
        sum += frequencies[i];
        all_bits |= frequencies[i];
    }
    uint32_t slot = warp_running_sum(sum) - sum;
    UNROLLED for (uint32_t i = 0; i < 8; i++) {
        self->first_slots[coded][8 * lane_index() + i] = slot;
        slot += frequencies[i];
    }
    const uint32_t too_large = warp_ballot(all_bits >= SLOTS);
    if (lane_index() != LANES - 1) return;
    self->first_slots[coded][SYMBOLS] = slot;
    self->bad_table[coded] = too_large || slot != SLOTS;
}

DEVICE bool fill_tables(block_decoder *self, const codec_job *job, const frame_layout *layout) {
    uint32_t coded = 0, at = 0;
    UNROLLED for (uint32_t plane = 0; plane < MAX_PLANES; plane++) {
        if (frame_kind(layout->kinds, plane) == PLANE_CODED && coded++ == warp_index()) at = layout->at[plane];
    }
    if (at) sum_frequencies(self, warp_index(), job->stored + at);
    block_sync();
    for (coded = 0; coded < layout->coded; coded++) {
        if (self->bad_table[coded]) return false;
        const uint32_t *first = self->first_slots[coded];
        UNROLLED for (uint32_t i = 0; i < SLOTS / KERNEL_THREADS; i++) {
            const uint32_t slot = i * KERNEL_THREADS + thread_index();
            uint32_t symbol = 0;
            UNROLLED for (uint32_t bit = SYMBOLS / 2; bit; bit /= 2) symbol += first[symbol + bit] <= slot ? bit : 0;
            self->slots[coded][slot] = rans_slot(symbol, first[symbol + 1] - first[symbol], slot - first[symbol]);
        }
    }
    block_sync();
    return true;
}

/* One lane's view of a stream. `next` and `last` count the frame's 16-bit words. */
typedef struct stream_reader {
    uint32_t state, next, last, coded;
} stream_reader;

DEVICE bool open_stream(stream_reader *reader, const codec_job *job, const frame_layout *layout, uint32_t tile) {
    const uint32_t stream = tile * layout->coded + reader->coded;
    const uint32_t *ends = (const uint32_t *)(job->stored + layout->ends_at) + stream;
    const uint32_t start = stream ? ends[-1] : layout->ends_at + 4 * layout->coded * layout->tiles, end = ends[0];
    if (warp_ballot(!frame_stream_fits(start, end, job))) return false;
    const uint16_t *halves = (const uint16_t *)(job->stored + start) + 2 * lane_index();
    reader->state = (uint32_t)halves[1] << 16 | halves[0];
    reader->next = (start + STATE_BYTES) / 2;
    reader->last = end / 2 - 1;
    return true;
}

/* A damaged stream rereads its last word, and is noticed when the tile ends. */
DEVICE uint32_t decode_row(stream_reader *reader, const uint32_t *slots, const uint16_t *words) {
    uint32_t symbols = 0;
    UNROLLED for (uint32_t step = 0; step < 4; step++) {
        const uint32_t slot = slots[reader->state % SLOTS], state = rans_pop(reader->state, slot);
        const uint32_t ballot = warp_ballot(state < MIN_STATE);
        const uint32_t word = read_only(words + frame_min(reader->next + lanes_before(ballot), reader->last));
        reader->state = state < MIN_STATE ? state << 16 | word : state;
        reader->next += (uint32_t)__builtin_popcount(ballot);
        symbols = frame_pick(symbols, slot, 0x7321);
    }
    return symbols;
}

DEVICE bool decode_tile(const block_decoder *self, const codec_job *job, const frame_layout *layout, uint32_t tile,
                        uint32_t width) {
    stream_reader readers[MAX_PLANES] = {{0, 0, 0, 0}};
    uint32_t coded = 0;
    UNROLLED for (uint32_t plane = 0; plane < width; plane++) {
        if (frame_kind(layout->kinds, plane) != PLANE_CODED) continue;
        readers[plane].coded = coded++;
        if (!open_stream(&readers[plane], job, layout, tile)) return false;
    }
    uint32_t element = tile * TILE_ELEMENTS + 4 * lane_index();
    for (uint32_t rows = frame_tile_rows(layout, tile); rows; rows--, element += ROW_ELEMENTS) {
        uint32_t words[MAX_PLANES] = {0};
        UNROLLED for (uint32_t plane = 0; plane < width; plane++) {
            if (frame_kind(layout->kinds, plane) == PLANE_RAW && element < layout->elements)
                words[plane] = *(const uint32_t *)(job->stored + (layout->at[plane] + element));
        }
        UNROLLED for (uint32_t plane = 0; plane < width; plane++) {
            if (frame_kind(layout->kinds, plane) == PLANE_CODED)
                words[plane] =
                    decode_row(&readers[plane], self->slots[readers[plane].coded], (const uint16_t *)job->stored);
        }
        frame_join(words, width);
        write_decoded(job, element * width, words, width);
    }
    bool sound = true;
    UNROLLED for (uint32_t plane = 0; plane < width; plane++) {
        if (frame_kind(layout->kinds, plane) == PLANE_CODED)
            sound &= readers[plane].state == MIN_STATE && readers[plane].next == readers[plane].last + 1;
    }
    return !warp_ballot(!sound);
}

/* `width` is a constant in each caller, which keeps every array in registers. */
DEVICE bool decode_tiles(const block_decoder *self, const codec_job *job, const frame_layout *layout, uint32_t width) {
    const uint32_t tile_bytes = width * TILE_ELEMENTS, end = job->size ? job->skip + job->size : 0;
    for (uint32_t tile = job->skip / tile_bytes + warp_index(); tile * tile_bytes < end; tile += WARPS)
        if (!decode_tile(self, job, layout, tile, width)) return false;
    return true;
}

/* Every lane of a warp gets the same answer. */
DEVICE bool decode_frame(const codec_job *job) {
    BLOCK_SHARED block_decoder self;
    if (!frame_can_decode(job) || (uintptr_t)job->stored % CODEC_ALIGNMENT) return false;
    if (thread_index() == 0) self.header = *(const frame_header *)job->stored;
    const uint64_t checksum = block_checksum(job, job->stored_size);
    frame_layout layout;
    if (checksum != self.header.checksum || !frame_accept(&layout, &self.header, job)) return false;
    if (!fill_tables(&self, job, &layout)) return false;
    if (layout.width == 1) return decode_tiles(&self, job, &layout, 1);
    return layout.width == 2 ? decode_tiles(&self, job, &layout, 2) : decode_tiles(&self, job, &layout, 4);
}

KERNEL(lossless_decode) {
    const codec_job job = block_job(&batch);
    if (!decode_frame(&job) && lane_index() == 0) report_damage(&batch);
}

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
