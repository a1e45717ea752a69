/* A record is named by a hash, since a command line may hold secrets. It holds MAGIC and then absolute paths, each with
 * its terminator. */
#include "launch/record.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/builder.h"
#include "base/sha256.h"
#include "os/path.h"
#include "os/sharing.h"
#include "storage/environment.h"
#include "storage/temp_file.h"

static const char MAGIC[] = "tensorlift prefetch 1";
enum { NAME_LENGTH = 32, MAX_RECORDS = 64 };

char *record_path(const char *const *command) {
    const char *caches = environment_value("XDG_CACHE_HOME"), *home = os_home_folder();
    if (caches && *caches != '/') caches = NULL;
    char *folder, *path = NULL;
    if ((!caches && !home) || os_path_resolve(".", &folder)) return NULL;

    builder key = {0};
    builder_add(&key, folder, strlen(folder) + 1);
    for (; *command; command++) builder_add(&key, *command, strlen(*command) + 1);
    if (!key.failed)
        path = text_format("%s%s/tensorlift/prefetch/%.*s", caches ? caches : home, caches ? "" : "/.cache",
                           NAME_LENGTH, sha256_hex(sha256(key.bytes, key.size)).text);
    builder_release(&key);
    free(folder);
    return path;
}

static bool is_ours(const char *path) {
    os_ownership ownership;
    return !os_path_ownership(path, &ownership) && ownership.ours && !ownership.is_link;
}

/* Free `bytes` even if it is false. */
static bool read_start(const char *path, size_t max, uint8_t **bytes, size_t *size) {
    *bytes = NULL;
    *size = 0;
    return is_ours(path) && !storage_read_start(path, max, bytes, size, &(uint64_t){0}) &&
           (!*size || (*size >= sizeof MAGIC && memcmp(*bytes, MAGIC, sizeof MAGIC) == 0));
}

void record_read(const char *path, text_list *files) {
    uint8_t *bytes;
    size_t size;
    if (!read_start(path, MAX_RECORD_BYTES, &bytes, &size)) size = 0;
    for (size_t at = sizeof MAGIC; at < size && files->count < MAX_RECORD_FILES;) {
        const char *file = (const char *)bytes + at;
        if (*file != '/' || !memchr(file, '\0', size - at) || text_list_add(files, file, NULL) != TL_OK) break;
        at += strlen(file) + 1;
    }
    free(bytes);
}

void record_write(const char *path, const text_list *files) {
    builder contents = {0};
    builder_add(&contents, MAGIC, sizeof MAGIC);
    for (size_t i = 0; i < files->count && contents.size + strlen(files->items[i]) < MAX_RECORD_BYTES; i++)
        builder_add(&contents, files->items[i], strlen(files->items[i]) + 1);

    char *folder = storage_parent(path);
    if (folder && !contents.failed && !os_folder_make(folder, 0700))
        temp_file_put(path, contents.bytes, contents.size, 0600);
    free(folder);
    builder_release(&contents);
}

/* A killed writer's temporary file counts as a record, and so goes in its turn. */
static void add_if_record(const char *folder, const char *name, text_list *by_age) {
    if (strspn(name, "0123456789abcdef") != NAME_LENGTH) return;
    char *path = storage_join(folder, name), *entry = NULL;
    uint8_t *bytes = NULL;
    os_stat facts;
    if (path && read_start(path, sizeof MAGIC, &bytes, &(size_t){0}) && !os_path_stat(path, &facts))
        entry = text_format("%020" PRId64 " %s", facts.modified_ns, path);
    if (entry) (void)text_list_add(by_age, entry, NULL);
    free(entry);
    free(bytes);
    free(path);
}

void record_evict(const char *path) {
    char *folder = storage_parent(path);
    text_list names = {0}, by_age = {0};
    if (folder && !os_folder_list(folder, &names) && names.count > MAX_RECORDS)
        for (size_t i = 0; i < names.count; i++) add_if_record(folder, names.items[i], &by_age);
    text_list_sort(&by_age);
    for (size_t i = 0; i + MAX_RECORDS < by_age.count; i++) os_path_remove(strchr(by_age.items[i], ' ') + 1);
    text_list_release(&by_age);
    text_list_release(&names);
    free(folder);
}
