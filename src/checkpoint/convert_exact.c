/* A conversion that only compresses or restores keeps each file's bytes, and so the shards and their index. */
#include <stdlib.h>
#include <string.h>

#include "base/builder.h"
#include "checkpoint/convert.h"

#define PLAIN_EXTENSION ".safetensors"

static bool is_extension_of(const char *format, const char *path) {
    static const char *const pairs[][2] = {{"safetensors", PLAIN_EXTENSION},
                                           {"gguf", ".gguf"},
                                           {"pytorch", ".pt"},
                                           {"pytorch", ".pth"},
                                           {"pytorch", ".ckpt"},
                                           {"pytorch", ".bin"}};
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++)
        if (strcmp(format, pairs[i][0]) == 0 && text_ends_with_any_case(path, pairs[i][1])) return true;
    return false;
}

/* Takes over `text`. NULL if out of memory. */
static const char *keep(conversion *self, char *text) {
    const char *kept = text ? arena_text(&self->memory, text, strlen(text)) : NULL;
    free(text);
    return kept;
}

/* Replaces the extension at the end of each string that is no key, and counts those. */
static void rename_shards(const char *text, size_t size, const char *from, const char *to, builder *out,
                          size_t *count) {
    const char *copied = text;
    for (const char *at = text; (at = strstr(at, from));) {
        const char *start = at;
        at += strlen(from);
        if (*at != '"' || at[1 + strspn(at + 1, " \t\r\n")] == ':') continue;
        builder_add(out, copied, (size_t)(start - copied));
        builder_add(out, to, strlen(to));
        copied = at;
        ++*count;
    }
    builder_add(out, copied, size - (size_t)(copied - text));
}

typedef struct planner {
    conversion *job;
    const char *extension; /* of what is written */
    size_t file, tensor;   /* the source's next */
    bool is_possible;
} planner;

static tl_status add_copy(planner *self, const model *from, const char *name, storage_file *original, tl_error *error) {
    conversion *job = self->job;
    const size_t length = strlen(from->prefix);
    char *folder = arena_text(&job->memory, from->prefix, length);
    if (!folder || !name) return OUT_OF_MEMORY(error);
    if (length) folder[length - 1] = '/';
    job->outputs[job->output_count++] =
        (convert_output){.folder = folder, .name = name, .count = 1, .original = storage_retain(original)};
    job->total += original->size;
    return TL_OK;
}

static tl_status add_weights(planner *self, const model *from, const char *name, tl_error *error) {
    const tl_checkpoint *source = self->job->source;
    TRY(add_copy(self, from, name, source->files[self->file], error));
    convert_output *output = &self->job->outputs[self->job->output_count - 1];
    output->original_tensors = source->info.tensors + self->tensor;
    for (; self->tensor < source->info.tensor_count && source->tensors[self->tensor].file == self->file; self->tensor++)
        output->original_count++;
    self->file++;
    return TL_OK;
}

static tl_status add_index(planner *self, const model *from, const char *old_extension, tl_error *error) {
    open_task *index;
    TRY(open_plan_add(&self->job->found.plan, OPEN_CONFIG, from->entry->location, NULL, &index, error));
    TRY(open_plan_run(&self->job->found.plan, error));
    builder text = {0};
    size_t renamed = 0;
    if (index->bytes)
        rename_shards((const char *)index->bytes, index->size, old_extension, self->extension, &text, &renamed);
    self->is_possible &= renamed && renamed == from->entry->index.entry_count;
    const size_t size = text.size;
    char *bytes = builder_finish(&text);
    storage_file *file = NULL;
    tl_status status = bytes ? storage_own_memory(bytes, size, free, bytes, &file, error) : OUT_OF_MEMORY(error);
    if (status != TL_OK) free(bytes);
    const char *name =
        keep(self->job, text_format("%s%s.index.json", convert_stem(from->entry->shown), self->extension));
    if (status == TL_OK) status = add_copy(self, from, name, file, error);
    storage_release(file);
    return status;
}

static tl_status add_model(planner *self, const model *from, tl_error *error) {
    conversion *job = self->job;
    if (!from->entry->is_index)
        return add_weights(self, from,
                           keep(job, text_format("%s%s", convert_stem(from->entry->shown), self->extension)), error);
    const text_list *shards = &from->entry->index.shards;
    const char *old = shards->count && tlpack_is_named(*shards->items) ? TLPACK_EXTENSION : PLAIN_EXTENSION;
    for (size_t i = 0; i < shards->count; i++) {
        const char *name = shards->items[i];
        self->is_possible &= convert_is_plain_name(name) && text_ends_with_any_case(name, old);
        if (!self->is_possible) return TL_OK;
        TRY(add_weights(self, from,
                        keep(job, text_format("%.*s%s", (int)(strlen(name) - strlen(old)), name, self->extension)),
                        error));
    }
    return add_index(self, from, old, error);
}

static bool keeps_files(const conversion *self, const char *destination, bool to_folder) {
    const tl_convert_options *options = &self->options;
    const tl_checkpoint *source = self->source;
    if (options->dtype || options->only_count || options->shard_size) return false;
    size_t files = 0;
    for (const model *next = self->found.models; next < self->found.models + self->found.model_count; next++) {
        if (!to_folder && (*next->prefix || next->entry->is_index)) return false;
        files += next->entry->is_index ? next->entry->index.shards.count : 1;
    }
    if (files != source->info.file_count) return false; /* a series without an index */
    for (size_t i = 0; i < files; i++)
        if ((!options->compress && !source->files[i]->frames) ||
            (to_folder && strcmp(source->formats[i], "safetensors") != 0))
            return false;
    return to_folder || options->compress || is_extension_of(source->info.format, destination);
}

void convert_release_originals(conversion *self) {
    for (size_t i = 0; i < self->output_count; i++) engine_release_file(self->engine, self->outputs[i].original);
    self->output_count = self->total = 0;
}

tl_status convert_plan_exact(conversion *self, const char *destination, bool to_folder, tl_error *error) {
    if (!keeps_files(self, destination, to_folder)) return TL_OK;
    const tl_checkpoint_info *info = &self->source->info;
    self->outputs = arena_allocate(&self->memory, info->file_count + self->found.model_count, sizeof *self->outputs);
    if (!self->outputs) return OUT_OF_MEMORY(error);
    planner work = {.job = self, .extension = convert_extension(self), .is_possible = true};
    for (size_t i = 0; i < self->found.model_count && work.is_possible; i++)
        TRY(add_model(&work, &self->found.models[i], error));
    if (work.is_possible) {
        self->tensor_count = info->tensor_count;
        self->bytes = self->source_bytes = info->bytes;
    } else {
        convert_release_originals(self);
    }
    return TL_OK;
}
