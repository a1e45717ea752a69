/* Opening and closing a store, and its statistics. */
#include <math.h>
#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/options.h"
#include "device/gpu_codec.h"
#include "device/gpu_kernel.h"
#include "engine/settings.h"
#include "kv/store.h"
#include "os/system.h"

static const uint64_t DEFAULT_QUEUE = 8 * GIB, MAX_DEFAULT_MIN_FREE = 4 * GIB;

/* A smaller capacity is surely a count of gigabytes. */
static const uint64_t MIN_CAPACITY = 2048;

/* Tasks at once in a folder, and in all. Dead folders can strand them all, and must leave half of the engine's workers.
 */
enum { LOCAL_TASKS = 16, REMOTE_TASKS = 64, TOTAL_TASKS = 96, MIN_TASKS = 2 };

void kv_set_last_error(tl_kv *store, const tl_error *error) {
    os_lock(&store->lock);
    store->stats.last_error = *error;
    os_unlock(&store->lock);
}

/* Until they have loaded, the CPU does their work. With GPUDirect Storage it cannot, so then this waits. */
bool kv_load_kernels(const tl_kv *store, tl_device *device) {
    (void)gpu_kernel_wait(device, ROWS_KERNEL, 0, NULL);
    for (codec_direction way = 0; way < CODEC_DIRECTIONS; way++) gpu_kernels_prepare(device, &lossless_codec, way);
    for (codec_direction way = 0; way < CODEC_DIRECTIONS && io_is_on_device(store->options.io); way++)
        if (gpu_codec_wait_rows(device, &lossless_codec, way, INFINITY, NULL) != TL_OK) return false;
    return true;
}

tl_status kv_pin_ram(tl_kv *store, tl_device *device, tl_error *error) {
    if (!store->options.ram || store->pinned) return TL_OK;
    storage_file *file = NULL;
    os_lock(&store->pinning);
    const tl_status status = store->pinned ? TL_OK : pinned_allocate(device, store->options.ram, &file, error);
    if (status == TL_OK && file) store->pinned = file;
    os_unlock(&store->pinning);
    if (status != TL_OK)
        error_prefix(error, "cannot give the KV store %s of RAM: ", tl_size_format(store->options.ram).text);
    return status;
}

static tl_status read_options(tl_engine *engine, const tl_kv_options *given, tl_kv_options *options, tl_error *error) {
    TRY(engine_check(engine, error));
    TRY(options_read(options, sizeof *options, given, "tl_kv_options", error));
    TRY(io_check(options->io, error));
    if (!options->name_space.size || !options->name_space.bytes)
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "a KV store needs a namespace, which stands for the weights, dtype, layout and parallelism");
    if (options->capacity && options->capacity < MIN_CAPACITY)
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "a KV store's capacity counts bytes, and %s is too little. Give a size such as \"500GiB\", or 0 "
                    "for no limit",
                    tl_size_format(options->capacity).text);
    if (!(options->timeout >= 0)) return FAIL(error, TL_ERROR_ARGUMENT, "a KV store's timeout cannot be negative");
    if (options->device && options->device->engine != engine)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s was opened on another engine", options->device->label);
    if (!options->io) options->io = engine_settings(engine)->io;
    if (options->timeout == 0) options->timeout = engine_settings(engine)->timeout;
    if (!options->queue) options->queue = DEFAULT_QUEUE;
    return TL_OK;
}

static void set_up_folder(tl_kv *self, size_t number) {
    const shared_folder *facts = &self->paths.items[number];
    const uint64_t asked = self->options.min_free, total = facts->space.total;
    kv_folder *folder = &self->folders[number];
    *folder =
        (kv_folder){.path = facts->path, .number = number, .remote = facts->remote, .scan.interval.to = -INFINITY};
    folder->tasks.limit =
        (unsigned)clamped(TOTAL_TASKS / self->paths.count, MIN_TASKS, facts->remote ? REMOTE_TASKS : LOCAL_TASKS);
    folder->space.min_free = asked ? asked : smaller(total / 20, MAX_DEFAULT_MIN_FREE);
    folder->space.free = total ? facts->space.free : UINT64_MAX / 2;
    for (size_t i = 0; i < KV_KINDS; i++) kv_list_init(&folder->items.queues[i]);
}

static tl_status set_up(tl_kv *self, tl_error *error) {
    const tl_kv_options *options = &self->options;
    TRY(kv_folders_open(self->engine, options->folders, options->folder_count,
                        options->share ? KV_CREATE_SHARED : KV_CREATE_PRIVATE, &options->interrupt, &self->paths,
                        error));
    if (io_is_on_device(options->io)) TRY(kv_folders_probe_gds(&self->paths, options, error));
    if (options->ram) TRY(tl_device_open(self->engine, "cpu", &self->host, error));
    if (options->device) kv_load_kernels(self, options->device);
    if (options->device) TRY(kv_pin_ram(self, options->device, error));
    TRY(kv_index_init(&self->index, self->paths.count, error));
    self->index.own_ns = kv_name_of(&self->name_space, (tl_kv_key){0}).ns;
    if (!(self->folders = calloc(self->paths.count, sizeof *self->folders))) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < self->paths.count; i++) set_up_folder(self, i);
    return os_thread_start(&self->loop.thread, "tensorlift-kv", kv_loop_run, self, error);
}

/* Frees what tasks never touch. */
static void release_contents(tl_kv *self) {
    storage_release(self->pinned);
    kv_ram_release(&self->ram);
    kv_index_release(&self->index);
}

void kv_free(tl_kv *store) {
    free(store->folders);
    kv_folders_release(&store->paths);
    os_condition_destroy(&store->loop.wake);
    os_mutex_destroy(&store->lock);
    os_mutex_destroy(&store->pinning);
    free(store);
}

tl_status tl_kv_open(tl_engine *engine, const tl_kv_options *options, tl_kv **store, tl_error *error) {
    tl_kv_options chosen;
    TRY(read_options(engine, options, &chosen, error));
    tl_kv *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    self->engine = engine;
    self->options = chosen;
    self->name_space = sha256(chosen.name_space.bytes, chosen.name_space.size);
    self->clock_offset = os_date() - os_now();
    os_random(&self->writer, sizeof self->writer);
    os_mutex_init(&self->pinning);
    os_mutex_init(&self->lock);
    os_condition_init(&self->loop.wake);
    kv_list_init(&self->loop.jobs);
    kv_list_init(&self->loop.new_jobs);
    kv_ram_init(&self->ram, chosen.ram);

    const tl_status status = set_up(self, error);
    if (status == TL_OK) {
        *store = self;
    } else {
        release_contents(self);
        kv_free(self);
    }
    return status;
}

void tl_kv_close(tl_kv *store) {
    if (!store || engine_check(store->engine, NULL) != TL_OK) return;
    atomic_store(&store->loop.closing.cancelled, true);
    os_lock(&store->lock);
    kv_loop_wake(store);
    os_unlock(&store->lock);
    os_thread_join(store->loop.thread);
    release_contents(store);
    kv_loop_close(store);
}

const char *tl_kv_result_name(tl_kv_result result) {
    static const char *const names[KV_RESULTS] = {"ok",   "pending", "absent", "damaged", "foreign",   "vanished",
                                                  "full", "busy",    "failed", "timeout", "cancelled", "skipped"};
    return (size_t)result < COUNT_OF(names) ? names[result] : NULL;
}

static const tl_kv_counts *pack_counts(packer *out, const kv_counts *counts) {
    const tl_kv_counts packed = {.results = packer_add(out, counts->results, sizeof counts->results),
                                 .result_count = KV_RESULTS,
                                 .jobs = counts->jobs,
                                 .bytes = counts->bytes,
                                 .seconds = counts->seconds,
                                 .busy_seconds = counts->busy_seconds};
    return packer_add(out, &packed, sizeof packed);
}

static void pack_stats(packer *out, const void *from) {
    const tl_kv *store = from;
    tl_kv_report *packed = packer_add(out, NULL, sizeof *packed), stats = store->stats.totals;
    stats.puts = pack_counts(out, &store->stats.counts[KV_PUT]);
    stats.gets = pack_counts(out, &store->stats.counts[KV_GET]);
    stats.lookups = pack_counts(out, &store->stats.counts[KV_LOOKUP]);
    stats.last_error = packer_text(out, store->stats.last_error.message);
    if (packed) *packed = stats;
}

tl_status tl_kv_stats(tl_kv *store, tl_kv_report **report, tl_error *error) {
    TRY(engine_check(store->engine, error));
    os_lock(&store->lock);
    *report = pack_into_one_block(pack_stats, store);
    os_unlock(&store->lock);
    return *report ? TL_OK : OUT_OF_MEMORY(error);
}
