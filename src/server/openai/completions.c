#include "server/openai/completions.h"

#include "server/openai/reply.h"
#include "text/tokenizer/unicode.h"

#define ID_PREFIX "cmpl-"
#define OBJECT "text_completion"

/* ---- The request ---- */

/* A count of alternatives. Some clients send a chat's true or false. */
static void read_logprobs(const ps_field *logprobs, ps_request *request, ps_reply_extras *extras)
{
    if (ps_field_is(logprobs, json_type_boolean))
        ps_field_boolean(logprobs, NULL, &extras->logprobs);
    else if (ps_field_integer(logprobs, NULL, 0, PS_MAX_TOP_LOGPROBS, &request->n_top))
        extras->logprobs = true;
}

ps_status ps_openai_completions_read(ps_exchange *exchange)
{
    static const ps_unsupported_field unsupported[] = {{"suffix", "\"\""}, {0}};
    ps_completions_state *state = exchange->state;
    ps_task *task = &exchange->task;
    const ps_field body = ps_field_of_body(exchange->body, &exchange->fault.error);
    ps_field_refuse(&body, unsupported);
    ps_completion_read_options(&body, exchange, &state->extras);
    ps_field_boolean(&body, "echo", &state->echo);
    const ps_field logprobs = ps_field_member(&body, "logprobs");
    read_logprobs(&logprobs, &task->request, &state->extras);
    task->request.prompt_logprobs = state->echo && state->extras.logprobs;
    task->request.n_prompt_top = task->request.n_top;
    ps_completion_read_prompts(&body, exchange);

    const size_t n_choices = (size_t)task->n_prompts * task->n_replies;
    state->offsets =
        ps_field_allocated(&body, ps_arena_alloc(&task->memory, n_choices, sizeof(int64_t)));
    return body.error->code;
}

/* ---- Log-probabilities ---- */

/* The part of a choice that one chunk or a whole reply has. */
typedef struct {
    ps_exchange *exchange;
    const ps_tokenizer *tokenizer; /* or NULL */
    int32_t choice;
    ps_token_run prompt, reply; /* the prompt's are there when it is echoed with scores */
    ps_buffer text;             /* the echo, then the reply's */
    size_t echo_size;
    ps_buffer bytes, names; /* scratch */
} choice_part;

static const ps_scored_token *token_at(const choice_part *part, size_t index)
{
    return index < part->prompt.count ? &part->prompt.first[index]
                                      : &part->reply.first[index - part->prompt.count];
}

static ps_slice bytes_of(choice_part *part, int32_t id)
{
    ps_reply_spell(part->tokenizer, id, &part->bytes);
    return ps_slice_of_buffer(&part->bytes);
}

/* As at OpenAI, a token that isn't whole characters is spelled out, as in "bytes:\xe2\x80". */
static void append_name(choice_part *part, int32_t id)
{
    const ps_completions_state *state = part->exchange->state;
    const ps_slice bytes = bytes_of(part, id);
    if (state->extras.ids_as_tokens) {
        ps_buffer_printf(&part->names, "token_id:%d", id);
    } else if (ps_utf8_valid_size(bytes) == bytes.size) {
        ps_slice_append(&part->names, bytes);
    } else {
        ps_buffer_append_text(&part->names, "bytes:");
        for (size_t i = 0; i < bytes.size; i++)
            ps_buffer_printf(&part->names, "\\x%02x", (unsigned char)bytes.data[i]);
    }
}

/* The alternatives and then the token itself. Of two with one name, the likelier is kept. */
static void write_alternatives(choice_part *part, const ps_scored_token *token)
{
    ps_buffer *out = &part->exchange->out;
    size_t starts[PS_MAX_TOP_LOGPROBS + 2] = {0};
    ps_buffer_truncate(&part->names, 0);
    ps_write_object(out, NULL);
    for (int32_t rank = 0; rank <= token->n_top; rank++) {
        const ps_token_logprob score =
            rank < token->n_top ? token->top[rank] : (ps_token_logprob){token->id, token->logprob};
        append_name(part, score.token);
        starts[rank + 1] = part->names.size;
        const ps_slice names = ps_slice_of_buffer(&part->names);
        const ps_slice name = ps_slice_cut(names, starts[rank], names.size);
        bool is_new = true;
        for (int32_t better = 0; better < rank && is_new; better++)
            is_new = starts[better + 1] - starts[better] != name.size ||
                     memcmp(names.data + starts[better], name.data, name.size) != 0;
        if (is_new) {
            ps_write_key(out, name.data, name.size);
            ps_write_real(out, NULL, score.logprob);
        }
    }
    ps_write_object_end(out);
}

static int64_t count_characters(ps_slice bytes)
{
    int64_t count = 0;
    for (size_t i = 0; i < bytes.size; i++)
        count += !ps_utf8_is_continuation(bytes.data[i]);
    return count;
}

/* How much of `rest` a prompt's token stands for. The text may lack what the tokenizer added: a
 * special token, or a space before a word. */
static size_t size_in_echo(choice_part *part, int32_t id, ps_slice rest)
{
    const ps_slice bytes = bytes_of(part, id);
    if (ps_slice_starts_with(rest, bytes))
        return bytes.size;
    if (ps_tokenizer_is_special(part->tokenizer, id))
        return 0;
    return PS_MIN(bytes.size - (bytes.data[0] == ' '), rest.size);
}

static void write_offsets(choice_part *part)
{
    ps_exchange *exchange = part->exchange;
    const ps_completions_state *state = exchange->state;
    const ps_slice echo = ps_slice_cut(ps_slice_of_buffer(&part->text), 0, part->echo_size);
    int64_t *offset = &state->offsets[part->choice];
    ps_write_array(&exchange->out, "text_offset");
    ps_slice rest = echo;
    for (size_t i = 0; i < part->prompt.count; i++) {
        ps_write_integer(&exchange->out, NULL, *offset);
        const size_t size = size_in_echo(part, part->prompt.first[i].id, rest);
        *offset += count_characters(ps_slice_cut(rest, 0, size));
        rest = ps_slice_cut(rest, size, rest.size);
    }
    *offset += count_characters(rest);
    for (size_t i = 0; i < part->reply.count; i++) {
        const int32_t id = part->reply.first[i].id;
        ps_write_integer(&exchange->out, NULL, *offset);
        const bool is_special = part->tokenizer && ps_tokenizer_is_special(part->tokenizer, id);
        if (exchange->task.keeps_special_tokens || !is_special)
            *offset += count_characters(bytes_of(part, id));
    }
    ps_write_array_end(&exchange->out);
}

/* Four parallel lists. Nothing comes before a prompt's first token, so it has no score. */
static void write_logprobs(choice_part *part)
{
    ps_buffer *out = &part->exchange->out;
    const size_t count = part->prompt.count + part->reply.count;
    const size_t n_unscored = part->prompt.count > 0;
    ps_write_object(out, "logprobs");
    ps_write_array(out, "tokens");
    for (size_t i = 0; i < count; i++) {
        ps_buffer_truncate(&part->names, 0);
        append_name(part, token_at(part, i)->id);
        ps_write_text(out, NULL, part->names.data, part->names.size);
    }
    ps_write_array_end(out);

    ps_write_raw(out, "token_logprobs", n_unscored ? "[null" : "[");
    for (size_t i = n_unscored; i < count; i++)
        ps_write_real(out, NULL, token_at(part, i)->logprob);
    ps_write_array_end(out);

    ps_write_raw(out, "top_logprobs", n_unscored ? "[null" : "[");
    for (size_t i = n_unscored; i < count; i++)
        write_alternatives(part, token_at(part, i));
    ps_write_array_end(out);
    write_offsets(part);
    ps_write_object_end(out);
}

/* ---- Replies ---- */

static void add_echo(choice_part *part, int32_t prompt)
{
    const ps_exchange *exchange = part->exchange;
    const ps_choice *choice = &exchange->outcome->choices[part->choice];
    ps_text given;
    if (ps_completion_prompt_text(exchange, prompt, &given))
        ps_buffer_append(&part->text, given.text, given.size);
    else
        ps_reply_decode(part->tokenizer, exchange->task.prompts[prompt], &part->text);
    part->echo_size = part->text.size;
    if (choice->prompt_scores)
        part->prompt = (ps_token_run){choice->prompt_scores, (size_t)choice->n_prompt};
}

/* What `update` added or, when that is NULL, the whole choice. */
static void write_choice(ps_exchange *exchange, int32_t index, const ps_update *update)
{
    const ps_completions_state *state = exchange->state;
    const ps_choice *choice = &exchange->outcome->choices[index];
    const int32_t prompt = index / exchange->task.n_replies;
    const bool is_start = !update || update->is_first;
    choice_part part = {
        .exchange = exchange,
        .tokenizer = exchange->service->engine->tokenizer,
        .choice = index,
        .reply = update ? ps_reply_new_tokens(choice, update) : ps_reply_all_tokens(choice),
    };
    if (is_start && state->echo)
        add_echo(&part, prompt);
    if (update)
        ps_reply_join_deltas(update, &part.text);
    else
        ps_reply_join_blocks(choice, PS_PIECE_TEXT, &part.text);

    ps_buffer *out = &exchange->out;
    ps_write_object(out, NULL);
    ps_write_integer(out, "index", index);
    ps_write_text(out, "text", part.text.data, part.text.size);
    if (state->extras.logprobs)
        write_logprobs(&part);
    else
        ps_write_raw(out, "logprobs", "null");
    if (state->extras.token_ids)
        ps_reply_write_ids(out, "token_ids", part.reply);
    if (state->extras.token_ids && is_start)
        ps_reply_write_prompt_ids(out, "prompt_token_ids", exchange->task.prompts[prompt]);
    ps_reply_write_finish_reason(out, choice->end);
    ps_write_object_end(out);
    ps_reply_free_scratch(out, &part.text);
    ps_reply_free_scratch(out, &part.bytes);
    ps_reply_free_scratch(out, &part.names);
}

/* A chunk for each token, even while its text is held back. */
void ps_openai_completions_update(ps_exchange *exchange, const ps_update *update)
{
    const ps_completions_state *state = exchange->state;
    const ps_choice *choice = &exchange->outcome->choices[update->choice];
    ps_write_frame(&exchange->out, NULL);
    ps_reply_write_head(exchange, ID_PREFIX, OBJECT);
    ps_write_array(&exchange->out, "choices");
    write_choice(exchange, update->choice, update);
    ps_write_array_end(&exchange->out);
    ps_reply_end_chunk(exchange, choice, choice->end != PS_END_NONE, &state->extras);
}

void ps_openai_completions_end(ps_exchange *exchange)
{
    const ps_completions_state *state = exchange->state;
    if (exchange->task.stream) {
        ps_reply_end_stream(exchange, ID_PREFIX, OBJECT, &state->extras);
        return;
    }
    ps_buffer *out = &exchange->out;
    ps_write_object(out, NULL);
    ps_reply_write_head(exchange, ID_PREFIX, OBJECT);
    ps_write_array(out, "choices");
    for (int32_t i = 0; i < exchange->outcome->n_choices; i++)
        write_choice(exchange, i, NULL);
    ps_write_array_end(out);
    ps_reply_write_usage(exchange);
    ps_reply_write_timings(out, &exchange->outcome->choices[0]);
    ps_write_object_end(out);
}
