/* The one request that every protocol is translated to. */
#ifndef PS_SERVER_TASK_H
#define PS_SERVER_TASK_H

#include "server/service.h"

enum { PS_MAX_CHOICES = 1024, PS_MAX_STOPS = 64, PS_MAX_STOP_BYTES = 1024 };

typedef struct {
    const int32_t *ids;
    size_t n_ids;
} ps_prompt;

typedef struct {
    const char *text;
    size_t size;
} ps_text;

typedef struct {
    /* What the fields below point to, besides the request's body */
    ps_arena memory;
    json_object *kept; /* an array; see ps_task_keep */

    /* A chat, which has messages, or else prompts to continue. ps_task_prepare gives a chat its
     * one prompt. */
    ps_conversation conversation;
    ps_prompt *prompts;
    int32_t n_prompts;
    int32_t n_replies; /* to each prompt; choice c answers prompt c / n_replies */

    /* Limit, sampling, biases and log-probabilities. Its prompt, user and mask are the runner's. */
    ps_request request;
    int32_t min_tokens;
    ps_text *stops;
    size_t n_stops;
    int32_t *stop_ids; /* besides the model's own */
    size_t n_stop_ids;
    int32_t thinking_budget;   /* in tokens; negative for none */
    bool keeps_special_tokens; /* in the text of a prompt's continuation */

    /* At most one constraint on the answer. `constraint_field` is its name in messages. */
    json_object *schema;
    ps_text grammar; /* GBNF, from its rule "root" */
    const char *constraint_field;

    /* To embed or rerank, in place of all the above but request.use_prefix_cache: [n_prompts],
     * each checked. A choice gives the first `vector_size` numbers of its result. */
    ps_input *inputs;
    int32_t vector_size;
    bool normalises;

    bool stream;

    /* Set by ps_task_prepare */
    ps_buffer rendered; /* a chat's prompt */
} ps_task;

/* The service's defaults, with one reply and nothing to answer. */
ps_task ps_task_default(const ps_service *service);
void ps_task_free(ps_task *task);
/* Makes `value` last as long as the task and returns it. NULL without memory, or for NULL. */
json_object *ps_task_keep(ps_task *task, json_object *value);

/* Renders and tokenises a chat, whatever its length. It does nothing for prompts, or twice. */
ps_status ps_task_prepare(ps_task *task, const ps_service *service, ps_error *error);

#endif
