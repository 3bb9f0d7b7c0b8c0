/* The listening socket, and the keys for TLS. */
#ifndef PS_SERVER_HTTP_LISTENER_H
#define PS_SERVER_HTTP_LISTENER_H

#include <event2/http.h>
#include <openssl/ssl.h>

#include "base/settings.h"

/* Gives `http` a socket at the settings' host and port, and logs its address. */
ps_status ps_listener_open(const ps_settings *settings, struct event_base *loop,
                           struct evhttp *http, bool *is_loopback, ps_error *error);
/* NULL when the settings ask for no TLS. The caller frees the context, whatever the result. */
ps_status ps_listener_create_tls(const ps_settings *settings, SSL_CTX **tls, ps_error *error);

static inline struct timeval ps_timeval(double seconds)
{
    const int64_t microseconds = (int64_t)(seconds * 1e6);
    return (struct timeval){microseconds / 1000000, microseconds % 1000000};
}

#endif
