/* Device memory for callers with no allocator, and copies between it and the host. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/arithmetic.h"
#include "device/device.h"
#include "engine/engine.h"
#include "storage/mapped.h"
#include "storage/memory.h"

static const uint64_t DIGEST_STEP = 32 * MIB;

static tl_status check_device(const tl_device *device, tl_error *error) {
    return device ? engine_check(device->engine, error) : FAIL(error, TL_ERROR_ARGUMENT, "the memory names no device");
}

tl_status tl_memory_allocate(tl_device *device, uint64_t bytes, tl_memory *memory, tl_error *error) {
    TRY(check_device(device, error));
    *memory = (tl_memory){.device = device};
    return device->ops->allocate(device, larger(bytes, 1), &memory->base, error);
}

void tl_memory_free(tl_memory memory) {
    if (memory.base && check_device(memory.device, NULL) == TL_OK)
        memory.device->ops->release(memory.device, memory.base);
}

static tl_status move_whole(storage_file *file, direction way, tl_memory memory, tl_error *error) {
    const tl_transfer_options options = {.size = sizeof options, .io = TL_IO_AUTO};
    tl_transfer *transfer;
    TRY(tl_transfer_create(memory.device->engine, &options, &transfer, error));
    transfer_hide(transfer);
    extent *whole = malloc(sizeof *whole);
    if (whole) *whole = (extent){.file = file, .size = file->size, .memory = memory};
    tl_status status = whole ? transfer_add(transfer, way, whole, 1, error) : OUT_OF_MEMORY(error);
    if (status == TL_OK) status = transfer_finish(transfer, NULL, error);
    tl_transfer_destroy(transfer);
    return status;
}

static tl_status move_host(void *host, uint64_t bytes, direction way, tl_memory memory, tl_error *error) {
    storage_file *file;
    TRY(check_device(memory.device, error));
    TRY(storage_open_memory(host, bytes, &file, error));
    const tl_status status = move_whole(file, way, memory, error);
    storage_release(file);
    return status;
}

tl_status tl_memory_write(tl_memory memory, const void *host, uint64_t bytes, tl_error *error) {
    return move_host((void *)host, bytes, IO_READ, memory, error);
}

tl_status tl_memory_read(tl_memory memory, void *host, uint64_t bytes, tl_error *error) {
    return move_host(host, bytes, IO_WRITE, memory, error);
}

static tl_status check_copies(const tl_copy *copies, size_t count, tl_error *error) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        const tl_copy *copy = &copies[i];
        if (!copy->bytes) continue;
        if (!copy->host) return FAIL(error, TL_ERROR_ARGUMENT, "copy %zu has no host memory", i);
        if (!copy->memory.device)
            return FAIL(error, TL_ERROR_ARGUMENT, "copy %zu names no device: open one with tl_device_open", i);
        if (copy->bytes > UINTPTR_MAX - (uintptr_t)copy->host || !checked_add(total, copy->bytes, &total))
            return FAIL(error, TL_ERROR_ARGUMENT, "copy %zu reaches beyond any address", i);
    }
    return TL_OK;
}

/* `rest` holds the copies that have no file end to end, so small ones share a chunk wherever they lie. */
static tl_status add_copies(tl_transfer *transfer, const tl_copy *copies, size_t count, const file_place *places,
                            storage_file *rest, tl_error *error) {
    extent *extents = calloc(count + 1, sizeof *extents);
    if (!extents) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        const tl_copy *copy = &copies[i];
        const file_place place = places[i].file ? places[i] : (file_place){rest, rest->size};
        extents[i] = (extent){.file = place.file, .offset = place.offset, .size = copy->bytes, .memory = copy->memory};
        if (place.file == rest) storage_append_range(rest, copy->host, copy->bytes);
    }
    return transfer_add(transfer, IO_READ, extents, count, error);
}

tl_status tl_upload(tl_transfer *transfer, const tl_copy *copies, size_t count, tl_error *error) {
    tl_engine *engine = transfer_engine(transfer);
    storage_file *rest;
    TRY(engine_check(engine, error));
    TRY(check_copies(copies, count, error));
    TRY(storage_open_ranges(count, &rest, error));
    mapped_files mapped = {0};
    file_place *places = calloc(count + 1, sizeof *places);
    if (places) storage_find_mapped(engine_storage(engine), copies, count, &mapped, places);
    const tl_status status = places ? add_copies(transfer, copies, count, places, rest, error) : OUT_OF_MEMORY(error);
    for (size_t i = 0; i < mapped.count; i++) storage_release(mapped.files[i]);
    free(places);
    storage_release(rest);
    return status;
}

/* `buffer` is NULL where the CPU can read the memory itself. */
static tl_status hash_steps(tl_memory memory, uint64_t bytes, void *buffer, const tl_interrupt *interrupt,
                            XXH3_state_t *state, tl_error *error) {
    XXH3_64bits_reset(state);
    for (uint64_t left = bytes; left;) {
        const uint64_t size = smaller(left, DIGEST_STEP);
        if (buffer) TRY(tl_memory_read(memory, buffer, size, error));
        XXH3_64bits_update(state, buffer ? buffer : (char *)memory.base + memory.offset, size);
        memory.offset += size;
        left -= size;
        if (left) TRY(interrupt_check(interrupt, error));
    }
    return TL_OK;
}

tl_status tl_memory_digest(tl_memory memory, uint64_t bytes, const tl_interrupt *interrupt, uint64_t *digest,
                           tl_error *error) {
    TRY(check_device(memory.device, error));
    const bool copies = bytes && !memory.device->ops->host_memory;
    void *buffer = copies ? malloc(smaller(bytes, DIGEST_STEP)) : NULL;
    XXH3_state_t *state = XXH3_createState();
    const tl_status status = state && (buffer || !copies) ? hash_steps(memory, bytes, buffer, interrupt, state, error)
                                                          : OUT_OF_MEMORY(error);
    if (status == TL_OK) *digest = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    free(buffer);
    return status;
}
