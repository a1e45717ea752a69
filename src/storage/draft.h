/* What replacing several files together needs from a draft, beyond storage.h. */
#ifndef TL_STORAGE_DRAFT_H
#define TL_STORAGE_DRAFT_H

#include "storage/storage.h"

/* Refuses a path that no draft may replace: an address, a folder or a device. Blocks. */
tl_status draft_check_path(const char *path, tl_error *error);

/* Its folder's absolute path, as it was when the draft was made. */
const char *draft_folder(const storage_file *draft);

/* Whether it could be published under two names. Blocks. */
bool draft_takes_two_names(storage_file *draft);

/* Gives it the permissions of the file at `path`, if there is one and the draft has none of another to keep. Blocks. */
void draft_succeed(storage_file *draft, const char *path);

#endif
