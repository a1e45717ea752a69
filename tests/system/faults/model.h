/* The model that the scenarios move about: a few F32 matrices, the second longer than a staging buffer. */
#ifndef TESTS_FAULTS_MODEL_H
#define TESTS_FAULTS_MODEL_H

#include "system/faults/scenario.h"

enum { TENSORS = 4 };
extern const tl_declaration model_tensors[TENSORS];

typedef enum model_version { OLD, NEW } model_version;

/* Tensors lie packed in order, so model_offset(TENSORS) is the size of them all. Every value is exact in BF16. */
const uint8_t *model_bytes(model_version which);
uint64_t model_offset(size_t tensor);
uint64_t model_size(size_t tensor);

/* Writes the old edition as "model.safetensors", "model.gguf", "model.pt", "legacy.pt", "model.tlpack" and the folder
 * "shards", and many times over as the one tensor of "repeats.safetensors" and, with `all`, "repeats.tlpack". Serves
 * those on loopback until this process ends. */
void models_publish(bool all);

/* The scenario's source: one of those names, "http:" and a name, or an address that server.h describes. */
path model_source(const run *self);

/* What a range of a device's memory holds now. */
uint8_t *view_of(tl_memory memory, uint64_t size);

/* Loads a whole checkpoint onto a device, and requires it to be one edition or the other. */
tl_status model_load(tl_engine *engine, tl_device *device, const char *source, const tl_checkpoint_options *options,
                     model_version *found, tl_error *error);

/* Adds the targets as one batch, and waits for it. */
tl_status load_targets(tl_engine *engine, tl_checkpoint *checkpoint, const tl_transfer_options *options,
                       const tl_target *targets, size_t count, tl_error *error);

/* Whether the engine has moved any bytes that way. */
tl_status find_zero_copy(tl_engine *engine, bool *found, tl_error *error);

/* The targets that load each tensor whole, packed into `memory`. */
void model_targets(const tl_checkpoint *checkpoint, tl_memory memory, tl_target targets[TENSORS]);

#endif
