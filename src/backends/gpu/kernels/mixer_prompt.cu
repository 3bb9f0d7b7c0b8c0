/* Mamba-2's prompts on the matrix units, CHUNK_ROWS positions at a time. With S as it is before a
 * chunk, and fade(s, t) the product of the decays after row s up to row t:
 *
 *   y[t] = fade(-1, t) S C[t] + the sum over s <= t of fade(s, t) dt[s] (C[t] . B[s]) x[s]
 *   S    = fade(-1, last) S + the sum over s of fade(s, last) dt[s] x[s] B[s]'
 *
 * Chunks lie at fixed positions and later rows add only zeros to y, so where a prompt is cut
 * changes no bit. A span leaves S at the start of its unfinished chunk, and that chunk's rows in
 * the ring. One launch prepares all that doesn't involve x or S. The next goes through the chunks.
 */
#include "backends/gpu/kernels/mixer_chunks.cuh"

#ifndef __HIP__
#include "backends/gpu/kernels/mixer_chunk_scan.cuh"

namespace
{

constexpr int PREPARE_THREADS = 2 * CHUNK_STATES, PREPARE_TEAMS = PREPARE_THREADS / TEAM;
constexpr int PREPARED_HEADS = PREPARE_THREADS / CHUNK_ROWS;

struct alignas(16) PrepareMemory {
    float vectors[2][CHUNK_ROWS][CHUNK_STATES + 8]; /* B and C */
    float dot_parts[PREPARE_TEAMS][CHUNK_ROWS * CHUNK_ROWS];
    float dots[CHUNK_ROWS][CHUNK_ROWS]; /* [t, s]: C[t] . B[s] */
    float decays[PREPARED_HEADS][CHUNK_ROWS];
};

/* Each team takes some octets of states: its part of the dots, and the operands unless NULL. */
DEVICE_FN void multiply_vectors(PrepareMemory &memory, GroupChunk *operands)
{
    const int lane = team_lane(), group = lane / 4, pair = lane % 4 * 2;
    const auto &b = memory.vectors[0], &c = memory.vectors[1];
    float4 dots[2] = {};
#pragma unroll
    for (int i = 0; i < OCTETS / PREPARE_TEAMS; i++) {
        const int octet = i * PREPARE_TEAMS + team_index(), state = octet * 8;
        const float4 own_c = join(c[group] + state + pair, c[group + 8] + state + pair);
        const LeftOperand left = LeftOperand::of(exchange_middle(own_c));
        const float4 own_b = join(b[group] + state + pair, b[group + 8] + state + pair);
        multiply_floats(dots[0], left, RightOperand::of(own_b.x, own_b.y));
        multiply_floats(dots[1], left, RightOperand::of(own_b.z, own_b.w));
        if (operands) {
            operands->c[octet][lane] = own_c;
            operands->b[octet][lane] =
                make_float4(b[pair][state + group], b[pair + 1][state + group],
                            b[pair + 8][state + group], b[pair + 9][state + group]);
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float *part = memory.dot_parts[team_index()] + group * CHUNK_ROWS + half * 8 + pair;
        *reinterpret_cast<float2 *>(part) = make_float2(dots[half].x, dots[half].y);
        *reinterpret_cast<float2 *>(part + 8 * CHUNK_ROWS) =
            make_float2(dots[half].z, dots[half].w);
    }
}

/* The grid is chunks by runs of each group's heads by spans. A thread convolves one column of B or
 * C, and then takes one row of one head. Rows outside the span get no step and don't decay. */
KERNEL(PREPARE_THREADS, 4) void prepare_chunks(ps_gpu_mixer_args args)
{
    SHARED(PrepareMemory, memory);
    allow_next_kernel();
    const ps_mixer_op &op = args.shape.op;
    const ChunkedSpan span(args, blockIdx.z, 0);
    const int chunk = blockIdx.x, first = span.position_of(chunk);
    if (chunk >= span.n_chunks)
        return;
    const int group = blockIdx.y % op.n_groups, run = blockIdx.y / op.n_groups;
    const int own_head = threadIdx.x / CHUNK_ROWS, own_row = threadIdx.x % CHUNK_ROWS;
    const int group_heads = op.n_heads / op.n_groups, in_group = run * PREPARED_HEADS + own_head;
    const int head = group * group_heads + min(in_group, group_heads - 1);
    auto column = ConvolvedColumn::of_b_or_c(args, group, threadIdx.x / CHUNK_STATES,
                                             threadIdx.x % CHUNK_STATES);
    const auto of_step = ConvolvedColumn::of_step(args, head, 0);
    const float skip = args.skip[head];
    await_earlier_kernels();

    float raw[HISTORY + CHUNK_ROWS];
    if (first - HISTORY >= span.first_position && first + CHUNK_ROWS <= span.end) {
        const float *from = span.raw_row(first - HISTORY) + column.source;
#pragma unroll
        for (int i = 0; i < HISTORY + CHUNK_ROWS; i++)
            raw[i] = from[i * args.input.pitch];
    } else {
#pragma unroll
        for (int i = 0; i < HISTORY + CHUNK_ROWS; i++)
            raw[i] = column.read(span, first - HISTORY + i);
    }
    const bool is_scanned = first + own_row >= span.start && first + own_row < span.end;
    const float step = is_scanned ? of_step.step_of(op, of_step.read(span, first + own_row)) : 0;
    memory.decays[own_head][own_row] = is_scanned ? of_step.decay_of(step) : 1;
#pragma unroll
    for (int i = 0; i < HISTORY + CHUNK_ROWS; i++) {
        const float value = column.convolve(raw[i]);
        if (i >= HISTORY)
            memory.vectors[threadIdx.x / CHUNK_STATES][i - HISTORY][threadIdx.x % CHUNK_STATES] =
                value;
    }
    __syncthreads();
    multiply_vectors(memory, run == 0 ? span.of_group(chunk, group) : nullptr);
    __syncthreads();
    float dot = 0;
#pragma unroll
    for (const auto &part : memory.dot_parts)
        dot += part[threadIdx.x];
    memory.dots[threadIdx.x / CHUNK_ROWS][own_row] = dot;
    __syncthreads();
    if (in_group >= group_heads)
        return;

    HeadChunk &prepared = *span.of_head(chunk, head);
    float weight = step, fade = 1;
#pragma unroll
    for (int row = 0; row < CHUNK_ROWS; row++) {
        (row > own_row ? weight : fade) *= memory.decays[own_head][row];
        prepared.within[row][row_slot(own_row)] =
            row < own_row ? 0 : fmaf(weight, memory.dots[row][own_row], row == own_row ? skip : 0);
    }
    prepared.into_state[row_slot(own_row)] = weight;
    prepared.from_state[own_row] = fade;
}

/* The grid is blocks of channels by spans. */
template <class Source, bool GATES>
KERNEL(CHUNK_THREADS, 1)
void scan_chunks(ps_gpu_mixer_args args)
{
    allow_next_kernel();
    const ChunkedSpan span(args, blockIdx.y, blockIdx.x);
    if (span.n_chunks == 0)
        return;
    const ChunkScan<Source> scan(span);
    if (threadIdx.x < CREW)
        scan.advance();
    else if (threadIdx.x >= 2 * CREW)
        scan.bring_vectors();
    else
        scan.feed_and_finish(GATES);
    if (span.save_position) {
        scan.keep(span.save_to, max(span.stop_before(span.save_position) - HISTORY, 0),
                  span.save_position);
        __syncthreads(); /* it may have read the slot's ring */
    }
    scan.keep(span.slot, max(span.stop_before(span.committed) - HISTORY, span.first_position),
              span.end);
}

} // namespace
#endif

size_t ps_gpu_mixer_scratch_floats(const ps_mixer_op *op, size_t n_rows, size_t n_spans)
{
    const ps_gpu_mixer_shape shape = ps_gpu_mixer_shape_of(op);
    const size_t n_chunks = takes_chunks(shape) ? n_rows / CHUNK_ROWS + n_spans * SPARE_CHUNKS : 0;
    return PS_MAX((n_rows + n_spans * most_replayed(shape)) * shape.convolved_width,
                  n_chunks * chunk_bytes(*op) / sizeof(float));
}

void ps_gpu_mix_prompt(ps_gpu_device *device, const ps_gpu_mixer_args *args, unsigned stages)
{
    if (!takes_chunks(args->shape) || stages == PS_STAGE_GATE) {
        ps_gpu_mix(device, args, stages);
        return;
    }
#ifndef __HIP__
    const ps_mixer_op &op = args->shape.op;
    if (stages & PS_STAGE_CONVOLVE) {
        const int n_runs = PS_CEIL_DIV(op.n_heads / op.n_groups, PREPARED_HEADS);
        const dim3 grid(args->longest_span / CHUNK_ROWS + SPARE_CHUNKS, n_runs * op.n_groups,
                        args->n_spans);
        launch(device, prepare_chunks, grid, PREPARE_THREADS, 0, *args);
    }
    const auto scan = [&](void (*kernel)(ps_gpu_mixer_args), size_t source_bytes) {
        launch(device, kernel, dim3(op.n_heads * args->shape.head_blocks, args->n_spans),
               CHUNK_THREADS, sizeof(CrewMemory) + source_bytes, *args);
    };
    if (!(stages & PS_STAGE_SCAN))
        return;
#ifdef __CUDACC__
    if (stages & PS_STAGE_GATE && device->warpgroup_products) {
        scan(scan_chunks<BulkVectors, true>, BulkVectors::SHARED_BYTES);
        return;
    }
#endif
    scan(stages & PS_STAGE_GATE ? scan_chunks<DirectVectors, true>
                                : scan_chunks<DirectVectors, false>,
         0);
#endif
}
