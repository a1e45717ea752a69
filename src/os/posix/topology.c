#include "os/topology.h"

#include <glob.h>
#include <unistd.h>

#include "base/text.h"
#include "os/system.h"

os_topology os_topology_now(void) {
    const long processors = sysconf(_SC_NPROCESSORS_ONLN);
    os_topology topology = {.processors = processors > 0 ? (unsigned)processors : 0};
    glob_t nodes;
    if (glob("/sys/devices/system/node/node[0-9]*", GLOB_NOSORT, NULL, &nodes) == 0) {
        topology.numa_nodes = (unsigned)nodes.gl_pathc;
        globfree(&nodes);
    }
    return topology;
}

/* The files read "16" and "32.0 GT/s PCIe", or "Unknown". */
static double pci_number(const char *address, const char *name) {
    char path[128], text[32];
    text_print(path, sizeof path, "/sys/bus/pci/devices/%s/%s", address, name);
    double number;
    return os_read_text(path, text, sizeof text) && text_read_decimal(text, &number) ? number : 0;
}

static unsigned pci_lanes(const char *address, const char *name) {
    const double lanes = pci_number(address, name);
    return lanes <= 32 ? (unsigned)lanes : 0; /* virtual machines say 63 or 255 */
}

os_pci_link os_pci_link_now(const char *address) {
    return (os_pci_link){
        .lanes = pci_lanes(address, "current_link_width"),
        .most_lanes = pci_lanes(address, "max_link_width"),
        .speed = pci_number(address, "current_link_speed"),
        .most_speed = pci_number(address, "max_link_speed"),
    };
}
