#include "cache/snapshots.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/memory.h"

TAILQ_HEAD(snapshot_queue, snapshot);

typedef struct snapshot {
    struct snapshot_queue *queue; /* NULL while it is in use */
    TAILQ_ENTRY(snapshot) link;
    int32_t page, n_pins;
    ps_snapshot_kind kind;
} snapshot;

struct ps_snapshots {
    snapshot *all;      /* [n_snapshots] */
    snapshot **of_page; /* [n_pages] */
    int32_t n_snapshots;
    ps_snapshot_counts counts;

    /* Those not in use, in the order in which they are claimed. As with pages, blank ones go before
     * untouched ones, which take no memory on a CPU. */
    struct snapshot_queue blank;
    int32_t first_untouched;
    struct snapshot_queue superseded, current; /* the least recently used is first */
};

ps_snapshots *ps_snapshots_create(int32_t n_snapshots, int32_t n_pages)
{
    ps_snapshots *pool = calloc(1, sizeof *pool);
    if (!pool)
        return NULL;
    pool->all = calloc(PS_MAX(n_snapshots, 1), sizeof *pool->all);
    pool->of_page = calloc(n_pages, sizeof(snapshot *));
    if (!pool->all || !pool->of_page) {
        ps_snapshots_destroy(pool);
        return NULL;
    }
    pool->n_snapshots = n_snapshots;
    TAILQ_INIT(&pool->blank);
    TAILQ_INIT(&pool->superseded);
    TAILQ_INIT(&pool->current);
    return pool;
}

void ps_snapshots_destroy(ps_snapshots *pool)
{
    if (!pool)
        return;
    free(pool->all);
    free(pool->of_page);
    free(pool);
}

ps_snapshot_counts ps_snapshots_count(const ps_snapshots *pool)
{
    return pool->counts;
}

int32_t ps_snapshots_find(const ps_snapshots *pool, int32_t page)
{
    return pool->of_page[page] ? (int32_t)(pool->of_page[page] - pool->all) : PS_NO_SNAPSHOT;
}

/* To the end of a queue or, for NULL, into use. */
static void move(ps_snapshots *pool, snapshot *entry, struct snapshot_queue *queue)
{
    if (entry->queue)
        TAILQ_REMOVE(entry->queue, entry, link);
    if (queue)
        TAILQ_INSERT_TAIL(queue, entry, link);
    pool->counts.n_in_use += !queue - !entry->queue;
    entry->queue = queue;
}

void ps_snapshots_drop(ps_snapshots *pool, int32_t id)
{
    snapshot *entry = &pool->all[id];
    assert(entry->n_pins == 0 && pool->of_page[entry->page] == entry);
    pool->of_page[entry->page] = NULL;
    pool->counts.n_stored--;
    move(pool, entry, &pool->blank);
}

int32_t ps_snapshots_claim(ps_snapshots *pool)
{
    snapshot *entry = TAILQ_FIRST(&pool->blank);
    if (!entry && pool->first_untouched < pool->n_snapshots) {
        pool->counts.n_in_use++;
        return pool->first_untouched++;
    }
    if (!entry) {
        entry = TAILQ_FIRST(TAILQ_EMPTY(&pool->superseded) ? &pool->current : &pool->superseded);
        if (!entry)
            return PS_NO_SNAPSHOT;
        pool->counts.n_evicted += entry->queue == &pool->current;
        ps_snapshots_drop(pool, (int32_t)(entry - pool->all));
    }
    move(pool, entry, NULL);
    return (int32_t)(entry - pool->all);
}

void ps_snapshots_discard(ps_snapshots *pool, int32_t id)
{
    assert(!pool->all[id].queue && pool->all[id].n_pins == 0);
    move(pool, &pool->all[id], &pool->blank);
}

void ps_snapshots_attach(ps_snapshots *pool, int32_t id, int32_t page, ps_snapshot_kind kind)
{
    snapshot *entry = pool->of_page[page];
    if (entry) {
        ps_snapshots_discard(pool, id);
        entry->kind = PS_MAX(entry->kind, kind);
    } else {
        entry = pool->of_page[page] = &pool->all[id];
        entry->page = page;
        entry->kind = kind;
        pool->counts.n_stored++;
    }
    if (entry->n_pins == 0)
        move(pool, entry, &pool->current);
}

void ps_snapshots_pin(ps_snapshots *pool, int32_t id)
{
    snapshot *entry = &pool->all[id];
    entry->n_pins++;
    entry->kind = PS_SNAPSHOT_LASTING;
    move(pool, entry, NULL);
}

void ps_snapshots_unpin(ps_snapshots *pool, int32_t id)
{
    assert(pool->all[id].n_pins > 0);
    if (--pool->all[id].n_pins == 0)
        move(pool, &pool->all[id], &pool->current);
}

void ps_snapshots_supersede(ps_snapshots *pool, int32_t id)
{
    if (pool->all[id].kind == PS_SNAPSHOT_ROLLING)
        ps_snapshots_drop(pool, id);
    else if (pool->all[id].kind == PS_SNAPSHOT_WAYPOINT)
        move(pool, &pool->all[id], &pool->superseded);
}
