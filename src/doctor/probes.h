/* The examinations. Each runs in a child process of its own, as an os_probe whose argument is a `visit`. */
#ifndef TL_DOCTOR_PROBES_H
#define TL_DOCTOR_PROBES_H

#include <tensorlift/doctor.h>

#include "doctor/facts.h"
#include "doctor/notes.h"

typedef struct visit {
    const tl_diagnosis_options *request;
    tl_engine_options settings;
    double deadline;             /* on os_now's clock; the child is killed soon after */
    const source_facts *sampled; /* the model whose load the device's probe should time, or NULL */
} visit;

tl_status probe_source(const void *argument, void *result, tl_error *error); /* gives source_facts */
tl_status probe_device(const void *argument, void *result, tl_error *error); /* gives device_facts */

/* These give notes. */
tl_status probe_gpus(const void *argument, void *result, tl_error *error);
tl_status probe_gds(const void *argument, void *result, tl_error *error);
tl_status probe_allocator(const void *argument, void *result, tl_error *error);

#endif
