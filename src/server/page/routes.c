/* Serves the chat page from the arrays that cmake/page.cmake makes of this folder's files. */
#include "server/openai_error.h"

#include "page_files.inc"

/* The page may load its own files and call its own server, and nothing else. Trusted Types make the
 * browser refuse to parse any string as markup. */
static const char policy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

/* clang-format off */
static const char *const headers[] = {
    "Content-Security-Policy", policy,
    "X-Content-Type-Options", "nosniff",
    "X-DNS-Prefetch-Control", "off",
    "Referrer-Policy", "no-referrer",
    "Cache-Control", "no-cache",
    NULL,
};
/* clang-format on */

#define FILES(X)                                                                                   \
    X(index_html, "/", "text/html")                                                                \
    X(style_css, "/page/style.css", "text/css")                                                    \
    X(icon_svg, "/page/icon.svg", "image/svg+xml")                                                 \
    X(api_js, "/page/api.js", "text/javascript")                                                   \
    X(blocks_js, "/page/blocks.js", "text/javascript")                                             \
    X(chat_js, "/page/chat.js", "text/javascript")                                                 \
    X(inline_js, "/page/inline.js", "text/javascript")                                             \
    X(markdown_js, "/page/markdown.js", "text/javascript")                                         \
    X(reply_js, "/page/reply.js", "text/javascript")                                               \
    X(settings_js, "/page/settings.js", "text/javascript")

#define READER(bytes, url, type)                                                                   \
    static ps_status read_##bytes(ps_exchange *exchange)                                           \
    {                                                                                              \
        ps_buffer_append(&exchange->out, bytes, sizeof(bytes));                                    \
        return PS_OK;                                                                              \
    }

#define ROUTE(bytes, url, type)                                                                    \
    {.path = (url),                                                                                \
     .content_type = type "; charset=utf-8",                                                       \
     .headers = headers,                                                                           \
     .is_open = true,                                                                              \
     .read = read_##bytes,                                                                         \
     .refuse = ps_openai_refuse},

FILES(READER)

const ps_route_entry ps_page_routes[] = {FILES(ROUTE){0}};
