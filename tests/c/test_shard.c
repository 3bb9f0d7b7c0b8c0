/* Sharded plans on ref and the CPU, with threads as ranks. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "backends/sampling.h"
#include "models/model.h"
#include "shard_models.h"
#include "thread_ranks.h"

#define SUCCEEDS(call)                                                                             \
    do {                                                                                           \
        if ((call) != PS_OK) {                                                                     \
            fail_msg("%s", error.message);                                                         \
            abort(); /* static analysis doesn't know that cmocka has left */                       \
        }                                                                                          \
    } while (0)

typedef struct {
    ps_status (*open)(const ps_settings *settings, ps_backend **backend, ps_error *error);
    /* Of the worst logit, from one rank's. Sums in another order differ in float32's last bits. On
     * the CPU that now and then moves a rounding to the float16 cache or to a product's int16
     * inputs by one step. Beside 4-bit weights the inputs are int8, with far larger steps. */
    float tolerance, at_4_bits;
} device;

static const device REF = {ps_ref_open, 2e-5f, 2e-5f}, CPU = {ps_cpu_open, 2e-3f, 0.05f};
static const ps_settings SETTINGS = {.threads = 1};

static void want_ranks(const device *kind, int32_t n_ranks)
{
    thread_ranks_wanted.open = kind->open;
    thread_ranks_wanted.n_ranks = n_ranks;
}

static const ps_test_model *model_named(const char *name)
{
    const ps_test_model *model = SHARD_MODELS;
    while (strcmp(model->name, name) != 0)
        model++;
    return model;
}

/* ---- Against one rank ---- */

enum { N_PROMPT = 12, N_ROUNDS = 3, N_VERIFIED = 3, N_TOKENS = 32, MOST_ROWS = 32 };

static const ps_limits LIMITS = {N_PROMPT, N_PROMPT, 1, N_TOKENS, 1, .max_drafts = N_VERIFIED};

typedef struct {
    ps_backend *backend;
    int32_t vocab_size, tokens[N_TOKENS];
    float *logits; /* [MOST_ROWS, vocab_size] */
    int32_t n_rows;
} text_run;

static void run_span(text_run *run, ps_step step, ps_span span)
{
    static const int32_t page = 0;
    const ps_backend_ops *ops = run->backend->ops;
    ps_sampled sampled[N_PROMPT];
    ps_error error;
    span.kind = span.n_rows == N_PROMPT ? PS_ROWS_PROMPT : PS_ROWS_GENERATED;
    span.tokens = run->tokens + span.first_position;
    span.pages = &page;
    span.sampling = ps_sampling_neutral();
    step.spans = &span;
    step.n_spans = 1;
    SUCCEEDS(ops->submit(run->backend, &step, &error));
    if (!step.drafts)
        SUCCEEDS(ops->collect(run->backend, sampled, &error));
    for (int32_t i = 0; i < span.n_outputs; i++) {
        float *row = run->logits + (size_t)run->n_rows++ * run->vocab_size;
        SUCCEEDS(ops->read_logits(run->backend, i, row, &error));
    }
}

static ps_span rows(int32_t first_position, int32_t n_rows, int32_t n_outputs)
{
    return (ps_span){.first_position = first_position, .n_rows = n_rows, .n_outputs = n_outputs};
}

/* A prompt, and rounds of several generated rows. A drafter follows each, and then drafts. */
static text_run run_text(const ps_plan *plan, const device *kind, int32_t n_ranks)
{
    text_run run = {.vocab_size = plan->vocab_size,
                    .logits = test_calloc((size_t)MOST_ROWS * plan->vocab_size, sizeof(float))};
    for (int32_t i = 0; i < N_TOKENS; i++)
        run.tokens[i] = i ? (int32_t)(ps_sample_mix(i) % plan->vocab_size) : plan->vocab_size - 1;
    ps_error error;
    want_ranks(kind, n_ranks);
    SUCCEEDS((n_ranks > 1 ? open_thread_ranks : kind->open)(&SETTINGS, &run.backend, &error));
    SUCCEEDS(run.backend->ops->load(run.backend, plan, &LIMITS, &error));
    const int32_t lag = ps_plan_row_lag(plan, true);
    run_span(&run, (ps_step){0}, rows(0, N_PROMPT, N_PROMPT));
    ps_span prompt = rows(lag, N_PROMPT, 0);
    prompt.drafts.recalls_rows = lag;
    if (plan->drafter)
        run_span(&run, (ps_step){.drafts = true}, prompt);
    for (int32_t round = 0, first = N_PROMPT; round < N_ROUNDS; round++, first += N_VERIFIED) {
        run_span(&run, (ps_step){0}, rows(first, N_VERIFIED, N_VERIFIED));
        if (!plan->drafter)
            continue;
        run_span(&run, (ps_step){.drafts = true}, rows(first + lag, N_VERIFIED, 1));
        run_span(&run, (ps_step){.drafts = true, .reuses_choices = plan->drafts_reuse_choices},
                 rows(first + lag + N_VERIFIED, 1, 1));
    }
    ps_backend_destroy(run.backend);
    return run;
}

static void check_against_one_rank(const char *name, const ps_plan *plan, const device *kind)
{
    const text_run one = run_text(plan, kind, 1);
    const size_t count = (size_t)one.n_rows * one.vocab_size;
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += (double)one.logits[i] * one.logits[i];
    const double size = sqrt(squares / (double)count);
    const float tolerance = plan->weights[0].format.bits == 4 ? kind->at_4_bits : kind->tolerance;
    for (int32_t n_ranks = 2; n_ranks <= 4; n_ranks += 2) {
        const text_run many = run_text(plan, kind, n_ranks);
        for (size_t i = 0; i < count; i++) {
            const double distance = fabsf(many.logits[i] - one.logits[i]) / size;
            if (!(distance <= tolerance))
                fail_msg("%s on %d ranks: logit %zu is off by %g", name, n_ranks, i, distance);
        }
        test_free(many.logits);
    }
    test_free(one.logits);
}

static void test_two_and_four_ranks_match_one(void **state)
{
    for (size_t i = 0; i < PS_COUNT(SHARD_MODELS); i++) {
        ps_test_plan opened;
        ps_error error;
        SUCCEEDS(ps_test_plan_open(&SHARD_MODELS[i], &opened, &error));
        check_against_one_rank(SHARD_MODELS[i].name, &opened.plan, *state);
        ps_test_plan_close(&opened);
    }
}

/* Its vocabulary is filled up to the target's, from rows that lie on the last rank. */
static void test_a_draft_model_is_split_too(void **state)
{
    ps_test_model small = *model_named("llama-biases");
    small.vocab_size = 252;
    ps_test_plan target, drafter;
    ps_error error;
    SUCCEEDS(ps_test_plan_open(model_named("qwen3-q4"), &target, &error));
    SUCCEEDS(ps_test_plan_open(&small, &drafter, &error));
    SUCCEEDS(ps_plan_add_drafter(ps_model_edit_plan(target.model), &drafter.plan, &error));
    check_against_one_rank("with a draft model", ps_model_plan(target.model), *state);
    ps_test_plan_close(&target);
    ps_test_plan_close(&drafter);
}

/* ---- The back ends' promises ---- */

/* The suite compares with one rank of ref, and then wants the same bits in any batch. */
static ps_conformance suite_for(const device *kind, const ps_test_model *model)
{
    const float from_ref = model->format.bits == 4 ? 0.2f : 0.01f; /* as in cpu_sets.h */
    want_ranks(kind, 4);
    return (ps_conformance){
        open_thread_ranks, &SETTINGS,        .tolerance = kind == &REF ? REF.tolerance : from_ref,
        .prompt_rows = 13, .cuts = {1, {5}}, .batch_sizes = {2, {2, 7}}};
}

/* ref is slow, and has the same exchanges as the CPU, so it takes only some of the models. */
static void test_four_ranks_give_the_same_bits_in_any_batch(void **state)
{
    for (size_t i = 0; i < PS_COUNT(SHARD_MODELS); i += *state == &REF ? 5 : 1) {
        const ps_conformance suite = suite_for(*state, &SHARD_MODELS[i]);
        ps_error error;
        SUCCEEDS(ps_conformance_check(&suite, &SHARD_MODELS[i], &error));
    }
}

static void test_four_ranks_pool(void **state)
{
    const ps_test_model *decoder = model_named("gemma3-bf16");
    const ps_conformance suite = suite_for(*state, decoder);
    ps_error error;
    SUCCEEDS(ps_conformance_check_pooled(&suite, &SHARD_ENCODER, PS_POOLING_MEAN, &error));
    SUCCEEDS(ps_conformance_check_pooled(&suite, &SHARD_ENCODER, PS_POOLING_FIRST, &error));
    SUCCEEDS(ps_conformance_check_pooled(&suite, decoder, PS_POOLING_LAST, &error));
}

static void test_any_failed_exchange_fails_the_step(void **state)
{
    const ps_span span = {.n_rows = 1,
                          .n_outputs = 1,
                          .tokens = (int32_t[]){0},
                          .pages = (int32_t[]){0},
                          .sampling = ps_sampling_neutral()};
    ps_test_plan opened;
    ps_error error;
    SUCCEEDS(ps_test_plan_open(model_named("granite-q8"), &opened, &error));
    want_ranks(*state, 2);
    const int32_t n_exchanges = 7; /* the embedding's, four blocks', the norm's and the logits' */
    for (int32_t failing = 1; failing <= n_exchanges + 1; failing++) {
        ps_backend *backend = NULL;
        SUCCEEDS(open_thread_ranks(&SETTINGS, &backend, &error));
        SUCCEEDS(backend->ops->load(backend, &opened.plan, &LIMITS, &error));
        ((thread_ranks *)backend)->failing_gather = failing;
        const ps_step step = {.spans = &span, .n_spans = 1};
        const ps_status status = backend->ops->submit(backend, &step, &error);
        assert_int_equal(status, failing <= n_exchanges ? PS_ERROR_DEVICE : PS_OK);
        if (status != PS_OK)
            assert_string_equal(error.message, "the link is down");
        ps_backend_destroy(backend);
    }
    ps_test_plan_close(&opened);
}

static void test_a_shard_needs_its_collectives(void **state)
{
    const device *kind = *state;
    ps_test_plan opened;
    ps_plan *shard = NULL;
    ps_backend *backend = NULL;
    ps_error error;
    SUCCEEDS(ps_test_plan_open(SHARD_MODELS, &opened, &error));
    SUCCEEDS(ps_plan_shard(&opened.plan, 1, 2, &shard, &error));
    SUCCEEDS(kind->open(&SETTINGS, &backend, &error));
    assert_int_equal(backend->ops->load(backend, shard, &LIMITS, &error), PS_ERROR_ARGUMENT);
    ps_backend_destroy(backend);
    ps_plan_destroy(shard);
    ps_test_plan_close(&opened);
}

/* ---- Plans alone ---- */

static void check_refusal(const ps_plan *plan, int32_t n_ranks, const char *message)
{
    ps_error error;
    ps_plan *shard = NULL;
    assert_int_equal(ps_plan_shard(plan, 0, n_ranks, &shard, &error), PS_ERROR_ARGUMENT);
    assert_string_equal(error.message, message);
    assert_null(shard);
}

static void test_a_refusal_names_the_cause_and_the_sizes_that_divide(void **state)
{
    (void)state;
    static const struct {
        ps_test_model model;
        int32_t n_ranks;
        const char *message;
    } cases[] = {
        {{"heads", .family = "llama", 32, 32, 96, 12, 12, 8},
         5,
         "5 ranks can't split the model's 12 attention heads; the numbers that can: 1, 2, 3, 4, 6, "
         "12"},
        {{"groups", .family = "llama", 32, 32, 96, 12, 3, 8},
         4,
         "4 ranks can't split the model's 3 key-value heads; the numbers that can: 1, 3, 6, 12"},
        {{"runs", .format = {4, 64, .type = PS_F16}, "llama", 64, 64, 99, 8, 8, 16},
         4,
         "4 ranks can't split the model's 8 attention heads of size 16, whose weights are "
         "quantised in runs of 64; the numbers that can: 1, 2"},
        {{"experts", .family = "mixtral", 32, 32, 99, 4, 4, 8,
          SET(num_local_experts, 3) SET(num_experts_per_tok, 1)},
         4,
         "4 ranks can't split the model's 3 experts; the numbers that can: 1, 2"},
        {{"cycle", .family = "qwen3_5_text", 32, 32, 99, 4, 4, 8,
          SHARD_DELTA(4, 8, 2) SET(from_gguf, true)},
         4,
         "4 ranks can't split the model's 2 delta net key heads; the numbers that can: 1, 2"},
        {{"tokens", .family = "llama", 32, 32, 5, 4, 4, 8},
         4,
         "4 ranks can't split the model's 5 tokens; the numbers that can: 1, 2"},
        {{"many", .family = "llama", 32, 32, 1024, 128, 128, 2},
         128,
         "128 ranks can't split any model; the numbers that can: 1, 2, 4, 8, 16, 32, 64"},
    };
    for (size_t i = 0; i < PS_COUNT(cases); i++) {
        ps_test_plan opened;
        ps_error error;
        SUCCEEDS(ps_test_plan_open(&cases[i].model, &opened, &error));
        check_refusal(&opened.plan, cases[i].n_ranks, cases[i].message);
        ps_test_plan_close(&opened);
    }
}

static void test_a_refusal_names_the_draft_model(void **state)
{
    (void)state;
    const ps_test_model small = {"draft", .family = "llama", 32, 32, 257, 2, 2, 16};
    ps_test_plan target, drafter;
    ps_error error;
    SUCCEEDS(ps_test_plan_open(model_named("qwen3-q4"), &target, &error));
    SUCCEEDS(ps_test_plan_open(&small, &drafter, &error));
    SUCCEEDS(ps_plan_add_drafter(ps_model_edit_plan(target.model), &drafter.plan, &error));
    check_refusal(
        ps_model_plan(target.model), 4,
        "4 ranks can't split the draft model's 2 attention heads; the numbers that can: 1, 2");
    ps_test_plan_close(&target);
    ps_test_plan_close(&drafter);
}

/* All ranks' weights together exceed the model's only by what each has a copy of. */
static void check_shares(const char *name, const ps_plan *plan, int32_t n_ranks)
{
    size_t total = 0, largest = 0, read = 0;
    for (int32_t rank = 0; rank < n_ranks; rank++) {
        ps_plan *shard = NULL;
        ps_error error;
        SUCCEEDS(ps_plan_shard(plan, rank, n_ranks, &shard, &error));
        total += ps_plan_weight_bytes(shard);
        largest = PS_MAX(largest, ps_plan_weight_bytes(shard));
        read += ps_plan_step_weight_bytes(shard, 1);
        ps_plan_destroy(shard);
    }
    const size_t whole = ps_plan_weight_bytes(plan), step = ps_plan_step_weight_bytes(plan, 1);
    print_message("%s on %d ranks: the largest holds %.3f of the weights; all read %.3f steps\n",
                  name, n_ranks, (double)largest / (double)whole, (double)read / (double)step);
    assert_in_range(total, whole, SIZE_MAX);
    assert_in_range(largest * n_ranks, whole, whole + whole / 12);
    assert_in_range(read, step - n_ranks * plan->n_ops, step + step / 2);
}

static void test_a_rank_holds_its_share_of_a_released_model(void **state)
{
    (void)state;
    static const struct {
        const char *name;
        int32_t most_ranks;
    } shapes[] = {{"glm-5", 8},        {"granite-4.0-h-tiny", 4}, {"llama-3.1-8b", 8},
                  {"llama-3.2-1b", 8}, {"nemotron-3-nano", 8},    {"qwen3-0.6b", 8},
                  {"qwen3-30b-a3b", 8}};
    for (size_t i = 0; i < PS_COUNT(shapes); i++) {
        char *path = ps_format("%s/%s.json", SHAPES_FOLDER, shapes[i].name);
        ps_model *model = NULL;
        ps_error error;
        SUCCEEDS(
            ps_model_open_random(path, (ps_weight_format){4, 64, .type = PS_BF16}, &model, &error));
        for (int32_t n_ranks = 2; n_ranks <= shapes[i].most_ranks; n_ranks *= 2)
            check_shares(shapes[i].name, ps_model_plan(model), n_ranks);
        ps_model_destroy(model);
        free(path);
    }
}

#define ON(kind, test)                                                                             \
    {                                                                                              \
#test " " #kind, test, .initial_state = (void *)&(kind)                                    \
    }
#define ON_BOTH(test) ON(REF, test), ON(CPU, test)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        ON_BOTH(test_two_and_four_ranks_match_one),
        ON_BOTH(test_a_draft_model_is_split_too),
        ON_BOTH(test_four_ranks_give_the_same_bits_in_any_batch),
        ON_BOTH(test_four_ranks_pool),
        ON_BOTH(test_any_failed_exchange_fails_the_step),
        ON_BOTH(test_a_shard_needs_its_collectives),
        cmocka_unit_test(test_a_refusal_names_the_cause_and_the_sizes_that_divide),
        cmocka_unit_test(test_a_refusal_names_the_draft_model),
        cmocka_unit_test(test_a_rank_holds_its_share_of_a_released_model),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
