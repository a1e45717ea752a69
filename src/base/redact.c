#include "base/redact.h"

#include <stddef.h>
#include <string.h>

#include "base/text.h"

#define SPACES " \t\r\n"
#define SLASHES "/\\"
#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

/* How far to look for the end of a password, which may be a long token, and of anything else. It keeps time linear. */
enum { PASSWORD_REACH = 4096, REACH = 256 };

static bool is_in(char letter, const char *set) {
    return letter && strchr(set, letter);
}

/* The first character that is, or for `skip` is not, in the set; else `end`. */
static const char *find(const char *at, const char *end, const char *set) {
    while (at < end && !is_in(*at, set)) at++;
    return at;
}

static const char *skip(const char *at, const char *end, const char *set) {
    while (at < end && is_in(*at, set)) at++;
    return at;
}

static const char *within(ptrdiff_t reach, const char *at, const char *end) {
    return end - at > reach ? at + reach : end;
}

static bool is_local_or_numeric(const char *at, const char *end) {
    const char *digits_end = skip(at, end, DIGITS ".");
    return text_starts_with(at, "localhost") || text_starts_with(at, "[") ||
           (digits_end - at >= (int)strlen("0.0.0.0") && (digits_end == end || is_in(*digits_end, ":" SLASHES)));
}

/* Whether a host and a path start here, as opposed to the rest of a name such as "model@v1.2/" or "sd@fp16.gguf". */
static bool starts_with_host(const char *at, const char *end) {
    const char *stop = find(at, within(REACH, at, end), SLASHES "@");
    if (stop == end || stop == at || !is_in(*stop, SLASHES)) return false;
    return is_local_or_numeric(at, stop) || find(at, stop, ":") < stop ||
           (find(at, stop, ".") < stop && is_in(stop[-1], LETTERS));
}

static bool has_parameter(const char *at, const char *end) {
    return find(find(at, end, "?"), end, "=") < end;
}

/* From a password's first '@' to its last. */
static const char *last_at_sign(const char *at, const char *end) {
    for (const char *next; (next = find(at + 1, end, "@")) < end; at = next) {
        const bool is_past_host = starts_with_host(at + 1, end) && !starts_with_host(next + 1, end);
        if (is_past_host || (has_parameter(at, next) && !starts_with_host(next + 1, end))) break;
    }
    return at;
}

const char *redact_find_user_end(const char *authority, const char *end) {
    const char *stop = find(authority, end, SLASHES "?#"), *at = find(authority, stop, "@");
    if (at < stop) return last_at_sign(at, end);
    const char *colon = find(authority, stop, ":"), *limit = within(PASSWORD_REACH, stop, end);
    if (colon == stop || is_local_or_numeric(authority, stop) || (at = find(stop, limit, "@")) == limit) return NULL;
    const char *last = last_at_sign(at, within(REACH, at, end));
    const bool may_be_port = skip(colon + 1, stop, DIGITS) == stop;
    return !may_be_port || starts_with_host(last + 1, end) ? last : NULL;
}

typedef struct word {
    const char *start, *end; /* without the punctuation that follows it in a sentence */
    const char *text_end;
    const char *user, *user_end; /* what to hide; NULL if it has none */
    const char *web_url;         /* where a URL starts in which '?', '#' and '&' are no part of a name; or NULL */
} word;

static const char *end_of_word(const char *at, const char *text_end) {
    const char *end = find(at, text_end, SPACES);
    while (end > at && is_in(end[-1], "\"'`:;,.)>")) end--;
    return end;
}

static bool is_named(const char *at, const char *end, const char *name) {
    return (size_t)(end - at) == strlen(name) && text_starts_with_any_case(at, name);
}

/* Whether a host follows these slashes: "https://", "htps:/", "https//" or "s3:\", but not "C:\" or "/mnt/nas:/". */
static bool ends_scheme(word *self, const char *slashes, const char *after) {
    const bool has_colon = slashes > self->start && is_in(slashes[-1], ":;");
    const char *end = slashes - has_colon, *name = end;
    while (name > self->start && is_in(name[-1], LETTERS DIGITS)) name--;
    const bool is_plain_text = has_colon && (is_named(name, end, "s3") || is_named(name, end, "hf"));
    const bool is_double = after - slashes > 1, is_near_http = end - name > 2 && end - name < 8 &&
                                                               find(name, end, "tT") < end &&
                                                               (is_in(*name, "hH") || find(name, end, "pP") < end);
    const bool is_web =
        has_colon ? !is_plain_text && (is_near_http || (is_double && end - name != 1))
                  : is_named(name, end, "https") || is_named(name, end, "http") || (is_double && is_near_http);
    if (is_web && !self->web_url) self->web_url = after;
    return is_web || is_plain_text || (is_double && end == self->start);
}

static void find_user_after_scheme(word *self, const char *authority) {
    self->user_end = redact_find_user_end(authority, self->end);
    if (self->user_end) {
        self->user = authority;
        return;
    }
    const char *stop = find(authority, self->end, SLASHES "?#"), *colon = find(authority, stop, ":");
    if (colon == stop || find(authority, colon, "[") < colon || skip(colon + 1, stop, DIGITS) == stop) return;

    /* It is no port, so it is a password: one with a space in it, or one that was cut short. */
    const char *limit = within(REACH, self->end, self->text_end), *at = find(self->end, limit, "@");
    if (at < limit) self->end = end_of_word(at, self->text_end);
    self->user = at < limit ? authority : colon + 1;
    self->user_end = at < limit ? last_at_sign(at, self->end) : self->end;
}

/* "user:password@host/path", perhaps behind a folder that was put in front of it. */
static void find_user_without_scheme(word *self, const char *part, const char *stop) {
    const char *colon = find(part, stop, ":"), *limit = within(PASSWORD_REACH, colon, self->end);
    const char *at = colon + 1 < stop ? find(colon, limit, "@") : limit;
    if (at == limit) return;
    const char *last = last_at_sign(at, within(REACH, at, self->end));
    const bool is_file = stop == self->end && (text_starts_with(stop - (stop - at > 12 ? 12 : 0), ".safetensors") ||
                                               text_starts_with(stop - (stop - at > 7 ? 7 : 0), ".tlpack") ||
                                               text_starts_with(stop - (stop - at > 5 ? 5 : 0), ".gguf"));
    if (!starts_with_host(last + 1, self->end) && (part != self->start || at > stop || is_file)) return;
    self->user = part;
    self->user_end = last;
    if (!self->web_url) self->web_url = part;
}

static void find_user(word *self) {
    bool after_scheme = false;
    for (const char *part = self->start; part < self->end && !self->user;) {
        const char *stop = find(part, self->end, SLASHES), *next = skip(stop, self->end, SLASHES);
        if (after_scheme)
            find_user_after_scheme(self, part);
        else
            find_user_without_scheme(self, part, stop);
        after_scheme = !self->user && ends_scheme(self, stop, next);
        part = next;
    }
}

/* A name may hold a '?', but hardly one that is followed by "name=". A query with a space goes on in later words. */
static const char *find_query(const word *self, const char *from, bool in_query) {
    for (const char *at = from; (at = find(at, self->end, "?#&")) < self->end; at++) {
        const bool in_url = self->web_url && at >= self->web_url;
        const char *limit = within(REACH, at, self->end), *after_name = find(at, limit, "=" SLASHES);
        const bool is_parameter = after_name < limit && *after_name == '=';
        if (*at == '&' ? is_parameter && (in_url || in_query) : in_url || (*at == '?' && is_parameter)) return at;
    }
    return NULL;
}

typedef struct rewriter {
    char *out;
    const char *in;
} rewriter;

static void keep_until(rewriter *self, const char *end) {
    memmove(self->out, self->in, (size_t)(end - self->in));
    self->out += end - self->in;
    self->in = end;
}

static void hide(rewriter *self, const char *from, const char *to) {
    keep_until(self, from);
    const size_t dots = to - from < 3 ? (size_t)(to - from) : 3;
    memset(self->out, '.', dots);
    self->out += dots;
    self->in = to;
}

void tl_text_redact(char *text) {
    const char *end = text + strlen(text);
    rewriter result = {text, text};
    bool in_query = false;
    for (const char *at = text; (at = skip(at, end, SPACES "\"'`(<")) < end;) {
        word next = {.start = at, .end = end_of_word(at, end), .text_end = end};
        find_user(&next);
        /* A query comes first if it holds a URL of its own, whose user was then the one found. */
        const char *query = find_query(&next, next.start, in_query);
        if (next.user && !(query && query < next.user)) {
            in_query |= has_parameter(next.user, next.user_end);
            query = find_query(&next, next.user_end, in_query);
            hide(&result, next.user, next.user_end);
        }
        if (query) hide(&result, query + 1, next.end);
        in_query |= query != NULL;
        at = find(next.end, end, SPACES);
    }
    keep_until(&result, end + 1);
}
