#include "engine/request.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* ---- The sampler's values ---- */

static ps_status check_finite(const char *name, float value, ps_error *error)
{
    if (!isfinite(value))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s must be finite, not %g", name, value);
    return PS_OK;
}

static ps_status check_at_least(const char *name, double value, int least, ps_error *error)
{
    PS_TRY(check_finite(name, (float)value, error));
    if (value < least)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s must be %d or more, not %g", name, least,
                       value);
    return PS_OK;
}

static ps_status check_fraction(const char *name, float value, ps_error *error)
{
    if (!(value >= 0 && value <= 1))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s must be from 0 to 1, not %g", name, value);
    return PS_OK;
}

static ps_status check_penalties(const ps_sampling *sampling, ps_error *error)
{
    PS_TRY(check_finite("repeat_penalty", sampling->repeat_penalty, error));
    if (sampling->repeat_penalty <= 0)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "repeat_penalty must be above 0, not %g; 1 is off",
                       sampling->repeat_penalty);
    PS_TRY(check_finite("frequency_penalty", sampling->frequency_penalty, error));
    PS_TRY(check_finite("presence_penalty", sampling->presence_penalty, error));
    PS_TRY(check_at_least("repeat_last_n", sampling->repeat_last_n, -1, error));
    PS_TRY(check_at_least("dry_multiplier", sampling->dry_multiplier, 0, error));
    PS_TRY(check_at_least("dry_base", sampling->dry_base, 0, error));
    PS_TRY(check_at_least("dry_allowed_length", sampling->dry_allowed_length, 0, error));
    return check_at_least("dry_penalty_last_n", sampling->dry_penalty_last_n, -1, error);
}

ps_status ps_sampling_check(const ps_sampling *sampling, ps_error *error)
{
    PS_TRY(check_penalties(sampling, error));
    PS_TRY(check_finite("top_n_sigma", sampling->top_n_sigma, error));
    PS_TRY(check_fraction("typical_p", sampling->typical_p, error));
    PS_TRY(check_fraction("top_p", sampling->top_p, error));
    PS_TRY(check_fraction("min_p", sampling->min_p, error));
    PS_TRY(check_fraction("xtc_probability", sampling->xtc_probability, error));
    PS_TRY(check_fraction("xtc_threshold", sampling->xtc_threshold, error));
    return check_at_least("temperature", sampling->temperature, 0, error);
}

/* ---- The rest of a request ---- */

static ps_status check_a_token_is_left(const ps_request *request, int32_t vocab_size,
                                       ps_error *error)
{
    if (request->n_biases < (size_t)vocab_size)
        return PS_OK;
    bool *is_banned = calloc(vocab_size, sizeof *is_banned);
    if (!is_banned)
        return PS_FAIL_MEMORY(error);
    for (size_t i = 0; i < request->n_biases; i++)
        is_banned[request->biases[i].token] |= request->biases[i].bias == -INFINITY;
    const bool one_is_left = memchr(is_banned, false, vocab_size) != NULL;
    free(is_banned);
    return one_is_left ? PS_OK : PS_FAIL(error, PS_ERROR_ARGUMENT, "logit_bias bans every token");
}

static ps_status check_biases(const ps_request *request, int32_t vocab_size, ps_error *error)
{
    if (request->n_biases > 0 && !request->biases)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "n_biases is set, but biases is NULL");
    for (size_t i = 0; i < request->n_biases; i++) {
        const ps_logit_bias *entry = &request->biases[i];
        if (entry->token < 0 || entry->token >= vocab_size)
            return PS_FAIL(error, PS_ERROR_ARGUMENT,
                           "logit_bias names token %d, but the model's ids are 0 to %d",
                           entry->token, vocab_size - 1);
        if (!isfinite(entry->bias) && entry->bias != -INFINITY)
            return PS_FAIL(error, PS_ERROR_ARGUMENT,
                           "logit_bias of token %d must be finite or -inf, not %g", entry->token,
                           entry->bias);
    }
    return check_a_token_is_left(request, vocab_size, error);
}

static ps_status check_breakers(const ps_request *request, ps_error *error)
{
    if (request->n_dry_breakers > PS_MAX_DRY_BREAKERS)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%zu dry_breakers are given, but the limit is %d",
                       request->n_dry_breakers, PS_MAX_DRY_BREAKERS);
    for (size_t i = 0; i < request->n_dry_breakers; i++) {
        const char *breaker = request->dry_breakers ? request->dry_breakers[i] : NULL;
        const size_t size = breaker ? strnlen(breaker, PS_MAX_DRY_BREAKER_BYTES + 1) : 0;
        if (size == 0 || size > PS_MAX_DRY_BREAKER_BYTES)
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "dry_breakers[%zu] must have 1 to %d bytes", i,
                           PS_MAX_DRY_BREAKER_BYTES);
    }
    return PS_OK;
}

static ps_status check_alternatives(const char *name, int32_t count, ps_error *error)
{
    if (count < 0 || count > PS_MAX_TOP_LOGPROBS)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s must be from 0 to %d, not %d", name,
                       PS_MAX_TOP_LOGPROBS, count);
    return PS_OK;
}

ps_status ps_request_check_options(const ps_request *request, int32_t vocab_size, ps_error *error)
{
    PS_TRY(ps_sampling_check(&request->sampling, error));
    PS_TRY(check_biases(request, vocab_size, error));
    PS_TRY(check_breakers(request, error));
    PS_TRY(check_alternatives("n_top", request->n_top, error));
    return check_alternatives("n_prompt_top", request->n_prompt_top, error);
}

ps_status ps_request_check_ids(const int32_t *ids, size_t n_ids, int32_t vocab_size,
                               ps_error *error)
{
    for (size_t i = 0; i < n_ids; i++)
        if (ids[i] < 0 || ids[i] >= vocab_size)
            return PS_FAIL(error, PS_ERROR_ARGUMENT,
                           "prompt token %zu has id %d, but the model's ids are 0 to %d", i, ids[i],
                           vocab_size - 1);
    return PS_OK;
}

static ps_status check_prompt(const ps_request *request, int32_t vocab_size, int32_t context_size,
                              ps_error *error)
{
    if (request->n_prompt == 0 || !request->prompt)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the prompt is empty");
    if (request->n_prompt > (size_t)context_size)
        return PS_FAIL(error, PS_ERROR_CONTEXT,
                       "the prompt has %zu tokens, but the context holds only %d",
                       request->n_prompt, context_size);
    if (request->n_prompt == (size_t)context_size && request->max_tokens != 0)
        return PS_FAIL(error, PS_ERROR_CONTEXT,
                       "the prompt has %zu tokens, which leaves no room in a context of %d",
                       request->n_prompt, context_size);
    return ps_request_check_ids(request->prompt, request->n_prompt, vocab_size, error);
}

ps_sampling ps_sampling_normalised(ps_sampling sampling, int32_t vocab_size)
{
    if (sampling.top_k < 0 || sampling.top_k >= vocab_size)
        sampling.top_k = 0;
    return sampling;
}

ps_status ps_request_normalise(ps_request *request, int32_t vocab_size, int32_t context_size,
                               ps_error *error)
{
    PS_TRY(check_prompt(request, vocab_size, context_size, error));
    PS_TRY(ps_request_check_options(request, vocab_size, error));

    const int32_t room = context_size - (int32_t)request->n_prompt;
    if (request->max_tokens < 0 || request->max_tokens > room)
        request->max_tokens = room;
    request->sampling = ps_sampling_normalised(request->sampling, vocab_size);
    request->n_top = PS_MIN(request->n_top, vocab_size);
    request->n_prompt_top = PS_MIN(request->n_prompt_top, vocab_size);
    return PS_OK;
}
