/* tensorlift run */
#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "settings.h"
#include "system.h"

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

/* A flag from another program that stands for one of our settings. */
typedef struct alias {
    tl_engine_options *settings;
    const char *setting;
    const char *unit; /* of a bare number */
    char text[64];
} alias;

typedef struct launch {
    const char *device;
    bool cuda_malloc, no_cuda_malloc, no_mmap, no_patch, no_prefetch;
    bool gds, only_gds, no_gds, prefetch, stats;
    tl_engine_options settings;

    char message[4096]; /* tells the user what was set */
} launch;

static tl_status read_alias(char *text, void *out, tl_error *error) {
    alias *self = out;
    const bool bare = *text && !text[strspn(text, "0123456789.")] && strlen(text) < sizeof self->text / 2;
    if (bare) snprintf(self->text, sizeof self->text, "%s%s", text, self->unit);
    return set_setting(self->settings, self->setting, bare ? self->text : text, error);
}

static void refuse_both(bool one, const char *its_name, bool other, const char *other_name) {
    if (one && other) wrong_usage("run", "--%s and --%s contradict each other", its_name, other_name);
}

static tl_status apply_switches(launch *self, tl_error *error) {
    tl_engine_options *settings = &self->settings;
    refuse_both(self->cuda_malloc, "cuda-malloc", self->no_cuda_malloc, "disable-cuda-malloc");
    refuse_both(self->no_gds, "disable-gds", self->gds, "enable-gds");
    refuse_both(self->no_gds, "disable-gds", self->only_gds, "gds-no-fallback");
    refuse_both(self->no_gds, "disable-gds", settings->io == TL_IO_GDS, "io gds");
    refuse_both(self->only_gds, "gds-no-fallback", settings->io && settings->io != TL_IO_GDS, "io");
    refuse_both(self->no_patch, "no-patch", self->no_mmap, "disable-mmap");

    if (self->gds || self->no_gds) TRY(set_setting(settings, "gds", self->gds ? "prefer" : "off", error));
    if (self->only_gds) TRY(set_setting(settings, "io", "gds", error));
    return self->prefetch && !settings->read_ahead ? set_setting(settings, "read-ahead", "256MiB", error) : TL_OK;
}

PRINTF_LIKE(2) static void say(launch *self, const char *format, ...) {
    const size_t used = strlen(self->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->message + used, sizeof self->message - used, format, arguments);
    va_end(arguments);
}

static tl_status set_and_say(void *context, const char *name, const char *value, tl_error *error) {
    if (value) say(context, " %s=%s", name, value);
    return set_variable(name, value, error);
}

static tl_status set_up_device(launch *self, tl_error *error) {
    tl_device_environment *environment;
    TRY(tl_device_isolate(self->device, &environment, error));
    say(self, " The program sees only %s (from --device:", environment->device->name);
    tl_status status = TL_OK;
    for (size_t i = 0; status == TL_OK && i < environment->count; i++)
        status = set_and_say(self, environment->variables[i]->name, environment->variables[i]->value, error);
    say(self, ").");
    tl_free(environment);
    return status;
}

static tl_status set_up_allocator(launch *self, char **command, tl_error *error) {
    /* As a variable, so that configure_allocator() in the program agrees. */
    if (self->cuda_malloc || self->no_cuda_malloc)
        TRY(set_variable("TENSORLIFT_ALLOCATOR", self->cuda_malloc ? "force" : "off", error));

    const tl_allocator_options options = {.size = sizeof options, .command = (const char *const *)command};
    tl_allocator_advice *advice;
    TRY(tl_allocator_advise(&options, &advice, error));
    if (*advice->warning) print_warnings(&advice->warning, 1);
    tl_status status = TL_OK;
    if (advice->set) {
        say(self, " PyTorch's allocator is set to");
        status = set_and_say(self, advice->variable, advice->value, error);
        say(self, " (turn off: --disable-cuda-malloc).");
    } else {
        say(self, " PyTorch's allocator is unchanged (%s).",
            self->no_cuda_malloc ? "--disable-cuda-malloc" : advice->reason);
    }
    tl_free(advice);
    return status;
}

static tl_status set_up_patch(launch *self, tl_error *error) {
    static const char *const places[] = {"../_autopatch" /* in a wheel */, INSTALLED_AUTOPATCH, BUILT_AUTOPATCH};
    char *folder = NULL;
    for (size_t i = 0; !folder && i < COUNT_OF(places); i++) folder = find_beside_program(places[i]);
    if (!folder) {
        say(self,
            " Python's model loaders are unchanged, since the _autopatch folder is missing: reinstall Tensorlift.");
        return TL_OK;
    }
    say(self, " Python's model loaders will use Tensorlift (turn off: --no-patch).");
    const tl_status status = prepend_to_search_path("PYTHONPATH", folder, error);
    free(folder);
    return status;
}

static tl_status set_quietly(void *context, const char *name, const char *value, tl_error *error) {
    (void)context;
    return set_variable(name, value, error);
}

static tl_status set_up_prefetch(launch *self, char **command, tl_error *error) {
    if (self->no_prefetch) return TL_OK;
    TRY(export_settings(set_quietly, NULL, error)); /* the prefetcher must read as the program will */
    tl_variable *variable;
    tl_status status = tl_prefetch_start((const char *const *)command, &variable, error);
    if (status == TL_ERROR_UNSUPPORTED) {
        say(self, " Checkpoints are not prefetched (%s).", error->message);
        return TL_OK;
    }
    if (!variable) return status;
    say(self, " Checkpoints are prefetched (turn off: --no-prefetch).");
    status = set_variable(variable->name, variable->value, error);
    tl_free(variable);
    return status;
}

static tl_status set_up(launch *self, char **command, tl_error *error) {
    TRY(apply_switches(self, error));
    TRY(check_settings("run", &self->settings, error));
    if (self->no_patch)
        say(self, " Python's model loaders are unchanged (--no-patch).");
    else
        TRY(set_up_patch(self, error));
    TRY(set_up_prefetch(self, command, error)); /* before the drivers are asked, which can take seconds */
    if (self->device) TRY(set_up_device(self, error));
    TRY(set_up_allocator(self, command, error));

    const size_t before = strlen(self->message);
    say(self, " Also set:");
    const size_t after = strlen(self->message);
    TRY(export_settings(set_and_say, self, error));
    if (self->stats) TRY(set_and_say(self, "TENSORLIFT_STATS", "1", error));
    if (self->no_mmap) TRY(set_and_say(self, "TENSORLIFT_DISABLE_MMAP", "1", error));
    if (!self->message[after]) self->message[before] = '\0';
    return TL_OK;
}

static _Noreturn void exec_command(char **command) {
    const int cause = replace_process(command);
    tl_text_redact(command[0]);
    fputs("error: cannot run ", stderr);
    print_text(stderr, command[0]);
    fprintf(stderr, ": %s\n", strerror(cause));
    exit(cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN); /* as a shell would */
}

tl_status run_command(char **words, tl_error *error) {
    launch self = {0};
    alias min_file_size = {&self.settings, "gds-min-file-size", "MiB", ""};
    alias chunk_size = {&self.settings, "chunk-size", "MiB", ""}, streams = {&self.settings, "requests", "", ""};
    const flag flags[] = {
        {"device", "D", read_word, &self.device, "make this the only GPU that the program sees, as device 0"},
        {"cuda-malloc", NULL, read_switch, &self.cuda_malloc, "make PyTorch use the cudaMallocAsync allocator"},
        {"disable-cuda-malloc", NULL, read_switch, &self.no_cuda_malloc, "never change PyTorch's allocator"},
        {"no-patch", NULL, read_switch, &self.no_patch, "do not change Python's model loaders"},
        {"no-prefetch", NULL, read_switch, &self.no_prefetch, "do not read checkpoints while the program starts"},
        {"disable-mmap", NULL, read_switch, &self.no_mmap, "read local files for the CPU too, instead of mapping them"},
        {"enable-gds", NULL, read_switch, &self.gds, "prefer GPUDirect Storage, and fall back with a reason"},
        {"gds-no-fallback", NULL, read_switch, &self.only_gds, "use GPUDirect Storage, or fail"},
        {"disable-gds", NULL, read_switch, &self.no_gds, "never use GPUDirect Storage"},
        {"gds-min-file-size", "MB", read_alias, &min_file_size, "smallest file to use GPUDirect Storage for"},
        {"gds-chunk-size", "MB", read_alias, &chunk_size, "the same as --chunk-size"},
        {"gds-streams", "N", read_alias, &streams, "the same as --requests"},
        {"gds-prefetch", NULL, read_switch, &self.prefetch, "the same as --read-ahead 256MiB"},
        {"gds-stats", NULL, read_switch, &self.stats, "at exit, print what was loaded, how, and how fast"},
        {0},
    };
    const syntax rules = {
        .command = "run",
        .operands = "-- COMMAND [ARGUMENT]...",
        .about = "Runs an unchanged program so that Python's model loaders use Tensorlift. It can also choose the GPU\n"
                 "and PyTorch's allocator. The program replaces this process, and keeps its signals and exit status.",
        .min_operands = 1,
        .max_operands = ANY_NUMBER,
        .wraps = true,
        .flags = flags,
        .settings = &self.settings,
    };
    read_command_line(&rules, words);
    TRY(set_up(&self, words, error));

    fputs("tensorlift:", stderr);
    print_line(stderr, self.message);
    exec_command(words);
}
