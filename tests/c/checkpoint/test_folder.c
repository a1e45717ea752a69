#include "support/support.h"

#include "base/arithmetic.h"
#include "checkpoint/folder.h"

#define ST ".safetensors"
#define SHARDS "model-00001-of-00002" ST " model-00002-of-00002" ST
#define UNET "diffusion_pytorch_model"

typedef struct example {
    const char *listing, *variant;
    tl_status status;
    const char *outcome; /* the name that is chosen, or words of the message */
} example;

static void check(const example *examples, size_t count) {
    for (const example *next = examples; next < examples + count; next++) {
        tl_error error;
        text_list names = {0};
        char *listing = text_copy(next->listing);
        for (char *rest, *name = strtok_r(listing, " ", &rest); name; name = strtok_r(NULL, " ", &rest))
            assert_ok(text_list_add(&names, name, &error));
        folder_choice choice;
        assert_fails(folder_choose("dir", &names, next->variant, &choice, &error), next->status, next->outcome);
        if (next->status == TL_OK) assert_string_equal(choice.name, next->outcome);
        text_list_release(&names);
        free(listing);
    }
}

static void test_the_obvious_checkpoint_is_chosen(void **state) {
    (void)state;
    static const example examples[] = {
        {"config.json pytorch_model.bin model" ST " onnx/", NULL, TL_OK, "model" ST},
        {SHARDS " consolidated" ST " model" ST ".index.json", NULL, TL_OK, "model" ST ".index.json"},
        {SHARDS " model" ST " model" ST ".index.json", NULL, TL_OK, "model" ST},
        {"layers-0" ST " layers-1" ST " wan" ST ".index.json", NULL, TL_OK, "wan" ST ".index.json"},
        {"model" ST "-00001-of-00001" ST " model" ST ".index.json", NULL, TL_OK, "model" ST ".index.json"},
        {"model-00002-of-00002" ST " model-00001-of-00002" ST, NULL, TL_OK, "model-00001-of-00002" ST},
        {UNET ".fp16" ST " " UNET ST " " UNET ".non_ema" ST, NULL, TL_OK, UNET ST},
        {UNET ".fp16" ST " " UNET ".bin", NULL, TL_OK, UNET ".fp16" ST},
        {"adapter_model" ST " MODEL.SafeTensors", NULL, TL_OK, "MODEL.SafeTensors"},
        {"._ae.sft ae.sft .cache/", NULL, TL_OK, "ae.sft"},
        {"model" ST " model.gguf", NULL, TL_OK, "model" ST},
        {"mmproj-F16.gguf imatrix.gguf gemma-Q4_0.gguf", NULL, TL_OK, "gemma-Q4_0.gguf"},
        {"a.gguf b.gguf.part a.gguf.crdownload", NULL, TL_OK, "a.gguf"},
        {"LICENSE Modelfile README.md download", NULL, TL_OK, "download"},
    };
    check(examples, COUNT_OF(examples));
}

static void test_a_variant_is_a_whole_word_of_the_name(void **state) {
    (void)state;
    static const char quantisations[] = "l-Q4_K.gguf l-Q4_K_M.gguf l-BF16.gguf l.f16.gguf mmproj-F16.gguf Q8_0/ "
                                        "l-IQ4_XS-00002-of-00002.gguf l-IQ4_XS-00001-of-00002.gguf";
    static const example examples[] = {
        {quantisations, "q4_k", TL_OK, "l-Q4_K.gguf"},
        {quantisations, "Q4_K_M", TL_OK, "l-Q4_K_M.gguf"},
        {quantisations, "F16", TL_OK, "l.f16.gguf"},
        {quantisations, "mmproj", TL_OK, "mmproj-F16.gguf"},
        {quantisations, "IQ4_XS", TL_OK, "l-IQ4_XS-00001-of-00002.gguf"},
        {quantisations, "Q8_0", TL_OK, "Q8_0/"},
        {quantisations, "Q4", TL_ERROR_ARGUMENT, "no variant \"Q4\". It holds: l-BF16.gguf, l-IQ4_XS-00001"},
        {"model" ST " model.fp16" ST, "fp16", TL_OK, "model.fp16" ST},
        {"model" ST " consolidated" ST, "consolidated", TL_OK, "consolidated" ST},
        {UNET "-00001-of-00002.fp16" ST " " UNET ".fp16-00002-of-00002" ST " " UNET ST ".index.fp16.json " UNET ST,
         "fp16", TL_OK, UNET ST ".index.fp16.json"},
    };
    check(examples, COUNT_OF(examples));
}

static void test_a_refusal_lists_what_is_there(void **state) {
    (void)state;
    static const example examples[] = {
        {"b-Q8_0.gguf a-Q4_0.gguf", NULL, TL_ERROR_ARGUMENT, "a-Q4_0.gguf, b-Q8_0.gguf"},
        {"model.fp16" ST " model.bf16" ST, NULL, TL_ERROR_ARGUMENT, "model.bf16" ST ", model.fp16" ST},
        {SHARDS " model-00001-of-00003" ST, NULL, TL_ERROR_ARGUMENT, "several checkpoints"},
        {"model" ST ".incomplete lora" ST, NULL, TL_ERROR_FORMAT, "model" ST ".incomplete, an unfinished download"},
        {"3f9a1c.incomplete", NULL, TL_ERROR_FORMAT, "unfinished download"},
        {"pytorch_model.bin training_args.bin", NULL, TL_OK, "pytorch_model.bin"},
        {"pytorch_model.bin pytorch_model.fp16.bin openvino_model.bin tf_model.h5", NULL, TL_OK, "pytorch_model.bin"},
        {"pytorch_model.bin pytorch_model.fp16.bin model" ST, "fp16", TL_OK, "pytorch_model.fp16.bin"},
        {"pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json optimizer.pt rng_state.pth", NULL, TL_OK,
         "pytorch_model.bin.index.json"},
        {"pytorch_model.bin.index.json pytorch_model.bin.index.fp16.json", "fp16", TL_OK,
         "pytorch_model.bin.index.fp16.json"},
        {"pytorch_model.bin.index.json model" ST ".index.json", NULL, TL_OK, "model" ST ".index.json"},
        {"pytorch_model.bin model" ST ".part", NULL, TL_ERROR_FORMAT, "unfinished"},
        {"last.ckpt scheduler.pt logs/", NULL, TL_OK, "last.ckpt"},
        {"a.pt a.ckpt", NULL, TL_ERROR_ARGUMENT, "several checkpoints"},
        {"a.pt tf_model.h5", NULL, TL_ERROR_FORMAT, "the model in dir is tf_model.h5"},
        {"training_args.bin optimizer.pt", NULL, TL_ERROR_ARGUMENT, "holds no model"},
        {"pytorch_model.bin", "fp16", TL_ERROR_ARGUMENT, "no variant"},
        {"tf_model.h5 model.onnx", NULL, TL_ERROR_FORMAT, "only tf_model.h5, model.onnx"},
        {"checkpoint-2/ checkpoint-1/ .git/", NULL, TL_ERROR_NOT_FOUND, "checkpoint-1/, checkpoint-2/"},
        {"", NULL, TL_ERROR_NOT_FOUND, "dir holds no safetensors, GGUF or PyTorch file"},
    };
    check(examples, COUNT_OF(examples));
}

static void test_a_folder_that_was_saved_twice_gives_what_its_library_loads(void **state) {
    (void)state;
    static const example examples[] = {
        {UNET ST " " UNET ST ".index.json " UNET "-00001-of-00001" ST, NULL, TL_OK, UNET ST ".index.json"},
        {UNET ".fp16" ST " " UNET ST ".fp16.index.json", "fp16", TL_OK, UNET ST ".fp16.index.json"},
        {UNET ST ".index.fp16.json " UNET ST ".fp16.index.json", "fp16", TL_OK, UNET ST ".index.fp16.json"},
        {"model.fp16" ST " model" ST ".index.fp16.json", "fp16", TL_OK, "model.fp16" ST},
        {UNET ".ema.fp16" ST " " UNET ".fp16" ST " " UNET ST, "fp16", TL_OK, UNET ".fp16" ST},
        {"model.safetensor model" ST " model.sft", NULL, TL_OK, "model" ST},
    };
    check(examples, COUNT_OF(examples));
}

static void test_what_goes_with_a_model_is_not_taken_for_it(void **state) {
    (void)state;
    static const char repository[] = "BF16/ Q8_0/ UD-Q8_0/ mmproj-BF16.gguf mmproj-F32.gguf imatrix_unsloth.gguf";
    static const example examples[] = {
        {repository, "BF16", TL_OK, "BF16/"},
        {repository, "Q8_0", TL_OK, "Q8_0/"},
        {repository, "mmproj-BF16", TL_OK, "mmproj-BF16.gguf"},
        {repository, "F32", TL_ERROR_ARGUMENT, "mmproj-F32.gguf, BF16/, Q8_0/"},
        {repository, NULL, TL_ERROR_ARGUMENT, "as the variant: BF16/, Q8_0/, UD-Q8_0/"},
        {"l-mmproj_f16.gguf", NULL, TL_ERROR_ARGUMENT, "holds no model"},
        {"l-IQ4_XS-imatrix.gguf l.imatrix.gguf", NULL, TL_OK, "l-IQ4_XS-imatrix.gguf"},
        {"optimizer" ST " scheduler.pt", NULL, TL_ERROR_ARGUMENT, "holds no model"},
        {"optimizer" ST ".index.json ae" ST, NULL, TL_OK, "ae" ST},
        {"adapter_model" ST " adapter_model.bin optimizer" ST " checkpoint-5/", NULL, TL_OK, "adapter_model" ST},
        {"adapter_model" ST " pytorch_model.bin", NULL, TL_OK, "pytorch_model.bin"},
        {"value_head" ST " pytorch_model-00001-of-00002.bin", NULL, TL_OK, "pytorch_model-00001-of-00002.bin"},
        {"value_head" ST " tf_model.h5", NULL, TL_ERROR_FORMAT, "if you mean value_head" ST},
        {UNET ".non_ema" ST " " UNET ".bin", NULL, TL_OK, UNET ".bin"},
        {UNET ".non_ema" ST " " UNET ".bin", "non_ema", TL_OK, UNET ".non_ema" ST},
        {"pytorch_model" ST " pytorch_model.bin", NULL, TL_OK, "pytorch_model" ST},
        {"l.gguf pytorch_model.bin", NULL, TL_OK, "l.gguf"},
    };
    check(examples, COUNT_OF(examples));
}

static void test_a_sibling_is_numbered_as_its_series_is(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"m-00012-of-00012.gguf", "m-00003-of-00012.gguf"},
        {"m-00001-of-000163" ST, "m-00003-of-000163" ST},
        {"m-12-of-12.fp16" ST, "m-3-of-12.fp16" ST},
        {"1-1-of-2_01-OF-04.GGUF", "1-1-of-2_03-OF-04.GGUF"},
    };
    numbering found;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_true(numbering_find(cases[i][0], &found));
        char *third = numbering_rename(cases[i][0], &found, 3);
        assert_string_equal(third, cases[i][1]);
        free(third);
    }
    assert_false(numbering_find("m-3-of-2.gguf", &found));
    assert_false(numbering_find("m-1-of-99999999999999999999.gguf", &found));
    assert_false(numbering_find("best-of-5.gguf", &found));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_obvious_checkpoint_is_chosen),
        cmocka_unit_test(test_a_variant_is_a_whole_word_of_the_name),
        cmocka_unit_test(test_a_refusal_lists_what_is_there),
        cmocka_unit_test(test_a_folder_that_was_saved_twice_gives_what_its_library_loads),
        cmocka_unit_test(test_what_goes_with_a_model_is_not_taken_for_it),
        cmocka_unit_test(test_a_sibling_is_numbered_as_its_series_is),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
