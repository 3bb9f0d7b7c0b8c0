/* Requests for an engine on the mock device, and the replies that they must get. Include cmocka
 * first. */
#ifndef PS_TESTS_MOCK_TRAFFIC_H
#define PS_TESTS_MOCK_TRAFFIC_H

#include "engine_fixture.h"
#include "mock_backend.h"

/* Every kind of device: 1 or 2 steps in flight, with kinds of row that agree or differ. */
enum { N_DEVICES = 4 };

static inline mock_backend *mock_device(int device)
{
    return mock_create(1 + device % 2, device / 2);
}

static inline mock_backend *mock_of(const ps_engine *engine)
{
    return (mock_backend *)engine->backend;
}

/* Like sparse_mask, but now and then it names only a token that doesn't exist. */
static inline void failing_mask(void *user, int32_t previous_token, ps_token_set *allowed)
{
    enum { LAST_WORD = VOCAB_SIZE / 32 };
    sparse_mask(user, previous_token, allowed);
    if (((reply *)user)->heard % 50 == 0) {
        memset(allowed, 0, LAST_WORD * sizeof *allowed);
        allowed[LAST_WORD] = 1u << VOCAB_SIZE % 32;
    }
}

/* Appends the token that follows a row with this entry, and sets the finish if there is one. */
static inline void expect_token(const ps_request *request, uint64_t entry, reply *expected)
{
    const int32_t index = expected->n_tokens;
    ps_token_set mask[PS_CEIL_DIV(VOCAB_SIZE, 32)] = {0};
    bool can_draw = !request->mask;
    if (request->mask)
        request->mask(expected, index ? expected->tokens[index - 1] : -1, mask);
    for (int32_t token = 0; token < VOCAB_SIZE && !can_draw; token++)
        can_draw = ps_sample_in_set(mask, token);
    if (!can_draw) {
        expected->finish = PS_FINISH_ERROR;
        return;
    }
    const ps_sampled output = mock_output(entry, request->sampling.seed, -1,
                                          request->mask ? mask : NULL, request->n_top, VOCAB_SIZE);
    expected->logprobs[index] = output.logprob;
    expected->tops[index] = digest(output.top, request->n_top);
    expected->tokens[expected->n_tokens++] = output.token;
    if (!request->ignore_eos && (output.token == STOP_ID || output.token == OTHER_STOP_ID))
        expected->finish = PS_FINISH_STOP;
}

/* The mock model's reply, worked out with no scheduler and no cache. */
static inline reply expected_reply(const ps_engine *engine, const ps_request *request)
{
    const bool agree = engine->backend->kinds_agree;
    reply expected = {.finish = PS_FINISH_LENGTH};
    uint64_t history = 0, entry = 0;
    for (size_t i = 0; i < request->n_prompt; i++) {
        if (i > 0 && request->prompt_logprobs) {
            const ps_sampled score =
                mock_output(entry, 0, request->prompt[i], NULL, request->n_prompt_top, VOCAB_SIZE);
            expected.prompt_tops[i - 1] = digest(score.top, request->n_prompt_top);
            expected.prompt_logprobs[expected.n_prompt_logprobs++] = score.logprob;
        }
        entry = mock_entry(history, request->prompt[i], PS_ROWS_PROMPT, agree);
        history += entry;
    }
    const int32_t room = ps_engine_context_size(engine) - (int32_t)request->n_prompt;
    while (expected.n_tokens < room && expected.n_tokens != request->max_tokens) {
        expect_token(request, entry, &expected);
        if (expected.finish != PS_FINISH_LENGTH)
            break;
        entry =
            mock_entry(history, expected.tokens[expected.n_tokens - 1], PS_ROWS_GENERATED, agree);
        history += entry;
    }
    return expected;
}

static inline reply run_and_check(ps_engine *engine, ps_request request)
{
    const reply found = run_alone(engine, request), expected = expected_reply(engine, &request);
    assert_reply(&found, &expected);
    return found;
}

enum { TRAFFIC_CONTEXT = 200, TRAFFIC_REQUESTS = 24 };

typedef struct {
    int32_t tokens[TRAFFIC_CONTEXT], n_tokens; /* the prompt, then the expected reply */
    reply found, expected;
} client;

static inline void choose_random_options(ps_request *request, unsigned *random)
{
    static const ps_logit_bias bias = {3, 1};
    request->ignore_eos = rand_r(random) % 2;
    request->use_prefix_cache = rand_r(random) % 5;
    request->biases = &bias;
    request->n_biases = rand_r(random) % 2;
    request->sampling.top_k = rand_r(random) % 2;
    request->sampling.dry_multiplier = (float)(rand_r(random) % 2);
    request->sampling.xtc_probability = (float)(rand_r(random) % 2);
    request->mask = rand_r(random) % 3 ? NULL : failing_mask;
    request->n_top = rand_r(random) % (PS_MAX_TOP_LOGPROBS + 1);
    request->prompt_logprobs = rand_r(random) % 3 == 0;
    request->n_prompt_top = rand_r(random) % 3;
}

/* Most prompts begin with part of an earlier prompt and its reply, as a chat's next turn does. */
static inline void submit_random_request(ps_engine *engine, client *clients, int index,
                                         unsigned *random)
{
    client *self = &clients[index];
    const int32_t whole_pages = PS_PAGE_TOKENS * (1 + rand_r(random) % 4);
    const int32_t n_prompt = rand_r(random) % 4 ? 1 + rand_r(random) % 150 : whole_pages;
    const int32_t max_tokens = rand_r(random) % 4 ? rand_r(random) % 90 : -1;
    ps_request request = make_request(engine, self->tokens, n_prompt, max_tokens, rand_r(random));
    if (index > 0 && rand_r(random) % 4) {
        const client *earlier = &clients[rand_r(random) % index];
        memcpy(self->tokens, earlier->tokens,
               PS_MIN(n_prompt, earlier->n_tokens) * sizeof(int32_t));
    }
    choose_random_options(&request, random);
    self->expected = expected_reply(engine, &request);
    submit(engine, request, &self->found);
    memcpy(self->tokens + n_prompt, self->expected.tokens,
           self->expected.n_tokens * sizeof(int32_t));
    self->n_tokens = n_prompt + self->expected.n_tokens;
}

static inline void run_random_traffic(ps_engine *engine, client *clients, unsigned *random)
{
    for (int n_submitted = 0; n_submitted < TRAFFIC_REQUESTS;) {
        const int action = rand_r(random) % 40;
        if (action < 3) {
            submit_random_request(engine, clients, n_submitted++, random);
        } else if (action == 3 && n_submitted > 0) {
            reply *victim = &clients[rand_r(random) % n_submitted].found;
            ps_engine_cancel(engine, victim->id);
            victim->was_cancelled = true;
        } else {
            step(engine);
        }
    }
    finish_all(engine);
}

#endif
