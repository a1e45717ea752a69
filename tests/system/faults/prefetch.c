/* The prefetcher of `tensorlift run`: a fault costs only speed, so the record stays whole. Its two threads' work is
 * done in turn, in this process, which also plays the program. */
#include <string.h>
#include <unistd.h>

#include "launch/filler.h"
#include "launch/record.h"
#include "os/file.h"
#include "support/support.h"
#include "system/faults/inject.h"
#include "system/faults/scenario.h"

static path earlier, opened, named;
static const char *const command[] = {"program", named.text, NULL};

WRAP(void, os_family_update, const os_sidecar *self, os_family *family) {
    (void)self;
    *family = (os_family){{getpid()}, 1};
}

/* The program opens one file, and ends after the first survey. */
WRAP(bool, os_sidecar_wait, const os_sidecar *self, double seconds, builder *paths) {
    static bool running;
    (void)self, (void)seconds;
    if (!paths) return true;
    builder_add(paths, opened.text, strlen(opened.text) + 1);
    return running = !running;
}

WRAP(void, os_sidecar_lower_priority, void) {}

static void record_an_earlier_run(const run *self) {
    char *models;
    require(!os_path_resolve(path_in(self, "..").text, &models), "cannot find the models");
    text_print(earlier.text, sizeof earlier.text, "%s/model.gguf", models);
    text_print(opened.text, sizeof opened.text, "%s/model.pt", models);
    text_print(named.text, sizeof named.text, "%s/shards", models);
    free(models);
    setenv("XDG_CACHE_HOME", self->folder, 1);
    char *record = record_path(command);
    record_write(record, &(text_list){.items = (char *[]){earlier.text}, .count = 1});
    free(record);
}

static tl_status prefetch(const run *self, tl_error *error) {
    (void)self, (void)error;
    observer program = {0}; /* with no process to make way for, until the survey */
    text_list recorded = {0};
    os_mutex_init(&program.lock);
    char *record = record_path(command);
    if (record) record_read(record, &recorded);
    filler_run(&program, command, &recorded);
    observer_run(&program, record);
    free(record);
    text_list_release(&recorded);
    text_list_release(&program.opened);
    return TL_OK;
}

static void require_a_whole_record(const run *self, tl_status outcome) {
    (void)outcome;
    text_list files = {0};
    char *record = record_path(command);
    record_read(record, &files);
    require(files.count == 1, "the record has %zu files", files.count);
    require(!strcmp(*files.items, opened.text) || (inject_struck(NULL) && !strcmp(*files.items, earlier.text)),
            "the record names %s", *files.items);
    require(inject_struck("remove") || files_like(self, "*") == 1, "a temporary file is left");
    text_list_release(&files);
    free(record);
}

#define PREFETCHING                                                                                                    \
    .full = true, .prepare = record_an_earlier_run, .attempt = prefetch, .inspect = require_a_whole_record

const scenario prefetch_scenarios[] = {
    {"prefetch/disk", "cpu", .reaches = "rename", PREFETCHING},
    {"prefetch/nfs", "cpu", .network_volume = true, .reaches = "rename", PREFETCHING},
    {0},
};
