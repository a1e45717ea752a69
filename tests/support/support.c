#include "support/support.h"

#include <dirent.h>
#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/text.h"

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

static int remove_entry(const char *path, const struct stat *facts, int type, struct FTW *walk) {
    (void)facts, (void)type, (void)walk;
    return remove(path);
}

static void remove_scratch(void) {
    if (getpid() == scratch_owner) nftw(scratch_folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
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

static size_t entries_in(const char *path) {
    DIR *folder = opendir(path);
    if (!folder) abort();
    size_t count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

size_t open_descriptors(void) {
    return entries_in("/proc/self/fd") - 1; /* less the one that lists them */
}

size_t running_threads(void) {
    return entries_in("/proc/self/task");
}
