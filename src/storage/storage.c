/* Dispatches to a location's back end, and checks arguments once for all of them. */
#include "storage/backend.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "os/system.h"
#include "os/thread.h"
#include "storage/cache/cache.h"
#include "storage/cache/writer.h"
#include "storage/gds/gds.h"
#include "storage/http/client.h"

extern const storage_backend http_backend, https_backend, s3_backend, hub_backend;
static const storage_backend *const backends[] = {&file_backend, &http_backend, &https_backend, &s3_backend,
                                                  &hub_backend};

/* COUNT_OF(schemes) if there is none. */
static size_t backend_index(const char *location) {
    const size_t length = storage_scheme_length(location);
    size_t i = 0;
    for (; i < COUNT_OF(backends); i++)
        if (strlen(backends[i]->prefix) == length && text_starts_with_any_case(location, backends[i]->prefix)) break;
    return i;
}

void *storage_backend_state(storage *self, const char *location) {
    return self->backend_states[backend_index(location)];
}

static tl_status find_backend(const char *location, const storage_backend **backend, tl_error *error) {
    const size_t index = backend_index(location), length = storage_scheme_length(location);
    if (index == COUNT_OF(backends))
        return FAIL(error, TL_ERROR_UNSUPPORTED, "cannot read %.*s URLs: use a path, http(s)://, s3:// or hf://",
                    (int)length, location);
    *backend = backends[index];
    return TL_OK;
}

/* URL back ends report only the cause. The URL is added here alone, so it is always redacted. */
static tl_status report(tl_status status, const char *location, const tl_error *cause, tl_error *error) {
    if (status == TL_OK) return TL_OK;
    if (!storage_scheme_length(location)) return error_copy(error, cause);
    char *name = storage_display(location);
    error_set(error, status, "cannot read %s: %s", name ? name : "a URL", cause->message);
    free(name);
    return status;
}

tl_status storage_create(const tl_engine_options *settings, storage **created, tl_error *error) {
    storage *self = calloc(1, sizeof *self + COUNT_OF(backends) * sizeof(void *));
    if (!self) return OUT_OF_MEMORY(error);
    self->settings = settings;
    self->watcher = OS_NO_FILE;
    self->mounts.table = os_mounts_watch();
    os_mutex_init(&self->mounts_lock);
    os_mutex_init(&self->watcher_lock);
    descriptor_budget_init(&self->descriptors);
    self->cache_writer = cache_writer_create();
    tl_status status = self->cache_writer ? TL_OK : OUT_OF_MEMORY(error);
    for (size_t i = 0; i < COUNT_OF(backends) && status == TL_OK; i++)
        if (backends[i]->create_state && !(self->backend_states[i] = backends[i]->create_state()))
            status = OUT_OF_MEMORY(error);
    if (status == TL_OK) status = http_client_create(settings->timeout, &self->http, error);
    if (status == TL_OK) status = gds_create(&self->gds, error);
    if (status == TL_OK)
        *created = self;
    else
        storage_destroy(self);
    return status;
}

void storage_stop(storage *self) {
    cache_writer_stop(self->cache_writer);
}

void storage_destroy(storage *self) {
    if (!self) return;
    cache_writer_destroy(self->cache_writer);
    http_client_destroy(self->http);
    for (size_t i = 0; i < COUNT_OF(backends); i++)
        if (self->backend_states[i]) backends[i]->destroy_state(self->backend_states[i]);
    gds_destroy(self->gds);
    descriptor_budget_destroy(&self->descriptors);
    os_file_close(self->mounts.table);
    text_list_release(&self->mounts.remote);
    os_mutex_destroy(&self->mounts_lock);
    os_file_close(self->watcher);
    os_mutex_destroy(&self->watcher_lock);
    free(self);
}

static os_locality locality_of(storage *self, const char *location) {
    if (storage_scheme_length(location)) return OS_MAY_HANG;
    os_lock(&self->mounts_lock);
    const os_locality found = os_path_locality(&self->mounts, location);
    os_unlock(&self->mounts_lock);
    return found;
}

bool storage_is_local(storage *self, const char *location) {
    return locality_of(self, location) != OS_MAY_HANG;
}

bool storage_opens_locally(storage *self, const char *location) {
    const os_locality found = locality_of(self, location);
    os_stat facts = {0};
    return found == OS_ALL_LOCAL ||
           (found == OS_PATH_LOCAL && !os_path_stat(location, &facts) && facts.type == OS_REGULAR);
}

tl_status storage_resolve(storage *self, const char *location, cancel_token *cancel, char **resolved, bool *is_folder,
                          tl_error *error) {
    const storage_backend *backend;
    TRY(find_backend(location, &backend, error));
    tl_error cause;
    return report(backend->resolve(self, location, cancel, resolved, is_folder, &cause), location, &cause, error);
}

tl_status storage_list_best_effort(storage *self, const char *folder, cancel_token *cancel, text_list *names,
                                   bool *whole, tl_error *error) {
    const storage_backend *backend;
    TRY(find_backend(folder, &backend, error));
    if (!backend->list) return FAIL(error, TL_ERROR_UNSUPPORTED, "%s URLs cannot be listed", backend->prefix);
    tl_error cause;
    const size_t before = names->count;
    const tl_status status = backend->list(self, folder, cancel, names, &cause);
    *whole = status == TL_OK;
    const bool may_fall_back =
        !*whole && status != TL_ERROR_CANCELLED && backend->list_offline && names->count == before;
    return may_fall_back && backend->list_offline(self, folder, cancel, names) ? TL_OK
                                                                               : report(status, folder, &cause, error);
}

tl_status storage_list(storage *self, const char *folder, cancel_token *cancel, text_list *names, tl_error *error) {
    return storage_list_best_effort(self, folder, cancel, names, &(bool){false}, error);
}

tl_status storage_open_source(storage *self, const char *location, cancel_token *cancel, storage_file **file,
                              tl_error *error) {
    const storage_backend *backend;
    TRY(find_backend(location, &backend, error));
    tl_error cause;
    return report(backend->open(self, location, cancel, file, &cause), location, &cause, error);
}

tl_status storage_open(storage *self, const char *location, const char *cache, cancel_token *cancel,
                       storage_file **file, tl_error *error) {
    storage_file *opened = NULL;
    TRY(cache_open(self, location, cache, cancel, &opened, error));
    const tl_status status = hash_check_attach(self, opened, error);
    if (status == TL_OK)
        *file = opened;
    else
        storage_release(opened);
    return status;
}

tl_status storage_file_init(storage_file *file, const storage_ops *ops, const char *name, tl_error *error) {
    file->ops = ops;
    file->alignment = 1;
    atomic_init(&file->references, 1);
    file->name = text_copy(name);
    return file->name ? TL_OK : OUT_OF_MEMORY(error);
}

storage_file *storage_retain(storage_file *file) {
    atomic_fetch_add(&file->references, 1);
    return file;
}

void storage_release(storage_file *file) {
    if (!file || atomic_fetch_sub(&file->references, 1) != 1) return;
    char *name = file->name, *identity = file->identity;
    hash_check_destroy(file->check);
    descriptors_untrack(file);
    file->ops->close(file);
    free(name);
    free(identity);
}

static tl_status check_range(const storage_file *file, const storage_io *io, tl_error *error) {
    if (io->offset <= file->size && io->size <= file->size - io->offset) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "a range reaches past the end of %s", file->name);
}

tl_status storage_read(storage_file *file, storage_io *io, tl_error *error) {
    TRY(check_range(file, io, error));
    if (!io->size) return TL_OK;
    if (!io->cursor) TRY(descriptors_acquire(file, !io->in_place, io->cancel, error)); /* a run keeps them to its end */
    const tl_status status = (file->check ? hash_check_read : file->ops->read)(file, io, error);
    if (!io->cursor) descriptors_release(file, !io->in_place);
    return status;
}

tl_status storage_write(storage_file *file, storage_io *io, tl_error *error) {
    if (!file->ops->write) return FAIL(error, TL_ERROR_UNSUPPORTED, "%s cannot be written", file->name);
    TRY(check_range(file, io, error));
    TRY(file->ops->write(file, io, error));
    atomic_fetch_add(&file->written, io->size);
    return TL_OK;
}

void storage_end_run(storage_file *file, storage_io *io) {
    if (!io->cursor) return;
    (file->check ? hash_check_end_run : file->ops->end_run)(file, io->cursor);
    io->cursor = NULL;
    descriptors_release(file, true);
}

double storage_cached_fraction(storage_file *file, uint64_t offset, uint64_t size) {
    if (!file->ops->cached_fraction || descriptors_acquire(file, false, NULL, NULL) != TL_OK) return 0;
    const double share = file->ops->cached_fraction(file, offset, size);
    descriptors_release(file, false);
    return share;
}

/* A fault on a dead mount could hang, and a hash needs the bytes. */
bool storage_can_map(const storage_file *file) {
    return file->ops->map && !volume_is_remote(file->kind) && !file->check;
}

tl_status storage_map(storage_file *file, uint64_t offset, size_t size, os_mapping *mapping, tl_error *error) {
    TRY(descriptors_acquire(file, false, NULL, error));
    const tl_status status = file->ops->map(file, offset, size, mapping, error);
    descriptors_release(file, false);
    return status;
}

tl_status storage_supports(storage_file *file, tl_io mode, tl_error *error) {
    if (!file->ops->supports) return FAIL(error, TL_ERROR_UNSUPPORTED, "it is not a file on a disk or a mount");
    TRY(descriptors_acquire(file, true, NULL, error));
    const tl_status status = file->ops->supports(file, mode, error);
    descriptors_release(file, true);
    return status;
}

/* Reads in steps, so that a slow volume sends heartbeats. Network volumes use direct I/O, since a buffered read takes a
 * round trip per 128 KiB. */
static tl_status read_in_steps(storage_file *file, storage_io *io, uint8_t *bounce, size_t step, uint8_t *out,
                               tl_error *error) {
    for (const uint64_t end = io->run_end; io->offset < end; io->offset += io->size, out += io->size) {
        TRY(cancel_token_check(io->cancel, error));
        const size_t lead = io->offset % file->alignment;
        io->buffer = bounce + lead;
        io->size = smaller(end - io->offset, step - lead);
        tl_status status = storage_read(file, io, error);
        if (status == TL_ERROR_UNSUPPORTED && io->mode == TL_IO_DIRECT) {
            io->mode = TL_IO_BUFFERED;
            status = storage_read(file, io, error);
        }
        TRY(status);
        memcpy(out, io->buffer, io->size);
        cancel_token_heartbeat(io->cancel);
    }
    return TL_OK;
}

tl_status storage_read_bytes(storage_file *file, uint64_t offset, size_t size, void *out, cancel_token *cancel,
                             tl_error *error) {
    storage_io io = {.offset = offset, .size = size, .buffer = out, .mode = TL_IO_BUFFERED, .cancel = cancel};
    TRY(check_range(file, &io, error));
    if (!volume_is_remote(file->kind)) {
        io.in_place = true;
        const tl_status status = storage_read(file, &io, error);
        if (status != TL_ERROR_UNSUPPORTED) return status;
        io.in_place = false;
    }
    const size_t step = smaller(4 * MIB, round_up(size, file->alignment) + file->alignment);
    void *bounce;
    TRY(os_pages_allocate(step, false, &bounce, error));
    io.run_end = offset + size;
    if (size > 128 * KIB && storage_cached_fraction(file, offset, size) < 1) io.mode = TL_IO_DIRECT;
    const tl_status status = read_in_steps(file, &io, bounce, step, out, error);
    storage_end_run(file, &io);
    os_pages_free(bounce, step);
    return status;
}
