/* Errors in the shape that OpenAI's and llama-server's clients read. */
#ifndef PS_SERVER_OPENAI_ERROR_H
#define PS_SERVER_OPENAI_ERROR_H

#include "server/route.h"

/* A route's `refuse` and `abort`. */
int ps_openai_refuse(ps_exchange *exchange);
void ps_openai_abort(ps_exchange *exchange);

#endif
