/* The handlers of llama-server's own routes. */
#ifndef PS_SERVER_LLAMA_LLAMA_H
#define PS_SERVER_LLAMA_LLAMA_H

#include "server/route.h"

/* completion.c. The state is a ps_reply_extras. */
ps_status ps_llama_completion_read(ps_exchange *exchange);
void ps_llama_completion_update(ps_exchange *exchange, const ps_update *update);
void ps_llama_completion_end(ps_exchange *exchange);

/* text.c */
ps_status ps_llama_tokenize(ps_exchange *exchange);
ps_status ps_llama_detokenize(ps_exchange *exchange);
/* The state is a ps_chat_state. */
ps_status ps_llama_apply_template(ps_exchange *exchange);

/* status.c */
ps_status ps_llama_health(ps_exchange *exchange);
ps_status ps_llama_props(ps_exchange *exchange);
ps_status ps_llama_slots(ps_exchange *exchange);
ps_status ps_llama_metrics(ps_exchange *exchange);

#endif
