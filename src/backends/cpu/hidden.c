/* The hidden states that an MTP layer takes, as plan/drafting.h describes them. */
#include <string.h>

#include "backends/cpu/step.h"

static float *slot_hidden(const ps_cpu *cpu, const ps_span *span, int32_t position)
{
    return cpu->memory.slot_hidden[span->slot * PS_KEPT_POSITIONS + position % PS_KEPT_POSITIONS];
}

/* The op's rows are all of the target's, or those of the drafter's that have an output. */
static void keep_task(void *context, int32_t task, int32_t thread)
{
    const ps_cpu_step *state = context;
    const ps_cpu *cpu = state->cpu;
    const ps_step *step = state->step;
    const int32_t row = cpu->memory.selected[task];
    const int32_t width = cpu->plan->buffers[state->op->input].width;
    const ps_cpu_row *at = &cpu->memory.rows[row];
    const int32_t n_later = at->span->n_rows - 1 - at->index;
    float *normed = step->drafts ? ps_cpu_thread_scratch(cpu, thread) : cpu->memory.row_hidden[row];
    cpu->kernels->norm(cpu->plan, &state->op->keep.norm, cpu->memory.inputs[task], width, normed);
    if (n_later < PS_KEPT_POSITIONS)
        memcpy(slot_hidden(cpu, at->span, at->span->first_position + at->index), normed,
               width * sizeof *normed);
    if (step->drafts && !step->reuses_choices && n_later == 0)
        memcpy(ps_cpu_slot_choice(cpu, at->span->slot), ps_cpu_row_choice(cpu, row),
               cpu->memory.latent.choice_size * sizeof(int32_t));
}

void ps_cpu_run_keep(ps_cpu_step *state)
{
    ps_pool_run(state->cpu->pool, keep_task, state, state->n_selected);
}

static void recall_task(void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const ps_cpu_step *state = context;
    const ps_cpu *cpu = state->cpu;
    const ps_cpu_row *at = &cpu->memory.rows[row];
    const ps_span_drafts *drafts = &at->span->drafts;
    const float *kept = drafts->recalls_rows
                            ? cpu->memory.row_hidden[drafts->first_kept_row + at->index]
                            : slot_hidden(cpu, at->span, at->position);
    memcpy(ps_cpu_buffer_row(cpu, state->op->output, row) + state->op->recall.output_column, kept,
           state->op->recall.width * sizeof *kept);
}

void ps_cpu_run_recall(ps_cpu_step *state)
{
    ps_pool_run(state->cpu->pool, recall_task, state, state->n_rows);
}
