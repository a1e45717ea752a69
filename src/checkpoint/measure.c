/* Measures the read bandwidth and the cached fraction of a checkpoint's storage. */
#include <stdlib.h>

#include <tensorlift/measure.h>
#include <tensorlift/transfer.h>

#include "base/arithmetic.h"
#include "checkpoint/checkpoint.h"
#include "engine/engine.h"
#include "os/thread.h"
#include "storage/framed.h"

static const double STEP_SECONDS = 0.01;

static tl_status read_everything(tl_transfer *transfer, const tl_checkpoint *checkpoint, tl_error *error) {
    const size_t count = tl_checkpoint_describe(checkpoint)->file_count;
    extent *extents = calloc(count + 1, sizeof *extents);
    if (!extents) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        storage_file *file = stored_file(checkpoint_file(checkpoint, i)); /* decoding would time the CPU */
        extents[i] = (extent){.file = file, .size = file->size};
    }
    return transfer_add(transfer, IO_DISCARD, extents, count, error);
}

/* The time is taken when bytes were last seen to arrive, so that requests still in flight do not dilute it. */
static tl_status sample_reads(tl_transfer *transfer, double seconds, const tl_interrupt *interrupt, read_timing *timing,
                              tl_error *error) {
    const double deadline = os_now() + seconds;
    *timing = (read_timing){0};
    for (tl_status status = TL_PENDING; status == TL_PENDING && (os_now() < deadline || timing->all.bytes == 0);) {
        TRY(interrupt_check(interrupt, error));
        status = tl_transfer_wait(transfer, STEP_SECONDS, error);
        if (status != TL_PENDING) TRY(status);
        tl_stats *stats;
        TRY(tl_transfer_stats(transfer, &stats, error));
        const timed_bytes seen = {(double)stats->bytes, stats->seconds};
        if (seen.bytes > timing->all.bytes) timing->all = seen;
        if (seen.seconds <= seconds / 3) timing->early = timing->all;
        tl_free(stats);
    }
    return TL_OK;
}

tl_status checkpoint_time_reads(tl_checkpoint *checkpoint, tl_io io, double seconds, const tl_interrupt *interrupt,
                                read_timing *timing, tl_error *error) {
    const tl_transfer_options options = {.size = sizeof options, .io = io};
    tl_transfer *transfer;
    TRY(tl_transfer_create(checkpoint_engine(checkpoint), &options, &transfer, error));
    transfer_hide(transfer);
    tl_status status = read_everything(transfer, checkpoint, error);
    if (status == TL_OK) status = sample_reads(transfer, seconds, interrupt, timing, error);
    tl_transfer_destroy(transfer);
    return status;
}

tl_status tl_measure_storage(tl_checkpoint *checkpoint, double seconds, const tl_interrupt *interrupt, double *rate,
                             tl_error *error) {
    read_timing timing;
    tl_status status = checkpoint_time_reads(checkpoint, TL_IO_DIRECT, seconds, interrupt, &timing, error);
    if (status == TL_ERROR_UNSUPPORTED)
        status = checkpoint_time_reads(checkpoint, TL_IO_BUFFERED, seconds, interrupt, &timing, error);
    if (status == TL_OK) *rate = timing.all.seconds > 0 ? timing.all.bytes / timing.all.seconds : 0;
    return status;
}

tl_status tl_measure_cached(tl_checkpoint *checkpoint, const tl_interrupt *interrupt, double *share, tl_error *error) {
    TRY(engine_check(checkpoint_engine(checkpoint), error));
    double cached = 0, total = 0;
    for (size_t i = 0; i < tl_checkpoint_describe(checkpoint)->file_count; i++) {
        TRY(interrupt_check(interrupt, error));
        storage_file *file = checkpoint_file(checkpoint, i);
        const double cached_fraction = file->kind == VOLUME_RAM ? 1 : storage_cached_fraction(file, 0, file->size);
        if (cached_fraction < 0)
            return FAIL(error, TL_ERROR_UNSUPPORTED, "the system will not say how much of %s is cached", file->name);
        cached += cached_fraction * (double)file->size;
        total += (double)file->size;
    }
    *share = total > 0 ? cached / total : 1;
    return TL_OK;
}
