/* What the files of the extension share.
 *
 * A handle has no `close`: it ends with its last reference, and a call holds one, so no thread can free a handle while
 * another uses it without the GIL. No handle takes part in garbage collection, which could otherwise free a
 * tensor before the transfer that fills it. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <tensorlift/tensorlift.h>

/* The headers of 3.12 and 3.13 leave out the new reference, which None and the bools still need in 3.10 and 3.11. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE

#define HANDLE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE)

/* A call into the library that runs without the GIL. */
typedef struct call {
    PyThreadState *thread;
    tl_error error;
    PyObject *progress; /* borrowed; see call_progress */
} call;

typedef struct engine_object {
    PyObject base;
    tl_engine *engine;
    tl_device *host;
    struct engine_object *next; /* among the live ones */
} engine_object;

typedef struct checkpoint_object {
    PyObject base;
    tl_checkpoint *checkpoint;
    PyObject *engine;
    PyObject *source; /* the bytes that it was opened from, if any */
} checkpoint_object;

typedef struct reader_object {
    PyObject base;
    tl_reader *reader;
    checkpoint_object *source;
} reader_object;

typedef struct writer_object {
    PyObject base;
    tl_writer *writer;
    PyObject *engine;
    PyObject *bytes; /* what it writes into, or NULL for a file */
    call blocking;   /* the commit uses the interrupt that opening was given */
} writer_object;

extern PyType_Spec engine_spec, checkpoint_spec, transfer_spec, reader_spec, streamer_spec, writer_spec;
extern PyType_Spec kv_store_spec, kv_job_spec;
extern PyStructSequence_Desc entry_fields;

extern PyTypeObject *engine_type, *checkpoint_type, *writer_type, *entry_type, *kv_job_type;
extern PyObject *error_type;

/* Each cancels and waits for the work that daemon threads left running. They run after the interpreter has exited. */
void stop_transfers(void);
void stop_streamers(void);
void stop_kv_jobs(void);
void stop_engines(void);

PyObject *kv_result_names(PyObject *module, PyObject *args);
PyObject *cached_path(PyObject *module, PyObject *args);
PyObject *check_quantized(PyObject *module, PyObject *args);
PyObject *dequantize(PyObject *module, PyObject *args);
PyObject *convert(PyObject *module, PyObject *args);
PyObject *verify(PyObject *module, PyObject *args);

/* plain.c */
PyObject *array_address(PyObject *module, PyObject *array);
PyObject *read_plain(PyObject *module, PyObject *args);
PyObject *reader_read_plain(reader_object *self, PyObject *const *args, Py_ssize_t count);

/* calls.c */

/* Each engine calls it as it is made, since a fork changes the main thread. False with an exception set. */
bool find_main_thread(void);

void call_begin(call *self);

/* Takes the GIL back. Unless `status` is TL_OK and no callback has raised, it leaves an exception and returns false. */
bool call_end(call *self, tl_status status);

/* Lets Ctrl-C stop the call. Ask for it before call_begin. */
tl_interrupt call_interrupt(call *self);

/* Reports to `callback(done, total)`, unless that is None. It also sets `interrupt`, so that Ctrl-C or an exception in
 * the callback stops the call. Ask for it before call_begin. */
tl_progress call_progress(call *self, PyObject *callback, tl_interrupt *interrupt);

/* Raises the exception that a Python user expects of `error`, and returns NULL. */
PyObject *raise_error(const tl_error *error);

/* A str without the secrets of its URLs, for messages written in Python. */
PyObject *redacted(PyObject *module, PyObject *text);

/* The last step of a handle's tp_dealloc. */
void free_handle(PyObject *self);

/* values.c: each returns NULL, or false, with an exception set. */

/* Zeroed memory for `count` items, to release with PyMem_Free. */
void *allocate(size_t count, size_t size);

/* A converter for "O&". */
int read_pointer(PyObject *number, void *pointer);

/* Bytes that are not UTF-8 become lone surrogates, as in file names, so that no name is lost or confused. */
PyObject *text_from(const char *text, size_t size);
PyObject *string_from(const char *text);

/* A list of make(items, 0), make(items, 1)... */
PyObject *list_from(const void *items, size_t count, PyObject *(*make)(const void *items, size_t index));
PyObject *strings_from(const char *const *items, size_t count);
PyObject *stats_from(const tl_stats *stats);

/* The strings of a list, which stay valid until strings_free. Call that even after a failure. */
typedef struct strings {
    const char **items;
    size_t count;
    PyObject *owner;
} strings;

bool strings_read(PyObject *list, strings *out);
void strings_free(strings *self);

/* Copies a tuple of integers to the end of a growing array. */
typedef struct numbers {
    uint64_t *items;
    size_t count, capacity;
} numbers;

bool numbers_append(numbers *self, PyObject *tuple);

/* transfer.c: a list of targets, as tl_load takes them. Call targets_free even after a failure. */
typedef struct targets {
    tl_target *items;
    size_t count;
    numbers ranges;
} targets;

bool targets_read(PyObject *list, const tl_checkpoint *checkpoint, targets *out);
void targets_free(targets *self);
