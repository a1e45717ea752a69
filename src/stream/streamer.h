/* A streamer is a mechanism, the policy that steers it, and the timing of its caller's waits. */
#pragma once

#include "stream/cyclic.h"

struct tl_streamer {
    tl_engine *engine;
    residency residency;
    cyclic_policy policy;
    stream_block *pending;            /* between an acquire's TL_PENDING and its repeat */
    const stream_block *latest_table; /* that was acquired by parts */
    void *stream;                     /* of the latest release */
    double first_use, latest_use;
    double idle_seconds, overlapped_seconds; /* of waiting: with the device idle, and while it still had work */
};
