#include "doctor/probes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <tensorlift/launch.h>
#include <tensorlift/measure.h>

#include "base/arithmetic.h"
#include "checkpoint/checkpoint.h"
#include "device/gpu_codec.h"
#include "doctor/comfyui.h"
#include "doctor/verdict.h"
#include "engine/engine.h"
#include "os/thread.h"
#include "storage/gds/conditions.h"

/* How long each measurement lasts, if time allows. Storage matters little to a model that is cached. */
static const double COLD_STORAGE_SECONDS = 2.2, CACHED_STORAGE_SECONDS = 0.4, PCIE_SECONDS = 0.2, SAMPLE_SECONDS = 0.7;

/* What a probe has open. */
typedef struct probe_state {
    const probe_request *request;
    const char *source;
    tl_interrupt interrupt;
    tl_engine *engine;
    tl_checkpoint *checkpoint;
} probe_state;

static const char *text_at(const probe_request *request, size_t offset) {
    return offset ? (const char *)request + offset : NULL;
}

static bool is_past_deadline(void *request) {
    return os_now() > ((const probe_request *)request)->deadline;
}

static tl_status probe_open(probe_state *self, const probe_request *request, tl_error *error) {
    *self = (probe_state){.request = request,
                          .source = text_at(request, request->source),
                          .interrupt = {is_past_deadline, (void *)request}};
    tl_engine_options settings = request->settings;
    settings.cache = text_at(request, request->cache);
    settings.trace = ""; /* or each child would overwrite that of the load in question */
    return tl_engine_create(&settings, &self->engine, error);
}

static void probe_close(probe_state *self) {
    tl_checkpoint_close(self->checkpoint);
    tl_engine_destroy(self->engine);
}

/* `wanted`, or as much of it as leaves time to finish. */
static double allowed_seconds(const probe_state *self, double wanted) {
    return fmax(0.01, fmin(wanted, 0.75 * (self->request->deadline - os_now())));
}

/* Bypasses the local cache, since reading through it would fill it. */
static tl_status open_source(probe_state *self, tl_error *error) {
    const probe_request *request = self->request;
    const tl_checkpoint_options options = {.size = sizeof options,
                                           .variant = text_at(request, request->variant),
                                           .cache = "",
                                           .interrupt = self->interrupt};
    return tl_checkpoint_open(self->engine, self->source, &options, &self->checkpoint, error);
}

static void record_source(const probe_state *self, source_facts *out) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(self->checkpoint);
    const tl_engine_options *settings = engine_settings(self->engine);
    out->opened = true;
    out->remote = info->remote;
    out->bytes = info->bytes;
    out->tensors = info->tensor_count;
    out->files = info->file_count;
    out->direct = settings->io >= TL_IO_DIRECT;
    out->buffered = settings->io == TL_IO_BUFFERED;
    if (info->original_bytes > info->compressed_bytes)
        out->saving =
            (double)(info->original_bytes - info->compressed_bytes) / (double)larger(info->bytes, info->original_bytes);
    out->has_cache = settings->cache && *settings->cache;

    os_file file;
    out->mounted =
        info->file_count && checkpoint_file(self->checkpoint, 0)->has_modes && os_file_open(info->files[0], &file) == 0;
    if (!out->mounted) return;
    os_file_mount(file, true, &out->mount);
    os_file_close(file);
}

static tl_status time_storage(probe_state *self, double seconds, source_facts *out, tl_error *error) {
    read_timing timing;
    const tl_status status =
        checkpoint_time_reads(self->checkpoint, TL_IO_DIRECT, seconds, &self->interrupt, &timing, error);
    if (status != TL_OK) return status == TL_ERROR_UNSUPPORTED ? TL_OK : status;

    const timed_bytes later = {timing.all.bytes - timing.early.bytes, timing.all.seconds - timing.early.seconds};
    const bool steady = later.bytes > 0 && later.seconds > timing.early.seconds;
    out->warm_up = steady ? timing.early : timing.all;
    out->rate = steady ? later.bytes / later.seconds : timing.all.bytes / timing.all.seconds;
    return TL_OK;
}

/* `share` is the part of the usual time that it may take. */
static tl_status measure_source(probe_state *self, double share, source_facts *out, tl_error *error) {
    const double start = os_now();
    TRY(open_source(self, error));
    out->header_seconds = os_now() - start;
    record_source(self, out);
    if (!out->bytes) return TL_OK;

    double fraction;
    const tl_status probed = tl_measure_cached(self->checkpoint, &self->interrupt, &fraction, error);
    if (probed != TL_OK && probed != TL_ERROR_UNSUPPORTED) return probed;
    if (probed == TL_OK) out->cached = fraction;

    const bool cached = cached_fraction(out) > 0.99;
    const double seconds = allowed_seconds(self, share * (cached ? CACHED_STORAGE_SECONDS : COLD_STORAGE_SECONDS));
    return time_storage(self, seconds, out, error);
}

/* The file systems that hold models, as far as there is room for them. */
static size_t count_volumes(const comfyui_facts *comfyui) {
    size_t count = 0;
    for (size_t i = 0; i < comfyui->count && count < COUNT_OF(comfyui->volumes); i++) {
        size_t first = 0;
        while (comfyui->models[first].file.device != comfyui->models[i].file.device) first++;
        count += first == i;
    }
    return count;
}

static tl_status measure_volumes(probe_state *self, storage_facts *out, tl_error *error) {
    comfyui_facts *comfyui = &out->comfyui;
    const size_t volumes = count_volumes(comfyui);
    for (size_t i = 0; i < comfyui->count && comfyui->volume_count < volumes; i++) {
        model_facts *model = &comfyui->models[i];
        if (volume_of(comfyui, model)) continue;
        volume_facts *volume = &comfyui->volumes[comfyui->volume_count];
        *volume = (volume_facts){.device = model->file.device, .source.cached = -1};
        memcpy(volume->path, model->path, sizeof volume->path);
        self->source = model->path;
        const tl_status status = measure_source(self, 1.0 / (double)volumes, &volume->source, error);
        tl_checkpoint_close(self->checkpoint);
        self->checkpoint = NULL;

        if (status == TL_ERROR_CANCELLED || status == TL_ERROR_TIMEOUT) return status;
        model->unreadable = status != TL_OK;
        if (model->unreadable)
            ADD_FINDING(&comfyui->problems, "models", "", "%s", error->message);
        else if (comfyui->volume_count++ == 0)
            out->source = volume->source;
    }
    return TL_OK;
}

static tl_status measure_storage(probe_state *self, storage_facts *out, tl_error *error) {
    TRY(comfyui_find_models(self->source, &out->comfyui, error));
    return out->comfyui.found ? measure_volumes(self, out, error) : measure_source(self, 1, &out->source, error);
}

tl_status probe_source(const void *argument, void *result, tl_error *error) {
    source_facts *out = &((storage_facts *)result)->source;
    probe_state self;
    TRY(probe_open(&self, argument, error));
    const double start = os_now();
    const tl_status status = measure_storage(&self, result, error);
    probe_close(&self);

    if (status == TL_ERROR_CANCELLED)
        error_set(error, TL_ERROR_TIMEOUT, "the storage did not %s within %s",
                  out->opened ? "finish a read" : "give the model's headers", time_text(os_now() - start).text);
    else if (status != TL_ERROR_TIMEOUT && (status == TL_OK || !out->opened))
        return status;
    out->failure = *error;
    return TL_OK;
}

/* A sample is part of a real load, the only way to count set-up, allocation and the CPU cores available. It holds a
 * small part of the device's memory at a time, and stays zero if the device is full. */

/* Fewer bytes than this give the start-up cost, but no throughput. */
#define SAMPLE_EXTENT_BYTES (32 * MIB)

/* The first pass starts the workers and pins their buffers. Later ones are larger, so that their start and their end,
 * when workers idle, count for little. */
#define FIRST_PASS_BYTES (256 * MIB)
#define MAX_PASS_BYTES (2 * GIB)
enum { MAX_EXTENTS = 1 << 16, ALIGNMENT = 256 };

typedef struct sampler {
    tl_engine *engine;
    tl_device *device;
    double deadline;
    const tl_checkpoint *checkpoint; /* if it is NULL, the bytes come from `memory` */
    size_t tensor;
    storage_file *memory;
    uint64_t offset; /* within the tensor, or in all that comes from memory */
    uint64_t end;    /* the model's size */
} sampler;

/* These give the next extent of up to `max_bytes`, which is empty if it is not cached; false when there is none. */
static bool next_cached_extent(sampler *self, uint64_t max_bytes, extent *next) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(self->checkpoint);
    if (self->tensor == info->tensor_count) return false;
    const tl_tensor *tensor = info->tensors[self->tensor];
    next->file = checkpoint_file(self->checkpoint, tensor->file);
    next->offset = tensor->offset + self->offset;
    next->size = smaller(tensor->bytes - self->offset, max_bytes);

    self->offset += next->size;
    if (self->offset == tensor->bytes) self->tensor++, self->offset = 0;
    if (next->size && storage_cached_fraction(next->file, next->offset, next->size) < 1) next->size = 0;
    return true;
}

static bool next_memory_extent(sampler *self, uint64_t max_bytes, extent *next) {
    next->file = self->memory;
    next->size = smaller(self->end - self->offset, max_bytes);
    self->offset += next->size;
    return next->size > 0;
}

/* Lays out the next extents in a block of up to `capacity` bytes, and returns how many there are. It finds
 * the first even after the deadline, which on a busy machine can pass while the source opens. */
static size_t plan_pass(sampler *self, uint64_t capacity, extent *extents) {
    size_t count = 0;
    for (uint64_t used = 0; used < capacity && count < MAX_EXTENTS && (!count || os_now() < self->deadline);) {
        extent next = {.memory = {.device = self->device, .offset = used}};
        const uint64_t max_bytes = smaller(SAMPLE_EXTENT_BYTES, capacity - used);
        if (!(self->checkpoint ? next_cached_extent : next_memory_extent)(self, max_bytes, &next)) break;
        if (next.size) extents[count++] = next;
        used = round_up(used + next.size, ALIGNMENT);
    }
    return count;
}

/* Takes ownership of `extents`. */
static tl_status read_extents(const sampler *self, extent *extents, size_t count, tl_error *error) {
    const tl_engine_options *settings = engine_settings(self->engine);
    const bool chooses = settings->io == TL_IO_AUTO && settings->gds != TL_GDS_PREFER;
    const tl_transfer_options options = {
        .size = sizeof options, .io = chooses ? TL_IO_AUTO : TL_IO_BUFFERED, .total_bytes = self->end};
    tl_transfer *transfer = NULL;
    tl_status status = tl_transfer_create(self->engine, &options, &transfer, error);
    if (status == TL_OK)
        status = transfer_add(transfer, IO_READ, extents, count, error);
    else
        free(extents);
    if (status == TL_OK) status = transfer_finish(transfer, NULL, error);
    tl_transfer_destroy(transfer);
    return status;
}

/* `pass` stays zero when nothing is left, or the device is full. */
static tl_status time_pass(sampler *self, uint64_t capacity, timed_bytes *pass, tl_error *error) {
    extent *extents = malloc(MAX_EXTENTS * sizeof *extents);
    if (!extents) return OUT_OF_MEMORY(error);
    const size_t count = plan_pass(self, capacity, extents);
    const uint64_t needed = count ? extents[count - 1].memory.offset + extents[count - 1].size : 0;

    const double start = os_now();
    tl_memory block;
    if (!needed || tl_memory_allocate(self->device, needed, &block, NULL) != TL_OK) {
        free(extents);
        return TL_OK;
    }
    for (size_t i = 0; i < count; i++) {
        extents[i].memory.base = block.base;
        pass->bytes += (double)extents[i].size;
    }
    const tl_status status = read_extents(self, extents, count, error);
    pass->seconds = os_now() - start;
    tl_memory_free(block);
    return status;
}

static timed_bytes sum(timed_bytes a, timed_bytes b) {
    return (timed_bytes){a.bytes + b.bytes, a.seconds + b.seconds};
}

/* The engine has moved nothing but the sample. */
static tl_status record_paths(tl_engine *engine, load_sample *sample, tl_error *error) {
    tl_stats *stats;
    TRY(tl_engine_stats(engine, &stats, error));
    uint64_t all = 0, zero_copy = 0, most = 0;
    for (size_t i = 0; i < stats->path_count; i++) {
        const tl_path *path = stats->paths[i];
        const char *why = strstr(path->reason, NO_ZERO_COPY);
        all += path->bytes;
        if (!strcmp(path->io, "zero-copy")) zero_copy += path->bytes;
        if (!why || path->bytes <= most) continue;
        most = path->bytes;
        text_print(sample->why_staged, sizeof sample->why_staged, "%s", why + strlen(NO_ZERO_COPY));
    }
    sample->zero_copy = (double)zero_copy / (double)larger(all, 1);
    tl_free(stats);
    return TL_OK;
}

static tl_status take_sample(sampler *self, load_sample *sample, tl_error *error) {
    const tl_device_info *info = tl_device_describe(self->device);
    const uint64_t spare = info->kind == TL_DEVICE_DISCRETE ? info->memory : os_ram_now().available;
    const uint64_t largest = clamped(spare / 16, SAMPLE_EXTENT_BYTES, MAX_PASS_BYTES);

    timed_bytes later = {0};
    for (uint64_t capacity = smaller(FIRST_PASS_BYTES, largest); capacity >= SAMPLE_EXTENT_BYTES;) {
        timed_bytes pass = {0};
        TRY(time_pass(self, capacity, &pass, error));
        if (pass.bytes == 0) break;
        if (sample->all.bytes > 0) later = sum(later, pass);
        sample->all = sum(sample->all, pass);

        const double left = self->deadline - os_now();
        capacity = left > 0 ? smaller(largest, (uint64_t)(left * pass.bytes / pass.seconds)) : 0;
    }
    const timed_bytes steady = later.bytes >= SAMPLE_EXTENT_BYTES ? later : sample->all;
    if (steady.bytes >= SAMPLE_EXTENT_BYTES) sample->rate = steady.bytes / steady.seconds;
    return record_paths(self->engine, sample, error);
}

static tl_status sample_from_memory(sampler *self, load_sample *sample, tl_error *error) {
    void *pages;
    TRY(os_pages_allocate(SAMPLE_EXTENT_BYTES, true, &pages, error));
    tl_status status = storage_open_memory(pages, SAMPLE_EXTENT_BYTES, &self->memory, error);
    if (status == TL_OK) status = take_sample(self, sample, error);
    storage_release(self->memory);
    os_pages_free(pages, SAMPLE_EXTENT_BYTES);
    return status;
}

/* Loads the tensors that are in the page cache; or, if there are too few, bytes from host memory. */
static tl_status time_load(probe_state *self, tl_device *device, load_sample *sample, tl_error *error) {
    const source_facts *source = &self->request->model;
    const double cached = cached_fraction(source);
    sample->of_model = cached >= 1 || cached * (double)source->bytes >= SAMPLE_EXTENT_BYTES;
    if (sample->of_model) TRY(open_source(self, error));
    if (sample->of_model && source->saving > 0) /* compiling a kernel would use up the sample's time */
        (void)gpu_codec_wait(device, &lossless_codec, CODEC_DECODE, allowed_seconds(self, SAMPLE_SECONDS), NULL);
    const double seconds = allowed_seconds(self, 2 * SAMPLE_SECONDS) / 2; /* freeing takes time too */
    sampler from = {self->engine, device, os_now() + seconds, self->checkpoint, .end = source->bytes};
    return sample->of_model ? take_sample(&from, sample, error) : sample_from_memory(&from, sample, error);
}

static tl_status measure_device(probe_state *self, device_facts *out, tl_error *error) {
    const double start = os_now();
    tl_device *device;
    TRY(tl_device_open(self->engine, text_at(self->request, self->request->device), &device, error));
    out->start_seconds = os_now() - start;

    const tl_device_info *info = tl_device_describe(device);
    out->kind = info->kind;
    text_print(out->label, sizeof out->label, "%s", info->as[0]);
    text_print(out->name, sizeof out->name, "%s", info->name);
    out->memory = info->memory;
    out->numa_node = *info->pci ? os_pci_numa_node(info->pci) : -1;

    /* First, so that it pays for the engine's start-up as a real load does. */
    if (self->request->sampled) TRY(time_load(self, device, &out->sample, error));
    TRY(tl_measure_link(device, allowed_seconds(self, PCIE_SECONDS), NULL, &out->rate, error));
    if (*info->pci) out->pci = os_pci_link_now(info->pci); /* before power saving lowers its speed */

    tl_stats *stats;
    TRY(tl_engine_stats(self->engine, &stats, error));
    if (stats->warning_count) text_print(out->warning, sizeof out->warning, "%s", stats->warnings[0]);
    tl_free(stats);
    return TL_OK;
}

tl_status probe_device(const void *argument, void *result, tl_error *error) {
    probe_state self;
    TRY(probe_open(&self, argument, error));
    const tl_status status = measure_device(&self, result, error);
    probe_close(&self);
    return status;
}

tl_status probe_gpus(const void *argument, void *result, tl_error *error) {
    enum { MAX_LISTED = 16 };
    (void)argument;
    tl_device_list *list;
    TRY(tl_devices(&list, error));
    for (size_t i = 0; i < list->count && i < MAX_LISTED; i++) {
        const tl_device_info *device = list->devices[i];
        ADD_FINDING(
            result, "GPU", "", "%s is %s, with %s%s", device->as[0], device->name, tl_size_format(device->memory).text,
            device->kind == TL_DEVICE_SOFTWARE ? "; it is emulated on the CPU, so --device auto never picks it" : "");
    }
    if (!list->count) ADD_FINDING(result, "GPU", "", "none is visible through CUDA, HIP or Vulkan");
    for (size_t i = 0; i < list->warning_count; i++)
        ADD_FINDING(result, "GPU", "Repair or remove that driver.", "%s", list->warnings[i]);
    tl_free(list);
    return TL_OK;
}

/* A "disk" condition is only there for a file system that supports GDS, whatever its mount options. */
static bool gds_is_possible(const gds_verdict *gds) {
    bool supported = true;
    for (const gds_condition *next = gds->conditions; next < gds->conditions + gds->count; next++) {
        if (!strcmp(next->name, "system") && !next->met) return false;
        if (!strcmp(next->name, "file system")) supported = next->met;
        if (!strcmp(next->name, "disk")) supported = true;
    }
    return supported;
}

tl_status probe_gds(const void *argument, void *result, tl_error *error) {
    gds_facts *out = result;
    probe_state self;
    TRY(probe_open(&self, argument, error));
    const tl_engine_options *settings = engine_settings(self.engine);
    out->requested = settings->io >= TL_IO_GDS || settings->gds == TL_GDS_PREFER;
    const bool off = settings->gds == TL_GDS_OFF;
    probe_close(&self);

    const char *source = text_at(self.request, self.request->source);
    const bool url = source && strstr(source, "://");
    gds_verdict gds;
    TRY(gds_examine(url ? NULL : source, &gds, error));
    out->possible = !off && !url && gds_is_possible(&gds);
    ADD_FINDING(&out->conditions, "GDS", "", "GPUDirect Storage %s",
                gds_first_unmet(&gds) ? "is not ready, so loads pass through RAM. It is optional" : "is ready");
    for (size_t i = 0; i < gds.count; i++) {
        const gds_condition *condition = &gds.conditions[i];
        char topic[sizeof((finding *)NULL)->topic];
        text_print(topic, sizeof topic, "GDS %s", condition->name);
        ADD_FINDING(&out->conditions, topic, condition->fix, "%s: %s", condition->met ? "yes" : "no",
                    condition->finding);
    }
    return TL_OK;
}

tl_status probe_allocator(const void *argument, void *result, tl_error *error) {
    (void)argument;
    tl_allocator_advice *advice;
    TRY(tl_allocator_advise(NULL, &advice, error));
    ADD_FINDING(result, "allocator",
                advice->set ? "`tensorlift run --cuda-malloc` and tensorlift.configure_allocator() turn it on."
                            : advice->warning,
                "PyTorch's cudaMallocAsync %s: %s",
                advice->set       ? "can be used"
                : advice->enabled ? "is on"
                                  : "stays off",
                advice->reason);
    tl_free(advice);
    return TL_OK;
}
