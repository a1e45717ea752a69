/* Why is a load slow? */
#ifndef TENSORLIFT_DOCTOR_H
#define TENSORLIFT_DOCTOR_H

#include <tensorlift/engine.h>

typedef struct tl_diagnosis_options {
    size_t size;
    const char *source;                /* as in tl_checkpoint_open, or ComfyUI's folder; NULL for the machine alone */
    const char *variant;               /* likewise */
    const char *device;                /* as in tl_device_find */
    const tl_engine_options *settings; /* of the load in question */
} tl_diagnosis_options;

/* All of a diagnosis's text is for people, may be reworded in a later version, and is safe on a terminal. */
typedef struct tl_finding {
    const char *topic; /* "file system", "link", "GDS disk" */
    const char *text;
    const char *fix; /* "" if there is nothing to fix */
} tl_finding;

/* A model in a ComfyUI folder, taken alone. The times follow from measured rates, and are negative if not known. */
typedef struct tl_model_estimate {
    const char *path;
    const char *kind; /* "checkpoints", "diffusion_models" or "text_encoders" */
    const char *name; /* as ComfyUI's loaders list it */
    uint64_t bytes;
    const char *placement; /* "fits", "offloads" (by ComfyUI), "streams", "unreadable" or "unknown" */
    double load_seconds;   /* reading all of it, when none is in the page cache */
    double step_seconds;   /* moving, at each step, the weights that do not stay on the device */
} tl_model_estimate;

typedef struct tl_diagnosis {
    const tl_finding *const *findings; /* on GPUDirect Storage only if it could apply, or the settings ask for it */
    size_t finding_count;

    /* Each of these is negative if it is not known. */
    double cached;           /* the checkpoint's fraction in the page cache, from 0 to 1 */
    double storage_rate;     /* bytes per second */
    double link_rate;        /* PCIe bandwidth, likewise */
    double expected_seconds; /* from opening the checkpoint to its last byte on a device that is already open */

    /* The topic is one of "storage", "network", "headers", "processors", "link", "memory" and "driver". */
    const tl_finding *bottleneck;

    /* Of a ComfyUI folder, largest first; else NULL. The fields above then describe its largest readable model. */
    const tl_model_estimate *const *models;
    size_t model_count;
} tl_diagnosis;

/* Measures the storage, the device and a short sample of the load, and blocks for 5 seconds at most. All of that
 * happens in child processes, so a driver or a mount that hangs or crashes is a finding; only a source or a device that
 * does not exist, or cannot be loaded at all, is an error. It brings no tensor into the page cache, and drops none.
 * Call it before this process uses a GPU, whose driver would not work in a child. Release the result with tl_free. */
TL_API tl_status tl_diagnose(const tl_diagnosis_options *options, tl_diagnosis **diagnosis, tl_error *error);

#endif
