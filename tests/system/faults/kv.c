/* The KV store: a block comes back right or is reported as failed, and no fault costs a stored block or leaves a
 * draft. */
#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "device/gpu_codec.h"
#include "engine/state.h"
#include "system/faults/inject.h"
#include "system/faults/model.h"

enum { BLOCKS = 2, LAYERS = 2, LAYER_BYTES = 36864, BLOCK_BYTES = LAYERS * LAYER_BYTES, BYTES = BLOCKS * BLOCK_BYTES };
enum { WITH_RAM = 1, ROOM_FOR_ONE_PUT = 2, COMPRESSED = 4, LARGE = 8 };

/* An entry that is large enough for a zero-copy window, in a job that is large enough for one, of mostly absent keys.
 */
enum { LARGE_REPEATS = 20, MAX_KEYS = 7 };

static const tl_kv_key first_keys[BLOCKS] = {{"one", 3}, {"two", 3}}, later_keys[BLOCKS] = {{"six", 3}, {"ten", 3}};

typedef struct session {
    tl_kv *store;
    tl_memory memory;
    tl_kv_part parts[LAYERS];
    tl_kv_block blocks[BLOCKS];
    tl_kv_key keys[BLOCKS];
} session;

/* Turns the first keys' results into a status. */
static tl_status finish_keys(const session *self, tl_kv_job *job, size_t count, tl_error *error) {
    tl_kv_result results[MAX_KEYS];
    intptr_t descriptor;
    tl_status status = tl_kv_job_descriptor(job, &descriptor, error);
    if (status == TL_OK) status = tl_kv_job_wait(job, TL_FOREVER, results, error);
    tl_kv_job_destroy(job);
    TRY(status);
    for (size_t i = 0; i < count; i++) {
        if (results[i] == TL_KV_OK) continue;
        require(results[i] == TL_KV_FAILED || results[i] == TL_KV_FULL, "a key is %s", tl_kv_result_name(results[i]));
        tl_kv_report *stats;
        TRY(tl_kv_stats(self->store, &stats, error));
        error_set(error, TL_ERROR_IO, "%s", stats->last_error);
        tl_free(stats);
        return TL_ERROR_IO;
    }
    return TL_OK;
}

static tl_status finish(const session *self, tl_kv_job *job, tl_error *error) {
    return finish_keys(self, job, BLOCKS, error);
}

static tl_status put(const session *self, tl_error *error) {
    tl_kv_job *job;
    memcpy(view_of(self->memory, BYTES), model_bytes(OLD), BYTES);
    TRY(tl_kv_put(self->store, self->blocks, BLOCKS, NULL, &job, error));
    return finish(self, job, error);
}

static tl_status get(const session *self, tl_error *error) {
    tl_kv_job *job;
    TRY(tl_kv_lookup(self->store, self->keys, BLOCKS, NULL, &job, error));
    TRY(finish(self, job, error));
    memset(view_of(self->memory, BYTES), 0, BYTES);
    TRY(tl_kv_get(self->store, self->blocks, BLOCKS, NULL, &job, error));
    TRY(finish(self, job, error));
    require(memcmp(view_of(self->memory, BYTES), model_bytes(OLD), BYTES) == 0, "wrong bytes");
    return TL_OK;
}

static tl_status put_and_get(const session *self, tl_error *error) {
    TRY(put(self, error));
    return get(self, error);
}

static tl_status with_store(const run *within, const tl_kv_key *keys, tl_status (*work)(const session *, tl_error *),
                            tl_error *error) {
    static const uint64_t pages[BLOCKS] = {0, 1};
    const int variant = within->scenario->variant;
    const tl_kv_options options = {.size = sizeof options,
                                   .folders = &within->folder,
                                   .folder_count = 1,
                                   .name_space = {"model", 5},
                                   .capacity = variant & ROOM_FOR_ONE_PUT ? BYTES + BLOCK_BYTES / 2 : 0,
                                   .min_free = 1,
                                   .ram = variant & WITH_RAM ? MIB : 0};
    session self = {0};
    const uint64_t size = variant & LARGE ? model_offset(TENSORS) * LARGE_REPEATS * MAX_KEYS : BYTES;
    TRY(tl_memory_allocate(within->device, size, &self.memory, error));
    for (uint32_t i = 0; i < LAYERS; i++) {
        self.parts[i] = (tl_kv_part){self.memory, LAYER_BYTES, .page_stride = LAYER_BYTES, .layer = i};
        self.parts[i].dtype = variant & COMPRESSED ? TL_DTYPE_F32 : 0;
        self.parts[i].memory.offset += (uint64_t)i * BLOCKS * LAYER_BYTES;
    }
    for (size_t i = 0; i < BLOCKS; i++) {
        self.keys[i] = keys[i];
        self.blocks[i] = (tl_kv_block){keys[i], self.parts, LAYERS, &pages[i], 1};
    }
    for (codec_direction way = 0; variant & COMPRESSED && way < CODEC_DIRECTIONS; way++)
        (void)gpu_codec_wait_rows(within->device, &lossless_codec, way, INFINITY, NULL);
    tl_status status = tl_kv_open(within->engine, &options, &self.store, error);
    if (status == TL_OK) status = work(&self, error);
    tl_kv_close(self.store);
    tl_memory_free(self.memory);
    return status;
}

static void fill(const run *self) {
    tl_error error;
    require_ok(with_store(self, first_keys, put, &error));
}

static tl_status store_more(const run *self, tl_error *error) {
    return with_store(self, later_keys, put_and_get, error);
}

static tl_status fetch(const run *self, tl_error *error) {
    return with_store(self, first_keys, get, error);
}

static tl_status move_large(const session *self, bool puts, tl_error *error) {
    const uint64_t once = model_offset(TENSORS), size = LARGE_REPEATS * once;
    const tl_kv_part layer = {self->memory, size, .page_stride = size, .dtype = TL_DTYPE_BF16};
    uint64_t pages[MAX_KEYS];
    tl_kv_block blocks[MAX_KEYS];
    for (size_t i = 0; i < MAX_KEYS; i++)
        blocks[i] = (tl_kv_block){{&"abcdefg"[i], 1}, &layer, 1, &pages[i], 1}, pages[i] = i;
    uint8_t *bytes = memset(view_of(self->memory, size), 0, size);
    for (size_t i = 0; puts && i < LARGE_REPEATS; i++) memcpy(bytes + i * once, model_bytes(OLD), once);
    tl_kv_job *job;
    TRY((puts ? tl_kv_put : tl_kv_get)(self->store, blocks, puts ? 1 : MAX_KEYS, NULL, &job, error));
    TRY(finish_keys(self, job, 1, error));
    for (size_t i = 0; i < LARGE_REPEATS; i++)
        require(memcmp(bytes + i * once, model_bytes(OLD), once) == 0, "wrong bytes");
    return TL_OK;
}

static tl_status put_large(const session *self, tl_error *error) {
    return move_large(self, true, error);
}

/* The engine maps nothing if it was slow to look at the GPU. */
static tl_status get_until_mapped(const session *self, tl_error *error) {
    tl_engine *engine = self->memory.device->engine;
    for (int tries = 0; tries < 100; tries++) {
        os_lock(&engine->lock);
        engine->windows.trial = (zero_copy_trial){.staged = {.bytes = 1e9, .seconds = 100}}; /* slow CPU cores */
        os_unlock(&engine->lock);
        TRY(move_large(self, false, error));
        bool mapped;
        TRY(find_zero_copy(engine, &mapped, error));
        if (mapped || inject_struck(NULL)) return TL_OK;
    }
    complain("nothing went by zero-copy");
}

static void fill_page_cache(const run *self) {
    tl_error error;
    glob_t entries;
    require_ok(with_store(self, first_keys, put_large, &error));
    require(glob(path_in(self, "*/*.kv").text, 0, NULL, &entries) == 0, "there is no entry");
    FILE *entry = fopen(*entries.gl_pathv, "rb");
    for (char block[1 << 16]; entry && fread(block, 1, sizeof block, entry) == sizeof block;) continue;
    require(entry && !fclose(entry), "cannot read the entry");
    globfree(&entries);
}

static tl_status fetch_large(const run *self, tl_error *error) {
    return with_store(self, first_keys, get_until_mapped, error);
}

static tl_status survey(const run *self, tl_kv_survey_options options, tl_kv_usage *found, tl_error *error) {
    tl_kv_usage *usage;
    options.size = sizeof options;
    options.folders = &self->folder;
    options.folder_count = 1;
    TRY(tl_kv_survey(self->engine, &options, &usage, error));
    *found = *usage;
    tl_free(usage);
    return TL_OK;
}

static tl_status verify(const run *self, tl_error *error) {
    tl_kv_usage usage;
    TRY(survey(self, (tl_kv_survey_options){.verify = true}, &usage, error));
    require(usage.entries == BLOCKS && !usage.damaged_entries, "a wrong count");
    require(!usage.foreign_entries || inject_struck(NULL), "an entry could not be verified");
    return TL_OK;
}

static tl_status trim(const run *self, tl_error *error) {
    tl_kv_usage usage;
    TRY(survey(self, (tl_kv_survey_options){.trim = true, .capacity = BYTES}, &usage, error));
    require(usage.entries == 1, "a wrong count");
    return TL_OK;
}

static void require_sound(const run *self, tl_status outcome) {
    (void)outcome;
    tl_error error;
    tl_kv_usage usage;
    require_soon(inject_struck("remove") || files_like(self, "*") == files_like(self, "*.kv"), "a draft is left");
    require_ok(survey(self, (tl_kv_survey_options){.verify = true}, &usage, &error));
    require(!usage.damaged_entries && !usage.foreign_entries, "an entry is half written");
}

static void require_all_kept(const run *self, tl_status outcome) {
    (void)outcome;
    require(files_like(self, "*.kv") == (self->scenario->variant & LARGE ? 1 : BLOCKS), "a sound entry was removed");
}

const scenario kv_scenarios[] = {
    {"kv/put-cpu", "cpu", .reaches = "rename", .attempt = store_more, .inspect = require_sound},
    {"kv/put-ram", "cuda:0", NULL, WITH_RAM, .reaches = "rename", .attempt = store_more, .inspect = require_sound},
    {"kv/evict", "cpu", NULL, ROOM_FOR_ONE_PUT, .reaches = "remove", .prepare = fill, .attempt = store_more,
     .inspect = require_sound},
    {"kv/get-gpu", "cuda:0", .reaches = "pread", .prepare = fill, .attempt = fetch, .inspect = require_all_kept},
    {"kv/get-nfs", "cpu", .network_volume = true, .reaches = "pread", .prepare = fill, .attempt = fetch,
     .inspect = require_all_kept},
    {"kv/verify", "cpu", .reaches = "pread", .prepare = fill, .attempt = verify, .inspect = require_all_kept},
    {"kv/put-frames-cpu", "cpu", NULL, COMPRESSED | WITH_RAM, .reaches = "rename", .attempt = store_more,
     .inspect = require_sound},
    {"kv/put-frames-gpu", "cuda:0", NULL, COMPRESSED, .reaches = "rename", .attempt = store_more,
     .inspect = require_sound},
    {"kv/get-frames", "cuda:0", NULL, COMPRESSED | WITH_RAM, .reaches = "pread", .prepare = fill, .attempt = fetch,
     .inspect = require_all_kept},
    {"kv/get-zero-copy", "cuda:0", NULL, COMPRESSED | LARGE, .full = true, .reaches = "madvise",
     .prepare = fill_page_cache, .attempt = fetch_large, .inspect = require_all_kept},
    {"kv/verify-frames", "cpu", NULL, COMPRESSED, .reaches = "pread", .prepare = fill, .attempt = verify,
     .inspect = require_all_kept},
    {"kv/trim", "cpu", .reaches = "remove", .prepare = fill, .attempt = trim},
    {0},
};
