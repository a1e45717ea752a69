/* Reads ahead into host memory, and serves targets from there. Both steps are ordinary transfers. */
#include <tensorlift/reader.h>

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/predictor.h"
#include "engine/engine.h"
#include "os/system.h"
#include "os/thread.h"

static const uint64_t DEFAULT_READ_AHEAD = 256 * MIB;
static const double INTERRUPT_SECONDS = 0.05;

/* A batch of many small tensors becomes a few large requests, but its first can be used only when its last is in. */
static const uint64_t BATCH_BYTES = 16 * MIB;

/* One tensor's stored bytes, fetched or on their way. */
typedef struct copy {
    struct copy *next; /* the one that was started after it */
    size_t tensor;
    uint64_t size;
    uint64_t unread;    /* once the caller has had as many bytes as it holds, it can go */
    uint64_t batch;     /* of the reader's transfer */
    uint64_t wanted_at; /* the number of the last read that used it or expected it */
    unsigned users;
    uint8_t bytes[];
} copy;

struct tl_reader {
    tl_checkpoint *checkpoint;
    const tl_checkpoint_info *info;
    tl_engine *engine;
    tl_device *host;
    uint64_t budget; /* 0: it does not read ahead, and nothing below is used */
    tl_transfer *fetches;

    os_mutex lock; /* for the rest; never held while waiting for storage */
    predictor predictor;
    copy **copies; /* by tensor */
    copy *oldest;
    uint64_t held; /* bytes in all copies */
    uint64_t batches, reads;
    bool failed;      /* a fetch did, and from then on each read goes to storage itself */
    size_t *expected; /* these two have room for MAX_PREDICTED */
    tl_target *batch;
};

static uint64_t budget_for(const tl_engine *engine, bool remote) {
    const uint64_t asked = engine_settings(engine)->read_ahead;
    if (asked || !remote) return asked == TL_NO_BYTES ? 0 : asked;
    return smaller(DEFAULT_READ_AHEAD, os_ram_now().total / 8);
}

static tl_status prepare(tl_reader *self, tl_error *error) {
    const tl_transfer_options options = {.size = sizeof options, .total_bytes = self->info->bytes};
    TRY(tl_device_open(self->engine, "cpu", &self->host, error));
    TRY(tl_transfer_create(self->engine, &options, &self->fetches, error));
    TRY(predictor_init(&self->predictor, self->info->tensors, self->info->tensor_count, error));
    self->copies = calloc(self->info->tensor_count + 1, sizeof *self->copies);
    self->expected = calloc(MAX_PREDICTED, sizeof *self->expected);
    self->batch = calloc(MAX_PREDICTED, sizeof *self->batch);
    return self->copies && self->expected && self->batch ? TL_OK : OUT_OF_MEMORY(error);
}

tl_status tl_reader_create(tl_checkpoint *checkpoint, tl_reader **reader, tl_error *error) {
    TRY(engine_check(checkpoint_engine(checkpoint), error));
    tl_reader *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    self->checkpoint = checkpoint;
    self->info = tl_checkpoint_describe(checkpoint);
    self->engine = checkpoint_engine(checkpoint);
    self->budget = budget_for(self->engine, self->info->remote);
    os_mutex_init(&self->lock);
    const tl_status status = self->budget ? prepare(self, error) : TL_OK;
    if (status == TL_OK)
        *reader = self;
    else
        tl_reader_destroy(self);
    return status;
}

void tl_reader_destroy(tl_reader *reader) {
    /* In a forked child, the list may be half-way through another thread's change. */
    if (!reader || engine_check(reader->engine, NULL) != TL_OK) return;
    tl_transfer_destroy(reader->fetches);
    for (copy *next = reader->oldest, *after; next; next = after) {
        after = next->next;
        free(next);
    }
    free(reader->copies);
    free(reader->expected);
    free(reader->batch);
    predictor_release(&reader->predictor);
    os_mutex_destroy(&reader->lock);
    free(reader);
}

/* Frees the copies that have been read, and those that the caller has passed by. Returns the end of the list. */
static copy **sweep(tl_reader *self) {
    copy **link = &self->oldest;
    while (*link) {
        copy *each = *link;
        const bool spent = !each->unread || self->failed || self->reads - each->wanted_at > PREDICTOR_SLACK;
        if (spent && !each->users && tl_transfer_wait_batch(self->fetches, each->batch, 0, NULL) != TL_PENDING) {
            *link = each->next;
            self->copies[each->tensor] = NULL;
            self->held -= each->size;
            free(each);
        } else {
            link = &each->next;
        }
    }
    return link;
}

/* Starts one batch from the front of `tensors`, at the end of the list. Returns how many it has dealt with. */
static size_t fetch_batch(tl_reader *self, const size_t *tensors, size_t count, copy ***end) {
    size_t done = 0, added = 0;
    for (uint64_t bytes = 0; done < count && bytes < BATCH_BYTES; done++) {
        const size_t tensor = tensors[done];
        const uint64_t size = self->info->tensors[tensor]->bytes;
        copy *made = self->held + size <= self->budget ? malloc(sizeof *made + size) : NULL;
        if (!made) break;
        *made =
            (copy){.tensor = tensor, .size = size, .unread = size, .batch = self->batches, .wanted_at = self->reads};
        self->copies[tensor] = **end = made;
        *end = &made->next;
        self->held += size;
        bytes += size;
        self->batch[added++] =
            (tl_target){.tensor = tensor, .bytes = size, .memory = {.device = self->host, .base = made->bytes}};
    }
    if (added && tl_load(self->fetches, self->checkpoint, self->batch, added, NULL) != TL_OK) self->failed = true;
    if (added) self->batches++;
    return done;
}

static void fetch_ahead(tl_reader *self) {
    const size_t expected = self->failed ? 0 : predictor_next(&self->predictor, self->budget, self->expected);
    size_t missing = 0;
    uint64_t bytes_missing = 0, bytes_started = 0;
    for (size_t i = 0; i < expected; i++) {
        copy *started = self->copies[self->expected[i]];
        if (started) {
            started->wanted_at = self->reads;
            bytes_started += started->size;
        } else {
            bytes_missing += self->info->tensors[self->expected[i]]->bytes;
            self->expected[missing++] = self->expected[i];
        }
    }
    copy **end = sweep(self);

    /* Topping up after every small tensor would cost a round trip for each. */
    if (bytes_missing < smaller(BATCH_BYTES, bytes_started / 4)) return;
    for (size_t done = 0, step = 1; done < missing && step > 0 && !self->failed; done += step)
        step = fetch_batch(self, self->expected + done, missing - done, &end);
}

static uint64_t stored_bytes(const tl_tensor *tensor, const tl_target *target) {
    const tl_dtype_info *stored = tl_dtype_describe(tensor->dtype), *wanted = tl_dtype_describe(target->dtype);
    return smaller(tensor->bytes, wanted ? target->bytes / wanted->block_bytes * stored->block_bytes : target->bytes);
}

/* Records the requests, and pins the copies that can serve them. */
static void claim(tl_reader *self, const tl_target *targets, size_t count, copy **claimed) {
    os_lock(&self->lock);
    self->reads++;
    for (size_t i = 0; i < count; i++) {
        if (targets[i].tensor >= self->info->tensor_count) continue; /* tl_load will say so */
        const uint64_t bytes = stored_bytes(self->info->tensors[targets[i].tensor], &targets[i]);
        predictor_observe(&self->predictor, targets[i].tensor, bytes);
        copy *found = claimed[i] = self->failed ? NULL : self->copies[targets[i].tensor];
        if (!found) continue;
        found->users++;
        found->wanted_at = self->reads;
        found->unread -= smaller(found->unread, bytes);
    }
    fetch_ahead(self);
    os_unlock(&self->lock);
}

static void release(tl_reader *self, copy **claimed, size_t count) {
    os_lock(&self->lock);
    for (size_t i = 0; i < count; i++)
        if (claimed[i]) claimed[i]->users--;
    fetch_ahead(self);
    os_unlock(&self->lock);
}

/* One call of tl_reader_read. */
typedef struct read_call {
    const tl_target *targets;
    size_t count;
    const tl_interrupt *interrupt;
    copy **claimed;    /* for each target, or NULL */
    tl_target *missed; /* the targets that have no copy */
    tl_transfer *from_storage, *from_copies;
} read_call;

static tl_status await_copy(tl_reader *self, const copy *wanted, const tl_interrupt *interrupt, tl_error *error) {
    for (;;) {
        const tl_status status = tl_transfer_wait_batch(self->fetches, wanted->batch, INTERRUPT_SECONDS, error);
        if (status != TL_PENDING) return status;
        if (interrupt && interrupt->check && interrupt->check(interrupt->context))
            return FAIL(error, TL_ERROR_CANCELLED, "the read was cancelled");
    }
}

static tl_status serve(tl_reader *self, read_call *call, size_t index, tl_error *error) {
    const tl_target *target = &call->targets[index];
    copy *source = call->claimed[index];
    tl_status status = await_copy(self, source, call->interrupt, error);
    if (status == TL_ERROR_CANCELLED) return status;
    if (status != TL_OK) {
        os_lock(&self->lock);
        self->failed = true;
        os_unlock(&self->lock);
        /* The fault may lie in a tensor that nobody wants. But dead storage is not worth a second timeout. */
        return status == TL_ERROR_TIMEOUT ? status : tl_load(call->from_storage, self->checkpoint, target, 1, error);
    }
    storage_file *file = NULL;
    TRY(storage_open_memory(source->bytes, source->size, &file, error));
    status = checkpoint_load_copy(call->from_copies, self->checkpoint, target, file, error);
    storage_release(file);
    return status;
}

static tl_status run(tl_reader *self, read_call *call, tl_error *error) {
    /* What the caller waits for goes before what it may want later. */
    const tl_transfer_options direct = {.size = sizeof direct,
                                        .priority = self->budget ? TL_PRIORITY_URGENT : TL_PRIORITY_NORMAL,
                                        .total_bytes = self->info->bytes};
    const tl_transfer_options copying = {.size = sizeof copying, .io = TL_IO_AUTO};
    TRY(tl_transfer_create(self->engine, &direct, &call->from_storage, error));
    transfer_expect_wait(call->from_storage);

    size_t missed = 0;
    for (size_t i = 0; i < call->count; i++)
        if (!call->claimed[i]) call->missed[missed++] = call->targets[i];
    if (missed) TRY(tl_load(call->from_storage, self->checkpoint, call->missed, missed, error));
    if (missed == call->count) return transfer_finish(call->from_storage, call->interrupt, error);

    TRY(tl_transfer_create(self->engine, &copying, &call->from_copies, error));
    transfer_hide(call->from_copies); /* its bytes were counted when they were fetched */
    for (size_t i = 0; i < call->count; i++)
        if (call->claimed[i]) TRY(serve(self, call, i, error));
    TRY(transfer_finish(call->from_storage, call->interrupt, error));
    return transfer_finish(call->from_copies, call->interrupt, error);
}

static tl_status claim_and_run(tl_reader *self, read_call *call, tl_error *error) {
    if (!call->claimed || !call->missed) return OUT_OF_MEMORY(error);
    if (self->budget) claim(self, call->targets, call->count, call->claimed);
    const tl_status status = run(self, call, error);
    tl_transfer_destroy(call->from_storage);
    tl_transfer_destroy(call->from_copies);
    if (self->budget) release(self, call->claimed, call->count);
    return status;
}

tl_status tl_reader_read(tl_reader *reader, const tl_target *targets, size_t count, const tl_interrupt *interrupt,
                         tl_error *error) {
    TRY(engine_check(reader->engine, error));
    read_call call = {.targets = targets,
                      .count = count,
                      .interrupt = interrupt,
                      .claimed = calloc(count + 1, sizeof *call.claimed),
                      .missed = calloc(count + 1, sizeof *call.missed)};
    const tl_status status = claim_and_run(reader, &call, error);
    free(call.claimed);
    free(call.missed);
    return status;
}
