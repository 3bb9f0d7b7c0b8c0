#include "format/hub/http.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "format/hub/cache.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_RETRIES = 4, /* in a row, without getting any further */
    FIRST_PAUSE_MS = 250,
    HTTP_PARTIAL = 206,
};

/* SCHEME://HOST:PORT */
typedef struct {
    char text[320];
} url_origin;

struct ps_hub_client {
    CURL *curl;
    ps_buffer endpoint; /* without a trailing slash */
    url_origin origin;
    struct curl_slist *authorization; /* NULL without a token */
};

/* One response's status and headers. */
typedef struct {
    long status;
    char etag[80], length[24], linked_size[24], range[80];
    char error_code[40], error_message[240];
    bool has_body;
    bool is_too_long; /* it goes on past the range, so the connection is dropped there */
} http_reply;

/* One request, across its redirects and retries. */
typedef struct {
    ps_hub_client *client;
    ps_hub_sink *sink; /* NULL for HEAD */
    void *user;
    uint64_t offset; /* of the next byte */
    uint64_t end;    /* of the bytes that are wanted; 0 for all */
    url_origin origin;
    http_reply reply;
    char linked_etag[80]; /* the hub's, kept through its redirect to storage */
    bool may_retry;
    ps_status sink_status;
    ps_error *error;
} http_request;

/* False unless the URL is a valid http or https one. */
static bool find_origin(const char *url, url_origin *origin)
{
    CURLU *parts = curl_url();
    char *scheme = NULL, *host = NULL, *port = NULL;
    const bool valid =
        parts && curl_url_set(parts, CURLUPART_URL, url, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK &&
        (!strcmp(scheme, "https") || !strcmp(scheme, "http")) &&
        snprintf(origin->text, sizeof origin->text, "%s://%s:%s", scheme, host, port) <
            (int)sizeof origin->text;
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    return valid;
}

static ps_status set_token(ps_hub_client *client, const char *token, const char *source,
                           ps_error *error)
{
    static const char space[] = " \t\r\n";
    token += strspn(token, space);
    const size_t size = strcspn(token, space);
    if (token[size + strspn(token + size, space)])
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s holds more than a token", source);
    if (size == 0)
        return PS_OK;
    char *header = ps_format("Authorization: Bearer %.*s", (int)size, token);
    client->authorization = header ? curl_slist_append(NULL, header) : NULL;
    free(header);
    return client->authorization ? PS_OK : PS_FAIL_MEMORY(error);
}

static ps_status load_token(const ps_settings *settings, ps_hub_client *client, ps_error *error)
{
    if (settings->hub_token)
        return set_token(client, settings->hub_token, "HF_TOKEN", error);
    ps_path path;
    PS_TRY(ps_hub_token_path(settings, &path, error));
    if (access(path.text, R_OK) != 0)
        return PS_OK;
    ps_buffer token = {0};
    ps_status status = ps_file_read_string(path.text, &token, error);
    if (status == PS_OK)
        status = set_token(client, token.data, path.text, error);
    ps_buffer_free(&token);
    return status;
}

/* When the line is this header, copies its value. The line ends with a newline. */
static void copy_header(const char *line, size_t size, const char *name, char *value,
                        size_t capacity)
{
    const size_t name_size = strlen(name);
    if (size <= name_size || strncasecmp(line, name, name_size) != 0 || line[name_size] != ':')
        return;
    line += name_size + 1 + strspn(line + name_size + 1, " \t");
    snprintf(value, capacity, "%.*s", (int)strcspn(line, "\r\n"), line);
}

static size_t receive_header(char *line, size_t one, size_t size, void *user)
{
    (void)one;
    http_request *request = user;
    http_reply *reply = &request->reply;
    if (size == 0 || line[size - 1] != '\n')
        return size;
    if (!strncmp(line, "HTTP/", strlen("HTTP/"))) /* a proxy's reply may come first */
        *reply = (http_reply){0};
    curl_easy_getinfo(request->client->curl, CURLINFO_RESPONSE_CODE, &reply->status);
#define COPY_HEADER(name, member) copy_header(line, size, name, reply->member, sizeof reply->member)
    COPY_HEADER("ETag", etag);
    COPY_HEADER("Content-Length", length);
    COPY_HEADER("X-Linked-Size", linked_size);
    COPY_HEADER("Content-Range", range);
    COPY_HEADER("X-Error-Code", error_code);
    COPY_HEADER("X-Error-Message", error_message);
#undef COPY_HEADER
    copy_header(line, size, "X-Linked-Etag", request->linked_etag, sizeof request->linked_etag);
    return size;
}

static ps_status pass_to_sink(http_request *request, const char *bytes, size_t size)
{
    http_reply *reply = &request->reply;
    if (!reply->has_body) {
        char expected[40];
        const int expected_size =
            snprintf(expected, sizeof expected, "bytes %" PRIu64 "-", request->offset);
        if (reply->status != HTTP_PARTIAL)
            request->offset = 0;
        else if (strncmp(reply->range, expected, expected_size) != 0)
            return PS_FAIL(request->error, PS_ERROR_NETWORK, "%s sent \"%s\" when asked for \"%s\"",
                           request->origin.text, reply->range, expected);
        reply->has_body = true;
    }
    if (request->end && size > request->end - request->offset) {
        size = request->end - request->offset;
        reply->is_too_long = true;
    }
    PS_TRY(request->sink(request->user, request->offset, bytes, size, request->error));
    request->offset += size;
    return PS_OK;
}

static size_t receive_body(char *bytes, size_t one, size_t size, void *user)
{
    (void)one;
    http_request *request = user;
    if (request->reply.status / 100 == 2 && size > 0)
        request->sink_status = pass_to_sink(request, bytes, size);
    return request->sink_status == PS_OK && !request->reply.is_too_long ? size : 0;
}

static ps_status set_up_client(const ps_settings *settings, ps_hub_client *client, ps_error *error)
{
    ps_buffer *endpoint = &client->endpoint;
    ps_buffer_append_text(endpoint, settings->hub_endpoint);
    client->curl = curl_easy_init();
    if (!client->curl || endpoint->failed)
        return PS_FAIL_MEMORY(error);
    if (!find_origin(endpoint->data, &client->origin))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "HF_ENDPOINT=\"%s\" is not an http(s) address",
                       endpoint->data);
    while (endpoint->data[endpoint->size - 1] == '/')
        ps_buffer_truncate(endpoint, endpoint->size - 1);

    CURL *curl = client->curl;
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "penstock");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)settings->hub_timeout_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)settings->hub_timeout_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, receive_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive_body);
    return load_token(settings, client, error);
}

ps_status ps_hub_client_create(const ps_settings *settings, ps_hub_client **client, ps_error *error)
{
    *client = NULL;
    if (settings->hub_offline)
        return PS_FAIL(error, PS_ERROR_NETWORK, "HF_HUB_OFFLINE forbids a download");
    ps_hub_client *created = calloc(1, sizeof *created);
    if (!created)
        return PS_FAIL_MEMORY(error);
    const ps_status status = set_up_client(settings, created, error);
    if (status == PS_OK)
        *client = created;
    else
        ps_hub_client_destroy(created);
    return status;
}

void ps_hub_client_destroy(ps_hub_client *client)
{
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->authorization);
    ps_buffer_free(&client->endpoint);
    free(client);
}

static bool is_at_hub(const http_request *request)
{
    return !strcasecmp(request->origin.text, request->client->origin.text);
}

/* One request and its response. Messages leave out the URL, since storage URLs are signed. */
static ps_status exchange(http_request *request, const char *url)
{
    if (!find_origin(url, &request->origin))
        return PS_FAIL(request->error, PS_ERROR_NETWORK, "redirected to no http(s) address");
    CURL *curl = request->client->curl;
    char range[48];
    const int range_size = snprintf(range, sizeof range, "%" PRIu64 "-", request->offset);
    if (request->end)
        snprintf(range + range_size, sizeof range - range_size, "%" PRIu64, request->end - 1);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, request->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RANGE, request->offset || request->end ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER,
                     is_at_hub(request) ? request->client->authorization : NULL);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, request);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, request);
    request->reply = (http_reply){0};
    const CURLcode result = curl_easy_perform(curl);
    PS_TRY(request->sink_status);
    /* A retry after the last byte would ask for an empty range. */
    const bool has_range = request->reply.has_body && request->offset == request->end;
    if (result == CURLE_OK || has_range)
        return PS_OK;
    /* A machine without a network is told so at once. These errors come only from a connection that
     * was open, such as a kept one that the server has closed since. */
    request->may_retry = request->reply.status || result == CURLE_GOT_NOTHING ||
                         result == CURLE_RECV_ERROR || result == CURLE_SEND_ERROR ||
                         result == CURLE_HTTP2 || result == CURLE_HTTP2_STREAM;
    return PS_FAIL(request->error, PS_ERROR_NETWORK, "%s %s: %s",
                   request->may_retry ? "lost the connection to" : "can't reach",
                   request->origin.text, curl_easy_strerror(result));
}

static ps_status explain_refusal(const http_request *request)
{
    const http_reply *reply = &request->reply;
    const char *advice =
        request->client->authorization ? "use a token that has access to it" : "set HF_TOKEN";
    ps_error *error = request->error;
    if (!strcmp(reply->error_code, "GatedRepo"))
        return PS_FAIL(error, PS_ERROR_NETWORK,
                       "the model is gated: accept its terms on its page at %s, and %s",
                       request->client->endpoint.data, advice);
    if (!strcmp(reply->error_code, "RevisionNotFound"))
        return PS_FAIL(error, PS_ERROR_NETWORK, "the hub has no such revision of the model");
    /* Without a token, the hub answers for a missing model as it does for a private one. */
    const bool is_hidden = reply->status == 401 && !request->client->authorization;
    if (!strcmp(reply->error_code, "RepoNotFound") ||
        (is_at_hub(request) && !*reply->error_code && (is_hidden || reply->status == 404)))
        return PS_FAIL(error, PS_ERROR_NETWORK, "not found on the hub (if it is private, %s)",
                       advice);
    const char *reason = reply->status == 401   ? "the token is not valid"
                         : reply->status == 403 ? "access is refused"
                         : reply->status == 429 ? "too many requests"
                                                : "the request failed";
    return PS_FAIL(error, PS_ERROR_NETWORK, "HTTP %ld from %s: %s", reply->status,
                   request->origin.text, *reply->error_message ? reply->error_message : reason);
}

/* Redirects are followed here, not by libcurl, so that the token stays with the hub, and so that a
 * file's facts are the hub's and not those of the storage that it points to. */
static ps_status follow_redirects(http_request *request, const char *url)
{
    const http_reply *reply = &request->reply;
    for (int n_redirects = 0; n_redirects <= MAX_REDIRECTS; n_redirects++) {
        PS_TRY(exchange(request, url));
        char *target = NULL;
        curl_easy_getinfo(request->client->curl, CURLINFO_REDIRECT_URL, &target);
        const bool has_facts = !request->sink && *request->linked_etag && *reply->linked_size;
        if (reply->status / 100 == 2 || (target && has_facts))
            return PS_OK;
        if (!target) {
            request->may_retry = reply->status == 429 || reply->status >= 500;
            return explain_refusal(request);
        }
        url = target; /* libcurl copies it before the next transfer frees it */
    }
    return PS_FAIL(request->error, PS_ERROR_NETWORK, "more than %d redirects", MAX_REDIRECTS);
}

/* Each try starts at the hub, since the storage URL of the last one may have expired. */
static ps_status perform(http_request *request, const char *path)
{
    char *url = ps_format("%s/%s", request->client->endpoint.data, path);
    if (!url)
        return PS_FAIL_MEMORY(request->error);
    uint64_t furthest = request->offset;
    ps_status status;
    for (int n_retries = 0;; n_retries++) {
        request->may_retry = false;
        status = follow_redirects(request, url);
        if (request->offset > furthest) {
            furthest = request->offset;
            n_retries = 0;
        }
        if (status == PS_OK || !request->may_retry || n_retries == MAX_RETRIES)
            break;
        usleep((FIRST_PAUSE_MS << n_retries) * 1000);
    }
    free(url);
    return status;
}

/* Negative unless the text starts with a size. */
static int64_t parse_size(const char *text)
{
    char *end;
    const int64_t size = strtoll(text, &end, 10);
    return end == text ? -1 : size;
}

ps_status ps_hub_head(ps_hub_client *client, const char *path, ps_hub_file_facts *facts,
                      ps_error *error)
{
    http_request request = {.client = client, .error = error};
    PS_TRY(perform(&request, path));
    const http_reply *reply = &request.reply;
    const char *etag = *request.linked_etag ? request.linked_etag : reply->etag;
    etag += strspn(etag, "W/\"");
    snprintf(facts->hash, sizeof facts->hash, "%.*s", (int)strcspn(etag, "\""), etag);
    facts->size_bytes = parse_size(*reply->linked_size ? reply->linked_size : reply->length);
    return PS_OK;
}

ps_status ps_hub_get(ps_hub_client *client, const char *path, uint64_t offset, ps_hub_sink *sink,
                     void *user, ps_error *error)
{
    http_request request = {
        .client = client, .sink = sink, .user = user, .offset = offset, .error = error};
    return perform(&request, path);
}

typedef struct {
    ps_buffer *bytes;
    size_t max_bytes;
} bounded_buffer;

static ps_status append_to_buffer(void *user, uint64_t offset, const char *bytes, size_t size,
                                  ps_error *error)
{
    const bounded_buffer *buffer = user;
    if (offset + size > buffer->max_bytes)
        return PS_FAIL(error, PS_ERROR_NETWORK, "the hub's answer is over %zu MiB",
                       buffer->max_bytes >> 20);
    ps_buffer_truncate(buffer->bytes, offset);
    ps_buffer_append(buffer->bytes, bytes, size);
    return buffer->bytes->failed ? PS_FAIL_MEMORY(error) : PS_OK;
}

ps_status ps_hub_get_text(ps_hub_client *client, const char *path, size_t max_bytes,
                          ps_buffer *text, ps_error *error)
{
    ps_buffer_append(text, "", 0); /* so that an empty file has a text too */
    if (text->failed)
        return PS_FAIL_MEMORY(error);
    return ps_hub_get(client, path, 0, append_to_buffer, &(bounded_buffer){text, max_bytes}, error);
}

ps_status ps_hub_get_start(ps_hub_client *client, const char *path, size_t size, ps_buffer *start,
                           int64_t *file_size, ps_error *error)
{
    bounded_buffer buffer = {start, size};
    http_request request = {client,      append_to_buffer, &buffer, .offset = start->size,
                            .end = size, .error = error};
    PS_TRY(perform(&request, path));
    const http_reply *reply = &request.reply;
    const char *slash = strchr(reply->range, '/');
    *file_size = reply->status != HTTP_PARTIAL ? parse_size(reply->length)
                 : slash                       ? parse_size(slash + 1)
                                               : -1;
    return PS_OK;
}
