#include "checkpoint/verify_scan.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/crc.h"
#include "os/thread.h"

/* A tensor or a member that is checked. */
typedef struct region_scan {
    uint64_t start, end;
    uint64_t reach; /* the largest `end` so far, by which overlapping ranges can be searched */
    const float_layout *layout;
    _Atomic uint64_t nans, infinities, crc;
} region_scan;

/* A block of which one part has come. A range is longer than any block, so there are two parts. */
typedef struct cut_block {
    size_t tensor;
    uint64_t block;
    uint8_t bytes[MAX_BLOCK_BYTES];
} cut_block;

struct file_scan {
    const header *table;
    region_scan *tensors, *members;
    bool has_crcs;

    os_mutex lock; /* for what follows */
    cut_block *cuts;
    size_t cut_count, cut_capacity;
};

static void set_range(region_scan *all, size_t index, uint64_t start, uint64_t size) {
    all[index].start = start;
    all[index].end = start + size;
    all[index].reach = larger(start + size, index ? all[index - 1].reach : 0);
}

file_scan *file_scan_create(const header *table) {
    file_scan *self = calloc(1, sizeof *self);
    region_scan *all = calloc(table->tensor_count + table->member_count + 1, sizeof *all);
    if (!self || !all) {
        free(self);
        free(all);
        return NULL;
    }
    *self = (file_scan){.table = table, .tensors = all, .members = all + table->tensor_count};
    os_mutex_init(&self->lock);
    for (size_t i = 0; i < table->tensor_count; i++) {
        const tl_tensor *tensor = &table->tensors[i];
        all[i].layout = i && tensors_are_tied(tensor - 1, tensor) ? NULL : float_layout_of(tensor->dtype);
        set_range(all, i, tensor->offset, all[i].layout ? tensor->stored_bytes : 0);
    }
    for (size_t i = 0; i < table->member_count; i++) {
        set_range(self->members, i, table->members[i].offset, table->members[i].size);
        self->has_crcs |= table->members[i].crc32 != 0;
    }
    return self;
}

void file_scan_destroy(file_scan *self) {
    if (!self) return;
    os_mutex_destroy(&self->lock);
    free(self->cuts);
    free(self->tensors);
    free(self);
}

static size_t first_reaching(const region_scan *all, size_t count, uint64_t offset) {
    size_t low = 0;
    for (size_t high = count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (all[middle].reach > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static void count_blocks(file_scan *self, size_t tensor, uint64_t first, const uint8_t *bytes, size_t count) {
    region_scan *own = &self->tensors[tensor];
    const value_counts found = count_non_finite(&self->table->tensors[tensor], own->layout, first, bytes, count);
    own->nans += found.nans;
    own->infinities += found.infinities;
}

static tl_status add_part(file_scan *self, size_t tensor, uint64_t block, size_t at, const uint8_t *bytes, size_t size,
                          tl_error *error) {
    os_lock(&self->lock);
    size_t i = 0;
    while (i < self->cut_count && (self->cuts[i].tensor != tensor || self->cuts[i].block != block)) i++;
    const bool completes = i < self->cut_count;
    const bool has_room = completes || ARRAY_RESERVE(self->cuts, self->cut_capacity, i + 1);
    if (has_room && !completes) self->cuts[self->cut_count++] = (cut_block){.tensor = tensor, .block = block};
    if (has_room) memcpy(self->cuts[i].bytes + at, bytes, size);
    if (completes) {
        count_blocks(self, tensor, block, self->cuts[i].bytes, 1);
        self->cuts[i] = self->cuts[--self->cut_count];
    }
    os_unlock(&self->lock);
    return has_room ? TL_OK : OUT_OF_MEMORY(error);
}

/* `from` counts the tensor's stored bytes. */
static tl_status add_values(file_scan *self, size_t tensor, uint64_t from, const uint8_t *bytes, size_t size,
                            tl_error *error) {
    const size_t block = tl_dtype_describe(self->table->tensors[tensor].dtype)->block_bytes;
    const size_t head = (block - from % block) % block, count = (size - head) / block, tail = (size - head) % block;
    const uint64_t first = (from + head) / block;
    if (head) TRY(add_part(self, tensor, first - 1, block - head, bytes, head, error));
    count_blocks(self, tensor, first, bytes + head, count);
    return tail ? add_part(self, tensor, first + count, 0, bytes + size - tail, tail, error) : TL_OK;
}

tl_status file_scan_add(file_scan *self, uint64_t offset, const uint8_t *bytes, size_t size, tl_error *error) {
    const uint64_t end = offset + size;
    size_t count = self->table->tensor_count;
    for (size_t i = first_reaching(self->tensors, count, offset); i < count && self->tensors[i].start < end; i++) {
        const region_scan *next = &self->tensors[i];
        const uint64_t from = larger(next->start, offset), to = smaller(next->end, end);
        if (from < to) TRY(add_values(self, i, from - next->start, bytes + (from - offset), to - from, error));
    }

    /* A CRC is linear: that of the whole is the sum of its parts', each moved past the bytes that follow it. */
    count = self->has_crcs ? self->table->member_count : 0;
    for (size_t i = first_reaching(self->members, count, offset); i < count && self->members[i].start < end; i++) {
        region_scan *next = &self->members[i];
        const uint64_t from = larger(next->start, offset), to = smaller(next->end, end);
        if (from < to)
            next->crc ^=
                crc_combine(HASH_CRC32, crc_of(HASH_CRC32, bytes + (from - offset), to - from), 0, next->end - to);
    }
    return TL_OK;
}

bool file_scan_has_crcs(const file_scan *self) {
    return self->has_crcs;
}

value_counts file_scan_counts(const file_scan *self, size_t tensor) {
    return (value_counts){self->tensors[tensor].nans, self->tensors[tensor].infinities};
}

bool file_scan_member_matches(const file_scan *self, size_t member) {
    return self->members[member].crc == self->table->members[member].crc32;
}
