/* Finds the tensors in a checkpoint's pickle, by recognising the calls that would rebuild them. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/builder.h"
#include "format/pytorch.h"
#include "format/reader.h"

static const struct torch_type {
    const char *name, *storage;
    tl_dtype dtype;
} torch_types[] = {
    {"float32", "FloatStorage", TL_DTYPE_F32},
    {"float16", "HalfStorage", TL_DTYPE_F16},
    {"bfloat16", "BFloat16Storage", TL_DTYPE_BF16},
    {"float64", "DoubleStorage", TL_DTYPE_F64},
    {"int64", "LongStorage", TL_DTYPE_I64},
    {"int32", "IntStorage", TL_DTYPE_I32},
    {"int16", "ShortStorage", TL_DTYPE_I16},
    {"int8", "CharStorage", TL_DTYPE_I8},
    {"uint8", "ByteStorage", TL_DTYPE_U8},
    {"uint8", "UntypedStorage", TL_DTYPE_U8},
    {"bool", "BoolStorage", TL_DTYPE_BOOL},
    {"complex64", "ComplexFloatStorage", TL_DTYPE_C64},
    {"uint16", NULL, TL_DTYPE_U16},
    {"uint32", NULL, TL_DTYPE_U32},
    {"uint64", NULL, TL_DTYPE_U64},
    {"float8_e4m3fn", NULL, TL_DTYPE_F8_E4M3},
    {"float8_e5m2", NULL, TL_DTYPE_F8_E5M2},
    {"float8_e4m3fnuz", NULL, TL_DTYPE_F8_E4M3FNUZ},
    {"float8_e5m2fnuz", NULL, TL_DTYPE_F8_E5M2FNUZ},
    {"float8_e8m0fnu", NULL, TL_DTYPE_F8_E8M0},
    {"float4_e2m1fn_x2", NULL, TL_DTYPE_F4},
};

/* `value` names a dtype, or a class of storages. */
static tl_status read_dtype(const pickle *graph, pickle_id value, tl_dtype *dtype, tl_error *error) {
    const pickle_label name = pickle_name(graph, value);
    const char *last = text_starts_with(name.text, "torch.") ? strrchr(name.text, '.') + 1 : "";
    for (const struct torch_type *type = torch_types; type < torch_types + COUNT_OF(torch_types); type++) {
        *dtype = type->dtype;
        if (strcmp(last, type->name) == 0 || (type->storage && strcmp(last, type->storage) == 0)) return TL_OK;
    }
    return FAIL(error, TL_ERROR_UNSUPPORTED,
                "%s holds %s tensor of type \"%s\", which Tensorlift cannot read. " SAVE_AGAIN "it in another dtype.",
                graph->name, *last == 'Q' ? "a quantised" : "a", name.text);
}

static bool read_count(const pickle *graph, pickle_id value, uint64_t *count) {
    const pickle_value *found = &graph->values[value];
    *count = (uint64_t)found->integer;
    return found->kind == PICKLE_INT && found->integer >= 0;
}

static bool read_bytes(const pickle *graph, pickle_id elements, tl_dtype dtype, uint64_t *bytes) {
    return read_count(graph, elements, bytes) &&
           checked_multiply(*bytes, tl_dtype_describe(dtype)->block_bytes, bytes) && *bytes <= MAX_DATA_BYTES;
}

/* The parts of a persistent ID. The older form also has IDs of modules' classes, with the class second. */
enum { ID_KIND, ID_CLASS, ID_KEY, ID_DEVICE, ID_ELEMENTS, ID_VIEW, ID_PARTS };

bool pytorch_is_storage(const pickle *graph, pickle_id value) {
    if (graph->values[value].kind != PICKLE_PERSISTENT) return false;
    pickle_id kind;
    pickle_unpack(graph, graph->values[value].call.arguments, &kind, 1);
    return !pickle_is_text(graph, kind, "module");
}

tl_status pytorch_read_storage(const pickle *graph, pickle_id value, storage_reference *out, tl_error *error) {
    pickle_id parts[ID_PARTS], view[3];
    if (pickle_unpack(graph, graph->values[value].call.arguments, parts, ID_PARTS) > ID_PARTS ||
        !pickle_is_text(graph, parts[ID_KIND], "storage"))
        return DAMAGED(error, graph->name, "its pickle refers to something that is no storage");
    *out = (storage_reference){.key = pickle_text(graph, parts[ID_KEY])};
    TRY(read_dtype(graph, parts[ID_CLASS], &out->dtype, error));
    bool valid = *out->key.text && read_bytes(graph, parts[ID_ELEMENTS], out->dtype, &out->bytes);
    out->view_bytes = out->bytes;
    if (graph->values[parts[ID_VIEW]].kind != PICKLE_NONE)
        valid = valid && pickle_unpack(graph, parts[ID_VIEW], view, 3) == 3 &&
                read_bytes(graph, view[1], out->dtype, &out->view_offset) &&
                read_bytes(graph, view[2], out->dtype, &out->view_bytes) &&
                out->view_offset + out->view_bytes <= out->bytes;
    return valid ? TL_OK : DAMAGED(error, graph->name, "its pickle describes a storage wrongly");
}

/* In pickle_value.marks. */
enum {
    ENTERED = 1, /* a container that is being walked */
    BARREN = 2,  /* a container that holds no tensor, so that a second reference to it costs nothing */
    SKIPPED = 4, /* an object of an unknown class */
    USED = 8,    /* a storage that is behind a tensor with a name */
    NEEDED = 16, /* the model's dict leads to it */
};

enum { MAX_CLASSES_SHOWN = 4, MAX_WRAPPINGS = 4 };

typedef struct walk {
    pickle *graph;
    const storage_table *storages;
    const file_start *start;
    header *out;
    tl_error *error;
    builder path;
    unsigned depth;
    unsigned unnamed;          /* how many of the keys in the path cannot be written as text */
    uint64_t steps, name_room; /* what is left of each, against a pickle that repeats itself without end */
    uint64_t byte_room;
    text_list skipped; /* classes */
    const char *model; /* the wrapper whose values are NEEDED */
    tl_error left_out; /* why the first tensor outside it cannot be read */
} walk;

static const char *name_now(const walk *self) {
    return self->depth ? self->path.bytes : "tensor";
}

static tl_status spend(const walk *self, uint64_t *room, uint64_t amount, const char *what) {
    if (amount > *room)
        return FAIL(self->error, TL_ERROR_FORMAT,
                    "%s is damaged or too large: it repeats itself until it passes the limit on %s. Download it again.",
                    self->start->name, what);
    *room -= amount;
    return TL_OK;
}

static tl_status refuse_tensor(const walk *self, const char *what, const char *instead) {
    return FAIL(self->error, TL_ERROR_UNSUPPORTED,
                "\"%s\" in %s is %s, which Tensorlift cannot read. " SAVE_AGAIN "%s.", name_now(self),
                self->start->name, what, instead);
}

static tl_status misdescribed(const walk *self) {
    return DAMAGED(self->error, self->start->name, "its pickle describes tensor \"%s\" wrongly", name_now(self));
}

static bool read_counts(const pickle *graph, pickle_id tuple, uint64_t counts[static MAX_DIMENSIONS], uint32_t *rank) {
    pickle_id items[MAX_DIMENSIONS];
    const pickle_value *value = &graph->values[tuple];
    if (value->kind == PICKLE_OBJECT && !strcmp(pickle_name(graph, value->call.callee).text, "torch.Size"))
        pickle_unpack(graph, value->call.arguments, &tuple, 1);
    *rank = (uint32_t)pickle_unpack(graph, tuple, items, MAX_DIMENSIONS);
    bool valid = *rank <= MAX_DIMENSIONS;
    for (uint32_t i = 0; valid && i < *rank; i++) valid = read_count(graph, items[i], &counts[i]);
    return valid;
}

/* Sets `stored_bytes`, and drops the strides if they say nothing. False on overflow. */
static bool measure(tl_tensor *tensor) {
    uint64_t elements, last = 0, packed_stride = 1;
    bool is_packed = true;
    if (!shape_count_elements(tensor->shape, tensor->rank, &elements)) return false;
    for (uint32_t i = tensor->rank; elements && i--; packed_stride *= tensor->shape[i]) {
        uint64_t reach;
        if (!checked_multiply(tensor->shape[i] - 1, tensor->strides[i], &reach) || !checked_add(last, reach, &last))
            return false;
        is_packed &= tensor->shape[i] == 1 || tensor->strides[i] == packed_stride;
    }
    if (is_packed) tensor->strides = NULL;
    return last <= MAX_DATA_BYTES &&
           checked_multiply(elements ? last + 1 : 0, tl_dtype_describe(tensor->dtype)->block_bytes,
                            &tensor->stored_bytes);
}

/* Turns an offset in a storage into one in the file. */
static tl_status place(const walk *self, const storage_reference *source, tl_tensor *tensor) {
    const size_t index = name_table_find(&self->storages->by_key, source->key.text);
    if (index == NO_SUCH_NAME)
        return DAMAGED(self->error, self->start->name, "it lacks the storage of tensor \"%s\"", name_now(self));
    const archive_member *stored = &self->storages->items[index];
    if (!tensor->stored_bytes) {
        tensor->offset = stored->offset;
        return TL_OK;
    }
    if (source->bytes > stored->size || tensor->offset > source->view_bytes ||
        tensor->stored_bytes > source->view_bytes - tensor->offset)
        return DAMAGED(self->error, self->start->name, "tensor \"%s\" reaches beyond its storage", name_now(self));
    tensor->offset += stored->offset + source->view_offset;
    return TL_OK;
}

static tl_status keep(walk *self, tl_tensor tensor) {
    arena *memory = &self->out->memory;
    if (self->unnamed)
        return refuse_tensor(self, "under a key that is neither text nor a number", "it under a plain name");
    const size_t length = strlen(name_now(self));
    TRY(spend(self, &self->name_room, length + 2 * sizeof(uint64_t) * tensor.rank, "names and shapes"));
    tensor.name = arena_text(memory, name_now(self), length);
    if (!tensor.name) return OUT_OF_MEMORY(self->error);
    if (tensor.strides) {
        uint64_t *strides = arena_allocate(memory, tensor.rank, sizeof *strides);
        if (!strides) return OUT_OF_MEMORY(self->error);
        tensor.strides = memcpy(strides, tensor.strides, tensor.rank * sizeof *strides);
    }
    TRY(header_add_tensor(self->out, self->start, tensor, self->error));
    return spend(self, &self->byte_room, self->out->tensors[self->out->tensor_count - 1].bytes, "expanded size");
}

/* The arguments of _rebuild_tensor_v3. Version 2 has no dtype, and version 1 ends with the strides. */
enum { ARG_STORAGE, ARG_OFFSET, ARG_SHAPE, ARG_STRIDES, ARG_GRAD, ARG_HOOKS, ARG_DTYPE, ARG_FLAGS, ARG_COUNT };

static tl_status add_view(walk *self, pickle_id arguments, bool has_dtype) {
    pickle *graph = self->graph;
    pickle_id given[ARG_COUNT];
    if (pickle_unpack(graph, arguments, given, ARG_COUNT) > (size_t)ARG_FLAGS + has_dtype ||
        !pytorch_is_storage(graph, given[ARG_STORAGE]))
        return misdescribed(self);
    if (graph->values[given[has_dtype ? ARG_FLAGS : ARG_DTYPE]].first)
        return refuse_tensor(self, "a conjugated or negated view", "its resolve_conj().resolve_neg()");
    storage_reference source;
    TRY(pytorch_read_storage(graph, given[ARG_STORAGE], &source, self->error));

    uint64_t shape[MAX_DIMENSIONS], strides[MAX_DIMENSIONS];
    uint32_t stride_count;
    tl_tensor tensor = {.shape = shape, .strides = strides, .dtype = source.dtype};
    if (has_dtype) TRY(read_dtype(graph, given[ARG_DTYPE], &tensor.dtype, self->error));
    if (!read_bytes(graph, given[ARG_OFFSET], tensor.dtype, &tensor.offset) ||
        !read_counts(graph, given[ARG_SHAPE], shape, &tensor.rank) ||
        !read_counts(graph, given[ARG_STRIDES], strides, &stride_count) || stride_count != tensor.rank)
        return misdescribed(self);
    if (!tensor.rank && !source.bytes) shape[0] = strides[0] = 0, tensor.rank = 1; /* empty, before PyTorch 0.4 */
    if (!measure(&tensor)) return misdescribed(self);
    TRY(place(self, &source, &tensor));
    if (tensor.dtype == TL_DTYPE_F4) { /* PyTorch counts pairs */
        if (tensor.strides || !tensor.rank) return refuse_tensor(self, "a strided FP4 view", "its contiguous()");
        shape[tensor.rank - 1] *= 2;
    }
    TRY(keep(self, tensor));
    graph->values[given[ARG_STORAGE]].marks |= USED;
    return TL_OK;
}

static tl_status note_class(walk *self, const char *name) {
    for (size_t i = 0; i < self->skipped.count; i++)
        if (strcmp(self->skipped.items[i], name) == 0) return TL_OK;
    return self->skipped.count > MAX_CLASSES_SHOWN ? TL_OK : text_list_add(&self->skipped, name, self->error);
}

static bool is_among(const char *name, const char *const *names, size_t count) {
    while (count && strcmp(name, names[count - 1]) != 0) count--;
    return count;
}

#define IS_AMONG(name, names) is_among((name), (names), COUNT_OF(names))

static const char *const parameters[] = {"torch._utils._rebuild_parameter",
                                         "torch._utils._rebuild_parameter_with_state", "torch.nn.parameter.Parameter",
                                         "torch._utils._rebuild_device_tensor_from_cpu_tensor"};
static const char *const subclasses[] = {"torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type",
                                         "torch.tensor._rebuild_from_type"};

static bool is_dict_object(const pickle *graph, const pickle_value *value) {
    static const char *const dicts[] = {"collections.OrderedDict", "collections.defaultdict"};
    return value->kind == PICKLE_OBJECT && IS_AMONG(pickle_name(graph, value->call.callee).text, dicts);
}

static bool makes_a_tensor(const char *callee) {
    return text_starts_with(callee, "torch._utils._rebuild_") || IS_AMONG(callee, parameters) ||
           IS_AMONG(callee, subclasses);
}

static tl_status refuse_layout(const walk *self, const char *callee) {
    if (strstr(callee, "sparse")) return refuse_tensor(self, "a sparse tensor", "its to_dense()");
    if (strstr(callee, "qtensor")) return refuse_tensor(self, "a quantised tensor", "its dequantize()");
    if (strstr(callee, "meta"))
        return FAIL(self->error, TL_ERROR_UNSUPPORTED,
                    "\"%s\" in %s is a meta tensor, so its values were never saved. Save the model again, with its "
                    "weights loaded.",
                    name_now(self), self->start->name);
    char what[sizeof(pickle_label) + 32];
    text_print(what, sizeof what, "a tensor made by \"%s\"", callee);
    return refuse_tensor(self, what, "plain tensors");
}

/* Looks through Parameters, and tensors with attributes or of a subclass, for the view inside. */
static tl_status add_tensor(walk *self, const pickle_value *object) {
    const pickle *graph = self->graph;
    pickle_id callee = object->call.callee, arguments = object->call.arguments, given[3];
    for (int wrappings = 0; wrappings < MAX_WRAPPINGS; wrappings++) {
        const pickle_label name = pickle_name(graph, callee);
        if (!strcmp(name.text, "torch._utils._rebuild_tensor_v3")) return add_view(self, arguments, true);
        if (!strcmp(name.text, "torch._utils._rebuild_tensor_v2") || !strcmp(name.text, "torch._utils._rebuild_tensor"))
            return add_view(self, arguments, false);
        if (!pickle_unpack(graph, arguments, given, 3)) /* before PyTorch 0.4, a Parameter's data is in its state */
            pickle_unpack(graph, object->call.state, given, 3);
        if (IS_AMONG(name.text, subclasses)) {
            const pickle_label type = pickle_name(graph, given[1]);
            if (!text_starts_with(type.text, "torch."))
                TRY(text_list_warn(&self->out->warnings, self->error, "tensors of class %s in %s load as plain tensors",
                                   type.text, graph->name));
            callee = given[0], arguments = given[2];
        } else if (IS_AMONG(name.text, parameters)) {
            object = &graph->values[given[0]];
            if (object->kind != PICKLE_OBJECT) break;
            callee = object->call.callee, arguments = object->call.arguments;
        } else {
            return refuse_layout(self, name.text);
        }
    }
    return misdescribed(self);
}

static tl_status add_metadata(walk *self, const pickle_value *value) {
    if (self->depth != 1 || self->unnamed) return TL_OK;
    arena *memory = &self->out->memory;
    const uint64_t size = value->kind == PICKLE_TEXT ? value->text.size : 0;
    TRY(spend(self, &self->name_room, self->path.size + size, "names and shapes"));
    tl_metadata entry = {arena_text(memory, self->path.bytes, self->path.size), {.size = size}};
    if (value->kind == PICKLE_TEXT) {
        entry.value.type = TL_VALUE_STRING;
        entry.value.as.string = arena_text(memory, (const char *)self->graph->bytes + value->text.at, size);
        if (!entry.value.as.string) return OUT_OF_MEMORY(self->error);
    } else if (value->kind == PICKLE_FLOAT) {
        entry.value.type = TL_VALUE_F64;
        entry.value.as.f = value->real;
    } else {
        entry.value.type = value->kind == PICKLE_BOOL ? TL_VALUE_BOOL : TL_VALUE_I64;
        entry.value.as.i = value->integer;
    }
    self->out->has_metadata = true;
    return entry.key ? header_add_metadata(self->out, self->start, entry, self->error) : OUT_OF_MEMORY(self->error);
}

/* False if the key has no text. Old versions of Lightning keep their callbacks' state by class. */
static bool write_key(walk *self, const pickle_value *key) {
    const pickle *graph = self->graph;
    builder *path = &self->path;
    if (key->kind == PICKLE_TEXT && !memchr(graph->bytes + key->text.at, 0, key->text.size)) {
        builder_add(path, graph->bytes + key->text.at, key->text.size);
    } else if (key->kind == PICKLE_INT) {
        builder_print(path, "%" PRId64, key->integer);
    } else if (key->kind == PICKLE_BOOL || key->kind == PICKLE_NONE) {
        builder_print(path, "%s", key->kind == PICKLE_NONE ? "None" : key->integer ? "True" : "False");
    } else if (key->kind == PICKLE_NAME) {
        builder_print(path, "%s", pickle_name(graph, (pickle_id)(key - graph->values)).text);
    } else {
        builder_add(path, "?", 1);
        return false;
    }
    return true;
}

static tl_status visit(walk *self, pickle_id id);

static tl_status visit_item(walk *self, const pickle_value *key, pickle_id id, bool in_dict) {
    const pickle_value *value = &self->graph->values[id];
    const bool is_scalar = value->kind >= PICKLE_BOOL && value->kind <= PICKLE_TEXT;
    const bool is_wanted =
        is_scalar ? in_dict && !self->depth : value->kind >= PICKLE_TUPLE && !(value->marks & BARREN);
    TRY(spend(self, &self->steps, 1 + (is_wanted && key->kind == PICKLE_TEXT ? key->text.size / 64 : 0), "values"));
    if (!is_wanted) return TL_OK;

    const size_t length = self->path.size;
    if (self->depth++) builder_add(&self->path, ".", 1);
    const bool unnamed = !write_key(self, key);
    if (self->path.failed) return OUT_OF_MEMORY(self->error);
    self->unnamed += unnamed;
    TRY(is_scalar ? add_metadata(self, value) : visit(self, id));
    self->unnamed -= unnamed;
    self->depth--;
    self->path.bytes[self->path.size = length] = '\0';
    return TL_OK;
}

static tl_status visit_sequence(walk *self, const pickle_value *sequence) {
    const pickle_item *items = self->graph->items;
    pickle_value index = {.kind = PICKLE_INT};
    for (uint32_t item = sequence->first; item; item = items[item].next, index.integer++)
        TRY(visit_item(self, &index, items[item].value, false));
    return TL_OK;
}

/* The keys under which training code keeps a model, in the order that loaders prefer them. */
static const char *const wrappers[] = {"state_dict.", "model_state_dict.", "params_ema.", "params.",
                                       "model.",      "module.",           "net.",        "model_state."};

static bool is_wrapper(const pickle *graph, pickle_id key, const char *wrapper) {
    const pickle_value *found = &graph->values[key];
    return found->kind == PICKLE_TEXT && found->text.size == strlen(wrapper) - 1 &&
           memcmp(graph->bytes + found->text.at, wrapper, found->text.size) == 0;
}

static bool is_dict(const pickle *graph, const pickle_value *value) {
    return value->kind == PICKLE_DICT || is_dict_object(graph, value);
}

static void need(pickle *graph, pickle_id value, pickle_id *pending, size_t *count) {
    if (!(graph->values[value].marks & NEEDED)) pending[(*count)++] = value;
    graph->values[value].marks |= NEEDED;
}

/* Marks all that `value` leads to, and says whether that includes a storage. */
static bool mark_needed(pickle *graph, pickle_id value, pickle_id *pending) {
    bool has_storage = false;
    size_t count = 0;
    for (need(graph, value, pending, &count); count;) {
        const pickle_value *next = &graph->values[pending[--count]];
        has_storage |= pytorch_is_storage(graph, pending[count]);
        for (uint32_t item = next->first; item; item = graph->items[item].next)
            need(graph, graph->items[item].value, pending, &count);
        if (next->kind != PICKLE_OBJECT) continue;
        need(graph, next->call.callee, pending, &count);
        need(graph, next->call.arguments, pending, &count);
        need(graph, next->call.state, pending, &count);
    }
    return has_storage;
}

/* Before the walk, since a value that is shared is walked under whichever key comes first. */
static tl_status find_model(walk *self, pickle_id root) {
    pickle *graph = self->graph;
    if (!is_dict(graph, &graph->values[root])) return TL_OK;
    pickle_id *pending = calloc(graph->value_count, sizeof *pending);
    if (!pending) return OUT_OF_MEMORY(self->error);
    const pickle_item *items = graph->items;
    for (size_t i = 0; i < COUNT_OF(wrappers) && !self->model; i++)
        for (uint32_t key = graph->values[root].first; key && items[key].next; key = items[items[key].next].next)
            if (is_wrapper(graph, items[key].value, wrappers[i]) &&
                mark_needed(graph, items[items[key].next].value, pending))
                self->model = wrappers[i];
    free(pending);
    return TL_OK;
}

/* An optimiser or a callback that cannot be read is no reason to refuse the model beside it. */
static tl_status leave_out_unless_needed(walk *self, const pickle_value *value, tl_status status) {
    if (status != TL_ERROR_UNSUPPORTED || !self->model || value->marks & NEEDED) return status;
    if (!self->left_out.code) self->left_out = *self->error;
    return TL_OK;
}

static void note_wrapper(walk *self, pickle_id key, pickle_id value) {
    const pickle_value *found = &self->graph->values[value];
    if (found->marks & BARREN || !is_dict(self->graph, found)) return;
    for (size_t i = 0; i < COUNT_OF(wrappers) && wrappers[i] != self->out->wrapper; i++) {
        if (!is_wrapper(self->graph, key, wrappers[i])) continue;
        self->out->wrapper = wrappers[i];
        break;
    }
}

static tl_status visit_pair(walk *self, pickle_id key, pickle_id value) {
    TRY(visit_item(self, &self->graph->values[key], value, true));
    if (!self->depth) note_wrapper(self, key, value);
    return TL_OK;
}

static tl_status visit_dict(walk *self, const pickle_value *dict) {
    const pickle *graph = self->graph;
    const pickle_item *items = graph->items;
    pickle_id pairs = 0, pair[2];
    if (dict->kind == PICKLE_OBJECT) pickle_unpack(graph, dict->call.arguments, &pairs, 1); /* as Python 2 writes */
    for (uint32_t item = graph->values[pairs].first; item; item = items[item].next) {
        if (pickle_unpack(graph, items[item].value, pair, 2) != 2) break;
        TRY(visit_pair(self, pair[0], pair[1]));
    }
    for (uint32_t key = dict->first; key && items[key].next; key = items[items[key].next].next)
        TRY(visit_pair(self, items[key].value, items[items[key].next].value));
    return TL_OK;
}

/* The class of an object, or the function that makes it. */
static pickle_label class_of(const pickle *graph, const pickle_value *object) {
    pickle_id callee = object->call.callee, parts[2];
    if (graph->values[callee].kind == PICKLE_PERSISTENT) {
        pickle_unpack(graph, graph->values[callee].call.arguments, parts, 2);
        callee = parts[ID_CLASS];
    }
    const pickle_label name = pickle_name(graph, callee);
    return *name.text ? name : (pickle_label){"an unnamed class"};
}

static tl_status visit_object(walk *self, pickle_value *object) {
    static const char *const plain[] = {"torch.Size",      "torch.device",        "_codecs.encode",
                                        "__builtin__.set", "builtins.set",        "__builtin__.bytes",
                                        "builtins.bytes",  "collections.Counter", "torch.torch_version.TorchVersion"};
    const pickle_label name = class_of(self->graph, object);
    if (makes_a_tensor(name.text)) return leave_out_unless_needed(self, object, add_tensor(self, object));
    if (is_dict_object(self->graph, object)) return visit_dict(self, object);
    object->marks |= SKIPPED;
    return IS_AMONG(name.text, plain) ? TL_OK : note_class(self, name.text);
}

/* A reference back to a container that is being walked adds no tensor, and is passed over. */
static tl_status visit(walk *self, pickle_id id) {
    pickle_value *value = &self->graph->values[id];
    if (value->marks & ENTERED) return TL_OK;
    if (self->depth > MAX_PICKLE_DEPTH)
        return OVER_LIMIT(self->error, self->start->name, MAX_PICKLE_DEPTH, "levels of nesting");
    const size_t before = self->out->tensor_count;
    value->marks |= ENTERED;
    if (value->kind == PICKLE_OBJECT) TRY(visit_object(self, value));
    if (value->kind == PICKLE_DICT) TRY(visit_dict(self, value));
    if (value->kind == PICKLE_LIST || value->kind == PICKLE_TUPLE) TRY(visit_sequence(self, value));
    value->marks ^= ENTERED;
    if (self->out->tensor_count == before) value->marks |= BARREN;
    return TL_OK;
}

static tl_status refuse_unnamed(const walk *self, pickle_id storage) {
    const pickle *graph = self->graph;
    for (size_t up = storage, steps = graph->value_count; up && steps--; up = graph->values[up].parent)
        if (graph->values[up].marks & SKIPPED)
            return FAIL(
                self->error, TL_ERROR_UNSUPPORTED,
                "%s keeps tensors inside an object of %s, and only running its code could name them. " SAVE_AGAIN
                "its state_dict().",
                graph->name, class_of(graph, &graph->values[up]).text);
    return FAIL(self->error, TL_ERROR_UNSUPPORTED,
                "%s holds a bare storage, or a tensor that is no value of a dict, list or tuple. " SAVE_AGAIN
                "a dict of tensors.",
                graph->name);
}

/* Every tensor has a persistent ID of its own, so one that the walk did not reach stands for weights that would be
 * lost. */
static tl_status check_all_are_named(walk *self) {
    for (pickle_id id = 0; id < self->graph->value_count; id++) {
        const pickle_value *value = &self->graph->values[id];
        if (value->marks & USED || !pytorch_is_storage(self->graph, id)) continue;
        if (value->marks & NEEDED || !self->left_out.code)
            TRY(leave_out_unless_needed(self, value, refuse_unnamed(self, id)));
    }
    return TL_OK;
}

static tl_status report_left_out(walk *self) {
    if (!self->left_out.code) return TL_OK;
    if (self->out->wrapper != self->model) return error_copy(self->error, &self->left_out);
    error_prefix(&self->left_out, "skipped the tensors outside \"%s\" that cannot be read: ", self->model);
    return text_list_add(&self->out->warnings, self->left_out.message, self->error);
}

static tl_status report_skipped(const walk *self) {
    const text_list *classes = &self->skipped;
    if (!classes->count) return TL_OK;
    char list[MAX_CLASSES_SHOWN * sizeof(pickle_label)] = "";
    for (size_t i = 0; i < classes->count; i++)
        text_append(list, sizeof list, "%s%s", i ? ", " : "", i < MAX_CLASSES_SHOWN ? classes->items[i] : "...");
    if (self->out->tensor_count)
        return text_list_warn(&self->out->warnings, self->error,
                              "%s also holds Python objects, which are skipped and never run: %s", self->start->name,
                              list);
    return FAIL(self->error, TL_ERROR_UNSUPPORTED,
                "%s holds no tensors, only Python objects, which Tensorlift never runs: %s. Name the model's weights.",
                self->start->name, list);
}

static int compare_views(const void *left, const void *right) {
    const tl_tensor *a = left, *b = right;
    const int order = tensors_compare_views(a, b);
    return order ? order : (a->file > b->file) - (a->file < b->file);
}

/* Tied tensors keep the order in which they were saved, for which `file` is borrowed. */
static tl_status sort_and_check_names(const walk *self) {
    header *out = self->out;
    if (!out->tensor_count) return TL_OK;
    for (size_t i = 0; i < out->tensor_count; i++) out->tensors[i].file = i;
    qsort(out->tensors, out->tensor_count, sizeof *out->tensors, compare_views);
    name_table names;
    size_t first, second;
    tl_status status = name_table_build(&names, out->tensors, out->tensor_count, sizeof *out->tensors, self->error);
    if (status == TL_OK && name_table_repeat(&names, &first, &second))
        status = FAIL(self->error, TL_ERROR_UNSUPPORTED,
                      "two tensors in %s are both named \"%s\" once their keys are joined with dots. " SAVE_AGAIN
                      "them under different names.",
                      self->start->name, out->tensors[first].name);
    name_table_release(&names);
    return status;
}

static tl_status flatten(walk *self, pickle_id root) {
    builder_add(&self->path, "", 0);
    TRY(find_model(self, root));
    TRY(visit(self, root));
    TRY(check_all_are_named(self));
    TRY(report_left_out(self));
    TRY(report_skipped(self));
    return sort_and_check_names(self);
}

tl_status pytorch_flatten(pickle *graph, pickle_id root, const storage_table *storages, const file_start *start,
                          header *out, tl_error *error) {
    tl_error failure;
    walk self = {.graph = graph, .storages = storages, .start = start, .out = out, .error = &failure};
    self.steps = 2 * graph->size + 64 * KIB;
    self.name_room = smaller(16 * graph->size + 4 * MIB, MAX_HEADER_BYTES);
    self.byte_room = smaller(start->file_size, MAX_DATA_BYTES / MAX_EXPANSION) * MAX_EXPANSION + 4 * GIB;
    const tl_status status = flatten(&self, root);
    builder_release(&self.path);
    text_list_release(&self.skipped);
    return status == TL_OK ? TL_OK : error_copy(error, &failure);
}
