/* The commonest reads, each in one call: tensors as they are stored, into host memory that the framework allocates. */
#include "native.h"

enum { MAX_RANK = 8 };
enum { ENTRY_NAME, ENTRY_DTYPE, ENTRY_SHAPE, ENTRY_NUMBER = 4 };

static const double INTERRUPT_SECONDS = 0.05;

/* What NumPy documents for `__array_struct__`. */
typedef struct array_interface {
    int two, rank;
    char kind;
    int item_size, flags;
    void *shape, *strides, *data;
} array_interface;

PyObject *array_address(PyObject *Py_UNUSED(module), PyObject *array) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("__array_struct__"))) return NULL;
    PyObject *capsule = PyObject_GetAttr(array, name);
    const array_interface *described = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    PyObject *address = described ? PyLong_FromVoidPtr(described->data) : NULL;
    Py_XDECREF(capsule);
    return address;
}

/* How a framework makes tensors: the fields of `HostAllocator`. */
enum { DTYPES, EMPTY, ADDRESS, DEVICE };

/* A new reference; NULL with no exception if the framework's tensor would not be the stored bytes as they are. */
static PyObject *allocate_target(PyObject *allocator, PyObject *entry, PyObject *shape, tl_target *target) {
    PyObject *dtype = PyDict_GetItem(PyTuple_GetItem(allocator, DTYPES), PyTuple_GetItem(entry, ENTRY_DTYPE));
    if (!dtype) return NULL;
    PyObject *tensor = PyObject_CallFunctionObjArgs(PyTuple_GetItem(allocator, EMPTY), shape, dtype, NULL);
    PyObject *address = tensor ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(allocator, ADDRESS), tensor, NULL) : NULL;
    if (!address || !read_pointer(address, (void *)&target->memory.base) ||
        !read_pointer(PyTuple_GetItem(allocator, DEVICE), (void *)&target->memory.device))
        Py_CLEAR(tensor);
    Py_XDECREF(address);
    return tensor;
}

static const tl_tensor *tensor_of(const checkpoint_object *source, PyObject *entry, tl_target *target) {
    const tl_checkpoint_info *info = tl_checkpoint_describe(source->checkpoint);
    const size_t number =
        Py_IS_TYPE(entry, entry_type) ? PyLong_AsSize_t(PyTuple_GetItem(entry, ENTRY_NUMBER)) : SIZE_MAX;
    if (number >= info->tensor_count) {
        PyErr_SetString(PyExc_ValueError, "expected an entry of this checkpoint");
        return NULL;
    }
    *target = (tl_target){.tensor = number, .bytes = info->tensors[number]->bytes};
    return info->tensors[number];
}

static bool is_open_ended(PyObject *slice) {
    PyObject *stop = PyObject_GetAttrString(slice, "stop");
    Py_XDECREF(stop);
    return stop == Py_None;
}

/* Only for slices that lie within the tensor, count from its front and take something: all indexing rules agree on
 * those. Returns the result's shape, or NULL with no exception. */
static PyObject *read_slices(PyObject *index, const tl_tensor *tensor, tl_range *ranges, tl_target *target) {
    const bool many = PyTuple_CheckExact(index);
    const Py_ssize_t count = many ? PyTuple_Size(index) : 1;
    if (!tensor->bytes || tensor->rank > MAX_RANK || count > (Py_ssize_t)tensor->rank) return NULL;
    PyObject *shape = PyTuple_New(tensor->rank);
    for (Py_ssize_t i = 0; shape && i < (Py_ssize_t)tensor->rank; i++) {
        PyObject *item = i >= count ? NULL : many ? PyTuple_GetItem(index, i) : index;
        Py_ssize_t start = 0, stop = PY_SSIZE_T_MAX, step = 1;
        const bool unpacked = !item || (PySlice_Check(item) && PySlice_Unpack(item, &start, &stop, &step) == 0);
        tl_range *range = &ranges[i];
        *range = (tl_range){(uint64_t)start, (uint64_t)stop, 1};
        if (unpacked && stop == PY_SSIZE_T_MAX && (!item || is_open_ended(item))) range->stop = tensor->shape[i];
        const bool simple = unpacked && step == 1 && range->start < range->stop && range->stop <= tensor->shape[i];
        PyObject *size = simple ? PyLong_FromUnsignedLongLong(range->stop - range->start) : NULL;
        if (!size || PyTuple_SetItem(shape, i, size) < 0) Py_CLEAR(shape);
        target->bytes = target->bytes / tensor->shape[i] * (range->stop - range->start);
    }
    PyErr_Clear(); /* the general path meets the same mistake, and words it */
    target->slice = ranges;
    return shape;
}

PyObject *reader_read_plain(reader_object *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected an allocator, an entry and an index");
    PyObject *allocator = args[0], *entry = args[1], *index = args[2];
    tl_target target;
    tl_range ranges[MAX_RANK];
    const tl_tensor *stored = tensor_of(self->source, entry, &target);
    if (!stored) return NULL;
    PyObject *shape = index == Py_Ellipsis ? Py_NewRef(PyTuple_GetItem(entry, ENTRY_SHAPE))
                                           : read_slices(index, stored, ranges, &target);
    PyObject *tensor = shape ? allocate_target(allocator, entry, shape, &target) : NULL;
    Py_XDECREF(shape);
    if (!tensor) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);

    call read;
    const tl_interrupt interrupt = call_interrupt(&read);
    call_begin(&read);
    if (!call_end(&read, tl_reader_read(self->reader, &target, 1, &interrupt, &read.error))) Py_CLEAR(tensor);
    return tensor;
}

static tl_status load_and_wait(tl_transfer *transfer, const checkpoint_object *source, const targets *wanted,
                               const tl_interrupt *interrupt, tl_error *error) {
    tl_status status = tl_load(transfer, source->checkpoint, wanted->items, wanted->count, error);
    if (status != TL_OK) return status;
    do status = tl_transfer_wait(transfer, INTERRUPT_SECONDS, error);
    while (status == TL_PENDING && !(interrupt->check && interrupt->check(interrupt->context)));
    return status;
}

/* Returns the transfer's warnings. */
static PyObject *fill(const checkpoint_object *source, const targets *wanted) {
    const tl_transfer_options options = {.size = sizeof options};
    tl_transfer *transfer = NULL;
    tl_stats *stats = NULL;
    call read;
    const tl_interrupt interrupt = call_interrupt(&read);
    call_begin(&read);
    tl_status status = tl_transfer_create(((engine_object *)source->engine)->engine, &options, &transfer, &read.error);
    if (status == TL_OK) status = load_and_wait(transfer, source, wanted, &interrupt, &read.error);
    if (status == TL_OK) status = tl_transfer_stats(transfer, &stats, &read.error);
    tl_transfer_destroy(transfer);
    PyObject *warnings = call_end(&read, status) && stats ? strings_from(stats->warnings, stats->warning_count) : NULL;
    tl_free(stats);
    return warnings;
}

static bool add_tensor(const checkpoint_object *source, PyObject *allocator, PyObject *entry, tl_target *target,
                       PyObject *tensors) {
    PyObject *tensor = entry && tensor_of(source, entry, target)
                           ? allocate_target(allocator, entry, PyTuple_GetItem(entry, ENTRY_SHAPE), target)
                           : NULL;
    PyObject *name = tensor ? PyTuple_GetItem(entry, ENTRY_NAME) : NULL;
    const bool added = name && !PyDict_Contains(tensors, name) && PyDict_SetItem(tensors, name, tensor) == 0;
    Py_XDECREF(tensor);
    return added;
}

PyObject *read_plain(PyObject *Py_UNUSED(module), PyObject *args) {
    checkpoint_object *source = NULL;
    PyObject *allocator = NULL, *entries = NULL, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!O!O!", checkpoint_type, &source, &PyTuple_Type, &allocator, &PyList_Type, &entries))
        return NULL;
    targets wanted = {.count = (size_t)PyList_Size(entries)};
    wanted.items = allocate(wanted.count, sizeof *wanted.items);
    PyObject *tensors = wanted.items ? PyDict_New() : NULL;
    bool plain = tensors != NULL;
    for (size_t i = 0; plain && i < wanted.count; i++)
        plain = add_tensor(source, allocator, PyList_GetItem(entries, (Py_ssize_t)i), &wanted.items[i], tensors);
    if (plain)
        result = Py_BuildValue("ON", tensors, fill(source, &wanted));
    else if (!PyErr_Occurred())
        result = Py_NewRef(Py_None);
    Py_XDECREF(tensors);
    targets_free(&wanted);
    return result;
}
