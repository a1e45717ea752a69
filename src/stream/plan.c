#include "stream/plan.h"

#include <math.h>
#include <string.h>

#include "base/arithmetic.h"

/* One is read, one is filled, and the third keeps PCIe busy between the two. */
enum { USUAL_SLOTS = 3 };

/* Small blocks get more slots, up to this many bytes, since each transfer also waits for a round trip. */
static const uint64_t MAX_QUEUE_BYTES = 512 * MIB;

/* A block this much smaller than a slot stays on the device rather than occupy one. */
enum { TINY_DIVISOR = 16 };

/* How far a resident block may lie from its even place, rather than be evicted for a neighbour. */
enum { MAX_SHIFT = 3 };

/* Left for the first pass's activations: what a video model needs beside its weights. */
static const uint64_t FIRST_RESERVE = 8 * GIB;

plan_needs plan_measure(const plan_item *items, size_t count) {
    plan_needs needs = {0};
    uint64_t scratch[MAX_DEPTH] = {0};
    for (const plan_item *next = items; next < items + count; next++) {
        needs.largest[next->depth] = larger(needs.largest[next->depth], next->bytes);
        scratch[next->depth] = larger(scratch[next->depth], next->scratch);
        needs.deepest = (uint32_t)larger(needs.deepest, next->depth);
    }
    for (size_t depth = 0; depth < MAX_DEPTH; depth++) {
        needs.scratch += scratch[depth];
        needs.min_budget += scratch[depth] + needs.largest[depth];
    }
    return needs;
}

uint64_t plan_max_slot(const plan_needs *needs, uint32_t depth, uint64_t vram) {
    if (depth >= needs->deepest) return UINT64_MAX;
    return needs->largest[depth] + (vram - smaller(vram, needs->min_budget - needs->scratch)) / needs->deepest;
}

static uint64_t sum(const uint64_t *sizes, size_t count) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) total += sizes[i];
    return total;
}

/* The sizes of the largest blocks that do not stay on the device. N such slots hold any N of them at once. */
static plan_slots largest_streamed(const plan_item *items, size_t count) {
    plan_slots top = {0};
    for (const plan_item *next = items; next < items + count; next++) {
        if (next->tier == TL_TIER_DEVICE) continue;
        size_t at = top.count;
        while (at && top.sizes[at - 1] < next->bytes) at--;
        if (at == MAX_SLOTS) continue;
        top.count = smaller(top.count + 1, MAX_SLOTS);
        memmove(&top.sizes[at + 1], &top.sizes[at], (top.count - 1 - at) * sizeof *top.sizes);
        top.sizes[at] = next->bytes;
    }
    return top;
}

/* An embedding that is far larger than the blocks costs no more on the device than the slot that it would need.
 * Returns the bytes that these take. */
static uint64_t keep_outliers(plan_item *items, size_t count, uint64_t spare) {
    const plan_slots top = largest_streamed(items, count);
    if (top.count <= USUAL_SLOTS) return 0;
    const uint64_t usual = top.sizes[top.count / 2];
    uint64_t taken = 0;
    for (size_t i = 0; top.sizes[i] > usual + usual / 2 && i + USUAL_SLOTS < top.count; i++) {
        if (sum(top.sizes, i + 1 + USUAL_SLOTS) > spare) break;
        plan_item *next = items;
        while (next->tier == TL_TIER_DEVICE || next->bytes != top.sizes[i]) next++;
        next->tier = TL_TIER_DEVICE;
        taken += next->bytes;
    }
    return taken;
}

static size_t count_slots(const plan_slots *top, uint64_t spare) {
    size_t count = smaller(top->count, USUAL_SLOTS);
    while (count && sum(top->sizes, count) > spare) count--;
    while (count < top->count && sum(top->sizes, count + 1) <= smaller(spare / 4, MAX_QUEUE_BYTES)) count++;
    return count;
}

/* What it takes of the tier's budget; 0 if it cannot go there. */
static uint64_t cost_in(const plan_item *item, bool rare, tl_tier tier) {
    if (item->tier != TL_TIER_STORAGE || item->rare != rare) return 0;
    return tier == TL_TIER_COMPRESSED || (tier == TL_TIER_RAM && item->packed) ? item->packed_bytes : item->bytes;
}

static void promote(plan_item *item, uint64_t cost, tl_tier tier, uint64_t *spare) {
    item->tier = tier;
    item->packed |= tier == TL_TIER_COMPRESSED;
    *spare -= cost;
}

static void promote_up_to_size(plan_item *items, size_t count, bool rare, uint64_t size, tl_tier tier,
                               uint64_t *spare) {
    for (plan_item *next = items; next < items + count; next++) {
        const uint64_t cost = cost_in(next, rare, tier);
        if (cost && cost <= smaller(size, *spare)) promote(next, cost, tier, spare);
    }
}

/* Takes blocks at even intervals, so that each streamed block's transfer overlaps as much compute as possible. */
static void promote_evenly(plan_item *items, size_t count, bool rare, tl_tier tier, uint64_t *spare) {
    uint64_t left = 0;
    for (const plan_item *next = items; next < items + count; next++) left += cost_in(next, rare, tier);
    if (!left) return;
    const double fraction = (double)*spare / (double)left;
    double credit = 0;
    for (plan_item *next = items; next < items + count; next++) {
        const uint64_t cost = cost_in(next, rare, tier);
        credit += fraction * (double)cost;
        if (!cost || 2 * credit < (double)cost || cost > *spare) continue;
        credit -= (double)cost;
        promote(next, cost, tier, spare);
    }
    promote_up_to_size(items, count, rare, UINT64_MAX, tier, spare);
}

/* The bytes of the blocks that have no tier yet, and the share of them that compressing all would save. */
typedef struct unplaced {
    double bytes, saving;
} unplaced;

static unplaced measure_unplaced(const plan_item *items, size_t count) {
    double bytes = 0, saved = 0;
    for (const plan_item *next = items; next < items + count; next++) {
        if (!cost_in(next, false, TL_TIER_DEVICE)) continue;
        bytes += (double)next->bytes;
        saved += next->packed_bytes ? (double)(next->bytes - next->packed_bytes) : 0;
    }
    return (unplaced){bytes, saved > 0 ? saved / bytes : 0};
}

/* The part of `spare` that should hold compressed blocks, given that the streamed ones are compressed first. Those
 * that are decoded share the slots, so a transfer among many of them overlaps little compute, and counts as exposed. */
static uint64_t room_for_compressed(const plan_item *items, size_t count, uint64_t spare, uint64_t hidden_bytes) {
    const unplaced left = measure_unplaced(items, count);
    const double streamed = left.bytes - (double)spare, hidden = (double)hidden_bytes / (1 - left.saving);
    if (streamed <= hidden || left.saving <= 0) return 0;
    const double decoded = (streamed - hidden) / left.saving;
    const double excess = decoded > (USUAL_SLOTS - 1) * hidden ? streamed : streamed - hidden;
    return (uint64_t)fmin((double)spare, excess * (1 - left.saving) / left.saving);
}

static void pack_streamed(plan_item *items, size_t count, uint64_t hidden_bytes) {
    const unplaced left = measure_unplaced(items, count);
    if (left.bytes <= (double)hidden_bytes || left.saving <= 0) return;
    const double share = (1 - (double)hidden_bytes / left.bytes) / left.saving;
    double credit = 0;
    for (plan_item *next = items; next < items + count; next++) {
        if (!cost_in(next, false, TL_TIER_COMPRESSED)) continue;
        credit += share * (double)next->bytes;
        next->packed = credit > 0;
        if (next->packed) credit -= (double)next->bytes;
    }
}

static bool should_swap(const plan_item *leaving, const plan_item *arriving) {
    return leaving->was_resident && leaving->tier != TL_TIER_DEVICE && !arriving->was_resident &&
           arriving->tier == TL_TIER_DEVICE && leaving->bytes == arriving->bytes && leaving->rare == arriving->rare &&
           (!leaving->packed || arriving->packed_bytes);
}

/* A slightly different budget shifts the even intervals, which would move most resident blocks. */
static void keep_residents(plan_item *items, size_t count) {
    for (size_t shift = 1; shift <= MAX_SHIFT; shift++) {
        for (size_t i = shift; i < count; i++) {
            plan_item *left = &items[i - shift], *right = &items[i];
            if (!should_swap(left, right) && !should_swap(right, left)) continue;
            const plan_item before = *left;
            left->tier = right->tier, left->packed = right->packed;
            right->tier = before.tier, right->packed = before.packed;
        }
    }
}

plan_slots plan_tiers(plan_item *items, size_t count, tl_budget budget, uint64_t hidden_bytes) {
    uint64_t spare = budget.vram - plan_measure(items, count).scratch, total = 0;
    for (size_t i = 0; i < count; i++) total += items[i].bytes;
    for (size_t i = 0; i < count; i++) {
        items[i].tier = total <= spare ? TL_TIER_DEVICE : TL_TIER_STORAGE;
        items[i].packed = false;
    }

    spare -= keep_outliers(items, count, spare);
    plan_slots slots = largest_streamed(items, count);
    const size_t slot_count = count_slots(&slots, spare);
    spare -= sum(slots.sizes, slot_count);
    promote_up_to_size(items, count, false, slots.sizes[0] / TINY_DIVISOR, TL_TIER_DEVICE, &spare);

    const uint64_t for_compressed = room_for_compressed(items, count, spare, hidden_bytes);
    spare -= for_compressed;
    promote_evenly(items, count, false, TL_TIER_DEVICE, &spare);
    spare += for_compressed;
    if (for_compressed) promote_evenly(items, count, false, TL_TIER_COMPRESSED, &spare);
    pack_streamed(items, count, hidden_bytes);
    promote_evenly(items, count, false, TL_TIER_RAM, &budget.ram);
    promote_evenly(items, count, true, TL_TIER_DEVICE, &spare);
    promote_evenly(items, count, true, TL_TIER_RAM, &budget.ram);
    keep_residents(items, count);
    slots = largest_streamed(items, count);
    slots.count = smaller(slots.count, slot_count);
    return slots;
}

static void deduct(uint64_t *budget, uint64_t bytes) {
    *budget -= smaller(*budget, bytes);
}

/* One slot serves decoding. More let a long prompt's transfers overlap its compute, at the caches' expense. */
static size_t count_table_slots(uint64_t size, uint64_t spare) {
    size_t count = spare >= 2 * size ? 2 : 1;
    while (count < MAX_TABLE_SLOTS && count * size <= smaller(spare / 8, MAX_QUEUE_BYTES)) count++;
    return count;
}

plan_slots plan_beside_tables(plan_item *items, size_t count, plan_tables tables, tl_budget *budget,
                              uint64_t hidden_bytes) {
    const plan_needs needs = plan_measure(items, count);
    deduct(&budget->vram, tables.scratch);
    const uint64_t reserved = smaller(tables.slot_bytes, budget->vram - smaller(budget->vram, needs.min_budget));
    budget->vram = larger(budget->vram - reserved, needs.scratch);
    plan_slots slots = plan_tiers(items, count, *budget, hidden_bytes);

    deduct(&budget->vram, needs.scratch + sum(slots.sizes, slots.count));
    for (const plan_item *next = items; next < items + count; next++) {
        if (next->tier == TL_TIER_STORAGE) continue;
        const bool packed = next->packed && next->tier != TL_TIER_DEVICE;
        deduct(next->tier == TL_TIER_RAM ? &budget->ram : &budget->vram, packed ? next->packed_bytes : next->bytes);
    }
    if (!reserved || reserved < tables.slot_bytes) return slots; /* each table then evicts what is in its way */
    slots.table_size = reserved;
    slots.table_count = count_table_slots(reserved, budget->vram);
    deduct(&budget->vram, (slots.table_count - 1) * reserved);
    return slots;
}

static uint64_t margin(uint64_t total) {
    return total / 8;
}

uint64_t plan_default_vram(uint64_t available, uint64_t total, bool measured) {
    const uint64_t reserve =
        measured ? margin(total) : larger(available / 2, smaller(FIRST_RESERVE, available / 3 * 2));
    return available - smaller(reserve, available);
}

/* Pinned pages cannot be swapped, and Windows becomes unstable with much more than this. */
uint64_t plan_default_ram(uint64_t available, uint64_t total) {
    return smaller(available / 2, total / 3);
}

bool plan_is_outdated(uint64_t budget, uint64_t wanted, uint64_t total) {
    return larger(budget, wanted) - smaller(budget, wanted) > margin(total) / 2;
}
