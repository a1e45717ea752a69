/* The KV store. */
#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "device/gpu_codec.h"
#include "system/soak/activities.h"

enum { BLOCKS = 4, LAYERS = 3 };

/* A block's layers take turns, row by row. Its key is where its bytes start in the model. */
typedef struct block_kind {
    uint64_t row, rows, key_count, key_step, first_key;
    tl_dtype dtype;
    bool of_large; /* its bytes are the large matrix's instead */
} block_kind;

/* The second is compressed, in frames that span rows. */
static const block_kind block_kinds[] = {{70001, 1, 100, 1009, 0, 0, false},
                                         {75004, 4, 8, 4036, 4, TL_DTYPE_F32, false}};

static void require_lack_of_room(actor *self) {
    tl_kv_report *report;
    MUST(tl_kv_stats(self->site->store, &report, &self->error));
    REQUIRE(strstr(report->last_error, "out of memory") && is_excused(TL_ERROR_DEVICE_FULL), report->last_error);
    tl_free(report);
}

static void move_blocks(actor *self, const block_kind *kind, size_t count, bool puts) {
    const uint8_t *source = kind->of_large ? self->site->truth->large : self->site->truth->bytes;
    const uint64_t size = LAYERS * kind->rows * kind->row;
    const tl_memory memory = allocate(self, count * size);
    uint64_t keys[BLOCKS], pages[BLOCKS];
    tl_kv_part parts[LAYERS];
    tl_kv_block blocks[BLOCKS];
    for (uint32_t i = 0; i < LAYERS; i++)
        parts[i] =
            (tl_kv_part){after(memory, i * kind->row), kind->row, kind->rows, LAYERS * kind->row, size, i, kind->dtype};
    for (size_t i = 0; i < count; i++) {
        keys[i] = kind->first_key + below(self, (unsigned)kind->key_count) * kind->key_step, pages[i] = i;
        blocks[i] = (tl_kv_block){{&keys[i], sizeof keys[i]}, parts, LAYERS, &pages[i], 1};
        const uint8_t *bytes = source + keys[i];
        if (puts) MUST(tl_memory_write(after(memory, i * size), bytes, size, &self->error));
    }
    tl_kv_job *job;
    tl_kv_result results[BLOCKS];
    MUST((puts ? tl_kv_put : tl_kv_get)(self->site->store, blocks, count, NULL, &job, &self->error));
    if (!below(self, 3) && tl_kv_job_wait(job, below(self, 3000) * 1e-6, NULL, NULL) != TL_OK) tl_kv_job_cancel(job);
    MUST(tl_kv_job_wait(job, TL_FOREVER, results, &self->error));
    tl_kv_job_destroy(job);
    for (size_t i = 0; i < count; i++) {
        const tl_kv_result result = results[i];
        const bool missed = puts ? result == TL_KV_FULL : result == TL_KV_ABSENT || result == TL_KV_VANISHED;
        if (result == TL_KV_FAILED) require_lack_of_room(self);
        REQUIRE(result == TL_KV_OK || result == TL_KV_CANCELLED || result == TL_KV_FAILED || missed,
                tl_kv_result_name(result));
        if (result == TL_KV_OK) require_bytes(self, after(memory, i * size), source + keys[i], size);
    }
    tl_memory_free(memory);
}

void put(actor *self) {
    move_blocks(self, &block_kinds[below(self, COUNT_OF(block_kinds))], BLOCKS, true);
}

void get(actor *self) {
    move_blocks(self, &block_kinds[below(self, COUNT_OF(block_kinds))], BLOCKS, false);
}

static void read_into_page_cache(const char *pattern) {
    glob_t found = {0};
    (void)glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        FILE *entry = fopen(found.gl_pathv[i], "rb");
        REQUIRE(entry, found.gl_pathv[i]);
        for (char block[1 << 16]; fread(block, 1, sizeof block, entry) == sizeof block;) continue;
        fclose(entry);
    }
    globfree(&found);
}

/* A job that is large enough for zero-copy, on an engine of its own, whose statistics then tell. Half of its keys are
 * ever stored. */
void get_large(actor *self) {
    const block_kind stored = {11 * MIB, 1, 2, 4036, 0, TL_DTYPE_BF16, true};
    block_kind wanted = stored;
    wanted.key_count = 4;
    site own = site_open(self->site->truth, tl_device_describe(self->site->device)->as[0], "large-kv", 0);
    actor *inner = &(actor){.site = &own, .seed = below(self, RAND_MAX)};
    (void)gpu_codec_wait_rows(own.device, &lossless_codec, CODEC_DECODE, INFINITY, NULL);
    move_blocks(inner, &stored, 1, true);
    read_into_page_cache(in_folder(own.truth, "large-kv/*/*.kv").text);
    for (int tries = 0; tries < 2 && !has_used_zero_copy(inner); tries++) {
        favour_zero_copy(own.engine);
        move_blocks(inner, &wanted, BLOCKS, false);
    }
    sightings[ZERO_COPY_GET] += has_used_zero_copy(inner);
    site_close(&own);
}
