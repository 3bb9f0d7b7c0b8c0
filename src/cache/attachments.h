/* A pool of things that may each be attached to one published page of the cache: the pages of
 * attention with a sliding window, or snapshots of the mixers' state. It knows who holds each, and
 * which makes way for the next. Here an `id` is one of those things. */
#ifndef PS_CACHE_ATTACHMENTS_H
#define PS_CACHE_ATTACHMENTS_H

#include <stdbool.h>
#include <stdint.h>

enum { PS_NO_ATTACHMENT = -1 };

typedef struct ps_attachments ps_attachments;

typedef struct {
    int32_t n_free; /* that nobody holds, whatever their content */
    int32_t n_held, n_attached;
    int64_t n_kept_taken; /* kept ones that have had to make way, ever */
} ps_attachment_counts;

/* NULL without memory. */
ps_attachments *ps_attachments_create(int32_t count, int32_t n_pages);
void ps_attachments_destroy(ps_attachments *pool);
ps_attachment_counts ps_attachments_count(const ps_attachments *pool);

/* The page's attachment, or PS_NO_ATTACHMENT. */
int32_t ps_attachments_find(const ps_attachments *pool, int32_t page);

/* Holds a free one, to be written. There must be one. */
int32_t ps_attachments_take(ps_attachments *pool);
/* Holds one that was found, to be read. */
void ps_attachments_hold(ps_attachments *pool, int32_t id);
void ps_attachments_let_go(ps_attachments *pool, int32_t id);

/* Ties a held one to the page, unless that has one already. */
void ps_attachments_attach(ps_attachments *pool, int32_t id, int32_t page);
/* These two do nothing for PS_NO_ATTACHMENT. A kept one outlasts all that aren't. Either way it
 * now outlasts those of its kind that were marked or let go of before. */
void ps_attachments_mark(ps_attachments *pool, int32_t id, bool is_kept);
void ps_attachments_detach(ps_attachments *pool, int32_t id);

#endif
