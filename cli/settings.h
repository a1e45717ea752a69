/* The engine's settings as flags. */
#ifndef CLI_SETTINGS_H
#define CLI_SETTINGS_H

#include "flags.h"

typedef struct settings_flags {
    flag flags[13];
} settings_flags;

/* Reads a uint64_t. To the engine a zero means its default, so it becomes one byte, which is as good as none. */
flag_reader read_size_or_none;

settings_flags flags_for_settings(tl_engine_options *settings);

/* tl_engine_create, where a wrong setting is wrong usage of `command`. From here on, signals ask it to stop. */
tl_status start_engine(const char *command, const tl_engine_options *settings, tl_engine **engine, tl_error *error);

/* The same verdict, for a command that starts no engine in this process. */
tl_status check_settings(const char *command, const tl_engine_options *settings, tl_error *error);

/* Calls `set` with the variable that stands for each setting that was given. */
typedef tl_status variable_setter(void *context, const char *name, const char *value, tl_error *error);
tl_status export_settings(tl_engine_options *settings, variable_setter *set, void *context, tl_error *error);

#endif
