#include "base/json_tree.h"

#include <errno.h>

typedef struct feed {
    const char *at, *end;
    bool starved;
} feed;

/* Only errno tells that an allocation failed, and jansson clears it at each number. So it is read at each byte. */
static size_t give_byte(void *buffer, size_t capacity, void *context) {
    (void)capacity;
    feed *self = context;
    self->starved |= errno == ENOMEM;
    if (self->starved || self->at == self->end) return 0;
    *(char *)buffer = *self->at++;
    return 1;
}

tl_status json_tree_read(const char *text, size_t size, size_t flags, json_t **tree, json_error_t *flaw,
                         tl_error *error) {
    /* There is a second try, since malloc can set errno as it finds memory another way. */
    for (unsigned tries = 0; tries < 2; tries++) {
        feed source = {.at = text, .end = text + size};
        errno = 0;
        *tree = json_load_callback(give_byte, &source, flags, flaw);
        if (!source.starved && errno != ENOMEM) return TL_OK;
        json_decref(*tree);
        *tree = NULL;
    }
    return OUT_OF_MEMORY(error);
}
