/* The host's sampler: its routes against each other, what it promises for any settings, and its
 * place in ref and cpu. test_sampler.py has the independent oracle. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "backends/sampler.h"
#include "backends/sampler/adjust.h"
#include "backends/sampler/rejection.h"
#include "measure/selftest/draws.h"

enum { MAX_VOCAB = 2000 };

static const ps_settings SETTINGS = {.threads = 2};
static uint64_t scratch[2 * MAX_VOCAB];

/* Frees the case before. Small vocabularies come most often, for speed. */
static ps_draw_case next_case(ps_draw_source *source)
{
    ps_arena_free(&source->memory);
    const int32_t most = ps_draw_source_below(source, 32) ? 100 : MAX_VOCAB;
    source->vocab_size = 1 + ps_draw_source_below(source, most);
    source->max_outputs = 1;
    ps_draw_case made;
    ps_error error;
    assert_int_equal(ps_draw_source_next(source, &made, &error), PS_OK);
    return made;
}

static ps_sampled draw_on(ps_route route, ps_draw_case drawn, int32_t vocab_size)
{
    ps_sampled result;
    drawn.span.draw.route = route;
    ps_sample_output(drawn.logits, vocab_size, &drawn.span, 0, NULL, scratch, &result);
    return result;
}

static int32_t last_position(const ps_span *span)
{
    return span->first_position + span->n_rows - 1;
}

/* How draws with both top-k and top-p ended. */
typedef struct {
    int by_bounds, by_mass, ran_out;
} joint_outcomes;

static void count_joint_outcome(const ps_draw_case *drawn, int32_t vocab_size, int32_t token,
                                joint_outcomes *outcomes)
{
    const ps_span *span = &drawn->span;
    const logit_row row = scan_row(drawn->logits, vocab_size);
    if (!span->sampling.top_k || span->sampling.top_p == 1 || row.magnitude > PS_LOGIT_LIMIT)
        return;
    const chain at = start_chain(row, &span->sampling, last_position(span), scratch);
    const rejection tried = draw_by_rejection(&at);
    if (tried.token < 0) {
        outcomes->ran_out++;
        return;
    }
    assert_int_equal(tried.token, token);
    ++*(tried.total_mass ? &outcomes->by_mass : &outcomes->by_bounds);
}

static void test_the_routes_agree(void **state)
{
    (void)state;
    enum { CUTS = PS_CASE_TOP_K | PS_CASE_TOP_P | PS_CASE_MIN_P | PS_CASE_SIGMA };
    ps_draw_source source = {.state = 1, .max_history = 12};
    int by_rounds[PS_MAX_ROUNDS + 1] = {0};
    joint_outcomes joint = {0};
    for (int n_compared = 0; n_compared < 100000;) {
        source.features = n_compared % 4 ? CUTS : PS_CASE_ALL;
        const ps_draw_case drawn = next_case(&source);
        const ps_sampled rejected = draw_on(PS_ROUTE_REJECTION, drawn, source.vocab_size);
        if (rejected.rounds == 0)
            continue;
        const ps_sampled selected = draw_on(PS_ROUTE_SELECT, drawn, source.vocab_size);
        assert_int_equal(rejected.token, selected.token);
        assert_int_equal(selected.rounds, 0);
        assert_in_range(rejected.rounds, 1, PS_MAX_ROUNDS);
        by_rounds[rejected.rounds]++;
        n_compared++;
        if (source.features == CUTS)
            count_joint_outcome(&drawn, source.vocab_size, selected.token, &joint);
    }
    ps_arena_free(&source.memory);
    for (int rounds = 1; rounds <= PS_MAX_ROUNDS; rounds++)
        assert_true(by_rounds[rounds] >= 100);
    print_message("top-k with top-p: %d by bounds, %d by the top-k mass, %d ran out\n",
                  joint.by_bounds, joint.by_mass, joint.ran_out);
    assert_true(joint.by_bounds >= 1000 && joint.by_mass >= 1000 && joint.ran_out >= 10);
}

static bool is_allowed(const ps_draw *draw, int32_t token)
{
    return !draw->mask || ps_sample_in_set(draw->mask, token);
}

static bool is_banned(const ps_draw *draw, int32_t token)
{
    return draw->bias && draw->bias[token] == -INFINITY;
}

static void test_any_settings_give_an_allowed_token(void **state)
{
    (void)state;
    ps_draw_source source = {
        .state = 2, .max_history = 12, .features = PS_CASE_ALL & ~PS_CASE_TARGETS};
    int n_not_finite = 0, n_all_banned = 0;
    for (int i = 0; i < 20000; i++) {
        const ps_draw_case drawn = next_case(&source);
        const ps_draw *draw = &drawn.span.draw;
        const ps_sampled result = draw_on(PS_ROUTE_SELECT, drawn, source.vocab_size);
        bool all_finite = true, all_banned = true;
        for (int32_t token = 0; token < source.vocab_size; token++) {
            all_finite &= isfinite(drawn.logits[token]) != 0;
            all_banned &= !is_allowed(draw, token) || is_banned(draw, token);
        }
        n_not_finite += !all_finite;
        n_all_banned += all_banned;
        if (!all_finite) {
            assert_int_equal(result.token, -1);
            continue;
        }
        assert_in_range(result.token, 0, source.vocab_size - 1);
        assert_true(is_allowed(draw, result.token));
        assert_int_equal(is_banned(draw, result.token), all_banned);
        assert_true(result.logprob <= 0);
    }
    ps_arena_free(&source.memory);
    assert_true(n_not_finite >= 100 && n_all_banned >= 100);
}

/* Straight from sampling.h, in quadratic time. */
static ps_sample_tally plain_tally(const ps_span *span, int32_t token)
{
    const ps_sampling *sampling = &span->sampling;
    const int32_t size = last_position(span) + 1, *history = span->tokens - span->first_position;
    ps_sample_tally tally = {.repetition = -1};
    if (ps_sample_has_penalties(sampling))
        for (int32_t i = ps_sample_window_start(size, sampling->repeat_last_n); i < size; i++)
            tally.count += history[i] == token;
    if (!ps_sample_has_dry(sampling) || ps_sample_in_set(span->draw.breakers, token))
        return tally;
    const int32_t start = ps_sample_window_start(size, sampling->dry_penalty_last_n);
    for (int32_t i = start + 1; i < size; i++) {
        const int32_t length =
            history[i] == token ? ps_sample_repetition(history, size, start, i, span->draw.breakers)
                                : -1;
        tally.repetition = PS_MAX(tally.repetition, length);
    }
    return tally;
}

/* Returns the longest repetition. */
static int32_t check_adjusted(const ps_draw_case *drawn, logit_row row)
{
    static ps_sample_tally tallies[MAX_VOCAB];
    static float adjusted[MAX_VOCAB];
    const ps_span *span = &drawn->span;
    const ps_draw *draw = &span->draw;
    const ps_sample_adjustment job = {
        row.logits,
        row.size,
        row.magnitude > PS_LOGIT_LIMIT,
        &span->sampling,
        draw,
        {draw->history, span->tokens, NULL, span->first_position, last_position(span) + 1},
        tallies};
    const float *found = ps_sample_adjust(&job, adjusted) ? adjusted : row.logits;
    int32_t longest = 0;
    for (int32_t token = 0; token < row.size; token++) {
        const ps_sample_tally tally = plain_tally(span, token);
        assert_true(found[token] == ps_sample_adjusted(&span->sampling, row.logits[token],
                                                       draw->bias ? draw->bias[token] : 0,
                                                       tally.count, tally.repetition,
                                                       !is_allowed(draw, token)));
        longest = PS_MAX(longest, tally.repetition);
    }
    return longest;
}

static void test_adjusted_logits_are_those_defined(void **state)
{
    (void)state;
    ps_draw_source source = {
        .state = 3, .features = PS_CASE_BIAS | PS_CASE_PENALTIES | PS_CASE_DRY | PS_CASE_MASK};
    int n_at_limit = 0;
    for (int i = 0; i < 4000; i++) {
        source.max_history = i % 4 ? 60 : PS_DRY_MAX_LENGTH + 100;
        const ps_draw_case drawn = next_case(&source);
        const logit_row row = scan_row(drawn.logits, source.vocab_size);
        if (isfinite(row.magnitude))
            n_at_limit += check_adjusted(&drawn, row) == PS_DRY_MAX_LENGTH;
    }
    ps_arena_free(&source.memory);
    assert_true(n_at_limit >= 5);
}

static void check_backend(ps_draw_check check)
{
    static const int32_t sizes_and_rows[][2] = {{1, 30}, {33, 300}, {1000, 200}, {152064, 8}};
    check.settings = &SETTINGS;
    check.max_batch = 9;
    check.max_history = 70;
    ps_error error;
    for (size_t i = 0; i < PS_COUNT(sizes_and_rows); i++, check.seed++) {
        check.vocab_size = sizes_and_rows[i][0];
        check.n_rows = sizes_and_rows[i][1];
        if (ps_draw_check_cases(&check, &error) != PS_OK)
            fail_msg("%s", error.message);
    }
    check.n_rows = 100;
    if (ps_draw_check_large_top_k(&check, &error) != PS_OK)
        fail_msg("%s", error.message);
}

static void test_ref_draws_as_the_host(void **state)
{
    (void)state;
    check_backend((ps_draw_check){.open = ps_ref_open});
}

static void test_cpu_draws_as_the_host(void **state)
{
    (void)state;
    check_backend((ps_draw_check){.open = ps_cpu_open, .seed = 100});
}

/* ---- The check notices a back end that ignores any one thing ---- */

enum { N_FAULTS = 20, FAULTY_BATCH = 4 };

static int injected;
static const ps_backend_ops *sound_ops;

static void ignore_one_thing(ps_span *span)
{
    const ps_sampling neutral = ps_sampling_neutral();
    ps_sampling *sampling = &span->sampling;
    ps_draw *draw = &span->draw;
    int fault = 0;
#define IGNORE(field, value) ((field) = injected == fault++ ? (value) : (field))
    IGNORE(sampling->repeat_penalty, 1);
    IGNORE(sampling->frequency_penalty, 0);
    IGNORE(sampling->presence_penalty, 0);
    IGNORE(sampling->repeat_last_n, -1);
    IGNORE(sampling->dry_base, neutral.dry_base);
    IGNORE(sampling->dry_penalty_last_n, -1);
    IGNORE(sampling->top_n_sigma, 0);
    IGNORE(sampling->top_k, 0);
    IGNORE(sampling->typical_p, 1);
    IGNORE(sampling->top_p, 1);
    IGNORE(sampling->min_p, 0);
    IGNORE(sampling->temperature_first, false);
    IGNORE(sampling->choice, 0);
    IGNORE(draw->bias, NULL);
    IGNORE(draw->breakers, NULL);
    IGNORE(draw->spared, NULL);
    IGNORE(draw->mask, NULL);
    IGNORE(draw->targets, NULL);
    IGNORE(draw->n_top, 0);
    IGNORE(draw->route, PS_ROUTE_SELECT);
    assert_int_equal(fault, N_FAULTS);
}

static ps_status faulty_submit(ps_backend *backend, const ps_step *step, ps_error *error)
{
    ps_span spans[FAULTY_BATCH];
    for (int32_t i = 0; i < step->n_spans; i++) {
        spans[i] = step->spans[i];
        ignore_one_thing(&spans[i]);
    }
    ps_step changed = *step;
    changed.spans = spans;
    return sound_ops->submit(backend, &changed, error);
}

static ps_status faulty_open(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    static ps_backend_ops ops;
    PS_TRY(ps_ref_open(settings, backend, error));
    sound_ops = (*backend)->ops;
    ops = *sound_ops;
    ops.submit = faulty_submit;
    (*backend)->ops = &ops;
    return PS_OK;
}

static void test_the_check_finds_faults(void **state)
{
    (void)state;
    const ps_draw_check check = {
        faulty_open,      &SETTINGS, .vocab_size = 300, .n_rows = 1000, .max_batch = FAULTY_BATCH,
        .max_history = 70};
    for (injected = 0; injected < N_FAULTS; injected++) {
        ps_error error;
        if (ps_draw_check_cases(&check, &error) != PS_ERROR_DEVICE)
            fail_msg("fault %d went unnoticed", injected);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_routes_agree),
        cmocka_unit_test(test_any_settings_give_an_allowed_token),
        cmocka_unit_test(test_adjusted_logits_are_those_defined),
        cmocka_unit_test(test_ref_draws_as_the_host),
        cmocka_unit_test(test_cpu_draws_as_the_host),
        cmocka_unit_test(test_the_check_finds_faults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
