/* A profile as one HTML page, which has no script and loads nothing. */
#include <stdlib.h>
#include <string.h>

#include "measure/profile/profile.h"
#include "measure/profile/table.h"

static const char HEAD[] =
    "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
    "<meta name=\"viewport\" content=\"width=device-width\">\n"
    "<title>Penstock profile</title>\n<style>\n"
    ":root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }\n"
    "body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }\n"
    "p { margin: .2rem 0; overflow-wrap: anywhere } h2 { margin-top: 2rem }\n"
    ".scroll { overflow-x: auto; margin-bottom: 1rem }\n"
    "table { border-collapse: collapse; font-variant-numeric: tabular-nums }\n"
    "th, td { padding: .2rem .6rem; text-align: right; white-space: nowrap; "
    "border-bottom: 1px solid #8884 }\n"
    "th:first-child { text-align: left } .legend span { margin-right: 1rem }\n"
    "i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; "
    "background: var(--color) }\n"
    "svg { width: 100% } text { fill: currentColor; font-size: 11px }\n"
    "rect { fill: var(--color); stroke: Canvas; stroke-width: .5 } rect:hover { opacity: .6 }\n"
    ".ssm { --color: #009e73 } .moe { --color: #e69f00 } .norm_rope { --color: #cc79a7 }\n"
    ".attention { --color: #56b4e9 } .products { --color: #0072b2 }\n"
    ".sampler { --color: #d55e00 } .other { --color: #8a7d55 } .gap { --color: #8886 }\n"
    "</style>\n<h1>Penstock profile</h1>\n";

/* The timeline goes on from row to row, like text. Sizes are the SVG's own. */
enum { N_ROWS = 8, LABEL_WIDTH = 80, ROW_WIDTH = 1000, ROW_HEIGHT = 30, BAR_HEIGHT = 22 };

/* Frees the lines. */
static void write_paragraphs(ps_buffer *lines, ps_buffer *page)
{
    page->failed |= lines->failed;
    for (size_t i = 0; i < lines->size; i++) {
        const char byte = lines->data[i];
        if (i == 0 || lines->data[i - 1] == '\n')
            ps_buffer_append_text(page, "<p>");
        if (byte == '&' || byte == '<' || byte == '>')
            ps_buffer_printf(page, "&#%d;", byte);
        else
            ps_buffer_append(page, &byte, 1);
    }
    ps_buffer_free(lines);
}

static void write_table(const json_object *summary, const char *key, int32_t n_columns,
                        ps_buffer *page)
{
    ps_buffer_printf(page, "<div class=\"scroll\"><table id=\"%s\">\n<tr><th>", key);
    for (int32_t i = 0; i < n_columns; i++)
        ps_buffer_printf(page, "<th title=\"%s\">%s", ps_profile_columns[i].key,
                         ps_profile_columns[i].title);
    json_object_object_foreach(ps_json_get(summary, key), name, figures)
    {
        if (!ps_profile_has_time(figures))
            continue;
        const char *unit = ps_json_get_string(figures, "unit");
        ps_buffer_printf(page, "\n<tr><th><i class=\"%s\"></i>%s", unit ? unit : name, name);
        for (int32_t i = 0; i < n_columns; i++)
            ps_buffer_printf(page, "<td>%s", ps_profile_cell(figures, &ps_profile_columns[i]).text);
    }
    ps_buffer_append_text(page, "\n</table></div>\n");
}

/* ---- The timeline ---- */

/* The charges of one step. */
typedef struct {
    const ps_charge *first, *last;
} step_charges;

static int64_t duration_ns(const step_charges *step)
{
    return step->last->end_ns - step->first->gap_start_ns;
}

static int compare_steps(const void *a, const void *b)
{
    return (duration_ns(a) > duration_ns(b)) - (duration_ns(a) < duration_ns(b));
}

/* The step of median length. There is at least one charge. False without memory. */
static bool find_usual_step(const ps_profile *profile, step_charges *usual)
{
    const ps_charge *charges = profile->account.charges;
    step_charges *steps = calloc(profile->account.n_charges, sizeof *steps);
    if (!steps)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < profile->account.n_charges; i++) {
        if (i == 0 || charges[i].dispatch->step != charges[i - 1].dispatch->step)
            steps[count++].first = &charges[i];
        steps[count - 1].last = &charges[i];
    }
    qsort(steps, count, sizeof *steps, compare_steps);
    *usual = steps[count / 2];
    free(steps);
    return true;
}

static void write_bar(const step_charges *step, const ps_role *role, bool is_gap, ps_window time,
                      ps_buffer *page)
{
    const double rows_per_ns = N_ROWS / (double)duration_ns(step);
    const double start = (double)(time.start_ns - step->first->gap_start_ns) * rows_per_ns;
    const double end = (double)(time.end_ns - step->first->gap_start_ns) * rows_per_ns;
    for (int row = (int)start; row < PS_MIN(end, N_ROWS) && end > start; row++) {
        const double left = PS_MAX(start - row, 0), right = PS_MIN(end - row, 1);
        ps_buffer_printf(page,
                         "<rect class=\"%s\" x=\"%.2f\" y=\"%d\" width=\"%.2f\" height=\"%d\">"
                         "<title>%s%s: %.2f µs</title></rect>\n",
                         is_gap ? "gap" : ps_unit_names[role->unit], LABEL_WIDTH + left * ROW_WIDTH,
                         row * ROW_HEIGHT, (right - left) * ROW_WIDTH, BAR_HEIGHT,
                         is_gap ? "gap before " : "", role->name,
                         (double)(time.end_ns - time.start_ns) / 1e3);
    }
}

static void write_timeline(const ps_profile *profile, ps_buffer *page)
{
    step_charges step;
    if (profile->account.n_charges == 0)
        return;
    page->failed |= !find_usual_step(profile, &step);
    if (page->failed || duration_ns(&step) == 0)
        return;
    const double duration_us = (double)duration_ns(&step) / 1e3;
    ps_buffer_printf(page,
                     "<h2>One token's step</h2>\n<p>The step of median length, %.1f µs. Point at a "
                     "bar for its role and time.\n<p class=\"legend\">",
                     duration_us);
    for (ps_unit unit = 0; unit < PS_N_UNITS; unit++)
        ps_buffer_printf(page, "<span><i class=\"%s\"></i>%s</span> ", ps_unit_names[unit],
                         ps_unit_names[unit]);
    ps_buffer_printf(page,
                     "<span><i class=\"gap\"></i>gap</span></p>\n<svg viewBox=\"0 0 %d %d\" "
                     "role=\"img\" aria-label=\"The dispatches and gaps of one step\">\n",
                     LABEL_WIDTH + ROW_WIDTH, N_ROWS * ROW_HEIGHT);
    for (int row = 0; row < N_ROWS; row++)
        ps_buffer_printf(page, "<text x=\"0\" y=\"%d\">%.0f µs</text>\n",
                         row * ROW_HEIGHT + BAR_HEIGHT * 2 / 3, duration_us * row / N_ROWS);
    for (const ps_charge *charge = step.first; charge <= step.last; charge++) {
        const ps_role *role = &profile->plain.roles[charge->dispatch->role];
        write_bar(&step, role, true, (ps_window){charge->gap_start_ns, charge->start_ns}, page);
        write_bar(&step, role, false, (ps_window){charge->start_ns, charge->end_ns}, page);
    }
    ps_buffer_append_text(page, "</svg>\n");
}

void ps_profile_write_page(const ps_profile *profile, const json_object *summary, ps_buffer *text)
{
    ps_buffer heading = {0}, notes = {0};
    ps_profile_write_heading(summary, &heading);
    ps_profile_write_notes(summary, &notes);
    ps_buffer_append_text(text, HEAD);
    write_paragraphs(&heading, text);
    ps_buffer_append_text(text, "<h2>Units and their ceilings</h2>\n");
    write_table(summary, "units", PS_UNIT_COLUMNS, text);
    write_paragraphs(&notes, text);
    write_timeline(profile, text);
    ps_buffer_append_text(text, "<h2>Roles</h2>\n");
    write_table(summary, "roles", PS_ROLE_COLUMNS, text);
    ps_buffer_append_text(text, "</html>");
}
