/* Every system call that the command makes for itself. */
#ifndef CLI_SYSTEM_H
#define CLI_SYSTEM_H

#include <stdio.h>

#include "cli.h"

/* Seconds on a clock that never goes back. */
double now(void);

/* The width of the terminal behind standard error, or 0 if that is none that can redraw a line. */
unsigned terminal_columns(void);

/* From now on Ctrl-C, a request to terminate and a closed pipe ask the command to stop. If it has not done so within
 * a second, the signal ends it there and then. */
void catch_stop_signals(void);
bool stop_asked(void);
extern const tl_interrupt on_stop;

/* Ends the process by the signal that asked for it, if one did, so that a shell's loop stops too. */
void stop_if_asked(void);

/* Makes a private folder for temporary files, on a disk unless TMPDIR says otherwise. remove() takes it away. */
tl_status make_scratch_folder(char *path, size_t capacity, tl_error *error);

#endif
