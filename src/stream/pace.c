#include "stream/pace.h"

#include <math.h>

/* The first blocks wait for the first reads, and for the framework to load its libraries. */
enum { WARM_UP_USES = 2 };

static const double NOTABLE_IDLE = 0.05, MIN_SAMPLE_SHARE = 1.0 / 32;

/* Transfers that just fit beside the compute still stall it now and then. */
static const double USABLE_LINK = 0.85;

/* A new plan pins RAM anew, so the share only falls, and by this much at least. */
static const double NOTABLE_FALL = 0.7;

/* The first pass under a new plan still makes its copies. If the next two wait as well, the transfers overlap less than
 * their total suggests, as when few slots are free to fetch ahead. */
enum { MAX_STARVED_PASSES = 3 };
static const double MIN_SHARE = 0.02;

void pace_add(pace *self, uint64_t bytes, double seconds, double idle_seconds) {
    if (self->uses < WARM_UP_USES) {
        self->uses++;
        return;
    }
    self->bytes += (double)bytes;
    self->seconds += seconds;
    self->idle_seconds += idle_seconds;
}

bool pace_is_starved(const pace *self, uint64_t model_bytes) {
    return self->bytes >= MIN_SAMPLE_SHARE * (double)model_bytes && self->idle_seconds > NOTABLE_IDLE * self->seconds;
}

bool pace_end_pass(pace *self, double link_rate, double ram_share) {
    const pace pass = *self;
    self->bytes = self->seconds = self->idle_seconds = 0;
    self->starved_passes = link_rate > 0 && pace_is_starved(&pass, 0) ? self->starved_passes + 1 : 0;
    if (!self->starved_passes) return false;
    double share = fmin(USABLE_LINK * link_rate * (pass.seconds - pass.idle_seconds) / pass.bytes, ram_share);
    if (self->known && self->starved_passes >= MAX_STARVED_PASSES) share = fmin(share, self->hidden_share / 2);
    if (share < MIN_SHARE) share = 0;
    if (self->known && share >= NOTABLE_FALL * self->hidden_share) return false;
    self->known = true;
    self->starved_passes = 0;
    self->hidden_share = share;
    return true;
}

double pace_hidden_share(const pace *self) {
    return self->known ? self->hidden_share : 1;
}
