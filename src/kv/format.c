#include "kv/format.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/checksum.h"
#include "base/error.h"
#include "os/system.h"

#define HEX "%016" PRIx64

static uint64_t big_endian_word(const uint8_t *bytes) {
    uint64_t word = 0;
    for (size_t i = 0; i < sizeof word; i++) word = word << 8 | bytes[i];
    return word;
}

kv_name kv_name_of(const sha256_digest *name_space, tl_kv_key key) {
    const sha256_digest both[] = {*name_space, sha256(key.size ? key.bytes : "", key.size)};
    const sha256_digest id = sha256(both, sizeof both);
    return (kv_name){big_endian_word(name_space->bytes), {big_endian_word(id.bytes), big_endian_word(id.bytes + 8)}};
}

/* Lamping and Veach's jump hash. */
size_t kv_name_folder(const kv_name *name, size_t folder_count) {
    uint64_t state = name->id[1], folder = 0;
    for (uint64_t next = 0; next < folder_count; next = ((folder + 1) << 31) / ((state >> 33) + 1)) {
        folder = next;
        state = state * 2862933555777941757U + 1;
    }
    return folder;
}

char *kv_shard_path(const char *folder, unsigned shard) {
    return text_format("%s/%02x", folder, shard);
}

char *kv_entry_path(const char *folder, const kv_name *name) {
    return text_format("%s/%02x/" HEX "-" HEX HEX ".kv", folder, kv_name_shard(name), name->ns, name->id[0],
                       name->id[1]);
}

char *kv_temp_path(const char *folder, const kv_name *name, uint64_t writer) {
    uint64_t unique;
    os_random(&unique, sizeof unique);
    return text_format("%s/%02x/" HEX "-" HEX ".draft", folder, kv_name_shard(name), writer, unique);
}

static bool parse_word(const char **text, uint64_t *word) {
    static const char digits[] = "0123456789abcdef";
    *word = 0;
    for (size_t i = 0; i < 2 * sizeof *word; i++, ++*text) {
        const char *digit = **text ? strchr(digits, **text) : NULL;
        if (!digit) return false;
        *word = *word << 4 | (uint64_t)(digit - digits);
    }
    return true;
}

static bool parse_two_words(const char **text, uint64_t *first, uint64_t *second) {
    return parse_word(text, first) && *(*text)++ == '-' && parse_word(text, second);
}

bool kv_parse_entry_name(const char *text, kv_name *name) {
    return parse_two_words(&text, &name->ns, &name->id[0]) && parse_word(&text, &name->id[1]) && !strcmp(text, ".kv");
}

bool kv_parse_temp_name(const char *text, uint64_t *writer) {
    return parse_two_words(&text, writer, &(uint64_t){0}) && !strcmp(text, ".draft");
}

/* A header is an array of little-endian 64-bit words. Every version will start with the first two. */
enum { MAGIC, VERSION, CHECKSUM, SIZE, LAYER_COUNT, NAMESPACE, ID, PARENT = ID + 2, LAYERS = PARENT + 2 };
enum { WORD = 8, PLAIN = 1, FRAMED = 2, MAX_HEADER_SIZE = KV_PAGE + WORD * (2 * KV_MAX_LAYERS + KV_MAX_FRAMES) };

static const char magic[WORD] = {'T', 'L', 'I', 'F', 'T', 'K', 'V', '\n'};

static uint64_t word(const uint8_t *bytes, size_t index) {
    uint64_t value = 0;
    for (size_t i = WORD; i-- > 0;) value = value << 8 | bytes[index * WORD + i];
    return value;
}

static void set_word(uint8_t *bytes, size_t index, uint64_t value) {
    for (size_t i = 0; i < WORD; i++, value >>= 8) bytes[index * WORD + i] = (uint8_t)value;
}

/* Layers start on a page for direct I/O, except in small entries, whose size that would double. */
static uint64_t padded(uint64_t size, uint64_t payload) {
    return payload < KV_SUM_UNIT ? size : round_up(size, KV_PAGE);
}

/* The word after the table of layers, if the header is long enough to have it. */
static size_t dtypes_index(uint32_t layer_count) {
    return LAYERS + 2 * (size_t)layer_count;
}

uint64_t kv_header_size(uint32_t layer_count, uint64_t payload) {
    return padded(WORD * dtypes_index(layer_count), payload);
}

uint64_t kv_typed_header_size(uint32_t layer_count, uint64_t payload) {
    return padded(WORD * (dtypes_index(layer_count) + 1), payload);
}

/* In version 2 a word for each frame follows: its size in the low half, and the padding before it in the high one. */
static size_t frame_index(uint32_t layer_count, size_t frame) {
    return dtypes_index(layer_count) + 1 + frame;
}

uint64_t kv_framed_header_size(uint32_t layer_count, uint64_t frame_count) {
    return round_up(WORD * frame_index(layer_count, frame_count), KV_PAGE);
}

static bool is_known(uint64_t version) {
    return version == PLAIN || version == FRAMED;
}

/* Seeded by version, so that neither passes for the other. */
static uint64_t checksum_of(const uint8_t *bytes, size_t header_size) {
    const uint8_t *first = bytes + SIZE * WORD;
    const size_t size = header_size - SIZE * WORD;
    return word(bytes, VERSION) == FRAMED ? checksum_seeded(first, size, FRAMED) : checksum(first, size);
}

void kv_header_encode(const kv_header *header, uint8_t *out) {
    memset(out, 0, header->size);
    memcpy(out, magic, WORD);
    set_word(out, VERSION, header->frames.count ? FRAMED : PLAIN);
    set_word(out, SIZE, header->size);
    set_word(out, LAYER_COUNT, header->layer_count);
    set_word(out, NAMESPACE, header->name.ns);
    for (size_t i = 0; i < 2; i++) {
        set_word(out, ID + i, header->name.id[i]);
        set_word(out, PARENT + i, header->parent.id[i]);
    }
    for (size_t i = 0; i < header->layer_count; i++) {
        set_word(out, LAYERS + 2 * i, header->layers[i].size);
        set_word(out, LAYERS + 2 * i + 1, header->layers[i].sum);
    }
    if (header->dtypes) set_word(out, dtypes_index(header->layer_count), header->dtypes);
    const kv_frames *frames = &header->frames;
    for (uint64_t i = 0, end = header->size; i < frames->count; end = frames->stored_at[i] + frames->sizes[i], i++)
        set_word(out, frame_index(header->layer_count, i), (frames->stored_at[i] - end) << 32 | frames->sizes[i]);
    set_word(out, CHECKSUM, checksum_of(out, header->size));
}

size_t kv_header_read_size(const uint8_t *bytes, size_t size) {
    return size < KV_PREAMBLE || word(bytes, SIZE) > MAX_HEADER_SIZE ? size : larger(size, word(bytes, SIZE));
}

static bool checksum_matches(const uint8_t *bytes, size_t size) {
    if (size < KV_PREAMBLE) return false;
    const uint64_t claimed = word(bytes, SIZE);
    return claimed >= KV_PREAMBLE && claimed <= size && word(bytes, CHECKSUM) == checksum_of(bytes, claimed);
}

static bool frames_match_file(const uint8_t *bytes, uint32_t layer_count, uint64_t file_size) {
    uint64_t end = word(bytes, SIZE);
    const size_t first = frame_index(layer_count, 0), limit = smaller(end / WORD, first + KV_MAX_FRAMES);
    size_t index = first;
    for (size_t layer = 0; layer < layer_count; layer++) {
        for (uint64_t left = word(bytes, LAYERS + 2 * layer), decoded; left; left -= decoded, index++) {
            if (index >= limit) return false;
            decoded = smaller(left, LOSSLESS_FRAME_BYTES);
            const uint64_t size = (uint32_t)word(bytes, index), padding = word(bytes, index) >> 32;
            if (!size || size > lossless_codec.bound((uint32_t)decoded) || padding >= STORAGE_MAX_ALIGNMENT)
                return false;
            if ((size | padding | end) % CODEC_ALIGNMENT) return false;
            end += padding + size;
        }
    }
    return index > first && end == file_size;
}

static bool sizes_match_file(const uint8_t *bytes, uint64_t file_size) {
    const uint64_t count = word(bytes, LAYER_COUNT);
    uint64_t end = word(bytes, SIZE);
    if (!count || count > KV_MAX_LAYERS || end < kv_header_size((uint32_t)count, 0)) return false;
    if (word(bytes, VERSION) == FRAMED) return frames_match_file(bytes, (uint32_t)count, file_size);
    for (size_t i = 0; i < count; i++)
        if (!checked_add(end, word(bytes, LAYERS + 2 * i), &end)) return false;
    return end == file_size;
}

/* What a power cut leaves of a file whose bytes had not reached the disk. */
static bool is_blank(const uint8_t *bytes, size_t size) {
    for (size_t i = 0; i < smaller(size, KV_PREAMBLE); i++)
        if (bytes[i]) return false;
    return true;
}

static kv_name name_at(const uint8_t *bytes, size_t index) {
    return (kv_name){word(bytes, NAMESPACE), {word(bytes, index), word(bytes, index + 1)}};
}

kv_validity kv_header_validate(const uint8_t *bytes, size_t size, uint64_t file_size, const kv_name *name) {
    if (is_blank(bytes, size)) return KV_CORRUPT;
    if (memcmp(bytes, magic, smaller(size, WORD)) != 0) return checksum_matches(bytes, size) ? KV_CORRUPT : KV_FOREIGN;
    if (size >= CHECKSUM * WORD && !is_known(word(bytes, VERSION))) return KV_UNKNOWN_VERSION;
    if (!checksum_matches(bytes, size) || !sizes_match_file(bytes, file_size)) return KV_CORRUPT;
    const kv_name found = name_at(bytes, ID);
    return kv_name_equal(&found, name) ? KV_VALID : KV_FOREIGN;
}

bool kv_frames_allocate(kv_frames *self, size_t count) {
    uint64_t *stored_at = calloc(count + 1, sizeof *self->stored_at + sizeof *self->sizes);
    if (stored_at) *self = (kv_frames){count, stored_at, (uint32_t *)(stored_at + count + 1)};
    return stored_at != NULL;
}

static bool decode_frames(const uint8_t *bytes, kv_header *header) {
    kv_frames *frames = &header->frames;
    size_t count = 0;
    for (size_t i = 0; i < header->layer_count; i++) count += kv_frames_in(header->layers[i].size);
    if (!kv_frames_allocate(frames, count)) return false;
    frames->stored_at[0] = header->size;
    for (size_t i = 0; i < count; i++) {
        const uint64_t both = word(bytes, frame_index(header->layer_count, i));
        frames->stored_at[i] += both >> 32;
        frames->sizes[i] = (uint32_t)both;
        frames->stored_at[i + 1] = frames->stored_at[i] + frames->sizes[i];
    }
    return true;
}

void kv_header_release(kv_header *self) {
    free(self->layers);
    free(self->frames.stored_at);
}

bool kv_header_decode(const uint8_t *bytes, kv_header *header) {
    *header = (kv_header){.name = name_at(bytes, ID),
                          .parent = name_at(bytes, PARENT),
                          .layer_count = (uint32_t)word(bytes, LAYER_COUNT),
                          .size = word(bytes, SIZE)};
    if (header->size >= kv_typed_header_size(header->layer_count, 0))
        header->dtypes = word(bytes, dtypes_index(header->layer_count));
    header->layers = calloc(header->layer_count, sizeof *header->layers);
    for (size_t i = 0; header->layers && i < header->layer_count; i++)
        header->layers[i] = (kv_layer){word(bytes, LAYERS + 2 * i), word(bytes, LAYERS + 2 * i + 1)};
    return header->layers && (word(bytes, VERSION) == PLAIN || decode_frames(bytes, header));
}

bool kv_header_is_entry(const uint8_t *bytes, size_t size) {
    return is_blank(bytes, size) || !memcmp(bytes, magic, smaller(size, WORD));
}

kv_name kv_header_parent(const uint8_t *bytes, size_t size) {
    const bool readable = size >= KV_PREAMBLE && !memcmp(bytes, magic, WORD) && is_known(word(bytes, VERSION));
    return readable ? name_at(bytes, PARENT) : (kv_name){0};
}

uint64_t kv_header_layout(const kv_header *header) {
    uint64_t layout = 0;
    for (size_t i = 0; i < header->layer_count; i++)
        layout = checksum_seeded(&header->layers[i].size, sizeof header->layers[i].size, layout);
    return layout;
}

static uint64_t layer_seed(const kv_name *name, uint32_t layer) {
    const uint64_t words[] = {name->ns, name->id[0], name->id[1], layer};
    uint8_t bytes[sizeof words];
    for (size_t i = 0; i < COUNT_OF(words); i++) set_word(bytes, i, words[i]);
    return checksum(bytes, sizeof bytes);
}

uint64_t kv_frame_seed(const kv_name *name) {
    return layer_seed(name, KV_MAX_LAYERS);
}

tl_status kv_frames_open(const kv_header *header, storage_file *stored, uint64_t offset, storage_file **decoded,
                         tl_error *error) {
    const kv_frames *frames = &header->frames;
    uint64_t *decoded_at = calloc(2 * (frames->count + 1), sizeof *decoded_at);
    if (!decoded_at) return OUT_OF_MEMORY(error);
    uint64_t *stored_at = decoded_at + frames->count + 1, *next = decoded_at;
    for (const kv_layer *layer = header->layers; layer < header->layers + header->layer_count; layer++)
        for (uint64_t at = 0; at < layer->size; at += LOSSLESS_FRAME_BYTES, next++)
            next[1] = *next + smaller(layer->size - at, LOSSLESS_FRAME_BYTES);
    for (size_t i = 0; i <= frames->count; i++) stored_at[i] = frames->stored_at[i] - frames->stored_at[0] + offset;
    const frame_table table = {stored,    &lossless_codec, kv_frame_seed(&header->name), frames->count, decoded_at,
                               stored_at, frames->sizes};
    const tl_status status = framed_open(&table, decoded, error);
    free(decoded_at);
    return status;
}

_Static_assert((int)KV_SUM_UNIT <= (int)LARGEST_UNIT, "the engine must not split a checksum unit");

/* One for each layer. Each unit's sum has its own place, so workers need no lock and a retried write counts once. */
struct kv_checksums {
    uint64_t seed;
    uint64_t *sums;
    size_t count;
    uint8_t *copy;
};

static size_t units_in(uint64_t size) {
    return round_up(size, KV_SUM_UNIT) / KV_SUM_UNIT;
}

static tl_status checksum_segment(void *context, uint64_t position, const void *bytes, size_t size, tl_error *error) {
    (void)error;
    const kv_checksums *layer = context;
    for (size_t at = 0; at < size; at += KV_SUM_UNIT) {
        const uint8_t *first = (const uint8_t *)bytes + at;
        const size_t unit = (position + at) / KV_SUM_UNIT, length = smaller(size - at, KV_SUM_UNIT);
        layer->sums[unit] = checksum_seeded(first, length, layer->seed + unit);
        if (layer->copy) memcpy(layer->copy + position + at, first, length);
    }
    return TL_OK;
}

kv_checksums *kv_checksums_attach(const kv_header *header, extent *layers, uint8_t *copy) {
    size_t units = 0;
    for (uint32_t i = 0; i < header->layer_count; i++) units += units_in(header->layers[i].size);
    kv_checksums *self = calloc(1, header->layer_count * sizeof *self + (units + 1) * sizeof *self->sums);
    if (!self) return NULL;

    uint64_t *sums = (uint64_t *)(self + header->layer_count);
    for (uint32_t i = 0; i < header->layer_count; i++) {
        self[i] = (kv_checksums){layer_seed(&header->name, i), sums, units_in(header->layers[i].size), copy};
        sums += self[i].count;
        if (copy) copy += header->layers[i].size;
        layers[i].unit = KV_SUM_UNIT;
        layers[i].inspect = checksum_segment;
        layers[i].inspect_context = &self[i];
    }
    return self;
}

uint64_t kv_checksums_sum(const kv_checksums *self, uint32_t layer) {
    uint64_t sum = 0;
    for (size_t i = 0; i < self[layer].count; i++) sum += self[layer].sums[i];
    return sum;
}
