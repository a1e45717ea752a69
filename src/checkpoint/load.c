/* Turns targets into extents for the engine. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/dtype.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/gather.h"
#include "checkpoint/slice.h"
#include "engine/engine.h"
#include "engine/task.h"

typedef struct extent_list {
    extent *items;
    size_t count, capacity;
    storage_file **gathered; /* NULL, or for each of the checkpoint's files its strided tensors, if any */
} extent_list;

static uint64_t result_bytes(uint64_t stored, tl_dtype from, tl_dtype to) {
    return from == to ? stored : stored / tl_dtype_describe(from)->block_bytes * tl_dtype_describe(to)->block_bytes;
}

static tl_status check_conversion(const tl_tensor *tensor, tl_dtype to, tl_error *error) {
    if (to == tensor->dtype || (dtype_converts(tensor->dtype) && dtype_converts(to))) return TL_OK;
    const tl_dtype_info *wanted = tl_dtype_describe(to);
    if (!wanted)
        return FAIL(error, TL_ERROR_ARGUMENT, "the target for tensor \"%s\" asks for dtype %d, which is none",
                    tensor->name, to);
    return FAIL(
        error, TL_ERROR_ARGUMENT,
        "tensor \"%s\" cannot be converted from %s to %s: only F32, F16 and BF16 convert. Load it as it is stored.",
        tensor->name, tl_dtype_describe(tensor->dtype)->name, wanted->name);
}

static tl_status check_memory(const tl_tensor *tensor, const tl_target *target, tl_error *error) {
    if (target->bytes && target->memory.device && !target->memory.base)
        return FAIL(error, TL_ERROR_ARGUMENT, "the target for tensor \"%s\" names a device and no memory on it",
                    tensor->name);
    if (!target->memory.device && target->memory.base)
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "the target for tensor \"%s\" names memory and no device: open one with tl_device_open",
                    tensor->name);
    return TL_OK;
}

/* An extent covers the innermost axis as strided rows. Each index along the other axes needs its own extent. */
static tl_status add_extents(extent_list *extents, extent first, const slice_layout *layout, tl_error *error) {
    first.size = layout->run;
    if (layout->axis_count) {
        first.size *= layout->axes[0].count;
        first.row = layout->run;
        first.stride = layout->axes[0].stride;
    }
    const uint64_t count = layout->bytes / first.size, result = result_bytes(first.size, first.from, first.to);
    if (!ARRAY_RESERVE(extents->items, extents->capacity, extents->count + count)) return OUT_OF_MEMORY(error);
    for (uint64_t i = 0; i < count; i++) {
        extent *next = &extents->items[extents->count++];
        *next = first;
        next->memory.offset += i * result;
        uint64_t rest = i;
        for (uint32_t axis = 1; axis < layout->axis_count; rest /= layout->axes[axis++].count)
            next->offset += rest % layout->axes[axis].count * layout->axes[axis].stride;
    }
    return TL_OK;
}

static tl_dtype result_type(const tl_tensor *tensor, const tl_target *target) {
    return target->dtype == TL_DTYPE_STORED ? tensor->dtype : target->dtype;
}

static tl_status check_index(const tl_checkpoint *checkpoint, const tl_target *target, tl_error *error) {
    if (target->tensor < checkpoint->info.tensor_count) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "a target names tensor %zu, and the checkpoint has %zu", target->tensor,
                checkpoint->info.tensor_count);
}

static tl_status lay_out(const tl_tensor *tensor, const tl_target *target, slice_layout *layout, tl_error *error) {
    const tl_dtype to = result_type(tensor, target);
    TRY(check_conversion(tensor, to, error));
    TRY(slice_lay_out(tensor, target->slice, layout, error));
    const uint64_t bytes = result_bytes(layout->bytes, tensor->dtype, to);
    if (target->bytes == bytes) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT,
                "the target for tensor \"%s\" has %" PRIu64 " bytes, and the result takes %" PRIu64, tensor->name,
                target->bytes, bytes);
}

tl_status checkpoint_check_target(const tl_checkpoint *checkpoint, const tl_target *target, uint64_t *stored,
                                  tl_error *error) {
    slice_layout layout;
    TRY(check_index(checkpoint, target, error));
    TRY(lay_out(&checkpoint->tensors[target->tensor], target, &layout, error));
    *stored = layout.bytes;
    return TL_OK;
}

/* Turns `whole` into a plain range of a file that gathers the layout. */
static tl_status add_gathered(extent_list *extents, const tl_checkpoint *checkpoint, const tl_tensor *tensor,
                              extent whole, const slice_layout *layout, tl_error *error) {
    if (!extents->gathered && !(extents->gathered = calloc(checkpoint->info.file_count, sizeof *extents->gathered)))
        return OUT_OF_MEMORY(error);
    storage_file **gathered = &extents->gathered[tensor->file];
    if (!*gathered) TRY(gather_open(whole.file, gathered, error));
    TRY(gather_add(*gathered, tensor->offset, layout, &whole.offset, error));
    whole.file = *gathered;
    return add_extents(extents, whole, &(slice_layout){.bytes = layout->bytes, .run = layout->bytes}, error);
}

static tl_status add_target(extent_list *extents, const tl_checkpoint *checkpoint, const tl_tensor *tensor,
                            const tl_target *target, tl_error *error) {
    slice_layout layout;
    TRY(lay_out(tensor, target, &layout, error));
    TRY(check_memory(tensor, target, error));
    if (!layout.bytes) return TL_OK;

    const extent first = {
        .file = checkpoint->files[tensor->file],
        .offset = tensor->offset + layout.offset,
        .unit = tl_dtype_describe(tensor->dtype)->block_bytes,
        .from = tensor->dtype,
        .to = result_type(tensor, target),
        .memory = target->memory.device ? target->memory : (tl_memory){.base = target->context},
    };
    if (tensor->strides && layout.axis_count) return add_gathered(extents, checkpoint, tensor, first, &layout, error);
    return add_extents(extents, first, &layout, error);
}

tl_status tl_load(tl_transfer *transfer, tl_checkpoint *checkpoint, const tl_target *targets, size_t count,
                  tl_error *error) {
    TRY(engine_check(checkpoint->engine, error));
    if (transfer_engine(transfer) != checkpoint->engine)
        return FAIL(error, TL_ERROR_ARGUMENT, "the transfer and the checkpoint belong to different engines");
    extent_list extents = {0};
    tl_status status = ARRAY_RESERVE(extents.items, extents.capacity, count) ? TL_OK : OUT_OF_MEMORY(error);
    for (size_t i = 0; i < count && status == TL_OK; i++) {
        const tl_target *next = &targets[i];
        status = check_index(checkpoint, next, error);
        if (status == TL_OK) status = add_target(&extents, checkpoint, &checkpoint->tensors[next->tensor], next, error);
    }
    if (status == TL_OK)
        status = transfer_add(transfer, IO_READ, extents.items, extents.count, error);
    else
        free(extents.items);
    for (size_t i = 0; extents.gathered && i < checkpoint->info.file_count; i++)
        engine_release_file(checkpoint->engine, extents.gathered[i]);
    free((void *)extents.gathered);
    return status;
}

tl_status checkpoint_load_copy(tl_transfer *transfer, const tl_checkpoint *checkpoint, const tl_target *target,
                               storage_file *copy, tl_error *error) {
    extent_list extents = {0};
    tl_tensor packed = checkpoint->tensors[target->tensor];
    packed.offset = 0;
    packed.strides = NULL;
    const tl_status status = add_target(&extents, checkpoint, &packed, target, error);
    for (size_t i = 0; i < extents.count; i++) extents.items[i].file = copy;
    if (status == TL_OK) return transfer_add(transfer, IO_READ, extents.items, extents.count, error);
    free(extents.items);
    return status;
}
