/* KVStore and KVJob: a tl_kv, its jobs, and the Python objects whose memory they use. */
#include "native.h"

typedef struct kv_store_object {
    PyObject base;
    tl_kv *store;
    PyObject *engine;
} kv_store_object;

typedef struct kv_layout {
    tl_kv_part *parts;
    size_t count;
    unsigned long long dtypes;
} kv_layout;

typedef struct kv_blocks {
    tl_kv_block *items;
    uint64_t *dtypes;
    size_t count;
    kv_layout *layouts;
    size_t layout_count;
    numbers pages;
} kv_blocks;

/* A converter for "O&". The key points into `bytes`. */
static int parse_key(PyObject *bytes, void *key) {
    if (!PyBytes_Check(bytes)) {
        PyErr_Format(PyExc_TypeError, "%.80R is no key. Give bytes, such as a hash's digest().", bytes);
        return false;
    }
    *(tl_kv_key *)key = (tl_kv_key){.bytes = PyBytes_AsString(bytes), .size = (size_t)PyBytes_Size(bytes)};
    return true;
}

static bool parse_part(PyObject *tuple, tl_memory place, tl_kv_part *part) {
    unsigned long long size = 0, rows = 0, stride = 0, page_stride = 0;
    unsigned layer = 0, dtype = 0;
    if (!PyArg_ParseTuple(tuple, "IO&KKKKI", &layer, read_pointer, &place.base, &size, &rows, &stride, &page_stride,
                          &dtype))
        return false;
    *part = (tl_kv_part){.memory = place,
                         .size = size,
                         .rows = rows,
                         .stride = stride,
                         .page_stride = page_stride,
                         .layer = layer,
                         .dtype = (tl_dtype)dtype};
    return true;
}

static bool parse_layout(PyObject *tuple, kv_layout *layout) {
    tl_memory place = {0};
    PyObject *parts = NULL;
    if (!PyArg_ParseTuple(tuple, "O&O&O!K", read_pointer, &place.device, read_pointer, &place.stream, &PyTuple_Type,
                          &parts, &layout->dtypes))
        return false;
    layout->count = (size_t)PyTuple_Size(parts);
    layout->parts = allocate(layout->count, sizeof *layout->parts);
    if (!layout->parts) return false;
    for (size_t i = 0; i < layout->count; i++)
        if (!parse_part(PyTuple_GetItem(parts, (Py_ssize_t)i), place, &layout->parts[i])) return false;
    return true;
}

/* The array of pages may still be reallocated, so link_pages sets the block's pointer afterwards. */
static bool parse_block(PyObject *tuple, kv_blocks *all, tl_kv_block *block) {
    Py_ssize_t layout = 0;
    PyObject *pages = NULL;
    if (!PyArg_ParseTuple(tuple, "O&nO!", parse_key, &block->key, &layout, &PyTuple_Type, &pages)) return false;
    if ((size_t)layout >= all->layout_count) {
        PyErr_SetString(PyExc_IndexError, "a block names a layout that was not given");
        return false;
    }
    all->dtypes[block - all->items] = all->layouts[layout].dtypes;
    block->parts = all->layouts[layout].parts;
    block->part_count = all->layouts[layout].count;
    block->page_count = (size_t)PyTuple_Size(pages);
    return numbers_append(&all->pages, pages);
}

static void link_pages(kv_blocks *self) {
    const uint64_t *next = self->pages.items;
    for (size_t i = 0; i < self->count; i++) {
        self->items[i].pages = next;
        next += self->items[i].page_count;
    }
}

/* Takes the tuples that _native.pyi describes. Call free_blocks even after a failure. */
static bool parse_blocks(PyObject *layouts, PyObject *blocks, kv_blocks *out) {
    *out = (kv_blocks){.count = (size_t)PyTuple_Size(blocks), .layout_count = (size_t)PyTuple_Size(layouts)};
    out->layouts = allocate(out->layout_count, sizeof *out->layouts);
    out->items = out->layouts ? allocate(out->count, sizeof *out->items) : NULL;
    out->dtypes = out->items ? allocate(out->count, sizeof *out->dtypes) : NULL;
    if (!out->dtypes) return false;
    for (size_t i = 0; i < out->layout_count; i++)
        if (!parse_layout(PyTuple_GetItem(layouts, (Py_ssize_t)i), &out->layouts[i])) return false;
    for (size_t i = 0; i < out->count; i++)
        if (!parse_block(PyTuple_GetItem(blocks, (Py_ssize_t)i), out, &out->items[i])) return false;
    link_pages(out);
    return true;
}

static void free_blocks(kv_blocks *self) {
    for (size_t i = 0; self->layouts && i < self->layout_count; i++) PyMem_Free(self->layouts[i].parts);
    PyMem_Free(self->layouts);
    PyMem_Free(self->pages.items);
    PyMem_Free(self->dtypes);
    PyMem_Free(self->items);
}

typedef struct kv_job_object {
    PyObject base;
    tl_kv_job *job;
    size_t key_count;
    PyObject *store;
    PyObject *owners; /* NULL once a wait has seen the end */
    struct kv_job_object *previous, *next;
} kv_job_object;

/* The jobs that have started. The GIL guards the list. */
static kv_job_object *live_jobs;

void stop_kv_jobs(void) {
    for (kv_job_object *each = live_jobs; each; each = each->next) tl_kv_job_cancel(each->job);
    for (kv_job_object *each = live_jobs; each; each = each->next) (void)tl_kv_job_wait(each->job, 1, NULL, NULL);
}

/* Allocated before the job starts, so that no failure leaves a running job without an owner. */
static kv_job_object *job_new(kv_store_object *store, size_t key_count, PyObject *owners) {
    kv_job_object *self = (kv_job_object *)PyType_GenericAlloc(kv_job_type, 0);
    if (!self) return NULL;
    self->key_count = key_count;
    self->store = Py_NewRef(&store->base);
    self->owners = Py_NewRef(owners);
    return self;
}

static void job_attach(kv_job_object *self, tl_kv_job *job) {
    self->job = job;
    self->next = live_jobs;
    if (live_jobs) live_jobs->previous = self;
    live_jobs = self;
}

static void job_dealloc(kv_job_object *self) {
    if (self->job) {
        *(self->previous ? &self->previous->next : &live_jobs) = self->next;
        if (self->next) self->next->previous = self->previous;
        PyThreadState *thread = PyEval_SaveThread();
        tl_kv_job_destroy(self->job);
        PyEval_RestoreThread(thread);
    }
    Py_XDECREF(self->owners);
    Py_DECREF(self->store);
    free_handle(&self->base);
}

static PyObject *result_at(const void *results, size_t index) {
    return PyLong_FromLong(((const tl_kv_result *)results)[index]);
}

static PyObject *job_wait(kv_job_object *self, PyObject *args) {
    double seconds = 0;
    long long layer = -1;
    if (!PyArg_ParseTuple(args, "d|L", &seconds, &layer)) return NULL;
    tl_kv_result *results = allocate(self->key_count, sizeof *results);
    if (!results) return NULL;

    bool whole = layer < 0;
    call wait;
    call_begin(&wait);
    tl_status status = whole ? tl_kv_job_wait(self->job, seconds, results, &wait.error)
                             : tl_kv_job_wait_layer(self->job, layer < UINT32_MAX ? (uint32_t)layer : UINT32_MAX,
                                                    seconds, results, &wait.error);
    PyObject *result = NULL;
    if (call_end(&wait, status == TL_PENDING ? TL_OK : status)) {
        if (whole && status == TL_OK) Py_CLEAR(self->owners);
        result = Py_BuildValue("NN", PyBool_FromLong(status == TL_OK), list_from(results, self->key_count, result_at));
    }
    PyMem_Free(results);
    return result;
}

/* It keeps the GIL: a server polls many jobs at each step, and would wait for the GIL after each. */
static PyObject *job_done(kv_job_object *self, PyObject *Py_UNUSED(args)) {
    tl_error error;
    tl_status status = tl_kv_job_wait(self->job, 0, NULL, &error);
    if (status != TL_OK && status != TL_PENDING) return raise_error(&error);
    if (status == TL_OK) Py_CLEAR(self->owners);
    return PyBool_FromLong(status == TL_OK);
}

static PyObject *job_cancel(kv_job_object *self, PyObject *Py_UNUSED(args)) {
    tl_kv_job_cancel(self->job);
    return Py_NewRef(Py_None);
}

static PyObject *job_descriptor(kv_job_object *self, PyObject *Py_UNUSED(args)) {
    intptr_t descriptor = 0;
    tl_error error;
    if (tl_kv_job_descriptor(self->job, &descriptor, &error) != TL_OK) return raise_error(&error);
    return PyLong_FromLongLong(descriptor);
}

static PyMethodDef job_methods[] = {
    {"wait", (PyCFunction)job_wait, METH_VARARGS, NULL},
    {"done", (PyCFunction)job_done, METH_NOARGS, NULL},
    {"cancel", (PyCFunction)job_cancel, METH_NOARGS, NULL},
    {"descriptor", (PyCFunction)job_descriptor, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot job_slots[] = {{Py_tp_dealloc, job_dealloc}, {Py_tp_methods, job_methods}, {0}};

PyType_Spec kv_job_spec = {"tensorlift._native.KVJob", sizeof(kv_job_object), 0,
                           HANDLE_FLAGS | Py_TPFLAGS_DISALLOW_INSTANTIATION, job_slots};

static PyObject *store_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    engine_object *engine = NULL;
    PyObject *list = NULL;
    unsigned long long capacity = 0, min_free = 0, ram = 0, queue = 0;
    const char *io = NULL;
    int trust_gds = 0, share = 0;
    tl_kv_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "O!O!O&KKKKdzO&pp", engine_type, &engine, &PyList_Type, &list, parse_key,
                          &options.name_space, &capacity, &min_free, &ram, &queue, &options.timeout, &io, read_pointer,
                          &options.device, &trust_gds, &share))
        return NULL;
    call open;
    if (io && tl_io_parse(io, &options.io, &open.error) != TL_OK) return raise_error(&open.error);
    options.capacity = capacity;
    options.min_free = min_free;
    options.ram = ram;
    options.queue = queue;
    options.trust_gds = trust_gds;
    options.share = share;

    strings folders;
    kv_store_object *self = strings_read(list, &folders) ? (kv_store_object *)PyType_GenericAlloc(type, 0) : NULL;
    if (self) {
        self->engine = Py_NewRef(&engine->base);
        options.folders = folders.items;
        options.folder_count = folders.count;
        options.interrupt = call_interrupt(&open);
        call_begin(&open);
        if (!call_end(&open, tl_kv_open(engine->engine, &options, &self->store, &open.error))) Py_CLEAR(self);
    }
    strings_free(&folders);
    return (PyObject *)self;
}

static void store_dealloc(kv_store_object *self) {
    PyThreadState *thread = PyEval_SaveThread();
    tl_kv_close(self->store);
    PyEval_RestoreThread(thread);
    Py_DECREF(self->engine);
    free_handle(&self->base);
}

static PyObject *store_move(kv_store_object *self, PyObject *args) {
    int put = 0;
    PyObject *layouts = NULL, *list = NULL, *parent = NULL, *owners = NULL;
    tl_kv_job_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "pO!O!OdO", &put, &PyTuple_Type, &layouts, &PyTuple_Type, &list, &parent,
                          &options.timeout, &owners))
        return NULL;
    if (parent != Py_None && !parse_key(parent, &options.parent)) return NULL;
    kv_blocks blocks;
    kv_job_object *job = parse_blocks(layouts, list, &blocks) ? job_new(self, blocks.count, owners) : NULL;
    if (job) {
        call start;
        tl_kv_job *started = NULL;
        options.dtypes = blocks.dtypes;
        call_begin(&start);
        tl_status status =
            (put ? tl_kv_put : tl_kv_get)(self->store, blocks.items, blocks.count, &options, &started, &start.error);
        if (call_end(&start, status))
            job_attach(job, started);
        else
            Py_CLEAR(job);
    }
    free_blocks(&blocks);
    return (PyObject *)job;
}

static PyObject *store_lookup(kv_store_object *self, PyObject *args) {
    PyObject *list = NULL;
    int prefix = 0;
    tl_kv_job_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "O!pd", &PyTuple_Type, &list, &prefix, &options.timeout)) return NULL;
    options.prefix = prefix;
    size_t count = (size_t)PyTuple_Size(list);
    tl_kv_key *keys = allocate(count, sizeof *keys);
    bool read = keys != NULL;
    for (size_t i = 0; read && i < count; i++) read = parse_key(PyTuple_GetItem(list, (Py_ssize_t)i), &keys[i]);
    kv_job_object *job = read ? job_new(self, count, Py_None) : NULL;
    if (job) {
        call start;
        tl_kv_job *started = NULL;
        call_begin(&start);
        if (call_end(&start, tl_kv_lookup(self->store, keys, count, &options, &started, &start.error)))
            job_attach(job, started);
        else
            Py_CLEAR(job);
    }
    PyMem_Free(keys);
    return (PyObject *)job;
}

static PyObject *count_at(const void *counts, size_t index) {
    return PyLong_FromUnsignedLongLong(((const uint64_t *)counts)[index]);
}

static PyObject *counts_from(const tl_kv_counts *counts) {
    return Py_BuildValue("{sN sK sK sd sd}", "results", list_from(counts->results, counts->result_count, count_at),
                         "jobs", (unsigned long long)counts->jobs, "bytes", (unsigned long long)counts->bytes,
                         "seconds", counts->seconds, "busy_seconds", counts->busy_seconds);
}

static PyObject *store_stats(kv_store_object *self, PyObject *Py_UNUSED(args)) {
    tl_kv_report *stats = NULL;
    tl_error error;
    if (tl_kv_stats(self->store, &stats, &error) != TL_OK) return raise_error(&error);
    PyObject *result = Py_BuildValue(
        "{sN sN sN sK sK sK sK sK sN}", "puts", counts_from(stats->puts), "gets", counts_from(stats->gets), "lookups",
        counts_from(stats->lookups), "ram_hits", (unsigned long long)stats->ram_hits, "ram_bytes",
        (unsigned long long)stats->ram_bytes, "stored_bytes", (unsigned long long)stats->stored_bytes,
        "evicted_entries", (unsigned long long)stats->evicted_entries, "evicted_bytes",
        (unsigned long long)stats->evicted_bytes, "last_error", string_from(stats->last_error));
    tl_free(stats);
    return result;
}

static PyObject *result_name_at(const void *Py_UNUSED(items), size_t index) {
    return string_from(tl_kv_result_name((tl_kv_result)index));
}

PyObject *kv_result_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    size_t count = 0;
    while (tl_kv_result_name((tl_kv_result)count)) count++;
    return list_from(NULL, count, result_name_at);
}

static PyMethodDef store_methods[] = {
    {"move", (PyCFunction)store_move, METH_VARARGS, NULL},
    {"lookup", (PyCFunction)store_lookup, METH_VARARGS, NULL},
    {"stats", (PyCFunction)store_stats, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot store_slots[] = {
    {Py_tp_new, store_new}, {Py_tp_dealloc, store_dealloc}, {Py_tp_methods, store_methods}, {0}};

PyType_Spec kv_store_spec = {"tensorlift._native.KVStore", sizeof(kv_store_object), 0, HANDLE_FLAGS, store_slots};
