#include "codec/kernels/lossless.h"

/* A row takes at most 3 words a lane, since a state loses at most 12 bits a step. A window holds two rows' words, from
 * an aligned start, so it can be fetched a row before it is used. Reading each word from memory is twice as slow. */
enum { WINDOW_VECTORS = 2 * 3 * LANES / 8 + 1 };
typedef union word_window {
    u32x4 vectors[WINDOW_VECTORS];
    uint16_t words[8 * WINDOW_VECTORS];
} word_window;

typedef struct block_decoder {
    word_window windows[WARPS][MAX_CODED];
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

/* One lane's view of a stream. `next`, `end` and `window_start` count the frame's 16-bit words. */
typedef struct stream_reader {
    uint32_t state, next, end, window_start, coded;
} stream_reader;

/* This lane's part of the window from `next` on. A damaged stream may run on, and is noticed when the tile ends. */
DEVICE u32x4 fetch_window(const stream_reader *reader, const codec_job *job) {
    const uint32_t vector = reader->next / 8 + frame_min(lane_index(), WINDOW_VECTORS - 1);
    return ((const u32x4 *)job->stored)[frame_min(vector, (reader->end - 1) / 8)];
}

DEVICE void fill_window(block_decoder *self, stream_reader *reader, u32x4 fetched, uint32_t from) {
    warp_sync();
    if (lane_index() < WINDOW_VECTORS) self->windows[warp_index()][reader->coded].vectors[lane_index()] = fetched;
    reader->window_start = from / 8 * 8;
    warp_sync();
}

DEVICE bool open_stream(block_decoder *self, stream_reader *reader, const codec_job *job, const frame_layout *layout,
                        uint32_t tile) {
    const uint32_t stream = tile * layout->coded + reader->coded;
    const uint32_t *ends = (const uint32_t *)(job->stored + layout->ends_at) + stream;
    const uint32_t start = stream ? ends[-1] : layout->ends_at + 4 * layout->coded * layout->tiles, end = ends[0];
    if (warp_ballot(!frame_stream_fits(start, end, job))) return false;
    const uint16_t *halves = (const uint16_t *)(job->stored + start) + 2 * lane_index();
    reader->state = (uint32_t)halves[1] << 16 | halves[0];
    reader->next = (start + STATE_BYTES) / 2;
    reader->end = end / 2;
    fill_window(self, reader, fetch_window(reader, job), reader->next);
    return !warp_ballot(reader->state < MIN_STATE);
}

DEVICE uint32_t decode_row(block_decoder *self, stream_reader *reader, const codec_job *job) {
    const uint32_t *slots = self->slots[reader->coded], from = reader->next;
    const uint16_t *words = self->windows[warp_index()][reader->coded].words;
    const u32x4 fetched = fetch_window(reader, job);
    uint32_t symbols = 0, at = from - reader->window_start;
    UNROLLED for (uint32_t step = 0; step < 4; step++) {
        const uint32_t slot = slots[reader->state % SLOTS], state = rans_pop(reader->state, slot);
        const uint32_t ballot = warp_ballot(state < MIN_STATE), word = words[at + lanes_before(ballot)];
        reader->state = state < MIN_STATE ? state << 16 | word : state;
        at += (uint32_t)__builtin_popcount(ballot);
        symbols = frame_pick(symbols, slot, 0x7321);
    }
    reader->next = reader->window_start + at;
    fill_window(self, reader, fetched, from);
    return symbols;
}

DEVICE bool decode_tile(block_decoder *self, const codec_job *job, const frame_layout *layout, uint32_t tile,
                        uint32_t width) {
    const uint32_t max_coded = frame_min(width, MAX_CODED);
    stream_reader readers[MAX_CODED] = {{0, 0, 0, 0, 0}, {0, 0, 0, 0, 1}};
    UNROLLED for (uint32_t i = 0; i < max_coded; i++) {
        if (i < layout->coded && !open_stream(self, &readers[i], job, layout, tile)) return false;
    }
    uint32_t element = tile * TILE_ELEMENTS + 4 * lane_index();
    for (uint32_t rows = frame_tile_rows(layout, tile); rows; rows--, element += ROW_ELEMENTS) {
        uint32_t words[MAX_PLANES] = {0}, symbols[MAX_CODED] = {0};
        UNROLLED for (uint32_t plane = 0; plane < width; plane++) {
            if (frame_kind(layout->kinds, plane) == PLANE_RAW && element < layout->elements)
                words[plane] = *(const uint32_t *)(job->stored + (layout->at[plane] + element));
        }
        UNROLLED for (uint32_t i = 0; i < max_coded; i++) {
            if (i < layout->coded) symbols[i] = decode_row(self, &readers[i], job);
        }
        UNROLLED for (uint32_t plane = 0; plane < width; plane++) {
            if (frame_kind(layout->kinds, plane) != PLANE_CODED) continue;
            words[plane] = symbols[0];
            symbols[0] = symbols[1];
        }
        frame_join(words, width);
        write_decoded(job, element * width, words, width);
    }
    bool sound = true;
    UNROLLED for (uint32_t i = 0; i < max_coded; i++) {
        if (i < layout->coded) sound &= readers[i].state == MIN_STATE && readers[i].next == readers[i].end;
    }
    return !warp_ballot(!sound);
}

/* `width` is a constant in each caller, which keeps every array in registers. */
DEVICE bool decode_tiles(block_decoder *self, const codec_job *job, const frame_layout *layout, uint32_t width) {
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
