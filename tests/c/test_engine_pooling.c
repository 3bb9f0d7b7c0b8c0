/* Scheduling and sizing plans that pool, on a mock device. The log-probability of its draw from a
 * prompt's last row stands in for the vector. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "mock_traffic.h"

enum { N_TEXTS = 30, MAX_TEXT = 200 };

typedef struct {
    float expected;
    int32_t n_cached;
    ps_request_id id;
    bool is_done;
} text;

static ps_engine *start(tiny_kind kind, ps_pooling pooling, int device, ps_settings *settings)
{
    ps_error error;
    ps_engine *engine = open_tiny(kind, settings, &mock_device(device)->base);
    ps_plan *plan = ps_model_edit_plan(engine->model);
    plan->target.n_ops = --plan->n_ops;
    plan->ops[plan->n_ops - 1].kind = PS_OP_POOL;
    plan->ops[plan->n_ops - 1].pool.pooling = pooling;
    assert_ok(ps_engine_load(engine, settings, &error), &error);
    ps_settings_destroy(settings);
    return engine;
}

/* All texts start alike, for `n_shared` tokens. */
static void add_text(ps_engine *engine, int32_t n_shared, int32_t n_tokens, text *record)
{
    int32_t tokens[MAX_TEXT];
    const ps_request_id id = ++engine->last_id;
    ps_request request = make_request(engine, tokens, n_tokens, 1, 1 + (uint32_t)id);
    make_request(engine, tokens, PS_MIN(n_shared, n_tokens), 0, 0);
    request.user = record;
    uint64_t entry = 0, history = 0;
    for (int32_t i = 0; i < n_tokens; i++, history += entry)
        entry = mock_entry(history, tokens[i], PS_ROWS_PROMPT, engine->backend->kinds_agree);
    *record = (text){mock_output(entry, 0, -1, NULL, 0, VOCAB_SIZE).logprob, .id = id};
    ps_scheduler_add(engine->scheduler, ps_sequence_create_pooled(&request, id, n_tokens / 2));
}

static void check_whole_prompts(const ps_step *step)
{
    for (const ps_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        assert_true(span->first_position == 0 && span->n_outputs == 1);
        assert_int_equal(span->second_segment, span->n_rows / 2);
    }
}

static void run_step(ps_engine *engine)
{
    ps_error error;
    ps_round round, second;
    assert_true(ps_scheduler_plan(engine->scheduler, &round));
    if (ps_plan_needs_whole_prompts(engine->plan))
        check_whole_prompts(&round.steps[0]);
    assert_ok(mock_submit(engine->backend, &round.steps[0], &error), &error);
    assert_false(ps_scheduler_plan(engine->scheduler, &second));
    assert_ok(mock_collect(engine->backend, engine->sampled, &error), &error);
    const int32_t n_due = ps_scheduler_outputs_due(engine->scheduler);
    assert_int_equal(ps_scheduler_complete(engine->scheduler, engine->sampled, engine->advances),
                     n_due);
    for (const ps_advance *done = engine->advances; done < engine->advances + n_due; done++) {
        text *record = done->event.user;
        assert_true(done->event.finish == PS_FINISH_STOP && !record->is_done);
        assert_true(engine->sampled[done->output].logprob == record->expected);
        record->is_done = true;
        record->n_cached = done->event.n_cached;
        ps_sequence_destroy(done->sequence);
    }
}

static void run_all(ps_engine *engine)
{
    while (ps_engine_busy(engine))
        run_step(engine);
    finish_all(engine);
}

static void random_texts_get_the_vectors_that_they_get_alone(void **state)
{
    (void)state;
    static const tiny_kind kinds[] = {TINY_DENSE, TINY_HYBRID, TINY_WINDOWED};
    int n_hits[PS_COUNT(kinds)] = {0};
    for (unsigned seed = 0; seed < 108; seed++) {
        unsigned random = seed;
        const ps_pooling pooling = seed / 3 % 3;
        ps_settings *settings = SETTINGS("ctx-size", "200", "state-cache-mib", "2");
        settings->parallel = 1 + rand_r(&random) % 8;
        settings->step_tokens = 1 + rand_r(&random) % 250;
        settings->cache_tokens = rand_r(&random) % 2 ? 0 : MAX_TEXT + rand_r(&random) % 1500;
        ps_engine *engine = start(kinds[seed % 3], pooling, (int)seed % N_DEVICES, settings);
        text texts[N_TEXTS];
        for (int i = 0; i < N_TEXTS; i++) {
            const int32_t n_tokens = i % 10 ? 1 + rand_r(&random) % MAX_TEXT : MAX_TEXT;
            add_text(engine, rand_r(&random) % 150, n_tokens, &texts[i]);
            if (rand_r(&random) % 2)
                run_step(engine);
            if (rand_r(&random) % 8 == 0) {
                text *victim = &texts[rand_r(&random) % (i + 1)];
                ps_engine_cancel(engine, victim->id);
                victim->is_done = true;
            }
        }
        run_all(engine);
        for (int i = 0; i < N_TEXTS; i++) {
            assert_true(texts[i].is_done);
            assert_true(texts[i].n_cached == 0 || pooling == PS_POOLING_LAST);
            n_hits[seed % 3] += texts[i].n_cached > 0;
        }
        ps_engine_destroy(engine);
    }
    for (size_t i = 0; i < PS_COUNT(kinds); i++)
        assert_true(n_hits[i] > 10);
}

static void short_texts_fill_their_steps(void **state)
{
    (void)state;
    for (ps_pooling pooling = PS_POOLING_FIRST; pooling <= PS_POOLING_LAST; pooling++) {
        ps_engine *engine = start(TINY_DENSE, pooling, 0,
                                  SETTINGS("ctx-size", "64", "parallel", "0", "step-tokens", "90"));
        text texts[N_TEXTS];
        for (int i = 0; i < N_TEXTS; i++)
            add_text(engine, 0, 9, &texts[i]);
        run_all(engine);
        assert_int_equal(mock_of(engine)->n_steps, N_TEXTS * 9 / 90);
        ps_engine_destroy(engine);
    }
}

static void a_step_holds_any_whole_text_and_the_cache_little_more(void **state)
{
    (void)state;
    for (ps_pooling pooling = PS_POOLING_FIRST; pooling <= PS_POOLING_LAST; pooling++) {
        ps_settings *settings = SETTINGS("parallel", "0");
        settings->is_serving = pooling != PS_POOLING_FIRST;
        ps_engine *engine = start(TINY_DENSE, pooling, 0, settings);
        const ps_limits *limits = &engine->limits;
        assert_int_equal(limits->max_positions, MODEL_CONTEXT);
        assert_int_equal(limits->max_rows, pooling == PS_POOLING_LAST ? 64 : MODEL_CONTEXT);
        assert_true(limits->n_pages * PS_PAGE_TOKENS < 2 * MODEL_CONTEXT);
        ps_engine_destroy(engine);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_texts_get_the_vectors_that_they_get_alone),
        cmocka_unit_test(short_texts_fill_their_steps),
        cmocka_unit_test(a_step_holds_any_whole_text_and_the_cache_little_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
