/* What `make demo` shows: a model's load into RAM beside a plain mapping's, and how far the model compresses.
 *
 *     demo MODEL EMPTY_FOLDER
 *
 * It works on a copy in the folder, which it leaves there. The status is 3 if MODEL cannot be had. */
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <tensorlift/tensorlift.h>

enum { ROUNDS = 3, NO_MODEL = 3 };

static const char COPY[] = "model.safetensors";

typedef struct model {
    tl_engine *engine;
    tl_checkpoint *checkpoint;
    const tl_checkpoint_info *info;
    tl_device *cpu;
    tl_target *targets;
    int file;
    uint64_t digest; /* of what the first load gave */
} model;

static tl_error error;

static void check(tl_status status) {
    if (status == TL_OK) return;
    fprintf(stderr, "error: %s\n", error.message);
    exit(1);
}

static void check_system(bool worked, const char *subject) {
    if (worked) return;
    perror(subject);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void open_copy(model *self) {
    check(tl_checkpoint_open(self->engine, COPY, NULL, &self->checkpoint, &error));
    self->info = tl_checkpoint_describe(self->checkpoint);
    check(tl_device_open(self->engine, "cpu", &self->cpu, &error));
    check_system((self->file = open(COPY, O_RDONLY)) >= 0, COPY);
    check_system((self->targets = calloc(self->info->tensor_count, sizeof *self->targets)) != NULL, COPY);
}

/* One block holds all the tensors, end to end. */
static tl_memory allocate_tensors(const model *self) {
    tl_memory block;
    check(tl_memory_allocate(self->cpu, self->info->bytes, &block, &error));
    tl_memory next = block;
    for (size_t i = 0; i < self->info->tensor_count; i++) {
        self->targets[i] = (tl_target){.tensor = i, .memory = next, .bytes = self->info->tensors[i]->bytes};
        next.offset += self->targets[i].bytes;
    }
    return block;
}

static void load_by_mapping(const model *self) {
    const size_t size = (size_t)lseek(self->file, 0, SEEK_END);
    char *mapping = mmap(NULL, size, PROT_READ, MAP_PRIVATE, self->file, 0);
    check_system(mapping != MAP_FAILED, COPY);
    for (const tl_target *next = self->targets; next < self->targets + self->info->tensor_count; next++)
        memcpy((char *)next->memory.base + next->memory.offset, mapping + self->info->tensors[next->tensor]->offset,
               next->bytes);
    munmap(mapping, size);
}

static void load_by_tensorlift(const model *self) {
    tl_transfer *transfer;
    check(tl_transfer_create(self->engine, NULL, &transfer, &error));
    check(tl_load(transfer, self->checkpoint, self->targets, self->info->tensor_count, &error));
    check(tl_transfer_wait(transfer, TL_FOREVER, &error));
    tl_transfer_destroy(transfer);
}

/* False where the file stays cached, as it does on tmpfs. */
static bool drop_from_page_cache(const model *self) {
#ifdef POSIX_FADV_DONTNEED
    posix_fadvise(self->file, 0, 0, POSIX_FADV_DONTNEED);
#endif
    double cached;
    return tl_measure_cached(self->checkpoint, NULL, &cached, NULL) == TL_OK && cached < 0.05;
}

/* Both ways get their memory from the same allocator, so that only their reading differs. */
static double timed(model *self, void (*load)(const model *)) {
    const double start = now();
    const tl_memory block = allocate_tensors(self);
    load(self);
    const double seconds = now() - start;

    uint64_t digest;
    check(tl_memory_digest(block, self->info->bytes, NULL, &digest, &error));
    tl_memory_free(block);
    if (!self->digest) self->digest = digest;
    error = (tl_error){TL_ERROR_IO, "two loads gave different bytes"};
    check(digest == self->digest ? TL_OK : error.code);
    return seconds;
}

static void print_times(const char *from, const double seconds[2]) {
    const double gain = seconds[0] / seconds[1];
    printf("  %-20s %11.0f ms %9.0f ms    ", from, 1e3 * seconds[0], 1e3 * seconds[1]);
    if (fmax(gain, 1 / gain) < 1.1)
        puts("about the same");
    else
        printf("%.1f times as %s\n", fmax(gain, 1 / gain), gain > 1 ? "fast" : "slow");
}

/* Each way's second load finds the page cache as its first load left it. */
static void compare_loads(model *self) {
    void (*const ways[2])(const model *) = {load_by_mapping, load_by_tensorlift};
    double cold[2] = {INFINITY, INFINITY}, cached[2] = {INFINITY, INFINITY};
    bool was_cold = true;
    for (int i = 0; i < 2 * ROUNDS; i++) {
        was_cold &= drop_from_page_cache(self);
        cold[i % 2] = fmin(cold[i % 2], timed(self, ways[i % 2]));
        cached[i % 2] = fmin(cached[i % 2], timed(self, ways[i % 2]));
    }
    printf("\nLoading it into RAM, best of %d\n  %-20s %14s %12s\n", ROUNDS, "", "plain mapping", "Tensorlift");
    if (was_cold) print_times("from the disk", cold);
    print_times("from the page cache", cached);
    puts("  A plain mapping is the usual way: mmap the file, then copy each tensor. Both gave the same bytes.");
}

static void print_compressed(const model *self, const char *as, tl_dtype dtype, const char *path) {
    const tl_convert_options options = {.size = sizeof options, .dtype = dtype};
    tl_conversion *made;
    check(tl_convert(self->engine, COPY, path, &options, &made, &error));
    printf("  %-20s %14s %12s    %.0f%% of its size\n", as, tl_size_format(made->bytes).text,
           tl_size_format(made->stored_bytes).text, 100 * (double)made->stored_bytes / (double)made->bytes);
    tl_free(made);
    unlink(path);
}

static void compare_sizes(const model *self) {
    uint64_t wide = 0;
    for (size_t i = 0; i < self->info->tensor_count; i++)
        if (self->info->tensors[i]->dtype == TL_DTYPE_F32) wide += self->info->tensors[i]->bytes;
    printf("\nCompressing it without loss\n  %-20s %14s %12s\n", "", "safetensors", ".tlpack");
    print_compressed(self, "as published", TL_DTYPE_STORED, "model.tlpack");
    if (wide > self->info->bytes / 2) print_compressed(self, "once cast to BF16", TL_DTYPE_BF16, "bf16.tlpack");
    puts("  `tensorlift convert model.safetensors model.tlpack` does this, and the result loads like the original.");
}

int main(int count, char **arguments) {
    if (count != 3) {
        fputs("usage: demo MODEL EMPTY_FOLDER\n", stderr);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    model self = {0};
    const tl_engine_options settings = {.size = sizeof settings, .cache = "", .timeout = 10};
    check(tl_engine_create(&settings, &self.engine, &error));

    char copy[4096];
    snprintf(copy, sizeof copy, "%s/%s", arguments[2], COPY);
    printf("Fetching %s\n", arguments[1]);
    if (tl_convert(self.engine, arguments[1], copy, NULL, NULL, &error) != TL_OK) {
        fprintf(stderr, "error: %s\n", error.message);
        tl_engine_destroy(self.engine);
        return NO_MODEL;
    }
    check_system(chdir(arguments[2]) == 0, arguments[2]);
    open_copy(&self);
    printf("Its weights take %s.\n", tl_size_format(self.info->bytes).text);
    compare_loads(&self);
    compare_sizes(&self);

    close(self.file);
    free(self.targets);
    tl_checkpoint_close(self.checkpoint);
    tl_engine_destroy(self.engine);
    return 0;
}
