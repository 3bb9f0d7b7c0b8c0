#include "engine/refusal.h"

#include <stdio.h>

#include "engine/window_sizes.h"
#include "format/hub.h"

/* The longest context, in whole pages, with which the share would load; 0 if none. */
static int32_t context_that_loads(const ps_settings *settings, const ps_device_share *share,
                                  ps_limits limits)
{
    const int32_t context = limits.max_positions, n_window_pages = limits.n_window_pages;
    int32_t n_pages = 0;
    for (int32_t most = limits.n_pages; n_pages < most;) {
        limits.n_pages = most - (most - n_pages) / 2;
        limits.max_positions = PS_MIN(context, limits.n_pages * PS_PAGE_TOKENS);
        limits.n_window_pages = ps_window_pages_or_none(n_window_pages, limits.n_pages);
        if (ps_estimate_share(settings, share, &limits).needed <= share->free_bytes)
            n_pages = limits.n_pages;
        else
            most = limits.n_pages - 1;
    }
    return n_pages * PS_PAGE_TOKENS;
}

static void advise(const ps_housing *housing, const ps_device_share *share, const ps_limits *limits,
                   const size_t *groups, ps_buffer *advice)
{
    const ps_settings *settings = housing->settings;
    const ps_estimate estimate = ps_estimate_share(settings, share, limits);
    const size_t lacking = estimate.needed - estimate.free;
    const int32_t context = context_that_loads(settings, share, *limits);
    const bool is_16_bit =
        settings->key_type == PS_CACHE_F16 && settings->value_type == PS_CACHE_F16;
    if (context > 0)
        ps_buffer_printf(advice, "a %s of at most %d tokens, ",
                         settings->cache_tokens ? "cache" : "context (-c)", context);
    if (is_16_bit && (groups[PS_GROUP_KV] + groups[PS_GROUP_WINDOWS]) * 2 / 5 >= lacking)
        ps_buffer_printf(advice, "-ctk q8_0 -ctv q8_0, ");
    if (settings->swa_full && ps_plan_paged_window(housing->plan) > 0)
        ps_buffer_printf(advice, "no --swa-full, ");
    if (limits->n_snapshots > 0)
        ps_buffer_printf(advice, "a smaller --state-cache-mib, ");
    if (limits->max_sequences > 1)
        ps_buffer_printf(advice, "fewer requests at once, ");
    if (estimate.activations > lacking)
        ps_buffer_printf(advice, "a smaller --step-tokens, ");
    if (housing->plan->drafter)
        ps_buffer_printf(advice, "--speculate off, ");
    if (housing->plan->n_ranks)
        ps_buffer_printf(advice, "more ranks on more %s, ",
                         share->backend->is_gpu ? "GPUs" : "machines");
    else if (share->backend->is_gpu &&
             (settings->gpu_layers > 1 || settings->cpu_expert_layers >= 0))
        ps_buffer_printf(advice, "more layers on the CPU (-ngl, --n-cpu-moe), ");
    if (share->backend->is_gpu)
        ps_buffer_printf(advice, "the CPU alone (--device cpu), ");
    if (share == &housing->device && share->free_bytes == (size_t)settings->device_bytes)
        ps_buffer_printf(advice, "a higher --device-memory, ");
    ps_buffer_printf(advice, "%sa smaller or more quantised model", advice->size ? "or " : "");
}

static ps_status refuse_share(const ps_housing *housing, const ps_device_share *share,
                              const ps_limits *limits, ps_error *error)
{
    const ps_estimate estimate = ps_estimate_share(housing->settings, share, limits);
    if (estimate.needed <= estimate.free)
        return PS_OK;
    size_t groups[PS_CACHE_GROUPS];
    PS_TRY(ps_estimate_groups(share, limits, groups, error));
    const size_t states = groups[PS_GROUP_STATES];
    char state_words[96] = "";
    if (states)
        snprintf(state_words, sizeof state_words, "states of %d requests and %d snapshots %s, ",
                 limits->max_sequences, limits->n_snapshots, ps_hub_size_words(states).text);
    ps_buffer advice = {0};
    advise(housing, share, limits, groups, &advice);
    ps_error_set(error, PS_ERROR_MEMORY,
                 "not enough memory on %s%s: %s needed (weights %s, cache of %d tokens %s, "
                 "%sactivations %s), %s available; try %s; --force loads it anyway",
                 share->backend->description,
                 share == &housing->host  ? " for what the GPU can't hold"
                 : housing->plan->n_ranks ? ", for each rank"
                                          : "",
                 ps_hub_size_words(estimate.needed).text, ps_hub_size_words(estimate.weights).text,
                 limits->n_pages * PS_PAGE_TOKENS, ps_hub_size_words(estimate.cache - states).text,
                 state_words, ps_hub_size_words(estimate.activations).text,
                 ps_hub_size_words(estimate.free).text, advice.failed ? "less" : advice.data);
    ps_buffer_free(&advice);
    return PS_ERROR_MEMORY;
}

ps_status ps_refuse_unless_fits(const ps_housing *housing, const ps_limits *limits, ps_error *error)
{
    PS_TRY(refuse_share(housing, &housing->device, limits, error));
    return refuse_share(housing, &housing->host, limits, error);
}

static void warn_of_share(const ps_settings *settings, const ps_device_share *share,
                          const ps_limits *limits)
{
    const ps_estimate estimate = ps_estimate_share(settings, share, limits);
    if (estimate.total > estimate.free)
        ps_log(settings, "warning: the model %s on %s: %s needed, %s with headroom, %s available",
               estimate.needed > estimate.free ? "doesn't fit" : "fits only without headroom",
               share->backend->description, ps_hub_size_words(estimate.needed).text,
               ps_hub_size_words(estimate.total).text, ps_hub_size_words(estimate.free).text);
}

void ps_warn_unless_roomy(const ps_housing *housing, const ps_limits *limits)
{
    warn_of_share(housing->settings, &housing->device, limits);
    warn_of_share(housing->settings, &housing->host, limits);
}
