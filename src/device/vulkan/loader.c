#include "device/vulkan/loader.h"

#include <stdatomic.h>

#include "base/arithmetic.h"
#include "os/system.h"
#include "os/vendors.h"

/* A driver's threads, locks and connection to the kernel do not survive a fork. */
static struct {
    atomic_uint instances;
    _Atomic uint64_t process;
} in_use;

static const struct {
    VkResult result;
    tl_status code;
    const char *cause;
} failures[] = {
    {VK_ERROR_OUT_OF_HOST_MEMORY, TL_ERROR_MEMORY, "the host is out of memory"},
    {VK_ERROR_OUT_OF_DEVICE_MEMORY, TL_ERROR_DEVICE_FULL, "the device is out of memory"},
    {VK_ERROR_TOO_MANY_OBJECTS, TL_ERROR_DEVICE_FULL, "the driver allows no more allocations"},
    {VK_ERROR_MEMORY_MAP_FAILED, TL_ERROR_MEMORY, "the memory could not be mapped"},
    {VK_ERROR_INCOMPATIBLE_DRIVER, TL_ERROR_NOT_FOUND, "no driver for Vulkan 1.1 or later is installed"},
    {VK_ERROR_INITIALIZATION_FAILED, TL_ERROR_DEVICE, "the driver failed to start. See what vulkaninfo says"},
    {VK_ERROR_LAYER_NOT_PRESENT, TL_ERROR_DEVICE, "a layer is missing. Check VK_INSTANCE_LAYERS"},
    {VK_ERROR_DEVICE_LOST, TL_ERROR_DEVICE, "the device was lost. Look in the kernel's log, and make a new engine"},
};

tl_status vulkan_check(VkResult result, const char *action, tl_error *error) {
    if (result >= VK_SUCCESS) return TL_OK;
    for (size_t i = 0; i < COUNT_OF(failures); i++)
        if (failures[i].result == result)
            return FAIL(error, failures[i].code, "Vulkan cannot %s: %s", action, failures[i].cause);
    return FAIL(error, TL_ERROR_DEVICE, "Vulkan cannot %s: VkResult %d", action, result);
}

static tl_status lacks(const char *function, tl_error *error) {
    return FAIL(error, TL_ERROR_UNSUPPORTED, "Vulkan lacks %s: version 1.1 or later is needed", function);
}

static tl_status open_loader(PFN_vkGetInstanceProcAddr *find, tl_error *error) {
    if (atomic_load(&in_use.instances) && atomic_load(&in_use.process) != os_process_id())
        return FAIL(error, TL_ERROR_FORKED, "Vulkan was in use when this process forked: start it with spawn");
    void *library;
    TRY(os_library_open(os_vulkan_library, &library, error));
    return os_library_symbol(library, "vkGetInstanceProcAddr", find) ? TL_OK : lacks("vkGetInstanceProcAddr", error);
}

tl_status vulkan_bind_instance(vulkan_api *vk, PFN_vkGetInstanceProcAddr find, VkInstance instance, tl_error *error) {
    if (!find) TRY(open_loader(&find, error));
    vk->instance = instance;
    atomic_store(&in_use.process, os_process_id());
    atomic_fetch_add(&in_use.instances, 1);
    const char *missing = NULL;
#define BIND(name)                                                                                                     \
    if (!(vk->name = (PFN_vk##name)find(instance, "vk" #name))) missing = "vk" #name;
    VULKAN_INSTANCE_FUNCTIONS(BIND)
#undef BIND
    return missing ? lacks(missing, error) : TL_OK;
}

tl_status vulkan_bind_device(vulkan_api *vk, VkDevice device, tl_error *error) {
    const char *missing = NULL;
#define BIND(name)                                                                                                     \
    if (!(vk->name = (PFN_vk##name)vk->GetDeviceProcAddr(device, "vk" #name))) missing = "vk" #name;
    VULKAN_DEVICE_FUNCTIONS(BIND)
#undef BIND
    vk->GetMemoryHostPointerPropertiesEXT =
        (PFN_vkGetMemoryHostPointerPropertiesEXT)vk->GetDeviceProcAddr(device, "vkGetMemoryHostPointerPropertiesEXT");
    return missing ? lacks(missing, error) : TL_OK;
}

/* The loader hides MoltenVK, the driver on macOS, unless asked. Asking only as a last resort keeps other lists as
 * other programs see them. */
static VkResult create_instance(PFN_vkCreateInstance create, VkInstance *instance) {
    static const char *const portability = "VK_KHR_portability_enumeration";
    const VkApplicationInfo application = {
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "Tensorlift", .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    const VkResult result = create(&info, NULL, instance);
    if (result != VK_ERROR_INCOMPATIBLE_DRIVER) return result;

    info.flags = 1; /* VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR, which headers before 1.3.208 lack */
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
    return create(&info, NULL, instance) == VK_SUCCESS ? VK_SUCCESS : result;
}

tl_status vulkan_start(vulkan_api *vk, tl_error *error) {
    PFN_vkGetInstanceProcAddr find;
    TRY(open_loader(&find, error));
    const PFN_vkCreateInstance create = (PFN_vkCreateInstance)find(NULL, "vkCreateInstance");
    if (!create) return lacks("vkCreateInstance", error);

    VkInstance instance;
    const size_t libraries = os_library_count();
    TRY(vulkan_check(create_instance(create, &instance), "start", error));

    /* The loader would unload the drivers with each instance. They are slow to load again, and leak each time. */
    os_libraries_keep(libraries);
    vk->own_instance = true;
    return vulkan_bind_instance(vk, find, instance, error);
}

void vulkan_stop(vulkan_api *vk) {
    if (vk->own_instance && vk->DestroyInstance) vk->DestroyInstance(vk->instance, NULL);
    if (vk->instance) atomic_fetch_sub(&in_use.instances, 1);
}
