#include "storage/hub/blobs.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/builder.h"
#include "os/digest.h"
#include "os/path.h"
#include "os/thread.h"
#include "storage/backend.h"
#include "storage/environment.h"
#include "storage/temp_file.h"

enum { FOLDER_PERMISSIONS = 0777, FILE_PERMISSIONS = 0666 }; /* less the umask, as the client's */

typedef struct pending_ref {
    struct pending_ref *next;
    char *path, *snapshot;
    char commit[HUB_COMMIT_SIZE];
} pending_ref;

typedef struct pending_refs {
    os_mutex lock;
    pending_ref *first;
} pending_refs;

void *hub_refs_create(void) {
    pending_refs *self = calloc(1, sizeof *self);
    if (self) os_mutex_init(&self->lock);
    return self;
}

static void free_ref(pending_ref *ref) {
    if (!ref) return;
    free(ref->path);
    free(ref->snapshot);
    free(ref);
}

void hub_refs_destroy(void *state) {
    pending_refs *self = state;
    for (pending_ref *next; self->first; self->first = next) {
        next = self->first->next;
        free_ref(self->first);
    }
    os_mutex_destroy(&self->lock);
    free(self);
}

static int make_parent(const char *path) {
    char *folder = storage_parent(path);
    const int cause = folder ? os_folder_make(folder, FOLDER_PERMISSIONS) : ENOMEM;
    free(folder);
    return cause;
}

static bool ref_needs_writing(const pending_ref *ref) {
    char *old;
    const bool needs = environment_read(ref->path, false, &old, &(tl_error){0}) == TL_OK &&
                       (!*environment_trim(old) || hub_is_commit(old)) && strcmp(old, ref->commit) != 0;
    free(old);
    return needs;
}

/* A failure is ignored, as the client ignores it: the cache may be read-only. */
static void write_ref(const pending_ref *ref) {
    if (!ref_needs_writing(ref) || make_parent(ref->path)) return;
    temp_file_put(ref->path, ref->commit, strlen(ref->commit), FILE_PERMISSIONS);
}

/* Unlinks the first ref that has this path or commit. */
static pending_ref *take_ref(pending_refs *self, const char *key) {
    os_lock(&self->lock);
    pending_ref **link = &self->first;
    while (*link && strcmp((*link)->path, key) != 0 && strcmp((*link)->commit, key) != 0) link = &(*link)->next;
    pending_ref *found = *link;
    if (found) *link = found->next;
    os_unlock(&self->lock);
    return found;
}

static void put_ref(pending_refs *self, pending_ref *ref) {
    os_lock(&self->lock);
    ref->next = self->first;
    self->first = ref;
    os_unlock(&self->lock);
}

/* Forks of a repository share commits, so some refs may have to go on waiting. */
static void write_refs(storage *store, const char *commit) {
    pending_refs *all = storage_backend_state(store, "hf://");
    pending_ref *waiting = NULL;
    for (pending_ref *ref; (ref = take_ref(all, commit));) {
        if (os_path_stat(ref->snapshot, &(os_stat){0})) {
            ref->next = waiting;
            waiting = ref;
        } else {
            write_ref(ref);
            free_ref(ref);
        }
    }
    for (pending_ref *next; waiting; waiting = next) {
        next = waiting->next;
        put_ref(all, waiting);
    }
}

void hub_set_ref(storage *store, const hub_url *branch, const char *commit) {
    pending_refs *all = storage_backend_state(store, "hf://");
    pending_ref *ref = calloc(1, sizeof *ref);
    if (!ref) return;
    hub_url top = *branch;
    top.revision = commit;
    top.path = "";
    ref->path = hub_reference_path(branch);
    ref->snapshot = hub_snapshot_path(&top);
    text_print(ref->commit, sizeof ref->commit, "%s", commit);
    if (!ref->path || !ref->snapshot) {
        free_ref(ref);
        return;
    }
    free_ref(take_ref(all, ref->path));
    put_ref(all, ref);
    write_refs(store, commit);
}

static void write_hex(char *out, const uint8_t *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) text_print(out + 2 * i, 3, "%02x", bytes[i]);
}

/* On Windows, a name in a repository may hold what would lead out of the snapshot, such as a backslash. */
static int check_names(const char *path) {
    char *names = text_copy(path);
    if (!names) return ENOMEM;
    bool is_plain = true;
    for (size_t at = 0, length; is_plain && at < strlen(path); at += length + 1) {
        length = strcspn(path + at, "/");
        names[at + length] = '\0';
        os_name_sanitize(names + at);
        is_plain = strncmp(names + at, path + at, length) == 0;
    }
    free(names);
    return is_plain ? 0 : EINVAL;
}

int hub_blob_init(hub_blob *self, const char *location, const storage_file *file) {
    *self = (hub_blob){.size = file->size};
    if (file->hash.kind == HASH_SHA256)
        write_hex(self->name, file->hash.bytes, hash_size(HASH_SHA256));
    else
        text_print(self->name, sizeof self->name, "%s", file->git_id);
    if (!*self->name) return ENOENT;
    if (hub_url_parse(location, &self->parsed, NULL) != TL_OK) return ENOMEM;
    const hub_url *url = &self->parsed;
    char *root = hub_cache_path(), *absolute = NULL;
    int cause = root ? check_names(url->path) : ENOMEM;
    if (!cause) cause = os_path_resolve(root, &absolute);
    if (!cause && (self->repository = hub_repository_path(absolute, url))) {
        self->blob = text_format("%s/blobs/%s", self->repository, self->name);
        self->snapshot_file = text_format("%s/snapshots/%s/%s", self->repository, url->revision, url->path);
    }
    free(absolute);
    free(root);
    return cause ? cause : self->blob && self->snapshot_file ? 0 : ENOMEM;
}

void hub_blob_release(hub_blob *self) {
    hub_url_release(&self->parsed);
    free(self->repository);
    free(self->blob);
    free(self->snapshot_file);
    *self = (hub_blob){0};
}

bool hub_blob_matches_git_id(const hub_blob *self, os_file copy) {
    os_digest *digest = NULL;
    if (os_digest_create(HASH_SHA1, &digest, &(tl_error){0}) != TL_OK) return false;
    char bytes[16 << 10], id[HUB_COMMIT_SIZE];
    text_print(bytes, sizeof bytes, "blob %" PRIu64, self->size);
    size_t done = strlen(bytes) + 1;
    uint64_t at = 0;
    do os_digest_add(digest, bytes, (uint32_t)done);
    while (!os_file_read(copy, bytes, sizeof bytes, at, &done) && done && (at += done));
    uint8_t sum[HASH_MAX_BYTES];
    os_digest_finish(digest, sum);
    os_digest_destroy(digest);
    write_hex(id, sum, hash_size(HASH_SHA1));
    return strcmp(id, self->name) == 0;
}

/* 0 if `path` leads to a file of the blob's size; EEXIST if it leads to anything else. */
static int check_size(const hub_blob *self, const char *path) {
    os_stat info;
    const int cause = os_path_stat(path, &info);
    return cause ? cause : info.type == OS_REGULAR && info.size == self->size ? 0 : EEXIST;
}

static int make_symlink(const hub_blob *self) {
    if (environment_means_yes(environment_value("HF_HUB_DISABLE_SYMLINKS"))) return EOPNOTSUPP;
    builder target = {0};
    for (const char *at = self->parsed.path; (at = strchr(at, '/')); at++) builder_print(&target, "../");
    builder_print(&target, "../../blobs/%s", self->name);
    char *text = builder_finish(&target);
    const int cause = text ? os_path_symlink(text, self->snapshot_file) : ENOMEM;
    free(text);
    return cause;
}

static bool is_unsupported(int cause) {
    return cause == EOPNOTSUPP || cause == EPERM || cause == ENOSYS || cause == EINVAL;
}

static int link_or_move(const char *from, const char *to) {
    const int cause = os_path_link(from, to);
    if (!is_unsupported(cause)) return cause;
    return os_path_stat(to, &(os_stat){0}) == ENOENT ? os_path_rename(from, to) : EEXIST;
}

/* Without symlinks the client keeps the file itself in the snapshot, and a blob that it has just made moves there. */
static int add_to_snapshot(storage *store, const hub_blob *self, bool is_new) {
    int cause = make_parent(self->snapshot_file);
    if (!cause) cause = make_symlink(self);
    if (is_unsupported(cause)) {
        cause = (is_new ? link_or_move : os_path_link)(self->blob, self->snapshot_file);
        if (!cause && is_new) os_path_remove(self->blob);
    }
    if (!cause || cause == EEXIST) cause = check_size(self, self->snapshot_file);
    if (!cause) write_refs(store, self->parsed.revision);
    return cause;
}

int hub_blob_reuse(storage *store, const hub_blob *self) {
    const int cause = check_size(self, self->blob);
    return cause ? cause : add_to_snapshot(store, self, false);
}

int hub_blob_publish(storage *store, const hub_blob *self, os_file copy, const char *copy_path) {
    if (!check_size(self, self->snapshot_file)) return 0;
    os_stat folder = {0};
    int cause = check_size(self, self->blob);
    if (cause != ENOENT) return cause ? cause : add_to_snapshot(store, self, false);
    cause = make_parent(self->blob);
    if (!cause) cause = os_path_stat(self->repository, &folder);
    if (!cause) cause = os_file_sync(copy); /* a blob has no block checksums to show what a power cut took */
    if (cause) return cause;
    os_file_set_permissions(copy, (folder.permissions & FILE_PERMISSIONS) | 0600); /* some mounts have none */
    cause = link_or_move(copy_path, self->blob);
    if (cause == EEXIST) return hub_blob_reuse(store, self);
    return cause ? cause : add_to_snapshot(store, self, true);
}
