/* The prefetcher: a sidecar with a thread that observes the program and one that fills the page cache. Either can hang
 * on a dead mount, so the main thread only waits for the program's end, and then ends the process. */
#include <tensorlift/launch.h>

#include <stdatomic.h>
#include <stdlib.h>

#include "base/arena.h"
#include "checkpoint/announce.h"
#include "launch/filler.h"
#include "launch/record.h"
#include "os/file.h"
#include "storage/environment.h"

/* For recording a file that the program opened in its last moment. */
static const double GRACE_SECONDS = 0.25;

typedef struct prefetcher {
    const char *const *command;
    observer program;
    text_list recorded;
    atomic_bool finished;
} prefetcher;

static void *fill(void *argument) {
    prefetcher *self = argument;
    filler_run(&self->program, self->command, &self->recorded);
    return NULL;
}

static void start_thread(const char *name, void *(*run)(void *), prefetcher *self) {
    os_thread thread;
    if (os_thread_start(&thread, name, run, self, &(tl_error){0}) == TL_OK) os_thread_detach(thread);
}

static void *observe(void *argument) {
    prefetcher *self = argument;
    char *record = record_path(self->command);
    if (record) record_read(record, &self->recorded);
    start_thread("tl-prefetch", fill, self);
    observer_run(&self->program, record);
    free(record);
    atomic_store(&self->finished, true);
    return NULL;
}

static void run_prefetcher(os_sidecar *sidecar, const void *command) {
    prefetcher *self = calloc(1, sizeof *self); /* the threads use it until the process ends */
    if (!self) return;
    self->command = command;
    observer_init(&self->program, sidecar);
    start_thread("tl-observe", observe, self);
    while (os_sidecar_wait(sidecar, 3600, NULL)) continue;
    for (const double deadline = os_now() + GRACE_SECONDS; !atomic_load(&self->finished) && os_now() < deadline;)
        os_sleep(0.0005);
}

static void pack_variable(packer *out, const void *address) {
    tl_variable *packed = packer_add(out, NULL, sizeof *packed);
    const char *value = packer_text(out, address);
    if (packed) *packed = (tl_variable){PREFETCH_PIPE_VARIABLE, value};
}

static bool means_no(const char *text) {
    return text_equal_any_case(text, "off") || text_equal_any_case(text, "0") || text_equal_any_case(text, "no") ||
           text_equal_any_case(text, "false");
}

tl_status tl_prefetch_start(const char *const *command, tl_variable **variable, tl_error *error) {
    *variable = NULL;
    if (!command || !*command) return FAIL(error, TL_ERROR_ARGUMENT, "the command is empty");
    const char *wanted = environment_value("TENSORLIFT_PREFETCH");
    if (wanted && means_no(wanted)) return TL_OK;
    if (wanted && !environment_means_yes(wanted))
        return FAIL(error, TL_ERROR_ARGUMENT, "TENSORLIFT_PREFETCH is \"%s\": choose on or off", wanted);

    os_sidecar_address address;
    const int cause = os_sidecar_start(run_prefetcher, command, PREFETCH_PIPE_VARIABLE, &address);
    if (cause == ENOSYS) return TL_OK;
    if (cause) return FAIL(error, TL_ERROR_UNSUPPORTED, "cannot start a process to prefetch: %s", os_strerror(cause));
    *variable = pack_into_one_block(pack_variable, address.text);
    return *variable ? TL_OK : OUT_OF_MEMORY(error);
}
