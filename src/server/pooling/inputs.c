/* From a request's texts and ids to a task's inputs. */
#include <stdlib.h>

#include "server/json_writer.h"
#include "server/openai/request.h"
#include "server/options.h"
#include "server/pooling/pooling.h"

static bool has_failed(const ps_input_reader *reader)
{
    return reader->exchange->fault.error.code != PS_OK;
}

static void read_truncation(const ps_field *body, ps_input_options *options)
{
    ps_field_boolean(body, "truncate", &options->truncate);
    const ps_field limit = ps_field_member(body, "truncate_prompt_tokens");
    if (!ps_field_saturated(&limit, NULL, &options->max_tokens))
        return;
    options->truncate = true;
    if (options->max_tokens < 1 && options->max_tokens != -1)
        ps_field_fail(&limit, "must be 1 or more, or -1 for the model's limit");
}

ps_input_reader ps_inputs_start(const ps_field *body, ps_exchange *exchange, bool truncates)
{
    static const ps_unsupported_field unsupported[] = {{"stream", "false"},
                                                       {"add_special_tokens", "true"},
                                                       {"truncation_side", "\"right\""},
                                                       {"max_tokens_per_doc", NULL},
                                                       {"rank_fields", "[\"text\"]"},
                                                       {"instruction", NULL},
                                                       {0}};
    const ps_switch setting = (ps_switch)exchange->service->settings->truncate;
    ps_input_reader reader = {exchange, .options.truncate = setting == PS_SWITCH_DEFAULT
                                                                ? truncates
                                                                : setting == PS_SWITCH_ON};
    ps_text any_model;
    ps_field_refuse(body, unsupported);
    ps_field_text(body, "model", &any_model);
    ps_options_read_caching(body, &exchange->task);
    read_truncation(body, &reader.options);

    const ps_field prompt = ps_field_member(body, "prompt_name");
    const char *name;
    ps_error error;
    if (ps_field_string(&prompt, NULL, &name) &&
        ps_engine_find_prompt(exchange->service->engine, name, &reader.options.prompt, &error))
        ps_field_fail(&prompt, "is unknown: %s", error.message);
    return reader;
}

void ps_inputs_reserve(ps_input_reader *reader, const ps_field *list, size_t count)
{
    ps_task *task = &reader->exchange->task;
    if (!ps_field_require(list))
        return;
    if (count == 0)
        ps_field_fail(list, "is empty");
    else if (count > PS_MAX_INPUTS)
        ps_field_fail(list, "has %zu items, but the limit is %d", count, PS_MAX_INPUTS);
    else
        task->inputs =
            ps_field_allocated(list, ps_arena_alloc(&task->memory, count, sizeof *task->inputs));
}

static void refuse(ps_input_reader *reader, const ps_field *field, const ps_input *input,
                   const ps_error *why)
{
    ps_fault *fault = &reader->exchange->fault;
    const bool is_long = why->code == PS_ERROR_CONTEXT;
    ps_field_fail(field, "is refused: %s%s", why->message,
                  is_long ? ". With \"truncate\": true or --truncate on, it is cut" : "");
    fault->error.code = why->code;
    fault->n_prompt = (int64_t)input->n_ids;
    fault->n_context = ps_engine_context_size(reader->exchange->service->engine);
}

/* Copies its ids. */
static void add(ps_input_reader *reader, const ps_field *field, ps_input input)
{
    ps_task *task = &reader->exchange->task;
    reader->n_tokens += input.n_ids;
    if (reader->n_tokens > PS_MAX_INPUT_TOKENS)
        ps_field_fail(field, "takes the request past its limit of %d tokens", PS_MAX_INPUT_TOKENS);
    input.ids = ps_field_allocated(field, ps_arena_copy(&task->memory, (const char *)input.ids,
                                                        input.n_ids * sizeof *input.ids));
    task->inputs[task->n_prompts++] = input;
}

void ps_inputs_add_text(ps_input_reader *reader, const ps_field *text, const ps_text *query)
{
    const ps_engine *engine = reader->exchange->service->engine;
    ps_text given;
    if (!ps_field_require(text) || !ps_field_text(text, NULL, &given))
        return;
    ps_input input;
    ps_error error;
    const ps_input_options *options = &reader->options;
    if (query ? ps_engine_encode_pair(engine, query->text, query->size, given.text, given.size,
                                      options, &input, &error)
              : ps_engine_encode_input(engine, given.text, given.size, options, &input, &error))
        refuse(reader, text, &input, &error);
    else
        add(reader, text, input);
    free(input.ids);
}

void ps_inputs_add_ids(ps_input_reader *reader, const ps_field *list)
{
    const ps_engine *engine = reader->exchange->service->engine;
    const ps_input_options *options = &reader->options;
    ps_buffer ids = {0};
    ps_completion_read_ids(list, engine, /*add_special=*/false, &ids);
    ps_input input = {(int32_t *)ids.data, .n_ids = ids.size / sizeof *input.ids};
    if (options->truncate)
        input.n_ids = PS_MIN(input.n_ids, (size_t)ps_engine_context_size(engine));
    if (options->max_tokens > 0)
        input.n_ids = PS_MIN(input.n_ids, (size_t)options->max_tokens);
    ps_error error;
    if (!has_failed(reader) && ps_pooled_check(engine, &input, &error) != PS_OK)
        refuse(reader, list, &input, &error);
    if (!has_failed(reader))
        add(reader, list, input);
    ps_buffer_free(&ids);
}

void ps_inputs_write_summary(ps_exchange *exchange)
{
    ps_buffer *out = &exchange->out;
    ps_write_string(out, "model", exchange->service->model_name);
    ps_write_object(out, "usage");
    ps_write_integer(out, "prompt_tokens", exchange->outcome->n_prompt);
    ps_write_integer(out, "total_tokens", exchange->outcome->n_prompt);
    ps_write_object_end(out);
}
