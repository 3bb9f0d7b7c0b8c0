/* A model's chat template: messages in, prompt text out. */
#ifndef PS_TEXT_CHAT_H
#define PS_TEXT_CHAT_H

#include "base/json.h"
#include "base/memory.h"

/* Immutable once loaded: any number of threads may share one. */
typedef struct ps_chat_template ps_chat_template;

/* Reads chat_template.jinja, else the template in tokenizer_config.json or chat_template.json, or
 * a GGUF file's own, with the special tokens that templates print. A model that has no template
 * gives NULL and PS_OK. A template that doesn't parse loads all the same, and rendering it reports
 * the fault. */
ps_status ps_chat_template_load(const char *folder, ps_chat_template **chat, ps_error *error);
/* The same with `source` in place of all the model's templates. One that doesn't parse is
 * PS_ERROR_ARGUMENT. */
ps_status ps_chat_template_load_source(const char *folder, const char *source, size_t size,
                                       ps_chat_template **chat, ps_error *error);
void ps_chat_template_destroy(ps_chat_template *chat);

/* The text of the template named "default", or of the one that a request with tools gets. Empty if
 * there is none. */
const char *ps_chat_template_source(const ps_chat_template *chat);
const char *ps_chat_template_tool_source(const ps_chat_template *chat);
/* The spelling of a special token such as "bos_token", or NULL. */
const char *ps_chat_template_token(const ps_chat_template *chat, const char *name);

/* `variables` is an object: messages, add_generation_prompt, and optionally tools, documents and
 * the template's own switches. Appends to `prompt`, or adds nothing on failure. Variables that
 * the template rejects give PS_ERROR_ARGUMENT. */
ps_status ps_chat_template_render(const ps_chat_template *chat, json_object *variables,
                                  ps_buffer *prompt, ps_error *error);

#endif
