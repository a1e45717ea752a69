#include "storage/cache/policy.h"

#include "base/arithmetic.h"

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
