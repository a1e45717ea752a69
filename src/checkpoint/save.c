#include "checkpoint/save.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/options.h"
#include "checkpoint/pack.h"
#include "checkpoint/save_files.h"
#include "engine/engine.h"
#include "format/tlpack.h"
#include "os/thread.h"

struct tl_writer {
    tl_engine *engine;
    tl_interrupt interrupt;
    layout layout;
    layout_file indexes[INDEX_COUNT];
    save_files *files; /* or else `memory`. It is released once its task has failed */
    storage_file *memory;

    os_mutex lock;   /* for what follows */
    uint64_t *added; /* bytes of each tensor */
    bool ended;      /* by a commit, whether or not that succeeded */
};

static size_t file_count(const tl_writer *self) {
    return self->files ? save_file_count(&self->files->names) : 1;
}

static bool is_packed(const tl_writer *self, size_t file) {
    return self->files && self->files->packers && file < self->layout.file_count;
}

static storage_file *file_at(const tl_writer *self, size_t file) {
    if (is_packed(self, file)) return self->files->packers[file];
    return self->files ? self->files->temps[file] : self->memory;
}

static const layout_file *plan_at(const tl_writer *self, size_t file) {
    const size_t shards = self->layout.file_count;
    return file < shards ? &self->layout.files[file] : &self->indexes[file - shards];
}

static tl_status run_step(tl_writer *self, task_function *run, bool no_timeout, tl_error *error) {
    engine_task *step = &self->files->task;
    step->run = run;
    step->no_timeout = no_timeout;
    const tl_status status = task_run(step, &self->interrupt, error);
    if (status != TL_OK) {
        task_release(step);
        self->files = NULL;
    }
    return status;
}

/* Any name that the save reads could be a link into a dead mount. */
static bool is_small_and_local(const save_files *set) {
    storage *store = engine_storage(set->task.engine);
    bool local =
        set->scope != SAVE_MAY_SHARD && set->sizes[0] <= SHORT_PATH_BYTES && storage_is_local(store, set->path);
    for (size_t i = 0; local && set->scope == SAVE_UNSHARDED && i < set->names.index_count; i++) {
        char *index = storage_sibling(set->path, set->names.indexes[i]);
        local = index && storage_is_local(store, index);
        free(index);
    }
    return local;
}

static tl_status open_temps(tl_writer *self, const char *path, save_scope scope, tl_error *error) {
    save_files *set = self->files = task_create(self->engine, sizeof *set, NULL, save_files_clean_up, path);
    if (!set) return OUT_OF_MEMORY(error);
    set->path = set->task.subject;
    set->scope = scope;
    TRY(save_names_make(path, self->layout.file_count, &set->names, error));
    if (self->layout.file_count > 1) {
        TRY(layout_index(&self->layout, set->names.shards, &self->indexes[FINAL_INDEX], error));
        TRY(layout_index(&self->layout, set->names.interim, &self->indexes[INTERIM_INDEX], error));
    }
    set->sizes = arena_allocate(&set->names.memory, file_count(self), sizeof *set->sizes);
    set->temps = arena_allocate(&set->names.memory, file_count(self), sizeof(storage_file *));
    if (!set->sizes || !set->temps) return OUT_OF_MEMORY(error);
    if (scope != SAVE_FILE_ONLY && tlpack_is_named(path) &&
        !(set->packers = arena_allocate(&set->names.memory, self->layout.file_count, sizeof(storage_file *))))
        return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < file_count(self); i++)
        set->sizes[i] = is_packed(self, i) ? TLPACK_HEADER_BYTES : plan_at(self, i)->size;
    set->task.local = !set->packers && is_small_and_local(set);
    return run_step(self, save_files_create, false, error);
}

static tl_status open_packer(tl_writer *self, size_t file, pack_tensor *tensors, size_t count, tl_error *error) {
    const layout_file *original = &self->layout.files[file];
    storage_file **packers = self->files->packers;
    const pack_plan plan = {.size = original->size,
                            .tensors = tensors,
                            .tensor_count = count,
                            .head = original->head,
                            .head_size = original->head_size,
                            .max_held = engine_settings(self->engine)->staging / 2,
                            .shares_with = packers[0]};
    return pack_open(self->files->temps[file], &plan, &packers[file], error);
}

static tl_status open_files(tl_writer *self, const char *path, save_scope scope, tl_error *error) {
    TRY(open_temps(self, path, scope, error));
    if (!is_packed(self, 0)) return TL_OK;
    const layout_tensor *next = self->layout.tensors, *end = next + self->layout.tensor_count;
    pack_tensor *tensors = calloc(self->layout.tensor_count + 1, sizeof *tensors);
    tl_status status = tensors ? TL_OK : OUT_OF_MEMORY(error);
    for (size_t file = 0; file < self->layout.file_count && status == TL_OK; file++) {
        size_t count = 0;
        for (; next < end && next->file == file; next++)
            tensors[count++] = (pack_tensor){next->offset, next->bytes, next->dtype};
        status = open_packer(self, file, tensors, count, error);
    }
    free(tensors);
    return status;
}

static tl_status read_options(tl_writer_options *ours, const tl_writer_options *theirs, bool one_file,
                              tl_error *error) {
    TRY(options_read(ours, sizeof *ours, theirs, "tl_writer_options", error));
    if (one_file && ours->shard_size)
        return FAIL(error, TL_ERROR_ARGUMENT, "a checkpoint in memory is one file, and takes no shard size");
    if (ours->file_only && ours->shard_size)
        return FAIL(error, TL_ERROR_ARGUMENT, "file_only writes one file, and takes no shard size");
    return TL_OK;
}

/* Sets `created` for the caller to close, even when it fails. */
static tl_status create(tl_engine *engine, const tl_declaration *tensors, size_t count,
                        const tl_writer_options *options, tl_writer **created, tl_error *error) {
    TRY(engine_check(engine, error));
    tl_writer *self = *created = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    self->engine = engine;
    self->interrupt = options->interrupt;
    os_mutex_init(&self->lock);
    TRY(layout_make(tensors, count, options, &self->layout, error));
    self->added = arena_allocate(&self->layout.memory, count + 1, sizeof *self->added);
    return self->added ? TL_OK : OUT_OF_MEMORY(error);
}

static tl_status finish_open(tl_status status, tl_writer *self, tl_writer **writer) {
    if (status == TL_OK)
        *writer = self;
    else
        tl_writer_close(self);
    return status;
}

tl_status tl_writer_open(tl_engine *engine, const char *path, const tl_declaration *tensors, size_t count,
                         const tl_writer_options *options, tl_writer **writer, tl_error *error) {
    tl_writer_options ours;
    TRY(read_options(&ours, options, false, error));
    if (!path) return FAIL(error, TL_ERROR_ARGUMENT, "the path to save to is NULL");
    const save_scope scope = ours.shard_size ? SAVE_MAY_SHARD : ours.file_only ? SAVE_FILE_ONLY : SAVE_UNSHARDED;
    tl_writer *self = NULL;
    tl_status status = create(engine, tensors, count, &ours, &self, error);
    if (status == TL_OK) status = open_files(self, path, scope, error);
    return finish_open(status, self, writer);
}

tl_status writer_open_new(tl_engine *engine, const char *path, const tl_declaration *tensors, size_t count,
                          const tl_writer_options *options, tl_writer **writer, tl_error *error) {
    tl_writer *self = NULL;
    tl_status status = create(engine, tensors, count, options, &self, error);
    if (status == TL_OK) status = open_files(self, path, SAVE_NEW, error);
    return finish_open(status, self, writer);
}

static tl_status open_copy(tl_writer *self, const char *path, uint64_t size, const tl_tensor *const *tensors,
                           size_t count, tl_error *error) {
    layout *own = &self->layout;
    pack_tensor *cuts = arena_allocate(&own->memory, count + 1, sizeof *cuts);
    if (!cuts) return OUT_OF_MEMORY(error);
    own->tensors[0].offset = own->files[0].head_size = 0;
    own->files[0].size = size;
    TRY(open_temps(self, path, SAVE_NEW, error));
    for (size_t i = 0; i < count; i++)
        cuts[i] = (pack_tensor){tensors[i]->offset, tensors[i]->stored_bytes, tensors[i]->dtype};
    return is_packed(self, 0) ? open_packer(self, 0, cuts, count, error) : TL_OK;
}

tl_status writer_open_copy(tl_engine *engine, const char *path, uint64_t size, const tl_tensor *const *tensors,
                           size_t count, const tl_interrupt *interrupt, tl_writer **writer, tl_error *error) {
    const tl_declaration whole = {"data", &size, 1, TL_DTYPE_U8};
    tl_writer *self = NULL;
    tl_status status = create(engine, &whole, 1, &(tl_writer_options){.interrupt = *interrupt}, &self, error);
    if (status == TL_OK) status = open_copy(self, path, size, tensors, count, error);
    return finish_open(status, self, writer);
}

uint64_t writer_stored_bytes(const tl_writer *writer) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < writer->layout.file_count; i++) bytes += writer->files->sizes[i];
    return bytes;
}

const layout_tensor *writer_place(const tl_writer *writer, size_t tensor) {
    return &writer->layout.tensors[tensor];
}

const char *writer_file_name(const tl_writer *writer, size_t file) {
    const save_names *names = &writer->files->names;
    return file < names->shard_count ? names->shards[file] : file == names->shard_count ? writer->files->index : NULL;
}

static tl_status open_memory(tl_writer *self, void *bytes, size_t size, tl_error *error) {
    const uint64_t needed = self->layout.files[0].size;
    if (!bytes || size != needed)
        return FAIL(error, TL_ERROR_ARGUMENT, "the checkpoint takes %" PRIu64 " bytes, and its buffer has %zu", needed,
                    bytes ? size : 0);
    return storage_open_memory(bytes, size, &self->memory, error);
}

tl_status tl_writer_open_memory(tl_engine *engine, void *bytes, size_t size, const tl_declaration *tensors,
                                size_t count, const tl_writer_options *options, tl_writer **writer, tl_error *error) {
    tl_writer_options ours;
    TRY(read_options(&ours, options, true, error));
    tl_writer *self = NULL;
    tl_status status = create(engine, tensors, count, &ours, &self, error);
    if (status == TL_OK) status = open_memory(self, bytes, size, error);
    return finish_open(status, self, writer);
}

tl_status tl_writer_size(const tl_declaration *tensors, size_t count, const tl_writer_options *options, uint64_t *size,
                         tl_error *error) {
    tl_writer_options ours;
    TRY(read_options(&ours, options, true, error));
    layout made;
    const tl_status status = layout_make(tensors, count, &ours, &made, error);
    if (status == TL_OK) *size = made.files[0].size;
    layout_release(&made);
    return status;
}

static tl_status check_open(const tl_writer *self, tl_error *error) {
    return self->ended ? FAIL(error, TL_ERROR_ARGUMENT, "this writer has already been asked to commit") : TL_OK;
}

/* No byte can be added twice, so a count of the bytes that landed shows whether all did. */
static tl_status add_source(tl_writer *self, const tl_source *source, extent *out, tl_error *error) {
    if (source->tensor >= self->layout.tensor_count)
        return FAIL(error, TL_ERROR_ARGUMENT, "there is no tensor %zu among the %zu that were declared", source->tensor,
                    self->layout.tensor_count);
    const layout_tensor *tensor = &self->layout.tensors[source->tensor];
    uint64_t *added = &self->added[source->tensor];
    if (source->offset != *added || source->bytes > tensor->bytes - *added)
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "tensor \"%s\" has %" PRIu64 " bytes and goes on at byte %" PRIu64 ", so %" PRIu64
                    " bytes at %" PRIu64 " do not fit",
                    tensor->name, tensor->bytes, *added, source->bytes, source->offset);
    if (source->bytes && (!source->memory.device || !source->memory.base))
        return FAIL(error, TL_ERROR_ARGUMENT, "the source of tensor \"%s\" names no memory", tensor->name);

    *out = (extent){.file = file_at(self, tensor->file),
                    .offset = tensor->offset + source->offset,
                    .size = source->bytes,
                    .memory = source->memory};
    *added += source->bytes;
    return TL_OK;
}

static tl_status add_batch(tl_writer *self, tl_transfer *transfer, const tl_source *sources, size_t count,
                           tl_error *error) {
    TRY(check_open(self, error));
    if (is_packed(self, 0) && transfer_io(transfer) > TL_IO_BUFFERED)
        return FAIL(error, TL_ERROR_UNSUPPORTED, "cannot write %s: a .tlpack file takes io=auto or io=buffered",
                    self->files->path);
    extent *extents = calloc(count + 1, sizeof *extents);
    if (!extents) return OUT_OF_MEMORY(error);
    tl_status status = TL_OK;
    size_t accepted = 0, extent_count = 0;
    while (accepted < count && (status = add_source(self, &sources[accepted], &extents[extent_count], error)) == TL_OK)
        extent_count += sources[accepted++].bytes != 0;

    if (status == TL_OK)
        status = transfer_add(transfer, IO_WRITE, extents, extent_count, error);
    else
        free(extents);
    for (size_t i = 0; status != TL_OK && i < accepted; i++) self->added[sources[i].tensor] -= sources[i].bytes;
    return status;
}

tl_status tl_save(tl_transfer *transfer, tl_writer *writer, const tl_source *sources, size_t count, tl_error *error) {
    TRY(engine_check(writer->engine, error));
    if (transfer_engine(transfer) != writer->engine)
        return FAIL(error, TL_ERROR_ARGUMENT, "the transfer and the writer belong to different engines");
    os_lock(&writer->lock);
    const tl_status status = add_batch(writer, transfer, sources, count, error);
    os_unlock(&writer->lock);
    return status;
}

static tl_status check_complete(const tl_writer *self, tl_error *error) {
    for (size_t i = 0; i < self->layout.tensor_count; i++) {
        const layout_tensor *tensor = &self->layout.tensors[i];
        if (self->added[i] < tensor->bytes)
            return FAIL(error, TL_ERROR_ARGUMENT,
                        "tensor \"%s\" was given %" PRIu64 " of its %" PRIu64 " bytes: add the rest before committing",
                        tensor->name, self->added[i], tensor->bytes);
    }
    for (size_t i = 0; i < self->layout.file_count; i++) {
        const storage_file *file = file_at(self, i);
        if (atomic_load(&file->written) != file->size - plan_at(self, i)->head_size)
            return FAIL(error, TL_ERROR_ARGUMENT,
                        "not all of %s has been written: commit only after its transfers have succeeded", file->name);
    }
    return TL_OK;
}

static tl_status add_heads(const tl_writer *self, tl_transfer *transfer, tl_error *error) {
    tl_device *cpu;
    TRY(tl_device_open(self->engine, "cpu", &cpu, error));
    extent *extents = calloc(file_count(self), sizeof *extents);
    if (!extents) return OUT_OF_MEMORY(error);
    size_t count = 0;
    for (size_t i = 0; i < file_count(self); i++) {
        const layout_file *plan = plan_at(self, i);
        if (is_packed(self, i) || !plan->head_size) continue;
        extents[count++] =
            (extent){.file = file_at(self, i), .size = plan->head_size, .memory = {.device = cpu, .base = plan->head}};
    }
    return transfer_add(transfer, IO_WRITE, extents, count, error);
}

/* Headers come last, so that what a kill leaves of a temp file cannot pass for a checkpoint. */
static tl_status write_heads(const tl_writer *self, tl_error *error) {
    const tl_transfer_options options = {.size = sizeof options, .io = TL_IO_BUFFERED};
    tl_transfer *transfer;
    TRY(tl_transfer_create(self->engine, &options, &transfer, error));
    transfer_hide(transfer);
    tl_status status = add_heads(self, transfer, error);
    if (status == TL_OK) status = transfer_finish(transfer, &self->interrupt, error);
    tl_transfer_destroy(transfer);
    return status;
}

static tl_status commit(tl_writer *self, tl_error *error) {
    TRY(check_open(self, error));
    TRY(check_complete(self, error));
    self->ended = true; /* a sync that has failed may succeed next time, without the bytes that it lost */
    TRY(write_heads(self, error));
    if (!self->files) return TL_OK;
    TRY(run_step(self, save_files_sync, true, error));
    return run_step(self, save_files_publish, save_files_may_copy(self->files), error);
}

tl_status tl_writer_commit(tl_writer *writer, tl_error *error) {
    TRY(engine_check(writer->engine, error));
    os_lock(&writer->lock);
    const tl_status status = commit(writer, error);
    os_unlock(&writer->lock);
    return status;
}

void tl_writer_close(tl_writer *writer) {
    if (!writer || engine_check(writer->engine, NULL) != TL_OK)
        return; /* in a child, the temp files are the parent's */
    save_files *set = writer->files;
    for (size_t i = 0; set && set->temps && i < file_count(writer); i++) {
        if (is_packed(writer, i)) {
            engine_release_file(writer->engine, set->packers[i]);
            set->packers[i] = NULL;
        }
        engine_release_file(writer->engine, set->temps[i]);
        set->temps[i] = NULL;
    }
    if (set) task_release(&set->task);
    storage_release(writer->memory);
    layout_release(&writer->layout);
    os_mutex_destroy(&writer->lock);
    free(writer);
}
