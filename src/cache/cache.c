/* The published pages form a tree: each is known by its tokens and the page before it. Whoever
 * holds a page also holds its parent, and releases the child first. So a parent is always more
 * recently used than its children, and eviction only ever takes a leaf. */
#include "cache/cache.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "cache/attachments.h"

typedef struct cache_page {
    int32_t n_holders;
    TAILQ_ENTRY(cache_page) free_link; /* in `blank` or `idle`, while it has no holder */

    bool published; /* the members below count only when it is */
    LIST_ENTRY(cache_page) bucket_link;
    struct cache_page *parent; /* NULL at position 0 */
    int32_t n_children;
    bool is_drafted;
    uint64_t hash; /* of every token from position 0 to the page's end */
    int32_t tokens[PS_PAGE_TOKENS];
} cache_page;

TAILQ_HEAD(page_queue, cache_page);
LIST_HEAD(page_bucket, cache_page);

struct ps_cache {
    cache_page *pages;           /* [n_pages] */
    struct page_bucket *buckets; /* [n_pages]: the prefix index, by hash */
    int32_t n_pages, n_free;
    ps_snapshots *snapshots;
    bool needs_snapshots;
    ps_attachments *windows;
    bool needs_windows;
    int32_t n_earlier_pages; /* of a window; 0 unless it needs_windows */

    /* Free pages, in the order in which they are handed out. Blank pages go before untouched ones
     * because a CPU's cache takes no memory until it is written. */
    struct page_queue blank; /* used before, with nothing worth keeping */
    int32_t first_untouched;
    struct page_queue idle; /* published; the least recently used is first */
    int32_t most_idle;      /* beyond so many, they go before untouched ones */
};

ps_cache *ps_cache_create(const ps_limits *limits, int32_t window)
{
    const int32_t n_pages = limits->n_pages;
    ps_cache *cache = calloc(1, sizeof *cache);
    if (!cache)
        return NULL;
    cache->pages = calloc(n_pages, sizeof *cache->pages);
    cache->buckets = calloc(n_pages, sizeof *cache->buckets);
    cache->snapshots = ps_snapshots_create(limits->n_snapshots, n_pages);
    cache->windows = ps_attachments_create(limits->n_window_pages, n_pages);
    if (!cache->pages || !cache->buckets || !cache->snapshots || !cache->windows) {
        ps_cache_destroy(cache);
        return NULL;
    }
    cache->n_pages = cache->n_free = cache->most_idle = n_pages;
    cache->needs_snapshots = limits->n_snapshots > 0;
    cache->needs_windows = limits->n_window_pages > 0;
    cache->n_earlier_pages = cache->needs_windows ? ps_window_earlier_pages(window) : 0;
    TAILQ_INIT(&cache->blank);
    TAILQ_INIT(&cache->idle);
    return cache;
}

void ps_cache_destroy(ps_cache *cache)
{
    if (!cache)
        return;
    free(cache->pages);
    free(cache->buckets);
    ps_snapshots_destroy(cache->snapshots);
    ps_attachments_destroy(cache->windows);
    free(cache);
}

void ps_cache_limit_idle_pages(ps_cache *cache, int32_t n_pages)
{
    cache->most_idle = n_pages;
}

int32_t ps_cache_free_pages(const ps_cache *cache)
{
    return cache->n_free;
}

int32_t ps_cache_free_window_pages(const ps_cache *cache)
{
    return ps_attachments_count(cache->windows).n_free;
}

ps_snapshot_counts ps_cache_count_snapshots(const ps_cache *cache)
{
    return ps_snapshots_count(cache->snapshots);
}

/* ---- The prefix index ---- */

static uint64_t chain_hash(const cache_page *parent, const int32_t *tokens)
{
    uint64_t hash = parent ? parent->hash : 1;
    for (int i = 0; i < PS_PAGE_TOKENS; i++) {
        hash = (hash ^ (uint32_t)tokens[i]) * 0x9e3779b97f4a7c15u;
        hash ^= hash >> 32;
    }
    return hash;
}

/* The hash only picks the bucket. A hit is exact, so a collision can't serve the wrong page. */
static cache_page *index_find(const ps_cache *cache, const cache_page *parent,
                              const int32_t *tokens)
{
    cache_page *page;
    LIST_FOREACH (page, &cache->buckets[chain_hash(parent, tokens) % cache->n_pages], bucket_link)
        if (page->parent == parent && !memcmp(page->tokens, tokens, sizeof page->tokens))
            return page;
    return NULL;
}

static void index_add(ps_cache *cache, cache_page *page, cache_page *parent, const int32_t *tokens)
{
    page->published = true;
    page->is_drafted = false;
    page->parent = parent;
    if (parent)
        parent->n_children++;
    page->hash = chain_hash(parent, tokens);
    memcpy(page->tokens, tokens, sizeof page->tokens);
    LIST_INSERT_HEAD(&cache->buckets[page->hash % cache->n_pages], page, bucket_link);
}

static void index_remove(ps_cache *cache, cache_page *page)
{
    assert(page->n_children == 0);
    const int32_t index = (int32_t)(page - cache->pages);
    const int32_t snapshot = ps_snapshots_find(cache->snapshots, index);
    if (snapshot != PS_NO_SNAPSHOT)
        ps_snapshots_drop(cache->snapshots, snapshot);
    ps_attachments_detach(cache->windows, ps_attachments_find(cache->windows, index));
    LIST_REMOVE(page, bucket_link);
    page->published = false;
    if (page->parent)
        page->parent->n_children--;
}

static cache_page *last_published(const ps_cache *cache, const ps_page_table *table)
{
    return table->n_published ? &cache->pages[table->pages[table->n_published - 1]] : NULL;
}

/* ---- Holding pages ---- */

static int32_t hold_published(ps_cache *cache, cache_page *page)
{
    if (page->n_holders++ == 0) {
        TAILQ_REMOVE(&cache->idle, page, free_link);
        cache->n_free--;
    }
    return (int32_t)(page - cache->pages);
}

static int32_t hold_free(ps_cache *cache)
{
    const int32_t n_untouched = cache->n_pages - cache->first_untouched;
    cache_page *page = TAILQ_FIRST(&cache->blank);
    if (page) {
        TAILQ_REMOVE(&cache->blank, page, free_link);
    } else if (n_untouched > 0 && cache->n_free - n_untouched < cache->most_idle) {
        page = &cache->pages[cache->first_untouched++];
    } else {
        page = TAILQ_FIRST(&cache->idle);
        assert(page);
        TAILQ_REMOVE(&cache->idle, page, free_link);
        index_remove(cache, page);
    }
    page->n_holders = 1;
    cache->n_free--;
    return (int32_t)(page - cache->pages);
}

static void let_go(ps_cache *cache, cache_page *page)
{
    assert(page->n_holders > 0);
    if (--page->n_holders > 0)
        return;
    if (page->published)
        TAILQ_INSERT_TAIL(&cache->idle, page, free_link);
    else
        TAILQ_INSERT_HEAD(&cache->blank, page, free_link);
    cache->n_free++;
}

/* ---- A table's window pages ---- */

/* The first page that the rows of the page with `position` see. */
static int32_t first_visible(const ps_cache *cache, int32_t position)
{
    return PS_MAX(position / PS_PAGE_TOKENS - cache->n_earlier_pages, 0);
}

int32_t ps_cache_window_room(const ps_cache *cache, const ps_page_table *table)
{
    const int64_t n_pages =
        (int64_t)table->window_end + ps_attachments_count(cache->windows).n_free;
    return cache->needs_windows ? (int32_t)PS_MIN(n_pages * PS_PAGE_TOKENS, INT32_MAX) : INT32_MAX;
}

void ps_cache_reserve_window(ps_cache *cache, ps_page_table *table, int32_t n_positions)
{
    while (cache->needs_windows && table->window_end < PS_CEIL_DIV(n_positions, PS_PAGE_TOKENS))
        table->window_pages[table->window_end++] = ps_attachments_take(cache->windows);
}

static void offer_window_page(ps_cache *cache, const ps_page_table *table, int32_t index)
{
    if (table->window_begin <= index && index < table->window_end)
        ps_attachments_attach(cache->windows, table->window_pages[index], table->pages[index]);
}

/* If the page had another's window page when it was published, it may have lost that since. */
static void let_go_of_window_page(ps_cache *cache, const ps_page_table *table, int32_t index)
{
    if (index < table->n_published)
        offer_window_page(cache, table, index);
    ps_attachments_let_go(cache->windows, table->window_pages[index]);
}

/* Of the published pages from `begin` to before `end`, keeps those that the branch needs. The last
 * are overwritten first, which leaves the others of some use. */
static void keep_for_branch(ps_cache *cache, const ps_page_table *table, ps_branch branch,
                            int32_t begin, int32_t end)
{
    begin = PS_MAX(begin, first_visible(cache, branch.first));
    end = PS_MIN(PS_MIN(end, table->n_published), branch.last / PS_PAGE_TOKENS);
    while (end > begin) {
        const int32_t id = ps_attachments_find(cache->windows, table->pages[--end]);
        ps_attachments_mark(cache->windows, id, /*is_kept=*/true);
    }
}

void ps_cache_slide_window(ps_cache *cache, ps_page_table *table, int32_t position)
{
    const int32_t begin = table->window_begin, first = first_visible(cache, position);
    if (!cache->needs_windows || first <= begin)
        return;
    for (int32_t index = begin; index < PS_MIN(first, table->window_end); index++)
        let_go_of_window_page(cache, table, index);
    for (int i = 0; i < PS_BRANCHES; i++)
        keep_for_branch(cache, table, table->branches[i], begin, first);
    table->window_begin = first;
    table->window_end = PS_MAX(table->window_end, first);
}

static void hold_matched_window(ps_cache *cache, ps_page_table *table)
{
    table->window_begin = first_visible(cache, table->n_committed);
    table->window_end = table->n_pages;
    for (int32_t index = table->window_begin; index < table->window_end; index++) {
        table->window_pages[index] = ps_attachments_find(cache->windows, table->pages[index]);
        ps_attachments_hold(cache->windows, table->window_pages[index]);
    }
}

/* Where a sequence stops is a branch too, for a next turn or for itself after a pre-emption. The
 * others are kept anew, since it may have passed them long ago. */
static void release_window(ps_cache *cache, ps_page_table *table)
{
    const int32_t end = table->n_published * PS_PAGE_TOKENS;
    for (int32_t index = table->window_begin; index < table->window_end; index++)
        let_go_of_window_page(cache, table, index);
    table->window_begin = table->window_end = 0;
    keep_for_branch(cache, table, (ps_branch){end, end}, 0, INT32_MAX);
    for (int i = 0; i < PS_BRANCHES; i++) {
        keep_for_branch(cache, table, table->branches[i], 0, INT32_MAX);
        table->branches[i] = (ps_branch){0};
    }
}

/* ---- A sequence's table ---- */

static void keep_leading_pages(ps_cache *cache, ps_page_table *table, int32_t n_pages)
{
    while (table->n_pages > n_pages)
        let_go(cache, &cache->pages[table->pages[--table->n_pages]]);
    table->n_published = n_pages;
    table->n_committed = n_pages * PS_PAGE_TOKENS;
}

/* The last of the table's first `n_pages` that has a snapshot, or -1. */
static int32_t last_with_snapshot(const ps_cache *cache, const ps_page_table *table,
                                  int32_t n_pages)
{
    int32_t index = n_pages - 1;
    while (index >= 0 && ps_snapshots_find(cache->snapshots, table->pages[index]) == PS_NO_SNAPSHOT)
        index--;
    return index;
}

/* The most leading pages after which a sequence could go on. */
static int32_t count_usable(const ps_cache *cache, const ps_page_table *table)
{
    int32_t n_usable = 0, window_from = 0; /* no window page is missing from there on */
    for (int32_t n_pages = 1; n_pages <= table->n_pages; n_pages++) {
        const int32_t page = table->pages[n_pages - 1];
        if (cache->needs_windows && ps_attachments_find(cache->windows, page) == PS_NO_ATTACHMENT)
            window_from = n_pages;
        if (window_from <= first_visible(cache, n_pages * PS_PAGE_TOKENS) &&
            (!cache->needs_snapshots ||
             ps_snapshots_find(cache->snapshots, page) != PS_NO_SNAPSHOT))
            n_usable = n_pages;
    }
    return n_usable;
}

static void begin_restoring(ps_cache *cache, ps_page_table *table)
{
    table->restores = true;
    table->restore_from = ps_snapshots_find(cache->snapshots, table->pages[table->n_pages - 1]);
    ps_snapshots_pin(cache->snapshots, table->restore_from);
}

static void end_restoring(ps_cache *cache, ps_page_table *table)
{
    if (table->restores)
        ps_snapshots_unpin(cache->snapshots, table->restore_from);
    table->restores = false;
}

int32_t ps_cache_match(ps_cache *cache, ps_page_table *table, const int32_t *tokens,
                       int32_t n_tokens)
{
    assert(table->n_pages == 0);
    int32_t fork = 0;
    while (table->n_committed + PS_PAGE_TOKENS <= n_tokens) {
        cache_page *page =
            index_find(cache, last_published(cache, table), tokens + table->n_committed);
        if (!page)
            break;
        table->pages[table->n_pages++] = hold_published(cache, page);
        table->n_published++;
        table->n_committed += PS_PAGE_TOKENS;
        fork = page->n_children > 0 ? table->n_committed : 0;
    }
    keep_leading_pages(cache, table, count_usable(cache, table));
    if (cache->needs_snapshots && table->n_pages > 0)
        begin_restoring(cache, table);
    if (cache->needs_windows)
        hold_matched_window(cache, table);
    return fork;
}

bool ps_cache_reserve(ps_cache *cache, ps_page_table *table, int32_t n_positions)
{
    const int32_t n_pages = PS_CEIL_DIV(n_positions, PS_PAGE_TOKENS);
    if (n_pages - table->n_pages > cache->n_free)
        return false;
    while (table->n_pages < n_pages)
        table->pages[table->n_pages++] = hold_free(cache);
    return true;
}

void ps_cache_commit(ps_cache *cache, ps_page_table *table, int32_t n_rows)
{
    end_restoring(cache, table);
    table->n_committed += n_rows;
    assert(table->n_committed <= table->n_pages * PS_PAGE_TOKENS);
}

void ps_cache_publish(ps_cache *cache, ps_page_table *table, const int32_t *tokens,
                      int32_t n_tokens)
{
    const int32_t n_whole_pages = PS_MIN(n_tokens, table->n_committed) / PS_PAGE_TOKENS;
    for (; table->n_published < n_whole_pages; table->n_published++) {
        const int32_t *page_tokens = tokens + table->n_published * PS_PAGE_TOKENS;
        cache_page *parent = last_published(cache, table);
        cache_page *own = &cache->pages[table->pages[table->n_published]];
        cache_page *twin = index_find(cache, parent, page_tokens);
        if (twin) {
            table->pages[table->n_published] = hold_published(cache, twin);
            let_go(cache, own);
        } else {
            index_add(cache, own, parent, page_tokens);
        }
        offer_window_page(cache, table, table->n_published);
    }
}

void ps_cache_release(ps_cache *cache, ps_page_table *table)
{
    end_restoring(cache, table);
    if (cache->needs_windows)
        release_window(cache, table);
    keep_leading_pages(cache, table, 0);
}

void ps_cache_withdraw(ps_cache *cache, ps_page_table *table)
{
    for (; table->n_published > 0; table->n_published--) {
        cache_page *page = last_published(cache, table);
        if (page->n_holders > 1 || page->n_children > 0)
            return;
        index_remove(cache, page);
    }
}

/* ---- Saving snapshots ---- */

int32_t ps_cache_claim_snapshot(ps_cache *cache)
{
    return ps_snapshots_claim(cache->snapshots);
}

void ps_cache_publish_snapshot(ps_cache *cache, const ps_page_table *table, int32_t snapshot,
                               int32_t position, ps_snapshot_kind kind)
{
    const int32_t index = position / PS_PAGE_TOKENS - 1;
    assert(position % PS_PAGE_TOKENS == 0 && index >= 0 && index < table->n_published);
    ps_snapshots_attach(cache->snapshots, snapshot, table->pages[index], kind);
    const int32_t before = last_with_snapshot(cache, table, index);
    if (before >= 0)
        ps_snapshots_supersede(cache->snapshots,
                               ps_snapshots_find(cache->snapshots, table->pages[before]));
}

void ps_cache_discard_snapshot(ps_cache *cache, int32_t snapshot)
{
    ps_snapshots_discard(cache->snapshots, snapshot);
}

/* ---- A draft model's part of the pages ---- */

void ps_cache_mark_drafted(ps_cache *cache, const ps_page_table *table, int32_t n_positions)
{
    int32_t end = PS_MIN(table->n_published, n_positions / PS_PAGE_TOKENS);
    for (; end > 0 && !cache->pages[table->pages[end - 1]].is_drafted; end--)
        cache->pages[table->pages[end - 1]].is_drafted = true;
}

int32_t ps_cache_count_drafted(const ps_cache *cache, const ps_page_table *table)
{
    int32_t n_pages = 0;
    while (n_pages < table->n_published && cache->pages[table->pages[n_pages]].is_drafted)
        n_pages++;
    return n_pages;
}
