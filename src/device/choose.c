/* Which card a name means. */
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/text.h"
#include "device/catalog.h"

static const char DIGITS[] = "0123456789";

const device_ops *catalog_api_in(const char *name) {
    for (const device_ops *const *api = device_apis; *api; api++) {
        const size_t length = strlen((*api)->name);
        if (text_starts_with_any_case(name, (*api)->name) && (!name[length] || name[length] == ':')) return *api;
    }
    return NULL;
}

/* The ways in which text can name a card, from the surest to the loosest. */
typedef bool matcher(const device_identity *view, const char *name);

static bool is_whole_name(const device_identity *view, const char *name) {
    return text_equal_any_case(view->id, name) || text_equal_any_case(view->name, name);
}

/* "0000:3b:00.0", "00000000:3B:00.0" as nvidia-smi has it, or "3b:00.0" as lspci does. */
static bool is_pci_address(const device_identity *view, const char *name) {
    const char *bus = strchr(view->pci, ':');
    if (!bus) return false;
    char *rest;
    const unsigned long domain = strtoul(name, &rest, 16);
    if (rest != name && domain == strtoul(view->pci, NULL, 16) && text_equal_any_case(rest, bus)) return true;
    return text_equal_any_case(name, bus + 1);
}

static bool starts_uuid(const char *uuid, const char *prefix) {
    for (; *prefix; prefix++) {
        if (*prefix == '-') continue;
        if (*uuid == '-') uuid++;
        const char letter[] = {*prefix, '\0'};
        if (!text_starts_with_any_case(uuid++, letter)) return false;
    }
    return true;
}

/* ROCm prints a UUID as "GPU-" and the 16 letters that HIP's bytes spell. */
static bool starts_rocm_uuid(const device_identity *view, const char *name) {
    char spelled[32];
    text_print(spelled, sizeof spelled, "GPU-%.16s", (const char *)view->uuid);
    return view->ops == &hip_ops && text_starts_with_any_case(spelled, name);
}

static bool contains_any_case(const char *text, const char *part) {
    for (; *text; text++)
        if (text_starts_with_any_case(text, part)) return true;
    return false;
}

/* "4090" could start a UUID as well as be part of a name, so neither reading beats the other. */
static bool is_part(const device_identity *view, const char *name) {
    if (contains_any_case(view->name, name) || text_starts_with_any_case(view->id, name)) return true;
    if (!identity_has_uuid(view) || name[0] == '-') return false;
    return starts_uuid(identity_uuid(view).text, name) || starts_rocm_uuid(view, name);
}

typedef struct card_set {
    bool has[DEVICE_LIST_CAPACITY];
    size_t count, last;
} card_set;

static card_set cards_matching(const catalog *self, const char *name) {
    static matcher *const ways[] = {is_whole_name, is_pci_address, is_part};
    card_set found = {0};
    for (size_t way = 0; way < COUNT_OF(ways) && !found.count; way++) {
        for (size_t i = 0; i < self->views.count; i++) {
            const size_t card = self->card_of[i];
            if (found.has[card] || !ways[way](&self->views.items[i], name)) continue;
            found.has[card] = true;
            found.last = card;
            found.count++;
        }
    }
    return found;
}

typedef struct choices {
    char text[1600];
} choices;

/* "cuda:0 or vulkan:1 (NVIDIA H100, GPU-...); cpu", for the cards in `only`, or for all if it is NULL. */
static choices list_choices(const catalog *self, const card_set *only) {
    choices out = {""};
    for (size_t rank = 0; rank < self->card_count; rank++) {
        const size_t card = self->cards[rank];
        if (only && !only->has[card]) continue;
        if (out.text[0]) text_append(out.text, sizeof out.text, "; ");
        for (size_t i = card; i < self->views.count; i++)
            if (self->card_of[i] == card)
                text_append(out.text, sizeof out.text, "%s%s", i == card ? "" : " or ", self->views.items[i].label);
        text_append(out.text, sizeof out.text, " (%s, %s)", self->views.items[card].name, self->views.items[card].id);
    }
    if (!only) text_append(out.text, sizeof out.text, "%scpu", out.text[0] ? "; " : "");
    return out;
}

static tl_status no_such_device(const catalog *self, const char *name, const tl_error *cause, tl_error *error) {
    if (!cause)
        return FAIL(error, TL_ERROR_NOT_FOUND, "there is no device '%s'. The choices are: %s.", name,
                    list_choices(self, NULL).text);
    const size_t length = strlen(cause->message);
    return FAIL(error, cause->code, "cannot use device '%s': %s%s The choices are: %s.", name, cause->message,
                length && cause->message[length - 1] == '.' ? "" : ".", list_choices(self, NULL).text);
}

static const device_identity *best_under(const catalog *self, const device_ops *api) {
    if (self->preferred && self->preferred->ops == api) return self->preferred;
    const device_identity *view = NULL;
    for (size_t rank = 0; rank < self->card_count && !view; rank++) view = catalog_view(self, self->cards[rank], api);
    return view;
}

static const device_identity *labelled(const catalog *self, const char *label) {
    for (size_t i = 0; i < self->views.count; i++)
        if (text_equal_any_case(self->views.items[i].label, label)) return &self->views.items[i];
    return NULL;
}

/* A forked child that quietly got the CPU in place of its parent's GPU would be a trap. */
static tl_status choose_automatically(const catalog *self, const device_identity **view, tl_error *error) {
    for (size_t i = 0; i < self->problem_count; i++)
        if (self->problems[i].error.code == TL_ERROR_FORKED) return error_copy(error, &self->problems[i].error);
    *view = self->card_count ? &self->views.items[self->cards[0]] : NULL;
    if (self->preferred && self->preferred->kind != TL_DEVICE_SOFTWARE)
        *view = &self->views.items[catalog_card_of(self, self->preferred)];
    if (*view && (*view)->kind == TL_DEVICE_SOFTWARE) *view = NULL;
    return TL_OK;
}

tl_status catalog_choose(const catalog *self, const char *name, const device_identity **view, tl_error *error) {
    if (text_equal_any_case(name, "auto")) return choose_automatically(self, view, error);

    const device_ops *api = catalog_api_in(name);
    if (api) {
        *view = strchr(name, ':') ? labelled(self, name) : best_under(self, api);
        return *view ? TL_OK : no_such_device(self, name, catalog_problem_of(self, api), error);
    }

    /* A short number is meant as an index, and would match some digit of a name by chance. */
    if (strlen(name) < 3 && !name[strspn(name, DIGITS)])
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "'%s' names no device, since each API numbers them in its own way. The choices are: %s.", name,
                    list_choices(self, NULL).text);
    const card_set found = cards_matching(self, name);
    if (!found.count) return no_such_device(self, name, catalog_fault(self), error);
    if (found.count > 1)
        return FAIL(error, TL_ERROR_ARGUMENT, "'%s' is ambiguous: it matches %zu devices. Name one of: %s.", name,
                    found.count, list_choices(self, &found).text);
    *view = &self->views.items[found.last];
    return TL_OK;
}
