/* tl_convert: opens the source, plans, writes, and publishes. */
#include "checkpoint/convert.h"

#include <stdlib.h>
#include <string.h>

#include "base/dtype.h"
#include "base/options.h"
#include "checkpoint/save.h"
#include "checkpoint/save_names.h"
#include "engine/engine.h"
#include "storage/temp_folder.h"

/* Locating keeps what an open checkpoint does not: the folders' listings, and which model is in which. */
static tl_status open_source(conversion *self, const char *source, tl_error *error) {
    const char *variant = self->options.variant;
    tl_checkpoint_options *options = &self->found.plan.options;
    *options = (tl_checkpoint_options){.size = sizeof *options,
                                       .variant = variant && *variant ? variant : NULL,
                                       .cache = engine_settings(self->engine)->cache,
                                       .interrupt = self->options.interrupt};
    self->found.plan.engine = self->engine;
    TRY(locate_models(&self->found, source, error));
    const char *pinned = ((const open_task *)self->found.plan.tasks[0])->location;
    TRY(tl_checkpoint_open(self->engine, pinned, options, &self->source, error));
    const text_list *const lists[] = {&self->found.warnings, &self->source->warnings};
    for (size_t list = 0; list < 2; list++)
        for (size_t i = 0; i < lists[list]->count; i++)
            TRY(text_list_warn(&self->warnings, error, "%s", lists[list]->items[i]));
    return TL_OK;
}

/* The path's extension chooses the format. */
static tl_status open_writer(conversion *self, convert_output *output, const char *path, tl_error *error) {
    const tl_writer_options options = {.size = sizeof options,
                                       .metadata = output->metadata,
                                       .metadata_count = output->metadata_count,
                                       .shard_size = self->options.shard_size,
                                       .interrupt = self->options.interrupt};
    if (output->original)
        TRY(writer_open_copy(self->engine, path, output->original->size, output->original_tensors,
                             output->original_count, &options.interrupt, &output->writer, error));
    else
        TRY(writer_open_new(self->engine, path, output->tensors, output->count, &options, &output->writer, error));
    const char *name;
    for (size_t i = 0; (name = writer_file_name(output->writer, i)); i++) {
        char *relative = text_format("%s%s", output->folder, name);
        const tl_status status = relative ? text_list_add(&self->files, relative, error) : OUT_OF_MEMORY(error);
        free(relative);
        TRY(status);
    }
    return TL_OK;
}

static tl_status commit(conversion *self, convert_output *output, tl_error *error) {
    TRY(tl_writer_commit(output->writer, error));
    self->stored_bytes += writer_stored_bytes(output->writer);
    tl_writer_close(output->writer);
    output->writer = NULL;
    return TL_OK;
}

static void close_writers(conversion *self) {
    for (size_t i = 0; i < self->output_count; i++) {
        tl_writer_close(self->outputs[i].writer);
        self->outputs[i].writer = NULL;
    }
}

static void pack_result(packer *out, const void *from) {
    const conversion *job = from;
    tl_conversion *packed = packer_add(out, NULL, sizeof *packed);
    tl_conversion result = {.tensor_count = job->tensor_count,
                            .bytes = job->bytes,
                            .source_bytes = job->source_bytes,
                            .file_count = job->files.count,
                            .warning_count = job->warnings.count};
    result.files = packer_texts(out, (const char *const *)job->files.items, job->files.count);
    result.warnings = packer_texts(out, (const char *const *)job->warnings.items, job->warnings.count);
    if (packed) *packed = result;
}

/* Before publishing, so that a conversion that has appeared cannot fail for lack of memory. */
static tl_status make_result(conversion *self, const char *destination, bool is_folder, tl_error *error) {
    text_list_sort(&self->files);
    for (size_t i = 0; i < self->files.count; i++) {
        char *name = self->files.items[i];
        char *path = is_folder ? storage_join(destination, name) : storage_sibling(destination, name);
        if (!path) return OUT_OF_MEMORY(error);
        free(name);
        self->files.items[i] = path;
    }
    self->result = pack_into_one_block(pack_result, self);
    return self->result ? interrupt_check(&self->options.interrupt, error) : OUT_OF_MEMORY(error);
}

static tl_status write_file(conversion *self, const char *path, tl_error *error) {
    TRY(open_writer(self, self->outputs, path, error));
    TRY(convert_copy(self, self->outputs, error));
    TRY(make_result(self, path, false, error));
    return commit(self, self->outputs, error);
}

typedef struct folder_task {
    engine_task task;
    temp_folder folder;
    text_list components; /* the folders to make in it */
} folder_task;

static tl_status create_folder(engine_task *task, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store, (void)cancel;
    folder_task *self = (folder_task *)task;
    TRY(temp_folder_create(&self->folder, task->subject, error));
    tl_status status = TL_OK;
    for (size_t i = 0; i < self->components.count && status == TL_OK; i++) {
        char *inside = text_format("%s/%sweights", self->folder.path, self->components.items[i]);
        status = inside ? temp_folder_make_way(inside, error) : OUT_OF_MEMORY(error);
        free(inside);
    }
    return status;
}

static tl_status publish_folder(engine_task *task, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store, (void)cancel;
    temp_folder *folder = &((folder_task *)task)->folder;
    const tl_status status = temp_folder_publish(folder, task->subject, error);
    temp_folder_release(folder);
    return status;
}

static tl_status discard_folder(engine_task *task, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store, (void)cancel, (void)error;
    temp_folder_release(&((folder_task *)task)->folder);
    return TL_OK;
}

static void clean_up_folder(engine_task *task) {
    temp_folder_release(&((folder_task *)task)->folder);
    text_list_release(&((folder_task *)task)->components);
}

static tl_status open_in_folder(conversion *self, convert_output *output, const char *folder, tl_error *error) {
    char *path = text_format("%s/%s%s", folder, output->folder, output->name);
    const tl_status status = path ? open_writer(self, output, path, error) : OUT_OF_MEMORY(error);
    free(path);
    return status;
}

/* Space is reserved first, so that a disk that is too small shows at once. Originals may be too many to keep open. */
static tl_status fill_folder(conversion *self, const char *folder, tl_error *error) {
    convert_output *const end = self->outputs + self->output_count;
    for (convert_output *output = self->outputs; output < end; output++)
        if (!output->original) TRY(open_in_folder(self, output, folder, error));
    TRY(convert_companions(self, folder, error));
    for (convert_output *output = self->outputs; output < end; output++) {
        if (output->original) TRY(open_in_folder(self, output, folder, error));
        TRY(convert_copy(self, output, error));
        TRY(commit(self, output, error));
    }
    return TL_OK;
}

/* The user knows nothing of the hidden folder. */
static void name_destination(tl_error *error, const char *hidden, const char *destination) {
    const char *at = strstr(error->message, hidden);
    if (at)
        error_set(error, error->code, "%.*s%s%s", (int)(at - error->message), error->message, destination,
                  at + strlen(hidden));
}

static tl_status use_folder(conversion *self, folder_task *work, const char *destination, tl_error *error) {
    for (size_t i = 0; i < self->output_count; i++)
        TRY(text_list_add(&work->components, self->outputs[i].folder, error));
    TRY(task_run(&work->task, &self->options.interrupt, error));
    tl_status status = fill_folder(self, work->folder.path, error);
    close_writers(self);
    if (status == TL_OK) status = make_result(self, destination, true, error);
    if (status == TL_OK) {
        work->task.run = publish_folder;
        return task_run(&work->task, &self->options.interrupt, error);
    }
    name_destination(error, work->folder.path, destination);
    work->task.run = discard_folder;
    (void)task_run(&work->task, NULL, &(tl_error){0});
    return status;
}

static tl_status write_folder(conversion *self, const char *destination, tl_error *error) {
    folder_task *work = task_create(self->engine, sizeof *work, create_folder, clean_up_folder, destination);
    if (!work) return OUT_OF_MEMORY(error);
    const tl_status status = use_folder(self, work, destination, error);
    task_release(&work->task);
    return status;
}

static tl_status convert(conversion *self, const char *source, const char *destination, tl_error *error) {
    tl_convert_options *options = &self->options;
    if (!source || !*source || !destination || !*destination)
        return FAIL(error, TL_ERROR_ARGUMENT, "a conversion needs a source and a destination, and one is empty");
    if (options->dtype && !dtype_converts(options->dtype))
        return FAIL(error, TL_ERROR_ARGUMENT, "tensors convert to F32, F16 or BF16, and to no other type");
    if (options->only_count && !options->only) return FAIL(error, TL_ERROR_ARGUMENT, "the patterns are NULL");
    tl_error refusal;
    const bool is_foreign = save_check_extension(destination, &refusal) != TL_OK;
    const bool is_plain = is_foreign || text_ends_with_any_case(destination, ".safetensors");
    if (is_plain && options->compress)
        return FAIL(error, TL_ERROR_ARGUMENT, "cannot compress into %s: give a folder, or a name that ends in .tlpack",
                    destination);
    const bool to_folder = !is_plain && !tlpack_is_named(destination);
    options->compress |= tlpack_is_named(destination);
    TRY(open_source(self, source, error));
    TRY(convert_plan_exact(self, destination, to_folder, error));
    if (is_foreign && !self->output_count) return error_copy(error, &refusal);
    if (!self->output_count) TRY(convert_plan(self, to_folder, error));
    return to_folder ? write_folder(self, destination, error) : write_file(self, destination, error);
}

tl_status tl_convert(tl_engine *engine, const char *source, const char *destination, const tl_convert_options *options,
                     tl_conversion **result, tl_error *error) {
    TRY(engine_check(engine, error));
    conversion self = {.engine = engine};
    TRY(options_read(&self.options, sizeof self.options, options, "tl_convert_options", error));
    tl_error unwanted;
    const tl_status status = convert(&self, source, destination, error ? error : &unwanted);
    if (status == TL_OK && self.result) self.result->stored_bytes = self.stored_bytes;
    if (status == TL_OK && result)
        *result = self.result;
    else
        tl_free(self.result);
    close_writers(&self);
    convert_release_originals(&self);
    tl_checkpoint_close(self.source);
    open_state_release(&self.found);
    text_list_release(&self.files);
    text_list_release(&self.warnings);
    arena_release(&self.memory);
    return status;
}
