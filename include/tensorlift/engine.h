/* The engine: one pool of workers and staging buffers that every transfer shares. */
#ifndef TENSORLIFT_ENGINE_H
#define TENSORLIFT_ENGINE_H

#include <tensorlift/base.h>

/* How files are read and written. Any choice but the first two is met, or the transfer fails. */
typedef enum tl_io {
    TL_IO_DEFAULT = 0,  /* the next wider setting: the engine's, then TENSORLIFT_IO, then auto */
    TL_IO_AUTO = 1,     /* chosen for each request, with the reason recorded */
    TL_IO_BUFFERED = 2, /* through the page cache */
    TL_IO_DIRECT = 3,   /* around the page cache */
    TL_IO_GDS = 4,      /* true GPUDirect Storage */
    TL_IO_CUFILE = 5,   /* the cuFile library, in whatever mode it has */
} tl_io;

/* Reads "auto", "buffered", "direct", "gds" or "cufile". */
TL_API tl_status tl_io_parse(const char *text, tl_io *io, tl_error *error);

/* How keen TL_IO_AUTO is on GPUDirect Storage. It never takes cuFile's compatibility mode. */
typedef enum tl_gds {
    TL_GDS_DEFAULT = 0, /* TENSORLIFT_GDS, then auto */
    TL_GDS_AUTO = 1,    /* in place of direct reads */
    TL_GDS_PREFER = 2,  /* for everything that it can move; otherwise the reason is recorded */
    TL_GDS_OFF = 3,
} tl_gds;

/* A field left zero is taken from the variable of the same name (TENSORLIFT_CHUNK_SIZE), then from the default.
 * docs/settings.md gives the defaults. Strings are copied. */
typedef struct tl_engine_options {
    size_t size;
    tl_io io;
    tl_gds gds;
    uint32_t threads;    /* most workers that use a CPU core at once */
    uint32_t requests;   /* requests in flight on each mount or host; by default it follows the measured throughput */
    uint64_t chunk_size; /* bytes in one staging buffer */
    uint64_t staging;    /* bytes in all staging buffers */
    uint64_t gds_min_file_size; /* TL_IO_AUTO keeps smaller files off GPUDirect Storage */
    uint64_t read_ahead;        /* bytes that a reader may fetch before they are asked for */
    double timeout;             /* seconds of silence from remote storage that end a transfer */
    const char *cache;   /* a folder for local copies; NULL keeps only hf:// files, in the hub's cache; "" none */
    uint64_t cache_size; /* bytes that the folder may hold */
    const char *trace;   /* a file that receives a timeline of reads and copies, for Perfetto */
} tl_engine_options;

/* Sets the field that `variable` ("TENSORLIFT_CHUNK_SIZE") stands for, as that variable would. A path is not copied. */
TL_API tl_status tl_setting_parse(const char *variable, const char *text, tl_engine_options *options, tl_error *error);

/* Makes an engine. It starts threads and allocates buffers only as transfers need them, and touches no GPU.
 * In a forked child every call on the parent's engine fails with TL_ERROR_FORKED; make a new one there. */
TL_API tl_status tl_engine_create(const tl_engine_options *options, tl_engine **engine, tl_error *error);

/* Stops the workers and closes the devices. Destroy its transfers, checkpoints and writers, and free its device
 * memory, first. It does not wait for a worker that is stuck on dead storage. Accepts NULL. */
TL_API void tl_engine_destroy(tl_engine *engine);

/* For a program that exits without destroying the engine. It stops loading GPU kernels, and waits up to 10 seconds for
 * any that are being compiled, since the driver's exit handler would unload its compiler under them. */
TL_API void tl_engine_prepare_exit(tl_engine *engine);

/* Whether a path is known to stay on local disks, through any links. It never waits for a network mount. The file need
 * not exist. Only Linux can tell. */
TL_API bool tl_path_is_local(tl_engine *engine, const char *path);

/* Bytes that went one way for one reason. */
typedef struct tl_path {
    const char *io;     /* "buffered", "zero-copy", "direct", "gds", "cufile", "http", "cache" or "memory" */
    const char *reason; /* "already in the page cache" */
    bool written;       /* the bytes went to storage, not from it */
    uint64_t bytes;     /* as stored, without the padding that a request needed */
    uint64_t requests;
    double seconds; /* during which a request was under way on this path */
} tl_path;

typedef struct tl_stats {
    uint64_t transfers;
    uint64_t bytes;         /* stored bytes that have reached their destination */
    uint64_t bytes_queued;  /* stored bytes that were asked for, the finished ones included */
    uint64_t staging_bytes; /* the most that the engine has held in staging buffers */
    double seconds;         /* during which a batch was unfinished */
    const tl_path *const *paths;
    size_t path_count;
    const char *const *warnings; /* what made it slower than it should be, such as a refused pinning */
    size_t warning_count;
} tl_stats;

/* A snapshot of everything that the engine has moved. Release it with tl_free. */
TL_API tl_status tl_engine_stats(tl_engine *engine, tl_stats **stats, tl_error *error);

#endif
