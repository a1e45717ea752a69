/* Turns the caller's extents into a batch: checked, sorted, split by file, and fenced. */
#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/dtype.h"
#include "engine/frame_writer.h"
#include "engine/frames.h"
#include "engine/region.h"
#include "engine/state.h"
#include "os/system.h"

/* Brings an extent to its simplest form. */
static void simplify(extent *self) {
    if (self->row == self->stride || self->row >= self->size) self->row = 0;
    if (!self->row) self->stride = 0;
    if (self->to == TL_DTYPE_STORED) self->to = self->from;
}

static bool within_file(const extent *self) {
    uint64_t reach = self->size;
    if (self->row &&
        (self->size % self->row || self->stride < self->row ||
         !checked_multiply(self->size / self->row - 1, self->stride, &reach) || !checked_add(reach, self->row, &reach)))
        return false;
    return self->offset <= self->file->size && reach <= self->file->size - self->offset;
}

/* The range that the driver last confirmed. Asking about each of 30,000 tensors would take 12 ms. */
typedef struct checked_range {
    tl_memory start;
    uint64_t bytes;
} checked_range;

static tl_status check_range(const tl_memory *memory, uint64_t bytes, checked_range *known, tl_error *error) {
    const tl_device *device = memory->device;
    if (!memory->base) return FAIL(error, TL_ERROR_ARGUMENT, "some memory on %s is NULL", device->label);
    if (!device->ops->check) return TL_OK;
    const uint64_t lead = (uintptr_t)memory->base + memory->offset - (uintptr_t)known->start.base - known->start.offset;
    if (device == known->start.device && lead < known->bytes && bytes <= known->bytes - lead) return TL_OK;
    uint64_t good = bytes;
    TRY(device->ops->check(memory, &good, error));
    if (good > bytes) *known = (checked_range){*memory, good};
    return TL_OK;
}

static tl_status check_regions(const extent *self, checked_range *known, tl_error *error) {
    if (self->frame.position) return TL_OK; /* it shares them with the frame before */
    uint64_t total = 0;
    for (const region *next = self->regions; next < self->regions + self->region_count; next++) {
        uint64_t bytes, reach;
        if (!region_measure(next, &bytes, &reach) || !checked_add(total, bytes, &total))
            return FAIL(error, TL_ERROR_ARGUMENT, "some scattered memory is empty, or reaches beyond any address");
        const tl_memory memory = {.device = self->memory.device, .base = next->base, .offset = next->offset};
        TRY(check_range(&memory, reach, known, error));
    }
    if (total == (self->frame.size ? self->frame.total : self->size)) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "some scattered memory is not the size of its range of %s", self->file->name);
}

static tl_status check_memory(const tl_transfer *transfer, direction way, const extent *self, checked_range *known,
                              tl_error *error) {
    const tl_memory *memory = &self->memory;
    if (!memory->device) {
        if (way == IO_READ && transfer->options.receive && !self->regions) return TL_OK;
        return FAIL(error, TL_ERROR_ARGUMENT, "some memory names no device%s",
                    way == IO_READ ? ", and the transfer has no `receive` callback" : "");
    }
    if (memory->device->engine != transfer->engine)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s was opened on another engine", memory->device->label);
    if (self->regions) return check_regions(self, known, error);
    return check_range(memory, extent_result_offset(self, self->size), known, error);
}

static tl_status check_extent(const tl_transfer *transfer, direction way, const extent *self, checked_range *known,
                              tl_error *error) {
    if (!within_file(self))
        return FAIL(error, TL_ERROR_ARGUMENT, "a range reaches past the end of %s", self->file->name);
    if ((way == IO_WRITE || self->regions || self->inspect) && extent_reshapes(self))
        return FAIL(error, TL_ERROR_UNSUPPORTED, "only plain ranges can be written, scattered or inspected");
    if (self->inspect && self->unit > LARGEST_UNIT)
        return FAIL(error, TL_ERROR_ARGUMENT, "a range's unit is too large to be inspected");
    if (self->from != self->to && !(dtype_converts(self->from) && dtype_converts(self->to)))
        return FAIL(error, TL_ERROR_UNSUPPORTED, "only F32, F16 and BF16 can be converted");
    return way == IO_DISCARD ? TL_OK : check_memory(transfer, way, self, known, error);
}

/* Files keep the order in which the caller first named them, which is the order in which it wants them. */
static tl_status part_for(batch *self, const extent *next, size_t *capacity, size_t *index, tl_error *error) {
    storage_file *file = next->file, *framed = next->frame.of;
    for (*index = self->part_count; (*index)-- > 0;)
        if (self->parts[*index].file == file && self->parts[*index].framed == framed) return TL_OK;
    if (!ARRAY_RESERVE(self->parts, *capacity, self->part_count + 1)) return OUT_OF_MEMORY(error);
    *index = self->part_count++;
    self->parts[*index] = (part){.batch = self,
                                 .file = storage_retain(file),
                                 .framed = framed ? storage_retain(framed) : NULL,
                                 .writer = next->writer,
                                 .pinned = file->pinned != NULL,
                                 .mappable = self->way == IO_READ && storage_can_map(file)};
    return TL_OK;
}

/* While segments are sorted, `from` holds the number of their part. */
static int by_part_then_offset(const void *left, const void *right) {
    const segment *a = left, *b = right;
    if (a->from != b->from) return a->from < b->from ? -1 : 1;
    return (a->whole->offset > b->whole->offset) - (a->whole->offset < b->whole->offset);
}

static void assign_segments(batch *self, size_t count) {
    size_t in_order = 1;
    while (in_order < count && by_part_then_offset(&self->segments[in_order - 1], &self->segments[in_order]) <= 0)
        in_order++;
    if (in_order < count) qsort(self->segments, count, sizeof *self->segments, by_part_then_offset);

    for (segment *next = self->segments; next < self->segments + count; next++) {
        part *owner = &self->parts[next->from];
        next->from = 0;
        if (!owner->plan.count++) owner->plan.segments = next;
        owner->waiting += next->to;
    }
}

/* Faults, not copying, are most of what filling fresh host memory costs. */
static void prefer_huge_pages(const extent *self) {
    const tl_memory *memory = &self->memory;
    if (memory->device && memory->device->ops->host_memory && !self->regions)
        os_pages_prefer_huge((char *)memory->base + memory->offset, extent_result_offset(self, self->size));
}

static void note_requirements(batch *self, part *owner, const extent *next) {
    const storage_file *file = next->file;
    const tl_device *device = next->memory.device;
    const bool needs_cpu = extent_reshapes(next) || next->inspect;
    owner->pinned &= file->pinned && file->pinned->device == device && !needs_cpu;
    owner->mappable &= zero_copy_is_allowed(self->transfer, device) && !needs_cpu;

    /* Unregistering would wait for the program's work, and zero-copy itself can watch only the default stream. */
    if (next->memory.stream && self->fences.waiting) owner->mappable = false;
    owner->warm = !volume_is_remote(file->kind) && !owner->pinned;
    self->bytes += next->frame.size ? next->frame.size : next->size;
    self->calls_back |= self->way == IO_READ && !next->memory.device;
    self->reshapes |= extent_reshapes(next);
    self->inspects |= next->inspect != NULL;
    self->scatters |= next->regions != NULL;
    self->fills_ram |= next->memory.device && next->memory.device->identity.kind != TL_DEVICE_DISCRETE;
}

static tl_status fill(batch *self, size_t extent_count, tl_error *error) {
    self->segments = calloc(extent_count + 1, sizeof *self->segments);
    if (!self->segments) return OUT_OF_MEMORY(error);

    size_t count = 0, part_capacity = 0;
    checked_range known = {0};
    for (size_t i = 0; i < extent_count; i++) {
        extent *next = &self->extents[i];
        if (!next->size) continue;
        if (self->way == IO_DISCARD) next->memory = (tl_memory){0};
        simplify(next);
        size_t owner;
        TRY(check_extent(self->transfer, self->way, next, &known, error));
        TRY(part_for(self, next, &part_capacity, &owner, error));
        if (!next->unfenced) TRY(fence_set_add(&self->fences, next->memory.device, next->memory.stream, error));
        self->segments[count++] = (segment){next, owner, next->size};
        note_requirements(self, &self->parts[owner], next);
        if (self->way == IO_READ) prefer_huge_pages(next);
    }
    if (self->scatters && self->reshapes)
        return FAIL(error, TL_ERROR_UNSUPPORTED, "a batch with scattered memory can hold plain ranges only");
    assign_segments(self, count);
    self->fenced = self->fences.waiting;
    return TL_OK;
}

tl_status batch_build(tl_transfer *transfer, direction way, extent *extents, size_t count, batch **built,
                      tl_error *error) {
    const tl_status expanded = way == IO_READ    ? frames_expand(transfer->engine, &extents, &count, error)
                               : way == IO_WRITE ? frame_writer_expand(&extents, &count, error)
                                                 : TL_OK;
    batch *self = expanded == TL_OK ? calloc(1, sizeof *self) : NULL;
    if (!self) {
        free(extents);
        return OUT_OF_MEMORY(error);
    }
    *self = (batch){.transfer = transfer, .way = way, .extents = extents};
    const tl_status status = fill(self, count, error);
    if (status == TL_OK)
        *built = self;
    else
        batch_free_all(transfer->engine, self);
    return status;
}

void batch_free_all(tl_engine *engine, batch *first) {
    while (first) {
        batch *self = first;
        first = self->next;
        fence_set_release(&self->fences);
        for (size_t i = 0; i < self->part_count; i++) {
            engine_release_file(engine, self->parts[i].file);
            if (self->parts[i].framed) engine_release_file(engine, self->parts[i].framed);
        }
        free(self->parts);
        free(self->segments);
        free(self->extents);
        free(self);
    }
}
