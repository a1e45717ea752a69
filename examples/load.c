/* Loads every tensor of a checkpoint onto a device, and prints each one's checksum.
 *
 *     cc load.c $(pkg-config --cflags --libs tensorlift) -o load
 *     ./load model.safetensors cuda:0 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensorlift/tensorlift.h>

/* The library's functions that release something accept what is still zero here. */
typedef struct model {
    tl_engine *engine;
    tl_device *device;
    tl_checkpoint *checkpoint;
    tl_transfer *transfer;
    tl_target *targets;
    size_t count;
} model;

static bool open_model(model *self, const char *source, const char *device, tl_error *error) {
    return tl_engine_create(NULL, &self->engine, error) == TL_OK &&
           tl_checkpoint_open(self->engine, source, NULL, &self->checkpoint, error) == TL_OK &&
           tl_device_open(self->engine, device, &self->device, error) == TL_OK &&
           tl_transfer_create(self->engine, NULL, &self->transfer, error) == TL_OK;
}

/* tl_load returns at once, so each tensor is on its way while the next is allocated. A program with an allocator of
 * its own puts that allocator's address in `memory.base`. Small tensors load faster when they share a batch. */
static bool load_tensors(model *self, tl_error *error) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(self->checkpoint);
    self->targets = calloc(info->tensor_count + 1, sizeof *self->targets);
    if (!self->targets) {
        *error = (tl_error){TL_ERROR_MEMORY, "out of memory"};
        return false;
    }
    for (size_t i = 0; i < info->tensor_count; i++) {
        tl_target target = {.tensor = i, .bytes = info->tensors[i]->bytes};
        if (tl_memory_allocate(self->device, target.bytes, &target.memory, error) != TL_OK) return false;
        self->targets[self->count++] = target;
        if (tl_load(self->transfer, self->checkpoint, &target, 1, error) != TL_OK) return false;
    }
    return tl_transfer_wait(self->transfer, TL_FOREVER, error) == TL_OK;
}

static bool print_checksums(const model *self, tl_error *error) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(self->checkpoint);
    for (size_t i = 0; i < self->count; i++) {
        uint64_t digest;
        if (tl_memory_digest(self->targets[i].memory, self->targets[i].bytes, NULL, &digest, error) != TL_OK)
            return false;
        char name[256]; /* a name comes from the file, and could drive the terminal */
        tl_text_escape(name, sizeof name, info->tensors[i]->name, strlen(info->tensors[i]->name));
        printf("%016" PRIx64 "  %s\n", digest, name);
    }
    return true;
}

static void close_model(model *self) {
    tl_transfer_destroy(self->transfer); /* first: after this, nothing touches the memory */
    for (size_t i = 0; i < self->count; i++) tl_memory_free(self->targets[i].memory);
    free(self->targets);
    tl_checkpoint_close(self->checkpoint);
    tl_engine_destroy(self->engine);
}

int main(int count, char **arguments) {
    if (count != 2 && count != 3) {
        fputs("usage: load SOURCE [DEVICE]\n", stderr);
        return 2;
    }
    model loaded = {0};
    tl_error error;
    const bool done = open_model(&loaded, arguments[1], arguments[2], &error) && load_tensors(&loaded, &error) &&
                      print_checksums(&loaded, &error);
    if (!done) fprintf(stderr, "error: %s\n", error.message);
    close_model(&loaded);
    return !done;
}
