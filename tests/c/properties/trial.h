/* One example of a property: an engine with settings chosen by chance, on the device under test. */
#ifndef TESTS_PROPERTIES_TRIAL_H
#define TESTS_PROPERTIES_TRIAL_H

#include "base/arithmetic.h"
#include "base/text.h"
#include "support/support.h"

typedef struct trial {
    tl_engine *engine;
    tl_device *device;
    const char *folder; /* empty at first */
    tl_io modes[6];     /* those that this device and folder offer */
    size_t mode_count;
} trial;

/* Chance, which depends on the example's number alone. */
uint64_t below(uint64_t limit);
bool one_in(uint64_t cases);
#define PICK(array) ((array)[below(COUNT_OF(array))])

/* From 0 to `most`. Small sizes are as likely as large ones, and those around a power of two likelier than others. */
uint64_t any_size(uint64_t most);
tl_io any_mode(const trial *self);
void shuffle(uint64_t *numbers, size_t count); /* fills them with 0, 1, 2... in any order */

/* Device memory, and on the host what it should hold: at first the same noise. */
typedef struct canvas {
    tl_memory memory;
    uint8_t *expected;
    uint64_t size;
} canvas;

canvas canvas_make(const trial *on, uint64_t size);
tl_memory canvas_at(const canvas *self, uint64_t offset);
void canvas_check_and_free(canvas *self); /* every byte, so also those that nothing should have touched */

void assert_same_bytes(const uint8_t *found, const uint8_t *expected, uint64_t size);

/* The properties. */
void load_gives_the_bytes_of_a_plain_read(const trial *on);
void what_was_saved_loads_the_same(const trial *on);
void what_was_converted_loads_the_same(const trial *on);
void a_changed_tlpack_is_reported_and_never_loads_wrongly(const trial *on);
void a_held_block_has_its_bytes_whatever_the_order_and_budget(const trial *on);
void get_gives_what_was_put_however_either_is_scattered(const trial *on);

#endif
