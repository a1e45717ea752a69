/* usage: fault_sweep [--all] [PREFIX [CALL]]
 *
 * Counts the calls that each scenario whose name has that prefix makes, and then makes them fail in turn: for each
 * cause, once and from then on. Without --all it takes an even sample of the main scenarios. CALL keeps it to the calls
 * of one name. */
#include <dlfcn.h>
#include <execinfo.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/gds_machine.h"
#include "support/machine.h"
#include "support/support.h"
#include "system/faults/model.h"
#include "system/faults/run.h"

enum { SAMPLE = 12 };

typedef struct sweep {
    const scenario *scenario;
    const char *folder, *only_call;
    census *sites;
    size_t stride, points, absorbed, reported, not_struck, broken;
} sweep;

/* Returns the status from waitpid. */
static int run_apart(const sweep *self, const fault *planned) {
    require(mkdir(self->folder, 0700) == 0, "cannot make %s", self->folder);
    const pid_t child = fork();
    if (child == 0) _exit((int)run_scenario(self->scenario, self->folder, planned, self->sites));
    int status;
    require(child > 0 && waitpid(child, &status, 0) == child, "cannot start a run");
    remove_tree(self->folder);
    return status;
}

static bool ended(int status, ending how) {
    return WIFEXITED(status) && WEXITSTATUS(status) == (int)how;
}

static void describe(const sweep *self, const fault *planned, int status) {
    if (WIFSIGNALED(status))
        fprintf(stderr, "%s\n", WTERMSIG(status) == SIGALRM ? "it hung" : strsignal(WTERMSIG(status)));
    fprintf(stderr, "  in %s, where %s failed in turn %u%s (%s), at\n  addr2line -fips -e fault_sweep",
            self->scenario->name, planned->where->call, planned->turn, planned->lasting ? " and from then on" : "",
            cause_text(planned->cause));
    Dl_info program, frame;
    dladdr(load_scenarios, &program);
    for (int i = 0; i < planned->where->depth; i++) {
        const char *address = planned->where->frames[i];
        if (dladdr(address, &frame) && frame.dli_fbase == program.dli_fbase)
            fprintf(stderr, " %tx", address - 1 - (const char *)program.dli_fbase);
    }
    fputc('\n', stderr);
}

static void try_point(sweep *self, const fault *planned) {
    const size_t number = self->points++;
    if (!self->stride || number % self->stride != self->stride / 2) return;
    const int status = run_apart(self, planned);
    size_t *count = ended(status, ABSORBED)     ? &self->absorbed
                    : ended(status, REPORTED)   ? &self->reported
                    : ended(status, NOT_STRUCK) ? &self->not_struck
                                                : &self->broken;
    ++*count;
    if (count == &self->broken) describe(self, planned, status);
}

static bool always_lasts(int cause) {
    return cause == DEVICE_LOST || cause == ENOLCK;
}

static void try_cause(sweep *self, const site *where, unsigned turn, int cause) {
    if (!always_lasts(cause)) try_point(self, &(fault){where, turn, cause, false});
    if (cause != EINTR && cause != DEVICE_ERROR) try_point(self, &(fault){where, turn, cause, true});
}

/* Of a call in a loop, the first and the last turn meet every cause, and each between them the first cause, once. A
 * site stops at its first broken run, which the others would repeat. */
static void try_site(sweep *self, const site *where) {
    const size_t broken = self->broken;
    for (unsigned turn = 1; turn <= where->turns && self->broken == broken; turn++) {
        if (turn > 1 && turn < where->turns)
            try_point(self, &(fault){where, turn, where->causes[0], always_lasts(where->causes[0])});
        else
            for (size_t i = 0; i < MAX_CAUSES && where->causes[i] && self->broken == broken; i++)
                try_cause(self, where, turn, where->causes[i]);
    }
}

/* A stride of 0 only counts the points. */
static void try_sites(sweep *self, size_t stride) {
    self->stride = stride;
    self->points = 0;
    for (const site *next = self->sites->sites; next < self->sites->sites + self->sites->count; next++)
        if (!self->only_call || strcmp(next->call, self->only_call) == 0) try_site(self, next);
}

static bool reaches(const census *sites, const char *call) {
    for (size_t i = 0; i < sites->count; i++)
        if (strcmp(sites->sites[i].call, call) == 0) return true;
    return false;
}

static bool sweep_scenario(sweep self, bool all) {
    const char *name = self.scenario->name;
    memset(self.sites->sites, 0, self.sites->count * sizeof *self.sites->sites);
    self.sites->count = 0;
    const int status = run_apart(&self, NULL);
    if (ended(status, NO_DIRECT_IO)) return printf("skipped: the scratch folder has no direct I/O\n");
    if (ended(status, NO_LAVAPIPE)) return printf("skipped: Mesa's lavapipe is not installed\n");
    if (!ended(status, NOT_STRUCK)) return !fprintf(stderr, "  in %s, with no fault\n", name);
    if (!reaches(self.sites, self.scenario->reaches))
        return !fprintf(stderr, "%s never calls %s\n", name, self.scenario->reaches);

    try_sites(&self, 0);
    try_sites(&self, all ? 1 : larger(self.points / SAMPLE, 1));
    printf("%-22s %4zu sites, %5zu points: %5zu errors, %5zu absorbed, %4zu not reached, %zu broken\n", name,
           self.sites->count, self.points, self.reported, self.absorbed, self.not_struck, self.broken);

    /* Threads decide whether some calls are made at all, but most come every time. */
    const bool struck = self.only_call || self.reported + self.absorbed > (all ? self.not_struck : 0);
    if (!struck) fprintf(stderr, "%s met too few of its faults\n", name);
    return struck && !self.broken;
}

int main(int count, char **arguments) {
    const bool all = count > 1 && strcmp(arguments[1], "--all") == 0;
    const char *prefix = count > 1 + all ? arguments[1 + all] : "";
    sweep shared = {.folder = scratch_path("run"), .only_call = count > 2 + all ? arguments[2 + all] : NULL};
    shared.sites = mmap(NULL, sizeof(census), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(shared.sites != MAP_FAILED, "cannot map the census");

    setvbuf(stdout, NULL, _IOLBF, 0);
    backtrace(&(void *){NULL}, 1); /* which loads a library the first time */
    gds_machine_make();
    models_publish(all);
    intercept_vendors();

    const scenario *const features[] = {load_scenarios,   save_scenarios,       stream_scenarios,
                                        cache_scenarios,  kv_scenarios,         convert_scenarios,
                                        verify_scenarios, dequantize_scenarios, prefetch_scenarios};
    size_t swept = 0, passed = 0;
    for (size_t i = 0; i < COUNT_OF(features); i++) {
        for (shared.scenario = features[i]; shared.scenario->name; shared.scenario++) {
            if (!text_starts_with(shared.scenario->name, prefix) || (shared.scenario->full && !all)) continue;
            swept++;
            passed += sweep_scenario(shared, all);
        }
    }
    remove_tree(scratch_path(""));
    _exit(!swept || passed < swept); /* the runs count their own leaks, and LeakSanitizer can crash here */
}
