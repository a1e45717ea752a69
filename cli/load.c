/* tensorlift load */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "json.h"
#include "loader.h"
#include "output.h"
#include "settings.h"
#include "system.h"

typedef struct load_job {
    load_request request;
    bool wants_digests, wants_stats, wants_json;
    source from;
    loader load;
    uint64_t *digests;
} load_job;

static tl_status read_place(char *text, void *out, tl_error *error) {
    load_request *request = out;
    char *equals = strrchr(text, '=');
    if (!equals || !equals[1])
        return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" is not PREFIX=DEVICE, such as text_encoder=cuda:1", text);
    *equals = '\0';
    for (size_t i = 0; i < request->prefixes.count; i++)
        if (strcmp(request->prefixes.items[i], text) == 0)
            return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" is placed twice", text);
    TRY(read_words(text, &request->prefixes, error));
    return read_words(equals + 1, &request->places, error);
}

static tl_status compute_digests(load_job *job, tl_error *error) {
    job->digests = calloc(job->load.count + 1, sizeof *job->digests);
    if (!job->digests) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < job->load.count; i++) {
        if (stop_asked()) return FAIL(error, TL_ERROR_CANCELLED, "interrupted");
        const tl_target *target = &job->load.targets[i];
        TRY(tl_memory_digest(target->memory, target->bytes, &on_stop, &job->digests[i], error));
    }
    return TL_OK;
}

/* Everything but the start of the GPU's driver, which a program that uses a GPU pays for anyway. */
static double load_seconds(const load_job *job) {
    return job->from.open_seconds + job->load.seconds;
}

static short_text digest_text(uint64_t digest) {
    short_text out;
    snprintf(out.text, sizeof out.text, "%016" PRIx64, digest);
    return out;
}

static void json_tensors(json *out, const load_job *job) {
    json_open(out, "tensors", '[');
    for (size_t i = 0; i < job->load.count; i++) {
        const tl_target *target = &job->load.targets[i];
        const tl_tensor *tensor = job->from.info->tensors[target->tensor];
        json_open(out, NULL, '{');
        json_tensor_fields(out, tensor, target->dtype ? target->dtype : tensor->dtype, target->bytes);
        json_text(out, "device", tl_device_describe(target->memory.device)->as[0]);
        if (job->digests) json_text(out, "xxh3", digest_text(job->digests[i]).text);
        json_close(out, '}');
    }
    json_close(out, ']');
}

static void print_json(const load_job *job) {
    const tl_checkpoint_info *info = job->from.info;
    const tl_stats *stats = job->load.stats;
    json out = {0};
    json_open(&out, NULL, '{');
    json_count(&out, "bytes", job->load.bytes);
    json_number(&out, "seconds", load_seconds(job));
    if (job->wants_stats) {
        json_number(&out, "header_seconds", job->from.open_seconds);
        json_number(&out, "driver_seconds", job->load.device_seconds);
        json_count(&out, "staging_bytes", stats->staging_bytes);
    }
    json_metadata(&out, info);
    json_open(&out, "warnings", '[');
    for (size_t i = 0; i < info->warning_count; i++) json_text(&out, NULL, info->warnings[i]);
    for (size_t i = 0; i < stats->warning_count; i++) json_text(&out, NULL, stats->warnings[i]);
    json_close(&out, ']');
    json_paths(&out, stats, job->wants_stats);
    json_tensors(&out, job);
    json_close(&out, '}');
}

static void print_digests(const load_job *job) {
    for (size_t i = 0; i < job->load.count; i++) {
        printf("%s  ", digest_text(job->digests[i]).text);
        print_line(stdout, job->from.info->tensors[job->load.targets[i].tensor]->name);
    }
}

static void print_summary(const load_job *job) {
    const loader *load = &job->load;
    printf("Loaded %zu tensor%s, %s", load->count, plural(load->count), tl_size_format(load->bytes).text);
    if (load->stored_bytes != load->bytes) printf(" from %s stored", tl_size_format(load->stored_bytes).text);
    printf(", in %s: %s\n", time_text(load_seconds(job)).text,
           rate_text((double)load->stored_bytes / load_seconds(job)).text);
    for (size_t i = 0; i < load->destination_count; i++) {
        const tl_device_info *device = tl_device_describe(load->destinations[i].device);
        printf("  %-9s %8s  ", device->as[0], tl_size_format(load->destinations[i].bytes).text);
        print_line(stdout, device->name);
    }
}

static void print_stats(const load_job *job) {
    const tl_stats *stats = job->load.stats;
    printf("\n  %-9s %8s  %8s  %8s  %10s  %s\n", "read as", "bytes", "requests", "time", "throughput", "why");
    for (size_t i = 0; i < stats->path_count; i++) {
        const tl_path *path = stats->paths[i];
        printf("  %-9s %8s  %8" PRIu64 "  %8s  %10s  ", path->io, tl_size_format(path->bytes).text, path->requests,
               time_text(path->seconds).text, rate_text((double)path->bytes / path->seconds).text);
        print_line(stdout, path->reason);
    }
    printf("\n  headers   %8s  to open the files and parse their headers\n", time_text(job->from.open_seconds).text);
    printf("  driver    %8s  to start the device's driver; not part of the load time\n",
           time_text(job->load.device_seconds).text);
    printf("  staging   %8s  of RAM for staging buffers, at the peak\n", tl_size_format(stats->staging_bytes).text);
}

static tl_status load_and_report(load_job *job, const char *location, tl_error *error) {
    TRY(start_engine("load", &job->from.settings, &job->from.engine, error));
    TRY(source_open(&job->from, location, error));
    TRY(loader_plan(&job->load, &job->from, &job->request, error));
    TRY(loader_run(&job->load, error));
    print_warnings(job->load.stats->warnings, job->load.stats->warning_count);
    if (job->wants_digests) TRY(compute_digests(job, error));

    if (job->wants_json) {
        print_json(job);
        return TL_OK;
    }
    if (job->wants_digests) print_digests(job);
    print_summary(job);
    if (job->wants_stats) print_stats(job);
    return TL_OK;
}

tl_status load_command(char **words, tl_error *error) {
    load_job job = {0};
    const flag flags[] = {
        device_flag(&job.request.device),
        {"place", "PREFIX=D", read_place, &job.request, "put the tensors under PREFIX on D; may be repeated"},
        {"only", "GLOB", read_words, &job.request.only, "load only the tensors that match; may be repeated"},
        {"dtype", "T", read_dtype, &job.request.dtype, "convert to F32, F16 or BF16 while loading"},
        variant_flag(&job.from.variant),
        {"digest", NULL, read_switch, &job.wants_digests, "print each tensor's XXH3-64, as read back from the device"},
        {"stats", NULL, read_switch, &job.wants_stats, "print how the bytes were read, and why"},
        json_flag(&job.wants_json),
        {0},
    };
    const syntax rules = {
        .command = "load",
        .operands = "SOURCE",
        .about = "Loads a checkpoint onto a device, and says how fast it went. SOURCE is a file of tensors,\n"
                 "a shard index, a model folder, or an http(s)://, s3:// or hf:// URL.",
        .min_operands = 1,
        .max_operands = 1,
        .flags = flags,
        .settings = &job.from.settings,
    };
    read_command_line(&rules, words);

    const tl_status status = load_and_report(&job, words[0], error);
    free(job.digests);
    loader_release(&job.load);
    source_close(&job.from);
    free(job.request.only.items);
    free(job.request.prefixes.items);
    free(job.request.places.items);
    return status;
}
