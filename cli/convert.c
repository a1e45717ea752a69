/* tensorlift convert */
#include <stdlib.h>
#include <string.h>

#include "json.h"
#include "loader.h"
#include "output.h"
#include "settings.h"
#include "system.h"

/* "--shard-size 5" would give each tensor a file, and "5" most likely means gigabytes. */
static tl_status read_shard_size(char *text, void *out, tl_error *error) {
    uint64_t *bytes = out;
    TRY(tl_size_parse(text, bytes, error));
    const bool has_unit = text[strspn(text, "0123456789. \t\r\n")] != '\0';
    if (*bytes && (has_unit || *bytes >= 10000)) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "give a size above 0 with its unit, such as 5GB, not \"%s\"", text);
}

static void print_json(const tl_conversion *result, double seconds) {
    json out = {0};
    json_open(&out, NULL, '{');
    json_count(&out, "tensors", result->tensor_count);
    json_count(&out, "bytes", result->bytes);
    json_count(&out, "source_bytes", result->source_bytes);
    json_count(&out, "stored_bytes", result->stored_bytes);
    json_number(&out, "seconds", seconds);
    json_texts(&out, "files", result->files, result->file_count);
    json_texts(&out, "warnings", result->warnings, result->warning_count);
    json_close(&out, '}');
}

static void print_summary(const tl_conversion *result, double seconds) {
    printf("Wrote %zu tensor%s, %s", result->tensor_count, plural(result->tensor_count),
           tl_size_format(result->bytes).text);
    if (result->source_bytes != result->bytes) printf(" from %s", tl_size_format(result->source_bytes).text);
    if (result->stored_bytes < result->bytes) printf(", compressed to %s", tl_size_format(result->stored_bytes).text);
    printf(", in %s: %s\n", time_text(seconds).text, rate_text((double)result->bytes / seconds).text);
    for (size_t i = 0; i < result->file_count; i++) {
        fputs("  ", stdout);
        print_line(stdout, result->files[i]);
    }
}

static tl_status convert_and_report(tl_engine *engine, char **operands, tl_convert_options *options, bool wants_json,
                                    tl_error *error) {
    progress_bar bar;
    options->progress = progress_start(&bar, "converting");
    tl_conversion *result;
    const tl_status status = tl_convert(engine, operands[0], operands[1], options, &result, error);
    progress_erase(&bar);
    TRY(status);
    print_warnings(result->warnings, result->warning_count);
    (wants_json ? print_json : print_summary)(result, now() - bar.started);
    tl_free(result);
    return TL_OK;
}

tl_status convert_command(char **words, tl_error *error) {
    tl_engine_options settings = {0};
    tl_convert_options options = {.size = sizeof options, .interrupt = on_stop};
    word_list only = {0};
    bool wants_json = false;
    const flag flags[] = {
        {"dtype", "T", read_dtype, &options.dtype, "cast to F32, F16 or BF16; FP8 and its scales stay as they are"},
        {"only", "GLOB", read_words, &only, "keep only the tensors that match; may be repeated"},
        {"shard-size", "SIZE", read_shard_size, &options.shard_size, "write shards of this size, and not one file"},
        {"compress", NULL, read_switch, &options.compress, "write .tlpack files into a DEST that is a folder"},
        variant_flag(&options.variant),
        json_flag(&wants_json),
        {0},
    };
    const syntax rules = {
        .command = "convert",
        .operands = "SOURCE DEST",
        .about = "Rewrites a checkpoint as safetensors, whole or not at all. SOURCE is anything that `load` takes.\n"
                 "DEST is a new .safetensors or compressed .tlpack file; or a new or empty folder, which also gets\n"
                 "the configuration and the tokenizer of a model folder. Nothing is ever replaced. A .tlpack\n"
                 "converts back to its original, byte for byte.",
        .min_operands = 2,
        .max_operands = 2,
        .flags = flags,
        .settings = &settings,
    };
    read_command_line(&rules, words);
    options.only = only.items;
    options.only_count = only.count;

    tl_engine *engine = NULL;
    tl_status status = start_engine("convert", &settings, &engine, error);
    if (status == TL_OK) status = convert_and_report(engine, words, &options, wants_json, error);
    tl_engine_destroy(engine);
    free(only.items);
    return status;
}
