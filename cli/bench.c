/* tensorlift bench */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "json.h"
#include "loader.h"
#include "output.h"
#include "settings.h"
#include "system.h"

static const double LINK_SECONDS = 0.3, STORAGE_SECONDS = 1;
enum { LOCAL_ROUNDS = 3, SCRATCH_BYTES = 1 << 30, NEW_MEMORY_BYTES = 256 << 20, NEW_MEMORY_STEP = 32 << 20 };

/* A first load that outran new memory by this much found memory that had just been freed. */
static const double FOUND_USED_MEMORY = 1.5;

typedef struct bench_job {
    load_request request;
    uint32_t rounds;
    uint64_t scratch_bytes;
    bool wants_json;

    source from;
    loader load;
    tl_device *device;
    double link, storage;            /* peak bandwidth, in bytes per second */
    double new_memory, freed_memory; /* the same for the CPU, whose loads wait for their pages; else 0 */
    struct round {
        double cached; /* negative if the system does not tell */
        double seconds, rate, peak;
        const char *limit;
        tl_stats *stats;
    } * results;
} bench_job;

/* Of the bytes that bypassed the page cache. */
static double direct_fraction(const struct round *result) {
    double direct = 0;
    for (size_t i = 0; i < result->stats->path_count; i++) {
        const tl_path *path = result->stats->paths[i];
        if (strcmp(path->io, "buffered") != 0 && strcmp(path->io, "cache") != 0) direct += (double)path->bytes;
    }
    return direct / (double)result->stats->bytes;
}

/* Copies into an allocation that has no pages yet. Gives the rate of the `best` step, or else of all. */
static tl_status measure_allocated(const bench_job *job, bool best, double *rate, tl_error *error) {
    const uint64_t bytes = job->load.bytes < NEW_MEMORY_BYTES ? job->load.bytes : NEW_MEMORY_BYTES;
    const uint64_t step = bytes < NEW_MEMORY_STEP ? bytes : NEW_MEMORY_STEP;
    void *from = malloc(step);
    if (!from) return OUT_OF_MEMORY(error);
    memset(from, 1, step);
    tl_memory block = {0};
    tl_status status = tl_memory_allocate(job->device, bytes, &block, error);
    double steps = 0, total = 0, least = INFINITY;
    for (tl_memory next = block; status == TL_OK && next.offset + step <= block.offset + bytes; next.offset += step) {
        const double start = now();
        status =
            stop_asked() ? FAIL(error, TL_ERROR_CANCELLED, "interrupted") : tl_memory_write(next, from, step, error);
        const double seconds = now() - start;
        steps++, total += seconds, least = fmin(least, seconds);
    }
    *rate = (double)step / (best ? least : total / steps);
    tl_memory_free(block);
    free(from);
    return status;
}

/* A virtual machine's host may supply each page at its first use, at a tenth of the speed of reusing one. Later loads
 * get the pages that the one before freed. */
static void limit_by_allocation(const bench_job *job, struct round *result) {
    const bool is_new = result == job->results && result->rate <= FOUND_USED_MEMORY * job->new_memory;
    const double peak = is_new ? job->new_memory : job->freed_memory;
    if (peak >= result->peak) return;
    result->peak = peak;
    result->limit = is_new ? "new memory" : "freed memory";
}

/* Reads and copies overlap, so the slower of the two is the limit. Only uncached bytes are read. */
static void find_peak(const bench_job *job, struct round *result) {
    const double cold = fmax(direct_fraction(result), 1 - fmax(result->cached, 0));
    const bool storage_limits = job->storage < job->link * cold;
    result->peak = storage_limits ? job->storage / cold : job->link;
    result->limit = storage_limits ? "storage" : "link";
}

static tl_status run_round(bench_job *job, struct round *result, tl_error *error) {
    const tl_status probed = tl_measure_cached(job->from.checkpoint, &on_stop, &result->cached, error);
    if (probed == TL_ERROR_UNSUPPORTED) result->cached = -1;
    if (probed != TL_OK && probed != TL_ERROR_UNSUPPORTED) return probed;

    TRY(loader_run(&job->load, error));
    result->seconds = job->load.seconds;
    result->rate = (double)job->load.stored_bytes / job->load.seconds;
    result->stats = job->load.stats;
    job->load.stats = NULL;
    if (result == job->results) print_warnings(result->stats->warnings, result->stats->warning_count);
    return TL_OK;
}

/* The loads come first, so that the first of them pays for the set-up as a real one does. */
static tl_status measure(bench_job *job, tl_error *error) {
    if (!job->rounds) job->rounds = job->from.info->remote ? 1 : LOCAL_ROUNDS;
    job->results = calloc(job->rounds, sizeof *job->results);
    if (!job->results) return OUT_OF_MEMORY(error);
    const bool on_cpu = tl_device_describe(job->device)->kind == TL_DEVICE_CPU;
    for (uint32_t i = 0; i < job->rounds; i++) {
        TRY(run_round(job, &job->results[i], error));
        if (on_cpu && i == 0)
            TRY(measure_allocated(job, false, &job->new_memory, error)); /* while the load holds its own */
    }

    loader_unload(&job->load);
    if (on_cpu) TRY(measure_allocated(job, true, &job->freed_memory, error));
    TRY(tl_measure_link(job->device, LINK_SECONDS, &on_stop, &job->link, error));
    TRY(tl_measure_storage(job->from.checkpoint, STORAGE_SECONDS, &on_stop, &job->storage, error));
    for (uint32_t i = 0; i < job->rounds; i++) {
        find_peak(job, &job->results[i]);
        if (on_cpu) limit_by_allocation(job, &job->results[i]);
    }
    return TL_OK;
}

static void print_json(const bench_job *job) {
    json out = {0};
    json_open(&out, NULL, '{');
    json_text(&out, "device", tl_device_describe(job->device)->as[0]);
    json_count(&out, "bytes", job->load.stored_bytes);
    json_number(&out, "link_rate", job->link);
    json_number(&out, "storage_rate", job->storage);
    json_measured(&out, "new_memory_rate", job->new_memory > 0 ? job->new_memory : -1);
    json_measured(&out, "freed_memory_rate", job->freed_memory > 0 ? job->freed_memory : -1);
    json_open(&out, "loads", '[');
    for (const struct round *result = job->results; result < job->results + job->rounds; result++) {
        json_open(&out, NULL, '{');
        json_number(&out, "seconds", result->seconds);
        json_number(&out, "rate", result->rate);
        json_measured(&out, "cached", result->cached);
        json_text(&out, "limit", result->limit);
        json_number(&out, "share", result->rate / result->peak);
        json_paths(&out, result->stats, false);
        json_close(&out, '}');
    }
    json_close(&out, ']');
    json_close(&out, '}');
}

static void print_report(const bench_job *job) {
    const tl_device_info *device = tl_device_describe(job->device);
    const bool on_cpu = device->kind == TL_DEVICE_CPU;
    printf("Loaded %zu tensor%s, %s, onto %s (", job->load.count, plural(job->load.count),
           tl_size_format(job->load.stored_bytes).text, device->as[0]);
    print_text(stdout, device->name);
    const char *link = device->kind == TL_DEVICE_DISCRETE ? "PCIe" : "memory";
    puts(")\n\nThis machine's peak bandwidth");
    printf("  %-12s %10s  %s\n", link, rate_text(job->link).text,
           on_cpu ? "copies within RAM, on every CPU core" : "copies from RAM to the GPU, with no file reads");
    if (on_cpu) {
        printf("  freed memory %10s  the same into a new allocation, of pages that were just freed\n",
               rate_text(job->freed_memory).text);
        printf("  new memory   %10s  the same, of pages that were idle, as in a first load\n",
               rate_text(job->new_memory).text);
    }
    printf("  storage      %10s  reads of these files, with no copies\n", rate_text(job->storage).text);
    puts("\nLoad throughput, allocation included");
    for (uint32_t i = 0; i < job->rounds; i++) {
        const struct round *result = &job->results[i];
        printf("  load %-7u %10s  %.0f%% of the %s peak, in %s", i + 1, rate_text(result->rate).text,
               100 * result->rate / result->peak, strcmp(result->limit, "link") ? result->limit : link,
               time_text(result->seconds).text);
        if (result->cached >= 0) printf(", %.0f%% in the page cache", 100 * result->cached);
        putchar('\n');
    }
    const struct round *first = job->results;
    if (!job->from.info->remote && first->cached >= 0 && first->cached < 0.5 && direct_fraction(first) < 0.5)
        puts("\nLoad 1 also filled the page cache, for a quick second start. `--io direct` leaves that work out.");
}

/* The checkpoint that is written when the user names none. Every tensor repeats one block of noise, which a file system
 * cannot compress. */
enum { TENSORS = 64, NOISE_BYTES = 8 << 20 };

typedef struct scratch {
    uint64_t tensor_bytes;
    uint64_t *noise;
    tl_device *cpu;
    tl_writer *writer;
    tl_transfer *transfer;
} scratch;

static tl_status make_noise(scratch *self, tl_error *error) {
    self->noise = malloc(NOISE_BYTES);
    if (!self->noise) return OUT_OF_MEMORY(error);
    uint64_t state = 1;
    for (size_t i = 0; i < NOISE_BYTES / sizeof *self->noise; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        self->noise[i] = state ^ state >> 32;
    }
    return TL_OK;
}

static tl_status declare_tensors(scratch *self, tl_engine *engine, const char *path, tl_error *error) {
    char names[TENSORS][24];
    tl_declaration tensors[TENSORS];
    for (int i = 0; i < TENSORS; i++) {
        snprintf(names[i], sizeof names[i], "layers.%02d.weight", i);
        tensors[i] = (tl_declaration){.name = names[i], .shape = &self->tensor_bytes, .rank = 1, .dtype = TL_DTYPE_U8};
    }
    const tl_writer_options options = {.size = sizeof options, .interrupt = on_stop};
    return tl_writer_open(engine, path, tensors, TENSORS, &options, &self->writer, error);
}

static tl_status write_tensors(scratch *self, tl_engine *engine, const char *path, tl_error *error) {
    TRY(make_noise(self, error));
    TRY(tl_device_open(engine, "cpu", &self->cpu, error));
    TRY(declare_tensors(self, engine, path, error));

    /* Not the engine's mode, which is the one to be measured, and may be one that cannot write from the CPU. */
    const tl_transfer_options options = {.size = sizeof options, .io = TL_IO_AUTO};
    TRY(tl_transfer_create(engine, &options, &self->transfer, error));
    tl_source part = {.memory = {.device = self->cpu, .base = self->noise}};
    for (part.tensor = 0; part.tensor < TENSORS; part.tensor++) {
        for (part.offset = 0; part.offset < self->tensor_bytes; part.offset += part.bytes) {
            const uint64_t left = self->tensor_bytes - part.offset;
            part.bytes = left < NOISE_BYTES ? left : NOISE_BYTES;
            TRY(tl_save(self->transfer, self->writer, &part, 1, error));
        }
    }
    TRY(wait_with_progress(self->transfer, "writing", error));
    return tl_writer_commit(self->writer, error);
}

/* The file is unlinked once open, so it disappears however the process ends. */
static tl_status source_open_scratch(source *self, uint64_t bytes, tl_error *error) {
    char folder[4096], path[sizeof folder + 32];
    TRY(make_scratch_folder(folder, sizeof folder, error));
    snprintf(path, sizeof path, "%s/model.safetensors", folder);

    scratch file = {.tensor_bytes = (bytes + TENSORS - 1) / TENSORS};
    tl_status status = write_tensors(&file, self->engine, path, error);
    tl_transfer_destroy(file.transfer);
    tl_writer_close(file.writer);
    free(file.noise);

    if (status == TL_OK) status = source_open(self, path, error);
    remove_scratch(path);
    remove_scratch(folder);
    return status;
}

static tl_status open_scratch(bench_job *job, tl_error *error) {
    TRY(tl_device_open(job->from.engine, job->request.device, &job->device, error));
    const uint64_t limit = tl_device_describe(job->device)->memory / 4;
    if (!job->scratch_bytes) job->scratch_bytes = limit && limit < SCRATCH_BYTES ? limit : SCRATCH_BYTES;
    return source_open_scratch(&job->from, job->scratch_bytes, error);
}

static tl_status bench_and_report(bench_job *job, const char *location, tl_error *error) {
    /* Left to the hub's cache, the first load would turn a remote source into a local one. */
    const char *folder = getenv("TENSORLIFT_CACHE");
    if (!job->from.settings.cache && !(folder && *folder)) job->from.settings.cache = "";
    TRY(start_engine("bench", &job->from.settings, &job->from.engine, error));
    TRY(location ? source_open(&job->from, location, error) : open_scratch(job, error));
    TRY(loader_plan(&job->load, &job->from, &job->request, error));
    if (!job->load.bytes) return FAIL(error, TL_ERROR_UNSUPPORTED, "the checkpoint holds no bytes to time");
    job->device = job->load.destinations[0].device;
    TRY(measure(job, error));
    (job->wants_json ? print_json : print_report)(job);
    return TL_OK;
}

/* Parsed like any count among the settings. */
static tl_status read_rounds(char *text, void *out, tl_error *error) {
    tl_engine_options parsed = {.size = sizeof parsed};
    TRY(tl_setting_parse("TENSORLIFT_REQUESTS", text, &parsed, error));
    *(uint32_t *)out = parsed.requests;
    return TL_OK;
}

static tl_status read_size(char *text, void *out, tl_error *error) {
    TRY(tl_size_parse(text, out, error));
    return *(uint64_t *)out ? TL_OK : FAIL(error, TL_ERROR_ARGUMENT, "the size must be above zero");
}

tl_status bench_command(char **words, tl_error *error) {
    bench_job job = {0};
    const flag flags[] = {
        device_flag(&job.request.device),
        variant_flag(&job.from.variant),
        {"rounds", "N", read_rounds, &job.rounds, "how many loads to time: 3, or 1 from remote storage"},
        {"size", "SIZE", read_size, &job.scratch_bytes, "size of the checkpoint that is written without SOURCE: 1GiB"},
        json_flag(&job.wants_json),
        {0},
    };
    const syntax rules = {
        .command = "bench",
        .operands = "[SOURCE]",
        .about = "Times loads, and compares their throughput with this machine's peak PCIe and storage bandwidth.\n"
                 "Without SOURCE it writes a checkpoint of its own in TMPDIR, and removes it.",
        .max_operands = 1,
        .flags = flags,
        .settings = &job.from.settings,
    };
    read_command_line(&rules, words);
    if (words[0] && job.scratch_bytes) wrong_usage(rules.command, "--size is for a run without SOURCE");

    const tl_status status = bench_and_report(&job, words[0], error);
    for (uint32_t i = 0; job.results && i < job.rounds; i++) tl_free(job.results[i].stats);
    free(job.results);
    loader_release(&job.load);
    source_close(&job.from);
    return status;
}
