/* The examinations. Each runs in a child process of its own, as an os_probe whose argument is a `visit`. */
#ifndef TL_DOCTOR_PROBES_H
#define TL_DOCTOR_PROBES_H

#include <tensorlift/doctor.h>

#include "doctor/facts.h"
#include "doctor/notes.h"

typedef struct visit {
    size_t source, variant, device, cache; /* how far from its start these texts follow it; 0 for NULL */
    tl_engine_options settings;            /* but for their texts */
    double deadline;                       /* on os_now's clock; the child is killed soon after */
    bool sampled;                          /* the device's probe should time the load of `model` */
    source_facts model;
} visit;

tl_status probe_source(const void *argument, void *result, tl_error *error); /* gives source_facts */
tl_status probe_device(const void *argument, void *result, tl_error *error); /* gives device_facts */

/* These give notes. */
tl_status probe_gpus(const void *argument, void *result, tl_error *error);
tl_status probe_gds(const void *argument, void *result, tl_error *error);
tl_status probe_allocator(const void *argument, void *result, tl_error *error);

#endif
