#include "scratch.h"

#include <stdlib.h>

#include "progress.h"
#include "system.h"

/* Every tensor repeats one block of noise, which a file system cannot compress. */
enum { TENSORS = 64, NOISE_BYTES = 8 << 20 };

typedef struct scratch {
    uint64_t tensor_bytes;
    uint64_t *noise;
    tl_device *cpu;
    tl_writer *writer;
    tl_transfer *transfer;
} scratch;

static tl_status make_noise(scratch *self, tl_error *error) {
    self->noise = malloc(NOISE_BYTES);
    if (!self->noise) return OUT_OF_MEMORY(error);
    uint64_t state = 1;
    for (size_t i = 0; i < NOISE_BYTES / sizeof *self->noise; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        self->noise[i] = state ^ state >> 32;
    }
    return TL_OK;
}

static tl_status declare_tensors(scratch *self, tl_engine *engine, const char *path, tl_error *error) {
    char names[TENSORS][24];
    tl_declaration tensors[TENSORS];
    for (int i = 0; i < TENSORS; i++) {
        snprintf(names[i], sizeof names[i], "layers.%02d.weight", i);
        tensors[i] = (tl_declaration){.name = names[i], .shape = &self->tensor_bytes, .rank = 1, .dtype = TL_DTYPE_U8};
    }
    const tl_writer_options options = {.size = sizeof options, .interrupt = on_stop};
    return tl_writer_open(engine, path, tensors, TENSORS, &options, &self->writer, error);
}

static tl_status write_tensors(scratch *self, tl_engine *engine, const char *path, tl_error *error) {
    TRY(make_noise(self, error));
    TRY(tl_device_open(engine, "cpu", &self->cpu, error));
    TRY(declare_tensors(self, engine, path, error));

    /* Not the engine's mode, which is the one to be measured, and may be one that cannot write from the CPU. */
    const tl_transfer_options options = {.size = sizeof options, .io = TL_IO_AUTO};
    TRY(tl_transfer_create(engine, &options, &self->transfer, error));
    tl_source part = {.memory = {.device = self->cpu, .base = self->noise}};
    for (part.tensor = 0; part.tensor < TENSORS; part.tensor++) {
        for (part.offset = 0; part.offset < self->tensor_bytes; part.offset += part.bytes) {
            const uint64_t left = self->tensor_bytes - part.offset;
            part.bytes = left < NOISE_BYTES ? left : NOISE_BYTES;
            TRY(tl_save(self->transfer, self->writer, &part, 1, error));
        }
    }
    TRY(wait_with_progress(self->transfer, "writing", error));
    return tl_writer_commit(self->writer, error);
}

tl_status source_open_scratch(source *self, uint64_t bytes, tl_error *error) {
    char folder[4096], path[sizeof folder + 32];
    TRY(make_scratch_folder(folder, sizeof folder, error));
    snprintf(path, sizeof path, "%s/model.safetensors", folder);

    scratch file = {.tensor_bytes = (bytes + TENSORS - 1) / TENSORS};
    tl_status status = write_tensors(&file, self->engine, path, error);
    tl_transfer_destroy(file.transfer);
    tl_writer_close(file.writer);
    free(file.noise);

    if (status == TL_OK) status = source_open(self, path, error);
    remove_scratch(path);
    remove_scratch(folder);
    return status;
}
