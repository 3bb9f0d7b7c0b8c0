/* Embedding and reranking through the public calls, on random weights. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <math.h>
#include <string.h>

#include "engine_fixture.h"
#include "models/readout.h"

enum { WIDTH = 64, POSITIONS = 80, N_INPUTS = 24, N_IDS = 50 };

#define SHAPE                                                                                      \
    ", \"hidden_size\": 64, \"intermediate_size\": 64, \"num_hidden_layers\": 2,"                  \
    " \"num_attention_heads\": 2, \"vocab_size\": 50, \"max_position_embeddings\": 80}"
#define ENCODER(pooling) "{\"model_type\": \"bert\", \"pooling\": \"" pooling "\"" SHAPE
#define DECODER(pooling) "{\"model_type\": \"llama\", \"pooling\": \"" pooling "\"" SHAPE

/* Destroys the settings. */
static ps_engine *load(const char *config, ps_settings *settings)
{
    ps_error error;
    ps_model *model;
    ps_engine *engine;
    settings->device = PS_DEVICE_CPU;
    settings->threads = 1;
    assert_ok(
        ps_model_open_random_text(config, (ps_weight_format){.type = PS_BF16}, &model, &error),
        &error);
    assert_ok(ps_engine_open_model(settings, model, &engine, &error), &error);
    assert_ok(ps_engine_load(engine, settings, &error), &error);
    ps_settings_destroy(settings);
    return engine;
}

/* Of any length up to the limit. All start alike, so that a decoder finds pages in its cache. */
static void make_inputs(int32_t ids[N_INPUTS][POSITIONS], ps_input *inputs)
{
    for (uint64_t i = 0; i < N_INPUTS; i++) {
        for (uint64_t at = 0; at < POSITIONS; at++)
            ids[i][at] = (int32_t)(ps_sample_mix(at < 40 ? at : at + i * POSITIONS) % N_IDS);
        const size_t length = i == 0 ? POSITIONS : 1 + ps_sample_mix(i) % POSITIONS;
        inputs[i] = (ps_input){ids[i], length, .second_segment = i % 2 * length / 2};
    }
}

static void run(ps_engine *engine, const ps_input *inputs, size_t count, float *results)
{
    ps_error error;
    assert_ok(ps_engine_use(engine) == PS_USE_RERANK
                  ? ps_engine_rerank(engine, inputs, count, results, &error)
                  : ps_engine_embed(engine, inputs, count, WIDTH, true, results, &error),
              &error);
    assert_false(ps_engine_busy(engine));
}

static void a_batch_changes_no_bit(void **state)
{
    (void)state;
    static const char *const configs[] = {ENCODER("mean"), ENCODER("cls"),  ENCODER("rank"),
                                          DECODER("last"), DECODER("mean"), DECODER("rank")};
    int32_t ids[N_INPUTS][POSITIONS];
    ps_input inputs[N_INPUTS];
    make_inputs(ids, inputs);
    for (size_t kind = 0; kind < PS_COUNT(configs); kind++) {
        ps_engine *quiet = load(configs[kind], SETTINGS("parallel", "1"));
        ps_engine *crowded = load(configs[kind], SETTINGS("parallel", "5", "step-tokens", "93"));
        quiet->defaults.request.use_prefix_cache = false;
        const size_t size = ps_engine_use(quiet) == PS_USE_RERANK ? 1 : WIDTH;
        float together[N_INPUTS * WIDTH], alone[WIDTH];
        run(crowded, inputs, N_INPUTS, together);
        for (size_t i = 0; i < N_INPUTS; i++) {
            run(quiet, &inputs[i], 1, alone);
            assert_memory_equal(alone, together + i * size, size * sizeof *alone);
        }
        assert_memory_not_equal(together, together + size, size * sizeof *alone);
        ps_engine_destroy(quiet);
        ps_engine_destroy(crowded);
    }
}

static void a_bad_input_refuses_its_batch_and_leaves_the_engine_idle(void **state)
{
    (void)state;
    int32_t ids[POSITIONS + 1] = {0}, outside[] = {0, N_IDS};
    const struct {
        ps_input input;
        ps_status status;
        const char *words;
    } cases[] = {
        {{.ids = ids}, PS_ERROR_ARGUMENT, "input 1: it has no tokens"},
        {{.ids = ids, .n_ids = POSITIONS + 1}, PS_ERROR_CONTEXT, "81 tokens"},
        {{.ids = outside, .n_ids = 2}, PS_ERROR_ARGUMENT, "has id 50"},
        {{.ids = ids, .n_ids = 2, .second_segment = 3}, PS_ERROR_ARGUMENT, "second segment"},
    };
    ps_engine *engine = load(ENCODER("mean"), SETTINGS("parallel", "2"));
    ps_input inputs[2] = {{.ids = ids, .n_ids = 3}};
    float vectors[2 * WIDTH];
    ps_error error;
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        inputs[1] = cases[i].input;
        assert_int_equal(ps_engine_embed(engine, inputs, 2, WIDTH, true, vectors, &error),
                         cases[i].status);
        assert_contains(error.message, cases[i].words);
        assert_false(ps_engine_busy(engine));
    }
    run(engine, NULL, 0, NULL);
    ps_engine_destroy(engine);
}

static void a_vector_that_is_not_finite_ends_its_batch(void **state)
{
    (void)state;
    int32_t ids[N_INPUTS][POSITIONS];
    ps_input inputs[N_INPUTS];
    float scores[N_INPUTS];
    ps_error error;
    make_inputs(ids, inputs);
    ps_engine *engine = load(ENCODER("rank"), SETTINGS("parallel", "2"));
    float *bias = ps_model_readout(engine->model)->layers[0].bias;
    bias[0] = NAN;
    assert_int_equal(ps_engine_rerank(engine, inputs, N_INPUTS, scores, &error), PS_ERROR_FORMAT);
    assert_contains(error.message, "isn't finite");
    assert_false(ps_engine_busy(engine));
    bias[0] = 0;
    run(engine, inputs, N_INPUTS, scores);
    ps_engine_destroy(engine);
}

static void each_model_takes_only_the_calls_of_its_use(void **state)
{
    (void)state;
    static const char *const configs[] = {[PS_USE_GENERATE] = DECODER("none"),
                                          [PS_USE_EMBED] = DECODER("last"),
                                          [PS_USE_RERANK] = DECODER("rank")};
    int32_t ids[] = {1, 2, 3};
    const ps_input input = {.ids = ids, .n_ids = PS_COUNT(ids)};
    for (ps_use use = 0; use < PS_COUNT(configs); use++) {
        ps_engine *engine = load(configs[use], SETTINGS("parallel", "1"));
        assert_int_equal(ps_engine_use(engine), use);
        assert_int_equal(ps_engine_embedding_size(engine), use == PS_USE_EMBED ? WIDTH : 0);
        ps_request request = ps_engine_default_request(engine);
        request.prompt = ids;
        request.n_prompt = PS_COUNT(ids);
        ps_request_id id;
        ps_error error;
        float result;
        ps_status statuses[PS_COUNT(configs)];
        statuses[PS_USE_GENERATE] = ps_engine_submit(engine, &request, &id, &error);
        statuses[PS_USE_EMBED] = ps_engine_embed(engine, &input, 1, 1, false, &result, &error);
        statuses[PS_USE_RERANK] = ps_engine_rerank(engine, &input, 1, &result, &error);
        for (ps_use call = 0; call < PS_COUNT(statuses); call++)
            assert_int_equal(statuses[call], call == use ? PS_OK : PS_ERROR_UNSUPPORTED);
        ps_engine_destroy(engine);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_batch_changes_no_bit),
        cmocka_unit_test(a_bad_input_refuses_its_batch_and_leaves_the_engine_idle),
        cmocka_unit_test(a_vector_that_is_not_finite_ends_its_batch),
        cmocka_unit_test(each_model_takes_only_the_calls_of_its_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
