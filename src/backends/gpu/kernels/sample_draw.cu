/* Draws each output's token and reports its log-probabilities. */
#include "backends/gpu/kernels/sample_chain.cuh"

namespace
{

/* What a block of the grid's y does. The ones after these two help the first with long rows. */
enum { DRAWS = 0, LISTS_ALTERNATIVES = 1, N_ROLES = 2 };

/* What a whole row's summaries add up to. */
struct RowSummary {
    Word best_key;          /* of the adjusted logits */
    float max_logit, total; /* of the softmax of the model's own; NaN when a logit isn't finite */

    DEVICE_FN RowSummary(const LogitRow &own, const LogitRow &adjusted)
        : best_key(0), max_logit(-INFINITY), total(0)
    {
#pragma unroll 3
        for (int chunk = threadIdx.x; chunk < own.n_chunks; chunk += SAMPLE_THREADS) {
            max_logit = fmaxf(max_logit, ps_sample_key_value(own.best_key(chunk)));
            best_key = Max()(best_key, adjusted.best_key(chunk));
        }
        max_logit = reduce_block<SAMPLE_THREADS>(max_logit, Max());
        best_key = reduce_block<SAMPLE_THREADS>(best_key, Max());
#pragma unroll 1
        for (int chunk = threadIdx.x; chunk < own.n_chunks; chunk += SAMPLE_THREADS)
            total += own.summaries[chunk].exponential_sum *
                     fast_exp2((ps_sample_key_value(own.best_key(chunk)) - max_logit) * LOG2_E);
        total = reduce_block<SAMPLE_THREADS>(total, Sum());
    }

    DEVICE_FN float logprob(float logit) const
    {
        return logit - max_logit - logf(total);
    }
};

DEVICE_FN void report_alternatives(const ShortList &list, const RowSummary &summary,
                                   const ps_gpu_output &output)
{
    const Word place = list.weight_before(CountKeys()(list.key));
    if (list.key && place < (Word)output.n_top)
        output.result->top[place] = {ps_sample_key_token(list.key),
                                     summary.logprob(ps_sample_key_value(list.key))};
}

template <class Set>
DEVICE_FN int draw_from(Set set, const LogitRow &row, const ps_gpu_output &output, Word best_key,
                        int &n_rounds)
{
    Chain<Set> chain(set, output, best_key);
    const int token = chain.draw(row);
    n_rounds = chain.n_rounds;
    return token;
}

KERNEL(SAMPLE_THREADS, 2) void draw(ps_gpu_sample_args args)
{
    const ps_gpu_output output = args.outputs[blockIdx.x];
    const ps_sampling &sampling = output.sampling;
    const bool lists = blockIdx.y == LISTS_ALTERNATIVES;
    const bool is_short =
        sampling.top_k > 0 && sampling.top_k <= MAX_LISTED_BEST && !(sampling.top_n_sigma > 0);
    const bool needs_help = !is_short && output.target < 0 && !ps_sample_takes_first(&sampling, 0);
    if (!output.result || (lists && !output.n_top) || (blockIdx.y >= N_ROLES && !needs_help))
        return;
    const LogitRow own(args, blockIdx.x, false), adjusted(args, blockIdx.x, true);
    await_earlier_kernels();

    const RowSummary summary(own, adjusted);
    int token = -1, n_rounds = 0;
    if (summary.total < INFINITY) {
        const Word best_key = summary.best_key;
        if (!lists && output.target >= 0) {
            token = output.target;
        } else if (!lists && ps_sample_takes_first(&sampling, ps_sample_key_value(best_key))) {
            token = ps_sample_key_token(best_key);
        } else if (lists || is_short) {
            const ShortList list =
                list_best(lists ? own : adjusted, lists ? output.n_top : sampling.top_k);
            if (lists)
                report_alternatives(list, summary, output);
            else
                token = draw_from(list, adjusted, output, best_key, n_rounds);
        } else {
            const SharedRow row = {adjusted, args.passes + (size_t)blockIdx.x * PS_GPU_MAX_PASSES};
            token = draw_from(row, adjusted, output, best_key, n_rounds);
        }
    }
    if (blockIdx.y != DRAWS || threadIdx.x != 0)
        return;
    output.result->token = token;
    output.result->logprob = token < 0 ? 0 : summary.logprob(own.logits[token]);
    output.result->rounds = n_rounds;
    output.result->confirms = output.precedes_draft && token == output.history[output.position + 1];
    args.drawn[blockIdx.x] = token;
    if (output.joins_history)
        output.history[output.position + 1] = max(token, 0);
}

} // namespace

void ps_gpu_sample(ps_gpu_device *device, const ps_gpu_sample_args *args, int32_t n_outputs)
{
    launch_summaries(device, *args, n_outputs);
    const int n_parts = PS_CEIL_DIV(count_chunks(*args), BLOCK_CHUNKS);
    const int n_at_once = 2 * device->n_multiprocessors / n_outputs;
    const int n_helpers = PS_MAX(PS_MIN(n_parts - 1, n_at_once - N_ROLES), 0);
    launch(device, draw, dim3(n_outputs, N_ROLES + n_helpers), SAMPLE_THREADS, 0, *args);
}
