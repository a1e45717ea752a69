#include "system/faults/run.h"

#include <fnmatch.h>
#include <ftw.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "support/support.h"
#include "system/faults/vulkan.h"

enum { HANG_SECONDS = 120, ENGINE_TIMEOUT = 60, MAX_PAUSES = 200 };

void complain(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(1);
}

bool pause_again(unsigned tries) {
    poll(NULL, 0, (int)tries); /* 20 seconds in all */
    return tries < MAX_PAUSES;
}

path path_in(const run *self, const char *name) {
    path joined;
    text_print(joined.text, sizeof joined.text, "%s/%s", self->folder, name);
    return joined;
}

static const char *wanted_pattern;
static size_t matches;

static int match(const char *name, const struct stat *facts, int type, struct FTW *walk) {
    (void)facts;
    matches += type == FTW_F && fnmatch(wanted_pattern, name + walk->base, 0) == 0;
    return 0;
}

size_t files_like(const run *self, const char *pattern) {
    wanted_pattern = pattern;
    matches = 0;
    nftw(self->folder, match, 8, FTW_PHYS);
    return matches;
}

static tl_status start_engine(run *self, tl_error *error) {
    const tl_engine_options options = {.size = sizeof options,
                                       .io = self->scenario->io,
                                       .gds = self->scenario->gds ? TL_GDS_PREFER : TL_GDS_OFF,
                                       .gds_min_file_size = 1,
                                       .threads = self->scenario->threads ? self->scenario->threads : 2,
                                       .requests = 2,
                                       .chunk_size = MIB,
                                       .cache_size = self->scenario->cache_size,
                                       .timeout = ENGINE_TIMEOUT};
    return tl_engine_create(&options, &self->engine, error);
}

tl_status run_start(run *self, tl_error *error) {
    if (!self->engine) TRY(start_engine(self, error));
    return tl_device_open(self->engine, self->scenario->device, &self->device, error);
}

const char *cause_text(int cause) {
    switch (cause) {
    case SHORT: return "only a part";
    case ENOMEM:
    case DEVICE_FULL: return "memory";
    case DEVICE_ERROR:
    case DEVICE_LOST: return "error 999";
    default: return strerror(cause);
    }
}

static tl_status attempt(run *self, tl_error *error) {
    *error = (tl_error){0};
    TRY(run_start(self, error));
    return self->scenario->attempt(self, error);
}

static void inspect(const run *self, tl_status outcome) {
    if (self->scenario->inspect) self->scenario->inspect(self, outcome);
}

static void check_error(const fault *planned, tl_status status, const tl_error *error) {
    require(inject_struck(NULL), "it failed with no fault: %s", error->message);
    const int cause = planned->cause;
    require(cause != EINTR && cause != SHORT && cause != ENOSYS, "it failed over nothing: %s", error->message);
    require(error->code == status, "status %d came with code %d: %s", status, error->code, error->message);
    const bool full = (cause == ENOMEM || cause == DEVICE_FULL) && strstr(error->message, "no room");
    const bool lost = cause == DEVICE_LOST && strstr(error->message, "the device was lost");
    require(full || lost || strcasestr(error->message, cause_text(cause)), "the message hides the cause: \"%s\"",
            error->message);
}

typedef struct inventory {
    long allocations, mapped_bytes, threads, descriptors, driver_objects;
} inventory;

static inventory take_inventory(void) {
    return (inventory){held.allocations, held.mapped_bytes, held.threads, (long)open_descriptors(),
                       (long)driver_objects()};
}

/* A dead context takes its objects with it. */
static bool all_returned(const inventory *before, bool device_lost, inventory *kept) {
    const inventory now = take_inventory();
    *kept = (inventory){now.allocations - before->allocations, now.mapped_bytes - before->mapped_bytes,
                        now.threads - before->threads, now.descriptors - before->descriptors,
                        device_lost ? 0 : now.driver_objects - before->driver_objects};
    return memcmp(kept, &(inventory){0}, sizeof *kept) == 0;
}

static void require_no_leak(const inventory *before, bool device_lost) {
    inventory kept;
    require_soon(all_returned(before, device_lost, &kept),
                 "it leaked %ld allocations, %ld mapped bytes, %ld threads, %ld descriptors and %ld driver objects",
                 kept.allocations, kept.mapped_bytes, kept.threads, kept.descriptors, kept.driver_objects);
}

static void prepare(run self, const inventory *before) {
    tl_error error;
    require_ok(run_start(&self, &error));
    self.scenario->prepare(&self);
    tl_engine_destroy(self.engine);
    require_no_leak(before, false); /* a slow worker can outlive its engine */
}

ending run_scenario(const scenario *chosen, const char *folder, const fault *planned, census *sites) {
    alarm(HANG_SECONDS);
    run self = {.scenario = chosen, .folder = folder};
    if (!planned && strcmp(chosen->device, LAVAPIPE) == 0 && !has_lavapipe()) return NO_LAVAPIPE;
    if (chosen->network_volume) pretend_network_volume();
    const inventory before = take_inventory();
    if (chosen->prepare) prepare(self, &before);
    if (planned)
        inject_fault(planned);
    else
        inject_count_into(sites);

    tl_error error;
    inject_switch(true);
    const tl_status status = attempt(&self, &error);
    const bool device_lost = inject_struck(NULL) && planned->cause == DEVICE_LOST;
    if (device_lost) tl_engine_destroy(self.engine), self.engine = NULL;
    inject_switch(false);
    if (!planned && chosen->io == TL_IO_DIRECT && status == TL_ERROR_UNSUPPORTED) return NO_DIRECT_IO;
    if (status != TL_OK) check_error(planned, status, &error);

    if (!self.engine) require_ok(start_engine(&self, &error));
    inspect(&self, status);
    if (inject_struck(NULL) && !device_lost) {
        require(attempt(&self, &error) == TL_OK, "it fails again with the fault lifted: %s", error.message);
        inspect(&self, TL_OK);
    }

    inject_switch(!device_lost);
    tl_engine_destroy(self.engine);
    inject_switch(false);
    require_no_leak(&before, inject_struck(NULL) && planned->cause == DEVICE_LOST);
    return !inject_struck(NULL) ? NOT_STRUCK : status == TL_OK ? ABSORBED : REPORTED;
}
