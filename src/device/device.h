/* The one interface to every device. A back end is a table of operations, and leaves out what it cannot do. */
#ifndef TL_DEVICE_DEVICE_H
#define TL_DEVICE_DEVICE_H

#include <tensorlift/device.h>

typedef struct device_ops device_ops;

/* A device as one API shows it. */
typedef struct device_identity {
    const device_ops *ops;
    unsigned index; /* the API's own */
    char id[64];
    char name[256];
    char pci[16];
    uint64_t memory;
    tl_device_kind kind;
} device_identity;

/* A back end's own struct starts with this one, which device_init fills. */
struct tl_device {
    const device_ops *ops;
    device_identity identity;
    char label[24]; /* "cuda:0" */
    const char *as[1];
    tl_device_info info;
    int numa_node; /* or -1 */

    /* The engine's; no back end reads them. */
    tl_engine *engine;
    tl_device *next;
};

/* A staging buffer, with what it takes to learn when its copies have finished. One thread uses it at a time. A back
 * end's own struct starts with this one. */
typedef struct device_slot {
    tl_device *device;
    uint8_t *bytes; /* aligned to a page */
    size_t size;
    bool on_device;   /* `bytes` is an address in the device's memory, for GPUDirect Storage */
    char slower[160]; /* why copies from it will be slow, such as a refused pinning; or "" */
} device_slot;

/* A range of a slot, and its other end on the device. */
typedef struct device_copy {
    size_t at, size;
    void *base; /* as in tl_memory */
    uint64_t offset;
} device_copy;

typedef struct device_fence device_fence;

/* Any thread may call these, several at once, and each leaves the thread's current context as it found it. */
struct device_ops {
    const char *name;
    bool host_memory; /* `base` is an address that the processor can read and write */

    tl_status (*open)(const device_identity *identity, tl_device **device, tl_error *error);
    void (*close)(tl_device *device);

    tl_status (*allocate)(tl_device *device, uint64_t bytes, void **base, tl_error *error);
    void (*release)(tl_device *device, void *base);

    /* Optional: refuses a range that is surely not this device's memory. Called for every span, so it is quick. */
    tl_status (*check)(const tl_memory *memory, uint64_t bytes, tl_error *error);

    /* TL_ERROR_UNSUPPORTED if `on_device` cannot be had. */
    tl_status (*slot_create)(tl_device *device, size_t size, bool on_device, device_slot **slot, tl_error *error);
    void (*slot_destroy)(device_slot *slot);

    /* Start a batch of copies, which may finish in any order. The array is free on return, the slot only after `wait`.
     * On failure, none of the batch is still running. Downloads never queue in front of uploads. */
    tl_status (*upload)(device_slot *slot, const device_copy *copies, size_t count, tl_error *error);
    tl_status (*download)(device_slot *slot, const device_copy *copies, size_t count, tl_error *error);

    /* Blocks until the slot's last batch has finished, or has failed and stopped. */
    tl_status (*wait)(device_slot *slot, tl_error *error);

    /* Optional: marks the work that is now on a caller's stream. `fence` is NULL if there is none. Never blocks. */
    tl_status (*fence_create)(tl_device *device, void *stream, device_fence **fence, tl_error *error);
    tl_status (*fence_poll)(tl_device *device, device_fence *fence, tl_error *error); /* TL_PENDING until it passes */
    void (*fence_destroy)(tl_device *device, device_fence *fence);

    /* Optional: make the device current on this thread for another vendor library's call, and undo that. */
    tl_status (*enter)(tl_device *device, tl_error *error);
    void (*leave)(tl_device *device);
};

extern const device_ops cpu_ops;

void device_init(tl_device *device, const device_identity *identity);

/* What `name` selects, in any form that tl_device_find takes; identity->ops->open opens it. */
tl_status device_select(const char *name, device_identity *identity, tl_error *error);

#endif
