/* The pickle machine, for protocols 2 to 5. Python's pickletools module documents each opcode. */
#include "format/pickle.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "format/reader.h"

/* clang-format off */
enum {
    MARK = '(', STOP = '.', POP = '0', POP_MARK = '1', DUP = '2', BINBYTES = 'B', SHORT_BINBYTES = 'C', BINFLOAT = 'G',
    INT = 'I', BININT = 'J', BININT1 = 'K', BININT2 = 'M', NONE = 'N', BINPERSID = 'Q', REDUCE = 'R', BINSTRING = 'T',
    SHORT_BINSTRING = 'U', BINUNICODE = 'X', EMPTY_LIST = ']', APPEND = 'a', BUILD = 'b', GLOBAL = 'c', DICT = 'd',
    APPENDS = 'e', BINGET = 'h', LONG_BINGET = 'j', LIST = 'l', OBJ = 'o', BINPUT = 'q', LONG_BINPUT = 'r',
    SETITEM = 's', TUPLE = 't', SETITEMS = 'u', EMPTY_DICT = '}', EMPTY_TUPLE = ')',
    PROTO = 0x80, NEWOBJ, EXT1, EXT2, EXT4, TUPLE1, TUPLE2, TUPLE3, NEWTRUE, NEWFALSE, LONG1, LONG4, SHORT_BINUNICODE,
    BINUNICODE8, BINBYTES8, EMPTY_SET, ADDITEMS, FROZENSET, NEWOBJ_EX, STACK_GLOBAL, MEMOIZE, FRAME, BYTEARRAY8,
};
/* clang-format on */

typedef struct id_list {
    uint32_t *items;
    size_t count, capacity;
} id_list;

typedef struct machine {
    pickle *out;
    id_list stack, marks, memo;
    tl_error *error;
} machine;

static tl_status malformed(const machine *self, const char *what) {
    return DAMAGED(self->error, self->out->name, "its pickle has %s before byte %zu", what, self->out->at);
}

static tl_status check_count(const machine *self, size_t count) {
    if (count < MAX_PICKLE_VALUES) return TL_OK;
    return OVER_LIMIT(self->error, self->out->name, MAX_PICKLE_VALUES, "values in a pickle");
}

static tl_status append(const machine *self, id_list *list, size_t id) {
    TRY(check_count(self, list->count));
    if (!ARRAY_RESERVE(list->items, list->capacity, list->count + 1)) return OUT_OF_MEMORY(self->error);
    list->items[list->count++] = (uint32_t)id;
    return TL_OK;
}

static tl_status push(machine *self, pickle_value value) {
    pickle *out = self->out;
    TRY(check_count(self, out->value_count));
    if (!ARRAY_RESERVE(out->values, out->value_capacity, out->value_count + 2)) return OUT_OF_MEMORY(self->error);
    if (!out->value_count) out->values[out->value_count++] = (pickle_value){0};
    out->values[out->value_count] = value;
    return append(self, &self->stack, out->value_count++);
}

/* Points at the top `count` values, which must lie above the last mark. */
static tl_status peek(const machine *self, size_t count, const pickle_id **top) {
    const size_t floor = self->marks.count ? self->marks.items[self->marks.count - 1] : 0;
    if (self->stack.count < floor + count) return malformed(self, "an opcode without its operands");
    *top = self->stack.items + (self->stack.count - count);
    return TL_OK;
}

/* Removes the last mark, and counts the values above it. */
static tl_status take_mark(machine *self, size_t *count) {
    if (!self->marks.count) return malformed(self, "an opcode without its mark");
    *count = self->stack.count - self->marks.items[--self->marks.count];
    return TL_OK;
}

static void adopt(pickle *out, size_t parent, pickle_id child) {
    if (child && !out->values[child].parent) out->values[child].parent = (pickle_id)parent;
}

static tl_status add_items(const machine *self, pickle_id to, const pickle_id *values, size_t count) {
    pickle *out = self->out;
    TRY(check_count(self, out->item_count + count));
    if (!ARRAY_RESERVE(out->items, out->item_capacity, out->item_count + count + 1)) return OUT_OF_MEMORY(self->error);
    pickle_value *owner = &out->values[to];
    for (size_t i = 0; i < count; i++) {
        const uint32_t added = (uint32_t)++out->item_count; /* from 1 */
        out->items[added] = (pickle_item){values[i], 0};
        *(owner->first ? &out->items[owner->last].next : &owner->first) = added;
        owner->last = added;
        adopt(out, to, values[i]);
    }
    return TL_OK;
}

/* Replaces the top `count` values with a container of them. */
static tl_status collect(machine *self, pickle_kind kind, size_t count) {
    const pickle_id *top;
    if (kind == PICKLE_DICT && count % 2) return malformed(self, "a key without a value");
    TRY(push(self, (pickle_value){.kind = (uint8_t)kind}));
    TRY(peek(self, count + 1, &top));
    const pickle_id made = top[count];
    TRY(add_items(self, made, top, count));
    self->stack.count -= count;
    self->stack.items[self->stack.count - 1] = made;
    return TL_OK;
}

/* Moves the top `count` values into the container below them. */
static tl_status extend(machine *self, pickle_kind kind, size_t count) {
    const pickle_id *top;
    TRY(peek(self, count + 1, &top));
    const pickle_kind found = self->out->values[*top].kind;
    if (found != kind && found != PICKLE_OBJECT) return malformed(self, "items for a value that takes none");
    if (kind == PICKLE_DICT && count % 2) return malformed(self, "a key without a value");
    self->stack.count -= count;
    return add_items(self, *top, top + 1, count);
}

static tl_status up_to_mark(machine *self, tl_status (*take)(machine *, pickle_kind, size_t), pickle_kind kind) {
    size_t count;
    TRY(take_mark(self, &count));
    return take(self, kind, count);
}

/* Replaces the top `count` values, of which the first two are a callee and its arguments, with their result. */
static tl_status call(machine *self, pickle_kind kind, size_t count) {
    const pickle_id *top;
    TRY(peek(self, count, &top));
    if (!count) return malformed(self, "an object without a class");
    pickle_value made = {.kind = (uint8_t)kind, .call = {top[0], count > 1 ? top[1] : 0, 0}};
    if (kind == PICKLE_PERSISTENT) made.call.arguments = top[0], made.call.callee = 0;
    for (size_t i = 0; i < count; i++) adopt(self->out, self->out->value_count, top[i]);
    self->stack.count -= count;
    return push(self, made);
}

static tl_status set_state(machine *self) {
    const pickle_id *top;
    TRY(peek(self, 2, &top));
    pickle_value *object = &self->out->values[top[0]];
    if (object->kind != PICKLE_OBJECT) return malformed(self, "a state for a value that takes none");
    object->call.state = top[1];
    adopt(self->out, top[0], top[1]);
    self->stack.count--;
    return TL_OK;
}

static tl_status join_name(machine *self) {
    const pickle_id *top;
    TRY(peek(self, 2, &top));
    if (self->out->values[top[0]].kind != PICKLE_TEXT || self->out->values[top[1]].kind != PICKLE_TEXT)
        return malformed(self, "a name that is no text");
    self->stack.count -= 2;
    return push(self, (pickle_value){.kind = PICKLE_NAME, .global = {top[0], top[1]}});
}

static tl_status skip(machine *self, uint64_t size) {
    if (size > self->out->size - self->out->at) return TL_PENDING;
    self->out->at += size;
    return TL_OK;
}

static tl_status read_number(machine *self, size_t width, uint64_t *number) {
    TRY(skip(self, width));
    *number = 0;
    memcpy(number, self->out->bytes + self->out->at - width, width);
    return TL_OK;
}

static tl_status push_range(machine *self, pickle_kind kind, uint64_t size) {
    const size_t at = self->out->at;
    TRY(skip(self, size));
    return push(self, (pickle_value){.kind = (uint8_t)kind, .text = {(uint32_t)at, (uint32_t)size}});
}

static tl_status push_counted(machine *self, pickle_kind kind, size_t width) {
    uint64_t size;
    TRY(read_number(self, width, &size));
    return push_range(self, kind, size);
}

static tl_status push_line(machine *self) {
    const pickle *out = self->out;
    const uint8_t *start = out->bytes + out->at, *end = memchr(start, '\n', out->size - out->at);
    if (!end) return TL_PENDING;
    TRY(push_range(self, PICKLE_TEXT, (size_t)(end - start)));
    return skip(self, 1);
}

static tl_status push_integer(machine *self, size_t width, bool is_signed) {
    uint64_t number;
    if (width > sizeof number) return push_range(self, PICKLE_BYTES, width);
    TRY(read_number(self, width, &number));
    if (is_signed && width && width < sizeof number && number >> (8 * width - 1)) number |= UINT64_MAX << 8 * width;
    return push(self, (pickle_value){.kind = PICKLE_INT, .integer = (int64_t)number});
}

static tl_status push_long(machine *self, size_t width) {
    uint64_t size;
    TRY(read_number(self, width, &size));
    return push_integer(self, size, true);
}

/* Python 2 writes its integers of over 32 bits in decimal. */
static tl_status push_decimal(machine *self) {
    TRY(push_line(self));
    const pickle_id last = self->stack.items[self->stack.count - 1];
    const pickle_label digits = pickle_text(self->out, last);
    char *end;
    self->out->values[last] = (pickle_value){.kind = PICKLE_INT, .integer = strtoll(digits.text, &end, 10)};
    return *end || end == digits.text ? malformed(self, "an integer that is none") : TL_OK;
}

static tl_status push_float(machine *self) {
    uint64_t bits;
    TRY(read_number(self, sizeof bits, &bits));
    bits = __builtin_bswap64(bits);
    pickle_value made = {.kind = PICKLE_FLOAT};
    memcpy(&made.real, &bits, sizeof bits);
    return push(self, made);
}

/* Picklers number the memo in order. pickletools.optimize once left gaps, but none beyond the file's own size. */
static tl_status memo_put(machine *self, size_t width) {
    uint64_t index = self->memo.count;
    const pickle_id *top;
    if (width) TRY(read_number(self, width, &index));
    TRY(peek(self, 1, &top));
    if (index > self->out->at + UINT8_MAX) return malformed(self, "a memo entry far beyond the others");
    while (self->memo.count <= index) TRY(append(self, &self->memo, 0));
    self->memo.items[index] = *top;
    return TL_OK;
}

static tl_status memo_get(machine *self, size_t width) {
    uint64_t index;
    TRY(read_number(self, width, &index));
    if (index >= self->memo.count || !self->memo.items[index]) return malformed(self, "a reference to nothing");
    return append(self, &self->stack, self->memo.items[index]);
}

static tl_status discard(machine *self, pickle_kind kind, size_t count) {
    (void)kind;
    const pickle_id *top;
    TRY(peek(self, count, &top));
    self->stack.count -= count;
    return TL_OK;
}

static tl_status duplicate(machine *self) {
    const pickle_id *top;
    TRY(peek(self, 1, &top));
    return append(self, &self->stack, *top);
}

static tl_status step(machine *self, uint8_t opcode) {
    switch (opcode) {
    case PROTO: return skip(self, 1);
    case FRAME: return skip(self, 8);
    case MARK: return append(self, &self->marks, self->stack.count);
    case POP: return discard(self, PICKLE_NONE, 1);
    case POP_MARK: return up_to_mark(self, discard, PICKLE_NONE);
    case DUP: return duplicate(self);
    case BINPUT: return memo_put(self, 1);
    case LONG_BINPUT: return memo_put(self, 4);
    case MEMOIZE: return memo_put(self, 0);
    case BINGET: return memo_get(self, 1);
    case LONG_BINGET: return memo_get(self, 4);

    case NONE: return push(self, (pickle_value){.kind = PICKLE_NONE});
    case NEWTRUE:
    case NEWFALSE: return push(self, (pickle_value){.kind = PICKLE_BOOL, .integer = opcode == NEWTRUE});
    case INT: return push_decimal(self);
    case BININT: return push_integer(self, 4, true);
    case BININT1: return push_integer(self, 1, false);
    case BININT2: return push_integer(self, 2, false);
    case LONG1: return push_long(self, 1);
    case LONG4: return push_long(self, 4);
    case BINFLOAT: return push_float(self);
    case SHORT_BINSTRING:
    case SHORT_BINUNICODE: return push_counted(self, PICKLE_TEXT, 1);
    case BINSTRING:
    case BINUNICODE: return push_counted(self, PICKLE_TEXT, 4);
    case BINUNICODE8: return push_counted(self, PICKLE_TEXT, 8);
    case SHORT_BINBYTES: return push_counted(self, PICKLE_BYTES, 1);
    case BINBYTES: return push_counted(self, PICKLE_BYTES, 4);
    case BINBYTES8:
    case BYTEARRAY8: return push_counted(self, PICKLE_BYTES, 8);

    case EMPTY_TUPLE: return collect(self, PICKLE_TUPLE, 0);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3: return collect(self, PICKLE_TUPLE, (size_t)opcode - TUPLE1 + 1);
    case EMPTY_LIST: return collect(self, PICKLE_LIST, 0);
    case EMPTY_DICT: return collect(self, PICKLE_DICT, 0);
    case EMPTY_SET: return collect(self, PICKLE_SET, 0);
    case TUPLE: return up_to_mark(self, collect, PICKLE_TUPLE);
    case LIST: return up_to_mark(self, collect, PICKLE_LIST);
    case DICT: return up_to_mark(self, collect, PICKLE_DICT);
    case FROZENSET: return up_to_mark(self, collect, PICKLE_SET);
    case APPEND: return extend(self, PICKLE_LIST, 1);
    case SETITEM: return extend(self, PICKLE_DICT, 2);
    case APPENDS: return up_to_mark(self, extend, PICKLE_LIST);
    case SETITEMS: return up_to_mark(self, extend, PICKLE_DICT);
    case ADDITEMS: return up_to_mark(self, extend, PICKLE_SET);

    case GLOBAL:
        TRY(push_line(self));
        TRY(push_line(self));
        return join_name(self);
    case STACK_GLOBAL: return join_name(self);
    case REDUCE:
    case NEWOBJ: return call(self, PICKLE_OBJECT, 2);
    case NEWOBJ_EX: return call(self, PICKLE_OBJECT, 3);
    case OBJ: return up_to_mark(self, call, PICKLE_OBJECT);
    case BUILD: return set_state(self);
    case BINPERSID: return call(self, PICKLE_PERSISTENT, 1);
    default: return malformed(self, "an unknown opcode");
    }
}

static tl_status run(machine *self, pickle_id *root) {
    pickle *out = self->out;
    if (out->size - out->at < 2) return TL_PENDING;
    if (out->bytes[out->at] != PROTO || out->bytes[out->at + 1] < 2 || out->bytes[out->at + 1] > 5)
        return FAIL(self->error, TL_ERROR_FORMAT,
                    "%s is damaged, or its pickle is not of protocol 2 to 5. Download it again, or save it again with "
                    "torch.save's defaults.",
                    out->name);
    while (out->at < out->size) {
        const uint8_t opcode = out->bytes[out->at++];
        if (opcode != STOP) {
            TRY(step(self, opcode));
            continue;
        }
        const pickle_id *top;
        TRY(peek(self, 1, &top));
        *root = *top;
        return TL_OK;
    }
    return TL_PENDING;
}

tl_status pickle_read(pickle *self, pickle_id *root, tl_error *error) {
    machine state = {.out = self, .error = error};
    const tl_status status =
        ARRAY_RESERVE(state.stack.items, state.stack.capacity, 1) ? run(&state, root) : OUT_OF_MEMORY(error);
    free(state.stack.items);
    free(state.marks.items);
    free(state.memo.items);
    return status;
}

void pickle_release(pickle *self) {
    free(self->values);
    free(self->items);
}

size_t pickle_unpack(const pickle *self, pickle_id sequence, pickle_id *out, size_t max) {
    const pickle_value *value = &self->values[sequence];
    memset(out, 0, max * sizeof *out);
    if (value->kind != PICKLE_TUPLE && value->kind != PICKLE_LIST) return max + 1;
    size_t count = 0;
    uint32_t item = value->first;
    for (; item && count < max; item = self->items[item].next) out[count++] = self->items[item].value;
    return count + (item != 0);
}

bool pickle_is_text(const pickle *self, pickle_id value, const char *text) {
    const pickle_value *found = &self->values[value];
    return found->kind == PICKLE_TEXT && found->text.size == strlen(text) &&
           memcmp(self->bytes + found->text.at, text, found->text.size) == 0;
}

pickle_label pickle_text(const pickle *self, pickle_id value) {
    const pickle_value *found = &self->values[value];
    pickle_label label = {0};
    if (found->kind == PICKLE_TEXT && found->text.size < sizeof label.text &&
        !memchr(self->bytes + found->text.at, 0, found->text.size))
        memcpy(label.text, self->bytes + found->text.at, found->text.size);
    return label;
}

pickle_label pickle_name(const pickle *self, pickle_id value) {
    const pickle_value *found = &self->values[value];
    if (found->kind != PICKLE_NAME) return (pickle_label){0};
    pickle_label label = pickle_text(self, found->global.module);
    const pickle_label name = pickle_text(self, found->global.name);
    const size_t length = strlen(label.text), rest = strlen(name.text) + 1;
    if (length + 1 + rest > sizeof label.text) return (pickle_label){0};
    label.text[length] = '.';
    memcpy(label.text + length + 1, name.text, rest);
    return label;
}
