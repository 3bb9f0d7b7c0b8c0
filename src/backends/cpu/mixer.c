/* The mixers. A task takes some heads of one group through the positions of one span, so no
 * two tasks share any of S. They do share the ring, which is written only after they end. */
#include <math.h>
#include <string.h>

#include "backends/cpu/step.h"

enum {
    EARLIER_ROWS = PS_CONV_TAPS - 1, /* that a position's convolution reads */
    /* Each task convolves its group's B and C again, so fewer would be less work, and more would
     * leave threads less to wait for. */
    TASKS_PER_THREAD = 2,
};

/* Some heads of one group, in one span. */
typedef struct {
    const ps_cpu_step *state;
    const ps_mixer_op *op;
    const ps_span *span;
    int32_t span_index;
    int32_t first_head, end_head, head_stride;
} share;

static share whole_span(const ps_cpu_step *state, int32_t index)
{
    const ps_mixer_op *op = &state->op->mixer;
    return (share){state, op, &state->step->spans[index], index, 0, op->n_heads, 1};
}

static int32_t tasks_per_group(const ps_cpu_step *state)
{
    const ps_mixer_op *op = &state->op->mixer;
    return PS_CEIL_DIV(op->n_heads / op->n_groups, state->heads_per_task);
}

static share share_of(const ps_cpu_step *state, int32_t task)
{
    const int32_t n_groups = state->op->mixer.n_groups, n_parts = tasks_per_group(state);
    share part = whole_span(state, task / n_parts / n_groups);
    const int32_t group_size = part.op->n_heads / n_groups, group = task / n_parts % n_groups;
    const int32_t first = task % n_parts * state->heads_per_task;
    part.head_stride = part.op->groups_cycle ? n_groups : 1;
    part.first_head =
        (part.op->groups_cycle ? group : group * group_size) + first * part.head_stride;
    part.end_head =
        part.first_head + PS_MIN(state->heads_per_task, group_size - first) * part.head_stride;
    return part;
}

static int32_t first_scanned(const ps_span *span)
{
    return span->first_position - span->state.n_accepted;
}

static int32_t end_position(const ps_span *span)
{
    return span->first_position + span->n_rows;
}

/* The step's row of one of the span's own positions. */
static int32_t row_at(const share *part, int32_t position)
{
    return part->state->cpu->memory.span_rows[part->span_index] + position -
           part->span->first_position;
}

/* ---- States: the slots', then the snapshots ---- */

static int32_t snapshot_state(const share *part, int32_t snapshot)
{
    return part->state->cpu->memory.n_slots + snapshot;
}

static size_t head_floats(const share *part)
{
    return ps_cpu_head_floats(part->op, part->state->cpu->kernels->lanes);
}

static float *head_at(const share *part, int32_t index, int32_t head)
{
    const ps_cpu_memory *memory = &part->state->cpu->memory;
    return (float *)memory->states.base + index * memory->state_floats + part->state->state_offset +
           head * head_floats(part);
}

static void clear_heads(const share *part, int32_t index)
{
    for (int32_t head = part->first_head; head < part->end_head; head += part->head_stride)
        memset(head_at(part, index, head), 0, head_floats(part) * sizeof(float));
}

static void copy_heads(const share *part, int32_t to, int32_t from)
{
    for (int32_t head = part->first_head; head < part->end_head; head += part->head_stride)
        memcpy(head_at(part, to, head), head_at(part, from, head),
               head_floats(part) * sizeof(float));
}

static size_t row_stride(const share *part)
{
    return ps_cpu_row_stride(ps_ring_width(part->op));
}

static float *ring_row(const share *part, int32_t index, int32_t position)
{
    return head_at(part, index, part->op->n_heads) + position % PS_RING_ROWS * row_stride(part);
}

/* A row of the ring, as the product gave it in this step or an earlier one. */
static const float *input_at(const share *part, int32_t position)
{
    if (position < part->span->first_position)
        return ring_row(part, part->span->slot, position);
    return part->state->cpu->memory.inputs[row_at(part, position)] + ps_mixer_inner_width(part->op);
}

static void restore_ring(const ps_cpu_step *state, int32_t index)
{
    const share part = whole_span(state, index);
    const int32_t end = part.span->first_position;
    const int32_t snapshot = snapshot_state(&part, part.span->state.restore_from);
    for (int32_t position = PS_MAX(end - EARLIER_ROWS, 0); position < end; position++)
        memcpy(ring_row(&part, part.span->slot, position), ring_row(&part, snapshot, position),
               ps_ring_width(part.op) * sizeof(float));
}

static void write_ring(const share *part, int32_t index, int32_t first, int32_t end)
{
    for (int32_t position = PS_MAX(first, 0); position < end; position++)
        memcpy(ring_row(part, index, position), input_at(part, position),
               ps_ring_width(part->op) * sizeof(float));
}

/* The snapshot comes first, since it may need rows that the slot's ring is about to lose. */
static void write_rings_task(void *context, int32_t index, int32_t thread)
{
    (void)thread;
    const share part = whole_span(context, index);
    const ps_span *span = part.span;
    const int32_t saved = span->state.save_position, end = end_position(span);
    if (saved)
        write_ring(&part, snapshot_state(&part, span->state.save_to), saved - EARLIER_ROWS, saved);
    const int32_t first_needed = end - span->state.n_tentative - EARLIER_ROWS;
    write_ring(&part, span->slot, PS_MAX(first_needed, span->first_position), end);
}

/* ---- The stages, over a run of positions. `rows` are like the ring's, convolved. ---- */

static void convolve_b_and_c(const share *part, const float *const *window, float *row)
{
    const ps_cpu *cpu = part->state->cpu;
    const ps_mixer_op *op = part->op;
    const int32_t size = op->state_size;
    const int32_t b_column = ps_mixer_inner_width(op) + ps_mixer_group(op, part->first_head) * size;
    const int32_t c_column = b_column + op->n_groups * size;
    cpu->kernels->convolve(cpu->plan, op, window, b_column, size, row);
    cpu->kernels->convolve(cpu->plan, op, window, c_column, size, row);
    if (op->kind == PS_MIXER_DELTA) {
        cpu->kernels->scale_to_length(1, size, row + b_column);
        cpu->kernels->scale_to_length(1 / sqrtf((float)size), size, row + c_column);
    }
}

static void convolve_head(const share *part, const float *const *window, int32_t head, float *row)
{
    const ps_cpu *cpu = part->state->cpu;
    const ps_mixer_op *op = part->op;
    const float *given = window[EARLIER_ROWS];
    const int32_t column = ps_mixer_conv_width(op) + head;
    cpu->kernels->convolve(cpu->plan, op, window, head * op->head_size, op->head_size, row);
    const float raw = given[column] + cpu->plan->vectors[op->step_bias].values[head];
    const float step = raw > 20 ? raw : log1pf(expf(raw));
    row[column] = PS_MIN(op->max_step, PS_MAX(op->min_step, step));
    if (op->kind == PS_MIXER_DELTA)
        row[column + op->n_heads] = 1 / (1 + expf(-given[column + op->n_heads]));
}

static void convolve(const share *part, int32_t first, int32_t end, bool has_b_and_c, float *rows)
{
    for (int32_t position = first; position < end; position++, rows += row_stride(part)) {
        const float *window[PS_CONV_TAPS];
        window[EARLIER_ROWS] = input_at(part, position);
        for (int32_t back = 1; back < PS_CONV_TAPS; back++)
            window[EARLIER_ROWS - back] = back <= position ? input_at(part, position - back) : NULL;
        if (has_b_and_c)
            convolve_b_and_c(part, window, rows);
        for (int32_t head = part->first_head; head < part->end_head; head += part->head_stride)
            convolve_head(part, window, head, rows);
    }
}

static void scan(const share *part, int32_t first, int32_t end, const float *rows)
{
    const ps_cpu *cpu = part->state->cpu;
    const ps_span *span = part->span;
    ps_cpu_scan job = {
        cpu->plan,   part->op,
        rows,        row_stride(part),
        end - first, .is_tentative = end > end_position(span) - span->state.n_tentative};
    for (int32_t position = PS_MAX(first, span->first_position); position < end; position++)
        job.outputs[position - first] = cpu->memory.outputs[row_at(part, position)];
    for (int32_t head = part->first_head; head < part->end_head; head += part->head_stride)
        cpu->kernels->scan(&job, head, head_at(part, span->slot, head));
}

static void gate(const share *part, int32_t first, int32_t end)
{
    const ps_cpu *cpu = part->state->cpu;
    const ps_mixer_op *op = part->op;
    const int32_t size = op->head_size;
    for (int32_t position = PS_MAX(first, part->span->first_position); position < end; position++) {
        const int32_t row = row_at(part, position);
        for (int32_t head = part->first_head; head < part->end_head; head += part->head_stride) {
            float *y = cpu->memory.outputs[row] + head * size;
            if (op->head_norm.kind != PS_NORM_NONE)
                cpu->kernels->norm(cpu->plan, &op->head_norm, y, size, y);
            cpu->kernels->gate(cpu->memory.inputs[row] + head * size, size, y);
        }
    }
}

/* ---- Jobs ---- */

/* A run stops where a snapshot is due, and the tentative rows are a run of their own. */
static int32_t end_of_run(const ps_span *span, int32_t first)
{
    const int32_t first_tentative = end_position(span) - span->state.n_tentative;
    if (first >= first_tentative)
        return end_position(span);
    const int32_t saved = span->state.save_position;
    return PS_MIN(first + PS_CPU_SCAN_ROWS, first < saved ? saved : first_tentative);
}

/* Unfused, each span has room for its accepted rows before its own. */
static float *convolved_at(const share *part, int32_t position)
{
    const int32_t row = row_at(part, position) + (part->span_index + 1) * PS_MAX_TENTATIVE_ROWS;
    return part->state->cpu->memory.convolved + row * row_stride(part);
}

/* With `scratch` for a run's convolved rows, it also does the stages before and after the scan. */
static void scan_span(const share *part, float *scratch)
{
    const ps_span *span = part->span;
    if (first_scanned(span) == 0)
        clear_heads(part, span->slot);
    else if (span->state.restores)
        copy_heads(part, span->slot, snapshot_state(part, span->state.restore_from));
    for (int32_t first = first_scanned(span), end; first < end_position(span); first = end) {
        end = end_of_run(span, first);
        if (scratch) {
            convolve(part, first, end, true, scratch);
            scan(part, first, end, scratch);
            gate(part, first, end);
        } else {
            scan(part, first, end, convolved_at(part, first));
        }
        if (end == span->state.save_position)
            copy_heads(part, snapshot_state(part, span->state.save_to), span->slot);
    }
}

static void fused_task(void *context, int32_t task, int32_t thread)
{
    const share part = share_of(context, task);
    scan_span(&part, ps_cpu_thread_scratch(part.state->cpu, thread));
}

static void convolve_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const share part = share_of(context, task);
    const int32_t first = first_scanned(part.span);
    /* These tasks share their rows, so the first of each group does B and C for all. */
    const bool is_first = task % tasks_per_group(context) == 0;
    convolve(&part, first, end_position(part.span), is_first, convolved_at(&part, first));
}

static void scan_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const share part = share_of(context, task);
    scan_span(&part, NULL);
}

static void gate_task(void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const share part = share_of(context, task);
    gate(&part, part.span->first_position, end_position(part.span));
}

void ps_cpu_run_mixer(ps_cpu_step *state, const ps_action *action)
{
    const ps_cpu *cpu = state->cpu;
    const ps_mixer_op *op = &state->op->mixer;
    const int32_t n_spans = state->step->n_spans;
    for (int32_t i = 0; i < n_spans && action->stages & PS_STAGE_CONVOLVE; i++)
        if (state->step->spans[i].state.restores)
            restore_ring(state, i);

    state->heads_per_task = PS_CEIL_DIV(op->n_heads, TASKS_PER_THREAD * cpu->n_threads);
    ps_task_fn *task = ps_action_is_fused(action)            ? fused_task
                       : action->stages == PS_STAGE_CONVOLVE ? convolve_task
                       : action->stages == PS_STAGE_SCAN     ? scan_task
                                                             : gate_task;
    ps_pool_run(cpu->pool, task, state, n_spans * op->n_groups * tasks_per_group(state));

    if (action->stages & PS_STAGE_GATE) {
        ps_pool_run(cpu->pool, write_rings_task, state, n_spans);
        state->state_offset += ps_cpu_part_floats(cpu, op);
    }
}
