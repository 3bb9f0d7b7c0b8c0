#include "cache/attachments.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/memory.h"

TAILQ_HEAD(attachment_queue, attachment);

typedef struct attachment {
    int32_t n_holders;
    TAILQ_ENTRY(attachment) link; /* in its queue_of, while it has no holder */
    bool is_attached, is_kept;
    int32_t page;
} attachment;

struct ps_attachments {
    attachment *all;      /* [count] */
    attachment **of_page; /* [n_pages] */
    int32_t count, n_free, n_attached;
    int64_t n_kept_taken;

    /* The free ones, in the order in which they are taken. As with pages, blank ones go before
     * untouched ones, which take no memory on a CPU. */
    struct attachment_queue blank;
    int32_t first_untouched;
    struct attachment_queue passed, kept; /* the least recently used is first */
};

ps_attachments *ps_attachments_create(int32_t count, int32_t n_pages)
{
    ps_attachments *pool = calloc(1, sizeof *pool);
    if (!pool)
        return NULL;
    pool->all = calloc(PS_MAX(count, 1), sizeof *pool->all);
    pool->of_page = calloc(n_pages, sizeof(attachment *));
    if (!pool->all || !pool->of_page) {
        ps_attachments_destroy(pool);
        return NULL;
    }
    pool->count = pool->n_free = count;
    TAILQ_INIT(&pool->blank);
    TAILQ_INIT(&pool->passed);
    TAILQ_INIT(&pool->kept);
    return pool;
}

void ps_attachments_destroy(ps_attachments *pool)
{
    if (!pool)
        return;
    free(pool->all);
    free(pool->of_page);
    free(pool);
}

ps_attachment_counts ps_attachments_count(const ps_attachments *pool)
{
    return (ps_attachment_counts){.n_free = pool->n_free,
                                  .n_held = pool->count - pool->n_free,
                                  .n_attached = pool->n_attached,
                                  .n_kept_taken = pool->n_kept_taken};
}

int32_t ps_attachments_find(const ps_attachments *pool, int32_t page)
{
    return pool->of_page[page] ? (int32_t)(pool->of_page[page] - pool->all) : PS_NO_ATTACHMENT;
}

static struct attachment_queue *queue_of(ps_attachments *pool, const attachment *entry)
{
    if (!entry->is_attached)
        return &pool->blank;
    return entry->is_kept ? &pool->kept : &pool->passed;
}

void ps_attachments_hold(ps_attachments *pool, int32_t id)
{
    attachment *entry = &pool->all[id];
    if (entry->n_holders++ > 0)
        return;
    TAILQ_REMOVE(queue_of(pool, entry), entry, link);
    pool->n_free--;
}

void ps_attachments_let_go(ps_attachments *pool, int32_t id)
{
    attachment *entry = &pool->all[id];
    assert(entry->n_holders > 0);
    if (--entry->n_holders > 0)
        return;
    TAILQ_INSERT_TAIL(queue_of(pool, entry), entry, link);
    pool->n_free++;
}

int32_t ps_attachments_take(ps_attachments *pool)
{
    attachment *entry = TAILQ_FIRST(&pool->blank);
    if (!entry && pool->first_untouched < pool->count) {
        pool->all[pool->first_untouched].n_holders = 1;
        pool->n_free--;
        return pool->first_untouched++;
    }
    if (!entry)
        entry = TAILQ_FIRST(TAILQ_EMPTY(&pool->passed) ? &pool->kept : &pool->passed);
    assert(entry);
    const int32_t id = (int32_t)(entry - pool->all);
    pool->n_kept_taken += entry->is_kept;
    if (entry->is_attached)
        ps_attachments_detach(pool, id);
    ps_attachments_hold(pool, id);
    return id;
}

void ps_attachments_attach(ps_attachments *pool, int32_t id, int32_t page)
{
    attachment *entry = &pool->all[id];
    if (pool->of_page[page])
        return;
    assert(entry->n_holders > 0 && !entry->is_attached);
    pool->of_page[page] = entry;
    pool->n_attached++;
    entry->is_attached = true;
    entry->page = page;
}

void ps_attachments_mark(ps_attachments *pool, int32_t id, bool is_kept)
{
    if (id == PS_NO_ATTACHMENT)
        return;
    ps_attachments_hold(pool, id);
    pool->all[id].is_kept = is_kept;
    ps_attachments_let_go(pool, id);
}

void ps_attachments_detach(ps_attachments *pool, int32_t id)
{
    if (id == PS_NO_ATTACHMENT)
        return;
    attachment *entry = &pool->all[id];
    assert(entry->is_attached);
    ps_attachments_hold(pool, id);
    entry->is_attached = entry->is_kept = false;
    pool->of_page[entry->page] = NULL;
    pool->n_attached--;
    ps_attachments_let_go(pool, id);
}
