/* This machine's ceilings, to hold a transfer's rate against. Rates are in bytes a second. Each function blocks for
 * about `seconds`, and `interrupt` may be NULL. */
#ifndef TENSORLIFT_MEASURE_H
#define TENSORLIFT_MEASURE_H

#include <tensorlift/checkpoint.h>

/* Bare copies from staging memory to the device, with no storage: the link. For the CPU, copies in RAM on every
 * processor. */
TL_API tl_status tl_measure_link(tl_device *device, double seconds, const tl_interrupt *interrupt, double *rate,
                                 tl_error *error);

/* Reads of the checkpoint's files that go nowhere, around the page cache where the storage allows that. */
TL_API tl_status tl_measure_storage(tl_checkpoint *checkpoint, double seconds, const tl_interrupt *interrupt,
                                    double *rate, tl_error *error);

/* The share of the checkpoint, from 0 to 1, that is in the page cache; TL_ERROR_UNSUPPORTED where the system will not
 * tell. */
TL_API tl_status tl_measure_cached(tl_checkpoint *checkpoint, const tl_interrupt *interrupt, double *share,
                                   tl_error *error);

#endif
