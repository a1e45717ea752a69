#include "checkpoint/save_names.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "format/tlpack.h"
#include "os/system.h"
#include "storage/temp_file.h"

static const char *extension_of(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot && dot != name ? dot : name + strlen(name);
}

/* Moves `text`, which may be NULL, into the arena. */
static const char *keep(arena *memory, char *text) {
    const char *kept = text ? arena_text(memory, text, strlen(text)) : NULL;
    free(text);
    return kept;
}

/* The ".fp16" of "model.fp16.safetensors", if from_pretrained(variant=) could ask for this name; or else NULL. */
static const char *pretrained_variant_of(const char *name) {
    static const char *const stems[] = {"model.", "diffusion_pytorch_model."};
    const char *extension = extension_of(name);
    const bool is_weights = strcmp(extension, ".safetensors") == 0 || strcmp(extension, TLPACK_EXTENSION) == 0;
    for (size_t i = 0; i < COUNT_OF(stems) && is_weights; i++)
        if (text_starts_with(name, stems[i]) && name + strlen(stems[i]) < extension) return name + strlen(stems[i]) - 1;
    return NULL;
}

/* The same for any stem; or else the extension. */
static const char *variant_of(const char *name) {
    const char *extension = extension_of(name), *variant = pretrained_variant_of(name);
    if (variant) return variant;
    for (const char *at = extension; at > name + 1;)
        if (*--at == '.') return at;
    return extension;
}

static bool name_indexes(save_names *names) {
    const char *single = names->single, *variant = variant_of(single), *extension = extension_of(single);
    const int stem = (int)(variant - single), length = (int)(extension - variant);
    names->is_variant = pretrained_variant_of(single) != NULL;
    char *made[MAX_INDEX_NAMES];
    if (length) {
        made[names->index_count++] = text_format("%.*s%s.index%.*s.json", stem, single, extension, length, variant);
        made[names->index_count++] = text_format("%.*s%s%.*s.index.json", stem, single, extension, length, variant);
    }
    made[names->index_count++] = text_format("%s.index.json", single);
    bool kept = true;
    for (size_t i = 0; i < names->index_count; i++) kept &= (names->indexes[i] = keep(&names->memory, made[i])) != NULL;
    return kept;
}

tl_status save_names_make(const char *path, size_t shard_count, save_names *names, tl_error *error) {
    *names = (save_names){.shard_count = shard_count};
    arena *memory = &names->memory;
    const char *single = names->single = keep(memory, storage_base_name(path));
    names->shards = arena_allocate(memory, shard_count, sizeof *names->shards);
    names->interim = arena_allocate(memory, shard_count, sizeof *names->interim);
    if (!single || !names->shards || !names->interim || !name_indexes(names)) return OUT_OF_MEMORY(error);

    const char *extension = extension_of(single); /* it stays last, since readers go by it */
    uint64_t unique;
    os_random(&unique, sizeof unique);
    for (size_t i = 0; i < shard_count; i++) {
        char number[48] = "";
        if (shard_count > 1) text_print(number, sizeof number, "-%05zu-of-%05zu", i + 1, shard_count);
        names->shards[i] = keep(memory, text_format("%.*s%s%s", (int)(extension - single), single, number, extension));
        names->interim[i] = names->shards[i] ? keep(memory, temp_file_interim_name(names->shards[i], unique)) : NULL;
        if (!names->interim[i]) return OUT_OF_MEMORY(error);
    }
    return TL_OK;
}

/* These move `text` past what they expect, or return false. */
static bool skip_text(const char **text, const char *expected, size_t size) {
    if (strncmp(*text, expected, size) != 0) return false;
    *text += size;
    return true;
}

static bool skip_digits(const char **text) {
    const size_t count = strspn(*text, "0123456789");
    *text += count;
    return count > 0;
}

/* Whether `name` is `single` up to `cut`, then a number and a count, then `rest`. */
static bool is_numbered_at(const char *single, const char *cut, const char *rest, const char *name) {
    return skip_text(&name, single, (size_t)(cut - single)) && skip_text(&name, "-", 1) && skip_digits(&name) &&
           skip_text(&name, "-of-", 4) && skip_digits(&name) && strcmp(name, rest) == 0;
}

/* diffusers once put the variant after the number, and some publishers number the whole name. */
bool save_is_shard_name(const char *single, const char *name) {
    const char *extension = extension_of(single), *variant = variant_of(single);
    return is_numbered_at(single, extension, extension, name) || is_numbered_at(single, variant, variant, name) ||
           is_numbered_at(single, single + strlen(single), extension, name);
}

tl_status save_check_extension(const char *path, tl_error *error) {
    static const char *const foreign[] = {".gguf",    ".ggml",   ".pt",      ".pth",    ".pt2", ".ckpt", ".bin",
                                          ".pkl",     ".pickle", ".joblib",  ".onnx",   ".npz", ".npy",  ".h5",
                                          ".hdf5",    ".keras",  ".msgpack", ".tflite", ".pb",  ".nemo", ".json",
                                          ".parquet", ".zip",    ".tar",     ".gz",     ".zst", ".7z"};
    for (size_t i = 0; i < COUNT_OF(foreign); i++)
        if (text_ends_with_any_case(path, foreign[i]))
            return FAIL(
                error, TL_ERROR_ARGUMENT,
                "cannot save as %s: the file would be safetensors, and %s is another format's extension. Give a "
                "name that ends in .safetensors.",
                path, foreign[i]);
    return TL_OK;
}
