/* What the parts of a mock driver share. They are built twice: with MOCK_HIP as 0, and as 1. */
#ifndef TESTS_MOCK_CORE_H
#define TESTS_MOCK_CORE_H

#include <stdint.h>

#include "controls.h"

#define EXPORTED __attribute__((visibility("default")))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

typedef enum result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALISED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    UNKNOWN = 999,
} result;

/* controls.c. One lock guards all state: `begin` takes it, whatever it returns, and `end` drops it. */
typedef enum need { NEEDS_NOTHING, NEEDS_INIT, NEEDS_CONTEXT, NEEDS_SOUND_CONTEXT } need;
result begin(const char *symbol, need what);
result end(result outcome);
result take_last_error(void); /* this thread's */
void ruin_context(void);      /* as an illegal address does */
void nap(void);               /* lets other threads and time go on */
void sleep_unlocked(unsigned microseconds);

const char *setting(const char *name); /* NULL by default */
uint64_t number_setting(const char *name, uint64_t otherwise);
void tally(const char *name, long change);
void log_line(const char *text, long number); /* without the number if it is negative */
_Noreturn void misuse(const char *what);
void *must_have(void *memory);
result start_driver(void);

/* cards.c */
enum { MAX_CARDS = 16 };
typedef struct card {
    const char *key, *name;
    uint64_t mebibytes;
    int bus;
    const char *uuid; /* as the vendor's tools print it */
    bool integrated, memory_pools;
} card;

void find_cards(void);
int card_count(void);
const card *card_at(int device); /* or NULL */
uint64_t card_memory(int device);
void card_uuid(const card *which, uint8_t uuid[16]);

/* api.c */
int current_device(void); /* or -1 */
size_t current_depth(void);
void spare_captures(void); /* for a call that CUDA deems unsafe while any thread captures a graph */

/* memory.c */
typedef struct region {
    uintptr_t start;
    size_t size;
    int device;           /* -1 for pinned host memory */
    unsigned char *bytes; /* a device's contents; or the host memory, if the driver allocated it */
    size_t copies;        /* unfinished ones that use it */
} region;

region *region_holding(uintptr_t address, size_t size); /* or NULL */
uint64_t memory_unused(int device);
result memory_allocate(int device, size_t size, uintptr_t *address);
result memory_pin(void *host, size_t size, bool owned);
result memory_release(uintptr_t address, bool on_device, bool owned);
unsigned char *memory_view(const region *within, uintptr_t address);

/* streams.c. A NULL stream is the current device's default one. */
typedef struct stream stream;
typedef struct event event;
typedef struct launch launch;

stream *stream_create(int device, bool blocking);
void stream_destroy(stream *self);
result stream_copy(stream *self, uintptr_t to, uintptr_t from, size_t size);
void stream_launch(stream *self, launch *work);         /* frees it */
void stream_follow(stream *self, const event *awaited); /* as it was last recorded before this call */
result stream_finish(stream *self, bool wait);
bool stream_is_capturing(stream *self);
bool any_stream_is_capturing(void);
bool any_stream_is_held(int device);
void stream_hold(stream *self, bool busy);
void stream_capture(stream *self, bool capturing);
void streams_pause(bool paused);
void streams_drop_work(void);

event *event_create(int device);
void event_destroy(event *self);
result event_record(event *self, stream *on);
result event_finish(event *self, bool wait);

/* kernels.c */
typedef struct module module;
typedef struct function function;

result module_load(module **loaded, const char *ptx);
void module_unload(module *self);
result module_function(module *self, const char *name, function **found);
result kernel_launch(const function *kernel, unsigned blocks, unsigned threads, void **parameters, stream *on);
void kernel_run(const launch *work);

#endif
