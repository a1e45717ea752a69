/* tensorlift bench */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "json.h"
#include "loader.h"
#include "output.h"
#include "scratch.h"
#include "settings.h"
#include "system.h"

static const double LINK_SECONDS = 0.3, STORAGE_SECONDS = 1;
enum { LOCAL_ROUNDS = 3, SCRATCH_BYTES = 1 << 30 };

typedef struct bench_job {
    load_request request;
    uint32_t rounds;
    uint64_t scratch_bytes;
    bool wants_json;

    source from;
    loader load;
    tl_device *device;
    double link, storage; /* the ceilings, in bytes a second */
    struct round {
        double cached; /* negative if the system does not tell */
        double seconds, rate, ceiling;
        const char *limit;
        tl_stats *stats;
    } * results;
} bench_job;

static double share_past_cache(const struct round *result) {
    double past_cache = 0;
    for (size_t i = 0; i < result->stats->path_count; i++) {
        const tl_path *path = result->stats->paths[i];
        if (strcmp(path->io, "buffered") != 0 && strcmp(path->io, "cache") != 0) past_cache += (double)path->bytes;
    }
    return past_cache / (double)result->stats->bytes;
}

/* Reads and copies overlap, so the slower of them sets the pace; and only what is not cached is read. */
static void find_ceiling(const bench_job *job, struct round *result) {
    const double cold = fmax(share_past_cache(result), 1 - fmax(result->cached, 0));
    const bool storage_limits = job->storage < job->link * cold;
    result->ceiling = storage_limits ? job->storage / cold : job->link;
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
    for (uint32_t i = 0; i < job->rounds; i++) TRY(run_round(job, &job->results[i], error));

    loader_unload(&job->load);
    TRY(tl_measure_link(job->device, LINK_SECONDS, &on_stop, &job->link, error));
    TRY(tl_measure_storage(job->from.checkpoint, STORAGE_SECONDS, &on_stop, &job->storage, error));
    for (uint32_t i = 0; i < job->rounds; i++) find_ceiling(job, &job->results[i]);
    return TL_OK;
}

static void print_json(const bench_job *job) {
    json out = {0};
    json_open(&out, NULL, '{');
    json_text(&out, "device", tl_device_describe(job->device)->as[0]);
    json_count(&out, "bytes", job->load.stored_bytes);
    json_number(&out, "link_rate", job->link);
    json_number(&out, "storage_rate", job->storage);
    json_open(&out, "loads", '[');
    for (const struct round *result = job->results; result < job->results + job->rounds; result++) {
        json_open(&out, NULL, '{');
        json_number(&out, "seconds", result->seconds);
        json_number(&out, "rate", result->rate);
        json_measured(&out, "cached", result->cached);
        json_text(&out, "limit", result->limit);
        json_number(&out, "share", result->rate / result->ceiling);
        json_paths(&out, result->stats, false);
        json_close(&out, '}');
    }
    json_close(&out, ']');
    json_close(&out, '}');
}

/* A load does work that its ceiling leaves out, and a low share would otherwise look like a fault. */
static void print_notes(const bench_job *job, bool on_cpu) {
    if (on_cpu)
        puts("\nA load to the CPU also waits for the system to hand out new memory, which the ceilings leave out and\n"
             "which is very slow in some virtual machines. These shares say nothing about a load to a GPU.");
    const struct round *first = job->results;
    if (!job->from.info->remote && first->cached >= 0 && first->cached < 0.5 && share_past_cache(first) < 0.5)
        puts("\nLoad 1 also filled the page cache, for a quick second start. `--io direct` leaves that work out.");
}

static void print_report(const bench_job *job) {
    const tl_device_info *device = tl_device_describe(job->device);
    const bool on_cpu = device->kind == TL_DEVICE_CPU;
    printf("Loaded %zu tensor%s, %s, onto %s (", job->load.count, plural(job->load.count),
           tl_size_format(job->load.stored_bytes).text, device->as[0]);
    print_text(stdout, device->name);
    puts(")\n\nThis machine's ceilings");
    printf("  link     %10s  %s\n", rate_text(job->link).text,
           on_cpu ? "copies in RAM, on every processor" : "bare copies from host memory to the device");
    printf("  storage  %10s  bare reads of these files\n\nLoads, allocation included\n", rate_text(job->storage).text);
    for (uint32_t i = 0; i < job->rounds; i++) {
        const struct round *result = &job->results[i];
        printf("  load %-3u %10s  %.0f%% of the %s ceiling, in %s", i + 1, rate_text(result->rate).text,
               100 * result->rate / result->ceiling, result->limit, time_text(result->seconds).text);
        if (result->cached >= 0) printf(", %.0f%% cached", 100 * result->cached);
        putchar('\n');
    }
    print_notes(job, on_cpu);
}

static tl_status open_scratch(bench_job *job, tl_error *error) {
    TRY(tl_device_open(job->from.engine, job->request.device, &job->device, error));
    const uint64_t room = tl_device_describe(job->device)->memory / 4;
    if (!job->scratch_bytes) job->scratch_bytes = room && room < SCRATCH_BYTES ? room : SCRATCH_BYTES;
    return source_open_scratch(&job->from, job->scratch_bytes, error);
}

static tl_status bench_and_report(bench_job *job, const char *location, tl_error *error) {
    TRY(start_engine("bench", &job->from.settings, &job->from.engine, error));
    TRY(location ? source_open(&job->from, location, error) : open_scratch(job, error));
    TRY(loader_plan(&job->load, &job->from, &job->request, error));
    if (!job->load.bytes) return FAIL(error, TL_ERROR_UNSUPPORTED, "the checkpoint holds no bytes to time");
    job->device = job->load.destinations[0].device;
    TRY(measure(job, error));
    (job->wants_json ? print_json : print_report)(job);
    return TL_OK;
}

tl_status bench_command(char **words, tl_error *error) {
    bench_job job = {0};
    const flag flags[] = {
        device_flag(&job.request.device),
        variant_flag(&job.from.variant),
        {"rounds", "N", read_count, &job.rounds, "how many loads to time: 3, or 1 from remote storage"},
        {"size", "SIZE", read_size, &job.scratch_bytes, "of the checkpoint that is written without SOURCE: 1GiB"},
        json_flag(&job.wants_json),
        {0},
    };
    const syntax rules = {
        .command = "bench",
        .operands = "[SOURCE]",
        .about = "Measures this machine's ceilings, the device's link and the storage, and a load's share of them.\n"
                 "Without SOURCE it writes a checkpoint of its own in TMPDIR, and removes it.",
        .most = 1,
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
