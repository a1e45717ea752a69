/* Streamer: a tl_streamer, whose slots come from a Python object. */
#include "native.h"

/* How often a wait for a block checks for signals. */
static const double WAIT_SECONDS = 0.05;

enum { EXIT_WAIT_MICROSECONDS = 1000000 };

typedef struct streamer_object {
    PyObject base;
    tl_streamer *streamer;
    tl_device *device;
    PyObject *engine, *allocator;
    PyObject *checkpoints;   /* by the number of the model's first block */
    call *current_call;      /* the allocator may be called during this; NULL after Python exits */
    PyThread_type_lock busy; /* held while a thread is in the library */
    struct streamer_object *previous, *next;
} streamer_object;

/* Guarded by the GIL. */
static streamer_object *live_streamers;

/* Transfers in flight must end before the GPU driver's exit handler runs. A daemon thread soon leaves the library for
 * good, but one that Python ended in a callback never does: hence the timeout. */
void stop_streamers(void) {
    for (streamer_object *each = live_streamers; each; each = each->next) {
        if (PyThread_acquire_lock_timed(each->busy, EXIT_WAIT_MICROSECONDS, 0) != PY_LOCK_ACQUIRED) continue;
        each->current_call = NULL;
        tl_streamer_destroy(each->streamer);
    }
    live_streamers = NULL;
}

typedef struct exception {
    PyObject *type, *value, *traceback;
} exception;

/* The library continues after a callback raises, so later callbacks run with that exception saved. A pending signal's
 * is saved too: it would interrupt the allocator, and leak a slot or look like a lack of memory. */
static exception callback_begin(streamer_object *self) {
    exception earlier = {0};
    PyEval_RestoreThread(self->current_call->thread);
    if (!PyErr_Occurred()) (void)PyErr_CheckSignals();
    PyErr_Fetch(&earlier.type, &earlier.value, &earlier.traceback);
    return earlier;
}

static void callback_end(streamer_object *self, exception earlier, PyObject *result) {
    Py_XDECREF(result);
    if (earlier.type) PyErr_Restore(earlier.type, earlier.value, earlier.traceback);
    self->current_call->thread = PyEval_SaveThread();
}

static bool allocate_slot(void *context, uint64_t bytes, tl_memory *memory) {
    streamer_object *self = context;
    const exception earlier = callback_begin(self);
    PyObject *result = PyObject_CallMethod(self->allocator, "allocate", "K", (unsigned long long)bytes);
    const bool allocated = result && result != Py_None &&
                           PyArg_ParseTuple(result, "O&O&", read_pointer, &memory->base, read_pointer, &memory->stream);
    callback_end(self, earlier, result);
    return allocated;
}

static void release_slot(void *context, tl_memory memory) {
    streamer_object *self = context;
    if (!self->current_call) return;
    const unsigned long long base = (uintptr_t)memory.base, stream = (uintptr_t)memory.stream;
    const exception earlier = callback_begin(self);
    callback_end(self, earlier, PyObject_CallMethod(self->allocator, "release", "KK", base, stream));
}

static uint64_t free_bytes(void *context) {
    streamer_object *self = context;
    const exception earlier = callback_begin(self);
    PyObject *result = PyObject_CallMethod(self->allocator, "free_bytes", NULL);
    const uint64_t bytes = result ? PyLong_AsUnsignedLongLongMask(result) : 0;
    callback_end(self, earlier, result);
    return bytes;
}

static bool enter(streamer_object *self, call *started) {
    if (self->current_call) {
        PyErr_SetString(PyExc_RuntimeError, "the streamer is in the middle of another call");
        return false;
    }
    self->current_call = started;
    PyThread_acquire_lock(self->busy, WAIT_LOCK);
    call_begin(started);
    return true;
}

static bool leave(streamer_object *self, tl_status status) {
    call *ended = self->current_call;
    PyThread_release_lock(self->busy);
    const bool succeeded = call_end(ended, status);
    self->current_call = NULL;
    return succeeded;
}

static PyObject *none_if(bool succeeded) {
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

static PyObject *streamer_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    engine_object *engine = NULL;
    tl_device *device = NULL;
    const char *io = NULL;
    PyObject *allocator = NULL;
    tl_streamer_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "O!O&KKzO", engine_type, &engine, read_pointer, &device, &options.budget.vram,
                          &options.budget.ram, &io, &allocator))
        return NULL;
    tl_error error;
    if (io && tl_io_parse(io, &options.io, &error) != TL_OK) return raise_error(&error);
    PyThread_type_lock busy = PyThread_allocate_lock();
    if (!busy) return PyErr_NoMemory();
    PyObject *checkpoints = PyDict_New();
    streamer_object *self = checkpoints ? (streamer_object *)PyType_GenericAlloc(type, 0) : NULL;
    if (!self) {
        Py_XDECREF(checkpoints);
        PyThread_free_lock(busy);
        return NULL;
    }
    self->busy = busy;
    self->device = device;
    self->engine = Py_NewRef((PyObject *)engine);
    self->allocator = Py_NewRef(allocator);
    self->checkpoints = checkpoints;
    self->next = live_streamers;
    if (live_streamers) live_streamers->previous = self;
    live_streamers = self;

    options.allocator = (tl_slot_allocator){allocate_slot, release_slot, free_bytes, self};
    if (tl_streamer_create(device, &options, &self->streamer, &error) == TL_OK) return &self->base;
    self->streamer = NULL;
    Py_DECREF(self);
    return raise_error(&error);
}

/* The allocator owns the slots, so it need not be called. */
static void streamer_dealloc(streamer_object *self) {
    *(self->previous ? &self->previous->next : &live_streamers) = self->next;
    if (self->next) self->next->previous = self->previous;
    PyThreadState *thread = PyEval_SaveThread();
    tl_streamer_destroy(self->streamer);
    PyEval_RestoreThread(thread);
    PyThread_free_lock(self->busy);
    Py_DECREF(self->checkpoints);
    Py_DECREF(self->allocator);
    Py_DECREF(self->engine);
    free_handle(&self->base);
}

_Static_assert(sizeof(size_t) == sizeof(uint64_t), "`numbers` are passed as parts");

static bool block_read(PyObject *tuple, const tl_checkpoint *checkpoint, tl_block *block, targets *wanted,
                       numbers *owners) {
    PyObject *list = NULL, *target_parts = NULL;
    int is_lookup = 0;
    if (!tuple ||
        !PyArg_ParseTuple(tuple, "sO!KI|nO!p", &block->name, &PyList_Type, &list, &block->scratch, &block->depth,
                          &block->parts, &PyTuple_Type, &target_parts, &is_lookup) ||
        !targets_read(list, checkpoint, wanted) || (target_parts && !numbers_append(owners, target_parts)))
        return false;
    block->target_parts = owners->count == wanted->count ? (const size_t *)owners->items : NULL;
    block->is_lookup = is_lookup;
    for (size_t i = 0; i < wanted->count; i++)
        wanted->items[i].memory = (tl_memory){.offset = (uintptr_t)wanted->items[i].memory.base};
    block->targets = wanted->items;
    block->target_count = wanted->count;
    return true;
}

/* Removes the model again if its checkpoint cannot be kept alive. */
static PyObject *keep_checkpoint(streamer_object *self, size_t first, PyObject *checkpoint) {
    PyObject *number = PyLong_FromSize_t(first);
    if (number && PyDict_SetItem(self->checkpoints, number, checkpoint) == 0) return number;
    Py_XDECREF(number);
    call remove;
    if (enter(self, &remove)) leave(self, tl_streamer_remove(self->streamer, first, &remove.error));
    return NULL;
}

static PyObject *streamer_add(streamer_object *self, PyObject *args) {
    const char *name = NULL;
    checkpoint_object *source = NULL;
    PyObject *list = NULL;
    if (!PyArg_ParseTuple(args, "sO!O!", &name, checkpoint_type, &source, &PyList_Type, &list)) return NULL;
    size_t count = (size_t)PyList_Size(list), first = 0;
    tl_block *blocks = allocate(count, sizeof *blocks);
    targets *wanted = blocks ? allocate(count, sizeof *wanted) : NULL;
    numbers *owners = wanted ? allocate(count, sizeof *owners) : NULL;
    bool added = owners != NULL;
    for (size_t i = 0; added && i < count; i++)
        added = block_read(PyList_GetItem(list, (Py_ssize_t)i), source->checkpoint, &blocks[i], &wanted[i], &owners[i]);
    call add;
    added = added && enter(self, &add) &&
            leave(self, tl_streamer_add(self->streamer, name, source->checkpoint, blocks, count, &first, &add.error));
    for (size_t i = 0; wanted && i < count; i++) targets_free(&wanted[i]);
    for (size_t i = 0; owners && i < count; i++) PyMem_Free(owners[i].items);
    PyMem_Free(owners);
    PyMem_Free(wanted);
    PyMem_Free(blocks);
    return added ? keep_checkpoint(self, first, &source->base) : NULL;
}

static PyObject *streamer_remove(streamer_object *self, PyObject *number) {
    const size_t first = PyLong_AsSize_t(number);
    call remove;
    return none_if(!PyErr_Occurred() && enter(self, &remove) &&
                   leave(self, tl_streamer_remove(self->streamer, first, &remove.error)) &&
                   PyDict_DelItem(self->checkpoints, number) == 0);
}

static PyObject *streamer_prefetch(streamer_object *self, PyObject *number) {
    const size_t block = PyLong_AsSize_t(number);
    call prefetch;
    return none_if(!PyErr_Occurred() && enter(self, &prefetch) &&
                   leave(self, tl_streamer_prefetch(self->streamer, block, &prefetch.error)));
}

static PyObject *streamer_claim(streamer_object *self, PyObject *number) {
    const size_t block = PyLong_AsSize_t(number);
    bool claimed = false;
    call claim;
    const bool ok = !PyErr_Occurred() && enter(self, &claim) &&
                    leave(self, tl_streamer_claim(self->streamer, block, &claimed, &claim.error));
    return ok ? PyBool_FromLong(claimed) : NULL;
}

static PyObject *streamer_replace(streamer_object *self, PyObject *args) {
    Py_ssize_t block = 0;
    tl_memory memory = {0};
    unsigned long long bytes = 0;
    call replace;
    return none_if(
        PyArg_ParseTuple(args, "nO&O&K", &block, read_pointer, &memory.base, read_pointer, &memory.stream, &bytes) &&
        enter(self, &replace) &&
        leave(self, tl_streamer_replace(self->streamer, (size_t)block, memory, bytes, &replace.error)));
}

static PyObject *streamer_evict(streamer_object *self, PyObject *number) {
    const size_t block = PyLong_AsSize_t(number);
    call evict;
    return none_if(!PyErr_Occurred() && enter(self, &evict) &&
                   leave(self, tl_streamer_evict(self->streamer, block, &evict.error)));
}

/* A signal that came during the wait would raise as the call returns, before the caller knows that it holds a block. */
static PyObject *address_or_release(streamer_object *self, size_t block, tl_status status, tl_memory memory) {
    call release;
    PyObject *address = PyErr_Occurred() ? NULL : PyLong_FromVoidPtr(memory.base);
    if (!address && status == TL_OK && enter(self, &release))
        leave(self, tl_streamer_release(self->streamer, block, memory.stream, false, &release.error));
    return address;
}

static PyObject *streamer_acquire(streamer_object *self, PyObject *number) {
    const size_t block = PyLong_AsSize_t(number);
    tl_memory memory = {0};
    call acquire;
    tl_status status = TL_PENDING;
    while (status == TL_PENDING && !PyErr_Occurred() && enter(self, &acquire)) {
        status = tl_streamer_acquire(self->streamer, block, WAIT_SECONDS, &memory, &acquire.error);
        if (leave(self, status == TL_PENDING ? TL_OK : status)) (void)PyErr_CheckSignals();
    }
    return address_or_release(self, block, status, memory);
}

static PyObject *streamer_acquire_parts(streamer_object *self, PyObject *args) {
    Py_ssize_t block = 0;
    PyObject *tuple = NULL;
    void *stream = NULL;
    numbers parts = {0};
    tl_memory memory = {0};
    call acquire;
    const tl_interrupt interrupt = call_interrupt(&acquire);
    tl_status status = TL_PENDING;
    if (PyArg_ParseTuple(args, "nO!O&", &block, &PyTuple_Type, &tuple, read_pointer, &stream) &&
        numbers_append(&parts, tuple) && enter(self, &acquire)) {
        status = tl_streamer_acquire_parts(self->streamer, (size_t)block, (const size_t *)parts.items, parts.count,
                                           stream, &interrupt, &memory, &acquire.error);
        if (leave(self, status)) (void)PyErr_CheckSignals();
    }
    PyMem_Free(parts.items);
    return address_or_release(self, (size_t)block, status, memory);
}

static PyObject *streamer_read_parts(streamer_object *self, PyObject *args) {
    Py_ssize_t block = 0;
    PyObject *tuple = NULL;
    numbers parts = {0};
    tl_memory into = {.device = self->device};
    call read;
    const tl_interrupt interrupt = call_interrupt(&read);
    const bool ok = PyArg_ParseTuple(args, "nO!O&O&", &block, &PyTuple_Type, &tuple, read_pointer, &into.base,
                                     read_pointer, &into.stream) &&
                    numbers_append(&parts, tuple) && enter(self, &read) &&
                    leave(self, tl_streamer_read_parts(self->streamer, (size_t)block, (const size_t *)parts.items,
                                                       parts.count, into, &interrupt, &read.error));
    PyMem_Free(parts.items);
    return none_if(ok);
}

static PyObject *streamer_stays(streamer_object *self, PyObject *number) {
    const size_t block = PyLong_AsSize_t(number);
    tl_tier tier = TL_TIER_STORAGE;
    call ask;
    const bool ok = !PyErr_Occurred() && enter(self, &ask) &&
                    leave(self, tl_streamer_tier(self->streamer, block, &tier, &ask.error));
    return ok ? PyBool_FromLong(tier == TL_TIER_DEVICE) : NULL;
}

static PyObject *streamer_release(streamer_object *self, PyObject *args) {
    Py_ssize_t block = 0;
    void *stream = NULL;
    int retire = 0;
    call release;
    return none_if(PyArg_ParseTuple(args, "nO&p", &block, read_pointer, &stream, &retire) && enter(self, &release) &&
                   leave(self, tl_streamer_release(self->streamer, (size_t)block, stream, retire, &release.error)));
}

/* The fields of a Repeat, which _stream/repeats.py makes and describes. */
enum { TRY_LOCK, UNLOCK, VALID, BEFORE, BLOCKS, STREAM, SWAPS, CLEAN_UP, AFTER, REVIEW };
enum { SWAP_DICT, SWAP_KEY, BETWEEN_CALLS, DURING_CALL };
enum { BLOCK_NUMBER, BLOCK_ADDRESS, BLOCK_MUST_STAY };

/* It runs even while an exception is set, which then prevails. */
static void call_always(PyObject *function) {
    exception earlier = {0};
    PyErr_Fetch(&earlier.type, &earlier.value, &earlier.traceback);
    Py_XDECREF(PyObject_CallNoArgs(function));
    if (earlier.type) PyErr_Restore(earlier.type, earlier.value, earlier.traceback);
}

static bool checks_hold(PyObject *checks) {
    bool hold = true;
    for (Py_ssize_t i = 0, count = PyTuple_Size(checks); hold && i < count; i++) {
        PyObject *check = PyTuple_GetItem(checks, i), *found = PyObject_CallNoArgs(PyTuple_GetItem(check, 0));
        hold = found && PyObject_RichCompareBool(found, PyTuple_GetItem(check, 1), Py_EQ) == 1;
        Py_XDECREF(found);
    }
    return hold;
}

static bool swap_is(PyObject *swap, Py_ssize_t state) {
    return PyDict_GetItem(PyTuple_GetItem(swap, SWAP_DICT), PyTuple_GetItem(swap, SWAP_KEY)) ==
           PyTuple_GetItem(swap, state);
}

static bool can_swap(PyObject *swaps) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(swaps); i < count; i++)
        if (!swap_is(PyTuple_GetItem(swaps, i), BETWEEN_CALLS)) return false;
    return true;
}

/* A value that the call has replaced stays. The keys exist, so this cannot fail. */
static void swap_all(PyObject *swaps, Py_ssize_t from, Py_ssize_t to) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(swaps); i < count; i++) {
        PyObject *swap = PyTuple_GetItem(swaps, i);
        if (swap_is(swap, from))
            (void)PyDict_SetItem(PyTuple_GetItem(swap, SWAP_DICT), PyTuple_GetItem(swap, SWAP_KEY),
                                 PyTuple_GetItem(swap, to));
    }
}

/* Never waits: a block that is not where it was, and any failure, are left to the usual path. */
static bool acquire_again(streamer_object *self, PyObject *block, void *stream) {
    const size_t number = PyLong_AsSize_t(PyTuple_GetItem(block, BLOCK_NUMBER));
    const void *address = PyLong_AsVoidPtr(PyTuple_GetItem(block, BLOCK_ADDRESS));
    const bool must_stay = PyTuple_GetItem(block, BLOCK_MUST_STAY) == Py_True;
    tl_tier tier = TL_TIER_DEVICE;
    tl_memory memory = {0};
    call acquire;
    if (!enter(self, &acquire)) return false;
    bool held = (!must_stay || tl_streamer_tier(self->streamer, number, &tier, NULL) == TL_OK) &&
                tier == TL_TIER_DEVICE && tl_streamer_acquire(self->streamer, number, 0, &memory, NULL) == TL_OK;
    if (held && memory.base != address) {
        (void)tl_streamer_release(self->streamer, number, stream, false, NULL);
        held = false;
    }
    leave(self, TL_OK);
    return held;
}

static void release_again(streamer_object *self, PyObject *block, void *stream) {
    const size_t number = PyLong_AsSize_t(PyTuple_GetItem(block, BLOCK_NUMBER));
    call release;
    if (enter(self, &release)) leave(self, tl_streamer_release(self->streamer, number, stream, true, &release.error));
}

/* Gives `repeat` if nothing was called. No signal handler runs between a step and the one that undoes it. */
static PyObject *repeat_locked(streamer_object *self, PyObject *repeat, PyObject *function, PyObject *args,
                               PyObject *keywords) {
    PyObject *valid = PyTuple_GetItem(repeat, VALID), *blocks = PyTuple_GetItem(repeat, BLOCKS);
    PyObject *swaps = PyTuple_GetItem(repeat, SWAPS), *result = NULL;
    void *stream = PyLong_AsVoidPtr(PyTuple_GetItem(repeat, STREAM));
    bool applies = can_swap(swaps) && checks_hold(PyTuple_GetItem(repeat, BEFORE)) && PyList_Size(valid);
    Py_ssize_t held = 0;
    while (applies && held < PyTuple_Size(blocks)) {
        applies = acquire_again(self, PyTuple_GetItem(blocks, held), stream);
        held += applies;
        applies = applies && !PyErr_Occurred() && PyList_Size(valid);
    }
    if (applies) {
        swap_all(swaps, BETWEEN_CALLS, DURING_CALL);
        result = PyObject_Call(function, args, keywords);
        exception raised = {0};
        PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
        swap_all(swaps, DURING_CALL, BETWEEN_CALLS);
        PyErr_Restore(raised.type, raised.value, raised.traceback);
        call_always(PyTuple_GetItem(repeat, CLEAN_UP));
    }
    while (held) release_again(self, PyTuple_GetItem(blocks, --held), stream);

    /* After an exception, the next call finds what has changed. */
    if (result && !PyErr_Occurred() && !checks_hold(PyTuple_GetItem(repeat, AFTER)))
        call_always(PyTuple_GetItem(repeat, REVIEW));
    return applies ? result : Py_NewRef(repeat);
}

static PyObject *streamer_repeat(streamer_object *self, PyObject *args) {
    PyObject *repeat = NULL, *function = NULL, *positional = NULL, *keywords = NULL;
    if (!PyArg_UnpackTuple(args, "repeat", 4, 4, &repeat, &function, &positional, &keywords)) return NULL;
    PyObject *locked = PyObject_CallNoArgs(PyTuple_GetItem(repeat, TRY_LOCK));
    Py_XDECREF(locked);
    if (locked != Py_True) return locked ? Py_NewRef(repeat) : NULL;
    PyObject *result = repeat_locked(self, repeat, function, positional, keywords);
    call_always(PyTuple_GetItem(repeat, UNLOCK));
    if (PyErr_Occurred()) Py_CLEAR(result);
    return result;
}

static PyObject *with_budget(streamer_object *self, PyObject *args,
                             tl_status (*apply)(tl_streamer *, tl_budget, tl_error *)) {
    tl_budget budget = {0};
    call change;
    return none_if(PyArg_ParseTuple(args, "KK", &budget.vram, &budget.ram) && enter(self, &change) &&
                   leave(self, apply(self->streamer, budget, &change.error)));
}

static PyObject *streamer_resize(streamer_object *self, PyObject *args) {
    return with_budget(self, args, tl_streamer_resize);
}

static PyObject *streamer_trim(streamer_object *self, PyObject *args) {
    return with_budget(self, args, tl_streamer_trim);
}

static PyObject *block_at(const void *report, size_t index) {
    static const char *const tiers[] = {[TL_TIER_STORAGE] = "storage",
                                        [TL_TIER_RAM] = "ram",
                                        [TL_TIER_ROUTED] = "routed",
                                        [TL_TIER_DEVICE] = "device",
                                        [TL_TIER_COMPRESSED] = "compressed"};
    const tl_block_report *block = ((const tl_streamer_report *)report)->blocks[index];
    return Py_BuildValue("{sn sN sN sK ss ss sK sd}", "number", (Py_ssize_t)block->number, "model",
                         string_from(block->model), "name", string_from(block->name), "bytes", block->bytes, "planned",
                         tiers[block->planned], "current", tiers[block->current], "uses", block->uses, "waited_seconds",
                         block->waited_seconds);
}

static PyObject *budget_from(tl_budget budget) {
    return Py_BuildValue("{sK sK}", "vram", budget.vram, "ram", budget.ram);
}

static PyObject *routed_from(tl_routed_report routed) {
    return Py_BuildValue("{sK sK sK sK sK}", "from_device", routed.from_device, "from_ram", routed.from_ram,
                         "from_storage", routed.from_storage, "bytes", routed.bytes, "passes", routed.passes);
}

static PyObject *report_from(const tl_streamer_report *report) {
    return Py_BuildValue("{sN sN sK sN sK sK sK sK sd sd sN sN sN}", "budget", budget_from(report->budget), "used",
                         budget_from(report->used), "least_vram", report->least_vram, "blocks",
                         list_from(report, report->block_count, block_at), "bytes_from_ram", report->bytes_from_ram,
                         "bytes_from_storage", report->bytes_from_storage, "bytes_unused", report->bytes_unused,
                         "surprises", report->surprises, "seconds", report->seconds, "waited_seconds",
                         report->waited_seconds, "warnings", strings_from(report->warnings, report->warning_count),
                         "text", string_from(report->text), "routed", routed_from(report->routed));
}

static PyObject *streamer_describe(streamer_object *self, PyObject *Py_UNUSED(args)) {
    tl_streamer_report *report = NULL;
    call describe;
    const bool described =
        enter(self, &describe) && leave(self, tl_streamer_stats(self->streamer, &report, &describe.error));
    PyObject *result = described ? report_from(report) : NULL;
    tl_free(report);
    return result;
}

static PyMethodDef methods[] = {
    {"add", (PyCFunction)streamer_add, METH_VARARGS, NULL},
    {"remove", (PyCFunction)streamer_remove, METH_O, NULL},
    {"claim", (PyCFunction)streamer_claim, METH_O, NULL},
    {"replace", (PyCFunction)streamer_replace, METH_VARARGS, NULL},
    {"evict", (PyCFunction)streamer_evict, METH_O, NULL},
    {"prefetch", (PyCFunction)streamer_prefetch, METH_O, NULL},
    {"acquire", (PyCFunction)streamer_acquire, METH_O, NULL},
    {"acquire_parts", (PyCFunction)streamer_acquire_parts, METH_VARARGS, NULL},
    {"read_parts", (PyCFunction)streamer_read_parts, METH_VARARGS, NULL},
    {"stays", (PyCFunction)streamer_stays, METH_O, NULL},
    {"release", (PyCFunction)streamer_release, METH_VARARGS, NULL},
    {"repeat", (PyCFunction)streamer_repeat, METH_VARARGS, NULL},
    {"resize", (PyCFunction)streamer_resize, METH_VARARGS, NULL},
    {"trim", (PyCFunction)streamer_trim, METH_VARARGS, NULL},
    {"describe", (PyCFunction)streamer_describe, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, streamer_new}, {Py_tp_dealloc, streamer_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec streamer_spec = {"tensorlift._native.Streamer", sizeof(streamer_object), 0, HANDLE_FLAGS, slots};
