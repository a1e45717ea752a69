#include "kv/item_io.h"

#include <stdlib.h>

#include "kv/store.h"

static bool has_frames(const kv_item *item) {
    return item->header && item->header->frames.count;
}

/* Whether a get reads frames into the RAM cache, and decodes them from there. */
static bool goes_through_ram(const kv_item *item) {
    return item->state == KV_ITEM_READING && item->ram && has_frames(item);
}

static tl_status open_transfer(tl_kv_job *job, bool from_ram, tl_transfer **opened, tl_error *error) {
    tl_transfer **transfer = from_ram ? &job->ram_transfer : &job->transfer;
    const tl_transfer_options options = {.size = sizeof options,
                                         .io = from_ram ? TL_IO_AUTO : job->store->options.io,
                                         .priority = job->kind == KV_PUT ? TL_PRIORITY_BACKGROUND : TL_PRIORITY_NORMAL,
                                         .total_bytes = job->bytes};
    if (!*transfer) TRY(tl_transfer_create(job->store->engine, &options, transfer, error));
    *opened = *transfer;
    return TL_OK;
}

/* Registering pages holds up the program's kernel launches, so it is only for a get that found its stream idle. */
static bool goes_by_zero_copy(const kv_item *item) {
    const kv_item_io *io = &item->io;
    return io->mappable && io->decoded && !item->job->stream_was_busy &&
           transfer_prefers_zero_copy(io->transfer, io->layers->memory.device);
}

/* A get moves in batches of one chunk, so that the early layers of all its keys can come first. A put gains nothing
 * from that, and a bucket mount and zero-copy need long requests. Frames from RAM go several chunks at a time, to keep
 * PCIe busy while they are decoded. */
static void cut_batches(kv_item *item, const storage_file *file) {
    kv_item_io *io = &item->io;
    const uint32_t layers = item->shape->header.layer_count;
    const bool whole = item->job->kind == KV_PUT || file->kind == VOLUME_OBJECT || goes_by_zero_copy(item);
    const uint64_t chunks = item->state == KV_ITEM_FROM_RAM && file->frames ? 4 : 1;
    const uint64_t limit = whole ? UINT64_MAX : chunks * engine_settings(item->job->store->engine)->chunk_size;
    uint32_t first = 0;
    do { /* an entry has at least one layer */
        const uint32_t end = kv_batch_end(io->layers, layers, first, limit, file->alignment);
        io->batches[io->count++] =
            (kv_batch){.item = item, .first = first, .end = end, .fills_ram = goes_through_ram(item)};
        first = end;
    } while (first < layers);
}

/* Returns where the entry's copy goes, or NULL if the RAM cache has no room. */
static uint8_t *allocate_ram(kv_item *item, uint64_t size) {
    tl_kv *store = item->job->store;
    const storage_file *pinned = store->pinned;
    if (!pinned || !(item->ram = kv_ram_allocate(&store->ram, &item->name, item->shape->layout, size))) return NULL;
    item->ram->dtypes = item->header->dtypes;
    return pinned->memory + item->ram->offset;
}

static uint64_t span_of(const kv_frames *frames) {
    return frames->stored_at[frames->count] - frames->stored_at[0];
}

/* Version 1. The RAM cache is filled in the same pass, while the bytes are in the CPU's cache. */
static tl_status attach_checksums(kv_item *item, tl_error *error) {
    const tl_kv_options *options = &item->job->store->options;
    if (item->job->kind == KV_GET && options->trust_gds && io_is_on_device(options->io)) return TL_OK;
    item->io.checksums = kv_checksums_attach(item->header, item->io.layers, allocate_ram(item, item->shape->bytes));
    return item->io.checksums ? TL_OK : OUT_OF_MEMORY(error);
}

static tl_status attach_writer(kv_item *item, tl_error *error) {
    const kv_frames *frames = &item->header->frames;
    frame_writer *writer = item->io.writer = calloc(1, sizeof *writer);
    if (!writer) return OUT_OF_MEMORY(error);
    writer->codec = &lossless_codec;
    writer->seed = kv_frame_seed(&item->name);
    writer->stored_at = frames->stored_at;
    writer->sizes = frames->sizes;
    writer->copy_size = item->shape->entry_size - item->header->size;
    writer->copy = allocate_ram(item, writer->copy_size);
    for (uint32_t i = 0; i < item->header->layer_count; i++) item->io.layers[i].writer = writer;
    return TL_OK;
}

/* What GPUDirect Storage delivers is not read back to fill the RAM cache. */
static tl_status open_frames(kv_item *item, tl_error *error) {
    const tl_kv *store = item->job->store;
    const kv_header *header = item->header;
    if (io_is_on_device(store->options.io) || !allocate_ram(item, span_of(&header->frames)))
        return kv_frames_open(header, item->file, header->frames.stored_at[0], &item->io.decoded, error);
    return kv_frames_open(header, store->pinned, item->ram->offset, &item->ram->decoded, error);
}

tl_status kv_io_plan(kv_item *item, tl_error *error) {
    const kv_shape *shape = item->shape;
    const kv_ram_block *from_ram = item->state == KV_ITEM_FROM_RAM ? item->ram : NULL;
    kv_item_io *io = &item->io;
    io->regions = malloc(shape->part_count * sizeof *io->regions);
    io->layers = malloc(shape->header.layer_count * sizeof *io->layers);
    io->batches = calloc(shape->header.layer_count, sizeof *io->batches);
    if (!io->regions || !io->layers || !io->batches) return OUT_OF_MEMORY(error);
    TRY(open_transfer(item->job, from_ram, &io->transfer, error));
    if (item->state == KV_ITEM_READING && has_frames(item)) TRY(open_frames(item, error));

    storage_file *decoded = item->ram && item->ram->decoded ? item->ram->decoded : io->decoded;
    storage_file *file = decoded ? decoded : from_ram ? item->job->store->pinned : item->file;
    const uint64_t offset = decoded ? 0 : from_ram ? from_ram->offset : item->header->size;
    kv_shape_extents(shape, item->pages, file, offset, io->regions, io->layers);
    cut_batches(item, goes_through_ram(item) ? item->file : file);
    if (from_ram || decoded) return TL_OK;
    return has_frames(item) ? attach_writer(item, error) : attach_checksums(item, error);
}

/* On any thread. */
static void on_batch_end(void *context, const tl_error *failure) {
    kv_batch *batch = context;
    tl_kv *store = batch->item->job->store;
    os_lock(&store->lock);
    batch->status = failure ? failure->code : TL_OK;
    if (failure && failure->code != TL_ERROR_CANCELLED && failure->code != TL_ERROR_CHANGED &&
        failure->code != TL_ERROR_FORMAT)
        store->stats.last_error = *failure;
    batch->next = store->loop.finished_batches;
    store->loop.finished_batches = batch;
    kv_loop_wake(store);
    os_unlock(&store->lock);
}

/* The batch's frames, from the entry to its block of the RAM cache. */
static extent frames_into_ram(const kv_batch *batch) {
    const kv_item *item = batch->item;
    const tl_kv *store = item->job->store;
    const frame_table *table = item->ram->decoded->frames;
    const extent *first = &item->io.layers[batch->first], *last = &item->io.layers[batch->end - 1];
    const uint64_t end = last->offset + last->size;
    if (end == first->offset) return (extent){.file = item->file};
    const uint64_t from = table->stored_at[frame_holding(table, first->offset)];
    return (extent){.file = item->file,
                    .offset = item->header->frames.stored_at[0] + (from - item->ram->offset),
                    .size = table->stored_at[frame_holding(table, end - 1) + 1] - from,
                    .memory = {.device = store->host, .base = store->pinned->memory, .offset = from},
                    .unfenced = true};
}

static tl_status add_batch(kv_batch *batch, tl_transfer *transfer, tl_error *error) {
    kv_item *item = batch->item;
    tl_kv_job *job = item->job;
    const bool fills = batch->fills_ram;
    const size_t count = fills ? 1 : batch->end - batch->first;
    extent *extents = malloc(count * sizeof *extents);
    if (!extents) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < count; i++) extents[i] = fills ? frames_into_ram(batch) : item->io.layers[batch->first + i];
    const direction way = job->kind == KV_PUT ? IO_WRITE : IO_READ;
    TRY(transfer_add_apart(transfer, way, extents, count, on_batch_end, batch, error));
    item->io.running++;
    job->batches++;
    return TL_OK;
}

tl_status kv_io_add_next_batch(kv_item *item, tl_error *error) {
    return add_batch(&item->io.batches[item->io.added++], item->io.transfer, error);
}

tl_status kv_io_decode_from_ram(kv_batch *batch, tl_error *error) {
    tl_transfer *transfer;
    batch->fills_ram = false;
    TRY(open_transfer(batch->item->job, true, &transfer, error));
    return add_batch(batch, transfer, error);
}

void kv_io_publish_copy(kv_item *item, const kv_header *header) {
    tl_kv *store = item->job->store;
    kv_ram_block *block = item->ram;
    if (header->frames.count) {
        const uint64_t size = span_of(&header->frames);
        if (size > item->io.writer->copy_size) return;
        if (kv_frames_open(header, store->pinned, block->offset, &block->decoded, NULL) != TL_OK) return;
        kv_ram_shrink(&store->ram, block, size);
    }
    kv_ram_publish(&store->ram, block);
}

void kv_io_release(kv_item *item) {
    const tl_kv *store = item->job->store;

    /* Ended batches hold their file until a wait. */
    if (item->io.added && item->job->transfer) (void)tl_transfer_wait(item->job->transfer, 0, NULL);
    if (item->io.added && item->job->ram_transfer) (void)tl_transfer_wait(item->job->ram_transfer, 0, NULL);
    engine_release_file(store->engine, item->io.decoded);
    free(item->io.writer);
    free(item->io.regions);
    free(item->io.layers);
    free(item->io.checksums);
    free(item->io.batches);
    item->io = (kv_item_io){0};
}
