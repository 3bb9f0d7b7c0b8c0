/* penstock bench --ab: reading the two sides, and their comparison as a table or as JSON. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/output.h"
#include "measure/ab.h"

static ps_status read_side(const ps_settings *shared, const char *flags, ps_settings *side,
                           ps_error *error)
{
    *side = *shared;
    side->model = side->config = NULL;
    side->bench_sides = (ps_text_pair){0};
    PS_TRY(ps_flags_read_text(&(ps_command){.name = "bench"}, flags, side, error));
    if (side->bench_sides.second || side->json != shared->json)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "--ab and --json belong outside the quotes; for no flags, give ''");
    if (!side->model && !side->config) {
        side->model = shared->model;
        side->config = shared->config;
    }
    if (!side->model && !side->config)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "no model given; use -m MODEL or --config FILE");
    return PS_OK;
}

static ps_verdict verdict_of(const ps_ab_result *result)
{
    ps_verdict idle = result->sides[0].idle;
    ps_verdict_add(&idle, &result->sides[1].idle);
    return idle;
}

static void add_side(const ps_ab_report *report, const ps_ab_side *side, json_object *object)
{
    ps_json_set_integer(object, "batch", side->test.batch);
    ps_json_set_integer(object, "tokens", side->test.n_tokens);
    ps_json_set_integer(object, "depth", side->test.depth);
    /* With all their digits, since a reader subtracts runs that may be nearly equal. */
    json_object_object_add(object, "tokens_per_second", json_object_new_double(side->median));
    ps_json_set_real(object, "spread", side->spread);
    json_object *runs = json_object_new_array();
    for (int32_t i = 0; i < report->n_runs; i++)
        json_object_array_add(runs, json_object_new_double(side->rates[i]));
    json_object_object_add(object, "runs", runs);
    ps_verdict_to_json(&side->idle, object);
}

static void print_json(const ps_ab_report *report, const char *const flags[2])
{
    json_object *list = json_object_new_array();
    for (int32_t i = 0; i < report->n_results; i++) {
        const ps_ab_result *result = &report->results[i];
        const ps_verdict idle = verdict_of(result);
        json_object *object = json_object_new_object();
        ps_json_set_string(object, "test", ps_bench_kind_name(result->sides[0].test.kind));
        for (int32_t side = 0; side < 2; side++) {
            json_object *of_side = ps_json_set_object(object, side ? "b" : "a");
            ps_json_set_string(of_side, "settings", flags[side]);
            ps_json_set_string(of_side, "device", report->devices[side]);
            add_side(report, &result->sides[side], of_side);
        }
        ps_json_set_real(object, "ratio", result->ratio);
        ps_json_set_real(object, "ratio_min", result->least_ratio);
        ps_json_set_real(object, "ratio_max", result->greatest_ratio);
        ps_verdict_to_json(&idle, object);
        json_object_array_add(list, object);
    }
    ps_output_print(list);
}

static void print_table(const ps_ab_report *report, const char *const flags[2])
{
    ps_verdict idle = {0};
    printf("%-8s %6s %11s %7s %6s %11s %7s %7s %16s  idle\n", "test", "batch", "A tokens/s",
           "spread", "batch", "B tokens/s", "spread", "B / A", "in the rounds");
    for (int32_t i = 0; i < report->n_results; i++) {
        const ps_ab_result *result = &report->results[i];
        const ps_verdict own = verdict_of(result);
        printf("%-8s", ps_bench_kind_name(result->sides[0].test.kind));
        for (const ps_ab_side *side = result->sides; side < result->sides + 2; side++)
            printf(" %6d %11.1f %6.1f%%", side->test.batch, side->median, 100 * side->spread);
        printf(" %7.3f %7.3f to %5.3f  %s\n", result->ratio, result->least_ratio,
               result->greatest_ratio, ps_idleness_name(own.state));
        ps_verdict_keep_worse(&idle, &own);
    }
    printf("\nMedians of %d runs of each side, in turns.\n", report->n_runs);
    for (int32_t side = 0; side < 2; side++)
        printf("%c is '%s' on %s.\n", 'A' + side, flags[side], report->devices[side]);
    if (idle.state != PS_IDLE_CLEAN)
        puts(ps_verdict_sentence(&idle).text);
}

ps_status ps_cli_bench_ab(const ps_settings *settings, ps_error *error)
{
    const char *const flags[2] = {settings->bench_sides.first, settings->bench_sides.second};
    ps_settings sides[2];
    for (int32_t side = 0; side < 2; side++)
        if (read_side(settings, flags[side], &sides[side], error) != PS_OK)
            return ps_error_prefix(error, "--ab, side %c", 'A' + side);
    ps_ab_report *report = malloc(sizeof *report);
    if (!report)
        return PS_FAIL_MEMORY(error);
    const ps_status status = ps_ab_run(sides, report, error);
    if (status == PS_OK)
        (settings->json ? print_json : print_table)(report, flags);
    free(report);
    return status;
}
