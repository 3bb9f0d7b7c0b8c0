/* An account's figures for each token, and the ceilings that follow from them. */
#include <math.h>

#include "base/json_edit.h"
#include "measure/profile/profile.h"

/* The whole window, in nanoseconds. The letters are those of docs/profiling.md. */
typedef struct {
    double n_tokens;  /* N */
    double window;    /* W */
    double busy;      /* B */
    double plain;     /* N * P */
    double gap_scale; /* s, or NaN */
    double n_steps, bytes_per_ns;
} totals;

/* Of a role or a unit. */
typedef struct {
    const char *name;
    ps_tally tally;
    double step_bytes;
} share;

static totals total_up(const ps_profile *profile)
{
    const ps_plain_run *plain = &profile->plain;
    totals all = {.n_tokens = (double)plain->n_steps * plain->batch,
                  .window = (double)(profile->window.end_ns - profile->window.start_ns),
                  .busy = (double)profile->account.busy_ns,
                  .n_steps = plain->n_steps,
                  .bytes_per_ns = plain->bandwidth / 1e9};
    all.plain = round(all.n_tokens * plain->token_seconds * 1e9);
    if (all.plain > all.busy)
        all.gap_scale =
            all.window > all.busy ? (all.plain - all.busy) / (all.window - all.busy) : NAN;
    return all;
}

static void add_times(const totals *all, const share *of, json_object *to)
{
    const double count = (double)of->tally.n_dispatches, busy = (double)of->tally.busy_ns;
    const double gaps = (double)of->tally.gap_ns, bytes = of->step_bytes * all->n_steps;
    ps_json_set_real(to, "dispatches_per_token", count / all->n_tokens);
    ps_json_set_real(to, "busy_ms_per_token", busy / 1e6 / all->n_tokens);
    ps_json_set_real(to, "host_gap_ms_per_token", gaps / 1e6 / all->n_tokens);
    ps_json_set_real(to, "host_gap_us_per_dispatch", gaps / 1e3 / count);
    ps_json_set_real(to, "wall_share", (busy + gaps) / all->window);
    ps_json_set_real(to, "bytes_per_token", bytes / all->n_tokens);
    ps_json_set_real(to, "gb_per_second", bytes / busy);
    ps_json_set_real(to, "bandwidth_share", bytes / busy / all->bytes_per_ns);
}

typedef struct {
    const char *key;
    double part, whole; /* the speed-up is that of taking the one from the other */
    const char *without_whole, *with_all;
} ceiling;

static void add_ceilings(const totals *all, const share *of, json_object *to)
{
    const double busy = (double)of->tally.busy_ns, gaps = (double)of->tally.gap_ns;
    const double plain_cost = busy + all->gap_scale * gaps;
    const double least_cost = of->step_bytes * all->n_steps / all->bytes_per_ns;
    const char *const no_plain_time = "the plain run has no time";
    const char *const all_plain_time = "the unit's traced time is all of the plain run's, or more";
    const ceiling ceilings[] = {
        {"ceiling_gpu_share", busy, all->busy, "the window has no busy time",
         "the unit has all of the busy time"},
        {"ceiling_wall", busy + gaps, all->window, "the window is empty",
         "the unit has all of the window"},
        {"plain_ceiling_wall_est", plain_cost, all->plain, no_plain_time, all_plain_time},
        {"plain_gain_at_bandwidth_est", plain_cost - fmin(least_cost, plain_cost), all->plain,
         no_plain_time, all_plain_time},
    };
    json_object *reasons = json_object_new_object();
    for (const ceiling *next = ceilings; next < ceilings + PS_COUNT(ceilings); next++) {
        const char *reason = isnan(next->part) ? "the trace has no gaps to scale to the plain run's"
                             : next->whole <= 0          ? next->without_whole
                             : next->part >= next->whole ? next->with_all
                                                         : NULL;
        ps_json_set_real(to, next->key, reason ? NAN : next->whole / (next->whole - next->part));
        if (reason)
            ps_json_set_string(reasons, next->key, reason);
    }
    ps_json_add(to, "null_reasons", reasons);
}

static int64_t wall_ns(const share *of)
{
    return of->tally.busy_ns + of->tally.gap_ns;
}

/* Keeps the order of equals. */
static void rank(const share *shares, int32_t count, int32_t *order)
{
    for (int32_t next = 0; next < count; next++) {
        int32_t place = next;
        for (; place > 0 && wall_ns(&shares[order[place - 1]]) < wall_ns(&shares[next]); place--)
            order[place] = order[place - 1];
        order[place] = next;
    }
}

static void add_share(share *total, const share *part)
{
    total->tally.n_dispatches += part->tally.n_dispatches;
    total->tally.busy_ns += part->tally.busy_ns;
    total->tally.gap_ns += part->tally.gap_ns;
    total->step_bytes += part->step_bytes;
}

static void add_shares(const ps_profile *profile, const totals *all, json_object *summary)
{
    const ps_plain_run *plain = &profile->plain;
    share roles[PS_MAX_ROLES], units[PS_N_UNITS] = {0}, whole = {0};
    for (int32_t i = 0; i < plain->n_roles; i++) {
        const ps_role *role = &plain->roles[i];
        roles[i] = (share){role->name, profile->account.roles[i], role->step_bytes};
        add_share(&units[role->unit], &roles[i]);
        add_share(&whole, &roles[i]);
    }
    add_times(all, &whole, summary);

    int32_t order[PS_MAX_ROLES];
    json_object *list = ps_json_set_object(summary, "units");
    rank(units, PS_N_UNITS, order);
    for (int32_t i = 0; i < PS_N_UNITS; i++) {
        json_object *unit = ps_json_set_object(list, ps_unit_names[order[i]]);
        add_times(all, &units[order[i]], unit);
        add_ceilings(all, &units[order[i]], unit);
    }
    list = ps_json_set_object(summary, "roles");
    rank(roles, plain->n_roles, order);
    for (int32_t i = 0; i < plain->n_roles; i++) {
        json_object *role = ps_json_set_object(list, roles[order[i]].name);
        ps_json_set_string(role, "unit", ps_unit_names[plain->roles[order[i]].unit]);
        add_times(all, &roles[order[i]], role);
    }
}

static json_object *summarise(const void *source)
{
    const ps_profile *profile = source;
    const totals all = total_up(profile);
    json_object *summary = ps_profile_describe(&profile->plain);
    ps_verdict idle = profile->plain.idle;
    ps_verdict_add(&idle, &profile->trace_idle);
    ps_verdict_to_json(&idle, summary);
    ps_json_set_string(summary, "tracer", profile->tracer);
    ps_json_set_integer(summary, "tokens", (int64_t)all.n_tokens);
    ps_json_set_integer(summary, "window_ns", profile->window.end_ns - profile->window.start_ns);
    ps_json_set_integer(summary, "busy_ns", profile->account.busy_ns);
    ps_json_set_integer(summary, "host_gap_attribution_residual_ns", profile->account.residual_ns);
    ps_json_set_integer(summary, "straddling_dispatches", profile->account.n_straddling);
    ps_json_set_real(summary, "traced_ms_per_token", all.window / 1e6 / all.n_tokens);
    ps_json_set_real(summary, "gap_scale", all.gap_scale);
    ps_json_add(summary, "trace_slowed_kernels", json_object_new_boolean(all.busy > all.plain));
    add_shares(profile, &all, summary);
    return summary;
}

json_object *ps_profile_summary(const ps_profile *profile)
{
    return ps_json_build(summarise, profile);
}
