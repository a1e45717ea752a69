#include "storage/recorded_hashes.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/json_tree.h"
#include "os/file.h"
#include "os/path.h"
#include "storage/environment.h"
#include "storage/http/response.h"
#include "storage/sum_file.h"

enum { MAX_REMOTE_BYTES = 64 << 10 };

typedef struct search {
    storage *store;
    const char *location;
    cancel_token *cancel;
    recorded_hashes *found;
    tl_error *error;
    char *name;          /* the file's base name */
    char *record, *text; /* the record that was read last, and its contents, which are NULL if there is none */
} search;

/* `entry.record` is copied. */
static tl_status add(search *self, recorded_hash entry) {
    if (entry.record && !(entry.record = storage_display(entry.record))) return OUT_OF_MEMORY(self->error);
    self->found->items[self->found->count++] = entry;
    return TL_OK;
}

static tl_status read_remote(search *self, storage_file *file) {
    if (file->size > MAX_REMOTE_BYTES) return TL_OK; /* some servers send the model whatever the path */
    uint8_t bytes[MAX_REMOTE_BYTES];
    TRY(storage_read_bytes(file, 0, file->size, bytes, self->cancel, self->error));
    if (!(self->text = calloc(2 * file->size + 1, 1))) return OUT_OF_MEMORY(self->error);
    if (text_is_utf16(bytes, file->size))
        text_from_utf16(bytes, file->size, self->text);
    else
        memcpy(self->text, bytes, file->size);
    return TL_OK;
}

/* Takes over `record`; NULL means out of memory. */
static tl_status read_record(search *self, char *record) {
    free(self->record);
    free(self->text);
    self->record = record;
    self->text = NULL;
    if (!record) return OUT_OF_MEMORY(self->error);
    if (!storage_scheme_length(record)) {
        path_info info;
        TRY(storage_stat(record, &info, self->error));
        return info.is_regular ? environment_read(record, true, &self->text, self->error) : TL_OK;
    }
    storage_file *file;
    tl_status status = storage_open(self->store, record, "", self->cancel, &file, self->error);
    if (status != TL_OK) /* servers refuse a missing file in many ways */
        return status == TL_ERROR_MEMORY || status == TL_ERROR_CANCELLED ? status : TL_OK;
    status = read_remote(self, file);
    storage_release(file);
    return status;
}

/* The hub's records. Each function adds one hash or none, given the file's path without links. */

static tl_status add_hubs(search *self, const char *hex, char *record) {
    const published_hash hash = hash_from_hex(hex);
    return hash.kind ? add(self, (recorded_hash){hash, record, .is_hubs = true}) : TL_OK;
}

/* Where the last part of a path's first `end` characters starts. */
static size_t part_start(const char *path, size_t end) {
    while (end && !os_is_separator(path[end - 1])) end--;
    return end;
}

static bool is_in_folder(const char *path, size_t part, const char *folder) {
    const size_t start = part ? part_start(path, part - 1) : 0;
    return part - start == strlen(folder) + 1 && text_starts_with(path + start, folder);
}

/* A repository's blob is named by its SHA-256. It may link to "blobs/XX/HASH", which repositories share: that is
 * another kind of hash, and "HASH.refs" lists the links. */
static tl_status find_by_blob(search *self, const char *path) {
    const size_t name = part_start(path, strlen(path));
    if (!name || !hash_from_hex(path + name).kind) return TL_OK;
    if (is_in_folder(path, name, "blobs")) return add_hubs(self, path + name, NULL);
    TRY(read_record(self, text_format("%s.refs", path)));
    if (!self->text) return TL_OK;
    self->text[strcspn(self->text, "\r\n")] = '\0';
    return add_hubs(self, self->text + part_start(self->text, strlen(self->text)), NULL);
}

/* Without symlinks, as on Windows, a snapshot holds the files themselves, and only its listing has their hashes. */
static tl_status find_in_tree(search *self, const char *path, size_t commit, size_t inside) {
    const int repository = (int)part_start(path, commit - 1);
    TRY(read_record(self,
                    text_format("%.*strees/%.*s.json", repository, path, (int)(inside - 1 - commit), path + commit)));
    if (!self->text) return TL_OK;
    json_t *tree;
    TRY(json_tree_read(self->text, strlen(self->text), JSON_DECODE_INT_AS_REAL, &tree, NULL, self->error));
    const json_t *entry = json_object_get(json_object_get(tree, "files"), path + inside);
    const tl_status status = add_hubs(self, json_string_value(json_object_get(entry, "lfs_sha256")), NULL);
    json_decref(tree);
    return status;
}

/* A download to a `local_dir` leaves three lines: the commit, the ETag and the time. */
static tl_status find_in_metadata(search *self, const char *path, size_t inside) {
    TRY(read_record(self,
                    text_format("%.*s.cache/huggingface/download/%s.metadata", (int)inside, path, path + inside)));
    char *etag = self->text ? strchr(self->text, '\n') : NULL;
    if (!etag++) return TL_OK;
    etag[strcspn(etag, "\r\n")] = '\0';
    return add_hubs(self, etag, self->record);
}

static tl_status find_hubs_at(search *self, char *path) {
    for (char *at = path; *at; at++)
        if (os_is_separator(*at)) *at = '/';
    TRY(find_by_blob(self, path));
    size_t inside = part_start(path, strlen(path));
    for (; inside > os_path_drive_length(path) && !self->found->count; inside = part_start(path, inside - 1)) {
        const size_t folder = part_start(path, inside - 1);
        if (is_in_folder(path, folder, "snapshots")) TRY(find_in_tree(self, path, folder, inside));
        if (!self->found->count) TRY(find_in_metadata(self, path, inside));
    }
    return TL_OK;
}

static tl_status find_hubs(search *self) {
    char *path;
    const int cause = os_path_resolve(self->location, &path);
    if (cause) return os_file_error(self->error, cause, "resolve", self->location);
    const tl_status status = find_hubs_at(self, path);
    free(path);
    return status;
}

/* Files beside it. */

static char *sibling(const search *self, size_t kept, const char *ending) {
    char *name = text_format("%.*s%s", (int)kept, self->name, ending);
    char *location = name ? storage_sibling(self->location, name) : NULL;
    free(name);
    return location;
}

/* Whether "STEM.sha256", which has just been read, may be about "STEM.ckpt" rather than "STEM.safetensors". */
static tl_status stem_is_shared(search *self, size_t stem, bool *shared) {
    static const char *const endings[] = {".safetensors", ".gguf", ".tlpack", ".ckpt", ".pt", ".pth", ".bin", ".zip"};
    for (size_t i = 0; i < COUNT_OF(endings) && !*shared; i++) {
        if (text_equal_any_case(self->name + stem, endings[i])) continue;
        char *other = sibling(self, stem, endings[i]);
        path_info info = {0};
        const tl_status status = other ? storage_stat(other, &info, self->error) : OUT_OF_MEMORY(self->error);
        free(other);
        TRY(status);
        *shared = info.is_regular || strstr(self->text, endings[i]);
    }
    return TL_OK;
}

/* In the file whose name is the first `kept` characters of this one's, and then `ending`. */
static tl_status find_beside(search *self, size_t kept, const char *ending) {
    TRY(read_record(self, sibling(self, kept, ending)));
    if (!self->text) return TL_OK;
    bool shared = false;
    if (kept && self->name[kept]) TRY(stem_is_shared(self, kept, &shared));
    const sum_entry entry = sum_file_find(self->text, self->name);
    const bool is_list = !kept, is_error_page = !entry.match && storage_scheme_length(self->location);
    if (is_error_page || (is_list && entry.match != SUM_EXACT)) return TL_OK;
    return add(self, (recorded_hash){entry.contradicted ? (published_hash){0} : entry.hash, self->record,
                                     .is_doubtful = shared && entry.match <= SUM_UNNAMED});
}

static tl_status find_all(search *self) {
    const size_t length = strlen(self->name);
    if (text_starts_with_any_case(self->location, "hf://")) return TL_OK;
    if (storage_scheme_length(self->location)) return find_beside(self, length, ".sha256");

    TRY(find_hubs(self));
    const size_t before = self->found->count;
    TRY(find_beside(self, length, ".sha256"));
    if (self->found->count == before) TRY(find_beside(self, length, ".SHA256")); /* which may be the same file */
    TRY(find_beside(self, length, ".sha256sum"));
    const char *dot = strrchr(self->name, '.');
    if (dot && dot > self->name) TRY(find_beside(self, (size_t)(dot - self->name), ".sha256"));
    return find_beside(self, 0, "SHA256SUMS");
}

tl_status recorded_hashes_find(storage *store, const char *location, cancel_token *cancel, recorded_hashes *found,
                               tl_error *error) {
    search self = {store, location, cancel, found, error, .name = storage_base_name(location)};
    const tl_status status = self.name ? find_all(&self) : OUT_OF_MEMORY(error);
    free(self.name);
    free(self.record);
    free(self.text);
    return status;
}

void recorded_hashes_release(recorded_hashes *self) {
    while (self->count) free(self->items[--self->count].record);
}
