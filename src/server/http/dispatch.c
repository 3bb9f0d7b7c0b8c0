#include "server/http/dispatch.h"

#include <string.h>

#include "server/http/reserve.h"

enum { STATUS_REDIRECT = 307, STATUS_UNAUTHORIZED = 401, STATUS_FORBIDDEN = 403 };

#define REFUSE(fault, code, ...)                                                                   \
    ((fault)->status = (code), PS_FAIL(&(fault)->error, PS_ERROR_ARGUMENT, __VA_ARGS__))

/* What follows the prefix, whose own slashes at either end don't count. NULL outside it. */
static const char *without_prefix(const char *path, const char *prefix)
{
    prefix = prefix ? prefix + strspn(prefix, "/") : "";
    size_t size = strlen(prefix);
    while (size && prefix[size - 1] == '/')
        size--;
    if (*path != '/' || strncmp(path + 1, prefix, size) != 0)
        return NULL;
    const char *rest = size ? path + 1 + size : path;
    return *rest == '/' || !*rest ? rest : NULL;
}

static bool matches(const char *pattern, const char *path)
{
    const size_t size = strcspn(pattern, "*");
    return pattern[size] ? !strncmp(pattern, path, size) : !strcmp(pattern, path);
}

/* The route for this path and method, or else one for the path, or NULL. */
static const ps_route_entry *find_route(const ps_settings *settings, const char *path, bool is_post)
{
    const ps_route_entry *const tables[] = {
        ps_openai_routes, ps_responses_routes, ps_anthropic_routes,
        ps_llama_routes,  ps_pooling_routes,   settings->no_webui ? NULL : ps_page_routes};
    const ps_route_entry *found = NULL;
    for (size_t i = 0; i < PS_COUNT(tables); i++)
        for (const ps_route_entry *route = tables[i]; route && route->path; route++)
            if (matches(route->path, path) &&
                (!found || (found->is_post != is_post && route->is_post == is_post)))
                found = route;
    return found;
}

static bool needs_model(const ps_route_entry *route)
{
    for (const ps_route_entry *page = ps_page_routes; page->path; page++)
        if (route == page)
            return false;
    return true;
}

/* A browser sends some requests of other origins without asking first, so that leaving out the
 * CORS headers wouldn't be enough. */
static ps_status check_sender(ps_connection *connection, ps_fault *fault)
{
    const ps_settings *settings = connection->all->settings;
    const char *host = ps_connection_header(connection, "Host");
    const char *origin = ps_connection_header(connection, "Origin");
    if (!ps_guard_allows_host(settings, connection->all->is_loopback, host))
        return REFUSE(fault, STATUS_FORBIDDEN, "the host %.200s is not among --allowed-hosts",
                      host);
    if (!ps_guard_allows_origin(settings, origin, host))
        return REFUSE(fault, STATUS_FORBIDDEN, "the origin %.200s is not among --allowed-origins",
                      origin);
    if (settings->allowed_origins)
        ps_connection_add_header(connection, "Vary", "Origin");
    if (settings->allowed_origins && origin) {
        ps_connection_add_header(connection, "Access-Control-Allow-Origin", origin);
        ps_connection_add_header(connection, "Access-Control-Expose-Headers", "Retry-After");
    }
    return PS_OK;
}

static void answer_preflight(ps_call *call, ps_connection *connection)
{
    const char *headers = ps_connection_header(connection, "Access-Control-Request-Headers");
    if (headers)
        ps_connection_add_header(connection, "Access-Control-Allow-Headers", headers);
    ps_connection_add_header(connection, "Access-Control-Allow-Methods", "GET, HEAD, POST");
    ps_connection_add_header(connection, "Access-Control-Max-Age", "600");
    ps_call_reply_empty(call, HTTP_NOCONTENT);
}

/* The chat page's addresses are relative, and work only from the prefix with a slash. */
static void redirect_to_folder(ps_call *call, ps_connection *connection, const char *path)
{
    char *folder = ps_format(".%s/", strrchr(path, '/'));
    if (folder)
        ps_connection_add_header(connection, "Location", folder);
    free(folder);
    ps_call_reply_empty(call, STATUS_REDIRECT);
}

static ps_status check_available(ps_connection *connection, const char *unavailable,
                                 ps_fault *fault)
{
    if (connection->is_excess)
        unavailable = "the server has as many connections as it allows (--max-connections)";
    if (!unavailable)
        return PS_OK;
    ps_connection_add_header(connection, "Connection", "close");
    fault->status = HTTP_SERVUNAVAIL;
    return PS_FAIL(&fault->error, PS_ERROR_MEMORY, "%s", unavailable);
}

static ps_status check_route(ps_connection *connection, const ps_keys *keys,
                             const ps_route_entry *route, const char *path, ps_fault *fault)
{
    if (!route)
        return REFUSE(fault, HTTP_NOTFOUND, "there is no route %.200s", path);
    const unsigned methods = route->is_post ? EVHTTP_REQ_POST : EVHTTP_REQ_GET | EVHTTP_REQ_HEAD;
    if (!(evhttp_request_get_command(connection->request) & methods)) {
        ps_connection_add_header(connection, "Allow", route->is_post ? "POST" : "GET, HEAD");
        return REFUSE(fault, HTTP_BADMETHOD, "%.200s takes only %s", path,
                      route->is_post ? "POST" : "GET");
    }
    if (!route->is_open &&
        !ps_guard_allows_key(keys, ps_connection_header(connection, "Authorization"),
                             ps_connection_header(connection, "X-Api-Key"))) {
        ps_connection_add_header(connection, "WWW-Authenticate", "Bearer");
        return REFUSE(fault, STATUS_UNAUTHORIZED, "the API key is missing or wrong");
    }
    return PS_OK;
}

static void dispatch_path(ps_calls *calls, const ps_keys *keys, const char *unavailable,
                          ps_connection *connection, const char *whole_path)
{
    const enum evhttp_cmd_type method = evhttp_request_get_command(connection->request);
    const char *path = without_prefix(whole_path, calls->settings->api_prefix);
    const ps_route_entry *route =
        path ? find_route(calls->settings, path, method == EVHTTP_REQ_POST) : NULL;
    ps_call *call = ps_call_create(calls, connection, route, path ? path : "");
    if (!call) {
        ps_connection_reply(connection, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    ps_fault fault = {0};
    unavailable = needs_model(route) ? unavailable : NULL;
    const bool is_allowed = check_sender(connection, &fault) == PS_OK;
    if (is_allowed && method == EVHTTP_REQ_OPTIONS)
        answer_preflight(call, connection);
    else if (is_allowed && path && !*path)
        redirect_to_folder(call, connection, whole_path);
    else if (is_allowed && check_available(connection, unavailable, &fault) == PS_OK &&
             check_route(connection, keys, route, whole_path, &fault) == PS_OK)
        ps_call_start(call);
    else
        ps_call_refuse(call, &fault);
}

void ps_dispatch_call(ps_calls *calls, const ps_keys *keys, const char *unavailable,
                      ps_connection *connection)
{
    const char *sent = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(connection->request));
    sent = sent ? sent : "";
    size_t size = 0;
    char *decoded = evhttp_uridecode(sent, 0, &size);
    /* With a zero byte in it, the decoded path would be cut. */
    dispatch_path(calls, keys, unavailable, connection,
                  decoded && strlen(decoded) == size ? decoded : sent);
    ps_reserve_free(decoded);
}
