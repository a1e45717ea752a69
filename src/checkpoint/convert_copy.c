/* One transfer reads and casts into a ring of slots, while another writes the slots that are full. */
#include <stdlib.h>

#include "base/arithmetic.h"
#include "checkpoint/convert.h"
#include "checkpoint/save.h"
#include "engine/engine.h"
#include "engine/helper.h"
#include "os/thread.h"

/* A slot is one batch each way. MAX_BOXES is what one range of a tensor's elements can take. */
enum { SLOTS = 6, MAX_PARTS = 1024, MAX_BOXES = 2 * MAX_DIMENSIONS };

/* A direct write that ends inside a page needs a buffered one too, which waits for all direct writes to the file. */
enum { CUT_ALIGNMENT = 64 << 10 };

typedef struct queued_tensor {
    size_t number; /* in the output */
    const layout_tensor *place;
} queued_tensor;

typedef struct slot {
    tl_source parts[MAX_PARTS];
    size_t count;
    uint64_t bytes;
} slot;

typedef struct ring {
    conversion *job;
    const convert_output *output;
    tl_transfer *reads, *writes;
    tl_memory memory;
    uint64_t slot_size;
    slot slots[SLOTS];
    uint64_t filling, saving, saved; /* how many batches have reached each stage */

    queued_tensor *queue;
    size_t next;     /* in the queue */
    uint64_t offset; /* in that tensor's result */

    /* The batch of reads that is being built. Only its first and last tensors can be cut. */
    tl_target targets[MAX_PARTS + 2 * MAX_BOXES];
    size_t target_count;
    tl_range ranges[2 * MAX_BOXES][MAX_DIMENSIONS];
    size_t box_count;
} ring;

/* The largest slice that starts at element `first` and has no more than `limit` elements, all in a row. Returns how
 * many it has. */
static uint64_t take_box(const tl_declaration *tensor, uint64_t first, uint64_t limit, tl_range *box) {
    uint64_t inner = 1, position = first;
    uint32_t axis = tensor->rank - 1;
    for (; axis && position % tensor->shape[axis] == 0 && inner * tensor->shape[axis] <= limit; axis--) {
        box[axis] = (tl_range){0, tensor->shape[axis], 1};
        inner *= tensor->shape[axis];
        position /= tensor->shape[axis];
    }
    const uint64_t count = smaller(tensor->shape[axis] - position % tensor->shape[axis], limit / inner);
    for (uint32_t i = axis + 1; i--; position /= tensor->shape[i]) {
        const uint64_t start = position % tensor->shape[i];
        box[i] = (tl_range){start, start + (i == axis ? count : 1), 1};
    }
    return count * inner;
}

static void add_targets(ring *self, const tl_source *part, bool is_whole) {
    const tl_declaration *tensor = &self->output->tensors[part->tensor];
    const tl_dtype_info *type = tl_dtype_describe(tensor->dtype);
    for (uint64_t done = 0; done < part->bytes;) {
        tl_target *target = &self->targets[self->target_count++];
        *target = (tl_target){.tensor = self->output->sources[part->tensor],
                              .dtype = tensor->dtype,
                              .memory = part->memory,
                              .bytes = part->bytes};
        target->memory.offset += done;
        if (!is_whole) {
            tl_range *box = self->ranges[self->box_count++];
            const uint64_t elements = take_box(tensor, (part->offset + done) / type->block_bytes * type->block_elements,
                                               (part->bytes - done) / type->block_bytes * type->block_elements, box);
            target->slice = box;
            target->bytes = elements / type->block_elements * type->block_bytes;
            if (elements % type->block_elements) return; /* tl_load says why */
        }
        done += target->bytes;
    }
}

/* How much of the next tensor goes into `room` bytes. Packed types are cut only if they must be. */
static uint64_t next_part_size(const ring *self, uint64_t room) {
    const queued_tensor *next = &self->queue[self->next];
    const tl_dtype_info *type = tl_dtype_describe(self->output->tensors[next->number].dtype);
    const uint64_t left = next->place->bytes - self->offset, start = next->place->offset + self->offset;
    if (left <= room) return left;
    if (type->block_elements > 1 && left <= self->slot_size) return 0;
    return round_down(larger(round_down(start + room, CUT_ALIGNMENT), start) - start, type->block_bytes);
}

static tl_status read_original(ring *self, uint64_t number, tl_error *error) {
    storage_file *file = self->output->original;
    slot *into = &self->slots[number];
    extent *range = malloc(sizeof *range);
    if (!range) return OUT_OF_MEMORY(error);
    into->bytes = smaller(self->slot_size, file->size - self->offset);
    *range = (extent){.file = file, .offset = self->offset, .size = into->bytes, .memory = self->memory};
    range->memory.offset += number * self->slot_size;
    into->parts[into->count++] = (tl_source){0, range->offset, range->size, range->memory};
    self->offset += into->bytes;
    self->next += self->offset == file->size;
    return transfer_add(self->reads, IO_READ, range, 1, error);
}

static tl_status start_reading(ring *self, tl_error *error) {
    const uint64_t number = self->filling++ % SLOTS;
    slot *into = &self->slots[number];
    into->count = into->bytes = self->target_count = self->box_count = 0;
    if (self->output->original) return read_original(self, number, error);
    while (self->next < self->output->count && into->count < MAX_PARTS) {
        const queued_tensor *next = &self->queue[self->next];
        tl_source *part = &into->parts[into->count++];
        *part =
            (tl_source){next->number, self->offset, next_part_size(self, self->slot_size - into->bytes), self->memory};
        part->memory.offset += number * self->slot_size + into->bytes;
        add_targets(self, part, part->bytes == next->place->bytes);
        into->bytes += part->bytes;
        self->offset += part->bytes;
        if (self->offset < next->place->bytes) break;
        self->next++;
        self->offset = 0;
    }
    return tl_load(self->reads, self->job->source, self->targets, self->target_count, error);
}

/* Moves every slot on that can, after waiting a moment for the oldest read, or else for the oldest write. */
static tl_status advance(ring *self, tl_error *error) {
    while (self->next < self->output->count && self->filling - self->saved < SLOTS) TRY(start_reading(self, error));
    double patience = TICK_SECONDS;
    for (; self->saving < self->filling; self->saving++) {
        const tl_status status = tl_transfer_wait_batch(self->reads, self->saving, patience, error);
        patience = 0;
        if (status == TL_PENDING) break;
        TRY(status);
        const slot *full = &self->slots[self->saving % SLOTS];
        TRY(tl_save(self->writes, self->output->writer, full->parts, full->count, error));
    }
    for (; self->saved < self->saving; self->saved++) {
        const tl_status status = tl_transfer_wait_batch(self->writes, self->saved, patience, error);
        patience = 0;
        if (status == TL_PENDING) break;
        TRY(status);
        self->job->written += self->slots[self->saved % SLOTS].bytes;
    }
    return TL_OK;
}

static tl_status report(conversion *job, tl_error *error) {
    const double now = os_now();
    const uint64_t total = job->total ? job->total : job->bytes;
    if (now - job->reported_at < TICK_SECONDS && job->written < total) return TL_OK;
    job->reported_at = now;
    const tl_progress *progress = &job->options.progress;
    if (progress->report) progress->report(progress->context, job->written, total);
    return interrupt_check(&job->options.interrupt, error);
}

static tl_status keep_warnings(conversion *job, tl_transfer *transfer, tl_error *error) {
    tl_stats *stats;
    TRY(tl_transfer_stats(transfer, &stats, error));
    tl_status status = TL_OK;
    for (size_t i = 0; i < stats->warning_count && status == TL_OK; i++)
        status = text_list_warn(&job->warnings, error, "%s", stats->warnings[i]);
    tl_free(stats);
    return status;
}

static int by_place(const void *left, const void *right) {
    const layout_tensor *a = ((const queued_tensor *)left)->place, *b = ((const queued_tensor *)right)->place;
    if (a->file != b->file) return a->file < b->file ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* A local source is read in the output's order, which keeps the writes long and aligned. A remote one is read front to
 * back, with a larger ring to cover its latency. */
static tl_status run(ring *self, tl_error *error) {
    conversion *job = self->job;
    const bool remote = job->source->info.remote;
    for (size_t i = 0; i < self->output->count; i++)
        self->queue[i] = (queued_tensor){i, writer_place(self->output->writer, i)};
    if (!remote) qsort(self->queue, self->output->count, sizeof *self->queue, by_place);
    const uint64_t size = engine_settings(job->engine)->staging / (remote ? 1 : 2);
    self->slot_size = larger(round_down(size / SLOTS, CUT_ALIGNMENT), 2 * (uint64_t)CUT_ALIGNMENT);

    tl_device *cpu;
    TRY(tl_device_open(job->engine, "cpu", &cpu, error));
    TRY(tl_memory_allocate(cpu, SLOTS * self->slot_size, &self->memory, error));
    const tl_transfer_options options = {.size = sizeof options, .total_bytes = job->source_bytes};
    TRY(tl_transfer_create(job->engine, &options, &self->reads, error));
    TRY(tl_transfer_create(job->engine, NULL, &self->writes, error));
    while (self->next < self->output->count || self->saved < self->filling) {
        TRY(advance(self, error));
        TRY(report(job, error));
    }
    TRY(keep_warnings(job, self->reads, error));
    return keep_warnings(job, self->writes, error);
}

tl_status convert_copy(conversion *self, const convert_output *output, tl_error *error) {
    ring *work = calloc(1, sizeof *work);
    if (!work) return OUT_OF_MEMORY(error);
    work->job = self;
    work->output = output;
    work->queue = calloc(output->count + 1, sizeof *work->queue);
    const tl_status status = work->queue ? run(work, error) : OUT_OF_MEMORY(error);
    tl_transfer_destroy(work->reads);
    tl_transfer_destroy(work->writes);
    tl_memory_free(work->memory);
    free(work->queue);
    free(work);
    return status;
}
