/* One of the soak's C threads, and what its activities share. */
#ifndef TESTS_SOAK_ACTOR_H
#define TESTS_SOAK_ACTOR_H

#include <stdatomic.h>

#include <tensorlift/tensorlift.h>

enum { TENSORS = 8, COPIES = 8, LARGE_ROWS = 192 };

/* The models that test_soak.py has written and serves. */
typedef struct truth {
    const char *folder, *address;
    uint8_t *bytes; /* of every tensor in turn */
    uint64_t starts[TENSORS + 1];
    uint8_t *large; /* the one matrix of "large.safetensors", in BF16 */
    uint64_t row_bytes;
    bool on_mock;
} truth;

/* An engine, and what lasts as long. */
typedef struct site {
    const truth *truth;
    tl_engine *engine;
    tl_device *device, *host;
    tl_kv *store;
} site;

typedef struct actor {
    const site *site;
    unsigned seed;
    tl_error error;
} actor;

/* A store with no capacity has no RAM cache either. */
enum { USUAL_CAPACITY = 16 << 20 };
site site_open(const truth *model, const char *device, const char *store, uint64_t capacity);
void site_close(site *self);

/* How often the paths were taken that an activity cannot insist on. */
typedef enum sight {
    ZERO_COPY,
    ZERO_COPY_GET,
    COMPRESSED_ON_GPU,
    COMPRESSED_IN_RAM,
    CACHED_EXPERT,
    NO_ROOM,
    SIGHTS
} sight;
extern atomic_uint sightings[SIGHTS];

/* While it is set, a neighbour fills the GPU now and then. */
extern atomic_bool crowded;

/* Whether the call failed for lack of room on a crowded GPU. */
bool is_excused(tl_status status);

#define REQUIRE(condition, complaint) ((condition) ? (void)0 : give_up(#condition, (complaint)))
_Noreturn void give_up(const char *condition, const char *complaint);

/* Repeats the call while it is excused. Expects an actor `self` in scope. */
#define MUST(call)                                                                                                     \
    for (unsigned tries = 0; should_retry(self, (call), #call, tries); tries++) continue
bool should_retry(const actor *self, tl_status status, const char *call, unsigned tries);

unsigned below(actor *self, unsigned limit);

typedef struct place {
    char text[1024];
} place;

place in_folder(const truth *model, const char *name);
place remote(actor *self); /* one of the safetensors file's copies */

/* In any format; a file, or an address with or without the cache. */
tl_checkpoint *open_model(actor *self);
tl_target target_for(actor *self, const tl_checkpoint *checkpoint, size_t tensor, tl_memory memory);

/* Tells the engine that its CPU cores are slow. */
void favour_zero_copy(tl_engine *engine);
bool has_used_zero_copy(actor *self);

/* Plain or compressed. Half the time it favours zero-copy. */
tl_checkpoint *open_large(actor *self);
tl_target large_rows(const actor *self, uint64_t first, uint64_t count, tl_range slice[2]);

tl_memory allocate(actor *self, uint64_t size); /* mostly on the GPU */
tl_memory after(tl_memory memory, uint64_t offset);
uint8_t *read_back(actor *self, tl_memory memory, uint64_t size); /* for the caller to free */
void require_bytes(actor *self, tl_memory memory, const uint8_t *expected, uint64_t size);

#endif
