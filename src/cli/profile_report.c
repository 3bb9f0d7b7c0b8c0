/* penstock profile report: stored summaries side by side, a column for each. */
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/output.h"
#include "measure/profile/profile.h"
#include "measure/profile/table.h"
#include "text/tokenizer/unicode.h"

enum { MOST_PROFILES = 256, LABEL_WIDTH = 34, CELL_WIDTH = 12 };

static const ps_column TOTALS[] = {
    {"batch", NULL, 1, 0, ""},
    {"depth", NULL, 1, 0, ""},
    {"tokens", NULL, 1, 0, ""},
    {"plain_ms_per_token", NULL, 1, 3, ""},
    {"plain_spread", NULL, 100, 1, "%"},
    {"traced_ms_per_token", NULL, 1, 3, ""},
    {"busy_ms_per_token", NULL, 1, 3, ""},
    {"host_gap_ms_per_token", NULL, 1, 3, ""},
    {"dispatches_per_token", NULL, 1, 1, ""},
    {"straddling_dispatches", NULL, 1, 0, ""},
    {"host_gap_attribution_residual_ns", NULL, 1, 0, ""},
};

typedef struct {
    char text[400];
} line;

static line line_of(const char *text)
{
    line copy;
    ps_utf8_copy_line(copy.text, sizeof copy.text, text ? text : "-");
    return copy;
}

static line word_of(const json_object *summaries, size_t index, const char *key)
{
    return line_of(
        json_object_get_string(ps_json_get(json_object_array_get_idx(summaries, index), key)));
}

static const json_object *unit_of(const json_object *summaries, size_t index, const char *unit)
{
    return ps_json_get(ps_json_get(json_object_array_get_idx(summaries, index), "units"), unit);
}

/* Of the totals when `unit` is NULL. */
static void print_row(const json_object *summaries, const char *unit, const ps_column *column)
{
    const int indent = unit ? 2 : 0;
    printf("%*s%-*s", indent, "", LABEL_WIDTH - indent, column->key);
    for (size_t i = 0; i < ps_json_length(summaries); i++) {
        const json_object *figures =
            unit ? unit_of(summaries, i, unit) : json_object_array_get_idx(summaries, i);
        printf(" %*s", CELL_WIDTH, ps_profile_cell(figures, column).text);
    }
    putchar('\n');
}

static void print_words(const json_object *summaries, const char *key)
{
    printf("%-*s", LABEL_WIDTH, key);
    for (size_t i = 0; i < ps_json_length(summaries); i++)
        printf(" %*s", CELL_WIDTH, word_of(summaries, i, key).text);
    putchar('\n');
}

/* One that a summary has, and that isn't known to have taken no time. */
static bool shows(const json_object *unit)
{
    return unit && (ps_profile_has_time(unit) || !ps_json_get(unit, "wall_share"));
}

/* The units that this summary is the first to show. */
static void print_new_units(const json_object *summaries, size_t index)
{
    json_object *units = ps_json_get(json_object_array_get_idx(summaries, index), "units");
    json_object_object_foreach(units, name, unit)
    {
        bool is_new = shows(unit);
        for (size_t earlier = 0; earlier < index; earlier++)
            is_new &= !shows(unit_of(summaries, earlier, name));
        if (!is_new)
            continue;
        printf("\n%s\n", line_of(name).text);
        for (int32_t i = 0; i < PS_UNIT_COLUMNS; i++)
            print_row(summaries, name, &ps_profile_columns[i]);
    }
}

static void print_report(const json_object *summaries, const char *const *paths)
{
    const size_t count = ps_json_length(summaries);
    for (size_t i = 0; i < count; i++)
        printf("[%zu] %s: %s on %s; unfused: %s\n", i + 1, line_of(paths[i]).text,
               word_of(summaries, i, "model").text, word_of(summaries, i, "device").text,
               word_of(summaries, i, "unfused").text);
    printf("\n%*s", LABEL_WIDTH, "");
    for (size_t i = 0; i < count; i++) {
        char title[32];
        snprintf(title, sizeof title, "[%zu]", i + 1);
        printf(" %*s", CELL_WIDTH, title);
    }
    putchar('\n');
    for (size_t i = 0; i < PS_COUNT(TOTALS); i++)
        print_row(summaries, NULL, &TOTALS[i]);
    print_words(summaries, "trace_slowed_kernels");
    print_words(summaries, "idle");
    for (size_t i = 0; i < count; i++)
        print_new_units(summaries, i);
}

ps_status ps_cli_profile_report(const ps_settings *settings, ps_error *error)
{
    if (settings->n_operands < 1 || settings->n_operands > MOST_PROFILES)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "give 1 to %d folders that 'penstock profile -o DIR' wrote", MOST_PROFILES);
    json_object *summaries = json_object_new_array();
    ps_status status = PS_OK;
    for (int32_t i = 0; i < settings->n_operands && status == PS_OK; i++) {
        json_object *summary;
        status = ps_profile_read_summary(settings->operands[i], &summary, error);
        json_object_array_add(summaries, summary);
    }
    if (status == PS_OK && settings->json)
        ps_output_print(json_object_get(summaries));
    else if (status == PS_OK)
        print_report(summaries, settings->operands);
    json_object_put(summaries);
    return status;
}
