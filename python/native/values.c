/* Strings, numbers and lists, between C and Python. */
#include "native.h"

#include <string.h>

void *allocate(size_t count, size_t size) {
    void *items = PyMem_Calloc(count, size);
    if (!items) PyErr_NoMemory();
    return items;
}

int read_pointer(PyObject *number, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

PyObject *text_from(const char *text, size_t size) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)size, "surrogateescape");
}

PyObject *string_from(const char *text) {
    return text_from(text, strlen(text));
}

PyObject *list_from(const void *items, size_t count, PyObject *(*make)(const void *items, size_t index)) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = make(items, i);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) Py_CLEAR(list);
    }
    return list;
}

static PyObject *string_at(const void *items, size_t index) {
    return string_from(((const char *const *)items)[index]);
}

PyObject *strings_from(const char *const *items, size_t count) {
    return list_from((const void *)items, count, string_at);
}

static PyObject *path_at(const void *stats, size_t index) {
    const tl_path *path = ((const tl_stats *)stats)->paths[index];
    return Py_BuildValue("{ss sN sN sK sK sd}", "io", path->io, "reason", string_from(path->reason), "written",
                         PyBool_FromLong(path->written), "bytes", (unsigned long long)path->bytes, "requests",
                         (unsigned long long)path->requests, "seconds", path->seconds);
}

PyObject *stats_from(const tl_stats *stats) {
    return Py_BuildValue("{sK sK sK sK sd sN sN}", "transfers", (unsigned long long)stats->transfers, "bytes",
                         (unsigned long long)stats->bytes, "bytes_queued", (unsigned long long)stats->bytes_queued,
                         "staging_bytes", (unsigned long long)stats->staging_bytes, "seconds", stats->seconds, "paths",
                         list_from(stats, stats->path_count, path_at), "warnings",
                         strings_from(stats->warnings, stats->warning_count));
}

static PyObject *encoded_at(const void *list, size_t index) {
    PyObject *item = PyList_GetItem((PyObject *)list, (Py_ssize_t)index);
    if (!item) return NULL;
    if (!PyUnicode_Check(item)) return PyErr_Format(PyExc_TypeError, "expected a string, not %R", item);
    return PyUnicode_AsEncodedString(item, "utf-8", "surrogateescape");
}

bool strings_read(PyObject *list, strings *out) {
    *out = (strings){0};
    Py_ssize_t count = PyList_Size(list);
    if (count < 0) return false;
    out->count = (size_t)count;
    out->owner = list_from(list, out->count, encoded_at);
    out->items = out->owner ? (const char **)allocate(out->count, sizeof *out->items) : NULL;
    if (!out->items) return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        char *text = NULL;
        if (PyBytes_AsStringAndSize(PyList_GetItem(out->owner, i), &text, NULL) < 0) {
            PyErr_Clear();
            PyErr_Format(PyExc_ValueError, "%R holds a zero character. Remove it.", PyList_GetItem(list, i));
            return false;
        }
        out->items[i] = text;
    }
    return true;
}

void strings_free(strings *self) {
    PyMem_Free((void *)self->items);
    Py_XDECREF(self->owner);
}

bool numbers_append(numbers *self, PyObject *tuple) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0) return false;
    if (self->count + (size_t)count >= self->capacity) {
        size_t capacity = 2 * (self->count + (size_t)count) + 1;
        uint64_t *items = PyMem_Realloc(self->items, capacity * sizeof *items);
        if (!items) {
            PyErr_NoMemory();
            return false;
        }
        self->items = items;
        self->capacity = capacity;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        self->items[self->count++] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(tuple, i));
        if (PyErr_Occurred()) return false;
    }
    return true;
}
