/* Prompts that go on from earlier ones, for an engine on the mock device. Include cmocka first. */
#ifndef PS_TESTS_MOCK_PREFIXES_H
#define PS_TESTS_MOCK_PREFIXES_H

#include "mock_traffic.h"

enum { MAX_PROMPT = 3000, STEM_SEED = 1000 };

/* Its prompt starts with `n_shared` tokens of one text, and goes on as the seed says. */
static inline ps_request forking(const ps_engine *engine, int32_t *prompt, int32_t n_shared,
                                 int32_t n_prompt, uint32_t seed)
{
    const ps_request request = make_request(engine, prompt, n_prompt, 3, seed);
    make_request(engine, prompt, n_shared, 0, STEM_SEED);
    return request;
}

static inline int32_t cached_tokens(ps_engine *engine, int32_t n_shared, int32_t n_prompt,
                                    uint32_t seed)
{
    int32_t prompt[MAX_PROMPT];
    return run_and_check(engine, forking(engine, prompt, n_shared, n_prompt, seed)).n_cached;
}

typedef struct {
    int32_t n_first_prompt, n_reply, n_question; /* tokens */
    int n_turns;
    bool keeps_replies; /* or else a turn drops the last tokens of the prompt before it */
    bool asks_twice;
} chat;

/* Each turn must find the one before it in the cache. Destroys the engine. */
static inline void check_chat(ps_engine *engine, chat shape)
{
    enum { DROPPED = 16 };
    int32_t prompt[MAX_PROMPT], n_prompt = shape.n_first_prompt, expected = 0;
    ps_request request = make_request(engine, prompt, MAX_PROMPT, shape.n_reply, 1);
    for (int turn = 0; turn < shape.n_turns; turn++) {
        request.n_prompt = n_prompt;
        reply found = run_and_check(engine, request);
        assert_int_equal(found.n_cached, expected);
        if (shape.asks_twice) {
            request.sampling.seed++;
            found = run_and_check(engine, request);
            assert_int_equal(found.n_cached, (n_prompt - 1) / 32 * 32);
        }
        const bool reply_is_cached = shape.keeps_replies && engine->backend->kinds_agree;
        /* Window pages last up to the prompt's end, and a snapshot lies before it. */
        const int32_t n_lost = shape.keeps_replies && engine->limits.n_window_pages ? 0 : DROPPED;
        expected = (reply_is_cached ? n_prompt + shape.n_reply - 1 : n_prompt - n_lost) / 32 * 32;
        if (shape.keeps_replies)
            memcpy(prompt + n_prompt, found.tokens, shape.n_reply * sizeof *prompt);
        else
            prompt[n_prompt - DROPPED] ^= 1;
        n_prompt += shape.n_reply + shape.n_question;
    }
    ps_engine_destroy(engine);
}

#endif
