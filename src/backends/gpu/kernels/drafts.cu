/* Accepting drafts without the host, and the hidden states that an MTP layer drafts from. */
#include "backends/gpu/kernels/turn.cuh"

namespace
{

constexpr int THREADS = 256;

/* A wave for each span, which has at most PS_SHORT_SPAN_ROWS rows if it can move. */
KERNEL(2 * TEAM, 1) void place_spans(ps_gpu_draft_args args)
{
    await_earlier_kernels();
    ps_gpu_span span = args.step.spans[blockIdx.x];
    if (span.place == PS_PLACE_EXACT)
        return;
    const int shift = args.n_rejected[span.slot], index = threadIdx.x;
    const bool moves_back = span.place == PS_PLACE_MOVES_BACK;
    if (index < span.n_rows) {
        ps_gpu_row &row = args.step.rows[span.first_row + index];
        if (moves_back) {
            row.position -= shift;
            row.span_position -= shift;
        } else if (index >= span.n_rows - shift) {
            row.position = -1;
        }
    }
    if (index < span.n_outputs) {
        args.step.outputs[span.first_output + index].position -= shift;
        args.step.output_rows[span.first_output + index] -= moves_back ? 0 : shift;
    }
    if (moves_back) {
        span.first_position -= shift;
        span.n_accepted = max(span.n_accepted - shift, 0);
    } else {
        span.n_rows -= shift;
    }
    __syncthreads();
    if (index == 0)
        args.step.spans[blockIdx.x] = span;
}

/* A thread for each output. */
KERNEL(THREADS, 1) void place_outputs(ps_gpu_draft_args args)
{
    const int index = blockIdx.x * THREADS + threadIdx.x;
    await_earlier_kernels();
    if (index < args.n_outputs && args.step.outputs[index].may_move)
        args.step.outputs[index].position -= args.n_rejected[args.step.outputs[index].slot];
}

/* Likewise. */
KERNEL(THREADS, 1) void accept_drafts(ps_gpu_draft_args args)
{
    const int index = blockIdx.x * THREADS + threadIdx.x;
    await_earlier_kernels();
    if (index >= args.n_outputs)
        return;
    const ps_gpu_output &output = args.step.outputs[index];
    if (!output.result || output.n_drafts == 0)
        return;
    int32_t *drafts = output.history + output.position + 1;
    int n_accepted = 0;
    while (n_accepted < output.n_drafts && args.drawn[index + n_accepted] == drafts[n_accepted])
        n_accepted++;
    if (output.n_imposed != PS_NONE)
        n_accepted = (uint8_t)output.n_imposed;
    drafts[n_accepted] = max(args.drawn[index + n_accepted], 0);
    args.n_rejected[output.slot] = output.n_drafts - n_accepted;
}

DEVICE_FN float *kept_in_slot(const ps_gpu_kept_args &args, int slot, int position)
{
    return args.by_slot +
           ((size_t)slot * PS_KEPT_POSITIONS + position % PS_KEPT_POSITIONS) * args.width;
}

/* A block for each row. */
KERNEL(THREADS, 1) void keep(ps_gpu_kept_args args)
{
    allow_next_kernel();
    const ps_gpu_row row = args.rows[blockIdx.x];
    await_earlier_kernels();
    if (row.position < 0)
        return;
    const ps_gpu_span &span = args.spans[row.span];
    const int n_later = span.first_row + span.n_rows - 1 - blockIdx.x;
    const bool goes_to_slot = n_later < (args.of_drafter ? span.n_outputs : PS_KEPT_POSITIONS);
    if (args.of_drafter && !goes_to_slot)
        return;

    const float *input = floats_of_row(args.buffer, blockIdx.x);
    float squares = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < args.width; i += THREADS)
        squares = fmaf(input[i], input[i], squares);
    const float gain =
        rsqrtf(reduce_block<THREADS>(squares, Sum()) / args.width + args.norm.epsilon);
    float *in_slot = kept_in_slot(args, row.slot, row.position + args.of_drafter);
#pragma unroll 8
    for (int i = threadIdx.x; i < args.width; i += THREADS) {
        const float value = input[i] * gain * args.norm.weight[i];
        if (goes_to_slot)
            in_slot[i] = value;
        if (!args.of_drafter)
            args.by_row[(size_t)blockIdx.x * args.width + i] = value;
    }
    for (int i = threadIdx.x; args.row_choices && i < args.choice_pitch; i += THREADS)
        args.slot_choices[(size_t)row.slot * args.choice_pitch + i] =
            args.row_choices[(size_t)blockIdx.x * args.choice_pitch + i];
}

/* The grid is rows by parts of a row. */
KERNEL(THREADS, 1) void recall(ps_gpu_kept_args args)
{
    allow_next_kernel();
    const ps_gpu_row row = args.rows[blockIdx.x];
    const int column = blockIdx.y * THREADS + threadIdx.x;
    await_earlier_kernels();
    if (row.position < 0 || column >= args.width)
        return;
    const ps_gpu_span &span = args.spans[row.span];
    const float *kept =
        span.first_kept_row == PS_NONE
            ? kept_in_slot(args, row.slot, row.position)
            : args.by_row +
                  (size_t)(span.first_kept_row + blockIdx.x - span.first_row) * args.width;
    floats_of_row(args.buffer, blockIdx.x)[args.column + column] = kept[column];
}

} // namespace

void ps_gpu_place_spans(ps_gpu_device *device, const ps_gpu_draft_args *args, int32_t n_spans)
{
    launch(device, place_spans, dim3(n_spans), is_amd() ? 2 * TEAM : TEAM, 0, *args);
}

void ps_gpu_place_outputs(ps_gpu_device *device, const ps_gpu_draft_args *args)
{
    launch(device, place_outputs, dim3(PS_CEIL_DIV(args->n_outputs, THREADS)), THREADS, 0, *args);
}

void ps_gpu_accept_drafts(ps_gpu_device *device, const ps_gpu_draft_args *args)
{
    launch(device, accept_drafts, dim3(PS_CEIL_DIV(args->n_outputs, THREADS)), THREADS, 0, *args);
}

void ps_gpu_keep(ps_gpu_device *device, const ps_gpu_kept_args *args, int32_t n_rows)
{
    launch(device, keep, dim3(n_rows), THREADS, 0, *args);
}

void ps_gpu_recall(ps_gpu_device *device, const ps_gpu_kept_args *args, int32_t n_rows)
{
    launch(device, recall, dim3(n_rows, PS_CEIL_DIV(args->width, THREADS)), THREADS, 0, *args);
}
