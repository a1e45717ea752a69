/* Transfer: a tl_transfer, and the Python objects whose memory it uses. */
#include "native.h"

typedef struct transfer_object {
    PyObject base;
    tl_transfer *transfer;
    PyObject *engine;
    PyObject *owners; /* a list of all that must outlive the transfer */
    struct transfer_object *previous, *next;
} transfer_object;

/* The transfers that exist, under the GIL. */
static transfer_object *live_transfers;

/* The wait that this thread is in: `receive` runs inside it. */
static _Thread_local call *waiting;

/* Without this, workers would still be copying while the GPU driver's exit handler shuts the driver down. */
void stop_transfers(void) {
    for (transfer_object *each = live_transfers; each; each = each->next) tl_transfer_cancel(each->transfer);
    for (transfer_object *each = live_transfers; each; each = each->next)
        (void)tl_transfer_wait(each->transfer, 1, NULL);
}

/* The callback gets a copy, which is aligned and stays valid if a traceback keeps it. */
static bool receive(void *Py_UNUSED(context), const tl_piece *piece) {
    if (piece->context == Py_None) return true;
    call *wait = waiting;
    if (!wait) return false;
    PyEval_RestoreThread(wait->thread);
    PyObject *bytes = PyErr_Occurred() ? NULL : PyByteArray_FromStringAndSize(piece->bytes, (Py_ssize_t)piece->size);
    PyObject *result =
        bytes ? PyObject_CallFunction(piece->context, "KO", (unsigned long long)piece->offset, bytes) : NULL;
    bool received = result != NULL;
    Py_XDECREF(result);
    Py_XDECREF(bytes);
    wait->thread = PyEval_SaveThread();
    return received;
}

static PyObject *transfer_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    engine_object *engine = NULL;
    const char *io = NULL;
    unsigned long long total_bytes = 0;
    int background = 0;
    if (!PyArg_ParseTuple(args, "O!zKp", engine_type, &engine, &io, &total_bytes, &background)) return NULL;
    tl_transfer_options options = {.size = sizeof options,
                                   .priority = background ? TL_PRIORITY_BACKGROUND : TL_PRIORITY_NORMAL,
                                   .total_bytes = total_bytes,
                                   .receive = receive};
    tl_transfer *transfer = NULL;
    tl_error error;
    if (io && tl_io_parse(io, &options.io, &error) != TL_OK) return raise_error(&error);
    if (tl_transfer_create(engine->engine, &options, &transfer, &error) != TL_OK) return raise_error(&error);

    PyObject *owners = PyList_New(0);
    transfer_object *self = owners ? (transfer_object *)PyType_GenericAlloc(type, 0) : NULL;
    if (!self) {
        Py_XDECREF(owners);
        tl_transfer_destroy(transfer);
        return NULL;
    }
    self->transfer = transfer;
    self->engine = Py_NewRef((PyObject *)engine);
    self->owners = owners;
    self->next = live_transfers;
    if (live_transfers) live_transfers->previous = self;
    live_transfers = self;
    return &self->base;
}

static void transfer_dealloc(transfer_object *self) {
    *(self->previous ? &self->previous->next : &live_transfers) = self->next;
    if (self->next) self->next->previous = self->previous;
    PyThreadState *thread = PyEval_SaveThread();
    tl_transfer_destroy(self->transfer);
    PyEval_RestoreThread(thread);
    Py_DECREF(self->owners);
    Py_DECREF(self->engine);
    free_handle(&self->base);
}

/* A slice's numbers go to `ranges`, which may be reallocated: until targets_link, `slice` only marks that there is one.
 */
static bool target_read(PyObject *tuple, const tl_checkpoint_info *info, numbers *ranges, tl_target *target) {
    static const tl_range unlinked;
    Py_ssize_t tensor = 0;
    PyObject *slice = NULL, *place = NULL;
    int dtype = 0;
    unsigned long long bytes = 0;
    if (!tuple || !PyArg_ParseTuple(tuple, "nOiKO&O&O", &tensor, &slice, &dtype, &bytes, read_pointer,
                                    &target->memory.device, read_pointer, &target->memory.stream, &place))
        return false;
    target->tensor = (size_t)tensor;
    target->dtype = (tl_dtype)dtype;
    target->bytes = bytes;
    if (!target->memory.device)
        target->context = place;
    else if (!read_pointer(place, (void *)&target->memory.base))
        return false;
    if (slice == Py_None) return true;
    if (target->tensor >= info->tensor_count || PyTuple_Size(slice) != 3 * (Py_ssize_t)info->tensors[tensor]->rank) {
        PyErr_SetString(PyExc_ValueError, "a slice needs a start, a stop and a step for each dimension");
        return false;
    }
    target->slice = &unlinked;
    return numbers_append(ranges, slice);
}

static void targets_link(targets *self, const tl_checkpoint_info *info) {
    const tl_range *next = (const tl_range *)self->ranges.items;
    for (size_t i = 0; i < self->count; i++) {
        if (!self->items[i].slice) continue;
        self->items[i].slice = next;
        next += info->tensors[self->items[i].tensor]->rank;
    }
}

bool targets_read(PyObject *list, const tl_checkpoint *checkpoint, targets *out) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(checkpoint);
    *out = (targets){.count = (size_t)PyList_Size(list)};
    out->items = allocate(out->count, sizeof *out->items);
    if (!out->items) return false;
    for (size_t i = 0; i < out->count; i++)
        if (!target_read(PyList_GetItem(list, (Py_ssize_t)i), info, &out->ranges, &out->items[i])) return false;
    targets_link(out, info);
    return true;
}

void targets_free(targets *self) {
    PyMem_Free(self->ranges.items);
    PyMem_Free(self->items);
}

static PyObject *transfer_load(transfer_object *self, PyObject *args) {
    checkpoint_object *source = NULL;
    PyObject *list = NULL, *owners = NULL;
    if (!PyArg_ParseTuple(args, "O!O!O", checkpoint_type, &source, &PyList_Type, &list, &owners)) return NULL;
    if (PyList_Append(self->owners, args) < 0) return NULL;
    targets wanted;
    bool added = targets_read(list, source->checkpoint, &wanted);
    if (added) {
        call load;
        call_begin(&load);
        added = call_end(&load, tl_load(self->transfer, source->checkpoint, wanted.items, wanted.count, &load.error));
    }
    targets_free(&wanted);
    return added ? Py_NewRef(Py_None) : NULL;
}

static bool source_read(PyObject *tuple, tl_source *source) {
    Py_ssize_t tensor = 0;
    unsigned long long offset = 0, bytes = 0;
    if (!tuple || !PyArg_ParseTuple(tuple, "nKKO&O&O&", &tensor, &offset, &bytes, read_pointer, &source->memory.device,
                                    read_pointer, &source->memory.stream, read_pointer, &source->memory.base))
        return false;
    source->tensor = (size_t)tensor;
    source->offset = offset;
    source->bytes = bytes;
    return true;
}

static PyObject *transfer_save(transfer_object *self, PyObject *args) {
    writer_object *writer = NULL;
    PyObject *list = NULL, *owners = NULL;
    if (!PyArg_ParseTuple(args, "O!O!O", writer_type, &writer, &PyList_Type, &list, &owners)) return NULL;
    if (PyList_Append(self->owners, args) < 0) return NULL;
    size_t count = (size_t)PyList_Size(list);
    tl_source *sources = allocate(count, sizeof *sources);
    bool added = sources != NULL;
    for (size_t i = 0; added && i < count; i++) added = source_read(PyList_GetItem(list, (Py_ssize_t)i), &sources[i]);
    if (added) {
        call save;
        call_begin(&save);
        added = call_end(&save, tl_save(self->transfer, writer->writer, sources, count, &save.error));
    }
    PyMem_Free(sources);
    return added ? Py_NewRef(Py_None) : NULL;
}

static bool copy_read(PyObject *tuple, tl_copy *copy) {
    unsigned long long bytes = 0;
    if (!tuple ||
        !PyArg_ParseTuple(tuple, "O&KO&O&O&", read_pointer, &copy->host, &bytes, read_pointer, &copy->memory.device,
                          read_pointer, &copy->memory.stream, read_pointer, &copy->memory.base))
        return false;
    copy->bytes = bytes;
    return true;
}

static PyObject *transfer_upload(transfer_object *self, PyObject *args) {
    PyObject *list = NULL, *owners = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &list, &owners)) return NULL;
    if (PyList_Append(self->owners, owners) < 0) return NULL;
    size_t count = (size_t)PyList_Size(list);
    tl_copy *copies = allocate(count, sizeof *copies);
    bool added = copies != NULL;
    for (size_t i = 0; added && i < count; i++) added = copy_read(PyList_GetItem(list, (Py_ssize_t)i), &copies[i]);
    if (added) {
        call upload;
        call_begin(&upload);
        added = call_end(&upload, tl_upload(self->transfer, copies, count, &upload.error));
    }
    PyMem_Free(copies);
    return added ? Py_NewRef(Py_None) : NULL;
}

static PyObject *transfer_wait(transfer_object *self, PyObject *args) {
    double seconds = 0;
    PyObject *batch = NULL;
    if (!PyArg_ParseTuple(args, "dO", &seconds, &batch)) return NULL;
    bool whole = batch == Py_None;
    uint64_t number = whole ? 0 : PyLong_AsUnsignedLongLong(batch);
    if (PyErr_Occurred()) return NULL;

    call wait, *outer = waiting;
    waiting = &wait;
    call_begin(&wait);
    tl_status status = whole ? tl_transfer_wait(self->transfer, seconds, &wait.error)
                             : tl_transfer_wait_batch(self->transfer, number, seconds, &wait.error);
    waiting = outer;
    return call_end(&wait, status == TL_PENDING ? TL_OK : status) ? PyBool_FromLong(status == TL_OK) : NULL;
}

static PyObject *transfer_stats(transfer_object *self, PyObject *Py_UNUSED(args)) {
    tl_stats *stats = NULL;
    tl_error error;
    if (tl_transfer_stats(self->transfer, &stats, &error) != TL_OK) return raise_error(&error);
    PyObject *result = stats_from(stats);
    tl_free(stats);
    return result;
}

static PyObject *transfer_warnings(transfer_object *self, PyObject *Py_UNUSED(args)) {
    tl_stats *stats = NULL;
    tl_error error;
    if (tl_transfer_stats(self->transfer, &stats, &error) != TL_OK) return raise_error(&error);
    PyObject *result = strings_from(stats->warnings, stats->warning_count);
    tl_free(stats);
    return result;
}

static PyMethodDef methods[] = {
    {"warnings", (PyCFunction)transfer_warnings, METH_NOARGS, NULL},
    {"load", (PyCFunction)transfer_load, METH_VARARGS, NULL},
    {"save", (PyCFunction)transfer_save, METH_VARARGS, NULL},
    {"upload", (PyCFunction)transfer_upload, METH_VARARGS, NULL},
    {"wait", (PyCFunction)transfer_wait, METH_VARARGS, NULL},
    {"stats", (PyCFunction)transfer_stats, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, transfer_new}, {Py_tp_dealloc, transfer_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec transfer_spec = {"tensorlift._native.Transfer", sizeof(transfer_object), 0, HANDLE_FLAGS, slots};
