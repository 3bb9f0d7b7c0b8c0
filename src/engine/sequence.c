#include "engine/sequence.h"

#include <stdlib.h>
#include <string.h>

ps_sequence *ps_sequence_create(const ps_request *request, ps_request_id id,
                                const ps_stop_ids *stop_ids, const ps_tokenizer *tokenizer)
{
    ps_sequence *sequence = malloc(sizeof *sequence);
    if (!sequence)
        return NULL;
    const int32_t n_prompt = (int32_t)request->n_prompt;
    const int32_t max_length = n_prompt + request->max_tokens;
    *sequence = (ps_sequence){
        .id = id,
        .user = request->user,
        .sampling = request->sampling,
        .stop_ids = request->ignore_eos ? NULL : stop_ids,
        .use_prefix_cache = request->use_prefix_cache,
        .n_prompt = n_prompt,
        .max_length = max_length,
        .tokens = malloc(max_length * sizeof(int32_t)),
        .n_known = n_prompt,
        .slot = PS_NO_SLOT,
        .table.pages = malloc(PS_CEIL_DIV(max_length, PS_PAGE_TOKENS) * sizeof(int32_t)),
        .n_prompt_rows = n_prompt,
    };
    if (tokenizer)
        sequence->detokenizer =
            ps_detokenizer_create(tokenizer, !request->starts_text, /*skip_special=*/true);
    if (!sequence->tokens || !sequence->table.pages || (tokenizer && !sequence->detokenizer)) {
        ps_sequence_destroy(sequence);
        return NULL;
    }
    memcpy(sequence->tokens, request->prompt, n_prompt * sizeof(int32_t));
    return sequence;
}

void ps_sequence_destroy(ps_sequence *sequence)
{
    if (!sequence)
        return;
    if (sequence->detokenizer)
        ps_detokenizer_destroy(sequence->detokenizer);
    free(sequence->tokens);
    free(sequence->table.pages);
    free(sequence);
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
    ps_event event = {.request = sequence->id,
                      .user = sequence->user,
                      .token = -1,
                      .n_cached = sequence->n_cached};
    if (!sampled) {
        event.finish = PS_FINISH_LENGTH;
    } else if (sampled->token < 0) {
        event.finish = PS_FINISH_ERROR;
    } else {
        event.token = sampled->token;
        event.logprob = sampled->logprob;
        event.finish = append_token(sequence, sampled->token);
    }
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
