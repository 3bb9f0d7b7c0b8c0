/* What the two ways through the experts share: choosing a row's picks, as ps_expert_rule says. */
#ifndef PS_BACKENDS_GPU_EXPERTS_CUH
#define PS_BACKENDS_GPU_EXPERTS_CUH

#include "backends/gpu/kernels/narrow.cuh"

/* All stages in two launches, for a few short generated rows. */
void launch_fused_experts(ps_gpu_device *device, const ps_gpu_experts_args &args);

__host__ DEVICE_FN int count_picks(const ps_expert_rule &rule)
{
    return rule.n_chosen + rule.n_shared;
}

/* As ps_experts_place. One rank is spared the division. */
DEVICE_FN int place_of(const ps_gpu_experts_args &args, int expert)
{
    if (args.n_ranks == 1)
        return expert;
    return expert % args.n_ranks == args.rank ? expert / args.n_ranks : PS_NONE;
}

/* One row's choice, in shared memory, made by a block of NARROW_THREADS. */
struct Choice {
    /* The higher merit has the larger key, and then the lower index. No two are equal, whatever
     * the logits, so each rank has exactly one expert. */
    uint64_t keys[PS_MAX_EXPERTS];
    float scores[PS_MAX_EXPERTS]; /* for a softmax, still the logits */
    int experts[PS_MAX_PICKS];
    float shared_gate;

    static DEVICE_FN uint64_t key_of(float merit, int index)
    {
        const uint32_t bits = __float_as_uint(merit + 0.f);
        return (uint64_t)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (uint32_t)~index;
    }

    static DEVICE_FN float merit_of(uint64_t key)
    {
        const uint32_t bits = key >> 32;
        return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
    }

    static DEVICE_FN int rank_of(const uint64_t *among, int count, int index)
    {
        const uint64_t own = among[index];
        int rank = 0;
#pragma unroll 16
        for (int i = 0; i < count; i++)
            rank += among[i] > own;
        return rank;
    }

    DEVICE_FN void drop_groups(const ps_expert_rule &rule)
    {
        SHARED(uint64_t[PS_MAX_EXPERTS / 2], ratings);
        const int size = rule.n_experts / rule.n_groups;
        for (int group = threadIdx.x; group < rule.n_groups; group += NARROW_THREADS) {
            uint64_t best = 0, second = 0;
            for (int i = group * size; i < (group + 1) * size; i++) {
                second = Max()(second, keys[i] < best ? keys[i] : best);
                best = Max()(best, keys[i]);
            }
            ratings[group] = key_of(merit_of(best) + merit_of(second), group);
        }
        __syncthreads();
        for (int i = threadIdx.x; i < rule.n_experts; i += NARROW_THREADS)
            if (rank_of(ratings, rule.n_groups, i / size) >= rule.n_kept_groups)
                keys[i] = (uint32_t)keys[i];
        __syncthreads();
    }

    DEVICE_FN void make(const ps_gpu_experts_args &args, int row)
    {
        const ps_expert_rule &rule = args.rule;
        const float *logits =
            static_cast<float *>(args.logits.data) + (size_t)row * args.logits.pitch;
        for (int i = threadIdx.x; i < rule.n_experts; i += NARROW_THREADS) {
            const float bias = args.score_bias ? args.score_bias[i] : 0;
            scores[i] = rule.scoring == PS_SCORES_SOFTMAX ? logits[i] : 1 / (1 + expf(-logits[i]));
            keys[i] = key_of(scores[i] + bias, i);
        }
        if (threadIdx.x == NARROW_THREADS - 1)
            shared_gate = rule.shared_is_gated ? 1 / (1 + expf(-logits[rule.n_experts])) : 1;
        if ((int)threadIdx.x < rule.n_shared)
            experts[rule.n_chosen + threadIdx.x] = rule.n_experts + threadIdx.x;
        __syncthreads();
        if (rule.n_groups > 1)
            drop_groups(rule);
        for (int i = threadIdx.x; i < rule.n_experts; i += NARROW_THREADS) {
            const int rank = rank_of(keys, rule.n_experts, i);
            if (rank < rule.n_chosen)
                experts[rank] = i;
        }
        __syncthreads();
    }

    DEVICE_FN float weight(const ps_expert_rule &rule, int pick) const
    {
        if (pick >= rule.n_chosen)
            return rule.shared_gain * shared_gate;
        const bool is_softmax = rule.scoring == PS_SCORES_SOFTMAX;
        const auto score = [&](int expert) {
            return is_softmax ? fast_exp2(LOG2_E * (scores[expert] - scores[experts[0]]))
                              : scores[expert];
        };
        const int n_terms = rule.normalise ? rule.n_chosen : is_softmax ? rule.n_experts : 0;
        float total = n_terms ? 1e-20f : 1;
        for (int i = 0; i < n_terms; i++)
            total += score(rule.normalise ? experts[i] : i);
        return score(experts[pick]) * (rule.gain / total);
    }

    /* By one thread for each of a row's picks. */
    DEVICE_FN void record(const ps_gpu_experts_args &args, int row, int pick, int place) const
    {
        args.picks[row * count_picks(args.rule) + pick] = {place_of(args, experts[pick]),
                                                           weight(args.rule, pick), place};
        if (pick < args.rule.n_chosen)
            atomicAdd(args.times_chosen + experts[pick], 1u);
    }
};

#endif
