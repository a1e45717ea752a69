#include "support/support.h"

#include <stdio.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/text.h"
#include "support/machine.h"

void check_status(tl_status got, tl_status wanted, const char *words, const tl_error *error, const char *file,
                  int line) {
    const bool has_message = got != TL_OK && got != TL_PENDING;
    if (got == wanted && (!has_message || (error->code == got && strstr(error->message, words)))) return;
    print_error("wanted status %d with \"%s\"; got %d: %s\n", wanted, words, got, has_message ? error->message : "");
    _fail(file, line);
}

static char scratch_folder[512];
static pid_t scratch_owner;
static arena scratch_names;

static void remove_scratch(void) {
    if (getpid() == scratch_owner) remove_tree(scratch_folder);
    arena_release(&scratch_names);
}

const char *scratch_path(const char *name) {
    if (!scratch_owner) {
        const char *parent = getenv("TMPDIR");
        text_print(scratch_folder, sizeof scratch_folder, "%s/tensorlift-test-XXXXXX", parent ? parent : "/tmp");
        assert_non_null(mkdtemp(scratch_folder));
        scratch_owner = getpid();
        assert_int_equal(atexit(remove_scratch), 0);
    }
    char path[1024];
    text_print(path, sizeof path, "%s/%s", scratch_folder, name);
    return arena_text(&scratch_names, path, strlen(path));
}

uint8_t *noise(size_t size, uint64_t seed) {
    uint8_t *bytes = malloc(size + sizeof seed);
    if (!bytes) abort();
    uint64_t state = seed * 0x9E3779B97F4A7C15 + 1;
    for (size_t at = 0; at < size; at += sizeof state) {
        state ^= state << 13, state ^= state >> 7, state ^= state << 17;
        memcpy(bytes + at, &state, sizeof state);
    }
    return bytes;
}

const char *scratch_file(const char *name, const void *bytes, size_t size) {
    const char *path = scratch_path(name);
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
    return path;
}
