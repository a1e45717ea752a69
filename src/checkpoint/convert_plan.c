/* What a conversion writes: which tensors, under which names, as which types, with which metadata. */
#include <inttypes.h>
#include <string.h>

#include "base/arithmetic.h"
#include "checkpoint/convert.h"

enum { MAX_NAME = 64 };

/* The libraries look for these stems. Weights of any other name become "model". */
const char *convert_stem(const char *name) {
    static const char *const stems[] = {"diffusion_pytorch_model", "adapter_model", "pytorch_lora_weights",
                                        "learned_embeds", "consolidated"};
    const char *base = name + storage_name_offset(name);
    for (size_t i = 0; i < COUNT_OF(stems); i++)
        if (text_starts_with_any_case(base, stems[i])) return stems[i];
    return "model";
}

/* Without `only`, that is the model alone: a training checkpoint also holds its optimiser's state. */
static tl_status choose_tensors(conversion *self, const char **wrapper, bool *selected, tl_error *error) {
    const tl_checkpoint_info *info = &self->source->info;
    const tl_convert_options *options = &self->options;
    if (options->only_count)
        TRY(tl_checkpoint_select(self->source, options->only, options->only_count, selected, error));
    const char *example = NULL;
    size_t outside = 0;
    for (size_t i = 0; i < info->tensor_count; i++) {
        const bool is_wrapped = text_starts_with(info->tensors[i]->name, *wrapper);
        if (!is_wrapped && (!options->only_count || selected[i]) && !outside++) example = info->tensors[i]->name;
        if (!options->only_count) selected[i] = is_wrapped;
    }
    if (outside && options->only_count) *wrapper = "";
    if (!outside || options->only_count) return TL_OK;
    return text_list_warn(&self->warnings, error,
                          "left out %zu tensor%s outside \"%s\", such as \"%s\". To keep them, select \"*\".", outside,
                          outside == 1 ? "" : "s", *wrapper, example);
}

static tl_status add_tensor(conversion *self, convert_output *output, size_t index, const char *name, tl_error *error) {
    const tl_tensor *tensor = self->source->info.tensors[index];
    const tl_dtype_info *from = tl_dtype_describe(tensor->dtype);
    if (from->quantized)
        return FAIL(error, TL_ERROR_UNSUPPORTED,
                    "cannot convert %s: tensor \"%s\" is %s, and quantised GGUF types cannot be converted yet. Load "
                    "the file as it is, or convert the model's F16 or BF16 release.",
                    self->source->info.files[tensor->file], tensor->name, from->name);
    const tl_dtype to = self->options.dtype && tensor->convertible ? self->options.dtype : tensor->dtype;
    output->tensors[output->count] = (tl_declaration){name, tensor->shape, tensor->rank, to};
    output->sources[output->count++] = index;
    self->tensor_count++;
    self->source_bytes += tensor->bytes;
    self->bytes += tensor->bytes / from->block_bytes * tl_dtype_describe(to)->block_bytes;
    return TL_OK;
}

static bool is_json_text(const char *text, size_t size) {
    uint32_t code;
    for (size_t at = 0, width; at < size; at += width)
        if (!(width = text_decode(text + at, size - at, &code)) || !code) return false;
    return true;
}

/* NULL for a value that is no text and no number. */
static const char *value_text(const tl_value *value, char *number, size_t capacity) {
    switch (value->type) {
    case TL_VALUE_ARRAY: return NULL;
    case TL_VALUE_STRING: return is_json_text(value->as.string, value->size) ? value->as.string : NULL;
    case TL_VALUE_BOOL: return value->as.u ? "true" : "false";
    case TL_VALUE_F32: text_print(number, capacity, "%.9g", value->as.f); return number;
    case TL_VALUE_F64: text_print(number, capacity, "%.17g", value->as.f); return number;
    case TL_VALUE_I8:
    case TL_VALUE_I16:
    case TL_VALUE_I32:
    case TL_VALUE_I64: text_print(number, capacity, "%" PRId64, value->as.i); return number;
    default: text_print(number, capacity, "%" PRIu64, value->as.u); return number;
    }
}

/* Web UIs trust these digests of a file's tensor bytes, which a conversion may change or reorder. */
static bool is_stale(const char *key) {
    return !strcmp(key, "modelspec.hash_sha256") || !strcmp(key, "sshs_model_hash") || !strcmp(key, "sshs_legacy_hash");
}

static void add_pair(convert_output *output, const char *key, const char *value) {
    output->metadata[2 * output->metadata_count] = key;
    output->metadata[2 * output->metadata_count++ + 1] = value;
}

/* transformers and accelerate refuse a file whose metadata names no format. */
static tl_status add_metadata(conversion *self, convert_output *output, const char *prefix, tl_error *error) {
    const tl_checkpoint_info *info = &self->source->info;
    output->metadata = arena_allocate(&self->memory, info->metadata_count + 1, 2 * sizeof *output->metadata);
    if (!output->metadata) return OUT_OF_MEMORY(error);
    const char *format = "pt", *example = NULL;
    add_pair(output, "format", format);
    for (size_t i = 0; i < info->metadata_count; i++) {
        if (!text_starts_with(info->metadata[i]->key, prefix)) continue;
        char number[32];
        const char *key = info->metadata[i]->key + strlen(prefix);
        const char *value = value_text(&info->metadata[i]->value, number, sizeof number);
        if (value == number && !(value = arena_text(&self->memory, number, strlen(number))))
            return OUT_OF_MEMORY(error);
        if (!value || !is_json_text(key, strlen(key)))
            example = key;
        else if (strcmp(key, "format") == 0)
            output->metadata[1] = strcmp(info->format, "safetensors") == 0 ? value : format;
        else if (!is_stale(key))
            add_pair(output, key, value);
    }
    if (!example) return TL_OK;
    return text_list_warn(&self->warnings, error, "left out metadata that safetensors cannot hold, such as \"%s\"",
                          example);
}

/* Takes the selected tensors under `prefix`. */
static tl_status add_output(conversion *self, const model *from, const char *prefix, const char *wrapper,
                            const bool *selected, tl_error *error) {
    const tl_checkpoint_info *info = &self->source->info;
    const size_t length = strlen(prefix);
    size_t count = 0;
    for (size_t i = 0; i < info->tensor_count; i++)
        count += selected[i] && text_starts_with(info->tensors[i]->name, prefix);
    if (!count && length)
        return text_list_warn(&self->warnings, error, "no tensor of %.*s is selected, so it gets no weights",
                              (int)length - 1, prefix);

    convert_output *output = &self->outputs[self->output_count++];
    char *folder = arena_text(&self->memory, prefix, length), *file = arena_allocate(&self->memory, MAX_NAME, 1);
    output->tensors = arena_allocate(&self->memory, count + 1, sizeof *output->tensors);
    output->sources = arena_allocate(&self->memory, count + 1, sizeof *output->sources);
    if (!folder || !file || !output->tensors || !output->sources) return OUT_OF_MEMORY(error);
    if (length) folder[length - 1] = '/';
    output->folder = folder;
    text_print(file, MAX_NAME, "%s%s", convert_stem(from->entry->shown), convert_extension(self));
    output->name = file;
    for (size_t i = 0; i < info->tensor_count; i++) {
        const char *name = info->tensors[i]->name;
        if (selected[i] && text_starts_with(name, prefix))
            TRY(add_tensor(self, output, i, name + length + strlen(wrapper), error));
    }
    return add_metadata(self, output, prefix, error);
}

tl_status convert_plan(conversion *self, bool to_folder, tl_error *error) {
    const tl_checkpoint_info *info = &self->source->info;
    const size_t count = to_folder ? self->found.model_count : 1;
    bool *selected = arena_allocate(&self->memory, info->tensor_count + 1, sizeof *selected);
    self->outputs = arena_allocate(&self->memory, count, sizeof *self->outputs);
    if (!selected || !self->outputs) return OUT_OF_MEMORY(error);

    const char *wrapper = info->wrapper ? info->wrapper : "";
    TRY(choose_tensors(self, &wrapper, selected, error));
    for (const model *from = self->found.models; from < self->found.models + count; from++)
        TRY(add_output(self, from, to_folder ? from->prefix : "", wrapper, selected, error));
    if (strcmp(info->format, "gguf") != 0) return TL_OK;
    return text_list_warn(&self->warnings, error,
                          "the tensors keep the names and layouts that they have in GGUF, which may not be those of "
                          "transformers or diffusers");
}
