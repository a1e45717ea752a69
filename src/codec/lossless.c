/* The lossless codec on the CPU. It works a few tiles at a time, so that the planes stay in the first cache. */
#include "codec/lossless.h"

#include <string.h>

const lossless_loops *const lossless_instruction_sets[] = {
#ifdef __x86_64__
    &lossless_avx512, &lossless_avx2,
#endif
    &lossless_plain, NULL};

static const lossless_loops *best_loops(void) {
    for (const lossless_loops *const *loops = lossless_instruction_sets; *loops; loops++)
        if ((*loops)->usable && (*loops)->usable()) return *loops;
    return &lossless_plain;
}

static uint32_t word_at(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, 4);
    return word;
}

typedef struct decoder {
    const lossless_loops *loops;
    const codec_job *job;
    frame_layout layout;
    uint32_t slots[MAX_CODED][SLOTS];
    _Alignas(64) uint8_t symbols[MAX_INTERLEAVED][MAX_CODED][TILE_ELEMENTS];
    uint8_t copies[MAX_INTERLEAVED][MAX_STREAM_BYTES];
} decoder;

static bool fill_slots(uint32_t slots[SLOTS], const uint8_t *stored) {
    uint16_t frequencies[SYMBOLS];
    memcpy(frequencies, stored, sizeof frequencies);
    uint32_t used = 0;
    for (uint32_t symbol = 0; symbol < SYMBOLS; symbol++) {
        const uint32_t frequency = frequencies[symbol];
        if (frequency >= SLOTS || used + frequency > SLOTS) return false;
        for (uint32_t rank = 0; rank < frequency; rank++) slots[used++] = rans_slot(symbol, frequency, rank);
    }
    return used == SLOTS;
}

/* Returns where the stream must end; or NULL. The loops check no bounds, so one that could run off the frame is read
 * from `copy`. */
static const uint8_t *open_stream(const decoder *self, rans_stream *stream, uint32_t index, uint32_t rows,
                                  uint8_t *copy) {
    const codec_job *job = self->job;
    const uint8_t *ends = job->stored + self->layout.ends_at + 4 * index;
    const uint32_t start = index ? word_at(ends - 4) : self->layout.streams_at, end = word_at(ends);
    const uint32_t reach = STATE_BYTES + 2 * rows * ROW_ELEMENTS + VECTOR_SLACK;
    if (!frame_stream_fits(start, end, job) || end - start > reach - VECTOR_SLACK) return NULL;
    const uint8_t *bytes = job->stored + start;
    if (reach > job->stored_size - start) {
        memset(copy + (end - start), 0, reach - (end - start));
        bytes = memcpy(copy, bytes, end - start);
    }
    memcpy(stream->states, bytes, STATE_BYTES);
    stream->words = bytes + STATE_BYTES;
    for (size_t lane = 0; lane < LANES; lane++)
        if (stream->states[lane] < MIN_STATE) return NULL;
    return bytes + (end - start);
}

/* One coded plane of tiles that are equally long. */
static bool decode_streams(decoder *self, uint32_t tile, uint32_t count, uint32_t coded) {
    const uint32_t rows = frame_tile_rows(&self->layout, tile);
    rans_stream streams[MAX_INTERLEAVED];
    const uint8_t *ends[MAX_INTERLEAVED];
    for (uint32_t i = 0; i < count; i++) {
        streams[i].symbols = self->symbols[i][coded];
        ends[i] = open_stream(self, &streams[i], (tile + i) * self->layout.coded + coded, rows, self->copies[i]);
        if (!ends[i]) return false;
    }
    self->loops->decode(streams, count, rows, self->slots[coded]);
    uint32_t unfinished = 0;
    for (uint32_t i = 0; i < count; i++) {
        unfinished |= streams[i].words != ends[i];
        for (size_t lane = 0; lane < LANES; lane++) unfinished |= streams[i].states[lane] ^ MIN_STATE;
    }
    return !unfinished;
}

/* Writes bytes `from` to `to - 1` of the elements that `planes` hold. */
static void join_range(const decoder *self, uint8_t *out, const uint8_t *const planes[], uint32_t from, uint32_t to) {
    const uint32_t width = self->layout.width, row_bytes = width * ROW_ELEMENTS;
    while (from < to) {
        const uint32_t first = from / row_bytes * ROW_ELEMENTS, within = from % row_bytes;
        const uint32_t rows = within ? 0 : (to - from) / row_bytes;
        const uint32_t size = rows ? rows * row_bytes : frame_min(to - from, row_bytes - within);
        const uint8_t *parts[MAX_PLANES];
        for (uint32_t plane = 0; plane < width; plane++) parts[plane] = planes[plane] + first;
        if (rows) {
            self->loops->join(out, parts, width, rows);
        } else {
            /* A raw plane may end within the row. */
            uint8_t padded[MAX_PLANES][ROW_ELEMENTS] = {{0}}, row[MAX_PLANES * ROW_ELEMENTS];
            for (uint32_t plane = 0; plane < width; plane++)
                parts[plane] = memcpy(padded[plane], parts[plane], frame_units(within + size, width));
            self->loops->join(row, parts, width, 1);
            memcpy(out, row + within, size);
        }
        out += size;
        from += size;
    }
}

static void write_tile(const decoder *self, uint32_t tile, uint8_t symbols[MAX_CODED][TILE_ELEMENTS]) {
    static const uint8_t zeros[TILE_ELEMENTS];
    const codec_job *job = self->job;
    const frame_layout *layout = &self->layout;
    const uint8_t *planes[MAX_PLANES] = {zeros, zeros, zeros, zeros};
    for (uint32_t plane = 0, coded = 0; plane < layout->width; plane++) {
        const uint32_t kind = frame_kind(layout->kinds, plane);
        if (kind == PLANE_RAW) planes[plane] = job->stored + layout->at[plane] + tile * TILE_ELEMENTS;
        if (kind == PLANE_CODED) planes[plane] = symbols[coded++];
    }
    const uint32_t tile_bytes = layout->width * TILE_ELEMENTS, start = tile * tile_bytes;
    const uint32_t from = job->skip > start ? job->skip - start : 0;
    const uint32_t to = frame_min(job->skip + job->size - start, tile_bytes);
    uint8_t *out = job->decoded + (start + from - job->skip);
    if (layout->width == 1)
        memcpy(out, planes[0] + from, to - from);
    else
        join_range(self, out, planes, from, to);
}

static bool decode_tiles(decoder *self) {
    const frame_layout *layout = &self->layout;
    const uint32_t first = self->job->skip >> layout->width / 2,
                   last = (self->job->skip + self->job->size - 1) >> layout->width / 2;
    for (uint32_t tile = first / TILE_ELEMENTS; tile <= last / TILE_ELEMENTS;) {
        const uint32_t reach = tile + MAX_INTERLEAVED - 1;
        const bool together =
            reach <= last / TILE_ELEMENTS && frame_tile_rows(layout, reach) == frame_tile_rows(layout, tile);
        const uint32_t count = together ? MAX_INTERLEAVED : 1;
        for (uint32_t coded = 0; coded < layout->coded; coded++)
            if (!decode_streams(self, tile, count, coded)) return false;
        for (uint32_t i = 0; i < count; i++) write_tile(self, tile++, self->symbols[i]);
    }
    return true;
}

bool lossless_decode_with(const lossless_loops *loops, const codec_job *job) {
    if (!frame_can_decode(job)) return false;
    frame_header header;
    memcpy(&header, job->stored, sizeof header);
    decoder self;
    self.loops = loops;
    self.job = job;
    if (header.checksum != loops->checksum(job->stored, 1, job->stored_size / 8, job->seed)) return false;
    if (!frame_accept(&self.layout, &header, job)) return false;
    for (uint32_t plane = 0, coded = 0; plane < self.layout.width; plane++)
        if (frame_kind(header.kinds, plane) == PLANE_CODED &&
            !fill_slots(self.slots[coded++], job->stored + self.layout.at[plane]))
            return false;
    return !job->size || decode_tiles(&self);
}

typedef struct encoder {
    const lossless_loops *loops;
    const codec_job *job;
    frame_layout layout;
    uint32_t tables[MAX_PLANES][SYMBOLS];
    _Alignas(64) uint8_t planes[MAX_PLANES][TILE_ELEMENTS];
} encoder;

/* Fills `planes` with the tile's rows, the last of them padded with zeros. */
static void split_tile(encoder *self, uint32_t tile) {
    const uint32_t width = self->layout.width, row_bytes = width * ROW_ELEMENTS, start = tile * TILE_ELEMENTS * width;
    const uint32_t size = frame_min(self->job->frame_size - start, TILE_ELEMENTS * width);
    const uint8_t *in = self->job->decoded + start;
    uint8_t *planes[MAX_PLANES] = {self->planes[0], self->planes[1], self->planes[2], self->planes[3]};
    if (width < 2) {
        memcpy(planes[0], in, size);
        memset(planes[0] + size, 0, -size % ROW_ELEMENTS);
        return;
    }
    const uint32_t rows = size / row_bytes;
    self->loops->split(planes, in, width, rows);
    if (size == rows * row_bytes) return;
    uint8_t last[MAX_PLANES * ROW_ELEMENTS] = {0};
    memcpy(last, in + rows * row_bytes, size - rows * row_bytes);
    for (uint32_t plane = 0; plane < width; plane++) planes[plane] += rows * ROW_ELEMENTS;
    self->loops->split(planes, last, width, 1);
}

static uint32_t choose_kinds(encoder *self) {
    /* Four counters for each symbol, since a run of one symbol would otherwise wait for its own stores. */
    uint32_t counts[MAX_PLANES][4][SYMBOLS], wishes[MAX_PLANES];
    const frame_layout *layout = &self->layout;
    memset(counts, 0, layout->width * sizeof counts[0]);
    for (uint32_t tile = 0; tile < layout->tiles; tile++) {
        split_tile(self, tile);
        const size_t size = frame_tile_rows(layout, tile) * ROW_ELEMENTS;
        for (uint32_t plane = 0; plane < layout->width; plane++)
            for (size_t at = 0; at < size; at += 8)
                UNROLLED for (size_t i = 0; i < 8; i++) counts[plane][i % 4][self->planes[plane][at + i]]++;
    }
    for (uint32_t plane = 0; plane < layout->width; plane++) {
        uint32_t(*four)[SYMBOLS] = counts[plane];
        for (size_t i = 0; i < SYMBOLS; i++) self->tables[plane][i] = four[0][i] + four[1][i] + four[2][i] + four[3][i];
        wishes[plane] = frame_model(self->tables[plane], layout->elements);
    }
    return frame_choose(wishes, layout->width);
}

/* Returns where the stream ends, and writes it at `at` unless that is past `limit`. */
static uint32_t encode_stream(const encoder *self, uint32_t tile, uint32_t plane, uint32_t at, uint32_t limit) {
    uint8_t words[MAX_STREAM_BYTES], *const end = words + sizeof words;
    uint32_t states[LANES];
    for (size_t lane = 0; lane < LANES; lane++) states[lane] = MIN_STATE;
    const uint32_t rows = frame_tile_rows(&self->layout, tile);
    uint8_t *start = self->loops->encode(self->planes[plane], rows, self->tables[plane], states, end) - STATE_BYTES;
    memcpy(start, states, STATE_BYTES);
    const uint32_t size = (uint32_t)(end - start);
    if (at + size <= limit) memcpy(self->job->stored + at, start, size);
    return at + size;
}

/* Writes all but the header and the last padding, and returns where that ends; or 0 if a raw frame is as small. */
static uint32_t encode_planes(encoder *self) {
    const frame_layout *layout = &self->layout;
    uint8_t *stored = self->job->stored;
    const uint32_t limit = frame_bound(self->job->frame_size) - CODEC_ALIGNMENT;
    uint32_t at = layout->streams_at, stream = 0;
    for (uint32_t tile = 0; tile < layout->tiles && at <= limit; tile++) {
        split_tile(self, tile);
        const uint32_t first = tile * TILE_ELEMENTS;
        for (uint32_t plane = 0; plane < layout->width; plane++) {
            const uint32_t kind = frame_kind(layout->kinds, plane);
            uint8_t *section = stored + layout->at[plane];
            if (kind == PLANE_RAW)
                memcpy(section + first, self->planes[plane],
                       frame_min(frame_padded(layout->elements) - first, TILE_ELEMENTS));
            if (kind != PLANE_CODED) continue;
            for (size_t i = 0; i < SYMBOLS && !tile; i++)
                memcpy(section + 2 * i, &(uint16_t){(uint16_t)rans_frequency(self->tables[plane][i])}, 2);
            at = encode_stream(self, tile, plane, at, limit);
            memcpy(stored + layout->ends_at + 4 * stream++, &at, 4);
        }
    }
    return at <= limit ? at : 0;
}

uint32_t lossless_encode_with(const lossless_loops *loops, const codec_job *job) {
    if (!frame_can_encode(job)) return 0;
    frame_header header = {.size = job->frame_size};
    const uint32_t width = frame_width(job->dtype);
    uint32_t end = 0;
    if (width) {
        encoder self;
        self.loops = loops;
        self.job = job;
        (void)frame_lay_out(&self.layout, header.size, frame_all_raw(width));
        header.kinds = choose_kinds(&self);
        (void)frame_lay_out(&self.layout, header.size, header.kinds);
        end = encode_planes(&self);
    }
    if (!end) {
        header.kinds = frame_all_raw(1);
        memcpy(job->stored + sizeof header, job->decoded, header.size);
        end = LOSSLESS_HEADER_BYTES + header.size;
    }
    const uint32_t size = frame_padded(end);
    memset(job->stored + end, 0, size - end);
    memcpy(job->stored, &header, sizeof header);
    header.checksum = loops->checksum(job->stored, 1, size / 8, job->seed);
    memcpy(job->stored, &header, sizeof header);
    return size;
}

static bool lossless_decode(const codec_job *job) {
    return lossless_decode_with(best_loops(), job);
}

static uint32_t lossless_encode(const codec_job *job) {
    return lossless_encode_with(best_loops(), job);
}

static uint32_t lossless_bound(uint32_t frame_size) {
    return frame_bound(frame_size);
}

const codec_ops lossless_codec = {
    .name = "lossless",
    .max_frame_size = LOSSLESS_FRAME_BYTES,
    .decode = lossless_decode,
    .encode = lossless_encode,
    .bound = lossless_bound,
    .kernels = {[CODEC_DECODE] = "lossless_decode", [CODEC_ENCODE] = "lossless_encode"},
};
