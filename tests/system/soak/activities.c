#include "system/soak/activities.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/arithmetic.h"

static tl_transfer *new_transfer(actor *self, uint64_t total_bytes) {
    const tl_transfer_options options = {
        .size = sizeof options, .priority = (tl_priority)((int)below(self, 3) - 1), .total_bytes = total_bytes};
    tl_transfer *transfer;
    MUST(tl_transfer_create(self->site->engine, &options, &transfer, &self->error));
    return transfer;
}

/* Waits for a transfer, or cancels or drops it at some moment. */
static tl_status end_somehow(actor *self, tl_transfer *transfer) {
    const unsigned fate = below(self, 4);
    tl_status status = tl_transfer_wait(transfer, fate < 2 ? below(self, 5000) * 1e-6 : TL_FOREVER, &self->error);
    if (fate == 0) {
        tl_transfer_cancel(transfer);
        status = tl_transfer_wait(transfer, TL_FOREVER, &self->error);
    }
    tl_transfer_destroy(transfer);
    return status == TL_PENDING ? TL_ERROR_CANCELLED : status;
}

static bool finishes(actor *self, tl_transfer *transfer) {
    const tl_status status = end_somehow(self, transfer);
    REQUIRE(status == TL_OK || status == TL_ERROR_CANCELLED || is_excused(status), self->error.message);
    return status == TL_OK;
}

/* A transfer that lacks a batch must not pass for whole. */
static bool was_added(const actor *self, tl_transfer *transfer, tl_status status) {
    REQUIRE(status == TL_OK || is_excused(status), self->error.message);
    if (status != TL_OK) tl_transfer_destroy(transfer);
    return status == TL_OK;
}

/* A batch for each tensor. NULL if the GPU is too full. */
static tl_transfer *start_load(actor *self, tl_memory memory) {
    tl_checkpoint *checkpoint = open_model(self);
    tl_transfer *transfer = new_transfer(self, 0);
    for (size_t i = 0; i < TENSORS && transfer; i++) {
        const tl_target target = target_for(self, checkpoint, i, after(memory, self->site->truth->starts[i]));
        if (!was_added(self, transfer, tl_load(transfer, checkpoint, &target, 1, &self->error))) transfer = NULL;
    }
    tl_checkpoint_close(checkpoint);
    return transfer;
}

static void load(actor *self) {
    const uint64_t size = self->site->truth->starts[TENSORS];
    const tl_memory memory = allocate(self, size);
    tl_transfer *transfer = start_load(self, memory);
    if (transfer && finishes(self, transfer)) require_bytes(self, memory, self->site->truth->bytes, size);
    tl_memory_free(memory);
}

static void load_large(actor *self) {
    const truth *model = self->site->truth;
    const unsigned first = below(self, LARGE_ROWS / 2);
    tl_range slice[2];
    tl_target target = large_rows(self, first, LARGE_ROWS / 2, slice);
    target.memory = allocate(self, target.bytes);
    tl_checkpoint *checkpoint = open_large(self);
    tl_transfer *transfer = new_transfer(self, GIB); /* a small transfer is never mapped */
    const bool added = was_added(self, transfer, tl_load(transfer, checkpoint, &target, 1, &self->error));
    tl_checkpoint_close(checkpoint);
    if (added && finishes(self, transfer))
        require_bytes(self, target.memory, model->large + first * model->row_bytes, target.bytes);
    tl_memory_free(target.memory);
}

static void require_file_ends_with(const char *path, const uint8_t *bytes, uint64_t size) {
    FILE *file = fopen(path, "rb");
    uint8_t *found = malloc(size);
    REQUIRE(file && found && !fseek(file, -(long)size, SEEK_END) && fread(found, 1, size, file) == size, path);
    REQUIRE(memcmp(found, bytes, size) == 0, "wrong bytes were saved");
    free(found);
    fclose(file);
}

/* To a path that other threads and processes are saving to as well. */
static void save(actor *self) {
    const truth *model = self->site->truth;
    const place path = in_folder(model, "saved.safetensors");
    const tl_source source = {.bytes = model->starts[2], .memory = allocate(self, model->starts[2])};
    const tl_declaration tensor = {"w", &source.bytes, 1, TL_DTYPE_U8};
    tl_writer *writer;
    MUST(tl_memory_write(source.memory, model->bytes, source.bytes, &self->error));
    MUST(tl_writer_open(self->site->engine, path.text, &tensor, 1, NULL, &writer, &self->error));
    tl_transfer *transfer = new_transfer(self, 0);
    if (was_added(self, transfer, tl_save(transfer, writer, &source, 1, &self->error)) && finishes(self, transfer)) {
        MUST(tl_writer_commit(writer, &self->error));
        require_file_ends_with(path.text, model->bytes, source.bytes);
    }
    tl_writer_close(writer);
    tl_memory_free(source.memory);
}

/* The cache is too small for all that is in use. */
static void fill_cache(actor *self) {
    tl_transfer *transfer = new_transfer(self, 0);
    tl_status status = tl_cache_add(transfer, remote(self).text, NULL, &self->error);
    if (status == TL_OK)
        status = end_somehow(self, transfer);
    else
        tl_transfer_destroy(transfer);
    REQUIRE(status == TL_OK || status == TL_ERROR_CANCELLED || status == TL_ERROR_NO_SPACE, self->error.message);
}

static void on_a_new_site(actor *self, const char *device) {
    site own = site_open(self->site->truth, device, "kv", USUAL_CAPACITY);
    activities[below(self, ACTIVITIES - 2)].run(&(actor){.site = &own, .seed = below(self, RAND_MAX)});
    site_close(&own);
}

static void renew(actor *self) {
    on_a_new_site(self, "cuda");
}

static void fork_in_mid_load(actor *self) {
    const uint64_t size = self->site->truth->starts[TENSORS];
    const tl_memory memory = allocate(self, size);
    tl_transfer *transfer = start_load(self, memory);
    const pid_t child = fork();
    if (!child) {
        alarm(600);
        REQUIRE(!transfer || tl_transfer_wait(transfer, TL_FOREVER, NULL) == TL_ERROR_FORKED,
                "a child used its parent's transfer");
        tl_transfer_destroy(transfer);
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__) /* whose own locks may be held in a child */
        on_a_new_site(self, "cpu");
#endif
        _exit(0);
    }
    int status = -1;
    REQUIRE(child > 0 && waitpid(child, &status, 0) == child && status == 0, "a forked child failed");
    if (transfer && finishes(self, transfer)) require_bytes(self, memory, self->site->truth->bytes, size);
    tl_memory_free(memory);
}

/* The last two run one of the others. */
const activity activities[ACTIVITIES] = {
    {"load", load},
    {"save", save},
    {"stream", stream},
    {"cache", fill_cache},
    {"load_large", load_large},
    {"stream_large", stream_large},
    {"route", route},
    {"dequantize", dequantize},
    {"get_large", get_large},
    {"put", put},
    {"get", get},
    {"renew", renew},
    {"fork", fork_in_mid_load},
};
