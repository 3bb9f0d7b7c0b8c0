/* Clients' connections: their limits, noticing that one has gone, and sending. evhttp reads the
 * requests. Only the event loop's thread uses these. */
#ifndef PS_SERVER_HTTP_CONNECTION_H
#define PS_SERVER_HTTP_CONNECTION_H

#include "server/http/listener.h"

typedef struct ps_connection ps_connection;

/* Starts as {0}, with the members up to `user` set. */
typedef struct {
    const ps_settings *settings;
    /* A whole request has arrived. It must lead to ps_connection_reply, _end_stream or _close. */
    void (*requested)(void *user, ps_connection *connection);
    void *user;

    struct evhttp *http;
    SSL_CTX *tls;
    bool is_loopback;
    ps_connection **by_socket;
    size_t n_sockets, by_socket_capacity;
    int64_t n_open;
    int64_t n_busy;      /* from a request's arrival until the last byte of its reply has left */
    size_t upload_bytes; /* of requests that are still arriving */
} ps_connections;

struct ps_connection {
    struct evhttp_request *request; /* until it is answered */
    /* Until then, this is called if the connection closes. It is then no longer valid. */
    void (*lost)(void *user);
    void *user;
    bool is_excess; /* it opened beyond --max-connections */

    ps_connections *all;
    struct evhttp_connection *link;
    struct bufferevent *stream;
    struct evbuffer *chunk;
    evutil_socket_t socket;
    bool is_busy;
    bool lacks_header; /* for want of memory, so the reply must not go out */
    size_t upload_bytes;
    size_t backlog;     /* bytes that were unsent after the last chunk */
    double progress_at; /* when the client was last seen to take some */
};

ps_status ps_connections_open(ps_connections *all, struct event_base *loop, ps_error *error);
void ps_connections_close(ps_connections *all);

/* A header of the request, or NULL. */
const char *ps_connection_header(const ps_connection *connection, const char *name);
void ps_connection_add_header(ps_connection *connection, const char *name, const char *value);
/* `body` may be NULL. */
void ps_connection_reply(ps_connection *connection, int status, const ps_buffer *body);
void ps_connection_start_stream(ps_connection *connection);
/* False when the client has stopped reading, or without memory. The caller then closes it. */
bool ps_connection_send(ps_connection *connection, const ps_buffer *frames);
void ps_connection_end_stream(ps_connection *connection);
/* Calls `lost`. */
void ps_connection_close(ps_connection *connection);

#endif
