/* The checkpoint that a command works on, with its engine. */
#ifndef CLI_SOURCE_H
#define CLI_SOURCE_H

#include "cli.h"

/* Zeroed, it is closed. The flags fill the first two fields. */
typedef struct source {
    tl_engine_options settings;
    const char *variant;

    tl_engine *engine;
    tl_checkpoint *checkpoint;
    const tl_checkpoint_info *info;
    double open_seconds;
} source;

/* Reads the headers with `engine`, which the caller has started, and prints their warnings. */
tl_status source_open(source *self, const char *location, tl_error *error);

/* Destroys the engine too. */
void source_close(source *self);

#endif
