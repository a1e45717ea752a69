/* Timing a part of a real load, which is the only way to count set-up, allocation and the processors at hand.
 *
 * A sample lasts about `seconds` at most, and holds a small share of the device's memory at a time. With no room on the
 * device it stays zero. */
#ifndef TL_DOCTOR_SAMPLE_H
#define TL_DOCTOR_SAMPLE_H

#include <tensorlift/checkpoint.h>

#include "base/arithmetic.h"
#include "doctor/facts.h"

/* Fewer bytes than this tell the cost of starting, but no rate. */
#define SAMPLE_PIECE_BYTES (32 * MIB)

/* Loads tensors that are in the page cache, and no others. */
tl_status sample_cached(tl_checkpoint *checkpoint, tl_device *device, double seconds, load_sample *sample,
                        tl_error *error);

/* Where too little is cached for that: loads up to `bytes` bytes from host memory. */
tl_status sample_from_memory(tl_engine *engine, uint64_t bytes, tl_device *device, double seconds, load_sample *sample,
                             tl_error *error);

#endif
