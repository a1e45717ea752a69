#include "support/support.h"

#include "base/arithmetic.h"
#include "format/scales.h"

#define KEPT(tensor, type)                                                                                             \
    { .name = (tensor), .dtype = TL_DTYPE_##type }
#define CONVERTED(tensor, type)                                                                                        \
    { .name = (tensor), .dtype = TL_DTYPE_##type, .convertible = true }

static void check(const tl_tensor *wanted, size_t count) {
    tl_tensor marked[64];
    for (size_t i = 0; i < count; i++) {
        marked[i] = wanted[i];
        marked[i].convertible = !wanted[i].convertible;
    }
    tl_error error;
    assert_ok(mark_convertible(marked, count, &error));
    for (size_t i = 0; i < count; i++)
        if (marked[i].convertible != wanted[i].convertible) fail_msg("%s is marked wrongly", wanted[i].name);
}

static void test_each_schemes_scales_are_kept_and_its_other_floats_converted(void **state) {
    (void)state;
    static const tl_tensor tensors[] = {
        KEPT("scaled_fp8", F8_E4M3),
        KEPT("comfy.weight", F8_E4M3),
        KEPT("comfy.scale_weight", F32),
        KEPT("comfy.scale_input", F32),
        CONVERTED("comfy.bias", F32),
        KEPT("attn.k_proj.weight", F8_E5M2),
        KEPT("attn.k_proj.weight_scale_inv", F32),
        KEPT("attn.k_scale", F32),
        KEPT("experts.up_proj", F8_E4M3),
        KEPT("experts.up_proj_scale", BF16),
        KEPT("gptq.qweight", I32),
        KEPT("gptq.scales", F16),
        CONVERTED("gptq.bias", F16),
        KEPT("mlx.weight", U32),
        KEPT("mlx.scales", F16),
        KEPT("mlx.biases", F16),
        KEPT("bnb.weight", U8),
        KEPT("bnb.weight.absmax", F32),
        KEPT("bnb.weight.nested_quant_map", F32),
        KEPT("int8.weight", I8),
        KEPT("int8.SCB", F32),
        KEPT("int8.input_quantizer._amax", F32),
        KEPT("w4a8.weight", I8),
        KEPT("w4a8.weight_s_channel", F32),
        KEPT("w4a8.weight_codebook", F32),
        KEPT("blk.0.ffn.weight", NVFP4),
        KEPT("blk.0.ffn.scale", F32),
        KEPT("w", F8_E4M3),
        KEPT("w_scale", F32),
        CONVERTED("logit_scale", F32),
        CONVERTED("scale_shift_table", F32),
        CONVERTED("attn.query_norm.scale", BF16),
        CONVERTED("comfy.norm.scale", F32),
        KEPT("double", F64),
    };
    check(tensors, COUNT_OF(tensors));
}

static void test_without_packed_tensors_every_float_converts(void **state) {
    (void)state;
    static const tl_tensor tensors[] = {
        CONVERTED("a.weight", F16),  CONVERTED("a.weight_scale", F32),
        CONVERTED("a.k_scale", F32), KEPT("a.position_ids", I64),
        KEPT("a.mask", BOOL),
    };
    check(tensors, COUNT_OF(tensors));
}

static void test_weight_scales_are_told_from_runtime_scales(void **state) {
    (void)state;
    static const char *const weight[] = {"a.weight_scale", "scales.a.weight", "a.weight.absmax",  "a.SCB",
                                         "a._amax",        "a.zero_point",    "a.weight_scale_ub"};
    static const char *const runtime[] = {
        "scaled_fp8",       "a.comfy_quant",         "a.scale_input",        "a.k_scale",
        "a.input_scale_ub", "a.up_proj_input_scale", "a.input_global_scale", "a.input_zero_point"};
    static const char *const neither[] = {"", "a.weight", "a.biases", "SCBlock.bias", "zero_conv.weight", NULL};
    for (size_t i = 0; i < COUNT_OF(weight); i++) assert_int_equal(tl_scale_kind_of(weight[i]), TL_SCALE_WEIGHT);
    for (size_t i = 0; i < COUNT_OF(runtime); i++) assert_int_equal(tl_scale_kind_of(runtime[i]), TL_SCALE_RUNTIME);
    for (size_t i = 0; i < COUNT_OF(neither); i++) assert_int_equal(tl_scale_kind_of(neither[i]), TL_SCALE_NONE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_schemes_scales_are_kept_and_its_other_floats_converted),
        cmocka_unit_test(test_without_packed_tensors_every_float_converts),
        cmocka_unit_test(test_weight_scales_are_told_from_runtime_scales),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
