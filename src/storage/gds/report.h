/* What GPUDirect Storage needs, and whether this machine has it. */
#ifndef TL_STORAGE_GDS_REPORT_H
#define TL_STORAGE_GDS_REPORT_H

#include <tensorlift/base.h>

typedef struct gds_finding {
    const char *name; /* "system", "GPU driver", "kernel path", "settings", "file system", "disk", "udev", "library" */
    bool met;
    const char *finding; /* what was seen; safe to print on a terminal */
    const char *fix;     /* "" if it is met */
} gds_finding;

typedef struct gds_report {
    const gds_finding *const *conditions;
    size_t count;
    bool met; /* all of them are. Only a transfer's statistics prove that its bytes went directly */
} gds_report;

/* Examines the machine and, unless `path` is NULL, the storage of that file or folder. It loads the cuFile library but
 * does not start it, and touches no GPU. It can block on a dead mount. Release the report with tl_free. */
tl_status gds_examine(const char *path, gds_report **report, tl_error *error);

#endif
