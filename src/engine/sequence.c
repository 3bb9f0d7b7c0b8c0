#include "engine/sequence.h"

#include <stdlib.h>
#include <string.h>

#include "backends/sampling.h"

#define NOT_FINITE "the model gave logits that aren't finite; its weights may be damaged"
#define NOT_FINITE_VECTOR "the model gave a vector that isn't finite; its weights may be damaged"
#define EMPTY_MASK "the token mask allows no token"

/* ---- Creating ---- */

/* A sum stays finite unless one of its terms is a ban. */
static float *dense_bias(const ps_request *request, int32_t vocab_size)
{
    float *dense = calloc(vocab_size, sizeof *dense);
    for (size_t i = 0; dense && i < request->n_biases; i++) {
        const float term = request->biases[i].bias;
        float *sum = &dense[request->biases[i].token];
        *sum = term == -INFINITY || *sum == -INFINITY ? -INFINITY : ps_sample_clamp(*sum + term);
    }
    return dense;
}

/* Gives the draw what its stages need, and no more. False without memory. */
static bool equip_draw(ps_sequence *sequence, const ps_request *request, ps_token_sets *sets)
{
    const bool has_dry = ps_sample_has_dry(&request->sampling);
    const bool has_xtc = ps_sample_has_xtc(&request->sampling);
    ps_draw *draw = &sequence->draw;
    if (request->n_biases)
        draw->bias = sequence->bias = dense_bias(request, sets->vocab_size);
    if (has_dry)
        draw->breakers = sequence->breakers = ps_token_sets_breakers(sets, request);
    if (has_xtc)
        draw->spared = ps_token_sets_spared(sets);
    if (request->mask)
        sequence->mask = ps_token_set_create(sets->vocab_size);
    return (draw->bias || !request->n_biases) && (draw->breakers || !has_dry) &&
           (draw->spared || !has_xtc) && (sequence->mask || !request->mask);
}

/* With only what the scheduler needs of every sequence. NULL without memory. */
static ps_sequence *create_bare(const ps_request *request, ps_request_id id, int32_t max_tokens)
{
    ps_sequence *sequence = malloc(sizeof *sequence);
    if (!sequence)
        return NULL;
    const int32_t n_prompt = (int32_t)request->n_prompt, max_length = n_prompt + max_tokens;
    const int32_t n_pages = PS_CEIL_DIV(max_length, PS_PAGE_TOKENS);
    *sequence = (ps_sequence){
        .id = id,
        .user = request->user,
        .use_prefix_cache = request->use_prefix_cache,
        .n_prompt = n_prompt,
        .max_length = max_length,
        .draw.request = id,
        .tokens = malloc(max_length * sizeof(int32_t)),
        .n_known = n_prompt,
        .slot = PS_NO_SLOT,
        .table.pages = malloc(n_pages * sizeof(int32_t)),
        .table.window_pages = calloc(n_pages, sizeof(int32_t)),
        .n_prompt_rows = n_prompt,
    };
    if (!sequence->tokens || !sequence->table.pages || !sequence->table.window_pages) {
        ps_sequence_destroy(sequence);
        return NULL;
    }
    memcpy(sequence->tokens, request->prompt, n_prompt * sizeof(int32_t));
    sequence->draw.history = sequence->tokens;
    return sequence;
}

ps_sequence *ps_sequence_create(const ps_request *request, ps_request_id id, ps_route route,
                                ps_token_sets *sets, bool looks_up)
{
    const ps_tokenizer *tokenizer = sets->tokenizer;
    ps_sequence *sequence = create_bare(request, id, request->max_tokens);
    if (!sequence)
        return NULL;
    sequence->sampling = request->sampling;
    sequence->stop_ids = request->ignore_eos ? NULL : &sets->defaults->stop_ids;
    sequence->draw.n_top = request->n_top;
    sequence->draw.route = route;
    sequence->fill_mask = request->mask;
    sequence->vocab_size = sets->vocab_size;
    sequence->n_rows_to_score = request->prompt_logprobs ? sequence->n_prompt - 1 : 0;
    sequence->n_prompt_top = request->n_prompt_top;
    if (tokenizer)
        sequence->detokenizer =
            ps_detokenizer_create(tokenizer, !request->starts_text, /*skip_special=*/true);
    if ((tokenizer && !sequence->detokenizer) || !equip_draw(sequence, request, sets) ||
        (looks_up && !ps_lookup_init(&sequence->drafting.lookup, sequence->max_length))) {
        ps_sequence_destroy(sequence);
        return NULL;
    }
    return sequence;
}

ps_sequence *ps_sequence_create_pooled(const ps_request *request, ps_request_id id,
                                       int32_t second_segment)
{
    ps_sequence *sequence = create_bare(request, id, 0);
    if (!sequence)
        return NULL;
    sequence->sampling = ps_sampling_neutral();
    sequence->pools = true;
    sequence->second_segment = second_segment;
    return sequence;
}

void ps_sequence_destroy(ps_sequence *sequence)
{
    if (!sequence)
        return;
    ps_detokenizer_destroy(sequence->detokenizer);
    ps_lookup_free(&sequence->drafting.lookup);
    free(sequence->bias);
    free(sequence->breakers);
    free(sequence->mask);
    free(sequence->tokens);
    free(sequence->table.pages);
    free(sequence->table.window_pages);
    free(sequence);
}

/* ---- Planning outputs ---- */

int32_t ps_sequence_first_output_row(const ps_sequence *sequence)
{
    return sequence->n_rows_scored < sequence->n_rows_to_score ? sequence->n_rows_scored
                                                               : sequence->n_known - 1;
}

int32_t ps_sequence_rows_for_outputs(const ps_sequence *sequence, int32_t n_outputs)
{
    const int32_t first_unscored = PS_MAX(sequence->n_scheduled, sequence->n_rows_scored);
    const int32_t end = first_unscored < sequence->n_rows_to_score
                            ? PS_MIN(first_unscored + n_outputs, sequence->n_rows_to_score)
                            : sequence->n_known - (n_outputs == 0);
    return end - sequence->n_scheduled;
}

/* A draw that is planned again after a pre-emption keeps its mask: the hook hears each token once.
 */
static void update_mask(ps_sequence *sequence)
{
    const int32_t position = sequence->n_known;
    if (!sequence->fill_mask || sequence->mask_position == position)
        return;
    const int32_t previous = position > sequence->n_prompt ? sequence->tokens[position - 1] : -1;
    memset(sequence->mask, 0, ps_token_set_bytes(sequence->vocab_size));
    sequence->fill_mask(sequence->user, previous, sequence->mask);
    sequence->mask_position = position;
    sequence->mask_is_empty = !ps_token_set_trim(sequence->mask, sequence->vocab_size);
}

const ps_token_set *ps_sequence_mask(ps_sequence *sequence)
{
    update_mask(sequence);
    return sequence->mask_is_empty ? NULL : sequence->mask;
}

void ps_sequence_plan_outputs(ps_sequence *sequence, ps_span *span)
{
    const int32_t end = span->first_position + span->n_rows;
    const int32_t first_unscored = PS_MAX(span->first_position, sequence->n_rows_scored);
    span->sampling = sequence->sampling;
    span->draw = sequence->draw;
    span->n_outputs = 0;
    if (first_unscored < end && end <= sequence->n_rows_to_score) {
        span->n_outputs = end - first_unscored;
        span->draw.targets = sequence->tokens + first_unscored + 1;
        span->draw.n_top = sequence->n_prompt_top;
    } else if (end >= sequence->n_known && (end < sequence->max_length || sequence->pools)) {
        span->n_outputs = 1;
        span->draw.mask = end == sequence->n_known ? ps_sequence_mask(sequence) : NULL;
    }
}

/* ---- Events ---- */

static ps_event empty_event(const ps_sequence *sequence)
{
    return (ps_event){.request = sequence->id,
                      .user = sequence->user,
                      .token = -1,
                      .n_cached = sequence->n_cached,
                      .n_drafted = sequence->drafting.n_drafted,
                      .n_drafts_accepted = sequence->drafting.n_accepted};
}

static ps_event failed(ps_event event, const char *why)
{
    event.finish = PS_FINISH_ERROR;
    event.error = why;
    return event;
}

ps_event ps_sequence_score(ps_sequence *sequence, const ps_sampled *outputs, int32_t n_outputs,
                           ps_prompt_logprob *scores)
{
    ps_event event = empty_event(sequence);
    event.prompt_logprobs = scores;
    for (const ps_sampled *output = outputs; output < outputs + n_outputs; output++) {
        if (output->token < 0)
            return failed(event, NOT_FINITE);
        const int32_t position = ++sequence->n_rows_scored;
        scores[event.n_prompt_logprobs++] =
            (ps_prompt_logprob){position, sequence->tokens[position], output->logprob,
                                sequence->n_prompt_top, output->top};
    }
    return event;
}

static ps_finish append_token(ps_sequence *sequence, int32_t token)
{
    sequence->tokens[sequence->n_known++] = token;
    if (sequence->stop_ids && ps_stop_ids_contain(sequence->stop_ids, token))
        return PS_FINISH_STOP;
    return sequence->n_known == sequence->max_length ? PS_FINISH_LENGTH : PS_FINISH_NONE;
}

ps_event ps_sequence_advance(ps_sequence *sequence, const ps_sampled *sampled)
{
    ps_event event = empty_event(sequence);
    if (sequence->mask_is_empty)
        return failed(event, EMPTY_MASK);
    if (!sampled) {
        event.finish = PS_FINISH_LENGTH;
        return event;
    }
    if (sampled->token < 0)
        return failed(event, sequence->pools ? NOT_FINITE_VECTOR : NOT_FINITE);
    if (sequence->pools) {
        event.finish = PS_FINISH_STOP;
        return event;
    }
    event.token = sampled->token;
    event.logprob = sampled->logprob;
    event.top = sampled->top;
    event.n_top = sequence->draw.n_top;
    event.finish = append_token(sequence, sampled->token);
    return event;
}

void ps_sequence_append_text(ps_sequence *sequence, const ps_event *event, ps_buffer *text)
{
    if (!sequence->detokenizer)
        return;
    if (event->token >= 0 && event->finish != PS_FINISH_STOP)
        ps_detokenizer_push(sequence->detokenizer, event->token, text);
    if (event->finish != PS_FINISH_NONE)
        ps_detokenizer_finish(sequence->detokenizer, text);
}
