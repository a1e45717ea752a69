/* Tensors of any type and shape, and files of any layout that hold them, made without the library's writer. */
#ifndef TESTS_PROPERTIES_MODEL_H
#define TESTS_PROPERTIES_MODEL_H

#include "c/properties/trial.h"
#include "support/headers.h"

enum { MAX_MODEL_TENSORS = 40, MAX_RANK = 4 };

typedef struct model_tensor {
    char name[8];
    const tl_dtype_info *type;
    uint64_t shape[MAX_RANK], size;
    uint32_t rank;
    uint8_t *bytes;
} model_tensor;

/* Only the first tensor is sure to have any bytes. */
typedef struct model {
    bool gguf, packed;
    model_tensor tensors[MAX_MODEL_TENSORS];
    size_t count;
} model;

model any_model(bool gguf);
void model_release(model *self);

/* Some safetensors files are compressed, in frames of any size. */
file_image model_as_one_file(const model *self);
void model_write(const model *self, const char *folder); /* in one file or several */

void write_file(const char *folder, const char *name, const void *bytes, size_t size);

#endif
