/* The engine's threads other than workers: the watchdog, the fence poller and those that pin RAM. */
#pragma once

#include "base/error.h"
#include "os/thread.h"

/* How often a stall or an interrupt is looked for. */
#define TICK_SECONDS 0.05

/* It starts when it is first needed. */
typedef struct helper {
    os_thread thread;
    os_condition wake;
    bool started, idle, called, stopping;
} helper;

/* Pinning is mostly the kernel's clearing of fresh pages, at about 5 GB/s on a core. */
enum { MAX_PINNERS = 6 };

typedef struct pinned_pool {
    helper threads[MAX_PINNERS];
    unsigned named; /* threads that have taken their place in that array */
    struct pinned_block *queue;
    os_condition advanced; /* a block has been pinned, or has failed */
} pinned_pool;

tl_status helper_start(tl_engine *engine, helper *self, const char *name, void *(*run)(void *), tl_error *error);
void helper_call(helper *self);                                     /* it looks again at once */
void helper_sleep(tl_engine *engine, helper *self, double seconds); /* or until it is called */
void helper_stop(tl_engine *engine, helper *self);                  /* unlocks meanwhile */

void pinned_stop(tl_engine *engine); /* unlocks meanwhile */
tl_status poller_call(tl_engine *engine, tl_error *error);
tl_status watchdog_watch(tl_engine *engine, tl_error *error); /* starts it or wakes it */
tl_status stall_error(const tl_engine *engine, const char *subject, tl_error *error);
