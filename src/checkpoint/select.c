/* Picking tensors by name. */
#include <string.h>

#include "checkpoint/catalog.h"

static const char *first_name(const tl_checkpoint *checkpoint) {
    return checkpoint->info.tensor_count ? checkpoint->tensors[0].name : "(it has none)";
}

tl_status tl_checkpoint_find(const tl_checkpoint *checkpoint, const char *name, size_t *tensor, tl_error *error) {
    const size_t found = name_table_find(&checkpoint->by_name, name);
    if (found == NO_SUCH_NAME)
        return FAIL(error, TL_ERROR_NOT_FOUND, "the checkpoint has no tensor \"%s\". Its names look like: %s", name,
                    first_name(checkpoint));
    *tensor = found;
    return TL_OK;
}

/* Takes one character, or one byte of invalid UTF-8, from a string that is not at its end. */
static uint32_t next_character(const char **text) {
    uint32_t code;
    const size_t width = text_decode(*text, strnlen(*text, 4), &code);
    if (!width) code = (uint8_t) * *text;
    *text += width ? width : 1;
    return code;
}

/* Moves past one item of a pattern, other than a star. A bracket that never closes is an ordinary character. */
static bool item_matches(const char **pattern, uint32_t character) {
    const uint32_t first = next_character(pattern);
    const bool negated = **pattern == '!' || **pattern == '^';
    const char *at = *pattern + negated, *end = first == '[' && *at ? strchr(at + 1, ']') : NULL;
    if (!end) return first == '?' || first == character;

    bool listed = false;
    while (at < end) {
        uint32_t low = next_character(&at), high = low;
        if (*at == '-' && at + 1 < end) at++, high = next_character(&at);
        listed |= low <= character && character <= high;
    }
    *pattern = end + 1;
    return listed != negated;
}

/* Only the last star is ever tried again, so no pattern takes more than its length times the name's. */
static bool matches(const char *pattern, const char *name) {
    const char *after_star = NULL, *star_end = NULL;
    while (*name) {
        if (*pattern == '*') {
            after_star = ++pattern;
            star_end = name;
        } else if (!*pattern || !item_matches(&pattern, next_character(&name))) {
            if (!after_star) return false;
            next_character(&star_end);
            pattern = after_star;
            name = star_end;
        }
    }
    return !pattern[strspn(pattern, "*")];
}

static bool select_matching(const tl_checkpoint *checkpoint, const char *pattern, bool *selected) {
    const size_t equal = name_table_find(&checkpoint->by_name, pattern);
    bool any = equal != NO_SUCH_NAME;
    if (any) selected[equal] = true;
    if (!strpbrk(pattern, "*?[")) return any;
    for (size_t i = 0; i < checkpoint->info.tensor_count; i++)
        if (matches(pattern, checkpoint->tensors[i].name)) any = selected[i] = true;
    return any;
}

tl_status tl_checkpoint_select(const tl_checkpoint *checkpoint, const char *const *patterns, size_t count,
                               bool *selected, tl_error *error) {
    for (size_t i = 0; i < checkpoint->info.tensor_count; i++) selected[i] = false;
    for (size_t i = 0; i < count; i++)
        if (!select_matching(checkpoint, patterns[i], selected))
            return FAIL(error, TL_ERROR_ARGUMENT,
                        "no tensor matches \"%s\". A pattern must cover a whole name, with * for any text; the names "
                        "look like: %s",
                        patterns[i], first_name(checkpoint));
    return TL_OK;
}

static bool takes(const char *prefix, size_t length, const char *name) {
    if (strncmp(name, prefix, length) != 0) return false;
    return !length || prefix[length - 1] == '.' || name[length] == '.' || !name[length];
}

tl_status tl_checkpoint_place(const tl_checkpoint *checkpoint, const char *const *prefixes, size_t count,
                              size_t *choice, tl_error *error) {
    for (size_t i = 0; i < checkpoint->info.tensor_count; i++) choice[i] = count;
    for (size_t prefix = 0; prefix < count; prefix++) {
        const size_t length = strlen(prefixes[prefix]);
        bool any = !length;
        for (size_t i = 0; i < checkpoint->info.tensor_count; i++) {
            if (!takes(prefixes[prefix], length, checkpoint->tensors[i].name)) continue;
            if (choice[i] == count || strlen(prefixes[choice[i]]) <= length) choice[i] = prefix;
            any = true;
        }
        if (!any)
            return FAIL(error, TL_ERROR_ARGUMENT,
                        "no tensor's name starts with \"%s\". A prefix ends at a dot; the names look like: %s",
                        prefixes[prefix], first_name(checkpoint));
    }
    return TL_OK;
}
