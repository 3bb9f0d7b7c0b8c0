/* The roles of a step's dispatches, and finding them again in a trace. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "measure/profile/profile.h"

const char *const ps_unit_names[] = {"ssm",      "moe",     "norm_rope", "attention",
                                     "products", "sampler", "other"};

static ps_unit unit_of(const ps_action *action)
{
    if (action->stages == PS_STAGE_NORM || action->stages == PS_STAGE_TURN)
        return PS_UNIT_NORM_ROPE;
    switch (action->op->kind) {
    case PS_OP_MIXER:
        return PS_UNIT_SSM;
    case PS_OP_EXPERTS:
        return PS_UNIT_MOE;
    case PS_OP_ATTENTION:
    case PS_OP_LATENT:
    case PS_OP_INDEXER:
        return PS_UNIT_ATTENTION;
    case PS_OP_PRODUCT:
        return strcmp(action->op->role, "router") == 0 ? PS_UNIT_MOE : PS_UNIT_PRODUCTS;
    case PS_OP_LOGITS:
        return PS_UNIT_PRODUCTS;
    case PS_OP_SAMPLE:
        return PS_UNIT_SAMPLER;
    case PS_OP_NORM:
        return PS_UNIT_NORM_ROPE;
    case PS_OP_EMBED:
    case PS_OP_GATE:
    case PS_OP_KEEP:
    case PS_OP_RECALL:
    case PS_OP_POOL:
    case PS_OP_EXCHANGE:
        break;
    }
    return PS_UNIT_OTHER;
}

/* The share of an op's weights that are for these of its stages. */
static double weight_share(const ps_plan *plan, const ps_op *op, unsigned stages)
{
    if (op->kind != PS_OP_EXPERTS && op->kind != PS_OP_LATENT)
        return (stages & PS_STAGE_MULTIPLY) != 0;
    const bool is_latent = op->kind == PS_OP_LATENT;
    const double first =
        (double)ps_weight_bytes(&plan->weights[is_latent ? op->latent.keys : op->experts.up]);
    const double second =
        (double)ps_weight_bytes(&plan->weights[is_latent ? op->latent.values : op->experts.down]);
    return ((stages & (PS_STAGE_UP | PS_STAGE_ABSORB) ? first : 0) +
            (stages & (PS_STAGE_DOWN | PS_STAGE_EXPAND) ? second : 0)) /
           (first + second);
}

static double step_bytes(const ps_plan *plan, const ps_action *action, const ps_plain_run *plain)
{
    const ps_op *op = action->op;
    double cache_bytes = 0;
    if (action->stages & (PS_STAGE_ATTEND | PS_STAGE_SCAN | PS_STAGE_SCORE))
        for (int32_t step = 1; step <= plain->n_steps; step++)
            cache_bytes += (double)ps_op_cache_bytes(op, PS_MAX(plain->depth, 1) + step);
    return cache_bytes * plain->batch / plain->n_steps +
           (double)ps_op_weight_bytes(plan, op, plain->batch) *
               weight_share(plan, op, action->stages);
}

/* A stage may take several dispatches, between those of others. */
static bool is_repeated(const ps_actions *dispatches, int32_t index)
{
    const ps_action *action = &dispatches->actions[index];
    for (int32_t i = index - 1; i >= 0 && dispatches->actions[i].op == action->op; i--)
        if (dispatches->actions[i].stages == action->stages)
            return true;
    return false;
}

void ps_profile_start_roles(ps_plain_run *plain)
{
    plain->roles[PS_ROLE_COPY] = (ps_role){"copy", PS_UNIT_OTHER, 0};
    plain->roles[PS_ROLE_LAST_GAP] = (ps_role){"last_gap", PS_UNIT_OTHER, 0};
    plain->n_roles = PS_FIRST_PLAN_ROLE;
}

int32_t ps_profile_find_role(const ps_plain_run *plain, const char *name)
{
    for (int32_t i = 0; name && i < plain->n_roles; i++)
        if (!strcmp(plain->roles[i].name, name))
            return i;
    return PS_NONE;
}

ps_status ps_profile_set_roles(const ps_plan *plan, const ps_actions *dispatches,
                               ps_plain_run *plain, ps_error *error)
{
    ps_profile_start_roles(plain);
    plain->n_dispatches = dispatches->n_actions;
    plain->dispatch_roles = calloc(plain->n_dispatches, sizeof *plain->dispatch_roles);
    if (!plain->dispatch_roles)
        return PS_FAIL_MEMORY(error);
    for (int32_t i = 0; i < plain->n_dispatches; i++) {
        const ps_action *action = &dispatches->actions[i];
        int32_t index = ps_profile_find_role(plain, action->role);
        if (index == PS_NONE) {
            if (plain->n_roles == PS_MAX_ROLES)
                return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "the plan has over %d roles",
                               PS_MAX_ROLES);
            index = plain->n_roles++;
            plain->roles[index] = (ps_role){.unit = unit_of(action)};
            snprintf(plain->roles[index].name, sizeof plain->roles[index].name, "%s", action->role);
        }
        plain->dispatch_roles[i] = index;
        if (!is_repeated(dispatches, i))
            plain->roles[index].step_bytes += step_bytes(plan, action, plain);
    }
    return PS_OK;
}

/* ---- Matching ---- */

static ps_status refuse_kernel(const ps_plain_run *plain, const ps_dispatch *dispatch,
                               ps_error *error)
{
    ps_error_set(error, PS_ERROR_FORMAT,
                 "the trace doesn't repeat every %d kernels, as the plain run's steps do; it must "
                 "be whole, and of the same command",
                 plain->n_dispatches);
    return dispatch->line ? ps_error_prefix(error, "line %d", dispatch->line) : error->code;
}

/* A tracer's clock needn't be this process's, but the run ends with the window's steps and the
 * trailing ones. So roles are dealt out from the trace's end. */
static ps_status match_from_the_end(const ps_plain_run *plain, ps_trace *trace,
                                    uint32_t *name_hashes, ps_window *steps, ps_error *error)
{
    const int64_t n_wanted =
        (int64_t)(plain->n_steps + plain->n_trailing_steps) * plain->n_dispatches;
    int64_t n_left = n_wanted;
    for (size_t i = trace->count; i-- > 0;) {
        ps_dispatch *dispatch = &trace->dispatches[i];
        if (dispatch->is_copy) {
            dispatch->role = PS_ROLE_COPY;
            dispatch->step = (int32_t)(n_left / plain->n_dispatches);
            continue;
        }
        if (n_left == 0) {
            steps->start_ns = dispatch->end_ns;
            trace->count -= i + 1;
            memmove(trace->dispatches, dispatch + 1, trace->count * sizeof *dispatch);
            return PS_OK;
        }
        const int64_t place = --n_left % plain->n_dispatches;
        dispatch->role = plain->dispatch_roles[place];
        dispatch->step = (int32_t)(n_left / plain->n_dispatches);
        if (n_left + plain->n_dispatches < n_wanted && name_hashes[place] != dispatch->name_hash)
            return refuse_kernel(plain, dispatch, error);
        name_hashes[place] = dispatch->name_hash;
        if (dispatch->step < plain->n_steps)
            steps->end_ns = PS_MAX(steps->end_ns, dispatch->end_ns);
    }
    return PS_FAIL(error, PS_ERROR_FORMAT,
                   "the trace has %lld kernels, and the run had more than %lld",
                   (long long)(n_wanted - n_left), (long long)n_wanted);
}

ps_status ps_profile_match_trace(const ps_plain_run *plain, ps_trace *trace, ps_window *steps,
                                 ps_error *error)
{
    uint32_t *name_hashes = calloc(plain->n_dispatches, sizeof *name_hashes);
    if (!name_hashes)
        return PS_FAIL_MEMORY(error);
    ps_trace_sort(trace);
    *steps = (ps_window){0};
    const ps_status status = match_from_the_end(plain, trace, name_hashes, steps, error);
    free(name_hashes);
    return status;
}
