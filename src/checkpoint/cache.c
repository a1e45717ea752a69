/* Filling the local cache ahead of a load, and serving files from it by path. */
#include <tensorlift/cache.h>

#include <stdlib.h>

#include "base/arena.h"
#include "base/options.h"
#include "checkpoint/announce.h"
#include "checkpoint/checkpoint.h"
#include "engine/engine.h"
#include "storage/cache/cache.h"
#include "storage/framed.h"
#include "storage/hub/hub.h"

static tl_status read_options(tl_engine *engine, const tl_cache_options *theirs, tl_cache_options *ours,
                              tl_error *error) {
    TRY(engine_check(engine, error));
    TRY(options_read(ours, sizeof *ours, theirs, "tl_cache_options", error));
    if (!ours->cache) ours->cache = engine_settings(engine)->cache;
    return TL_OK;
}

/* The hub's files have a cache by default. `source` may be NULL. */
static bool has_cache(const tl_cache_options *options, const char *source) {
    return options->cache ? *options->cache : source && text_starts_with_any_case(source, "hf://");
}

static tl_status require_cache(const tl_cache_options *options, const char *source, tl_error *error) {
    if (has_cache(options, source)) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "there is no cache folder: name one, or set TENSORLIFT_CACHE");
}

typedef struct file_task {
    engine_task task; /* its file stays NULL if the location is a folder */
    char *location, *folder;
    text_list warnings;
} file_task;

static tl_status open_if_file(engine_task *base, storage *store, cancel_token *cancel, tl_error *error) {
    file_task *self = (file_task *)base;
    char *resolved;
    bool is_folder;
    TRY(hub_pin(store, &self->location, self->folder, cancel, &self->warnings, error));
    TRY(cache_resolve(store, self->location, self->folder, cancel, &resolved, &is_folder, error));
    const tl_status status =
        is_folder ? TL_OK : storage_open(store, resolved, self->folder, cancel, &base->file, error);
    free(resolved);
    return status;
}

static void clean_up(engine_task *base) {
    file_task *self = (file_task *)base;
    free(self->location);
    free(self->folder);
    text_list_release(&self->warnings);
}

static tl_status open_file(tl_engine *engine, const char *source, const tl_cache_options *options, storage_file **file,
                           text_list *warnings, tl_error *error) {
    char *shown = storage_display(source);
    file_task *self = shown ? task_create(engine, sizeof *self, open_if_file, clean_up, shown) : NULL;
    free(shown);
    if (!self) return OUT_OF_MEMORY(error);
    self->location = text_copy(source);
    self->folder = options->cache ? text_copy(options->cache) : NULL;
    const tl_status status = self->location && (self->folder || !options->cache)
                                 ? task_run(&self->task, &options->interrupt, error)
                                 : OUT_OF_MEMORY(error);
    if (status == TL_OK) {
        *file = self->task.file ? storage_retain(self->task.file) : NULL;
        *warnings = self->warnings;
        self->warnings = (text_list){0};
    }
    task_release(&self->task);
    return status;
}

static tl_status add_files(tl_transfer *transfer, storage_file *const *files, size_t count, tl_error *error) {
    for (size_t i = 0; i < count; i++) TRY(cache_require(files[i], error));
    extent *extents = calloc(count + 1, sizeof *extents);
    if (!extents) return OUT_OF_MEMORY(error);
    size_t extent_count = 0;
    for (size_t i = 0; i < count; i++)
        if (volume_is_remote(files[i]->kind) && files[i]->size)
            extents[extent_count++] = (extent){.file = files[i], .size = files[i]->size};
    return transfer_add(transfer, IO_DISCARD, extents, extent_count, error);
}

static tl_status add_checkpoint(tl_transfer *transfer, const tl_checkpoint *checkpoint, tl_error *error) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(checkpoint);
    const size_t count = info->file_count;
    transfer_add_warnings(transfer, info->warnings, info->warning_count);
    storage_file **files = calloc(count + 1, sizeof(storage_file *));
    if (!files) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < count; i++) files[i] = stored_file(checkpoint_file(checkpoint, i));
    const tl_status status = add_files(transfer, files, count, error);
    free(files);
    return status;
}

/* A file with such a name must be a valid checkpoint. Any other file is cached unparsed. */
static bool is_named_as_checkpoint(const char *name) {
    return text_ends_with_any_case(name, ".safetensors") || text_ends_with_any_case(name, ".gguf") ||
           text_ends_with_any_case(name, ".tlpack") || text_ends_with_any_case(name, ".index.json");
}

static tl_status add_other_file(tl_transfer *transfer, const char *source, const tl_cache_options *options,
                                tl_error *error) {
    tl_engine *engine = transfer_engine(transfer);
    storage_file *file;
    text_list warnings;
    TRY(open_file(engine, source, options, &file, &warnings, error));
    transfer_add_warnings(transfer, (const char *const *)warnings.items, warnings.count);
    text_list_release(&warnings);
    const tl_status status =
        file && !is_named_as_checkpoint(file->name) ? add_files(transfer, &file, 1, error) : TL_ERROR_FORMAT;
    engine_release_file(engine, file);
    return status;
}

tl_status tl_cache_add(tl_transfer *transfer, const char *source, const tl_cache_options *options, tl_error *error) {
    tl_engine *engine = transfer_engine(transfer);
    tl_cache_options ours;
    TRY(read_options(engine, options, &ours, error));
    TRY(require_cache(&ours, source, error));

    const tl_checkpoint_options as_checkpoint = {
        .size = sizeof as_checkpoint, .variant = ours.variant, .cache = ours.cache, .interrupt = ours.interrupt};
    tl_checkpoint *checkpoint;
    tl_status status = tl_checkpoint_open(engine, source, &as_checkpoint, &checkpoint, error);
    if (status == TL_ERROR_FORMAT) return add_other_file(transfer, source, &ours, error); /* or that error stands */
    TRY(status);
    status = add_checkpoint(transfer, checkpoint, error);
    tl_checkpoint_close(checkpoint);
    return status;
}

static tl_status make_copy(tl_engine *engine, storage_file *file, const tl_cache_options *options, char **path,
                           tl_error *error) {
    tl_transfer *transfer;
    TRY(tl_transfer_create(engine, NULL, &transfer, error));
    tl_status status = add_files(transfer, &file, 1, error);
    if (status == TL_OK) status = transfer_finish(transfer, &options->interrupt, error);
    tl_transfer_destroy(transfer);
    return status == TL_OK ? cache_whole_path(file, path, error) : status;
}

static void pack_file(packer *out, const void *from) {
    const tl_cache_file *found = from;
    tl_cache_file *packed = packer_add(out, NULL, sizeof *packed);
    const char *path = packer_text(out, found->path);
    const char *warning = found->warning ? packer_text(out, found->warning) : NULL;
    if (packed) *packed = (tl_cache_file){path, warning};
}

static tl_status serve(tl_engine *engine, const char *source, storage_file *file, const char *warning,
                       const tl_cache_options *options, tl_cache_file **served, tl_error *error) {
    if (!file) return FAIL(error, TL_ERROR_ARGUMENT, "the cache serves files by path, and this is a folder");
    const bool has_path = !storage_scheme_length(file->name);
    if (!has_path) TRY(require_cache(options, source, error));

    tl_cache_file found = {.path = storage_scheme_length(source) ? file->name : source, .warning = warning};
    tl_error failure;
    char *copy = NULL;
    if (has_cache(options, file->name) && volume_is_remote(file->kind) &&
        make_copy(engine, file, options, &copy, &failure) != TL_OK) {
        if (!has_path || failure.code == TL_ERROR_CANCELLED || failure.code == TL_ERROR_TIMEOUT)
            return error_copy(error, &failure);
        found.warning = failure.message;
    } else if (copy) {
        found.path = copy;
    }
    *served = pack_into_one_block(pack_file, &found);
    free(copy);
    return *served ? TL_OK : OUT_OF_MEMORY(error);
}

tl_status tl_cache_path(tl_engine *engine, const char *source, const tl_cache_options *options, tl_cache_file **file,
                        tl_error *error) {
    tl_cache_options ours;
    TRY(read_options(engine, options, &ours, error));
    storage_file *opened;
    text_list warnings = {0};
    TRY(open_file(engine, source, &ours, &opened, &warnings, error));
    announce_open(opened);
    const tl_status status =
        serve(engine, source, opened, warnings.count ? warnings.items[0] : NULL, &ours, file, error);
    text_list_release(&warnings);
    engine_release_file(engine, opened);
    return status;
}

tl_status tl_cache_list(tl_engine *engine, const tl_cache_options *options, tl_cache_listing **listing,
                        tl_error *error) {
    tl_cache_options ours;
    TRY(read_options(engine, options, &ours, error));
    TRY(require_cache(&ours, NULL, error));
    return cache_list_entries(ours.cache, engine_settings(engine), listing, error);
}

tl_status tl_cache_remove(tl_engine *engine, const char *source, const tl_cache_options *options,
                          tl_cache_listing **matched, tl_error *error) {
    tl_cache_options ours;
    TRY(read_options(engine, options, &ours, error));
    TRY(require_cache(&ours, NULL, error));
    return cache_remove_entries(ours.cache, engine_settings(engine), source, matched, error);
}
