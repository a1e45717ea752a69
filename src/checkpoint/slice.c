#include "checkpoint/slice.h"

#include <inttypes.h>

#include "base/arithmetic.h"

/* Adds the next dimension outwards. One that only carries on what lies within it needs no axis. */
static void add_axis(slice_layout *layout, slice_axis next) {
    slice_axis *inner = layout->axis_count ? &layout->axes[layout->axis_count - 1] : NULL;
    if (!inner && next.stride == layout->run)
        layout->run *= next.count;
    else if (inner && next.stride == inner->count * inner->stride)
        inner->count *= next.count;
    else
        layout->axes[layout->axis_count++] = next;
}

static bool to_bytes(const tl_dtype_info *type, uint64_t *elements) {
    const bool whole = *elements % type->block_elements == 0;
    *elements = *elements / type->block_elements * type->block_bytes;
    return whole;
}

static tl_status count_in_bytes(const tl_tensor *tensor, slice_layout *layout, tl_error *error) {
    const tl_dtype_info *type = tl_dtype_describe(tensor->dtype);
    bool whole = to_bytes(type, &layout->bytes) && to_bytes(type, &layout->offset) && to_bytes(type, &layout->run);
    for (uint32_t i = 0; i < layout->axis_count; i++) whole = whole && to_bytes(type, &layout->axes[i].stride);
    if (whole) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT,
                "the slice of tensor \"%s\" cuts a block: %s keeps %u elements together. Slice at multiples of that.",
                tensor->name, type->name, type->block_elements);
}

tl_status slice_lay_out(const tl_tensor *tensor, const tl_range *slice, slice_layout *layout, tl_error *error) {
    layout->offset = 0;
    layout->axis_count = 0;
    const bool is_one_run = !slice && !tensor->strides;
    layout->bytes = layout->run = is_one_run ? tensor->bytes : 1;
    if (is_one_run) return TL_OK;

    uint64_t packed = 1; /* everything is in elements, until the end */
    for (uint32_t i = tensor->rank; i--; packed *= tensor->shape[i]) {
        const tl_range range = slice ? slice[i] : (tl_range){0, tensor->shape[i], 1};
        const uint64_t stride = tensor->strides ? tensor->strides[i] : packed;
        if (range.stop > tensor->shape[i])
            return FAIL(error, TL_ERROR_ARGUMENT,
                        "the slice of tensor \"%s\" stops at %" PRIu64 " in dimension %u, whose size is %" PRIu64,
                        tensor->name, range.stop, i, tensor->shape[i]);
        const uint64_t step = larger(range.step, 1);
        const uint64_t count = range.start < range.stop ? (range.stop - range.start - 1) / step + 1 : 0;
        layout->bytes *= count;
        layout->offset += range.start * stride;
        if (count > 1) add_axis(layout, (slice_axis){count, step * stride});
    }
    return layout->bytes ? count_in_bytes(tensor, layout, error) : TL_OK;
}
