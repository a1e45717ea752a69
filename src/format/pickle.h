/* Reads a Python pickle as a graph of plain values. A class or function is only a name, and a call is only recorded. */
#pragma once

#include "format/header.h"

typedef enum pickle_kind {
    PICKLE_NONE,
    PICKLE_BOOL,
    PICKLE_INT,
    PICKLE_FLOAT,
    PICKLE_TEXT,
    PICKLE_BYTES, /* also an integer of over 64 bits */
    PICKLE_NAME,  /* of a class, a function or a constant */
    PICKLE_TUPLE,
    PICKLE_LIST,
    PICKLE_SET,
    PICKLE_DICT,       /* its items are keys and values in turn */
    PICKLE_OBJECT,     /* the result of a call, with the items that were then set or appended */
    PICKLE_PERSISTENT, /* a reference to something outside the pickle; its ID is in `arguments` */
} pickle_kind;

/* An index into pickle.values. Number 0 is a None that stands for "absent". */
typedef uint32_t pickle_id;

typedef struct pickle_value {
    uint8_t kind;
    uint8_t marks;        /* for the caller */
    pickle_id parent;     /* the first value that it became part of */
    uint32_t first, last; /* of its items, in pickle.items; 0 if it has none */
    union {
        int64_t integer;
        double real;
        struct {
            uint32_t at, size; /* in pickle.bytes */
        } text;
        struct {
            pickle_id module, name; /* both are texts */
        } global;
        struct {
            pickle_id callee, arguments, state;
        } call;
    };
} pickle_value;

typedef struct pickle_item {
    pickle_id value;
    uint32_t next;
} pickle_item;

/* Zero it, and set the first three. It points into `bytes`, which hold at most MAX_HEADER_BYTES. */
typedef struct pickle {
    const char *name; /* of the file, for messages */
    const uint8_t *bytes;
    size_t size;
    size_t at;
    pickle_value *values;
    size_t value_count, value_capacity;
    pickle_item *items;
    size_t item_count, item_capacity;
} pickle;

/* Reads the next of the pickles in `bytes`. TL_PENDING if they end before it does. */
tl_status pickle_read(pickle *self, pickle_id *root, tl_error *error);
void pickle_release(pickle *self);

/* Copies up to `max` items of a tuple or a list, and zeroes the rest of `out`. Returns their number, which is
 * `max` + 1 if there are more, or if the value is of another kind. */
size_t pickle_unpack(const pickle *self, pickle_id sequence, pickle_id *out, size_t max);

bool pickle_is_text(const pickle *self, pickle_id value, const char *text);

/* Terminated copies, for look-ups and messages. Each is empty if the value is of another kind, or too long. */
typedef struct pickle_label {
    char text[256];
} pickle_label;

pickle_label pickle_text(const pickle *self, pickle_id value);
pickle_label pickle_name(const pickle *self, pickle_id value); /* "module.name" */
