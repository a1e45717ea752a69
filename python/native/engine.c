/* Engine: a tl_engine, with its settings taken from the environment. Also `cached_path`. */
#include "native.h"

/* The GIL guards the list. */
static engine_object *live_engines;

void stop_engines(void) {
    for (const engine_object *each = live_engines; each; each = each->next) tl_engine_prepare_exit(each->engine);
}

static PyObject *engine_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords)) {
    tl_engine *engine = NULL;
    tl_error error;
    if (!find_main_thread()) return NULL;
    /* It keeps the GIL, so that no other thread changes the environment while it is being read. */
    if (tl_engine_create(NULL, &engine, &error) != TL_OK) return raise_error(&error);
    engine_object *self = (engine_object *)PyType_GenericAlloc(type, 0);
    if (!self) {
        tl_engine_destroy(engine);
        return NULL;
    }
    self->engine = engine;
    self->next = live_engines;
    live_engines = self;
    if (tl_device_open(engine, "cpu", &self->host, &error) != TL_OK) {
        Py_DECREF(self);
        return raise_error(&error);
    }
    return (PyObject *)self;
}

static void engine_dealloc(engine_object *self) {
    engine_object **link = &live_engines;
    while (*link != self) link = &(*link)->next;
    *link = self->next;
    PyThreadState *thread = PyEval_SaveThread();
    tl_engine_destroy(self->engine);
    PyEval_RestoreThread(thread);
    free_handle(&self->base);
}

static PyObject *engine_open_device(engine_object *self, PyObject *args) {
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    tl_device *device = NULL;
    call open;
    call_begin(&open);
    tl_status status = tl_device_open(self->engine, name, &device, &open.error);
    if (status == TL_ERROR_NOT_FOUND) open.error.code = TL_ERROR_ARGUMENT; /* a device is no file */
    return call_end(&open, status) ? PyLong_FromVoidPtr(device) : NULL;
}

static PyObject *engine_digest(engine_object *Py_UNUSED(self), PyObject *args) {
    tl_memory memory = {0};
    unsigned long long bytes = 0;
    if (!PyArg_ParseTuple(args, "O&O&O&K", read_pointer, &memory.device, read_pointer, &memory.stream, read_pointer,
                          &memory.base, &bytes))
        return NULL;
    uint64_t digest = 0;
    call read;
    const tl_interrupt interrupt = call_interrupt(&read);
    call_begin(&read);
    tl_status status = tl_memory_digest(memory, bytes, &interrupt, &digest, &read.error);
    return call_end(&read, status) ? PyLong_FromUnsignedLongLong(digest) : NULL;
}

/* It keeps the GIL, which takes longer to pass on than this takes to answer. */
static PyObject *engine_is_local(engine_object *self, PyObject *path) {
    PyObject *bytes = NULL;
    if (!PyUnicode_FSConverter(path, (void *)&bytes)) return NULL;
    const bool local = tl_path_is_local(self->engine, PyBytes_AsString(bytes));
    Py_DECREF(bytes);
    return PyBool_FromLong(local);
}

static PyObject *engine_stats(engine_object *self, PyObject *Py_UNUSED(args)) {
    tl_stats *stats = NULL;
    tl_error error;
    if (tl_engine_stats(self->engine, &stats, &error) != TL_OK) return raise_error(&error);
    PyObject *result = stats_from(stats);
    tl_free(stats);
    return result;
}

PyObject *cached_path(PyObject *Py_UNUSED(module), PyObject *args) {
    engine_object *engine = NULL;
    const char *source = NULL;
    PyObject *folder = NULL;
    if (!PyArg_ParseTuple(args, "O!yO", engine_type, &engine, &source, &folder)) return NULL;
    call copy;
    tl_cache_options options = {.size = sizeof options};
    if (folder != Py_None && !PyArg_Parse(folder, "y", &options.cache)) return NULL;
    options.interrupt = call_interrupt(&copy);

    tl_cache_file *file = NULL;
    call_begin(&copy);
    const bool served = call_end(&copy, tl_cache_path(engine->engine, source, &options, &file, &copy.error));
    PyObject *result =
        served ? Py_BuildValue("yN", file->path, file->warning ? string_from(file->warning) : Py_NewRef(Py_None))
               : NULL;
    tl_free(file);
    return result;
}

static PyObject *engine_host(engine_object *self, void *Py_UNUSED(closure)) {
    return PyLong_FromVoidPtr(self->host);
}

static PyGetSetDef properties[] = {{"host", (getter)engine_host, NULL, NULL, NULL}, {0}};

static PyMethodDef methods[] = {
    {"open_device", (PyCFunction)engine_open_device, METH_VARARGS, NULL},
    {"digest", (PyCFunction)engine_digest, METH_VARARGS, NULL},
    {"is_local", (PyCFunction)engine_is_local, METH_O, NULL},
    {"stats", (PyCFunction)engine_stats, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_new, engine_new},
                              {Py_tp_dealloc, engine_dealloc},
                              {Py_tp_methods, methods},
                              {Py_tp_getset, properties},
                              {0}};

PyType_Spec engine_spec = {"tensorlift._native.Engine", sizeof(engine_object), 0, HANDLE_FLAGS, slots};
