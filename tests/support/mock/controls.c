/* The lock, the settings, the counts and the injected faults of a mock driver. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core.h"

#if MOCK_HIP
#define VARIABLE_PREFIX "MOCK_HIP_"
#else
#define VARIABLE_PREFIX "MOCK_CUDA_"
#endif

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t starter;
static bool ruined; /* by an illegal address, until FAIL is set anew */
static _Thread_local result last_error;
static int (*interceptor)(const char *symbol);

static struct {
    const char *name;
    bool given;
    char value[512];
} settings[] = {{.name = "DEVICES"}, {.name = "MEMORY"}, {.name = "VERSION"}, {.name = "DELAY"},
                {.name = "FAIL"},    {.name = "LOG"},    {.name = "WSL"},     {.name = "COMPILE"}};

typedef struct counter {
    char name[48];
    size_t value;
    size_t since_fault; /* calls since FAIL was set */
} counter;

static counter counters[96];

void misuse(const char *what) {
    fprintf(stderr, "mock driver: %s\n", what);
    abort();
}

void *must_have(void *memory) {
    if (!memory) misuse("out of host memory");
    return memory;
}

static size_t setting_named(const char *name) {
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (!strcmp(settings[i].name, name)) return i;
    misuse("there is no such setting");
}

const char *setting(const char *name) {
    const size_t i = setting_named(name);
    return settings[i].given ? settings[i].value : NULL;
}

uint64_t number_setting(const char *name, uint64_t otherwise) {
    const char *value = setting(name);
    return value ? strtoull(value, NULL, 10) : otherwise;
}

static void store_setting(size_t i, const char *value) {
    settings[i].given = value != NULL;
    snprintf(settings[i].value, sizeof settings[i].value, "%s", value ? value : "");
}

static counter *counter_named(const char *name) {
    char bare[sizeof counters[0].name];
    snprintf(bare, sizeof bare, "%.*s", (int)strcspn(name, "_"), name);
    for (counter *it = counters; it < counters + COUNT_OF(counters); it++) {
        if (!it->name[0]) memcpy(it->name, bare, sizeof bare);
        if (!strcmp(it->name, bare)) return it;
    }
    misuse("there are too many counts");
}

void tally(const char *name, long change) {
    counter_named(name)->value += (size_t)change;
}

void log_line(const char *text, long number) {
    const char *path = setting("LOG");
    const int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644) : -1;
    if (file < 0) return;
    if (number < 0)
        dprintf(file, "%s\n", text);
    else
        dprintf(file, "%s %ld\n", text, number);
    close(file);
}

static result injected_fault(const counter *call) {
    const size_t length = strlen(call->name);
    for (const char *rule = setting("FAIL"); rule; rule = strchr(rule, ',')) {
        rule += *rule == ',';
        if (strcspn(rule, ":,") != length || strncmp(rule, call->name, length) != 0) continue;
        char *rest = (char *)rule + length;
        const size_t nth = *rest == ':' ? strtoul(rest + 1, &rest, 10) : 0;
        if (nth && nth != call->since_fault) continue;
        if (!strncmp(rest, ":crash", 6)) raise(SIGSEGV);
        if (!strncmp(rest, ":hang", 5))
            for (;;) pause();
        return *rest == ':' ? (result)strtoul(rest + 1, NULL, 10) : UNKNOWN;
    }
    return SUCCESS;
}

void ruin_context(void) {
    ruined = true;
    streams_drop_work();
}

result begin(const char *symbol, need what) {
    pthread_mutex_lock(&lock);
    counter *call = counter_named(symbol);
    call->value++;
    call->since_fault++;
    log_line(call->name, -1);
    if (starter ? starter != getpid() : what != NEEDS_NOTHING) return NOT_INITIALISED;
    if (what >= NEEDS_CONTEXT && current_device() < 0) misuse("a call needs a context, and none is current");
    if (what == NEEDS_SOUND_CONTEXT && ruined) return ILLEGAL_ADDRESS;
    const result fault = interceptor ? (result)interceptor(symbol) : injected_fault(call);
    if (fault == ILLEGAL_ADDRESS) ruin_context();
    return fault;
}

result end(result outcome) {
    if (outcome != SUCCESS && outcome != NOT_READY) last_error = outcome;
    pthread_mutex_unlock(&lock);
    return outcome;
}

result take_last_error(void) {
    const result last = last_error;
    last_error = SUCCESS;
    return last;
}

void sleep_unlocked(unsigned microseconds) {
    pthread_mutex_unlock(&lock);
    usleep(microseconds);
    pthread_mutex_lock(&lock);
}

void nap(void) {
    sleep_unlocked(50);
}

result start_driver(void) {
    if (!starter) find_cards();
    if (!card_count()) return NO_DEVICE;
    starter = getpid();
    return SUCCESS;
}

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void drop_lock(void) {
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void read_variables(void) {
    pthread_atfork(take_lock, drop_lock, drop_lock);
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        char name[32];
        snprintf(name, sizeof name, VARIABLE_PREFIX "%s", settings[i].name);
        store_setting(i, getenv(name));
    }
}

__attribute__((destructor)) static void log_leaks(void) {
    if (pthread_mutex_trylock(&lock) != 0) return;
    if (starter == getpid()) log_line("leaked", (long)counter_named("live")->value);
    drop_lock();
}

#define LOCKED(statement) (take_lock(), (statement), drop_lock())

static void control_set(const char *name, const char *value) {
#ifdef _WIN32 /* where a child is no copy of its parent */
    char variable[32];
    snprintf(variable, sizeof variable, VARIABLE_PREFIX "%s", name);
    (void)(value ? setenv(variable, value, 1) : unsetenv(variable));
#endif
    take_lock();
    store_setting(setting_named(name), value);
    if (!strcmp(name, "DEVICES")) find_cards();
    if (!strcmp(name, "FAIL")) {
        ruined = false;
        for (size_t i = 0; i < COUNT_OF(counters); i++) counters[i].since_fault = 0;
    }
    drop_lock();
}

static void control_reset(void) {
    for (size_t i = 0; i < COUNT_OF(settings); i++) control_set(settings[i].name, NULL);
    take_lock();
    streams_pause(false);
    for (counter *it = counters; it < counters + COUNT_OF(counters); it++)
        if (!strstr("pending allocated pinned live", it->name)) it->value = 0;
    drop_lock();
}

static size_t control_count(const char *name) {
    size_t value;
    LOCKED(value = strcmp(name, "current") ? counter_named(name)->value : current_depth());
    return value;
}

static void control_intercept(int (*judge)(const char *symbol)) {
    LOCKED(interceptor = judge);
}

static void *control_stream_create(int device) {
    stream *created;
    LOCKED(created = stream_create(device, false));
    return created;
}

static void control_stream_destroy(void *which) {
    LOCKED(stream_destroy(which));
}

static void control_hold(void *which, bool busy) {
    LOCKED(stream_hold(which, busy));
}

static void control_capture(void *which, bool capturing) {
    LOCKED(stream_capture(which, capturing));
}

static void control_pause(bool paused) {
    LOCKED(streams_pause(paused));
}

static void control_synchronise(void) {
    take_lock();
    if (current_device() < 0) misuse("a library needs a context, and none is current");
    spare_captures();
    drop_lock();
}

static unsigned char *control_peek(const void *address, size_t size) {
    take_lock();
    const region *within = region_holding((uintptr_t)address, size);
    unsigned char *view = within && within->device >= 0 ? memory_view(within, (uintptr_t)address) : NULL;
    drop_lock();
    return view;
}

EXPORTED const mock_driver mock_controls = {
    .set = control_set,
    .reset = control_reset,
    .count = control_count,
    .intercept = control_intercept,
    .stream_create = control_stream_create,
    .stream_destroy = control_stream_destroy,
    .hold = control_hold,
    .capture = control_capture,
    .pause = control_pause,
    .peek = control_peek,
    .synchronise = control_synchronise,
};
