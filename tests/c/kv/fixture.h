/* A store in a scratch folder, and blocks whose bytes follow from their keys. Keys are single letters, and results are
 * spelled by the first letters of their names, but for 'V'anished, 'F'oreign, '#' for full and '!' for failed. */
#ifndef TESTS_KV_FIXTURE_H
#define TESTS_KV_FIXTURE_H

#include "support/support.h"

#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/text.h"
#include "kv/format.h"
#include "os/thread.h"

enum { MAX_KEYS = 64, MAX_LAYERS = 8 };

static tl_error error;
static tl_engine *engine;
static tl_device *device;
static const char *folder;
static size_t layers, layer_size; /* of the blocks from here on */
static tl_dtype element;          /* with TL_DTYPE_BF16, blocks of 64 KiB or more make version 2 entries */

/* As BF16 they have 8 exponents, and so take 11/16 of their size at best. */
static inline uint8_t *block_bytes(size_t size, uint64_t seed) {
    uint8_t *bytes = noise(size, seed);
    for (size_t i = 1; element && i < size; i += 2) bytes[i] = (bytes[i] & 0x83) | 0x3C;
    return bytes;
}

#define EVENTUALLY(condition)                                                                                          \
    for (const double give_up_at = os_now() + 30; !(condition); os_sleep(0.002)) assert_true(os_now() < give_up_at)

static inline void set_up_fixture(const char *device_name, tl_engine_options options) {
    folder = scratch_path("store");
    layers = 2, layer_size = 1000;
    options.size = sizeof options;
    assert_ok(tl_engine_create(&options, &engine, &error));
    assert_ok(tl_device_open(engine, device_name, &device, &error));
}

static inline int on_cpu(void **state) {
    (void)state;
    set_up_fixture("cpu", (tl_engine_options){0});
    return 0;
}

static inline glob_t names_in(const char *root, const char *suffix) {
    char pattern[1024];
    text_print(pattern, sizeof pattern, "%s/*/*%s", root, suffix);
    glob_t names = {0};
    glob(pattern, 0, NULL, &names);
    return names;
}

/* The next test takes over the folder, since some disks are slow to remove one. */
static inline int tear_down_fixture(void **state) {
    (void)state;
    tl_engine_destroy(engine);
    glob_t names = names_in(folder, "");
    for (size_t i = 0; i < names.gl_pathc; i++) remove(names.gl_pathv[i]);
    globfree(&names);
    return 0;
}

static inline tl_status try_to_open(tl_kv_options options, tl_kv **store) {
    options.size = sizeof options;
    if (!options.folders) options.folders = &folder, options.folder_count = 1;
    if (!options.name_space.bytes) options.name_space = (tl_kv_key){"model", 5};
    if (!options.min_free) options.min_free = 1;
    return tl_kv_open(engine, &options, store, &error);
}

static inline tl_kv *open_store(tl_kv_options options) {
    tl_kv *store = NULL;
    assert_ok(try_to_open(options, &store));
    return store;
}

/* The size of a version 1 entry's file, from docs/stored-formats.md. */
static inline uint64_t entry_size(void) {
    return (layers * layer_size < 65536 ? 80 + 16 * layers : 4096) + layers * layer_size;
}

static inline const char *path_of(char key) {
    static char path[1024];
    const sha256_digest space = sha256("model", 5);
    const kv_name name = kv_name_of(&space, (tl_kv_key){&key, 1});
    char *made = kv_entry_path(folder, &name);
    text_print(path, sizeof path, "%s", made);
    free(made);
    return path;
}

static inline bool is_on_disk(char key) {
    return access(path_of(key), F_OK) == 0;
}

static inline void flip_byte(const char *path, long offset) {
    FILE *file = fopen(path, "r+b");
    assert_true(file && !fseek(file, offset, SEEK_SET));
    const int byte = fgetc(file);
    assert_true(byte != EOF && !fseek(file, offset, SEEK_SET) && fputc(byte ^ 0x10, file) != EOF && !fclose(file));
}

typedef struct files {
    size_t count;
    uint64_t bytes;
} files;

static inline files files_in(const char *root, const char *suffix) {
    glob_t names = names_in(root, suffix);
    files found = {0};
    for (size_t i = 0; i < names.gl_pathc; i++) {
        struct stat facts;
        if (stat(names.gl_pathv[i], &facts) == 0)
            found = (files){found.count + 1, found.bytes + (uint64_t)facts.st_size};
    }
    globfree(&names);
    return found;
}

typedef struct work {
    tl_kv_job *job;
    const char *keys;
    size_t block_size;
    tl_memory memory; /* the blocks, one after the other */
    bool gets;
} work;

/* `kind` is 'p'ut, 'g'et or 'l'ookup. */
static inline work start_on(void *stream, tl_kv *store, char kind, const char *keys, tl_kv_job_options options) {
    work self = {.keys = keys, .block_size = layers * layer_size, .gets = kind == 'g'};
    const size_t count = strlen(keys);
    tl_kv_key names[MAX_KEYS];
    tl_kv_block blocks[MAX_KEYS];
    tl_kv_part parts[MAX_LAYERS];
    uint64_t pages[MAX_KEYS];
    if (kind != 'l') assert_ok(tl_memory_allocate(device, count * self.block_size, &self.memory, &error));
    for (uint32_t i = 0; i < layers; i++)
        parts[i] = (tl_kv_part){
            {device, self.memory.base, i * layer_size, stream}, layer_size, 1, 0, self.block_size, i, element};
    uint8_t *bytes = NULL;
    for (size_t i = 0; i < count; i++) {
        pages[i] = i;
        names[i] = (tl_kv_key){&keys[i], 1};
        blocks[i] = (tl_kv_block){names[i], parts, layers, &pages[i], 1};
        if (kind == 'l') continue;
        if (!bytes || kind == 'p') {
            free(bytes);
            bytes = block_bytes(self.block_size, kind == 'p' ? (uint64_t)keys[i] : 0);
        }
        const tl_memory place = {device, self.memory.base, i * self.block_size, NULL};
        assert_ok(tl_memory_write(place, bytes, self.block_size, &error));
    }
    free(bytes);
    options.size = sizeof options;
    assert_ok(kind == 'l' ? tl_kv_lookup(store, names, count, &options, &self.job, &error)
                          : (self.gets ? tl_kv_get : tl_kv_put)(store, blocks, count, &options, &self.job, &error));
    return self;
}

static inline work start(tl_kv *store, char kind, const char *keys) {
    return start_on(NULL, store, kind, keys, (tl_kv_job_options){0});
}

static inline bool holds_its_bytes(const work *self, size_t index, size_t size) {
    uint8_t *wanted = block_bytes(size, (uint64_t)self->keys[index]), *got = noise(size, 0);
    assert_ok(
        tl_memory_read((tl_memory){device, self->memory.base, index * self->block_size, NULL}, got, size, &error));
    const bool same = memcmp(wanted, got, size) == 0;
    free(wanted);
    free(got);
    return same;
}

static inline const char *spell(const tl_kv_result *results, size_t count) {
    static char letters[MAX_KEYS + 1];
    for (size_t i = 0; i < count; i++) letters[i] = "opadFV#b!tcs"[results[i]];
    letters[count] = '\0';
    return letters;
}

/* Waits for it, and checks the bytes of every block that a get has served. */
static inline const char *finish(work self) {
    tl_kv_result results[MAX_KEYS];
    assert_ok(tl_kv_job_wait(self.job, 60, results, &error));
    tl_kv_job_destroy(self.job);
    for (size_t i = 0; self.gets && self.keys[i]; i++)
        assert_true(results[i] != TL_KV_OK || holds_its_bytes(&self, i, self.block_size));
    tl_memory_free(self.memory);
    return spell(results, strlen(self.keys));
}

#define assert_put(store, keys, results) assert_string_equal(finish(start((store), 'p', (keys))), (results))
#define assert_get(store, keys, results) assert_string_equal(finish(start((store), 'g', (keys))), (results))
#define assert_lookup(store, keys, results) assert_string_equal(finish(start((store), 'l', (keys))), (results))

/* It lasts until the next call. */
static inline const tl_kv_report *stats_of(tl_kv *store) {
    static tl_kv_report *stats;
    tl_free(stats);
    assert_ok(tl_kv_stats(store, &stats, &error));
    return stats;
}

#define assert_last_error(store, words) assert_non_null(strstr(stats_of(store)->last_error, (words)))

#endif
