#include "launch/throttle.h"

#include <math.h>

/* Under the 10% that is promised, since the kernel's read-ahead goes on a little after each request. */
static const double MAX_SHARE = 0.07;

/* Credit carries a burst of small reads, but not a load. Debt is bounded so that one stall does not end the work. */
static const double MAX_CREDIT = 0.1, MAX_DEBT = 0.5;

static const double WINDOW_SECONDS = 0.05;

/* Only main threads are seen to wait. A program that reads this share of our bytes has other threads at work. */
static const double BULK_SHARE = 0.25;

/* A program that hardly computes shows no progress by which to tell its usual waits from ours. */
static const double MAX_USUAL = 0.5, LEARN_SECONDS = 0.15, FADE_SECONDS = 2;

/* Each second in which the program computed would have come with some waiting anyway, which is refunded. */
static void end_window(throttle *self) {
    const bool is_bulk = (double)self->their_bytes >= BULK_SHARE * (double)self->our_bytes;
    const double usual = fmin(self->usual, MAX_USUAL);
    const double refund = fmin(self->blocked_seconds, self->free_seconds * usual / (1 - usual));
    *self = (throttle){.credit = self->credit + (is_bulk ? -self->free_seconds : refund), .usual = self->usual};
}

void throttle_observe(throttle *self, const throttle_sample *sample) {
    const bool charged = sample->reading && sample->blocked;
    self->credit += (MAX_SHARE - charged) * sample->seconds;
    if (sample->reading) *(charged ? &self->blocked_seconds : &self->free_seconds) += sample->seconds;

    /* It fades during reads, so that a new pause must confirm it. */
    const double weight = fmin(1, sample->seconds / (sample->reading ? FADE_SECONDS : LEARN_SECONDS));
    self->usual += weight * ((sample->blocked && !sample->reading) - self->usual);
    self->seconds += sample->seconds;
    self->our_bytes += sample->our_bytes;
    self->their_bytes += sample->their_bytes;
    if (self->seconds >= WINDOW_SECONDS && self->our_bytes) end_window(self);
    self->credit = fmax(-MAX_DEBT, fmin(self->credit, MAX_CREDIT));
}

double throttle_pause(const throttle *self) {
    return fmax(0, -self->credit / MAX_SHARE);
}
