/* ref keeps the back ends' promises, and the conformance suite notices a back end that doesn't. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "backends/ref/ref.h"
#include "measure/selftest/conformance.h"

static const ps_settings SETTINGS;
static const ps_conformance SUITE = {ps_ref_open,          &SETTINGS,
                                     .tolerance = 0,       .prompt_rows = 37,
                                     .cuts = {2, {1, 17}}, .batch_sizes = {2, {2, 9}}};

static void test_ref_conforms(void **state)
{
    (void)state;
    ps_error error;
    if (ps_conformance_check_list(&SUITE, PS_MODELS_BASIC, &error) != PS_OK)
        fail_msg("%s", error.message);
}

static void test_ref_conforms_with_latents(void **state)
{
    (void)state;
    const ps_test_model *model;
    ps_error error;
    for (size_t i = 0; (model = ps_test_latent_model_at(PS_MODELS_BASIC, i)); i++)
        if (ps_conformance_check(&SUITE, model, &error) != PS_OK)
            fail_msg("%s", error.message);
}

static void test_ref_conforms_with_pools(void **state)
{
    (void)state;
    ps_error error;
    if (ps_conformance_check_pooled_list(&SUITE, PS_MODELS_BASIC, &error) != PS_OK)
        fail_msg("%s", error.message);
}

static void test_every_model_has_a_plan(void **state)
{
    (void)state;
    const ps_test_model *model;
    for (size_t i = 0; (model = ps_test_model_at(PS_MODELS_FULL, i)); i++) {
        ps_test_plan opened;
        ps_error error;
        if (ps_test_plan_open(model, &opened, &error) != PS_OK)
            fail_msg("%s: %s", model->name, error.message);
        const ps_plan *plan = &opened.plan;
        const bool is_hybrid = ps_plan_count(plan, PS_OP_MIXER) > 0;
        const char *config = model->more_config ? model->more_config : "";
        assert_int_equal(is_hybrid, strstr(config, "mamba_") || strstr(config, "linear_num_"));
        if (!is_hybrid) /* a router and its experts take the place of an MLP's two products */
            assert_int_equal(plan->n_ops - ps_plan_count(plan, PS_OP_NORM),
                             3 + 2 * (model->mixed_formats ? 7 : 5));
        ps_test_plan_close(&opened);
    }
}

typedef enum {
    NOT_FINITE,
    INACCURATE,
    BATCH_BIT,
    CUT_BIT,
    WRONG_DRAW,
    STALE_TOKEN,
    STALE_HISTORY,
    GAP_IN_HISTORY,
    KEEPS_REJECTED,
    DROPS_SEVENTH,
    SAVES_AT_END,
    NO_RESTORE,
    LONG_SPAN_BIT,
    UNFUSED_BIT,
    MISCOUNTS,
    KEEPS_OLD_WINDOW_PAGE,
    WINDOW_PAGES_BIT,
    ONE_SEGMENT,
    POOLED_BATCH_BIT,
    N_FAULTS
} fault;

static fault injected;
static const ps_backend_ops *sound_ops;
static bool is_unfused;

enum { MAX_SLOTS = 9, MAX_POSITIONS = 4 * PS_PAGE_TOKENS };

/* Keeps each slot's tokens, as a GPU does, but misses a new request or the tokens it sampled. */
static const int32_t *faulty_history(const ps_ref *ref, const ps_span *span)
{
    static struct {
        int32_t tokens[MAX_POSITIONS], size;
        ps_request_id request;
    } slots[MAX_SLOTS];
    int32_t *tokens = slots[span->slot].tokens, *size = &slots[span->slot].size;
    if (injected != STALE_HISTORY && slots[span->slot].request != span->draw.request)
        *size = 0;
    slots[span->slot].request = span->draw.request;
    for (; *size < span->first_position; ++*size)
        tokens[*size] = span->draw.history[*size];
    for (int32_t i = 0; i < span->n_rows; i++) {
        if (span->tokens[i] != PS_TOKEN_DRAWN)
            tokens[span->first_position + i] = span->tokens[i];
        else if (injected != GAP_IN_HISTORY)
            tokens[span->first_position + i] =
                ps_ref_drawn(ref, span)[(span->first_position + i) % PS_DRAWN_POSITIONS];
    }
    *size = span->first_position + span->n_rows;
    return tokens;
}

static ps_span_state faulty_state(const ps_span *span)
{
    ps_span_state state = span->state;
    if (injected == KEEPS_REJECTED)
        state.n_tentative = state.n_accepted = 0;
    if (injected == DROPS_SEVENTH)
        state.n_accepted = PS_MIN(state.n_accepted, PS_MAX_TENTATIVE_ROWS - 1);
    if (injected == SAVES_AT_END && state.save_position)
        state.save_position = span->first_position + span->n_rows - state.n_tentative;
    state.restores &= injected != NO_RESTORE;
    return state;
}

static ps_status faulty_counts(ps_backend *backend, uint32_t *counts, ps_error *error)
{
    PS_TRY(sound_ops->read_expert_counts(backend, counts, error));
    counts[7] += injected == MISCOUNTS;
    return PS_OK;
}

/* Whether the span's first entry has changed since its window passed that page. */
static bool sees_other_first_page(const ps_span *span)
{
    static int32_t first_page;
    if (span->first_position == 0 && span->window_pages)
        first_page = span->window_pages[0];
    return span->first_position > 2 * PS_PAGE_TOKENS && span->window_pages[0] != first_page;
}

static ps_status faulty_submit(ps_backend *backend, const ps_step *step, ps_error *error)
{
    ps_ref *ref = (ps_ref *)backend;
    const ps_span *first = step->spans;
    ps_span spans[MAX_SLOTS];
    for (int32_t i = 0; i < step->n_spans; i++) {
        spans[i] = step->spans[i];
        spans[i].draw.history = faulty_history(ref, &step->spans[i]);
        spans[i].state = faulty_state(&step->spans[i]);
        if (injected == ONE_SEGMENT)
            spans[i].second_segment = 0;
    }
    PS_TRY(sound_ops->submit(backend, &(ps_step){.spans = spans, .n_spans = step->n_spans}, error));
    if (injected == NOT_FINITE)
        ref->results[3] = NAN;
    if (injected == INACCURATE)
        ref->results[3] += 0.01f;
    if ((injected == BATCH_BIT && step->n_spans == 9) ||
        (injected == CUT_BIT && first->kind == PS_ROWS_PROMPT && first->first_position == 17) ||
        (injected == LONG_SPAN_BIT && first->kind == PS_ROWS_GENERATED &&
         first->n_rows > PS_SHORT_SPAN_ROWS) ||
        (injected == KEEPS_OLD_WINDOW_PAGE && sees_other_first_page(first)) ||
        (injected == POOLED_BATCH_BIT && step->n_spans > 1) ||
        (injected == UNFUSED_BIT && is_unfused))
        ref->results[3] = nextafterf(ref->results[3], 100);
    for (int32_t i = 0; injected == WINDOW_PAGES_BIT && first->window_pages && i < ref->n_outputs;
         i++) {
        float *logit = &ref->results[i * ref->plan->vocab_size + 3];
        *logit = nextafterf(*logit, 100);
    }
    if (injected == WRONG_DRAW && first->sampling.top_p < 1)
        ref->sampled[0].token ^= 1;
    if (injected == STALE_TOKEN)
        memcpy(ref->drawn + PS_DRAWN_POSITIONS, ref->drawn + 2 * PS_DRAWN_POSITIONS,
               PS_DRAWN_POSITIONS * sizeof *ref->drawn);
    return PS_OK;
}

static ps_status faulty_open(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    static ps_backend_ops ops;
    PS_TRY(ps_ref_open(settings, backend, error));
    sound_ops = (*backend)->ops;
    ops = *sound_ops;
    ops.submit = faulty_submit;
    ops.read_expert_counts = faulty_counts;
    is_unfused = settings->unfused & PS_UNFUSED_MOE;
    (*backend)->ops = &ops;
    return PS_OK;
}

static void test_the_suite_finds_faults(void **state)
{
    (void)state;
    static const char *const reports[] = {
        [NOT_FINITE] = "is inf from ref's",
        [INACCURATE] = "from ref's",
        [BATCH_BIT] = "in a batch",
        [CUT_BIT] = "with the prompt cut",
        [WRONG_DRAW] = "sampled",
        [STALE_TOKEN] = "PS_TOKEN_DRAWN",
        [STALE_HISTORY] = "mid-sequence",
        [GAP_IN_HISTORY] = "PS_TOKEN_DRAWN",
        [KEEPS_REJECTED] = "with drafts",
        [DROPS_SEVENTH] = "with drafts",
        [SAVES_AT_END] = "with snapshots",
        [NO_RESTORE] = "with snapshots",
        [LONG_SPAN_BIT] = "in long generated spans",
        [UNFUSED_BIT] = "unfused",
        [MISCOUNTS] = "chose expert 7",
        [KEEPS_OLD_WINDOW_PAGE] = "with recycled window pages",
        [WINDOW_PAGES_BIT] = "unfused",
        [ONE_SEGMENT] = "from ref's",
        [POOLED_BATCH_BIT] = "pooled together",
    };
    enum { DENSE = 0, WINDOWED = 2, HYBRID = 3 }; /* among the test models */
    ps_conformance suite = SUITE;
    suite.open = faulty_open;
    suite.tolerance = 1e-3f;
    for (injected = NOT_FINITE; injected < N_FAULTS; injected++) {
        ps_error error;
        const size_t index = injected < KEEPS_REJECTED          ? DENSE
                             : injected < KEEPS_OLD_WINDOW_PAGE ? HYBRID
                                                                : WINDOWED;
        const ps_status status =
            injected < ONE_SEGMENT
                ? ps_conformance_check(&suite, ps_test_model_at(PS_MODELS_SMOKE, index), &error)
                : ps_conformance_check_pooled_list(&suite, PS_MODELS_SMOKE, &error);
        assert_int_equal(status, PS_ERROR_DEVICE);
        if (!strstr(error.message, reports[injected]))
            fail_msg("expected \"%s\" in: %s", reports[injected], error.message);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_ref_conforms),
        cmocka_unit_test(test_ref_conforms_with_latents),
        cmocka_unit_test(test_ref_conforms_with_pools),
        cmocka_unit_test(test_every_model_has_a_plan),
        cmocka_unit_test(test_the_suite_finds_faults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
