/* The names by which a device is known. */
#include <string.h>

#include "base/text.h"
#include "device/catalog.h"
#include "os/system.h"

bool identity_has_uuid(const device_identity *identity) {
    static const uint8_t none[sizeof identity->uuid];
    return memcmp(identity->uuid, none, sizeof none) != 0;
}

uuid_text identity_uuid(const device_identity *identity) {
    uuid_text out = {0};
    size_t at = 0;
    for (size_t i = 0; i < sizeof identity->uuid; i++) {
        if (i == 4 || i == 6 || i == 8 || i == 10) out.text[at++] = '-';
        text_print(out.text + at, sizeof out.text - at, "%02x", identity->uuid[i]);
        at += 2;
    }
    return out;
}

/* Every API must arrive at the same ID alone, since the others may be hidden. NVIDIA's agree on the UUID, which is
 * also what nvidia-smi prints; other vendors' agree on the PCI address only. */
static void write_id(device_identity *self) {
    const bool has_uuid = identity_has_uuid(self);
    if (has_uuid && self->vendor == VENDOR_NVIDIA)
        text_print(self->id, sizeof self->id, "%s-%s", self->partition ? "MIG" : "GPU", identity_uuid(self).text);
    else if (self->pci[0])
        text_print(self->id, sizeof self->id, "PCI-%s", self->pci);
    else if (has_uuid)
        text_print(self->id, sizeof self->id, "UUID-%s", identity_uuid(self).text);
    else
        text_print(self->id, sizeof self->id, "%s-%u", self->ops->name, self->index);
}

void identity_number(device_identity *identity, size_t number) {
    text_print(identity->label, sizeof identity->label, "%s:%zu", identity->ops->name, number);
}

static void complete(device_identity *identity) {
    if (!identity->id[0]) write_id(identity);
    if (!identity->label[0]) identity_number(identity, identity->index);
}

device_identity identity_of_cpu(void) {
    return (device_identity){.ops = &cpu_ops, .name = "CPU", .memory = os_ram_now().total, .id = "cpu", .label = "cpu"};
}

void device_list_add(device_list *list, const device_identity *identity) {
    if (list->count == DEVICE_LIST_CAPACITY) return;
    list->items[list->count] = *identity;
    complete(&list->items[list->count++]);
}

void device_init(tl_device *device, const device_identity *identity) {
    device->ops = identity->ops;
    device->identity = *identity;
    complete(&device->identity);
    memcpy(device->label, device->identity.label, sizeof device->label);
    device->as[0] = device->label;
    device->info = (tl_device_info){
        .id = device->identity.id,
        .name = device->identity.name,
        .pci = device->identity.pci,
        .as = device->as,
        .as_count = 1,
        .memory = identity->memory,
        .kind = identity->kind,
    };
    device->numa_node = identity->pci[0] ? os_pci_numa_node(identity->pci) : -1;
}
