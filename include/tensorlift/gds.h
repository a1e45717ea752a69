/* What GPUDirect Storage needs, and whether this machine has it. */
#ifndef TENSORLIFT_GDS_H
#define TENSORLIFT_GDS_H

#include <tensorlift/base.h>

typedef struct tl_gds_condition {
    const char *name; /* "system", "GPU driver", "kernel path", "settings", "file system", "disk", "udev", "library" */
    bool met;
    const char *finding; /* what was seen; safe to print on a terminal */
    const char *fix;     /* "" if it is met */
} tl_gds_condition;

typedef struct tl_gds_report {
    const tl_gds_condition *const *conditions;
    size_t count;
    bool met; /* all of them are. Only a transfer's statistics prove that its bytes went directly */
} tl_gds_report;

/* Examines the machine and, unless `path` is NULL, the storage of that file or folder. It loads the cuFile library but
 * does not start it, and touches no GPU. It can block on a dead mount. Release the report with tl_free. */
TL_API tl_status tl_gds_examine(const char *path, tl_gds_report **report, tl_error *error);

#endif
