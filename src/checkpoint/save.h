/* The writer, as conversions see it. */
#pragma once

#include <tensorlift/checkpoint.h>
#include <tensorlift/save.h>

#include "format/safetensors_writer.h"

/* tl_writer_open that replaces nothing: opening and committing refuse a checkpoint or a file that has the name. */
tl_status writer_open_new(tl_engine *engine, const char *path, const tl_declaration *tensors, size_t count,
                          const tl_writer_options *options, tl_writer **writer, tl_error *error);

/* The same for a copy of a file, which is its one tensor of `size` bytes. The file's own tensors say where a .tlpack's
 * frames are cut. */
tl_status writer_open_copy(tl_engine *engine, const char *path, uint64_t size, const tl_tensor *const *tensors,
                           size_t count, const tl_interrupt *interrupt, tl_writer **writer, tl_error *error);

/* What a committed writer's files take on storage, without an index. */
uint64_t writer_stored_bytes(const tl_writer *writer);

/* Where a declared tensor goes. */
const layout_tensor *writer_place(const tl_writer *writer, size_t tensor);

/* The base name of each file that the commit will leave, then NULL. */
const char *writer_file_name(const tl_writer *writer, size_t file);
