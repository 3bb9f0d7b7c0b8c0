/* The fields that every generating route takes alike. Errors are sticky: see server/fields.h. */
#ifndef PS_SERVER_OPTIONS_H
#define PS_SERVER_OPTIONS_H

#include "server/fields.h"

/* `stream`, the sampler's fields under OpenAI's, vLLM's and llama-server's names, `seed`,
 * `logit_bias`, `ignore_eos`, `min_tokens`, `stop_token_ids` and `cache_prompt`. For a chat also
 * `chat_template_kwargs` and the thinking budget. Refuses the peers' fields that Penstock can't
 * honour. Of `enable_thinking` and a route's own switch, the one that is read later counts. */
void ps_options_read(const ps_field *body, const ps_service *service, ps_task *task);
/* The part of that for `cache_prompt` and `cache_salt`. */
void ps_options_read_caching(const ps_field *body, ps_task *task);
/* A string or a list of them. */
void ps_options_read_stops(const ps_field *stops, ps_task *task);
/* An effort's name, such as "high". "none" turns thinking off. */
void ps_options_read_effort(const ps_field *effort, ps_task *task);
/* {"type": "text", "json_object" or "json_schema"}, with the schema at `schema` or at
 * `json_schema.schema`. */
void ps_options_read_format(const ps_field *format, ps_task *task);
/* The peers' other ways to constrain an answer: `grammar`, `json_schema`, `structured_outputs` and
 * the `guided_` fields. */
void ps_options_read_constraints(const ps_field *body, ps_task *task);

#endif
