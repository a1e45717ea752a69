/* tl_verify: opens the files in spite of damage, finds their hashes, and reads them all in one transfer. */
#include <tensorlift/verify.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/name_table.h"
#include "base/options.h"
#include "checkpoint/locate.h"
#include "checkpoint/verify_scan.h"
#include "engine/engine.h"
#include "storage/framed.h"
#include "storage/hash_check.h"
#include "storage/recorded_hashes.h"

/* How far a local file's reads may run ahead of its hash: enough for a disk to keep up, and for a poll's delay. */
static const uint64_t LOCAL_LEAD = 16 * MIB;
static const double POLL_SECONDS = 0.002, REPORT_SECONDS = 0.05;

typedef struct checked_file {
    engine_task task; /* finds `hashes` */
    char *location;
    recorded_hashes hashes;

    const open_task *opened; /* its `file` is NULL if that is missing */
    file_scan *scan;
    uint64_t queued;
    tl_verified_file result;
    const char *checks[COUNT_OF(((recorded_hashes *)0)->items) + 3];
    bool is_intact; /* it matches a hash of the whole file */

    atomic_bool failed; /* its reads fail alone, since a bad sector or a damaged frame is something to report */
    tl_error failure;
} checked_file;

typedef struct verifier {
    tl_engine *engine;
    tl_verify_options options;
    open_state open;
    checked_file **files;
    size_t file_count, file_capacity;
    uint64_t bytes;
    tl_damage *damage;
    size_t damage_count, damage_capacity;
    text_list warnings;
    arena memory;
    tl_error *error;
} verifier;

/* Takes the text from `message`, which error_set has escaped. `file` is NULL for the checkpoint as a whole. */
static tl_status add_damage(verifier *self, checked_file *file, tl_damage entry, const tl_error *message) {
    if (file) file->result.damaged = true, entry.file = file->result.name;
    entry.message = arena_text(&self->memory, message->message, strlen(message->message));
    if (!entry.message || !ARRAY_RESERVE(self->damage, self->damage_capacity, self->damage_count + 1))
        return OUT_OF_MEMORY(self->error);
    self->damage[self->damage_count++] = entry;
    return TL_OK;
}

static tl_status add_source_damage(verifier *self, const char *source) {
    char *shown = storage_display(source);
    const char *name = shown ? arena_text(&self->memory, shown, strlen(shown)) : NULL;
    free(shown);
    return name ? add_damage(self, NULL, (tl_damage){.file = name}, self->error) : OUT_OF_MEMORY(self->error);
}

static tl_status find_hashes(engine_task *base, storage *store, cancel_token *cancel, tl_error *error) {
    checked_file *self = (checked_file *)base;
    return self->location ? recorded_hashes_find(store, self->location, cancel, &self->hashes, error) : TL_OK;
}

static void clean_up(engine_task *base) {
    checked_file *self = (checked_file *)base;
    free(self->location);
    recorded_hashes_release(&self->hashes);
    file_scan_destroy(self->scan);
}

static tl_status add_file(verifier *self, const open_task *opened) {
    const storage_file *file = opened->file;
    const char *name = file ? file->name : opened->shown;
    if (!array_reserve(&self->files, &self->file_capacity, self->file_count + 1, sizeof(checked_file *)))
        return OUT_OF_MEMORY(self->error);
    checked_file *next = task_create(self->engine, sizeof *next, find_hashes, clean_up, name);
    if (!next) return OUT_OF_MEMORY(self->error);
    self->files[self->file_count++] = next;
    next->opened = opened;
    next->result = (tl_verified_file){.name = name, .bytes = file ? file->size : 0, .checks = next->checks};
    if (!next->result.bytes) return TL_OK;
    self->bytes += next->result.bytes;
    next->location = text_copy(storage_scheme_length(name) ? opened->location : name); /* hf:// may lead to a path */
    next->scan = file_scan_create(&opened->header);
    return next->location && next->scan ? TL_OK : OUT_OF_MEMORY(self->error);
}

static tl_status open_files(verifier *self, const char *source) {
    TRY(locate_models(&self->open, source, self->error));
    TRY(locate_parts(&self->open, self->error));
    for (const model *next = self->open.models; next < self->open.models + self->open.model_count; next++)
        for (size_t i = 0; i < next->file_count; i++) TRY(add_file(self, next->files[i]));
    return TL_OK;
}

/* What only the files together can show, such as a tensor that the index promises and no shard has. */
static tl_status check_whole(verifier *self, const char *source) {
    for (size_t i = 0; i < self->file_count; i++)
        if (self->files[i]->opened->damage || self->files[i]->failed) return TL_OK;
    tl_checkpoint *whole;
    const tl_status status = tl_checkpoint_open(self->engine, source, &self->open.plan.options, &whole, self->error);
    if (status == TL_ERROR_CHANGED && self->damage_count) return TL_OK; /* a small download fails its hash at once */
    if (status != TL_OK) return status == TL_ERROR_FORMAT ? add_source_damage(self, source) : status;
    const tl_checkpoint_info *info = tl_checkpoint_describe(whole);
    tl_status added = TL_OK;
    for (size_t i = 0; i < info->warning_count && added == TL_OK; i++)
        added = text_list_add(&self->warnings, info->warnings[i], self->error);
    tl_checkpoint_close(whole);
    return added;
}

/* Reading. */

/* One batch's part of a file. */
typedef struct scanned_range {
    file_scan *scan;
    uint64_t offset;
} scanned_range;

static tl_status inspect_range(void *context, uint64_t position, const void *bytes, size_t size, tl_error *error) {
    const scanned_range *range = context;
    return file_scan_add(range->scan, range->offset + position, bytes, size, error);
}

static void keep_failure(void *context, const tl_error *failure) {
    checked_file *file = context;
    if (failure && !atomic_exchange(&file->failed, true)) file->failure = *failure;
}

/* A hash of a .tlpack covers its table too. Its header shares a block with the first frame. */
static tl_status queue_table(verifier *self, tl_transfer *transfer, checked_file *file) {
    const frame_table *frames = file->opened->file->frames;
    extent *table = malloc(sizeof *table);
    if (!table) return OUT_OF_MEMORY(self->error);
    const uint64_t start = frames->stored_at[frames->count];
    *table = (extent){.file = frames->stored, .offset = start, .size = frames->stored->size - start};
    return transfer_add_apart(transfer, IO_DISCARD, table, 1, keep_failure, file, self->error);
}

static uint64_t stored_offset(const storage_file *file, uint64_t offset) {
    return file->frames ? file->frames->stored_at[frame_holding(file->frames, offset)] : offset;
}

static tl_status queue_range(verifier *self, tl_transfer *transfer, checked_file *file, uint64_t most) {
    scanned_range *range = arena_allocate(&self->memory, 1, sizeof *range);
    extent *next = range ? malloc(sizeof *next) : NULL;
    if (!next) return OUT_OF_MEMORY(self->error);
    *range = (scanned_range){file->scan, file->queued};
    *next = (extent){.file = file->opened->file,
                     .offset = file->queued,
                     .size = smaller(most, file->result.bytes - file->queued),
                     .unit = SCAN_UNIT,
                     .inspect = inspect_range,
                     .inspect_context = range};
    file->queued += next->size;
    const frame_table *frames = next->file->frames;
    if (!frames && storage_scheme_length(file->result.name))
        return transfer_add(transfer, IO_DISCARD, next, 1, self->error);
    TRY(transfer_add_apart(transfer, IO_DISCARD, next, 1, keep_failure, file, self->error));
    return frames && file->queued == file->result.bytes ? queue_table(self, transfer, file) : TL_OK;
}

/* The engine finishes one file before it starts the next, and one core hashes a file. So that several cores have work,
 * files take turns, a chunk at a time, each staying a little ahead of its hash. A server is left its long runs. */
static tl_status queue_more(verifier *self, tl_transfer *transfer, size_t first, bool *added) {
    const tl_engine_options *settings = engine_settings(self->engine);
    const uint64_t most = clamped(settings->staging / 2 / (2 * settings->chunk_size), 1, settings->threads);
    const uint64_t share = settings->staging / 2 / smaller(most, self->file_count);
    *added = false;
    for (size_t i = first, active = 0; i < self->file_count && active < most; i++) {
        checked_file *next = self->files[i];
        storage_file *file = next->opened->file;
        if (next->failed) next->queued = next->result.bytes;
        if (next->queued == next->result.bytes) continue;
        const bool takes_turns = storage_wants_order(file) && file->kind < VOLUME_OBJECT;
        const uint64_t lead = volume_is_remote(file->kind) ? share : smaller(share, LOCAL_LEAD);
        active += takes_turns;
        if (takes_turns && stored_offset(file, next->queued) >= hash_check_position(stored_file(file)) + lead) continue;
        TRY(queue_range(self, transfer, next, takes_turns ? settings->chunk_size : UINT64_MAX));
        *added = true;
    }
    return TL_OK;
}

static tl_status report_progress(verifier *self, tl_transfer *transfer) {
    const tl_progress *progress = &self->options.progress;
    if (!progress->report) return TL_OK;
    tl_stats *stats;
    TRY(tl_transfer_stats(transfer, &stats, self->error));
    progress->report(progress->context, smaller(stats->bytes, self->bytes), self->bytes);
    tl_free(stats);
    return TL_OK;
}

static tl_status run_transfer(verifier *self, tl_transfer *transfer) {
    double reported_at = os_now();
    for (size_t first = 0;;) {
        for (bool added = true; added;) TRY(queue_more(self, transfer, first, &added));
        while (first < self->file_count && self->files[first]->queued == self->files[first]->result.bytes) first++;
        const bool all_queued = first == self->file_count;
        const tl_status status = tl_transfer_wait(transfer, all_queued ? REPORT_SECONDS : POLL_SECONDS, self->error);
        if (status != TL_PENDING) TRY(status);
        if (status == TL_OK && all_queued) return report_progress(self, transfer);
        if (os_now() - reported_at < REPORT_SECONDS) continue;
        TRY(report_progress(self, transfer));
        TRY(interrupt_check(&self->options.interrupt, self->error));
        reported_at = os_now();
    }
}

static tl_status read_files(verifier *self) {
    TRY(tasks_run((engine_task *const *)self->files, self->file_count, &self->options.interrupt, self->error));
    for (size_t i = 0; i < self->file_count; i++) {
        const checked_file *next = self->files[i];
        if (next->result.bytes)
            TRY(hash_check_restart(engine_storage(self->engine), stored_file(next->opened->file), next->hashes.count,
                                   self->error));
    }
    tl_transfer *transfer;
    TRY(tl_transfer_create(self->engine, NULL, &transfer, self->error));
    const tl_status status = run_transfer(self, transfer);
    tl_transfer_destroy(transfer);
    return status;
}

/* Judging. */

static tl_status add_check(verifier *self, checked_file *file, const char *whose, const char *what) {
    tl_error text;
    error_set(&text, TL_OK, "%s%s", whose, what);
    const char *copy = arena_text(&self->memory, text.message, strlen(text.message));
    file->checks[file->result.check_count++] = copy;
    return copy ? TL_OK : OUT_OF_MEMORY(self->error);
}

static tl_status judge_recorded(verifier *self, checked_file *file, const recorded_hash *known, sha256_digest found) {
    const char *name = file->result.name;
    const bool matches = known->hash.kind && memcmp(known->hash.bytes, found.bytes, sizeof found.bytes) == 0;
    if (!matches && known->is_doubtful)
        return text_list_warn(&self->warnings, self->error,
                              "%s does not match %s, which may be another file's. If it is this one's, rename it to "
                              "%s.sha256.",
                              name, known->record, name);
    tl_error message;
    if (!known->hash.kind) {
        error_set(&message, TL_ERROR_FORMAT,
                  "%s does not give one SHA-256 for %s. It should hold 64 hex digits, as sha256sum writes them.",
                  known->record, name);
        return add_damage(self, file, (tl_damage){0}, &message);
    }
    TRY(known->is_hubs ? add_check(self, file, "the hub's ", "SHA-256")
                       : add_check(self, file, "the SHA-256 in ", known->record));
    file->is_intact |= matches;
    if (matches) return TL_OK;
    sha256_digest expected;
    memcpy(expected.bytes, known->hash.bytes, sizeof expected.bytes);
    error_set(&message, TL_ERROR_FORMAT, "%s is damaged: its SHA-256 is %s, and %s has %s. Download it again%s%s.",
              name, sha256_hex(found).text, known->is_hubs ? "the hub" : known->record, sha256_hex(expected).text,
              known->record ? "; or, if you changed it on purpose, delete " : "", known->record ? known->record : "");
    return add_damage(self, file, (tl_damage){0}, &message);
}

static tl_status judge_hashes(verifier *self, checked_file *file) {
    storage_file *stored = stored_file(file->opened->file);
    if (!stored->check) return TL_OK;
    bool matches;
    sha256_digest found;
    TRY(hash_check_result(stored, &matches, &found, self->error));
    for (size_t i = 0; i < file->hashes.count; i++) TRY(judge_recorded(self, file, &file->hashes.items[i], found));
    if (!stored->hash.kind) return TL_OK;
    TRY(add_check(self, file, text_starts_with_any_case(stored->name, "hf://") ? "the hub's " : "the server's ",
                  hash_name(stored->hash.kind)));
    file->is_intact |= matches;
    tl_error message;
    (void)hash_check_failure(stored->name, stored->hash.kind, &message);
    return matches ? TL_OK : add_damage(self, file, (tl_damage){0}, &message);
}

static tl_status judge_members(verifier *self, checked_file *file) {
    const header *table = &file->opened->header;
    if (!file_scan_has_crcs(file->scan)) return TL_OK;
    TRY(add_check(self, file, "its own ", "CRC-32s"));
    for (size_t i = 0, tensor = 0; i < table->member_count; i++) {
        const archive_member *member = &table->members[i];
        if (file_scan_member_matches(file->scan, i)) continue;
        while (tensor < table->tensor_count && table->tensors[tensor].offset < member->offset) tensor++;
        const bool holds =
            tensor < table->tensor_count && table->tensors[tensor].offset < member->offset + member->size;
        const char *name = holds ? table->tensors[tensor].name : NULL;
        tl_error message;
        error_set(&message, TL_ERROR_FORMAT, "%s is damaged: %s \"%s\" does not match its CRC-32. Download it again.",
                  file->result.name, name ? "the storage of tensor" : "its member", name ? name : member->name);
        TRY(add_damage(self, file, (tl_damage){.tensor = name}, &message));
    }
    return TL_OK;
}

/* For FSDP, bitsandbytes declares its 4-bit weights as floats. */
static bool is_packed(const name_table *names, const char *name) {
    char state[1024];
    text_print(state, sizeof state, "%s.quant_state.bitsandbytes__nf4", name);
    if (name_table_find(names, state) != NO_SUCH_NAME) return true;
    text_print(state, sizeof state, "%s.quant_state.bitsandbytes__fp4", name);
    return name_table_find(names, state) != NO_SUCH_NAME;
}

static tl_status judge_tensor(verifier *self, checked_file *file, const tl_tensor *tensor, value_counts found) {
    char counts[80] = "";
    if (found.nans) text_print(counts, sizeof counts, "%" PRIu64 " NaN%s", found.nans, found.nans > 1 ? "s" : "");
    if (found.infinities)
        text_append(counts, sizeof counts, "%s%" PRIu64 " infinit%s", found.nans ? " and " : "", found.infinities,
                    found.infinities > 1 ? "ies" : "y");
    if (!found.nans && may_be_infinite(tensor->name))
        return text_list_warn(&self->warnings, self->error,
                              "tensor \"%s\" has %s, which is usual for a mask or a bound", tensor->name, counts);
    const char *wrapper = file->opened->header.wrapper;
    if (!tensor->rank && wrapper && !text_starts_with(tensor->name, wrapper))
        return text_list_warn(&self->warnings, self->error, "\"%s\", a number outside the model, is not finite",
                              tensor->name);
    tl_error message;
    error_set(&message, TL_ERROR_FORMAT, "%s: tensor \"%s\" has %s%s.%s", file->result.name, tensor->name, counts,
              tl_dtype_describe(tensor->dtype)->quantized ? " among its scales" : "",
              file->is_intact ? " The file matches its hash, so it was saved like that." : "");
    return add_damage(self, file, (tl_damage){.tensor = tensor->name, found.nans, found.infinities}, &message);
}

static tl_status judge_values(verifier *self, checked_file *file) {
    const header *table = &file->opened->header;
    name_table names;
    tl_status status =
        name_table_build(&names, table->tensors, table->tensor_count, sizeof *table->tensors, self->error);
    for (size_t i = 0; i < table->tensor_count && status == TL_OK; i++) {
        const value_counts found = file_scan_counts(file->scan, i);
        if ((found.nans || found.infinities) && !is_packed(&names, table->tensors[i].name))
            status = judge_tensor(self, file, &table->tensors[i], found);
    }
    name_table_release(&names);
    return status;
}

/* Such as a whole pickled model, which is not damaged for that. */
static tl_status judge_unsupported(verifier *self, const checked_file *file) {
    const bool is_judged = file->result.check_count || file->result.damaged;
    tl_error message = {.code = TL_ERROR_UNSUPPORTED};
    text_print(message.message, sizeof message.message, "%s", file->opened->damage);
    error_prefix(&message,
                 "%s: ", is_judged ? "only a hash was checked" : "cannot verify this file without a .sha256 beside it");
    return is_judged ? text_list_add(&self->warnings, message.message, self->error) : error_copy(self->error, &message);
}

static tl_status judge(verifier *self, checked_file *file) {
    const bool is_unsupported = file->opened->header.is_unsupported;
    if (file->opened->damage && !is_unsupported) {
        tl_error message;
        text_print(message.message, sizeof message.message, "%s", file->opened->damage);
        TRY(add_damage(self, file, (tl_damage){0}, &message));
    }
    if (!file->scan) return TL_OK;
    const tl_status failure = file->failed ? file->failure.code : TL_OK;
    if (failure && failure != TL_ERROR_FORMAT && !open_is_read_error(file->opened, failure))
        return error_copy(self->error, &file->failure);
    if (file->opened->file->frames) TRY(add_check(self, file, "its own ", "frame checksums"));
    if (failure) return file->result.damaged ? TL_OK : add_damage(self, file, (tl_damage){0}, &file->failure);
    TRY(judge_hashes(self, file));
    if (is_unsupported) return judge_unsupported(self, file);
    TRY(judge_members(self, file));
    return judge_values(self, file);
}

static tl_status warn_of_unchecked(verifier *self) {
    size_t count = 0;
    const char *first = NULL;
    for (size_t i = 0; i < self->file_count; i++) {
        const tl_verified_file *next = &self->files[i]->result;
        if (!next->check_count && !next->damaged && !count++) first = next->name;
    }
    if (!count) return TL_OK;
    char others[48] = "";
    if (count > 1) text_print(others, sizeof others, " and %zu more", count - 1);
    tl_error message;
    error_set(&message, TL_OK,
              "there is no hash to check %s%s against, so most changed bytes would go unnoticed. Put the publisher's "
              "SHA-256 in %s.sha256.",
              first, others, first);
    return text_list_add(&self->warnings, message.message, self->error);
}

static tl_status verify(verifier *self, const char *source) {
    const tl_status status = open_files(self, source);
    if (status != TL_OK) return status == TL_ERROR_FORMAT ? add_source_damage(self, source) : status;
    TRY(read_files(self));
    for (size_t i = 0; i < self->file_count; i++) TRY(judge(self, self->files[i]));
    TRY(check_whole(self, source));
    return warn_of_unchecked(self);
}

static void pack_report(packer *out, const void *from) {
    const verifier *self = from;
    tl_verify_report *report = packer_add(out, NULL, sizeof *report);
    const tl_verified_file **files = packer_add(out, NULL, self->file_count * sizeof(void *));
    for (size_t i = 0; i < self->file_count; i++) {
        tl_verified_file file = self->files[i]->result;
        file.name = packer_text(out, file.name);
        file.checks = packer_texts(out, file.checks, file.check_count);
        const tl_verified_file *packed = packer_add(out, &file, sizeof file);
        if (files) files[i] = packed;
    }
    const tl_damage **damage = packer_add(out, NULL, self->damage_count * sizeof(void *));
    for (size_t i = 0; i < self->damage_count; i++) {
        tl_damage entry = self->damage[i];
        entry.file = packer_text(out, entry.file);
        entry.message = packer_text(out, entry.message);
        if (entry.tensor) entry.tensor = packer_text(out, entry.tensor);
        const tl_damage *packed = packer_add(out, &entry, sizeof entry);
        if (damage) damage[i] = packed;
    }
    const char *const *warnings = packer_texts(out, (const char *const *)self->warnings.items, self->warnings.count);
    if (report)
        *report = (tl_verify_report){self->bytes,        files,    self->file_count,    damage,
                                     self->damage_count, warnings, self->warnings.count};
}

tl_status tl_verify(tl_engine *engine, const char *source, const tl_verify_options *options, tl_verify_report **report,
                    tl_error *error) {
    TRY(engine_check(engine, error));
    if (!source || !*source)
        return FAIL(error, TL_ERROR_ARGUMENT, "the source is empty: name a file, a folder or a URL");
    tl_error failure;
    verifier self = {.engine = engine, .error = &failure};
    TRY(options_read(&self.options, sizeof self.options, options, "tl_verify_options", error));
    const char *variant = self.options.variant;
    self.open.plan = (open_plan){.engine = engine, .tolerant = true};
    self.open.plan.options = (tl_checkpoint_options){.size = sizeof(tl_checkpoint_options),
                                                     .variant = variant && *variant ? variant : NULL,
                                                     .cache = "",
                                                     .interrupt = self.options.interrupt};
    tl_status status = verify(&self, source);
    if (status == TL_OK && !(*report = pack_into_one_block(pack_report, &self))) status = OUT_OF_MEMORY(&failure);
    tasks_release((engine_task *const *)self.files, self.file_count);
    free((void *)self.files);
    free(self.damage);
    text_list_release(&self.warnings);
    arena_release(&self.memory);
    open_state_release(&self.open);
    return status == TL_OK ? TL_OK : error_copy(error, &failure);
}
