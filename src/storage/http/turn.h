/* A lock that is held across network calls, so that waiting for it must be open to cancellation. */
#ifndef TL_STORAGE_HTTP_TURN_H
#define TL_STORAGE_HTTP_TURN_H

#include "os/thread.h"
#include "storage/storage.h"

typedef struct http_turn {
    os_mutex lock;
    os_condition freed;
    bool taken;
} http_turn;

void turn_init(http_turn *self);
void turn_destroy(http_turn *self);

/* Waiting counts as progress: whoever has the turn is bound by the timeout. */
tl_status turn_take(http_turn *self, storage_watch *watch, tl_error *error);
void turn_give(http_turn *self);

#endif
