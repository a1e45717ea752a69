/* The mock CUDA driver's modules and launches. A kernel is its codec's CPU form, run in stream order. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "codec/codec.h"
#include "codec/quant/quant.h"
#include "codec/rows.h"
#include "core.h"

struct function {
    function *next;
    int device;
    bool copies_rows;
    const quant_type *quant;
    const codec_ops *codec; /* NULL for those, and for the packing kernel */
    codec_direction direction;
};

struct module {
    int device;
    char *ptx;
    function *functions;
};

struct launch {
    function kernel;
    codec_batch batch;
    quant_job job;
    rows_batch rows;
    unsigned blocks;
};

result module_load(module **loaded, const char *ptx) {
    enum { INVALID_PTX = 218 };
    if (!strstr(ptx, ".version ") || !strstr(ptx, ".target sm_")) return (result)INVALID_PTX;
    while (any_stream_is_held(current_device())) nap();
    *loaded = must_have(malloc(sizeof **loaded));
    **loaded = (module){.device = current_device(), .ptx = must_have(strdup(ptx))};
    tally("live", 1);
    return SUCCESS;
}

void module_unload(module *self) {
    for (function *it = self->functions, *next; it; it = next) {
        next = it->next;
        free(it);
    }
    free(self->ptx);
    free(self);
    tally("live", -1);
}

result module_function(module *self, const char *name, function **found) {
    enum { NOT_FOUND = 500 };
    char entry[128];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    if (!strstr(self->ptx, entry)) return (result)NOT_FOUND;
    function made = {.next = self->functions, .device = self->device, .copies_rows = !strcmp(name, ROWS_KERNEL)};
    for (const codec_ops *const *codec = codecs; *codec; codec++)
        for (codec_direction direction = 0; direction < CODEC_DIRECTIONS; direction++)
            if ((*codec)->kernels[direction] && !strcmp((*codec)->kernels[direction], name))
                made.codec = *codec, made.direction = direction;
    for (const quant_type *type = quant_types(); type->run; type++)
        if (!strcmp(type->kernels[0], name) || !strcmp(type->kernels[1], name)) made.quant = type;
    if (!made.codec && !made.quant && !made.copies_rows && strcmp(name, CODEC_PACK_KERNEL) != 0)
        misuse("a kernel has no CPU form");
    *found = self->functions = must_have(malloc(sizeof made));
    **found = made;
    return SUCCESS;
}

result kernel_launch(const function *kernel, unsigned blocks, unsigned threads, void **parameters, stream *on) {
    launch work = {.kernel = *kernel, .blocks = blocks};
    if (kernel->quant)
        memcpy(&work.job, parameters[0], sizeof work.job);
    else if (kernel->copies_rows)
        memcpy(&work.rows, parameters[0], sizeof work.rows);
    else
        memcpy(&work.batch, parameters[0], sizeof work.batch);
    if (kernel->device != current_device()) return INVALID_HANDLE;
    if (!blocks) return INVALID_VALUE;
    if ((!kernel->quant && !kernel->copies_rows && blocks != work.batch.count) || threads != KERNEL_THREADS)
        misuse("a launch does not have a block for each job");
    stream_launch(on, memcpy(must_have(malloc(sizeof work)), &work, sizeof work));
    return SUCCESS;
}

static void *reach(const launch *work, const void *address, size_t size, size_t alignment) {
    if (!size) return (void *)address;
    const region *within = region_holding((uintptr_t)address, size);
    if (!within || (within->device >= 0 && within->device != work->kernel.device))
        misuse("a kernel reaches memory that is neither its device's nor pinned");
    if (!within->bytes && number_setting("WSL", 0)) misuse("a kernel reaches registered memory by the host's address");
    if ((uintptr_t)address % alignment) misuse("a kernel is given a misaligned address");
    return memory_view(within, (uintptr_t)address);
}

static void dequantize(const launch *work) {
    quant_job job = work->job;
    for (quant_part *part = job.parts; part < job.parts + PART_COUNT; part++)
        part->bytes = reach(work, part->bytes, part->size + part->step * (job.matrices - 1), 1);
    job.out = reach(work, job.out, job.elements * (job.to == TL_DTYPE_F32 ? 4 : 2), 2);
    quant_run(work->kernel.quant, &job, 0, quant_tile_count(work->kernel.quant, &job));
}

static void copy_rows(const launch *work) {
    const codec_rows *first = reach(work, work->rows.rows, work->blocks * sizeof *first, 8);
    for (const codec_rows *rows = first; rows < first + work->blocks; rows++) {
        uint8_t *packed = reach(work, rows->packed, (size_t)rows->size * rows->count, 1);
        uint8_t *strided = reach(work, rows->strided, (rows->count - 1) * rows->stride + rows->size, 1);
        for (uint32_t i = 0; i < rows->count; i++, packed += rows->size, strided += rows->stride)
            memcpy(work->rows.gathers ? packed : strided, work->rows.gathers ? strided : packed, rows->size);
    }
}

void kernel_run(const launch *work) {
    if (work->kernel.copies_rows) {
        copy_rows(work);
        return;
    }
    if (work->kernel.quant) {
        dequantize(work);
        return;
    }
    const codec_ops *codec = work->kernel.codec;
    const bool decodes = codec && work->kernel.direction == CODEC_DECODE;
    const size_t count = work->batch.count;
    const codec_job *jobs = reach(work, work->batch.jobs, count * sizeof *jobs, 8);
    uint32_t *status = reach(work, work->batch.status, (decodes ? 1 : count) * sizeof *status, 4);
    size_t packed = 0;
    for (uint32_t i = 0; i < count; i++) {
        codec_job job = jobs[i];
        const bool aligned = (uintptr_t)job.stored % CODEC_ALIGNMENT == 0;
        job.stored = reach(work, job.stored, job.stored_size, 1);
        if (!codec) {
            if (status[i])
                memcpy(reach(work, work->batch.packed + packed, status[i], CODEC_ALIGNMENT), job.stored, status[i]);
            packed += status[i];
            continue;
        }
        job.decoded = reach(work, job.decoded, decodes ? job.size : job.frame_size, 1);
        if (!decodes) status[i] = aligned ? codec->encode(&job) : 0;
        if (decodes && !(aligned && codec->decode(&job)) && i < *status) *status = i;
    }
}
