#include "measure/profile/table.h"

#include <math.h>
#include <stdio.h>

#include "measure/guard.h"

const ps_column ps_profile_columns[] = {
    {"wall_share", "wall", 100, 1, "%"},
    {"dispatches_per_token", "count", 1, 1, ""},
    {"busy_ms_per_token", "busy ms", 1, 3, ""},
    {"host_gap_ms_per_token", "gap ms", 1, 3, ""},
    {"host_gap_us_per_dispatch", "gap us", 1, 2, ""},
    {"bytes_per_token", "MB", 1e-6, 1, ""},
    {"gb_per_second", "GB/s", 1, 1, ""},
    {"bandwidth_share", "of bw", 100, 0, "%"},
    {"plain_gain_at_bandwidth_est", "at bw", 1, 2, "x"},
    {"plain_ceiling_wall_est", "ceiling", 1, 2, "x"},
    {"ceiling_wall", "traced", 1, 2, "x"},
    {"ceiling_gpu_share", "no gaps", 1, 2, "x"},
};

ps_cell ps_profile_cell(const json_object *figures, const ps_column *column)
{
    ps_cell cell = {"-"};
    const double value = ps_json_get_real(figures, column->key) * column->scale;
    if (fabs(value) < 1e18)
        snprintf(cell.text, sizeof cell.text, "%.*f%s", column->decimals, value, column->suffix);
    return cell;
}

bool ps_profile_has_time(const json_object *figures)
{
    return ps_json_get_real(figures, "wall_share") > 0 ||
           ps_json_get_real(figures, "dispatches_per_token") > 0;
}

void ps_profile_write_heading(const json_object *summary, ps_buffer *text)
{
    const double plain_ms = ps_json_get_real(summary, "plain_ms_per_token");
    ps_buffer_printf(text, "%s on %s; unfused: %s.\n", ps_json_get_string(summary, "model"),
                     ps_json_get_string(summary, "device"), ps_json_get_string(summary, "unfused"));
    ps_buffer_printf(text, "%.0f tokens at batch %.0f and depth %.0f.\n",
                     ps_json_get_real(summary, "tokens"), ps_json_get_real(summary, "batch"),
                     ps_json_get_real(summary, "depth"));
    ps_buffer_printf(text, "Plain: %.3f ms a token, or %.1f tokens/s, with a spread of %.1f%%.\n",
                     plain_ms, 1e3 / plain_ms, 100 * ps_json_get_real(summary, "plain_spread"));
    ps_buffer_printf(text, "Traced by %s: %.3f ms, of which %.3f busy and %.3f in gaps.\n",
                     ps_json_get_string(summary, "tracer"),
                     ps_json_get_real(summary, "traced_ms_per_token"),
                     ps_json_get_real(summary, "busy_ms_per_token"),
                     ps_json_get_real(summary, "host_gap_ms_per_token"));
}

static void write_null_reasons(const json_object *summary, ps_buffer *text)
{
    json_object_object_foreach(ps_json_get(summary, "units"), name, unit)
    {
        const json_object *reasons = ps_json_get(unit, "null_reasons");
        for (int32_t i = PS_ROLE_COLUMNS; i < PS_UNIT_COLUMNS && ps_profile_has_time(unit); i++) {
            const char *reason = ps_json_get_string(reasons, ps_profile_columns[i].key);
            if (reason)
                ps_buffer_printf(text, "%s has no \"%s\": %s.\n", name, ps_profile_columns[i].title,
                                 reason);
        }
    }
}

void ps_profile_write_notes(const json_object *summary, ps_buffer *text)
{
    ps_buffer_printf(
        text,
        "Figures are for one token, but \"gap us\" is for one dispatch. bw is %.1f GB/s.\n"
        "\"ceiling\" is the plain run's speed-up if the unit cost nothing: judge a gain by it.\n"
        "\"at bw\" is that if it only read its bytes. \"traced\" and \"no gaps\" are the ceilings "
        "of the trace.\n"
        "Dispatches across the window's edges: %.0f. Residual of the gaps: %.0f ns.\n",
        ps_json_get_real(summary, "bandwidth_gb_per_second"),
        ps_json_get_real(summary, "straddling_dispatches"),
        ps_json_get_real(summary, "host_gap_attribution_residual_ns"));
    write_null_reasons(summary, text);
    if (json_object_get_boolean(ps_json_get(summary, "trace_slowed_kernels")))
        ps_buffer_printf(text,
                         "Warning: traced, the busy time alone is %.1f%% above the plain run's "
                         "time, so \"ceiling\" is too high.\n",
                         100 * (ps_json_get_real(summary, "busy_ms_per_token") /
                                    ps_json_get_real(summary, "plain_ms_per_token") -
                                1));
    const ps_verdict idle = ps_verdict_from_json(summary);
    ps_buffer_printf(text, "%s\n", ps_verdict_sentence(&idle).text);
}
