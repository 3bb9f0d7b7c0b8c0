/* Starting the server and sending it a request, from a client thread that allocates nothing. */
#include <arpa/inet.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "scenario.h"
#include "server/server.h"

/* ---- libevent ---- */

/* When its allocations fail it gets the server's reserve. As if that were used up too, the calls
 * that can report a lack of memory also fail as a whole. CMakeLists.txt lists them. */
#define MAY_FAIL(result, name, failure, parameters, ...)                                           \
    __typeof__(name) __real_##name, __wrap_##name;                                                 \
    result __wrap_##name parameters                                                                \
    {                                                                                              \
        return allocator_fails() ? (failure) : __real_##name(__VA_ARGS__);                         \
    }

MAY_FAIL(struct bufferevent *, bufferevent_socket_new, NULL, (struct event_base * a, int b, int c),
         a, b, c)
MAY_FAIL(int, evbuffer_add, -1, (struct evbuffer * a, const void *b, size_t c), a, b, c)
MAY_FAIL(struct evbuffer_cb_entry *, evbuffer_add_cb, NULL,
         (struct evbuffer * a, evbuffer_cb_func b, void *c), a, b, c)
MAY_FAIL(struct evbuffer *, evbuffer_new, NULL, (void), )
MAY_FAIL(unsigned char *, evbuffer_pullup, NULL, (struct evbuffer * a, ev_ssize_t b), a, b)
MAY_FAIL(struct event_base *, event_base_new, NULL, (void), )
MAY_FAIL(int, event_base_once, -1,
         (struct event_base * a, int b, short c, event_callback_fn d, void *e,
          const struct timeval *f),
         a, b, c, d, e, f)
MAY_FAIL(struct event *, event_new, NULL,
         (struct event_base * a, int b, short c, event_callback_fn d, void *e), a, b, c, d, e)
MAY_FAIL(int, evhttp_add_header, -1, (struct evkeyvalq * a, const char *b, const char *c), a, b, c)
MAY_FAIL(struct evhttp_bound_socket *, evhttp_bind_listener, NULL,
         (struct evhttp * a, struct evconnlistener *b), a, b)
MAY_FAIL(struct evhttp *, evhttp_new, NULL, (struct event_base * a), a)
MAY_FAIL(char *, evhttp_uridecode, NULL, (const char *a, int b, size_t *c), a, b, c)

__typeof__(event_add) __real_event_add, __wrap_event_add;

/* A server that is to end looks every 10 ms whether it may, and each run would wait for that. */
int __wrap_event_add(struct event *event, const struct timeval *delay)
{
    const bool is_brief = delay && delay->tv_sec == 0 && delay->tv_usec <= 10000;
    return __real_event_add(event, is_brief ? &(struct timeval){.tv_usec = 100} : delay);
}

/* ---- The client ---- */

static struct {
    scenario *scenario;
    bool has_engine; /* from the start, so that it is the request that is to fail */
    uint16_t port;
    pthread_t client;
    bool has_client;
} run;

/* The answer is all that comes before the server closes the connection. */
static void exchange(answer *out)
{
    const char *request = run.scenario->http;
    const struct sockaddr_in address = {AF_INET, htons(run.port), {htonl(INADDR_LOOPBACK)}, {0}};
    const int link = socket(AF_INET, SOCK_STREAM, 0);
    if (link < 0 || connect(link, (const struct sockaddr *)&address, sizeof address) != 0)
        abort();
    ssize_t size = send(link, request, strlen(request), MSG_NOSIGNAL);
    while (size > 0) {
        size = read(link, out->text + out->size, sizeof out->text - out->size);
        out->size += size > 0 ? size : 0;
    }
    close(link);
}

static void *act_as_client(void *unused)
{
    allocator_set_judge(run.has_engine ? run.scenario->judge : NULL);
    exchange(run.scenario->first);
    allocator_set_judge(NULL);
    if (run.has_engine)
        exchange(run.scenario->second);
    kill(getpid(), SIGTERM);
    return unused;
}

static void on_log(void *unused, const char *line)
{
    (void)unused;
    if (strstr(line, "listening on ") == line)
        run.port = (uint16_t)strtol(strrchr(line, ':') + 1, NULL, 10);
    if (strstr(line, "serving ") == line) {
        allocator_set_judge(NULL);
        run.has_client = pthread_create(&run.client, NULL, act_as_client, NULL) == 0;
    }
}

static ps_status take_engine(const ps_settings *settings, ps_engine **engine, ps_error *error)
{
    *engine = run.scenario->engine;
    return *engine ? PS_OK : ps_engine_create(settings, engine, error);
}

void scenario_use_server(scenario *self)
{
    run.scenario = self;
    run.has_engine = self->engine != NULL;
    run.has_client = false;
    ps_settings *settings;
    ps_error error;
    ps_status status = scenario_create_settings(self, &settings, &error);
    if (status == PS_OK) {
        ps_settings_set_log(settings, on_log, NULL);
        allocator_set_judge(run.has_engine ? NULL : self->judge);
        status = ps_server_run(settings, take_engine, &error);
        allocator_set_judge(NULL);
    }
    if (run.has_client)
        pthread_join(run.client, NULL);
    if (status != PS_OK)
        answer_error(self->first, &error);
    ps_settings_destroy(settings);
}
