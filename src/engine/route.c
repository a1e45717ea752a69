#include "engine/route.h"

#include "base/arithmetic.h"

static const uint64_t SAMPLE_BYTES = 256 * MIB;

/* A trial leaves its sample uncached, which a small model would notice at its next start. */
static const uint64_t MIN_TRIAL_BYTES = 4 * GIB;

/* The share of the CPU cores beyond which they, not the disk, may be what holds buffered reads back. */
static const double SATURATED = 0.7;

/* What direct reads must gain to be worth a cold start next time. */
static const double MIN_DIRECT_GAIN = 1.5;

void trial_observe(trial *self, const trial_sample *sample) {
    if (self->phase > TRIAL_TRYING_DIRECT || sample->direct != (self->phase == TRIAL_TRYING_DIRECT)) return;
    if (!self->bytes) self->began = sample->began;
    self->bytes += sample->bytes;
    self->cpu_seconds += sample->cpu_seconds;
    const double seconds = sample->ended - self->began;
    if (self->bytes < SAMPLE_BYTES || seconds <= 0) return;

    const double rate = (double)self->bytes / seconds;
    if (sample->direct) {
        self->phase = rate >= MIN_DIRECT_GAIN * self->buffered_rate ? TRIAL_DIRECT_WON : TRIAL_BUFFERED_WON;
        return;
    }
    const bool saturated = self->cpu_seconds >= SATURATED * sample->cores * seconds;
    *self = (trial){.phase = saturated && sample->bytes_left >= MIN_TRIAL_BYTES ? TRIAL_TRYING_DIRECT : TRIAL_WATCHING,
                    .buffered_rate = rate};
}

static route buffered(const char *reason) {
    return (route){.mode = TL_IO_BUFFERED, .reason = reason};
}

static route direct(const char *reason) {
    return (route){.mode = TL_IO_DIRECT, .reason = reason};
}

static route choose_on_host(const route_facts *facts) {
    if (facts->kind == VOLUME_RAM) return buffered("the file system is in RAM");
    if (facts->way == IO_WRITE && facts->small_file)
        return buffered("a small file is written faster through the page cache");
    if (facts->way == IO_WRITE) return direct("a direct write takes no RAM and leaves nothing to sync");
    if (facts->cached) return buffered("already in the page cache");

    /* The program needs some of what is available for itself. */
    const bool has_room = facts->ram_needed <= facts->ram_available / 10 * 8;
    if (volume_is_remote(facts->kind) && facts->repeated && has_room && !facts->unified)
        return buffered("streamed weights are cached, to cross the network once");
    if (facts->kind == VOLUME_NETWORK) return direct("buffered reads cannot keep up with a network volume");
    if (volume_is_remote(facts->kind)) return direct("a bucket mount is fastest with long, direct runs");
    if (facts->way == IO_DISCARD) return direct("the bytes are not kept");
    if (facts->unified) return direct("the GPU shares RAM, so a cached copy would take its room");
    if (!has_room) return direct("RAM has no room to cache the model");
    if (facts->trial.phase == TRIAL_TRYING_DIRECT)
        return direct("a trial, since buffered reads saturated the CPU cores");
    if (facts->trial.phase == TRIAL_DIRECT_WON) return direct("buffered reads cannot keep up with this disk");
    return buffered("RAM has room to cache it for the next start");
}

route route_choose(const route_facts *facts) {
    if (facts->asked != TL_IO_AUTO) return (route){.mode = facts->asked, .reason = "asked for"};
    route chosen = choose_on_host(facts);
    chosen.try_gds =
        facts->gds == TL_GDS_PREFER || (facts->gds == TL_GDS_AUTO && facts->gds_fits && chosen.mode == TL_IO_DIRECT);
    return chosen;
}

bool route_drops_cache(const route_facts *facts) {
    return facts->unified && facts->asked == TL_IO_AUTO && facts->way == IO_READ && facts->kind != VOLUME_RAM;
}
