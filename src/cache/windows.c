#include "cache/windows.h"

#include <assert.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/memory.h"

TAILQ_HEAD(window_queue, window_page);

typedef struct window_page {
    int32_t n_holders;
    TAILQ_ENTRY(window_page) link; /* in its queue_of, while it has no holder */
    bool is_attached, is_kept;
    int32_t page;
} window_page;

struct ps_windows {
    window_page *all;      /* [n_window_pages] */
    window_page **of_page; /* [n_pages] */
    int32_t n_window_pages, n_free;

    /* The free ones, in the order in which they are taken. As with pages, blank ones go before
     * untouched ones, which take no memory on a CPU. */
    struct window_queue blank;
    int32_t first_untouched;
    struct window_queue passed, kept; /* the least recently used is first */
};

ps_windows *ps_windows_create(int32_t n_window_pages, int32_t n_pages)
{
    ps_windows *pool = calloc(1, sizeof *pool);
    if (!pool)
        return NULL;
    pool->all = calloc(PS_MAX(n_window_pages, 1), sizeof *pool->all);
    pool->of_page = calloc(n_pages, sizeof(window_page *));
    if (!pool->all || !pool->of_page) {
        ps_windows_destroy(pool);
        return NULL;
    }
    pool->n_window_pages = pool->n_free = n_window_pages;
    TAILQ_INIT(&pool->blank);
    TAILQ_INIT(&pool->passed);
    TAILQ_INIT(&pool->kept);
    return pool;
}

void ps_windows_destroy(ps_windows *pool)
{
    if (!pool)
        return;
    free(pool->all);
    free(pool->of_page);
    free(pool);
}

int32_t ps_windows_count_free(const ps_windows *pool)
{
    return pool->n_free;
}

int32_t ps_windows_find(const ps_windows *pool, int32_t page)
{
    return pool->of_page[page] ? (int32_t)(pool->of_page[page] - pool->all) : PS_NO_WINDOW_PAGE;
}

static struct window_queue *queue_of(ps_windows *pool, const window_page *entry)
{
    if (!entry->is_attached)
        return &pool->blank;
    return entry->is_kept ? &pool->kept : &pool->passed;
}

void ps_windows_hold(ps_windows *pool, int32_t id)
{
    window_page *entry = &pool->all[id];
    if (entry->n_holders++ > 0)
        return;
    TAILQ_REMOVE(queue_of(pool, entry), entry, link);
    pool->n_free--;
}

void ps_windows_let_go(ps_windows *pool, int32_t id)
{
    window_page *entry = &pool->all[id];
    assert(entry->n_holders > 0);
    if (--entry->n_holders > 0)
        return;
    TAILQ_INSERT_TAIL(queue_of(pool, entry), entry, link);
    pool->n_free++;
}

int32_t ps_windows_take(ps_windows *pool)
{
    window_page *entry = TAILQ_FIRST(&pool->blank);
    if (!entry && pool->first_untouched < pool->n_window_pages) {
        pool->all[pool->first_untouched].n_holders = 1;
        pool->n_free--;
        return pool->first_untouched++;
    }
    if (!entry) {
        entry = TAILQ_FIRST(TAILQ_EMPTY(&pool->passed) ? &pool->kept : &pool->passed);
        assert(entry);
        ps_windows_detach(pool, entry->page);
    }
    const int32_t id = (int32_t)(entry - pool->all);
    ps_windows_hold(pool, id);
    return id;
}

void ps_windows_attach(ps_windows *pool, int32_t id, int32_t page)
{
    window_page *entry = &pool->all[id];
    if (pool->of_page[page])
        return;
    assert(entry->n_holders > 0 && !entry->is_attached);
    pool->of_page[page] = entry;
    entry->is_attached = true;
    entry->page = page;
}

void ps_windows_keep(ps_windows *pool, int32_t page)
{
    const int32_t id = ps_windows_find(pool, page);
    if (id == PS_NO_WINDOW_PAGE)
        return;
    ps_windows_hold(pool, id);
    pool->all[id].is_kept = true;
    ps_windows_let_go(pool, id);
}

void ps_windows_detach(ps_windows *pool, int32_t page)
{
    const int32_t id = ps_windows_find(pool, page);
    if (id == PS_NO_WINDOW_PAGE)
        return;
    ps_windows_hold(pool, id);
    pool->all[id].is_attached = pool->all[id].is_kept = false;
    pool->of_page[page] = NULL;
    ps_windows_let_go(pool, id);
}
