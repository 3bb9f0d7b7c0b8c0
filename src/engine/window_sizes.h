/* How many window pages (ps_limits.n_window_pages) a plan's sequences need. */
#ifndef PS_ENGINE_WINDOW_SIZES_H
#define PS_ENGINE_WINDOW_SIZES_H

#include "cache/cache.h"

/* The largest window of the part's attention; 0 if it has none. */
int32_t ps_part_window(ps_part part);
/* The same for the target and its drafter. 0 if the target has none, or the plan can't do without
 * any older page. */
int32_t ps_plan_paged_window(const ps_plan *plan);

/* The most that a decoding sequence holds: those that a page's first row sees, that page, and one
 * more for drafts and rows in flight. A pool of this size lets any one sequence advance. */
static inline int32_t ps_window_share(int32_t window)
{
    return ps_window_earlier_pages(window) + 2;
}

/* For ps_limits: a pool of their own is of use only if it is the smaller. */
static inline int32_t ps_window_pages_or_none(int64_t n_window_pages, int32_t n_pages)
{
    return n_window_pages < n_pages ? (int32_t)n_window_pages : 0;
}

#endif
