/* Who holds each page of the KV cache, and which pages can serve a later prompt. The keys and
 * values themselves are the back end's; this is only the book-keeping.
 *
 * A sequence matches a prefix, then reserves, commits and publishes as it grows, and is released.
 * A released page may be handed out again while a step that uses it is still running. That is safe
 * because steps run in order, and the same holds for snapshots of the mixers' state. Nothing here
 * allocates after ps_cache_create.
 *
 * Attention with a window may have a second pool. Of that a sequence holds only the pages that its
 * next rows can see. One that it has passed stays tied to the published page of the same positions,
 * until its room is needed. */
#ifndef PS_CACHE_CACHE_H
#define PS_CACHE_CACHE_H

#include "base/memory.h"
#include "cache/snapshots.h"
#include "plan/step.h"

/* One thread at a time may use it. */
typedef struct ps_cache ps_cache;

/* Later prompts are likely to go on from the ends of pages from `first` to `last`, which are
 * positions. The window pages that they would need are the last to be overwritten. */
typedef struct {
    int32_t first, last;
} ps_branch;

enum { PS_BRANCHES = 3 };

/* One sequence's part of the cache. Starts with only `pages` and `window_pages` set. */
typedef struct {
    int32_t *pages; /* the caller's array, with room for the sequence at its longest */
    int32_t n_pages;
    int32_t n_committed; /* positions whose keys and values are final */
    int32_t n_published; /* leading pages that are in the prefix index, and so read-only */
    /* From a match to the first commit: the state at n_committed is in this pinned snapshot. */
    bool restores;
    int32_t restore_from;

    /* Like `pages`, and all 0 at first. It holds the entries from window_begin to before
     * window_end, and the others are stale. */
    int32_t *window_pages;
    int32_t window_begin, window_end;
    ps_branch branches[PS_BRANCHES]; /* the caller's to set after a match; the likeliest is last */
} ps_page_table;

/* How many pages before its own the first row of a page sees. */
static inline int32_t ps_window_earlier_pages(int32_t window)
{
    return PS_CEIL_DIV(window - 1, PS_PAGE_TOKENS);
}

/* Takes the counts of pages, window pages and snapshots from `limits`. With snapshots, a prefix is
 * of use only up to a page that has one, and with window pages only up to where the `window` before
 * it is still there. NULL without memory. */
ps_cache *ps_cache_create(const ps_limits *limits, int32_t window);
void ps_cache_destroy(ps_cache *cache);

/* From now on, a page that was never used is taken only while fewer than `n_pages` are idle in the
 * prefix index. On a CPU, that saves their memory. */
void ps_cache_limit_idle_pages(ps_cache *cache, int32_t n_pages);

/* Pages that no sequence holds, whether or not they have content worth keeping. */
int32_t ps_cache_free_pages(const ps_cache *cache);
int32_t ps_cache_free_window_pages(const ps_cache *cache);
ps_snapshot_counts ps_cache_count_snapshots(const ps_cache *cache);

/* Fills an empty table with the longest usable run of published pages that `tokens` starts with.
 * Returns the fork: where the whole run ends if an earlier sequence went on from there, else 0. */
int32_t ps_cache_match(ps_cache *cache, ps_page_table *table, const int32_t *tokens,
                       int32_t n_tokens);
/* Grows the table to hold `n_positions`. False, with nothing changed, if too few pages are free. */
bool ps_cache_reserve(ps_cache *cache, ps_page_table *table, int32_t n_positions);
/* Accepts the next `n_rows` positions, which may be only the first of a span's. The rest are simply
 * overwritten; a mixer must have been given them as tentative rows (plan/state.h). */
void ps_cache_commit(ps_cache *cache, ps_page_table *table, int32_t n_rows);
/* Lets others match the whole, committed pages within the first `n_tokens`. A page that the index
 * already has is exchanged for that copy, so entries of the table may change. */
void ps_cache_publish(ps_cache *cache, ps_page_table *table, const int32_t *tokens,
                      int32_t n_tokens);
/* Empties the table. Its published pages can be matched until their room is needed. */
void ps_cache_release(ps_cache *cache, ps_page_table *table);
/* Takes the table's pages out of the prefix index, as far back as one that another sequence holds
 * or has continued. */
void ps_cache_withdraw(ps_cache *cache, ps_page_table *table);

/* How many positions the table could have window pages for; INT32_MAX without that pool. */
int32_t ps_cache_window_room(const ps_cache *cache, const ps_page_table *table);
/* Takes window pages up to `n_positions`, which must be within that room. */
void ps_cache_reserve_window(ps_cache *cache, ps_page_table *table, int32_t n_positions);
/* No row before `position` will run again. Lets go of the window pages that its page can't see. */
void ps_cache_slide_window(ps_cache *cache, ps_page_table *table, int32_t position);

/* A draft model fills its part of a page when it needs to, which may be after publishing or never.
 * The first call records that it has done the table's first positions, and the second gives how
 * many of the leading published pages it has done. */
void ps_cache_mark_drafted(ps_cache *cache, const ps_page_table *table, int32_t n_positions);
int32_t ps_cache_count_drafted(const ps_cache *cache, const ps_page_table *table);

/* A snapshot for a span to save to, or PS_NO_SNAPSHOT if all are in use. One of the next two calls
 * gives it back. */
int32_t ps_cache_claim_snapshot(ps_cache *cache);
/* It now holds the state at `position`, which is the end of one of the table's published pages. It
 * lasts no longer than that page. */
void ps_cache_publish_snapshot(ps_cache *cache, const ps_page_table *table, int32_t snapshot,
                               int32_t position, ps_snapshot_kind kind);
void ps_cache_discard_snapshot(ps_cache *cache, int32_t snapshot);

#endif
