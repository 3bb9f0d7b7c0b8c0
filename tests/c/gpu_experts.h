/* test_gpu.c's tests of the experts' kernels. */
#ifndef PS_TESTS_GPU_EXPERTS_H
#define PS_TESTS_GPU_EXPERTS_H

#include <math.h>

#include "backends/choice.h"
#include "backends/gpu/alone.h"
#include "gpu_suite.h"

/* Both sides of the fused experts' rows and of each size of group. Two of three experts are chosen,
 * so that one gets more rows than a group holds. */
static void test_expert_boundaries(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_conformance suite = {.prompt_rows = IS_EMULATED ? 70 : 300,
                                  .cuts = {1, {33}},
                                  .batch_sizes = {5, {4, 5, 7, 8, 30}}};
    const char *experts = ", \"num_local_experts\": 3, \"num_experts_per_tok\": 2";
    check(suite, &(ps_test_model){"expert-groups", .format = {4, 64, .type = PS_F16}, "mixtral", 64,
                                  64, 40, 1, 1, 16, experts});
    if (!IS_EMULATED)
        check((ps_conformance){.prompt_rows = 3, .batch_sizes = {1, {3}}},
              &(ps_test_model){"experts-long-norm", .format = {4, 64, .type = PS_F16}, "mixtral",
                               4160, 64, 16, 1, 1, 16, experts});
}

/* The choice against the host's, on logits that have only `n_levels` values. */
static void check_choice(ps_expert_rule rule, uint32_t n_levels)
{
    enum { MOST_EXPERTS = PS_MAX_EXPERTS + PS_MAX_PICKS };
    float logits[MOST_EXPERTS];
    for (uint32_t i = 0; i < MOST_EXPERTS; i++)
        logits[i] = 0.37f * (float)((i * 2654435761u >> 13) % n_levels) - 0.5f;
    ps_pick expected[PS_MAX_PICKS];
    ps_choose_experts(NULL, &(ps_experts_op){.rule = rule, .score_bias = PS_NONE}, logits,
                      expected);

    ps_gpu_bench bench;
    ps_gpu_bench_open(&bench, &settings);
    ps_gpu_pick found[PS_MAX_PICKS] = {0};
    ps_gpu_experts_args args = {
        .up = {.kind = PS_ROWS_GENERATED, .n_rows = 1}, .rule = rule, .n_ranks = 1};
    args.logits.data = ps_gpu_bench_array(&bench, logits, sizeof logits);
    args.rows = ps_gpu_bench_array(&bench, NULL, sizeof *args.rows);
    args.times_chosen = ps_gpu_bench_array(&bench, NULL, MOST_EXPERTS * sizeof(uint32_t));
    args.expert_rows = ps_gpu_bench_array(&bench, NULL, MOST_EXPERTS * sizeof(int32_t));
    args.picks = ps_gpu_bench_array(&bench, NULL, sizeof found);
    if (ps_gpu_bench_ok(&bench)) {
        ps_gpu_experts(&bench.device, &args, PS_STAGE_CHOOSE);
        ps_gpu_download(&bench.device, found, args.picks, sizeof found);
    }
    for (int32_t i = 0; i < ps_rule_picks(&rule); i++)
        if (found[i].expert != expected[i].expert ||
            !(fabsf(found[i].weight - expected[i].weight) <= 1e-5f * expected[i].weight))
            ps_gpu_bench_fail(&bench, "pick %d of %d experts is %d with %g, not %d with %g", i,
                              rule.n_experts, found[i].expert, (double)found[i].weight,
                              expected[i].expert, (double)expected[i].weight);
    ps_error error;
    assert_ok(ps_gpu_bench_close(&bench, &error), &error);
}

static void test_ties_between_experts(void **state)
{
    (void)state;
    skip_without_gpu();
    const ps_expert_rule rules[] = {
        {PS_SCORES_SOFTMAX, 7, 5, 1, 1, .gain = 1},
        {PS_SCORES_SOFTMAX, PS_MAX_EXPERTS, 30, 1, 1, true, 1, 2, 0.5f, .shared_is_gated = true},
        {PS_SCORES_SIGMOID, 130, 9, 65, 6, .gain = 2.5f, 1, 1, .shared_is_gated = true},
    };
    for (uint32_t i = 0; i < 2 * PS_COUNT(rules); i++)
        check_choice(rules[i / 2], i % 2 ? 5 : 1);
}

#endif
