/* The calls into other libraries that can fail: jansson's and xxHash's allocations, libcurl, CUDA, HIP and cuFile. */
#include <dlfcn.h>

#include <jansson.h>
#include <xxhash.h>

#include "base/arithmetic.h"
#include "storage/gds/cufile.h"
#include "storage/http/libcurl.h"
#include "support/mock.h"
#include "support/mock/cufile.h"
#include "support/support.h"
#include "system/faults/inject.h"

enum { CUDA_OUT_OF_MEMORY = 2, CUDA_UNKNOWN = 999 };

static const mock_driver *cuda, *hip;
static const cufile_tally *cufile_objects;
static const libcurl *curl;
static libcurl failing_curl;
static const cufile_api *cufile;
static cufile_api failing_cufile;

WRAP(XXH3_state_t *, XXH3_createState, void) {
    XXH3_state_t *state = FAULT("XXH3_createState", ENOMEM) ? NULL : __real_XXH3_createState();
    held.allocations += state != NULL;
    return state;
}

WRAP(XXH_errorcode, XXH3_freeState, XXH3_state_t *state) {
    held.allocations -= state != NULL;
    return __real_XXH3_freeState(state);
}

static bool has_any(const char *symbol, const char *const *words, size_t count) {
    while (count && !strstr(symbol, words[count - 1])) count--;
    return count;
}

/* Giving something back fails only once the context is dead, and entering or leaving one not even then. */
static int judge_gpu(const char *symbol) {
    static const char *const visiting[] = {"Push", "Pop", "CaptureMode", "Release", "hipSetDevice", "LastError"};
    static const char *const returning[] = {"Free", "Unregister", "Destroy", "Unload"};
    static const char *const taking[] = {"Alloc", "Malloc", "Register", "Create", "Retain"};
    if (has_any(symbol, visiting, COUNT_OF(visiting)) || strcmp(symbol, "hipGetDevice") == 0) return 0;
    const int cause = has_any(symbol, returning, COUNT_OF(returning)) ? FAULT(symbol, DEVICE_LOST)
                      : has_any(symbol, taking, COUNT_OF(taking))     ? FAULT(symbol, DEVICE_FULL, DEVICE_LOST)
                                                                      : FAULT(symbol, DEVICE_ERROR, DEVICE_LOST);
    return !cause ? 0 : cause == DEVICE_FULL ? CUDA_OUT_OF_MEMORY : CUDA_UNKNOWN;
}

/* Defines failing_NAME, which stands in a table of functions for `table`->NAME. */
#define FAILING(table, type, name, parameters, arguments, failure, ...)                                                \
    static type failing_##name parameters {                                                                            \
        return FAULT(#table "_" #name, __VA_ARGS__) ? (failure) : (table)->name arguments;                             \
    }

/* clang-format off */
FAILING(curl, CURL *, easy_init, (void), (), NULL, ENOMEM)
FAILING(curl, CURLM *, multi_init, (void), (), NULL, ENOMEM)
FAILING(curl, struct curl_slist *, slist_append, (struct curl_slist *list, const char *line), (list, line), NULL, ENOMEM)
FAILING(curl, CURLMcode, multi_add_handle, (CURLM *multi, CURL *easy), (multi, easy), CURLM_OUT_OF_MEMORY, ENOMEM)
FAILING(curl, CURLMcode, multi_perform, (CURLM *multi, int *running), (multi, running), CURLM_OUT_OF_MEMORY, ENOMEM)

#define REFUSED ((cufile_result){.code = CUFILE_CUDA_FAILED})
FAILING(cufile, cufile_result, HandleRegister, (void **handle, cufile_source *source), (handle, source), REFUSED,
        DEVICE_ERROR)
FAILING(cufile, cufile_result, BufRegister, (const void *base, size_t size, int flags), (base, size, flags), REFUSED,
        DEVICE_FULL)
FAILING(cufile, cufile_result, GetStatsL3, (cufile_counters *counters), (counters), REFUSED, DEVICE_ERROR)
FAILING(cufile, int64_t, Read, (void *handle, void *base, size_t size, int64_t offset, int64_t at),
        (handle, base, size, offset, at), errno == EIO ? -1 : -CUFILE_CUDA_FAILED, EIO, DEVICE_ERROR, DEVICE_LOST)
FAILING(cufile, int64_t, Write, (void *handle, const void *base, size_t size, int64_t offset, int64_t at),
        (handle, base, size, offset, at), errno == ENOSPC ? -1 : -CUFILE_CUDA_FAILED, ENOSPC, DEVICE_ERROR, DEVICE_LOST)
/* clang-format on */

WRAP(tl_status, libcurl_open, const libcurl **opened, tl_error *error) {
    const tl_status status = __real_libcurl_open(opened, error);
    *opened = &failing_curl;
    return status;
}

WRAP(tl_status, cufile_start, double seconds, const cufile_api **api, tl_error *error) {
    const tl_status status = __real_cufile_start(seconds, api, error);
    *api = &failing_cufile;
    return status;
}

static void intercept_curl(void) {
    (void)__real_libcurl_open(&curl, NULL);
    failing_curl = *curl;
    failing_curl.easy_init = failing_easy_init;
    failing_curl.multi_init = failing_multi_init;
    failing_curl.slist_append = failing_slist_append;
    failing_curl.multi_add_handle = failing_multi_add_handle;
    failing_curl.multi_perform = failing_multi_perform;
}

static void intercept_cufile(void) {
    cufile_objects = dlsym(mock_library("libcufile.so.0"), "mock_cufile_tally");
    setenv("MOCK_CUFILE_WAY", "nvidia-fs", 1);
    setenv("CUFILE_LOGFILE_PATH", "/dev/null", 1); /* or the library would, with memory that it can never free */
    (void)cufile_load(&cufile, NULL);
    failing_cufile = *cufile;
    failing_cufile.HandleRegister = failing_HandleRegister;
    failing_cufile.BufRegister = failing_BufRegister;
    failing_cufile.GetStatsL3 = failing_GetStatsL3;
    failing_cufile.Read = failing_Read;
    failing_cufile.Write = failing_Write;
}

void intercept_vendors(void) {
    json_set_alloc_funcs(malloc, free);
    cuda = mock_cuda();
    hip = mock_hip();
    cuda->intercept(judge_gpu);
    hip->intercept(judge_gpu);
    intercept_curl();
    intercept_cufile();
}

size_t driver_objects(void) {
    return cuda->count("live") + hip->count("live") + (size_t)(cufile_objects->handles + cufile_objects->buffers);
}
