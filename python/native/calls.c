/* Calling the library: the GIL, Ctrl-C and exceptions. */
#include "native.h"

void call_begin(call *self) {
    self->thread = PyEval_SaveThread();
}

bool call_end(call *self, tl_status status) {
    PyEval_RestoreThread(self->thread);
    if (PyErr_Occurred()) return false;
    if (status != TL_OK) raise_error(&self->error);
    return status == TL_OK;
}

static bool signal_raised(void *context) {
    call *self = context;
    PyEval_RestoreThread(self->thread);
    bool raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    self->thread = PyEval_SaveThread();
    return raised;
}

static unsigned long main_thread;

bool find_main_thread(void) {
    PyObject *threading = PyImport_ImportModule("threading");
    PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
    PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    if (ident) main_thread = PyLong_AsUnsignedLong(ident);
    Py_XDECREF(ident);
    Py_XDECREF(thread);
    Py_XDECREF(threading);
    return !PyErr_Occurred();
}

/* Only the main thread sees signals. Other threads avoid the GIL, since taking it while the interpreter
 * exits would end that thread in the middle of the library. */
tl_interrupt call_interrupt(call *self) {
    bool listens = PyThread_get_thread_ident() == main_thread;
    return (tl_interrupt){.check = listens ? signal_raised : NULL, .context = self};
}

static void report_progress(void *context, uint64_t done, uint64_t total) {
    call *self = context;
    PyEval_RestoreThread(self->thread);
    if (!PyErr_Occurred())
        Py_XDECREF(PyObject_CallFunction(self->progress, "KK", (unsigned long long)done, (unsigned long long)total));
    self->thread = PyEval_SaveThread();
}

tl_progress call_progress(call *self, PyObject *callback, tl_interrupt *interrupt) {
    const bool reports = callback != Py_None;
    self->progress = callback;
    *interrupt = reports ? (tl_interrupt){.check = signal_raised, .context = self} : call_interrupt(self);
    return (tl_progress){.report = reports ? report_progress : NULL, .context = self};
}

/* By name, since on Windows Python's numbers are not all the C library's. */
static const char *errno_of(tl_status code) {
    switch (code) {
    case TL_ERROR_NOT_FOUND: return "ENOENT";
    case TL_ERROR_PERMISSION: return "EACCES";
    case TL_ERROR_NO_SPACE: return "ENOSPC";
    case TL_ERROR_TIMEOUT: return "ETIMEDOUT";
    default: return NULL;
    }
}

static PyObject *type_of(tl_status code) {
    switch (code) {
    case TL_ERROR_ARGUMENT: return PyExc_ValueError;
    case TL_ERROR_MEMORY: return PyExc_MemoryError;
    default: return error_type;
    }
}

/* Given a number, OSError picks the subclass: FileNotFoundError, PermissionError or TimeoutError. */
static PyObject *os_error(const char *name, PyObject *message) {
    PyObject *module = PyImport_ImportModule("errno");
    PyObject *number = module ? PyObject_GetAttrString(module, name) : NULL;
    PyObject *exception = number ? PyObject_CallFunctionObjArgs(PyExc_OSError, number, message, NULL) : NULL;
    Py_XDECREF(number);
    Py_XDECREF(module);
    return exception;
}

PyObject *raise_error(const tl_error *error) {
    const char *name = errno_of(error->code);
    PyObject *message = string_from(error->message);
    if (!message) return NULL;
    PyObject *exception =
        name ? os_error(name, message) : PyObject_CallFunctionObjArgs(type_of(error->code), message, NULL);
    if (exception) PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    Py_DECREF(message);
    return NULL;
}

PyObject *redacted(PyObject *Py_UNUSED(module), PyObject *text) {
    PyObject *bytes = PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace");
    PyObject *copy = bytes ? PyByteArray_FromObject(bytes) : NULL; /* which may be written, and is terminated */
    Py_XDECREF(bytes);
    if (!copy) return NULL;
    if (PyByteArray_Size(copy)) tl_text_redact(PyByteArray_AsString(copy));
    PyObject *result = string_from(PyByteArray_AsString(copy));
    Py_DECREF(copy);
    return result;
}

void free_handle(PyObject *self) {
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}
