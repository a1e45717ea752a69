/* What replacing several files together needs from a draft, beyond storage.h. */
#ifndef TL_STORAGE_DRAFT_H
#define TL_STORAGE_DRAFT_H

#include "storage/storage.h"

/* Refuses a path that no draft may replace: an address, a folder or a device. Blocks. */
tl_status draft_check_path(const char *path, tl_error *error);

/* Its folder's absolute path, as it was when the draft was made. */
const char *draft_folder(const storage_file *draft);

/* Finds out whether it could be published under two names. Blocks. */
tl_status draft_try_two_names(storage_file *draft, bool *possible, tl_error *error);

/* Whether it has been given a name, as it may have been although publishing then failed. */
bool draft_is_published(const storage_file *draft);

/* Has the name that it was last published under removed when it closes. */
void draft_withdraw(storage_file *draft);

/* Gives it the permissions of the file at `path`, if there is one and the draft has none of another to keep. Blocks. */
void draft_succeed(storage_file *draft, const char *path);

#endif
