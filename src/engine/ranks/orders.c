/* One set of functions both writes and reads, so that the two can't differ. Each takes the writer's
 * pointer, of which a reader knows only whether it is NULL, and returns one that is good here. */
#include "engine/ranks/orders.h"

#include <stdlib.h>
#include <string.h>

#include "backends/sampling.h"

/* A slot's arrays. Their elements are all words of 4 bytes. */
enum { PAGES, WINDOW_PAGES, HISTORY, MASK, BIAS, BREAKERS, SPARED, N_ARRAYS };
typedef uint32_t word;

typedef struct {
    word *copies[N_ARRAYS];
    /* The writer's: which arrays it last sent, and of which request. */
    const void *sources[N_ARRAYS];
    ps_request_id request;
} slot_copy;

struct ps_orders {
    bool has_window_pages;
    size_t vocab_size, set_words;
    slot_copy *slots;
    word *copies;
    ps_span *spans;             /* [max_sequences] */
    const ps_token_set **masks; /* [max_outputs] */
    int32_t n_masks;            /* the outputs of the latest step with masks_follow */
    ps_order_head *head;
    word *cursor;
    bool writes;
};

/* Memory that is never touched costs nothing, and most of this never is. */
ps_orders *ps_orders_create(const ps_limits *limits, int32_t vocab_size)
{
    ps_orders *orders = calloc(1, sizeof *orders);
    if (!orders)
        return NULL;
    const size_t n_slots = limits->max_sequences, set_words = PS_CEIL_DIV(vocab_size, 32);
    const size_t n_positions = (size_t)limits->max_positions + PS_DRAWN_POSITIONS;
    const size_t n_pages = PS_CEIL_DIV(n_positions, PS_PAGE_TOKENS);
    const size_t words[N_ARRAYS] = {n_pages,    n_pages,   n_positions, set_words,
                                    vocab_size, set_words, set_words};
    size_t slot_words = 0;
    for (int i = 0; i < N_ARRAYS; i++)
        slot_words += words[i];
    const size_t most_words = n_slots * (sizeof(ps_span) / sizeof(word) + N_ARRAYS + slot_words) +
                              limits->max_rows + limits->max_outputs * (1 + set_words);
    *orders = (ps_orders){
        .has_window_pages = limits->n_window_pages > 0,
        .vocab_size = vocab_size,
        .set_words = set_words,
        .slots = calloc(n_slots, sizeof *orders->slots),
        .copies = calloc(n_slots * slot_words, sizeof(word)),
        .spans = calloc(n_slots, sizeof *orders->spans),
        .masks = (const ps_token_set **)calloc(limits->max_outputs, sizeof *orders->masks),
        .head = calloc(sizeof(ps_order_head) + most_words * sizeof(word), 1)};
    if (!orders->slots || !orders->copies || !orders->spans || !orders->masks || !orders->head) {
        ps_orders_destroy(orders);
        return NULL;
    }
    word *next = orders->copies;
    for (size_t slot = 0; slot < n_slots; slot++)
        for (int i = 0; i < N_ARRAYS; next += words[i++])
            orders->slots[slot].copies[i] = next;
    return orders;
}

void ps_orders_destroy(ps_orders *orders)
{
    if (!orders)
        return;
    free(orders->slots);
    free(orders->copies);
    free(orders->spans);
    free((void *)orders->masks);
    free(orders->head);
    free(orders);
}

ps_order_head *ps_orders_bytes(ps_orders *orders)
{
    return orders->head;
}

/* The words' place in the order. */
static const void *pass_words(ps_orders *orders, const void *words, size_t count)
{
    word *place = orders->cursor;
    if (orders->writes)
        memcpy(place, words, count * sizeof *place);
    orders->cursor += count;
    return place;
}

static word pass_number(ps_orders *orders, word number)
{
    const word *passed = pass_words(orders, &number, 1);
    return orders->writes ? number : *passed;
}

static size_t count_same(const word *copy, const void *array, size_t count)
{
    enum { STRIDE = 64 };
    size_t n_same = 0;
    for (size_t size; n_same < count; n_same += size) {
        size = PS_MIN(count - n_same, STRIDE);
        if (memcmp(copy + n_same, (const word *)array + n_same, size * sizeof *copy) != 0)
            break;
    }
    return n_same;
}

/* Passes an array from about where it differs from the slot's copy, and returns that copy. */
static const void *pass_changes(ps_orders *orders, slot_copy *slot, int which, const void *array,
                                size_t count)
{
    word *copy = slot->copies[which];
    const bool is_known = which >= BIAS && slot->request && slot->sources[which] == array;
    slot->sources[which] = array;
    if (!array)
        return NULL;
    const size_t n_same =
        pass_number(orders, !orders->writes || is_known ? count : count_same(copy, array, count));
    const void *rest = orders->writes ? (const word *)array + n_same : NULL;
    memcpy(copy + n_same, pass_words(orders, rest, count - n_same),
           (count - n_same) * sizeof *copy);
    return copy;
}

static void pass_span(ps_orders *orders, const ps_step *step, const ps_span *given, ps_span *span)
{
    memcpy(span, pass_words(orders, given, sizeof *span / sizeof(word)), sizeof *span);
    ps_draw *draw = &span->draw;
    slot_copy *slot = &orders->slots[span->slot];
    if (slot->request != draw->request)
        slot->request = 0;
    if (!orders->has_window_pages)
        span->window_pages = NULL;
    if (!ps_sample_has_penalties(&span->sampling) && !ps_sample_has_dry(&span->sampling))
        draw->history = NULL;
    if (step->masks_follow)
        draw->mask = NULL;

    const size_t n_pages = PS_CEIL_DIV(span->first_position + span->n_rows, PS_PAGE_TOKENS);
    span->tokens = pass_words(orders, span->tokens, span->n_rows);
    if (draw->targets)
        draw->targets = pass_words(orders, draw->targets, span->n_outputs);
    span->pages = pass_changes(orders, slot, PAGES, span->pages, n_pages);
    span->window_pages = pass_changes(orders, slot, WINDOW_PAGES, span->window_pages, n_pages);
    draw->history = pass_changes(orders, slot, HISTORY, draw->history, span->first_position);
    draw->mask = pass_changes(orders, slot, MASK, draw->mask, orders->set_words);
    draw->bias = pass_changes(orders, slot, BIAS, draw->bias, orders->vocab_size);
    draw->breakers = pass_changes(orders, slot, BREAKERS, draw->breakers, orders->set_words);
    draw->spared = pass_changes(orders, slot, SPARED, draw->spared, orders->set_words);
    slot->request = draw->request;
}

static void pass_step(ps_orders *orders, ps_step *step)
{
    int32_t n_outputs = 0;
    for (int32_t i = 0; i < step->n_spans; i++) {
        pass_span(orders, step, orders->writes ? &step->spans[i] : NULL, &orders->spans[i]);
        n_outputs += orders->spans[i].n_outputs;
    }
    step->spans = orders->spans;
    if (step->masks_follow)
        orders->n_masks = n_outputs;
}

static const ps_token_set *const *pass_masks(ps_orders *orders, const ps_token_set *const *masks)
{
    for (int32_t i = 0; i < orders->n_masks; i++) {
        const ps_token_set *mask = orders->writes ? masks[i] : NULL;
        orders->masks[i] =
            pass_number(orders, mask != NULL) ? pass_words(orders, mask, orders->set_words) : NULL;
    }
    return orders->masks;
}

static ps_order pass_order(ps_orders *orders, bool writes)
{
    ps_order order = orders->head->order;
    orders->writes = writes;
    orders->cursor = (word *)(orders->head + 1);
    if (order.kind == PS_ORDER_SUBMIT)
        pass_step(orders, &order.step);
    if (order.kind == PS_ORDER_DRAW)
        order.masks = pass_masks(orders, order.masks);
    return order;
}

void ps_orders_write(ps_orders *orders, const ps_order *order)
{
    orders->head->order = *order;
    pass_order(orders, true);
    orders->head->size = (char *)orders->cursor - (char *)orders->head;
}

ps_order ps_orders_read(ps_orders *orders)
{
    return pass_order(orders, false);
}
