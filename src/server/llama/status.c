/* GET /health, /props, /slots and /metrics */
#include <string.h>

#include "server/json_writer.h"
#include "server/llama/llama.h"
#include "server/sampler_options.h"

ps_status ps_llama_health(ps_exchange *exchange)
{
    ps_buffer_append_text(&exchange->out, "{\"status\":\"ok\"}");
    return PS_OK;
}

ps_status ps_llama_metrics(ps_exchange *exchange)
{
    ps_runner_write_metrics(exchange->runner, &exchange->out);
    return PS_OK;
}

static void write_params(ps_buffer *out, const ps_sampling *sampling, int32_t max_tokens)
{
    ps_write_object(out, "params");
    ps_sampler_options_write(out, sampling);
    ps_write_integer(out, "n_predict", max_tokens);
    ps_write_integer(out, "max_tokens", max_tokens);
    ps_write_object_end(out);
}

/* ---- /props ---- */

static void write_template(ps_buffer *out, const ps_service *service)
{
    static const char *const tokens[] = {"bos_token", "eos_token"};
    const ps_chat_template *chat = service->engine->chat;
    ps_write_string(out, "chat_template", chat ? ps_chat_template_source(chat) : "");
    for (size_t i = 0; i < PS_COUNT(tokens); i++) {
        const char *spelling = chat ? ps_chat_template_token(chat, tokens[i]) : NULL;
        ps_write_string(out, tokens[i], spelling ? spelling : "");
    }
    const ps_dialect_traits traits =
        service->dialect ? ps_dialect_describe(service->dialect) : (ps_dialect_traits){0};
    ps_write_object(out, "chat_template_caps");
    ps_write_boolean(out, "supports_tools", traits.has_tools);
    ps_write_boolean(out, "supports_tool_calls", traits.has_tools);
    ps_write_boolean(out, "supports_parallel_tool_calls", traits.has_parallel_calls);
    ps_write_boolean(out, "supports_system_role", traits.has_system_role);
    ps_write_boolean(out, "supports_reasoning", traits.has_reasoning);
    ps_write_object_end(out);
}

ps_status ps_llama_props(ps_exchange *exchange)
{
    const ps_service *service = exchange->service;
    const ps_engine *engine = service->engine;
    ps_request defaults = engine->defaults.request;
    if (!engine->defaults.has_seed)
        defaults.sampling.seed = UINT64_MAX; /* written as -1 */

    ps_buffer *out = &exchange->out;
    ps_write_object(out, NULL);
    ps_write_object(out, "default_generation_settings");
    ps_write_integer(out, "n_ctx", ps_engine_context_size(engine));
    write_params(out, &defaults.sampling, defaults.max_tokens);
    ps_write_object_end(out);
    ps_write_integer(out, "total_slots", engine->limits.max_sequences);
    ps_write_string(out, "model_alias", service->model_name);
    ps_write_string(out, "model_path", service->settings->model);
    write_template(out, service);
    ps_write_raw(out, "modalities", "{\"vision\":false,\"audio\":false}");
    ps_write_boolean(out, "endpoint_slots", !service->settings->no_slots);
    ps_write_boolean(out, "endpoint_metrics", true);
    ps_write_string(out, "build_info", "penstock " PS_VERSION);
    ps_write_object_end(out);
    return PS_OK;
}

/* ---- /slots ---- */

static bool asks_to_fail_when_full(const char *query)
{
    static const char name[] = "fail_on_no_slot=";
    const char *found = strstr(query, name);
    return found && (found == query || found[-1] == '&') && !strchr("0f&", found[sizeof name - 1]);
}

static void write_slot(ps_buffer *out, int32_t id, const ps_slot_state *slot,
                       const ps_engine *engine)
{
    ps_write_object(out, NULL);
    ps_write_integer(out, "id", id);
    ps_write_integer(out, "n_ctx", ps_engine_context_size(engine));
    ps_write_boolean(out, "speculative", engine->limits.max_drafts > 0);
    ps_write_boolean(out, "is_processing", slot->is_busy);
    if (slot->is_busy) {
        ps_write_integer(out, "id_task", (int64_t)slot->task);
        ps_write_integer(out, "n_prompt_tokens", slot->n_prompt);
        write_params(out, &slot->sampling, slot->max_tokens);
        ps_write_array(out, "next_token");
        ps_write_object(out, NULL);
        ps_write_boolean(out, "has_next_token", true);
        ps_write_integer(out, "n_remain",
                         slot->max_tokens < 0 ? -1 : slot->max_tokens - slot->n_generated);
        ps_write_integer(out, "n_decoded", slot->n_generated);
        ps_write_object_end(out);
        ps_write_array_end(out);
    }
    ps_write_object_end(out);
}

ps_status ps_llama_slots(ps_exchange *exchange)
{
    ps_fault *fault = &exchange->fault;
    if (exchange->service->settings->no_slots) {
        fault->status = 501;
        return PS_FAIL(&fault->error, PS_ERROR_UNSUPPORTED, "--no-slots has turned /slots off");
    }
    const ps_engine *engine = exchange->service->engine;
    const int32_t count = engine->limits.max_sequences;
    ps_slot_state *slots = ps_arena_alloc(&exchange->task.memory, count, sizeof *slots);
    if (!slots)
        return PS_FAIL_MEMORY(&fault->error);
    ps_runner_slots(exchange->runner, slots);

    int32_t n_busy = 0;
    for (int32_t i = 0; i < count; i++)
        n_busy += slots[i].is_busy;
    if (n_busy == count && asks_to_fail_when_full(exchange->query)) {
        fault->status = 503;
        return PS_FAIL(&fault->error, PS_ERROR_ARGUMENT, "no slot is free");
    }
    ps_write_array(&exchange->out, NULL);
    for (int32_t i = 0; i < count; i++)
        write_slot(&exchange->out, i, &slots[i], engine);
    ps_write_array_end(&exchange->out);
    return PS_OK;
}
