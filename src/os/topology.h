/* How the machine is put together. What the system does not tell stays zero. */
#ifndef TL_OS_TOPOLOGY_H
#define TL_OS_TOPOLOGY_H

typedef struct os_topology {
    unsigned processors; /* the machine's, whatever this process may use */
    unsigned numa_nodes;
} os_topology;

os_topology os_topology_now(void);

typedef struct os_pci_link {
    unsigned lanes, most_lanes; /* in use, and what the device could do */
    double speed, most_speed;   /* GT/s on each lane; an idle GPU lowers it */
} os_pci_link;

os_pci_link os_pci_link_now(const char *address);

#endif
