/* soak_on_gpu FOLDER ADDRESS mock|real: the soak's C process. test_soak.py says what it reads and answers. */
#include <malloc.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/text.h"
#include "os/thread.h"
#include "support/mock.h"
#include "support/support.h"
#include "system/soak/activities.h"

enum { THREADS = 6, MAX_BYTES = 8 << 20 };

static atomic_uint done[ACTIVITIES];
static double deadline;

/* Returns its size. */
static size_t read_file(const truth *model, const char *name, uint8_t *out, size_t capacity) {
    const place path = in_folder(model, name);
    FILE *file = fopen(path.text, "rb");
    REQUIRE(file && out, path.text);
    const size_t size = fread(out, 1, capacity, file);
    fclose(file);
    return size;
}

static truth read_truth(const char *folder, const char *address, bool on_mock) {
    truth model = {folder, address, malloc(MAX_BYTES), .on_mock = on_mock};
    for (size_t i = 0; i < TENSORS; i++) {
        char name[32];
        text_print(name, sizeof name, "%zu.weight", i);
        const uint64_t start = model.starts[i];
        model.starts[i + 1] = start + read_file(&model, name, model.bytes + start, MAX_BYTES - start);
    }
    struct stat large;
    REQUIRE(stat(in_folder(&model, "large").text, &large) == 0, "there is no large matrix");
    model.large = malloc((size_t)large.st_size);
    model.row_bytes = read_file(&model, "large", model.large, (size_t)large.st_size) / LARGE_ROWS;
    return model;
}

static void *repeat(void *argument) {
    actor *self = argument;
    while (os_now() < deadline) {
        const unsigned chosen = below(self, ACTIVITIES);
        activities[chosen].run(self);
        done[chosen]++;
    }
    return NULL;
}

static void *keep_computing(void *self) {
    while (os_now() < deadline) compute(self);
    return NULL;
}

static void *keep_crowding(void *self) {
    while (os_now() < deadline) crowd(self);
    return NULL;
}

/* The line holds the seconds, and then the neighbours. */
static void run_round(actor *actors, const char *line) {
    os_thread threads[THREADS + 2];
    void *(*work[THREADS + 2])(void *);
    size_t count = 0;
    while (count < THREADS) work[count++] = repeat;
    if (strstr(line, "busy")) work[count++] = keep_computing;
    crowded = strstr(line, "full") != NULL;
    if (crowded) work[count++] = keep_crowding;
    tl_error error;
    deadline = os_now() + strtod(line, NULL);
    for (size_t i = 0; i < count; i++)
        REQUIRE(os_thread_start(&threads[i], "soak", work[i], &actors[i], &error) == TL_OK, error.message);
    for (size_t i = 0; i < count; i++) os_thread_join(threads[i]);
}

static void answer(actor *self) {
    static const char *const sights[SIGHTS] = {"zero_copy",         "zero_copy_get", "compressed_on_gpu",
                                               "compressed_in_ram", "cached_expert", "no_room"};
    sightings[ZERO_COPY] += has_used_zero_copy(self);
    malloc_trim(0);
    const struct mallinfo2 heap = mallinfo2();
    printf("{\"heap\": %zu", heap.uordblks + heap.hblkhd);
    for (size_t i = 0; i < ACTIVITIES; i++) printf(", \"%s\": %u", activities[i].name, atomic_exchange(&done[i], 0));
    for (size_t i = 0; i < SIGHTS; i++)
        printf("%s\"%s\": %u", i ? ", " : ", \"seen\": {", sights[i], atomic_exchange(&sightings[i], 0));
    printf("}}\n");
    fflush(stdout);
}

int main(int count, char **arguments) {
    REQUIRE(count == 4, "give a folder, an address, and mock or real");
    const mock_driver *driver = strcmp(arguments[3], "mock") ? NULL : mock_cuda();
    const truth model = read_truth(arguments[1], arguments[2], driver);
    const size_t descriptors = open_descriptors();
    site shared = site_open(&model, "cuda", "kv", USUAL_CAPACITY);
    actor actors[THREADS + 2];
    for (unsigned i = 0; i < THREADS + 2; i++) actors[i] = (actor){.site = &shared, .seed = i};
    load_kernels(actors);

    for (char line[64]; fgets(line, sizeof line, stdin); answer(actors)) run_round(actors, line);

    /* A worker that a cancel left behind frees the last of an engine. A real driver keeps descriptors of its own. */
    site_close(&shared);
    for (const double limit = os_now() + 60; driver && (driver->count("live") || open_descriptors() > descriptors);
         os_sleep(0.01))
        REQUIRE(os_now() < limit, "a descriptor, or a handle of the driver's, outlived every engine");
    free(model.bytes);
    free(model.large);
    return 0;
}
