#include "engine/saving.h"

#include "base/memory.h"

enum {
    /* A chat template's last tokens open the reply, and the next turn may render them otherwise. */
    PROMPT_TAIL_TOKENS = 16,
    /* A snapshot that saves less work than this isn't worth the one that it evicts. */
    LEAST_GAIN_TOKENS = 2 * PS_PAGE_TOKENS,
    /* What a long prompt loses at most, beside its last step, if it is cancelled or pre-empted. */
    WAYPOINT_TOKENS = 8 * PS_PAGE_TOKENS,
};

static int32_t round_down(int32_t position, int32_t unit)
{
    return position / unit * unit;
}

ps_save_points ps_saving_points(int32_t n_prompt, int32_t n_cached, int32_t fork)
{
    ps_save_points points = {
        .prompt_end = round_down(PS_MAX(n_prompt - PROMPT_TAIL_TOKENS, 0), PS_PAGE_TOKENS),
        .n_prompt = n_prompt};
    if (fork - n_cached < LEAST_GAIN_TOKENS || fork >= points.prompt_end)
        return points;
    if (points.prompt_end - fork < LEAST_GAIN_TOKENS)
        points.prompt_end = fork; /* one serves for both */
    else
        points.fork = fork;
    return points;
}

void ps_saving_branches(const ps_save_points *points, int32_t n_cached,
                        ps_branch branches[PS_BRANCHES])
{
    branches[0] = (ps_branch){n_cached, n_cached};
    branches[1] = (ps_branch){PS_MAX(points->prompt_end - PS_QUESTION_TOKENS, 0), points->n_prompt};
    branches[2] = (ps_branch){points->fork, points->fork};
}

int32_t ps_saving_rows(const ps_save_points *points, int32_t first, int32_t n_rows)
{
    const bool holds_both = first < points->fork && points->prompt_end <= first + n_rows;
    return holds_both ? points->prompt_end - PS_PAGE_TOKENS - first : n_rows;
}

int32_t ps_saving_position(const ps_save_points *points, const ps_span *span, bool in_replies)
{
    const int32_t first = span->first_position;
    const int32_t end = first + span->n_rows - span->state.n_tentative;
    const int32_t waypoint = round_down(end, WAYPOINT_TOKENS);
    const int32_t page_end = round_down(end, PS_PAGE_TOKENS);
    const int32_t best_first[] = {
        points->fork,
        points->prompt_end,
        waypoint < points->prompt_end ? waypoint : 0,
        in_replies && page_end > points->n_prompt ? page_end : 0,
    };
    for (size_t i = 0; i < PS_COUNT(best_first); i++)
        if (first < best_first[i] && best_first[i] <= end)
            return best_first[i];
    return 0;
}

ps_snapshot_kind ps_saving_kind(const ps_save_points *points, int32_t position)
{
    if (position == points->fork || position == points->prompt_end)
        return PS_SNAPSHOT_LASTING;
    return position < points->prompt_end ? PS_SNAPSHOT_WAYPOINT : PS_SNAPSHOT_ROLLING;
}
