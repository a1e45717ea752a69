#include "launch/filler.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "checkpoint/announce.h"
#include "checkpoint/checkpoint.h"
#include "engine/engine.h"
#include "launch/named.h"
#include "launch/throttle.h"
#include "os/file.h"
#include "os/system.h"
#include "storage/cache/cache.h"

/* A step is what a read of the program's may have to wait for. A network needs many requests in flight. */
static const uint64_t DISK_STEP = 8 * MIB, NETWORK_STEP = 32 * MIB, TRIAL_STEP = 256 * KIB;

static const double SAMPLE_SECONDS = 0.001, RAM_CHECK_SECONDS = 0.1;

/* Of available RAM, which includes the page cache. The program needs the rest. */
static const double MAX_RAM_SHARE = 0.75;

typedef struct filler {
    observer *program;
    tl_engine *engine;
    bool stopped;
    text_list visited;

    uint64_t covered, ram_limit; /* bytes that were cached already count too */
    double ram_checked_at;

    throttle throttle;
    double sampled_at;
    uint64_t their_total;

    /* The file in hand. */
    const char *path;
    uint64_t device;
    bool remote;
} filler;

static bool has_room(filler *self, uint64_t bytes) {
    if (!self->ram_limit || os_now() > self->ram_checked_at + RAM_CHECK_SECONDS) {
        self->ram_limit = (uint64_t)(MAX_RAM_SHARE * (double)os_ram_now().available);
        self->ram_checked_at = os_now();
    }
    self->stopped |= self->covered + bytes > self->ram_limit;
    return !self->stopped;
}

/* A file that the program has opened is left to it: its own reads are faster, and may bypass the page cache. */
static bool is_wanted(filler *self) {
    return !self->stopped && !observer_has_seen(self->program, self->path);
}

static uint64_t their_total(const filler *self, const os_family *family) {
    const os_family_reads reads = os_family_bytes_read(family);
    return self->remote ? larger(reads.from_storage, reads.by_calls) : reads.from_storage;
}

/* Disks cannot be told apart under overlayfs, RAID or LVM, so any wait may be for ours. A network volume can be. */
static void take_sample(filler *self, bool reading, uint64_t finished_bytes) {
    const os_family family = observer_family(self->program);
    const bool shared = !self->remote || observer_runs_from(self->program, self->device);
    const double now = os_now();
    throttle_sample sample = {now - self->sampled_at, reading, shared && os_family_is_blocked(&family), finished_bytes,
                              0};
    if (finished_bytes || !reading) {
        const uint64_t total = their_total(self, &family);
        if (reading) sample.their_bytes = total - smaller(total, self->their_total);
        self->their_total = total;
    }
    self->sampled_at = now;
    throttle_observe(&self->throttle, &sample);
}

static double sample_interval(const filler *self) {
    return SAMPLE_SECONDS * (double)larger(1, observer_family(self->program).count / 2);
}

static tl_status await_step(filler *self, tl_transfer *transfer, uint64_t size, tl_error *error) {
    tl_status status;
    do {
        status = tl_transfer_wait(transfer, sample_interval(self), error);
        take_sample(self, true, status == TL_PENDING ? 0 : size);
    } while (status == TL_PENDING && is_wanted(self));
    return status;
}

static bool read_step(filler *self, storage_file *file, uint64_t offset, uint64_t size) {
    while (throttle_pause(&self->throttle) > 0 && is_wanted(self)) {
        self->stopped |= !os_sidecar_wait(self->program->sidecar, 2 * sample_interval(self), NULL);
        take_sample(self, false, 0);
    }
    const tl_transfer_options options = {
        .size = sizeof options, .io = TL_IO_BUFFERED, .priority = TL_PRIORITY_BACKGROUND};
    tl_transfer *transfer;
    tl_error error;
    if (!is_wanted(self) || tl_transfer_create(self->engine, &options, &transfer, &error) != TL_OK) return false;
    extent *range = malloc(sizeof *range);
    if (range) *range = (extent){.file = file, .offset = offset, .size = size};
    const bool done = range && transfer_add(transfer, IO_DISCARD, range, 1, &error) == TL_OK &&
                      await_step(self, transfer, size, &error) == TL_OK;
    tl_transfer_destroy(transfer);
    return done;
}

/* With a local cache, a read then comes from the copy, or adds to it. NULL on failure. */
static tl_checkpoint *open_file(const filler *self) {
    const tl_checkpoint_options options = {.size = sizeof options, .raw = true};
    tl_checkpoint *opened;
    tl_error error;
    if (tl_checkpoint_open(self->engine, self->path, &options, &opened, &error) != TL_OK) return NULL;
    if (cache_require(checkpoint_file(opened, 0), &error) == TL_OK) return opened;
    tl_checkpoint_close(opened);
    return NULL;
}

/* The engine reads a network volume directly unless it sees that the bytes are cached. Some systems will not say, and
 * some mounts drop a file's pages whenever it is opened. Either would send every byte twice, so a few are tried. */
static bool stays_cached(filler *self, storage_file *file) {
    if (storage_cached_fraction(file, 0, TRIAL_STEP) < 0 || !read_step(self, file, 0, TRIAL_STEP)) return false;
    tl_checkpoint *again = is_wanted(self) ? open_file(self) : NULL;
    const bool stays = again && storage_cached_fraction(checkpoint_file(again, 0), 0, TRIAL_STEP) >= 1;
    tl_checkpoint_close(again);
    return stays;
}

static void read_file(filler *self, storage_file *file) {
    self->remote = volume_is_remote(file->kind);
    take_sample(self, false, 0);
    if (file->kind == VOLUME_RAM || (self->remote && !stays_cached(self, file))) return;
    const uint64_t step = self->remote ? NETWORK_STEP : DISK_STEP;
    for (uint64_t offset = 0; offset < file->size; offset += step) {
        const uint64_t size = smaller(step, file->size - offset);
        if (!has_room(self, size)) return;
        self->covered += size;
        const bool cached = !self->remote && storage_cached_fraction(file, offset, size) >= 1;
        if (!cached && !read_step(self, file, offset, size)) return;
    }
}

static void read_files(filler *self, const text_list *paths) {
    for (size_t i = 0; i < paths->count; i++) {
        self->path = paths->items[i];
        os_stat facts;
        if (path_is_listed(&self->visited, self->path) || text_list_add(&self->visited, self->path, NULL) != TL_OK ||
            os_path_stat(self->path, &facts) || facts.type != OS_REGULAR || facts.size < MIN_PREFETCH_BYTES)
            continue;
        self->device = facts.device;
        const uint64_t before = self->covered;
        tl_checkpoint *opened = is_wanted(self) ? open_file(self) : NULL;
        if (opened) read_file(self, checkpoint_file(opened, 0));
        tl_checkpoint_close(opened);
        if (observer_has_seen(self->program, self->path)) self->covered = before + facts.size; /* it fills the rest */
    }
}

static bool loads_use_page_cache(const tl_engine_options *settings) {
    return settings->io == TL_IO_BUFFERED || (settings->io == TL_IO_AUTO && settings->gds != TL_GDS_PREFER);
}

void filler_run(observer *program, const char *const *command, const text_list *recorded) {
    os_sidecar_lower_priority();
    const tl_engine_options options = {
        .size = sizeof options, .threads = 2, .chunk_size = 4 * MIB, .staging = NETWORK_STEP, .trace = ""};
    filler self = {.program = program, .sampled_at = os_now()};
    if (tl_engine_create(&options, &self.engine, &(tl_error){0}) != TL_OK) return;
    self.stopped = !loads_use_page_cache(engine_settings(self.engine));
    read_files(&self, recorded);
    for (size_t at = 1; command[at] && !self.stopped; at++) {
        text_list named = {0};
        named_files(self.engine, command, at, recorded, &named);
        read_files(&self, &named);
        text_list_release(&named);
    }
    text_list_release(&self.visited);
    tl_engine_destroy(self.engine);
}
