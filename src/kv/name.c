#include "kv/name.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "os/system.h"

#define WORD "%016" PRIx64

static uint64_t word_at(const uint8_t *bytes) {
    uint64_t word = 0;
    for (size_t i = 0; i < sizeof word; i++) word = word << 8 | bytes[i];
    return word;
}

kv_name kv_name_of(const sha256_digest *name_space, tl_kv_key key) {
    const sha256_digest both[] = {*name_space, sha256(key.size ? key.bytes : "", key.size)};
    const sha256_digest id = sha256(both, sizeof both);
    return (kv_name){word_at(name_space->bytes), {word_at(id.bytes), word_at(id.bytes + 8)}};
}

/* Lamping and Veach's jump hash. */
size_t kv_name_folder(const kv_name *name, size_t folder_count) {
    uint64_t state = name->id[1], folder = 0;
    for (uint64_t next = 0; next < folder_count; next = ((folder + 1) << 31) / ((state >> 33) + 1)) {
        folder = next;
        state = state * 2862933555777941757U + 1;
    }
    return folder;
}

char *kv_shard_path(const char *folder, unsigned shard) {
    return text_format("%s/%02x", folder, shard);
}

char *kv_entry_path(const char *folder, const kv_name *name) {
    return text_format("%s/%02x/" WORD "-" WORD WORD ".kv", folder, kv_name_shard(name), name->space, name->id[0],
                       name->id[1]);
}

char *kv_draft_path(const char *folder, const kv_name *name, uint64_t writer) {
    uint64_t unique;
    os_random(&unique, sizeof unique);
    return text_format("%s/%02x/" WORD "-" WORD ".draft", folder, kv_name_shard(name), writer, unique);
}

static bool take_word(const char **text, uint64_t *word) {
    static const char digits[] = "0123456789abcdef";
    *word = 0;
    for (size_t i = 0; i < 2 * sizeof *word; i++, ++*text) {
        const char *digit = **text ? strchr(digits, **text) : NULL;
        if (!digit) return false;
        *word = *word << 4 | (uint64_t)(digit - digits);
    }
    return true;
}

static bool take_two_words(const char **text, uint64_t *first, uint64_t *second) {
    return take_word(text, first) && *(*text)++ == '-' && take_word(text, second);
}

bool kv_parse_entry_name(const char *text, kv_name *name) {
    return take_two_words(&text, &name->space, &name->id[0]) && take_word(&text, &name->id[1]) && !strcmp(text, ".kv");
}

bool kv_parse_draft_name(const char *text, uint64_t *writer) {
    return take_two_words(&text, writer, &(uint64_t){0}) && !strcmp(text, ".draft");
}
