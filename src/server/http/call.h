/* A request from its arrival to its log line: preparing it, queueing it and answering it. */
#ifndef PS_SERVER_HTTP_CALL_H
#define PS_SERVER_HTTP_CALL_H

#include "server/http/body.h"
#include "server/http/connection.h"
#include "server/http/helpers.h"
#include "server/route.h"

typedef struct ps_call ps_call;

/* All calls, and what they share. Only the event loop's thread changes it. */
typedef struct {
    const ps_settings *settings;
    struct event_base *loop;
    ps_helpers *helpers;
    const ps_service *service; /* NULL while the model loads, as is the runner */
    ps_runner *runner;
    struct event *watchdog; /* made active at each submission */
    ps_body_budget bodies;
    LIST_HEAD(, ps_call) list;
    int64_t n_generating; /* calls that are preparing, queued or running */
    int64_t n_jobs;       /* those that the runner has */
} ps_calls;

extern const ps_job_callbacks ps_call_callbacks;

/* A call that will answer the connection's request. Each of the three functions after this one
 * takes it over. `route` may be NULL for a call that isn't started. NULL without memory. */
ps_call *ps_call_create(ps_calls *calls, ps_connection *connection, const ps_route_entry *route,
                        const char *path);
void ps_call_start(ps_call *call);
void ps_call_refuse(ps_call *call, const ps_fault *fault);
/* Replies with headers alone. */
void ps_call_reply_empty(ps_call *call, int status);

/* Answers every call that is still open with the fault, and cancels its work. */
void ps_calls_fail(ps_calls *calls, const ps_fault *fault);

#endif
