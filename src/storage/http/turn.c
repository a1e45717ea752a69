#include "storage/http/turn.h"

#include "storage/http/connection.h"

void turn_init(http_turn *self) {
    os_mutex_init(&self->lock);
    os_condition_init(&self->freed);
    self->taken = false;
}

void turn_destroy(http_turn *self) {
    os_condition_destroy(&self->freed);
    os_mutex_destroy(&self->lock);
}

tl_status turn_take(http_turn *self, storage_watch *watch, tl_error *error) {
    os_lock(&self->lock);
    while (self->taken && !storage_watch_cancelled(watch)) {
        storage_watch_touch(watch);
        os_wait_until(&self->freed, &self->lock, os_now() + HTTP_POLL_SECONDS);
    }
    const bool ours = !self->taken;
    self->taken = true;
    os_unlock(&self->lock);
    return ours ? TL_OK : FAIL(error, TL_ERROR_CANCELLED, "cancelled");
}

void turn_give(http_turn *self) {
    os_lock(&self->lock);
    self->taken = false;
    os_signal(&self->freed);
    os_unlock(&self->lock);
}
