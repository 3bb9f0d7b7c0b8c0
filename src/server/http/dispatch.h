/* Finds a request's route, and decides whether it may go there. */
#ifndef PS_SERVER_HTTP_DISPATCH_H
#define PS_SERVER_HTTP_DISPATCH_H

#include "server/http/call.h"
#include "server/http/guard.h"

/* `unavailable` is NULL, or the reason why every request gets 503 just now. */
void ps_dispatch_call(ps_calls *calls, const ps_keys *keys, const char *unavailable,
                      ps_connection *connection);

#endif
