/* `verify`. */
#include "native.h"

static PyObject *file_at(const void *report, size_t index) {
    const tl_verified_file *file = ((const tl_verify_report *)report)->files[index];
    return Py_BuildValue("{sN sK sN sN}", "name", string_from(file->name), "bytes", (unsigned long long)file->bytes,
                         "checks", strings_from(file->checks, file->check_count), "damaged",
                         PyBool_FromLong(file->damaged));
}

static PyObject *damage_at(const void *report, size_t index) {
    const tl_damage *damage = ((const tl_verify_report *)report)->damage[index];
    return Py_BuildValue("{sN sN sN sK sK}", "file", string_from(damage->file), "message", string_from(damage->message),
                         "tensor", damage->tensor ? string_from(damage->tensor) : Py_NewRef(Py_None), "nans",
                         (unsigned long long)damage->nans, "infinities", (unsigned long long)damage->infinities);
}

static PyObject *report_from(const tl_verify_report *report) {
    return Py_BuildValue("{sN sK sN sN sN}", "ok", PyBool_FromLong(!report->damage_count), "bytes",
                         (unsigned long long)report->bytes, "files", list_from(report, report->file_count, file_at),
                         "damage", list_from(report, report->damage_count, damage_at), "warnings",
                         strings_from(report->warnings, report->warning_count));
}

PyObject *verify(PyObject *Py_UNUSED(module), PyObject *args) {
    engine_object *engine = NULL;
    const char *source = NULL;
    PyObject *progress = NULL;
    tl_verify_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "O!yzO", engine_type, &engine, &source, &options.variant, &progress)) return NULL;
    call reading;
    options.progress = call_progress(&reading, progress, &options.interrupt);

    tl_verify_report *report = NULL;
    call_begin(&reading);
    const bool done = call_end(&reading, tl_verify(engine->engine, source, &options, &report, &reading.error));
    PyObject *result = done ? report_from(report) : NULL;
    tl_free(report);
    return result;
}
