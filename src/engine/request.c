#include "engine/request.h"

#include <math.h>

static ps_status check_fraction(const char *name, float value, ps_error *error)
{
    if (!(value >= 0 && value <= 1))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s must be from 0 to 1, not %g", name, value);
    return PS_OK;
}

ps_status ps_sampling_check(const ps_sampling *sampling, ps_error *error)
{
    if (!isfinite(sampling->temperature) || sampling->temperature < 0)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "temperature must be finite and 0 or more, not %g",
                       sampling->temperature);
    PS_TRY(check_fraction("top_p", sampling->top_p, error));
    return check_fraction("min_p", sampling->min_p, error);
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
    for (size_t i = 0; i < request->n_prompt; i++)
        if (request->prompt[i] < 0 || request->prompt[i] >= vocab_size)
            return PS_FAIL(error, PS_ERROR_ARGUMENT,
                           "prompt token %zu has id %d, but the model's ids are 0 to %d", i,
                           request->prompt[i], vocab_size - 1);
    return PS_OK;
}

ps_status ps_request_normalise(ps_request *request, int32_t vocab_size, int32_t context_size,
                               ps_error *error)
{
    PS_TRY(check_prompt(request, vocab_size, context_size, error));
    PS_TRY(ps_sampling_check(&request->sampling, error));

    const int32_t room = context_size - (int32_t)request->n_prompt;
    if (request->max_tokens < 0 || request->max_tokens > room)
        request->max_tokens = room;
    if (request->sampling.top_k < 0 || request->sampling.top_k >= vocab_size)
        request->sampling.top_k = 0;
    return PS_OK;
}
