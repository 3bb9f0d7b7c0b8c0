/* POST /tokenize, /detokenize and /apply-template. The first two also take vLLM's form. */
#include "server/llama/llama.h"
#include "server/openai/chat.h"
#include "server/openai/reply.h"
#include "text/tokenizer/unicode.h"

static ps_prompt ids_in(const ps_buffer *buffer)
{
    return (ps_prompt){(const int32_t *)buffer->data, buffer->size / sizeof(int32_t)};
}

static ps_status check_tokenizer(ps_exchange *exchange)
{
    if (exchange->service->engine->tokenizer)
        return PS_OK;
    return PS_FAIL(&exchange->fault.error, PS_ERROR_UNSUPPORTED, "the model has no tokenizer");
}

static void write_pieces(ps_buffer *out, const ps_tokenizer *tokenizer, ps_prompt tokens)
{
    ps_buffer bytes = {0};
    ps_write_array(out, "tokens");
    for (size_t i = 0; i < tokens.n_ids; i++) {
        ps_reply_spell(tokenizer, tokens.ids[i], &bytes);
        ps_write_object(out, NULL);
        ps_write_integer(out, "id", tokens.ids[i]);
        if (ps_utf8_valid_size(ps_slice_of_buffer(&bytes)) == bytes.size)
            ps_write_text(out, "piece", bytes.data, bytes.size);
        else
            ps_reply_write_bytes(out, "piece", &bytes);
        ps_write_object_end(out);
    }
    ps_write_array_end(out);
    ps_reply_free_scratch(out, &bytes);
}

/* The tokenizer always recognises special tokens, which matters only in a text that has one. */
static void check_parse_special(const ps_field *body, const ps_field *content,
                                const ps_engine *engine)
{
    const ps_field field = ps_field_member(body, "parse_special");
    bool parses;
    if (!ps_field_boolean(&field, NULL, &parses) || parses)
        return;
    ps_buffer ids = {0};
    ps_completion_read_ids(content, engine, /*add_special=*/false, &ids);
    const ps_prompt tokens = ids_in(&ids);
    for (size_t i = 0; i < tokens.n_ids; i++)
        if (ps_tokenizer_is_special(engine->tokenizer, tokens.ids[i]))
            ps_field_fail(&field, "can't be false for a text that spells a special token");
    ps_buffer_free(&ids);
}

ps_status ps_llama_tokenize(ps_exchange *exchange)
{
    PS_TRY(check_tokenizer(exchange));
    const ps_engine *engine = exchange->service->engine;
    const ps_field body = ps_field_of_body(exchange->body, &exchange->fault.error);
    const bool is_vllm = ps_json_get(body.value, "prompt") && !ps_json_get(body.value, "content");
    const ps_field content = ps_field_member(&body, is_vllm ? "prompt" : "content");
    bool add_special = is_vllm, with_pieces = false;
    ps_field_boolean(&body, is_vllm ? "add_special_tokens" : "add_special", &add_special);
    ps_field_boolean(&body, "with_pieces", &with_pieces);
    check_parse_special(&body, &content, engine);

    ps_buffer *out = &exchange->out, ids = {0};
    ps_completion_read_ids(&content, engine, add_special, &ids);
    if (body.error->code == PS_OK) {
        ps_write_object(out, NULL);
        if (with_pieces)
            write_pieces(out, engine->tokenizer, ids_in(&ids));
        else
            ps_reply_write_prompt_ids(out, "tokens", ids_in(&ids));
        if (is_vllm) {
            ps_write_integer(out, "count", (int64_t)ids_in(&ids).n_ids);
            ps_write_integer(out, "max_model_len", ps_engine_context_size(engine));
        }
        ps_write_object_end(out);
    }
    ps_buffer_free(&ids);
    return body.error->code;
}

ps_status ps_llama_detokenize(ps_exchange *exchange)
{
    PS_TRY(check_tokenizer(exchange));
    const ps_engine *engine = exchange->service->engine;
    const ps_field body = ps_field_of_body(exchange->body, &exchange->fault.error);
    const ps_field tokens = ps_field_member(&body, "tokens");
    ps_buffer *out = &exchange->out, ids = {0}, text = {0};
    if (ps_field_require(&tokens) && ps_field_length(&tokens) > 0)
        ps_completion_read_ids(&tokens, engine, /*add_special=*/false, &ids);
    if (body.error->code == PS_OK) {
        ps_reply_decode(engine->tokenizer, ids_in(&ids), &text);
        ps_write_object(out, NULL);
        ps_write_text(out, "content", text.data, text.size);
        ps_write_text(out, "prompt", text.data, text.size);
        ps_write_object_end(out);
        ps_reply_free_scratch(out, &text);
    }
    ps_buffer_free(&ids);
    return body.error->code;
}

ps_status ps_llama_apply_template(ps_exchange *exchange)
{
    ps_task *task = &exchange->task;
    PS_TRY(ps_openai_chat_read(exchange));
    PS_TRY(ps_task_prepare(task, exchange->service, &exchange->fault.error));
    ps_write_object(&exchange->out, NULL);
    ps_write_text(&exchange->out, "prompt", task->rendered.data, task->rendered.size);
    ps_write_object_end(&exchange->out);
    return PS_OK;
}
