#include "checkpoint/folder.h"

#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "format/tlpack.h"

enum { MAX_DIGITS = 9, MAX_NAMES_SHOWN = 24 };

static const char *const unfinished_endings[] = {".incomplete", ".part",        ".partial", ".crdownload", ".download",
                                                 ".opdownload", ".downloading", ".aria2",   ".tmp",        ".!qb"};
static const char *const pickle_endings[] = {".bin", ".pt", ".pth", ".ckpt"};
static const char *const foreign_endings[] = {".onnx", ".h5",  ".msgpack", ".npz", ".tflite",
                                              ".zip",  ".tar", ".gz",      ".7z",  ".pkl"};
#define DIFFUSERS_STEM "diffusion_pytorch_model"
static const char *const usual_stems[] = {"model", DIFFUSERS_STEM};
static const char *const usual_pickle_stems[COUNT_OF(usual_stems)] = {"pytorch_model", DIFFUSERS_STEM};

/* The models of transformers, diffusers and PEFT in formats other than safetensors. */
static const char *const unread_models[] = {"pytorch_model", DIFFUSERS_STEM, "adapter_model", "tf_model", "flax_model"};
static const char *const precisions[] = {".fp16", ".bf16", ".fp32"};

static size_t ending_among(const char *name, const char *const *endings, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (text_ends_with_any_case(name, endings[i])) return strlen(endings[i]);
    return 0;
}

#define ENDING_AMONG(name, endings) ending_among((name), (endings), COUNT_OF(endings))

bool mentions_any(const char *text, const char *const *words, size_t count) {
    for (; *text; text++)
        for (size_t i = 0; i < count; i++)
            if (text_starts_with_any_case(text, words[i])) return true;
    return false;
}

size_t unfinished_ending(const char *name) {
    return ENDING_AMONG(name, unfinished_endings);
}

/* Returns how many digits it read. */
static size_t read_digits(const char *text, size_t *number) {
    const size_t count = strspn(text, "0123456789");
    if (count > MAX_DIGITS) return 0;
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
        if (!total_digits || !found->total || found->total > MAX_FILES || found->number > found->total) continue;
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

bool component_needs_no_weights(const char *name) {
    static const char *const words[] = {"tokenizer", "scheduler", "processor", "feature_extractor", "guider"};
    return MENTIONS_ANY(name, words);
}

bool folder_is_usual_name(const char *name) {
    for (size_t i = 0; i < COUNT_OF(usual_stems); i++) {
        const char *rest = text_starts_with(name, usual_stems[i]) ? name + strlen(usual_stems[i]) : "";
        if (strcmp(rest, ".safetensors") == 0 || strcmp(rest, ".safetensors.index.json") == 0) return true;
        if (strcmp(rest, TLPACK_EXTENSION) == 0 || strcmp(rest, TLPACK_EXTENSION ".index.json") == 0) return true;
        rest = text_starts_with(name, usual_pickle_stems[i]) ? name + strlen(usual_pickle_stems[i]) : "";
        if (strcmp(rest, ".bin") == 0 || strcmp(rest, ".bin.index.json") == 0) return true;
    }
    return false;
}

bool folder_leaves_a_choice(const text_list *names) {
    size_t usual = 0;
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->items[i];
        numbering part;
        const bool is_single = text_ends_with_any_case(name, ".safetensors") && !numbering_find(name, &part);
        if (!is_single && !text_ends_with_any_case(name, ".safetensors.index.json")) continue;
        if (text_starts_with(name, DIFFUSERS_STEM)) continue;
        if (!text_starts_with(name, "model.safetensors") || usual++) return true;
    }
    return false;
}

/* The forms that one checkpoint takes, best first. */
typedef enum form { SINGLE, INDEX, SERIES, UNFINISHED, SUBFOLDER } form;

typedef struct candidate {
    const char *name;
    char *key; /* what all files of one checkpoint share: "model.fp16" */
    bool gguf, packed;
    const char *pickle;   /* the ending of a PyTorch checkpoint, or NULL */
    bool second_spelling; /* of its form: ".sft", or an index's name that does not end in the variant */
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

static bool cut_pickle_ending(candidate *self) {
    for (size_t i = 0; i < COUNT_OF(pickle_endings) && !self->pickle; i++)
        if (cut_ending(self->key, pickle_endings[i])) self->pickle = pickle_endings[i];
    return self->pickle;
}

/* Reduces `key`, initially a copy of the name. False if it does not name weights. */
static bool classify(candidate *self) {
    char *key = self->key;
    if (cut_ending(key, "/")) {
        self->form = SUBFOLDER;
        return true;
    }
    const size_t ending = unfinished_ending(key);
    key[strlen(key) - ending] = '\0';

    if (cut_ending(key, ".json")) {
        self->second_spelling = text_ends_with_any_case(key, ".index");
        self->packed = cut_inside(key, TLPACK_EXTENSION);
        if (!cut_inside(key, ".safetensors") && !self->packed) {
            if (!cut_inside(key, ".bin")) return false;
            self->pickle = pickle_endings[0];
        }
        if (!cut_ending(key, ".index") && !cut_inside(key, ".index")) return false;
        self->form = INDEX;
    } else {
        self->packed = cut_ending(key, TLPACK_EXTENSION);
        self->gguf = cut_ending(key, ".gguf");
        self->second_spelling = !self->gguf && !cut_ending(key, ".safetensors") && !self->packed;
        if (self->second_spelling && !cut_ending(key, ".sft") && !cut_ending(key, ".safetensor") &&
            !cut_pickle_ending(self))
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
    int order = strcmp(a->pickle ? a->pickle : "", b->pickle ? b->pickle : ""); /* PyTorch's come last */
    if (!order) order = strcmp(a->key, b->key);
    return order ? order : (a->gguf + 2 * (a->form == SUBFOLDER)) - (b->gguf + 2 * (b->form == SUBFOLDER));
}

/* A second save leaves the first one's files of the other form. transformers then takes the single file, and diffusers
 * the index. Both know nothing of .tlpack, which therefore comes after any whole form of the original. */
static int preference(const candidate *self) {
    const bool comes_first = self->form == INDEX && text_starts_with_any_case(self->key, DIFFUSERS_STEM);
    const int group = self->form >= UNFINISHED ? 2 : self->packed;
    return 16 * group + 2 * (comes_first ? -1 : (int)self->form) + self->second_spelling;
}

static int compare_candidates(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    const int order = compare_checkpoints(a, b);
    return order ? order : preference(a) != preference(b) ? preference(a) - preference(b) : strcmp(a->name, b->name);
}

static bool are_rival_series(const candidate *a, const candidate *b) {
    numbering first, second;
    return a->form == SERIES && b->form == SERIES && a->packed == b->packed && numbering_find(a->name, &first) &&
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
        else if (all[best].form == SINGLE && all[i].form == SERIES && all[i].packed == all[best].packed &&
                 !all[best].passed_over)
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

static bool names_a_quantisation(const char *key) {
    for (const char *at = key; *at; at++)
        if ((*at == 'Q' || *at == 'q') && at[1] >= '1' && at[1] <= '8') return true;
    return false;
}

/* Whether it is a model's companion file. Models quantised with an importance matrix mention "imatrix" too. */
static bool is_accessory(const char *key, bool gguf) {
    static const char *const projectors[] = {"mmproj", "mm_proj", "projector"}, *const matrices[] = {"imatrix"};
    static const char *const training[] = {"optimizer",     "optim_state",    "rng_state",    "random_states",
                                           "trainer_state", "training_state", "training_args"};
    if (MENTIONS_ANY(key, projectors)) return true;
    if (gguf) return MENTIONS_ANY(key, matrices) && !names_a_quantisation(key);
    return MENTIONS_ANY(key, training) || text_equal_any_case(key, "optim") || text_equal_any_case(key, "scheduler") ||
           text_equal_any_case(key, "scaler");
}

static bool is_named(const candidate *self, const char *variant) {
    return variant && (text_equal_any_case(self->key, variant) || text_equal_any_case(self->name, variant));
}

/* What follows a stem such as "model": nothing, or a dot and a variant. NULL for any other name. */
static const char *after_usual_stem(const candidate *self) {
    const char *const *stems = self->pickle ? usual_pickle_stems : usual_stems;
    for (size_t i = 0; i < COUNT_OF(usual_stems) && !self->gguf; i++) {
        if (!text_starts_with_any_case(self->key, stems[i])) continue;
        const char *rest = self->key + strlen(stems[i]);
        if (!*rest || *rest == '.') return rest;
    }
    return NULL;
}

/* Lower is more likely to be what the user means. */
typedef enum rank { NAMED, USUAL, USUAL_VARIANT, OTHER_INDEX, OTHER_FILE, NAMED_FOLDER, OTHER_FOLDER, NO_CHOICE } rank;

static rank rank_of(const candidate *self, const char *variant) {
    if (is_named(self, variant)) return self->form == SUBFOLDER ? NAMED_FOLDER : NAMED;
    if (variant ? !has_variant(self->key, variant) : self->form == SUBFOLDER) return NO_CHOICE;
    if (self->form == SUBFOLDER) return OTHER_FOLDER;
    if (is_accessory(self->key, self->gguf) && !(variant && is_accessory(variant, self->gguf))) return NO_CHOICE;
    const char *rest = after_usual_stem(self);
    if (rest) return !*rest || (variant && text_equal_any_case(rest + 1, variant)) ? USUAL : USUAL_VARIANT;
    return self->form == INDEX ? OTHER_INDEX : OTHER_FILE;
}

static int score_of(const candidate *self, const char *variant) {
    return 2 * (int)rank_of(self, variant) + (self->form == UNFINISHED);
}

/* The folder's real model, if that is in a less preferred format than `best`, and `best` is no conversion of it. */
static const char *unread_model(const text_list *names, const candidate *best, rank best_rank) {
    const char *rest = after_usual_stem(best);
    if (best->gguf || best->form == SUBFOLDER || best_rank <= USUAL) return NULL;
    if (rest && *rest && ENDING_AMONG(rest, precisions) == strlen(rest)) return NULL;
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->items[i];
        const bool is_pickle = ENDING_AMONG(name, pickle_endings) || text_ends_with_any_case(name, ".bin.index.json");
        if (is_pickle ? best->pickle != NULL : !ENDING_AMONG(name, foreign_endings)) continue;
        for (size_t stem = 0; stem < COUNT_OF(unread_models); stem++)
            if (text_starts_with_any_case(name, unread_models[stem]) &&
                !text_equal_any_case(best->key, unread_models[stem]))
                return name;
    }
    return NULL;
}

typedef struct name_line {
    char text[1400];
    size_t count;
} name_line;

static void line_add(name_line *line, const char *name) {
    const size_t length = strlen(line->text);
    if (line->count <= MAX_NAMES_SHOWN)
        text_print(line->text + length, sizeof line->text - length, "%s%s", length ? ", " : "",
                   line->count < MAX_NAMES_SHOWN ? name : "...");
    line->count++;
}

/* A file that may hold weights under another name, since only its content can tell. */
static bool is_suspect(const char *name) {
    const bool bare =
        !strpbrk(name, "./") && strpbrk(name, "abcdefghijklmnopqrstuvwxyz") && !text_ends_with_any_case(name, "file");
    return *name != '.' && (bare || ENDING_AMONG(name, foreign_endings));
}

static tl_status refuse_unfinished(const char *folder, const char *name, tl_error *error) {
    return FAIL(error, TL_ERROR_FORMAT, "%s holds %s, an unfinished download. Let it finish, or download it again.",
                folder, name);
}

/* For a folder in which no name ends like weights that we read. */
static tl_status choose_by_content(const char *folder, const text_list *names, const name_line *subfolders,
                                   folder_choice *choice, tl_error *error) {
    name_line suspects = {0};
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->items[i];
        if (*name != '.' && unfinished_ending(name)) return refuse_unfinished(folder, name, error);
        if (!is_suspect(name)) continue;
        line_add(&suspects, name);
        choice->name = name;
    }
    if (suspects.count == 1) return TL_OK;
    if (suspects.count)
        return FAIL(
            error, TL_ERROR_FORMAT,
            "%s holds no safetensors, GGUF or PyTorch file, only %s. Download the model in one of those formats; "
            "if one of these files is such, name it.",
            folder, suspects.text);
    if (subfolders->count)
        return FAIL(error, TL_ERROR_NOT_FOUND,
                    "%s holds no safetensors, GGUF or PyTorch file. If one of its folders does, name that: %s", folder,
                    subfolders->text);
    return FAIL(error, TL_ERROR_NOT_FOUND,
                "%s holds no safetensors, GGUF or PyTorch file. Check the path, and that the weights were downloaded.",
                folder);
}

/* On failure, `absent` says whether the model may be in another format. */
static tl_status choose(const char *folder, const text_list *names, const candidate *all, size_t count,
                        const char *variant, folder_choice *choice, bool *absent, tl_error *error) {
    const candidate *best = NULL;
    int best_score = 2 * NO_CHOICE;
    for (const candidate *next = all; next < all + count; next++)
        if (score_of(next, variant) < best_score) best = next, best_score = score_of(next, variant);

    name_line files = {0}, subfolders = {0}, rivals = {0};
    for (const candidate *next = all; next < all + count; next++) {
        line_add(next->form == SUBFOLDER ? &subfolders : &files, next->name);
        if (best && score_of(next, variant) == best_score) line_add(&rivals, next->name);
    }
    *absent = !best;
    if (!best && !files.count) return choose_by_content(folder, names, &subfolders, choice, error);
    choice->lacks_variant = !best && variant;
    if (choice->lacks_variant)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s has no variant \"%s\". It holds: %s%s%s", folder, variant, files.text,
                    subfolders.count ? ", " : "", subfolders.text);
    if (!best)
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "%s holds no model, only files that go with one. %s%s%sTo load such a file, name it: %s", folder,
                    subfolders.count ? "Name one of its folders, or give that as the variant: " : "", subfolders.text,
                    subfolders.count ? ". " : "", files.text);
    if (best->form == UNFINISHED) return refuse_unfinished(folder, best->name, error);
    if (rivals.count > 1)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s holds several checkpoints. Name one, or give its variant: %s", folder,
                    rivals.text);
    const char *unread = unread_model(names, best, rank_of(best, variant));
    *absent = unread != NULL;
    if (unread)
        return FAIL(error, TL_ERROR_FORMAT,
                    "the model in %s is %s, which Tensorlift cannot read. Download its safetensors release; "
                    "if you mean %s, name that.",
                    folder, unread, best->name);
    *choice = (folder_choice){.name = best->name,
                              .passed_over = best->passed_over,
                              .series = best->form == SERIES,
                              .is_variant = variant != NULL,
                              .is_named = is_named(best, variant) || (variant && is_accessory(variant, best->gguf))};
    return TL_OK;
}

static tl_status gather(const text_list *names, arena *memory, candidate **all, size_t *count, tl_error *error) {
    *all = arena_allocate(memory, names->count, sizeof **all);
    if (!*all) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->items[i];
        if (*name == '.') continue; /* hidden: temp files, and the "._" companions that macOS leaves */
        candidate next = {.name = name, .key = arena_text(memory, name, strlen(name))};
        if (!next.key) return OUT_OF_MEMORY(error);
        if (classify(&next)) (*all)[(*count)++] = next;
    }
    *count = keep_best_forms(*all, *count);
    return TL_OK;
}

/* PyTorch's files count only where safetensors and GGUF give no model. */
static tl_status choose_by_format(const char *folder, const text_list *names, const candidate *all, size_t count,
                                  const char *variant, folder_choice *choice, tl_error *error) {
    size_t preferred = 0;
    bool has_files = false, absent;
    for (; preferred < count && !all[preferred].pickle; preferred++) has_files |= all[preferred].form != SUBFOLDER;
    const tl_status status = choose(folder, names, all, preferred, variant, choice, &absent, error);
    if (!absent || preferred == count) return status;

    folder_choice second = {0};
    tl_error failure;
    const tl_status outcome =
        choose(folder, names, all + preferred, count - preferred, variant, &second, &absent, &failure);
    const bool has_suspect = status == TL_OK && outcome != TL_ERROR_FORMAT;
    if (outcome != TL_OK && absent && (has_files || has_suspect)) return status;
    *choice = second;
    return outcome == TL_OK ? TL_OK : error_copy(error, &failure);
}

tl_status folder_choose(const char *folder, const text_list *names, const char *variant, folder_choice *choice,
                        tl_error *error) {
    *choice = (folder_choice){0};
    arena memory = {0};
    candidate *all;
    size_t count = 0;
    tl_status status = gather(names, &memory, &all, &count, error);
    if (status == TL_OK) status = choose_by_format(folder, names, all, count, variant, choice, error);
    arena_release(&memory);
    return status;
}
