/* The pool of pages for attention with a sliding window: who holds each, which published page of
 * the ordinary pool has the same positions, and which makes way for the next. Only cache.c drives
 * it. Here a `page` is an ordinary one, and an `id` a window page. */
#ifndef PS_CACHE_WINDOWS_H
#define PS_CACHE_WINDOWS_H

#include <stdint.h>

enum { PS_NO_WINDOW_PAGE = -1 };

typedef struct ps_windows ps_windows;

/* NULL without memory. */
ps_windows *ps_windows_create(int32_t n_window_pages, int32_t n_pages);
void ps_windows_destroy(ps_windows *pool);
/* Those that nobody holds, whatever their content. */
int32_t ps_windows_count_free(const ps_windows *pool);

/* The page's window page, or PS_NO_WINDOW_PAGE. */
int32_t ps_windows_find(const ps_windows *pool, int32_t page);

/* Holds a free one, to be written. There must be one. */
int32_t ps_windows_take(ps_windows *pool);
/* Holds one that was found, to be read. */
void ps_windows_hold(ps_windows *pool, int32_t id);
void ps_windows_let_go(ps_windows *pool, int32_t id);

/* Ties a held one to the page, unless that has one already. */
void ps_windows_attach(ps_windows *pool, int32_t id, int32_t page);
/* These two do nothing for a page that has none. A kept one outlasts all that aren't, and those
 * that were kept or let go of before it. */
void ps_windows_keep(ps_windows *pool, int32_t page);
void ps_windows_detach(ps_windows *pool, int32_t page);

#endif
