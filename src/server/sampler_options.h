/* The sampler's fields in a request, under OpenAI's, vLLM's and llama-server's names. */
#ifndef PS_SERVER_SAMPLER_OPTIONS_H
#define PS_SERVER_SAMPLER_OPTIONS_H

#include "server/fields.h"

/* Errors are sticky: see server/fields.h. */
void ps_sampler_options_read(const ps_field *body, const ps_service *service, ps_task *task);
/* Writes members that ps_sampler_options_read would read back. */
void ps_sampler_options_write(ps_buffer *out, const ps_sampling *sampling);

#endif
