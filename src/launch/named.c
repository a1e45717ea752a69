#include "launch/named.h"

#include <stdlib.h>
#include <string.h>

#include <tensorlift/checkpoint.h>

#include "base/arithmetic.h"
#include "os/file.h"
#include "storage/environment.h"
#include "storage/hub/url.h"
#include "storage/storage.h"

bool is_weights_path(const char *path) {
    static const char *const endings[] = {".safetensors", ".sft", ".gguf", ".tlpack", ".ckpt", ".pt", ".pth"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (text_ends_with_any_case(path, endings[i])) return true;
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    if (text_ends_with_any_case(name, ".bin"))
        return strstr(name, "model") || strstr(name, "ggml");                        /* not a data set */
    return strstr(path, "/models") && strstr(path, "/blobs/") && !strchr(name, '.'); /* the hub's cache, or Ollama's */
}

/* The value of "--flag VALUE" or "--flag=VALUE", or NULL. */
static const char *flag_value(const char *const *command, const char *flag) {
    for (; *command; command++) {
        if (!text_starts_with(*command, flag)) continue;
        const char *rest = *command + strlen(flag);
        if (!*rest || *rest == '=') return *rest ? rest + 1 : command[1];
    }
    return NULL;
}

/* The snapshot of a commit or a branch in a repository's folder. */
static char *snapshot_path(const char *repository, const char *revision, const char *path) {
    char *ref = text_format("%s/refs/%s", repository, revision), *commit = NULL, *found = NULL;
    if (hub_is_commit(revision) || environment_read(ref, false, &commit, &(tl_error){0}) == TL_OK) {
        if (commit) revision = environment_trim(commit);
        if (hub_is_commit(revision))
            found = text_format("%s/snapshots/%s%s%s", repository, revision, *path ? "/" : "", path);
    }
    free(commit);
    free(ref);
    return found;
}

/* Where the hub's cache would hold "hf://org/repo", "org/repo" or "gpt2". */
static char *in_hub_cache(const char *word, const char *revision) {
    const bool is_url = storage_scheme_length(word), has_owner = strchr(word, '/');
    char *cache = hub_cache_path(), *url = text_format("%s%s", is_url ? "" : "hf://", word);
    char *repository = NULL, *found = NULL;
    hub_url parsed = {0};
    if (cache && !has_owner)
        repository = text_format("%s/models--%s", cache, word);
    else if (cache && url && text_starts_with_any_case(url, "hf://") &&
             hub_url_parse(url, &parsed, &(tl_error){0}) == TL_OK)
        repository = hub_repository_path(cache, &parsed);
    if (!revision || strchr(word, '@')) revision = parsed.revision ? parsed.revision : "main";
    if (repository) found = snapshot_path(repository, revision, parsed.path ? parsed.path : "");
    hub_url_release(&parsed);
    free(repository);
    free(url);
    free(cache);
    return found;
}

static void add_resolved(text_list *files, const char *path) {
    char *resolved;
    if (os_path_resolve(path, &resolved)) return;
    (void)text_list_add(files, resolved, NULL);
    free(resolved);
}

static bool add_checkpoint(tl_engine *engine, const char *source, const char *variant, text_list *files) {
    const tl_checkpoint_options options = {.size = sizeof options, .variant = variant};
    tl_checkpoint *checkpoint;
    if (tl_checkpoint_open(engine, source, &options, &checkpoint, &(tl_error){0}) != TL_OK) return false;
    const tl_checkpoint_info *info = tl_checkpoint_describe(checkpoint);
    for (size_t i = 0; i < info->file_count; i++) add_resolved(files, info->files[i]);
    tl_checkpoint_close(checkpoint);
    return true;
}

static bool share_a_folder(const text_list *some, const text_list *others) {
    for (size_t i = 0; i < some->count; i++) {
        const size_t length = (size_t)(strrchr(some->items[i], '/') - some->items[i]) + 1;
        for (size_t j = 0; j < others->count; j++)
            if (strncmp(some->items[i], others->items[j], length) == 0 && !strchr(others->items[j] + length, '/'))
                return true;
    }
    return false;
}

/* False if there is no such path. Only what may be a checkpoint is opened: that would wake a pipe's writer, and make
 * some mounts download a data set. */
static bool add_path(tl_engine *engine, const char *path, const char *variant, const text_list *recorded,
                     text_list *files) {
    os_stat facts;
    if (storage_scheme_length(path) || os_path_stat(path, &facts)) return false;
    if (facts.type == OS_FOLDER) {
        if (!variant || !add_checkpoint(engine, path, variant, files)) add_checkpoint(engine, path, NULL, files);
        if (share_a_folder(files, recorded)) text_list_release(files);
    } else if (facts.type == OS_REGULAR && is_weights_path(path)) {
        if (!add_checkpoint(engine, path, NULL, files)) add_resolved(files, path); /* a format for the program alone */
    } else if (facts.type == OS_REGULAR && text_ends_with_any_case(path, ".index.json")) {
        add_checkpoint(engine, path, NULL, files);
    }
    return true;
}

void named_files(tl_engine *engine, const char *const *command, size_t at, const text_list *recorded,
                 text_list *files) {
    const char *word = command[at], *equals = strchr(word, '='), *variant = flag_value(command, "--variant");
    if (add_path(engine, word, variant, recorded, files)) return;
    if (equals && add_path(engine, word = equals + 1, variant, recorded, files)) return;
    char *cached = in_hub_cache(word, flag_value(command, "--revision"));
    if (cached) add_path(engine, cached, variant, recorded, files);
    free(cached);
}
