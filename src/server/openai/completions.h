/* POST /v1/completions */
#ifndef PS_SERVER_OPENAI_COMPLETIONS_H
#define PS_SERVER_OPENAI_COMPLETIONS_H

#include "server/openai/request.h"

typedef struct {
    ps_reply_extras extras;
    bool echo;
    int64_t *offsets; /* [n_choices]: where each one's next token starts, in characters */
} ps_completions_state;

ps_status ps_openai_completions_read(ps_exchange *exchange);
void ps_openai_completions_update(ps_exchange *exchange, const ps_update *update);
void ps_openai_completions_end(ps_exchange *exchange);

#endif
