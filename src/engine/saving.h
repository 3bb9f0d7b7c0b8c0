/* Where a sequence saves snapshots of its mixers' state, and before where its window pages are
 * worth keeping. All places are ends of pages. */
#ifndef PS_ENGINE_SAVING_H
#define PS_ENGINE_SAVING_H

#include "cache/cache.h"

/* Window pages are kept for prompts that part from this one up to so many tokens before its
 * prompt_end, as another question about the same text does. */
enum { PS_QUESTION_TOKENS = 8 * PS_PAGE_TOKENS };

/* The positions from which later prompts are likely to go on. One that is 0 is not wanted. */
typedef struct {
    int32_t fork;       /* where this prompt parts from an earlier one; before prompt_end */
    int32_t prompt_end; /* a little before it, where a chat's next turn parts from this one */
    int32_t n_prompt;
} ps_save_points;

/* For a sequence that starts with `n_cached` positions. `fork` is what ps_cache_match gave. */
ps_save_points ps_saving_points(int32_t n_prompt, int32_t n_cached, int32_t fork);
/* For ps_page_table.branches. */
void ps_saving_branches(const ps_save_points *points, int32_t n_cached,
                        ps_branch branches[PS_BRANCHES]);
/* How many of `n_rows` from `first` a span should take, since it can save only once. */
int32_t ps_saving_rows(const ps_save_points *points, int32_t first, int32_t n_rows);
/* The position that a span should save, or 0. */
int32_t ps_saving_position(const ps_save_points *points, const ps_span *span, bool in_replies);
ps_snapshot_kind ps_saving_kind(const ps_save_points *points, int32_t position);

#endif
