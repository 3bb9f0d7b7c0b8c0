#include "server/openai/reply.h"

#include <stdio.h>

/* ---- Text and tokens ---- */

void ps_reply_free_scratch(ps_buffer *out, ps_buffer *scratch)
{
    out->failed |= scratch->failed;
    ps_buffer_free(scratch);
}

void ps_reply_decode(const ps_tokenizer *tokenizer, ps_prompt ids, ps_buffer *text)
{
    if (!tokenizer)
        return;
    ps_detokenizer *detokenizer =
        ps_detokenizer_create(tokenizer, /*continues_text=*/false, /*skip_special=*/false);
    if (!detokenizer) {
        text->failed = true;
        return;
    }
    for (size_t i = 0; i < ids.n_ids; i++)
        ps_detokenizer_push(detokenizer, ids.ids[i], text);
    ps_detokenizer_finish(detokenizer, text);
    ps_detokenizer_destroy(detokenizer);
}

void ps_reply_spell(const ps_tokenizer *tokenizer, int32_t id, ps_buffer *bytes)
{
    ps_buffer_truncate(bytes, 0);
    if (tokenizer)
        ps_tokenizer_token_bytes(tokenizer, id, bytes);
}

void ps_reply_join_blocks(const ps_choice *choice, ps_piece_kind kind, ps_buffer *text)
{
    for (size_t i = 0; i < choice->n_blocks; i++)
        if (choice->blocks[i].kind == kind)
            ps_buffer_append(text, choice->blocks[i].text.data, choice->blocks[i].text.size);
}

void ps_reply_join_deltas(const ps_update *update, ps_buffer *text)
{
    for (size_t i = 0; i < update->n_deltas; i++)
        ps_buffer_append(text, update->deltas[i].text.text, update->deltas[i].text.size);
}

ps_token_run ps_reply_all_tokens(const ps_choice *choice)
{
    return (ps_token_run){choice->tokens, choice->n_tokens};
}

ps_token_run ps_reply_new_tokens(const ps_choice *choice, const ps_update *update)
{
    return update->has_token ? (ps_token_run){&choice->tokens[choice->n_tokens - 1], 1}
                             : (ps_token_run){0};
}

/* ---- Members ---- */

void ps_reply_write_head(ps_exchange *exchange, const char *id_prefix, const char *object)
{
    ps_buffer *out = &exchange->out;
    ps_write_raw(out, "id", "\"");
    ps_buffer_append_text(out, id_prefix);
    ps_buffer_append_text(out, exchange->id);
    ps_buffer_append_text(out, "\"");
    ps_write_string(out, "object", object);
    ps_write_integer(out, "created", exchange->created);
    ps_write_string(out, "model", exchange->service->model_name);
}

void ps_reply_write_finish_reason(ps_buffer *out, ps_end end)
{
    static const char *const reasons[] = {[PS_END_NONE] = NULL,
                                          [PS_END_TOKEN] = "stop",
                                          [PS_END_STOP] = "stop",
                                          [PS_END_LENGTH] = "length",
                                          [PS_END_CALLS] = "tool_calls"};
    ps_write_string(out, "finish_reason", reasons[end]);
}

void ps_reply_write_usage(ps_exchange *exchange)
{
    const ps_outcome *outcome = exchange->outcome;
    ps_buffer *out = &exchange->out;
    ps_write_object(out, "usage");
    ps_write_integer(out, "prompt_tokens", outcome->n_prompt);
    ps_write_integer(out, "completion_tokens", outcome->n_generated);
    ps_write_integer(out, "total_tokens", outcome->n_prompt + outcome->n_generated);
    ps_write_object(out, "prompt_tokens_details");
    ps_write_integer(out, "cached_tokens", outcome->n_cached);
    ps_write_object_end(out);
    ps_write_object(out, "completion_tokens_details");
    ps_write_integer(out, "reasoning_tokens", outcome->n_reasoning_tokens);
    ps_write_object_end(out);
    ps_write_object_end(out);
}

static double ratio(double numerator, double denominator)
{
    return denominator > 0 ? numerator / denominator : 0;
}

void ps_reply_write_timings(ps_buffer *out, const ps_choice *choice)
{
    const int32_t n_computed = choice->n_prompt - choice->n_cached;
    /* The first token comes with the prompt, so the reply's time is that of the others. */
    const double n_timed = choice->n_tokens > 0 ? (double)choice->n_tokens - 1 : 0;
    ps_write_object(out, "timings");
    ps_write_integer(out, "cache_n", choice->n_cached);
    ps_write_integer(out, "prompt_n", n_computed);
    ps_write_real(out, "prompt_ms", 1e3 * choice->prompt_seconds);
    ps_write_real(out, "prompt_per_token_ms", ratio(1e3 * choice->prompt_seconds, n_computed));
    ps_write_real(out, "prompt_per_second", ratio(n_computed, choice->prompt_seconds));
    ps_write_integer(out, "predicted_n", (int64_t)choice->n_tokens);
    ps_write_real(out, "predicted_ms", 1e3 * choice->reply_seconds);
    ps_write_real(out, "predicted_per_token_ms", ratio(1e3 * choice->reply_seconds, n_timed));
    ps_write_real(out, "predicted_per_second", ratio(n_timed, choice->reply_seconds));
    ps_write_integer(out, "draft_n", choice->n_drafted);
    ps_write_integer(out, "draft_n_accepted", choice->n_drafts_accepted);
    ps_write_object_end(out);
}

void ps_reply_write_ids(ps_buffer *out, const char *key, ps_token_run tokens)
{
    ps_write_array(out, key);
    for (size_t i = 0; i < tokens.count; i++)
        ps_write_integer(out, NULL, tokens.first[i].id);
    ps_write_array_end(out);
}

void ps_reply_write_prompt_ids(ps_buffer *out, const char *key, ps_prompt prompt)
{
    ps_write_array(out, key);
    for (size_t i = 0; i < prompt.n_ids; i++)
        ps_write_integer(out, NULL, prompt.ids[i]);
    ps_write_array_end(out);
}

void ps_reply_write_bytes(ps_buffer *out, const char *key, const ps_buffer *bytes)
{
    ps_write_array(out, key);
    for (size_t i = 0; i < bytes->size; i++)
        ps_write_integer(out, NULL, (unsigned char)bytes->data[i]);
    ps_write_array_end(out);
}

/* Leaves its object open. */
static void start_score(ps_exchange *exchange, ps_token_logprob score,
                        const ps_reply_extras *extras, ps_buffer *bytes)
{
    ps_buffer *out = &exchange->out;
    ps_reply_spell(exchange->service->engine->tokenizer, score.token, bytes);
    ps_write_object(out, NULL);
    ps_write_integer(out, "id", score.token);
    if (extras->ids_as_tokens) {
        char name[32];
        snprintf(name, sizeof name, "token_id:%d", score.token);
        ps_write_string(out, "token", name);
    } else {
        ps_write_text(out, "token", bytes->data, bytes->size);
    }
    ps_reply_write_bytes(out, "bytes", bytes);
    ps_write_real(out, "logprob", score.logprob);
}

void ps_reply_write_scores(ps_exchange *exchange, const char *key, ps_token_run tokens,
                           const ps_reply_extras *extras)
{
    ps_buffer *out = &exchange->out, bytes = {0};
    ps_write_array(out, key);
    for (size_t i = 0; i < tokens.count; i++) {
        const ps_scored_token *token = &tokens.first[i];
        start_score(exchange, (ps_token_logprob){token->id, token->logprob}, extras, &bytes);
        ps_write_array(out, "top_logprobs");
        for (int32_t rank = 0; rank < token->n_top; rank++) {
            start_score(exchange, token->top[rank], extras, &bytes);
            ps_write_object_end(out);
        }
        ps_write_array_end(out);
        ps_write_object_end(out);
    }
    ps_write_array_end(out);
    ps_reply_free_scratch(out, &bytes);
}

/* ---- Streams ---- */

void ps_reply_end_chunk(ps_exchange *exchange, const ps_choice *choice, bool is_last,
                        const ps_reply_extras *extras)
{
    if (extras->usage_per_chunk)
        ps_reply_write_usage(exchange);
    if (is_last || extras->timings_per_chunk)
        ps_reply_write_timings(&exchange->out, choice);
    ps_write_frame_end(&exchange->out);
}

void ps_reply_end_stream(ps_exchange *exchange, const char *id_prefix, const char *object,
                         const ps_reply_extras *extras)
{
    ps_buffer *out = &exchange->out;
    if (extras->final_usage) {
        ps_write_frame(out, NULL);
        ps_reply_write_head(exchange, id_prefix, object);
        ps_write_raw(out, "choices", "[]");
        ps_reply_write_usage(exchange);
        ps_reply_write_timings(out, &exchange->outcome->choices[0]);
        ps_write_frame_end(out);
    }
    ps_buffer_append_text(out, "data: [DONE]\n\n");
}

void ps_reply_keep_alive(ps_exchange *exchange)
{
    ps_buffer_append_text(&exchange->out, ":\n\n");
}
