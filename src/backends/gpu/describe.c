#include "backends/gpu/describe.h"

#include <string.h>

typedef struct {
    ps_gpu_model *model;
    ps_gpu_mirror *mirror;
    const ps_step *step;
    ps_sampled *results;
    ps_gpu_description to;
    ps_gpu_step_shape done; /* so far */
} writer;

/* [slots, page_table_pitch] */
typedef struct {
    int32_t *on_device, *known;
    size_t begin, end; /* the entries of `known` that wait for their upload */
} page_table;

static void count_span(const ps_span *span, ps_gpu_step_shape *shape)
{
    ps_gpu_rows_shape *of_kind =
        span->kind == PS_ROWS_GENERATED ? &shape->generated : &shape->prompt;
    of_kind->n_spans++;
    of_kind->n_rows += span->n_rows;
    of_kind->longest_span = PS_MAX(of_kind->longest_span, span->n_rows);
    shape->n_outputs += span->n_outputs;
}

ps_gpu_step_shape ps_gpu_shape_of(const ps_step *step)
{
    ps_gpu_step_shape shape = {.flags = *step};
    shape.flags.spans = NULL;
    shape.flags.n_spans = 0;
    for (int32_t i = 0; i < step->n_spans; i++)
        count_span(&step->spans[i], &shape);
    return shape;
}

static void upload_changes(ps_gpu_device *device, page_table *table)
{
    if (table->end > table->begin)
        ps_gpu_upload(device, table->on_device + table->begin, table->known + table->begin,
                      (table->end - table->begin) * sizeof(int32_t));
    table->begin = table->end = 0;
}

/* Takes over the span's pages from the first that differs from what the device has. Changes that
 * lie close together share an upload, since a step may start a hundred short prompts. */
static void update_pages(ps_gpu_model *model, page_table *table, const ps_span *span,
                         const int32_t *pages)
{
    enum { MOST_JOINED_ENTRIES = 4096 };
    const size_t start = (size_t)span->slot * model->memory.page_table_pitch;
    const size_t n_pages = PS_CEIL_DIV(span->first_position + span->n_rows, PS_PAGE_TOKENS);
    int32_t *known = table->known + start;
    if (memcmp(known, pages, n_pages * sizeof *known) == 0)
        return;
    size_t first = 0;
    while (known[first] == pages[first])
        first++;
    memcpy(known + first, pages + first, (n_pages - first) * sizeof *known);

    const size_t begin = start + first, end = start + n_pages;
    if (PS_MAX(end, table->end) - PS_MIN(begin, table->begin) > MOST_JOINED_ENTRIES)
        upload_changes(&model->device, table);
    table->begin = table->end ? PS_MIN(begin, table->begin) : begin;
    table->end = PS_MAX(end, table->end);
}

static void update_page_tables(ps_gpu_model *model, const ps_gpu_mirror *mirror,
                               const ps_step *step)
{
    page_table whole = {model->memory.page_table, .known = mirror->page_table};
    page_table windows = {model->memory.window_page_table, .known = mirror->window_page_table};
    for (const ps_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        update_pages(model, &whole, span, span->pages);
        if (windows.on_device)
            update_pages(model, &windows, span, span->window_pages);
    }
    upload_changes(&model->device, &whole);
    upload_changes(&model->device, &windows);
}

static void restore_state(ps_gpu_model *model, const ps_span *span)
{
    const size_t size = model->memory.state_floats;
    const size_t snapshot = model->limits.max_sequences + span->state.restore_from;
    if (span->state.restores && size > 0)
        ps_gpu_copy(&model->device, model->memory.states + span->slot * size,
                    model->memory.states + snapshot * size, size * sizeof(float));
}

static void describe_outputs(const writer *write, const ps_span *span)
{
    ps_gpu_model *model = write->model;
    const ps_gpu_counts before = ps_gpu_shape_counts(&write->done);
    const int32_t first = span->n_rows - span->n_outputs, n_drafts = span->drafts.n_drafts;
    ps_gpu_output output = {0};
    if (span->draw.skipped != UINT8_MAX)
        output = ps_gpu_prepare_draws(&model->device, &model->memory, model->plan->vocab_size, span,
                                      write->step->sample_only, &write->mirror->slots[span->slot]);
    for (int32_t i = 0; i < span->n_outputs; i++) {
        const int32_t index = before.n_outputs + i;
        const bool is_skipped = ps_span_skips(span, i);
        output.position = span->first_position + first + i;
        output.target = span->draw.targets ? span->draw.targets[i] : -1;
        output.result = is_skipped ? NULL : write->results + index;
        output.joins_history = n_drafts == 0 && i == span->n_outputs - 1;
        output.may_move = span->drafts.place != PS_PLACE_EXACT;
        output.precedes_draft = i < n_drafts;
        output.n_drafts = (int8_t)(i == 0 && !span->draw.skipped ? n_drafts : 0);
        output.n_imposed = (int8_t)(span->drafts.is_imposed ? span->drafts.n_imposed : PS_NONE);
        write->to.outputs[index] = output;
        write->to.output_rows[index] = before.n_rows + first + i;
        write->mirror->masks[index] = is_skipped ? NULL : span->draw.mask;
    }
}

static void describe_rows(const writer *write, const ps_span *span)
{
    const ps_gpu_counts before = ps_gpu_shape_counts(&write->done);
    const ps_gpu_rows_shape *of_kind =
        span->kind == PS_ROWS_GENERATED ? &write->done.generated : &write->done.prompt;
    const int32_t first =
        span->first_position - ps_plan_row_lag(write->model->plan, write->step->drafts);
    for (int32_t i = 0; i < span->n_rows; i++)
        write->to.rows[before.n_rows + i] = (ps_gpu_row){
            .token = span->tokens[i],
            .slot = span->slot,
            .position = first + i,
            .span_position = first,
            .span = of_kind->n_spans,
            .segment = span->second_segment > 0 && first + i >= span->second_segment,
        };
    write->to.spans[before.n_spans] = (ps_gpu_span){
        .first_row = of_kind->n_rows,
        .n_rows = span->n_rows,
        .slot = span->slot,
        .first_position = first,
        .n_accepted = span->state.n_accepted,
        .n_tentative = span->state.n_tentative,
        .save_position = span->state.save_position,
        .save_to = write->model->limits.max_sequences + span->state.save_to,
        .first_output = before.n_outputs,
        .n_outputs = span->n_outputs,
        .place = span->drafts.place,
        .first_kept_row = span->drafts.recalls_rows ? span->drafts.first_kept_row : PS_NONE,
    };
}

static void pad(const ps_gpu_description *to, ps_gpu_counts real, ps_gpu_counts padded)
{
    for (int32_t row = real.n_rows; row < padded.n_rows; row++)
        to->rows[row] = (ps_gpu_row){.position = -1};
    for (int32_t span = real.n_spans; span < padded.n_spans; span++)
        to->spans[span] = (ps_gpu_span){.n_rows = 0};
    for (int32_t output = real.n_outputs; output < padded.n_outputs; output++) {
        to->output_rows[output] = 0;
        to->outputs[output] = (ps_gpu_output){.result = NULL};
    }
}

void ps_gpu_describe(ps_gpu_model *model, ps_gpu_mirror *mirror, const ps_step *step,
                     const ps_gpu_step_shape *shape, ps_sampled *results, char *description)
{
    const ps_gpu_counts counts = ps_gpu_shape_counts(shape);
    writer write = {model, mirror, step, results, .to = ps_gpu_description_at(description, counts)};
    if (!step->sample_only)
        update_page_tables(model, mirror, step);
    for (const ps_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        if (!step->sample_only)
            restore_state(model, span);
        if (span->n_outputs > 0 && !ps_plan_pool(model->plan))
            describe_outputs(&write, span);
        describe_rows(&write, span);
        count_span(span, &write.done);
    }
    pad(&write.to, ps_gpu_shape_counts(&write.done), counts);
}
