/* Staging buffers that are pinned in groups. */
#include "c/engine/rig.h"

static const tl_transfer_options LARGE = {.total_bytes = GIB};

static rig open_rig(void) {
    return rig_open("cuda:0", (tl_engine_options){.threads = 8, .requests = 24, .staging = 32 * MIB});
}

/* With that many reads under way at once. */
static void load(const rig *self, volume_kind kind, tl_transfer_options options, unsigned reads) {
    script volume = {.bytes = self->bytes, .cached_fraction = kind == VOLUME_DISK, .blocked = true};
    storage_file *file = scripted_file(&volume, RIG_BYTES, kind, "volume");
    memset(rig_view(self), 0, RIG_BYTES);
    tl_transfer *transfer = rig_start(self, file, 0, RIG_BYTES, options);
    await_that(volume.inside >= reads);
    volume.blocked = false;
    rig_finish(self, transfer, 0, RIG_BYTES);
    storage_release(file);
    await_that(volume.closed);
}

static void test_only_a_long_load_pins_several_buffers_in_a_call(void **state) {
    (void)state;
    for (int is_long = 0; is_long < 2; is_long++) {
        rig self = open_rig();
        load(&self, VOLUME_DISK, is_long ? LARGE : PLAIN, 8);
        const size_t calls = self.driver->count("cuMemHostRegister_v2"), buffers = self.driver->count("pinned") / MIB;
        assert_true(is_long ? buffers >= 2 * calls : buffers == calls);
        rig_close(&self);
    }
}

static void test_groups_give_way_whole_to_another_devices_buffers(void **state) {
    (void)state;
    tl_error error;
    rig self = open_rig(), other = self;
    self.driver->set("DEVICES", "h100,h100");
    assert_ok(tl_device_open(self.engine, "cuda:1", &other.memory.device, &error));
    assert_ok(tl_memory_allocate(other.memory.device, RIG_BYTES, &other.memory, &error));
    for (int round = 0; round < 2; round++) {
        load(&self, VOLUME_DISK, LARGE, 8);
        load(&other, VOLUME_NETWORK, LARGE, 24);
        assert_true(self.driver->count("pinned") <= 32 * MIB);
    }
    tl_memory_free(other.memory);
    rig_close(&self);
}

static void test_a_group_that_is_made_in_part_serves(void **state) {
    (void)state;
    rig self = rig_open("cuda:0", (tl_engine_options){.threads = 8, .staging = 32 * MIB});
    script volume = {.bytes = self.bytes, .cached_fraction = true};
    storage_file *file = scripted_file(&volume, RIG_BYTES, VOLUME_DISK, "volume");
    self.driver->set("FAIL", "cuEventCreate:3"); /* the whole's, its first slice's, and then its second's */
    rig_finish(&self, rig_start(&self, file, 0, MIB, LARGE), 0, MIB);
    assert_int_equal(self.driver->count("pinned"), 4 * MIB);
    storage_release(file);
    rig_close(&self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_only_a_long_load_pins_several_buffers_in_a_call),
        cmocka_unit_test(test_groups_give_way_whole_to_another_devices_buffers),
        cmocka_unit_test(test_a_group_that_is_made_in_part_serves),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
