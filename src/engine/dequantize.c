/* tl_dequantize: one kernel on a GPU, or tiles that the caller shares with idle workers. */
#include <math.h>

#include "base/arithmetic.h"
#include "base/options.h"
#include "codec/quant/plan.h"
#include "device/gpu_kernel.h"
#include "engine/engine.h"
#include "engine/state.h"
#include "engine/task.h"

/* A share takes about 20 microseconds, and a thread is worth waking for 8 of them. */
enum { SHARE_TILES = 16, THREAD_TILES = 8 * SHARE_TILES };

/* A task for its references alone: a worker may come to it after the call has returned, and then finds no tiles. */
typedef struct shared_job {
    engine_task base;
    const quant_type *type;
    quant_job job;
    uint64_t tiles;
    _Atomic uint64_t next;
    os_mutex lock;
    os_condition finished;
    uint64_t done;
} shared_job;

typedef struct job_task {
    engine_task base;
    shared_job *shared;
} job_task;

static void take_shares(shared_job *self) {
    uint64_t done = 0;
    for (uint64_t first; (first = atomic_fetch_add(&self->next, SHARE_TILES)) < self->tiles;) {
        const uint64_t count = smaller(self->tiles - first, SHARE_TILES);
        quant_run(self->type, &self->job, first, count);
        done += count;
    }
    os_lock(&self->lock);
    self->done += done;
    if (self->done == self->tiles) os_signal(&self->finished);
    os_unlock(&self->lock);
}

static tl_status run_task(engine_task *base, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store, (void)cancel, (void)error;
    take_shares(((job_task *)base)->shared);
    return TL_OK;
}

static void clean_up_task(engine_task *base) {
    task_release(&((job_task *)base)->shared->base);
}

static void clean_up_job(engine_task *base) {
    os_condition_destroy(&((shared_job *)base)->finished);
    os_mutex_destroy(&((shared_job *)base)->lock);
}

static bool ask_for_help(shared_job *shared) {
    job_task *task = task_create(shared->base.engine, sizeof *task, run_task, clean_up_task, "dequantising");
    if (!task) return false;
    task->shared = shared;
    shared->base.references++;
    const bool posted = task_post(&task->base, NULL) == TL_OK;
    task_release(&task->base);
    return posted;
}

/* Without memory or threads, the caller does it all. */
static void run_on_cpu(tl_engine *engine, const quant_type *type, const quant_job *job, uint64_t threads) {
    const uint64_t tiles = quant_tile_count(type, job);
    threads = smaller(threads, tiles / THREAD_TILES);
    shared_job *shared = threads > 1 ? task_create(engine, sizeof *shared, NULL, clean_up_job, "dequantising") : NULL;
    if (!shared) {
        quant_run(type, job, 0, tiles);
        return;
    }
    shared->type = type, shared->job = *job, shared->tiles = tiles;
    os_mutex_init(&shared->lock);
    os_condition_init(&shared->finished);
    while (--threads && ask_for_help(shared)) continue;
    take_shares(shared);
    os_lock(&shared->lock);
    while (shared->done < tiles) os_wait(&shared->finished, &shared->lock);
    os_unlock(&shared->lock);
    task_release(&shared->base);
}

static tl_status run_on_gpu(tl_memory out, const quant_type *type, quant_job *job, double timeout, tl_error *error) {
    const char *kernel = type->kernels[job->regular];
    const tl_status status = gpu_kernel_wait(out.device, kernel, timeout < 0 ? INFINITY : timeout, error);
    if (status == TL_PENDING) return FAIL(error, TL_PENDING, "%s is still loading its kernels", out.device->label);
    if (status != TL_OK && error) error->code = TL_ERROR_UNSUPPORTED;
    if (status != TL_OK) return TL_ERROR_UNSUPPORTED;
    return gpu_kernel_launch(out.device, out.stream, kernel, quant_grid(type, job), job, error);
}

tl_status tl_quantized_check(const tl_quantized *weight, tl_error *error) {
    tl_quantized ours;
    const quant_type *type;
    quant_job job;
    TRY(options_read(&ours, sizeof ours, weight, "tl_quantized", error));
    return quant_plan(quant_types(), &ours, &type, &job, error);
}

tl_status tl_dequantize(const tl_quantized *weight, tl_dtype to, tl_memory out, double timeout, tl_error *error) {
    tl_quantized ours;
    const quant_type *type;
    quant_job job;
    if (!out.device) return FAIL(error, TL_ERROR_ARGUMENT, "`out` needs a device");
    tl_engine *engine = out.device->engine;
    TRY(engine_check(engine, error));
    TRY(options_read(&ours, sizeof ours, weight, "tl_quantized", error));
    TRY(quant_plan(quant_types(), &ours, &type, &job, error));
    TRY(quant_aim(&ours, &job, to, (void *)((uintptr_t)out.base + out.offset), error));
    if (!out.device->ops->host_memory) return run_on_gpu(out, type, &job, timeout, error);
    const uint64_t most = engine->settings.threads;
    run_on_cpu(engine, type, &job, ours.threads ? smaller(ours.threads, most) : most);
    return TL_OK;
}
