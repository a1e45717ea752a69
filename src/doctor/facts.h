/* What the doctor measures. Child processes hand these back, so they hold no pointers. Rates are in bytes a second,
 * and 0 where they were not measured. */
#ifndef TL_DOCTOR_FACTS_H
#define TL_DOCTOR_FACTS_H

#include <tensorlift/device.h>

#include "checkpoint/measure.h"
#include "os/file.h"
#include "os/system.h"
#include "os/topology.h"

typedef struct source_facts {
    tl_error failure; /* why the facts end where they do; its code is TL_OK if they are whole */
    bool opened;
    bool remote;
    uint64_t bytes;
    size_t tensors, files;
    double header_seconds;
    bool mounted; /* not an address */
    os_mount mount;
    bool past_cache; /* the settings send reads around the page cache */
    bool has_cache;  /* they name a local cache, which the doctor leaves alone */
    double cached;   /* negative if that is unknown */

    /* A virtual disk may start with a burst, and a network slowly. */
    timed_bytes first_reads;
    double rate; /* after those; 0 if the storage refuses direct reads, since others would fill the page cache */
} source_facts;

/* Of the bytes that a load would find in the page cache. */
static inline double cached_share(const source_facts *source) {
    return source->past_cache || source->cached < 0 ? 0 : source->cached;
}

/* A real load of bytes that are at hand. */
typedef struct load_sample {
    timed_bytes all; /* with the set-up, which a load pays once */
    double rate;     /* without it */
    bool of_model;   /* they were the model's own, from the page cache */
} load_sample;

typedef struct device_facts {
    tl_error failure;
    char label[24], name[256];
    tl_device_kind kind;
    uint64_t memory;
    int numa_node; /* or -1 */
    os_pci_link pci;
    double start_seconds;
    double rate;      /* of the link */
    char slower[256]; /* the engine's first warning, such as a refused pinning; or "" */
    load_sample sample;
} device_facts;

typedef struct machine_facts {
    unsigned processors; /* that this process can keep busy */
    os_topology topology;
    os_ram ram;
} machine_facts;

typedef struct facts {
    bool has_source;
    source_facts source;
    device_facts device;
    machine_facts machine;
} facts;

#endif
