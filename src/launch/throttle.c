#include "launch/throttle.h"

#include <math.h>

/* Under the 10% that is promised, since the kernel's read-ahead goes on a little after each request. */
static const double MAX_SHARE = 0.07;

/* Credit carries a burst of small reads, but not a load. Debt is bounded so that one stall does not end the work. */
static const double MAX_CREDIT = 0.1, MAX_DEBT = 0.5;

static const double WINDOW_SECONDS = 0.05;

/* Only main threads are seen to wait. A program that reads this share of our bytes has other threads at work. */
static const double BULK_SHARE = 0.25;

void throttle_observe(throttle *self, const throttle_sample *sample) {
    self->credit += MAX_SHARE * sample->seconds;
    if (sample->reading && sample->blocked) self->credit -= sample->seconds;
    if (sample->reading && !sample->blocked) self->uncharged_seconds += sample->seconds;
    self->seconds += sample->seconds;
    self->our_bytes += sample->our_bytes;
    self->their_bytes += sample->their_bytes;
    if (self->seconds >= WINDOW_SECONDS && self->our_bytes) {
        const bool is_bulk = (double)self->their_bytes >= BULK_SHARE * (double)self->our_bytes;
        *self = (throttle){.credit = self->credit - (is_bulk ? self->uncharged_seconds : 0)};
    }
    self->credit = fmax(-MAX_DEBT, fmin(self->credit, MAX_CREDIT));
}

double throttle_pause(const throttle *self) {
    return fmax(0, -self->credit / MAX_SHARE);
}
