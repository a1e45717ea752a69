#include "storage/cache/directory.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "os/sharing.h"
#include "storage/cache/metadata.h"
#include "storage/environment.h"
#include "storage/hub/url.h"
#include "storage/lock.h"

#define VERSION_FOLDER "v1"

enum { PRIVATE_FILE = 0600, PRIVATE_FOLDER = 0700, GROUP_FILE = 0660, GROUP_FOLDER = 02770 };
static const double MAX_TIMEOUT = 20;

static int find(const char *folder, bool make, cache_dir *self, os_ownership *ownership) {
    char *absolute = NULL;
    os_ownership outer = {0};
    const char *slash = strrchr(folder, '/');
    self->is_hub = slash && text_starts_with(slash + 1, HUB_DOWNLOADS_PREFIX);
    /* This may make the hub cache itself, which the umask decides about. */
    int cause = make ? os_folder_make(folder, self->is_hub ? 0777 : PRIVATE_FOLDER) : 0;
    if (!cause) cause = os_path_resolve(folder, &absolute);
    if (!cause) cause = os_path_ownership(absolute, &outer);
    if (!cause && !(self->path = storage_join(absolute, VERSION_FOLDER))) cause = ENOMEM;
    free(absolute);

    self->file_permissions = outer.shared_by_group ? GROUP_FILE : PRIVATE_FILE;
    self->folder_permissions = outer.shared_by_group ? GROUP_FOLDER : PRIVATE_FOLDER;
    if (!cause && make) cause = os_folder_make_shared(self->path, self->folder_permissions);
    return cause ? cause : os_path_ownership(self->path, ownership);
}

tl_status cache_dir_open(const char *folder, const tl_engine_options *settings, bool make, cache_dir *self,
                         tl_error *error) {
    *self = (cache_dir){.max_size = settings->cache_size, .timeout = fmin(settings->timeout / 2, MAX_TIMEOUT)};
    os_ownership ownership = {0};
    char *at_home = *folder == '~' ? environment_path(folder) : NULL; /* no shell expands --cache=~/x */
    const int cause = *folder == '~' && !at_home ? ENOMEM : find(at_home ? at_home : folder, make, self, &ownership);
    free(at_home);
    if (cause) return os_file_error(error, cause, "use the cache folder", folder);

    /* Checksums catch accidents, not forgeries: whoever can write the entries chooses the weights. */
    if (!ownership.is_link && (ownership.ours || ownership.roots || self->file_permissions == GROUP_FILE)) return TL_OK;
    return FAIL(error, TL_ERROR_PERMISSION,
                "%s is a link or belongs to another user. Choose a folder of your own, or one that a group shares "
                "(chmod g+ws).",
                self->path);
}

void cache_dir_close(cache_dir *self) {
    free(self->path);
    self->path = NULL;
}

static char *path_in_entry(const cache_dir *self, const char *key, const char *name) {
    return text_format("%s/%s/%s", self->path, key, name);
}

static int open_index(const cache_dir *self, const char *key, os_file *index) {
    char *path = path_in_entry(self, key, CACHE_INDEX_NAME);
    const int cause = path ? os_file_open(path, index) : ENOMEM;
    if (cause) *index = OS_NO_FILE;
    free(path);
    return cause;
}

static uint64_t allocated_bytes(const cache_dir *self, const char *key, const char *name) {
    char *path = name ? path_in_entry(self, key, name) : NULL;
    os_ownership ownership = {0};
    if (path) os_path_ownership(path, &ownership);
    free(path);
    return ownership.allocated;
}

static uint64_t reserved_bytes(os_file index, uint64_t size) {
    const uint64_t whole = size + index_sum_at(blocks_in(size));
    if (os_file_locked_by_another(index, LOCK_RESERVED_ALL)) return whole;
    return os_file_locked_by_another(index, LOCK_RESERVED_HEADER) ? smaller(whole, CACHE_HEADER_RESERVE) : 0;
}

/* Without a valid header, the copy is known only as the one file beside the index. EILSEQ if there are more. */
static int find_lone_copy(const cache_dir *self, scan_entry *item) {
    char *folder = storage_join(self->path, item->key);
    text_list names = {0};
    int cause = folder ? os_folder_list(folder, &names) : ENOMEM;
    for (size_t i = 0; i < names.count && !cause; i++) {
        const char *name = names.items[i];
        if (strcmp(name, CACHE_INDEX_NAME) == 0 || strcmp(name, CACHE_WHOLE_NAME "/") == 0) continue;
        cause = item->copy || strchr(name, '/') ? EILSEQ : (item->copy = text_copy(name)) ? 0 : ENOMEM;
    }
    text_list_release(&names);
    free(folder);
    return cause;
}

/* Returns 0, ENOMEM, or ENOENT if it is not an entry. */
static int describe(const cache_dir *self, scan_entry *item) {
    os_file index;
    index_header header;
    int cause = open_index(self, item->key, &index);
    if (cause == ENOENT) return cause;
    if (!cause) cause = index_header_read(index, &header);
    if (cause) header = (index_header){0};
    if (os_is_system_error(cause)) item->read_error = cause;
    item->size = header.size;
    item->source = text_copy(header.source);
    cause = cause ? find_lone_copy(self, item) : (item->copy = index_copy_name(&header)) ? 0 : ENOMEM;
    item->usage.allocated =
        allocated_bytes(self, item->key, CACHE_INDEX_NAME) + allocated_bytes(self, item->key, item->copy);

    os_stat info = {0};
    if (index != OS_NO_FILE && !os_file_stat(index, &info)) {
        item->usage.used_ns = info.modified_ns;
        item->usage.in_use = os_file_locked_by_another(index, LOCK_IN_USE);
        item->usage.reserved = larger(reserved_bytes(index, item->size), item->usage.allocated) - item->usage.allocated;
    }
    os_file_close(index);
    if (os_is_system_error(cause) && cause != ENOMEM) item->read_error = cause;
    return !item->source || cause == ENOMEM ? ENOMEM : cause == EILSEQ ? ENOENT : 0;
}

static bool is_link(const char *path) {
    os_ownership ownership = {0};
    return !os_path_ownership(path, &ownership) && ownership.is_link;
}

static void release_item(scan_entry *item) {
    free(item->source);
    free(item->copy);
}

static tl_status add_if_entry(const cache_dir *self, const char *name, cache_scan *scan, tl_error *error) {
    if (strspn(name, "0123456789abcdef") != CACHE_KEY_DIGITS || strcmp(name + CACHE_KEY_DIGITS, "/") != 0) return TL_OK;
    if (!ARRAY_RESERVE(scan->items, scan->capacity, scan->count + 1)) return OUT_OF_MEMORY(error);
    scan_entry item = {0};
    memcpy(item.key, name, CACHE_KEY_DIGITS);
    char *folder = storage_join(self->path, item.key);
    const int cause = !folder ? ENOMEM : is_link(folder) ? ENOENT : describe(self, &item);
    free(folder);
    if (cause)
        release_item(&item);
    else
        scan->items[scan->count++] = item;
    return cause == ENOMEM ? OUT_OF_MEMORY(error) : TL_OK;
}

static int by_last_use(const void *left, const void *right) {
    const int64_t a = ((const scan_entry *)left)->usage.used_ns, b = ((const scan_entry *)right)->usage.used_ns;
    return (a > b) - (a < b);
}

tl_status cache_dir_scan(const cache_dir *self, cache_scan *scan, tl_error *error) {
    *scan = (cache_scan){0};
    text_list names = {0};
    os_space space = {0};
    int cause = os_folder_space(self->path, &space);
    if (!cause) cause = os_folder_list(self->path, &names);
    tl_status status = cause ? os_file_error(error, cause, "list", self->path) : TL_OK;
    for (size_t i = 0; i < names.count && status == TL_OK; i++)
        status = add_if_entry(self, names.items[i], scan, error);
    text_list_release(&names);

    if (scan->count) qsort(scan->items, scan->count, sizeof *scan->items, by_last_use);
    scan->limits = cache_limits_for(self->max_size, space.total);
    /* A download may be as large as the disk allows. The size limits those that were left unfinished. */
    if (self->is_hub && !self->max_size) scan->limits.capacity = space.total / 10;
    for (size_t i = 0; self->is_hub && i < scan->count; i++)
        if (scan->items[i].usage.in_use)
            scan->limits.capacity += scan->items[i].usage.allocated + scan->items[i].usage.reserved;
    scan->disk_free = space.free;
    return status;
}

void cache_scan_release(cache_scan *scan) {
    for (size_t i = 0; i < scan->count; i++) release_item(&scan->items[i]);
    free(scan->items);
    *scan = (cache_scan){0};
}

typedef struct byte_count {
    uint64_t size, kept;
} byte_count;

static void count_block(void *context, uint64_t block, uint64_t sum) {
    (void)sum;
    byte_count *self = context;
    self->kept += block_bytes(block, self->size);
}

uint64_t cache_dir_cached_bytes(const cache_dir *self, const scan_entry *item) {
    os_file index;
    byte_count counted = {.size = item->size};
    if (!open_index(self, item->key, &index)) index_for_each(index, 0, blocks_in(item->size), count_block, &counted);
    os_file_close(index);
    return counted.kept;
}

static int remove_from(const char *folder, const char *name) {
    if (!name || is_link(folder)) return 0;
    char *path = storage_join(folder, name);
    const int cause = path ? os_path_remove(path) : ENOMEM;
    free(path);
    return cause == ENOENT ? 0 : cause;
}

/* The index goes last: until then its lock keeps others from making a new copy that would be removed with the old.
 * What a program has put beside the copy stays, and with it the folder. */
static int remove_files(const char *folder, const char *copy) {
    char *whole = storage_join(folder, CACHE_WHOLE_NAME);
    int cause = whole ? remove_from(whole, copy) : ENOMEM;
    if (!cause && !is_link(whole)) os_path_remove(whole);
    free(whole);
    if (!cause) cause = remove_from(folder, copy);
    return cause ? cause : remove_from(folder, CACHE_INDEX_NAME);
}

static int remove_entry(const cache_dir *self, const scan_entry *item) {
    char *folder = storage_join(self->path, item->key), *index_path = path_in_entry(self, item->key, CACHE_INDEX_NAME);
    os_file index = OS_NO_FILE;
    int cause = folder && index_path ? 0 : ENOMEM;
    if (!cause) cause = lock_take(&(lock_request){index_path, self->file_permissions, .exclusive = true}, &index);
    if (!cause) cause = remove_files(folder, item->copy);
    lock_release(index);                /* first, or the open file would stay in the folder on some systems */
    if (!cause) os_path_remove(folder); /* unless someone has just begun the entry again */
    free(index_path);
    free(folder);
    return cause == ETIMEDOUT ? EBUSY : cause == ENOENT ? 0 : cause;
}

/* A copy that has become a blob has one more name, or without hard links has moved away. */
static bool drop_if_published(const cache_dir *self, const scan_entry *item) {
    if (!self->is_hub || !item->copy) return false;
    char *copy = path_in_entry(self, item->key, item->copy), *whole = path_in_entry(self, item->key, CACHE_WHOLE_NAME);
    os_stat info = {0};
    const int cause = copy && whole ? os_path_stat(copy, &info) : ENOMEM;
    const bool is_published = cause ? cause == ENOENT : info.links > (os_path_stat(whole, &(os_stat){0}) ? 1U : 2U);
    free(whole);
    free(copy);
    return is_published && !remove_entry(self, item);
}

void cache_dir_drop_published(const cache_dir *self, const cache_key *key, const index_header *header) {
    scan_entry item = {.copy = self->is_hub ? index_copy_name(header) : NULL};
    memcpy(item.key, key->text, sizeof item.key);
    drop_if_published(self, &item);
    free(item.copy);
}

int cache_dir_remove(const cache_dir *self, cache_scan *scan, size_t item) {
    scan_entry *victim = &scan->items[item];
    const int cause = remove_entry(self, victim);
    if (cause) return cause;
    victim->removed = true;

    const char *commit = hub_pinned_commit(victim->source);
    for (size_t i = 0; commit && i < scan->count; i++) {
        const char *other = scan->items[i].removed ? NULL : hub_pinned_commit(scan->items[i].source);
        if (other && strncmp(commit, other, strcspn(commit, "/")) == 0) return 0;
    }
    if (commit) metadata_remove(self, victim->source);
    return 0;
}

/* Sets `again` if an entry that had to go could not, and marks that one as in use. */
static tl_status evict_from(const cache_dir *self, cache_scan *scan, cache_usage *usages, bool *again,
                            int *system_error, tl_error *error) {
    size_t evict;
    const bool fits = cache_choose_evictions(usages, scan->count, scan->limits, scan->disk_free, &evict);
    if (!fits && self->is_hub)
        return FAIL(error, TL_ERROR_NO_SPACE,
                    "there is no room in the hub's cache, which leaves %s of its disk free (%s is). Free some space, "
                    "or set HF_HUB_CACHE.",
                    tl_size_format(scan->limits.min_free).text, tl_size_format(scan->disk_free).text);
    if (!fits)
        return FAIL(error, TL_ERROR_NO_SPACE,
                    "there is no room in %s, which may hold %s and leaves %s of its disk free (%s is). Raise the "
                    "cache's size, or free some space.",
                    self->path, tl_size_format(scan->limits.capacity).text, tl_size_format(scan->limits.min_free).text,
                    tl_size_format(scan->disk_free).text);
    *again = false;
    for (size_t i = 0; i < smaller(evict, scan->count); i++) {
        if (usages[i].in_use) continue;
        const int cause = cache_dir_remove(self, scan, i);
        if (os_is_system_error(cause)) *system_error = cause;
        if (!cause) {
            scan->disk_free += usages[i].allocated;
            usages[i].allocated = 0;
        } else {
            *again = true;
        }
        usages[i].in_use = true;
    }
    return TL_OK;
}

static tl_status evict(const cache_dir *self, tl_error *error) {
    cache_scan scan;
    tl_status status = cache_dir_scan(self, &scan, error);
    cache_usage *usages = calloc(scan.count + 1, sizeof *usages);
    if (status == TL_OK && !usages) status = OUT_OF_MEMORY(error);
    for (size_t i = 0; status == TL_OK && i < scan.count; i++) {
        scan_entry *item = &scan.items[i];
        item->removed = !item->usage.in_use && drop_if_published(self, item); /* its process was killed */
        usages[i] = item->removed ? (cache_usage){.in_use = true} : item->usage;
    }
    int system_error = 0;
    for (bool again = true; again && status == TL_OK;)
        status = evict_from(self, &scan, usages, &again, &system_error, error);
    if (status != TL_OK && system_error) status = os_file_error(error, system_error, "evict from", self->path);
    free(usages);
    cache_scan_release(&scan);
    return status;
}

tl_status cache_dir_reserve(const cache_dir *self, os_file index, uint64_t reservation, cancel_token *cancel,
                            tl_error *error) {
    char *path = storage_join(self->path, ".lock");
    if (!path) return OUT_OF_MEMORY(error);
    /* The lock is optional: it only stops two processes from both being refused space that one could have. */
    os_file lock = OS_NO_FILE;
    lock_take(&(lock_request){path, self->file_permissions, true, self->timeout, cancel}, &lock);
    free(path);

    os_file_lock(index, reservation, 1, false);
    const tl_status status = evict(self, error);
    if (status != TL_OK) os_file_unlock(index, reservation, 1);
    lock_release(lock);
    return status;
}
