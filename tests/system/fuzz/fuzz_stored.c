/* What Tensorlift itself keeps on a disk: KV entries and their names, the cache's indexes and notes, and the
 * prefetcher's records. A fuzzer seldom finds a checksum, so each input is tried with its own and with the right one.
 */
#include "base/checksum.h"
#include "frames.h"
#include "kv/format.h"
#include "launch/record.h"
#include "os/sharing.h"
#include "storage/cache/cache.h"
#include "storage/cache/metadata.h"
#include "storage/hub/url.h"
#include "world.h"

/* As docs/stored-formats.md has them. */
enum { VERSION_AT = 8, CHECKSUM_AT = 16, SIZE_AT = 24, NAME_AT = 40 };

static uint64_t word_at(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* What framed_open relies on. */
static void check_frames(const kv_header *header, uint64_t file_size) {
    const kv_frames *frames = &header->frames;
    uint64_t count = 0, end = header->size;
    for (size_t i = 0; i < header->layer_count; i++) count += kv_frames_in(header->layers[i].size);
    assert(count == frames->count && frames->stored_at[count] == file_size);
    for (size_t i = 0; i < count; end = frames->stored_at[i] + frames->sizes[i], i++) {
        assert(frames->stored_at[i] - end < STORAGE_MAX_ALIGNMENT && frames->stored_at[i] % CODEC_ALIGNMENT == 0);
        assert(frames->sizes[i] && frames->sizes[i] <= lossless_codec.bound(LOSSLESS_FRAME_BYTES));
    }
    assert(end == file_size);
}

static void check_sound(const uint8_t *bytes, uint64_t file_size, const kv_name *name) {
    kv_header header;
    assert(kv_header_decode(bytes, &header) && header.layer_count && header.size <= file_size);
    if (header.frames.count) check_frames(&header, file_size);
    uint64_t left = header.frames.count ? 0 : file_size - header.size;
    for (size_t i = 0; !header.frames.count && i < header.layer_count; left -= header.layers[i++].size)
        assert(header.layers[i].size <= left);
    const kv_name parent = kv_header_parent(bytes, header.size);
    assert(!left && kv_name_equal(&header.name, name) && kv_name_equal(&header.parent, &parent));

    uint8_t *again = malloc(header.size);
    kv_header_encode(&header, again);
    assert(!memcmp(again + SIZE_AT, bytes + SIZE_AT, kv_header_size(header.layer_count, 0) - SIZE_AT));
    assert(kv_header_validate(again, header.size, file_size, name) == KV_VALID);
    assert(kv_header_validate(again, header.size, file_size + 1, name) == KV_CORRUPT);
    again[kv_header_layout(&header) % header.size] ^= 1;
    assert(kv_header_validate(again, header.size, file_size, name) != KV_VALID);
    free(again);
    kv_header_release(&header);
}

/* A sound version 2 entry's frames, each with its checksum put right. */
static void read_frames(const uint8_t *entry, size_t size) {
    uint8_t *bytes = exact_copy(entry, size);
    kv_header header;
    storage_file *stored, *decoded;
    assert(kv_header_decode(bytes, &header));
    if (header.frames.count) {
        assert(storage_open_memory(bytes, size, &stored, NULL) == TL_OK);
        assert(kv_frames_open(&header, stored, header.frames.stored_at[0], &decoded, NULL) == TL_OK);
        seal_frames(decoded->frames, bytes);
        read_twice(decoded);
        storage_release(decoded);
        storage_release(stored);
    }
    kv_header_release(&header);
    free(bytes);
}

/* For a file that ends with these bytes, and for one as long as they claim, even if that sum wraps around. */
static void judge(const uint8_t *bytes, size_t size) {
    kv_name name = {0};
    uint64_t claimed = size;
    if (size >= KV_PREAMBLE) {
        memcpy(&name, bytes + NAME_AT, sizeof name);
        claimed = word_at(bytes + SIZE_AT);
    }
    for (size_t i = 0, at = KV_PREAMBLE; at + 8 <= size && i < word_at(bytes + SIZE_AT + 8); i++, at += 16)
        claimed += word_at(bytes + at);

    assert(kv_header_read_size(bytes, size) >= size && kv_header_read_size(bytes, size) <= size + 2 * MIB);
    kv_header_parent(bytes, size);
    if (kv_header_validate(bytes, size, size, &name) == KV_VALID) {
        check_sound(bytes, size, &name);
        read_frames(bytes, size);
    }
    if (kv_header_validate(bytes, size, claimed, &name) == KV_VALID) check_sound(bytes, claimed, &name);
}

static void check_entry(const input *given) {
    judge(given->bytes, given->size);
    const uint64_t header_size = given->size >= KV_PREAMBLE ? word_at(given->bytes + SIZE_AT) : 0;
    if (header_size < SIZE_AT || header_size > given->size) return;
    uint8_t *mended = exact_copy(given->bytes, given->size);
    const uint64_t sum =
        checksum_seeded(mended + SIZE_AT, header_size - SIZE_AT, word_at(mended + VERSION_AT) == 2 ? 2 : 0);
    memcpy(mended + CHECKSUM_AT, &sum, sizeof sum);
    judge(mended, given->size);
    free(mended);
}

/* What passes for one of the store's files may be removed, so only its own spelling may. */
static void check_entry_name(const input *given) {
    const char *text = given->words[0];
    kv_name name;
    uint64_t writer;
    if (kv_parse_entry_name(text, &name)) {
        char *path = kv_entry_path("", &name);
        assert(!strcmp(strrchr(path, '/') + 1, text) && kv_name_folder(&name, 3) < 3);
        free(path);
    }
    if (kv_parse_temp_name(text, &writer)) {
        char *path = kv_temp_path("", &(kv_name){0}, writer);
        const char *made = strrchr(path, '/') + 1;
        assert(strlen(made) == strlen(text) && !strncmp(made, text, strcspn(made, "-")));
        free(path);
    }
}

static void count_block(void *context, uint64_t block, uint64_t sum) {
    const input *sums = context;
    assert(sum > SUM_DAMAGED && (block + 1) * sizeof sum <= sums->size);
    assert(sum == word_at(sums->bytes + block * sizeof sum));
}

static void read_index(const uint8_t *bytes, size_t size, const input *sums) {
    world_add_file(CACHE_INDEX_NAME, bytes, size);
    os_file file;
    index_header header;
    assert(!os_file_open(CACHE_INDEX_NAME, &file));
    if (index_header_read(file, &header) == 0) {
        assert(!memcmp(&header, bytes, sizeof header) && strlen(header.source) < sizeof header.source);
        assert(blocks_in(header.size) * CACHE_BLOCK >= header.size);
        index_for_each(file, 0, blocks_in(header.size), count_block, (void *)sums);
    }
    world_clear();
}

/* The input fills the header over and over, and then stands for the blocks' checksums. */
static void check_cache_index(const input *given) {
    read_index(given->bytes, given->size, given);
    if (!given->size) return;
    uint8_t *bytes = malloc(sizeof(index_header) + given->size);
    const size_t summed = offsetof(index_header, sum);
    for (size_t at = 0; at < summed; at += given->size)
        memcpy(bytes + at, given->bytes, smaller(given->size, summed - at));
    memcpy(bytes + summed, &(uint64_t){checksum(bytes, summed)}, sizeof(uint64_t));
    memcpy(bytes + sizeof(index_header), given->bytes, given->size);
    read_index(bytes, sizeof(index_header) + given->size, given);
    free(bytes);
}

#define PINNED "hf://org/repo@0123456789abcdef0123456789abcdef01234567"

static bool read_record(const uint8_t *bytes, size_t size) {
    text_list answer = {0};
    const cache_key key = cache_key_of("list " PINNED);
    world_add_file(key.text, bytes, size);
    const bool found = metadata_read(&(cache_dir){.path = "cache"}, "list", PINNED, &answer);
    world_clear();
    size_t at = sizeof(uint64_t);
    for (size_t i = 0; i < answer.count; at += strlen(answer.items[i++]) + 1)
        assert(found && !memcmp(answer.items[i], bytes + at, strlen(answer.items[i])));
    assert(!found || at >= size);
    text_list_release(&answer);
    return found;
}

static void check_note(const input *given) {
    const cache_key key = cache_key_of("list " PINNED);
    const size_t word = sizeof(uint64_t);
    const bool sound =
        given->size >= word && word_at(given->bytes) == index_sum(&key, 0, given->bytes + word, given->size - word);
    assert(read_record(given->bytes, given->size) == sound);

    const uint64_t sum = index_sum(&key, 0, given->bytes, given->size);
    uint8_t *bytes = memcpy(malloc(sizeof sum + given->size), &sum, sizeof sum);
    memcpy(bytes + sizeof sum, given->bytes, given->size);
    assert(read_record(bytes, sizeof sum + given->size));
    free(bytes);
}

/* What `cache remove` was given, and an entry's name. */
static void check_source(const input *given) {
    const char *source = given->words[0], *name = given->words[1], *commit = hub_pinned_commit(name);
    assert(!commit || (commit[-1] == '@' && strspn(commit, "0123456789abcdef") == strcspn(commit, "/")));
    assert(listing_covers(name, name) == (*name != '\0'));
    if (listing_covers(source, name)) assert(commit || text_starts_with(name, source));
}

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

int __wrap_os_path_ownership(const char *path, os_ownership *ownership) {
    (void)path;
    *ownership = (os_ownership){.ours = true};
    return 0;
}

int __wrap_os_path_stat(const char *path, os_stat *facts) {
    os_file file;
    const int cause = os_file_open(path, &file);
    if (!cause) os_file_stat(file, facts), facts->type = OS_REGULAR;
    return cause;
}

/* Only absolute paths come of a prefetcher's record, each as it is written there. */
static void check_prefetch_record(const input *given) {
    text_list files = {0};
    world_add_file("record", given->bytes, given->size);
    record_read("record", &files);
    world_clear();
    assert(files.count <= MAX_RECORD_FILES && (!files.count || !strcmp(given->words[0], "tensorlift prefetch 1")));
    for (size_t i = 0, at = strlen(given->words[0]) + 1; i < files.count; at += strlen(files.items[i++]) + 1)
        assert(*files.items[i] == '/' && !memcmp(files.items[i], given->bytes + at, strlen(files.items[i]) + 1));
    text_list_release(&files);
}

const fuzz_case fuzz_cases[] = {{'k', check_entry},
                                {'e', check_entry_name},
                                {'i', check_cache_index},
                                {'n', check_note},
                                {'s', check_source},
                                {'r', check_prefetch_record},
                                {0}};
