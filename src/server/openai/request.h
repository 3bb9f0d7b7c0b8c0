/* What OpenAI's two kinds of completion and llama-server's read alike. Errors are sticky. */
#ifndef PS_SERVER_OPENAI_REQUEST_H
#define PS_SERVER_OPENAI_REQUEST_H

#include "server/fields.h"
#include "server/route.h"

/* What a reply has besides its text. */
typedef struct {
    bool logprobs, token_ids;
    bool ids_as_tokens; /* log-probabilities name a token as "token_id:N" */
    bool final_usage, usage_per_chunk, timings_per_chunk;
} ps_reply_extras;

/* All but the prompts or messages, and `logprobs`, whose type differs. */
void ps_completion_read_options(const ps_field *body, ps_exchange *exchange,
                                ps_reply_extras *extras);
/* `prompt`, after the options: a string, a list of ids and strings, or a list of prompts. */
void ps_completion_read_prompts(const ps_field *body, ps_exchange *exchange);
/* Whether it is a list of prompts. A list that has an id in it is one prompt. */
bool ps_completion_is_list(const json_object *value);
/* Appends the ids of a string, or of a list of ids and strings, to a buffer of int32_t.
 * `add_special` applies to a string at the start. */
void ps_completion_read_ids(const ps_field *field, const ps_engine *engine, bool add_special,
                            ps_buffer *ids);
/* The string that was given as a prompt, if it was one. */
bool ps_completion_prompt_text(const ps_exchange *exchange, int32_t prompt, ps_text *text);

#endif
