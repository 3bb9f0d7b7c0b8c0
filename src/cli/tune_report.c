#include "cli/tune_report.h"

#include "engine/routing.h"
#include "measure/tune_inputs.h"

enum { N_FIGURES = 10, N_LEADING_FIGURES = 4 };

typedef struct {
    struct {
        const char *name;
        float value;
    } at[N_FIGURES];
} figures;

static figures figures_of(const ps_tune_cell *cell)
{
    return (figures){{
        {"iso_x", cell->isolated.ratio},
        {"pipe_x", cell->decode.ratio},
        {"pipe_spread", cell->decode.spread},
        {"rounds", cell->rounds},
        {"iso_select_us", cell->isolated.select_us},
        {"iso_rejection_us", cell->isolated.rejection_us},
        {"queued_select_us", cell->queued.select_us},
        {"queued_rejection_us", cell->queued.rejection_us},
        {"pipe_select_us", cell->decode.select_us},
        {"pipe_rejection_us", cell->decode.rejection_us},
    }};
}

static bool is_routed(const ps_tune_report *report, int32_t vocab_size, ps_tune_filters filters)
{
    const ps_routing routing = {.rejection = true, .cap = report->cap};
    const ps_sampling sampling = ps_tune_sampling(filters);
    return ps_routing_choose(&routing, &sampling, vocab_size) == PS_ROUTE_REJECTION;
}

/* ---- JSON ---- */

static void add_figures(json_object *object, const ps_tune_cell *cell, int32_t count)
{
    const figures all = figures_of(cell);
    for (int32_t i = 0; i < count; i++)
        ps_json_set_real(object, all.at[i].name, all.at[i].value);
}

static json_object *end_to_end_json(const ps_route_times *times)
{
    json_object *object = json_object_new_object();
    ps_json_set_real(object, "select_tokens_per_second", 1e6 / times->select_us);
    ps_json_set_real(object, "rejection_tokens_per_second", 1e6 / times->rejection_us);
    return object;
}

/* Its leading figures are those of the logits with the lower pipe_x. */
static json_object *joint_cell_json(const ps_tune_report *report, int32_t index, int32_t batch)
{
    const int32_t vocab_size = ps_tuning_vocabularies[index];
    const ps_tune_vocabulary *vocabulary = &report->vocabularies[index];
    const ps_tune_cell *cells = vocabulary->cells[batch][PS_TUNE_JOINT];
    const bool flat_is_worse =
        cells[PS_TUNE_FLAT].decode.ratio < cells[PS_TUNE_PEAKED].decode.ratio;

    json_object *object = json_object_new_object();
    ps_json_set_integer(object, "vocab", vocab_size);
    ps_json_set_integer(object, "batch", ps_tune_batches[batch]);
    add_figures(object, &cells[flat_is_worse ? PS_TUNE_FLAT : PS_TUNE_PEAKED], N_LEADING_FIGURES);
    json_object_object_add(object, "routed",
                           json_object_new_boolean(is_routed(report, vocab_size, PS_TUNE_JOINT)));
    for (ps_tune_shape shape = 0; shape < PS_TUNE_N_SHAPES; shape++) {
        json_object *detail = json_object_new_object();
        add_figures(detail, &cells[shape], N_FIGURES);
        json_object_object_add(object, ps_tune_shape_name(shape), detail);
    }
    if (ps_tune_batches[batch] == 1 && vocabulary->end_to_end.select_us > 0)
        json_object_object_add(object, "end_to_end", end_to_end_json(&vocabulary->end_to_end));
    return object;
}

json_object *ps_tune_report_cells(const ps_tune_report *report)
{
    json_object *list = json_object_new_array();
    for (int32_t index = 0; index < PS_TUNING_N_VOCABULARIES; index++)
        for (int32_t batch = 0; batch < PS_TUNE_N_BATCHES; batch++)
            json_object_array_add(list, joint_cell_json(report, index, batch));
    return list;
}

/* ---- CSV and the table, which have the same rows ---- */

enum {
    N_ROWS = PS_TUNE_N_FILTERS * PS_TUNING_N_VOCABULARIES * PS_TUNE_N_BATCHES * PS_TUNE_N_SHAPES
};

typedef struct {
    const char *filters, *logits;
    int32_t vocab_size, batch;
    const ps_tune_cell *cell;
    bool is_routed;
} row;

static row row_at(const ps_tune_report *report, int32_t number)
{
    const ps_tune_shape shape = number % PS_TUNE_N_SHAPES;
    number /= PS_TUNE_N_SHAPES;
    const int32_t batch = number % PS_TUNE_N_BATCHES;
    number /= PS_TUNE_N_BATCHES;
    const int32_t index = number % PS_TUNING_N_VOCABULARIES;
    const ps_tune_filters filters = number / PS_TUNING_N_VOCABULARIES;
    return (row){.filters = ps_tune_filters_name(filters),
                 .logits = ps_tune_shape_name(shape),
                 .vocab_size = ps_tuning_vocabularies[index],
                 .batch = ps_tune_batches[batch],
                 .cell = &report->vocabularies[index].cells[batch][filters][shape],
                 .is_routed = is_routed(report, ps_tuning_vocabularies[index], filters)};
}

void ps_tune_report_csv(const ps_tune_report *report, ps_buffer *text)
{
    const figures names = figures_of(&(ps_tune_cell){0});
    ps_buffer_append_text(text, "filters,vocab,batch,logits,routed");
    for (int32_t i = 0; i < N_FIGURES; i++)
        ps_buffer_printf(text, ",%s", names.at[i].name);
    ps_buffer_append_text(text, ",idle");
    for (int32_t number = 0; number < N_ROWS; number++) {
        const row one = row_at(report, number);
        const figures all = figures_of(one.cell);
        ps_buffer_printf(text, "\n%s,%d,%d,%s,%s", one.filters, one.vocab_size, one.batch,
                         one.logits, one.is_routed ? "true" : "false");
        for (int32_t i = 0; i < N_FIGURES; i++)
            ps_buffer_printf(text, ",%.9g", all.at[i].value);
        ps_buffer_printf(text, ",%s", ps_idleness_name(report->idle.state));
    }
    ps_buffer_append_text(text, "\n");
}

void ps_tune_report_print(const ps_tune_report *report)
{
    printf("%-17s %6s %5s %-6s %9s %12s %6s %6s %6s %6s %s\n", "filters", "vocab", "batch",
           "logits", "select us", "rejection us", "iso_x", "pipe_x", "spread", "rounds", "routed");
    for (int32_t number = 0; number < N_ROWS; number++) {
        const row one = row_at(report, number);
        const ps_tune_cell *cell = one.cell;
        printf("%-17s %6d %5d %-6s %9.1f %12.1f %6.2f %6.3f %6.3f %6.2f %s\n", one.filters,
               one.vocab_size, one.batch, one.logits, cell->isolated.select_us,
               cell->isolated.rejection_us, cell->isolated.ratio, cell->decode.ratio,
               cell->decode.spread, cell->rounds, one.is_routed ? "yes" : "no");
    }
    printf("\n");
    for (int32_t index = 0; index < PS_TUNING_N_VOCABULARIES; index++) {
        const ps_route_times *times = &report->vocabularies[index].end_to_end;
        if (times->select_us > 0)
            printf("End to end at %d: %.1f tokens/s with rejection, %.1f without.\n",
                   ps_tuning_vocabularies[index], 1e6 / times->rejection_us,
                   1e6 / times->select_us);
    }
    puts(ps_verdict_sentence(&report->idle).text);
    printf("The cap for top-k with top-p on %s is %d.\n", report->device, report->cap);
}
