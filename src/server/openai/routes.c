/* OpenAI's routes, and its list of models. */
#include <string.h>

#include "server/openai/chat.h"
#include "server/openai/completions.h"
#include "server/openai/reply.h"
#include "server/openai_error.h"

/* llama-server's facts about the model. */
static void write_meta(ps_buffer *out, const ps_engine *engine)
{
    const ps_plan *plan = engine->plan;
    int64_t n_parameters = 0;
    for (int32_t i = 0; i < plan->n_weights; i++)
        n_parameters += (int64_t)plan->weights[i].rows * plan->weights[i].columns;
    ps_write_object(out, "meta");
    ps_write_integer(out, "n_vocab", plan->vocab_size);
    ps_write_integer(out, "n_ctx", ps_engine_context_size(engine));
    ps_write_integer(out, "n_ctx_train", plan->max_positions);
    ps_write_integer(out, "n_embd", plan->weights[plan->ops[0].embed.table].columns);
    ps_write_integer(out, "n_params", n_parameters);
    ps_write_integer(out, "size", (int64_t)ps_plan_weight_bytes(plan));
    ps_write_object_end(out);
}

static void write_model(ps_buffer *out, const ps_service *service)
{
    ps_write_object(out, NULL);
    ps_write_string(out, "id", service->model_name);
    ps_write_string(out, "object", "model");
    ps_write_integer(out, "created", service->created);
    ps_write_string(out, "owned_by", "penstock");
    ps_write_integer(out, "max_model_len", ps_engine_context_size(service->engine));
    write_meta(out, service->engine);
    ps_write_object_end(out);
}

static ps_status list_models(ps_exchange *exchange)
{
    static const char *const capabilities[] = {
        [PS_USE_GENERATE] = "completion", [PS_USE_EMBED] = "embedding", [PS_USE_RERANK] = "rerank"};
    ps_buffer *out = &exchange->out;
    ps_write_object(out, NULL);
    ps_write_string(out, "object", "list");
    ps_write_array(out, "data");
    write_model(out, exchange->service);
    ps_write_array_end(out);

    ps_write_array(out, "models"); /* where Ollama's clients look */
    ps_write_object(out, NULL);
    ps_write_string(out, "name", exchange->service->model_name);
    ps_write_string(out, "model", exchange->service->model_name);
    ps_write_array(out, "capabilities");
    ps_write_string(out, NULL, capabilities[ps_engine_use(exchange->service->engine)]);
    ps_write_array_end(out);
    ps_write_object_end(out);
    ps_write_array_end(out);
    ps_write_object_end(out);
    return PS_OK;
}

static ps_status show_model(ps_exchange *exchange)
{
    const char *name = strstr(exchange->path, "/models/") + strlen("/models/");
    if (strcmp(name, exchange->service->model_name) != 0) {
        exchange->fault.status = 404;
        return PS_FAIL(&exchange->fault.error, PS_ERROR_ARGUMENT,
                       "there is no model \"%.200s\"; this server has \"%s\"", name,
                       exchange->service->model_name);
    }
    write_model(&exchange->out, exchange->service);
    return PS_OK;
}

#define GENERATES(state, prefix)                                                                   \
    .is_post = true, .state_size = sizeof(state), .read = prefix##_read,                           \
    .update = prefix##_update, .keep_alive = ps_reply_keep_alive, .end = prefix##_end,             \
    .refuse = ps_openai_refuse, .abort = ps_openai_abort

const ps_route_entry ps_openai_routes[] = {
    {"/v1/chat/completions", GENERATES(ps_chat_state, ps_openai_chat)},
    {"/chat/completions", GENERATES(ps_chat_state, ps_openai_chat)},
    {"/v1/completions", GENERATES(ps_completions_state, ps_openai_completions)},
    {"/v1/models", .is_open = true, .read = list_models, .refuse = ps_openai_refuse},
    {"/models", .is_open = true, .read = list_models, .refuse = ps_openai_refuse},
    {"/v1/models/*", .is_open = true, .read = show_model, .refuse = ps_openai_refuse},
    {"/models/*", .is_open = true, .read = show_model, .refuse = ps_openai_refuse},
    {0},
};
