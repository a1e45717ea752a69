/* tensorlift inspect */
#include <inttypes.h>
#include <string.h>

#include "json.h"
#include "loader.h"
#include "output.h"
#include "settings.h"

/* A tokenizer's metadata runs to megabytes; --json gives all of it. */
enum { MAX_ITEMS_SHOWN = 6, MAX_BYTES_SHOWN = 100 };

static void print_json(const tl_checkpoint_info *info) {
    json out = {0};
    json_open(&out, NULL, '{');
    json_text(&out, "format", info->format);
    json_count(&out, "bytes", info->bytes);
    if (info->compressed_bytes) {
        json_count(&out, "compressed_bytes", info->compressed_bytes);
        json_count(&out, "original_bytes", info->original_bytes);
    }
    json_texts(&out, "files", info->files, info->file_count);
    json_metadata(&out, info);
    json_texts(&out, "warnings", info->warnings, info->warning_count);
    json_open(&out, "tensors", '[');
    for (size_t i = 0; i < info->tensor_count; i++) {
        const tl_tensor *tensor = info->tensors[i];
        json_open(&out, NULL, '{');
        json_tensor_fields(&out, tensor, tensor->dtype, tensor->bytes);
        json_count(&out, "file", tensor->file);
        json_count(&out, "offset", tensor->offset);
        if (tensor->strides) {
            json_open(&out, "strides", '[');
            for (uint32_t axis = 0; axis < tensor->rank; axis++) json_count(&out, NULL, tensor->strides[axis]);
            json_close(&out, ']');
        }
        if (tensor->tied) json_text(&out, "tied", tensor->tied->name);
        json_close(&out, '}');
    }
    json_close(&out, ']');
    json_close(&out, '}');
}

static void print_string(const tl_value *value) {
    size_t shown = value->size < MAX_BYTES_SHOWN ? value->size : MAX_BYTES_SHOWN;
    while (shown && (value->as.string[shown] & 0xC0) == 0x80) shown--;
    putchar('"');
    print_bytes(stdout, value->as.string, shown);
    putchar('"');
    if (shown < value->size) printf("... (%s)", tl_size_format(value->size).text);
}

static void print_value(const tl_value *value) {
    switch (value->type) {
    case TL_VALUE_STRING: print_string(value); break;
    case TL_VALUE_BOOL: fputs(value->as.u ? "true" : "false", stdout); break;
    case TL_VALUE_F32:
    case TL_VALUE_F64: printf("%.7g", value->as.f); break;
    case TL_VALUE_I8:
    case TL_VALUE_I16:
    case TL_VALUE_I32:
    case TL_VALUE_I64: printf("%" PRId64, value->as.i); break;
    case TL_VALUE_ARRAY:
        putchar('[');
        for (uint64_t i = 0; i < value->size && i < MAX_ITEMS_SHOWN; i++) {
            const tl_value item = tl_value_item(value, i);
            if (i) fputs(", ", stdout);
            print_value(&item);
        }
        if (value->size > MAX_ITEMS_SHOWN) printf(", ... (%" PRIu64 " items)", value->size);
        putchar(']');
        break;
    default: printf("%" PRIu64, value->as.u);
    }
}

static void print_metadata(const tl_checkpoint_info *info) {
    size_t width = 0;
    for (size_t i = 0; i < info->metadata_count; i++) width = column_width(width, info->metadata[i]->key);
    for (size_t i = 0; i < info->metadata_count; i++) {
        print_cell(info->metadata[i]->key, width);
        print_value(&info->metadata[i]->value);
        putchar('\n');
    }
    if (info->metadata_count) putchar('\n');
}

static void print_tensors(const tl_checkpoint_info *info) {
    size_t name_width = 0, dtype_width = 0;
    for (size_t i = 0; i < info->tensor_count; i++) {
        name_width = column_width(name_width, info->tensors[i]->name);
        dtype_width = column_width(dtype_width, tl_dtype_describe(info->tensors[i]->dtype)->name);
    }
    for (size_t i = 0; i < info->tensor_count; i++) {
        const tl_tensor *tensor = info->tensors[i];
        print_cell(tensor->name, name_width);
        print_cell(tl_dtype_describe(tensor->dtype)->name, dtype_width);
        printf("%7s  [", tl_size_format(tensor->bytes).text);
        for (uint32_t axis = 0; axis < tensor->rank; axis++)
            printf("%s%" PRIu64, axis ? ", " : "", tensor->shape[axis]);
        fputs(tensor->tied ? "]  tied to " : "]", stdout);
        print_line(stdout, tensor->tied ? tensor->tied->name : "");
    }
    if (info->tensor_count) putchar('\n');
}

/* One line for each dtype, in the order of their numbers. */
static void print_dtypes(const tl_checkpoint_info *info) {
    for (tl_dtype last = TL_DTYPE_STORED;;) {
        tl_dtype dtype = TL_DTYPE_STORED;
        uint64_t count = 0, bytes = 0;
        for (size_t i = 0; i < info->tensor_count; i++) {
            const tl_tensor *tensor = info->tensors[i];
            if (tensor->dtype <= last || (count && tensor->dtype > dtype)) continue;
            if (tensor->dtype != dtype) count = bytes = 0;
            dtype = tensor->dtype;
            count++;
            bytes += tensor->bytes;
        }
        if (!count) return;
        printf("  %s in %" PRIu64 " %s tensor%s\n", tl_size_format(bytes).text, count, tl_dtype_describe(dtype)->name,
               plural(count));
        last = dtype;
    }
}

static void print_report(const tl_checkpoint_info *info) {
    print_metadata(info);
    print_tensors(info);
    printf("%zu tensor%s, %s, in %zu %s file%s\n", info->tensor_count, plural(info->tensor_count),
           tl_size_format(info->bytes).text, info->file_count, info->format, plural(info->file_count));
    print_dtypes(info);
    if (info->compressed_bytes)
        printf("  compressed to %s, %.2f times smaller\n", tl_size_format(info->compressed_bytes).text,
               (double)info->original_bytes / (double)info->compressed_bytes);
    for (size_t i = 0; i < info->file_count; i++) {
        fputs("  ", stdout);
        print_line(stdout, info->files[i]);
    }
}

tl_status inspect_command(char **words, tl_error *error) {
    source from = {0};
    bool wants_json = false;
    const flag flags[] = {variant_flag(&from.variant), json_flag(&wants_json), {0}};
    const syntax rules = {
        .command = "inspect",
        .operands = "SOURCE",
        .about = "Lists a checkpoint's metadata and tensors, from its headers alone. Shapes are outermost first.",
        .min_operands = 1,
        .max_operands = 1,
        .flags = flags,
        .settings = &from.settings,
    };
    read_command_line(&rules, words);

    tl_status status = start_engine(rules.command, &from.settings, &from.engine, error);
    if (status == TL_OK) status = source_open(&from, words[0], error);
    if (status == TL_OK) (wants_json ? print_json : print_report)(from.info);
    source_close(&from);
    return status;
}
