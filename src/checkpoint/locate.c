#include "checkpoint/locate.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "checkpoint/folder.h"
#include "storage/hub/hub.h"

static tl_status add_model(open_state *self, model next, tl_error *error) {
    if (!ARRAY_RESERVE(self->models, self->model_capacity, self->model_count + 1)) return OUT_OF_MEMORY(error);
    self->models[self->model_count++] = next;
    return TL_OK;
}

static tl_status run_now(open_state *self, open_goal goal, const char *folder, const char *name, open_task **made,
                         tl_error *error) {
    TRY(open_plan_add(&self->plan, goal, folder, name, made, error));
    return open_plan_run(&self->plan, error);
}

/* Appends one character, in the arena. NULL if out of memory. */
static const char *ended_with(open_state *self, const char *name, char ending) {
    const size_t length = strlen(name);
    char *text = arena_allocate(&self->memory, length + 2, 1);
    if (text) text_print(text, length + 2, "%s%c", name, ending);
    return text;
}

/* In a partial listing, the best file may be one that the full listing would not choose. */
static tl_status check_listing_decides(const open_state *self, const open_task *folder, const folder_choice *choice,
                                       tl_error *error) {
    const bool is_certain = choice->is_named || self->plan.options.variant || folder_is_usual_name(choice->name);
    if (is_certain || !folder_find(&folder->names, HUB_PARTIAL_LISTING)) return TL_OK;
    char *location = storage_join(folder->location, choice->name);
    if (!location) return OUT_OF_MEMORY(error);
    error_set(error, TL_ERROR_ARGUMENT,
              "the hub cannot list %s now, and its cache may hold only some of the files. If this one is the model, "
              "name it, or give its variant: %s",
              folder->shown, location);
    free(location);
    return TL_ERROR_ARGUMENT;
}

static tl_status plan_choice(open_state *self, const open_task *folder, const folder_choice *choice, const char *prefix,
                             tl_error *error) {
    TRY(check_listing_decides(self, folder, choice, error));
    if (choice->passed_over)
        TRY(text_list_warn(&self->warnings, error, "%s holds both %s and shards such as %s, which are ignored",
                           folder->shown, choice->name, choice->passed_over));
    model next = {.prefix = prefix, .series = choice->series, .guessed = !choice->is_named};
    TRY(open_plan_add(&self->plan, OPEN_ENTRY, folder->location, choice->name, &next.entry, error));
    return add_model(self, next, error);
}

static bool is_folder_name(const char *name) {
    return text_ends_with_any_case(name, "/");
}

/* The file that config.json names, or NULL. Where a request is expensive, it is read only if the listing leaves a
 * choice. */
static tl_status configured_weights(open_state *self, const open_task *folder, const char **weights, tl_error *error) {
    *weights = NULL;
    const char *name = folder_find(&folder->names, "config.json");
    const bool is_cheap = !storage_scheme_length(folder->location);
    if (!name || !(is_cheap || folder->unlisted || folder_leaves_a_choice(&folder->names))) return TL_OK;
    open_task *config;
    TRY(run_now(self, OPEN_CONFIG, folder->location, name, &config, error));
    if (!config->bytes || !strstr((const char *)config->bytes, CONFIG_WEIGHTS_KEY)) return TL_OK; /* JSON or not */
    return config_parse(&(file_start){config->shown, config->bytes, config->size, config->size}, &self->memory, weights,
                        error);
}

static tl_status choose_in(open_state *self, const open_task *folder, const char *variant, folder_choice *choice,
                           tl_error *error) {
    *choice = (folder_choice){.is_named = true};
    if (!variant) TRY(configured_weights(self, folder, &choice->name, error));
    return choice->name ? TL_OK : folder_choose(folder->shown, &folder->names, variant, choice, error);
}

static tl_status refuse_incomplete_pipeline(const open_task *root, const char *component, tl_error *error) {
    return FAIL(error, TL_ERROR_FORMAT,
                "%s lacks the folder of its component %s. Download it, set it to [null, null] in model_index.json, or "
                "name one component's folder.",
                root->shown, component);
}

/* As in diffusers, a component that lacks the variant gives its plain weights. */
static tl_status plan_component(open_state *self, const char *name, const open_task *folder, bool *variant_found,
                                tl_error *error) {
    const char *variant = self->plan.options.variant;
    folder_choice choice;
    tl_error failure;
    tl_status status = choose_in(self, folder, variant, &choice, &failure);
    if (variant && (choice.lacks_variant || (status == TL_OK && is_folder_name(choice.name)))) {
        status = choose_in(self, folder, NULL, &choice, &failure);
        if (status == TL_OK)
            TRY(text_list_warn(&self->warnings, error, "%s has no variant \"%s\", so %s is used", folder->shown,
                               variant, choice.name));
    }
    if (status == TL_ERROR_NOT_FOUND && !folder_is_model(&folder->names)) return TL_OK;
    if (status != TL_OK) return error_copy(error, &failure);

    *variant_found |= choice.is_variant;
    const char *prefix = ended_with(self, name, '.');
    return prefix ? plan_choice(self, folder, &choice, prefix, error) : OUT_OF_MEMORY(error);
}

static tl_status plan_components(open_state *self, const open_task *root, const text_list *components,
                                 tl_error *error) {
    open_task **folders = arena_allocate(&self->memory, components->count, sizeof *folders);
    if (!folders) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < components->count; i++) {
        const char *name = ended_with(self, components->items[i], '/');
        if (!name) return OUT_OF_MEMORY(error);
        if (!root->unlisted) name = folder_find(&root->names, name);
        if (name) TRY(open_plan_add(&self->plan, OPEN_FOLDER, root->location, name, &folders[i], error));
    }
    TRY(open_plan_run(&self->plan, error));

    bool variant_found = false;
    for (size_t i = 0; i < components->count; i++)
        if (folders[i]) TRY(plan_component(self, components->items[i], folders[i], &variant_found, error));
    for (size_t i = 0; i < components->count && self->model_count; i++)
        if ((!folders[i] || !folders[i]->names.count) && !component_needs_no_weights(components->items[i]))
            return refuse_incomplete_pipeline(root, components->items[i], error);
    const char *variant = self->plan.options.variant;
    if (!variant || variant_found || !self->model_count) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "no component of %s has the variant \"%s\". Leave it out, or download it.",
                root->shown, variant);
}

/* Adds no model unless the folder is a diffusers pipeline. */
static tl_status plan_pipeline(open_state *self, const open_task *root, tl_error *error) {
    const char *name = folder_find(&root->names, "model_index.json");
    if (!name) return TL_OK;
    open_task *index;
    TRY(run_now(self, OPEN_TEXT, root->location, name, &index, error));
    text_list components = {0};
    const file_start whole = {index->shown, index->bytes, index->size, index->size};
    tl_status status = pipeline_index_parse(&whole, &components, error);
    if (status == TL_OK) status = plan_components(self, root, &components, error);
    text_list_release(&components);
    return status;
}

/* The snapshot that refs/main names, or NULL. */
static tl_status main_snapshot(open_state *self, const open_task *refs, const open_task *snapshots, const char **name,
                               tl_error *error) {
    *name = NULL;
    if (!refs || !folder_find(&refs->names, "main")) return TL_OK;
    open_task *ref;
    TRY(run_now(self, OPEN_TEXT, refs->location, "main", &ref, error));
    char *commit = (char *)ref->bytes;
    commit[strcspn(commit, " \r\n")] = '\0';
    const char *wanted = ended_with(self, commit, '/');
    if (!wanted) return OUT_OF_MEMORY(error);
    *name = folder_find(&snapshots->names, wanted);
    if (*name || !snapshots->names.count) return TL_OK;
    return FAIL(
        error, TL_ERROR_FORMAT,
        "%s lacks the revision that main names. Download the model again, or name another revision, such as %s/%s",
        snapshots->shown, snapshots->shown, snapshots->names.items[0]);
}

/* From a hub cache's "models--org--name" to the snapshot in it. */
static tl_status enter_snapshot(open_state *self, open_task **folder, tl_error *error) {
    const open_task *root = *folder;
    open_task *snapshots, *refs = NULL;
    TRY(open_plan_add(&self->plan, OPEN_FOLDER, root->location, "snapshots", &snapshots, error));
    if (folder_find(&root->names, "refs/"))
        TRY(open_plan_add(&self->plan, OPEN_FOLDER, root->location, "refs", &refs, error));
    TRY(open_plan_run(&self->plan, error));

    const char *name;
    TRY(main_snapshot(self, refs, snapshots, &name, error));
    const text_list *names = &snapshots->names;
    if (!names->count)
        return FAIL(error, TL_ERROR_FORMAT, "%s holds no snapshot: its download did not finish. Download it again.",
                    root->shown);
    if (!name && names->count > 1)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s holds %zu revisions, and none is main. Name one, such as %s/%s",
                    root->shown, names->count, snapshots->shown, names->items[names->count - 1]);
    return run_now(self, OPEN_FOLDER, snapshots->location, name ? name : names->items[0], folder, error);
}

static bool is_hub_cache(const text_list *names) {
    return folder_find(names, "snapshots/") && (folder_find(names, "refs/") || folder_find(names, "blobs/"));
}

static tl_status plan_folder(open_state *self, open_task *folder, tl_error *error) {
    if (is_hub_cache(&folder->names)) TRY(enter_snapshot(self, &folder, error));
    TRY(plan_pipeline(self, folder, error));
    if (self->model_count) return TL_OK;
    if (folder->unlisted && !folder->names.count)
        return FAIL(error, TL_ERROR_NOT_FOUND,
                    "%s cannot be listed, and has no model.safetensors, nor its index. Give the URL of the file.",
                    folder->shown);

    folder_choice choice;
    TRY(choose_in(self, folder, self->plan.options.variant, &choice, error));
    if (is_folder_name(choice.name)) { /* large quantisations are published a folder each */
        TRY(run_now(self, OPEN_FOLDER, folder->location, choice.name, &folder, error));
        TRY(choose_in(self, folder, NULL, &choice, error));
    }
    return plan_choice(self, folder, &choice, "", error);
}

/* A GGUF file says what it is, whatever its name. */
static tl_status check_is_model(const open_task *entry, tl_error *error) {
    static const char *const signs[][3] = {{"general.type", "mmproj", "a projector"},
                                           {"general.architecture", "clip", "a projector"},
                                           {"general.type", "imatrix", "an importance matrix"}};
    for (size_t i = 0; i < COUNT_OF(signs); i++) {
        const char *value = header_find_text(&entry->header, signs[i][0]);
        if (value && strcmp(value, signs[i][1]) == 0)
            return FAIL(error, TL_ERROR_ARGUMENT,
                        "%s is %s, not a model. Name the model's file or folder; to load this file, name it.",
                        entry->shown, signs[i][2]);
    }
    return TL_OK;
}

static tl_status locate_raw(open_state *self, const char *source, tl_error *error) {
    self->plan.options.single_file = true;
    model only = {.prefix = ""};
    TRY(run_now(self, OPEN_ONLY, source, NULL, &only.entry, error));
    header *own = &only.entry->header;
    uint64_t *size = arena_allocate(&own->memory, 1, sizeof *size);
    own->tensors = malloc(sizeof *own->tensors);
    if (!size || !own->tensors) return OUT_OF_MEMORY(error);
    *size = only.entry->file->size;
    own->format = "raw";
    own->tensors[own->tensor_count++] = (tl_tensor){
        .name = "data", .shape = size, .rank = 1, .dtype = TL_DTYPE_U8, .bytes = *size, .stored_bytes = *size};
    return add_model(self, only, error);
}

tl_status locate_models(open_state *self, const char *source, tl_error *error) {
    if (self->plan.options.raw) return locate_raw(self, source, error);
    open_task *first;
    TRY(run_now(self, OPEN_SOURCE, source, NULL, &first, error));
    if (first->is_folder) {
        for (size_t i = 0; i < first->warnings.count; i++)
            TRY(text_list_warn(&self->warnings, error, "%s", first->warnings.items[i]));
        TRY(plan_folder(self, first, error));
        TRY(open_plan_run(&self->plan, error));
        const model *only = self->models;
        return only->guessed && !*only->prefix ? check_is_model(only->entry, error) : TL_OK;
    }
    if (self->plan.options.variant)
        TRY(text_list_warn(&self->warnings, error, "the variant \"%s\" is ignored, since %s is not a folder",
                           self->plan.options.variant, first->shown));
    return add_model(self, (model){.prefix = "", .entry = first}, error);
}

tl_status locate_memory(open_state *self, const void *bytes, size_t size, tl_error *error) {
    model only = {.prefix = ""};
    TRY(open_plan_add_memory(&self->plan, bytes, size, &only.entry, error));
    return add_model(self, only, error);
}

/* A model's other files: the shards that its index names, or the numbered siblings of one part. */

static tl_status reserve_files(open_state *self, model *next, size_t count, tl_error *error) {
    next->files = arena_allocate(&self->memory, count, sizeof *next->files);
    next->file_count = count;
    return next->files ? TL_OK : OUT_OF_MEMORY(error);
}

static tl_status plan_part(open_state *self, const open_task *entry, const char *name, open_task **part,
                           tl_error *error) {
    char *folder = storage_parent(entry->location);
    const tl_status status =
        folder && name ? open_plan_add(&self->plan, OPEN_PART, folder, name, part, error) : OUT_OF_MEMORY(error);
    free(folder);
    TRY(status);
    (*part)->needed_by = storage_base_name(entry->location);
    return (*part)->needed_by ? TL_OK : OUT_OF_MEMORY(error);
}

static tl_status plan_shards(open_state *self, model *next, tl_error *error) {
    const text_list *shards = &next->entry->index.shards;
    TRY(reserve_files(self, next, shards->count, error));
    for (size_t i = 0; i < shards->count; i++)
        TRY(plan_part(self, next->entry, shards->items[i], &next->files[i], error));
    return TL_OK;
}

static tl_status plan_series(open_state *self, model *next, const char *name, const numbering *own, tl_error *error) {
    const size_t first = own->number != 0; /* a few publishers count from 0, up to the total */
    TRY(reserve_files(self, next, own->total + 1 - first, error));
    next->files[own->number - first] = next->entry;
    for (size_t i = 0; i < next->file_count; i++) {
        if (next->files[i]) continue;
        char *sibling = numbering_rename(name, own, first + i);
        const tl_status status = plan_part(self, next->entry, sibling, &next->files[i], error);
        free(sibling);
        TRY(status);
    }
    return TL_OK;
}

static tl_status plan_alone(open_state *self, model *next, tl_error *error) {
    TRY(reserve_files(self, next, 1, error));
    next->files[0] = next->entry;
    return TL_OK;
}

static tl_status plan_by_name(open_state *self, model *next, const char *name, tl_error *error) {
    const header *own = &next->entry->header;
    const char *shown = next->entry->file->name;
    numbering number;
    const bool numbered = numbering_find(name, &number);
    if (own->split.count > 1) {
        if (numbered && number.number && number.total == own->split.count)
            return plan_series(self, next, name, &number, error);
        return FAIL(error, TL_ERROR_FORMAT,
                    "%s is part %" PRIu64 " of a model in %" PRIu64 " parts, and its name does not lead to the others. "
                    "Put them in one folder, named like NAME-00001-of-%05" PRIu64 ".gguf.",
                    shown, own->split.number + 1, own->split.count, own->split.count);
    }
    if (!numbered || (number.total == 1 && number.number == 1)) return plan_alone(self, next, error);
    if (next->series) {
        TRY(text_list_warn(&self->warnings, error, "%s has no index, so its siblings were found by their numbers",
                           shown));
        return plan_series(self, next, name, &number, error);
    }
    TRY(text_list_warn(&self->warnings, error, "%s is one shard of several: name its folder to get the whole model",
                       shown));
    return plan_alone(self, next, error);
}

static tl_status plan_files(open_state *self, model *next, tl_error *error) {
    if (self->plan.options.single_file) return plan_alone(self, next, error);
    if (next->entry->is_index) return plan_shards(self, next, error);
    char *name = storage_base_name(next->entry->location);
    const tl_status status = name ? plan_by_name(self, next, name, error) : OUT_OF_MEMORY(error);
    free(name);
    return status;
}

static tl_status check_split(const model *next, tl_error *error) {
    const header *first = &next->files[0]->header;
    uint64_t tensors = 0;
    for (size_t i = 0; i < next->file_count; i++) {
        const header *part = &next->files[i]->header;
        tensors += part->tensor_count;
        if (part->split.count != next->file_count || part->split.number != i ||
            part->split.tensors != first->split.tensors)
            return FAIL(error, TL_ERROR_FORMAT,
                        "%s is not part %zu of %zu of this model: it was renamed, or belongs to another. Download "
                        "the parts again.",
                        next->files[i]->file->name, i + 1, next->file_count);
    }
    if (!first->split.tensors || tensors == first->split.tensors) return TL_OK;
    return FAIL(error, TL_ERROR_FORMAT,
                "%s and its other parts hold %" PRIu64 " tensors, not the %" PRIu64 " that they promise: they come "
                "from different models. Download the parts again.",
                next->files[0]->file->name, tensors, first->split.tensors);
}

/* A save replaces the index before any shard, so under an index that is still in place the shards are of one version.
 */
static tl_status check_index_stayed(open_state *self, const open_task *index, tl_error *error) {
    if (!index->file->identity || storage_scheme_length(index->location)) return TL_OK;
    open_task *again;
    TRY(open_plan_add(&self->plan, OPEN_ONLY, index->location, NULL, &again, error));
    TRY(open_plan_run(&self->plan, error));
    if (!again->file->identity || strcmp(again->file->identity, index->file->identity) == 0) return TL_OK;
    return FAIL(error, TL_ERROR_CHANGED, "%s was replaced while its shards were being opened. Try again.",
                index->file->name);
}

tl_status locate_parts(open_state *self, tl_error *error) {
    for (size_t i = 0; i < self->model_count; i++) TRY(plan_files(self, &self->models[i], error));
    TRY(open_plan_run(&self->plan, error));
    for (size_t i = 0; i < self->model_count && !self->plan.options.single_file && !self->plan.tolerant; i++) {
        const model *next = &self->models[i];
        if (next->entry->is_index) TRY(check_index_stayed(self, next->entry, error));
        if (next->entry->header.split.count > 1) TRY(check_split(next, error));
    }
    return TL_OK;
}

void open_state_release(open_state *self) {
    open_plan_release(&self->plan);
    free(self->models);
    text_list_release(&self->warnings);
    arena_release(&self->memory);
}
