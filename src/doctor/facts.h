/* What the doctor measures. Child processes return these, so they hold no pointers. Rates are in bytes per second,
 * and 0 where they were not measured. */
#pragma once

#include <tensorlift/device.h>

#include "checkpoint/checkpoint.h"
#include "os/file.h"
#include "os/system.h"

typedef struct finding {
    char topic[32], text[1024], fix[512];
} finding;

typedef struct finding_list {
    finding items[48];
    size_t count;
} finding_list;

typedef struct source_facts {
    tl_error failure; /* why the facts are incomplete; its code is TL_OK if they are not */
    bool opened;
    bool remote;
    uint64_t bytes;
    double saving; /* the share of them that compression keeps off the storage */
    size_t tensors, files;
    double header_seconds;
    bool mounted; /* not a URL */
    os_mount mount;
    bool direct;    /* the settings bypass the page cache */
    bool buffered;  /* they insist on reading through it */
    bool has_cache; /* they name a local cache, which the doctor leaves alone */
    double cached;  /* negative if that is unknown */

    /* In stored bytes. A virtual disk may start with a burst, and a network slowly. */
    timed_bytes warm_up;
    double rate; /* afterwards; 0 if the storage refuses direct reads, as others would fill the page cache */
} source_facts;

/* The fraction that a load would take from the page cache. */
static inline double cached_fraction(const source_facts *source) {
    return source->direct || source->cached < 0 ? 0 : source->cached;
}

typedef enum model_format { MODEL_STOCK, MODEL_GGUF } model_format;

typedef struct model_facts {
    char path[1024], kind[24];
    size_t name_start; /* in `path` */
    os_stat file;
    uint64_t bytes;      /* when loaded: the file's size, or that of a .tlpack's original */
    model_format format; /* the first is what ComfyUI's stock loaders take */
    bool unreadable;     /* known only of those that were opened to time their volume */
} model_facts;

/* A file system that holds models, timed on its largest. */
typedef struct volume_facts {
    uint64_t device;
    char path[1024];
    source_facts source;
} volume_facts;

typedef struct comfyui_facts {
    bool found; /* the source is a ComfyUI folder */
    model_facts models[512];
    size_t count, omitted;
    volume_facts volumes[4];
    size_t volume_count;
    finding_list problems;
} comfyui_facts;

/* For a ComfyUI folder, `source` describes the model of the first volume. */
typedef struct storage_facts {
    source_facts source;
    comfyui_facts comfyui;
} storage_facts;

/* A real load of bytes that are already in RAM. */
typedef struct load_sample {
    timed_bytes all;      /* with the set-up, which a load pays once */
    double rate;          /* without it */
    bool of_model;        /* they were the model's own, from the page cache */
    double zero_copy;     /* the share that no CPU core copied */
    char why_staged[128]; /* the engine's reason, or "" */
} load_sample;

typedef struct device_facts {
    tl_error failure;
    char label[24], name[256];
    tl_device_kind kind;
    uint64_t memory;
    int numa_node; /* or -1 */
    os_pci_link pci;
    double start_seconds;
    double rate;       /* PCIe bandwidth, or memory bandwidth */
    char warning[256]; /* the engine's first warning, such as a refused pinning; or "" */
    load_sample sample;
} device_facts;

typedef struct gds_facts {
    bool requested; /* by the settings */
    bool possible;  /* on this system and file system, given an NVIDIA GPU and the right set-up */
    finding_list conditions;
} gds_facts;

typedef struct machine_facts {
    unsigned cores; /* that this process can keep busy */
    os_topology topology;
    os_ram ram;
} machine_facts;

typedef struct facts {
    bool has_source;
    bool may_stream; /* so the source need not fit */
    source_facts source;
    device_facts device;
    machine_facts machine;
} facts;
