#include "storage/cache/policy.h"

#include <math.h>

#include "base/arithmetic.h"

/* A full queue does not show a slow disk: parallel requests end together, and the kernel pauses writers for up to 0.2
 * s. So readers wait, until that has cost them a quarter of a second and a twentieth of the time. */
static const double LONGEST_DELAY = 0.25, SHARE_FORGIVEN = 0.05;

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
    const double share_lost = self->waiting ? (double)self->waiting / self->readers : 0;
    self->seconds = fmax(self->seconds + (now - self->at) * (share_lost - SHARE_FORGIVEN), 0);
    self->at = now;
    return self->seconds < LONGEST_DELAY;
}
