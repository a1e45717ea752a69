/* The module tensorlift._native, and its functions that need no engine. _native.pyi describes the interface. */
#include "native.h"

#include <tensorlift/launch.h>

PyTypeObject *engine_type, *checkpoint_type, *writer_type, *entry_type, *kv_job_type;
PyObject *error_type;

static PyObject *device_from(const tl_device_info *device) {
    static const char *const kinds[] = {[TL_DEVICE_CPU] = "cpu",
                                        [TL_DEVICE_DISCRETE] = "discrete",
                                        [TL_DEVICE_INTEGRATED] = "integrated",
                                        [TL_DEVICE_SOFTWARE] = "software"};
    return Py_BuildValue("{sN sN ss sN sK ss}", "id", string_from(device->id), "name", string_from(device->name), "pci",
                         device->pci, "as", strings_from(device->as, device->as_count), "memory",
                         (unsigned long long)device->memory, "kind", kinds[device->kind]);
}

static PyObject *device_at(const void *list, size_t index) {
    return device_from(((const tl_device_list *)list)->devices[index]);
}

static PyObject *devices(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    tl_device_list *list = NULL;
    call listing;
    call_begin(&listing);
    if (!call_end(&listing, tl_devices(&list, &listing.error))) return NULL;
    PyObject *result =
        Py_BuildValue("NN", list_from(list, list->count, device_at), strings_from(list->warnings, list->warning_count));
    tl_free(list);
    return result;
}

static PyObject *find_device(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    tl_device_info *device = NULL;
    call find;
    call_begin(&find);
    tl_status status = tl_device_find(name, &device, &find.error);
    if (status == TL_ERROR_NOT_FOUND) find.error.code = TL_ERROR_ARGUMENT; /* a device is no file */
    if (!call_end(&find, status)) return NULL;
    PyObject *result = device_from(device);
    tl_free(device);
    return result;
}

static PyObject *advise_allocator(PyObject *Py_UNUSED(module), PyObject *args) {
    int mode = 0, torch_imported = 0;
    if (!PyArg_ParseTuple(args, "ip", &mode, &torch_imported)) return NULL;
    tl_allocator_options options = {
        .size = sizeof options, .mode = (tl_allocator_mode)mode, .torch_imported = torch_imported};
    tl_allocator_advice *advice = NULL;
    call advise;
    call_begin(&advise);
    if (!call_end(&advise, tl_allocator_advise(&options, &advice, &advise.error))) return NULL;
    PyObject *result =
        Py_BuildValue("NNzNN", PyBool_FromLong(advice->enabled), string_from(advice->reason),
                      advice->set ? advice->variable : NULL, string_from(advice->value), string_from(advice->warning));
    tl_free(advice);
    return result;
}

static PyObject *parse_dtype(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *text = NULL;
    if (!PyArg_ParseTuple(args, "s", &text)) return NULL;
    tl_dtype dtype = TL_DTYPE_STORED;
    tl_error error;
    if (tl_dtype_parse(text, &dtype, &error) != TL_OK) return raise_error(&error);
    const tl_dtype_info *info = tl_dtype_describe(dtype);
    return Py_BuildValue("siII", info->name, (int)dtype, info->block_elements, info->block_bytes);
}

static PyObject *parse_size(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *text = NULL;
    if (!PyArg_ParseTuple(args, "s", &text)) return NULL;
    uint64_t bytes = 0;
    tl_error error;
    return tl_size_parse(text, &bytes, &error) == TL_OK ? PyLong_FromUnsignedLongLong(bytes) : raise_error(&error);
}

static PyObject *format_size(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long bytes = 0;
    return PyArg_ParseTuple(args, "K", &bytes) ? PyUnicode_FromString(tl_size_format(bytes).text) : NULL;
}

static PyObject *scale_kind(PyObject *Py_UNUSED(module), PyObject *args) {
    static const char *const kinds[] = {[TL_SCALE_WEIGHT] = "weight", [TL_SCALE_RUNTIME] = "runtime"};
    const char *name = NULL;
    return PyArg_ParseTuple(args, "y", &name) ? Py_BuildValue("z", kinds[tl_scale_kind_of(name)]) : NULL;
}

static PyObject *parse_hub_url(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *text = NULL;
    if (!PyArg_ParseTuple(args, "s", &text)) return NULL;
    tl_hub_url *url = NULL;
    tl_error error;
    if (tl_hub_url_parse(text, &url, &error) != TL_OK) return raise_error(&error);
    PyObject *result = Py_BuildValue("sssss", url->kind, url->owner, url->repository, url->revision, url->path);
    tl_free(url);
    return result;
}

static PyObject *has_variable(PyObject *Py_UNUSED(module), PyObject *name) {
    const char *text = PyBytes_AsString(name);
    return text ? PyBool_FromLong(getenv(text) != NULL) : NULL;
}

static PyMethodDef functions[] = {
    {"has_variable", has_variable, METH_O, NULL},
    {"array_address", array_address, METH_O, NULL},
    {"read_plain", read_plain, METH_VARARGS, NULL},
    {"scale_kind", scale_kind, METH_VARARGS, NULL},
    {"parse_hub_url", parse_hub_url, METH_VARARGS, NULL},
    {"cached_path", cached_path, METH_VARARGS, NULL},
    {"devices", devices, METH_NOARGS, NULL},
    {"find_device", find_device, METH_VARARGS, NULL},
    {"advise_allocator", advise_allocator, METH_VARARGS, NULL},
    {"parse_dtype", parse_dtype, METH_VARARGS, NULL},
    {"parse_size", parse_size, METH_VARARGS, NULL},
    {"format_size", format_size, METH_VARARGS, NULL},
    {"redacted", redacted, METH_O, NULL},
    {"kv_result_names", kv_result_names, METH_NOARGS, NULL},
    {"check_quantized", check_quantized, METH_VARARGS, NULL},
    {"dequantize", dequantize, METH_VARARGS, NULL},
    {"convert", convert, METH_VARARGS, NULL},
    {"verify", verify, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorlift._native", .m_size = -1,
                                 .m_methods = functions};

/* The type is never released, so `*out` stays valid. */
static bool add_type(PyObject *module, void *type, PyTypeObject **out) {
    if (out) *out = type;
    return type && PyModule_AddType(module, type) == 0;
}

static bool add_members(PyObject *module) {
    error_type = PyErr_NewExceptionWithDoc(
        "tensorlift.Error",
        "A checkpoint, its storage or a device failed. The message names the cause and the way out.", NULL, NULL);
    return add_type(module, error_type, NULL) && add_type(module, PyType_FromSpec(&engine_spec), &engine_type) &&
           add_type(module, PyType_FromSpec(&checkpoint_spec), &checkpoint_type) &&
           add_type(module, PyType_FromSpec(&writer_spec), &writer_type) &&
           add_type(module, PyType_FromSpec(&transfer_spec), NULL) &&
           add_type(module, PyType_FromSpec(&reader_spec), NULL) &&
           add_type(module, PyType_FromSpec(&streamer_spec), NULL) &&
           add_type(module, PyType_FromSpec(&kv_store_spec), NULL) &&
           add_type(module, PyType_FromSpec(&kv_job_spec), &kv_job_type) &&
           add_type(module, PyStructSequence_NewType(&entry_fields), &entry_type) &&
           PyModule_AddStringConstant(module, "version", tl_version()) == 0;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && !add_members(module)) Py_CLEAR(module);
    if (module) (void)Py_AtExit(stop_engines); /* its table of 32 is full only in theory, and runs backwards */
    if (module) (void)Py_AtExit(stop_transfers);
    if (module) (void)Py_AtExit(stop_streamers);
    if (module) (void)Py_AtExit(stop_kv_jobs);
    return module;
}
