#include "engine/routing.h"

#include <string.h>

#include "backends/sampling.h"
#include "engine/tuning.h"

/* A row is the "device" and "cap" of a tuning file, which is kept in tests/tuning/built_in. */
const ps_measured_cap ps_built_in_caps[] = {
    {"cuda (NVIDIA H100 80GB HBM3)", 0}, /* the routes tie: pipe_x is 0.98 to 1.06 */
    {0},
};

ps_routing ps_routing_load(const ps_settings *settings, const char *device,
                           const ps_measured_cap *built_in)
{
    ps_routing routing = {.rejection = settings->sampling_rejection};
    if (!routing.rejection)
        return routing;
    for (const ps_measured_cap *row = built_in; row->device; row++)
        if (!strcmp(row->device, device))
            routing = (ps_routing){true, row->cap, PS_CAP_BUILT_IN};

    ps_path path;
    ps_error error;
    int32_t cap;
    if (ps_tuning_path(settings, device, &path, &error) != PS_OK || !ps_path_exists(path.text))
        return routing;
    if (ps_tuning_read(path.text, device, &cap, &error) == PS_OK)
        return (ps_routing){true, cap, PS_CAP_STORED};
    ps_log(settings, "ignoring %s; 'penstock tune sampler' writes it anew", error.message);
    return routing;
}

typedef struct {
    ps_route route;
    const char *reason;
    bool cap_decided;
} verdict;

static verdict decide(const ps_routing *routing, const ps_sampling *sampling, int32_t vocab_size)
{
    const bool has_top_k = sampling->top_k > 0, has_top_p = sampling->top_p < 1;
    if (!routing->rejection)
        return (verdict){PS_ROUTE_SELECT, "the setting sampling-rejection is off", false};
    if (!ps_sample_can_reject(sampling))
        return (verdict){PS_ROUTE_SELECT,
                         ps_sample_is_greedy(sampling) ? "a greedy choice draws nothing"
                                                       : "typical and XTC need the select route",
                         false};
    if (has_top_k && !has_top_p)
        return (verdict){PS_ROUTE_SELECT, "top-k without top-p always takes select", false};
    if (has_top_k && vocab_size > routing->cap)
        return (verdict){PS_ROUTE_SELECT, "above", true};
    if (has_top_k)
        return (verdict){PS_ROUTE_REJECTION, "within", true};
    if (has_top_p || sampling->min_p > 0)
        return (verdict){PS_ROUTE_REJECTION, "top-p or min-p without a top-k that binds", false};
    return (verdict){PS_ROUTE_SELECT, "neither top-p nor min-p is on", false};
}

ps_route ps_routing_choose(const ps_routing *routing, const ps_sampling *normalised,
                           int32_t vocab_size)
{
    return decide(routing, normalised, vocab_size).route;
}

ps_route_choice ps_routing_explain(const ps_routing *routing, const ps_sampling *normalised,
                                   int32_t vocab_size)
{
    static const char *const sources[] = {
        [PS_CAP_UNMEASURED] = "this device is not measured; run 'penstock tune sampler'",
        [PS_CAP_BUILT_IN] = "built in for this device",
        [PS_CAP_STORED] = "from this device's tuning file",
    };
    const verdict found = decide(routing, normalised, vocab_size);
    ps_route_choice choice = {.route = found.route};
    if (found.cap_decided)
        snprintf(choice.reason, sizeof choice.reason,
                 "top-k with top-p at a vocabulary of %d, %s the cap of %d (%s)", vocab_size,
                 found.reason, routing->cap, sources[routing->source]);
    else
        snprintf(choice.reason, sizeof choice.reason, "%s", found.reason);
    return choice;
}
