/* Devices, and memory on them. */
#ifndef TENSORLIFT_DEVICE_H
#define TENSORLIFT_DEVICE_H

#include <tensorlift/base.h>

typedef enum tl_device_kind {
    TL_DEVICE_CPU = 0,
    TL_DEVICE_DISCRETE = 1,
    TL_DEVICE_INTEGRATED = 2, /* shares the host's RAM */
    TL_DEVICE_SOFTWARE = 3,   /* a GPU interface that runs on the CPU */
} tl_device_kind;

/* One physical device. */
typedef struct tl_device_info {
    const char *id;        /* stays the same whichever devices are visible, and in whatever order */
    const char *name;      /* "NVIDIA H100 80GB HBM3" */
    const char *pci;       /* "0000:3b:00.0", or "" */
    const char *const *as; /* its index under each API that shows it, best first: "cuda:0", "vulkan:1" */
    size_t as_count;
    uint64_t memory;
    tl_device_kind kind;
} tl_device_info;

typedef struct tl_device_list {
    const tl_device_info *const *devices;
    size_t count;
    const char *const *warnings; /* drivers that are installed but do not work */
    size_t warning_count;
} tl_device_list;

/* Lists each visible GPU once, best first, and creates no context. It asks the drivers from child processes, so one
 * that hangs or crashes is only a warning, and the caller can still fork. Release the list with tl_free. */
TL_API tl_status tl_devices(tl_device_list **list, tl_error *error);

/* Finds the device that `name` selects, without opening it. `name` is "auto" (or NULL), "cpu", "cuda[:N]", "hip[:N]",
 * "vulkan[:N]", a stable ID or UUID or a prefix of one, a PCI address, or a part of the device's name. as[0] is what
 * tl_device_open would use. A name with an API in it loads only that API's driver; for any other name the drivers
 * are asked as by tl_devices. Release `info` with tl_free. */
TL_API tl_status tl_device_find(const char *name, tl_device_info **info, tl_error *error);

/* Opens the device that `name` selects, and initialises no other. The engine owns it, and gives the same handle
 * each time. */
TL_API tl_status tl_device_open(tl_engine *engine, const char *name, tl_device **device, tl_error *error);

/* Valid as long as the engine. as[0] is the API in use. */
TL_API const tl_device_info *tl_device_describe(const tl_device *device);

/* A place in a device's memory. */
typedef struct tl_memory {
    tl_device *device;
    void *base;      /* an address on the CPU, CUDA and HIP; on Vulkan a handle from tl_memory_allocate or vulkan.h */
    uint64_t offset; /* bytes after `base` */
    void *stream;    /* CUDA and HIP: the memory is left alone until the work that was on this stream when a batch
                        was added has finished. NULL is the default stream. */
} tl_memory;

/* For callers with no allocator of their own. The contents start undefined. */
TL_API tl_status tl_memory_allocate(tl_device *device, uint64_t bytes, tl_memory *memory, tl_error *error);

/* Releases what tl_memory_allocate gave, once no transfer uses it. Accepts a zeroed struct. */
TL_API void tl_memory_free(tl_memory memory);

/* Copy between ordinary host memory and a device, through the staging buffers. They block until it is done. */
TL_API tl_status tl_memory_write(tl_memory memory, const void *host, uint64_t bytes, tl_error *error);
TL_API tl_status tl_memory_read(tl_memory memory, void *host, uint64_t bytes, tl_error *error);

typedef struct tl_copy {
    const void *host; /* any readable memory, a file's mapping included */
    tl_memory memory;
    uint64_t bytes;
} tl_copy;

/* Adds a batch of copies from the host to a transfer. Only the bytes named are read, and they must stay readable and
 * unchanged until the batch has ended. The array itself is not kept. On Linux, a copy from a local file's mapping
 * that the process has not written to is read from that file, which is faster and leaves its pages unmapped. */
TL_API tl_status tl_upload(tl_transfer *transfer, const tl_copy *copies, size_t count, tl_error *error);

/* The XXH3-64 of `bytes` bytes, as read back from the device. Blocks. `interrupt` may be NULL. */
TL_API tl_status tl_memory_digest(tl_memory memory, uint64_t bytes, const tl_interrupt *interrupt, uint64_t *digest,
                                  tl_error *error);

#endif
