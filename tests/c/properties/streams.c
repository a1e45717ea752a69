/* Streaming. */
#include "c/properties/model.h"
#include "device/fence_set.h"

enum { MAX_BLOCKS = 12, MAX_BLOCK_TARGETS = 3, MAX_HELD = 2, STEPS = 60 };

/* A table has one tensor, whose first axis is cut into its parts. */
typedef struct plan {
    tl_block blocks[MAX_BLOCKS];
    tl_target targets[MAX_BLOCKS][MAX_BLOCK_TARGETS];
    const model_tensor *tensors[MAX_BLOCKS][MAX_BLOCK_TARGETS];
    size_t count, first;
    bool is_nested; /* its blocks give their depths, so the least budget is known */
    uint64_t largest[MAX_HELD], total;
} plan;

static void add_block(plan *self, const tl_checkpoint *checkpoint, const model *from) {
    const size_t number = self->count++;
    const bool is_table = one_in(2);
    tl_block *block = &self->blocks[number];
    *block = (tl_block){.targets = self->targets[number], .target_count = is_table ? 1 : 1 + below(MAX_BLOCK_TARGETS)};
    block->depth = self->is_nested ? (uint32_t)below(MAX_HELD) : 0;
    uint64_t end = 1;
    for (size_t i = 0; i < block->target_count; i++) {
        const model_tensor *tensor = self->tensors[number][i] = &from->tensors[any_size(from->count - 1)];
        tl_target *target = &self->targets[number][i];
        tl_error error;
        *target = (tl_target){.memory.offset = end - 1 + (one_in(2) ? any_size(5000) : 0), .bytes = tensor->size};
        assert_ok(tl_checkpoint_find(checkpoint, tensor->name, &target->tensor, &error));
        end = target->memory.offset + target->bytes + 1;
        if (!is_table || tensor->rank < 2 || !tensor->size) continue;
        for (block->parts = smaller(tensor->shape[0], 1 + below(64)); tensor->shape[0] % block->parts;) block->parts--;
        block->is_lookup = one_in(4);
    }
    self->largest[block->depth] = larger(self->largest[block->depth], end);
    self->total += end;
}

static tl_budget any_budget(const plan *of) {
    const uint64_t least = larger(of->largest[0] + of->largest[of->is_nested], TL_NO_BYTES + 1);
    return (tl_budget){least + (one_in(4) ? 0 : any_size(of->total)),
                       one_in(3) ? TL_NO_BYTES : 1 + below(2 * of->total)};
}

static void assert_holds(tl_memory memory, uint64_t offset, const uint8_t *expected, uint64_t size) {
    tl_error error;
    uint8_t *found = malloc(size + 1);
    memory.offset += offset;
    assert_ok(tl_memory_read(memory, found, size, &error));
    assert_same_bytes(found, expected, size);
    free(found);
}

/* They ascend. */
static size_t any_parts(const tl_block *table, size_t *parts) {
    size_t count = 0;
    for (size_t i = 0, rarity = 1 + any_size(table->parts); i < table->parts; i++)
        if (one_in(rarity)) parts[count++] = i;
    return count;
}

static void look_up(const trial *on, tl_streamer *streamer, const plan *of, size_t number) {
    size_t parts[64];
    const size_t count = any_parts(&of->blocks[number], parts);
    const model_tensor *tensor = of->tensors[number][0];
    const uint64_t size = tensor->size / of->blocks[number].parts;
    canvas rows = canvas_make(on, count * size);
    for (size_t i = 0; i < count; i++) memcpy(rows.expected + i * size, tensor->bytes + parts[i] * size, size);
    tl_error error;
    assert_ok(tl_streamer_read_parts(streamer, of->first + number, parts, count, rows.memory, NULL, &error));
    assert_ok(device_wait_for_stream(on->device, NULL, &error));
    canvas_check_and_free(&rows);
}

static void disturb(tl_streamer *streamer, const plan *of) {
    tl_error error;
    if (one_in(20) && !of->is_nested) assert_ok(tl_streamer_resize(streamer, any_budget(of), &error));
    if (one_in(20))
        assert_ok(tl_streamer_trim(streamer, (tl_budget){any_size(of->total), any_size(of->total)}, &error));
    if (one_in(8)) assert_ok(tl_streamer_prefetch(streamer, of->first + below(of->count), &error));
}

/* The bytes are checked last, after whatever else happens while the block is held. */
static void use(const trial *on, tl_streamer *streamer, const plan *of, size_t number, unsigned held) {
    const tl_block *block = &of->blocks[number];
    const bool by_parts = block->parts && !one_in(6);
    if (by_parts && (block->is_lookup || one_in(6))) {
        look_up(on, streamer, of, number);
        return;
    }
    size_t parts[64];
    const size_t count = by_parts ? any_parts(block, parts) : 0;
    tl_memory memory;
    tl_error error;
    if (by_parts) {
        assert_ok(tl_streamer_acquire_parts(streamer, of->first + number, parts, count, NULL, NULL, &memory, &error));
    } else {
        assert_ok(tl_streamer_acquire(streamer, of->first + number, TL_FOREVER, &memory, &error));
    }
    const size_t inner = below(of->count);
    if (of->is_nested ? of->blocks[inner].depth > block->depth : held + 1 < MAX_HELD && one_in(6))
        use(on, streamer, of, inner, held + 1);
    disturb(streamer, of);
    assert_ok(device_wait_for_stream(on->device, NULL, &error));
    for (size_t i = 0; i < (by_parts ? count : block->target_count); i++) {
        const size_t target = by_parts ? 0 : i;
        const uint64_t size = block->targets[target].bytes / (by_parts ? block->parts : 1),
                       at = by_parts ? parts[i] * size : 0;
        assert_holds(memory, block->targets[target].memory.offset + at, of->tensors[number][target]->bytes + at, size);
    }
    assert_ok(tl_streamer_release(streamer, of->first + number, NULL, one_in(16), &error));
    if (!held && one_in(16)) assert_ok(tl_streamer_evict(streamer, of->first + below(of->count), &error));
}

void a_held_block_has_its_bytes_whatever_the_order_and_budget(const trial *on) {
    model weights = any_model(one_in(3));
    tl_checkpoint *checkpoint;
    tl_error error;
    model_write(&weights, on->folder);
    assert_ok(tl_checkpoint_open(on->engine, on->folder, NULL, &checkpoint, &error));
    plan blocks = {.is_nested = one_in(2)};
    for (size_t left = 1 + below(MAX_BLOCKS); left--;) add_block(&blocks, checkpoint, &weights);

    const tl_streamer_options options = {.size = sizeof options, .budget = any_budget(&blocks)};
    tl_streamer *streamer;
    assert_ok(tl_streamer_create(on->device, &options, &streamer, &error));
    assert_ok(tl_streamer_add(streamer, "model", checkpoint, blocks.blocks, blocks.count, &blocks.first, &error));
    for (size_t step = 0, next = 0; step < STEPS; step++) {
        if (one_in(20)) assert_ok(tl_streamer_resize(streamer, any_budget(&blocks), &error));
        use(on, streamer, &blocks, next, 0);
        next = one_in(8) ? below(blocks.count) : (next + 1) % blocks.count;
    }
    tl_streamer_destroy(streamer);
    tl_checkpoint_close(checkpoint);
    model_release(&weights);
}
