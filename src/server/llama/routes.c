#include "server/llama/llama.h"
#include "server/openai/chat.h"
#include "server/openai/reply.h"
#include "server/openai_error.h"

#define COMPLETION                                                                                 \
    .is_post = true, .state_size = sizeof(ps_reply_extras), .read = ps_llama_completion_read,      \
    .update = ps_llama_completion_update, .keep_alive = ps_reply_keep_alive,                       \
    .end = ps_llama_completion_end, .refuse = ps_openai_refuse, .abort = ps_openai_abort

const ps_route_entry ps_llama_routes[] = {
    {"/completion", COMPLETION},
    {"/completions", COMPLETION},
    {"/tokenize", .is_post = true, .read = ps_llama_tokenize, .refuse = ps_openai_refuse},
    {"/detokenize", .is_post = true, .read = ps_llama_detokenize, .refuse = ps_openai_refuse},
    {"/apply-template", .is_post = true, .state_size = sizeof(ps_chat_state),
     .read = ps_llama_apply_template, .refuse = ps_openai_refuse},
    {"/health", .is_open = true, .read = ps_llama_health, .refuse = ps_openai_refuse},
    {"/v1/health", .is_open = true, .read = ps_llama_health, .refuse = ps_openai_refuse},
    {"/props", .read = ps_llama_props, .refuse = ps_openai_refuse},
    {"/slots", .read = ps_llama_slots, .refuse = ps_openai_refuse},
    {"/metrics", .content_type = "text/plain; version=0.0.4; charset=utf-8",
     .read = ps_llama_metrics, .refuse = ps_openai_refuse},
    {0},
};
