/* Tells an unfinished, preallocated download from a sparse copy of a valid file. A hole lies inside a run of zeros. In
 * a valid file that run ends at tensor or row boundaries, whereas a download stops anywhere. */
#include "checkpoint/open_task.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/arithmetic.h"
#include "os/holes.h"

enum {
    BUFFER_BYTES = 8 << 10,
    MIN_ROW_BYTES = 256,        /* shorter innermost dimensions, such as a convolution's kernel, are parts of a row */
    MAX_SAMPLE_BYTES = 1 << 20, /* of the data beside a run */
    ELEMENT_BYTES = 8,          /* of the widest type: a run can reach that far into a number that is not zero */
    DOWNLOAD_UNIT = 1 << 20,    /* downloaders fetch multiples of this */
};

typedef struct scan {
    storage_file *file;
    const header *table;
    cancel_token *cancel;
    tl_error *error;
    uint8_t buffer[BUFFER_BYTES];
} scan;

static tl_status fill(scan *self, uint64_t offset, size_t size) {
    TRY(cancel_token_check(self->cancel, self->error));
    cancel_token_heartbeat(self->cancel);
    return storage_read_bytes(self->file, offset, size, self->buffer, self->cancel, self->error);
}

/* These move `at` across zeros, as far as `limit`. */
static tl_status skip_zeros_backward(scan *self, uint64_t *at, uint64_t limit) {
    for (size_t left = 0; !left && *at > limit;) {
        left = smaller(BUFFER_BYTES, *at - limit);
        TRY(fill(self, *at - left, left));
        while (left && !self->buffer[left - 1]) left--, --*at;
    }
    return TL_OK;
}

static tl_status skip_zeros_forward(scan *self, uint64_t *at, uint64_t limit) {
    for (size_t size = 0, zeros = 0; zeros == size && *at < limit; *at += zeros) {
        size = smaller(BUFFER_BYTES, limit - *at);
        TRY(fill(self, *at, size));
        for (zeros = 0; zeros < size && !self->buffer[zeros];) zeros++;
    }
    return TL_OK;
}

/* Whether a range has `length` zeros in a row. */
static tl_status find_zeros(scan *self, uint64_t start, uint64_t end, uint64_t length, bool *found) {
    for (uint64_t at = start, run = 0; at < end && !*found; at += BUFFER_BYTES) {
        const size_t size = smaller(BUFFER_BYTES, end - at);
        TRY(fill(self, at, size));
        for (size_t i = 0; i < size && !*found; i++) {
            run = self->buffer[i] ? 0 : run + 1;
            *found = run >= length;
        }
    }
    return TL_OK;
}

/* The tensor that has bytes on both sides of an offset, or NULL. */
static const tl_tensor *tensor_around(const header *table, uint64_t offset) {
    size_t low = 0, high = table->tensor_count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (table->tensors[middle].offset < offset)
            low = middle + 1;
        else
            high = middle;
    }
    while (low && !table->tensors[low - 1].bytes) low--;
    const tl_tensor *before = low ? &table->tensors[low - 1] : NULL;
    return before && offset < before->offset + before->stored_bytes ? before : NULL;
}

/* A vector is one row. A strided tensor's rows are its longest step. */
static uint64_t row_bytes(const tl_tensor *tensor) {
    if (tensor->strides) {
        uint64_t step = 1;
        for (uint32_t i = 0; i < tensor->rank; i++)
            if (tensor->shape[i] > 1) step = larger(step, tensor->strides[i]);
        return step * tl_dtype_describe(tensor->dtype)->block_bytes;
    }
    uint64_t row = tensor->stored_bytes;
    for (uint32_t i = 0; i + 1 < tensor->rank; i++) {
        const uint64_t inner = row / tensor->shape[i];
        if (!inner || (row < tensor->stored_bytes && inner < MIN_ROW_BYTES)) break;
        row = inner;
    }
    return row;
}

/* One end of a run of zeros. */
typedef struct edge {
    const tl_tensor *tensor; /* NULL between tensors */
    bool cuts;               /* it lies inside a row */
    bool in_margin;          /* the run takes little of the tensor, all in its first or last row */
} edge;

/* Masks, identity matrices and pruned weights have zeros in parts of rows. Then the data nearby has such zeros too. */
static tl_status find_similar_zeros(scan *self, os_hole run, const tl_tensor *tensor, uint64_t length, bool *found) {
    const uint64_t row = row_bytes(tensor), end = tensor->offset + tensor->stored_bytes;
    const uint64_t reach =
        row == tensor->stored_bytes ? BUFFER_BYTES : clamped(2 * row, BUFFER_BYTES, MAX_SAMPLE_BYTES);
    const uint64_t similar = smaller(length - ELEMENT_BYTES + 1, reach) / 2;
    *found = false;
    TRY(find_zeros(self, larger(run.start - smaller(run.start, reach), tensor->offset), run.start, similar, found));
    return find_zeros(self, run.end, smaller(run.end + reach, end), similar, found);
}

static tl_status examine_edge(scan *self, os_hole run, bool is_start, edge *out) {
    const uint64_t at = is_start ? run.start : run.end;
    const tl_tensor *tensor = tensor_around(self->table, at);
    *out = (edge){.tensor = tensor};
    if (!tensor) return TL_OK;
    const uint64_t row = row_bytes(tensor), inside = at - tensor->offset;
    const uint64_t in_row = smaller(is_start ? round_up(inside, row) - inside : inside % row, run.end - run.start);
    if (in_row <= ELEMENT_BYTES) return TL_OK;
    bool is_pattern;
    TRY(find_similar_zeros(self, run, tensor, in_row, &is_pattern));
    out->cuts = !is_pattern;
    out->in_margin =
        in_row == (is_start ? tensor->stored_bytes - inside : inside) && in_row <= tensor->stored_bytes / 4;
    return TL_OK;
}

/* The tensor that the run cuts through, or NULL. */
static tl_status find_cut_tensor(scan *self, os_hole run, const tl_tensor **cut) {
    edge first, last;
    TRY(examine_edge(self, run, true, &first));
    TRY(examine_edge(self, run, false, &last));
    const bool ends_the_file = run.end == self->file->size;

    /* A padded vocabulary's bias ends in zeros, and a table of sines starts with some. A download would hardly stop
     * in such a margin and also resume just where a row starts. */
    const bool is_margin = first.cuts != last.cuts && (first.cuts ? first : last).in_margin && !ends_the_file;

    /* With aligned tensors, a missing download unit can also end at row boundaries. */
    const bool is_download_unit = (run.start + ELEMENT_BYTES) % DOWNLOAD_UNIT <= ELEMENT_BYTES &&
                                  (ends_the_file || run.end % DOWNLOAD_UNIT <= ELEMENT_BYTES);
    *cut = NULL;
    if (is_download_unit) *cut = first.tensor ? first.tensor : last.tensor;
    if ((first.cuts || last.cuts) && !is_margin) *cut = first.cuts ? first.tensor : last.tensor;
    return TL_OK;
}

static tl_status check_runs(scan *self, const os_hole_list *holes) {
    const uint64_t size = self->file->size;
    for (size_t next = 0; next < holes->count;) {
        os_hole run = holes->items[next];
        TRY(skip_zeros_backward(self, &run.start, 0));
        do {
            run.end = holes->items[next++].end;
            TRY(skip_zeros_forward(self, &run.end, next < holes->count ? holes->items[next].start : size));
        } while (next < holes->count && run.end == holes->items[next].start);

        const tl_tensor *cut;
        TRY(find_cut_tensor(self, run, &cut));
        if (cut)
            return FAIL(self->error, TL_ERROR_FORMAT,
                        "%s is an unfinished download: a hole of %s at byte %" PRIu64
                        " cuts through tensor \"%s\". Let "
                        "the download finish, or download it again. If the zeros belong there, fill the holes with "
                        "`cp --sparse=never --reflink=never`.",
                        self->file->name, tl_size_format(run.end - run.start).text, run.start, cut->name);
    }
    return TL_OK;
}

tl_status holes_check(storage_file *file, const header *table, cancel_token *cancel, tl_error *error) {
    os_hole_list holes = {0};
    tl_status status = storage_holes(file, &holes, error);
    if (status == TL_OK && holes.count)
        status = check_runs(&(scan){.file = file, .table = table, .cancel = cancel, .error = error}, &holes);
    free(holes.items);
    return status;
}
