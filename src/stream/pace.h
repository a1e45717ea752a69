/* How much of a model's transfers its compute hides, from the times between the uses of its blocks. Pure functions. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Zeroed, it is ready. */
typedef struct pace {
    unsigned uses;
    double bytes, seconds, idle_seconds; /* of this pass */
    bool known;
    unsigned starved_passes; /* in a row, since the share last changed */
    double hidden_share;
} pace;

/* One block's use, until the next began. The device was idle for part of it, waiting for that block. */
void pace_add(pace *self, uint64_t bytes, double seconds, double idle_seconds);

/* Whether the device has waited notably in this pass. */
bool pace_is_starved(const pace *self, uint64_t model_bytes);

/* True if the hidden share has changed. A `link_rate` of 0 leaves it alone. Storage serves what passes `ram_share` of
 * the model, so no more than that is hidden if the device has waited. */
bool pace_end_pass(pace *self, double link_rate, double ram_share);

/* The share of the model's bytes that can cross PCIe in each pass at no cost. */
double pace_hidden_share(const pace *self);
