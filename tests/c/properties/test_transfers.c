/* Properties that hold for any layout and any settings, on every device. TENSORLIFT_TEST_EXAMPLES sets how many
 * examples each gets on each device, and the same number gives the same examples. */
#include <stdio.h>

#include "c/device/conformance/conformance.h"
#include "c/properties/trial.h"
#include "os/file.h"
#include "support/gds_machine.h"
#include "support/machine.h"

enum { USUAL_EXAMPLES = 4 };

static uint64_t chance;
static char under_way[256]; /* for a failure to name */

/* SplitMix64. */
uint64_t below(uint64_t limit) {
    uint64_t bits = chance += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return (bits ^ bits >> 31) % limit;
}

bool one_in(uint64_t cases) {
    return below(cases) == 0;
}

uint64_t any_size(uint64_t most) {
    const uint64_t power = UINT64_C(1) << below(65 - (unsigned)__builtin_clzll(most | 1));
    return (one_in(3) ? power - 1 + below(3) : below(2 * power)) % (most + 1);
}

tl_io any_mode(const trial *self) {
    return self->modes[below(self->mode_count)];
}

void shuffle(uint64_t *numbers, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const size_t other = below(i + 1);
        numbers[i] = i;
        numbers[i] = numbers[other];
        numbers[other] = i;
    }
}

canvas canvas_make(const trial *on, uint64_t size) {
    tl_error error;
    canvas made = {.expected = noise(size + 1, below(UINT32_MAX)), .size = size + 1};
    assert_ok(tl_memory_allocate(on->device, made.size, &made.memory, &error));
    assert_ok(tl_memory_write(made.memory, made.expected, made.size, &error));
    return made;
}

tl_memory canvas_at(const canvas *self, uint64_t offset) {
    tl_memory place = self->memory;
    place.offset += offset;
    return place;
}

void canvas_check_and_free(canvas *self) {
    tl_error error;
    uint8_t *found = malloc(self->size);
    assert_ok(tl_memory_read(self->memory, found, self->size, &error));
    assert_same_bytes(found, self->expected, self->size);
    tl_memory_free(self->memory);
    free(self->expected);
    free(found);
}

void assert_same_bytes(const uint8_t *found, const uint8_t *expected, uint64_t size) {
    if (!memcmp(found, expected, size)) return;
    unsigned at = 0;
    while (found[at] == expected[at]) at++;
    fail_msg("byte %u of %u is wrong", at, (unsigned)size);
}

static bool offers_direct_io(void) {
    const char *path = scratch_file("probe", "", 0);
    os_file file, direct = OS_NO_FILE;
    assert_int_equal(os_file_open(path, &file), 0);
    const bool offered = LINUX_BUILD && !os_file_reopen(file, path, true, false, &direct);
    os_file_close(direct);
    os_file_close(file);
    return offered;
}

static trial with_modes(void) {
    trial found = {.modes = {TL_IO_DEFAULT, TL_IO_AUTO, TL_IO_BUFFERED}, .mode_count = 3};
    if (!offers_direct_io()) return found;
    found.modes[found.mode_count++] = TL_IO_DIRECT;
#if !defined(TENSORLIFT_PORTABLE) && !defined(_WIN32)
    if (!subject_mock || !text_starts_with(subject, "cuda")) return found;
    mock_library("libcufile.so.0");
    gds_machine_make();
    setenv("MOCK_CUFILE_WAY", "nvidia-fs", 1);
    found.modes[found.mode_count++] = TL_IO_GDS;
    found.modes[found.mode_count++] = TL_IO_CUFILE;
#endif
    return found;
}

static tl_engine_options any_settings(void) {
    tl_engine_options settings = {.size = sizeof settings, .gds_min_file_size = 1};
    settings.gds = one_in(2) && subject_mock ? TL_GDS_PREFER : TL_GDS_AUTO;
    settings.threads = 1 + (uint32_t)below(5);
    settings.requests = (uint32_t)below(4);
    settings.chunk_size = one_in(4) ? 2 * MIB : MIB;
    settings.staging = settings.chunk_size * (1 + any_size(8));
    settings.read_ahead = one_in(4) ? 0 : any_size(8 * MIB);
    return settings;
}

static void try_examples(void (*property)(const trial *on)) {
    const char *asked = getenv("TENSORLIFT_TEST_EXAMPLES");
    const unsigned count = asked ? (unsigned)strtoul(asked, NULL, 10) : USUAL_EXAMPLES;
    trial next = with_modes();
    tl_error error;
    for (unsigned example = 0; example < count; example++) {
        chance = (uint64_t)example << 32;
        for (const char *letter = subject; *letter; letter++) chance += (uint8_t)*letter; /* others on each device */
        const tl_engine_options settings = any_settings();
        text_print(under_way, sizeof under_way, "example %u", example);
        next.folder = scratch_path(under_way);
        assert_int_equal(os_folder_make(next.folder, 0700), 0);
        assert_ok(tl_engine_create(&settings, &next.engine, &error));
        assert_ok(tl_device_open(next.engine, subject, &next.device, &error));
        property(&next);
        tl_engine_destroy(next.engine);
        remove_tree(next.folder);
    }
    *under_way = '\0';
}

static void try_if_asked(void (*property)(const trial *on)) {
    if (!getenv("TENSORLIFT_TEST_EXAMPLES")) skip_because("`make test-properties` tries it");
    try_examples(property);
}

static int name_the_failure(void **state) {
    (void)state;
    if (*under_way) print_error("it was %s on %s\n", under_way, subject);
    return 0;
}

static void test_load_gives_the_bytes_of_a_plain_read(void **state) {
    (void)state;
    try_examples(load_gives_the_bytes_of_a_plain_read);
}

static void test_what_was_saved_loads_the_same(void **state) {
    (void)state;
    try_examples(what_was_saved_loads_the_same);
}

static void test_get_gives_what_was_put_however_either_is_scattered(void **state) {
    (void)state;
    try_examples(get_gives_what_was_put_however_either_is_scattered);
}

static void test_what_was_converted_loads_the_same(void **state) {
    (void)state;
    try_if_asked(what_was_converted_loads_the_same);
}

static void test_a_changed_tlpack_is_reported_and_never_loads_wrongly(void **state) {
    (void)state;
    try_if_asked(a_changed_tlpack_is_reported_and_never_loads_wrongly);
}

static void test_a_held_block_has_its_bytes_whatever_the_order_and_budget(void **state) {
    (void)state;
    try_if_asked(a_held_block_has_its_bytes_whatever_the_order_and_budget);
}

static int run_properties(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(test_load_gives_the_bytes_of_a_plain_read, name_the_failure),
        cmocka_unit_test_teardown(test_what_was_saved_loads_the_same, name_the_failure),
        cmocka_unit_test_teardown(test_get_gives_what_was_put_however_either_is_scattered, name_the_failure),
        cmocka_unit_test_teardown(test_what_was_converted_loads_the_same, name_the_failure),
        cmocka_unit_test_teardown(test_a_changed_tlpack_is_reported_and_never_loads_wrongly, name_the_failure),
        cmocka_unit_test_teardown(test_a_held_block_has_its_bytes_whatever_the_order_and_budget, name_the_failure),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(int count, char **arguments) {
    return run_on_devices(run_properties, count, arguments);
}
