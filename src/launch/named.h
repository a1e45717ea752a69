/* The checkpoints that a command line names. */
#pragma once

#include <tensorlift/engine.h>

#include "base/text.h"

/* Whether an absolute path looks like a file of weights. */
bool is_weights_path(const char *path);

/* Adds the files that a load would read from what command[at] names, as absolute paths without links. It adds none for
 * a folder from which the command has `recorded` files, since those show which variant it loads. It asks no server, but
 * can block on a dead mount. */
void named_files(tl_engine *engine, const char *const *command, size_t at, const text_list *recorded, text_list *files);
