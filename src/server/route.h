/* What a protocol supplies for each of its routes. It reads JSON and writes text, and knows no
 * socket and no thread. */
#ifndef PS_SERVER_ROUTE_H
#define PS_SERVER_ROUTE_H

#include "server/runner.h"

/* One HTTP request and its reply. */
typedef struct {
    const ps_service *service;
    ps_runner *runner; /* only for a GET */
    const char *path;  /* decoded, without the prefix and the query */
    const char *query; /* after the "?", or "" */
    json_object *body; /* of a POST: an object; a string in it is valid UTF-8 */
    char id[25];       /* random letters and digits */
    int64_t created;   /* Unix seconds */

    ps_task task;              /* starts as ps_task_default */
    const ps_outcome *outcome; /* once the task is submitted */
    void *state;               /* the route's own: state_size zeroed bytes */
    ps_fault fault;

    ps_buffer out; /* the reply, or the stream's next frames; sent and emptied after each call */
} ps_exchange;

/* A route that runs the model has `end`. Its calls come in this order:
 *
 *     unstreamed:  read, then end or refuse
 *     embedding:   read, {update}, then end or refuse; `out` keeps what the updates wrote
 *     streamed:    read, then refuse, or else begin, {update | keep_alive}, then end or abort */
typedef struct {
    const char *path;           /* a final "*" stands for any rest */
    const char *content_type;   /* of an unstreamed reply; NULL for JSON */
    const char *const *headers; /* further names and values in turn, then NULL; or NULL */
    bool is_post;
    bool is_open; /* needs no key */
    ps_use use;   /* that the model must have, if the route has `end` */
    size_t state_size;

    /* Fills in the task or, without `end`, writes the whole reply. A POST's runs on a helper
     * thread. A failure goes in exchange->fault. */
    ps_status (*read)(ps_exchange *exchange);
    void (*begin)(ps_exchange *exchange); /* may be NULL */
    void (*update)(ps_exchange *exchange, const ps_update *update);
    void (*keep_alive)(ps_exchange *exchange);
    void (*end)(ps_exchange *exchange);

    /* Writes the body that goes with exchange->fault, which may be all that is set. Returns the
     * HTTP status, usually ps_fault_status. With 200 the body is a whole event stream. */
    int (*refuse)(ps_exchange *exchange);
    /* Ends a stream with exchange->fault. */
    void (*abort)(ps_exchange *exchange);
} ps_route_entry;

/* Each ends with an entry that has no path. */
extern const ps_route_entry ps_openai_routes[], ps_responses_routes[], ps_anthropic_routes[],
    ps_llama_routes[], ps_pooling_routes[], ps_page_routes[];

#endif
