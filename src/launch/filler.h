/* Reads the files that a program is expected to load into the page cache, and keeps out of its way. */
#pragma once

#include "launch/observer.h"

/* Reads the `recorded` files, then those that the command names. It returns when they are read, RAM is used up or the
 * program has ended. It lowers the calling thread's priority, and can block on a dead mount. */
void filler_run(observer *program, const char *const *command, const text_list *recorded);
