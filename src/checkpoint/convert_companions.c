/* The files that go with a model's weights: which of them a conversion carries along, and copying them. */
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "checkpoint/convert.h"
#include "checkpoint/folder.h"
#include "engine/engine.h"
#include "os/path.h"
#include "storage/hub/hub.h"
#include "storage/temp_file.h"
#include "storage/temp_folder.h"

enum { COPY_BYTES = 16 << 20, MAX_FOLDER_DEPTH = 4 };

/* What is tried in a folder that cannot be listed. */
static const char *const usual_names[] = {"added_tokens.json",
                                          "adapter_config.json",
                                          "chat_template.jinja",
                                          "chat_template.json",
                                          "config.json",
                                          "generation_config.json",
                                          "merges.txt",
                                          "model_index.json",
                                          "preprocessor_config.json",
                                          "processor_config.json",
                                          "scheduler_config.json",
                                          "sentencepiece.bpe.model",
                                          "special_tokens_map.json",
                                          "spiece.model",
                                          "tokenizer.json",
                                          "tokenizer.model",
                                          "tokenizer_config.json",
                                          "vocab.json",
                                          "vocab.txt"};

static bool is_index_name(const char *name) {
    static const char *const words[] = {".index.", ".index-"};
    return MENTIONS_ANY(name, words) && text_ends_with_any_case(name, ".json");
}

/* By what is known to belong, since the source may be a folder of downloads or of a whole training run. */
static bool is_companion(const char *name) {
    static const char *const endings[] = {".json", ".txt", ".model", ".tiktoken", ".jinja", ".py",  ".md",
                                          ".yaml", ".yml", ".spm",   ".bpe",      ".codes", ".src", ".tgt"};
    static const char *const words[] = {"tokenizer", "vocab", "license", "notice"};
    if (unfinished_ending(name)) return false;
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (text_ends_with_any_case(name, endings[i])) return true;
    return MENTIONS_ANY(name, words);
}

/* A folder that the model needs as it is, even with weights: a tokenizer's, or sentence-transformers' "2_Dense". */
static bool is_companion_folder(const text_list *beside, const char *name) {
    const size_t digits = strspn(name, "0123456789");
    return component_needs_no_weights(name) || text_ends_with_any_case(name, "chat_templates/") ||
           (digits && name[digits] == '_' && folder_find(beside, "modules.json"));
}

/* The file that is being written. */
typedef struct file_task {
    engine_task task;
    uint64_t size;
} file_task;

static tl_status create_file(engine_task *task, storage *store, cancel_token *cancel, tl_error *error) {
    (void)cancel;
    TRY(temp_folder_make_way(task->subject, error));
    temp_group *group;
    TRY(temp_group_create(store, task->subject, 1, &group, error));
    const tl_status status =
        temp_file_create(group, task->subject, ((file_task *)task)->size, NULL, &task->file, error);
    temp_group_release(group);
    return status;
}

static tl_status publish_file(engine_task *task, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store;
    TRY(storage_sync(task->file, cancel, error));
    TRY(storage_publish(task->file, task->subject, cancel, error));
    storage_release(task->file);
    task->file = NULL;
    return TL_OK;
}

typedef struct carrier {
    conversion *job;
    const char *to;
    tl_transfer *transfer;
    tl_memory buffer;
    text_list weights, components; /* names that are seen to elsewhere, sorted */
    char left_out[600];            /* names, for a warning */
} carrier;

static tl_status move_bytes(const carrier *self, direction way, storage_file *file, uint64_t offset, uint64_t size,
                            tl_memory memory, tl_error *error) {
    extent *whole = malloc(sizeof *whole);
    if (!whole) return OUT_OF_MEMORY(error);
    *whole = (extent){.file = file, .offset = offset, .size = size, .memory = memory};
    TRY(transfer_add(self->transfer, way, whole, 1, error));
    return transfer_finish(self->transfer, &self->job->options.interrupt, error);
}

/* Writes `text`, or the bytes of `from` if that is NULL. */
static tl_status fill_file(const carrier *self, file_task *to, storage_file *from, char *text, tl_error *error) {
    const tl_interrupt *interrupt = &self->job->options.interrupt;
    TRY(task_run(&to->task, interrupt, error));
    for (uint64_t at = 0; at < to->size; at += COPY_BYTES) {
        const uint64_t size = smaller(to->size - at, COPY_BYTES);
        tl_memory memory = self->buffer;
        if (text) memory.base = text + at;
        if (!text) TRY(move_bytes(self, IO_READ, from, at, size, memory, error));
        TRY(move_bytes(self, IO_WRITE, to->task.file, at, size, memory, error));
    }
    to->task.run = publish_file;
    to->task.no_timeout = true;
    return task_run(&to->task, interrupt, error);
}

static tl_status write_file(const carrier *self, const open_task *from, const char *relative, tl_error *error) {
    size_t size = from->size;
    char *text = size ? convert_config((const char *)from->bytes, &size, self->job->options.dtype) : NULL;
    char *path = storage_join(self->to, relative);
    file_task *to =
        path && (text || !from->size) ? task_create(self->job->engine, sizeof *to, create_file, NULL, path) : NULL;
    if (to) to->size = text ? size : from->file->size;
    const tl_status status = to ? fill_file(self, to, from->file, text, error) : OUT_OF_MEMORY(error);
    if (to) task_release(&to->task);
    free(path);
    free(text);
    return status == TL_OK ? text_list_add(&self->job->files, relative, error) : status;
}

/* A hub cache can list a link to a blob that was never fetched, and some servers refuse what they lack. */
static tl_status carry_file(carrier *self, const open_task *folder, const char *name, const char *relative,
                            bool is_converted, tl_error *error) {
    open_plan plan = {.engine = self->job->engine, .options = self->job->found.plan.options};
    open_task *from;
    const open_goal goal = is_converted && strcmp(name, "config.json") == 0 ? OPEN_CONFIG : OPEN_ONLY;
    tl_error failure;
    tl_status status = open_plan_add(&plan, goal, folder->location, name, &from, &failure);
    if (status == TL_OK) status = open_plan_run(&plan, &failure);
    if (status == TL_OK && from->file) {
        status = write_file(self, from, relative, error);
    } else if (status == TL_OK || status == TL_ERROR_NOT_FOUND || (status == TL_ERROR_PERMISSION && folder->unlisted)) {
        status = folder->unlisted ? TL_OK
                                  : text_list_warn(&self->job->warnings, error, "%s is listed in %s, but is missing",
                                                   name, folder->shown);
    } else {
        status = error_copy(error, &failure);
    }
    open_plan_release(&plan);
    return status;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static bool is_among(const text_list *sorted, const char *name) {
    return sorted->count && bsearch(&name, sorted->items, sorted->count, sizeof *sorted->items, compare_names);
}

bool convert_is_plain_name(const char *name) {
    char plain[1024];
    const size_t length = strlen(name) - text_ends_with_any_case(name, "/");
    text_print(plain, sizeof plain, "%.*s", (int)length, name);
    os_name_sanitize(plain);
    return length && strncmp(plain, name, length) == 0;
}

/* `depth` counts the folders, up to this one, that are copied whole. */
static tl_status carry_folder(carrier *self, const open_task *folder, const char *relative, unsigned depth,
                              tl_error *error);

static tl_status list_and_carry(carrier *self, const open_task *parent, const char *name, const char *relative,
                                unsigned depth, tl_error *error) {
    open_plan plan = {.engine = self->job->engine, .options = self->job->found.plan.options};
    open_task *folder;
    tl_status status = open_plan_add(&plan, OPEN_FOLDER, parent->location, name, &folder, error);
    if (status == TL_OK) status = open_plan_run(&plan, error);
    if (status == TL_OK) status = carry_folder(self, folder, relative, depth, error);
    open_plan_release(&plan);
    return status;
}

static tl_status carry_entry(carrier *self, const open_task *folder, const char *name, const char *relative,
                             unsigned depth, tl_error *error) {
    if (is_among(&self->components, relative) || (!depth && (is_index_name(name) || is_among(&self->weights, name))))
        return TL_OK;
    if (convert_is_plain_name(name)) {
        const bool is_folder = text_ends_with_any_case(name, "/");
        if (!is_folder && (depth || is_companion(name))) return carry_file(self, folder, name, relative, !depth, error);
        if (is_folder && (depth ? depth < MAX_FOLDER_DEPTH : is_companion_folder(&folder->names, name)))
            return list_and_carry(self, folder, name, relative, depth + 1, error);
    }
    text_append(self->left_out, sizeof self->left_out, "%s%s", *self->left_out ? ", " : "", relative);
    return TL_OK;
}

static tl_status carry_folder(carrier *self, const open_task *folder, const char *relative, unsigned depth,
                              tl_error *error) {
    const char *const *names = folder->unlisted ? usual_names : (const char *const *)folder->names.items;
    const size_t count = folder->unlisted ? COUNT_OF(usual_names) : folder->names.count;
    if (folder->unlisted || folder_find(&folder->names, HUB_PARTIAL_LISTING))
        TRY(text_list_warn(&self->job->warnings, error,
                           "the source cannot be listed in full, so files that go with the model may be missing"));
    for (size_t i = 0; i < count; i++) {
        if (*names[i] == '.') continue;
        char *inner = text_format("%s%s", relative, names[i]);
        const tl_status status =
            inner ? carry_entry(self, folder, names[i], inner, depth, error) : OUT_OF_MEMORY(error);
        free(inner);
        TRY(status);
    }
    return TL_OK;
}

static tl_status add_base_name(text_list *names, const char *location, const char *ending, tl_error *error) {
    char *name = storage_base_name(location), *ended = name ? text_format("%s%s", name, ending) : NULL;
    const tl_status status = ended ? text_list_add(names, ended, error) : OUT_OF_MEMORY(error);
    free(name);
    free(ended);
    return status;
}

static const open_task *task_at(const open_plan *plan, size_t index) {
    return (const open_task *)plan->tasks[index];
}

/* Opening lists the folders on its way to the model's, and after a pipeline's those of its components. */
static size_t find_root(const open_plan *plan) {
    size_t root = 0;
    for (size_t i = 0; i < plan->count && !folder_find(&task_at(plan, root)->names, "model_index.json"); i++)
        if (task_at(plan, i)->is_folder) root = i;
    return root;
}

static tl_status carry_all(carrier *self, tl_error *error) {
    conversion *job = self->job;
    const open_plan *plan = &job->found.plan;
    const size_t root = find_root(plan);
    for (size_t i = 0; i < job->source->info.file_count; i++)
        TRY(add_base_name(&self->weights, job->source->info.files[i], "", error));
    text_list_sort(&self->weights);
    tl_device *cpu;
    TRY(tl_device_open(job->engine, "cpu", &cpu, error));
    TRY(tl_memory_allocate(cpu, COPY_BYTES, &self->buffer, error));
    TRY(tl_transfer_create(job->engine,
                           &(tl_transfer_options){.size = sizeof(tl_transfer_options), .io = TL_IO_BUFFERED},
                           &self->transfer, error));

    text_list *components = &self->components;
    for (size_t i = root + 1; i < plan->count; i++) {
        if (!task_at(plan, i)->is_folder) continue;
        TRY(add_base_name(components, task_at(plan, i)->location, "/", error));
        TRY(carry_folder(self, task_at(plan, i), components->items[components->count - 1], 0, error));
    }
    text_list_sort(components);
    TRY(carry_folder(self, task_at(plan, root), "", 0, error));
    if (!*self->left_out) return TL_OK;
    return text_list_warn(&job->warnings, error,
                          "left out, as neither the model nor its configuration or tokenizer: %s", self->left_out);
}

tl_status convert_companions(conversion *self, const char *folder, tl_error *error) {
    if (!task_at(&self->found.plan, 0)->is_folder) return TL_OK;
    carrier work = {.job = self, .to = folder};
    const tl_status status = carry_all(&work, error);
    tl_transfer_destroy(work.transfer);
    tl_memory_free(work.buffer);
    text_list_release(&work.weights);
    text_list_release(&work.components);
    return status;
}
