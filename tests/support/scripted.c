#include "support/scripted.h"

#include "engine/state.h"
#include "os/thread.h"
#include "storage/backend.h"

typedef struct scripted {
    storage_file base;
    script *script;
} scripted;

static script *script_of(storage_file *file) {
    return ((scripted *)file)->script;
}

static void follow_run(script *self, storage_io *io) {
    if (!io->cursor && io->run_end) {
        io->cursor = calloc(1, sizeof(uint64_t));
        self->runs++;
        self->open_runs++;
    }
    uint64_t *position = io->cursor;
    if (!position) return;
    self->backward_steps += io->offset < *position || io->offset + io->size > io->run_end;
    *position = io->offset + io->size;
}

static tl_status scripted_read(storage_file *file, storage_io *io, tl_error *error) {
    script *self = script_of(file);
    if (io->in_place && volume_is_remote(file->kind)) return FAIL(error, TL_ERROR_UNSUPPORTED, "not in place");
    const unsigned inside = ++self->inside;
    for (unsigned most = self->most_inside; most < inside;)
        atomic_compare_exchange_weak(&self->most_inside, &most, inside);
    follow_run(self, io);
    while (self->blocked) os_sleep(0.001);
    memcpy(io->buffer, self->bytes + io->offset, io->size);
    io->path = "scripted", io->reason = "a test";
    self->reads++;
    self->huge_fills += io->fill_huge;
    self->bytes_read += io->size;
    self->inside--;
    const bool fails = self->fail_from && io->offset + io->size > self->fail_from;
    return fails ? FAIL(error, TL_ERROR_IO, "the script failed a read") : TL_OK;
}

static void scripted_end_run(storage_file *file, void *cursor) {
    script_of(file)->open_runs--;
    free(cursor);
}

static double scripted_cached_fraction(storage_file *file, uint64_t offset, uint64_t size) {
    (void)offset, (void)size;
    return script_of(file)->cached_fraction;
}

static void scripted_close(storage_file *file) {
    script *self = script_of(file);
    while (self->blocked) os_sleep(0.001);
    free(file);
    self->closed = true;
}

storage_file *scripted_file(script *self, uint64_t size, volume_kind kind, const char *volume) {
    static const storage_ops ops = {.read = scripted_read,
                                    .end_run = scripted_end_run,
                                    .cached_fraction = scripted_cached_fraction,
                                    .close = scripted_close};
    scripted *file = calloc(1, sizeof *file);
    if (!file || storage_file_init(&file->base, &ops, volume, NULL) != TL_OK) abort();
    file->script = self;
    file->base.size = size;
    file->base.kind = kind;
    text_print(file->base.volume, sizeof file->base.volume, "%s", volume);
    return &file->base;
}

tl_status add_extents(tl_transfer *transfer, direction way, const extent *extents, size_t count, tl_error *error) {
    extent *copy = calloc(count + 1, sizeof *copy);
    if (!copy) abort();
    if (count) memcpy(copy, extents, count * sizeof *copy);
    return transfer_add(transfer, way, copy, count, error);
}

void raise_timeout(tl_engine *engine) {
    os_lock(&engine->lock);
    engine->settings.timeout = 60;
    os_unlock(&engine->lock);
}

void pause_or_fail(unsigned tries, const char *condition) {
    if (tries == 30000) fail_msg("never came true: %s", condition);
    os_sleep(0.001);
}
