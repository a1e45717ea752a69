#include "storage/cache/policy.h"

#include <math.h>

#include "base/arithmetic.h"

/* A full queue does not show a slow disk: parallel requests end together, the kernel pauses writers for up to 0.2 s,
 * and on a busy machine one writer gets a processor only when many readers rest. So readers wait, until the disk has
 * cost them a second and a quarter of the time that it spent writing. A stalled one earns no more than the second. */
static const double LONGEST_DELAY = 1, SHARE_FORGIVEN = 0.25;

cache_limits cache_limits_for(uint64_t asked, uint64_t disk_bytes) {
    return (cache_limits){.capacity = asked ? asked : disk_bytes / 2, .least_free = smaller(disk_bytes / 10, 16 * GIB)};
}

bool cache_choose_evictions(const cache_tenant *tenants, size_t count, cache_limits limits, uint64_t disk_free,
                            size_t *evict) {
    uint64_t taken = 0, promised = 0;
    for (size_t i = 0; i < count; i++) {
        taken += tenants[i].taken;
        promised += tenants[i].promised;
    }
    for (*evict = 0; taken + promised > limits.capacity || disk_free < limits.least_free + promised; ++*evict) {
        if (*evict == count) return false;
        if (tenants[*evict].in_use) continue;
        taken -= tenants[*evict].taken;
        disk_free += tenants[*evict].taken;
    }
    return true;
}

bool cache_delay_update(cache_delay *self, double now) {
    if (self->waiting)
        self->seconds = fmin(self->seconds + (now - self->at) * self->waiting / self->readers, LONGEST_DELAY);
    self->at = now;
    return self->seconds < LONGEST_DELAY;
}

void cache_delay_note_write(cache_delay *self, double now, double seconds, bool caught_up) {
    cache_delay_update(self, now);
    const double forgiven = fmax(now - self->written_at - seconds, 0) + seconds * SHARE_FORGIVEN;
    self->seconds = caught_up ? 0 : fmax(self->seconds - forgiven, 0);
    self->written_at = now;
}
