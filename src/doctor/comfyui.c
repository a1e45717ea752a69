#include "doctor/comfyui.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/builder.h"
#include "doctor/model_paths.h"
#include "doctor/verdict.h"
#include "format/tlpack.h"
#include "os/path.h"

/* The folders whose models can stream, with their older names. The others hold small models. */
static const struct {
    const char *folder, *kind;
} KINDS[] = {
    {"checkpoints", "checkpoints"}, {"diffusion_models", "diffusion_models"},
    {"unet", "diffusion_models"},   {"text_encoders", "text_encoders"},
    {"clip", "text_encoders"},
};

static const struct {
    const char *extension;
    model_format format;
} FORMATS[] = {
    {".safetensors", MODEL_STOCK}, {".sft", MODEL_STOCK}, {".tlpack", MODEL_STOCK}, {".gguf", MODEL_GGUF},
    {".ckpt", MODEL_STOCK},        {".pt", MODEL_STOCK},  {".pth", MODEL_STOCK},    {".bin", MODEL_STOCK},
};

enum { MAX_YAML_BYTES = 1 << 20 };

typedef struct search {
    const char *root;
    comfyui_facts *out;
    bool out_of_memory;
    const char *kind;
    size_t name_start; /* where the part that ComfyUI shows begins, in the paths being searched */
} search;

/* The folders above this one, which a link may lead back to. */
typedef struct ancestor {
    os_stat facts;
    const struct ancestor *parent;
} ancestor;

static bool is_same_file(const os_stat *a, const os_stat *b) {
    return a->inode && a->inode == b->inode && a->device == b->device;
}

static char *join(search *self, const char *folder, const char *name) {
    const bool separated = !*folder || !*name || os_is_separator(folder[strlen(folder) - 1]);
    char *path = text_format("%s%s%s", folder, separated ? "" : "/", name);
    self->out_of_memory |= !path;
    return path;
}

static bool has(search *self, const char *folder, const char *name) {
    char *path = join(self, folder, name);
    os_stat file;
    const bool found = path && os_path_stat(path, &file) == 0;
    free(path);
    return found;
}

static uint64_t loaded_bytes(const char *path, uint64_t file_size) {
    uint8_t *bytes = NULL;
    file_start start = {.name = path};
    tlpack_header container;
    const bool was_read =
        tlpack_is_named(path) && !storage_read_start(path, MIN_FILE_START, &bytes, &start.size, &start.file_size);
    start.bytes = bytes;
    const bool packed = was_read && tlpack_recognizes(&start) && tlpack_parse_header(&start, &container, NULL) == TL_OK;
    free(bytes);
    return packed ? container.size : file_size;
}

static void add_model(search *self, const char *path, const os_stat *file, model_format format) {
    comfyui_facts *out = self->out;
    model_facts *slot = out->models;
    for (size_t i = 0; i < out->count; i++) {
        if (is_same_file(&out->models[i].file, file)) return;
        if (out->models[i].file.size < slot->file.size) slot = &out->models[i];
    }
    const bool full = out->count == COUNT_OF(out->models), too_long = strlen(path) >= sizeof slot->path;
    out->omitted += full || too_long;
    if (too_long || (full && file->size <= slot->file.size)) return;
    if (!full) slot = &out->models[out->count];

    *slot = (model_facts){
        .file = *file, .bytes = loaded_bytes(path, file->size), .format = format, .name_start = self->name_start};
    text_print(slot->path, sizeof slot->path, "%s", path);
    text_print(slot->kind, sizeof slot->kind, "%s", self->kind);
    out->count += !full;
}

static void search_path(search *self, const char *path, const ancestor *parent) { // NOLINT(misc-no-recursion)
    ancestor here = {.parent = parent};
    int cause = os_path_stat(path, &here.facts);
    if (!cause && parent && here.facts.type == OS_REGULAR && here.facts.size)
        for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
            if (text_ends_with_any_case(path, FORMATS[i].extension))
                add_model(self, path, &here.facts, FORMATS[i].format);

    bool enters = !cause && here.facts.type == OS_FOLDER;
    for (const ancestor *above = parent; enters && above; above = above->parent)
        enters = !is_same_file(&above->facts, &here.facts);
    text_list names = {0};
    if (enters) cause = os_folder_list(path, &names);
    if (cause && (cause != ENOENT || parent))
        ADD_FINDING(&self->out->problems, "models", "", "cannot read %s: %s", path, os_strerror(cause));

    text_list_sort(&names);
    for (size_t i = 0; i < names.count; i++) {
        char *inner = strcmp(names.items[i], ".git/") ? join(self, path, names.items[i]) : NULL;
        if (inner) search_path(self, inner, &here);
        free(inner);
    }
    text_list_release(&names);
}

static void search_folder(search *self, const char *key, const char *parent, const char *name) {
    for (size_t i = 0; i < COUNT_OF(KINDS); i++) {
        char *path = strcmp(key, KINDS[i].folder) ? NULL : join(self, parent, name);
        if (!path) continue;
        const size_t length = strlen(path);
        self->kind = KINDS[i].kind;
        self->name_start = length + (length && !os_is_separator(path[length - 1]));
        search_path(self, path, NULL);
        free(path);
    }
}

static bool is_absolute(const char *path) {
    return os_is_separator(*path) || os_path_drive_length(path);
}

/* ~, $NAME and ${NAME}, as Python's expanduser and expandvars do. */
static char *expand(const char *text) {
    builder out = {0};
    const char *home = os_home_folder();
    const bool at_home = home && *text == '~' && (!text[1] || os_is_separator(text[1]));
    builder_print(&out, "%s", at_home ? home : "");
    for (text += at_home; *text;) {
        const size_t braces = text[0] == '$' && text[1] == '{';
        char name[128] = "";
        const char *start = text + 1 + braces;
        const size_t length =
            *text == '$' ? strspn(start, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_") : 0;
        text_print(name, sizeof name, "%.*s", (int)length, start);
        const char *value = length && (!braces || start[length] == '}') ? getenv(name) : NULL;
        builder_add(&out, value ? value : text, value ? strlen(value) : 1);
        text = value ? start + length + braces : text + 1;
    }
    return builder_finish(&out);
}

static void search_extra_path(void *context, const char *key, const char *base_path, const char *path) {
    search *self = context;
    char *expanded = expand(base_path);
    char *base = expanded ? join(self, is_absolute(expanded) ? "" : self->root, expanded) : NULL;
    self->out_of_memory |= !base;
    if (base && !has(self, base, "")) {
        const finding_list *said = &self->out->problems;
        const finding missing = finding_of("models", "", "extra_model_paths.yaml names %s, which was not found", base);
        if (!said->count || strcmp(said->items[said->count - 1].text, missing.text) != 0)
            findings_push(&self->out->problems, missing);
    }
    if (base) search_folder(self, key, is_absolute(path) ? "" : base, path);
    free(base);
    free(expanded);
}

static void search_extra_paths(search *self) {
    char *path = join(self, self->root, "extra_model_paths.yaml"), *text = calloc(MAX_YAML_BYTES + 1, 1);
    os_file file = OS_NO_FILE;
    size_t size = 0;
    int cause = path && text ? os_file_open(path, &file) : ENOMEM;
    if (!cause) cause = os_file_read(file, text, MAX_YAML_BYTES, 0, &size);
    os_file_close(file);
    if (!cause && size == MAX_YAML_BYTES) cause = EFBIG;
    if (!cause && strlen(text) < size) cause = EILSEQ;

    const size_t line = cause ? 0 : model_paths_parse(text, search_extra_path, self);
    if (cause && cause != ENOENT)
        ADD_FINDING(&self->out->problems, "models", "", "cannot read extra_model_paths.yaml: %s", os_strerror(cause));
    if (line)
        ADD_FINDING(&self->out->problems, "models", "Write it as extra_model_paths.yaml.example does.",
                    "line %zu of extra_model_paths.yaml was not understood, so its section's models are left out",
                    line);
    free(text);
    free(path);
}

tl_status comfyui_find_models(const char *folder, comfyui_facts *out, tl_error *error) {
    if (!*folder || strstr(folder, "://")) return TL_OK;
    search self = {.out = out};
    const bool portable = !has(&self, folder, "custom_nodes") && has(&self, folder, "ComfyUI/main.py");
    char *root = join(&self, folder, portable ? "ComfyUI" : "");
    char *models = root ? join(&self, root, "models") : NULL;
    self.root = root;
    out->found =
        models && has(&self, root, "custom_nodes") && (has(&self, root, "models") || has(&self, root, "main.py"));
    if (out->found) {
        for (size_t i = 0; i < COUNT_OF(KINDS); i++) search_folder(&self, KINDS[i].folder, models, KINDS[i].folder);
        search_extra_paths(&self);
        comfyui_sort_models(out);
    }
    free(models);
    free(root);
    return self.out_of_memory ? OUT_OF_MEMORY(error) : TL_OK;
}

static int larger_first(const void *left, const void *right) {
    const model_facts *a = left, *b = right;
    return a->file.size == b->file.size ? strcmp(a->path, b->path) : a->file.size < b->file.size ? 1 : -1;
}

void comfyui_sort_models(comfyui_facts *self) {
    qsort(self->models, self->count, sizeof *self->models, larger_first);
}
