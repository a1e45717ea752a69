#include "doctor/verdict.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/text.h"

finding finding_of(const char *topic, const char *fix, const char *format, ...) {
    finding out = {0};
    char text[sizeof out.text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_print(out.topic, sizeof out.topic, "%s", topic);
    tl_text_escape(out.text, sizeof out.text, text, strlen(text));
    tl_text_escape(out.fix, sizeof out.fix, fix, strlen(fix));
    return out;
}

void findings_push(finding_list *self, finding item) {
    if (self->count < COUNT_OF(self->items)) self->items[self->count++] = item;
}

static short_text rate_text(double bytes_per_second) {
    short_text out;
    text_print(out.text, sizeof out.text, "%s/s", tl_size_format((uint64_t)bytes_per_second).text);
    return out;
}

short_text time_text(double seconds) {
    const long tenths = lround(seconds * 10); /* by hand, since printf's decimal point follows the host's locale */
    short_text out;
    if (seconds < 1)
        text_print(out.text, sizeof out.text, "%.0f ms", ceil(seconds * 1000));
    else
        text_print(out.text, sizeof out.text, "%ld.%ld s", tenths / 10, tenths % 10);
    return out;
}

/* Whether the slot gives the card fewer or slower lanes than it supports. */
static bool pcie_is_degraded(const os_pci_link *link) {
    return (link->lanes && link->lanes < link->max_lanes) || (link->speed > 0 && link->speed < link->max_speed);
}

static double stored_bytes(const source_facts *source) {
    return (double)source->bytes * (1 - source->saving);
}

static void describe_mount(const source_facts *source, finding_list *out) {
    static const char *const kinds[] = {
        [OS_MOUNT_DISK] = "a local disk",
        [OS_MOUNT_RAM] = "RAM",
        [OS_MOUNT_NETWORK] = "a network or FUSE volume",
        [OS_MOUNT_BUCKET] = "an object store mounted as a file system",
    };
    const os_mount *mount = &source->mount;
    if (source->mounted)
        ADD_FINDING(out, "file system", "", "%s%s%s: %s", mount->type, *mount->point ? " on " : "", mount->point,
                    kinds[mount->kind]);
    else
        ADD_FINDING(out, "file system", "", "none: the source is a URL");
}

static void describe_source(const source_facts *source, finding_list *out) {
    ADD_FINDING(out, "model", "", "%s in %zu tensor%s and %zu file%s; reading the headers took %s",
                tl_size_format(source->bytes).text, source->tensors, source->tensors == 1 ? "" : "s", source->files,
                source->files == 1 ? "" : "s", time_text(source->header_seconds).text);
    if (source->saving > 0)
        ADD_FINDING(out, "compression", "", "it is stored in %s", tl_size_format((uint64_t)stored_bytes(source)).text);
    describe_mount(source, out);
    if (source->cached >= 0)
        ADD_FINDING(out, "page cache", "", "holds %.0f%% of the model%s", 100 * source->cached,
                    source->direct ? ", but --io bypasses it" : "");
    else
        ADD_FINDING(out, "page cache", "", "the system does not report it, so the model counts as not cached");
    if (source->remote && source->has_cache)
        ADD_FINDING(out, "local cache", "", "is set, but was not checked: the figures here are for a first load");
    if (source->rate > 0) ADD_FINDING(out, "storage", "", "reads at %s", rate_text(source->rate).text);
}

static void describe_pci(const device_facts *device, finding_list *out) {
    const os_pci_link *link = &device->pci;
    if (device->kind != TL_DEVICE_DISCRETE)
        ADD_FINDING(out, "PCIe", "", "not used: the device uses system RAM");
    else if (!link->lanes)
        ADD_FINDING(out, "PCIe", "", "the system does not report the lane count");
    else
        ADD_FINDING(out, "PCIe", pcie_is_degraded(link) ? "The slot is narrower or slower than the card." : "",
                    "x%u at %g GT/s; the card supports x%u at %g GT/s", link->lanes, link->speed, link->max_lanes,
                    link->max_speed);
}

static void describe_device(const device_facts *device, finding_list *out) {
    ADD_FINDING(out, "device", "", "%s is %s, with %s; opening it took %s", device->label, device->name,
                tl_size_format(device->memory).text, time_text(device->start_seconds).text);
    ADD_FINDING(out, "link", device->warning, "copies from RAM to %s reach %s", device->label,
                rate_text(device->rate).text);
    describe_pci(device, out);
    if (device->sample.all.bytes > 0)
        ADD_FINDING(out, "sample", "", "a test load of %s from %s took %s",
                    tl_size_format((uint64_t)device->sample.all.bytes).text,
                    device->sample.of_model ? "the page cache" : "RAM", time_text(device->sample.all.seconds).text);
}

static bool goes_zero_copy(const facts *known) {
    return known->device.sample.zero_copy > 0.5;
}

static const char *why_staged(const facts *known) {
    const load_sample *sample = &known->device.sample;
    if (sample->why_staged[0]) return sample->why_staged;
    if (!text_starts_with(known->device.label, "cuda")) return "zero-copy needs CUDA";
    if (known->source.remote) return "only local files are mapped";
    if (known->source.buffered) return "--io buffered turns zero-copy off";
    return "the engine did not try zero-copy, which is for large loads on Linux";
}

static void describe_cached_load(const facts *known, finding_list *out) {
    const load_sample *sample = &known->device.sample;
    if (known->device.kind != TL_DEVICE_DISCRETE || sample->all.bytes == 0 || known->source.direct) return;
    if (!sample->of_model)
        ADD_FINDING(out, "cached load", "",
                    "whether it goes zero-copy is not known until the model is in the page cache");
    else if (goes_zero_copy(known))
        ADD_FINDING(out, "cached load", "",
                    "goes zero-copy (%.0f%% of the test load), since the CPU cores copy more slowly than DMA reads the "
                    "page cache",
                    100 * sample->zero_copy);
    else
        ADD_FINDING(out, "cached load", "", "goes through staging buffers: %s", why_staged(known));
}

static void describe_machine(const machine_facts *machine, int device_node, finding_list *out) {
    const unsigned nodes = machine->topology.numa_nodes;
    if (nodes <= 1)
        ADD_FINDING(out, "NUMA", "", "one node");
    else if (device_node < 0)
        ADD_FINDING(out, "NUMA", "", "%u nodes, and the device is not tied to one", nodes);
    else
        ADD_FINDING(out, "NUMA", "", "%u nodes; the device is on node %d", nodes, device_node);

    ADD_FINDING(out, "processors", "", "this process may use %u of the machine's %u", machine->cores,
                machine->topology.cores);
    ADD_FINDING(out, "memory", "", "%s of RAM available of %s, %s", tl_size_format(machine->ram.available).text,
                tl_size_format(machine->ram.total).text,
                machine->ram.limited ? "the container's limit" : "with no container limit");
}

void describe_facts(const facts *known, finding_list *out) {
    if (known->source.opened) describe_source(&known->source, out);
    if (known->device.failure.code == TL_OK)
        describe_device(&known->device, out);
    else
        ADD_FINDING(out, "device", "", "%s", known->device.failure.message);
    describe_cached_load(known, out);
    describe_machine(&known->machine, known->device.numa_node, out);
}

/* Storage is measured with direct reads. A load from a cold disk fills the page cache too, and reaches 75%
 * to 100% of that rate. */
static const double BUFFERED_EFFICIENCY = 0.85;

/* A load that reaches this fraction of the PCIe bandwidth counts as bound by PCIe. */
static const double PCIE_BOUND_FRACTION = 0.7;

/* Where a load's time goes, in seconds. */
typedef struct times {
    double headers;
    double cached; /* moving what is in the page cache */
    double cold;   /* moving the rest */
    bool storage_limits;
} times;

/* The time for `bytes`, where the first ones were timed and the rest follow at `rate`. */
static double seconds_for(double bytes, timed_bytes first, double rate) {
    if (bytes <= 0) return 0;
    return bytes <= first.bytes ? first.seconds * bytes / first.bytes : first.seconds + (bytes - first.bytes) / rate;
}

static double copy_rate(const device_facts *device) {
    return device->sample.rate > 0 ? device->sample.rate : device->rate;
}

static bool ram_can_cache(const facts *known) {
    const uint64_t tensors = known->device.kind == TL_DEVICE_DISCRETE ? 0 : known->source.bytes; /* in RAM too */
    return stored_bytes(&known->source) + (double)tensors <= (double)known->machine.ram.available;
}

static times times_for(const facts *known) {
    const source_facts *source = &known->source;
    const double cached = (double)source->bytes * cached_fraction(source), cold = (double)source->bytes - cached;
    const bool buffered = !source->remote && !source->direct && ram_can_cache(known);

    const double reading =
        seconds_for(cold * (1 - source->saving), source->warm_up, source->rate) / (buffered ? BUFFERED_EFFICIENCY : 1);
    const double copying = cold / copy_rate(&known->device);
    return (times){
        .headers = source->header_seconds,
        .cached = seconds_for(cached, known->device.sample.all, copy_rate(&known->device)),
        .cold = fmax(reading, copying), /* they overlap */
        .storage_limits = reading >= copying,
    };
}

static const char *storage_fix(const facts *known) {
    if (known->source.remote && known->source.has_cache)
        return "Your local cache will serve every load after the first. `tensorlift cache add` fills it in advance.";
    if (known->source.remote && known->source.mounted && text_starts_with(known->source.mount.type, "fuse"))
        return "Keep a local copy with --cache DIR or TENSORLIFT_CACHE. If the network is faster than this, raise the "
               "mount's max_background: by default FUSE allows 12 reads at a time.";
    if (known->source.remote)
        return "Keep a local copy with --cache DIR or TENSORLIFT_CACHE, so that only the first load crosses the "
               "network.";
    if (known->source.direct) return "Leave --io at auto, so that later loads come from the page cache.";
    if (ram_can_cache(known))
        return "After one load, later ones come from the page cache. Only a faster disk helps the first.";
    if (known->machine.ram.limited)
        return "The container's memory limit leaves no room to cache the model. Raise it, or use a faster disk.";
    return "RAM has no room to cache the model, so each load reads the disk. Use a faster one, or a smaller variant.";
}

static finding storage_bottleneck(const facts *known) {
    const source_facts *source = &known->source;
    if (source->remote)
        return finding_of("network", storage_fix(known),
                          "the network is the bottleneck: the model is remote, and downloads at %s",
                          rate_text(source->rate).text);
    return finding_of("storage", storage_fix(known),
                      "the disk is the bottleneck: %.0f%% of the model must be read from it, at %s",
                      100 - 100 * cached_fraction(source), rate_text(source->rate).text);
}

static const char *cpu_fix(const machine_facts *machine) {
    if (machine->cores < machine->topology.cores)
        return "Let this process use more CPU cores: raise the container's CPU limit, or its affinity.";
    return "Only more CPU cores, or less other work on them, would make it faster.";
}

/* What may help before more cores do, or "". */
static const char *zero_copy_fix(const facts *known) {
    if (known->source.buffered && !known->source.remote && text_starts_with(known->device.label, "cuda"))
        return "Leave --io at auto, which may use zero-copy. ";
    if (!goes_zero_copy(known)) return "";
    return known->source.mount.large_folios
               ? "Zero-copy is slow from small pages: if another program cached the model, drop it from the page cache "
                 "and load it again. "
               : "Zero-copy is slow from small pages: keep the model on XFS, or on ext4 with Linux 6.16 or later. ";
}

static finding cpu_bottleneck(const facts *known) {
    const machine_facts *machine = &known->machine;
    const char *first = zero_copy_fix(known);
    char fix[sizeof((finding *)NULL)->fix];
    text_print(fix, sizeof fix, "%s%s", first, *first ? "Otherwise, allow more CPU cores." : cpu_fix(machine));
    return finding_of(
        "processors", fix,
        "the CPU is the bottleneck: with %u core%s a cached load runs at %s%s, though the device can take %s",
        machine->cores, machine->cores == 1 ? "" : "s", rate_text(copy_rate(&known->device)).text,
        goes_zero_copy(known) ? " by zero-copy" : "", rate_text(known->device.rate).text);
}

static finding pcie_bottleneck(const facts *known) {
    const device_facts *device = &known->device;
    const char *fix = "None is needed: the load is as fast as this hardware allows.";
    if (!known->has_source)
        fix = "Name a model, as in `tensorlift doctor SOURCE`, to check its storage and load time too.";
    if (pcie_is_degraded(&device->pci)) fix = "Move the card to a slot that gives it all its lanes, at full speed.";
    if (device->warning[0]) fix = device->warning;
    const char *cause = !known->has_source                   ? "no model was given, so only the machine was checked"
                        : device->kind == TL_DEVICE_DISCRETE ? "PCIe is the bottleneck"
                                                             : "memory bandwidth is the bottleneck";
    return finding_of("link", fix, "%s: copies to %s reach at most %s", cause, device->label,
                      rate_text(device->rate).text);
}

/* Whether something keeps the load from finishing, or from being timed. */
static bool find_blocker(const facts *known, finding *out) {
    const source_facts *source = &known->source;
    const device_facts *device = &known->device;
    const uint64_t capacity = device->kind == TL_DEVICE_DISCRETE ? device->memory : known->machine.ram.total;
    if (source->failure.code != TL_OK)
        *out =
            finding_of(source->remote ? "network" : "storage",
                       "Check the server or the mount behind it, or load a local copy.", "%s", source->failure.message);
    else if (device->failure.code == TL_ERROR_TIMEOUT && device->label[0] && device->kind == TL_DEVICE_CPU)
        *out = finding_of("processors", cpu_fix(&known->machine), "the CPU is too busy even to time a copy in RAM");
    else if (device->failure.code != TL_OK)
        *out = finding_of("driver", "Repair the driver, or choose another device, such as --device cpu.", "%s",
                          device->failure.message);
    else if (source->bytes > capacity && !known->may_stream)
        *out = finding_of("memory",
                          "Use a smaller variant or --dtype, several devices with --place, or tensorlift.stream().",
                          "the model does not fit: it needs %s, and %s has %s", tl_size_format(source->bytes).text,
                          device->label, tl_size_format(capacity).text);
    else if (source->bytes && source->rate == 0 && cached_fraction(source) < 1)
        *out = finding_of("storage", "`tensorlift bench SOURCE` times it through the page cache.",
                          "the storage refuses direct reads, so it cannot be timed without filling the page cache");
    else
        return false;
    return true;
}

static finding bottleneck_for(const facts *known, times spent) {
    if (spent.headers > spent.cached + spent.cold)
        return finding_of("headers", "Fewer files, fewer tensors or lower-latency storage would open faster.",
                          "opening the files is the bottleneck: it takes %s, longer than loading the tensors",
                          time_text(spent.headers).text);
    if (spent.storage_limits && spent.cold > spent.cached) return storage_bottleneck(known);
    const bool cpu_bound = copy_rate(&known->device) < PCIE_BOUND_FRACTION * known->device.rate;
    return cpu_bound && !known->device.warning[0] ? cpu_bottleneck(known) : pcie_bottleneck(known);
}

verdict verdict_for(const facts *known) {
    finding blocker;
    if (find_blocker(known, &blocker)) return (verdict){blocker, -1};
    if (!known->has_source) return (verdict){pcie_bottleneck(known), -1};
    const times spent = times_for(known);
    return (verdict){bottleneck_for(known, spent), spent.headers + spent.cached + spent.cold};
}

const volume_facts *volume_of(const comfyui_facts *comfyui, const model_facts *model) {
    for (size_t i = 0; i < comfyui->volume_count; i++)
        if (comfyui->volumes[i].device == model->file.device) return &comfyui->volumes[i];
    return NULL;
}

/* ComfyUI's maximum_vram_for_weights, and the node pack's limit on the CPU. */
static double room_for_weights(const facts *known) {
    if (known->device.kind == TL_DEVICE_CPU) return 0.8 * (double)known->machine.ram.total;
    return fmax(0, 0.88 * (double)known->device.memory - 0.8 * (double)GIB - 400 * (double)MIB);
}

/* tests/support/streaming_rule.inc holds this and the node pack's should_stream together. */
static const char *placement_for(const facts *known, const model_facts *model) {
    const double size = (double)model->bytes, ram = (double)known->machine.ram.total;
    const bool on_cpu = known->device.kind == TL_DEVICE_CPU;
    if (size <= room_for_weights(known)) return "fits";
    return on_cpu || model->format == MODEL_GGUF || size > ram / 3 ? "streams" : "offloads";
}

model_estimate estimate_for(const facts *known, const comfyui_facts *comfyui, const model_facts *model) {
    if (model->unreadable) return (model_estimate){"unreadable", -1, -1};
    if (known->device.failure.code != TL_OK) return (model_estimate){"unknown", -1, -1};
    model_estimate out = {placement_for(known, model), -1, -1};
    const double stored = model->bytes > model->file.size ? (double)model->file.size / (double)model->bytes : 1;
    const volume_facts *volume = volume_of(comfyui, model);
    const double copy = copy_rate(&known->device), read = volume ? fmin(volume->source.rate / stored, copy) : 0;
    if (volume && read > 0) {
        facts cold = *known;
        cold.source = volume->source;
        cold.source.bytes = model->bytes;
        cold.source.saving = 1 - stored;
        cold.source.cached = 0;
        const times spent = times_for(&cold);
        out.load_seconds = spent.headers + spent.cold;
    }

    /* What does not stay on the device moves at each step. A cycle that overflows the page cache misses it always. */
    const bool on_cpu = known->device.kind == TL_DEVICE_CPU;
    const double available = (double)known->machine.ram.available;
    const double moved = (double)model->bytes - (on_cpu ? available / 2 : room_for_weights(known));
    if (!strcmp(out.placement, "fits"))
        out.step_seconds = 0;
    else if (!strcmp(out.placement, "offloads") || (!on_cpu && moved * stored <= available))
        out.step_seconds = copy > 0 ? moved / copy : -1;
    else if (read > 0)
        out.step_seconds = moved / read;
    return out;
}
