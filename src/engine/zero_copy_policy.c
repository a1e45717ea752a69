#include "engine/zero_copy_policy.h"

#include "base/arithmetic.h"

static const double SAMPLE_BYTES = 12 * (double)MIB;
static const double FADING_BYTES = 2 * (double)GIB;

/* The driver registers and unregisters under one lock, which on an H100 passes about this much. */
static const double MAX_MAPPED_RATE = 30e9;

/* Until a release has been timed. Unlike registering, it takes as long for small pages as for huge folios. */
static const double RELEASE_RATE = 115e9;

/* The first windows overlap nothing, so they are not counted. */
enum { WARM_UP_WINDOWS = 2, TRIAL_WINDOWS = 8 };

/* Workers also submit and wait, so they stage less than their reads' CPU time suggests. */
static const double STAGING_EFFICIENCY = 0.85;

static const char *const COPYING_WINS = "the CPU cores copy it faster than the driver registers it";

static void add_sample(rate_meter *self, uint64_t bytes, double seconds) {
    const double kept = FADING_BYTES / (FADING_BYTES + (double)bytes);
    *self = (rate_meter){self->bytes * kept + (double)bytes, self->seconds * kept + seconds};
}

static double seconds_a_byte(const rate_meter *self) {
    return self->seconds / self->bytes;
}

const char *zero_copy_objection(const zero_copy_trial *self, unsigned cores) {
    if (self->pause) return self->why_not;
    if (self->staged.bytes < SAMPLE_BYTES) return "";
    return cores >= MAX_MAPPED_RATE * seconds_a_byte(&self->staged) ? COPYING_WINS : NULL;
}

void zero_copy_pause(zero_copy_trial *self, uint64_t bytes, const char *why_not) {
    self->pause = bytes;
    self->why_not = why_not;
}

void zero_copy_observe_staged(zero_copy_trial *self, uint64_t bytes, double cpu_seconds, bool beside_a_window) {
    add_sample(&self->staged, bytes, cpu_seconds);
    if (beside_a_window) self->mapped.bytes += (double)bytes;
    self->pause -= smaller(self->pause, bytes);
}

/* PCIe's rate is not needed. Cores that could pass the mapped rate either do, or fill the link, which is no worse. */
void zero_copy_observe_window(zero_copy_trial *self, uint64_t bytes, double seconds, unsigned cores) {
    if (self->pause) return;
    add_sample(&self->mapped, bytes, seconds);
    if (++self->windows == WARM_UP_WINDOWS) self->mapped = (rate_meter){0};
    if (self->windows < TRIAL_WINDOWS) return;
    const double releasing = self->releasing.bytes > 0 ? seconds_a_byte(&self->releasing) : 1 / RELEASE_RATE;
    if (seconds_a_byte(&self->mapped) + releasing <= seconds_a_byte(&self->staged) / (STAGING_EFFICIENCY * cores))
        return;

    /* The next file may lie in larger folios, so it is tried again, ever more rarely. */
    *self = (zero_copy_trial){.staged = self->staged, .losses = self->losses + 1};
    zero_copy_pause(self, GIB << smaller(3 * (uint64_t)self->losses - 3, 18), COPYING_WINS);
}

void zero_copy_observe_release(zero_copy_trial *self, uint64_t bytes, double seconds) {
    if (self->windows) add_sample(&self->releasing, bytes, seconds);
}
