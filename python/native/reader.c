/* Reader: a tl_reader, which keeps its checkpoint open. */
#include "native.h"

static PyObject *reader_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    checkpoint_object *source = NULL;
    if (!PyArg_ParseTuple(args, "O!", checkpoint_type, &source)) return NULL;
    reader_object *self = (reader_object *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->source = (checkpoint_object *)Py_NewRef(&source->base);
    call create;
    call_begin(&create);
    if (!call_end(&create, tl_reader_create(source->checkpoint, &self->reader, &create.error))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void reader_dealloc(reader_object *self) {
    PyThreadState *thread = PyEval_SaveThread();
    tl_reader_destroy(self->reader);
    PyEval_RestoreThread(thread);
    Py_DECREF(self->source);
    free_handle(&self->base);
}

static PyObject *reader_read(reader_object *self, PyObject *args) {
    PyObject *list = NULL;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &list)) return NULL;
    targets wanted;
    bool done = targets_read(list, self->source->checkpoint, &wanted);
    if (done) {
        call read;
        const tl_interrupt interrupt = call_interrupt(&read);
        call_begin(&read);
        done = call_end(&read, tl_reader_read(self->reader, wanted.items, wanted.count, &interrupt, &read.error));
    }
    targets_free(&wanted);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {{"read", (PyCFunction)reader_read, METH_VARARGS, NULL},
                                {"read_plain", (PyCFunction)(void (*)(void))reader_read_plain, METH_FASTCALL, NULL},
                                {0}};

static PyType_Slot slots[] = {{Py_tp_new, reader_new}, {Py_tp_dealloc, reader_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec reader_spec = {"tensorlift._native.Reader", sizeof(reader_object), 0, HANDLE_FLAGS, slots};
