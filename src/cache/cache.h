/* Who holds each page of the KV cache, and which pages can serve a later prompt. The keys and
 * values themselves are the back end's; this is only the book-keeping.
 *
 * A sequence matches a prefix, then reserves, commits and publishes as it grows, and is released.
 * A released page may be handed out again while a step that uses it is still running. That is safe
 * because steps run in order. Nothing here allocates after ps_cache_create. */
#ifndef PS_CACHE_CACHE_H
#define PS_CACHE_CACHE_H

#include "plan/step.h"

/* One thread at a time may use it. */
typedef struct ps_cache ps_cache;

/* One sequence's part of the cache. Starts with only `pages` set. */
typedef struct {
    int32_t *pages; /* the caller's array, with room for the sequence at its longest */
    int32_t n_pages;
    int32_t n_committed; /* positions whose keys and values are final */
    int32_t n_published; /* leading pages that are in the prefix index, and so read-only */
} ps_page_table;

/* NULL without memory. */
ps_cache *ps_cache_create(int32_t n_pages);
void ps_cache_destroy(ps_cache *cache);

/* Pages that no sequence holds, whether or not they have content worth keeping. */
int32_t ps_cache_free_pages(const ps_cache *cache);

/* Fills an empty table with the longest run of published pages that `tokens` starts with. */
void ps_cache_match(ps_cache *cache, ps_page_table *table, const int32_t *tokens, int32_t n_tokens);
/* Grows the table to hold `n_positions`. False, with nothing changed, if too few pages are free. */
bool ps_cache_reserve(ps_cache *cache, ps_page_table *table, int32_t n_positions);
/* Accepts the next `n_rows` positions. Rows that are never committed are simply overwritten. */
void ps_cache_commit(ps_page_table *table, int32_t n_rows);
/* Lets others match the whole, committed pages within the first `n_tokens`. A page that the index
 * already has is exchanged for that copy, so entries of the table may change. */
void ps_cache_publish(ps_cache *cache, ps_page_table *table, const int32_t *tokens,
                      int32_t n_tokens);
/* Empties the table. Its published pages can be matched until their room is needed. */
void ps_cache_release(ps_cache *cache, ps_page_table *table);
/* Takes the table's pages out of the prefix index, as far back as one that another sequence holds
 * or has continued. */
void ps_cache_withdraw(ps_cache *cache, ps_page_table *table);

#endif
