/* What GPUDirect Storage needs, and whether this machine has it. */
#ifndef TL_STORAGE_GDS_REPORT_H
#define TL_STORAGE_GDS_REPORT_H

#include "storage/gds/conditions.h"

/* Examines the machine and, unless `path` is NULL, the storage of that file or folder. It loads the cuFile library but
 * does not start it, and touches no GPU. It can block on a dead mount. */
tl_status gds_examine(const char *path, gds_verdict *verdict, tl_error *error);

#endif
