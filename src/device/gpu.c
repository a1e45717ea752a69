/* CUDA and HIP: starting the driver, its devices, their memory and fences. */
#include "device/gpu.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/text.h"
#include "os/system.h"

/* PyTorch brings a HIP of its own, and a second one beside it would know neither its memory nor its streams. */
static tl_status open_library(const gpu_driver *driver, const char *const *names, void **library, tl_error *error) {
    for (const char *const *name = names; *name; name++)
        if (os_library_is_open(*name)) return os_library_open(*name, library, error);
    for (const char *const *name = names; *name; name++)
        if (os_library_open(*name, library, name == names ? error : NULL) == TL_OK) return TL_OK;
    error_prefix(error, "no %s driver is installed: ", driver->title);
    return TL_ERROR_NOT_FOUND;
}

static tl_status load_symbols(const gpu_driver *driver, const char *const *libraries, const gpu_symbol *symbols,
                              size_t count, tl_error *error) {
    void *library;
    TRY(open_library(driver, libraries, &library, error));
    for (size_t i = 0; i < count; i++) {
        if (os_library_symbol(library, symbols[i].name, symbols[i].function) || symbols[i].optional) continue;
        return FAIL(error, TL_ERROR_UNSUPPORTED, "the %s driver is too old: it lacks %s. Update it.", driver->title,
                    symbols[i].name);
    }
    return TL_OK;
}

void gpu_load(gpu_driver *driver, const char *const *libraries, const gpu_symbol *symbols, size_t count) {
    driver->load_error.code = load_symbols(driver, libraries, symbols, count, &driver->load_error);
}

static tl_status forked(const gpu_driver *driver, tl_error *error) {
    return FAIL(error, TL_ERROR_FORKED,
                "%s cannot be used in a process that was forked after its parent had started it. Start workers with "
                "the 'spawn' method, or fork before the first use of the GPU.",
                driver->title);
}

tl_status gpu_check_process(const gpu_driver *driver, tl_error *error) {
    const uint64_t starter = driver->process;
    return starter && starter != os_process_id() ? forked(driver, error) : TL_OK;
}

static tl_status driver_status(const gpu_driver *driver, gpu_result result, tl_error *error) {
    if (result == GPU_SUCCESS) return TL_OK;
    /* CUDA's answer in a forked child, when another library started it in the parent. */
    if (result == GPU_NOT_INITIALISED) return forked(driver, error);
    if (result == GPU_NO_DEVICE || result == GPU_INVALID_DEVICE || result == CUDA_STUB_LIBRARY)
        return FAIL(error, TL_ERROR_NOT_FOUND, "the %s driver shows no GPU", driver->title);
    return FAIL(error, TL_ERROR_DEVICE,
                "the %s driver does not work: %s (error %u). If it was just updated, restart the machine.",
                driver->title, driver->explain(result), result);
}

static tl_status start_driver(gpu_driver *driver, tl_error *error) {
    os_call_once(&driver->once, driver->load);
    if (driver->load_error.code != TL_OK) return error_copy(error, &driver->load_error);
    TRY(gpu_check_process(driver, error));
    TRY(driver_status(driver, driver->call.init(0), error));
    driver->process = os_process_id();
    return TL_OK;
}

static bool has_attribute(const gpu_driver *driver, int handle, gpu_attribute attribute) {
    int value = 0;
    return driver->call.device_attribute(&value, attribute, handle) == GPU_SUCCESS && value;
}

static tl_status identify(const gpu_driver *driver, int index, device_identity *out, tl_error *error) {
    *out = (device_identity){.ops = driver->ops, .index = (unsigned)index, .vendor = driver->vendor};
    int handle;
    size_t memory;
    TRY(driver_status(driver, driver->call.device_get(&handle, index), error));
    TRY(driver_status(driver, driver->call.device_name(out->name, sizeof out->name - 1, handle), error));
    TRY(driver_status(driver, driver->call.device_memory(&memory, handle), error));

    /* A device can lack any of these, and is usable all the same. */
    if (driver->call.device_uuid(out->uuid, handle) != GPU_SUCCESS) memset(out->uuid, 0, sizeof out->uuid);
    if (driver->luid && !driver->luid(handle, out->luid)) memset(out->luid, 0, sizeof out->luid);
    if (driver->call.device_pci(out->pci, sizeof out->pci - 1, handle) != GPU_SUCCESS) out->pci[0] = '\0';
    for (char *letter = out->pci; *letter; letter++) *letter = (char)tolower((unsigned char)*letter);

    out->memory = memory;
    out->kind = has_attribute(driver, handle, driver->integrated) ? TL_DEVICE_INTEGRATED : TL_DEVICE_DISCRETE;
    out->memory_pools = has_attribute(driver, handle, driver->memory_pools);
    out->partition = strstr(out->name, " MIG ") != NULL;
    return TL_OK;
}

tl_status gpu_list(gpu_driver *driver, device_list *list, tl_error *error) {
    int count;
    TRY(start_driver(driver, error));
    TRY(driver_status(driver, driver->call.device_count(&count), error));
    for (int index = 0; index < count; index++) {
        device_identity identity;
        TRY(identify(driver, index, &identity, error));
        device_list_add(list, &identity);
    }
    return TL_OK;
}

tl_status gpu_status(const gpu_device *device, gpu_result result, const char *action, tl_error *error) {
    if (result == GPU_SUCCESS) return TL_OK;
    const bool full = result == GPU_OUT_OF_MEMORY;
    return FAIL(error, full ? TL_ERROR_DEVICE_FULL : TL_ERROR_DEVICE, "cannot %s %s (%s): %s (%s error %u)%s", action,
                device->base.label, device->base.identity.name, device->driver->explain(result), device->driver->title,
                result, full ? ". Stop other programs that use it, or choose another device." : "");
}

static tl_status attach(gpu_device *self, tl_error *error) {
    const gpu_driver *driver = self->driver;
    TRY(gpu_status(self, driver->call.device_get(&self->handle, (int)self->base.identity.index), "open", error));
    TRY(gpu_status(self, driver->call.version(&self->driver_version), "open", error));
    return driver->retain ? gpu_status(self, driver->retain(self), "open", error) : TL_OK;
}

tl_status gpu_open(gpu_driver *driver, const device_identity *identity, tl_device **device, tl_error *error) {
    TRY(start_driver(driver, error));
    gpu_device *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    device_init(&self->base, identity);
    self->driver = driver;
    const tl_status status = attach(self, error);
    if (status != TL_OK) {
        free(self);
        return status;
    }
    os_mutex_init(&self->lock);
    *device = &self->base;
    return TL_OK;
}

tl_status gpu_enter(tl_device *device, device_visit *visit, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    const gpu_driver *driver = visit->driver = self->driver;
    TRY(gpu_check_process(driver, error));
    TRY(gpu_status(self, driver->push(self, visit), "use", error));

    /* In any other mode, waiting for our own copies would ruin a graph that another thread is capturing. */
    visit->capture_mode = GPU_CAPTURE_MODE_RELAXED;
    (void)driver->call.swap_capture_mode(&visit->capture_mode);
    return TL_OK;
}

void gpu_leave(device_visit *visit) {
    (void)visit->driver->call.swap_capture_mode(&visit->capture_mode);
    visit->driver->pop(visit);
}

static void destroy_lanes(const gpu_driver *driver, const gpu_lanes *lanes) {
    for (size_t i = 0; i < GPU_STREAMS; i++)
        if (lanes->streams[i]) (void)driver->call.stream_destroy(lanes->streams[i]);
}

void gpu_close(tl_device *device) {
    gpu_device *self = (gpu_device *)device;
    device_visit visit;
    const tl_status entered = gpu_enter(device, &visit, NULL);
    if (entered == TL_OK) {
        destroy_lanes(self->driver, &self->uploads);
        destroy_lanes(self->driver, &self->downloads);
        gpu_leave(&visit);
    }
    if (entered != TL_ERROR_FORKED) {
        if (self->driver->disown) self->driver->disown(self);
        os_mutex_destroy(&self->lock);
    }
    free(self);
}

static tl_status allocate(const gpu_device *self, uint64_t bytes, void **base, tl_error *error) {
    /* The drivers refuse a size of zero, and call an absurd one invalid instead of too large. */
    const gpu_result result = self->driver->call.allocate(base, larger(bytes, 1));
    const bool full = result == GPU_OUT_OF_MEMORY || (result != GPU_SUCCESS && bytes > self->base.identity.memory);
    size_t unused, total;
    if (!full || self->driver->call.memory_info(&unused, &total) != GPU_SUCCESS)
        return gpu_status(self, result, "allocate memory on", error);
    return FAIL(error, TL_ERROR_DEVICE_FULL,
                "%s (%s) is out of memory: %s were asked for, and %s of its %s are free. Load less, stop other "
                "programs that use it, or choose another device.",
                self->base.label, self->base.identity.name, tl_size_format(bytes).text, tl_size_format(unused).text,
                tl_size_format(total).text);
}

tl_status gpu_allocate(tl_device *device, uint64_t bytes, void **base, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    device_visit visit;
    TRY(gpu_enter(device, &visit, error));
    const tl_status status = allocate(self, bytes, base, error);
    gpu_leave(&visit);
    return status;
}

void gpu_release(tl_device *device, void *base) {
    const gpu_device *self = (gpu_device *)device;
    device_visit visit;
    if (gpu_enter(device, &visit, NULL) != TL_OK) return;
    (void)self->driver->call.release(base);
    gpu_leave(&visit);
}

tl_status gpu_memory_free(tl_device *device, uint64_t *unused, uint64_t *total, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    device_visit visit;
    size_t free_now = 0, all = 0;
    TRY(gpu_enter(device, &visit, error));
    const gpu_result result = self->driver->call.memory_info(&free_now, &all);
    gpu_leave(&visit);
    *unused = free_now;
    *total = all;
    return gpu_status(self, result, "ask for the free memory of", error);
}

/* This comes before any other use of a caller's stream, since even a query would invalidate the capture. */
static tl_status refuse_capture(const gpu_device *self, gpu_stream stream, tl_error *error) {
    gpu_capture_status capture = GPU_CAPTURE_NONE;
    const gpu_result result = self->driver->call.stream_capturing(stream, &capture);
    if (result != GPU_CAPTURE_IMPLICIT && capture == GPU_CAPTURE_NONE)
        return gpu_status(self, result, "use the caller's stream on", error);
    return FAIL(error, TL_ERROR_ARGUMENT,
                "the stream on %s is being captured into a graph, and a transfer cannot be part of one. Start the "
                "transfer before the capture, or after it.",
                self->base.label);
}

static tl_status mark_stream(const gpu_device *self, gpu_stream stream, gpu_event *event, tl_error *error) {
    const gpu_driver *driver = self->driver;
    TRY(refuse_capture(self, stream, error));
    const gpu_result state = driver->call.stream_query(stream);
    if (state != GPU_NOT_READY) return gpu_status(self, state, "use the caller's stream on", error);

    TRY(gpu_status(self, driver->call.event_create(event, GPU_EVENT_DISABLE_TIMING), "create an event on", error));
    const gpu_result recorded = driver->call.event_record(*event, stream);
    if (recorded != GPU_SUCCESS) (void)driver->call.event_destroy(*event);
    return gpu_status(self, recorded, "use the caller's stream on", error);
}

tl_status gpu_fence_create(tl_device *device, void *stream, device_fence **fence, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    device_visit visit;
    gpu_event event = NULL;
    TRY(gpu_enter(device, &visit, error));
    const tl_status status = mark_stream(self, stream, &event, error);
    gpu_leave(&visit);
    *fence = status == TL_OK ? event : NULL;
    return status;
}

tl_status gpu_fence_poll(tl_device *device, device_fence *fence, tl_error *error) {
    const gpu_device *self = (gpu_device *)device;
    device_visit visit;
    TRY(gpu_enter(device, &visit, error));
    const gpu_result state = self->driver->call.event_query(fence);
    gpu_leave(&visit);
    return state == GPU_NOT_READY ? TL_PENDING : gpu_status(self, state, "wait for the caller's stream on", error);
}

void gpu_fence_destroy(tl_device *device, device_fence *fence) {
    const gpu_device *self = (gpu_device *)device;
    device_visit visit;
    if (gpu_enter(device, &visit, NULL) != TL_OK) return;
    (void)self->driver->call.event_destroy(fence);
    gpu_leave(&visit);
}
