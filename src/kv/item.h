/* One key of a job, from its folder's queue to its result.
 *
 *   lookup: QUEUED -> CHECKING -> DONE
 *   get:    QUEUED -> READING or FROM_RAM -> DONE
 *   put:    QUEUED -> CHECKING -> NEEDS_SPACE -> CREATING -> WRITING -> DONE
 *
 * Any state can lead straight to DONE. */
#pragma once

#include "engine/frame_writer.h"
#include "kv/loop.h"
#include "kv/ram.h"
#include "kv/shape.h"

/* In order of priority. */
typedef enum kv_kind { KV_LOOKUP, KV_GET, KV_PUT, KV_KINDS } kv_kind;

typedef enum kv_item_state {
    KV_ITEM_QUEUED,   /* or its job has not started */
    KV_ITEM_CHECKING, /* whether the entry exists */
    KV_ITEM_READING,  /* counts in its folder's open_reads */
    KV_ITEM_FROM_RAM,
    KV_ITEM_NEEDS_SPACE,
    KV_ITEM_CREATING, /* its temp file; from here on it has space reserved */
    KV_ITEM_WRITING,  /* and then renaming */
    KV_ITEM_DONE,
} kv_item_state;

/* Consecutive layers of an item, which move as one batch of the engine's. */
typedef struct kv_batch {
    struct kv_batch *next;
    kv_item *item;
    uint32_t first, end;
    tl_status status;
    bool fills_ram; /* its frames are on their way to the RAM cache, to be decoded from there */
    bool verified;
} kv_batch;

typedef struct kv_item_io {
    tl_transfer *transfer; /* one of its job's */
    bool mappable;         /* its entry suited zero-copy when it was opened */
    region *regions;
    extent *layers;
    kv_checksums *checksums; /* NULL if the bytes are not checked, or are frames, which check themselves */
    storage_file *decoded;   /* the layers of frames that are read */
    frame_writer *writer;
    kv_batch *batches;
    uint32_t count, added, running, verified; /* batches */
} kv_item_io;

struct kv_item {
    /* Constant. */
    tl_kv_job *job;
    kv_name name;
    const kv_shape *shape;
    uint64_t *pages;

    kv_item_state state;
    kv_link queued;
    kv_task *task;
    tl_kv_result failure; /* the first, kept until its running batches end */
    storage_file *file;
    kv_header *header; /* of the entry that is read or written */
    kv_item_io io;
    kv_ram_block *ram; /* these two last as long as the job */
    struct kv_record *pin;

    /* Locked. */
    tl_kv_result result;
    uint32_t layers_ready;
};

typedef struct kv_folder_items {
    kv_link queues[KV_KINDS];
    unsigned open_reads;
} kv_folder_items;

kv_folder *kv_item_folder(const kv_item *item);
void kv_item_set_task(kv_item *item, kv_task *task);    /* NULL when it has finished */
void kv_item_abort(kv_item *item, tl_kv_result result); /* it finishes once its running batches have */
void kv_items_start_queued(tl_kv *store);
void kv_batch_finish(kv_batch *batch);

void kv_get_begin(tl_kv_job *job); /* or a lookup */
void kv_get_add_batches(tl_kv_job *job);
void kv_put_begin(tl_kv_job *job);
bool kv_put_start_writes(tl_kv_job *job); /* false if it must wait, and later jobs with it */
