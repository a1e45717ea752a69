#include "launch/observer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/announce.h"
#include "launch/named.h"
#include "launch/record.h"
#include "os/file.h"

/* Surveys grow rarer as the program ages, and take 2% of a core at most. */
static const double MIN_SURVEY_SECONDS = 0.05, MAX_SURVEY_SECONDS = 2, SURVEY_SHARE = 0.02;

bool path_is_listed(const text_list *paths, const char *path) {
    for (size_t i = 0; i < paths->count; i++)
        if (strcmp(paths->items[i], path) == 0) return true;
    return false;
}

void observer_init(observer *self, const os_sidecar *sidecar) {
    *self = (observer){.sidecar = sidecar};
    os_mutex_init(&self->lock);
    os_family_update(sidecar, &self->family);
}

os_family observer_family(observer *self) {
    os_lock(&self->lock);
    const os_family family = self->family;
    os_unlock(&self->lock);
    return family;
}

bool observer_has_seen(observer *self, const char *path) {
    os_lock(&self->lock);
    const bool seen = self->opened.count == MAX_RECORD_FILES || path_is_listed(&self->opened, path);
    os_unlock(&self->lock);
    return seen;
}

bool observer_runs_from(observer *self, uint64_t device) {
    bool found = false;
    os_lock(&self->lock);
    for (size_t i = 0; i < self->mapped_device_count; i++) found |= self->mapped_devices[i] == device;
    os_unlock(&self->lock);
    return found;
}

static void add_opened(observer *self, const char *path) {
    char *resolved;
    os_stat facts;
    if (observer_has_seen(self, path) || os_path_stat(path, &facts) || facts.type != OS_REGULAR ||
        facts.size < MIN_PREFETCH_BYTES || os_path_resolve(path, &resolved))
        return;
    os_lock(&self->lock);
    if (!path_is_listed(&self->opened, resolved)) (void)text_list_add(&self->opened, resolved, NULL);
    os_unlock(&self->lock);
    free(resolved);
}

static void visit_file(void *context, const char *path, uint64_t device) {
    observer *self = context;
    if (is_weights_path(path)) {
        add_opened(self, path);
    } else if (device && self->mapped_device_count < MAX_MAPPED_DEVICES && !observer_runs_from(self, device)) {
        os_lock(&self->lock);
        self->mapped_devices[self->mapped_device_count++] = device;
        os_unlock(&self->lock);
    }
}

/* Returns the time for the next one. */
static double survey(observer *self, double began) {
    const double cpu_before = os_thread_seconds();
    os_family family = self->family;
    os_family_update(self->sidecar, &family);
    os_lock(&self->lock);
    self->family = family;
    os_unlock(&self->lock);
    os_family_visit_files(&family, visit_file, self);

    const double now = os_now(), by_age = fmin(MIN_SURVEY_SECONDS + (now - began) / 100, MAX_SURVEY_SECONDS);
    return now + fmax(by_age, (os_thread_seconds() - cpu_before) / SURVEY_SHARE);
}

/* The record is written as it grows, since a container's end leaves no time. A run that opens nothing keeps the old. */
void observer_run(observer *self, const char *record) {
    const double began = os_now();
    double next_survey = began;
    size_t recorded = 0;
    for (bool running = true; running;) {
        builder paths = {0};
        running = os_sidecar_wait(self->sidecar, next_survey - os_now(), &paths);
        for (size_t at = 0; at < paths.size; at += strlen(paths.bytes + at) + 1) add_opened(self, paths.bytes + at);
        builder_release(&paths);
        if (running && os_now() >= next_survey) next_survey = survey(self, began);
        if (!record || self->opened.count == recorded) continue;
        record_write(record, &self->opened);
        if (!recorded) record_evict(record);
        recorded = self->opened.count;
    }
}
