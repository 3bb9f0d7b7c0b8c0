/* Threads for the work that would hold up the event loop. */
#ifndef PS_SERVER_HTTP_HELPERS_H
#define PS_SERVER_HTTP_HELPERS_H

#include <event2/event.h>
#include <sys/queue.h>

#include "base/error.h"

typedef struct ps_work {
    void (*run)(void *user);  /* on a helper thread, with a stack that suits a chat template */
    void (*done)(void *user); /* afterwards, in the event loop; it may free the work */
    void *user;
    STAILQ_ENTRY(ps_work) link;
} ps_work;

typedef struct ps_helpers ps_helpers;

ps_status ps_helpers_create(struct event_base *loop, ps_helpers **helpers, ps_error *error);
/* Once all work is done. */
void ps_helpers_destroy(ps_helpers *helpers);
/* Borrows the work until its `done`. */
void ps_helpers_start(ps_helpers *helpers, ps_work *work);

#endif
