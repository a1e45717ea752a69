#include "storage/cancel.h"

void cancel_token_heartbeat(cancel_token *cancel) {
    if (!cancel) return;
    const double now = os_now();
    if (cancel->interrupt && now - cancel->alive_at < CANCEL_POLL_SECONDS) return;
    atomic_store_explicit(&cancel->alive_at, now, memory_order_relaxed);
    if (cancel->interrupt && cancel->interrupt->check(cancel->interrupt->context)) cancel->cancelled = true;
}

bool cancel_token_is_set(const cancel_token *cancel) {
    return cancel && atomic_load_explicit(&cancel->cancelled, memory_order_relaxed);
}

tl_status cancel_token_check(const cancel_token *cancel, tl_error *error) {
    return cancel_token_is_set(cancel) ? FAIL(error, TL_ERROR_CANCELLED, "cancelled") : TL_OK;
}

void cancellable_init(cancellable_mutex *self) {
    os_mutex_init(&self->lock);
    os_condition_init(&self->freed);
    self->taken = false;
}

void cancellable_destroy(cancellable_mutex *self) {
    os_condition_destroy(&self->freed);
    os_mutex_destroy(&self->lock);
}

tl_status cancellable_lock(cancellable_mutex *self, cancel_token *cancel, tl_error *error) {
    os_lock(&self->lock);
    while (self->taken && !cancel_token_is_set(cancel)) {
        cancel_token_heartbeat(cancel);
        os_wait_until(&self->freed, &self->lock, os_now() + CANCEL_POLL_SECONDS);
    }
    const bool ours = !self->taken;
    self->taken = true;
    os_unlock(&self->lock);
    return ours ? TL_OK : FAIL(error, TL_ERROR_CANCELLED, "cancelled");
}

void cancellable_unlock(cancellable_mutex *self) {
    os_lock(&self->lock);
    self->taken = false;
    os_signal(&self->freed);
    os_unlock(&self->lock);
}
