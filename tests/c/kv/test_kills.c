/* Writers, readers and evictors share two folders, and are killed at random. An argument gives the number of kills. */
#include "c/kv/fixture.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { CHAIN = 4, CHAINS = 8, LAYERS = 3, LAYER = 100000, BLOCK = LAYERS * LAYER, CAPACITY = 20 * (4096 + BLOCK) };

typedef enum role { WRITER, READER, EVICTOR } role;
static const role roles[] = {WRITER, WRITER, READER, READER, EVICTOR};

/* In memory that the children share. */
typedef struct scoreboard {
    atomic_uint rounds[COUNT_OF(roles)], served, stored;
} scoreboard;

static scoreboard *score;
static const char *folders[2];
static uint8_t *truth; /* the block of each key */
static long kills = 60;

static void require(bool condition, const char *complaint) {
    if (condition) return;
    fprintf(stderr, "%s\n", complaint);
    _exit(1);
}

/* Odd chains are in version 2, and even ones in version 1. */
static void move_chain(tl_kv *store, bool puts, unsigned chain) {
    static uint8_t got[CHAIN * BLOCK];
    uint8_t *wanted = truth + (size_t)chain * CHAIN * BLOCK;
    tl_kv_part parts[LAYERS];
    tl_kv_block blocks[CHAIN];
    uint64_t keys[CHAIN], pages[CHAIN];
    for (uint32_t i = 0; i < LAYERS; i++)
        parts[i] = (tl_kv_part){
            {device, puts ? wanted : got, i * LAYER, NULL}, LAYER, 1, 0, BLOCK, i, chain % 2 ? TL_DTYPE_BF16 : 0};
    for (unsigned i = 0; i < CHAIN; i++) {
        keys[i] = chain * CHAIN + i, pages[i] = i;
        blocks[i] = (tl_kv_block){{&keys[i], sizeof keys[i]}, parts, LAYERS, &pages[i], 1};
    }
    memset(got, 0, sizeof got);
    tl_kv_job *job;
    tl_kv_result results[CHAIN];
    require(!(puts ? tl_kv_put : tl_kv_get)(store, blocks, CHAIN, NULL, &job, &error), error.message);
    require(!tl_kv_job_wait(job, TL_FOREVER, results, &error), error.message);
    tl_kv_job_destroy(job);
    for (size_t i = 0; i < CHAIN; i++) {
        require(results[i] == TL_KV_OK || results[i] == (puts ? TL_KV_FULL : TL_KV_ABSENT),
                tl_kv_result_name(results[i]));
        if (results[i] != TL_KV_OK) continue;
        require(puts || !memcmp(got + i * BLOCK, wanted + i * BLOCK, BLOCK), "a wrong block was served");
        ++*(puts ? &score->stored : &score->served);
    }
}

static tl_kv_usage survey(bool verify, uint64_t capacity) {
    const tl_kv_survey_options options = {sizeof options, folders, 2, verify, .trim = true, .capacity = capacity};
    tl_kv_usage *usage;
    require(!tl_kv_survey(engine, &options, &usage, &error), error.message);
    const tl_kv_usage copy = *usage;
    tl_free(usage);
    require(!copy.damaged_entries && !copy.foreign_entries, "an entry is not whole");
    return copy;
}

static pid_t spawn(size_t seat, unsigned seed) {
    const pid_t child = fork();
    if (child) return child;
    alarm(120); /* should the parent be gone */
    require(!tl_engine_create(NULL, &engine, &error) && !tl_device_open(engine, "cpu", &device, &error), error.message);
    tl_kv *store = NULL;
    const tl_kv_options options = {.folders = folders, .folder_count = 2, .capacity = CAPACITY};
    require(roles[seat] == EVICTOR || !try_to_open(options, &store), error.message);
    for (;; score->rounds[seat]++) {
        if (store)
            move_chain(store, roles[seat] == WRITER, (unsigned)rand_r(&seed) % CHAINS);
        else
            survey(rand_r(&seed) % 2, CAPACITY * 3 / 4);
        os_sleep(roles[seat] == WRITER ? 0 : 0.004);
    }
}

static void kill_child(pid_t child) {
    int how = 0;
    kill(child, SIGKILL);
    waitpid(child, &how, 0);
    assert_true(WIFSIGNALED(how) && WTERMSIG(how) == SIGKILL);
}

static void test_kills_leave_whole_entries_or_none(void **state) {
    folders[0] = scratch_path("one"), folders[1] = scratch_path("two");
    assert_true(!mkdir(folders[0], 0700) && !mkdir(folders[1], 0700));
    score = mmap(NULL, sizeof *score, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    element = TL_DTYPE_BF16;
    truth = block_bytes((size_t)CHAINS * CHAIN * BLOCK, 1);
    unsigned seed = 1;
    pid_t children[COUNT_OF(roles)];
    for (size_t i = 0; i < COUNT_OF(roles); i++) children[i] = spawn(i, (unsigned)rand_r(&seed));

    /* However slow the machine, most victims have got to work. */
    for (long i = 0; i < kills; i++) {
        const size_t seat = (size_t)rand_r(&seed) % COUNT_OF(roles);
        for (unsigned wait = 0; i % 4 && !score->rounds[seat] && wait < 1000; wait++) os_sleep(0.002);
        os_sleep(rand_r(&seed) % 20000 * 1e-6);
        kill_child(children[seat]);
        score->rounds[seat] = 0;
        children[seat] = spawn(seat, (unsigned)rand_r(&seed));
    }
    for (size_t i = 0; i < COUNT_OF(roles); i++) kill_child(children[i]);
    print_message("%ld kills; %u blocks stored, %u served\n", kills, score->stored, score->served);
    assert_true(score->served > 0);

    on_cpu(state);
    const tl_kv_usage usage = survey(true, 0);
    assert_int_equal(usage.unfinished_bytes, 0);
    assert_int_equal(usage.bytes, files_in(folders[0], "").bytes + files_in(folders[1], "").bytes);
    tl_kv *store = open_store((tl_kv_options){.folders = folders, .folder_count = 2});
    EVENTUALLY(stats_of(store)->stored_bytes == usage.bytes);
    tl_kv_close(store);
    tear_down_fixture(state);
    free(truth);
}

int main(int count, char **arguments) {
    if (count > 1) kills = strtol(arguments[1], NULL, 10);
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_kills_leave_whole_entries_or_none)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
