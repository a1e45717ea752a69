/* Chooses between two ways to take cached bytes to a GPU: CPU cores copy them into staging buffers, or the driver
 * registers their pages for DMA. Pure functions of measurements. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Sums in which older samples fade. */
typedef struct rate_meter {
    double bytes, seconds;
} rate_meter;

/* An engine's, since a streamed model is many small transfers. Zeroed, it is ready. */
typedef struct zero_copy_trial {
    rate_meter staged;    /* by CPU time */
    rate_meter mapped;    /* by the clock, with what was staged meanwhile */
    rate_meter releasing; /* unregistering, which stops all copies */
    unsigned windows;     /* in `mapped` */
    unsigned losses;
    uint64_t pause;      /* bytes to stage before the next window */
    const char *why_not; /* during a pause */
} zero_copy_trial;

/* Why the next bytes should be staged: "" while that is being measured, and NULL if they should be mapped. */
const char *zero_copy_objection(const zero_copy_trial *self, unsigned cores);

void zero_copy_pause(zero_copy_trial *self, uint64_t bytes, const char *why_not);
void zero_copy_observe_staged(zero_copy_trial *self, uint64_t bytes, double cpu_seconds, bool beside_a_window);
void zero_copy_observe_window(zero_copy_trial *self, uint64_t bytes, double seconds, unsigned cores);
void zero_copy_observe_release(zero_copy_trial *self, uint64_t bytes, double seconds);
