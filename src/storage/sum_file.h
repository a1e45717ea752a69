/* Reads the output of sha256sum, shasum, openssl, certutil or Get-FileHash. No I/O. */
#pragma once

#include <stdbool.h>

#include "base/hash.h"

/* How closely a line names the file that is looked for. */
typedef enum sum_match {
    SUM_NONE,    /* the text holds no SHA-256 */
    SUM_UNNAMED, /* the line names no file, or another */
    SUM_BY_PATH, /* it names such a file in some folder */
    SUM_EXACT,
} sum_match;

typedef struct sum_entry {
    published_hash hash;
    sum_match match;
    bool contradicted; /* another line that matches as well has another hash */
} sum_entry;

/* The hash on the line that matches the base name best. `text` is UTF-8, and is overwritten. */
sum_entry sum_file_find(char *text, const char *name);
