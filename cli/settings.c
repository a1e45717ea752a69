#include "settings.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "system.h"

static const char *const io_names[] = {[TL_IO_AUTO] = "auto",
                                       [TL_IO_BUFFERED] = "buffered",
                                       [TL_IO_DIRECT] = "direct",
                                       [TL_IO_GDS] = "gds",
                                       [TL_IO_CUFILE] = "cufile"};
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

tl_status read_size_or_none(char *text, void *out, tl_error *error) {
    uint64_t *bytes = out;
    TRY(tl_size_parse(text, bytes, error));
    if (!*bytes) *bytes = TL_NO_BYTES;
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

static tl_status create_engine(const char *command, const tl_engine_options *settings, tl_engine **engine,
                               tl_error *error) {
    const tl_status status = tl_engine_create(settings, engine, error);
    if (status == TL_ERROR_ARGUMENT) wrong_usage(command, "%s", error->message);
    return status;
}

tl_status start_engine(const char *command, const tl_engine_options *settings, tl_engine **engine, tl_error *error) {
    catch_stop_signals();
    return create_engine(command, settings, engine, error);
}

tl_status check_settings(const char *command, const tl_engine_options *settings, tl_error *error) {
    tl_engine_options untraced = *settings;
    untraced.trace = "";
    tl_engine *engine;
    TRY(create_engine(command, &untraced, &engine, error));
    tl_engine_destroy(engine);
    return TL_OK;
}

/* A setting as its variable spells it, or NULL if it was not given. Its reader tells its type. */
static const char *setting_text(const flag *setting, char *text, size_t capacity) {
    if (setting->read == read_io) return io_names[*(tl_io *)setting->out];
    if (setting->read == read_gds) return gds_names[*(tl_gds *)setting->out];
    if (setting->read == read_word) {
        const char *path = *(const char **)setting->out;
        return path && *path ? absolute_path(path, text, capacity) : path; /* the program may change its folder */
    }
    if (setting->read == read_seconds)
        snprintf(text, capacity, "%.10g", *(double *)setting->out);
    else if (setting->read == read_count)
        snprintf(text, capacity, "%" PRIu32, *(uint32_t *)setting->out);
    else
        snprintf(text, capacity, "%" PRIu64, *(uint64_t *)setting->out);
    return strcmp(text, "0") == 0 ? NULL : text;
}

tl_status export_settings(tl_engine_options *settings, variable_setter *set, void *context, tl_error *error) {
    const settings_flags all = flags_for_settings(settings);
    for (const flag *setting = all.flags; setting->name; setting++) {
        char name[64], text[8192];
        const char *value = setting_text(setting, text, sizeof text);
        if (!value) continue;
        snprintf(name, sizeof name, "TENSORLIFT_%s", setting->name);
        for (char *letter = name; *letter; letter++) *letter = (char)(*letter == '-' ? '_' : toupper(*letter));
        TRY(set(context, name, value, error));
    }
    return TL_OK;
}
