#include "checkpoint/save_files.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "os/system.h"
#include "storage/draft.h"
#include "storage/lock.h"

enum { UNIQUE_DIGITS = 16, LOCK_PERMISSIONS = 0666 };
static const double LOCK_PATIENCE = 120;

static const char *extension_of(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot && dot != name ? dot : name + strlen(name);
}

/* Moves `text`, which may be NULL, into the arena. */
static const char *keep(arena *memory, char *text) {
    const char *kept = text ? arena_text(memory, text, strlen(text)) : NULL;
    free(text);
    return kept;
}

tl_status save_names_make(const char *path, size_t shard_count, save_names *names, tl_error *error) {
    *names = (save_names){.shard_count = shard_count};
    arena *memory = &names->memory;
    const char *single = names->single = keep(memory, storage_base_name(path));
    if (!single) return OUT_OF_MEMORY(error);
    names->index = keep(memory, text_format("%s.index.json", single));
    names->shards = arena_allocate(memory, shard_count, sizeof *names->shards);
    names->interim = arena_allocate(memory, shard_count, sizeof *names->interim);
    if (!names->index || !names->shards || !names->interim) return OUT_OF_MEMORY(error);

    const char *extension = extension_of(single); /* it stays last, since readers go by it */
    const int stem = (int)(extension - single);
    uint64_t unique;
    os_random(&unique, sizeof unique);
    for (size_t i = 0; i < shard_count; i++) {
        char number[48];
        text_print(number, sizeof number, "-%05zu-of-%05zu", i + 1, shard_count);
        names->shards[i] =
            keep(memory, text_format("%.*s%s%s", stem, single, shard_count > 1 ? number : "", extension));
        names->interim[i] =
            keep(memory, text_format(".%.*s%s.%016" PRIx64 "%s", stem, single, number, unique, extension));
        if (!names->shards[i] || !names->interim[i]) return OUT_OF_MEMORY(error);
    }
    return TL_OK;
}

/* These move `text` past what they expect, or return false. */
static bool skip_text(const char **text, const char *expected, size_t size) {
    if (strncmp(*text, expected, size) != 0) return false;
    *text += size;
    return true;
}

static bool skip_digits(const char **text, const char *digits, size_t least) {
    const size_t count = strspn(*text, digits);
    *text += count;
    return count >= least;
}

static bool is_shard_name(const char *single, const char *name, bool interim) {
    const char *extension = extension_of(single);
    if ((interim && !skip_text(&name, ".", 1)) || !skip_text(&name, single, (size_t)(extension - single))) return false;
    skip_text(&name, extension, strlen(extension)); /* some publishers number the whole name */
    return skip_text(&name, "-", 1) && skip_digits(&name, "0123456789", 1) && skip_text(&name, "-of-", 4) &&
           skip_digits(&name, "0123456789", 1) &&
           (!interim || (skip_text(&name, ".", 1) && skip_digits(&name, "0123456789abcdef", UNIQUE_DIGITS))) &&
           strcmp(name, extension) == 0;
}

bool save_is_shard_name(const char *single, const char *name) {
    return is_shard_name(single, name, false) || is_shard_name(single, name, true);
}

typedef struct replacement {
    storage *store;
    const save_names *names;
    storage_file *const *drafts;
    const char *folder;
    text_list before; /* what the folder held */
    storage_watch *watch;
} replacement;

static tl_status publish(const replacement *self, size_t draft, const char *name, tl_error *error) {
    char *path = storage_join(self->folder, name);
    const tl_status status =
        path ? storage_publish(self->drafts[draft], path, self->watch, error) : OUT_OF_MEMORY(error);
    free(path);
    return status;
}

static tl_status publish_shards(const replacement *self, const char *const *as, size_t index, tl_error *error) {
    const size_t count = self->names->shard_count;
    for (size_t i = 0; i < count; i++) TRY(publish(self, i, as[i], error));
    return publish(self, count + index, self->names->index, error);
}

static tl_status remove_file(const replacement *self, const char *name, tl_error *error) {
    char *path = storage_join(self->folder, name);
    const tl_status status = path ? storage_remove(self->store, path, self->watch, error) : OUT_OF_MEMORY(error);
    free(path);
    return status;
}

/* By their names and not by the old index, which could name any file, and forgets those of a save that was killed. */
static tl_status remove_old_shards(const replacement *self, tl_error *error) {
    for (size_t i = 0; i < self->before.count; i++)
        if (save_is_shard_name(self->names->single, self->before.items[i]))
            TRY(remove_file(self, self->before.items[i], error));
    return TL_OK;
}

static tl_status remove_interim_shards(const replacement *self, tl_error *error) {
    for (size_t i = 0; i < self->names->shard_count; i++) TRY(remove_file(self, self->names->interim[i], error));
    return TL_OK;
}

static tl_status replace_with_one_file(const replacement *self, tl_error *error) {
    TRY(publish(self, 0, self->names->single, error));
    TRY(remove_file(self, self->names->index, error));
    return remove_old_shards(self, error);
}

/* Shards that no index names are of no use, and the disk that they fill may be why the save failed. */
static tl_status publish_interim_shards(const replacement *self, tl_error *error) {
    const size_t count = self->names->shard_count;
    const tl_status status = publish_shards(self, self->names->interim, INTERIM_INDEX, error);
    for (size_t i = 0; i < count && !draft_is_published(self->drafts[count + INTERIM_INDEX]); i++)
        draft_withdraw(self->drafts[i]);
    return status;
}

/* Every old shard goes before a new one takes its final name, so even a reader that ignores the index sees no
 * mixture. */
static tl_status replace_through_interim(const replacement *self, tl_error *error) {
    TRY(publish_interim_shards(self, error));
    TRY(remove_file(self, self->names->single, error));
    TRY(remove_old_shards(self, error));
    TRY(publish_shards(self, self->names->shards, FINAL_INDEX, error));
    return remove_interim_shards(self, error);
}

static bool a_name_is_taken(const replacement *self) {
    for (size_t i = 0; i < self->before.count; i++)
        for (size_t shard = 0; shard < self->names->shard_count; shard++)
            if (strcmp(self->before.items[i], self->names->shards[shard]) == 0) return true;
    return false;
}

static tl_status replace_without_links(const replacement *self, tl_error *error) {
    const bool in_the_way = a_name_is_taken(self);
    if (in_the_way) {
        TRY(remove_file(self, self->names->index, error));
        TRY(remove_old_shards(self, error));
    }
    TRY(publish_shards(self, self->names->shards, FINAL_INDEX, error));
    TRY(remove_file(self, self->names->single, error));
    return in_the_way ? TL_OK : remove_old_shards(self, error);
}

static tl_status replace(replacement *self, tl_error *error) {
    const int cause = os_folder_list(self->folder, &self->before);
    if (cause) return os_file_error(error, cause, "list", self->folder);
    if (self->names->shard_count == 1) return replace_with_one_file(self, error);
    bool has_links;
    TRY(draft_try_two_names(self->drafts[0], &has_links, error));
    return has_links ? replace_through_interim(self, error) : replace_without_links(self, error);
}

/* Two processes that save under one name take turns. */
static tl_status replace_in_turn(replacement *self, const char *lock_path, tl_error *error) {
    os_file lock;
    const int cause = lock_take(&(lock_request){lock_path, LOCK_PERMISSIONS, true, LOCK_PATIENCE, self->watch}, &lock);
    if (cause == ETIMEDOUT)
        return FAIL(error, TL_ERROR_TIMEOUT, "another process is saving %s in %s, and does not finish",
                    self->names->single, self->folder);
    if (cause) return os_file_error(error, cause, "write", lock_path);
    const tl_status status = replace(self, error);
    os_path_remove(lock_path);
    lock_release(lock);
    return status;
}

tl_status save_replace(storage *store, const save_names *names, storage_file *const *drafts, storage_watch *watch,
                       tl_error *error) {
    replacement self = {
        .store = store, .names = names, .drafts = drafts, .folder = draft_folder(drafts[0]), .watch = watch};
    char *lock_path = text_format("%s/.%s.saving", self.folder, names->single);
    const tl_status status = lock_path ? replace_in_turn(&self, lock_path, error) : OUT_OF_MEMORY(error);
    free(lock_path);
    text_list_release(&self.before);
    return status;
}
