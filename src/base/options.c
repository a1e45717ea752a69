#include "base/options.h"

#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"

enum { IMPLAUSIBLE_SIZE = 4096 };

tl_status options_read(void *ours, size_t our_size, const void *theirs, const char *type_name, tl_error *error) {
    memset(ours, 0, our_size);
    if (!theirs) return TL_OK;

    size_t their_size;
    memcpy(&their_size, theirs, sizeof their_size);
    if (their_size < sizeof their_size || their_size >= IMPLAUSIBLE_SIZE)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s.size is %zu: set it to sizeof(%s)", type_name, their_size, type_name);
    for (size_t at = our_size; at < their_size; at++)
        if (((const char *)theirs)[at])
            return FAIL(error, TL_ERROR_UNSUPPORTED, "%s sets an option that Tensorlift %s lacks: upgrade the library",
                        type_name, tl_version());
    memcpy(ours, theirs, smaller(our_size, their_size));
    return TL_OK;
}

const char *tl_version(void) {
    return TL_VERSION;
}
