/* The server's life: loading, serving, and ending after a signal or a failure. */
#include "server/server.h"

#include <event2/thread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/system.h"
#include "engine/ranks/world.h"
#include "server/http/dispatch.h"
#include "server/http/reserve.h"

/* After the last requests have been failed, their clients get this long to take the news. */
static const double FLUSH_SECONDS = 2;
static const double ENDING_CHECK_SECONDS = 0.01;

typedef enum { PHASE_SERVING, PHASE_DRAINING, PHASE_FLUSHING } server_phase;
/* Those from EVENT_UPDATES on are always pending. */
enum {
    EVENT_WATCHDOG,
    EVENT_ENDING,
    EVENT_SIGHUP,
    EVENT_UPDATES,
    EVENT_SIGTERM,
    EVENT_SIGINT,
    N_EVENTS
};

/* Only the event loop's thread uses it, but for what `load` fills in. */
typedef struct {
    ps_calls calls;
    ps_connections connections;
    ps_keys keys;
    struct event *events[N_EVENTS];
    ps_wakeup updates; /* which the engine's thread wakes */

    ps_engine_loader *loader;
    ps_work loading;
    bool is_loading;
    ps_service *service;
    ps_error load_error;

    server_phase phase;
    double deadline;  /* of a phase after PHASE_SERVING */
    ps_error failure; /* its code is PS_OK until the server fails */
} http_server;

static void on_requested(void *user, ps_connection *connection)
{
    http_server *server = user;
    const char *unavailable = server->phase != PHASE_SERVING ? "the server is shutting down"
                              : server->is_loading           ? "the model is loading"
                                                             : NULL;
    ps_dispatch_call(&server->calls, &server->keys, unavailable, connection);
}

static void enter_phase(http_server *server, server_phase phase, double seconds)
{
    server->phase = phase;
    server->deadline = ps_system_seconds() + seconds;
    const struct timeval period = ps_timeval(ENDING_CHECK_SECONDS);
    event_add(server->events[EVENT_ENDING], &period);
}

static void fail_server(http_server *server, const ps_error *error)
{
    if (server->failure.code != PS_OK)
        return;
    server->failure = *error;
    ps_calls_fail(&server->calls, &(ps_fault){.error = *error, .status = HTTP_INTERNAL});
    enter_phase(server, PHASE_FLUSHING, FLUSH_SECONDS);
}

static void check_ending(evutil_socket_t unused, short what, void *user)
{
    (void)unused, (void)what;
    http_server *server = user;
    const bool is_late = ps_system_seconds() > server->deadline;
    const bool has_work = server->failure.code == PS_OK && !LIST_EMPTY(&server->calls.list);
    if ((!has_work && !server->connections.n_busy) ||
        (is_late && server->phase == PHASE_FLUSHING)) {
        event_base_loopexit(server->calls.loop, NULL);
    } else if (is_late) {
        ps_fault fault = {.status = HTTP_SERVUNAVAIL};
        ps_error_set(&fault.error, PS_ERROR_MEMORY,
                     "the server shut down before the request had finished (--drain-timeout)");
        ps_calls_fail(&server->calls, &fault);
        enter_phase(server, PHASE_FLUSHING, FLUSH_SECONDS);
    }
}

static void on_signal(evutil_socket_t number, short what, void *user)
{
    (void)what;
    http_server *server = user;
    const ps_settings *settings = server->calls.settings;
    if (server->phase != PHASE_SERVING && number == SIGHUP)
        return; /* a terminal that closes may send it twice */
    if (server->phase != PHASE_SERVING)
        _exit(128 + number); /* as a shell reports a death by this signal */
    ps_log(settings, "shutting down: %d requests have %g seconds to finish",
           (int)server->calls.n_generating, settings->drain_seconds.value);
    enter_phase(server, PHASE_DRAINING, settings->drain_seconds.value);
}

/* Looks again when the step under way would reach the limit, for as long as there are jobs. */
static void check_step(evutil_socket_t unused, short what, void *user)
{
    (void)unused, (void)what;
    http_server *server = user;
    const double limit = server->calls.settings->step_seconds.value;
    const double seconds = ps_runner_step_seconds(server->calls.runner);
    if (limit > 0 && seconds >= limit) {
        ps_error error;
        ps_error_set(&error, PS_ERROR_DEVICE,
                     "a step has stalled: it took more than %g seconds (--step-timeout)", limit);
        fail_server(server, &error);
    } else if (limit > 0 && (server->calls.n_jobs || seconds > 0)) {
        const struct timeval delay = ps_timeval(limit - seconds);
        event_add(server->events[EVENT_WATCHDOG], &delay);
    }
}

static void poll_runner(evutil_socket_t unused, short what, void *user)
{
    (void)unused, (void)what;
    http_server *server = user;
    ps_system_clear_wakeup(&server->updates);
    ps_error error;
    if (server->calls.runner && ps_runner_poll(server->calls.runner, &error) != PS_OK)
        fail_server(server, &error);
    ps_world *world = server->calls.settings->world;
    if (world && ps_world_check(world, &error) != PS_OK)
        fail_server(server, &error);
}

/* event_active would wake the loop while holding its lock. With every core busy the loop takes the
 * waker's core and then blocks on that lock, which costs two more switches for each token. */
static void wake(void *updates)
{
    ps_system_wake(updates);
}

/* So that even an idle server ends with a lost rank. */
static void wake_for_rank(void *updates, const ps_error *error)
{
    (void)error;
    wake(updates);
}

static void load(void *user)
{
    http_server *server = user;
    const ps_settings *settings = server->calls.settings;
    ps_engine *engine = NULL;
    ps_error *error = &server->load_error;
    ps_status status = server->loader(settings, &engine, error);
    if (status == PS_OK)
        status = ps_service_create(settings, engine, &server->service, error);
    error->code = status;
}

static void on_loaded(void *user)
{
    http_server *server = user;
    ps_calls *calls = &server->calls;
    server->is_loading = false;
    if (server->load_error.code != PS_OK ||
        ps_runner_create(server->service, &ps_call_callbacks, wake, &server->updates,
                         &calls->runner, &server->load_error) != PS_OK) {
        fail_server(server, &server->load_error);
        return;
    }
    calls->service = server->service;
    const ps_limits *limits = &server->service->engine->limits;
    ps_log(calls->settings, "serving %s: %d requests at once, context %d, cache of %lld tokens",
           server->service->model_name, limits->max_sequences, limits->max_positions,
           (long long)limits->n_pages * PS_PAGE_TOKENS);
}

static ps_status create_events(http_server *server, ps_error *error)
{
    struct event_base *loop = server->calls.loop =
        evthread_use_pthreads() ? NULL : event_base_new();
    if (!loop || !ps_system_open_wakeup(&server->updates))
        return PS_FAIL(error, PS_ERROR_MEMORY, "can't start the event loop");
    struct event **events = server->events;
    events[EVENT_UPDATES] =
        event_new(loop, server->updates.readable, EV_READ | EV_PERSIST, poll_runner, server);
    events[EVENT_WATCHDOG] = server->calls.watchdog = event_new(loop, -1, 0, check_step, server);
    events[EVENT_ENDING] = event_new(loop, -1, EV_PERSIST, check_ending, server);
    events[EVENT_SIGHUP] = evsignal_new(loop, SIGHUP, on_signal, server);
    events[EVENT_SIGTERM] = evsignal_new(loop, SIGTERM, on_signal, server);
    events[EVENT_SIGINT] = evsignal_new(loop, SIGINT, on_signal, server);
    for (int i = 0; i < N_EVENTS; i++)
        if (!events[i] || (i >= EVENT_UPDATES && event_add(events[i], NULL)))
            return PS_FAIL_MEMORY(error);
    struct sigaction hangup; /* under nohup it stays ignored */
    sigaction(SIGHUP, NULL, &hangup);
    if (hangup.sa_handler != SIG_IGN && event_add(events[EVENT_SIGHUP], NULL))
        return PS_FAIL_MEMORY(error);
    signal(SIGPIPE, SIG_IGN);
    return PS_OK;
}

static ps_status serve(http_server *server, ps_error *error)
{
    ps_calls *calls = &server->calls;
    PS_TRY(ps_guard_read_keys(calls->settings, &server->keys, error));
    PS_TRY(create_events(server, error));
    if (calls->settings->world)
        ps_world_set_alarm(calls->settings->world, wake_for_rank, &server->updates);
    PS_TRY(ps_helpers_create(calls->loop, &calls->helpers, error));
    PS_TRY(ps_connections_open(&server->connections, calls->loop, error));
    if (!server->connections.is_loopback && !server->keys.size)
        ps_log(calls->settings, "anyone who reaches this port can use the server; see --api-key");
    ps_guard_log_unmatched(calls->settings);
    server->is_loading = true;
    server->loading = (ps_work){.run = load, .done = on_loaded, .user = server};
    ps_helpers_start(calls->helpers, &server->loading);
    if (event_base_dispatch(calls->loop) < 0)
        return PS_FAIL(error, PS_ERROR_MEMORY, "the event loop failed");
    *error = server->failure;
    return error->code;
}

static void destroy(http_server *server)
{
    ps_connections_close(&server->connections);
    if (server->calls.runner)
        ps_runner_destroy(server->calls.runner);
    if (server->service)
        ps_service_destroy(server->service);
    ps_helpers_destroy(server->calls.helpers);
    for (int i = 0; i < N_EVENTS; i++)
        if (server->events[i])
            event_free(server->events[i]);
    if (server->calls.loop)
        event_base_free(server->calls.loop);
    ps_system_close_wakeup(&server->updates);
    ps_buffer_free(&server->keys);
}

ps_status ps_server_run(const ps_settings *settings, ps_engine_loader *loader, ps_error *error)
{
    ps_settings serving = *settings;
    serving.is_serving = true;
    settings = &serving;
    http_server server = {
        .calls = {.settings = settings,
                  .bodies = {.limit_bytes = (size_t)settings->body_memory_mib << 20}},
        .connections = {.settings = settings, .requested = on_requested, .user = &server},
        .updates = {-1, -1},
        .loader = loader};
    ps_reserve_lend_to_libevent();
    const ps_status status = serve(&server, error);
    if (settings->world)
        ps_world_set_alarm(settings->world, NULL, NULL);
    /* Another thread is busy or stuck, or the device has failed and may hang when it is closed. */
    if (server.is_loading || !LIST_EMPTY(&server.calls.list) ||
        (status != PS_OK && server.calls.runner)) {
        if (status != PS_OK)
            ps_log(settings, "penstock: %s", error->message);
        _exit(status == PS_OK ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    destroy(&server);
    return status;
}
