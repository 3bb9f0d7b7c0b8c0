#include "server/http/call.h"

#include <event2/buffer.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/system.h"
#include "server/openai_error.h"
#include "server/random_id.h"

#define EVENT_STREAM "text/event-stream"
#define JSON "application/json; charset=utf-8"
#define RETRY_SECONDS "5"

enum {
    STATUS_CLIENT_LEFT = 499, /* only in the log, where nginx has it too */
    MAX_LOGGED_PATH = 200,
    /* A body that takes more memory than this takes too long to free in the event loop. */
    LARGE_BODY_BYTES = 4 << 20,
};

typedef enum {
    STAGE_OWNED,     /* no other thread has a part in it */
    STAGE_PREPARING, /* a helper has the exchange */
    STAGE_QUEUED,    /* the runner has the job */
    STAGE_RUNNING,
} call_stage;

struct ps_call {
    ps_calls *calls;
    LIST_ENTRY(ps_call) link;
    const ps_route_entry *route;
    call_stage stage;
    ps_connection *connection; /* NULL once it is answered, or the client has left */
    atomic_bool is_unwanted;   /* the same, for a helper to see */
    bool is_streaming, is_generating;
    struct event *timer; /* for the queue's limit, then for keep-alive events */
    double arrived_at, sent_at;

    ps_work work;
    ps_arena memory;
    struct evbuffer *body;
    size_t held_bytes; /* of the budget for bodies */
    ps_exchange exchange;
    ps_status prepared;
    ps_job *job;

    /* For the log */
    const char *method;
    char target[MAX_LOGGED_PATH + sizeof "..."];
    int status;
};

static void log_call(const ps_call *call)
{
    /* Probes that come every few seconds would drown the rest. */
    const char *path = call->exchange.path;
    const bool is_probe =
        !strcmp(path, "/health") || !strcmp(path, "/v1/health") || !strcmp(path, "/metrics");
    if (is_probe && (call->status == HTTP_OK || call->status == HTTP_SERVUNAVAIL))
        return;
    char tokens[128] = "";
    const ps_outcome *outcome = call->exchange.outcome;
    if (outcome)
        snprintf(tokens, sizeof tokens, " prompt=%" PRId64 " cached=%" PRId64 " generated=%" PRId64,
                 outcome->n_prompt, outcome->n_cached, outcome->n_generated);
    ps_log(call->calls->settings, "%s %s %d%s %.3fs", call->method, call->target, call->status,
           tokens, ps_system_seconds() - call->arrived_at);
}

static void free_request(void *user)
{
    ps_call *call = user;
    ps_task_free(&call->exchange.task);
    json_object_put(call->exchange.body);
    ps_body_release(&call->calls->bodies, call->held_bytes);
}

static void free_call(void *user)
{
    ps_call *call = user;
    LIST_REMOVE(call, link);
    if (call->body)
        evbuffer_free(call->body);
    ps_buffer_free(&call->exchange.out);
    ps_arena_free(&call->memory);
    free(call);
}

static void retire(ps_call *call)
{
    log_call(call);
    call->calls->n_generating -= call->is_generating;
    if (call->timer)
        event_free(call->timer);
    if (call->held_bytes > LARGE_BODY_BYTES) {
        call->work = (ps_work){.run = free_request, .done = free_call, .user = call};
        ps_helpers_start(call->calls->helpers, &call->work);
    } else {
        free_request(call);
        free_call(call);
    }
}

/* From here on the call only waits for other threads to let go of it. */
static ps_connection *detach(ps_call *call, int status)
{
    ps_connection *connection = call->connection;
    call->connection = NULL;
    call->is_unwanted = true;
    call->status = status;
    if (call->timer)
        event_del(call->timer);
    if (call->stage >= STAGE_QUEUED)
        ps_runner_cancel(call->calls->runner, call->job);
    return connection;
}

static void on_lost(void *user)
{
    detach(user, STATUS_CLIENT_LEFT);
}

static void add_headers(ps_call *call, const char *content_type)
{
    ps_connection_add_header(call->connection, "Content-Type", content_type);
    ps_connection_add_header(call->connection, "X-Content-Type-Options", "nosniff");
    const char *const *header = call->route ? call->route->headers : NULL;
    for (; header && *header; header += 2)
        ps_connection_add_header(call->connection, header[0], header[1]);
}

static void send_refusal(ps_call *call, ps_exchange *exchange)
{
    ps_buffer_free(&exchange->out);
    const bool has_shape = call->route && call->route->refuse;
    const int status = has_shape ? call->route->refuse(exchange) : ps_openai_refuse(exchange);
    add_headers(call, status == HTTP_OK ? EVENT_STREAM : JSON);
    if (ps_fault_status(&exchange->fault) == HTTP_SERVUNAVAIL)
        ps_connection_add_header(call->connection, "Retry-After", RETRY_SECONDS);
    ps_connection_reply(detach(call, status), status, exchange->out.failed ? NULL : &exchange->out);
    ps_buffer_free(&exchange->out);
}

static void send_reply(ps_call *call)
{
    ps_exchange *exchange = &call->exchange;
    if (exchange->out.failed) {
        exchange->fault = (ps_fault){0};
        (void)PS_FAIL_MEMORY(&exchange->fault.error);
        send_refusal(call, exchange);
        return;
    }
    add_headers(call, call->route->content_type ? call->route->content_type : JSON);
    ps_connection_reply(detach(call, HTTP_OK), HTTP_OK, &exchange->out);
}

/* This may lose the connection. */
static void send_frames(ps_call *call)
{
    ps_buffer *out = &call->exchange.out;
    if (!out->size && !out->failed)
        return;
    if (out->failed || !ps_connection_send(call->connection, out))
        ps_connection_close(call->connection);
    ps_buffer_truncate(out, 0);
    call->sent_at = ps_system_seconds();
}

static void end_stream(ps_call *call, int status)
{
    send_frames(call);
    if (call->connection)
        ps_connection_end_stream(detach(call, status));
}

static void fail(ps_call *call, const ps_fault *fault)
{
    if (call->stage == STAGE_PREPARING) {
        send_refusal(call, &(ps_exchange){.path = "", .query = "", .fault = *fault});
        return;
    }
    call->exchange.fault = *fault;
    if (call->is_streaming) {
        call->route->abort(&call->exchange);
        end_stream(call, ps_fault_status(fault));
    } else {
        send_refusal(call, &call->exchange);
    }
}

/* 0 seconds is never. */
static void set_timer(ps_call *call, double seconds)
{
    const struct timeval delay = ps_timeval(seconds);
    if (seconds > 0)
        event_add(call->timer, &delay);
    else
        event_del(call->timer);
}

static void on_timer(evutil_socket_t unused, short what, void *user)
{
    (void)unused, (void)what;
    ps_call *call = user;
    const ps_settings *settings = call->calls->settings;
    if (!call->is_streaming) {
        ps_fault fault = {.status = HTTP_SERVUNAVAIL};
        ps_error_set(&fault.error, PS_ERROR_MEMORY,
                     "the server is busy: the request waited %g seconds (--queue-timeout)",
                     settings->queue_seconds.value);
        fail(call, &fault);
        return;
    }
    /* Frames leave the timer alone, which is cheaper, so it may be early. */
    const double period = settings->keep_alive_seconds.value;
    const double remaining = call->sent_at + period - ps_system_seconds();
    set_timer(call, remaining > 0 ? remaining : period);
    if (remaining <= 0 && call->route->keep_alive) {
        call->route->keep_alive(&call->exchange);
        send_frames(call);
    }
}

static void start_stream(ps_call *call)
{
    call->is_streaming = true;
    add_headers(call, EVENT_STREAM);
    ps_connection_add_header(call->connection, "Cache-Control", "no-cache");
    ps_connection_add_header(call->connection, "X-Accel-Buffering", "no"); /* for nginx */
    ps_connection_start_stream(call->connection);
    call->sent_at = ps_system_seconds();
    set_timer(call, call->calls->settings->keep_alive_seconds.value);
    if (call->route->begin)
        call->route->begin(&call->exchange);
    send_frames(call);
}

static void on_started(void *user)
{
    ps_call *call = user;
    call->stage = STAGE_RUNNING;
    event_del(call->timer);
    if (call->exchange.task.stream)
        start_stream(call);
}

static void on_updated(void *user, const ps_update *update)
{
    ps_call *call = user;
    if (call->is_streaming || call->route->use == PS_USE_EMBED)
        call->route->update(&call->exchange, update);
    if (call->is_streaming)
        send_frames(call);
}

static void on_released(void *user, const ps_fault *fault)
{
    ps_call *call = user;
    call->stage = STAGE_OWNED;
    call->calls->n_jobs--;
    if (call->connection && fault) {
        fail(call, fault);
    } else if (call->connection) {
        call->route->end(&call->exchange);
        if (call->is_streaming)
            end_stream(call, HTTP_OK);
        else
            send_reply(call);
    }
    retire(call);
}

const ps_job_callbacks ps_call_callbacks = {on_started, on_updated, on_released};

static ps_status read_post(ps_call *call)
{
    ps_exchange *exchange = &call->exchange;
    const size_t size = evbuffer_get_length(call->body);
    const char *text = (const char *)evbuffer_pullup(call->body, -1);
    if (size && !text)
        return PS_FAIL_MEMORY(&exchange->fault.error);
    PS_TRY(ps_body_parse(text, size, &call->calls->bodies, &call->held_bytes, &exchange->body,
                         &exchange->fault));
    evbuffer_drain(call->body, size);
    PS_TRY(call->route->read(exchange));
    if (!call->route->end || call->is_unwanted)
        return PS_OK;
    return ps_job_create(exchange->service, &exchange->task, &call->job, &exchange->fault);
}

static void prepare(void *user)
{
    ps_call *call = user;
    if (!call->is_unwanted)
        call->prepared = read_post(call);
}

static void on_prepared(void *user)
{
    ps_call *call = user;
    ps_calls *calls = call->calls;
    call->stage = STAGE_OWNED;
    if (!call->connection) {
        if (call->prepared == PS_OK && call->job)
            ps_job_destroy(call->job);
    } else if (call->prepared != PS_OK) {
        send_refusal(call, &call->exchange);
    } else if (!call->job) {
        send_reply(call);
    } else {
        call->stage = STAGE_QUEUED;
        call->exchange.outcome = ps_job_outcome(call->job);
        calls->n_jobs++;
        event_active(calls->watchdog, 0, 0);
        ps_runner_submit(calls->runner, call->job, call);
        return;
    }
    retire(call);
}

static ps_status admit_post(ps_call *call, ps_fault *fault)
{
    ps_calls *calls = call->calls;
    const ps_settings *settings = calls->settings;
    struct evbuffer *input = evhttp_request_get_input_buffer(call->connection->request);
    const size_t size = evbuffer_get_length(input);
    if (size > (size_t)settings->max_body_mib << 20) {
        fault->status = HTTP_ENTITYTOOLARGE;
        return PS_FAIL(&fault->error, PS_ERROR_ARGUMENT,
                       "the body has %zu bytes, and the limit is %d MiB (--max-body-mib)", size,
                       (int)settings->max_body_mib);
    }
    if (call->route->end)
        PS_TRY(ps_engine_check_use(calls->service->engine, call->route->use, &fault->error));
    const int32_t n_slots = calls->service->engine->limits.max_sequences;
    if (call->route->end && calls->n_generating >= n_slots + settings->max_queue)
        return PS_FAIL(&fault->error, PS_ERROR_MEMORY,
                       "the server is busy: its queue of %d requests is full (--max-queue)",
                       (int)settings->max_queue);
    PS_TRY(ps_body_reserve(&calls->bodies, size, &call->held_bytes, fault));
    call->body = evbuffer_new();
    call->timer = evtimer_new(calls->loop, on_timer, call);
    if (!call->body || !call->timer || evbuffer_add_buffer(call->body, input))
        return PS_FAIL_MEMORY(&fault->error);
    return PS_OK;
}

void ps_call_start(ps_call *call)
{
    ps_calls *calls = call->calls;
    ps_exchange *exchange = &call->exchange;
    if (call->route->is_post) {
        exchange->task = ps_task_default(calls->service);
        call->prepared = admit_post(call, &exchange->fault);
    } else {
        exchange->runner = calls->runner;
        call->prepared = call->route->read(exchange);
    }
    if (!call->route->is_post || call->prepared != PS_OK) {
        on_prepared(call);
        return;
    }
    call->stage = STAGE_PREPARING;
    call->is_generating = call->route->end != NULL;
    calls->n_generating += call->is_generating;
    set_timer(call, calls->settings->queue_seconds.value);
    call->work = (ps_work){.run = prepare, .done = on_prepared, .user = call};
    ps_helpers_start(calls->helpers, &call->work);
}

void ps_call_refuse(ps_call *call, const ps_fault *fault)
{
    fail(call, fault);
    retire(call);
}

void ps_call_reply_empty(ps_call *call, int status)
{
    ps_connection_reply(detach(call, status), status, NULL);
    retire(call);
}

void ps_calls_fail(ps_calls *calls, const ps_fault *fault)
{
    for (ps_call *call = LIST_FIRST(&calls->list); call; call = LIST_NEXT(call, link))
        if (call->connection)
            fail(call, fault);
}

static const char *method_name(enum evhttp_cmd_type method)
{
    static const char *const names[] = {"GET",     "POST",  "HEAD",    "PUT",  "DELETE",
                                        "OPTIONS", "TRACE", "CONNECT", "PATCH"}; /* by bit */
    for (size_t bit = 0; bit < PS_COUNT(names); bit++)
        if (method == 1U << bit)
            return names[bit];
    return "?";
}

/* The path as it was sent, since a query may hold a key. Only visible ASCII gets into the log. */
static void note_target(ps_call *call, const char *path)
{
    snprintf(call->target, sizeof call->target, "%.*s%s", MAX_LOGGED_PATH, path,
             strlen(path) > MAX_LOGGED_PATH ? "..." : "");
    for (char *byte = call->target; *byte; byte++)
        if (*byte <= ' ' || *byte > '~')
            *byte = '?';
}

ps_call *ps_call_create(ps_calls *calls, ps_connection *connection, const ps_route_entry *route,
                        const char *path)
{
    ps_call *call = calloc(1, sizeof *call);
    if (!call)
        return NULL;
    LIST_INSERT_HEAD(&calls->list, call, link);
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(connection->request);
    const char *query = evhttp_uri_get_query(uri) ? evhttp_uri_get_query(uri) : "";
    ps_exchange *exchange = &call->exchange;
    *exchange =
        (ps_exchange){.service = calls->service,
                      .path = ps_arena_copy(&call->memory, path, strlen(path)),
                      .query = ps_arena_copy(&call->memory, query, strlen(query)),
                      .created = time(NULL),
                      .state = ps_arena_alloc(&call->memory, 1, route ? route->state_size + 1 : 1)};
    if (!exchange->path || !exchange->query || !exchange->state) {
        free_call(call);
        return NULL;
    }
    ps_random_id(exchange->id, sizeof exchange->id);
    call->calls = calls;
    call->route = route;
    call->connection = connection;
    call->arrived_at = ps_system_seconds();
    call->method = method_name(evhttp_request_get_command(connection->request));
    note_target(call, evhttp_uri_get_path(uri) ? evhttp_uri_get_path(uri) : "");
    connection->lost = on_lost;
    connection->user = call;
    return call;
}
