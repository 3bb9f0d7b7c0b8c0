#include "engine/sizing.h"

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
};

typedef struct {
    const ps_settings *settings;
    const ps_backend *backend;
    const ps_plan *plan;
    int64_t wanted_context;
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

static ps_limits limits_with(const sizing *sizes, int32_t n_pages)
{
    const int64_t parallel = sizes->settings->parallel;
    const int64_t context = PS_MIN(sizes->wanted_context, (int64_t)n_pages * PS_PAGE_TOKENS);
    const int32_t step_rows = ps_sizing_step_rows(sizes->settings, sizes->backend);
    const int32_t max_rows = (int32_t)PS_MIN(step_rows, context * parallel);
    return (ps_limits){.max_rows = max_rows,
                       .max_outputs =
                           (int32_t)PS_MAX(parallel, PS_MIN(SCORING_TILE_ROWS, max_rows)),
                       .max_sequences = (int32_t)parallel,
                       .max_positions = (int32_t)context,
                       .n_pages = n_pages};
}

static ps_footprint footprint_with(const sizing *sizes, int32_t n_pages)
{
    const ps_limits limits = limits_with(sizes, n_pages);
    return sizes->backend->ops->footprint(sizes->backend, sizes->plan, &limits);
}

static size_t total_bytes(ps_footprint footprint)
{
    return footprint.weights + footprint.cache + footprint.scratch;
}

/* The largest count from `fewest` to `most` that fits the budget, or else `fewest`. */
static int32_t pages_that_fit(const sizing *sizes, int32_t fewest, int32_t most, size_t budget)
{
    while (fewest < most) {
        const int32_t middle = most - (most - fewest) / 2;
        if (total_bytes(footprint_with(sizes, middle)) <= budget)
            fewest = middle;
        else
            most = middle - 1;
    }
    return fewest;
}

/* A server's prefix cache fills up in time, and RAM is other programs' too. Of what the weights
 * leave, the first context may take half, and the whole cache is raised to at most a quarter. */
static int32_t pages_for_cpu_server(const sizing *sizes, int32_t fewest, int32_t most,
                                    size_t free_bytes)
{
    const size_t weights = footprint_with(sizes, fewest).weights, spare = free_bytes - weights;
    const int32_t context = pages_for(sizes->wanted_context);
    const int32_t wanted =
        pages_for(PS_MAX(SERVER_CONTEXTS * sizes->wanted_context, SERVER_TOKENS));
    const int32_t first = pages_that_fit(sizes, fewest, PS_MIN(context, most), weights + spare / 2);
    return pages_that_fit(sizes, first, PS_MIN(wanted, most), weights + spare / 4);
}

static ps_status check_gpu_layers(const ps_settings *settings, const ps_plan *plan, ps_error *error)
{
    int32_t n_layers = 0;
    for (int32_t i = 0; i < plan->n_ops; i++)
        n_layers = PS_MAX(n_layers, plan->ops[i].layer + 1);
    if (settings->gpu_layers && settings->gpu_layers < n_layers)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "-ngl %d is not supported: all %d layers run on one device, which is the "
                       "CPU with -ngl 0",
                       (int)settings->gpu_layers, n_layers);
    return PS_OK;
}

static ps_status check_settings(const ps_settings *settings, const ps_plan *plan, ps_error *error)
{
    PS_TRY(check_gpu_layers(settings, plan, error));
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

static ps_status check_fit(const sizing *sizes, int32_t n_pages, size_t free_bytes, ps_error *error)
{
    const ps_footprint needed = footprint_with(sizes, n_pages);
    if (total_bytes(needed) <= free_bytes)
        return PS_OK;
    return PS_FAIL(error, PS_ERROR_MEMORY,
                   "not enough memory on %s: %.2f GB needed (weights %.2f, cache of %d tokens "
                   "%.2f, scratch %.2f), %.2f GB available",
                   sizes->backend->description, total_bytes(needed) / 1e9, needed.weights / 1e9,
                   n_pages * PS_PAGE_TOKENS, needed.cache / 1e9, needed.scratch / 1e9,
                   free_bytes / 1e9);
}

ps_status ps_sizing_choose(const ps_settings *settings, const ps_backend *backend,
                           const ps_plan *plan, ps_limits *limits, ps_error *error)
{
    PS_TRY(check_settings(settings, plan, error));
    const int64_t context =
        settings->ctx_size ? PS_MIN(settings->ctx_size, plan->max_positions) : plan->max_positions;
    const sizing sizes = {settings, backend, plan, context};

    int32_t fewest = pages_for(settings->ctx_size ? settings->ctx_size
                                                  : PS_MIN(context, SMALLEST_DEFAULT_CONTEXT));
    /* A server's cache also keeps the prefixes of requests that have ended. */
    const int64_t n_contexts =
        PS_MAX(settings->parallel, settings->is_serving ? SERVER_CONTEXTS : 1);
    int32_t most = pages_for(PS_ROUND_UP(context, PS_PAGE_TOKENS) * n_contexts);
    if (settings->cache_tokens)
        fewest = most = pages_for(settings->cache_tokens);

    const size_t free_bytes = backend->ops->free_bytes(backend);
    PS_TRY(check_fit(&sizes, fewest, free_bytes, error));
    /* What nobody asked for leaves a tenth of the memory to the driver and other programs. */
    const size_t budget = free_bytes - free_bytes / 10;
    *limits = limits_with(&sizes, settings->is_serving && !backend->is_gpu
                                      ? pages_for_cpu_server(&sizes, fewest, most, free_bytes)
                                      : pages_that_fit(&sizes, fewest, most, budget));
    if (settings->ctx_size > context)
        ps_log(settings, "context: the model's limit of %d tokens; -c %lld only sizes the cache",
               plan->max_positions, (long long)settings->ctx_size);
    if (limits->max_positions < context)
        ps_log(settings, "context: %d of the model's %d tokens, as much as fits in %s",
               limits->max_positions, plan->max_positions,
               settings->cache_tokens ? "the cache" : "memory");
    return PS_OK;
}
