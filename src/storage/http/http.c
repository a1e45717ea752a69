/* The back end for http:// and https://. */
#include <stdlib.h>
#include <string.h>

#include "storage/backend.h"
#include "storage/http/object.h"
#include "storage/http/url.h"

typedef struct web_target {
    http_target target;
    atomic_bool is_folder;
    char url[];
} web_target;

static char *web_make_url(http_target *target) {
    return text_copy(((web_target *)target)->url);
}

static bool path_ends_with(const char *url, const char *suffix) {
    const url_parts parts = url_split(url);
    const size_t length = strlen(suffix);
    return (size_t)(parts.query - parts.path) >= length && text_starts_with_any_case(parts.query - length, suffix);
}

/* Servers answer for a folder that is named without its slash with a redirect to the name with it. */
static bool leads_to_folder(const char *url, const http_refusal *refusal) {
    char *next = url_resolve(url, connection_header(refusal->response, "Location"));
    char *before = storage_base_name(url), *after = next ? storage_base_name(next) : NULL;
    const bool leads = before && after && strcmp(before, after) == 0 && path_ends_with(next, "/");
    free(next);
    free(before);
    free(after);
    return leads;
}

static void web_explain(http_target *target, http_refusal *refusal, tl_error *error) {
    web_target *self = (web_target *)target;
    const url_parts parts = url_split(self->url);
    const int status = refusal->status;
    if ((status == 301 || status == 308) && leads_to_folder(self->url, refusal)) self->is_folder = true;
    if (parts.query != parts.fragment && (status == 400 || status == 401 || status == 403 || status == 410))
        error_set(error, TL_ERROR_PERMISSION,
                  "%s denies access (HTTP %d). If this is a signed URL it has probably expired: get one that "
                  "lasts longer.",
                  connection_origin(refusal->response), status);
}

static void web_destroy(http_target *target) {
    free(target);
}

static const http_service web_service = {.make_url = web_make_url, .explain = web_explain, .destroy = web_destroy};

static tl_status make_target(storage *store, const char *url, http_target **made, tl_error *error) {
    if (!url_split(url).valid)
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "its host or port is not valid. In a password, write '/', '?' and '#' as %%2F, %%3F and %%23.");
    web_target *self = calloc(1, sizeof *self + strlen(url) + 1);
    if (!self) return OUT_OF_MEMORY(error);
    memcpy(self->url, url, strlen(url) + 1);
    target_init(&self->target, &web_service, store->http);
    *made = &self->target;
    return TL_OK;
}

static tl_status probe_folder(storage *store, const char *url, cancel_token *cancel, bool *is_folder, tl_error *error) {
    http_request request = {0};
    TRY(make_target(store, url, &request.target, error));
    http_reset_timeout(&request, cancel);
    const tl_status status = object_probe(&request, error);
    *is_folder = ((web_target *)request.target)->is_folder;
    http_end(&request);
    target_destroy(request.target);
    return *is_folder ? TL_OK : status;
}

static tl_status web_resolve(storage *store, const char *location, cancel_token *cancel, char **resolved,
                             bool *is_folder, tl_error *error) {
    const url_parts parts = url_split(location);
    *is_folder = parts.valid && (parts.path == parts.query || path_ends_with(location, "/"));
    const bool surely_file = path_ends_with(location, ".safetensors") || path_ends_with(location, ".gguf") ||
                             path_ends_with(location, ".tlpack") || path_ends_with(location, ".json");
    if (!*is_folder && !surely_file) TRY(probe_folder(store, location, cancel, is_folder, error));
    *resolved = text_copy(location);
    return *resolved ? TL_OK : OUT_OF_MEMORY(error);
}

static tl_status web_open(storage *store, const char *location, cancel_token *cancel, storage_file **file,
                          tl_error *error) {
    http_target *target;
    char *name = url_display(location);
    tl_status status = name ? make_target(store, location, &target, error) : OUT_OF_MEMORY(error);
    if (status == TL_OK) status = object_open(target, name, cancel, file, error);
    free(name);
    return status;
}

const storage_backend http_backend = {.prefix = "http://", .resolve = web_resolve, .open = web_open};
const storage_backend https_backend = {.prefix = "https://", .resolve = web_resolve, .open = web_open};
