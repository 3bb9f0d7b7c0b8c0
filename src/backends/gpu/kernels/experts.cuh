/* What the two ways through the experts share: choosing a row's picks, as ps_expert_rule says, and
 * the slices of a generated row's sums. */
#ifndef PS_BACKENDS_GPU_EXPERTS_CUH
#define PS_BACKENDS_GPU_EXPERTS_CUH

#include "backends/gpu/kernels/product.cuh"

/* Sets those that suit the fused kernels. Generated rows take them, whichever kernels run. */
void choose_expert_slices(ps_gpu_experts_args &args);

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

constexpr int CHOICE_THREADS = NORM_THREADS;

/* One row's choice, in shared memory, made by a block of CHOICE_THREADS. */
struct Choice {
    /* Keys are in the order of their merits, and a NaN has one too. */
    static constexpr uint32_t PADDING = 0, LEAST_KEY = 1, RUN = 64;
    alignas(16) uint32_t keys[PS_MAX_EXPERTS], ratings[PS_MAX_EXPERTS / 2];
    float scores[PS_MAX_EXPERTS + 4]; /* for a softmax, still the logits */
    int experts[PS_MAX_PICKS];

    static DEVICE_FN uint32_t key_of(float merit)
    {
        const uint32_t bits = __float_as_uint(merit + 0.f);
        return max(bits >> 31 ? ~bits : bits | 1u << 31, LEAST_KEY);
    }

    static DEVICE_FN float merit_of(uint32_t key)
    {
        return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
    }

    /* Calls use(index, rank) once for each key. Two threads count those that are larger, or equal
     * and earlier, so each rank has exactly one. The keys are padded to whole runs. */
    template <class Use>
    static DEVICE_FN void rank_all(const uint32_t *among, int count, Use use)
    {
        const uint4 *quads = reinterpret_cast<const uint4 *>(among);
        const unsigned half = threadIdx.x % 2, padded = PS_ROUND_UP((unsigned)count, RUN);
#pragma unroll 1
        for (unsigned index = threadIdx.x / 2; index < padded; index += CHOICE_THREADS / 2) {
            const uint32_t own = among[index];
            const uint4 near = quads[index / 4];
            int rank = 0;
#pragma unroll 1
            for (unsigned first = half; first < padded / 4; first += RUN / 4) {
#pragma unroll
                for (unsigned i = 0; i < RUN / 4; i += 2) {
                    const uint4 four = quads[first + i];
                    const uint32_t bar = own - (first + i < index / 4);
                    rank += (four.x > bar) + (four.y > bar) + (four.z > bar) + (four.w > bar);
                }
            }
            rank += shuffle_xor(rank, 1, TEAM) + ((index % 4 > 0) & (near.x == own)) +
                    ((index % 4 > 1) & (near.y == own)) + ((index % 4 > 2) & (near.z == own));
            if (half == 0 && own != PADDING)
                use(index, rank);
        }
        __syncthreads();
    }

    DEVICE_FN void drop_groups(const ps_expert_rule &rule)
    {
        const int size = rule.n_experts / rule.n_groups;
#pragma unroll 1
        for (int group = threadIdx.x; group < PS_ROUND_UP(rule.n_groups, (int)RUN);
             group += CHOICE_THREADS) {
            uint32_t best = PADDING, second = PADDING;
#pragma unroll 4
            for (int i = group * size; i < min((group + 1) * size, rule.n_experts); i++) {
                second = max(second, min(keys[i], best));
                best = max(best, keys[i]);
            }
            ratings[group] = best == PADDING ? PADDING : key_of(merit_of(best) + merit_of(second));
        }
        __syncthreads();
        rank_all(ratings, rule.n_groups, [&](int group, int rank) {
#pragma unroll 1
            for (int i = 0; i < size && rank >= rule.n_kept_groups; i++)
                keys[group * size + i] = LEAST_KEY;
        });
    }

    /* The first half of choosing. logit_at(index) gives one of the router's logits. */
    template <class Logits>
    DEVICE_FN void score(const ps_gpu_experts_args &args, Logits logit_at)
    {
        const ps_expert_rule &rule = args.rule;
        const int n_logits = rule.n_experts + rule.shared_is_gated;
        if ((int)threadIdx.x < rule.n_shared)
            experts[rule.n_chosen + threadIdx.x] = rule.n_experts + threadIdx.x;
        if (threadIdx.x < (-rule.n_experts & (RUN - 1)))
            keys[rule.n_experts + threadIdx.x] = PADDING;
#pragma unroll 1
        for (int i = threadIdx.x; i < n_logits; i += CHOICE_THREADS) {
            const float bias = args.score_bias && i < rule.n_experts ? args.score_bias[i] : 0;
            const float logit = logit_at(i);
            const float own = rule.scoring == PS_SCORES_SOFTMAX ? logit : sigmoid(logit);
            scores[i] = own;
            if (i < rule.n_experts)
                keys[i] = key_of(own + bias);
        }
        __syncthreads();
    }

    DEVICE_FN void pick(const ps_expert_rule &rule)
    {
        if (rule.n_groups > 1)
            drop_groups(rule);
        rank_all(keys, rule.n_experts, [&](int expert, int rank) {
            if (rank < rule.n_chosen)
                experts[rank] = expert;
        });
    }

    static DEVICE_FN float sigmoid(float logit)
    {
        return __fdividef(1, 1 + expf(-logit));
    }

    /* By a whole team. A lane gets the weight of the pick with its own number. */
    DEVICE_FN float weigh(const ps_expert_rule &rule) const
    {
        const bool is_softmax = rule.scoring == PS_SCORES_SOFTMAX;
        const auto score_of = [&](int expert) {
            return is_softmax ? fast_exp2(LOG2_E * (scores[expert] - scores[experts[0]]))
                              : scores[expert];
        };
        const bool is_chosen = team_lane() < rule.n_chosen;
        const float own = is_chosen ? score_of(experts[team_lane()]) : 0;
        float total = rule.normalise ? own : 0;
#pragma unroll 1
        for (int i = team_lane(); is_softmax && !rule.normalise && i < rule.n_experts; i += TEAM)
            total += score_of(i);
        total = reduce_lanes(total, TEAM, Sum()) + (rule.normalise || is_softmax ? 1e-20f : 1);
        if (is_chosen)
            return own * (rule.gain / total);
        if (!rule.shared_is_gated)
            return rule.shared_gain;
        const float gate = scores[rule.n_experts];
        return rule.shared_gain * (is_softmax ? sigmoid(gate) : gate);
    }
};

static_assert(PS_MAX_PICKS <= TEAM, "a lane for each pick");

#endif
