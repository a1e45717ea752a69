/* The engine's settings as flags. */
#ifndef CLI_SETTINGS_H
#define CLI_SETTINGS_H

#include "flags.h"

typedef struct settings_flags {
    flag flags[13];
} settings_flags;

settings_flags flags_for_settings(tl_engine_options *settings);

/* tl_engine_create, where a wrong setting is wrong usage of `command`. From here on, signals ask it to stop. */
tl_status start_engine(const char *command, const tl_engine_options *settings, tl_engine **engine, tl_error *error);

#endif
