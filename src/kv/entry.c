#include "kv/entry.h"

#include <stdlib.h>

#include "base/array.h"

static int validate(const file_head *head, const char *path, const kv_name *name, kv_entry_info *found) {
    const kv_validity validity =
        head->bytes ? kv_header_validate(head->bytes, head->size, head->file_size, name) : KV_FOREIGN;
    found->result = validity == KV_VALID ? TL_KV_OK : validity == KV_CORRUPT ? TL_KV_DAMAGED : TL_KV_FOREIGN;
    found->unknown_version = validity == KV_UNKNOWN_VERSION;
    found->removed = validity == KV_CORRUPT && file_head_discard(head, path);
    return validity == KV_VALID && !kv_header_decode(head->bytes, &found->header) ? ENOMEM : 0;
}

kv_entry_info kv_entry_open(const kv_entry_ref *entry, storage *store, tl_error *error) {
    kv_entry_info found = {.result = TL_KV_FAILED};
    char *path = kv_entry_path(entry->folder, &entry->name);
    if (!path) {
        (void)OUT_OF_MEMORY(error);
        return found;
    }
    file_head head;
    int cause = file_head_read(path, kv_header_read_size, &head);
    if (!cause) cause = validate(&head, path, &entry->name, &found);
    if (cause == ENOENT && head.handle == OS_NO_FILE) {
        found.result = TL_KV_ABSENT;
    } else if (cause) {
        found.result = cause == ESTALE || cause == ENOENT ? TL_KV_VANISHED : TL_KV_FAILED;
        (void)os_file_error(error, cause, "read", path);
    } else if (found.result == TL_KV_OK && store && file_head_open(&head, store, path, &found.file, error) != TL_OK) {
        found.result = TL_KV_FAILED;
    }
    file_head_release(&head);
    free(path);
    return found;
}

kv_entry_info kv_entry_stat(const kv_entry_ref *entry, tl_error *error) {
    char *path = kv_entry_path(entry->folder, &entry->name);
    os_stat facts = {0};
    const int cause = path ? shared_file_stat(path, &facts) : ENOMEM;
    free(path);
    if (cause == ENOENT) return (kv_entry_info){.result = TL_KV_ABSENT};
    const bool plausible = !cause && facts.type == OS_REGULAR && facts.size > KV_PREAMBLE;
    return plausible ? (kv_entry_info){.result = TL_KV_OK} : kv_entry_open(entry, NULL, error);
}

void kv_entry_touch(const kv_entry_ref *entry) {
    char *path = kv_entry_path(entry->folder, &entry->name);
    if (path) shared_file_touch(path);
    free(path);
}

tl_status kv_entry_remove(const kv_entry_ref *entry, tl_error *error) {
    char *path = kv_entry_path(entry->folder, &entry->name);
    const int cause = path ? shared_file_remove(path) : ENOMEM;
    free(path);
    return cause ? os_file_error(error, cause, "evict from", entry->folder) : TL_OK;
}

tl_status kv_entry_create(const kv_entry_ref *entry, storage *store, uint64_t size, uint64_t writer, bool share,
                          storage_file **temp, tl_error *error) {
    char *path = kv_temp_path(entry->folder, &entry->name, writer);
    const tl_status status =
        path ? shared_file_create(store, entry->folder, path, size, share, temp, error) : OUT_OF_MEMORY(error);
    free(path);
    return status;
}

tl_status kv_entry_publish(storage_file *temp, const char *folder, const kv_header *header, tl_error *error) {
    char *path = kv_entry_path(folder, &header->name);
    uint8_t *bytes = malloc(header->size);
    if (bytes) kv_header_encode(header, bytes);
    int cause = path && bytes ? 0 : ENOMEM;
    if (!cause && header->frames.count)
        cause = shared_file_resize(temp, header->frames.stored_at[header->frames.count]);
    if (!cause) cause = shared_file_publish(temp, bytes, header->size, path);
    free(bytes);
    free(path);
    return cause ? os_file_error(error, cause, "write to", folder) : TL_OK;
}

static int by_value(const void *left, const void *right) {
    const uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* False for a file that no store wrote, whatever its name. An unreadable one may be another user's entry. */
static bool read_parent(const char *path, kv_name *parent) {
    uint8_t preamble[KV_PREAMBLE];
    const size_t size = shared_file_peek(path, preamble, sizeof preamble);
    *parent = kv_header_parent(preamble, size);
    return kv_header_is_entry(preamble, size);
}

static int scan_entry(kv_scan *self, const char *path, const kv_name *name, const os_stat *facts) {
    if (!ARRAY_RESERVE(self->entries, self->capacity, self->count + 1)) return ENOMEM;
    const bool known =
        self->known_count && bsearch(&name->id[1], self->known, self->known_count, sizeof *self->known, by_value);
    kv_name parent = {0};
    if (!self->for_eviction || known || read_parent(path, &parent))
        self->entries[self->count++] = (kv_scan_entry){*name, parent, facts->size, facts->modified_ns};
    return 0;
}

static void scan_temp_file(kv_scan *self, const char *shard, const char *path, const os_stat *facts) {
    const temp_sweep rule = {.remote = self->remote, .min_age = 600, .folder = shard};
    const bool swept = self->for_eviction && temp_file_sweep(&rule, path, NULL, facts);
    ++*(swept ? &self->swept : &self->temp_files);
    *(swept ? &self->swept_bytes : &self->temp_bytes) += facts->size;
}

static int scan_file(void *context, const char *shard, const char *file_name) {
    kv_scan *self = context;
    kv_name name;
    uint64_t writer;
    const bool is_entry = kv_parse_entry_name(file_name, &name) && kv_name_shard(&name) == self->shard;
    if (!is_entry && (!kv_parse_temp_name(file_name, &writer) || writer == self->writer)) return 0;

    char *path = storage_join(shard, file_name);
    os_stat facts = {0};
    int cause = path ? shared_file_stat(path, &facts) : ENOMEM;
    const bool is_file = !cause && facts.type == OS_REGULAR;
    if (is_file && is_entry) cause = scan_entry(self, path, &name, &facts);
    if (is_file && !is_entry) scan_temp_file(self, shard, path, &facts);
    free(path);
    return cause;
}

tl_status kv_scan_run(kv_scan *self, cancel_token *cancel, tl_error *error) {
    if (self->known_count) qsort(self->known, self->known_count, sizeof *self->known, by_value);
    char *shard = kv_shard_path(self->folder, self->shard);
    const tl_status status = shard ? shared_folder_list(shard, scan_file, self, cancel, error) : OUT_OF_MEMORY(error);
    free(shard);
    return status;
}

void kv_scan_release(kv_scan *self) {
    free(self->known);
    free(self->entries);
}
