#include "c/properties/model.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/builder.h"
#include "support/packed.h"

static const tl_dtype safetensors_types[] = {TL_DTYPE_F32, TL_DTYPE_F16, TL_DTYPE_BF16,    TL_DTYPE_F32, TL_DTYPE_BF16,
                                             TL_DTYPE_U8,  TL_DTYPE_I64, TL_DTYPE_F6_E2M3, TL_DTYPE_F4};
static const tl_dtype gguf_types[] = {TL_DTYPE_F32,  TL_DTYPE_F16,  TL_DTYPE_BF16, TL_DTYPE_I8,
                                      TL_DTYPE_Q8_0, TL_DTYPE_Q6_K, TL_DTYPE_MXFP4};

/* Of about `bytes` bytes, which are shared out among the dimensions in any order. */
static void choose_shape(model_tensor *tensor, uint64_t bytes) {
    uint64_t order[MAX_RANK], left = round_up(bytes, tensor->type->block_bytes) / tensor->type->block_bytes;
    tensor->rank = left == 1 && tensor->type->block_elements == 1 && one_in(2) ? 0 : 1 + (uint32_t)below(MAX_RANK);
    tensor->size = tensor->type->block_bytes;
    shuffle(order, tensor->rank);
    for (uint32_t i = 0; i < tensor->rank; i++) {
        const uint64_t length = i + 1 == tensor->rank ? left : larger(any_size(left), 1);
        tensor->shape[order[i]] = length;
        tensor->size *= length;
        left /= larger(length, 1);
    }
    if (tensor->rank) tensor->shape[tensor->rank - 1] *= tensor->type->block_elements;
}

model any_model(bool gguf) {
    model made = {.gguf = gguf, .count = 1 + any_size(MAX_MODEL_TENSORS - 1)};
    for (size_t i = 0; i < made.count; i++) {
        model_tensor *tensor = &made.tensors[i];
        text_print(tensor->name, sizeof tensor->name, "t%zu", i);
        tensor->type = tl_dtype_describe(gguf ? PICK(gguf_types) : PICK(safetensors_types));
        choose_shape(tensor, !i ? 1 + below(4 * MIB) : one_in(8) ? 0 : any_size(2 * MIB));
        tensor->bytes = noise(tensor->size, below(UINT32_MAX));
        for (uint64_t at = 1, compressible = below(2 * tensor->size + 1); at < smaller(compressible, tensor->size);
             at += 2)
            tensor->bytes[at] &= 0x83;
    }
    made.packed = !gguf && one_in(3);
    return made;
}

void model_release(model *self) {
    for (size_t i = 0; i < self->count; i++) free(self->tensors[i].bytes);
}

/* The tensors of one file, in the order of its header, and the bytes that follow that. */
typedef struct shard {
    const model_tensor *tensors[MAX_MODEL_TENSORS];
    uint64_t offsets[MAX_MODEL_TENSORS];
    size_t count;
    uint32_t alignment;
    file_image data;
} shard;

static void pad(file_image *image, uint64_t size) {
    uint8_t *last_worker = noise(size - image->size, size);
    image_add(image, last_worker, size - image->size);
    free(last_worker);
}

/* Tensor N goes to file N % files. Its place there has nothing to do with its place in the header. */
static shard lay_out(const model *from, size_t file, size_t files) {
    shard made = {.alignment = from->gguf ? 8U << below(10) : 1};
    for (size_t i = file; i < from->count; i += files) made.tensors[made.count++] = &from->tensors[i];
    uint64_t order[MAX_MODEL_TENSORS];
    shuffle(order, made.count);
    for (size_t i = 0; i < made.count; i++) {
        const model_tensor *tensor = made.tensors[order[i]];
        pad(&made.data, round_up(made.data.size, made.alignment));
        made.offsets[order[i]] = made.data.size;
        image_add(&made.data, tensor->bytes, tensor->size);
    }
    return made;
}

static file_image safetensors_header(const shard *of) {
    builder text = {0};
    for (size_t i = 0; i < of->count; i++) {
        const model_tensor *tensor = of->tensors[i];
        builder_print(&text, "%s'%s':{'dtype':'%s','shape':[", i ? "," : "{", tensor->name, tensor->type->name);
        for (uint32_t axis = 0; axis < tensor->rank; axis++)
            builder_print(&text, "%s%" PRIu64, axis ? "," : "", tensor->shape[axis]);
        builder_print(&text, "],'data_offsets':[%" PRIu64 ",%" PRIu64 "]}", of->offsets[i],
                      of->offsets[i] + tensor->size);
    }
    builder_print(&text, "}%*s", (int)(one_in(3) ? round_up(text.size + 9, 4096) - text.size - 9 : any_size(MIB)), "");
    const file_image image = safetensors_image(text.bytes, 0);
    builder_release(&text);
    return image;
}

static void add_string(file_image *image, const char *text) {
    image_add_number(image, strlen(text), 8);
    image_add(image, text, strlen(text));
}

static void add_setting(file_image *image, const char *key, uint64_t value) {
    add_string(image, key);
    image_add_number(image, TL_VALUE_U32, 4);
    image_add_number(image, value, 4);
}

static file_image gguf_header(const shard *of, size_t file, size_t files) {
    file_image image = {0};
    image_add(&image, "GGUF\3\0\0\0", 8);
    image_add_number(&image, of->count, 8);
    image_add_number(&image, 3, 8);
    add_setting(&image, "general.alignment", of->alignment);
    add_setting(&image, "split.no", file);
    add_setting(&image, "split.count", files);
    for (size_t i = 0; i < of->count; i++) {
        const model_tensor *tensor = of->tensors[i];
        add_string(&image, tensor->name);
        image_add_number(&image, tensor->rank, 4);
        for (uint32_t axis = tensor->rank; axis--;) image_add_number(&image, tensor->shape[axis], 8);
        image_add_number(&image, (uint64_t)tensor->type->ggml_type, 4);
        image_add_number(&image, of->offsets[i], 8);
    }
    pad(&image, round_up(image.size, of->alignment));
    return image;
}

static file_image image_of(const model *from, size_t file, size_t files) {
    const shard part = lay_out(from, file, files);
    file_image image = from->gguf ? gguf_header(&part, file, files) : safetensors_header(&part);
    image_add(&image, part.data.bytes, part.data.size);
    free(part.data.bytes);
    if (!from->packed) return image;
    const file_image packed = tlpack_image(image, 256 * KIB - (one_in(2) ? 0 : below(255 * KIB)), below(UINT64_MAX));
    free(image.bytes);
    return packed;
}

file_image model_as_one_file(const model *self) {
    return image_of(self, 0, 1);
}

void write_file(const char *folder, const char *name, const void *bytes, size_t size) {
    char path[1024];
    text_print(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "wb");
    assert_true(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

void model_write(const model *self, const char *folder) {
    const size_t files = 1 + below(smaller(self->count, 3));
    char names[3][64];
    for (size_t i = 0; i < files; i++) {
        text_print(names[i], sizeof names[i], "model-%05zu-of-%05zu.%s", i + 1, files,
                   self->gguf     ? "gguf"
                   : self->packed ? "tlpack"
                                  : "safetensors");
        const file_image image = image_of(self, i, files);
        write_file(folder, names[i], image.bytes, image.size);
        free(image.bytes);
    }
    if (self->gguf || one_in(3)) return;

    builder index = {0};
    for (size_t i = 0; i < self->count; i++)
        builder_print(&index, "%s\"%s\":\"%s\"", i ? "," : "{\"weight_map\":{", self->tensors[i].name,
                      names[i % files]);
    builder_print(&index, "}}");
    write_file(folder, self->packed ? "model.tlpack.index.json" : "model.safetensors.index.json", index.bytes,
               index.size);
    builder_release(&index);
}
