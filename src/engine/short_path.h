/* The short path: the caller's thread stands in for a worker, where waking one would take longer than the work. */
#pragma once

#include "engine/worker.h"

/* Whether the batch is small, and nothing in it can hang or wait for a device. Called without the lock. */
bool short_path_suits(const batch *added);

/* Like schedule_batch, but the batch has usually ended when it returns. It unlocks meanwhile. */
tl_status short_path_run(batch *added, tl_error *error);

/* Runs a `local` task, without the lock. */
tl_status short_path_run_task(engine_task *task, const tl_interrupt *interrupt, tl_error *error);
