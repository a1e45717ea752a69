/* A scenario is one use of the library, which the sweep repeats with each of its calls failing in turn. */
#ifndef TESTS_FAULTS_SCENARIO_H
#define TESTS_FAULTS_SCENARIO_H

#include <tensorlift/tensorlift.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/text.h"

/* A part of its name, which has every driver list its devices. */
#define LAVAPIPE "llvmpipe"

typedef struct scenario scenario;

/* Each run has a process, an engine and an empty folder of its own. */
typedef struct run {
    const scenario *scenario;
    const char *folder;
    tl_engine *engine;
    tl_device *device;
} run;

struct scenario {
    const char *name;
    const char *device;
    const char *source; /* a model, by its name in model.h */
    int variant;        /* whatever the feature's own file makes of it */
    tl_io io;
    uint64_t cache_size;
    uint32_t threads;    /* 2 by default */
    bool gds;            /* GPUDirect Storage is preferred, and else off */
    bool network_volume; /* every file seems to be on NFS */
    bool full;           /* only --all runs it */
    const char *reaches; /* a call that shows that the scenario goes the way that its name says */

    /* Only `attempt` meets faults, so the others may use the library and libc freely. They are optional. */
    void (*prepare)(const run *self); /* with another engine than the attempts have */
    tl_status (*attempt)(const run *self, tl_error *error);
    void (*inspect)(const run *self, tl_status outcome);
};

/* Each ends with a scenario that has no name. */
extern const scenario convert_scenarios[];
extern const scenario load_scenarios[], save_scenarios[], stream_scenarios[], cache_scenarios[], kv_scenarios[];
extern const scenario dequantize_scenarios[], prefetch_scenarios[], verify_scenarios[];

/* These end the run as a failure. The second expects a `tl_error error` in scope. */
#define require(condition, ...) ((condition) ? (void)0 : complain(__VA_ARGS__))
#define require_ok(call) require((call) == TL_OK, "%s: %s", #call, error.message)
_Noreturn void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* For what workers clear up after the call has returned. */
#define require_soon(condition, ...)                                                                                   \
    for (unsigned tries = 0; !(condition); tries++) require(pause_again(tries), __VA_ARGS__)
bool pause_again(unsigned tries);

/* The engine and the device that the scenario asks for. `engine` is the caller's to destroy, even after a failure. */
tl_status run_start(run *self, tl_error *error);

typedef struct path {
    char text[1024];
} path;

path path_in(const run *self, const char *name);

/* How many files in the run's folder, at any depth, have a name that fits the pattern. */
size_t files_like(const run *self, const char *pattern);

#endif
