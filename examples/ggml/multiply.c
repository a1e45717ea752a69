/* Loads a GGUF model into ggml's tensors, on ggml's best back end, and prints one matrix times a vector of ones.
 *
 *     ./multiply model.gguf blk.0.attn_q.weight
 *
 * A ggml tensor's `data` need be no address (on Vulkan it is none), so the targets name no memory: Tensorlift reads
 * ahead on its own threads, and hands each piece to a callback on this one. */
#include <stdio.h>
#include <stdlib.h>

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>
#include <tensorlift/tensorlift.h>

typedef struct model {
    tl_engine *engine;
    tl_checkpoint *checkpoint;
    tl_transfer *transfer;
    tl_target *targets; /* each one's context is its ggml tensor */
    size_t count;

    ggml_backend_t backend;
    struct ggml_context *context;
    ggml_backend_buffer_t memory;
    struct ggml_tensor *ones, *product;
} model;

static bool fail(tl_error *error, const char *message) {
    snprintf(error->message, sizeof error->message, "%s", message);
    return false;
}

static bool open_model(model *self, const char *source, tl_error *error) {
    if (tl_engine_create(NULL, &self->engine, error) != TL_OK ||
        tl_checkpoint_open(self->engine, source, NULL, &self->checkpoint, error) != TL_OK)
        return false;
    self->count = tl_checkpoint_describe(self->checkpoint)->tensor_count;
    self->targets = calloc(self->count + 1, sizeof *self->targets);

    ggml_backend_load_all();
    self->backend = ggml_backend_init_best();
    const size_t room = (self->count + 2) * ggml_tensor_overhead() + ggml_graph_overhead();
    self->context = ggml_init((struct ggml_init_params){.mem_size = room, .no_alloc = true});
    return (self->targets && self->backend && self->context) || fail(error, "ggml could not start");
}

static bool declare_tensors(model *self, tl_error *error) {
    for (size_t i = 0; i < self->count; i++) {
        const tl_tensor *stored = tl_checkpoint_describe(self->checkpoint)->tensors[i];
        const int32_t type = tl_dtype_describe(stored->dtype)->ggml_type;
        if (type < 0 || type >= GGML_TYPE_COUNT || stored->rank > GGML_MAX_DIMS)
            return fail(error, "the model has a type, or more dimensions, than this ggml knows");

        int64_t shape[GGML_MAX_DIMS] = {1, 1, 1, 1}; /* ggml's is innermost first */
        for (uint32_t at = 0; at < stored->rank; at++) shape[at] = (int64_t)stored->shape[stored->rank - 1 - at];
        struct ggml_tensor *tensor = ggml_new_tensor(self->context, (enum ggml_type)type, GGML_MAX_DIMS, shape);
        self->targets[i] = (tl_target){.tensor = i, .bytes = ggml_nbytes(tensor), .context = tensor};
    }
    return true;
}

static bool declare_product(model *self, const char *name, tl_error *error) {
    size_t index;
    if (tl_checkpoint_find(self->checkpoint, name, &index, error) != TL_OK) return false;
    struct ggml_tensor *matrix = self->targets[index].context;
    if (!ggml_is_matrix(matrix)) return fail(error, "that tensor is not a matrix");
    self->ones = ggml_new_tensor_1d(self->context, GGML_TYPE_F32, matrix->ne[0]);
    self->product = ggml_mul_mat(self->context, matrix, self->ones);
    return ggml_backend_supports_op(self->backend, self->product) || fail(error, "ggml cannot multiply that type");
}

static bool receive(void *context, const tl_piece *piece) {
    (void)context;
    ggml_backend_tensor_set(piece->context, piece->bytes, piece->offset, piece->size);
    return true;
}

static bool load_tensors(model *self, tl_error *error) {
    self->memory = ggml_backend_alloc_ctx_tensors(self->context, self->backend);
    if (!self->memory) return fail(error, "the model does not fit in the back end's memory");
    const tl_transfer_options options = {.size = sizeof options, .receive = receive};
    return tl_transfer_create(self->engine, &options, &self->transfer, error) == TL_OK &&
           tl_load(self->transfer, self->checkpoint, self->targets, self->count, error) == TL_OK &&
           tl_transfer_wait(self->transfer, TL_FOREVER, error) == TL_OK;
}

static bool print_product(const model *self, tl_error *error) {
    const size_t columns = (size_t)self->ones->ne[0], rows = (size_t)self->product->ne[0];
    float *values = calloc(columns + rows + 1, sizeof *values);
    if (!values) return fail(error, "out of memory");
    for (size_t i = 0; i < columns; i++) values[i] = 1;
    ggml_backend_tensor_set(self->ones, values, 0, ggml_nbytes(self->ones));

    struct ggml_cgraph *graph = ggml_new_graph(self->context);
    ggml_build_forward_expand(graph, self->product);
    const bool computed = ggml_backend_graph_compute(self->backend, graph) == GGML_STATUS_SUCCESS;
    if (computed) ggml_backend_tensor_get(self->product, values, 0, ggml_nbytes(self->product));
    for (size_t i = 0; computed && i < rows; i++) printf("%.9g\n", values[i]);
    free(values);
    return computed || fail(error, "ggml could not compute the product");
}

static void close_model(model *self) {
    tl_transfer_destroy(self->transfer);
    tl_checkpoint_close(self->checkpoint);
    tl_engine_destroy(self->engine);
    free(self->targets);
    ggml_backend_buffer_free(self->memory);
    ggml_free(self->context);
    ggml_backend_free(self->backend);
}

int main(int count, char **arguments) {
    if (count != 3) {
        fputs("usage: multiply SOURCE TENSOR\n", stderr);
        return 2;
    }
    model loaded = {0};
    tl_error error;
    const bool done = open_model(&loaded, arguments[1], &error) && declare_tensors(&loaded, &error) &&
                      declare_product(&loaded, arguments[2], &error) && load_tensors(&loaded, &error) &&
                      print_product(&loaded, &error);
    if (done)
        fprintf(stderr, "computed on %s\n", ggml_backend_name(loaded.backend));
    else
        fprintf(stderr, "error: %s\n", error.message);
    close_model(&loaded);
    return !done;
}
