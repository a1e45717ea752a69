/* A mock driver's streams and events. It has no thread: copies run, as late as they may, on whoever asks. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "core.h"

/* A copy; a launch, whose size is 1; or, with no size, the place of an event or a wait for one. */
typedef struct step {
    struct step *next;
    uintptr_t to, from;
    size_t size;
    region *ends[2];
    uint64_t due;
    event *marks;
    launch *kernel;
    event *awaits; /* the step's own */
} step;

struct stream {
    stream *next;
    int device;
    bool blocking, held, capturing;
    step *first, *last;
};

struct event {
    int device;
    stream *on; /* NULL once it has passed */
    step *place;
    bool dropped;
};

static stream *streams;
static stream defaults[MAX_CARDS];
static bool all_paused;

static uint64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

static uint64_t chance(uint64_t bound) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (state >> 33) % bound;
}

static stream *resolve(stream *self) {
    if (!self) {
        const int device = current_device() < 0 ? 0 : current_device();
        defaults[device].device = device;
        return &defaults[device];
    }
    const stream *known = streams;
    while (known && known != self) known = known->next;
    if (!known) misuse("a stream is unknown, or has been destroyed");
    return self;
}

static stream *resolve_for_work(stream *self) {
    self = resolve(self);
    if (self->capturing) misuse("a call invalidated the capture of a graph");
    return self;
}

stream *stream_create(int device, bool blocking) {
    stream *self = must_have(malloc(sizeof *self));
    *self = (stream){.next = streams, .device = device, .blocking = blocking};
    tally("live", 1);
    return streams = self;
}

static void retire_first_step(stream *self, bool dropped) {
    step *next = self->first;
    for (size_t i = 0; i < 2; i++)
        if (next->ends[i]) next->ends[i]->copies--;
    if (next->size) tally("pending", -1);
    if (next->marks) *next->marks = (event){.device = next->marks->device, .dropped = dropped};
    self->first = next->next;
    if (next->awaits && next->awaits->place) next->awaits->place->marks = NULL;
    free(next->awaits);
    free(next->kernel);
    free(next);
}

/* NOLINTNEXTLINE(misc-no-recursion): a wait is only ever for earlier work */
static bool run_first_step(stream *self) {
    const step *next = self->first;
    if (!next || self->held || (self->blocking && defaults[self->device].held)) return false;
    while (next->awaits && next->awaits->on)
        if (!run_first_step(next->awaits->on)) return false;
    if (next->size && (all_paused || microseconds() < next->due)) return false;
    if (next->kernel)
        kernel_run(next->kernel);
    else if (next->size)
        memcpy(memory_view(next->ends[0], next->to), memory_view(next->ends[1], next->from), next->size);
    retire_first_step(self, false);
    return true;
}

void streams_drop_work(void) {
    for (stream *it = streams; it; it = it->next)
        while (it->first) retire_first_step(it, true);
}

/* So that a later copy on one stream can pass an earlier one on another. */
static void let_others_run(void) {
    for (stream *other = streams; other; other = other->next)
        if (chance(4) == 0) run_first_step(other);
}

void stream_destroy(stream *self) {
    self = resolve(self);
    for (const step *left = self->first; left; left = left->next)
        if (left->size) misuse("a stream is destroyed under a copy");
    self->held = self->blocking = false;
    while (run_first_step(self)) continue;
    stream **link = &streams;
    while (*link != self) link = &(*link)->next;
    *link = self->next;
    tally("live", -1);
    free(self);
}

static step *append(stream *self, step added) {
    step *place = must_have(malloc(sizeof added));
    *place = added;
    *(self->first ? &self->last->next : &self->first) = place;
    return self->last = place;
}

result stream_copy(stream *self, uintptr_t to, uintptr_t from, size_t size) {
    self = resolve_for_work(self);
    if (self->device != current_device()) misuse("a stream copies in another device's context");
    step copy = {.to = to, .from = from, .size = size, .ends = {region_holding(to, size), region_holding(from, size)}};
    if (!size) return SUCCESS;
    if ((!copy.ends[0] && region_holding(to, 1)) || (!copy.ends[1] && region_holding(from, 1))) return INVALID_VALUE;
    for (size_t i = 0; i < 2; i++) {
        if (copy.ends[i]) copy.ends[i]->copies++;
        if (!copy.ends[i]) tally("unpinned", 1);
    }
    copy.due = microseconds() + chance(number_setting("DELAY", 200) + 1);
    append(self, copy);
    tally("copies", 1);
    tally("pending", 1);
    return SUCCESS;
}

void stream_launch(stream *self, launch *work) {
    self = resolve_for_work(self);
    if (self->device != current_device()) misuse("a stream launches in another device's context");
    append(self, (step){.size = 1, .kernel = work, .due = microseconds() + chance(number_setting("DELAY", 200) + 1)});
    tally("pending", 1);
}

/* A step marks one event, so the wait gets a place of its own, just behind the awaited one. */
void stream_follow(stream *self, const event *awaited) {
    self = resolve_for_work(self);
    if (!awaited->on || awaited->on == self) return;
    event *own = must_have(malloc(sizeof *own));
    step *place = must_have(malloc(sizeof *place));
    *own = (event){.device = awaited->device, .on = awaited->on, .place = place};
    *place = (step){.next = awaited->place->next, .marks = own};
    awaited->place->next = place;
    if (awaited->on->last == awaited->place) awaited->on->last = place;
    append(self, (step){.awaits = own});
}

result event_finish(event *self, bool wait) {
    let_others_run();
    for (;; nap()) {
        while (self->on && run_first_step(self->on)) continue;
        if (!self->on) return self->dropped ? ILLEGAL_ADDRESS : SUCCESS;
        if (!wait) return NOT_READY;
    }
}

static void forget_place(event *self) {
    if (self->place) self->place->marks = NULL;
}

result event_record(event *self, stream *on) {
    on = resolve_for_work(on);
    if (self->device != on->device) return INVALID_HANDLE;
    forget_place(self);
    self->on = on;
    self->place = append(on, (step){.marks = self});
    return SUCCESS;
}

result stream_finish(stream *self, bool wait) {
    event now = {.device = resolve(self)->device};
    event_record(&now, self);
    const result outcome = event_finish(&now, wait);
    forget_place(&now);
    return outcome;
}

event *event_create(int device) {
    event *self = must_have(malloc(sizeof *self));
    *self = (event){.device = device};
    tally("live", 1);
    return self;
}

void event_destroy(event *self) {
    forget_place(self);
    tally("live", -1);
    free(self);
}

bool stream_is_capturing(stream *self) {
    return resolve(self)->capturing;
}

bool any_stream_is_capturing(void) {
    for (const stream *it = streams; it; it = it->next)
        if (it->capturing) return true;
    return false;
}

bool any_stream_is_held(int device) {
    for (const stream *it = streams; it; it = it->next)
        if (it->held && it->device == device) return true;
    return defaults[device].held;
}

void stream_hold(stream *self, bool busy) {
    resolve(self)->held = busy;
}

void stream_capture(stream *self, bool capturing) {
    resolve(self)->capturing = capturing;
}

void streams_pause(bool paused) {
    all_paused = paused;
}
