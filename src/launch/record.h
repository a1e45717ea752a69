/* The files that a command opened at its last run. A record that cannot be read is empty, and one that cannot be
 * written is lost: either costs only speed. These calls can block on a dead mount. */
#pragma once

#include "base/text.h"

enum { MAX_RECORD_FILES = 1024, MAX_RECORD_BYTES = 256 << 10 };

/* Where the record of this command, started in the working folder, belongs. The caller frees it. NULL if unknown. */
char *record_path(const char *const *command);

void record_read(const char *path, text_list *files);

/* Replaces the record in one step, with as many of the files as fit. */
void record_write(const char *path, const text_list *files);

/* Removes the oldest records in this one's folder, if there are too many. */
void record_evict(const char *path);
