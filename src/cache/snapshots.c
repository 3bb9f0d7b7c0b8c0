/* A snapshot is an attachment that is held while it is saved to or pinned, and kept until it is
 * superseded. */
#include "cache/snapshots.h"

#include <stdlib.h>

#include "base/memory.h"
#include "cache/attachments.h"

_Static_assert((int)PS_NO_SNAPSHOT == (int)PS_NO_ATTACHMENT, "ids are passed on as they are");

struct ps_snapshots {
    ps_attachments *attachments;
    ps_snapshot_kind kinds[]; /* [n_snapshots] */
};

ps_snapshots *ps_snapshots_create(int32_t n_snapshots, int32_t n_pages)
{
    ps_snapshots *pool = calloc(1, sizeof *pool + n_snapshots * sizeof *pool->kinds);
    if (!pool)
        return NULL;
    pool->attachments = ps_attachments_create(n_snapshots, n_pages);
    if (pool->attachments)
        return pool;
    free(pool);
    return NULL;
}

void ps_snapshots_destroy(ps_snapshots *pool)
{
    if (pool)
        ps_attachments_destroy(pool->attachments);
    free(pool);
}

ps_snapshot_counts ps_snapshots_count(const ps_snapshots *pool)
{
    const ps_attachment_counts counts = ps_attachments_count(pool->attachments);
    return (ps_snapshot_counts){
        .n_stored = counts.n_attached, .n_in_use = counts.n_held, .n_evicted = counts.n_kept_taken};
}

int32_t ps_snapshots_find(const ps_snapshots *pool, int32_t page)
{
    return ps_attachments_find(pool->attachments, page);
}

int32_t ps_snapshots_claim(ps_snapshots *pool)
{
    const bool has_free = ps_attachments_count(pool->attachments).n_free > 0;
    return has_free ? ps_attachments_take(pool->attachments) : PS_NO_SNAPSHOT;
}

void ps_snapshots_attach(ps_snapshots *pool, int32_t id, int32_t page, ps_snapshot_kind kind)
{
    ps_attachments_attach(pool->attachments, id, page);
    const int32_t attached = ps_snapshots_find(pool, page);
    pool->kinds[attached] = attached == id ? kind : PS_MAX(pool->kinds[attached], kind);
    ps_attachments_mark(pool->attachments, attached, /*is_kept=*/true);
    ps_attachments_let_go(pool->attachments, id);
}

void ps_snapshots_discard(ps_snapshots *pool, int32_t id)
{
    ps_attachments_let_go(pool->attachments, id);
}

void ps_snapshots_pin(ps_snapshots *pool, int32_t id)
{
    pool->kinds[id] = PS_SNAPSHOT_LASTING;
    ps_attachments_hold(pool->attachments, id);
    ps_attachments_mark(pool->attachments, id, /*is_kept=*/true);
}

void ps_snapshots_unpin(ps_snapshots *pool, int32_t id)
{
    ps_attachments_let_go(pool->attachments, id);
}

void ps_snapshots_supersede(ps_snapshots *pool, int32_t id)
{
    if (pool->kinds[id] == PS_SNAPSHOT_ROLLING)
        ps_snapshots_drop(pool, id);
    else if (pool->kinds[id] == PS_SNAPSHOT_WAYPOINT)
        ps_attachments_mark(pool->attachments, id, /*is_kept=*/false);
}

void ps_snapshots_drop(ps_snapshots *pool, int32_t id)
{
    ps_attachments_detach(pool->attachments, id);
}
