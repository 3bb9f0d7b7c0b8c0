/* The GPU's choice of experts against the host's, on logits that are full of ties. */
#ifndef PS_TESTS_GPU_CHOICE_H
#define PS_TESTS_GPU_CHOICE_H

#include <math.h>

#include "backends/choice.h"
#include "backends/gpu/alone.h"

/* The logits have `n_levels` values. Returns the first failure. */
static ps_status check_choice(const ps_settings *settings, ps_expert_rule rule, uint32_t n_levels,
                              ps_error *error)
{
    enum { MOST_EXPERTS = PS_MAX_EXPERTS + PS_MAX_PICKS };
    float logits[MOST_EXPERTS];
    for (uint32_t i = 0; i < MOST_EXPERTS; i++)
        logits[i] = 0.37f * (float)((i * 2654435761u >> 13) % n_levels) - 0.5f;
    ps_pick expected[PS_MAX_PICKS];
    ps_choose_experts(NULL, &(ps_experts_op){.rule = rule, .score_bias = PS_NONE}, logits,
                      expected);

    ps_gpu_bench bench;
    ps_gpu_bench_open(&bench, settings);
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
    return ps_gpu_bench_close(&bench, error);
}

#endif
