#include "loader.h"

#include <stdlib.h>

#include "output.h"
#include "system.h"

/* A small first batch starts the reads at once; later ones are large, since each costs a call to the driver. */
enum { FIRST_BATCH_BYTES = 64 << 20, MAX_BATCH_BYTES = 1 << 30, MAX_BATCH_TENSORS = 1 << 16 };

static const char FIT_ADVICE[] = "Load a part with --only, shrink it with --dtype, or spread it with --place";

tl_status read_dtype(char *text, void *out, tl_error *error) {
    tl_dtype *dtype = out;
    const bool known = tl_dtype_parse(text, dtype, NULL) == TL_OK;
    if (known && (*dtype == TL_DTYPE_F32 || *dtype == TL_DTYPE_F16 || *dtype == TL_DTYPE_BF16)) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "tensors convert to F32, F16 or BF16, not to \"%s\"", text);
}

tl_status source_open(source *self, const char *location, tl_error *error) {
    const tl_checkpoint_options options = {.size = sizeof options, .variant = self->variant, .interrupt = on_stop};
    const double start = now();
    TRY(tl_checkpoint_open(self->engine, location, &options, &self->checkpoint, error));
    self->open_seconds = now() - start;
    self->info = tl_checkpoint_describe(self->checkpoint);
    print_warnings(self->info->warnings, self->info->warning_count);
    return TL_OK;
}

void source_close(source *self) {
    tl_checkpoint_close(self->checkpoint);
    tl_engine_destroy(self->engine);
}

static tl_target target_for(const tl_checkpoint_info *info, size_t index, tl_dtype dtype) {
    const tl_tensor *tensor = info->tensors[index];
    tl_target target = {.tensor = index, .bytes = tensor->bytes};
    if (dtype != TL_DTYPE_STORED && dtype != tensor->dtype && tensor->convertible) {
        const uint64_t elements = tensor->bytes / tl_dtype_describe(tensor->dtype)->block_bytes;
        target.dtype = dtype;
        target.bytes = elements * tl_dtype_describe(dtype)->block_bytes;
    }
    return target;
}

/* What the request says about each tensor. A place is an index into its `places`, or their count for its `device`. */
typedef struct choices {
    bool *selected;
    size_t *place;
    destination **at_place; /* NULL until a tensor goes there */
} choices;

static const char *place_name(const load_request *request, size_t place) {
    return place < request->places.count ? request->places.items[place] : request->device;
}

static tl_status open_destination(loader *self, const char *name, destination **opened, tl_error *error) {
    const double start = now();
    tl_device *device;
    TRY(tl_device_open(self->from->engine, name, &device, error));
    self->device_seconds += now() - start;

    destination *found = self->destinations, *end = found + self->destination_count;
    while (found < end && found->device != device) found++;
    if (found == end) self->destination_count++;
    found->device = device;
    *opened = found;
    return TL_OK;
}

/* A wrong name is an error even if no tensor goes there. */
static tl_status check_unused_places(const load_request *request, const choices *chosen, tl_error *error) {
    for (size_t place = 0; place <= request->places.count; place++) {
        if (chosen->at_place[place] || !place_name(request, place)) continue;
        tl_device_info *info;
        TRY(tl_device_find(place_name(request, place), &info, error));
        tl_free(info);
    }
    return TL_OK;
}

static tl_status choose_targets(loader *self, const load_request *request, const choices *chosen, tl_error *error) {
    const tl_checkpoint *checkpoint = self->from->checkpoint;
    const tl_checkpoint_info *info = self->from->info;
    if (request->only.count)
        TRY(tl_checkpoint_select(checkpoint, request->only.items, request->only.count, chosen->selected, error));
    if (request->prefixes.count)
        TRY(tl_checkpoint_place(checkpoint, request->prefixes.items, request->prefixes.count, chosen->place, error));

    for (size_t i = 0; i < info->tensor_count; i++) {
        if (request->only.count && !chosen->selected[i]) continue;
        destination **to = &chosen->at_place[chosen->place[i]];
        if (!*to) TRY(open_destination(self, place_name(request, chosen->place[i]), to, error));

        tl_target *target = &self->targets[self->count++];
        *target = target_for(info, i, request->dtype);
        target->memory.device = (*to)->device;
        (*to)->bytes += target->bytes;
        self->bytes += target->bytes;
        self->stored_bytes += info->tensors[i]->bytes;
    }
    return check_unused_places(request, chosen, error);
}

static tl_status check_fit(const destination *to, tl_error *error) {
    const tl_device_info *device = tl_device_describe(to->device);
    /* Integrated and software GPUs can use more host RAM than they report, so only an allocation can tell. */
    const bool bounded = device->kind == TL_DEVICE_DISCRETE || device->kind == TL_DEVICE_CPU;
    if (!bounded || !device->memory || to->bytes <= device->memory) return TL_OK;
    return FAIL(error, TL_ERROR_DEVICE_FULL, "the tensors do not fit: they need %s on %s (%s), which has %s. %s.",
                tl_size_format(to->bytes).text, device->as[0], device->name, tl_size_format(device->memory).text,
                FIT_ADVICE);
}

tl_status loader_plan(loader *self, const source *from, const load_request *request, tl_error *error) {
    const size_t tensors = from->info->tensor_count + 1, places = request->places.count + 1;
    const choices chosen = {
        .selected = calloc(tensors, sizeof *chosen.selected),
        .place = calloc(tensors, sizeof *chosen.place),
        .at_place = calloc(places, sizeof *chosen.at_place),
    };
    self->from = from;
    self->targets = calloc(tensors, sizeof *self->targets);
    self->blocks = calloc(tensors, sizeof *self->blocks); /* at most one for each */
    self->destinations = calloc(places, sizeof *self->destinations);

    const bool allocated =
        chosen.selected && chosen.place && chosen.at_place && self->targets && self->blocks && self->destinations;
    tl_status status = allocated ? choose_targets(self, request, &chosen, error) : OUT_OF_MEMORY(error);
    for (size_t i = 0; status == TL_OK && i < self->destination_count; i++)
        status = check_fit(&self->destinations[i], error);
    free(chosen.selected);
    free(chosen.place);
    free(chosen.at_place);
    return status;
}

static tl_status allocate_block(destination *to, uint64_t bytes, tl_memory *block, tl_error *error) {
    const tl_status status = tl_memory_allocate(to->device, bytes, block, error);
    if (status == TL_OK) to->allocated += bytes;
    if (status != TL_ERROR_DEVICE_FULL && status != TL_ERROR_MEMORY) return status;
    return FAIL(error, status,
                "the tensors do not fit: they need %s on %s, and it ran out of memory after %s. %s. (%s)",
                tl_size_format(to->bytes).text, tl_device_describe(to->device)->as[0],
                tl_size_format(to->allocated).text, FIT_ADVICE, error->message);
}

/* Allocates one block for all of a batch's targets on one device. */
static tl_status place_batch(loader *self, destination *to, tl_target *targets, size_t count, tl_error *error) {
    uint64_t bytes = 0;
    bool any = false;
    for (size_t i = 0; i < count; i++) {
        if (targets[i].memory.device != to->device) continue;
        /* As a GPU's own allocator aligns, but without giving 256 bytes to each of a million scalars. */
        const uint64_t alignment = targets[i].bytes < 256 ? 16 : 256;
        targets[i].memory.offset = (bytes + alignment - 1) / alignment * alignment;
        bytes = targets[i].memory.offset + targets[i].bytes;
        any = true;
    }
    if (!any) return TL_OK;

    tl_memory block;
    TRY(allocate_block(to, bytes ? bytes : 1, &block, error));
    self->blocks[self->block_count++] = block;
    for (size_t i = 0; i < count; i++) {
        if (targets[i].memory.device != to->device) continue;
        targets[i].memory.base = block.base;
        targets[i].memory.offset += block.offset;
    }
    return TL_OK;
}

static size_t batch_length(const tl_target *targets, size_t left, uint64_t max_bytes) {
    size_t count = 1;
    for (uint64_t bytes = targets[0].bytes; count < left && count < MAX_BATCH_TENSORS; count++) {
        bytes += targets[count].bytes;
        if (bytes > max_bytes) break;
    }
    return count;
}

/* Each batch is being read while the next one's memory is allocated. */
static tl_status load_batches(loader *self, tl_transfer *transfer, tl_error *error) {
    uint64_t batch_bytes = FIRST_BATCH_BYTES;
    for (size_t first = 0, count; first < self->count; first += count) {
        if (stop_asked()) return FAIL(error, TL_ERROR_CANCELLED, "interrupted");
        count = batch_length(self->targets + first, self->count - first, batch_bytes);
        for (size_t i = 0; i < self->destination_count; i++)
            TRY(place_batch(self, &self->destinations[i], self->targets + first, count, error));
        TRY(tl_load(transfer, self->from->checkpoint, self->targets + first, count, error));
        if (batch_bytes < MAX_BATCH_BYTES) batch_bytes *= 4;
    }
    return wait_with_progress(transfer, "loading", error);
}

void loader_unload(loader *self) {
    while (self->block_count) tl_memory_free(self->blocks[--self->block_count]);
    for (size_t i = 0; i < self->destination_count; i++) self->destinations[i].allocated = 0;
    tl_free(self->stats);
    self->stats = NULL;
}

tl_status loader_run(loader *self, tl_error *error) {
    loader_unload(self);
    const double start = now();
    const tl_transfer_options options = {.size = sizeof options, .total_bytes = self->stored_bytes};
    tl_transfer *transfer;
    TRY(tl_transfer_create(self->from->engine, &options, &transfer, error));

    tl_status status = load_batches(self, transfer, error);
    self->seconds = now() - start;
    if (status == TL_OK) status = tl_transfer_stats(transfer, &self->stats, error);
    tl_transfer_destroy(transfer);
    return status;
}

void loader_release(loader *self) {
    loader_unload(self);
    free(self->targets);
    free(self->blocks);
    free(self->destinations);
}
