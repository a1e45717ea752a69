#include "engine/plan.h"

#include <string.h>

#include "base/arithmetic.h"
#include "codec/cast.h"

static bool converts(const extent *self) {
    return self->from != self->to;
}

static uint64_t width(tl_dtype dtype) {
    return tl_dtype_describe(dtype)->block_bytes;
}

bool extent_reshapes(const extent *self) {
    return self->row || converts(self);
}

uint64_t extent_file_offset(const extent *self, uint64_t position) {
    return self->offset + (self->row ? position / self->row * self->stride + position % self->row : position);
}

uint64_t extent_result_offset(const extent *self, uint64_t position) {
    if (self->frame.size) return position ? self->frame.size : 0;
    return converts(self) ? position / width(self->from) * width(self->to) : position;
}

/* How many of its stored bytes lie before a file offset that is not below its own. */
static uint64_t bytes_before(const extent *self, uint64_t offset) {
    const uint64_t reach = offset - self->offset;
    return self->row ? reach / self->stride * self->row + smaller(reach % self->stride, self->row) : reach;
}

/* A plain copy can stop at any byte, which keeps the next chunk aligned. */
static uint64_t unit_of(const extent *self) {
    if (self->frame.size) return self->size;
    return converts(self) ? width(self->from) : self->memory.device && !self->inspect ? 1 : larger(self->unit, 1);
}

static uint64_t first_offset(const segment *self) {
    return extent_file_offset(self->whole, self->from);
}

/* How far a segment can go in a chunk that ends at `limit` and has room for `output` more reshaped bytes. */
static uint64_t reach_of(const segment *next, uint64_t limit, uint64_t gap, uint64_t output) {
    const extent *whole = next->whole;
    uint64_t to = smaller(next->to, bytes_before(whole, limit));
    if (whole->row && whole->stride - whole->row > gap)
        to = smaller(to, round_down(next->from, whole->row) + whole->row);
    if (extent_reshapes(whole)) {
        const uint64_t fits = converts(whole) ? output / width(whole->to) * width(whole->from) : output;
        to = next->from + smaller(to - next->from, fits);
    }
    return to < next->to ? round_down(to, unit_of(whole)) : to;
}

/* Drops the finished segments among the first `touched`, and moves the others back to their places in the order. */
static void restore_order(plan *self, size_t touched) {
    size_t first = touched;
    for (size_t i = touched; i-- > 0;) {
        const segment moved = self->segments[i];
        if (moved.from == moved.to) continue;
        size_t at = --first;
        for (; at + 1 < self->count && first_offset(&self->segments[at + 1]) < first_offset(&moved); at++)
            self->segments[at] = self->segments[at + 1];
        self->segments[at] = moved;
    }
    self->segments += first;
    self->count -= first;
}

chunk plan_take(plan *self, const plan_limits *limits, segment *room) {
    const tl_device *device = self->segments[0].whole->memory.device;
    const uint64_t start = first_offset(&self->segments[0]),
                   limit = round_down(start, limits->alignment) + limits->size;
    chunk taken = {.start = start, .end = start, .contents = {room, 0}};
    uint64_t output = limits->output;

    size_t count = 0;
    for (; count < self->count && count < limits->segments; count++) {
        segment *next = &self->segments[count];
        const extent *whole = next->whole;
        const uint64_t offset = first_offset(next);
        if (offset >= limit || offset > taken.end + limits->gap || whole->memory.device != device) break;
        const uint64_t to = reach_of(next, limit, limits->gap, output);
        if (to <= next->from) break;

        room[count] = (segment){whole, next->from, to};
        taken.end = larger(taken.end, extent_file_offset(whole, to - 1) + 1);
        taken.bytes += to - next->from;
        taken.delivered += whole->frame.size ? whole->frame.size : to - next->from;
        if (extent_reshapes(whole)) output -= extent_result_offset(whole, to - next->from);
        next->from = to;
    }
    taken.contents.count = count;
    restore_order(self, count);
    return taken;
}

void segment_reshape(const segment *self, const uint8_t *first, uint8_t *out) {
    const extent *whole = self->whole;
    const uint64_t in_width = converts(whole) ? width(whole->from) : 1,
                   out_width = converts(whole) ? width(whole->to) : 1;
    uint64_t left = self->to - self->from, size = whole->row ? whole->row - self->from % whole->row : left;
    for (size_t at = 0; left; size = whole->row) {
        size = smaller(size, left);
        if (converts(whole))
            dtype_convert(out, whole->to, first + at, whole->from, size / in_width);
        else
            memcpy(out, first + at, size);
        at += size + whole->stride - whole->row;
        out += size / in_width * out_width;
        left -= size;
    }
}
