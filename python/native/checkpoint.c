/* Checkpoint: a tl_checkpoint, with its table of tensors and its metadata. */
#include "native.h"

static PyStructSequence_Field fields[] = {{"name", NULL},
                                          {"dtype", NULL},
                                          {"shape", NULL},
                                          {"bytes", NULL},
                                          {"number", NULL},
                                          {"file", NULL},
                                          {"offset", NULL},
                                          {"convertible", NULL},
                                          {"strides", NULL},
                                          {"tied", NULL},
                                          {0}};

enum { FIELD_COUNT = (sizeof fields / sizeof *fields) - 1 };

PyStructSequence_Desc entry_fields = {"tensorlift._native.Entry", NULL, fields, FIELD_COUNT};

static PyObject *checkpoint_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    engine_object *engine = NULL;
    PyObject *source = NULL, *cache = Py_None;
    int in_memory = 0, single_file = 0, raw = 0;
    tl_checkpoint_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "O!Sp|zOpp", engine_type, &engine, &source, &in_memory, &options.variant, &cache,
                          &single_file, &raw))
        return NULL;
    char *bytes = NULL, *folder = NULL;
    Py_ssize_t size = 0;
    if (PyBytes_AsStringAndSize(source, &bytes, in_memory ? &size : NULL) < 0) return NULL;
    if (cache != Py_None && PyBytes_AsStringAndSize(cache, &folder, NULL) < 0) return NULL;
    checkpoint_object *self = (checkpoint_object *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->engine = Py_NewRef((PyObject *)engine);
    self->source = Py_NewRef(source);

    call open;
    options.cache = folder;
    options.single_file = single_file;
    options.raw = raw;
    options.interrupt = call_interrupt(&open);
    call_begin(&open);
    tl_checkpoint *checkpoint = NULL;
    tl_status status = in_memory
                           ? tl_checkpoint_open_memory(engine->engine, bytes, (size_t)size, &checkpoint, &open.error)
                           : tl_checkpoint_open(engine->engine, bytes, &options, &checkpoint, &open.error);
    if (status == TL_OK) self->checkpoint = checkpoint;
    if (!call_end(&open, status)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void checkpoint_dealloc(checkpoint_object *self) {
    PyThreadState *thread = PyEval_SaveThread();
    tl_checkpoint_close(self->checkpoint);
    PyEval_RestoreThread(thread);
    Py_DECREF(self->source);
    Py_DECREF(self->engine);
    free_handle(&self->base);
}

static PyObject *shape_from(const uint64_t *sizes, uint32_t rank) {
    PyObject *shape = PyTuple_New(rank);
    for (uint32_t i = 0; shape && i < rank; i++) {
        PyObject *size = PyLong_FromUnsignedLongLong(sizes[i]);
        if (!size || PyTuple_SetItem(shape, i, size) < 0) Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *entry_at(const void *info, size_t index) {
    const tl_tensor *tensor = ((const tl_checkpoint_info *)info)->tensors[index];
    PyObject *values[FIELD_COUNT] = {
        string_from(tensor->name),
        PyUnicode_InternFromString(tl_dtype_describe(tensor->dtype)->name),
        shape_from(tensor->shape, tensor->rank),
        PyLong_FromUnsignedLongLong(tensor->bytes),
        PyLong_FromSize_t(index),
        PyLong_FromSize_t(tensor->file),
        PyLong_FromUnsignedLongLong(tensor->offset),
        PyBool_FromLong(tensor->convertible),
        tensor->strides ? shape_from(tensor->strides, tensor->rank) : Py_NewRef(Py_None),
        tensor->tied ? string_from(tensor->tied->name) : Py_NewRef(Py_None),
    };
    PyObject *entry = PyErr_Occurred() ? NULL : PyStructSequence_New(entry_type);
    for (Py_ssize_t i = 0; i < FIELD_COUNT; i++) {
        if (entry)
            PyStructSequence_SetItem(entry, i, values[i]);
        else
            Py_XDECREF(values[i]);
    }
    return entry;
}

static PyObject *value_from(const tl_value *value);

static PyObject *item_at(const void *array, size_t index) {
    tl_value item = tl_value_item(array, index);
    return value_from(&item);
}

static PyObject *value_from(const tl_value *value) {
    switch (value->type) {
    case TL_VALUE_BOOL: return PyBool_FromLong(value->as.u != 0);
    case TL_VALUE_STRING: return text_from(value->as.string, value->size);
    case TL_VALUE_ARRAY: return list_from(value, value->size, item_at);
    case TL_VALUE_F32:
    case TL_VALUE_F64: return PyFloat_FromDouble(value->as.f);
    case TL_VALUE_I8:
    case TL_VALUE_I16:
    case TL_VALUE_I32:
    case TL_VALUE_I64: return PyLong_FromLongLong(value->as.i);
    default: return PyLong_FromUnsignedLongLong(value->as.u);
    }
}

static PyObject *metadata_at(const void *info, size_t index) {
    const tl_metadata *pair = ((const tl_checkpoint_info *)info)->metadata[index];
    return Py_BuildValue("NN", string_from(pair->key), value_from(&pair->value));
}

static PyObject *checkpoint_metadata(checkpoint_object *self, PyObject *Py_UNUSED(args)) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(self->checkpoint);
    return info->has_metadata ? list_from(info, info->metadata_count, metadata_at) : Py_NewRef(Py_None);
}

static PyObject *entries_by_name(const tl_checkpoint_info *info) {
    PyObject *entries = PyDict_New();
    for (size_t i = 0; entries && i < info->tensor_count; i++) {
        PyObject *entry = entry_at(info, i);
        if (!entry || PyDict_SetItem(entries, PyTuple_GetItem(entry, 0), entry) < 0) Py_CLEAR(entries);
        Py_XDECREF(entry);
    }
    return entries;
}

static PyObject *checkpoint_describe(checkpoint_object *self, PyObject *Py_UNUSED(args)) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(self->checkpoint);
    return Py_BuildValue("szNKNNNN", info->format, info->wrapper, entries_by_name(info),
                         (unsigned long long)info->bytes, strings_from(info->files, info->file_count),
                         PyBool_FromLong(info->remote), PyBool_FromLong(info->compressed_bytes != 0),
                         strings_from(info->warnings, info->warning_count));
}

static PyObject *identity_at(const void *checkpoint, size_t file) {
    return Py_BuildValue("z", tl_checkpoint_file_identity(checkpoint, file));
}

static PyObject *checkpoint_identities(checkpoint_object *self, PyObject *Py_UNUSED(args)) {
    return list_from(self->checkpoint, tl_checkpoint_describe(self->checkpoint)->file_count, identity_at);
}

static PyObject *flag_at(const void *flags, size_t index) {
    return PyBool_FromLong(((const bool *)flags)[index]);
}

static PyObject *checkpoint_select(checkpoint_object *self, PyObject *list) {
    size_t count = tl_checkpoint_describe(self->checkpoint)->tensor_count;
    PyObject *result = NULL;
    strings patterns;
    bool *selected = strings_read(list, &patterns) ? allocate(count, sizeof *selected) : NULL;
    if (selected) {
        call select;
        call_begin(&select);
        tl_status status =
            tl_checkpoint_select(self->checkpoint, patterns.items, patterns.count, selected, &select.error);
        if (call_end(&select, status)) result = list_from(selected, count, flag_at);
    }
    PyMem_Free(selected);
    strings_free(&patterns);
    return result;
}

static PyObject *choice_at(const void *choices, size_t index) {
    return PyLong_FromSize_t(((const size_t *)choices)[index]);
}

static PyObject *checkpoint_place(checkpoint_object *self, PyObject *list) {
    size_t count = tl_checkpoint_describe(self->checkpoint)->tensor_count;
    PyObject *result = NULL;
    strings prefixes;
    size_t *choices = strings_read(list, &prefixes) ? allocate(count, sizeof *choices) : NULL;
    if (choices) {
        call place;
        call_begin(&place);
        tl_status status = tl_checkpoint_place(self->checkpoint, prefixes.items, prefixes.count, choices, &place.error);
        if (call_end(&place, status)) result = list_from(choices, count, choice_at);
    }
    PyMem_Free(choices);
    strings_free(&prefixes);
    return result;
}

static PyMethodDef methods[] = {
    {"describe", (PyCFunction)checkpoint_describe, METH_NOARGS, NULL},
    {"identities", (PyCFunction)checkpoint_identities, METH_NOARGS, NULL},
    {"metadata", (PyCFunction)checkpoint_metadata, METH_NOARGS, NULL},
    {"select", (PyCFunction)checkpoint_select, METH_O, NULL},
    {"place", (PyCFunction)checkpoint_place, METH_O, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, checkpoint_new}, {Py_tp_dealloc, checkpoint_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec checkpoint_spec = {"tensorlift._native.Checkpoint", sizeof(checkpoint_object), 0, HANDLE_FLAGS, slots};
