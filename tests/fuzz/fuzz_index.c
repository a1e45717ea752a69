/* No index leads out of its folder, whatever its bytes. */
#undef NDEBUG
#include <assert.h>
#include <string.h>

#include "format/index.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    const file_start whole = {"fuzz", bytes, size, size};
    tl_error error;
    text_list components = {0};
    pipeline_index_parse(&whole, &components, &error);
    for (size_t i = 0; i < components.count; i++)
        assert(*components.items[i] != '.' && !strchr(components.items[i], '/'));
    text_list_release(&components);

    shard_index index;
    if (!shard_index_recognizes(&whole) || shard_index_parse(&whole, &index, &error) != TL_OK) return 0;
    for (size_t i = 0; i < index.entry_count; i++) {
        assert(index.entries[i].shard < index.shards.count);
        const char *path = index.shards.items[index.entries[i].shard];
        assert(*path && *path != '/' && !strchr(path, '\\') && strcmp(path, "..") != 0);
        assert(!text_starts_with(path, "../") && !strstr(path, "/../") && !text_ends_with_any_case(path, "/.."));
    }
    shard_index_release(&index);
    return 0;
}
