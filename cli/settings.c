#include "settings.h"

#include <ctype.h>
#include <string.h>

#include "system.h"

const flag setting_flags[] = {
    {"io", "MODE", .help = "how files are read: auto, buffered, direct, gds or cufile"},
    {"gds", "WHEN", .help = "whether --io auto uses GPUDirect Storage: auto, prefer or off"},
    {"gds-min-file-size", "SIZE", .help = "smallest file for which --io auto uses GPUDirect Storage"},
    {"threads", "N", .help = "most worker threads that use a CPU core at once"},
    {"requests", "N", .help = "I/O queue depth for each mount or host"},
    {"chunk-size", "SIZE", .help = "size of one staging buffer"},
    {"staging", "SIZE", .help = "total size of the staging buffers"},
    {"read-ahead", "SIZE", .help = "how much to prefetch for a program that reads tensor by tensor"},
    {"timeout", "SECONDS", .help = "fail if remote storage is silent for this long"},
    {"cache", "DIR", .help = "keep local copies of remote checkpoints in DIR; \"\" for none"},
    {"cache-size", "SIZE", .help = "size limit of that cache"},
    {"trace", "FILE", .help = "write a timeline of reads and copies, for Perfetto"},
    {0},
};

static struct {
    char variable[48];
    const char *text; /* NULL unless it was set */
} given[COUNT_OF(setting_flags)];

tl_status set_setting(tl_engine_options *settings, const char *name, const char *text, tl_error *error) {
    size_t i = 0;
    while (strcmp(setting_flags[i].name, name) != 0) i++;
    given[i].text = text;
    snprintf(given[i].variable, sizeof given[i].variable, "TENSORLIFT_%s", name);
    for (char *letter = given[i].variable; *letter; letter++) *letter = (char)(*letter == '-' ? '_' : toupper(*letter));
    return tl_setting_parse(given[i].variable, text, settings, error);
}

tl_status export_settings(variable_setter *set, void *context, tl_error *error) {
    for (size_t i = 0; setting_flags[i].name; i++) {
        const char *text = given[i].text, *type = setting_flags[i].value;
        if (!text) continue;
        char path[8192]; /* absolute, since the program may change its working folder */
        const bool at_home = !strcmp(type, "DIR") && text[0] == '~' && (!text[1] || text[1] == '/' || text[1] == '\\');
        if (*text && !at_home && (!strcmp(type, "DIR") || !strcmp(type, "FILE")))
            text = absolute_path(text, path, sizeof path);
        TRY(set(context, given[i].variable, text, error));
    }
    return TL_OK;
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
