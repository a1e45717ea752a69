/* Cancelling blocking storage calls. */
#pragma once

#include <stdatomic.h>

#include "base/error.h"
#include "os/thread.h"

/* Shared by a blocking call and the thread that waits for it. */
typedef struct cancel_token {
    atomic_bool cancelled;
    _Atomic double alive_at; /* time of the last progress; the engine abandons the call `timeout` seconds later */

    /* For a call on the caller's own thread, where nobody else can ask: heartbeats do. */
    const tl_interrupt *interrupt;
} cancel_token;

/* How often a waiting call checks its token. */
#define CANCEL_POLL_SECONDS 0.04

/* All accept NULL. */
void cancel_token_heartbeat(cancel_token *cancel); /* call whenever bytes arrive */
bool cancel_token_is_set(const cancel_token *cancel);
tl_status cancel_token_check(const cancel_token *cancel, tl_error *error);

/* A mutex that is held across network requests, so waiting for it can be cancelled. */
typedef struct cancellable_mutex {
    os_mutex lock;
    os_condition freed;
    bool taken;
} cancellable_mutex;

void cancellable_init(cancellable_mutex *self);
void cancellable_destroy(cancellable_mutex *self);

/* Waiting sends heartbeats, since the holder has its own timeout. */
tl_status cancellable_lock(cancellable_mutex *self, cancel_token *cancel, tl_error *error);
void cancellable_unlock(cancellable_mutex *self);
