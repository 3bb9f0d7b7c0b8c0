#include "engine/placing.h"

#include <stdio.h>

#include "engine/sizing.h"

ps_housing ps_housing_with(ps_housing housing, const ps_split *split)
{
    housing.device.plan = split ? &split->device : housing.plan;
    housing.host.plan = split ? &split->host : NULL;
    return housing;
}

/* From 0 to twice the model's layers, each stage leaves less on the GPU. */
static ps_placement placement_at(const ps_housing *housing, int32_t stage)
{
    const ps_settings *settings = housing->settings;
    const int32_t n_layers = ps_plan_layers(housing->plan);
    ps_placement placement = {PS_MAX(stage - n_layers, 0), PS_MIN(stage, n_layers)};
    if (settings->gpu_layers >= 0)
        placement.n_layers = (int32_t)PS_MAX(n_layers - settings->gpu_layers, 0);
    if (settings->cpu_expert_layers >= 0)
        placement.n_expert_layers = (int32_t)settings->cpu_expert_layers;
    return placement;
}

bool ps_placing_needs_host(const ps_housing *housing)
{
    if (!housing->device.backend->ops->offload)
        return false;
    const ps_placement asked = placement_at(housing, 0);
    const ps_limits limits = ps_sizing_least(housing, PS_USEFUL_CONTEXT);
    const ps_estimate whole = ps_estimate_share(housing->settings, &housing->device, &limits);
    return asked.n_layers > 0 || asked.n_expert_layers > 0 || whole.needed > whole.free;
}

typedef struct {
    int32_t context; /* unless the settings give one */
    bool with_headroom;
} aim;

typedef struct {
    bool device, host;
} verdict;

static ps_status try_stage(const ps_housing *housing, int32_t stage, aim goal, verdict *fits,
                           ps_error *error)
{
    ps_split *split;
    PS_TRY(ps_split_create(housing->plan, placement_at(housing, stage), &split, error));
    const ps_housing parts = ps_housing_with(*housing, split);
    const ps_limits limits = ps_sizing_least(&parts, goal.context);
    const ps_estimate device = ps_estimate_share(housing->settings, &parts.device, &limits);
    const ps_estimate host = ps_estimate_share(housing->settings, &parts.host, &limits);
    ps_split_destroy(split);
    fits->device = (goal.with_headroom ? device.total : device.needed) <= device.free;
    fits->host = host.needed <= host.free;
    return PS_OK;
}

/* The first stage at which the GPU's part fits, or else the last. */
static ps_status find_stage(const ps_housing *housing, aim goal, int32_t *stage, verdict *fits,
                            ps_error *error)
{
    int32_t last = 2 * ps_plan_layers(housing->plan);
    for (*stage = 0; *stage < last;) {
        const int32_t middle = (*stage + last) / 2;
        PS_TRY(try_stage(housing, middle, goal, fits, error));
        if (fits->device)
            last = middle;
        else
            *stage = middle + 1;
    }
    return try_stage(housing, *stage, goal, fits, error);
}

ps_status ps_placing_choose(const ps_housing *housing, ps_split **split, ps_error *error)
{
    const aim roomy = {PS_USEFUL_CONTEXT, true}, tight = {PS_SMALLEST_CONTEXT, false};
    int32_t stage = 0;
    verdict fits;
    PS_TRY(try_stage(housing, stage, (aim){PS_USEFUL_CONTEXT, false}, &fits, error));
    if (!fits.device) {
        PS_TRY(find_stage(housing, roomy, &stage, &fits, error));
        if (!fits.device || !fits.host)
            PS_TRY(find_stage(housing, tight, &stage, &fits, error));
    }
    /* If nothing helps, the refusal should be of what was asked for. */
    return ps_split_create(housing->plan, placement_at(housing, fits.device ? stage : 0), split,
                           error);
}

ps_placement_words ps_placement_describe(ps_placement placement)
{
    const int32_t n_layers = placement.n_layers, n_more = placement.n_expert_layers - n_layers;
    const char *noun = (n_layers ? n_layers : n_more) == 1 ? "layer" : "layers";
    ps_placement_words words;
    if (n_layers == 0)
        snprintf(words.text, sizeof words.text, "the experts of %d %s", n_more, noun);
    else if (n_more <= 0)
        snprintf(words.text, sizeof words.text, "%d %s", n_layers, noun);
    else
        snprintf(words.text, sizeof words.text, "%d %s and the experts of %d more", n_layers, noun,
                 n_more);
    return words;
}
