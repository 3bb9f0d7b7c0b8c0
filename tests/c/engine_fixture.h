/* A tiny model of random weights, and a record of requests' replies. Include cmocka first. */
#ifndef PS_TESTS_ENGINE_FIXTURE_H
#define PS_TESTS_ENGINE_FIXTURE_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backends/sampling.h"
#include "engine/engine.h"

enum { VOCAB_SIZE = 200, MODEL_CONTEXT = 4096, STOP_ID = 7, OTHER_STOP_ID = 11, MAX_REPLY = 256 };

static inline void assert_ok(ps_status status, const ps_error *error)
{
    if (status != PS_OK) {
        fail_msg("%s", error->message);
        abort(); /* not reached, which static analysis can't know */
    }
}

static inline void assert_contains(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("\"%s\" is not in \"%s\"", part, text);
}

/* `pairs` holds names and values, then NULL. */
static inline ps_settings *settings_from(const char *const *pairs)
{
    ps_error error;
    ps_settings *settings = ps_settings_create();
    settings->user_home = "/nonexistent"; /* so that the user's own tuning isn't read */
    for (; *pairs; pairs += 2)
        assert_ok(ps_settings_set(settings, pairs[0], pairs[1], &error), &error);
    return settings;
}

#define SETTINGS(...) settings_from((const char *const[]){__VA_ARGS__, NULL})

typedef enum {
    TINY_DENSE,
    TINY_HYBRID,
    TINY_MIXERS_ONLY,
    TINY_SPARSE,
    TINY_WINDOWED,
    TINY_DELTA
} tiny_kind;

/* A mixer's state takes about a third of a MiB. */
#define TINY_GRANITE(second_layer)                                                                 \
    "\"model_type\": \"granitemoehybrid\", \"layer_types\": [\"mamba\", \"" second_layer "\"],"    \
    " \"mamba_n_heads\": 8, \"mamba_d_head\": 64, \"mamba_n_groups\": 1, \"mamba_d_state\": 128,"  \
    " \"num_local_experts\": 4, \"num_experts_per_tok\": 1, \"shared_intermediate_size\": 128"

/* It has an MTP layer, and attends to 24 positions. */
#define TINY_GLM                                                                                   \
    "\"model_type\": \"glm_moe_dsa\", \"q_lora_rank\": 64, \"kv_lora_rank\": 64,"                  \
    " \"qk_nope_head_dim\": 32, \"qk_rope_head_dim\": 16, \"v_head_dim\": 32,"                     \
    " \"index_n_heads\": 4, \"index_head_dim\": 32, \"index_topk\": 24,"                           \
    " \"first_k_dense_replace\": 1, \"n_routed_experts\": 4, \"num_experts_per_tok\": 2,"          \
    " \"n_group\": 1, \"topk_group\": 1, \"n_shared_experts\": 1, \"moe_intermediate_size\": 64,"  \
    " \"num_nextn_predict_layers\": 1"

/* Its second layer sees 40 positions. */
#define TINY_QWEN2                                                                                 \
    "\"model_type\": \"qwen2\", \"use_sliding_window\": true, \"sliding_window\": 40,"             \
    " \"max_window_layers\": 1"

/* Its first layer is a gated delta net, with a state as large as Granite's. */
#define TINY_QWEN3_5                                                                               \
    "\"model_type\": \"qwen3_5_text\", \"full_attention_interval\": 2, \"head_dim\": 32,"          \
    " \"linear_num_key_heads\": 1, \"linear_key_head_dim\": 128,"                                  \
    " \"linear_num_value_heads\": 8, \"linear_value_head_dim\": 64"

typedef struct {
    char path[sizeof P_tmpdir "/penstock-config-XXXXXX"];
} tiny_config;

/* The caller unlinks it. */
static inline tiny_config write_tiny_config(tiny_kind kind, int32_t n_positions)
{
    static const char *const families[] = {[TINY_DENSE] = "\"model_type\": \"llama\"",
                                           [TINY_HYBRID] = TINY_GRANITE("attention"),
                                           [TINY_MIXERS_ONLY] = TINY_GRANITE("mamba"),
                                           [TINY_SPARSE] = TINY_GLM,
                                           [TINY_WINDOWED] = TINY_QWEN2,
                                           [TINY_DELTA] = TINY_QWEN3_5};
    tiny_config config = {P_tmpdir "/penstock-config-XXXXXX"};
    const int file = mkstemp(config.path);
    dprintf(file,
            "{%s, \"hidden_size\": 64, \"intermediate_size\": 128,"
            " \"num_hidden_layers\": 2, \"num_attention_heads\": 2, \"num_key_value_heads\": %d,"
            " \"vocab_size\": %d, \"max_position_embeddings\": %d, \"eos_token_id\": [%d, %d]}",
            families[kind], kind == TINY_SPARSE ? 2 : 1, VOCAB_SIZE, n_positions, STOP_ID,
            OTHER_STOP_ID);
    close(file);
    return config;
}

/* An engine that is opened and not loaded. `backend` is as for ps_engine_open. */
static inline ps_engine *open_tiny(tiny_kind kind, ps_settings *settings, ps_backend *backend)
{
    const tiny_config config = write_tiny_config(kind, MODEL_CONTEXT);
    ps_error error;
    ps_engine *engine;
    assert_ok(ps_settings_set(settings, "config", config.path, &error), &error);
    const ps_status status = ps_engine_open(settings, backend, &engine, &error);
    unlink(config.path);
    assert_ok(status, &error);
    return engine;
}

/* Destroys the settings, which an engine must not need once it is loaded. */
static inline ps_engine *load_tiny(tiny_kind kind, ps_settings *settings, ps_backend *backend)
{
    ps_error error;
    ps_engine *engine = open_tiny(kind, settings, backend);
    assert_ok(ps_engine_load(engine, settings, &error), &error);
    ps_settings_destroy(settings);
    return engine;
}

static inline ps_engine *open_tiny_model(ps_settings *settings, ps_backend *backend)
{
    return open_tiny(TINY_DENSE, settings, backend);
}

static inline ps_engine *load_tiny_model(ps_settings *settings, ps_backend *backend)
{
    return load_tiny(TINY_DENSE, settings, backend);
}

typedef struct {
    ps_request_id id;
    int32_t tokens[MAX_REPLY], n_tokens, n_cached;
    int32_t n_drafted, n_accepted;
    float logprobs[MAX_REPLY];
    uint64_t tops[MAX_REPLY]; /* digests of the alternatives */

    float prompt_logprobs[MAX_REPLY]; /* from position 1 */
    uint64_t prompt_tops[MAX_REPLY];
    int32_t n_prompt_logprobs, largest_tile;

    uint64_t heard; /* a digest of what the mask hook was told */
    const char *error;
    ps_finish finish;
    bool was_cancelled;
} reply;

static inline uint64_t digest(const ps_token_logprob *top, int32_t n_top)
{
    uint64_t sum = 0;
    for (int32_t i = 0; i < n_top; i++)
        sum = ps_sample_mix(sum + ps_sample_key(top[i].logprob, top[i].token));
    return sum;
}

/* A mask hook that allows one token in eight, chosen by all that it has heard. */
static inline void sparse_mask(void *user, int32_t previous_token, ps_token_set *allowed)
{
    reply *record = user;
    assert_int_equal(previous_token, record->n_tokens ? record->tokens[record->n_tokens - 1] : -1);
    record->heard = ps_sample_stream(record->heard, 0, previous_token);
    for (int32_t token = 0; token < VOCAB_SIZE; token++)
        allowed[token / 32] |= (uint32_t)(ps_sample_random(record->heard, token) % 8 == 0)
                               << token % 32;
}

static inline void submit(ps_engine *engine, ps_request request, reply *record)
{
    ps_error error;
    *record = (reply){0};
    request.user = record;
    assert_ok(ps_engine_submit(engine, &request, &record->id, &error), &error);
}

static inline void record_prompt_logprobs(const ps_event *event, reply *record)
{
    record->largest_tile = PS_MAX(record->largest_tile, event->n_prompt_logprobs);
    for (int32_t i = 0; i < event->n_prompt_logprobs; i++) {
        const ps_prompt_logprob *score = &event->prompt_logprobs[i];
        assert_int_equal(record->n_tokens, 0);
        assert_int_equal(score->position, record->n_prompt_logprobs + 1);
        assert_true(score->position < MAX_REPLY);
        record->prompt_tops[record->n_prompt_logprobs] = digest(score->top, score->n_top);
        record->prompt_logprobs[record->n_prompt_logprobs++] = score->logprob;
    }
}

static inline void step(ps_engine *engine)
{
    ps_error error;
    const ps_event *events;
    size_t n_events;
    assert_ok(ps_engine_step(engine, &events, &n_events, &error), &error);
    for (const ps_event *event = events; event < events + n_events; event++) {
        reply *record = event->user;
        assert_int_equal(event->request, record->id);
        assert_int_equal(event->text_size, 0);
        assert_false(record->finish || record->was_cancelled);
        record->finish = event->finish;
        record->error = event->error;
        assert_int_equal(event->error != NULL, event->finish == PS_FINISH_ERROR);
        record->n_cached = event->n_cached;
        record->n_drafted = event->n_drafted;
        record->n_accepted = event->n_drafts_accepted;
        record_prompt_logprobs(event, record);
        if (event->token >= 0) {
            assert_true(record->n_tokens < MAX_REPLY);
            record->tops[record->n_tokens] = digest(event->top, event->n_top);
            record->logprobs[record->n_tokens] = event->logprob;
            record->tokens[record->n_tokens++] = event->token;
        }
    }
}

static inline void finish_all(ps_engine *engine)
{
    for (int n_steps = 0; ps_engine_busy(engine); n_steps++) {
        assert_true(n_steps < 100000);
        step(engine);
    }
    assert_int_equal(ps_scheduler_free_pages(engine->scheduler), engine->limits.n_pages);
    assert_int_equal(ps_scheduler_free_window_pages(engine->scheduler),
                     engine->limits.n_window_pages);
    assert_int_equal(ps_scheduler_snapshots(engine->scheduler).n_in_use, 0);
}

/* At each depth up to `max_drafts`, some drafts have stood, and some have been the first to fall.
 */
static inline void assert_both_verdicts(const ps_draft_counts *counts, int32_t max_drafts)
{
    for (int32_t i = 0; i < max_drafts; i++)
        if (!counts->n_accepted[i] || !counts->n_refuted[i])
            fail_msg("draft %d of %d: %d stood and %d fell", i + 1, max_drafts,
                     (int)counts->n_accepted[i], (int)counts->n_refuted[i]);
}

/* A reply that was cancelled may stop short. */
static inline void assert_reply(const reply *found, const reply *expected)
{
    const size_t n_tokens = found->n_tokens, n_scored = found->n_prompt_logprobs;
    assert_memory_equal(found->tokens, expected->tokens, n_tokens * sizeof(int32_t));
    assert_memory_equal(found->logprobs, expected->logprobs, n_tokens * sizeof(float));
    assert_memory_equal(found->tops, expected->tops, n_tokens * sizeof(uint64_t));
    assert_memory_equal(found->prompt_logprobs, expected->prompt_logprobs,
                        n_scored * sizeof(float));
    assert_memory_equal(found->prompt_tops, expected->prompt_tops, n_scored * sizeof(uint64_t));
    if (found->was_cancelled && !found->finish)
        return;
    assert_int_equal(n_tokens, expected->n_tokens);
    assert_int_equal(n_scored, expected->n_prompt_logprobs);
    assert_int_equal(found->heard, expected->heard);
    assert_int_equal(found->finish, expected->finish);
}

static inline reply run_alone(ps_engine *engine, ps_request request)
{
    reply record;
    submit(engine, request, &record);
    finish_all(engine);
    return record;
}

/* A request that ignores stop ids. It writes its prompt, which depends only on the seed. */
static inline ps_request make_request(const ps_engine *engine, int32_t *prompt, int32_t n_prompt,
                                      int32_t max_tokens, uint32_t seed)
{
    ps_request request = ps_engine_default_request(engine);
    request.prompt = prompt;
    request.n_prompt = n_prompt;
    request.max_tokens = max_tokens;
    request.ignore_eos = true;
    request.sampling.seed = seed;
    for (int32_t i = 0; i < n_prompt; i++)
        prompt[i] = rand_r(&seed) % VOCAB_SIZE;
    return request;
}

#endif
