/* The plan, the default budgets and the order of use, on the sizes of real models. */
#include "base/arithmetic.h"
#include "stream/order.h"
#include "stream/plan.h"
#include "support/support.h"

enum { MAX_COUNT = 64 };
static const uint64_t WAN_BLOCK = 703000000, LLAMA_BLOCK = 436000000, LLAMA_EMBEDDING = 1051000000;

typedef struct planned {
    plan_item items[MAX_COUNT];
    size_t count;
    plan_slots slots;
    char map[MAX_COUNT + 1];
} planned;

static void add(planned *self, size_t count, uint64_t bytes) {
    while (count--) self->items[self->count++] = (plan_item){.bytes = bytes};
}

/* Whatever the sizes, both budgets hold, and any streamed block fits the first slot. */
static const char *plan(planned *self, uint64_t vram, uint64_t ram) {
    self->slots = plan_tiers(self->items, self->count, (tl_budget){vram, ram}, UINT64_MAX);
    uint64_t bytes[TL_TIER_DEVICE + 1] = {[TL_TIER_DEVICE] = plan_measure(self->items, self->count).scratch};
    for (size_t i = 0; i < self->slots.count; i++) bytes[TL_TIER_DEVICE] += self->slots.sizes[i];
    for (size_t i = 0; i < self->count; i++) {
        const plan_item *item = &self->items[i];
        bytes[item->tier] += item->bytes;
        self->map[i] = ".+#"[item->tier];
        assert_true(item->tier == TL_TIER_DEVICE || (self->slots.count && item->bytes <= self->slots.sizes[0]));
    }
    assert_true(bytes[TL_TIER_DEVICE] <= vram && bytes[TL_TIER_RAM] <= ram);
    return self->map;
}

static void test_streamed_blocks_are_evenly_spaced(void **state) {
    (void)state;
    planned wan = {0};
    add(&wan, 12, WAN_BLOCK);
    assert_string_equal(plan(&wan, 9 * WAN_BLOCK, 0), "#.#.#.#.#.#.");
    assert_string_equal(plan(&wan, 6 * WAN_BLOCK, 3 * WAN_BLOCK), ".#+..#+..#+.");
    assert_int_equal(wan.slots.count, 3);
    assert_string_equal(plan(&wan, 12 * WAN_BLOCK, GIB), "############");
    assert_int_equal(wan.slots.count, 0);
}

static void test_embeddings_do_not_set_the_size_of_every_slot(void **state) {
    (void)state;
    planned llama = {0};
    add(&llama, 1, LLAMA_EMBEDDING);
    add(&llama, 32, LLAMA_BLOCK);
    add(&llama, 1, LLAMA_EMBEDDING);
    plan(&llama, 3 * GIB, 0);
    assert_int_equal(llama.slots.count, 3);
    assert_int_equal(llama.slots.sizes[1], LLAMA_BLOCK);
    const char *map = plan(&llama, 8 * GIB, 0);
    assert_true(map[0] == '#' && map[33] == '#' && llama.slots.sizes[0] == LLAMA_BLOCK);
    plan(&llama, LLAMA_EMBEDDING, 0);
    assert_int_equal(llama.slots.count, 1);
}

static void test_small_blocks_stay_and_rare_ones_get_what_is_left(void **state) {
    (void)state;
    planned model = {0};
    add(&model, 8, WAN_BLOCK);
    add(&model, 2, MIB);
    for (size_t i = 0; i < 4; i++) model.items[i].rare = true;
    assert_string_equal(plan(&model, 7 * WAN_BLOCK + 2 * MIB, WAN_BLOCK), ".+..######");
}

static void test_the_minimum_budget_counts_nesting_and_scratch(void **state) {
    (void)state;
    const plan_item items[] = {{.bytes = 50, .scratch = 7}, {.bytes = 30, .scratch = 9}, {.bytes = 20, .depth = 1}};
    assert_int_equal(plan_measure(items, COUNT_OF(items)).min_budget, 50 + 9 + 20);
}

static void test_any_sizes_keep_within_the_budgets(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        uint8_t *random_bytes = noise(2 * MAX_COUNT + 3, seed);
        planned model = {0};
        for (size_t i = 0; i <= random_bytes[0] % MAX_COUNT; i++)
            add(&model, 1, (1 + (uint64_t)random_bytes[3 + i]) << random_bytes[3 + MAX_COUNT + i] % 24);
        const uint64_t least = plan_measure(model.items, model.count).min_budget;
        plan(&model, least + least * random_bytes[1] / 32, least * random_bytes[2] / 32);
        free(random_bytes);
    }
}

static void test_default_budgets_leave_room(void **state) {
    (void)state;
    assert_int_equal(plan_default_vram(12 * GIB, 12 * GIB, false), 4 * GIB);
    assert_int_equal(plan_default_vram(80 * GIB, 80 * GIB, false), 40 * GIB);
    assert_int_equal(plan_default_vram(6 * GIB, 12 * GIB, true), 4 * GIB + GIB / 2);
    assert_int_equal(plan_default_vram(GIB, 12 * GIB, true), 0);
    assert_int_equal(plan_default_ram(6 * GIB, 32 * GIB), 3 * GIB);
    assert_true(plan_default_ram(32 * GIB, 32 * GIB) < 32 * GIB / 10 * 4);
}

/* Repeats a step, in which each letter is a block, and returns what is expected after its last use. */
static const char *predicted_after(const char *step, unsigned repeats, const char *then) {
    static order history;
    static char expected[8];
    uint64_t used_at[128] = {0};
    memset(&history, 0, sizeof history);
    for (unsigned i = 0; i <= repeats; i++)
        for (const char *next = i < repeats ? step : then; *next; next++)
            used_at[(int)*next] = order_record(&history, (size_t)*next, used_at[(int)*next]);
    for (unsigned i = 0; i < 6; i++) expected[i] = (char)(history.match ? order_predict(&history, i + 1) : '?');
    return expected;
}

static void test_the_prediction_runs_past_a_steps_end_and_tells_two_uses_apart(void **state) {
    (void)state;
    assert_string_equal(predicted_after("abcd", 0, "abc"), "??????");
    assert_string_equal(predicted_after("abcd", 1, "abc"), "dabcda");
    assert_string_equal(predicted_after("eabcen", 2, "e"), "abcene");
    assert_string_equal(predicted_after("eabcen", 2, "eabce"), "neabce");
    assert_string_equal(predicted_after("abcdabd", 3, "ab"), "cdabda");
    assert_string_equal(predicted_after("abcdabd", 3, "abcdab"), "dabcda");
    assert_string_equal(predicted_after("abc", ORDER_HISTORY, "a"), "bcabca");
}

static void test_a_use_older_than_the_history_is_ignored(void **state) {
    (void)state;
    static order history;
    const uint64_t first = order_record(&history, 1, 0);
    for (uint64_t i = 0, last = 0; i < ORDER_HISTORY; i++) last = order_record(&history, 2, last);
    order_record(&history, 1, first);
    assert_int_equal(history.match, 0);
}

static void test_a_slightly_smaller_budget_moves_few_resident_blocks(void **state) {
    (void)state;
    enum { COUNT = 40 };
    for (uint64_t blocks = 8; blocks < COUNT; blocks++) {
        plan_item items[COUNT];
        for (size_t i = 0; i < COUNT; i++) items[i] = (plan_item){.bytes = GIB};
        plan_tiers(items, COUNT, (tl_budget){.vram = blocks * GIB + GIB / 2}, UINT64_MAX);
        for (size_t i = 0; i < COUNT; i++) items[i].was_resident = items[i].tier == TL_TIER_DEVICE;
        plan_tiers(items, COUNT, (tl_budget){.vram = blocks * GIB}, UINT64_MAX);
        size_t evicted = 0;
        for (size_t i = 0; i < COUNT; i++) evicted += items[i].was_resident && items[i].tier != TL_TIER_DEVICE;
        assert_in_range(evicted, 0, 2);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_slightly_smaller_budget_moves_few_resident_blocks),
        cmocka_unit_test(test_streamed_blocks_are_evenly_spaced),
        cmocka_unit_test(test_embeddings_do_not_set_the_size_of_every_slot),
        cmocka_unit_test(test_small_blocks_stay_and_rare_ones_get_what_is_left),
        cmocka_unit_test(test_the_minimum_budget_counts_nesting_and_scratch),
        cmocka_unit_test(test_any_sizes_keep_within_the_budgets),
        cmocka_unit_test(test_default_budgets_leave_room),
        cmocka_unit_test(test_the_prediction_runs_past_a_steps_end_and_tells_two_uses_apart),
        cmocka_unit_test(test_a_use_older_than_the_history_is_ignored),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
