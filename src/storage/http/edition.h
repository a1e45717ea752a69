/* One version of one file, and the requests that hold a server to it. */
#ifndef TL_STORAGE_HTTP_EDITION_H
#define TL_STORAGE_HTTP_EDITION_H

#include "storage/http/call.h"

typedef struct http_edition {
    http_version version;
    uint64_t size;  /* may be UNKNOWN_SIZE */
    uint64_t place; /* a hash of the path that every reply must come from, or 0 */
} http_edition;

/* A date, or an ETag made from one, tells versions apart only at one path, and a redirect can move to another. */
void edition_tie_to_path(http_edition *self, const char *url);

/* Asks for the bytes from `first` to `end`, or with an `end` of 0 for the whole file. The reply, which `extent`
 * describes, holds byte `first` of this edition, but may start earlier and end anywhere. */
tl_status edition_request(const http_edition *self, http_call *call, uint64_t first, uint64_t end, http_extent *extent,
                          tl_error *error);

/* A web server keeps sending from a file while somebody overwrites it, under headers that were true when it began. So
 * after the last reply has ended this asks once more. It fails if it learns of a change or gets no answer, but not if
 * it is refused: a signed URL may have expired under that reply. */
tl_status edition_confirm(const http_edition *self, http_call *call, tl_error *error);

tl_status edition_changed(tl_error *error);

#endif
