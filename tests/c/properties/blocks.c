/* The KV store. */
#include <math.h>

#include "c/properties/trial.h"
#include "device/gpu_codec.h"

enum { MAX_BLOCKS = 3, MAX_LAYERS = 4, MAX_PAGES = 4, MAX_PARTS = 3 * MAX_LAYERS, POOL = MAX_BLOCKS * MAX_PAGES };
enum { ANY_PAGES_DIVIDE = 12 };

typedef struct contents {
    uint64_t layers[MAX_LAYERS], block_size;
    uint32_t layer_count;
    size_t block_count;
    uint8_t *bytes; /* block by block, and layer by layer */
    tl_dtype dtype;
} contents;

/* Blocks that share their parts and differ in their pages, as in a paged cache. */
typedef struct scatter {
    tl_kv_part parts[MAX_PARTS];
    tl_kv_block blocks[MAX_BLOCKS];
    uint64_t pages[POOL];
    size_t part_count;
    canvas room;
} scatter;

/* Returns the room that it takes. Either its rows lie within its pages, or its pages within its rows. */
static uint64_t choose_steps(tl_kv_part *part, uint64_t bytes, uint64_t pool) {
    for (part->rows = larger(any_size(smaller(bytes, 512)), 1); bytes % part->rows;) part->rows--;
    part->size = bytes / part->rows;
    const uint64_t inner = part->size + (one_in(2) ? any_size(64) : 0), gap = one_in(2) ? any_size(64) : 0;
    const bool rows_inside = one_in(2);
    part->stride = rows_inside ? inner : inner * pool + gap;
    part->page_stride = rows_inside ? inner * part->rows + gap : inner;
    return (part->rows - 1) * part->stride + (pool - 1) * part->page_stride + part->size;
}

static void scatter_make(scatter *self, const trial *on, const contents *of) {
    const uint64_t page_count = 1 + below(MAX_PAGES), pool = of->block_count * page_count;
    uint64_t end = 0;
    for (uint32_t layer = 0; layer < of->layer_count; layer++)
        for (uint64_t left = of->layers[layer] / page_count, parts = 1 + below(3), bytes; parts-- && left;
             left -= bytes) {
            bytes = parts ? 1 + below(left) : left;
            tl_kv_part *part = &self->parts[self->part_count++];
            *part = (tl_kv_part){.memory.offset = end + any_size(64), .layer = layer, .dtype = of->dtype};
            end = part->memory.offset + choose_steps(part, bytes, pool);
        }
    self->room = canvas_make(on, end);
    for (size_t i = 0; i < self->part_count; i++)
        self->parts[i].memory = canvas_at(&self->room, self->parts[i].memory.offset);
    shuffle(self->pages, pool);
    for (size_t i = 0; i < of->block_count; i++)
        self->blocks[i] =
            (tl_kv_block){{&"abc"[i], 1}, self->parts, self->part_count, self->pages + i * page_count, page_count};
}

/* Puts the bytes where kv.h says that they belong. */
static void scatter_expect(const scatter *self, const contents *of) {
    const uint8_t *next = of->bytes;
    for (const tl_kv_block *block = self->blocks; block < self->blocks + of->block_count; block++)
        for (const tl_kv_part *part = block->parts; part < block->parts + block->part_count; part++)
            for (uint64_t row = 0; row < block->page_count * part->rows; row++, next += part->size) {
                const uint64_t at =
                    block->pages[row / part->rows] * part->page_stride + row % part->rows * part->stride;
                memcpy(self->room.expected + part->memory.offset + at, next, part->size);
            }
}

static void move_blocks(const trial *on, tl_kv *store, const contents *of, bool putting) {
    scatter layout = {0};
    scatter_make(&layout, on, of);
    scatter_expect(&layout, of);
    tl_kv_job *job;
    tl_kv_result results[MAX_BLOCKS];
    tl_error error;
    if (putting) assert_ok(tl_memory_write(layout.room.memory, layout.room.expected, layout.room.size, &error));
    assert_ok((putting ? tl_kv_put : tl_kv_get)(store, layout.blocks, of->block_count, NULL, &job, &error));
    assert_ok(tl_kv_job_wait(job, TL_FOREVER, results, &error));
    for (size_t i = 0; i < of->block_count; i++) assert_string_equal(tl_kv_result_name(results[i]), "ok");
    tl_kv_job_destroy(job);
    canvas_check_and_free(&layout.room);
}

static tl_kv *open_any_way(const trial *on) {
    tl_kv_options options = {.size = sizeof options, .folders = &on->folder, .folder_count = 1, .min_free = 1};
    options.name_space = (tl_kv_key){"model", 5};
    options.device = on->device;
    options.io = any_mode(on);
    options.ram = one_in(3) ? below(6 * MIB) : 0;
    tl_kv *store;
    tl_error error;
    assert_ok(tl_kv_open(on->engine, &options, &store, &error));
    return store;
}

void get_gives_what_was_put_however_either_is_scattered(const trial *on) {
    contents state = {.layer_count = 1 + (uint32_t)below(MAX_LAYERS)};
    state.block_count = 1 + below(MAX_BLOCKS);
    for (uint32_t i = 0; i < state.layer_count; state.block_size += state.layers[i++]) {
        const uint64_t size = one_in(4) ? below(3 * MIB / 2) : any_size(256 * KIB);
        state.layers[i] = round_up(size + 1, one_in(3) ? 3 * 4096 : ANY_PAGES_DIVIDE);
    }
    state.bytes = noise(state.block_count * state.block_size, below(UINT32_MAX));
    /* GPUDirect Storage cannot read frames on a GPU that fails to run the kernels. */
    const bool is_cuda = on->device->ops == &cuda_ops;
    const bool stuck = is_cuda && gpu_codec_wait_rows(on->device, &lossless_codec, CODEC_DECODE, INFINITY, NULL);
    if (is_cuda && one_in(2)) (void)gpu_codec_wait_rows(on->device, &lossless_codec, CODEC_ENCODE, INFINITY, NULL);
    state.dtype = stuck || one_in(3) ? 0 : one_in(2) ? TL_DTYPE_BF16 : one_in(2) ? TL_DTYPE_F32 : TL_DTYPE_F8_E4M3;
    for (uint64_t i = 1, compressible = below(2 * state.block_size); i < smaller(compressible, state.block_size);
         i += 2)
        state.bytes[i] &= 0x83;

    tl_kv *store = open_any_way(on);
    move_blocks(on, store, &state, true);
    move_blocks(on, store, &state, false);
    tl_kv_close(store);
    store = open_any_way(on);
    move_blocks(on, store, &state, false);
    tl_kv_close(store);
    free(state.bytes);
}
