/* A scale has a scale's name and belongs to a module with a packed tensor. Both tests are needed: Flux calls its norms'
 * weights "scale", and a packed layer's bias is an ordinary tensor. */
#include "format/scales.h"

#include <string.h>

#include "base/arena.h"
#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/name_table.h"
#include "base/text.h"

/* FP8, a ggml type, or the integers that GPTQ, AWQ, MLX and bitsandbytes pack weights into. */
static bool is_packed(const tl_tensor *tensor) {
    const tl_dtype_info *type = tl_dtype_describe(tensor->dtype);
    if (dtype_converts(type->dtype) || type->dtype == TL_DTYPE_BOOL) return false;
    return (type->quantized || type->block_bytes <= 4) && !text_ends_with_any_case(tensor->name, "scaled_fp8");
}

/* Where the last part of the first `length` characters starts. What comes before it is the module. */
static size_t leaf_start(const char *name, size_t length) {
    while (length && name[length - 1] != '.') length--;
    return length;
}

static bool contains_any(const char *text, const char *const *words) {
    while (*words && !strstr(text, *words)) words++;
    return *words != NULL;
}

static bool ends_with(const char *text, size_t length, const char *suffix) {
    const size_t size = strlen(suffix);
    return length >= size && memcmp(text + length - size, suffix, size) == 0;
}

static bool equals_any(const char *text, size_t length, const char *const *names) {
    while (*names && !(strlen(*names) == length && ends_with(text, length, *names))) names++;
    return *names != NULL;
}

/* A weight is wrong without a tensor of such a name. SCB is bitsandbytes' row scale. */
static bool has_scale_word(const char *text) {
    static const char *const words[] = {"scale", "amax", "absmax", "zero_point", "zeropoint", NULL};
    return contains_any(text, words) || ends_with(text, strlen(text), "SCB");
}

/* The scales of an FP8 attention cache, which sit beside the projections and not in them. */
static const char *const ATTENTION_SCALES[] = {"k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale", NULL};

tl_scale_kind tl_scale_kind_of(const char *name) {
    static const char *const runtime[] = {
        "input_scale",        "activation_scale", "output_scale",      "scale_input",  "scaled_fp8",   "comfy_quant",
        "input_global_scale", "input_zero_point", "output_zero_point", "k_zero_point", "v_zero_point", NULL};
    if (!name) return TL_SCALE_NONE;
    const char *leaf = name + leaf_start(name, strlen(name));
    const size_t length = strlen(leaf), stem = length - (ends_with(leaf, length, "_scale_ub") ? strlen("_ub") : 0);
    if (equals_any(leaf, stem, runtime) || equals_any(leaf, stem, ATTENTION_SCALES) ||
        ends_with(leaf, length, "_input_scale") || ends_with(leaf, length, "_activation_scale"))
        return TL_SCALE_RUNTIME;
    return has_scale_word(name) ? TL_SCALE_WEIGHT : TL_SCALE_NONE;
}

/* Scales, and other parameters of a quantisation: those words are too common to refuse a checkpoint for. */
static bool keeps_dtype(const char *leaf) {
    static const char *const parameters[] = {"quant_map", "zero", "biases", "weight_s_", "codebook", NULL};
    static const char *const weights[] = {"scale_shift", "logit_scale", "layer_scale", NULL};
    return (has_scale_word(leaf) || contains_any(leaf, parameters)) && !contains_any(leaf, weights);
}

static tl_status mark_scale(tl_tensor *tensor, const name_table *packed_modules, arena *scratch, tl_error *error) {
    const size_t length = strlen(tensor->name), leaf = leaf_start(tensor->name, length);
    if (!tensor->convertible || !keeps_dtype(tensor->name + leaf)) return TL_OK;
    char *module = arena_text(scratch, tensor->name, leaf);
    if (!module) return OUT_OF_MEMORY(error);
    bool is_scale = equals_any(tensor->name + leaf, length - leaf, ATTENTION_SCALES) ||
                    name_table_find(packed_modules, module) != NO_SUCH_NAME;

    /* One level further down: "layer.weight.absmax", "layer.input_quantizer._amax". */
    const size_t parent = leaf ? leaf_start(module, leaf - 1) : 0;
    if (text_starts_with(module + parent, "weight") || text_ends_with_any_case(module, "quantizer.")) {
        module[parent] = '\0';
        is_scale |= name_table_find(packed_modules, module) != NO_SUCH_NAME;
    }
    tensor->convertible = !is_scale;
    return TL_OK;
}

static tl_status mark_scales(tl_tensor *tensors, size_t count, name_table *table, arena *scratch, tl_error *error) {
    const char **modules = arena_allocate(scratch, count, sizeof *modules);
    if (!modules) return OUT_OF_MEMORY(error);
    size_t packed = 0;
    for (size_t i = 0; i < count; i++) {
        if (!is_packed(&tensors[i])) continue;
        const char *name = tensors[i].name;
        modules[packed] = arena_text(scratch, name, leaf_start(name, strlen(name)));
        if (!modules[packed++]) return OUT_OF_MEMORY(error);
    }
    TRY(name_table_build(table, modules, packed, sizeof *modules, error));
    for (size_t i = 0; i < count; i++) TRY(mark_scale(&tensors[i], table, scratch, error));
    return TL_OK;
}

tl_status mark_convertible(tl_tensor *tensors, size_t count, tl_error *error) {
    bool any_packed = false;
    for (size_t i = 0; i < count; i++) {
        tensors[i].convertible = dtype_converts(tensors[i].dtype);
        any_packed = any_packed || is_packed(&tensors[i]);
    }
    if (!any_packed) return TL_OK;
    name_table table = {0};
    arena scratch = {0};
    const tl_status status = mark_scales(tensors, count, &table, &scratch, error);
    name_table_release(&table);
    arena_release(&scratch);
    return status;
}
