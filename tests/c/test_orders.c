/* The leader's orders, written and read back without MPI. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>

#include "backends/sampling.h"
#include "engine/ranks/orders.h"

enum {
    N_SLOTS = 3,
    N_POSITIONS = 4096,
    N_PAGES = N_POSITIONS / PS_PAGE_TOKENS,
    VOCAB_SIZE = 2500,
    SET_WORDS = PS_CEIL_DIV(VOCAB_SIZE, 32),
    MOST_ROWS = 8,
};

static const ps_limits LIMITS = {.max_rows = N_SLOTS * MOST_ROWS,
                                 .max_outputs = N_SLOTS * MOST_ROWS,
                                 .max_sequences = N_SLOTS,
                                 .max_positions = N_POSITIONS,
                                 .n_window_pages = 1};

typedef struct {
    ps_request_id request;
    int32_t tokens[N_POSITIONS], pages[N_PAGES], window_pages[N_PAGES];
    float bias[VOCAB_SIZE];
    ps_token_set mask[SET_WORDS], breakers[SET_WORDS], spared[SET_WORDS];
} sequence;

static uint32_t below(uint32_t limit)
{
    static uint64_t count;
    return (uint32_t)(ps_sample_mix(++count) % limit);
}

static void change_a_byte(void *array, size_t size)
{
    ((uint8_t *)array)[below((uint32_t)size)] += 1 + below(255);
}

/* A new request may have its arrays where the last one had. */
static void change(sequence *of)
{
    change_a_byte(of->tokens, sizeof of->tokens);
    change_a_byte(of->pages, sizeof of->pages);
    change_a_byte(of->window_pages, sizeof of->window_pages);
    change_a_byte(of->mask, sizeof of->mask);
    if (of->request && below(4))
        return;
    of->request = below(3) ? of->request + 1 : 0;
    change_a_byte(of->bias, sizeof of->bias);
    change_a_byte(of->breakers, sizeof of->breakers);
    change_a_byte(of->spared, sizeof of->spared);
}

static ps_span span_with_all(const sequence *of, int32_t slot, int32_t first, int32_t n_rows)
{
    return (ps_span){.slot = slot,
                     .first_position = first,
                     .n_rows = n_rows,
                     .n_outputs = n_rows,
                     .tokens = of->tokens + first,
                     .pages = of->pages,
                     .window_pages = of->window_pages,
                     .sampling = {.repeat_last_n = -1, .repeat_penalty = 2},
                     .draw = {of->request, of->tokens, of->bias, of->breakers, of->spared, of->mask,
                              .targets = of->tokens}};
}

static ps_order pass(ps_orders *from, ps_orders *to, ps_order order)
{
    ps_orders_write(from, &order);
    memcpy(ps_orders_bytes(to), ps_orders_bytes(from), ps_orders_bytes(from)->size);
    return ps_orders_read(to);
}

static void assert_copy(const void *copy, const void *original, size_t n_words)
{
    assert_int_equal(copy != NULL, original != NULL);
    assert_true(!original || (copy && copy != original && !memcmp(copy, original, 4 * n_words)));
}

static void assert_same_span(const ps_span *found, const ps_span *span, bool masks_follow)
{
    const size_t n_pages = PS_CEIL_DIV(span->first_position + span->n_rows, PS_PAGE_TOKENS);
    assert_int_equal(found->slot, span->slot);
    assert_int_equal(found->first_position, span->first_position);
    assert_copy(found->tokens, span->tokens, span->n_rows);
    assert_copy(found->pages, span->pages, n_pages);
    assert_copy(found->window_pages, span->window_pages, n_pages);
    assert_copy(found->draw.history, span->draw.history, span->first_position);
    assert_copy(found->draw.targets, span->draw.targets, span->n_outputs);
    assert_copy(found->draw.bias, span->draw.bias, VOCAB_SIZE);
    assert_copy(found->draw.breakers, span->draw.breakers, SET_WORDS);
    assert_copy(found->draw.spared, span->draw.spared, SET_WORDS);
    assert_copy(found->draw.mask, masks_follow ? NULL : span->draw.mask, SET_WORDS);
}

static void pass_a_random_step(ps_orders *leader, ps_orders *follower, sequence *sequences)
{
    ps_span spans[N_SLOTS];
    const ps_token_set *masks[N_SLOTS * MOST_ROWS];
    ps_step step = {spans, .masks_follow = below(2)};
    int32_t n_outputs = 0;
    for (int32_t slot = (int32_t)below(N_SLOTS); slot < N_SLOTS; slot++) {
        change(&sequences[slot]);
        ps_span *span = &spans[step.n_spans++];
        const int32_t n_rows = 1 + (int32_t)below(MOST_ROWS);
        *span = span_with_all(&sequences[slot], slot, (int32_t)below(N_POSITIONS - n_rows), n_rows);
        if (below(4) == 0)
            span->draw = (ps_draw){.request = span->draw.request};
        for (int32_t i = 0; i < span->n_outputs; i++)
            masks[n_outputs++] = below(2) ? sequences[slot].mask : NULL;
    }
    const ps_step found = pass(leader, follower, (ps_order){PS_ORDER_SUBMIT, .step = step}).step;
    assert_int_equal(found.n_spans, step.n_spans);
    for (int32_t i = 0; i < step.n_spans; i++)
        assert_same_span(&found.spans[i], &spans[i], step.masks_follow);
    if (!step.masks_follow)
        return;
    const ps_order drawn = pass(leader, follower, (ps_order){PS_ORDER_DRAW, .masks = masks});
    for (int32_t i = 0; i < n_outputs; i++)
        assert_copy(drawn.masks[i], masks[i], SET_WORDS);
}

static void a_follower_reads_what_the_leader_has(void **state)
{
    (void)state;
    static sequence sequences[N_SLOTS];
    ps_orders *leader = ps_orders_create(&LIMITS, VOCAB_SIZE);
    ps_orders *follower = ps_orders_create(&LIMITS, VOCAB_SIZE);
    for (int round = 0; round < 3000; round++)
        pass_a_random_step(leader, follower, sequences);
    ps_orders_destroy(leader);
    ps_orders_destroy(follower);
}

static void the_largest_step_fits_and_its_repeat_is_short(void **state)
{
    (void)state;
    static sequence full;
    memset(&full, 1, sizeof full);
    ps_span spans[N_SLOTS];
    for (int32_t slot = 0; slot < N_SLOTS; slot++)
        spans[slot] = span_with_all(&full, slot, N_POSITIONS - MOST_ROWS, MOST_ROWS);
    const ps_order order = {PS_ORDER_SUBMIT, .step = {spans, .n_spans = N_SLOTS}};
    ps_orders *leader = ps_orders_create(&LIMITS, VOCAB_SIZE);
    ps_orders_write(leader, &order);
    assert_true(ps_orders_bytes(leader)->size > N_SLOTS * (sizeof full.tokens + sizeof full.bias));
    ps_orders_write(leader, &order);
    assert_true(ps_orders_bytes(leader)->size < 2 * sizeof spans);
    ps_orders_destroy(leader);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_follower_reads_what_the_leader_has),
        cmocka_unit_test(the_largest_step_fits_and_its_repeat_is_short),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
