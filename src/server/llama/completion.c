/* POST /completion */
#include "server/llama/llama.h"
#include "server/openai/reply.h"
#include "server/sampler_options.h"

ps_status ps_llama_completion_read(ps_exchange *exchange)
{
    static const ps_unsupported_field unsupported[] = {{"response_fields", "[]"}, {0}};
    const ps_field body = ps_field_of_body(exchange->body, &exchange->fault.error);
    ps_field_refuse(&body, unsupported);
    ps_completion_read_options(&body, exchange, exchange->state);
    ps_completion_read_prompts(&body, exchange);
    return body.error->code;
}

/* What a chunk and a whole reply both have. `text` is freed. */
static void write_progress(ps_exchange *exchange, int32_t index, ps_buffer *text,
                           ps_token_run tokens)
{
    const ps_reply_extras *extras = exchange->state;
    const ps_choice *choice = &exchange->outcome->choices[index];
    const bool shows_ids = extras->token_ids || exchange->task.stream;
    ps_buffer *out = &exchange->out;
    ps_write_integer(out, "index", index);
    ps_write_text(out, "content", text->data, text->size);
    ps_reply_free_scratch(out, text);
    ps_reply_write_ids(out, "tokens", shows_ids ? tokens : (ps_token_run){0});
    ps_write_integer(out, "id_slot", choice->slot);
    ps_write_integer(out, "tokens_predicted", (int64_t)choice->n_tokens);
    ps_write_integer(out, "tokens_evaluated", choice->n_prompt);
    if (extras->logprobs && tokens.count > 0)
        ps_reply_write_scores(exchange, "completion_probabilities", tokens, extras);
}

static void write_settings(ps_buffer *out, const ps_task *task)
{
    ps_write_object(out, "generation_settings");
    ps_sampler_options_write(out, &task->request.sampling);
    ps_write_integer(out, "n_predict", task->request.max_tokens);
    ps_write_integer(out, "n_probs", task->request.n_top);
    ps_write_boolean(out, "ignore_eos", task->request.ignore_eos);
    ps_write_boolean(out, "stream", task->stream);
    ps_write_array(out, "stop");
    for (size_t i = 0; i < task->n_stops; i++)
        ps_write_text(out, NULL, task->stops[i].text, task->stops[i].size);
    ps_write_array_end(out);
    ps_write_object_end(out);
}

static void write_summary(ps_exchange *exchange, int32_t index)
{
    const ps_engine *engine = exchange->service->engine;
    const ps_task *task = &exchange->task;
    const ps_choice *choice = &exchange->outcome->choices[index];
    const bool is_limit = choice->end == PS_END_LENGTH, is_word = choice->end == PS_END_STOP;
    const int64_t length = choice->n_prompt + (int64_t)choice->n_tokens;
    ps_buffer *out = &exchange->out, prompt = {0};
    ps_write_boolean(out, "stop", true);
    ps_write_string(out, "stop_type", is_limit ? "limit" : is_word ? "word" : "eos");
    ps_write_text(out, "stopping_word", choice->stop.text, is_word ? choice->stop.size : 0);
    ps_write_boolean(out, "truncated", is_limit && length >= ps_engine_context_size(engine));
    ps_write_integer(out, "tokens_cached", choice->n_cached);
    ps_write_string(out, "model", exchange->service->model_name);
    ps_reply_decode(engine->tokenizer, task->prompts[index / task->n_replies], &prompt);
    ps_write_text(out, "prompt", prompt.data, prompt.size);
    ps_reply_free_scratch(out, &prompt);
    write_settings(out, task);
    ps_reply_write_timings(out, choice);
}

void ps_llama_completion_update(ps_exchange *exchange, const ps_update *update)
{
    const ps_reply_extras *extras = exchange->state;
    const ps_choice *choice = &exchange->outcome->choices[update->choice];
    ps_buffer *out = &exchange->out, text = {0};
    if (update->has_token) {
        ps_write_frame(out, NULL);
        ps_reply_join_deltas(update, &text);
        write_progress(exchange, update->choice, &text, ps_reply_new_tokens(choice, update));
        ps_write_boolean(out, "stop", false);
        if (extras->timings_per_chunk)
            ps_reply_write_timings(out, choice);
        ps_write_frame_end(out);
    }
    if (choice->end != PS_END_NONE) {
        ps_write_frame(out, NULL);
        write_progress(exchange, update->choice, &text, (ps_token_run){0});
        write_summary(exchange, update->choice);
        ps_write_frame_end(out);
    }
}

/* Several replies make a list. A stream has ended with its last summary. */
void ps_llama_completion_end(ps_exchange *exchange)
{
    if (exchange->task.stream)
        return;
    const ps_outcome *outcome = exchange->outcome;
    ps_buffer *out = &exchange->out;
    if (outcome->n_choices > 1)
        ps_write_array(out, NULL);
    for (int32_t i = 0; i < outcome->n_choices; i++) {
        ps_buffer text = {0};
        ps_reply_join_blocks(&outcome->choices[i], PS_PIECE_TEXT, &text);
        ps_write_object(out, NULL);
        write_progress(exchange, i, &text, ps_reply_all_tokens(&outcome->choices[i]));
        write_summary(exchange, i);
        ps_write_object_end(out);
    }
    if (outcome->n_choices > 1)
        ps_write_array_end(out);
}
