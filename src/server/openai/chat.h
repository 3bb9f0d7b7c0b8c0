/* POST /v1/chat/completions */
#ifndef PS_SERVER_OPENAI_CHAT_H
#define PS_SERVER_OPENAI_CHAT_H

#include "server/openai/request.h"

typedef struct {
    ps_reply_extras extras;
    bool hides_reasoning;
} ps_chat_state;

ps_status ps_openai_chat_read(ps_exchange *exchange);
void ps_openai_chat_update(ps_exchange *exchange, const ps_update *update);
void ps_openai_chat_end(ps_exchange *exchange);

#endif
