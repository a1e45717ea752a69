/* Whether a path can be looked up with no risk of hanging. The answer comes from the mount table and from local disks,
 * so no mount that may be dead is ever asked. */
#pragma once

#include "os/file.h"

/* The mount points that are not known to be local, as of the last change to the mount table. */
typedef struct os_mounts {
    os_file table; /* from os_mounts_watch */
    bool current;
    text_list remote;
} os_mounts;

typedef enum os_locality {
    OS_MAY_HANG,   /* or the system does not say */
    OS_PATH_LOCAL, /* with every link on its way. It need not exist */
    OS_ALL_LOCAL,  /* so is every other path */
} os_locality;

/* A file that reports changes to the mount table, or OS_NO_FILE. */
os_file os_mounts_watch(void);

/* One thread at a time. */
os_locality os_path_locality(os_mounts *mounts, const char *path);
