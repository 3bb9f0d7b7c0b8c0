/* Which of the back end's snapshots holds the mixers' state at the end of which page, and which
 * makes way for the next. Only cache.c drives it. */
#ifndef PS_CACHE_SNAPSHOTS_H
#define PS_CACHE_SNAPSHOTS_H

#include <stdbool.h>
#include <stdint.h>

enum { PS_NO_SNAPSHOT = -1 };

/* What becomes of a snapshot once a later one lies on the same run of pages. */
typedef enum {
    PS_SNAPSHOT_ROLLING,  /* it is dropped */
    PS_SNAPSHOT_WAYPOINT, /* it stays only while there is room to spare */
    PS_SNAPSHOT_LASTING,  /* nothing; any that a prompt has matched is of this kind */
} ps_snapshot_kind;

typedef struct {
    int32_t n_stored;  /* on a page */
    int32_t n_in_use;  /* being saved, or pinned */
    int64_t n_evicted; /* to make way for another, ever; superseded ones don't count */
} ps_snapshot_counts;

typedef struct ps_snapshots ps_snapshots;

/* NULL without memory. */
ps_snapshots *ps_snapshots_create(int32_t n_snapshots, int32_t n_pages);
void ps_snapshots_destroy(ps_snapshots *pool);
ps_snapshot_counts ps_snapshots_count(const ps_snapshots *pool);

/* The page's snapshot, or PS_NO_SNAPSHOT. */
int32_t ps_snapshots_find(const ps_snapshots *pool, int32_t page);

/* One to save to, or PS_NO_SNAPSHOT if all are in use. It is later attached or discarded. */
int32_t ps_snapshots_claim(ps_snapshots *pool);
/* A page that has one already keeps that. */
void ps_snapshots_attach(ps_snapshots *pool, int32_t id, int32_t page, ps_snapshot_kind kind);
void ps_snapshots_discard(ps_snapshots *pool, int32_t id);

/* These take one that is on a page. A pinned one is neither claimed nor dropped. */
void ps_snapshots_pin(ps_snapshots *pool, int32_t id);
void ps_snapshots_unpin(ps_snapshots *pool, int32_t id);
void ps_snapshots_supersede(ps_snapshots *pool, int32_t id);
void ps_snapshots_drop(ps_snapshots *pool, int32_t id);

#endif
