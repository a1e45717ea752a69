/* tl_convert. */
#include "native.h"

PyObject *convert(PyObject *Py_UNUSED(module), PyObject *args) {
    engine_object *engine = NULL;
    const char *source = NULL, *destination = NULL;
    PyObject *only = NULL, *callback = NULL, *result = NULL;
    int dtype = 0, compress = 0;
    unsigned long long shard_size = 0;
    tl_convert_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(args, "O!yyiOKpzO", engine_type, &engine, &source, &destination, &dtype, &only, &shard_size,
                          &compress, &options.variant, &callback))
        return NULL;
    strings patterns;
    if (strings_read(only, &patterns)) {
        call blocking;
        tl_conversion *done = NULL;
        options.dtype = (tl_dtype)dtype;
        options.only = patterns.items;
        options.only_count = patterns.count;
        options.shard_size = shard_size;
        options.compress = compress;
        options.progress = call_progress(&blocking, callback, &options.interrupt);
        call_begin(&blocking);
        if (call_end(&blocking, tl_convert(engine->engine, source, destination, &options, &done, &blocking.error)))
            result = Py_BuildValue("NN", strings_from(done->files, done->file_count),
                                   strings_from(done->warnings, done->warning_count));
        tl_free(done);
    }
    strings_free(&patterns);
    return result;
}
