/* What torch.save writes: a zip archive of one pickle and raw storages; or, before PyTorch 1.6, five pickles followed
 * by the storages. */
#include "format/pytorch.h"

#include <string.h>

#include "base/arithmetic.h"
#include "base/crc.h"
#include "format/reader.h"
#include "format/zip.h"

typedef struct parser {
    const file_start *start;
    file_reads *reads;
    header *out;
    tl_error *error;
    pickle graph;
    storage_table storages;
    arena scratch;
} parser;

static tl_status index_storages(parser *self) {
    storage_table *table = &self->storages;
    TRY(name_table_build(&table->by_key, table->items, table->count, sizeof *table->items, self->error));
    size_t first, second;
    if (!name_table_repeat(&table->by_key, &first, &second)) return TL_OK;
    return DAMAGED(self->error, self->start->name, "it has storage \"%s\" twice", table->items[first].name);
}

/* The members of a checkpoint lie in one folder, of any name. */
typedef struct torch_archive {
    zip_directory zip;
    const zip_entry *pickle;
    size_t folder_length; /* with its slash */
} torch_archive;

static tl_status find_pickle(const parser *self, torch_archive *archive) {
    for (const zip_entry *entry = archive->zip.entries; entry < archive->zip.entries + archive->zip.count; entry++) {
        const char *slash = strchr(entry->member.name, '/');
        if (!slash || strcmp(slash, "/data.pkl") != 0) continue;
        if (archive->pickle)
            return FAIL(self->error, TL_ERROR_FORMAT,
                        "%s is a zip archive of several PyTorch checkpoints. Zip each folder alone, with `zip -0 -r`.",
                        self->start->name);
        archive->pickle = entry;
        archive->folder_length = (size_t)(slash + 1 - entry->member.name);
    }
    return archive->pickle ? TL_OK : diagnose(self->start, self->error);
}

/* A member's name within the checkpoint's folder, or "" if it lies elsewhere. */
static const char *inner_name(const torch_archive *archive, const zip_entry *entry) {
    const char *name = entry->member.name;
    return strncmp(name, archive->pickle->member.name, archive->folder_length) ? "" : name + archive->folder_length;
}

static tl_status refuse_big_endian(const parser *self) {
    return FAIL(self->error, TL_ERROR_UNSUPPORTED,
                "%s was saved on a big-endian machine. " SAVE_AGAIN "it again on a little-endian one.",
                self->start->name);
}

static tl_status check_members(const parser *self, const torch_archive *archive) {
    const zip_entry *encoded = NULL, *byte_order = NULL;
    for (const zip_entry *entry = archive->zip.entries; entry < archive->zip.entries + archive->zip.count; entry++) {
        const char *name = inner_name(archive, entry);
        if (strcmp(name, "constants.pkl") == 0)
            return FAIL(self->error, TL_ERROR_UNSUPPORTED,
                        "%s is a TorchScript program, not a checkpoint. If you trust it, load it with torch.jit.load, "
                        "and save its state_dict().",
                        self->start->name);
        if (strcmp(name, "byteorder") == 0) byte_order = entry;
        if (entry->is_encoded) encoded = entry;
    }
    if (encoded)
        return FAIL(self->error, TL_ERROR_UNSUPPORTED,
                    "%s was zipped again, and its member \"%s\" is compressed or encrypted. Unzip it, and zip its "
                    "folder with `zip -0 -r`.",
                    self->start->name, encoded->member.name);
    /* It holds "little" or "big", so its size saves a read. */
    return byte_order && byte_order->member.size != strlen("little") ? refuse_big_endian(self) : TL_OK;
}

static tl_status list_members(parser *self, const torch_archive *archive) {
    header *out = self->out;
    storage_table *storages = &self->storages;
    out->members = arena_allocate(&out->memory, archive->zip.count, sizeof *out->members);
    storages->items = arena_allocate(&self->scratch, archive->zip.count, sizeof *storages->items);
    if (!out->members || !storages->items) return OUT_OF_MEMORY(self->error);
    for (const zip_entry *entry = archive->zip.entries; entry < archive->zip.entries + archive->zip.count; entry++) {
        archive_member member = entry->member;
        member.name = arena_text(&out->memory, member.name, strlen(member.name));
        if (!member.name) return OUT_OF_MEMORY(self->error);
        out->members[out->member_count++] = member;
        if (!text_starts_with(inner_name(archive, entry), "data/")) continue;
        member.name += archive->folder_length + strlen("data/");
        storages->items[storages->count++] = member;
    }
    return index_storages(self);
}

static tl_status parse_zip(parser *self) {
    const char *name = self->start->name;
    torch_archive archive = {0};
    TRY(zip_list(self->start, self->reads, &self->scratch, &archive.zip, self->error));
    TRY(find_pickle(self, &archive));
    TRY(check_members(self, &archive));
    const archive_member *data = &archive.pickle->member;
    if (data->size > MAX_HEADER_BYTES) return OVER_LIMIT(self->error, name, MAX_HEADER_BYTES, "bytes in a pickle");
    TRY(zip_locate(self->start, self->reads, &archive.zip, self->error));
    TRY(file_bytes(self->start, self->reads, data->offset, data->size, &self->graph.bytes, self->error));
    self->graph.size = data->size;
    if (data->crc32 && data->crc32 != crc_of(HASH_CRC32, self->graph.bytes, data->size))
        return DAMAGED(self->error, name, "its member \"%s\" does not match its CRC-32", data->name);

    pickle_id root;
    const tl_status status = pickle_read(&self->graph, &root, self->error);
    if (status == TL_PENDING) return DAMAGED(self->error, name, "its pickle has no end");
    TRY(status);
    TRY(list_members(self, &archive));
    return pytorch_flatten(&self->graph, root, &self->storages, self->start, self->out, self->error);
}

/* The older form. */

enum { MAGIC, VERSION, SYSTEM, CONTENTS, KEYS, PICKLE_COUNT, COUNT_BYTES = 8 };

/* Nothing says how long they are. Growing by a factor keeps the repeated parsing linear. */
static tl_status read_pickles(parser *self, pickle_id roots[static PICKLE_COUNT]) {
    const file_start *start = self->start;
    self->graph.bytes = start->bytes;
    self->graph.size = smaller(start->size, MAX_HEADER_BYTES);
    tl_status status = TL_OK;
    for (size_t i = 0; i < PICKLE_COUNT && status == TL_OK; i++)
        status = pickle_read(&self->graph, &roots[i], self->error);
    if (status != TL_PENDING) return status;
    if (start->size == start->file_size)
        return FAIL(self->error, TL_ERROR_FORMAT, "%s is cut short: it ends inside its pickle. Download it again.",
                    start->name);
    if (start->size >= MAX_HEADER_BYTES)
        return OVER_LIMIT(self->error, start->name, MAX_HEADER_BYTES, "bytes in a pickle");
    self->reads->start = smaller(4 * start->size, smaller(start->file_size, MAX_HEADER_BYTES));
    return TL_PENDING;
}

static tl_status list_keys(parser *self, pickle_id list) {
    const pickle *graph = &self->graph;
    storage_table *storages = &self->storages;
    if (graph->values[list].kind != PICKLE_LIST)
        return DAMAGED(self->error, graph->name, "it lacks the list of its storages");
    size_t count = 0;
    for (uint32_t item = graph->values[list].first; item; item = graph->items[item].next) count++;
    if (count > MAX_TENSORS) return OVER_LIMIT(self->error, graph->name, MAX_TENSORS, "storages");
    storages->items = arena_allocate(&self->scratch, count, sizeof *storages->items);
    if (!storages->items) return OUT_OF_MEMORY(self->error);
    for (uint32_t item = graph->values[list].first; item; item = graph->items[item].next) {
        const pickle_label key = pickle_text(graph, graph->items[item].value);
        const char *name = arena_text(&self->scratch, key.text, strlen(key.text));
        if (!name) return OUT_OF_MEMORY(self->error);
        storages->items[storages->count++] = (archive_member){.name = name, .size = UINT64_MAX};
    }
    return index_storages(self);
}

/* Each storage follows the count of its elements. The pickle has those counts too, so none is read: the sum is checked
 * against the file's size. */
static tl_status place_storages(parser *self) {
    const pickle *graph = &self->graph;
    storage_table *storages = &self->storages;
    for (pickle_id value = 0; value < graph->value_count; value++) {
        if (!pytorch_is_storage(graph, value)) continue;
        storage_reference found;
        TRY(pytorch_read_storage(graph, value, &found, self->error));
        const size_t index = name_table_find(&storages->by_key, found.key.text);
        if (index != NO_SUCH_NAME && storages->items[index].size == UINT64_MAX)
            storages->items[index].size = found.bytes;
    }
    uint64_t end = graph->at;
    for (archive_member *next = storages->items; next < storages->items + storages->count; next++) {
        if (next->size > MAX_DATA_BYTES || end > MAX_DATA_BYTES)
            return DAMAGED(self->error, graph->name, "storage \"%s\" has no possible size", next->name);
        next->offset = end + COUNT_BYTES;
        end = next->offset + next->size;
    }
    if (end > self->start->file_size) return report_cut_short(self->start, end, self->error);
    self->out->excess = self->start->file_size - end;
    return TL_OK;
}

/* Its storages are little-endian whatever SYSTEM says. */
static tl_status parse_legacy(parser *self) {
    pickle_id roots[PICKLE_COUNT];
    TRY(read_pickles(self, roots));
    const pickle_value *version = &self->graph.values[roots[VERSION]];
    if (version->kind != PICKLE_INT || version->integer != 1001)
        return DAMAGED(self->error, self->start->name, "its version is none that torch.save writes");
    TRY(list_keys(self, roots[KEYS]));
    TRY(place_storages(self));
    return pytorch_flatten(&self->graph, roots[CONTENTS], &self->storages, self->start, self->out, self->error);
}

static bool is_zip(const file_start *start) {
    return start->size >= 4 && memcmp(start->bytes, "PK\3\4", 4) == 0;
}

/* The magic number follows the protocol, and from protocol 4 on also a frame's size. */
static bool recognizes(const file_start *start) {
    static const char magic[] = "\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19.";
    if (is_zip(start)) return true;
    const size_t at = start->size > 2 && start->bytes[1] >= 4 ? 11 : 2;
    return start->size >= at + strlen(magic) && start->bytes[0] == 0x80 &&
           memcmp(start->bytes + at, magic, strlen(magic)) == 0;
}

static tl_status parse(const file_start *start, header *out, file_reads *reads, tl_error *error) {
    parser self = {.start = start, .reads = reads, .out = out, .error = error, .graph.name = start->name};
    const tl_status status = is_zip(start) ? parse_zip(&self) : parse_legacy(&self);
    pickle_release(&self.graph);
    name_table_release(&self.storages.by_key);
    arena_release(&self.scratch);
    return status;
}

const format_reader pytorch_reader = {.name = "pytorch", .recognizes = recognizes, .parse = parse};
