/* The one interface to every device. A back end is a table of operations, and leaves out what it cannot do. */
#pragma once

#include <tensorlift/device.h>

typedef struct device_ops device_ops;

enum { VENDOR_AMD = 0x1002, VENDOR_NVIDIA = 0x10DE };

/* A device as one API shows it. What the API does not tell stays zero. */
typedef struct device_identity {
    const device_ops *ops;
    unsigned index; /* its place in the driver's own list, by which `open` finds it */
    char name[256];
    char pci[16]; /* "0000:3b:00.0" */
    uint8_t uuid[16];
    uint8_t luid[8];
    uint32_t vendor; /* as on the PCI bus */
    uint64_t memory;
    tl_device_kind kind;
    bool partition;    /* a MIG instance, which shares its PCI address with others */
    bool memory_pools; /* it has the stream-ordered allocator */

    /* No back end sets these. */
    char id[64];
    char label[24];     /* "vulkan:0", numbered as the visibility variables have it */
    char fallback[256]; /* the broken driver that made `auto` settle for this device; or "" */
} device_identity;

/* Of a fixed size, so that a child process can hand one back. */
enum { DEVICE_LIST_CAPACITY = 128 };
typedef struct device_list {
    device_identity items[DEVICE_LIST_CAPACITY];
    size_t count;
} device_list;

/* Appends a copy, with `id` and `label` filled in. A full list stays as it is. */
void device_list_add(device_list *list, const device_identity *identity);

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
    bool adopted;      /* built around the caller's own handles */
    double idle_until; /* under the engine's lock: see zero_copy.c */
};

/* A staging buffer, with what it takes to learn when its copies have finished. One thread uses it at a time. A back
 * end's own struct starts with this one. */
typedef struct device_buffer {
    tl_device *device;
    uint8_t *bytes; /* aligned to a page */
    size_t size;
    bool on_device;   /* `bytes` is an address in the device's memory, for GPUDirect Storage */
    char slower[160]; /* why copies from it will be slow, such as a refused pinning; or "" */
} device_buffer;

/* A range of a staging buffer, and its other end on the device. */
typedef struct device_copy {
    size_t at, size;
    void *base; /* as in tl_memory */
    uint64_t offset;
} device_copy;

/* A copy that is ordered with the work on a caller's stream. Its host end, if any, is pinned. */
typedef struct stream_copy {
    enum copy_kind { COPY_TO_DEVICE, COPY_TO_HOST, COPY_WITHIN_DEVICE } kind;
    uint8_t *to;
    const uint8_t *from;
    size_t size;
} stream_copy;

typedef struct device_fence device_fence;

/* What a thread had current before it entered a device. Only the back end reads it. */
typedef struct context_guard {
    const struct gpu_driver *driver;
    int device;
    unsigned capture_mode;
} context_guard;

/* Any thread may call these, several at once, and each leaves the thread's current context as it found it. */
struct device_ops {
    const char *name;
    bool host_memory; /* `base` is an address that the CPU can read and write */

    /* Adds every device that the driver shows, in its order, and creates no context. It leaves ggml's variables to the
     * caller. TL_ERROR_NOT_FOUND says that there is no driver or no device; any other error, that the driver is broken.
     */
    tl_status (*list)(device_list *list, tl_error *error);

    tl_status (*open)(const device_identity *identity, tl_device **device, tl_error *error);
    void (*close)(tl_device *device);

    tl_status (*allocate)(tl_device *device, uint64_t bytes, void **base, tl_error *error);
    void (*release)(tl_device *device, void *base);

    /* Optional: what could be allocated now, and at most. */
    tl_status (*memory_free)(tl_device *device, uint64_t *unused, uint64_t *total, tl_error *error);

    /* Optional: refuses a range that is surely not this device's memory. It may raise `bytes` to all that it knows to
     * be good from that address on, which spares asking about the neighbours. */
    tl_status (*check)(const tl_memory *memory, uint64_t *bytes, tl_error *error);

    /* TL_ERROR_UNSUPPORTED if `on_device` cannot be had. */
    tl_status (*buffer_create)(tl_device *device, size_t size, bool on_device, device_buffer **staging,
                               tl_error *error);
    void (*buffer_destroy)(device_buffer *staging);

    /* Optional: a range of a host buffer, as a buffer of its own. The memory lasts until all of them are destroyed. */
    tl_status (*buffer_slice)(device_buffer *whole, size_t at, size_t size, device_buffer **slice, tl_error *error);

    /* Optional: a buffer, for uploads alone, of the caller's read-only pages, which the CPU never reads. Destroying it
     * waits for all work on the device, and meanwhile holds up every other thread's calls to the driver. */
    tl_status (*buffer_register)(tl_device *device, void *pages, size_t size, device_buffer **buffer, tl_error *error);
    bool (*is_idle)(tl_device *device); /* comes with it: whether the default stream has no work */

    /* Start a batch of copies, which may finish in any order. The array is free on return, the staging buffer only
     * after `wait`. On failure, none of the batch is still running. Downloads never queue in front of uploads. */
    tl_status (*upload)(device_buffer *staging, const device_copy *copies, size_t count, tl_error *error);
    tl_status (*download)(device_buffer *staging, const device_copy *copies, size_t count, tl_error *error);

    /* Optional: the same with the bytes of `pinned`, another staging buffer, which many threads may use so at once. */
    tl_status (*copy_pinned)(device_buffer *staging, const device_buffer *pinned, bool upload,
                             const device_copy *copies, size_t count, tl_error *error);

    /* Optional, where `base` is an address: queues copies behind the work on a caller's stream, and does not wait.
     * After a failure, some may still be queued. */
    tl_status (*copy_on_stream)(tl_device *device, void *stream, const stream_copy *copies, size_t count,
                                tl_error *error);

    /* Comes with that, if there are streams. Even after a failure, the stream's work has stopped. */
    tl_status (*stream_wait)(tl_device *device, void *stream, tl_error *error);

    /* Blocks until the staging buffer's last batch has finished, or has failed and stopped. */
    tl_status (*wait)(device_buffer *staging, tl_error *error);

    /* Optional: marks the work that is now on a caller's stream. `fence` is NULL if there is none. Never blocks. */
    tl_status (*fence_create)(tl_device *device, void *stream, device_fence **fence, tl_error *error);
    tl_status (*fence_poll)(tl_device *device, device_fence *fence, tl_error *error); /* TL_PENDING until it passes */
    void (*fence_destroy)(tl_device *device, device_fence *fence);

    /* Optional: make the device current on this thread for another vendor library's call, and undo that. The device
     * may have closed by then, if the call was stuck. */
    tl_status (*enter)(tl_device *device, context_guard *guard, tl_error *error);
    void (*leave)(context_guard *guard);

    /* Comes with those: copies a little of an `on_device` staging buffer to any host memory, and blocks. */
    tl_status (*buffer_read)(device_buffer *staging, size_t at, size_t size, void *out, tl_error *error);
};

extern const device_ops cpu_ops, cuda_ops, hip_ops, vulkan_ops;

/* The GPU interfaces, best first, and then NULL. */
extern const device_ops *const device_apis[];

void device_init(tl_device *device, const device_identity *identity);

/* What `name` selects, in any form that tl_device_find takes; identity->ops->open opens it. */
tl_status device_select(const char *name, device_identity *identity, tl_error *error);
