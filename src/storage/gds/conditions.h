/* Checks the requirements of GPUDirect Storage without starting cuFile, which is slow and can hang. */
#pragma once

#include "os/gds.h"

typedef struct gds_condition {
    const char *name;
    bool met;
    char finding[160]; /* what was seen; safe to print on a terminal */
    const char *fix;   /* "" if it is met */
} gds_condition;

enum { GDS_MAX_CONDITIONS = 8 };

typedef struct gds_verdict {
    gds_condition conditions[GDS_MAX_CONDITIONS];
    size_t count;
} gds_verdict;

/* With no `volume`, only the machine's conditions. One slot stays free. */
gds_verdict gds_check_conditions(const os_gds_machine *machine, const os_gds_volume *volume);

/* Whether cuFile can run at all, in any mode. If not, the first condition says why. */
bool gds_safe_to_open(const os_gds_machine *machine);

/* NULL if all are met. */
const gds_condition *gds_first_unmet(const gds_verdict *verdict);

/* Whether a cufile.json, which may hold comments, sets `key` to true anywhere. */
bool gds_config_enables(const char *json, const char *key);

/* Examines the machine and, unless `path` is NULL, the storage of that file or folder. It loads the cuFile library but
 * does not start it, and touches no GPU. It can block on a dead mount. */
tl_status gds_examine(const char *path, gds_verdict *verdict, tl_error *error);
