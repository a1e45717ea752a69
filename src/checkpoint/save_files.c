#include "checkpoint/save_files.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/builder.h"
#include "base/name_table.h"
#include "checkpoint/pack.h"
#include "format/index.h"
#include "format/reader.h"
#include "format/tlpack.h"
#include "os/file.h"
#include "storage/lock.h"
#include "storage/temp_folder.h"

enum { LOCK_PERMISSIONS = 0666, LENGTH_BYTES = 8 };
static const double LOCK_TIMEOUT = 120;

typedef enum save_content { SAVE_TENSORS, SAVE_INDEX } save_content;

/* An older checkpoint's indexes. */
typedef struct old_checkpoint {
    const char *indexes[MAX_INDEX_NAMES]; /* those among the save's names that exist, in the same order */
    size_t index_count;
    text_list shards;  /* what they name, if it also has the name of a shard of this checkpoint */
    bool names_single; /* one of them counts the single file among its shards */
} old_checkpoint;

static bool is_absent(int cause) {
    return cause == ENOENT || cause == ENAMETOOLONG || cause == ELOOP;
}

static int read_start(const char *path, size_t max, file_start *start) {
    uint8_t *bytes = NULL;
    *start = (file_start){.name = path};
    const int cause = storage_read_start(path, max, &bytes, &start->size, &start->file_size);
    start->bytes = bytes;
    return cause;
}

static bool starts_as(const file_start *start, save_content content) {
    if (!start->size) return true;
    if (content == SAVE_INDEX) return start->size < LENGTH_BYTES ? *start->bytes == '{' : shard_index_recognizes(start);
    if (tlpack_recognizes(start)) return tlpack_is_named(start->name);
    if (start->size > LENGTH_BYTES) return safetensors_reader.recognizes(start);
    uint64_t length = 0; /* it was cut off before its header */
    for (size_t i = 0; i < start->size; i++) length |= (uint64_t)start->bytes[i] << 8 * i;
    return length <= MAX_SAFETENSORS_HEADER_BYTES;
}

/* A preallocated file that was never filled, or a Git LFS pointer. */
static bool is_placeholder(const file_start *start) {
    static const char pointer[] = "version https://git-lfs";
    size_t zeros = 0;
    while (zeros < start->size && !start->bytes[zeros]) zeros++;
    return zeros == start->size || (start->size > sizeof pointer && !memcmp(start->bytes, pointer, sizeof pointer - 1));
}

static tl_status check_content(const file_start *start, int cause, save_content content, tl_error *error) {
    /* The name decides only where the bytes say nothing: a disk image starts with zeros too. */
    const bool named_so =
        content == SAVE_INDEX || text_ends_with_any_case(start->name, ".safetensors") || tlpack_is_named(start->name);
    if (is_absent(cause) || (cause == EACCES && named_so)) return TL_OK;
    if (cause && cause != EISDIR) return os_file_error(error, cause, "check the format of", start->name);
    if (!cause && (starts_as(start, content) || (named_so && is_placeholder(start)))) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT,
                "cannot save over %s, which is not %s and would be lost. Save under another name, or remove it first.",
                start->name,
                content == SAVE_INDEX          ? "a shard index"
                : tlpack_is_named(start->name) ? "a .tlpack file"
                                               : "a safetensors file");
}

/* TL_ERROR_ARGUMENT unless the name is free, or its file has this content or is a partial write of it. */
static tl_status check_replaceable(const char *folder, const char *name, save_content content, tl_error *error) {
    char *path = storage_join(folder, name);
    if (!path) return OUT_OF_MEMORY(error);
    file_start start;
    const int cause = read_start(path, MIN_FILE_START, &start);
    const tl_status status = check_content(&start, cause, content, error);
    free((void *)start.bytes);
    free(path);
    return status;
}

/* The same for every name that the save will write or remove. `index` is NULL for one file. */
static tl_status check_names(const char *folder, const save_names *names, const char *index, cancel_token *cancel,
                             tl_error *error) {
    TRY(check_replaceable(folder, names->single, SAVE_TENSORS, error));
    for (size_t i = 0; index && i < names->shard_count; i++) {
        cancel_token_heartbeat(cancel);
        TRY(check_replaceable(folder, names->shards[i], SAVE_TENSORS, error));
    }
    return index ? check_replaceable(folder, index, SAVE_INDEX, error) : TL_OK;
}

static tl_status check_free(const char *folder, const char *name, cancel_token *cancel, tl_error *error) {
    char *path = storage_join(folder, name);
    if (!path) return OUT_OF_MEMORY(error);
    const tl_status status = temp_check_free(path, error);
    free(path);
    cancel_token_heartbeat(cancel);
    return status;
}

static tl_status check_all_free(const char *folder, const save_names *names, cancel_token *cancel, tl_error *error) {
    TRY(check_free(folder, names->single, cancel, error));
    for (size_t i = 0; i < names->index_count; i++) TRY(check_free(folder, names->indexes[i], cancel, error));
    for (size_t i = 0; i < names->shard_count; i++) TRY(check_free(folder, names->shards[i], cancel, error));
    return TL_OK;
}

/* An index can name any file, and a copy of one names the shards of the original. A damaged one names none. */
static tl_status add_shards(const file_start *whole, const char *single, old_checkpoint *found, tl_error *error) {
    if (!shard_index_recognizes(whole)) return TL_OK;
    shard_index index;
    tl_error failure;
    tl_status status = shard_index_parse(whole, &index, &failure);
    if (status != TL_OK) return status == TL_ERROR_FORMAT ? TL_OK : error_copy(error, &failure);
    for (size_t i = 0; i < index.shards.count && status == TL_OK; i++) {
        const char *name = index.shards.items[i];
        found->names_single |= strcmp(name, single) == 0;
        if (save_is_shard_name(single, name)) status = text_list_add(&found->shards, name, error);
    }
    shard_index_release(&index);
    return status;
}

static tl_status scan_index(const char *path, const char *name, const char *single, old_checkpoint *found,
                            tl_error *error) {
    file_start whole;
    const int cause = read_start(path, MAX_HEADER_BYTES, &whole);
    tl_error failure;
    tl_status status = is_absent(cause) ? TL_ERROR_ARGUMENT : check_content(&whole, cause, SAVE_INDEX, &failure);
    if (status == TL_OK) {
        found->indexes[found->index_count++] = name;
        status = add_shards(&whole, single, found, error);
    } else {
        status = status == TL_ERROR_ARGUMENT ? TL_OK : error_copy(error, &failure);
    }
    free((void *)whole.bytes);
    return status;
}

/* Release `shards` even on failure. */
static tl_status scan_old_checkpoint(const char *folder, const save_names *names, old_checkpoint *found,
                                     tl_error *error) {
    *found = (old_checkpoint){0};
    tl_status status = TL_OK;
    for (size_t i = 0; i < names->index_count && status == TL_OK; i++) {
        char *path = storage_join(folder, names->indexes[i]);
        status = path ? scan_index(path, names->indexes[i], names->single, found, error) : OUT_OF_MEMORY(error);
        free(path);
    }
    return status;
}

/* Permissions for others weigh more than those for the group. */
static uint32_t openness(uint32_t mode) {
    return (mode & 07) << 6 | (mode & 070) | (mode & 0700) >> 6;
}

static tl_status keep_if_stricter(const char *folder, const char *name, char **strictest, uint32_t *min_openness,
                                  tl_error *error) {
    char *path = storage_join(folder, name);
    if (!path) return OUT_OF_MEMORY(error);
    path_info info;
    const tl_status status = storage_stat(path, &info, error);
    const bool stricter = info.is_regular && openness(info.permissions) < *min_openness;
    free(stricter ? *strictest : path);
    if (stricter) *strictest = path, *min_openness = openness(info.permissions);
    return status;
}

/* The path of the old file with the strictest permissions, or NULL. The caller frees it. */
static tl_status find_strictest(const char *folder, const save_names *names, const old_checkpoint *old, char **path,
                                tl_error *error) {
    uint32_t min_openness = UINT32_MAX;
    *path = NULL;
    TRY(keep_if_stricter(folder, names->single, path, &min_openness, error));
    for (size_t i = 0; i < old->shards.count; i++)
        TRY(keep_if_stricter(folder, old->shards.items[i], path, &min_openness, error));
    return !*path && old->index_count ? keep_if_stricter(folder, old->indexes[0], path, &min_openness, error) : TL_OK;
}

static void release_temps(const save_files *set) {
    for (size_t i = 0; set->packers && i < set->names.shard_count; i++) {
        storage_release(set->packers[i]);
        set->packers[i] = NULL;
    }
    for (size_t i = 0; set->temps && i < save_file_count(&set->names); i++) {
        storage_release(set->temps[i]);
        set->temps[i] = NULL;
    }
}

void save_files_clean_up(engine_task *base) {
    save_files *set = (save_files *)base;
    release_temps(set);
    arena_release(&set->names.memory);
}

/* A file inherits the permissions of the one that it replaces, or else of the old checkpoint's strictest file. */
static tl_status create_temp(save_files *self, size_t number, const char *strictest, tl_error *error) {
    const save_names *names = &self->names;
    char *path = self->index
                     ? storage_sibling(self->path, number < names->shard_count ? names->shards[number] : self->index)
                     : text_copy(self->path);
    if (!path) return OUT_OF_MEMORY(error);
    path_info old;
    tl_status status = storage_stat(path, &old, error);
    if (old.missing == ENAMETOOLONG) status = os_file_error(error, old.missing, "write", path);
    if (status == TL_OK)
        status = temp_file_create(self->group, path, self->sizes[number], old.missing ? strictest : path,
                                  &self->temps[number], error);
    free(path);
    return status;
}

/* An old index keeps its name, unless transformers and diffusers would not find it. */
static const char *choose_index(const save_names *names, const old_checkpoint *old) {
    const char *plain = names->indexes[names->index_count - 1];
    if (old->index_count && old->indexes[0] != plain) return old->indexes[0];
    return names->is_variant ? names->indexes[0] : plain;
}

static tl_status create_temps(save_files *self, cancel_token *cancel, tl_error *error) {
    const save_names *names = &self->names;
    const char *folder = temp_group_folder(self->group);
    old_checkpoint old = {0};
    char *strictest = NULL;
    tl_status status = self->scope == SAVE_FILE_ONLY ? TL_OK : scan_old_checkpoint(folder, names, &old, error);
    if (old.index_count) self->task.local = false; /* publishing will wait for a lock, and list the folder */
    if (names->shard_count > 1) self->index = choose_index(names, &old);
    if (status == TL_OK) status = check_names(folder, names, self->index, cancel, error);
    if (status == TL_OK) status = find_strictest(folder, names, &old, &strictest, error);
    for (size_t i = 0; i < save_file_count(names) && status == TL_OK; i++) {
        cancel_token_heartbeat(cancel);
        status = create_temp(self, i, strictest, error);
    }
    free(strictest);
    text_list_release(&old.shards);
    return status;
}

tl_status save_files_create(engine_task *task, storage *store, cancel_token *cancel, tl_error *error) {
    save_files *self = (save_files *)task;
    TRY(temp_group_create(store, self->path, save_file_count(&self->names), &self->group, error));
    tl_status status =
        self->scope == SAVE_FILE_ONLY || self->scope == SAVE_NEW ? TL_OK : save_check_extension(self->path, error);
    if (status == TL_OK && self->scope == SAVE_NEW)
        status = check_all_free(temp_group_folder(self->group), &self->names, cancel, error);
    if (status == TL_OK) status = create_temps(self, cancel, error);
    temp_group_release(self->group);
    return status;
}

tl_status save_files_sync(engine_task *task, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store;
    save_files *self = (save_files *)task;
    for (size_t i = 0; self->packers && i < self->names.shard_count; i++) {
        TRY(pack_finish(self->packers[i], cancel, error));
        self->sizes[i] = self->temps[i]->size;
    }
    for (size_t i = 0; i < save_file_count(&self->names) && !cancel_token_is_set(cancel); i++)
        TRY(storage_sync(self->temps[i], cancel, error));
    TRY(cancel_token_check(cancel, error));
    self->has_links = self->index && temp_file_can_link(self->temps[0]);
    return TL_OK;
}

bool save_files_may_copy(const save_files *self) {
    return self->index ? !self->has_links : temp_group_is_spooled(self->group);
}

typedef struct replacement {
    const save_files *files;
    const save_names *names;
    storage *store;
    cancel_token *cancel;
    const char *folder;

    /* The lock file is also a journal of "SIZE NAME\0": the shards, old and new, that a kill could leave without an
     * index. The next save removes them. */
    journal journal;

    old_checkpoint old; /* its shards are all that will be removed */
    bool name_taken;    /* that of a new shard */
    bool switched;      /* readers find the new checkpoint */
} replacement;

static tl_status publish(const replacement *self, size_t temp, const char *name, tl_error *error) {
    char *path = storage_join(self->folder, name);
    const tl_status status =
        path ? storage_publish(self->files->temps[temp], path, self->cancel, error) : OUT_OF_MEMORY(error);
    free(path);
    return status;
}

static tl_status remove_file(const replacement *self, const char *name, tl_error *error) {
    char *path = storage_join(self->folder, name);
    const tl_status status = path ? storage_remove(self->store, path, self->cancel, error) : OUT_OF_MEMORY(error);
    free(path);
    return status;
}

/* 0 for a file that is not there. */
static tl_status size_of(const replacement *self, const char *name, uint64_t *size, tl_error *error) {
    char *path = storage_join(self->folder, name);
    path_info info = {0};
    const tl_status status = path ? storage_stat(path, &info, error) : OUT_OF_MEMORY(error);
    free(path);
    cancel_token_heartbeat(self->cancel);
    *size = info.size;
    return status;
}

static tl_status add_if_left(replacement *self, const char *entry, tl_error *error) {
    char *name;
    const uint64_t recorded = strtoull(entry, &name, 10);
    if (*name++ != ' ' || !save_is_shard_name(self->names->single, name)) return TL_OK;
    uint64_t size;
    TRY(size_of(self, name, &size, error));
    return size && size == recorded ? text_list_add(&self->old.shards, name, error) : TL_OK;
}

static tl_status read_journal(replacement *self, tl_error *error) {
    if (!self->journal.inherited) return TL_OK;
    char *text;
    size_t size = 0;
    const int cause = journal_read(&self->journal, &text, &size);
    tl_status status = cause ? os_file_error(error, cause, "read the lock file in", self->folder) : TL_OK;
    for (size_t at = 0; at < size && status == TL_OK; at += strlen(text + at) + 1)
        status = add_if_left(self, text + at, error);
    free(text);
    return status;
}

static void add_entry(builder *text, uint64_t size, const char *name) {
    builder_print(text, "%" PRIu64 " %s", size, name);
    builder_add(text, "", 1);
}

static tl_status write_journal(const replacement *self, tl_error *error) {
    if (self->journal.file == OS_NO_FILE) return TL_OK;
    builder text = {0};
    builder_add(&text, "", 1); /* the last entry may have been cut short */
    tl_status status = TL_OK;
    for (size_t i = 0; i < self->old.shards.count && status == TL_OK; i++) {
        uint64_t size;
        status = size_of(self, self->old.shards.items[i], &size, error);
        add_entry(&text, size, self->old.shards.items[i]);
    }
    for (size_t i = 0; self->files->index && i < self->names->shard_count; i++)
        add_entry(&text, self->files->sizes[i], self->names->shards[i]);
    const int cause = text.failed ? ENOMEM : journal_append(&self->journal, text.bytes, text.size);
    builder_release(&text);
    return cause ? os_file_error(error, cause, "write the lock file in", self->folder) : status;
}

/* Adds the files that have the names of new shards, and the interim shards of killed saves. */
static tl_status add_listed(replacement *self, const text_list *listed, const name_table *shards, tl_error *error) {
    for (size_t i = 0; i < listed->count; i++) {
        const char *name = listed->items[i], *final = temp_file_final_name(name);
        const bool taken = self->files->index && name_table_find(shards, name) != NO_SUCH_NAME;
        self->name_taken |= taken;
        if (taken || (final && save_is_shard_name(self->names->single, final)))
            TRY(text_list_add(&self->old.shards, name, error));
    }
    return TL_OK;
}

static tl_status find_old_files(replacement *self, tl_error *error) {
    const save_names *names = self->names;
    TRY(scan_old_checkpoint(self->folder, names, &self->old, error));
    TRY(read_journal(self, error));
    text_list listed = {0};
    name_table shards = {0};
    tl_status status = storage_list(self->store, self->folder, self->cancel, &listed, error);
    if (status == TL_OK) status = name_table_build(&shards, names->shards, names->shard_count, sizeof(char *), error);
    if (status == TL_OK) status = add_listed(self, &listed, &shards, error);
    name_table_release(&shards);
    text_list_release(&listed);
    text_list_sort(&self->old.shards);
    return status;
}

/* The indexes go first, so that none names a file that is gone. */
static tl_status remove_old_files(const replacement *self, tl_error *error) {
    const text_list *shards = &self->old.shards;
    if (self->files->index) TRY(remove_file(self, self->names->single, error));
    for (size_t i = self->old.index_count; i--;)
        if (self->old.indexes[i] != self->files->index) TRY(remove_file(self, self->old.indexes[i], error));
    for (size_t i = 0; i < shards->count; i++) {
        if (i && !strcmp(shards->items[i - 1], shards->items[i])) continue;
        tl_error failure;
        const tl_status status = check_replaceable(self->folder, shards->items[i], SAVE_TENSORS, &failure);
        if (status == TL_OK) TRY(remove_file(self, shards->items[i], error));
        if (status != TL_OK && status != TL_ERROR_ARGUMENT) return error_copy(error, &failure);
    }
    return TL_OK;
}

static tl_status publish_shards(const replacement *self, const char *const *as, size_t index, tl_error *error) {
    const size_t count = self->names->shard_count;
    for (size_t i = 0; i < count; i++) TRY(publish(self, i, as[i], error));
    return publish(self, count + index, self->files->index, error);
}

/* If this fails, shards that no index names are of no use, and the disk that they fill may be why. */
static tl_status switch_to_shards(replacement *self, const char *const *as, size_t index, tl_error *error) {
    const size_t count = self->names->shard_count;
    const tl_status status = publish_shards(self, as, index, error);
    self->switched = temp_file_is_published(self->files->temps[count + index]);
    for (size_t i = 0; i < count && !self->switched; i++) temp_file_unpublish(self->files->temps[i]);
    return status;
}

/* Every old shard goes before a new one takes its final name, so a reader of "model-*" sees no mixture either. */
static tl_status replace_through_interim(replacement *self, tl_error *error) {
    TRY(switch_to_shards(self, self->names->interim, INTERIM_INDEX, error));
    TRY(remove_old_files(self, error));
    TRY(publish_shards(self, self->names->shards, FINAL_INDEX, error));
    for (size_t i = 0; i < self->names->shard_count; i++) TRY(remove_file(self, self->names->interim[i], error));
    return TL_OK;
}

static tl_status replace_with_one_file(replacement *self, tl_error *error) {
    const tl_status status = publish(self, 0, self->names->single, error);
    self->switched = temp_file_is_published(self->files->temps[0]);
    const bool is_a_shard = self->old.names_single && self->files->scope != SAVE_MAY_SHARD;
    return status != TL_OK || is_a_shard ? status : remove_old_files(self, error);
}

static tl_status replace(replacement *self, tl_error *error) {
    TRY(check_names(self->folder, self->names, self->files->index, self->cancel, error));
    TRY(find_old_files(self, error));
    TRY(write_journal(self, error));
    if (!self->files->index) return replace_with_one_file(self, error);
    /* Without hard links an interim name costs a copy, so it is used only if a final name is taken. */
    if (self->name_taken || (self->files->has_links && self->old.shards.count))
        return replace_through_interim(self, error);
    TRY(switch_to_shards(self, self->names->shards, FINAL_INDEX, error));
    return remove_old_files(self, error);
}

/* Serialises processes that save under the same name. */
static tl_status replace_under_lock(replacement *self, const char *lock_path, tl_error *error) {
    const int cause =
        journal_open(&self->journal, &(lock_request){lock_path, LOCK_PERMISSIONS, true, LOCK_TIMEOUT, self->cancel});
    if (cause == ETIMEDOUT)
        return FAIL(error, TL_ERROR_TIMEOUT, "another process is saving %s in %s, and does not finish",
                    self->names->single, self->folder);
    if (cause) return os_file_error(error, cause, "write", lock_path);
    const tl_status status = replace(self, error);
    journal_close(&self->journal, status == TL_OK || (!self->switched && !self->journal.inherited));
    return status;
}

static tl_status publish_new(replacement *self, tl_error *error) {
    TRY(check_all_free(self->folder, self->names, self->cancel, error));
    if (!self->files->index) return publish(self, 0, self->names->single, error);
    return switch_to_shards(self, self->names->shards, FINAL_INDEX, error);
}

/* Most saves are of one file over another, and need neither a lock nor a listing. */
static tl_status replace_existing(replacement *self, const char *lock_path, tl_error *error) {
    const save_files *files = self->files;
    if (files->scope == SAVE_NEW) return publish_new(self, error);
    bool alone = files->scope != SAVE_MAY_SHARD;
    if (files->scope == SAVE_UNSHARDED) {
        TRY(scan_old_checkpoint(self->folder, self->names, &self->old, error));
        text_list_release(&self->old.shards);
        path_info lock = {0};
        if (!self->old.index_count) (void)storage_stat(lock_path, &lock, NULL);
        alone = lock.missing;
    }
    if (alone) {
        TRY(check_names(self->folder, self->names, NULL, self->cancel, error));
        return storage_publish(files->temps[0], files->path, self->cancel, error);
    }
    /* An append-only mount cannot hold a lock file. */
    return temp_group_is_spooled(files->group) ? replace(self, error) : replace_under_lock(self, lock_path, error);
}

tl_status save_files_publish(engine_task *task, storage *store, cancel_token *cancel, tl_error *error) {
    const save_files *self = (save_files *)task;
    replacement work = {.files = self,
                        .names = &self->names,
                        .store = store,
                        .cancel = cancel,
                        .folder = temp_group_folder(self->group),
                        .journal.file = OS_NO_FILE};
    char *lock_path = text_format("%s/.%s.saving", work.folder, self->names.single);
    const tl_status status = lock_path ? replace_existing(&work, lock_path, error) : OUT_OF_MEMORY(error);
    free(lock_path);
    text_list_release(&work.old.shards);
    if (status == TL_OK) release_temps(self); /* NFS shows removed names until their files close */
    return status;
}
