/* hf://: what the user's hub cache holds is used in place, and the rest comes from the hub. */
#include <stdlib.h>

#include "os/file.h"
#include "storage/backend.h"
#include "storage/http/environment.h"
#include "storage/http/hub_api.h"

/* An address that is tied to one commit. */
typedef struct pinned {
    hub_address address;
    hub_commit commit;
    char *local; /* where it would be in the hub cache */
    bool is_local, is_local_folder;
} pinned;

/* As the hub's own client does, it falls back on the commit that a branch was last seen at. */
static tl_status recall_commit(pinned *self, tl_status failure, tl_error *error) {
    if (!storage_is_out_of_reach(failure)) return failure;
    char *hash;
    TRY(environment_read(hub_reference_path(&self->address), &hash, error));
    const bool is_known = hub_is_commit(hash);
    if (is_known) text_print(self->commit.hash, sizeof self->commit.hash, "%s", hash);
    free(hash);
    return is_known ? TL_OK : failure;
}

/* Call unpin even if this fails. */
static tl_status pin(storage *store, const char *location, storage_watch *watch, pinned *self, tl_error *error) {
    *self = (pinned){0};
    TRY(hub_address_parse(location, &self->address, error));
    if (!hub_is_commit(self->address.revision)) {
        const tl_status status = hub_find_commit(store->http, &self->address, watch, &self->commit, error);
        if (status != TL_OK) TRY(recall_commit(self, status, error));
        self->address.revision = self->commit.hash;
    }

    self->local = hub_snapshot_path(&self->address);
    if (!self->local) return OUT_OF_MEMORY(error);
    os_file_facts facts;
    self->is_local = os_path_facts(self->local, &facts) == 0;
    self->is_local_folder = self->is_local && facts.type == OS_FOLDER;
    return TL_OK;
}

static void unpin(pinned *self) {
    hub_address_release(&self->address);
    free(self->local);
}

/* The hub lists a folder, and says of a file what it says of nothing at all; opening tells those two apart. */
static tl_status ask_if_folder(storage *store, const pinned *self, storage_watch *watch, bool *is_folder,
                               tl_error *error) {
    *is_folder = self->is_local_folder || !*self->address.path;
    if (*is_folder || self->is_local) return TL_OK;

    text_list names = {0};
    const tl_status status = hub_list_tree(store->http, &self->address, watch, &names, error);
    *is_folder = status == TL_OK && names.count;
    text_list_release(&names);
    return status == TL_ERROR_NOT_FOUND ? TL_OK : status;
}

static tl_status hub_resolve(storage *store, const char *location, storage_watch *watch, char **resolved,
                             bool *is_folder, tl_error *error) {
    pinned self;
    tl_status status = pin(store, location, watch, &self, error);
    if (status == TL_OK) status = ask_if_folder(store, &self, watch, is_folder, error);
    if (status == TL_OK && !(*resolved = hub_address_text(&self.address))) status = OUT_OF_MEMORY(error);
    unpin(&self);
    return status;
}

static tl_status hub_list(storage *store, const char *folder, storage_watch *watch, text_list *names, tl_error *error) {
    pinned self;
    tl_status status = pin(store, folder, watch, &self, error);
    if (status == TL_OK) status = hub_list_tree(store->http, &self.address, watch, names, error);
    unpin(&self);
    return status;
}

/* The hub cache holds only the files that somebody fetched, so its listing is the second choice. */
static bool hub_list_known(storage *store, const char *folder, storage_watch *watch, text_list *names) {
    pinned self;
    tl_error ignored;
    const bool listed = pin(store, folder, watch, &self, &ignored) == TL_OK && self.is_local_folder &&
                        file_scheme.list(store, self.local, watch, names, &ignored) == TL_OK;
    unpin(&self);
    return listed;
}

static tl_status hub_open(storage *store, const char *location, storage_watch *watch, storage_file **file,
                          tl_error *error) {
    pinned self;
    tl_status status = pin(store, location, watch, &self, error);
    if (status == TL_OK)
        status = self.is_local ? file_scheme.open(store, self.local, watch, file, error)
                               : hub_open_file(store->http, &self.address, watch, file, error);
    unpin(&self);
    return status;
}

const storage_scheme hub_scheme = {
    .prefix = "hf://", .resolve = hub_resolve, .list = hub_list, .open = hub_open, .list_known = hub_list_known};
