#include "system/faults/model.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/crc.h"
#include "device/device.h"
#include "support/headers.h"
#include "support/mock.h"
#include "support/packed.h"
#include "support/support.h"
#include "system/faults/server.h"
#include "system/faults/vulkan.h"

const tl_declaration model_tensors[TENSORS] = {
    {"a", (const uint64_t[]){24, 32}, 2, TL_DTYPE_F32},
    {"b", (const uint64_t[]){520, 512}, 2, TL_DTYPE_F32},
    {"c", (const uint64_t[]){40, 72}, 2, TL_DTYPE_F32},
    {"d", (const uint64_t[]){8, 8}, 2, TL_DTYPE_F32},
};

static uint8_t *editions[2];
static const mock_driver *cuda, *hip;
static const char *folder;
static unsigned port;

const uint8_t *model_bytes(model_version which) {
    return editions[which];
}

uint64_t model_size(size_t tensor) {
    return model_tensors[tensor].shape[0] * model_tensors[tensor].shape[1] * sizeof(float);
}

uint64_t model_offset(size_t tensor) {
    return tensor ? model_offset(tensor - 1) + model_size(tensor - 1) : 0;
}

static void write_image(const char *name, file_image image, size_t first, size_t end) {
    image_add(&image, editions[OLD] + model_offset(first), model_offset(end) - model_offset(first));
    scratch_file(name, image.bytes, image.size);
    free(image.bytes);
}

static file_image safetensors_header(size_t first, size_t end) {
    char json[1024] = "{'__metadata__':{'format':'pt','note':'with an \\u00e9, which takes jansson to read'}";
    for (size_t i = first; i < end; i++) {
        const uint64_t *shape = model_tensors[i].shape, start = model_offset(i) - model_offset(first);
        text_append(json, sizeof json, ",'%s':{'dtype':'F32','shape':[%zu,%zu],'data_offsets':[%zu,%zu]}",
                    model_tensors[i].name, (size_t)shape[0], (size_t)shape[1], (size_t)start,
                    (size_t)(start + model_size(i)));
    }
    text_append(json, sizeof json, "}");
    return safetensors_image(json, 0);
}

static void write_safetensors(const char *name, size_t first, size_t end) {
    write_image(name, safetensors_header(first, end), first, end);
}

static void write_tlpack(void) {
    file_image original = safetensors_header(0, TENSORS);
    image_add(&original, editions[OLD], model_offset(TENSORS));
    write_image("model.tlpack", tlpack_image(original, 256 * KIB, 1), 0, 0);
    free(original.bytes);
}

static file_image repeated(size_t times) {
    const size_t size = times * model_offset(TENSORS);
    char json[128];
    text_print(json, sizeof json, "{'all':{'dtype':'U8','shape':[%zu],'data_offsets':[0,%zu]}}", size, size);
    file_image image = safetensors_image(json, 0);
    for (size_t i = 0; i < times; i++) image_add(&image, editions[OLD], model_offset(TENSORS));
    return image;
}

/* Each stores enough bytes for a window. */
static void write_repeats(bool all) {
    write_image("repeats.safetensors", repeated(12), 0, 0);
    if (!all) return;
    const file_image original = repeated(20);
    write_image("repeats.tlpack", tlpack_image(original, 256 * KIB, 1), 0, 0);
    free(original.bytes);
}

static void write_shards(void) {
    require(mkdir(scratch_path("shards"), 0700) == 0, "cannot make a folder");
    write_safetensors("shards/one.safetensors", 0, 2);
    write_safetensors("shards/two.safetensors", 2, TENSORS);
    char *index =
        requoted("{'metadata':{'total_size':1079808},'weight_map':{'a':'one.safetensors','b':'one.safetensors',"
                 "'c':'two.safetensors','d':'two.safetensors'}}");
    scratch_file("shards/model.safetensors.index.json", index, strlen(index));
    free(index);
}

static void add_text(file_image *image, const char *text) {
    image_add_number(image, strlen(text), 8);
    image_add(image, text, strlen(text));
}

static void write_gguf(void) {
    enum { VERSION = 3, GGML_F32 = 0, ALIGNMENT = 32 };
    file_image image = {0};
    image_add(&image, "GGUF", 4);
    image_add_number(&image, VERSION, 4);
    image_add_number(&image, TENSORS, 8);
    image_add_number(&image, 1, 8);
    add_text(&image, "tokenizer.ggml.tokens");
    image_add_number(&image, TL_VALUE_ARRAY, 4);
    image_add_number(&image, TL_VALUE_STRING, 4);
    image_add_number(&image, 1, 8);
    add_text(&image, "word");
    for (size_t i = 0; i < TENSORS; i++) {
        add_text(&image, model_tensors[i].name);
        image_add_number(&image, 2, 4);
        image_add_number(&image, model_tensors[i].shape[1], 8);
        image_add_number(&image, model_tensors[i].shape[0], 8);
        image_add_number(&image, GGML_F32, 4);
        image_add_number(&image, model_offset(i), 8);
    }
    while (image.size % ALIGNMENT) image_add_number(&image, 0, 1);
    write_image("model.gguf", image, 0, TENSORS);
}

/* A stored member, with an extra field that only its local header tells of. Takes over `data`. */
static void add_member(file_image *zip, file_image *directory, const char *name, file_image data) {
    const size_t offset = zip->size;
    image_add(zip, "PK\3\4\24\0", 6);
    image_add(directory, "PK\1\2\24\0\24\0", 8);
    for (file_image *record = zip; record; record = record == zip ? directory : NULL) {
        image_add(record, (uint8_t[8]){0}, 8);
        image_add_number(record, crc_of(HASH_CRC32, data.bytes, data.size), 4);
        image_add_number(record, data.size, 4);
        image_add_number(record, data.size, 4);
        image_add_number(record, strlen(name), 2);
        image_add_number(record, record == zip ? 4 : 0, 2);
        if (record == directory) image_add(record, (uint8_t[10]){0}, 10), image_add_number(record, offset, 4);
        image_add(record, name, strlen(name));
    }
    image_add(zip, "ZZ\0", 4);
    image_add(zip, data.bytes, data.size);
    free(data.bytes);
}

#define ADD(image, literal) image_add((image), (literal), sizeof(literal) - 1)

static void add_int(file_image *pickle, uint64_t value) {
    ADD(pickle, "J");
    image_add_number(pickle, value, 4);
}

/* Every matrix is stored transposed. */
static file_image torch_storage(size_t tensor) {
    const uint64_t rows = model_tensors[tensor].shape[0], columns = model_tensors[tensor].shape[1];
    file_image data = {0};
    for (uint64_t at = 0; at < rows * columns; at++)
        image_add(&data, editions[OLD] + model_offset(tensor) + (at % rows * columns + at / rows) * 4, 4);
    return data;
}

static void add_torch_pickle(file_image *pickle) {
    ADD(pickle, "\x80\2}(U\4noteU\4textU\4hookcm\nC\n)R");
    for (size_t i = 0; i < TENSORS; i++) {
        const char *name = model_tensors[i].name;
        const uint64_t rows = model_tensors[i].shape[0], columns = model_tensors[i].shape[1];
        ADD(pickle, "U\1"), image_add(pickle, name, 1);
        ADD(pickle, "ctorch._utils\n_rebuild_tensor\n((U\7storagectorch\nFloatStorage\nU\1");
        image_add(pickle, name, 1), ADD(pickle, "U\3cpu"), add_int(pickle, rows * columns);
        ADD(pickle, "tQK\0("), add_int(pickle, rows), add_int(pickle, columns);
        ADD(pickle, "t(K\1"), add_int(pickle, rows), ADD(pickle, "ttRq\1");
    }
    ADD(pickle, "u.");
}

static void write_legacy_pytorch(void) {
    file_image image = {0};
    ADD(&image, "\x80\2\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19.\x80\2M\xE9\3.\x80\2}.");
    add_torch_pickle(&image);
    ADD(&image, "\x80\2(U\1aU\1bU\1cU\1dl.");
    for (size_t i = 0; i < TENSORS; i++) {
        const file_image data = torch_storage(i);
        image_add_number(&image, data.size / 4, 8);
        image_add(&image, data.bytes, data.size);
        free(data.bytes);
    }
    write_image("legacy.pt", image, 0, 0);
}

/* Unused members put some local headers beyond the first reads. */
static void write_pytorch(void) {
    enum { UNUSED = 3 };
    static const uint8_t filler[200 << 10];
    file_image zip = {0}, directory = {0}, pickle = {0};
    for (size_t i = 0; i < TENSORS; i++)
        add_member(&zip, &directory, (char[]){'m', '/', 'd', 'a', 't', 'a', '/', *model_tensors[i].name, 0},
                   torch_storage(i));
    add_torch_pickle(&pickle);
    add_member(&zip, &directory, "m/data.pkl", pickle);
    for (size_t i = 0; i < UNUSED; i++) {
        file_image data = {0};
        image_add(&data, filler, sizeof filler);
        add_member(&zip, &directory, "m/unused", data);
    }
    const size_t offset = zip.size;
    image_add(&zip, directory.bytes, directory.size);
    ADD(&zip, "PK\5\6\0\0\0\0");
    for (int twice = 0; twice < 2; twice++) image_add_number(&zip, TENSORS + 1 + UNUSED, 2);
    image_add_number(&zip, directory.size, 4);
    image_add_number(&zip, offset, 6);
    free(directory.bytes);
    write_image("model.pt", zip, 0, 0);
}

static void set_to_file(const char *variable, const char *name, const char *text) {
    setenv(variable, scratch_file(name, text, strlen(text)), 1);
}

static void forget_variables(const char *prefix) {
    for (char **entry = environ; *entry;) {
        char name[256];
        text_print(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        entry = text_starts_with(name, prefix) && unsetenv(name) == 0 ? environ : entry + 1;
    }
}

/* The endpoints are in variables, which no fault hides, and a script stands for botocore: nothing leaves loopback. */
static void name_the_server(void) {
    char endpoint[64];
    text_print(endpoint, sizeof endpoint, "http://127.0.0.1:%u", port);
    forget_variables("AWS_");
    setenv("AWS_ENDPOINT_URL", endpoint, 1);
    set_to_file("AWS_CONFIG_FILE", "config", "[profile role]\nrole_arn = a-role\n");
    set_to_file("AWS_SHARED_CREDENTIALS_FILE", "credentials",
                "[default]\naws_access_key_id = " SERVER_KEY "\naws_secret_access_key = a-secret\n");
    set_to_file("TENSORLIFT_PYTHON", "python",
                "#!/bin/sh\ntest \"$AWS_PROFILE\" = role &&\n"
                "printf '\\n{\"id\": \"" SERVER_KEY
                "\", \"secret\": \"a-secret\", \"token\": \"a-token\", \"seconds\": 900}'\n");
    require(chmod(getenv("TENSORLIFT_PYTHON"), 0700) == 0, "cannot make a script");
    forget_variables("HF_");
    forget_variables("HUGGING");
    forget_variables("TRANSFORMERS_");
    setenv("HF_ENDPOINT", endpoint, 1);
    setenv("HF_HOME", folder, 1);
    set_to_file("HF_TOKEN_PATH", "token", SERVER_KEY);
}

void models_publish(bool all) {
    for (size_t which = 0; which < COUNT_OF(editions); which++) {
        uint32_t *values = (uint32_t *)(editions[which] = noise(model_offset(TENSORS), which + 1));
        for (size_t i = 0; i < model_offset(TENSORS) / sizeof *values; i++) values[i] &= 0xBFFF0000; /* so no NaN */
    }
    write_safetensors("model.safetensors", 0, TENSORS);
    write_shards();
    write_gguf();
    write_pytorch();
    write_legacy_pytorch();
    write_tlpack();
    write_repeats(all);
    cuda = mock_cuda();
    hip = mock_hip();
    folder = scratch_path("");
    port = server_start(folder);
    name_the_server();
}

path model_source(const run *self) {
    const char *name = self->scenario->source;
    path source;
    if (text_starts_with(name, "http:"))
        text_print(source.text, sizeof source.text, "http://127.0.0.1:%u/%s", port, name + strlen("http:"));
    else
        text_print(source.text, sizeof source.text, "%s%s", strstr(name, "://") ? "" : folder, name);
    return source;
}

uint8_t *view_of(tl_memory memory, uint64_t size) {
    uint8_t *address = (uint8_t *)memory.base + memory.offset;
    const device_ops *api = memory.device->identity.ops;
    if (api == &vulkan_ops) return vulkan_view(memory, size);
    return api == &cuda_ops ? cuda->peek(address, size) : api == &hip_ops ? hip->peek(address, size) : address;
}

void model_targets(const tl_checkpoint *checkpoint, tl_memory memory, tl_target targets[TENSORS]) {
    tl_error error;
    for (size_t i = 0; i < TENSORS; i++) {
        targets[i] = (tl_target){.memory = memory, .bytes = model_size(i)};
        targets[i].memory.offset += model_offset(i);
        require_ok(tl_checkpoint_find(checkpoint, model_tensors[i].name, &targets[i].tensor, &error));
    }
}

tl_status load_targets(tl_engine *engine, tl_checkpoint *checkpoint, const tl_transfer_options *options,
                       const tl_target *targets, size_t count, tl_error *error) {
    tl_transfer *transfer;
    tl_stats *stats = NULL;
    TRY(tl_transfer_create(engine, options, &transfer, error));
    tl_status status = tl_load(transfer, checkpoint, targets, count, error);
    if (status == TL_OK) status = tl_transfer_wait(transfer, TL_FOREVER, error);
    if (status == TL_OK) status = tl_transfer_stats(transfer, &stats, error);
    tl_free(stats);
    tl_transfer_destroy(transfer);
    return status;
}

tl_status find_zero_copy(tl_engine *engine, bool *found, tl_error *error) {
    tl_stats *stats;
    TRY(tl_engine_stats(engine, &stats, error));
    *found = false;
    for (size_t i = 0; i < stats->path_count; i++) *found |= !strcmp(stats->paths[i]->io, "zero-copy");
    tl_free(stats);
    return TL_OK;
}

tl_status model_load(tl_engine *engine, tl_device *device, const char *source, const tl_checkpoint_options *options,
                     model_version *found, tl_error *error) {
    const uint64_t size = model_offset(TENSORS);
    tl_checkpoint *checkpoint;
    tl_memory memory = {0};
    tl_target targets[TENSORS];
    TRY(tl_checkpoint_open(engine, source, options, &checkpoint, error));
    tl_status status = tl_memory_allocate(device, size, &memory, error);
    if (status == TL_OK) {
        memset(view_of(memory, size), 0, size);
        model_targets(checkpoint, memory, targets);
        status = load_targets(engine, checkpoint, NULL, targets, TENSORS, error);
    }
    if (status == TL_OK) {
        *found = memcmp(view_of(memory, size), editions[NEW], size) == 0 ? NEW : OLD;
        require(memcmp(view_of(memory, size), editions[*found], size) == 0, "%s gave wrong bytes", source);
    }
    tl_memory_free(memory);
    tl_checkpoint_close(checkpoint);
    return status;
}
