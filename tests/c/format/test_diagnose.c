#include "support/support.h"

#include "base/arithmetic.h"
#include "support/headers.h"

/* Archives, pickles and arrays are tested through the command, with files that their own libraries write. */
#define CASE(start, words)                                                                                             \
    { start, sizeof(start) - 1, words }

static void test_what_is_no_checkpoint_is_named(void **state) {
    (void)state;
    static const struct {
        const char *start;
        size_t size;
        const char *words;
    } cases[] = {
        CASE("", "is empty"),
        CASE("\0\0\0\0\0\0\0\0\0\0\0\0", "filled with zeros"),
        CASE("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        CASE("\xEF\xBB\xBFversion https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\n", "Git LFS pointer"),
        CASE("# xet version 0\nfilesize = 9\n", "Xet pointer"),
        CASE("../../blobs/3f9a1c", "link from a hub cache"),
        CASE("\n <!DOCTYPE HTML>\n<title>Sign in</title>", "HTML web page"),
        CASE("\xFF\xFE<\0h\0t\0m\0l\0>\0", "HTML web page"),
        CASE("<?xml version=\"1.0\"?><Error><Code>AccessDenied</Code></Error>", "error message in XML (\"denied\")"),
        CASE("{\"error\":\"Unauthorized\"}", "error message in JSON"),
        CASE("Entry not found", "error message in text"),
        CASE("Not Found", "error message in text"),
        CASE("{\"hidden_size\": 768}", "JSON without a \"weight_map\""),
        CASE("```json\n{\"_class_name\": \"P\"}", "other text, such as a comment"),
        CASE("// mine\n{\"weight_map\": {}}", "other text, such as a comment"),
        CASE("# A model card\n", "is text"),
        CASE("tjgg\3\0\0\0\0\x7D\0\0", "old GGML format"),
        CASE("\x89HDF\r\n\x1A\n\0\0", "HDF5"),
        CASE("\x08\x07\x12\x07pytorch", "ONNX"),
        CASE("\x81\xABtransformer\x84\xA1h\x8C\x01", "Flax"),
        CASE("\x28\xB5\x2F\xFD\x04\x58\0\0\0\0", "zstd"),
        CASE("\x02\0\0\0\0\0\0\0[]more", "starts like safetensors"),
        CASE("\0\0\0\0\0\0\0\x10{}", "bytes in a safetensors header"),
        CASE("\x9C\x01\xE3\x77\x02\xB4\x5A\x11\x05\xC8", "not safetensors, GGUF or a PyTorch checkpoint"),
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        file_image image = {0};
        image_add(&image, cases[i].start, cases[i].size);
        tl_error error;
        assert_fails(parse_image(image, &(header){0}, NULL, &error), TL_ERROR_FORMAT, cases[i].words);
    }
}

static void test_a_servers_response_is_not_quoted(void **state) {
    (void)state;
    static const char response[] = "<Error>expired<AWSAccessKeyId>AKIASECRET</AWSAccessKeyId></Error>";
    file_image image = {0};
    image_add(&image, response, strlen(response));
    tl_error error;
    assert_fails(parse_image(image, &(header){0}, NULL, &error), TL_ERROR_FORMAT, "expired");
    assert_null(strstr(error.message, "SECRET"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_what_is_no_checkpoint_is_named),
        cmocka_unit_test(test_a_servers_response_is_not_quoted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
