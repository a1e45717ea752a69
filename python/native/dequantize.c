/* `dequantize`. */
#include "native.h"

/* A converter for "O&": None, or an address, a size and a dtype. */
static int read_part(PyObject *given, void *out) {
    tl_quantized_part *part = out;
    return given == Py_None ||
           PyArg_ParseTuple(given, "O&Ki", read_pointer, &part->address, &part->bytes, &part->dtype);
}

static bool read_weight(PyObject *layout, PyObject *parts, tl_quantized *weight) {
    int transposed = 0;
    *weight = (tl_quantized){.size = sizeof *weight};
    const bool parsed =
        PyArg_ParseTuple(layout, "iKKKKKIKfip", &weight->scheme, &weight->matrices, &weight->rows, &weight->columns,
                         &weight->block_rows, &weight->block_columns, &weight->bits, &weight->nested_block,
                         &weight->nested_offset, &weight->rounding, &transposed) &&
        PyArg_ParseTuple(parts, "O&|O&O&O&O&O&O&O&", read_part, &weight->values, read_part, &weight->scales, read_part,
                         &weight->zeros, read_part, &weight->global_scale, read_part, &weight->groups, read_part,
                         &weight->levels, read_part, &weight->nested_levels, read_part, &weight->nested_scales);
    weight->transposed = transposed;
    return parsed;
}

PyObject *check_quantized(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *layout = NULL, *parts = NULL;
    tl_quantized weight;
    tl_error error;
    if (!PyArg_ParseTuple(args, "OO", &layout, &parts) || !read_weight(layout, parts, &weight)) return NULL;
    return tl_quantized_check(&weight, &error) == TL_OK ? Py_NewRef(Py_None) : raise_error(&error);
}

PyObject *dequantize(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *layout = NULL, *parts = NULL;
    tl_quantized weight;
    tl_memory out = {0};
    tl_dtype to = TL_DTYPE_STORED;
    unsigned threads = 0;
    double timeout = 0;
    if (!PyArg_ParseTuple(args, "OOiO&O&O&Id", &layout, &parts, &to, read_pointer, &out.device, read_pointer,
                          &out.stream, read_pointer, &out.base, &threads, &timeout) ||
        !read_weight(layout, parts, &weight))
        return NULL;
    weight.threads = threads;
    call work;
    call_begin(&work);
    const tl_status status = tl_dequantize(&weight, to, out, timeout, &work.error);
    if (!call_end(&work, status == TL_PENDING || status == TL_ERROR_UNSUPPORTED ? TL_OK : status)) return NULL;
    return status == TL_ERROR_UNSUPPORTED ? string_from(work.error.message) : PyBool_FromLong(status == TL_OK);
}
