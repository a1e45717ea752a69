/* Loading, saving, converting and verifying. */
#include <stdio.h>

#include "base/dtype.h"
#include "c/properties/model.h"
#include "codec/cast.h"

enum { MAX_TARGETS = MAX_MODEL_TENSORS + 4 };

/* Targets, which lie in one canvas in order, with gaps between some. */
typedef struct order {
    bool as_stored; /* GPUDirect Storage, asked for by name, refuses to slice, to convert and to reach a callback */
    tl_target targets[MAX_TARGETS];
    tl_range slices[MAX_TARGETS][MAX_RANK];
    uint8_t *results[MAX_TARGETS];
    uint64_t places[MAX_TARGETS];
    size_t count;
    uint64_t end;
} order;

/* It may be empty, and cuts no block. */
static tl_range any_range(uint64_t length, uint64_t block) {
    if (one_in(3)) return (tl_range){0, length, 1};
    const uint64_t start = any_size(length / block / 2), stop = length / block - any_size(length / block - start);
    return (tl_range){start * block, stop * block, block > 1 || one_in(2) ? 1 : 1 + any_size(length / 2)};
}

/* Adds the slice's blocks one by one. `outer` numbers the part of the tensor that the axes before `axis` have chosen.
 */
static void gather(const model_tensor *from, const tl_range *slice, uint32_t axis, uint64_t outer, uint8_t **out) {
    if (axis == from->rank) {
        memcpy(*out, from->bytes + outer / from->type->block_elements * from->type->block_bytes,
               from->type->block_bytes);
        *out += from->type->block_bytes;
        return;
    }
    const uint64_t step = slice[axis].step * (axis + 1 == from->rank ? from->type->block_elements : 1);
    for (uint64_t i = slice[axis].start; i < slice[axis].stop; i += step)
        gather(from, slice, axis + 1, outer * from->shape[axis] + i, out);
}

static uint8_t *plain_result(const model_tensor *from, tl_target *target) {
    uint8_t *stored = memcpy(malloc(from->size + 1), from->bytes, from->size), *end = stored;
    if (target->slice) gather(from, target->slice, 0, 0, &end);
    target->bytes = target->slice ? (uint64_t)(end - stored) : from->size;
    if (!target->dtype || target->dtype == from->type->dtype) return stored;

    const uint64_t count = target->bytes / from->type->block_bytes;
    target->bytes = count * tl_dtype_describe(target->dtype)->block_bytes;
    uint8_t *converted = malloc(target->bytes + 1);
    dtype_convert(converted, target->dtype, stored, from->type->dtype, count);
    free(stored);
    return converted;
}

static void add_target(order *self, const tl_checkpoint *checkpoint, const model_tensor *tensor) {
    static const tl_dtype floats[] = {TL_DTYPE_STORED, TL_DTYPE_F32, TL_DTYPE_F16, TL_DTYPE_BF16};
    const size_t next = self->count++;
    tl_target *target = &self->targets[next];
    tl_error error;
    assert_ok(tl_checkpoint_find(checkpoint, tensor->name, &target->tensor, &error));
    for (uint32_t i = 0; i < tensor->rank; i++)
        self->slices[next][i] = any_range(tensor->shape[i], i + 1 == tensor->rank ? tensor->type->block_elements : 1);
    if (!self->as_stored && one_in(2)) target->slice = self->slices[next];
    if (!self->as_stored && dtype_converts(tensor->type->dtype)) target->dtype = PICK(floats);

    self->results[next] = plain_result(tensor, target);
    self->places[next] = self->end + (one_in(2) ? any_size(5000) : 0);
    self->end = self->places[next] + target->bytes;
}

static bool receive(void *context, const tl_piece *piece) {
    *(uint64_t *)context += piece->size;
    return !memcmp((const uint8_t *)piece->context + piece->offset, piece->bytes, piece->size); /* else it cancels */
}

/* In any number of batches. */
static void load_by_transfer(const trial *on, tl_checkpoint *checkpoint, const order *wanted, tl_io io) {
    uint64_t received = 0, promised = 0;
    const tl_transfer_options options = {
        .size = sizeof options, .io = io, .total_bytes = one_in(2) ? GIB : 0, .receive = receive, .context = &received};
    tl_transfer *transfer;
    tl_error error;
    assert_ok(tl_transfer_create(on->engine, &options, &transfer, &error));
    for (size_t first = 0, count; first < wanted->count; first += count) {
        count = 1 + below(wanted->count - first);
        assert_ok(tl_load(transfer, checkpoint, wanted->targets + first, count, &error));
    }
    assert_ok(tl_transfer_wait(transfer, TL_FOREVER, &error));
    tl_transfer_destroy(transfer);
    for (size_t i = 0; i < wanted->count; i++)
        promised += wanted->targets[i].memory.device ? 0 : wanted->targets[i].bytes;
    assert_int_equal(received, promised);
}

static void load_by_reader(tl_checkpoint *checkpoint, const order *wanted) {
    tl_reader *reader;
    tl_error error;
    assert_ok(tl_reader_create(checkpoint, &reader, &error));
    for (size_t i = 0; i < wanted->count; i++) assert_ok(tl_reader_read(reader, &wanted->targets[i], 1, NULL, &error));
    tl_reader_destroy(reader);
}

static void load_any_part(const trial *on, tl_checkpoint *checkpoint, const model *from, tl_io io) {
    order wanted = {.as_stored = io == TL_IO_GDS || io == TL_IO_CUFILE};
    uint64_t sequence[MAX_MODEL_TENSORS];
    shuffle(sequence, from->count);
    const bool in_order = one_in(2), by_reader = one_in(5);
    for (size_t i = 0; i < from->count; i++)
        if (!one_in(6)) add_target(&wanted, checkpoint, &from->tensors[in_order ? i : sequence[i]]);
    for (size_t again = below(4); again--;) add_target(&wanted, checkpoint, &from->tensors[any_size(from->count - 1)]);

    canvas result = canvas_make(on, wanted.end + any_size(5000));
    for (size_t i = 0; i < wanted.count; i++) {
        wanted.targets[i].context = wanted.results[i];
        if (!by_reader && !wanted.as_stored && one_in(8)) continue;
        wanted.targets[i].memory = canvas_at(&result, wanted.places[i]);
        memcpy(result.expected + wanted.places[i], wanted.results[i], wanted.targets[i].bytes);
    }
    by_reader ? load_by_reader(checkpoint, &wanted) : load_by_transfer(on, checkpoint, &wanted, io);
    canvas_check_and_free(&result);
    for (size_t i = 0; i < wanted.count; i++) free(wanted.results[i]);
}

/* GPUDirect Storage, asked for by name, refuses frames while the kernels are not loaded. */
static tl_io mode_for(const trial *on, bool packed) {
    const tl_io io = any_mode(on);
    return packed && (io == TL_IO_GDS || io == TL_IO_CUFILE) ? TL_IO_AUTO : io;
}

void load_gives_the_bytes_of_a_plain_read(const trial *on) {
    model weights = any_model(one_in(3));
    const file_image image = one_in(5) ? model_as_one_file(&weights) : (file_image){0};
    tl_checkpoint *checkpoint;
    tl_error error;
    if (image.bytes) {
        assert_ok(tl_checkpoint_open_memory(on->engine, image.bytes, image.size, &checkpoint, &error));
    } else {
        model_write(&weights, on->folder);
        assert_ok(tl_checkpoint_open(on->engine, on->folder, NULL, &checkpoint, &error));
    }
    assert_int_equal(tl_checkpoint_describe(checkpoint)->tensor_count, weights.count);
    for (int round = 0; round < 2; round++)
        load_any_part(on, checkpoint, &weights, image.bytes ? TL_IO_AUTO : mode_for(on, weights.packed));
    tl_checkpoint_close(checkpoint);
    free(image.bytes);
    model_release(&weights);
}

/* Each tensor comes from any place in the canvas, in up to three parts. */
static void save_in_parts(const trial *on, tl_writer *writer, const model *weights) {
    uint64_t sequence[MAX_MODEL_TENSORS], room = 0, place = 0;
    for (size_t i = 0; i < weights->count; i++) room += weights->tensors[i].size + 100;
    canvas from = canvas_make(on, room);
    const tl_transfer_options options = {.size = sizeof options, .io = any_mode(on)};
    tl_source sources[3 * MAX_MODEL_TENSORS];
    size_t count = 0;
    shuffle(sequence, weights->count);
    for (size_t i = 0; i < weights->count; i++) {
        const model_tensor *tensor = &weights->tensors[sequence[i]];
        place += one_in(2) ? below(100) : 0;
        memcpy(from.expected + place, tensor->bytes, tensor->size);
        for (uint64_t done = 0, left = 1 + below(3), size; left--; done += size, place += size) {
            size = left ? below(tensor->size - done + 1) : tensor->size - done;
            sources[count++] = (tl_source){sequence[i], done, size, canvas_at(&from, place)};
        }
    }
    tl_transfer *transfer;
    tl_error error;
    assert_ok(tl_memory_write(from.memory, from.expected, from.size, &error));
    assert_ok(tl_transfer_create(on->engine, &options, &transfer, &error));
    for (size_t first = 0, batch; first < count; first += batch) {
        batch = 1 + below(count - first);
        assert_ok(tl_save(transfer, writer, sources + first, batch, &error));
    }
    assert_ok(tl_transfer_wait(transfer, TL_FOREVER, &error));
    tl_transfer_destroy(transfer);
    canvas_check_and_free(&from);
}

static void assert_stored(const tl_checkpoint *checkpoint, const model_tensor *expected) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(checkpoint);
    size_t number;
    tl_error error;
    assert_ok(tl_checkpoint_find(checkpoint, expected->name, &number, &error));
    const tl_tensor *tensor = info->tensors[number];
    assert_true(tensor->dtype == expected->type->dtype && tensor->rank == expected->rank);
    assert_memory_equal(tensor->shape, expected->shape, tensor->rank * sizeof *tensor->shape);

    uint8_t *bytes = malloc(expected->size + 1);
    FILE *file = fopen(info->files[tensor->file], "rb");
    assert_true(file && !fseek(file, (long)tensor->offset, SEEK_SET));
    assert_true(fread(bytes, 1, expected->size, file) == expected->size && !fclose(file));
    assert_same_bytes(bytes, expected->bytes, expected->size);
    free(bytes);
}

void what_was_saved_loads_the_same(const trial *on) {
    model weights = any_model(false);
    tl_declaration declared[MAX_MODEL_TENSORS];
    for (size_t i = 0; i < weights.count; i++) {
        const model_tensor *tensor = &weights.tensors[i];
        declared[i] = (tl_declaration){tensor->name, tensor->shape, tensor->rank, tensor->type->dtype};
    }
    const tl_writer_options options = {.size = sizeof options, .shard_size = one_in(2) ? below(3 * MIB) : 0};
    char path[1024];
    text_print(path, sizeof path, "%s/model.safetensors", on->folder);
    tl_writer *writer;
    tl_error error;
    assert_ok(tl_writer_open(on->engine, path, declared, weights.count, &options, &writer, &error));
    save_in_parts(on, writer, &weights);
    assert_ok(tl_writer_commit(writer, &error));
    tl_writer_close(writer);

    tl_checkpoint *checkpoint;
    assert_ok(tl_checkpoint_open(on->engine, on->folder, NULL, &checkpoint, &error));
    assert_int_equal(tl_checkpoint_describe(checkpoint)->warning_count, 0);
    load_any_part(on, checkpoint, &weights, any_mode(on)); /* before the plain read brings it into the page cache */
    for (size_t i = 0; i < weights.count; i++) assert_stored(checkpoint, &weights.tensors[i]);
    tl_checkpoint_close(checkpoint);
    model_release(&weights);
}

/* From any layout to any other, twice. */
void what_was_converted_loads_the_same(const trial *on) {
    static const char *const endings[] = {"", "", ".safetensors", ".tlpack"};
    model weights = any_model(false);
    char source[1024], destination[1024];
    text_print(source, sizeof source, "%s", on->folder);
    model_write(&weights, on->folder);
    for (int round = 0; round < 2; round++) {
        const char *ending = PICK(endings);
        const tl_convert_options options = {.size = sizeof options,
                                            .shard_size = !*ending && one_in(2) ? below(3 * MIB) : 0,
                                            .compress = !*ending && one_in(2)};
        tl_checkpoint *checkpoint;
        tl_error error;
        text_print(destination, sizeof destination, "%s/%d%s", on->folder, round, ending);
        assert_ok(tl_convert(on->engine, source, destination, &options, NULL, &error));
        assert_ok(tl_checkpoint_open(on->engine, destination, NULL, &checkpoint, &error));
        assert_int_equal(tl_checkpoint_describe(checkpoint)->tensor_count, weights.count);
        const bool packed = options.compress || !strcmp(ending, ".tlpack");
        load_any_part(on, checkpoint, &weights, mode_for(on, packed));
        for (size_t i = 0; i < weights.count && !packed; i++) assert_stored(checkpoint, &weights.tensors[i]);
        tl_checkpoint_close(checkpoint);
        memcpy(source, destination, sizeof source);
    }
    model_release(&weights);
}

/* Noise has NaNs, which name their tensors. */
static size_t count_damage(const trial *on, const char *path) {
    tl_verify_report *report;
    tl_error error;
    size_t count = 0;
    assert_ok(tl_verify(on->engine, path, NULL, &report, &error));
    for (size_t i = 0; i < report->damage_count; i++) count += !report->damage[i]->tensor;
    tl_free(report);
    return count;
}

static void assert_right_or_refused(const trial *on, tl_checkpoint *checkpoint, const model_tensor *tensor) {
    canvas result = canvas_make(on, tensor->size);
    tl_target target = {.memory = result.memory, .bytes = tensor->size};
    tl_transfer *transfer;
    tl_error error;
    assert_ok(tl_checkpoint_find(checkpoint, tensor->name, &target.tensor, &error));
    assert_ok(tl_transfer_create(on->engine, NULL, &transfer, &error));
    tl_status status = tl_load(transfer, checkpoint, &target, 1, &error);
    if (status == TL_OK) status = tl_transfer_wait(transfer, TL_FOREVER, &error);
    tl_transfer_destroy(transfer);
    if (status == TL_OK) {
        memcpy(result.expected, tensor->bytes, tensor->size);
    } else {
        assert_fails(status, TL_ERROR_FORMAT, "damaged");
        assert_ok(tl_memory_read(result.memory, result.expected, tensor->size, &error));
    }
    canvas_check_and_free(&result);
}

void a_changed_tlpack_is_reported_and_never_loads_wrongly(const trial *on) {
    model weights = any_model(false);
    weights.packed = true;
    const file_image image = model_as_one_file(&weights);
    char path[1024];
    text_print(path, sizeof path, "%s/model.tlpack", on->folder);
    write_file(on->folder, "model.tlpack", image.bytes, image.size);
    assert_int_equal(count_damage(on, path), 0);

    const uint64_t near_an_end = any_size(image.size - 1);
    image.bytes[one_in(2)   ? below(image.size)
                : one_in(2) ? near_an_end
                            : image.size - 1 - near_an_end] ^= (uint8_t)(1 + below(255));
    write_file(on->folder, "model.tlpack", image.bytes, image.size);
    assert_int_not_equal(count_damage(on, path), 0);
    tl_checkpoint *checkpoint;
    if (tl_checkpoint_open(on->engine, path, NULL, &checkpoint, NULL) == TL_OK) {
        for (size_t i = 0; i < weights.count; i++) assert_right_or_refused(on, checkpoint, &weights.tensors[i]);
        tl_checkpoint_close(checkpoint);
    }
    free(image.bytes);
    model_release(&weights);
}
