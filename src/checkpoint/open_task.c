#include "checkpoint/open_task.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "checkpoint/folder.h"
#include "checkpoint/save_names.h"
#include "checkpoint/unpack.h"
#include "engine/engine.h"
#include "storage/cache/cache.h"
#include "storage/hash_check.h"
#include "storage/hub/hub.h"

/* Enough for the header of 500 tensors, or where a round trip is expensive, of 2,000. */
enum { FIRST_READ = 64 << 10, FIRST_REMOTE_READ = 256 << 10, MAX_TEXT_BYTES = 1 << 20 };

/* A remote file's parser may want a range for each tensor. More than a few are shared among tasks. */
enum { MAX_SERIAL_RANGES = 2, MAX_RANGE_TASKS = 32 };

static file_start start_of(const open_task *self) {
    return (file_start){self->file->name, self->bytes, self->size, self->file->size};
}

static tl_status read_up_to(open_task *self, uint64_t size) {
    uint8_t *grown = realloc(self->bytes, size + 1);
    if (!grown) return OUT_OF_MEMORY(self->error);
    self->bytes = grown;
    TRY(storage_read_bytes(self->file, self->size, size - self->size, grown + self->size, self->cancel, self->error));
    self->size = size;
    grown[size] = 0;
    return TL_OK;
}

/* A download that was resumed from a server that ignores ranges is the part that had come, then the whole file. */
static tl_status check_for_restart(open_task *self) {
    const uint64_t excess = self->header.excess;
    if (excess >= self->file->size - excess) return TL_OK;
    uint8_t again[MIN_FILE_START];
    const size_t size = smaller(sizeof again, smaller(excess, self->size));
    TRY(storage_read_bytes(self->file, excess, size, again, self->cancel, self->error));
    if (size < 2 * sizeof(uint64_t) || memcmp(again, self->bytes, size) != 0) return TL_OK;
    return FAIL(self->error, TL_ERROR_FORMAT,
                "%s is damaged: it starts over after %s, as a download does that was resumed wrongly. Delete it, and "
                "download it again.",
                self->file->name, tl_size_format(excess).text);
}

/* In weights, one line feed in 256 follows a carriage return. After a transfer in text mode every one does. */
static tl_status check_line_ends(open_task *self) {
    enum { SAMPLE = 16 << 10, MIN_LINE_FEEDS = 6 };
    storage_file *file = self->file;
    uint8_t sample[SAMPLE];
    const uint64_t end = file->size - self->header.excess;
    const size_t size = smaller(SAMPLE, end);
    TRY(storage_read_bytes(file, end - size, size, sample, self->cancel, self->error));
    size_t count = 0;
    for (size_t at = 1; at < size; at++) {
        if (sample[at] == '\n' && sample[at - 1] != '\r') return TL_OK;
        count += sample[at] == '\n';
    }
    if (count < MIN_LINE_FEEDS) return TL_OK;
    return FAIL(self->error, TL_ERROR_FORMAT,
                "%s is damaged: it was copied as text, which added carriage returns. Copy it again in binary mode.",
                file->name);
}

/* Appended bytes look the same as inserted bytes that shifted the tensors, so both are refused. */
static tl_status check_excess(open_task *self) {
    if (!self->header.excess) return TL_OK;
    TRY(check_for_restart(self));
    TRY(check_line_ends(self));
    return FAIL(self->error, TL_ERROR_FORMAT,
                "%s is damaged: it has %" PRIu64 " surplus bytes after its last tensor, so its tensors may be shifted. "
                "Download it again; or, if you know that they were appended, truncate it to %" PRIu64 " bytes.",
                self->file->name, self->header.excess, self->file->size - self->header.excess);
}

/* Reads every `step`th of the wanted ranges. */
static tl_status read_ranges(open_task *owner, size_t first, size_t step, cancel_token *cancel, tl_error *error) {
    for (size_t i = owner->reads.done + first; i < owner->reads.count; i += step) {
        file_range *range = &owner->reads.ranges[i];
        if (!(range->bytes = malloc(range->size))) return OUT_OF_MEMORY(error);
        TRY(cancel_token_check(cancel, error));
        TRY(storage_read_bytes(owner->file, range->offset, range->size, range->bytes, cancel, error));
        cancel_token_heartbeat(cancel);
    }
    return TL_OK;
}

static bool awaits_ranges(const open_task *self) {
    return self->reads.count - self->reads.done > MAX_SERIAL_RANGES && volume_is_remote(self->file->kind) &&
           self->file->kind != VOLUME_SEQUENTIAL;
}

static tl_status parse_header(open_task *self) {
    for (;;) {
        const file_start start = start_of(self);
        const tl_status status = header_parse(&start, &self->header, &self->reads, self->error);
        if (status != TL_PENDING) return status == TL_OK ? check_excess(self) : status;
        if (self->reads.start > self->size) TRY(read_up_to(self, self->reads.start));
        if (awaits_ranges(self)) return TL_PENDING;
        TRY(read_ranges(self, 0, 1, self->cancel, self->error));
    }
}

static tl_status parse_contents(open_task *self) {
    TRY(read_up_to(self,
                   smaller(self->file->size, volume_is_remote(self->file->kind) ? FIRST_REMOTE_READ : FIRST_READ)));
    file_start start = start_of(self);
    if (tlpack_recognizes(&start)) {
        if (self->file->frames)
            return FAIL(self->error, TL_ERROR_FORMAT,
                        "%s is a .tlpack file inside another, which Tensorlift never writes", start.name);
        TRY(unpack_file(&self->file, &start, self->cancel, self->error));
        self->size = 0;
        return parse_contents(self);
    }
    self->is_index = !self->file->frames && shard_index_recognizes(&start);
    if (self->is_index) {
        TRY(read_up_to(self, self->file->size));
        start = start_of(self);
        TRY(shard_index_parse(&start, &self->index, self->error));
        if (self->goal != OPEN_PART && !self->single_file) return TL_OK;
        return FAIL(self->error, TL_ERROR_FORMAT, "%s is a shard index, where a file of tensors is needed", start.name);
    }
    return parse_header(self);
}

static tl_status read_contents(open_task *self) {
    const tl_status status = self->reads.count ? parse_header(self) : parse_contents(self);
    if (status == TL_PENDING) return status;
    file_reads_release(&self->reads);
    free(self->bytes);
    self->bytes = NULL;
    return status;
}

/* Takes over `location` (NULL means out of memory). If it opens, it becomes the task's location. */
static tl_status open_instead(open_task *self, char *location, tl_error *error) {
    const tl_status status = location
                                 ? storage_open(self->store, location, self->cache, self->cancel, &self->file, error)
                                 : OUT_OF_MEMORY(error);
    free(status == TL_OK ? self->location : location);
    if (status == TL_OK) self->location = location;
    return status;
}

/* Appends to the base name; NULL if out of memory. */
static char *with_ending(const char *location, const char *ending) {
    char *name = storage_base_name(location), *longer = name ? text_format("%s%s", name, ending) : NULL;
    char *joined = longer ? storage_sibling(location, longer) : NULL;
    free(name);
    free(longer);
    return joined;
}

/* An index that was written on Windows or macOS may not spell a name as the folder does. */
static bool open_in_other_case(open_task *self) {
    char *folder = storage_parent(self->location), *name = storage_base_name(self->location);
    text_list names = {0};
    tl_error ignored;
    const bool listed =
        folder && name && cache_list(self->store, folder, self->cache, self->cancel, &names, &ignored) == TL_OK;
    const char *spelling = listed ? folder_find(&names, name) : NULL;
    const bool opened = spelling && open_instead(self, storage_join(folder, spelling), &ignored) == TL_OK;
    text_list_release(&names);
    free(folder);
    free(name);
    return opened;
}

static tl_status open_file(open_task *self) {
    const tl_status status =
        storage_open(self->store, self->location, self->cache, self->cancel, &self->file, self->error);
    if (status != TL_ERROR_NOT_FOUND || !self->needed_by) return status;
    if (open_in_other_case(self))
        return text_list_warn(&self->warnings, self->error, "%s spells the name of %s in another letter case",
                              self->needed_by, self->file->name);
    return FAIL(self->error, TL_ERROR_NOT_FOUND, "%s is missing, and %s needs it. Download it into the same folder.",
                self->shown, self->needed_by);
}

/* A downloader may give a file its final size at once, and fill it in any order. aria2 gives it its final name too.
 * Programs also call a whole file ".tmp" while they check it, before they rename it. */
static tl_status check_finished(open_task *self) {
    if (storage_scheme_length(self->location)) return TL_OK;
    if (unfinished_ending(self->location) && !text_ends_with_any_case(self->location, ".tmp"))
        return FAIL(self->error, TL_ERROR_FORMAT,
                    "%s is named like an unfinished download, so parts of it may be missing. Let the download finish; "
                    "if it has, rename the file.",
                    self->file->name);
    if (volume_is_remote(self->file->kind)) return TL_OK;
    char *control = text_format("%s.aria2", self->location);
    if (!control) return OUT_OF_MEMORY(self->error);
    path_info info;
    const tl_status status = storage_stat(control, &info, self->error);
    free(control);
    if (info.missing) return status;
    return FAIL(self->error, TL_ERROR_FORMAT,
                "%s is an unfinished download: aria2's control file lies beside it. Run aria2 again to finish it.",
                self->file->name);
}

static bool has_cache_folder(const open_task *self) {
    return self->cache && *self->cache;
}

/* The cache hides holes, so this checks the file on the mount. Frames have checksums instead. */
static tl_status check_holes(open_task *self) {
    if (self->is_index || self->file->frames || storage_scheme_length(self->file->name)) return TL_OK;
    if (!has_cache_folder(self) || self->file->kind != VOLUME_NETWORK)
        return holes_check(self->file, &self->header, self->cancel, self->error);
    storage_file *source;
    TRY(storage_open(self->store, self->location, "", self->cancel, &source, self->error));
    const tl_status status =
        source->size == self->file->size
            ? holes_check(source, &self->header, self->cancel, self->error)
            : FAIL(self->error, TL_ERROR_CHANGED, "%s changed while it was being opened. Try again.", source->name);
    storage_release(source);
    return status;
}

static tl_status read_and_check(open_task *self) {
    const tl_status status = read_contents(self);
    if (status == TL_PENDING) return TL_OK; /* open_plan_run goes on with it */
    return status == TL_OK ? check_holes(self) : status;
}

static tl_status read_weights(open_task *self) {
    if (!self->file) TRY(open_file(self));
    if (self->tolerant) TRY(hash_check_restart(self->store, self->file, false, self->error));
    TRY(check_finished(self));
    return read_and_check(self);
}

static tl_status read_text(open_task *self, uint64_t max_bytes) {
    TRY(open_file(self));
    const storage_file *file = self->file;
    if (file->size <= max_bytes) return read_up_to(self, file->size);
    return FAIL(self->error, TL_ERROR_FORMAT,
                "%s is damaged: it should be a small text, and has %s. Download it again.", file->name,
                tl_size_format(file->size).text);
}

/* A listing can name a file that is not there: a hub cache's link to a blob that was never fetched. And in an outage,
 * a cache that holds the weights alone serves them. */
static tl_status read_config(open_task *self) {
    const tl_status status = read_text(self, MAX_HEADER_BYTES);
    const bool is_outage = has_cache_folder(self) && !self->file && storage_scheme_length(self->location) &&
                           storage_is_unreachable(status);
    return status == TL_ERROR_NOT_FOUND || is_outage ? TL_OK : status;
}

/* Adds the name to the listing if the file opens. */
static tl_status try_name(open_task *self, const char *name, tl_error *error) {
    char *location = storage_join(self->location, name);
    if (!location) return OUT_OF_MEMORY(error);
    storage_file *file = NULL;
    const tl_status status = storage_open(self->store, location, "", self->cancel, &file, error);
    free(location);
    if (status != TL_OK) return status == TL_ERROR_NOT_FOUND ? TL_OK : status;
    storage_release(file);
    return text_list_add(&self->names, name, error);
}

/* What comes before and after a variant, in the order of transformers, and then of diffusers. */
typedef const char *const usual_name[2];
static usual_name safetensors_names[] = {{"model", ".safetensors"},
                                         {"model.safetensors.index", ".json"},
                                         {"diffusion_pytorch_model.safetensors.index", ".json"},
                                         {"diffusion_pytorch_model.safetensors", ".index.json"},
                                         {"diffusion_pytorch_model", ".safetensors"},
                                         {NULL, NULL}};
static usual_name packed_names[] = {{"model", ".tlpack"},
                                    {"model.tlpack.index", ".json"},
                                    {"diffusion_pytorch_model.tlpack.index", ".json"},
                                    {"diffusion_pytorch_model", ".tlpack"},
                                    {NULL, NULL}};
static usual_name pytorch_names[] = {{"pytorch_model", ".bin"},
                                     {"pytorch_model.bin.index", ".json"},
                                     {"diffusion_pytorch_model.bin.index", ".json"},
                                     {"diffusion_pytorch_model", ".bin"},
                                     {NULL, NULL}};

static tl_status try_usual_names(open_task *self, usual_name *names, const char *variant) {
    char name[256], previous[256] = "";
    for (; **names && !self->names.count; names++) {
        text_print(name, sizeof name, "%s%s%s%s", (*names)[0], *variant ? "." : "", variant, (*names)[1]);
        if (strcmp(name, previous) != 0) TRY(try_name(self, name, self->error));
        text_print(previous, sizeof previous, "%s", name);
    }
    return TL_OK;
}

/* It may name other weights. Some servers answer for a missing file with a refusal. */
static tl_status try_config(open_task *self) {
    tl_error failure;
    const tl_status status = try_name(self, "config.json", &failure);
    return status == TL_OK || status == TL_ERROR_PERMISSION ? TL_OK : error_copy(self->error, &failure);
}

static tl_status guess_names(open_task *self) {
    self->unlisted = true;
    if (self->variant) TRY(try_usual_names(self, safetensors_names, self->variant));
    if (self->variant) TRY(try_usual_names(self, pytorch_names, self->variant));
    if (self->variant) TRY(try_usual_names(self, packed_names, self->variant));
    TRY(try_usual_names(self, safetensors_names, ""));
    if (!self->variant && self->names.count && text_starts_with(self->names.items[0], "model."))
        return try_config(self);
    if (!self->names.count) TRY(try_name(self, "model_index.json", self->error));
    TRY(try_usual_names(self, pytorch_names, ""));
    return try_usual_names(self, packed_names, "");
}

static tl_status list_folder(open_task *self) {
    self->is_folder = true;
    const tl_status status =
        cache_list(self->store, self->location, self->cache, self->cancel, &self->names, self->error);
    text_list_sort(&self->names);
    return status == TL_ERROR_UNSUPPORTED ? guess_names(self) : status;
}

static tl_status resolve(open_task *self) {
    char *resolved;
    TRY(hub_pin(self->store, &self->location, self->cache, self->cancel, &self->warnings, self->error));
    TRY(cache_resolve(self->store, self->location, self->cache, self->cancel, &resolved, &self->is_folder,
                      self->error));
    free(self->location);
    self->location = resolved;
    return self->is_folder ? TL_OK : open_file(self);
}

/* Other libraries take "org/name" for a model on the hub. */
static bool looks_like_hub_name(const char *location) {
    const char *slash = location + strcspn(location, "/\\:.~");
    return slash > location && *slash == '/' && slash[1] && !strchr(slash + 1, '/') && !strstr(slash, ".safetensors") &&
           !strstr(slash, ".gguf") && !strstr(slash, TLPACK_EXTENSION);
}

/* A sharded save to "model.safetensors" leaves only an index. If that is missing too, the first error stays. */
static tl_status open_index_instead(open_task *self) {
    tl_error failure;
    save_names names;
    tl_status status = save_names_make(self->location, 1, &names, &failure);
    if (status == TL_OK) status = TL_ERROR_NOT_FOUND;
    for (size_t i = 0; status == TL_ERROR_NOT_FOUND && names.is_variant && i + 1 < names.index_count; i++)
        status = open_instead(self, storage_sibling(self->location, names.indexes[i]), &failure);
    arena_release(&names.memory);
    if (status != TL_OK && status != TL_ERROR_MEMORY && status != TL_ERROR_IO)
        status = open_instead(self, with_ending(self->location, ".index.json"), &failure);
    if (status == TL_ERROR_MEMORY || status == TL_ERROR_IO) return error_copy(self->error, &failure);
    return status == TL_OK ? TL_OK : TL_ERROR_NOT_FOUND;
}

static tl_status open_source(open_task *self) {
    tl_status status = resolve(self);
    if (status == TL_ERROR_NOT_FOUND && !self->single_file) status = open_index_instead(self);
    if (status == TL_ERROR_NOT_FOUND && !self->single_file && looks_like_hub_name(self->shown))
        return FAIL(self->error, status, "%s. For a model on the hub, write hf://%s", self->error->message,
                    self->shown);
    TRY(status);
    if (!self->is_folder) return read_weights(self);
    if (!self->single_file) return list_folder(self);
    return FAIL(self->error, TL_ERROR_ARGUMENT, "%s is a folder, where one file is needed", self->shown);
}

bool open_is_read_error(const open_task *self, tl_status status) {
    return status == TL_ERROR_IO && !storage_scheme_length(self->file->name);
}

static tl_status record_damage(open_task *self, tl_status status) {
    const bool is_damage =
        self->file ? status == TL_ERROR_FORMAT || self->header.is_unsupported || open_is_read_error(self, status)
                   : status == TL_ERROR_NOT_FOUND && self->goal == OPEN_PART;
    if (!self->tolerant || !is_damage) return status;
    self->is_index = false;
    self->damage = text_copy(self->error->message);
    return self->damage ? TL_OK : OUT_OF_MEMORY(self->error);
}

static tl_status run_task(engine_task *base, storage *store, cancel_token *cancel, tl_error *error) {
    open_task *self = (open_task *)base;
    self->store = store;
    self->cancel = cancel;
    self->error = error;
    if (self->reads.count) return record_damage(self, read_and_check(self));
    switch (self->goal) {
    case OPEN_SOURCE: return record_damage(self, open_source(self));
    case OPEN_FOLDER: return list_folder(self);
    case OPEN_TEXT: return read_text(self, MAX_TEXT_BYTES);
    case OPEN_CONFIG: return read_config(self);
    case OPEN_ONLY: return open_file(self);
    default: return record_damage(self, read_weights(self));
    }
}

static void clean_up(engine_task *base) {
    open_task *self = (open_task *)base;
    engine_release_file(base->engine, self->file);
    free(self->location);
    free(self->needed_by);
    free(self->damage);
    free(self->cache);
    free(self->variant);
    free(self->bytes);
    text_list_release(&self->names);
    text_list_release(&self->warnings);
    shard_index_release(&self->index);
    header_release(&self->header);
    file_reads_release(&self->reads);
}

static tl_status add_task(open_plan *self, open_goal goal, const char *shown, open_task **added, tl_error *error) {
    if (!shown || !ARRAY_RESERVE(self->tasks, self->capacity, self->count + 1)) return OUT_OF_MEMORY(error);
    open_task *next = *added = task_create(self->engine, sizeof *next, run_task, clean_up, shown);
    if (!next) return OUT_OF_MEMORY(error);
    self->tasks[self->count++] = &next->task;
    next->shown = next->task.subject;
    next->goal = goal;
    next->tolerant = self->tolerant;
    next->single_file = self->options.single_file;
    return TL_OK;
}

tl_status open_plan_add(open_plan *self, open_goal goal, const char *folder, const char *name, open_task **added,
                        tl_error *error) {
    char *location = name ? storage_join(folder, name) : text_copy(folder);
    char *shown = location ? storage_display(location) : NULL;
    const tl_status status = add_task(self, goal, shown, added, error);
    free(shown);
    if (status != TL_OK) {
        free(location);
        return status;
    }
    open_task *next = *added;
    next->location = location;
    if (self->options.cache && !(next->cache = text_copy(self->options.cache))) return OUT_OF_MEMORY(error);
    if (self->options.variant && !(next->variant = text_copy(self->options.variant))) return OUT_OF_MEMORY(error);
    return TL_OK;
}

tl_status open_plan_add_memory(open_plan *self, const void *bytes, size_t size, open_task **added, tl_error *error) {
    TRY(add_task(self, OPEN_PART, "", added, error));
    self->done = self->count;
    TRY(storage_open_memory((void *)bytes, size, &(*added)->file, error));
    (*added)->error = error;
    return read_contents(*added);
}

static bool is_local(storage *store, const open_task *self) {
    return storage_opens_locally(store, self->location) &&
           (!has_cache_folder(self) || storage_is_local(store, self->cache));
}

typedef struct range_task {
    engine_task task;
    open_task *owner; /* it holds a reference */
    size_t number;
} range_task;

static tl_status run_range_task(engine_task *base, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store;
    const range_task *self = (range_task *)base;
    return read_ranges(self->owner, self->number, MAX_RANGE_TASKS, cancel, error);
}

static void release_owner(engine_task *base) {
    task_release(&((range_task *)base)->owner->task);
}

static tl_status read_ranges_in_parallel(open_plan *self, open_task *owner, tl_error *error) {
    engine_task *tasks[MAX_RANGE_TASKS];
    const size_t wanted = smaller(MAX_RANGE_TASKS, owner->reads.count - owner->reads.done);
    size_t count = 0;
    for (range_task *next; count < wanted; tasks[count++] = &next->task) {
        if (!(next = task_create(self->engine, sizeof *next, run_range_task, release_owner, owner->shown))) break;
        owner->task.references++;
        next->owner = owner;
        next->number = count;
    }
    const tl_status status =
        count < wanted ? OUT_OF_MEMORY(error) : tasks_run(tasks, count, &self->options.interrupt, error);
    tasks_release(tasks, count);
    return status;
}

tl_status open_plan_run(open_plan *self, tl_error *error) {
    const size_t first = self->done;
    if (first + 1 == self->count)
        self->tasks[first]->local = is_local(engine_storage(self->engine), (open_task *)self->tasks[first]);
    self->done = self->count;
    if (first == self->count) return TL_OK;
    TRY(tasks_run(self->tasks + first, self->count - first, &self->options.interrupt, error));
    for (size_t i = first; i < self->count; i++)
        for (open_task *next = (open_task *)self->tasks[i]; next->reads.count;) {
            TRY(read_ranges_in_parallel(self, next, error));
            TRY(task_run(&next->task, &self->options.interrupt, error));
        }
    return TL_OK;
}

void open_plan_release(open_plan *self) {
    tasks_release(self->tasks, self->count);
    free((void *)self->tasks);
}
