/* What the soak's C threads do at random. Each checks every byte that it is given, and aborts at the first fault. */
#ifndef TESTS_SOAK_ACTIVITIES_H
#define TESTS_SOAK_ACTIVITIES_H

#include "system/soak/actor.h"

enum { ACTIVITIES = 13 };

typedef struct activity {
    const char *name;
    void (*run)(actor *self);
} activity;

extern const activity activities[ACTIVITIES];

/* blocks.c */
void put(actor *self);
void get(actor *self);
void get_large(actor *self);

/* streaming.c */
void stream(actor *self);
void stream_large(actor *self);
void route(actor *self);

/* compute.c */
void dequantize(actor *self);
void load_kernels(actor *self);

/* The neighbours on the GPU. Each call is one spell of keeping a stream busy, or of taking all free memory. */
void compute(actor *self);
void crowd(actor *self);

#endif
