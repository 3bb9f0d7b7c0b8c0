/* penstock bench: the benchmark's report as a table or as JSON. */
#include "measure/bench.h"

#include <stdio.h>

#include "cli/cli.h"
#include "cli/output.h"

static double spread(const ps_bench_result *result)
{
    return (result->fastest - result->slowest) / result->median;
}

static json_object *result_json(const ps_bench_report *report, const ps_bench_result *result)
{
    const ps_bench_test *test = &result->test;
    json_object *object = json_object_new_object();
    ps_json_set_string(object, "test", ps_bench_kind_name(test->kind));
    ps_json_set_integer(object, "batch", test->batch);
    ps_json_set_integer(object, "tokens", test->n_tokens);
    ps_json_set_integer(object, "depth", test->depth);
    ps_json_set_real(object, "tokens_per_second", result->median);
    ps_json_set_real(object, "tokens_per_second_min", result->slowest);
    ps_json_set_real(object, "tokens_per_second_max", result->fastest);
    ps_json_set_real(object, "spread", spread(result));
    ps_json_set_real(object, "step_ms", result->step_seconds * 1e3);
    ps_json_set_integer(object, "draft_n", result->n_drafted);
    ps_json_set_integer(object, "draft_n_accepted", result->n_accepted);
    if (report->imposed_acceptance.is_set)
        ps_json_set_real(object, "imposed_acceptance", report->imposed_acceptance.value);
    json_object_object_add(object, "synthetic_cache", json_object_new_boolean(test->is_synthetic));
    ps_json_set_real(object, "gb_per_second", result->bytes_per_second / 1e9);
    ps_json_set_real(object, "bandwidth_gb_per_second", report->bandwidth / 1e9);
    ps_json_set_real(object, "gflop_per_second", result->flops_per_second / 1e9);
    ps_json_set_string(object, "device", report->device);
    if (report->n_ranks > 1)
        ps_json_set_integer(object, "ranks", report->n_ranks);
    ps_json_set_integer(object, "weights_bytes", (int64_t)report->weights_bytes);
    ps_json_set_integer(object, "cache_bytes", (int64_t)report->cache_bytes);
    ps_json_set_integer(object, "scratch_bytes", (int64_t)report->scratch_bytes);
    ps_json_set_integer(object, "peak_bytes", (int64_t)report->peak_bytes);
    ps_json_set_integer(object, "estimate_bytes", (int64_t)report->estimate_bytes);
    ps_json_set_integer(object, "dequant_cache_hits", report->n_copy_hits);
    ps_json_set_integer(object, "dequant_cache_misses", report->n_copy_misses);
    ps_verdict_to_json(&result->idle, object);
    if (report->n_experts > 0) {
        ps_json_set_integer(object, "experts", report->n_experts);
        ps_json_set_integer(object, "experts_touched", result->n_experts_touched);
        ps_json_set_real(object, "expert_evenness", result->expert_evenness);
    }
    return object;
}

static void print_json(const ps_bench_report *report)
{
    json_object *list = json_object_new_array();
    for (int32_t i = 0; i < report->n_results; i++)
        json_object_array_add(list, result_json(report, &report->results[i]));
    ps_output_print(list);
}

static void print_speculation(const ps_bench_report *report)
{
    bool is_synthetic = false;
    for (const ps_bench_result *result = report->results;
         result < report->results + report->n_results; result++) {
        is_synthetic |= result->test.is_synthetic;
        if (result->n_drafted > 0)
            printf("At batch %d, %lld of %lld drafts were accepted.\n", result->test.batch,
                   (long long)result->n_accepted, (long long)result->n_drafted);
    }
    if (report->imposed_acceptance.is_set)
        printf("Acceptance is imposed at %g a draft, not measured.\n",
               report->imposed_acceptance.value);
    if (is_synthetic)
        puts("The cache was filled with noise up to the depth.");
}

static void print_table(const ps_bench_report *report)
{
    printf("%-8s %6s %7s %7s %11s %7s %9s %13s", "test", "batch", "tokens", "depth", "tokens/s",
           "spread", "GB/s", "of bandwidth");
    printf("%s  idle\n", report->n_experts > 0 ? "  experts touched  evenness" : "");
    ps_verdict idle = {0};
    for (int32_t i = 0; i < report->n_results; i++) {
        const ps_bench_result *result = &report->results[i];
        const ps_bench_test *test = &result->test;
        printf("%-8s %6d %7d %7d %11.1f %6.1f%% %9.1f %12.0f%%", ps_bench_kind_name(test->kind),
               test->batch, test->n_tokens, test->depth, result->median, 100 * spread(result),
               result->bytes_per_second / 1e9, 100 * result->bytes_per_second / report->bandwidth);
        if (report->n_experts > 0)
            printf(" %7d of %5d %8.0f%%", result->n_experts_touched, report->n_experts,
                   100 * result->expert_evenness);
        printf("  %s\n", ps_idleness_name(result->idle.state));
        ps_verdict_keep_worse(&idle, &result->idle);
    }
    printf("\n%s reads %.1f GB/s.\n", report->device, report->bandwidth / 1e9);
    printf("Peak memory is %.1f MB%s, for weights of %.1f, a cache of %.1f and scratch of %.1f.\n",
           report->peak_bytes / 1e6, report->n_ranks > 1 ? " on rank 0" : "",
           report->weights_bytes / 1e6, report->cache_bytes / 1e6, report->scratch_bytes / 1e6);
    if (report->n_copy_hits > 0)
        printf("%lld of %lld products of long prompts had a dequantised copy.\n",
               (long long)report->n_copy_hits,
               (long long)report->n_copy_hits + report->n_copy_misses);
    print_speculation(report);
    if (idle.state != PS_IDLE_CLEAN)
        puts(ps_verdict_sentence(&idle).text);
}

ps_status ps_cli_bench(const ps_settings *settings, ps_error *error)
{
    if (settings->bench_sides.second)
        return ps_cli_bench_ab(settings, error);
    ps_bench_report report;
    PS_TRY(ps_bench_run(settings, NULL, NULL, &report, error));
    if (settings->json)
        print_json(&report);
    else
        print_table(&report);
    return PS_OK;
}
