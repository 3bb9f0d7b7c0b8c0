#include "server/http/listener.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/in.h>
#include <openssl/err.h>
#include <string.h>
#include <sys/resource.h>

#include "base/system.h"

static const double ACCEPT_PAUSE_SECONDS = 0.1, ACCEPT_NOTICE_SECONDS = 60;

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} socket_address;

/* evhttp takes the listener's one user pointer for itself. */
static const ps_settings *accept_log;

static void resume_accepting(evutil_socket_t unused, short what, void *listener)
{
    (void)unused, (void)what;
    evconnlistener_enable(listener);
}

/* Without a free descriptor the socket stays readable, and the loop would spin. */
static void pause_accepting(struct evconnlistener *listener, void *unused)
{
    (void)unused;
    static double next_notice;
    if (ps_system_seconds() >= next_notice) {
        ps_log(accept_log, "new connections have to wait: %s", strerror(errno));
        next_notice = ps_system_seconds() + ACCEPT_NOTICE_SECONDS;
    }
    const struct timeval pause = ps_timeval(ACCEPT_PAUSE_SECONDS);
    if (!event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting,
                         listener, &pause))
        evconnlistener_disable(listener);
}

static void allow_all_descriptors(void)
{
    struct rlimit limit;
    if (!getrlimit(RLIMIT_NOFILE, &limit)) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

/* A name with both kinds of address, as localhost has, means its IPv4 one. */
static ps_status resolve(const char *host, int64_t port, socket_address *address, ps_error *error)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    const int fault = getaddrinfo(host, NULL, &hints, &found);
    if (fault == EAI_MEMORY)
        return PS_FAIL_MEMORY(error);
    if (fault)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "--host %s: %s", host, gai_strerror(fault));
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *item = found->ai_next; item; item = item->ai_next)
        if (item->ai_family == AF_INET && chosen->ai_family != AF_INET)
            chosen = item;
    memcpy(address, chosen->ai_addr, PS_MIN(chosen->ai_addrlen, sizeof *address));
    freeaddrinfo(found);
    address->v4.sin_port = htons((uint16_t)port); /* both kinds have it in one place */
    return PS_OK;
}

ps_status ps_listener_open(const ps_settings *settings, struct event_base *loop,
                           struct evhttp *http, bool *is_loopback, ps_error *error)
{
    char host[NI_MAXHOST];
    const char *typed = settings->host + (*settings->host == '[');
    snprintf(host, sizeof host, "%.*s", (int)strcspn(typed, "]"), typed);
    const char *colon = strchr(host, ':'); /* an IPv6 address has at least two */
    if (strchr(host, '/') || (colon && !strchr(colon + 1, ':')) || strstr(typed, "]:"))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "--host %.200s: give only a name or an address, and the port with --port",
                       settings->host);
    socket_address address = {0};
    socklen_t size = sizeof address;
    PS_TRY(resolve(host, settings->port, &address, error));
    *is_loopback = address.any.sa_family == AF_INET
                       ? ntohl(address.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
                       : IN6_IS_ADDR_LOOPBACK(&address.v6.sin6_addr);

    allow_all_descriptors();
    const unsigned options = LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE;
    struct evconnlistener *listener =
        evconnlistener_new_bind(loop, NULL, NULL, options, SOMAXCONN, &address.any, (int)size);
    if (!listener)
        return PS_FAIL(error, PS_ERROR_FILE, "can't listen on %s, port %d: %s%s", host,
                       (int)settings->port, strerror(errno),
                       errno == EADDRINUSE ? "; choose another with --port" : "");
    if (!evhttp_bind_listener(http, listener)) {
        evconnlistener_free(listener);
        return PS_FAIL_MEMORY(error);
    }
    accept_log = settings;
    evconnlistener_set_error_cb(listener, pause_accepting);

    getsockname(evconnlistener_get_fd(listener), &address.any, &size);
    ps_log(settings, strchr(host, ':') ? "listening on %s://[%s]:%d" : "listening on %s://%s:%d",
           settings->ssl_key_file ? "https" : "http", host, ntohs(address.v4.sin_port));
    return PS_OK;
}

static ps_status fail_tls(const char *flag, const char *path, ps_error *error)
{
    const unsigned long fault = ERR_get_error();
    const char *reason =
        ERR_SYSTEM_ERROR(fault) ? strerror(ERR_GET_REASON(fault)) : ERR_reason_error_string(fault);
    const bool is_unreadable =
        ERR_GET_LIB(fault) == ERR_LIB_PEM || ERR_GET_LIB(fault) == ERR_LIB_OSSL_DECODER;
    return PS_FAIL(error, PS_ERROR_FILE, "can't use %s %s: %s%s", flag, path,
                   reason ? reason : "no reason is known",
                   is_unreadable ? "; it must be PEM, saved as UTF-8 and with no password" : "");
}

ps_status ps_listener_create_tls(const ps_settings *settings, SSL_CTX **tls, ps_error *error)
{
    *tls = NULL;
    if (!settings->ssl_key_file != !settings->ssl_cert_file)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "HTTPS needs both --ssl-key-file and --ssl-cert-file");
    if (!settings->ssl_key_file)
        return PS_OK;
    *tls = SSL_CTX_new(TLS_server_method());
    if (!*tls)
        return PS_FAIL_MEMORY(error);
    SSL_CTX_set_min_proto_version(*tls, TLS1_2_VERSION);
    SSL_CTX_set_options(*tls, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_set_default_passwd_cb_userdata(*tls, ""); /* never ask at the terminal */
    if (SSL_CTX_use_certificate_chain_file(*tls, settings->ssl_cert_file) != 1)
        return fail_tls("--ssl-cert-file", settings->ssl_cert_file, error);
    if (SSL_CTX_use_PrivateKey_file(*tls, settings->ssl_key_file, SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(*tls) != 1)
        return fail_tls("--ssl-key-file", settings->ssl_key_file, error);
    return PS_OK;
}
