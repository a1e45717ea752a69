/* Follows which files the program opens, and keeps the command's record. Tensorlift announces those that it opens, and
 * a survey of the program's descriptors and mappings finds those of any other loader. */
#pragma once

#include "base/text.h"
#include "os/sidecar.h"
#include "os/thread.h"

enum { MAX_MAPPED_DEVICES = 32 };

typedef struct observer {
    const os_sidecar *sidecar;

    os_mutex lock; /* over the rest, which only observer_run changes */
    os_family family;
    text_list opened; /* absolute paths without links, in order */
    uint64_t mapped_devices[MAX_MAPPED_DEVICES];
    size_t mapped_device_count;
} observer;

void observer_init(observer *self, const os_sidecar *sidecar);

/* Returns once the program has ended. `record` may be NULL. */
void observer_run(observer *self, const char *record);

/* These are for any thread. */
os_family observer_family(observer *self);
bool observer_has_seen(observer *self, const char *path);
bool observer_runs_from(observer *self, uint64_t device); /* whether the program has code or other mappings there */

bool path_is_listed(const text_list *paths, const char *path);
