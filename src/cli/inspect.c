/* penstock inspect: what a model would take, without loading it. */
#include <stdio.h>

#include "cli/cli.h"
#include "cli/output.h"
#include "engine/inspection.h"
#include "engine/placing.h"
#include "format/hub.h"

static const struct {
    const char *key, *label;
} GROUPS[PS_CACHE_GROUPS] = {
    [PS_GROUP_KV] = {"kv", "KV cache"},
    [PS_GROUP_WINDOWS] = {"windows", "Sliding windows"},
    [PS_GROUP_LATENTS] = {"latents", "Latent cache"},
    [PS_GROUP_INDEX_KEYS] = {"index_keys", "Indexers' keys"},
    [PS_GROUP_STATES] = {"states", "States and snapshots"},
    [PS_GROUP_COPIES] = {"dequantised", "Dequantised copies"},
};

static bool fits(const ps_inspection *inspection, bool with_headroom)
{
    for (int32_t i = 0; i < inspection->n_shares; i++) {
        const ps_estimate *estimate = &inspection->shares[i].estimate;
        if ((with_headroom ? estimate->total : estimate->needed) > estimate->free)
            return false;
    }
    return true;
}

static void set_bytes(json_object *object, const char *key, size_t bytes)
{
    json_object_object_add(object, key, json_object_new_uint64(bytes));
}

static void add_share(json_object *object, const ps_inspected_share *share)
{
    const ps_estimate *estimate = &share->estimate;
    ps_json_set_string(object, "device", share->device);
    set_bytes(object, "weights_bytes", estimate->weights);
    set_bytes(object, "cache_bytes", estimate->cache);
    json_object *groups = ps_json_set_object(object, "cache_groups");
    for (int group = 0; group < PS_CACHE_GROUPS; group++)
        set_bytes(groups, GROUPS[group].key, share->groups[group]);
    set_bytes(object, "activation_bytes", estimate->activations);
    set_bytes(object, "headroom_bytes", estimate->total - estimate->needed);
    set_bytes(object, "total_bytes", estimate->total);
    set_bytes(object, "expected_peak_bytes", estimate->peak);
    set_bytes(object, "free_bytes", estimate->free);
    ps_json_set_real(object, "bandwidth_gb_per_second", share->bandwidth / 1e9);
}

static void print_json(const ps_inspection *inspection)
{
    const ps_limits *limits = &inspection->limits;
    json_object *object = json_object_new_object();
    add_share(object, &inspection->shares[0]);
    if (inspection->n_shares > 1) {
        json_object *host = ps_json_set_object(object, "offload");
        ps_json_set_integer(host, "layers", inspection->placement.n_layers);
        ps_json_set_integer(host, "expert_layers", inspection->placement.n_expert_layers);
        add_share(host, &inspection->shares[1]);
    }
    if (inspection->n_ranks > 1)
        ps_json_set_integer(object, "ranks", inspection->n_ranks);
    json_object_object_add(object, "fits", json_object_new_boolean(fits(inspection, true)));
    json_object_object_add(object, "fits_without_headroom",
                           json_object_new_boolean(fits(inspection, false)));
    ps_json_set_integer(object, "ctx_size", limits->max_positions);
    ps_json_set_integer(object, "parallel", limits->max_sequences);
    ps_json_set_integer(object, "cache_tokens", (int64_t)limits->n_pages * PS_PAGE_TOKENS);
    ps_json_set_integer(object, "window_cache_tokens",
                        (int64_t)limits->n_window_pages * PS_PAGE_TOKENS);
    ps_json_set_integer(object, "model_ctx_size", inspection->model_context);
    ps_json_set_integer(object, "max_ctx_size", inspection->largest_context);
    if (inspection->generates) {
        ps_json_set_real(object, "max_tokens_per_second", inspection->tokens_per_second);
        ps_json_set_real(object, "max_tokens_per_second_when_full",
                         inspection->tokens_per_second_when_full);
    }
    ps_output_print(object);
}

static void print_row(const char *label, size_t bytes)
{
    printf("%-22s %9s\n", label, ps_hub_size_words(bytes).text);
}

static void print_share(const ps_inspected_share *share)
{
    const ps_estimate *estimate = &share->estimate;
    print_row("Weights", estimate->weights);
    for (int group = 0; group < PS_CACHE_GROUPS; group++)
        if (share->groups[group])
            print_row(GROUPS[group].label, share->groups[group]);
    print_row("Activations", estimate->activations);
    print_row("Headroom", estimate->total - estimate->needed);
    print_row("Total", estimate->total);
    print_row("Free", estimate->free);
    putchar('\n');
}

static void print_text(const ps_inspection *inspection)
{
    const ps_limits *limits = &inspection->limits;
    printf("A context of %d tokens, %d at once, in a cache of %lld.\n\n", limits->max_positions,
           limits->max_sequences, (long long)limits->n_pages * PS_PAGE_TOKENS);
    if (inspection->n_ranks > 1)
        printf("For each of %d ranks on %s:\n", inspection->n_ranks, inspection->shares[0].device);
    else
        printf("On %s:\n", inspection->shares[0].device);
    print_share(&inspection->shares[0]);
    if (inspection->n_shares > 1) {
        printf("On %s, %s:\n", inspection->shares[1].device,
               ps_placement_describe(inspection->placement).text);
        print_share(&inspection->shares[1]);
    }
    puts(fits(inspection, true)    ? "It fits."
         : fits(inspection, false) ? "It fits only without the headroom."
                                   : "It doesn't fit.");
    printf(
        "With the headroom, the largest context for %d at once is %d of the model's %d tokens.\n",
        inspection->n_contexts, inspection->largest_context, inspection->model_context);
    if (inspection->generates)
        printf("Bandwidth allows one reply at most %.1f tokens/s, and %.1f when its context is "
               "full.\n",
               inspection->tokens_per_second, inspection->tokens_per_second_when_full);
}

ps_status ps_cli_inspect(const ps_settings *settings, ps_error *error)
{
    ps_inspection inspection;
    PS_TRY(ps_inspect(settings, &inspection, error));
    if (settings->ctx_size > inspection.model_context)
        ps_log(settings, "a context of %lld tokens is beyond the model's limit of %d",
               (long long)settings->ctx_size, inspection.model_context);
    (settings->json ? print_json : print_text)(&inspection);
    return PS_OK;
}
