#include <dlfcn.h>

#include "device/conformance/conformance.h"
#include "device/gpu.h"

static atomic_bool released;

/* Runs on a real driver's thread. It gives up in the end, so that a failed test does not hang the next. */
static void hold_until_released(void *unused) {
    (void)unused;
    for (const double deadline = os_now() + 20; !released && os_now() < deadline;) os_sleep(0.001);
}

typedef gpu_result launcher(gpu_stream stream, void (*function)(void *), void *argument);

static launcher *find_launcher(const gpu_device *gpu) {
    Dl_info driver;
    assert_true(dladdr((void *)gpu->driver->call.init, &driver));
    void *library = dlopen(driver.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    return (launcher *)dlsym(library, gpu->base.ops == &cuda_ops ? "cuLaunchHostFunc" : "hipLaunchHostFunc");
}

void *busy_stream_create(tl_device *device) {
    if (!device->ops->fence_create) skip_because("this device has no streams");
    const gpu_device *gpu = (gpu_device *)device;
    launcher *launch = find_launcher(gpu);
    if (!subject_standin && !launch) skip_because("this driver cannot run a host function on a stream");

    tl_error error;
    gpu_visit visit;
    gpu_stream stream;
    released = false;
    assert_ok(gpu_enter(gpu, &visit, &error));
    assert_int_equal(gpu->driver->call.stream_create(&stream, GPU_STREAM_NON_BLOCKING), GPU_SUCCESS);
    if (subject_standin)
        subject_standin->hold(stream, true);
    else
        assert_int_equal(launch(stream, hold_until_released, NULL), GPU_SUCCESS);
    gpu_leave(gpu, &visit);
    return stream;
}

void busy_stream_release(void *stream) {
    released = true;
    if (subject_standin) subject_standin->hold(stream, false);
}

void busy_stream_destroy(tl_device *device, void *stream) {
    const gpu_device *gpu = (gpu_device *)device;
    tl_error error;
    gpu_visit visit;
    assert_ok(gpu_enter(gpu, &visit, &error));
    assert_int_equal(gpu->driver->call.stream_wait(stream), GPU_SUCCESS);
    assert_int_equal(gpu->driver->call.stream_destroy(stream), GPU_SUCCESS);
    gpu_leave(gpu, &visit);
}
