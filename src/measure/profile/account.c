/* Charging every nanosecond of a window to one role. */
#include <stdlib.h>

#include "measure/profile/profile.h"

static int compare_times(const void *a, const void *b)
{
    const int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;
    return (first > second) - (first < second);
}

static int compare_dispatches(const void *a, const void *b)
{
    const ps_dispatch *first = a, *second = b;
    const int by_start = compare_times(&first->start_ns, &second->start_ns);
    const int by_end = compare_times(&first->end_ns, &second->end_ns);
    return by_start ? by_start : by_end ? by_end : first->line - second->line;
}

void ps_trace_sort(ps_trace *trace)
{
    if (trace->count > 0)
        qsort(trace->dispatches, trace->count, sizeof *trace->dispatches, compare_dispatches);
}

static int64_t clamp(int64_t time_ns, ps_window window)
{
    return PS_MIN(PS_MAX(time_ns, window.start_ns), window.end_ns);
}

static void charge_roles(const ps_trace *trace, ps_window window, ps_account *account)
{
    int64_t charged_ns = window.start_ns; /* all before this has its role */
    for (size_t i = 0; i < trace->count; i++) {
        const ps_dispatch *dispatch = &trace->dispatches[i];
        const bool starts_before = dispatch->start_ns < window.start_ns;
        if (dispatch->start_ns >= window.end_ns ||
            (starts_before && dispatch->end_ns <= window.start_ns))
            continue;
        const ps_charge charge = {dispatch, charged_ns, PS_MAX(dispatch->start_ns, charged_ns),
                                  PS_MAX(clamp(dispatch->end_ns, window), charged_ns)};
        account->charges[account->n_charges++] = charge;
        account->n_straddling += starts_before || dispatch->end_ns > window.end_ns;
        ps_tally *tally = &account->roles[dispatch->role];
        tally->n_dispatches += !starts_before;
        tally->gap_ns += charge.start_ns - charge.gap_start_ns;
        tally->busy_ns += charge.end_ns - charge.start_ns;
        charged_ns = charge.end_ns;
    }
    account->roles[PS_ROLE_LAST_GAP].gap_ns += window.end_ns - charged_ns;
}

/* B by another way than the charges, so that the residual checks them: with starts and ends sorted
 * apart, the device is idle wherever the nth end comes before the next start. */
static int64_t measure_busy_ns(const ps_trace *trace, ps_window window, int64_t *times)
{
    int64_t *starts = times, *ends = times + trace->count, busy_ns = 0;
    for (size_t i = 0; i < trace->count; i++) {
        starts[i] = clamp(trace->dispatches[i].start_ns, window);
        ends[i] = clamp(trace->dispatches[i].end_ns, window);
    }
    qsort(starts, trace->count, sizeof *starts, compare_times);
    qsort(ends, trace->count, sizeof *ends, compare_times);
    for (size_t i = 0; i < trace->count; i++)
        busy_ns += (i + 1 < trace->count ? PS_MIN(ends[i], starts[i + 1]) : ends[i]) - starts[i];
    return busy_ns;
}

ps_status ps_account_for(const ps_trace *trace, ps_window window, ps_account *account,
                         ps_error *error)
{
    *account = (ps_account){.charges = calloc(trace->count + 1, sizeof *account->charges)};
    int64_t *times = calloc(trace->count + 1, 2 * sizeof *times);
    const bool has_memory = account->charges && times;
    if (has_memory) {
        charge_roles(trace, window, account);
        account->busy_ns = measure_busy_ns(trace, window, times);
        account->residual_ns = account->busy_ns - (window.end_ns - window.start_ns);
        for (int32_t role = 0; role < PS_MAX_ROLES; role++)
            account->residual_ns += account->roles[role].gap_ns;
    }
    free(times);
    return has_memory ? PS_OK : PS_FAIL_MEMORY(error);
}
