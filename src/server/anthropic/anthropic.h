/* Anthropic's Messages API. */
#ifndef PS_SERVER_ANTHROPIC_ANTHROPIC_H
#define PS_SERVER_ANTHROPIC_ANTHROPIC_H

#include "server/route.h"

typedef struct {
    json_object *tool_fields; /* see ps_transcript */

    /* Of a stream */
    bool has_started;
    size_t n_opened; /* blocks; the last of them is still open */
} ps_anthropic_state;

/* Translates the body into the exchange's task. */
ps_status ps_anthropic_read(ps_exchange *exchange);

#endif
