/* A ring of links that lie inside their owners, with one more as its head. */
#ifndef TL_KV_LIST_H
#define TL_KV_LIST_H

#include <stdbool.h>
#include <stddef.h>

typedef struct kv_link {
    struct kv_link *before, *after; /* NULL while it is in no ring */
} kv_link;

#define KV_OWNER(link, type, field) ((type *)((char *)(link)-offsetof(type, field)))

static inline void kv_list_init(kv_link *head) {
    head->before = head->after = head;
}

static inline bool kv_list_is_empty(const kv_link *head) {
    return head->after == head;
}

/* Before the head is at the end. */
static inline void kv_link_before(kv_link *place, kv_link *link) {
    *link = (kv_link){place->before, place};
    link->before->after = place->before = link;
}

static inline void kv_unlink(kv_link *link) {
    if (!link->after) return;
    link->before->after = link->after;
    link->after->before = link->before;
    *link = (kv_link){0};
}

#endif
