#include "storage/http/retry.h"

#include <math.h>

/* A URL that has never worked is more likely wrong than down, and its user wants to hear soon. */
enum { FIRST_CONTACT_ATTEMPTS = 3, FIRST_REPLY_ATTEMPTS = 7, OPTIONAL_ATTEMPTS = 3 };

static const double FIRST_DELAY = 0.1, MAX_DELAY = 5, MAX_FIRST_STALL = 8;

http_fault fault_of_status(int status) {
    if (status == 429 || status == 503) return FAULT_BUSY;
    const bool servers_own = status >= 500 && status != 501 && status != 505;
    return servers_own || status == 408 || status == 425 ? FAULT_TRANSIENT : FAULT_PERMANENT;
}

double retry_delay(const retry_state *info) {
    if (info->fault == FAULT_PERMANENT) return -1;
    if (info->fault == FAULT_SLOW) return 0;
    const unsigned attempts = info->fault == FAULT_UNREACHABLE ? FIRST_CONTACT_ATTEMPTS : FIRST_REPLY_ATTEMPTS;
    if (info->is_optional && info->fault != FAULT_BUSY && info->failures >= OPTIONAL_ATTEMPTS) return -1;
    if (!info->has_worked && info->fault != FAULT_BUSY && info->failures >= attempts) return -1;

    /* Jitter keeps workers that failed together from retrying together. */
    const double backoff = fmin(FIRST_DELAY * exp2(info->failures - 1), MAX_DELAY);
    const double delay = info->retry_after + backoff * (1 + info->jitter) / 2;
    return delay < info->time_left || (info->retry_after > 0 && info->retry_after <= info->quota_time_left) ? delay
                                                                                                            : -1;
}

double retry_min_rate(bool can_resume, double sibling_rate) {
    const double min_resumable_rate = 32 << 10, min_stream_rate = 4 << 10, max_sibling_ratio = 16;
    return can_resume ? fmax(min_resumable_rate, sibling_rate / max_sibling_ratio) : min_stream_rate;
}

double retry_stall_limit(unsigned failures, double timeout, double time_left) {
    /* It doubles, since some servers are silent while they fetch the file themselves. */
    const double first = fmin(timeout / 4, MAX_FIRST_STALL);
    return fmax(first, fmin(first * exp2(failures), time_left));
}
