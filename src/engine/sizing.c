#include "engine/sizing.h"

#include <math.h>

#include "engine/refusal.h"
#include "engine/saving.h"
#include "engine/window_sizes.h"

enum {
    /* Rows of logits that a step has room for, so that scoring a prompt is not one row a step. */
    SCORING_TILE_ROWS = 32,
    /* So that a count of positions in the cache fits in 32 bits. */
    MAX_PAGES = INT32_MAX / PS_PAGE_TOKENS - 1,
    /* What a CPU server's cache holds if it can: this many contexts, but at least this many tokens.
     */
    SERVER_CONTEXTS = 4,
    SERVER_TOKENS = 1 << 16,
    /* For `parallel` 0. */
    USUAL_SLOTS = 64,
    /* For `parallel` 0 and a plan that pools: prompts as short as this can still fill a step. */
    SHORT_PROMPT_TOKENS = 8,
    MAX_POOLED_SLOTS = 1024,
    /* Snapshots that let a chat roll on: of its prompt, of its reply, and one to save to. */
    FEW_SNAPSHOTS = 3,
    /* A server's snapshots or kept windows if they fit: this many for each slot, and for at least
     * this many. */
    SERVER_BRANCHES = 4,
    SERVER_CHATS = 16,
    /* The host keeps books on each snapshot, and on pages even if no op gives them any content. */
    MAX_SNAPSHOTS = 1 << 20,
    MAX_EMPTY_PAGES = 1 << 20,
};

/* The counts start at the least that the settings allow, and then grow one after the other. */
typedef struct {
    const ps_housing *housing;
    const ps_settings *settings;
    int64_t wanted_context;
    bool has_state, has_snapshots; /* a draft model's state goes into none */
    bool needs_whole_prompts;
    int32_t window; /* that may have pages of its own, or 0 */
    int32_t n_slots, n_snapshots, n_pages;
    int32_t n_spare_window_pages; /* beyond those of running sequences */
    size_t copy_bytes;
    size_t host_budget; /* of RAM beside a GPU */
} sizing;

static int32_t pages_for(int64_t n_tokens)
{
    return (int32_t)PS_MIN(PS_CEIL_DIV(n_tokens, PS_PAGE_TOKENS), MAX_PAGES);
}

int32_t ps_sizing_step_rows(const ps_settings *settings, const ps_backend *backend)
{
    const int64_t rows = settings->step_tokens ? settings->step_tokens : backend->step_rows;
    return (int32_t)PS_MAX(rows, settings->parallel);
}

static bool windows_slide(const sizing *sizes)
{
    return sizes->window > 0 && ps_window_share(sizes->window) < pages_for(sizes->wanted_context);
}

/* The first context comes with one window and a step's rows, and each further page with a window
 * page until every slot has a window. So short requests find as much room as in one pool. */
static int32_t window_pages(const sizing *sizes, int32_t max_rows)
{
    if (!windows_slide(sizes))
        return 0;
    const int64_t share = ps_window_share(sizes->window);
    const int64_t further = PS_MAX(sizes->n_pages - pages_for(sizes->wanted_context), 0);
    const int64_t running = PS_MIN(share + further, share * sizes->n_slots);
    return ps_window_pages_or_none(running + pages_for(max_rows) + sizes->n_spare_window_pages,
                                   sizes->n_pages);
}

static ps_limits limits_of(const sizing *sizes)
{
    const int32_t n_slots = sizes->n_slots;
    const int64_t context = PS_MIN(sizes->wanted_context, (int64_t)sizes->n_pages * PS_PAGE_TOKENS);
    const int32_t step_rows = ps_sizing_step_rows(sizes->settings, sizes->housing->device.backend);
    const int32_t decode_rows = n_slots * (sizes->housing->max_drafts + 1);
    const int64_t least_rows = PS_MAX(decode_rows, sizes->needs_whole_prompts ? context : 0);
    const int32_t max_rows = (int32_t)PS_MAX(PS_MIN(step_rows, context * n_slots), least_rows);
    return (ps_limits){.max_rows = max_rows,
                       .max_outputs = PS_MAX(decode_rows, PS_MIN(SCORING_TILE_ROWS, max_rows)),
                       .max_sequences = n_slots,
                       .max_positions = (int32_t)context,
                       .n_pages = sizes->n_pages,
                       .n_snapshots = sizes->n_snapshots,
                       .max_drafts = sizes->housing->max_drafts,
                       .copy_bytes = sizes->copy_bytes,
                       .n_window_pages = window_pages(sizes, max_rows)};
}

static ps_estimate estimate_of(const sizing *sizes, const ps_device_share *share)
{
    const ps_limits limits = limits_of(sizes);
    return ps_estimate_share(sizes->settings, share, &limits);
}

/* On the device, without headroom. Budgets are in the same terms. */
static size_t total_bytes(const sizing *sizes)
{
    return estimate_of(sizes, &sizes->housing->device).needed;
}

static size_t cache_bytes(const ps_housing *housing, const ps_limits *limits)
{
    return ps_estimate_share(housing->settings, &housing->device, limits).cache +
           ps_estimate_share(housing->settings, &housing->host, limits).cache;
}

static bool is_gpu(const sizing *sizes)
{
    return sizes->housing->device.backend->is_gpu;
}

/* Of one more of `count`, a member of `limits`. */
static size_t bytes_of_each(const sizing *sizes, ps_limits *limits, int32_t *count)
{
    enum { N_MORE = 64 }; /* so that a back end's rounding hardly counts */
    const size_t before = cache_bytes(sizes->housing, limits);
    *count += N_MORE;
    return (cache_bytes(sizes->housing, limits) - before) / N_MORE;
}

/* Of one slot's state, or one snapshot. */
static size_t state_bytes(const sizing *sizes)
{
    ps_limits limits = limits_of(sizes);
    return bytes_of_each(sizes, &limits, &limits.n_snapshots);
}

static size_t window_page_bytes(const sizing *sizes)
{
    ps_limits limits = limits_of(sizes);
    limits.n_window_pages = 1;
    return bytes_of_each(sizes, &limits, &limits.n_window_pages);
}

static size_t all_state_bytes(const sizing *sizes)
{
    return ((size_t)sizes->n_slots + sizes->n_snapshots) * state_bytes(sizes);
}

/* Raises `count`, a member of `sizes`, as far towards `most` as the total stays in the budget. */
static void grow(sizing *sizes, int32_t *count, int32_t most, size_t budget)
{
    int32_t fewest = *count;
    while (fewest < most) {
        *count = most - (most - fewest) / 2;
        if (total_bytes(sizes) <= budget &&
            estimate_of(sizes, &sizes->housing->host).needed <= sizes->host_budget)
            fewest = *count;
        else
            most = *count - 1;
    }
    *count = fewest;
}

/* A quarter on a GPU, and an eighth of RAM, which is other programs' too. */
static size_t spare_share(const sizing *sizes, size_t spare)
{
    return spare / (is_gpu(sizes) ? 4 : 8);
}

/* How many places a later prompt should be able to go on from. */
static int32_t wanted_branches(const sizing *sizes)
{
    return sizes->settings->is_serving ? SERVER_BRANCHES * PS_MAX(sizes->n_slots, SERVER_CHATS)
                                       : 2 * sizes->n_slots + 2;
}

/* Slots and snapshots may each take a share of what the least sizes leave. The first few snapshots
 * may take more. */
static void grow_states(sizing *sizes, size_t budget)
{
    const ps_settings *settings = sizes->settings;
    const size_t spare = budget - PS_MIN(budget, total_bytes(sizes));
    const size_t share = spare_share(sizes, spare);
    if (!settings->parallel)
        grow(sizes, &sizes->n_slots, USUAL_SLOTS, total_bytes(sizes) + share);
    if (settings->state_cache_mib.is_set || !sizes->has_snapshots)
        return;
    const size_t used = total_bytes(sizes);
    grow(sizes, &sizes->n_snapshots, FEW_SNAPSHOTS, used + spare / 2);
    grow(sizes, &sizes->n_snapshots, wanted_branches(sizes), used + share);
}

/* A server's prefix cache fills up in time, and RAM is other programs' too. Of what the weights and
 * states leave, the first context may take half, and the whole cache is raised to at most a
 * quarter.
 */
static void grow_pages_of_cpu_server(sizing *sizes, int32_t most, size_t budget)
{
    const ps_estimate least = estimate_of(sizes, &sizes->housing->device);
    const size_t fixed = least.weights + least.activations + all_state_bytes(sizes);
    const size_t spare = least.free - PS_MIN(least.free, fixed);
    const int32_t context = pages_for(sizes->wanted_context);
    grow(sizes, &sizes->n_pages, PS_MIN(context, most), PS_MIN(fixed + spare / 2, budget));
    grow(sizes, &sizes->n_pages, most, PS_MIN(fixed + spare / 4, budget));
}

static bool pages_have_content(const sizing *sizes)
{
    const ps_plan *plan = sizes->housing->plan;
    const ps_limits limits = {.n_window_pages = windows_slide(sizes)};
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (ps_op_has_pages(op) && !ps_op_has_window_pages(op, &limits))
            return true;
    return false;
}

static int32_t most_pages(const sizing *sizes)
{
    const ps_plan *plan = sizes->housing->plan;
    if (sizes->settings->cache_tokens)
        return sizes->n_pages;
    /* Prompts that pool leave with their last rows, so only one outlasts a step. */
    if (ps_plan_pool(plan)) {
        const int64_t rows = limits_of(sizes).max_rows, context = sizes->wanted_context;
        return pages_for((sizes->needs_whole_prompts ? PS_MAX(rows, context) : rows + context) +
                         (int64_t)sizes->n_slots * PS_PAGE_TOKENS);
    }
    /* A server's cache also keeps the prefixes of requests that have ended. */
    const int64_t n_contexts =
        PS_MAX(sizes->n_slots, sizes->settings->is_serving ? SERVER_CONTEXTS : 1);
    int32_t most = pages_for(PS_ROUND_UP(sizes->wanted_context, PS_PAGE_TOKENS) * n_contexts);
    if (sizes->settings->is_serving && !is_gpu(sizes))
        most =
            PS_MIN(most, pages_for(PS_MAX(SERVER_CONTEXTS * sizes->wanted_context, SERVER_TOKENS)));
    return pages_have_content(sizes) ? most : PS_MIN(most, MAX_EMPTY_PAGES);
}

/* Spare window pages hold a GPU's second step, and the windows before the places where prompts
 * branch. They get a share of the memory as snapshots do, and of the cache's positions. The first
 * window is what a chat's next turn needs, and may take more. */
static void grow_spare_windows(sizing *sizes, size_t budget)
{
    const ps_settings *settings = sizes->settings;
    const size_t page_bytes = PS_MAX(window_page_bytes(sizes), 1);
    const size_t n_free = (budget - PS_MIN(budget, total_bytes(sizes))) / page_bytes;
    const size_t n_ahead = (size_t)(sizes->housing->device.backend->steps_in_flight - 1) *
                           pages_for(limits_of(sizes).max_rows);
    const size_t each = ps_window_share(sizes->window) + pages_for(PS_QUESTION_TOKENS);
    const size_t first = PS_MIN(n_ahead + each, n_free / 2);
    const size_t n_kept = PS_MIN(each * wanted_branches(sizes), (size_t)most_pages(sizes) / 4);
    const size_t all = PS_MIN(n_ahead + n_kept, spare_share(sizes, n_free));
    const size_t wanted =
        settings->state_cache_mib.is_set
            ? n_ahead + ((size_t)settings->state_cache_mib.value << 20) / page_bytes
            : PS_MAX(first, all);
    grow(sizes, &sizes->n_spare_window_pages, (int32_t)PS_MIN(PS_MIN(wanted, n_free), MAX_PAGES),
         budget);
}

/* Dequantised copies take nothing from the first context, and come before further ones. */
static void grow_caches(sizing *sizes, size_t budget)
{
    const int32_t most = most_pages(sizes);
    if (sizes->settings->is_serving && !is_gpu(sizes)) {
        grow_pages_of_cpu_server(sizes, most, budget);
        return;
    }
    grow(sizes, &sizes->n_pages, PS_MIN(pages_for(sizes->wanted_context), most), budget);
    const size_t spare = budget - PS_MIN(budget, total_bytes(sizes));
    sizes->copy_bytes = PS_MIN((size_t)sizes->settings->dequant_cache_bytes, spare);
    grow(sizes, &sizes->n_pages, most, budget);
}

ps_status ps_sizing_check(const ps_settings *settings, const ps_plan *plan, ps_error *error)
{
    /* For llama-server it is the sum of all requests' contexts. */
    if (settings->ctx_size > plan->max_positions && !settings->is_serving)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "a context of %lld tokens is beyond the model's limit of %d, which "
                       "--rope-scale raises if the model has rope",
                       (long long)settings->ctx_size, plan->max_positions);
    if (settings->cache_tokens && settings->cache_tokens < settings->ctx_size)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "a cache of %lld tokens can't hold a context of %lld",
                       (long long)settings->cache_tokens, (long long)settings->ctx_size);
    return PS_OK;
}

static int32_t usual_slots(const ps_housing *housing)
{
    const int32_t step_rows = ps_sizing_step_rows(housing->settings, housing->device.backend);
    const int32_t n_short = ps_plan_pool(housing->plan) ? step_rows / SHORT_PROMPT_TOKENS : 0;
    return PS_MAX(PS_MIN(n_short, MAX_POOLED_SLOTS), USUAL_SLOTS);
}

static sizing least_sizes(const ps_housing *housing, int32_t default_context)
{
    const ps_settings *settings = housing->settings;
    const ps_plan *plan = housing->plan;
    const int64_t context =
        settings->ctx_size ? PS_MIN(settings->ctx_size, plan->max_positions) : plan->max_positions;
    const int64_t n_tokens = settings->cache_tokens ? settings->cache_tokens
                             : settings->ctx_size   ? settings->ctx_size
                                                    : PS_MIN(context, default_context);
    sizing sizes = {.housing = housing,
                    .settings = settings,
                    .wanted_context = context,
                    .has_state = ps_plan_count(plan, PS_OP_MIXER) > 0,
                    .has_snapshots = ps_part_count(ps_plan_part(plan, false), PS_OP_MIXER) > 0,
                    .needs_whole_prompts = ps_plan_needs_whole_prompts(plan),
                    .window = settings->swa_full ? 0 : ps_plan_paged_window(plan),
                    .n_slots = (int32_t)settings->parallel,
                    .n_pages = pages_for(n_tokens)};
    sizes.has_snapshots &= !sizes.needs_whole_prompts;
    if (!settings->parallel)
        sizes.n_slots = sizes.has_state ? 1 : usual_slots(housing);
    if (sizes.has_snapshots && settings->state_cache_mib.is_set) {
        const size_t room = (size_t)settings->state_cache_mib.value << 20;
        const size_t each = state_bytes(&sizes);
        sizes.n_snapshots = (int32_t)PS_MIN(room / PS_MAX(each, 1), MAX_SNAPSHOTS);
    }
    return sizes;
}

ps_limits ps_sizing_least(const ps_housing *housing, int32_t context)
{
    const sizing sizes = least_sizes(housing, context);
    return limits_of(&sizes);
}

static bool fits_with_headroom(const sizing *sizes)
{
    const ps_estimate device = estimate_of(sizes, &sizes->housing->device);
    const ps_estimate host = estimate_of(sizes, &sizes->housing->host);
    return device.total <= device.free && host.total <= host.free;
}

int32_t ps_sizing_largest_context(const ps_housing *housing, int32_t n_sequences)
{
    sizing sizes = least_sizes(housing, PS_SMALLEST_CONTEXT);
    int32_t longest = 0, most = housing->plan->max_positions;
    while (longest < most) {
        const int32_t context = most - (most - longest) / 2;
        sizes.wanted_context = context;
        sizes.n_pages = pages_for(PS_ROUND_UP(sizes.wanted_context, PS_PAGE_TOKENS) * n_sequences);
        if (fits_with_headroom(&sizes))
            longest = context;
        else
            most = context - 1;
    }
    return longest;
}

static void log_states(const sizing *sizes)
{
    const ps_settings *settings = sizes->settings;
    const double megabytes = state_bytes(sizes) / 1e6;
    const bool is_off = settings->state_cache_mib.is_set && settings->state_cache_mib.value == 0;
    if (settings->is_serving)
        ps_log(settings, "state: %.1f MB for each of %d requests at once and %d snapshots",
               megabytes, sizes->n_slots, sizes->n_snapshots);
    if (!settings->parallel && sizes->n_slots < USUAL_SLOTS)
        ps_log(settings, "parallel: %d of the usual %d, to suit the free memory", sizes->n_slots,
               USUAL_SLOTS);
    if (sizes->has_snapshots && sizes->n_snapshots == 0 && !is_off)
        ps_log(settings, "no prefix cache: a snapshot of %.1f MB doesn't fit in %s", megabytes,
               settings->state_cache_mib.is_set ? "--state-cache-mib" : "memory");
}

static size_t roomy_budget(const ps_settings *settings, const ps_estimate *estimate)
{
    return (size_t)fmin((double)estimate->free / settings->headroom_factor.value, 0x1p62);
}

static size_t halfway_budget(const ps_estimate *estimate)
{
    return estimate->needed + (estimate->free - PS_MIN(estimate->free, estimate->needed)) / 2;
}

/* A useful context comes before the headroom. Of RAM, which is other programs' too, it may take
 * half of what is left. */
static void grow_to_useful_context(sizing *sizes)
{
    const ps_estimate device = estimate_of(sizes, &sizes->housing->device);
    const ps_estimate host = estimate_of(sizes, &sizes->housing->host);
    const size_t budget = is_gpu(sizes) ? device.free - device.free / 100 : halfway_budget(&device);
    const int32_t wanted = pages_for(PS_MIN(sizes->wanted_context, PS_USEFUL_CONTEXT));
    sizes->host_budget = halfway_budget(&host);
    grow(sizes, &sizes->n_pages, PS_MIN(wanted, most_pages(sizes)), budget);
}

/* A model that is past its headroom already still needs snapshots or kept windows for a chat. */
static void grow_all(sizing *sizes)
{
    grow_to_useful_context(sizes);
    const ps_estimate device = estimate_of(sizes, &sizes->housing->device);
    const size_t budget = roomy_budget(sizes->settings, &device);
    const size_t chat_budget = device.total <= device.free ? budget : halfway_budget(&device);
    if (sizes->has_state) {
        grow_states(sizes, chat_budget);
        log_states(sizes);
    }
    if (windows_slide(sizes))
        grow_spare_windows(sizes, chat_budget);
    const ps_estimate host = estimate_of(sizes, &sizes->housing->host);
    sizes->host_budget = PS_MIN(sizes->host_budget, roomy_budget(sizes->settings, &host));
    grow_caches(sizes, budget);
}

ps_status ps_sizing_choose(const ps_housing *housing, ps_limits *limits, ps_error *error)
{
    const ps_settings *settings = housing->settings;
    const int32_t model_context = housing->plan->max_positions;
    PS_TRY(ps_sizing_check(settings, housing->plan, error));
    sizing sizes = least_sizes(housing, PS_SMALLEST_CONTEXT);
    *limits = limits_of(&sizes);
    if (!settings->force)
        PS_TRY(ps_refuse_unless_fits(housing, limits, error));
    grow_all(&sizes);
    *limits = limits_of(&sizes);
    /* Where every layer slides, further pages cost nothing, and let more long sequences run. */
    if (limits->n_window_pages > 0 && !pages_have_content(&sizes))
        limits->n_pages = PS_MAX(limits->n_pages, most_pages(&sizes));
    ps_warn_unless_roomy(housing, limits);

    if (settings->is_serving && limits->n_window_pages > 0)
        ps_log(settings, "windows: layers that see %d tokens have a cache of %lld", sizes.window,
               (long long)limits->n_window_pages * PS_PAGE_TOKENS);
    if (settings->ctx_size > sizes.wanted_context)
        ps_log(settings, "context: the model's limit of %d tokens; -c %lld only sizes the cache",
               model_context, (long long)settings->ctx_size);
    if (limits->max_positions < sizes.wanted_context)
        ps_log(settings, "context: %d of the model's %d tokens, as much as fits in %s",
               limits->max_positions, model_context,
               settings->cache_tokens ? "the cache" : "memory");
    return PS_OK;
}
