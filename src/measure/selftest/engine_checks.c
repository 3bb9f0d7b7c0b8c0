/* The checks of kernels that no conformance stage reaches: speculation's and the benchmarks'. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backends/sampling.h"
#include "engine/engine.h"
#include "measure/selftest/checker.h"

enum { VOCAB_SIZE = 50, MOST_PROMPT = 9, N_REQUESTS = 2, N_TOKENS = 18, N_DRAFTS = 15 };
enum { FAVOURITE = 20 };

/* Both experts take every row, so that no near-tie can part a device from ref. */
#define SPARSE_MODEL(top_k)                                                                        \
    {                                                                                              \
        "glm", .format = {0, 0, .type = PS_F16}, "glm_moe_dsa", 32, 32, VOCAB_SIZE, 2, 2, 16,      \
               ", \"first_k_dense_replace\": 2, \"q_lora_rank\": 32, \"kv_lora_rank\": 32, "       \
               "\"qk_nope_head_dim\": 16, \"qk_rope_head_dim\": 16, \"v_head_dim\": 16, "          \
               "\"n_routed_experts\": 2, \"num_experts_per_tok\": 2, \"n_group\": 1, "             \
               "\"topk_group\": 1, \"moe_intermediate_size\": 32, \"index_n_heads\": 4, "          \
               "\"index_head_dim\": 32, \"num_nextn_predict_layers\": 1, "                         \
               "\"index_share_for_mtp_iteration\": true, \"index_topk\": " #top_k                  \
    }

/* It starts with the back end's ops, of which it takes the place. */
typedef struct {
    ps_backend_ops ops;
    const ps_backend_ops *inner;
    int32_t n_drafts, n_masked;
    float draft_logits[N_DRAFTS][VOCAB_SIZE];
    int32_t n_tokens[N_REQUESTS];
    ps_token_logprob tokens[N_REQUESTS][N_TOKENS];
} record;

static ps_status load_engine(const ps_settings *given, const ps_test_model *model, int32_t n_drafts,
                             ps_engine **engine, ps_error *error)
{
    ps_settings settings = *given;
    settings.draft_min = settings.draft_max = n_drafts;
    settings.parallel = N_REQUESTS;
    settings.ctx_size = settings.step_tokens = 64;
    ps_test_plan opened;
    *engine = NULL;
    PS_TRY(ps_test_plan_open(model, &opened, error));
    PS_TRY(ps_engine_open_model(&settings, opened.model, engine, error));
    return ps_engine_load(*engine, &settings, error);
}

static ps_request make_request(const ps_engine *engine, int32_t number)
{
    static const int32_t prompt[MOST_PROMPT] = {3, 30, 7, 11, 2, 19, 5, 23, 41};
    ps_request request = ps_engine_default_request(engine);
    request.prompt = prompt + 4 * number;
    request.n_prompt = MOST_PROMPT - 4 * number;
    request.ignore_eos = true;
    request.max_tokens = N_TOKENS;
    request.sampling = ps_sampling_neutral();
    request.sampling.seed = number;
    return request;
}

/* ---- The drafter's logits ---- */

static ps_status submit_and_record(ps_backend *backend, const ps_step *step, ps_error *error)
{
    record *made = (record *)backend->ops;
    PS_TRY(made->inner->submit(backend, step, error));
    if (!step->drafts || step->spans[0].n_outputs == 0 || made->n_drafts == N_DRAFTS)
        return PS_OK;
    return made->inner->read_logits(backend, 0, made->draft_logits[made->n_drafts++], error);
}

/* A bias makes every draft the favourite, and this makes the text. So all devices have the same
 * tokens and verdicts, however they round. */
static void dictate(void *user, int32_t previous_token, ps_token_set *allowed)
{
    static const int32_t text[] = {1,         FAVOURITE, FAVOURITE, FAVOURITE, 2, 3,
                                   FAVOURITE, 4,         FAVOURITE, FAVOURITE, 5};
    (void)previous_token;
    const int32_t token = text[((record *)user)->n_masked++ % PS_COUNT(text)];
    allowed[token / 32] |= 1u << token % 32;
}

static ps_status record_drafts(ps_engine *engine, record *made, ps_error *error)
{
    made->inner = engine->backend->ops;
    made->ops = *made->inner;
    made->ops.submit = submit_and_record;
    engine->backend->ops = &made->ops;

    ps_request request = make_request(engine, 0);
    request.max_tokens = -1;
    request.biases = &(ps_logit_bias){FAVOURITE, 100};
    request.n_biases = 1;
    request.mask = dictate;
    request.user = made;
    PS_TRY(ps_engine_submit(engine, &request, &(ps_request_id){0}, error));
    while (made->n_drafts < N_DRAFTS && ps_engine_busy(engine))
        PS_TRY(ps_engine_step(engine, &(const ps_event *){0}, &(size_t){0}, error));
    const ps_draft_counts counts = ps_scheduler_drafts(engine->scheduler);
    if (made->n_drafts < N_DRAFTS || !counts.n_accepted[2] || !counts.n_refuted[0])
        return PS_FAIL(error, PS_ERROR_DEVICE, "the drafts didn't stand and fall as they should");
    return PS_OK;
}

/* ---- Replies ---- */

static void allow_all(void *user, int32_t previous_token, ps_token_set *allowed)
{
    (void)user;
    (void)previous_token;
    for (int32_t token = 0; token < VOCAB_SIZE; token++)
        allowed[token / 32] |= 1u << token % 32;
}

/* Until the one with a mask has ended, the other's draws are held back with its own. */
static ps_status record_replies(ps_engine *engine, record *made, ps_error *error)
{
    ps_request_id ids[N_REQUESTS];
    for (int32_t i = 0; i < N_REQUESTS; i++) {
        ps_request request = make_request(engine, i);
        /* Random weights agree by luck alone. This lets the shared noise decide most draws. */
        request.sampling.temperature = i ? 12 : 3;
        request.mask = i ? allow_all : NULL;
        request.max_tokens = i ? N_TOKENS * 2 / 3 : N_TOKENS;
        PS_TRY(ps_engine_submit(engine, &request, &ids[i], error));
    }
    while (ps_engine_busy(engine)) {
        const ps_event *events;
        size_t n_events;
        PS_TRY(ps_engine_step(engine, &events, &n_events, error));
        for (const ps_event *event = events; event < events + n_events; event++) {
            const int32_t i = event->request == ids[1];
            if (event->error)
                return PS_FAIL(error, PS_ERROR_DEVICE, "%s", event->error);
            if (event->token >= 0 && made->n_tokens[i] < N_TOKENS)
                made->tokens[i][made->n_tokens[i]++] =
                    (ps_token_logprob){event->token, event->logprob};
        }
    }
    if (engine->speculation.max_drafts && !ps_scheduler_drafts(engine->scheduler).n_accepted[0])
        return PS_FAIL(error, PS_ERROR_DEVICE, "no draft stood");
    return PS_OK;
}

static ps_status run_engine(const ps_settings *settings, const ps_test_model *model,
                            int32_t n_drafts, ps_status (*drive)(ps_engine *, record *, ps_error *),
                            record *made, ps_error *error)
{
    ps_engine *engine;
    ps_status status = load_engine(settings, model, n_drafts, &engine, error);
    if (status == PS_OK)
        status = drive(engine, made, error);
    ps_engine_destroy(engine);
    return status;
}

ps_status ps_check_drafts(const ps_settings *settings, float tolerance, float *worst,
                          ps_error *error)
{
    const ps_test_model model = SPARSE_MODEL(64); /* its indexers never have to choose */
    ps_settings on_ref = *settings;
    on_ref.device = PS_DEVICE_REF;
    record found = {0}, expected = {0};
    PS_TRY(run_engine(&on_ref, &model, 3, record_drafts, &expected, error));
    PS_TRY(run_engine(settings, &model, 3, record_drafts, &found, error));
    for (int32_t i = 0; i < N_DRAFTS; i++) {
        const float distance =
            ps_conformance_error(found.draft_logits[i], expected.draft_logits[i], VOCAB_SIZE);
        *worst = fmaxf(*worst, distance);
        if (!(distance <= tolerance))
            return PS_FAIL(error, PS_ERROR_DEVICE, "draft %d is %g from ref's, above %g", i,
                           distance, tolerance);
    }
    return PS_OK;
}

ps_status ps_check_speculation(const ps_settings *settings, int32_t next_n, ps_error *error)
{
    const ps_test_model model = SPARSE_MODEL(8);
    record found = {0}, expected = {0};
    PS_TRY(run_engine(settings, &model, 0, record_replies, &expected, error));
    PS_TRY(run_engine(settings, &model, next_n - 1, record_replies, &found, error));
    for (int32_t i = 0; i < N_REQUESTS * N_TOKENS; i++) {
        const ps_token_logprob with = found.tokens[i / N_TOKENS][i % N_TOKENS],
                               without = expected.tokens[i / N_TOKENS][i % N_TOKENS];
        if (with.token != without.token || with.logprob != without.logprob)
            return PS_FAIL(error, PS_ERROR_DEVICE,
                           "token %d of a reply is %d (%g) with drafts, and %d (%g) without",
                           i % N_TOKENS, with.token, with.logprob, without.token, without.logprob);
    }
    return PS_OK;
}

/* ---- Measuring ---- */

static ps_status decode_deep_in(ps_backend *backend, ps_sampled *sampled, ps_error *error)
{
    const ps_span span = {.kind = PS_ROWS_GENERATED,
                          .first_position = PS_PAGE_TOKENS - 1,
                          .n_rows = 1,
                          .n_outputs = 1,
                          .tokens = (const int32_t[]){1},
                          .pages = (const int32_t[]){0},
                          .sampling = ps_sampling_neutral()};
    PS_TRY(backend->ops->submit(backend, &(ps_step){.spans = &span, .n_spans = 1}, error));
    return backend->ops->collect(backend, sampled, error);
}

static ps_status measure(ps_backend *backend, const ps_plan *plan, ps_error *error)
{
    double bytes_per_second;
    backend->bandwidth_test_bytes = 1 << 20;
    PS_TRY(backend->ops->measure_bandwidth(backend, &bytes_per_second, error));
    const ps_limits limits = {1, 1, 1, PS_PAGE_TOKENS, .n_pages = 1};
    PS_TRY(backend->ops->load(backend, plan, &limits, error));
    if (!backend->ops->fill_cache)
        return PS_OK;
    ps_sampled before, after;
    PS_TRY(decode_deep_in(backend, &before, error));
    PS_TRY(backend->ops->fill_cache(backend, error));
    PS_TRY(decode_deep_in(backend, &after, error));
    if (after.token < 0 || after.logprob == before.logprob)
        return PS_FAIL(error, PS_ERROR_DEVICE, "the cache was not filled with finite values");
    return PS_OK;
}

ps_status ps_check_measuring(const ps_settings *settings, ps_error *error)
{
    ps_test_plan opened;
    ps_backend *backend = NULL;
    ps_status status = ps_test_plan_open(ps_test_model_named("qwen3-q4"), &opened, error);
    if (status == PS_OK)
        status = ps_backend_open(settings, &backend, error);
    if (status == PS_OK)
        status = measure(backend, &opened.plan, error);
    ps_backend_destroy(backend);
    ps_test_plan_close(&opened);
    return status;
}
