/* A scan and not a parse: Python writes Infinity and NaN into configurations, which JSON parsers refuse. */
#include <string.h>

#include "base/builder.h"
#include "checkpoint/convert.h"

/* The end of the string that starts at `quote`. */
static const char *after_string(const char *quote) {
    const char *at = quote + 1;
    while (*at && *at != '"') at += at[0] == '\\' && at[1] ? 2 : 1;
    return at + (*at != '\0');
}

static const char *after_space(const char *text) {
    return text + strspn(text, " \t\r\n");
}

/* What replaces the value of a member, or NULL. Both start at their quotes. */
static const char *new_value(const char *key, const char *value, int depth, tl_dtype dtype) {
    static const char *const names[] = {"\"float32\"", "\"float16\"", "\"bfloat16\""};
    if (depth == 1 && *value == '"' && text_starts_with(key, "\"" CONFIG_WEIGHTS_KEY "\"")) return "null";
    if (!dtype || !(text_starts_with(key, "\"dtype\"") || text_starts_with(key, "\"torch_dtype\""))) return NULL;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (text_starts_with(value, names[i])) return names[dtype == TL_DTYPE_F32 ? 0 : dtype == TL_DTYPE_F16 ? 1 : 2];
    return NULL;
}

char *convert_config(const char *text, size_t *size, tl_dtype dtype) {
    builder out = {0};
    const char *copied = text;
    int depth = 0, quantisation_depth = 0; /* its types describe tensors that a cast leaves alone */
    for (const char *at = text; *at;) {
        if (*at != '"') {
            depth += (*at == '{') - (*at == '}');
            if (*at == '}' && depth < quantisation_depth) quantisation_depth = 0;
            at++;
            continue;
        }
        const char *key = at;
        at = after_space(after_string(at));
        if (*at != ':' || quantisation_depth) continue;
        at = after_space(at + 1);
        if (*at == '{' && text_starts_with(key, "\"quantization")) quantisation_depth = depth + 1;
        const char *value = new_value(key, at, depth, dtype);
        if (!value) continue;
        builder_add(&out, copied, (size_t)(at - copied));
        builder_add(&out, value, strlen(value));
        copied = at = after_string(at);
    }
    builder_add(&out, copied, *size - (size_t)(copied - text));
    *size = out.size;
    return builder_finish(&out);
}
