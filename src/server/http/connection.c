#include "server/http/connection.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <event2/http_struct.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>

#include "base/system.h"

enum {
    MAX_HEADER_BYTES = 64 << 10,
    MAX_BACKLOG_BYTES = 16 << 20,
    WRITE_BYTES = 256 << 10, /* in one call */
    EXCESS_IDLE_SECONDS = 5, /* for a connection that is only there to be refused */
};

/* While the server works on a request, its client has no reason to send anything. */
static void set_timeouts(ps_connection *connection)
{
    const double seconds =
        connection->is_excess ? EXCESS_IDLE_SECONDS : connection->all->settings->idle_seconds.value;
    const struct timeval limit = ps_timeval(seconds), *timeout = seconds > 0 ? &limit : NULL;
    bufferevent_set_timeouts(connection->stream, connection->is_busy ? NULL : timeout, timeout);
}

static void set_busy(ps_connection *connection, bool is_busy)
{
    connection->all->n_busy += is_busy - connection->is_busy;
    connection->is_busy = is_busy;
    connection->all->upload_bytes -= connection->upload_bytes;
    connection->upload_bytes = 0;
}

/* evhttp limits each body, but not their sum. It refuses one whose limit drops below its size. */
static void count_upload(struct evbuffer *input, const struct evbuffer_cb_info *change, void *user)
{
    (void)input;
    ps_connection *connection = user;
    ps_connections *all = connection->all;
    connection->upload_bytes += change->n_added;
    all->upload_bytes += change->n_added;
    if (change->n_added && connection->upload_bytes > 2 * (size_t)MAX_HEADER_BYTES &&
        all->upload_bytes > (size_t)all->settings->body_memory_mib << 20)
        evhttp_connection_set_max_body_size(connection->link, 0);
}

/* A body that is too large is still read up to this size, since evhttp's own refusal is HTML. */
static ev_ssize_t readable_body_bytes(const ps_settings *settings)
{
    return 2 * (ev_ssize_t)settings->max_body_mib << 20;
}

static void destroy(ps_connection *connection)
{
    if (connection->chunk)
        evbuffer_free(connection->chunk);
    free(connection);
}

static void on_closed(struct evhttp_connection *link, void *user)
{
    (void)link;
    ps_connection *connection = user;
    if (connection->request && connection->lost)
        connection->lost(connection->user);
    /* When the client leaves, evhttp hands over a request that is still unanswered. */
    if (connection->request && !evhttp_request_get_connection(connection->request))
        evhttp_request_free(connection->request);
    evbuffer_remove_cb(bufferevent_get_input(connection->stream), count_upload, connection);
    set_busy(connection, false);
    connection->all->n_open -= !connection->is_excess;
    connection->all->by_socket[connection->socket] = NULL;
    destroy(connection);
}

/* evhttp 2.1 announces no new connection. But by the time that this runs, and before anything is
 * read, it has made its own object the argument of the stream's callbacks. */
static void adopt(evutil_socket_t unused, short what, void *user)
{
    (void)unused, (void)what;
    ps_connection *connection = user;
    ps_connections *all = connection->all;
    void *link = NULL;
    bufferevent_getcb(connection->stream, NULL, NULL, NULL, &link);
    connection->link = link;
    connection->socket = bufferevent_getfd(connection->stream);
    bufferevent_decref(connection->stream);
    if (!link ||
        !ps_array_reserve(&all->by_socket, &all->by_socket_capacity, (size_t)connection->socket + 1,
                          sizeof(ps_connection *)) ||
        !evbuffer_add_cb(bufferevent_get_input(connection->stream), count_upload, connection)) {
        if (link)
            evhttp_connection_free(link);
        destroy(connection);
        return;
    }
    while (all->n_sockets <= (size_t)connection->socket)
        all->by_socket[all->n_sockets++] = NULL;
    all->by_socket[connection->socket] = connection;
    connection->is_excess = all->n_open >= all->settings->max_connections;
    all->n_open += !connection->is_excess;
    evhttp_connection_set_closecb(link, on_closed, connection);
    set_timeouts(connection);
    bufferevent_set_max_single_write(connection->stream, WRITE_BYTES);
    setsockopt(connection->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

static struct bufferevent *create_tls_stream(struct event_base *loop, SSL_CTX *tls)
{
    SSL *session = SSL_new(tls);
    return session ? bufferevent_openssl_socket_new(loop, -1, session, BUFFEREVENT_SSL_ACCEPTING,
                                                    BEV_OPT_CLOSE_ON_FREE)
                   : NULL;
}

/* Without memory the connection is never adopted, and its first request closes it. */
static struct bufferevent *on_accepted(struct event_base *loop, void *user)
{
    ps_connections *all = user;
    struct bufferevent *stream = all->tls ? create_tls_stream(loop, all->tls)
                                          : bufferevent_socket_new(loop, -1, BEV_OPT_CLOSE_ON_FREE);
    ps_connection *connection = stream ? malloc(sizeof *connection) : NULL;
    if (!connection)
        return stream;
    *connection = (ps_connection){.all = all, .stream = stream, .chunk = evbuffer_new()};
    if (connection->chunk && !event_base_once(loop, -1, EV_TIMEOUT, adopt, connection, NULL))
        bufferevent_incref(stream);
    else
        destroy(connection);
    return stream;
}

static void on_flushed(struct evhttp_request *request, void *user)
{
    (void)request;
    ps_connection *connection = user;
    set_busy(connection, false);
    set_timeouts(connection);
    bufferevent_setwatermark(connection->stream, EV_READ, 0, 0);
}

/* evhttp notices that a client has left only while it reads. Its own reader has to go, though: it
 * ends the process if bytes arrive during a request. They wait in the buffer, up to a limit. */
static void watch_for_leaving(ps_connection *connection)
{
    bufferevent_data_cb on_written;
    bufferevent_event_cb on_event;
    bufferevent_getcb(connection->stream, NULL, &on_written, &on_event, NULL);
    bufferevent_setcb(connection->stream, NULL, on_written, on_event, connection->link);
    bufferevent_setwatermark(connection->stream, EV_READ, 0, MAX_HEADER_BYTES);
    set_timeouts(connection);
    bufferevent_enable(connection->stream, EV_READ);
}

static void on_request(struct evhttp_request *request, void *user)
{
    ps_connections *all = user;
    struct evhttp_connection *link = evhttp_request_get_connection(request);
    const size_t socket = (size_t)bufferevent_getfd(evhttp_connection_get_bufferevent(link));
    ps_connection *connection = socket < all->n_sockets ? all->by_socket[socket] : NULL;
    if (!connection) {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    connection->request = request;
    connection->lost = NULL;
    set_busy(connection, true);
    watch_for_leaving(connection);
    evhttp_connection_set_max_body_size(link, readable_body_bytes(all->settings));
    evhttp_request_set_on_complete_cb(request, on_flushed, connection);
    all->requested(all->user, connection);
}

ps_status ps_connections_open(ps_connections *all, struct event_base *loop, ps_error *error)
{
    PS_TRY(ps_listener_create_tls(all->settings, &all->tls, error));
    all->http = evhttp_new(loop);
    if (!all->http)
        return PS_FAIL_MEMORY(error);
    evhttp_set_allowed_methods(all->http, UINT16_MAX);
    evhttp_set_default_content_type(all->http, NULL);
    evhttp_set_max_headers_size(all->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(all->http, readable_body_bytes(all->settings));
    evhttp_set_bevcb(all->http, on_accepted, all);
    evhttp_set_gencb(all->http, on_request, all);
    return ps_listener_open(all->settings, loop, all->http, &all->is_loopback, error);
}

void ps_connections_close(ps_connections *all)
{
    if (all->http)
        evhttp_free(all->http);
    SSL_CTX_free(all->tls);
    free((void *)all->by_socket);
}

const char *ps_connection_header(const ps_connection *connection, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(connection->request), name);
}

void ps_connection_add_header(ps_connection *connection, const char *name, const char *value)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(connection->request);
    errno = 0; /* a value with a line break in it is only left out */
    connection->lacks_header |= evhttp_add_header(headers, name, value) != 0 && errno == ENOMEM;
}

void ps_connection_reply(ps_connection *connection, int status, const ps_buffer *body)
{
    struct evhttp_request *request = connection->request;
    const size_t size = body ? body->size : 0;
    char length[24];
    snprintf(length, sizeof length, "%zu", size);
    if (status != HTTP_NOCONTENT)
        ps_connection_add_header(connection, "Content-Length", length);
    connection->request = NULL;
    if (connection->lacks_header ||
        (size && evhttp_request_get_command(request) != EVHTTP_REQ_HEAD &&
         evbuffer_add(connection->chunk, body->data, size)))
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
    else
        evhttp_send_reply(request, status, NULL, connection->chunk);
}

void ps_connection_start_stream(ps_connection *connection)
{
    /* An HTTP/1.0 stream has no chunks, and only its closing marks the end. */
    if (connection->request->minor == 0)
        evhttp_remove_header(evhttp_request_get_input_headers(connection->request), "Connection");
    connection->backlog = 0;
    connection->progress_at = ps_system_seconds();
    if (!connection->lacks_header) /* or else its first frames will close it */
        evhttp_send_reply_start(connection->request, HTTP_OK, NULL);
}

bool ps_connection_send(ps_connection *connection, const ps_buffer *frames)
{
    /* The stream's own timeout can't tell, since every chunk restarts it. */
    struct evbuffer *output = bufferevent_get_output(connection->stream);
    const size_t backlog = evbuffer_get_length(output);
    const double now = ps_system_seconds(), limit = connection->all->settings->idle_seconds.value;
    if (backlog < connection->backlog || !connection->backlog)
        connection->progress_at = now;
    if (connection->lacks_header || backlog > MAX_BACKLOG_BYTES ||
        (limit > 0 && now - connection->progress_at > limit) ||
        evbuffer_add(connection->chunk, frames->data, frames->size))
        return false;
    evhttp_send_reply_chunk(connection->request, connection->chunk);
    connection->backlog = evbuffer_get_length(output);
    return true;
}

void ps_connection_end_stream(ps_connection *connection)
{
    struct evhttp_request *request = connection->request;
    connection->request = NULL;
    evhttp_send_reply_end(request);
}

void ps_connection_close(ps_connection *connection)
{
    evhttp_connection_free(connection->link);
}
