/* The variables and small files in which users keep what other programs need to reach their storage. */
#ifndef TL_STORAGE_HTTP_ENVIRONMENT_H
#define TL_STORAGE_HTTP_ENVIRONMENT_H

#include "base/error.h"

/* NULL if the variable is unset or empty. The second gives the first of two that is neither. */
const char *environment_value(const char *name);
const char *environment_either(const char *name, const char *other_name);

/* Whether `text`, which may be NULL, is 1, on, yes or true. */
bool environment_means_yes(const char *text);

/* `path` with a leading "~" and each $NAME expanded, as botocore and the hub's client do. The caller frees it; NULL
 * when memory runs out. */
char *environment_path(const char *path);

/* Reads a file of settings without the white space around its text. One that is absent or forbidden counts as empty,
 * as it does for its owner's program. A mishap, or a failure halfway, is an error: without the file, a request could go
 * to another server. It takes `path`, which is NULL if memory ran out. */
tl_status environment_read(char *path, char **text, tl_error *error);

/* Cuts white space from both ends, in place. */
char *environment_trim(char *text);

/* NULL for the system's certificates. */
const char *environment_ca_file(void);

/* HTTP_PROXY, where Python would use it and libcurl would not; else NULL. */
const char *environment_overlooked_proxy(void);

#endif
