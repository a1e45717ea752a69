/* A model's other files: the shards that its index names, or the numbered siblings of one part. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/folder.h"
#include "checkpoint/locate.h"

static tl_status reserve_files(opening *self, model *next, size_t count, tl_error *error) {
    next->files = arena_allocate(&self->memory, count, sizeof *next->files);
    next->file_count = count;
    return next->files ? TL_OK : OUT_OF_MEMORY(error);
}

static tl_status plan_part(opening *self, const visit *entry, const char *name, visit **part, tl_error *error) {
    char *folder = storage_parent(entry->location);
    const tl_status status =
        folder && name ? itinerary_add(&self->visits, VISIT_PART, folder, name, part, error) : OUT_OF_MEMORY(error);
    free(folder);
    TRY(status);
    (*part)->wanted_by = storage_base_name(entry->location);
    return (*part)->wanted_by ? TL_OK : OUT_OF_MEMORY(error);
}

static tl_status plan_shards(opening *self, model *next, tl_error *error) {
    const text_list *shards = &next->entry->index.shards;
    TRY(reserve_files(self, next, shards->count, error));
    for (size_t i = 0; i < shards->count; i++)
        TRY(plan_part(self, next->entry, shards->items[i], &next->files[i], error));
    return TL_OK;
}

static tl_status plan_series(opening *self, model *next, const char *name, const numbering *own, tl_error *error) {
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

static tl_status plan_alone(opening *self, model *next, tl_error *error) {
    TRY(reserve_files(self, next, 1, error));
    next->files[0] = next->entry;
    return TL_OK;
}

static tl_status plan_by_name(opening *self, model *next, const char *name, tl_error *error) {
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

static tl_status plan_files(opening *self, model *next, tl_error *error) {
    if (self->visits.options.single_file) return plan_alone(self, next, error);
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
static tl_status check_index_stayed(opening *self, const visit *index, tl_error *error) {
    if (!index->file->identity || storage_scheme_length(index->location)) return TL_OK;
    visit *again;
    TRY(itinerary_add(&self->visits, VISIT_OPEN, index->location, NULL, &again, error));
    TRY(itinerary_run(&self->visits, error));
    if (!again->file->identity || strcmp(again->file->identity, index->file->identity) == 0) return TL_OK;
    return FAIL(error, TL_ERROR_CHANGED, "%s was replaced while its shards were being opened. Try again.",
                index->file->name);
}

tl_status locate_parts(opening *self, tl_error *error) {
    for (size_t i = 0; i < self->model_count; i++) TRY(plan_files(self, &self->models[i], error));
    TRY(itinerary_run(&self->visits, error));
    for (size_t i = 0; i < self->model_count && !self->visits.options.single_file; i++) {
        const model *next = &self->models[i];
        if (next->entry->is_index) TRY(check_index_stayed(self, next->entry, error));
        if (next->entry->header.split.count > 1) TRY(check_split(next, error));
    }
    return TL_OK;
}
