/* tensorlift comfyui: finds ComfyUI and its Python, which then checks that it can run the node pack and writes it. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "settings.h"
#include "system.h"

enum { PATH_BYTES = 4096, MAX_WORDS = 32 };

#define INSTALLER "/integrations/comfyui/_install.py"

typedef struct command_line {
    char *words[MAX_WORDS];
    size_t count;
} command_line;

static tl_status add_word(command_line *line, const char *start, const char *separator, const char *end,
                          tl_error *error) {
    const size_t size = strlen(start) + strlen(separator) + strlen(end) + 1;
    char *word = line->count + 1 < MAX_WORDS ? malloc(size) : NULL;
    if (!word) return OUT_OF_MEMORY(error);
    snprintf(word, size, "%s%s%s", start, separator, end);
    line->words[line->count++] = word;
    return TL_OK;
}

static tl_status add_variable(void *line, const char *name, const char *value, tl_error *error) {
    return add_word(line, name, "=", value, error);
}

/* Whether `folder` has this file, whose path is then in `path`. */
static bool has_file(const char *folder, const char *file, char path[PATH_BYTES]) {
    if (!folder || !*folder || (size_t)snprintf(path, PATH_BYTES, "%s/%s", folder, file) >= PATH_BYTES) return false;
    FILE *opened = fopen(path, "rb");
    if (opened) fclose(opened);
    return opened != NULL;
}

static bool has_python(const char *environment, char path[PATH_BYTES]) {
    return has_file(environment, "bin/python", path) || has_file(environment, "Scripts/python.exe", path) ||
           has_file(environment, "python.exe", path);
}

/* Desktop keeps .venv in its base directory, and the portable build python_embeded (so spelled) beside ComfyUI. */
static const char *own_python(const char *root, char path[PATH_BYTES]) {
    static const char *const places[] = {".venv", "venv", "../python_embeded", "../.venv", "../venv"};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        char environment[PATH_BYTES];
        const size_t length = (size_t)snprintf(environment, sizeof environment, "%s/%s", root, places[i]);
        if (length < sizeof environment && has_python(environment, path)) return path;
    }
    return NULL;
}

typedef struct python_list {
    const char *items[4];
    size_t count;
    char paths[2][PATH_BYTES];
} python_list;

/* The first that has PyTorch will count as ComfyUI's. `python -m tensorlift` names itself in TENSORLIFT_PYTHON. */
static void find_pythons(const char *named, const char *root, python_list *out) {
    if (has_python(named, out->paths[0])) named = out->paths[0]; /* an environment's folder */
    const char *certain = named ? named : own_python(root, out->paths[0]);
    if (certain) {
        out->items[out->count++] = certain;
        return;
    }
    const char *running = getenv("TENSORLIFT_PYTHON");
    if (running && *running) out->items[out->count++] = running;
    if (has_python(getenv("VIRTUAL_ENV"), out->paths[0])) out->items[out->count++] = out->paths[0];
    if (has_python(getenv("CONDA_PREFIX"), out->paths[1])) out->items[out->count++] = out->paths[1];
    out->items[out->count++] = "python3";
}

/* `make install` brings no Python package, so there ComfyUI's Python must have its own. */
static tl_status add_installer(command_line *line, tl_error *error) {
    char *script = find_beside_program(".." INSTALLER); /* in a wheel */
    if (!script) script = find_beside_program(BUILT_AUTOPATCH "/.." INSTALLER);
    if (!script) {
        TRY(add_word(line, "-m", "", "", error));
        return add_word(line, "tensorlift.integrations.comfyui._install", "", "", error);
    }
    const tl_status status = add_word(line, script, "", "", error);
    free(script);
    return status;
}

typedef struct installation {
    const char *python, *stream;
    tl_engine_options settings;
} installation;

static tl_status run_installer(installation *self, const char *action, const char *folder, command_line *line,
                               tl_error *error) {
    char path[PATH_BYTES], inner[PATH_BYTES];
    const bool portable = has_file(folder, "ComfyUI/main.py", inner) && !has_file(folder, "main.py", path);
    if (portable) inner[strlen(inner) - strlen("/main.py")] = '\0';
    const char *root = portable ? inner : folder;

    python_list pythons = {0};
    find_pythons(self->python, root, &pythons);
    TRY(add_word(line, pythons.items[0], "", "", error));
    TRY(add_word(line, "-E", "", "", error)); /* ComfyUI will not be started with this shell's PYTHONPATH */
    TRY(add_installer(line, error));
    for (size_t i = 1; i < pythons.count; i++) TRY(add_variable(line, "--otherwise", pythons.items[i], error));
    TRY(add_word(line, "--", "", "", error));
    TRY(add_word(line, action, "", "", error));
    TRY(add_word(line, root, "", "", error));
    if (self->stream) TRY(add_variable(line, "TENSORLIFT_COMFYUI_STREAM", self->stream, error));
    TRY(export_settings(add_variable, line, error));

    const int cause = replace_process(line->words);
    return FAIL(error, TL_ERROR_NOT_FOUND, "cannot run %s: %s. Name ComfyUI's Python with --python.", line->words[0],
                strerror(cause));
}

static tl_status read_mode(char *text, void *out, tl_error *error) {
    if (strcmp(text, "auto") != 0 && strcmp(text, "on") != 0 && strcmp(text, "off") != 0)
        return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" is not one of auto, on and off", text);
    return read_word(text, out, error);
}

tl_status comfyui_command(char **words, tl_error *error) {
    installation self = {0};
    const flag flags[] = {
        {"python", "PATH", read_word, &self.python, "ComfyUI's Python, if it is not found"},
        {"stream", "WHEN", read_mode, &self.stream,
         "stream with the stock loaders: auto (if a model does not fit), on or off"},
        {0},
    };
    const syntax rules = {
        .command = "comfyui",
        .operands = "install DIR | uninstall DIR",
        .about = "Adds Tensorlift's node pack to the ComfyUI in DIR: a checkout, the portable build's folder, or\n"
                 "Desktop's base directory. The pack keeps the settings that are given here.\n"
                 "uninstall removes what install wrote, and keeps the files that you added or edited.",
        .min_operands = 1,
        .max_operands = 2,
        .flags = flags,
        .settings = &self.settings,
    };
    read_command_line(&rules, words);
    if ((strcmp(words[0], "install") != 0 && strcmp(words[0], "uninstall") != 0) || !words[1])
        wrong_usage("comfyui", "say `comfyui install DIR` or `comfyui uninstall DIR`");
    TRY(check_settings("comfyui", &self.settings, error));

    command_line line = {0};
    const tl_status status = run_installer(&self, words[0], words[1], &line, error);
    for (size_t i = 0; i < line.count; i++) free(line.words[i]);
    return status;
}
