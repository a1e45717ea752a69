#include "engine/region.h"

#include "base/arithmetic.h"

static size_t pages_in(const region *self) {
    return self->pages ? self->page_count : 1;
}

static uint64_t bytes_in(const region *self) {
    return self->size * self->rows * pages_in(self);
}

bool region_measure(const region *self, uint64_t *bytes, uint64_t *reach) {
    uint64_t last_page = 0, last_row;
    for (size_t i = 0; self->pages && i < self->page_count; i++) last_page = larger(last_page, self->pages[i]);
    return self->size && self->rows && checked_multiply(self->size, self->rows, bytes) &&
           checked_multiply(*bytes, pages_in(self), bytes) && checked_multiply(last_page, self->page_stride, reach) &&
           checked_multiply(self->rows - 1, self->stride, &last_row) && checked_add(*reach, last_row, reach) &&
           checked_add(*reach, self->size, reach);
}

region_cursor region_seek(const region *first, uint64_t position) {
    while (position >= bytes_in(first)) position -= bytes_in(first++);
    return (region_cursor){first, position};
}

/* From a position to the end of its row, or of its page if the rows are packed. */
static region_run run_at(const region *self, uint64_t position) {
    const uint64_t page_bytes = self->size * self->rows, inside = position % page_bytes;
    const uint64_t page = self->offset + (self->pages ? self->pages[position / page_bytes] * self->page_stride : 0);
    if (self->stride == self->size) return (region_run){self->base, page + inside, page_bytes - inside};
    const uint64_t column = inside % self->size;
    return (region_run){self->base, page + inside / self->size * self->stride + column, self->size - column};
}

region_run region_next(region_cursor *self, uint64_t most) {
    *self = region_seek(self->at, self->position);
    const uint64_t limit = smaller(most, bytes_in(self->at) - self->position);
    region_run run = run_at(self->at, self->position);
    while (run.size < limit) {
        const region_run after = run_at(self->at, self->position + run.size);
        if (after.offset != run.offset + run.size) break;
        run.size += after.size;
    }
    run.size = smaller(run.size, limit);
    self->position += run.size;
    return run;
}

region_run region_next_rows(region_cursor *self, uint64_t most, uint64_t *count, uint64_t *stride) {
    const region_run run = region_next(self, most);
    const region *within = self->at;
    const uint64_t page_bytes = within->size * within->rows, inside = (self->position - run.size) % page_bytes;
    const bool is_row = run.size == within->size && inside % within->size == 0;
    *count = is_row ? smaller(page_bytes - inside, most) / run.size : 1;
    *stride = *count > 1 ? within->stride : 0;
    self->position += (*count - 1) * run.size;
    return run;
}
