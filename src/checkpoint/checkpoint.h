/* An open checkpoint, as the rest of the library sees it. */
#ifndef TL_CHECKPOINT_CHECKPOINT_H
#define TL_CHECKPOINT_CHECKPOINT_H

#include <tensorlift/checkpoint.h>

#include "storage/storage.h"

tl_engine *checkpoint_engine(const tl_checkpoint *checkpoint);

/* The file that tl_tensor.file numbers. The checkpoint keeps the reference. */
storage_file *checkpoint_file(const tl_checkpoint *checkpoint, size_t file);

/* Refuses what tl_load would, but for the target's memory. `stored` receives the bytes that it takes from the file. */
tl_status checkpoint_check_target(const tl_checkpoint *checkpoint, const tl_target *target, uint64_t *stored,
                                  tl_error *error);

/* tl_load for one target, out of a file that holds just that tensor's stored bytes. */
tl_status checkpoint_load_copy(tl_transfer *transfer, const tl_checkpoint *checkpoint, const tl_target *target,
                               storage_file *copy, tl_error *error);

#endif
