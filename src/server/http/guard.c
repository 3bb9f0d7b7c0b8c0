#include "server/http/guard.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"

#define SPACES " \t\r"
/* Names that no public DNS server answers for. */
#define LOCAL_NAMES "localhost, host.docker.internal, host.containers.internal"

typedef struct {
    const char *text;
    size_t size;
} item;

/* Takes the next item that isn't blank from a list, without the spaces around it. */
static bool next_item(const char **list, const char *separator, item *found)
{
    while (*list && **list) {
        *list += strspn(*list, SPACES);
        *found = (item){*list, strcspn(*list, separator)};
        *list += found->size + (found->text[found->size] != '\0');
        while (found->size && strchr(SPACES, found->text[found->size - 1]))
            found->size--;
        if (found->size)
            return true;
    }
    return false;
}

static ps_status add_keys(const char *list, const char *separator, const char *source,
                          ps_keys *keys, ps_error *error)
{
    const size_t size_before = keys->size;
    unsigned char digest[SHA256_DIGEST_LENGTH];
    for (item key; next_item(&list, separator, &key);) {
        if (*separator == '\n' && *key.text == '#')
            continue;
        if (!SHA256((const unsigned char *)key.text, key.size, digest))
            return PS_FAIL_MEMORY(error);
        ps_buffer_append(keys, digest, sizeof digest);
    }
    if (keys->failed)
        return PS_FAIL_MEMORY(error);
    if (keys->size == size_before)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s holds no key", source);
    return PS_OK;
}

ps_status ps_guard_read_keys(const ps_settings *settings, ps_keys *keys, ps_error *error)
{
    for (const ps_text_list *list = settings->api_keys; list; list = list->earlier)
        PS_TRY(add_keys(list->text, ",", "--api-key", keys, error));
    if (!settings->api_key_file)
        return PS_OK;
    ps_buffer lines = {0};
    ps_status status = ps_file_read_string(settings->api_key_file, &lines, error);
    if (status == PS_OK)
        status = add_keys(lines.data, "\n", settings->api_key_file, keys, error);
    ps_buffer_free(&lines);
    return status;
}

static bool is_key(const ps_keys *keys, const char *text)
{
    unsigned char digest[SHA256_DIGEST_LENGTH];
    if (!text || !SHA256((const unsigned char *)text, strlen(text), digest))
        return false;
    bool matches = false;
    for (size_t offset = 0; offset < keys->size; offset += sizeof digest)
        matches |= !CRYPTO_memcmp(keys->data + offset, digest, sizeof digest);
    return matches;
}

bool ps_guard_allows_key(const ps_keys *keys, const char *authorization, const char *api_key)
{
    const size_t scheme_size = strlen("Bearer ");
    const char *bearer = NULL;
    if (authorization && !strncasecmp(authorization, "Bearer ", scheme_size))
        bearer = authorization + scheme_size + strspn(authorization + scheme_size, SPACES);
    return !keys->size || is_key(keys, bearer) || is_key(keys, api_key);
}

/* In any case. An entry may be "*", or end in a slash as a copied address does. */
static bool is_listed(const char *list, item name)
{
    for (item entry; next_item(&list, ",", &entry);) {
        const size_t size = entry.size - (entry.text[entry.size - 1] == '/');
        if ((size == 1 && *entry.text == '*') ||
            (size == name.size && !strncasecmp(entry.text, name.text, size)))
            return true;
    }
    return false;
}

static bool is_address(item name, int family)
{
    char text[INET6_ADDRSTRLEN + 1];
    struct in6_addr address;
    snprintf(text, sizeof text, "%.*s", (int)name.size, name.text);
    return inet_pton(family, text, &address) == 1;
}

/* A page can make its own name lead to this machine, and is then of the server's origin. It can't
 * do that with an address. */
bool ps_guard_allows_host(const ps_settings *settings, bool is_loopback, const char *host)
{
    if (!host || (!is_loopback && !settings->allowed_hosts))
        return true;
    if (*host == '[')
        return is_address((item){host + 1, strcspn(host + 1, "]")}, AF_INET6);
    const item name = {host, strcspn(host, ":")};
    return is_address(name, AF_INET) || is_listed(LOCAL_NAMES, name) ||
           is_listed(settings->host, name) || is_listed(settings->allowed_hosts, name) ||
           is_listed(settings->allowed_hosts, (item){host, strlen(host)});
}

/* The scheme may differ from the server's own, as it does behind a proxy that adds TLS. */
bool ps_guard_allows_origin(const ps_settings *settings, const char *origin, const char *host)
{
    if (!origin)
        return true;
    const char *authority = strstr(origin, "://");
    return (authority && host && !strcasecmp(authority + strlen("://"), host)) ||
           is_listed(settings->allowed_origins, (item){origin, strlen(origin)});
}

/* An IPv6 address has brackets, a name has none, and either may have a port. */
static bool is_host(item text)
{
    const char *bracket = memchr(text.text, ']', text.size);
    if (text.size && *text.text == '[')
        return bracket && is_address((item){text.text + 1, bracket - text.text - 1}, AF_INET6);
    return text.size && strcspn(text.text, "/*[]'\" ") >= text.size;
}

static bool is_origin(item text)
{
    const size_t start = strcspn(text.text, ":['\"") + strlen("://");
    if (start > text.size || strncmp(text.text + start - strlen("://"), "://", strlen("://")) != 0)
        return is_listed("null", text); /* that of a page from a file */
    return is_host((item){text.text + start, text.size - start});
}

static void log_unmatched(const ps_settings *settings, const char *flag, const char *list,
                          bool (*can_match)(item), const char *example)
{
    for (item entry; next_item(&list, ",", &entry);) {
        const item name = {entry.text, entry.size - (entry.text[entry.size - 1] == '/')};
        if (!(name.size == 1 && *name.text == '*') && !can_match(name))
            ps_log(settings, "%s: no request can match %.*s; an entry is * or like %s", flag,
                   (int)PS_MIN(entry.size, 200), entry.text, example);
    }
}

void ps_guard_log_unmatched(const ps_settings *settings)
{
    log_unmatched(settings, "--allowed-origins", settings->allowed_origins, is_origin,
                  "https://example.com:3000");
    log_unmatched(settings, "--allowed-hosts", settings->allowed_hosts, is_host, "example.com");
}
