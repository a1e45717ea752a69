#include "settings.h"

#include <string.h>

#include "system.h"

static const char *const gds_names[] = {[TL_GDS_AUTO] = "auto", [TL_GDS_PREFER] = "prefer", [TL_GDS_OFF] = "off"};

static tl_status read_io(char *text, void *out, tl_error *error) {
    return tl_io_parse(text, out, error);
}

static tl_status read_gds(char *text, void *out, tl_error *error) {
    for (tl_gds gds = TL_GDS_AUTO; gds < COUNT_OF(gds_names); gds++) {
        if (strcmp(text, gds_names[gds]) != 0) continue;
        *(tl_gds *)out = gds;
        return TL_OK;
    }
    return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" is not one of auto, prefer and off", text);
}

/* To the engine a zero means its default, and one byte is as good as none. */
static tl_status read_size_or_none(char *text, void *out, tl_error *error) {
    uint64_t *bytes = out;
    TRY(tl_size_parse(text, bytes, error));
    if (!*bytes) *bytes = 1;
    return TL_OK;
}

settings_flags flags_for_settings(tl_engine_options *settings) {
    settings->size = sizeof *settings;
    return (settings_flags){{
        {"io", "MODE", read_io, &settings->io, "auto, buffered, direct, gds or cufile"},
        {"gds", "WHEN", read_gds, &settings->gds, "when auto takes GPUDirect Storage: auto, prefer or off"},
        {"gds-min-file-size", "SIZE", read_size_or_none, &settings->gds_min_file_size,
         "keep smaller files off GPUDirect Storage"},
        {"threads", "N", read_count, &settings->threads, "most workers that use a processor at once"},
        {"requests", "N", read_count, &settings->requests, "requests in flight on each mount or host"},
        {"chunk-size", "SIZE", read_size, &settings->chunk_size, "bytes in one staging buffer"},
        {"staging", "SIZE", read_size, &settings->staging, "bytes in all staging buffers"},
        {"read-ahead", "SIZE", read_size_or_none, &settings->read_ahead, "bytes fetched ahead of a lazy reader"},
        {"timeout", "SECONDS", read_seconds, &settings->timeout, "silence from remote storage that ends a transfer"},
        {"cache", "DIR", read_word, &settings->cache, "keep local copies of remote checkpoints there"},
        {"cache-size", "SIZE", read_size, &settings->cache_size, "bytes that the cache may hold"},
        {"trace", "FILE", read_word, &settings->trace, "write a timeline of reads and copies, for Perfetto"},
        {0},
    }};
}

tl_status start_engine(const char *command, const tl_engine_options *settings, tl_engine **engine, tl_error *error) {
    catch_stop_signals();
    const tl_status status = tl_engine_create(settings, engine, error);
    if (status == TL_ERROR_ARGUMENT) wrong_usage(command, "%s", error->message);
    return status;
}
