/* Opens the file inside a .tlpack. */
#pragma once

#include "format/tlpack.h"
#include "storage/storage.h"

/* `start` is the start of `*file`, which tlpack_recognizes. On success `*file` becomes the original, and has frames. */
tl_status unpack_file(storage_file **file, const file_start *start, cancel_token *cancel, tl_error *error);
