/* What the leader tells its followers, as bytes. All ranks run one build, so structs go as they
 * are.
 *
 * Both sides keep a copy of each slot's pages, history, biases and token sets, and only what has
 * changed is sent. So a token's order is as short in a long context as in a short one. */
#ifndef PS_ENGINE_RANKS_ORDERS_H
#define PS_ENGINE_RANKS_ORDERS_H

#include "plan/step.h"

typedef enum {
    PS_ORDER_OPEN, /* all ranks then meet (meeting.h) */
    PS_ORDER_MEASURE_BANDWIDTH,
    PS_ORDER_LOAD,
    PS_ORDER_SUBMIT,
    PS_ORDER_DRAW,
    PS_ORDER_COLLECT,
    PS_ORDER_READ_POOLED,
    PS_ORDER_FILL_CACHE,
    PS_ORDER_GIVE_TIME,
    PS_ORDER_CLOSE,
    PS_ORDER_LEAVE,
} ps_order_kind;

typedef struct {
    ps_order_kind kind;
    union {
        ps_speculate drafter; /* to open */
        size_t bandwidth_test_bytes;
        ps_limits limits;
        ps_step step;
        const ps_token_set *const *masks; /* to draw the latest step with masks_follow */
    };
} ps_order;

/* The start of an order's bytes. */
typedef struct {
    size_t size; /* of them all */
    ps_order order;
} ps_order_head;

/* One side's memory of the orders so far. */
typedef struct ps_orders ps_orders;

/* For the orders of a back end with these limits. NULL without memory. */
ps_orders *ps_orders_create(const ps_limits *limits, int32_t vocab_size);
void ps_orders_destroy(ps_orders *orders);
/* Room for the bytes of any order. */
ps_order_head *ps_orders_bytes(ps_orders *orders);
/* Fills that room. */
void ps_orders_write(ps_orders *orders, const ps_order *order);
/* From the other side's bytes in that room. It must read all that were written, in turn. What the
 * order points to lasts until the next bytes arrive. */
ps_order ps_orders_read(ps_orders *orders);

#endif
