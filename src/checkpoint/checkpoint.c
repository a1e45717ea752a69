/* Opening a checkpoint: merges the headers of its files into one table. */
#include "checkpoint/checkpoint.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/options.h"
#include "base/sha256.h"
#include "checkpoint/announce.h"
#include "checkpoint/locate.h"
#include "engine/engine.h"
#include "format/scales.h"
#include "os/system.h"
#include "storage/framed.h"

static tl_status add_warnings(tl_checkpoint *self, const text_list *warnings, tl_error *error) {
    for (size_t i = 0; i < warnings->count; i++) TRY(text_list_warn(&self->warnings, error, "%s", warnings->items[i]));
    return TL_OK;
}

static tl_status add_prefix(tl_checkpoint *self, const char *prefix, const char **name, tl_error *error) {
    if (!*prefix) return TL_OK;
    const size_t size = strlen(prefix) + strlen(*name) + 1;
    char *whole = arena_allocate(&self->memory, size, 1);
    if (!whole) return OUT_OF_MEMORY(error);
    text_print(whole, size, "%s%s", prefix, *name);
    *name = whole;
    return TL_OK;
}

/* Drops the tensors that the index gives to another shard, and marks in `found` those that it gives to this one. */
static tl_status keep_owned(tl_checkpoint *self, const model *from, size_t shard, bool *found, tl_error *error) {
    const shard_index *index = &from->entry->index;
    header *own = &from->files[shard]->header;
    const char *stray = NULL, *unlisted = NULL, *name = from->files[shard]->file->name;
    size_t kept = 0;
    for (size_t i = 0; i < own->tensor_count; i++) {
        const size_t entry = name_table_find(&index->by_tensor, own->tensors[i].name);
        if (entry == NO_SUCH_NAME) {
            unlisted = own->tensors[i].name;
        } else if (index->entries[entry].shard == shard) {
            found[entry] = true;
        } else {
            stray = own->tensors[i].name;
            continue;
        }
        own->tensors[kept++] = own->tensors[i];
    }
    own->tensor_count = kept;
    if (stray)
        TRY(text_list_warn(
            &self->warnings, error,
            "%s holds tensors that the index gives to another shard, such as \"%s\": those copies are ignored", name,
            stray));
    if (!unlisted) return TL_OK;
    return text_list_warn(&self->warnings, error,
                          "%s holds tensors that the index does not list, such as \"%s\": they load too", name,
                          unlisted);
}

static tl_status apply_index(tl_checkpoint *self, const model *from, arena *scratch, tl_error *error) {
    const shard_index *index = &from->entry->index;
    bool *found = arena_allocate(scratch, index->entry_count, sizeof *found);
    if (!found) return OUT_OF_MEMORY(error);
    for (size_t shard = 0; shard < from->file_count; shard++) TRY(keep_owned(self, from, shard, found, error));
    for (size_t i = 0; i < index->entry_count; i++) {
        const index_entry *entry = &index->entries[i];
        if (found[i] || found[name_table_find(&index->by_tensor, entry->tensor)]) continue;
        return FAIL(error, TL_ERROR_FORMAT,
                    "%s lacks tensor \"%s\", which %s gives to it: they come from different versions of the model. "
                    "Download both again.",
                    from->files[entry->shard]->file->name, entry->tensor, from->entry->file->name);
    }
    return add_warnings(self, &from->entry->warnings, error);
}

static tl_status allocate_tables(tl_checkpoint *self, const open_state *from, tl_error *error) {
    size_t files = 0, tensors = 0, entries = 0;
    for (const model *next = from->models; next < from->models + from->model_count; next++)
        for (size_t i = 0; i < next->file_count; i++) {
            files++;
            tensors += next->files[i]->header.tensor_count;
            entries += next->files[i]->header.metadata_count;
        }
    self->files = arena_allocate(&self->memory, files, sizeof *self->files);
    self->file_memory = arena_allocate(&self->memory, files, sizeof *self->file_memory);
    self->formats = arena_allocate(&self->memory, files, sizeof *self->formats);
    self->tensors = arena_allocate(&self->memory, tensors, sizeof *self->tensors);
    self->metadata = arena_allocate(&self->memory, entries, sizeof *self->metadata);
    return self->files && self->file_memory && self->formats && self->tensors && self->metadata ? TL_OK
                                                                                                : OUT_OF_MEMORY(error);
}

static tl_status add_metadata(tl_checkpoint *self, const char *prefix, const header *own, tl_error *error) {
    self->info.has_metadata |= own->has_metadata;
    for (size_t i = 0; i < own->metadata_count; i++) {
        tl_metadata *entry = &self->metadata[self->info.metadata_count++];
        *entry = own->metadata[i];
        TRY(add_prefix(self, prefix, &entry->key, error));
    }
    return TL_OK;
}

static tl_status add_file(tl_checkpoint *self, const model *from, size_t part, tl_error *error) {
    open_task *next = from->files[part];
    header *own = &next->header;
    tl_checkpoint_info *info = &self->info;
    const size_t file = info->file_count++;
    self->files[file] = next->file;
    self->file_memory[file] = own->memory;
    self->formats[file] = own->format;
    next->file = NULL;
    own->memory = (arena){0};
    info->remote |= volume_is_remote(self->files[file]->kind);
    if (self->files[file]->frames) {
        info->compressed_bytes += self->files[file]->frames->stored->size;
        info->original_bytes += self->files[file]->size;
    }
    if (!file) info->format = own->format;
    info->wrapper = !*from->prefix && (!file || info->wrapper == own->wrapper) ? own->wrapper : NULL;

    for (size_t i = 0; i < own->tensor_count; i++) {
        tl_tensor *tensor = &self->tensors[info->tensor_count++];
        *tensor = own->tensors[i];
        tensor->file = file;
        if (i && tensors_are_tied(tensor - 1, tensor)) tensor->tied = tensor[-1].tied ? tensor[-1].tied : tensor - 1;
        info->bytes += tensor->bytes;
        TRY(add_prefix(self, from->prefix, &tensor->name, error));
    }
    /* A GGUF file's later parts say only which part they are. */
    if (!part || own->split.count < 2) TRY(add_metadata(self, from->prefix, own, error));
    TRY(add_warnings(self, &next->warnings, error));
    TRY(add_warnings(self, &own->warnings, error));
    header_release(own);
    return TL_OK;
}

static tl_status index_tensors(tl_checkpoint *self, tl_error *error) {
    TRY(name_table_build(&self->by_name, self->tensors, self->info.tensor_count, sizeof *self->tensors, error));
    size_t first, second;
    if (!name_table_repeat(&self->by_name, &first, &second)) return TL_OK;
    const tl_tensor *a = &self->tensors[first], *b = &self->tensors[second];
    if (a->file == b->file)
        return FAIL(error, TL_ERROR_FORMAT,
                    "%s is damaged: it has two tensors named \"%s\". Download it again, or export it anew.",
                    self->files[a->file]->name, a->name);
    return FAIL(error, TL_ERROR_FORMAT,
                "tensor \"%s\" is in both %s and %s, and no index says which is meant. Download the model again.",
                a->name, self->files[a->file]->name, self->files[b->file]->name);
}

static bool are_equal(const tl_value *a, const tl_value *b) {
    if (a->type != b->type || a->size != b->size) return false;
    if (a->type == TL_VALUE_STRING) return memcmp(a->as.string, b->as.string, a->size) == 0;
    for (uint64_t i = 0; a->type == TL_VALUE_ARRAY && i < a->size; i++) {
        const tl_value left = tl_value_item(a, i), right = tl_value_item(b, i);
        if (!are_equal(&left, &right)) return false;
    }
    return a->type == TL_VALUE_ARRAY || a->as.u == b->as.u;
}

/* GGUF, unlike JSON, has no convention for duplicate keys. */
static tl_status check_one_value_each(const tl_checkpoint *self, const name_table *keys, tl_error *error) {
    for (size_t i = 0; i < self->info.metadata_count; i++) {
        const tl_metadata *entry = &self->metadata[i], *last = &self->metadata[name_table_find(keys, entry->key)];
        if (entry != last && !are_equal(&entry->value, &last->value))
            return FAIL(error, TL_ERROR_FORMAT,
                        "%s is damaged: it has two values for metadata \"%s\". Download it again, or export it anew.",
                        self->files[0]->name, entry->key);
    }
    return TL_OK;
}

/* The last of duplicate keys wins, as in JSON. Shards normally repeat their keys. */
static tl_status list_metadata(tl_checkpoint *self, const name_table *keys, tl_error *error) {
    tl_checkpoint_info *info = &self->info;
    if (info->file_count == 1 && strcmp(info->format, "gguf") == 0) TRY(check_one_value_each(self, keys, error));
    const tl_metadata **list = arena_allocate(&self->memory, info->metadata_count, sizeof *list);
    if (!list) return OUT_OF_MEMORY(error);
    size_t kept = 0, first, second;
    for (size_t i = 0; i < info->metadata_count; i++)
        if (name_table_find(keys, self->metadata[i].key) == i) list[kept++] = &self->metadata[i];
    info->metadata = list;
    info->metadata_count = kept;
    if (info->file_count > 1 || !name_table_repeat(keys, &first, &second)) return TL_OK;
    return text_list_warn(&self->warnings, error, "%s has metadata \"%s\" twice: the last counts", self->files[0]->name,
                          self->metadata[first].key);
}

static tl_status describe(tl_checkpoint *self, tl_error *error) {
    tl_checkpoint_info *info = &self->info;
    name_table keys;
    tl_status status = name_table_build(&keys, self->metadata, info->metadata_count, sizeof *self->metadata, error);
    if (status == TL_OK) status = list_metadata(self, &keys, error);
    name_table_release(&keys);
    TRY(status);

    const tl_tensor **tensors = arena_allocate(&self->memory, info->tensor_count, sizeof *tensors);
    const char **files = arena_allocate(&self->memory, info->file_count, sizeof *files);
    if (!tensors || !files) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < info->tensor_count; i++) tensors[i] = &self->tensors[i];
    for (size_t i = 0; i < info->file_count; i++) files[i] = self->files[i]->name;
    info->tensors = tensors;
    info->files = files;
    info->warnings = (const char *const *)self->warnings.items;
    info->warning_count = self->warnings.count;
    return TL_OK;
}

/* Fills a zeroed checkpoint, taking the files from `from`. */
static tl_status merge_headers(tl_checkpoint *self, open_state *from, tl_error *error) {
    self->engine = from->plan.engine;
    TRY(add_warnings(self, &from->warnings, error));
    TRY(allocate_tables(self, from, error));
    for (const model *next = from->models; next < from->models + from->model_count; next++) {
        if (!from->plan.options.single_file) TRY(check_same_save(next, error));
        if (next->entry->is_index) TRY(apply_index(self, next, &from->memory, error));
        for (size_t part = 0; part < next->file_count; part++) TRY(add_file(self, next, part, error));
    }
    TRY(index_tensors(self, error));
    TRY(mark_convertible(self->tensors, self->info.tensor_count, error));
    return describe(self, error);
}

/* File identities: digests of a file's version that can be compared across processes and hosts. */

/* Whether a server name differs in meaning between hosts: loopback, link-local or Docker's bridge. */
static bool is_host_relative(const char *server) {
    static const char *const starts[] = {"localhost", "127.",  "0.",      "[::",  "[0",
                                         "169.254.",  "[fe80", "172.17.", "host."};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (text_starts_with_any_case(server, starts[i])) return true;
    return false;
}

static bool url_is_host_relative(const char *url) {
    const char *host = url + storage_scheme_length(url);
    const size_t length = strcspn(host, ":/#");
    static const char SUFFIX[] = ".localhost";
    const bool dotless = *host != '[' && !memchr(host, '.', length); /* as a container's services are named */
    return dotless || is_host_relative(host) ||
           (length >= strlen(SUFFIX) && text_starts_with_any_case(host + length - strlen(SUFFIX), SUFFIX));
}

/* The source of a FUSE mount is whatever its program says, and a 9p mount is a folder of the hypervisor's. */
static bool mount_is_host_relative(const storage_file *file) {
    if (!volume_is_remote(file->kind) || strstr(file->volume, "fuse") || text_starts_with(file->volume, "9p") ||
        text_starts_with(file->volume, "virtiofs"))
        return true;
    for (const char *on = file->identity; (on = strstr(on, " on "));) { /* "PATH on SOURCE size ..." */
        on += strlen(" on ");
        if (is_host_relative(on + strspn(on, "/"))) return true;
    }
    return false;
}

static bool file_is_host_relative(const storage_file *file) {
    if (file->has_modes) return mount_is_host_relative(file);
    return url_is_host_relative(file->volume) ||
           (text_starts_with_any_case(file->name, "http") && url_is_host_relative(file->name));
}

/* Images such as squashfs have fixed times, and reuse device and inode numbers. FAT's clock ticks every 2 s. */
static bool has_coarse_times(const storage_file *file) {
    const char *changed = volume_is_remote(file->kind) ? NULL : strstr(file->identity, " changed ");
    return changed && strtoll(changed + strlen(" changed "), NULL, 10) % 1000000000 == 0;
}

static char *describe_file(const storage_file *file, const os_host *host) {
    if (!file_is_host_relative(file)) return text_copy(file->identity);
    return text_format("%s\n%" PRIu64 " %s\n%s %s %" PRIu64, file->identity, file->size,
                       file->has_modes ? file->volume : "", host->boot, host->name,
                       volume_is_remote(file->kind) ? host->network : 0);
}

/* It takes longer than opening a small file, and few callers ask. When memory runs out a file has no identity. */
static void identify_files(const tl_checkpoint *self) {
    const os_host host = os_host_now();
    for (size_t i = 0; i < self->info.file_count; i++) {
        const storage_file *file = self->files[i];
        if (!file->identity || has_coarse_times(file) || (!host.known && file_is_host_relative(file))) continue;
        char *description = describe_file(file, &host);
        if (description) self->identities->files[i] = sha256_hex(sha256(description, strlen(description)));
        free(description);
    }
    self->identities->known = true;
}

/* What a server's name means depends on the network namespace in which its file was opened. */
static tl_status prepare_identities(tl_checkpoint *self, tl_error *error) {
    const size_t size = sizeof *self->identities + self->info.file_count * sizeof *self->identities->files;
    if (!(self->identities = arena_allocate(&self->memory, 1, size))) return OUT_OF_MEMORY(error);
    os_mutex_init(&self->identities->lock);
    if (self->info.remote) identify_files(self);
    return TL_OK;
}

/* Completes an open, given the result of locating its models. */
static tl_status finish_open(open_state *self, tl_status status, tl_checkpoint **checkpoint, tl_error *error) {
    if (status == TL_OK) status = locate_parts(self, error);
    tl_checkpoint *made = status == TL_OK ? calloc(1, sizeof *made) : NULL;
    if (status == TL_OK) status = made ? merge_headers(made, self, error) : OUT_OF_MEMORY(error);
    if (status == TL_OK) status = prepare_identities(made, error);
    open_state_release(self);
    for (size_t i = 0; status == TL_OK && i < made->info.file_count; i++) announce_open(stored_file(made->files[i]));
    if (status == TL_OK)
        *checkpoint = made;
    else
        tl_checkpoint_close(made);
    return status;
}

tl_status tl_checkpoint_open(tl_engine *engine, const char *source, const tl_checkpoint_options *options,
                             tl_checkpoint **checkpoint, tl_error *error) {
    *checkpoint = NULL;
    TRY(engine_check(engine, error));
    if (!source || !*source)
        return FAIL(error, TL_ERROR_ARGUMENT, "the source is empty: name a file, a folder or a URL");
    open_state self = {.plan.engine = engine};
    tl_checkpoint_options *settled = &self.plan.options;
    TRY(options_read(settled, sizeof *settled, options, "tl_checkpoint_options", error));
    if (!settled->cache) settled->cache = engine_settings(engine)->cache;
    if (settled->variant && !*settled->variant) settled->variant = NULL;
    return finish_open(&self, locate_models(&self, source, error), checkpoint, error);
}

tl_status tl_checkpoint_open_memory(tl_engine *engine, const void *bytes, size_t size, tl_checkpoint **checkpoint,
                                    tl_error *error) {
    *checkpoint = NULL;
    TRY(engine_check(engine, error));
    open_state self = {.plan = {.engine = engine, .options.single_file = true}};
    return finish_open(&self, locate_memory(&self, bytes, size, error), checkpoint, error);
}

void tl_checkpoint_close(tl_checkpoint *checkpoint) {
    if (!checkpoint) return;
    for (size_t i = 0; i < checkpoint->info.file_count; i++) {
        engine_release_file(checkpoint->engine, checkpoint->files[i]);
        arena_release(&checkpoint->file_memory[i]);
    }
    if (checkpoint->info.compressed_bytes) engine_trim_devices(checkpoint->engine);
    if (checkpoint->identities) os_mutex_destroy(&checkpoint->identities->lock);
    name_table_release(&checkpoint->by_name);
    text_list_release(&checkpoint->warnings);
    arena_release(&checkpoint->memory);
    free(checkpoint);
}

const tl_checkpoint_info *tl_checkpoint_describe(const tl_checkpoint *checkpoint) {
    return &checkpoint->info;
}

const char *tl_checkpoint_file_identity(const tl_checkpoint *checkpoint, size_t file) {
    file_identities *all = checkpoint->identities;
    os_lock(&all->lock);
    if (!all->known) identify_files(checkpoint);
    os_unlock(&all->lock);
    const char *identity = file < checkpoint->info.file_count ? all->files[file].text : "";
    return *identity ? identity : NULL;
}

tl_engine *checkpoint_engine(const tl_checkpoint *checkpoint) {
    return checkpoint->engine;
}

storage_file *checkpoint_file(const tl_checkpoint *checkpoint, size_t file) {
    return checkpoint->files[file];
}
