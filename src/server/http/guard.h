/* Who may use the server: API keys, and the origins and hosts of web pages. */
#ifndef PS_SERVER_HTTP_GUARD_H
#define PS_SERVER_HTTP_GUARD_H

#include "base/settings.h"

/* The keys' digests, so that a comparison's time tells nothing, not even a length. */
typedef ps_buffer ps_keys;

/* The caller frees the keys, whatever the result. */
ps_status ps_guard_read_keys(const ps_settings *settings, ps_keys *keys, ps_error *error);

/* The texts are the values of request headers, or NULL where one is absent. */
bool ps_guard_allows_key(const ps_keys *keys, const char *authorization, const char *api_key);
bool ps_guard_allows_host(const ps_settings *settings, bool is_loopback, const char *host);
bool ps_guard_allows_origin(const ps_settings *settings, const char *origin, const char *host);
/* Logs each entry of those two lists that no header could equal, such as an address with a path. */
void ps_guard_log_unmatched(const ps_settings *settings);

#endif
