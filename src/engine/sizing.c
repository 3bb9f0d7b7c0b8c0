#include "engine/sizing.h"

#include <stdio.h>

enum {
    /* A model with room for less context than this is refused, unless the settings ask for less. */
    SMALLEST_DEFAULT_CONTEXT = 512,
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
    /* Snapshots that let a chat roll on: of its prompt, of its reply, and one to save to. */
    FEW_SNAPSHOTS = 3,
    /* A server's snapshots if they fit: this many for each slot, and for at least this many. */
    SERVER_SNAPSHOTS = 4,
    SERVER_CHATS = 16,
    /* The host keeps books on each snapshot, and on pages even if no op gives them any content. */
    MAX_SNAPSHOTS = 1 << 20,
    MAX_EMPTY_PAGES = 1 << 20,
};

/* The counts start at the least that the settings allow, and then grow one after the other. */
typedef struct {
    const ps_settings *settings;
    const ps_backend *backend;
    const ps_plan *plan;
    int64_t wanted_context;
    int32_t max_drafts;
    bool has_state, has_snapshots; /* a draft model's state goes into none */
    int32_t n_slots, n_snapshots, n_pages;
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

static ps_limits limits_of(const sizing *sizes)
{
    const int32_t n_slots = sizes->n_slots;
    const int64_t context = PS_MIN(sizes->wanted_context, (int64_t)sizes->n_pages * PS_PAGE_TOKENS);
    const int32_t step_rows = ps_sizing_step_rows(sizes->settings, sizes->backend);
    const int32_t decode_rows = n_slots * (sizes->max_drafts + 1);
    const int32_t max_rows = (int32_t)PS_MAX(PS_MIN(step_rows, context * n_slots), decode_rows);
    return (ps_limits){.max_rows = max_rows,
                       .max_outputs = PS_MAX(decode_rows, PS_MIN(SCORING_TILE_ROWS, max_rows)),
                       .max_sequences = n_slots,
                       .max_positions = (int32_t)context,
                       .n_pages = sizes->n_pages,
                       .n_snapshots = sizes->n_snapshots,
                       .max_drafts = sizes->max_drafts};
}

static ps_footprint footprint_of(const sizing *sizes)
{
    const ps_limits limits = limits_of(sizes);
    return sizes->backend->ops->footprint(sizes->backend, sizes->plan, &limits);
}

static size_t total_bytes(const sizing *sizes)
{
    const ps_footprint footprint = footprint_of(sizes);
    return footprint.weights + footprint.cache + footprint.scratch;
}

/* Of one slot's state, or one snapshot. */
static size_t state_bytes(const sizing *sizes)
{
    enum { N_MORE = 64 }; /* so that a back end's rounding hardly counts */
    sizing larger = *sizes;
    larger.n_snapshots += N_MORE;
    return (footprint_of(&larger).cache - footprint_of(sizes).cache) / N_MORE;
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
        if (total_bytes(sizes) <= budget)
            fewest = *count;
        else
            most = *count - 1;
    }
    *count = fewest;
}

/* Of what the least sizes leave, slots and snapshots may each take a quarter on a GPU, and an
 * eighth of RAM, which is other programs' too. The first few snapshots may take more. */
static void grow_states(sizing *sizes, size_t budget)
{
    const ps_settings *settings = sizes->settings;
    const size_t spare = budget - PS_MIN(budget, total_bytes(sizes));
    const size_t share = spare / (sizes->backend->is_gpu ? 4 : 8);
    if (!settings->parallel)
        grow(sizes, &sizes->n_slots, USUAL_SLOTS, total_bytes(sizes) + share);
    if (settings->state_cache_mib.is_set || !sizes->has_snapshots)
        return;
    const int32_t wanted = settings->is_serving
                               ? SERVER_SNAPSHOTS * PS_MAX(sizes->n_slots, SERVER_CHATS)
                               : 2 * sizes->n_slots + 2;
    const size_t used = total_bytes(sizes);
    grow(sizes, &sizes->n_snapshots, FEW_SNAPSHOTS, used + spare / 2);
    grow(sizes, &sizes->n_snapshots, wanted, used + share);
}

/* A server's prefix cache fills up in time, and RAM is other programs' too. Of what the weights and
 * states leave, the first context may take half, and the whole cache is raised to at most a
 * quarter.
 */
static void grow_pages_of_cpu_server(sizing *sizes, int32_t most, size_t free_bytes)
{
    const size_t fixed = footprint_of(sizes).weights + all_state_bytes(sizes);
    const size_t spare = free_bytes - PS_MIN(free_bytes, fixed);
    const int32_t context = pages_for(sizes->wanted_context);
    const int32_t wanted =
        pages_for(PS_MAX(SERVER_CONTEXTS * sizes->wanted_context, SERVER_TOKENS));
    grow(sizes, &sizes->n_pages, PS_MIN(context, most), fixed + spare / 2);
    grow(sizes, &sizes->n_pages, PS_MIN(wanted, most), fixed + spare / 4);
}

static void grow_pages(sizing *sizes, size_t budget, size_t free_bytes)
{
    const bool is_serving = sizes->settings->is_serving;
    /* A server's cache also keeps the prefixes of requests that have ended. */
    const int64_t n_contexts = PS_MAX(sizes->n_slots, is_serving ? SERVER_CONTEXTS : 1);
    int32_t most = pages_for(PS_ROUND_UP(sizes->wanted_context, PS_PAGE_TOKENS) * n_contexts);
    if (ps_plan_count(sizes->plan, PS_OP_ATTENTION) + ps_plan_count(sizes->plan, PS_OP_LATENT) == 0)
        most = PS_MIN(most, MAX_EMPTY_PAGES);
    if (is_serving && !sizes->backend->is_gpu)
        grow_pages_of_cpu_server(sizes, most, free_bytes);
    else
        grow(sizes, &sizes->n_pages, most, budget);
}

static ps_status check_settings(const ps_settings *settings, const ps_plan *plan, ps_error *error)
{
    /* For llama-server it is the sum of all requests' contexts. */
    if (settings->ctx_size > plan->max_positions && !settings->is_serving)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "a context of %lld tokens is beyond the model's limit of %d",
                       (long long)settings->ctx_size, plan->max_positions);
    if (settings->cache_tokens && settings->cache_tokens < settings->ctx_size)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "a cache of %lld tokens can't hold a context of %lld",
                       (long long)settings->cache_tokens, (long long)settings->ctx_size);
    return PS_OK;
}

static sizing least_sizes(const ps_settings *settings, const ps_backend *backend,
                          const ps_plan *plan, int32_t max_drafts)
{
    const int64_t context =
        settings->ctx_size ? PS_MIN(settings->ctx_size, plan->max_positions) : plan->max_positions;
    const int64_t n_tokens = settings->cache_tokens ? settings->cache_tokens
                             : settings->ctx_size   ? settings->ctx_size
                                                    : PS_MIN(context, SMALLEST_DEFAULT_CONTEXT);
    sizing sizes = {.settings = settings,
                    .backend = backend,
                    .plan = plan,
                    .wanted_context = context,
                    .has_state = ps_plan_count(plan, PS_OP_MIXER) > 0,
                    .has_snapshots = ps_part_count(ps_plan_part(plan, false), PS_OP_MIXER) > 0,
                    .max_drafts = max_drafts,
                    .n_slots = (int32_t)settings->parallel,
                    .n_pages = pages_for(n_tokens)};
    if (!settings->parallel)
        sizes.n_slots = sizes.has_state ? 1 : USUAL_SLOTS;
    if (sizes.has_snapshots && settings->state_cache_mib.is_set &&
        settings->state_cache_mib.value > 0)
        grow(&sizes, &sizes.n_snapshots, MAX_SNAPSHOTS,
             total_bytes(&sizes) + ((size_t)settings->state_cache_mib.value << 20));
    return sizes;
}

static ps_status check_fit(const sizing *sizes, size_t free_bytes, ps_error *error)
{
    if (total_bytes(sizes) <= free_bytes)
        return PS_OK;
    const ps_footprint needed = footprint_of(sizes);
    const size_t states = PS_MIN(all_state_bytes(sizes), needed.cache);
    char state_words[96] = "";
    if (sizes->has_state)
        snprintf(state_words, sizeof state_words, "states of %d requests and %d snapshots %.2f, ",
                 sizes->n_slots, sizes->n_snapshots, states / 1e9);
    return PS_FAIL(error, PS_ERROR_MEMORY,
                   "not enough memory on %s: %.2f GB needed (weights %.2f, cache of %d tokens "
                   "%.2f, %sscratch %.2f), %.2f GB available",
                   sizes->backend->description, total_bytes(sizes) / 1e9, needed.weights / 1e9,
                   sizes->n_pages * PS_PAGE_TOKENS, (needed.cache - states) / 1e9, state_words,
                   needed.scratch / 1e9, free_bytes / 1e9);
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

ps_status ps_sizing_choose(const ps_settings *settings, const ps_backend *backend,
                           const ps_plan *plan, int32_t max_drafts, ps_limits *limits,
                           ps_error *error)
{
    PS_TRY(check_settings(settings, plan, error));
    sizing sizes = least_sizes(settings, backend, plan, max_drafts);
    const size_t free_bytes = backend->ops->free_bytes(backend);
    PS_TRY(check_fit(&sizes, free_bytes, error));

    /* What nobody asked for leaves a tenth of the memory to the driver and other programs. */
    const size_t budget = free_bytes - free_bytes / 10;
    if (sizes.has_state) {
        grow_states(&sizes, budget);
        log_states(&sizes);
    }
    if (!settings->cache_tokens)
        grow_pages(&sizes, budget, free_bytes);
    *limits = limits_of(&sizes);

    if (settings->ctx_size > sizes.wanted_context)
        ps_log(settings, "context: the model's limit of %d tokens; -c %lld only sizes the cache",
               plan->max_positions, (long long)settings->ctx_size);
    if (limits->max_positions < sizes.wanted_context)
        ps_log(settings, "context: %d of the model's %d tokens, as much as fits in %s",
               limits->max_positions, plan->max_positions,
               settings->cache_tokens ? "the cache" : "memory");
    return PS_OK;
}
