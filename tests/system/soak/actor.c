#include "system/soak/actor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "engine/state.h"

atomic_uint sightings[SIGHTS];
atomic_bool crowded;

bool is_excused(tl_status status) {
    const bool excused = crowded && status == TL_ERROR_DEVICE_FULL;
    sightings[NO_ROOM] += excused;
    return excused;
}

bool should_retry(const actor *self, tl_status status, const char *call, unsigned tries) {
    enum { MAX_TRIES = 6000 };
    if (status == TL_OK) return false;
    if (!is_excused(status) || tries == MAX_TRIES) give_up(call, self->error.message);
    os_sleep(0.01);
    return true;
}

void give_up(const char *condition, const char *complaint) {
    fprintf(stderr, "not so: %s\n%s\n", condition, complaint);
    abort();
}

unsigned below(actor *self, unsigned limit) {
    return (unsigned)rand_r(&self->seed) % limit;
}

place in_folder(const truth *model, const char *name) {
    place path;
    text_print(path.text, sizeof path.text, "%s/%s", model->folder, name);
    return path;
}

place remote(actor *self) {
    place address;
    text_print(address.text, sizeof address.text, "%s/%u.safetensors", self->site->truth->address, below(self, COPIES));
    return address;
}

site site_open(const truth *model, const char *device, const char *store, uint64_t capacity) {
    site opened = {.truth = model};
    actor *self = &(actor){0};
    MUST(tl_engine_create(NULL, &opened.engine, &self->error));
    MUST(tl_device_open(opened.engine, device, &opened.device, &self->error));
    MUST(tl_device_open(opened.engine, "cpu", &opened.host, &self->error));
    const place folder = in_folder(model, store);
    const tl_kv_options options = {.size = sizeof options,
                                   .folders = &(const char *){folder.text},
                                   .folder_count = 1,
                                   .name_space = {"c", 1},
                                   .capacity = capacity,
                                   .min_free = TL_NO_BYTES,
                                   .ram = capacity / 8,
                                   .device = opened.device};
    MUST(tl_kv_open(opened.engine, &options, &opened.store, &self->error));
    return opened;
}

void site_close(site *self) {
    tl_kv_close(self->store);
    tl_engine_destroy(self->engine);
}

tl_memory allocate(actor *self, uint64_t size) {
    tl_memory memory;
    MUST(tl_memory_allocate(below(self, 4) ? self->site->device : self->site->host, size, &memory, &self->error));
    return memory;
}

tl_memory after(tl_memory memory, uint64_t offset) {
    memory.offset += offset;
    return memory;
}

uint8_t *read_back(actor *self, tl_memory memory, uint64_t size) {
    uint8_t *found = malloc(size);
    REQUIRE(found, "out of memory");
    MUST(tl_memory_read(memory, found, size, &self->error));
    return found;
}

void require_bytes(actor *self, tl_memory memory, const uint8_t *expected, uint64_t size) {
    uint8_t *found = read_back(self, memory, size);
    REQUIRE(memcmp(found, expected, size) == 0, "wrong bytes");
    free(found);
}

tl_checkpoint *open_model(actor *self) {
    static const char *const names[] = {"model.safetensors", "model.tlpack", "model.pt"};
    const unsigned format = below(self, COUNT_OF(names));
    place source = in_folder(self->site->truth, names[format]);
    if (below(self, 2)) {
        source = remote(self);
        if (format) text_print(source.text, sizeof source.text, "%s/%s", self->site->truth->address, names[format]);
    }
    const tl_checkpoint_options options = {.size = sizeof options, .cache = below(self, 2) ? "" : NULL};
    tl_checkpoint *checkpoint;
    MUST(tl_checkpoint_open(self->site->engine, source.text, &options, &checkpoint, &self->error));
    return checkpoint;
}

tl_target target_for(actor *self, const tl_checkpoint *checkpoint, size_t tensor, tl_memory memory) {
    const uint64_t *starts = self->site->truth->starts;
    tl_target target = {.memory = memory, .bytes = starts[tensor + 1] - starts[tensor]};
    char name[32];
    text_print(name, sizeof name, "%zu.weight", tensor);
    MUST(tl_checkpoint_find(checkpoint, name, &target.tensor, &self->error));
    return target;
}

void favour_zero_copy(tl_engine *engine) {
    os_lock(&engine->lock);
    engine->windows.trial = (zero_copy_trial){.staged = {.bytes = 1e9, .seconds = 100}};
    os_unlock(&engine->lock);
}

bool has_used_zero_copy(actor *self) {
    tl_stats *stats;
    bool found = false;
    MUST(tl_engine_stats(self->site->engine, &stats, &self->error));
    for (size_t i = 0; i < stats->path_count; i++) found |= !strcmp(stats->paths[i]->io, "zero-copy");
    tl_free(stats);
    return found;
}

tl_checkpoint *open_large(actor *self) {
    tl_engine *engine = self->site->engine;
    const place source = in_folder(self->site->truth, below(self, 2) ? "large.safetensors" : "large.tlpack");
    tl_checkpoint *checkpoint;
    MUST(tl_checkpoint_open(engine, source.text, NULL, &checkpoint, &self->error));
    if (below(self, 2)) favour_zero_copy(engine);
    return checkpoint;
}

tl_target large_rows(const actor *self, uint64_t first, uint64_t count, tl_range slice[2]) {
    const uint64_t row_bytes = self->site->truth->row_bytes;
    slice[0] = (tl_range){first, first + count, 1};
    slice[1] = (tl_range){0, row_bytes / 2, 1};
    return (tl_target){.slice = slice, .bytes = count * row_bytes};
}
