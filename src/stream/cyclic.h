/* The policy for blocks that are used in a repeating order, as a model's layers are. It decides which models the plan
 * is for, how large the budgets are and what to prefetch, and steers a `residency` accordingly. */
#pragma once

#include "stream/order.h"
#include "stream/pace.h"
#include "stream/residency.h"

enum { MAX_LOOKAHEAD = 256 }; /* uses */

/* Every model under this policy is one of these. A pass is one run through its blocks. */
typedef struct cyclic_model {
    stream_model base;
    bool started, ran_alone;
    uint64_t epoch; /* in which it was last used */
    uint64_t passes, pass_began, pass_bytes;
    uint64_t reviewed_at; /* when its rare blocks were last marked */

    /* Available device memory: as its first pass began, and the lowest in the last pass and in this one. 0 if unknown.
     */
    uint64_t available_at_first, available_last_pass, available_this_pass;

    pace pace;
} cyclic_model;

typedef struct cyclic_policy {
    residency *residency;
    tl_budget requested; /* zero where the default is wanted */
    uint64_t max_available;
    double polled_at;

    cyclic_model *current;
    unsigned passes_alone; /* of the current model, since another was used */
    uint64_t epoch;        /* one ends whenever a model has run alone for long */
    stream_block *latest;
    double latest_began, latest_waited; /* as its use began */
    double link_rate;                   /* of PCIe; 0 until it is needed */
    stream_block **blocks;              /* by number, as `order` knows them; NULL once removed */
    size_t block_count, block_capacity;
    order order;
    stream_block *predicted[MAX_LOOKAHEAD]; /* those that have a `next_use` */
    size_t predicted_count;
    unsigned calm; /* how many predictions to skip, since the last found everything on the device */
} cyclic_policy;

/* Fails unless `model` can run within `requested`. */
tl_status cyclic_check_budget(cyclic_policy *self, tl_budget requested, const stream_model *model, tl_error *error);

tl_status cyclic_add_model(cyclic_policy *self, stream_model *model, tl_error *error); /* numbers its blocks */
void cyclic_remove_model(cyclic_policy *self, stream_model *model);
tl_status cyclic_update_plan(cyclic_policy *self, tl_error *error); /* if residency.replan is set */

/* A model that the caller has trimmed off the device no longer counts as alternating with the others. */
void cyclic_forget_evicted(cyclic_policy *self);

/* Updates the plan for a use that is no part of the cycle. */
tl_status cyclic_enter(cyclic_policy *self, stream_model *model, tl_error *error);

void cyclic_record_use(cyclic_policy *self, stream_block *block);

/* Each of these updates the plan and prefetches. cyclic_acquire first makes sure that `block` has a slot. */
tl_status cyclic_prefetch(cyclic_policy *self, stream_block *block, tl_error *error);
tl_status cyclic_acquire(cyclic_policy *self, stream_block *block, tl_error *error);
tl_status cyclic_release(cyclic_policy *self, tl_error *error);
