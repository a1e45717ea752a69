/* Storage that a test steers: it can block, fail, and tell how it was used. */
#ifndef TESTS_SUPPORT_SCRIPTED_H
#define TESTS_SUPPORT_SCRIPTED_H

#include "engine/engine.h"
#include "support/support.h"

/* The test owns it, and keeps it until the file has closed. */
typedef struct script {
    const uint8_t *bytes;
    bool cached_fraction;
    atomic_bool blocked;        /* reads wait for this to clear, deaf to cancellation, as on a dead mount */
    _Atomic uint64_t fail_from; /* if not 0, a read that reaches past this offset fails */
    atomic_uint inside, most_inside, reads, runs, open_runs, backward_steps, huge_fills;
    _Atomic uint64_t bytes_read;
    atomic_bool closed;
} script;

storage_file *scripted_file(script *self, uint64_t size, volume_kind kind, const char *volume);

/* Adds a copy of the spans as one batch. */
tl_status add_extents(tl_transfer *transfer, direction way, const extent *extents, size_t count, tl_error *error);

/* Ends an engine's short timeout once it has done its job, since on a busy machine healthy work could exceed it. */
void raise_timeout(tl_engine *engine);

/* Fails the test unless the condition comes true within a generous time. */
#define await_that(condition)                                                                                          \
    for (unsigned tries = 0; !(condition); tries++) pause_or_fail(tries, #condition)
void pause_or_fail(unsigned tries, const char *condition);

#endif
