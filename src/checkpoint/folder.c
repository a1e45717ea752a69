#include "checkpoint/folder.h"

#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/arithmetic.h"
#include "format/header.h"

enum { MOST_DIGITS = 9, MOST_NAMES_SHOWN = 24 };

static const char *const unfinished_endings[] = {".incomplete", ".part",        ".partial", ".crdownload", ".download",
                                                 ".opdownload", ".downloading", ".aria2",   ".tmp",        ".!qb"};
static const char *const pickle_endings[] = {".bin", ".pt", ".pth", ".ckpt", ".pkl"};
static const char *const foreign_endings[] = {".onnx", ".h5",  ".msgpack", ".npz", ".tflite",
                                              ".zip",  ".tar", ".gz",      ".7z"};
static const char *const usual_stems[] = {"model", "diffusion_pytorch_model"};

static size_t ending_among(const char *name, const char *const *endings, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (text_ends_with_any_case(name, endings[i])) return strlen(endings[i]);
    return 0;
}

#define ENDING_AMONG(name, endings) ending_among((name), (endings), COUNT_OF(endings))

size_t unfinished_ending(const char *name) {
    return ENDING_AMONG(name, unfinished_endings);
}

/* Returns how many digits it read. */
static size_t read_digits(const char *text, size_t *number) {
    const size_t count = strspn(text, "0123456789");
    if (count > MOST_DIGITS) return 0;
    *number = 0;
    for (size_t i = 0; i < count; i++) *number = *number * 10 + (size_t)(text[i] - '0');
    return count;
}

bool numbering_find(const char *name, numbering *found) {
    for (size_t at = strlen(name); at--;) {
        if (name[at] != '-' && name[at] != '_') continue;
        const size_t digits = read_digits(name + at + 1, &found->number), middle = at + 1 + digits;
        if (!digits || !text_starts_with_any_case(name + middle, "-of-")) continue;
        const size_t total_digits = read_digits(name + middle + 4, &found->total);
        if (!total_digits || !found->total || found->total > MOST_FILES || found->number > found->total) continue;
        found->start = at;
        found->end = middle + 4 + total_digits;
        found->digits = name[at + 1] == '0' || name[middle + 4] == '0' ? (int)digits : 1;
        return true;
    }
    return false;
}

char *numbering_rename(const char *name, const numbering *found, size_t number) {
    const char *old = name + found->start + 1;
    return text_format("%.*s%0*zu%s", (int)found->start + 1, name, found->digits, number,
                       old + strspn(old, "0123456789"));
}

const char *folder_find(const text_list *names, const char *name) {
    const char *alike = NULL;
    size_t count = 0;
    for (size_t i = 0; i < names->count; i++) {
        if (strcmp(names->items[i], name) == 0) return names->items[i];
        if (text_equal_any_case(names->items[i], name)) alike = names->items[i], count++;
    }
    return count == 1 ? alike : NULL;
}

bool folder_is_model(const text_list *names) {
    return folder_find(names, "config.json") && !folder_find(names, "tokenizer_config.json") &&
           !folder_find(names, "preprocessor_config.json");
}

/* The forms that one checkpoint takes, best first. transformers also prefers a single file to an index. */
typedef enum form { SINGLE, INDEX, SERIES, UNFINISHED, SUBFOLDER } form;

typedef struct candidate {
    const char *name;
    char *key; /* what all files of one checkpoint share: "model.fp16" */
    bool gguf;
    form form;
    const char *passed_over;
} candidate;

static bool cut_ending(char *text, const char *ending) {
    if (!text_ends_with_any_case(text, ending)) return false;
    text[strlen(text) - strlen(ending)] = '\0';
    return true;
}

static bool cut_inside(char *text, const char *part) {
    while (*text && !text_starts_with_any_case(text, part)) text++;
    if (!*text) return false;
    memmove(text, text + strlen(part), strlen(text + strlen(part)) + 1);
    return true;
}

/* Cuts `key`, which starts as a copy of the name, down. False if the name is not that of weights. */
static bool classify(candidate *self) {
    char *key = self->key;
    if (cut_ending(key, "/")) {
        self->form = SUBFOLDER;
        return true;
    }
    const size_t ending = unfinished_ending(key);
    key[strlen(key) - ending] = '\0';

    if (cut_ending(key, ".json")) {
        if (!cut_inside(key, ".safetensors.index")) return false;
        self->form = INDEX;
    } else {
        self->gguf = cut_ending(key, ".gguf");
        if (!self->gguf && !cut_ending(key, ".safetensors") && !cut_ending(key, ".sft") &&
            !cut_ending(key, ".safetensor"))
            return false;
        numbering part;
        self->form = numbering_find(key, &part) ? SERIES : SINGLE;
        if (self->form == SERIES) memmove(key + part.start, key + part.end, strlen(key + part.end) + 1);
        cut_ending(key, ".safetensors"); /* some publishers number the whole name */
    }
    if (ending) self->form = UNFINISHED;
    return true;
}

static int compare_checkpoints(const candidate *a, const candidate *b) {
    const int order = strcmp(a->key, b->key);
    return order ? order : (a->gguf + 2 * (a->form == SUBFOLDER)) - (b->gguf + 2 * (b->form == SUBFOLDER));
}

static int compare_candidates(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    const int order = compare_checkpoints(a, b);
    return order ? order : a->form != b->form ? (int)a->form - (int)b->form : strcmp(a->name, b->name);
}

static bool are_rival_series(const candidate *a, const candidate *b) {
    numbering first, second;
    return a->form == SERIES && b->form == SERIES && numbering_find(a->name, &first) &&
           numbering_find(b->name, &second) && first.total != second.total;
}

/* Leaves one candidate for each checkpoint, and two where series of different lengths share a name. */
static size_t keep_best_forms(candidate *all, size_t count) {
    qsort(all, count, sizeof *all, compare_candidates);
    size_t kept = 0, best = 0;
    for (size_t i = 0; i < count; i++) {
        const bool same = kept && compare_checkpoints(&all[best], &all[i]) == 0;
        if (!same) best = kept;
        if (!same || (kept == best + 1 && are_rival_series(&all[best], &all[i])))
            all[kept++] = all[i];
        else if (all[best].form == SINGLE && all[i].form == SERIES && !all[best].passed_over)
            all[best].passed_over = all[i].name;
    }
    return kept;
}

/* Whether the variant is a word of the key. "Q4_K" is none of "llama-Q4_K_M", nor "F16" of "llama-BF16". */
static bool has_variant(const char *key, const char *variant) {
    for (const char *at = key; *at; at++)
        if ((at == key || strchr(".-_", at[-1])) && text_starts_with_any_case(at, variant) &&
            strchr(".-", at[strlen(variant)]))
            return true;
    return false;
}

enum { NO_CHOICE = 100 };

/* The lower the likelier that the user means it. */
static int rank_of(const candidate *self, const char *variant) {
    const bool named = variant && (text_equal_any_case(self->key, variant) || text_equal_any_case(self->name, variant));
    if (variant ? !named && !has_variant(self->key, variant) : self->form == SUBFOLDER) return NO_CHOICE;
    int rank = self->form == INDEX ? 3 : 4;
    for (size_t i = 0; i < COUNT_OF(usual_stems) && !self->gguf; i++) {
        if (!text_starts_with_any_case(self->key, usual_stems[i])) continue;
        const char *rest = self->key + strlen(usual_stems[i]);
        if (!*rest || *rest == '.') rank = *rest ? 2 : 1;
    }
    if (self->gguf && (has_variant(self->key, "mmproj") || has_variant(self->key, "imatrix"))) rank = 5;
    if (named && self->form != SUBFOLDER) rank = 0;
    if (self->form == SUBFOLDER) rank = 6;
    return 2 * rank + (self->form == UNFINISHED);
}

typedef struct name_line {
    char text[1400];
    size_t count;
} name_line;

static void line_add(name_line *line, const char *name) {
    const size_t length = strlen(line->text);
    if (line->count <= MOST_NAMES_SHOWN)
        text_print(line->text + length, sizeof line->text - length, "%s%s", length ? ", " : "",
                   line->count < MOST_NAMES_SHOWN ? name : "...");
    line->count++;
}

/* A file that may hold weights under another name, since only its content can tell. */
static bool is_suspect(const char *name) {
    const bool bare =
        !strpbrk(name, "./") && strpbrk(name, "abcdefghijklmnopqrstuvwxyz") && !text_ends_with_any_case(name, "file");
    return *name != '.' && (bare || ENDING_AMONG(name, pickle_endings) || ENDING_AMONG(name, foreign_endings));
}

static tl_status refuse_unfinished(const char *folder, const char *name, tl_error *error) {
    return FAIL(error, TL_ERROR_FORMAT, "%s holds %s, an unfinished download. Let it finish, or download it again.",
                folder, name);
}

/* For a folder in which no name ends like weights that we read. */
static tl_status choose_by_content(const char *folder, const text_list *names, const name_line *subfolders,
                                   folder_choice *choice, tl_error *error) {
    name_line suspects = {0};
    bool pickles = false;
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->items[i];
        if (*name != '.' && unfinished_ending(name)) return refuse_unfinished(folder, name, error);
        if (!is_suspect(name)) continue;
        line_add(&suspects, name);
        pickles |= ENDING_AMONG(name, pickle_endings) > 0;
        choice->name = name;
    }
    if (suspects.count == 1) return TL_OK;
    if (suspects.count)
        return FAIL(
            error, TL_ERROR_FORMAT,
            "%s holds no safetensors or GGUF file, only %s. %sDownload the model's safetensors or GGUF release; "
            "if one of these files is such, name it.",
            folder, suspects.text, pickles ? "PyTorch's pickles can run code, so Tensorlift never opens one. " : "");
    if (subfolders->count)
        return FAIL(error, TL_ERROR_NOT_FOUND,
                    "%s holds no safetensors or GGUF file. If one of its folders does, name that: %s", folder,
                    subfolders->text);
    return FAIL(error, TL_ERROR_NOT_FOUND,
                "%s holds no safetensors or GGUF file. Check the path, and that the weights were downloaded.", folder);
}

static tl_status choose(const char *folder, const text_list *names, const candidate *all, size_t count,
                        const char *variant, folder_choice *choice, tl_error *error) {
    const candidate *best = NULL;
    int best_rank = NO_CHOICE;
    for (const candidate *next = all; next < all + count; next++)
        if (rank_of(next, variant) < best_rank) best = next, best_rank = rank_of(next, variant);

    name_line files = {0}, subfolders = {0}, rivals = {0};
    for (const candidate *next = all; next < all + count; next++) {
        line_add(next->form == SUBFOLDER ? &subfolders : &files, next->name);
        if (best && rank_of(next, variant) == best_rank) line_add(&rivals, next->name);
    }
    if (!best && !files.count) return choose_by_content(folder, names, &subfolders, choice, error);
    if (!best)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s has no variant \"%s\". It holds: %s", folder, variant, files.text);
    if (best->form == UNFINISHED) return refuse_unfinished(folder, best->name, error);
    if (rivals.count > 1)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s holds several checkpoints. Name one, or give its variant: %s", folder,
                    rivals.text);
    *choice = (folder_choice){best->name, best->passed_over, best->form == SERIES, variant != NULL};
    return TL_OK;
}

static tl_status gather(const text_list *names, arena *memory, candidate **all, size_t *count, tl_error *error) {
    *all = arena_allocate(memory, names->count, sizeof **all);
    if (!*all) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->items[i];
        if (*name == '.') continue; /* hidden: drafts, and the "._" companions that macOS leaves */
        candidate next = {.name = name, .key = arena_text(memory, name, strlen(name))};
        if (!next.key) return OUT_OF_MEMORY(error);
        if (classify(&next)) (*all)[(*count)++] = next;
    }
    *count = keep_best_forms(*all, *count);
    return TL_OK;
}

tl_status folder_choose(const char *folder, const text_list *names, const char *variant, folder_choice *choice,
                        tl_error *error) {
    *choice = (folder_choice){0};
    arena memory = {0};
    candidate *all;
    size_t count = 0;
    tl_status status = gather(names, &memory, &all, &count, error);
    if (status == TL_OK) status = choose(folder, names, all, count, variant, choice, error);
    arena_release(&memory);
    return status;
}
