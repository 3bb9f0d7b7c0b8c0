#include "engine/window_sizes.h"

int32_t ps_part_window(ps_part part)
{
    int32_t window = 0;
    for (const ps_op *op = part.begin; op < part.end; op++)
        if (op->kind == PS_OP_ATTENTION)
            window = PS_MAX(window, op->attention.window);
    return window;
}

int32_t ps_plan_paged_window(const ps_plan *plan)
{
    const ps_part drafter = ps_plan_part(plan, true);
    const int32_t of_target = ps_part_window(ps_plan_part(plan, false));
    const int32_t of_drafter = ps_part_window(drafter);
    /* After a match, these drafters run rows that lie before it. */
    const bool goes_back =
        plan->drafter == PS_DRAFTER_MTP || ps_part_count(drafter, PS_OP_MIXER) > 0;
    if (of_target == 0 || ps_plan_needs_whole_prompts(plan) || (of_drafter > 0 && goes_back))
        return 0;
    return PS_MAX(of_target, of_drafter);
}
