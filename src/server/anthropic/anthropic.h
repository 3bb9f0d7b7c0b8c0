/* Anthropic's Messages API. */
#ifndef PS_SERVER_ANTHROPIC_ANTHROPIC_H
#define PS_SERVER_ANTHROPIC_ANTHROPIC_H

#include "server/route.h"

/* Translates the body into the exchange's task. */
ps_status ps_anthropic_read(ps_exchange *exchange);

#endif
