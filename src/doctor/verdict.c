#include "doctor/verdict.h"

#include <math.h>

#include "base/text.h"

/* Storage is measured with direct reads. A load from a cold disk fills the page cache too, and reaches from three
 * quarters of their rate to all of it. */
static const double BUFFERED_SHARE = 0.85;

/* A load that gets this much of the link has nothing else left to gain from. */
static const double NEAR_THE_LINK = 0.7;

/* Where a load's time goes, in seconds. */
typedef struct times {
    double headers;
    double cached; /* moving what is in the page cache */
    double cold;   /* moving the rest */
    bool storage_limits;
} times;

bool pci_link_is_held_back(const os_pci_link *link) {
    return (link->lanes && link->lanes < link->most_lanes) || (link->speed > 0 && link->speed < link->most_speed);
}

/* The time for `bytes`, where the first ones were timed and the rest follow at `rate`. */
static double seconds_for(double bytes, timed_bytes first, double rate) {
    if (bytes <= 0) return 0;
    return bytes <= first.bytes ? first.seconds * bytes / first.bytes : first.seconds + (bytes - first.bytes) / rate;
}

static double copy_rate(const device_facts *device) {
    return device->sample.rate > 0 ? device->sample.rate : device->rate;
}

static bool ram_can_cache(const facts *known) {
    const uint64_t copies = known->device.kind == TL_DEVICE_DISCRETE ? 1 : 2; /* the tensors may be in RAM too */
    return known->source.bytes <= known->machine.ram.available / copies;
}

static times times_for(const facts *known) {
    const source_facts *source = &known->source;
    const double cached = (double)source->bytes * cached_share(source), cold = (double)source->bytes - cached;
    const bool buffered = !source->remote && !source->past_cache && ram_can_cache(known);

    const double reading = seconds_for(cold, source->first_reads, source->rate) / (buffered ? BUFFERED_SHARE : 1);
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
        return "The local cache that is set holds the model after one load. `tensorlift cache add` fills it ahead.";
    if (known->source.remote && known->source.mounted && text_starts_with(known->source.mount.type, "fuse"))
        return "Keep a local copy with --cache DIR or TENSORLIFT_CACHE. If the link should be faster, raise the "
               "mount's "
               "max_background: by default FUSE passes on 12 reads at a time.";
    if (known->source.remote)
        return "Keep a local copy with --cache DIR or TENSORLIFT_CACHE, so that only the first load crosses the "
               "network.";
    if (known->source.past_cache) return "Leave --io at auto, so that later loads come from the page cache.";
    if (ram_can_cache(known))
        return "The next load comes from the page cache, and is faster. Only a faster disk helps the first one.";
    if (known->machine.ram.limited)
        return "The container's memory limit leaves no room to cache the model. Raise it, or use a faster disk.";
    return "RAM has no room to cache the model, so each load reads the disk. Use a faster one, or a smaller variant.";
}

static void blame_storage(const facts *known, note *out) {
    const source_facts *source = &known->source;
    if (source->remote)
        note_set(out, "network", storage_fix(known), "the model is remote, and arrives at %s",
                 rate_figure(source->rate).text);
    else
        note_set(out, "storage", storage_fix(known), "%.0f%% of the model comes from the disk, which gives %s",
                 100 - 100 * cached_share(source), rate_figure(source->rate).text);
}

static const char *processors_fix(const machine_facts *machine) {
    if (machine->processors < machine->topology.processors)
        return "Let this process use more processors: raise the container's CPU limit, or its affinity.";
    return "Only more processors, or less other work on them, would make it faster.";
}

static void blame_processors(const facts *known, note *out) {
    const machine_facts *machine = &known->machine;
    note_set(out, "processors", processors_fix(machine),
             "with %u of them a load from RAM goes at %s, while bare copies reach %s", machine->processors,
             rate_figure(copy_rate(&known->device)).text, rate_figure(known->device.rate).text);
}

static void blame_link(const facts *known, note *out) {
    const device_facts *device = &known->device;
    const char *fix = "None is needed: this is as fast as the device takes bytes.";
    if (!known->has_source) fix = "Name a model, as in `tensorlift doctor SOURCE`, to have its storage examined too.";
    if (pci_link_is_held_back(&device->pci))
        fix = "Move the card to a slot that gives it all its lanes, at full speed.";
    if (device->slower[0]) fix = device->slower;
    note_set(out, "link", fix, "%s takes bytes at %s at best", device->label, rate_figure(device->rate).text);
}

/* The bottleneck of a load that cannot finish. */
static bool find_obstacle(const facts *known, note *out) {
    const source_facts *source = &known->source;
    const device_facts *device = &known->device;
    const uint64_t room = device->kind == TL_DEVICE_DISCRETE ? device->memory : known->machine.ram.total;
    if (source->failure.code != TL_OK)
        note_set(out, source->remote ? "network" : "storage",
                 "Check the server or the mount behind it, or load a local copy.", "%s", source->failure.message);
    else if (device->failure.code == TL_ERROR_TIMEOUT && device->label[0] && device->kind == TL_DEVICE_CPU)
        note_set(out, "processors", processors_fix(&known->machine), "they are too busy even to time a copy in RAM");
    else if (device->failure.code != TL_OK)
        note_set(out, "driver", "Repair the driver, or choose another device, such as --device cpu.", "%s",
                 device->failure.message);
    else if (source->bytes > room)
        note_set(out, "memory", "Use a smaller variant, a narrower --dtype, or several devices with --place.",
                 "the model needs %s, and %s has %s", tl_size_format(source->bytes).text, device->label,
                 tl_size_format(room).text);
    else
        return false;
    return true;
}

verdict verdict_for(const facts *known) {
    verdict out = {.expected_seconds = -1};
    if (find_obstacle(known, &out.bottleneck)) return out;
    if (!known->has_source) {
        blame_link(known, &out.bottleneck);
        return out;
    }

    if (known->source.bytes && known->source.rate == 0 && cached_share(&known->source) < 1) {
        note_set(&out.bottleneck, "storage", "`tensorlift bench SOURCE` times it through the page cache.",
                 "it refuses direct reads, so it cannot be timed without changing what is cached");
        return out;
    }

    const times spent = times_for(known);
    out.expected_seconds = spent.headers + spent.cached + spent.cold;
    if (spent.headers > spent.cached + spent.cold)
        note_set(&out.bottleneck, "headers", "Fewer files, fewer tensors or nearer storage would open sooner.",
                 "opening the files takes %s, longer than moving their bytes", time_figure(spent.headers).text);
    else if (spent.storage_limits && spent.cold > spent.cached)
        blame_storage(known, &out.bottleneck);
    else if (copy_rate(&known->device) < NEAR_THE_LINK * known->device.rate && !known->device.slower[0])
        blame_processors(known, &out.bottleneck);
    else
        blame_link(known, &out.bottleneck);
    return out;
}
