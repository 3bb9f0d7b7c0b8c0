/* Which of the sampler's two routes a request takes. Both give the same token. */
#ifndef PS_ENGINE_ROUTING_H
#define PS_ENGINE_ROUTING_H

#include "base/settings.h"
#include "plan/step.h"

typedef enum { PS_CAP_UNMEASURED, PS_CAP_BUILT_IN, PS_CAP_STORED } ps_cap_source;

typedef struct {
    bool rejection; /* the route is on */
    int32_t cap;    /* the largest vocabulary at which top-k together with top-p takes it */
    ps_cap_source source;
} ps_routing;

typedef struct {
    const char *device; /* a back end's identity */
    int32_t cap;
} ps_measured_cap;

typedef struct {
    ps_route route;
    char reason[192]; /* where the cap decides, it names the cap and where that came from */
} ps_route_choice;

/* Hardware that `penstock tune sampler` has been run on. Ends with a row that has no device. */
extern const ps_measured_cap ps_built_in_caps[];

/* The cap is that of the device's tuning file, else of its row in `built_in`, else 0. A file that
 * can't be used is logged and ignored. */
ps_routing ps_routing_load(const ps_settings *settings, const char *device,
                           const ps_measured_cap *built_in);

/* `normalised` has a top_k of 0 when that can't bind. */
ps_route ps_routing_choose(const ps_routing *routing, const ps_sampling *normalised,
                           int32_t vocab_size);
/* The same, with the reason in words. */
ps_route_choice ps_routing_explain(const ps_routing *routing, const ps_sampling *normalised,
                                   int32_t vocab_size);
/* The route that a request with this sampling takes, and why. */
ps_route_choice ps_engine_route(const ps_engine *engine, const ps_sampling *sampling);

#endif
