/* Whatever happens to a file, it is a miss. */
#include "c/kv/fixture.h"

enum { VERSION_AT = 8, VERSION_END = 16 };

static void copy_file(const char *from, const char *to) {
    static char bytes[1 << 20];
    FILE *in = fopen(from, "rb"), *out = fopen(to, "wb");
    assert_true(in && out);
    const size_t size = fread(bytes, 1, sizeof bytes, in);
    assert_true(fwrite(bytes, 1, size, out) == size && !fclose(in) && !fclose(out));
}

static void flip_in_turn(long end, long step) {
    const char *good = scratch_path("good");
    tl_kv *store = open_store((tl_kv_options){0});
    assert_put(store, "pa", "oo");
    copy_file(path_of('a'), good);
    for (long at = 0; at < end; at += step) {
        const bool unknown = at >= VERSION_AT && at < VERSION_END;
        flip_byte(path_of('a'), at);
        assert_get(store, "a", unknown ? "F" : "d");
        assert_int_equal(is_on_disk('a'), unknown);
        copy_file(good, path_of('a'));
    }
    assert_get(store, "a", "o");
    tl_kv_close(store);
}

static void test_every_byte_of_a_tiny_entry_flipped_in_turn(void **state) {
    (void)state;
    layer_size = 100;
    flip_in_turn((long)entry_size(), 1);
}

static void test_every_byte_of_a_padded_header_flipped_in_turn(void **state) {
    (void)state;
    layer_size = 32768;
    flip_in_turn(4096, 1);
}

static int compressed(void **state) {
    element = TL_DTYPE_BF16;
    on_cpu(state);
    layer_size = 32768;
    return 0;
}

static int uncompressed(void **state) {
    element = 0;
    return on_cpu(state);
}

static void test_every_byte_of_a_version_2_header_and_of_a_frames_flipped_in_turn(void **state) {
    (void)state;
    flip_in_turn(4096 + 16, 1);
}

static void test_a_byte_flipped_anywhere_in_the_frames(void **state) {
    (void)state;
    layer_size = 300000;
    flip_in_turn(4096 + (long)(layers * layer_size * 11 / 16), 5003);
}

static void test_neither_version_passes_for_the_other(void **state) {
    (void)state;
    tl_kv *store = open_store((tl_kv_options){0});
    for (int version = 1; version <= 2; version++) {
        element = version == 2 ? TL_DTYPE_BF16 : 0;
        assert_put(store, "a", "o");
        FILE *file = fopen(path_of('a'), "r+b");
        assert_true(file && !fseek(file, VERSION_AT, SEEK_SET) && fgetc(file) == version);
        assert_true(!fseek(file, VERSION_AT, SEEK_SET) && fputc(3 - version, file) != EOF && !fclose(file));
        assert_get(store, "a", "d");
    }
    tl_kv_close(store);
}

/* Blocks of zeros have frames of one size, which only their seeds tell apart. */
static void test_a_frame_from_another_place_or_key_is_damage(void **state) {
    (void)state;
    enum { FRAME = 16 };
    static uint8_t zeros[65536];
    const tl_kv_part parts[] = {{{device, zeros, 0, NULL}, sizeof zeros, .dtype = element},
                                {{device, zeros, 0, NULL}, sizeof zeros, .layer = 1, .dtype = element}};
    const tl_kv_block blocks[] = {{{"a", 1}, parts, 2, NULL, 0}, {{"b", 1}, parts, 2, NULL, 0}};
    layer_size = sizeof zeros;
    tl_kv *store = open_store((tl_kv_options){0});
    for (int other_key = 0; other_key < 2; other_key++) {
        tl_kv_job *job;
        assert_ok(tl_kv_put(store, blocks, 2, NULL, &job, &error));
        assert_ok(tl_kv_job_wait(job, 60, NULL, &error));
        tl_kv_job_destroy(job);
        assert_int_equal(files_in(folder, ".kv").bytes, 2 * (4096 + 2 * FRAME));
        uint8_t frame[FRAME];
        FILE *from = fopen(path_of(other_key ? 'b' : 'a'), "rb"), *to = fopen(path_of('a'), "r+b");
        assert_true(!fseek(from, 4096 + (other_key ? 0 : FRAME), SEEK_SET) && fread(frame, FRAME, 1, from));
        assert_true(!fseek(to, 4096, SEEK_SET) && fwrite(frame, FRAME, 1, to) && !fclose(from) && !fclose(to));
        assert_get(store, "a", "d");
    }
    tl_kv_close(store);
}

static void test_verifying_and_lookups_remove_damaged_version_2_entries(void **state) {
    (void)state;
    tl_kv *store = open_store((tl_kv_options){0});
    assert_put(store, "abc", "ooo");
    assert_int_equal(truncate(path_of('a'), 20000), 0);
    assert_lookup(store, "a", "d");
    flip_byte(path_of('b'), 30000);
    tl_kv_usage *usage;
    const tl_kv_survey_options options = {sizeof options, &folder, 1, .verify = true};
    assert_ok(tl_kv_survey(engine, &options, &usage, &error));
    assert_true(usage->entries == 1 && usage->damaged_entries == 1 && !usage->foreign_entries);
    tl_free(usage);
    assert_get(store, "abc", "aao");
    tl_kv_close(store);
}

static void test_a_byte_flipped_in_any_checksum_unit_of_any_layer(void **state) {
    (void)state;
    layers = 3, layer_size = 200000;
    flip_in_turn((long)entry_size(), 20011);
}

static void test_swapped_checksum_units_or_layers_are_damage(void **state) {
    (void)state;
    enum { SUM_UNIT = 65536 };
    layer_size = 2 * SUM_UNIT;
    tl_kv *store = open_store((tl_kv_options){0});
    uint8_t *bytes = noise(4 * SUM_UNIT, 'a');
    for (size_t size = SUM_UNIT; size <= 2 * SUM_UNIT; size += SUM_UNIT) {
        assert_put(store, "a", "o");
        FILE *file = fopen(path_of('a'), "r+b");
        assert_true(file && !fseek(file, 4096, SEEK_SET));
        assert_true(fwrite(bytes + size, size, 1, file) && fwrite(bytes, size, 1, file) && !fclose(file));
        assert_get(store, "a", "d");
    }
    free(bytes);
    tl_kv_close(store);
}

static void test_a_file_of_any_other_length_is_damage_even_to_a_lookup(void **state) {
    (void)state;
    layer_size = 10;
    tl_kv *store = open_store((tl_kv_options){0});
    for (off_t size = 0; size <= (off_t)entry_size() + 1; size += size == (off_t)entry_size() - 1 ? 2 : 1) {
        assert_put(store, "a", "o");
        assert_int_equal(truncate(path_of('a'), size), 0);
        assert_lookup(store, "a", "d");
        assert_false(is_on_disk('a'));
    }
    tl_kv_close(store);
}

static void test_what_a_power_cut_leaves_is_put_again(void **state) {
    (void)state;
    tl_kv *store = open_store((tl_kv_options){0});
    assert_put(store, "a", "o");
    assert_true(!truncate(path_of('a'), 0) && !truncate(path_of('a'), (off_t)entry_size()));
    assert_put(store, "a", "o");
    assert_get(store, "a", "o");
    tl_kv_close(store);
}

static void test_another_keys_entry_or_layout_is_foreign_until_a_put_replaces_it(void **state) {
    (void)state;
    tl_kv *store = open_store((tl_kv_options){0});
    assert_put(store, "ab", "oo");
    char first[1024];
    text_print(first, sizeof first, "%s", path_of('a'));
    copy_file(first, path_of('b'));
    assert_lookup(store, "b", "F");
    assert_get(store, "b", "F");
    layers = 4, layer_size = 500;
    assert_get(store, "a", "F");
    assert_true(is_on_disk('a') && is_on_disk('b'));
    assert_put(store, "ab", "oo");
    assert_get(store, "ab", "oo");
    tl_kv_close(store);
}

static void test_not_even_a_put_replaces_an_unknown_version(void **state) {
    (void)state;
    tl_kv *store = open_store((tl_kv_options){0});
    assert_put(store, "a", "o");
    flip_byte(path_of('a'), VERSION_AT);
    assert_put(store, "a", "F");
    flip_byte(path_of('a'), VERSION_AT);
    assert_get(store, "a", "o");
    tl_kv_close(store);
}

static void test_a_pipe_or_a_folder_in_an_entrys_place_is_foreign(void **state) {
    (void)state;
    assert_int_equal(mkfifo(scratch_path("pipe"), 0600), 0); /* first, since on Windows it skips the test */
    tl_kv *store = open_store((tl_kv_options){0});
    assert_true(!rename(scratch_path("pipe"), path_of('a')) && !mkdir(path_of('b'), 0700));
    assert_get(store, "ab", "FF");
    tl_kv_close(store);
}

static void test_damage_never_reaches_ram(void **state) {
    (void)state;
    tl_kv *plain = open_store((tl_kv_options){0}), *store = open_store((tl_kv_options){.ram = MIB});
    assert_put(plain, "a", "o");
    flip_byte(path_of('a'), 1500);
    assert_get(store, "a", "d");
    assert_get(store, "a", "a");
    assert_int_equal(stats_of(store)->ram_bytes, 0);
    tl_kv_close(plain);
    tl_kv_close(store);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, uncompressed, tear_down_fixture)
#define COMPRESSED(name) cmocka_unit_test_setup_teardown(name, compressed, tear_down_fixture)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_every_byte_of_a_tiny_entry_flipped_in_turn),
        TEST(test_every_byte_of_a_padded_header_flipped_in_turn),
        TEST(test_a_byte_flipped_in_any_checksum_unit_of_any_layer),
        TEST(test_swapped_checksum_units_or_layers_are_damage),
        TEST(test_a_file_of_any_other_length_is_damage_even_to_a_lookup),
        TEST(test_what_a_power_cut_leaves_is_put_again),
        TEST(test_another_keys_entry_or_layout_is_foreign_until_a_put_replaces_it),
        TEST(test_not_even_a_put_replaces_an_unknown_version),
        TEST(test_a_pipe_or_a_folder_in_an_entrys_place_is_foreign),
        TEST(test_damage_never_reaches_ram),
        COMPRESSED(test_every_byte_of_a_version_2_header_and_of_a_frames_flipped_in_turn),
        COMPRESSED(test_a_byte_flipped_anywhere_in_the_frames),
        COMPRESSED(test_neither_version_passes_for_the_other),
        COMPRESSED(test_a_frame_from_another_place_or_key_is_damage),
        COMPRESSED(test_verifying_and_lookups_remove_damaged_version_2_entries),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
