/* What becomes of a request between its submission and the device. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <float.h>

#include "base/file.h"
#include "engine/request.h"
#include "engine_fixture.h"
#include "mock_backend.h"

static ps_engine *start(ps_settings *settings)
{
    return load_tiny_model(settings, &mock_create(1, true)->base);
}

/* ---- Refusals ---- */

static void assert_refused(ps_engine *engine, ps_request request, ps_status code, const char *words)
{
    ps_error error;
    ps_request_id id;
    assert_int_equal(ps_engine_submit(engine, &request, &id, &error), code);
    assert_contains(error.message, words);
    assert_false(ps_engine_busy(engine));
}

static void a_bad_prompt_is_refused(void **state)
{
    (void)state;
    ps_engine *engine = start(SETTINGS("ctx-size", "512"));
    int32_t prompt[600];
    assert_refused(engine, make_request(engine, prompt, 0, 1, 1), PS_ERROR_ARGUMENT, "empty");
    assert_refused(engine, make_request(engine, prompt, 600, 0, 1), PS_ERROR_CONTEXT,
                   "600 tokens, but the context holds only 512");
    assert_refused(engine, make_request(engine, prompt, 512, 1, 1), PS_ERROR_CONTEXT, "no room");

    const ps_request request = make_request(engine, prompt, 3, 2, 1);
    prompt[2] = ps_engine_vocab_size(engine);
    assert_refused(engine, request, PS_ERROR_ARGUMENT, "token 2 has id 200");
    prompt[2] = -1;
    assert_refused(engine, request, PS_ERROR_ARGUMENT, "token 2 has id -1");
    prompt[2] = VOCAB_SIZE - 1;
    assert_int_equal(run_alone(engine, request).n_tokens, 2);
    ps_engine_destroy(engine);
}

static void a_value_out_of_range_is_refused_by_name(void **state)
{
    (void)state;
    ps_engine *engine = start(SETTINGS("parallel", "1"));
    int32_t prompt[3];
    const ps_request sound = make_request(engine, prompt, 3, 2, 1);
    ps_request bad;
#define SAMPLING(member) #member, &bad.sampling.member
    const struct {
        const char *name;
        float *member;
        float below, above; /* just outside its range */
    } reals[] = {
        {SAMPLING(repeat_penalty), 0, INFINITY},
        {SAMPLING(frequency_penalty), -INFINITY, INFINITY},
        {SAMPLING(presence_penalty), -INFINITY, INFINITY},
        {SAMPLING(dry_multiplier), -0.01f, INFINITY},
        {SAMPLING(dry_base), -0.01f, INFINITY},
        {SAMPLING(top_n_sigma), -INFINITY, INFINITY},
        {SAMPLING(typical_p), -0.01f, 1.01f},
        {SAMPLING(top_p), -0.01f, 1.01f},
        {SAMPLING(min_p), -0.01f, 1.01f},
        {SAMPLING(xtc_probability), -0.01f, 1.01f},
        {SAMPLING(xtc_threshold), -0.01f, 1.01f},
        {SAMPLING(temperature), -0.01f, INFINITY},
    };
    for (size_t i = 0; i < PS_COUNT(reals); i++) {
        const float values[] = {NAN, -INFINITY, reals[i].below, reals[i].above};
        for (size_t j = 0; j < PS_COUNT(values); j++) {
            bad = sound;
            *reals[i].member = values[j];
            assert_refused(engine, bad, PS_ERROR_ARGUMENT, reals[i].name);
        }
    }
    const struct {
        const char *words;
        int32_t *member, value;
    } integers[] = {
        {SAMPLING(repeat_last_n), -2},
        {SAMPLING(dry_allowed_length), -1},
        {SAMPLING(dry_penalty_last_n), INT32_MIN},
        {"n_top must be from 0 to 20", &bad.n_top, 5000000},
        {"n_top", &bad.n_top, -1},
        {"n_prompt_top", &bad.n_prompt_top, PS_MAX_TOP_LOGPROBS + 1},
    };
    for (size_t i = 0; i < PS_COUNT(integers); i++) {
        bad = sound;
        *integers[i].member = integers[i].value;
        assert_refused(engine, bad, PS_ERROR_ARGUMENT, integers[i].words);
    }
    assert_int_equal(run_alone(engine, sound).n_tokens, 2);
    ps_engine_destroy(engine);
}

static void bad_biases_are_refused(void **state)
{
    (void)state;
    ps_engine *engine = start(SETTINGS("parallel", "1"));
    int32_t prompt[3];
    ps_request request = make_request(engine, prompt, 3, 2, 1);
    request.n_biases = 1;
    assert_refused(engine, request, PS_ERROR_ARGUMENT, "biases is NULL");
    static const ps_logit_bias bad[] = {{-1, 0}, {VOCAB_SIZE, 0}, {0, NAN}, {0, INFINITY}};
    for (request.biases = bad; request.biases < bad + PS_COUNT(bad); request.biases++)
        assert_refused(engine, request, PS_ERROR_ARGUMENT, "logit_bias");

    ps_logit_bias bans[VOCAB_SIZE];
    for (int32_t token = 0; token < VOCAB_SIZE; token++)
        bans[token] = (ps_logit_bias){token, -INFINITY};
    request.biases = bans;
    request.n_biases = VOCAB_SIZE;
    assert_refused(engine, request, PS_ERROR_ARGUMENT, "bans every token");
    bans[9].token = 8;
    assert_int_equal(run_alone(engine, request).n_tokens, 2);
    ps_engine_destroy(engine);
}

static void breakers_past_the_limits_are_refused(void **state)
{
    (void)state;
    ps_engine *engine = start(SETTINGS("dry-multiplier", "1"));
    int32_t prompt[3];
    char too_long[PS_MAX_DRY_BREAKER_BYTES + 2] = {0};
    memset(too_long, 'a', PS_MAX_DRY_BREAKER_BYTES + 1);
    const char *breakers[PS_MAX_DRY_BREAKERS + 1];
    for (size_t i = 0; i < PS_COUNT(breakers); i++)
        breakers[i] = too_long + 1;
    ps_request request = make_request(engine, prompt, 3, 2, 1);
    request.dry_breakers = breakers;
    request.n_dry_breakers = PS_COUNT(breakers);
    assert_refused(engine, request, PS_ERROR_ARGUMENT, "the limit is 64");
    request.n_dry_breakers--;
    assert_int_equal(run_alone(engine, request).n_tokens, 2);

    const char *const bad[] = {too_long, "", NULL};
    for (size_t i = 0; i < PS_COUNT(bad); i++) {
        breakers[3] = bad[i];
        assert_refused(engine, request, PS_ERROR_ARGUMENT, "dry_breakers[3] must have 1 to 256");
    }
    ps_engine_destroy(engine);
}

/* ---- What the device gets ---- */

/* Runs one step of the request, so that what the mock saw of it is still there. */
static const mock_backend *first_step(ps_engine *engine, ps_request request, reply *record)
{
    submit(engine, request, record);
    step(engine);
    return (const mock_backend *)engine->backend;
}

static void a_top_k_that_cannot_bind_is_off_and_routes_whatever_the_cap(void **state)
{
    (void)state;
    static const struct {
        const char *setting;
        int32_t top_k;
    } cases[] = {{"1", 1},       {"199", 199},      {"200", 0},
                 {"5000000", 0}, {"4294967297", 0}, {"9223372036854775807", 0},
                 {"-1", 0},      {"-4294967295", 0}};
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        ps_engine *engine = start(SETTINGS("top-k", cases[i].setting));
        int32_t prompt[1];
        reply record;
        const mock_backend *mock =
            first_step(engine, make_request(engine, prompt, 1, 9, 1), &record);
        assert_int_equal(mock->last_sampling.top_k, cases[i].top_k);
        assert_int_equal(mock->last_draws[0].route,
                         cases[i].top_k ? PS_ROUTE_SELECT : PS_ROUTE_REJECTION);
        ps_engine_destroy(engine);
    }
}

static void biases_add_up_and_only_a_ban_is_infinite(void **state)
{
    (void)state;
    static const ps_logit_bias biases[] = {{1, 2},       {2, -INFINITY}, {1, -0.5f},
                                           {2, FLT_MAX}, {3, -FLT_MAX},  {3, -FLT_MAX},
                                           {4, FLT_MAX}, {4, FLT_MAX}};
    const float expected[VOCAB_SIZE] = {0, 1.5f, -INFINITY, -PS_LOGIT_LIMIT, PS_LOGIT_LIMIT};
    ps_engine *engine = start(SETTINGS("parallel", "1"));
    int32_t prompt[1];
    ps_request request = make_request(engine, prompt, 1, 9, 1);
    request.biases = biases;
    request.n_biases = PS_COUNT(biases);
    reply record;
    assert_memory_equal(first_step(engine, request, &record)->last_draws[0].bias, expected,
                        sizeof expected);
    ps_engine_destroy(engine);
}

static ps_tokenizer *load_tiny_tokenizer(void)
{
    char folder[] = P_tmpdir "/penstock-tokenizer-XXXXXX";
    assert_non_null(mkdtemp(folder));
    const ps_path path = ps_path_join(folder, "tokenizer.json");
    FILE *file = fopen(path.text, "w");
    assert_non_null(file);
    /* In this spelling Ċ is a newline, č a carriage return, Ġ a space and Ã© an é. */
    fputs("{\"decoder\": {\"type\": \"ByteLevel\"}, \"model\": {\"type\": \"BPE\", \"merges\": [],"
          " \"vocab\": {\"a\": 0, \"Ċ\": 1, \"čĊĊ\": 2, \"ĠĊ\": 3, \"a:b\": 4, \"\\\"\": 5,"
          " \"**\": 6, \"cafÃ©\": 7, \"Ã\": 8}}}",
          file);
    fclose(file);
    ps_tokenizer *tokenizer;
    ps_error error;
    const ps_status status = ps_tokenizer_load(folder, &tokenizer, &error);
    unlink(path.text);
    rmdir(folder);
    assert_ok(status, &error);
    return tokenizer;
}

static void assert_breakers(ps_token_sets *sets, const ps_request *request, ps_token_set expected)
{
    ps_token_set *found = ps_token_sets_breakers(sets, request);
    assert_int_equal(*found, expected);
    free(found);
}

static void breakers_and_spared_tokens_go_by_their_text(void **state)
{
    (void)state;
    ps_engine *engine = start(SETTINGS("parallel", "1"));
    ps_tokenizer *tokenizer = load_tiny_tokenizer();
    /* Two ids have no text, and OTHER_STOP_ID is past the end. */
    ps_token_sets sets = {.tokenizer = tokenizer, .defaults = &engine->defaults, .vocab_size = 11};
    const ps_request usual = ps_engine_default_request(engine);
    ps_request own = usual;
    own.dry_breakers = (const char *const[]){"é", ":b", "***", "x"};
    for (int round = 0; round < 2; round++) {
        assert_breakers(&sets, &own, 1 << 4 | 1 << 7);
        assert_breakers(&sets, &usual, 1 << 1 | 1 << 2 | 1 << 3 | 1 << 4 | 1 << 5 | 1 << 6);
        assert_int_equal(*ps_token_sets_spared(&sets), 1 << 1 | 1 << 2 | 1 << STOP_ID);
    }
    own.n_dry_breakers = 0;
    assert_breakers(&sets, &own, 0);
    ps_token_sets_free(&sets);
    ps_tokenizer_destroy(tokenizer);
    ps_engine_destroy(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_prompt_is_refused),
        cmocka_unit_test(a_value_out_of_range_is_refused_by_name),
        cmocka_unit_test(bad_biases_are_refused),
        cmocka_unit_test(breakers_past_the_limits_are_refused),
        cmocka_unit_test(a_top_k_that_cannot_bind_is_off_and_routes_whatever_the_cap),
        cmocka_unit_test(biases_add_up_and_only_a_ban_is_infinite),
        cmocka_unit_test(breakers_and_spared_tokens_go_by_their_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
