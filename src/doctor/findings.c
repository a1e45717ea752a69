#include "doctor/findings.h"

#include "doctor/verdict.h"

static void describe_mount(const source_facts *source, notes *out) {
    static const char *const kinds[] = {
        [OS_MOUNT_DISK] = "a local disk",
        [OS_MOUNT_RAM] = "RAM",
        [OS_MOUNT_NETWORK] = "a network or FUSE volume",
        [OS_MOUNT_BUCKET] = "an object store shown as files",
    };
    const os_mount *mount = &source->mount;
    if (source->mounted)
        notes_add(out, "file system", "", "%s%s%s: %s", mount->type, *mount->point ? " on " : "", mount->point,
                  kinds[mount->kind]);
    else
        notes_add(out, "file system", "", "none: the source is an address");
}

static void describe_source(const source_facts *source, notes *out) {
    notes_add(out, "model", "", "%s in %zu tensor%s and %zu file%s; the headers took %s",
              tl_size_format(source->bytes).text, source->tensors, source->tensors == 1 ? "" : "s", source->files,
              source->files == 1 ? "" : "s", time_figure(source->header_seconds).text);
    describe_mount(source, out);
    if (source->cached >= 0)
        notes_add(out, "page cache", "", "holds %.0f%% of the model%s", 100 * source->cached,
                  source->past_cache ? ", but the settings read around it" : "");
    else
        notes_add(out, "page cache", "", "the system does not tell, so the model counts as not cached");
    if (source->remote && source->has_cache)
        notes_add(out, "local cache", "", "is set, and not examined: the figures here are for a first load");
    if (source->rate > 0) notes_add(out, "storage", "", "reads at %s", rate_figure(source->rate).text);
}

static void describe_pci(const device_facts *device, notes *out) {
    const os_pci_link *link = &device->pci;
    if (device->kind != TL_DEVICE_DISCRETE)
        notes_add(out, "PCIe", "", "not used: the device works in the host's memory");
    else if (!link->lanes)
        notes_add(out, "PCIe", "", "the system does not tell the link's width");
    else
        notes_add(out, "PCIe", pci_link_is_held_back(link) ? "Its slot gives the card less than it could use." : "",
                  "x%u at %g GT/s; the card can do x%u at %g GT/s", link->lanes, link->speed, link->most_lanes,
                  link->most_speed);
}

static void describe_device(const device_facts *device, notes *out) {
    notes_add(out, "device", "", "%s is %s, with %s; it starts in %s", device->label, device->name,
              tl_size_format(device->memory).text, time_figure(device->start_seconds).text);
    notes_add(out, "link", device->slower, "bare copies reach %s", rate_figure(device->rate).text);
    describe_pci(device, out);
    if (device->sample.all.bytes > 0)
        notes_add(out, "sample", "", "%s loaded from %s in %s", tl_size_format((uint64_t)device->sample.all.bytes).text,
                  device->sample.of_model ? "the page cache" : "host memory",
                  time_figure(device->sample.all.seconds).text);
}

static void describe_machine(const machine_facts *machine, int device_node, notes *out) {
    const unsigned nodes = machine->topology.numa_nodes;
    if (nodes <= 1)
        notes_add(out, "NUMA", "", "one node");
    else if (device_node < 0)
        notes_add(out, "NUMA", "", "%u nodes, and the device is near none in particular", nodes);
    else
        notes_add(out, "NUMA", "", "%u nodes; the device is on node %d", nodes, device_node);

    notes_add(out, "processors", "", "this process may use %u of the machine's %u", machine->processors,
              machine->topology.processors);
    notes_add(out, "memory", "", "%s available of %s, %s", tl_size_format(machine->ram.available).text,
              tl_size_format(machine->ram.total).text,
              machine->ram.limited ? "the container's limit" : "with no container limit");
}

void describe_facts(const facts *known, notes *out) {
    if (known->source.opened) describe_source(&known->source, out);
    if (known->device.failure.code == TL_OK)
        describe_device(&known->device, out);
    else
        notes_add(out, "device", "", "%s", known->device.failure.message);
    describe_machine(&known->machine, known->device.numa_node, out);
}
