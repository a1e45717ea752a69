#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/checksum.h"
#include "engine/short_path.h"
#include "engine/state.h"
#include "os/file.h"

enum { MAX_GROUP_TASKS = 32, MAX_CLOSES = 4 }; /* running at once */

/* Lives on the caller's stack. */
typedef struct task_group {
    struct task_group *next;
    engine_task *const *tasks;
    size_t started, running;
    size_t limit; /* those from here on are no longer wanted */
    double progress_at;
    struct mount_probe *probe; /* one at a time, since a dead mount keeps it */
    double probed_at, answered_at;
    uint64_t file_size;
    tl_error failure;
    os_condition changed;
} task_group;

/* Asks the mount of a silent task whether it is alive. */
typedef struct mount_probe {
    engine_task task;
    task_group *group; /* NULL once that has ended */
} mount_probe;

/* A mount that answers may take this many timeouts over a file, and the time to fetch it at this rate. */
static const double FETCH_TIMEOUTS = 10, SLOWEST_FETCH = 2e6;

void *task_create(tl_engine *engine, size_t size, task_function *run, void (*clean_up)(engine_task *),
                  const char *subject) {
    const size_t subject_size = strlen(subject) + 1;
    engine_task *self = calloc(1, size + subject_size);
    if (!self) return NULL;
    *self = (engine_task){.run = run, .clean_up = clean_up, .engine = engine, .references = 1};
    self->subject = memcpy((char *)self + size, subject, subject_size);
    return self;
}

void task_release(engine_task *self) {
    if (!self || atomic_fetch_sub(&self->references, 1) != 1) return;
    if (self->clean_up) self->clean_up(self);
    engine_release_file(self->engine, self->file);
    free(self);
}

void tasks_release(engine_task *const *tasks, size_t count) {
    for (size_t i = 0; i < count; i++) task_release(tasks[i]);
}

static uint64_t subject_checksum(const engine_task *self) {
    return checksum(self->subject, strlen(self->subject)) | 1;
}

/* A stuck worker keeps its subject, so that trying a dead mount again and again strands no more of them. */
static bool can_start(const tl_engine *engine, const task_group *group) {
    if (group->started >= group->limit || group->running == MAX_GROUP_TASKS) return false;
    if (!engine->workers.stuck) return true;
    const uint64_t subject = subject_checksum(group->tasks[group->started]);
    for (const worker *next = engine->workers.all; next; next = next->next)
        if (next->stuck_on == subject) return false;
    return true;
}

static task_group *group_with_work(const tl_engine *engine) {
    task_group *group = engine->tasks.groups;
    while (group && !can_start(engine, group)) group = group->next;
    return group;
}

/* A stuck close keeps its place, so a dead mount cannot take a worker for each of its files. */
static bool can_close(const tl_engine *engine) {
    return engine->tasks.closing.first && engine->tasks.closing.running < MAX_CLOSES;
}

bool task_ready(const tl_engine *engine) {
    return group_with_work(engine) || engine->tasks.posted.first || can_close(engine);
}

/* Earlier tasks run on, so that the failure that is reported does not depend on timing. */
static void fail_from(tl_engine *engine, task_group *group, size_t index, const tl_error *cause) {
    if (index >= group->limit) return;
    group->limit = index;
    group->failure = *cause;
    for (worker *next = engine->workers.all; next; next = next->next)
        if (next->group == group && next->task_index >= index) worker_cancel(next);
}

static void leave_group(worker *self) {
    task_group *group = self->group;
    self->group = NULL;
    group->running--;
    group->progress_at = os_now();
    os_signal(&group->changed);
}

void task_abandon(worker *self, bool stalled) {
    task_group *group = self->group;
    if (!group) return; /* nobody waits for its task */
    const engine_task *current = group->tasks[self->task_index];
    if (stalled) {
        tl_error error;
        (void)stall_error(self->engine, current->subject, &error);
        fail_from(self->engine, group, self->task_index, &error);
    }
    if (!self->no_timeout) self->stuck_on = subject_checksum(current);
    leave_group(self);
}

/* Runs a task with the lock open, and drops the worker's reference to it. */
static tl_status execute(worker *self, engine_task *current, tl_error *error) {
    tl_engine *engine = self->engine;
    atomic_store(&self->cancel.cancelled, false);
    worker_begin_blocking(self, current->no_timeout);
    workers_call(engine);
    os_unlock(&engine->lock);
    const tl_status status = current->run(current, engine->storage, &self->cancel, error);
    task_release(current);
    os_lock(&engine->lock);
    self->blocking = false;
    return status;
}

static void run_from_group(worker *self, task_group *group) {
    self->group = group;
    self->task_index = group->started++;
    group->running++;
    engine_task *current = group->tasks[self->task_index];
    current->references++;
    tl_error error;
    error.code = execute(self, current, &error);
    self->stuck_on = 0;
    if (self->abandoned) return;
    if (error.code != TL_OK) fail_from(self->engine, group, self->task_index, &error);
    leave_group(self);
}

static engine_task *dequeue(task_queue *queue) {
    engine_task *first = queue->first;
    if (first) queue->first = first->next;
    return first;
}

static void run_from_queue(worker *self, task_queue *queue) {
    tl_error ignored;
    queue->running++;
    (void)execute(self, dequeue(queue), &ignored);
    queue->running--;
}

void task_drain(tl_engine *engine) {
    for (engine_task *next; (next = dequeue(&engine->tasks.posted)) || (next = dequeue(&engine->tasks.closing));) {
        tl_error ignored;
        (void)next->run(next, engine->storage, &(cancel_token){0}, &ignored);
        task_release(next);
    }
}

/* Takes a reference from the caller. */
static void enqueue(task_queue *queue, engine_task *self) {
    self->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = self;
    queue->last = self;
    workers_call(self->engine);
}

tl_status task_post(engine_task *self, tl_error *error) {
    tl_engine *engine = self->engine;
    self->no_timeout = true;
    os_lock(&engine->lock);
    const tl_status status = workers_ensure(engine, error);
    if (status == TL_OK) {
        self->references++;
        enqueue(&engine->tasks.posted, self);
    }
    os_unlock(&engine->lock);
    return status;
}

static tl_status probe_mount(engine_task *base, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store, (void)cancel, (void)error;
    const mount_probe *self = (mount_probe *)base;
    uint64_t size = 0;
    const bool alive = storage_mount_responds(base->subject, &size);
    os_lock(&base->engine->lock);
    if (self->group) self->group->probe = NULL;
    if (self->group && alive) {
        self->group->answered_at = os_now();
        self->group->file_size = larger(self->group->file_size, size);
    }
    os_unlock(&base->engine->lock);
    return TL_OK;
}

/* blobfuse2 downloads a whole file in `open`, and FSx for Lustre at the first read. Both go on answering other calls.
 */
bool task_mount_is_fetching(worker *self, double silence, double now) {
    task_group *group = self->group;
    const double timeout = self->engine->settings.timeout;
    if (!group || silence < timeout / 2) return false;
    const char *path = group->tasks[self->task_index]->subject;
    if (storage_scheme_length(path)) return false;

    if (!group->probe && now - group->probed_at > timeout / 4 &&
        (group->probe = task_create(self->engine, sizeof(mount_probe), probe_mount, NULL, path))) {
        group->probe->group = group;
        group->probe->task.no_timeout = true;
        group->probed_at = now;
        enqueue(&self->engine->tasks.posted, &group->probe->task);
    }
    return group->answered_at > 0 && now - group->answered_at < timeout &&
           silence < FETCH_TIMEOUTS * timeout + (double)group->file_size / SLOWEST_FETCH;
}

bool task_run_next(worker *self) {
    tl_engine *engine = self->engine;
    task_group *group = group_with_work(engine);
    if (group)
        run_from_group(self, group);
    else if (can_close(engine))
        run_from_queue(self, &engine->tasks.closing);
    else if (engine->tasks.posted.first)
        run_from_queue(self, &engine->tasks.posted);
    else
        return false;
    return true;
}

static bool interrupted(tl_engine *engine, const tl_interrupt *interrupt) {
    if (!interrupt || !interrupt->check) return false;
    os_unlock(&engine->lock);
    const bool stop = interrupt->check(interrupt->context);
    os_lock(&engine->lock);
    return stop;
}

/* A dead volume may have been detached, with its stuck calls, and a live one mounted in its place. */
static void free_subjects_if_remounted(tl_engine *engine) {
    os_unlock(&engine->lock);
    const uint64_t mounts = os_mount_table_checksum();
    os_lock(&engine->lock);
    if (mounts == engine->tasks.mounts) return;
    engine->tasks.mounts = mounts;
    for (worker *next = engine->workers.all; next; next = next->next) next->stuck_on = 0;
}

static void await_group(tl_engine *engine, task_group *group, const tl_interrupt *interrupt) {
    double next_check = os_now() + TICK_SECONDS;
    bool mounts_seen = false; /* only a task that takes a while pays for the look */
    while (group->running || group->started < group->limit) {
        os_wait_until(&group->changed, &engine->lock, next_check);
        const double now = os_now();
        if (now < next_check) continue;
        next_check = now + TICK_SECONDS;
        if (!mounts_seen) free_subjects_if_remounted(engine);
        mounts_seen = true;

        tl_error error;
        if (group->limit && interrupted(engine, interrupt)) {
            error_set(&error, TL_ERROR_CANCELLED, "interrupted");
            fail_from(engine, group, 0, &error);
        } else if (!group->running && group->started < group->limit && engine->workers.stuck &&
                   now - group->progress_at > engine->settings.timeout) {
            (void)stall_error(engine, group->tasks[group->started]->subject, &error);
            fail_from(engine, group, group->started, &error);
        }
    }
}

static tl_status run_group(tl_engine *engine, task_group *group, const tl_interrupt *interrupt, tl_error *error) {
    TRY(workers_ensure(engine, error));
    task_group **link = &engine->tasks.groups;
    while (*link) link = &(*link)->next;
    *link = group;
    workers_call(engine);
    await_group(engine, group, interrupt);
    for (link = &engine->tasks.groups; *link != group;) link = &(*link)->next;
    *link = group->next;
    if (group->probe) group->probe->group = NULL;
    return group->failure.code ? error_copy(error, &group->failure) : TL_OK;
}

tl_status tasks_run(engine_task *const *tasks, size_t count, const tl_interrupt *interrupt, tl_error *error) {
    if (!count) return TL_OK;
    tl_engine *engine = tasks[0]->engine;
    TRY(engine_check(engine, error));
    if (count == 1 && tasks[0]->local) return short_path_run_task(tasks[0], interrupt, error);
    task_group group = {.tasks = tasks, .limit = count, .progress_at = os_now()};
    os_condition_init(&group.changed);
    os_lock(&engine->lock);
    const tl_status status = run_group(engine, &group, interrupt, error);
    os_unlock(&engine->lock);
    os_condition_destroy(&group.changed);
    return status;
}

tl_status task_run(engine_task *self, const tl_interrupt *interrupt, tl_error *error) {
    return tasks_run(&self, 1, interrupt, error);
}

static bool release_unless_last(storage_file *file) {
    unsigned references = atomic_load(&file->references);
    while (references > 1)
        if (atomic_compare_exchange_weak(&file->references, &references, references - 1)) return true;
    return false;
}

static tl_status close_file(engine_task *self, storage *store, cancel_token *cancel, tl_error *error) {
    (void)store, (void)cancel, (void)error;
    storage_release(self->file);
    self->file = NULL;
    return TL_OK;
}

static bool close_on_worker(tl_engine *engine, storage_file *file) {
    engine_task *closing = task_create(engine, sizeof *closing, close_file, NULL, "");
    if (!closing) return false;
    closing->file = file;
    os_lock(&engine->lock);
    const bool taken = !engine->stopping && workers_ensure(engine, NULL) == TL_OK;
    if (taken) enqueue(&engine->tasks.closing, closing);
    os_unlock(&engine->lock);
    if (!taken) free(closing);
    return taken;
}

void engine_release_file(tl_engine *engine, storage_file *file) {
    if (!file || engine_check(engine, NULL) != TL_OK || release_unless_last(file)) return;
    if (!volume_is_remote(file->kind) || !close_on_worker(engine, file)) storage_release(file);
}
