/* The GPU back end: describes each step to the device, and replays a graph for it where it can. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/gpu/draws.h"
#include "backends/gpu/forward.h"
#include "base/system.h"

enum { STEPS_IN_FLIGHT = PS_GPU_MARKS, STEP_ROWS = 2048 };

/* A step between submit and collect. Its memory is pinned. */
typedef struct {
    char *description;
    ps_gpu_output *masked_draws;
    ps_sampled *results; /* [max_outputs] */
    int32_t n_outputs;
} flight;

typedef struct {
    ps_backend backend;
    ps_gpu_device device;
    int32_t n_load_threads;
    unsigned unfused;
    const ps_plan *plan;
    ps_actions actions;
    ps_limits limits;
    ps_gpu_memory memory;
    ps_gpu_graph **graphs; /* [max_sequences + 1], set at the sizes that graph_rows gives */
    int32_t *page_table;   /* what the device's holds */
    ps_gpu_slot *slots;
    const ps_token_set **masks; /* [max_outputs], of the step being submitted */
    flight flights[STEPS_IN_FLIGHT];
    uint32_t n_submitted, n_collected;
} gpu_backend;

/* More generated rows than sequences occur only when a pre-empted one replays its own. */
static int32_t largest_graph(const gpu_backend *gpu)
{
    if (gpu->unfused & PS_UNFUSED_GRAPHS)
        return 0;
    return PS_MIN(gpu->limits.max_sequences, gpu->limits.max_outputs);
}

/* The size of the graph that serves `n_rows` generated rows. Rows of padding cost little, since
 * products work on 8 or 32 rows at a time anyway and the other kernels skip them. */
static int32_t graph_rows(const gpu_backend *gpu, int32_t n_rows)
{
    int32_t size = 1;
    while (size < n_rows)
        size += PS_MIN(size, 32);
    return PS_MIN(size, largest_graph(gpu));
}

static void launch_decode(gpu_backend *gpu, int32_t n_rows)
{
    const ps_gpu_step_shape shape = {{n_rows, n_rows, PS_SHORT_SPAN_ROWS}, .n_outputs = n_rows};
    ps_gpu_forward(&gpu->device, gpu->plan, &gpu->actions, &gpu->memory, &shape);
}

static void capture_graphs(gpu_backend *gpu)
{
    for (int32_t size = 0; size < largest_graph(gpu);) {
        size = graph_rows(gpu, size + 1);
        ps_gpu_capture_begin(&gpu->device);
        launch_decode(gpu, size);
        gpu->graphs[size] = ps_gpu_capture_end(&gpu->device);
    }
}

/* A graph's rows of padding need room too. */
static ps_limits with_graph_rows(const ps_limits *limits)
{
    ps_limits padded = *limits;
    padded.max_rows = PS_MAX(limits->max_rows, limits->max_outputs);
    return padded;
}

static ps_status gpu_load(ps_backend *backend, const ps_plan *plan, const ps_limits *limits,
                          ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_device *device = &gpu->device;
    ps_gpu_device_select(device);
    gpu->plan = plan;
    gpu->limits = with_graph_rows(limits);
    PS_TRY(ps_plan_fuse(plan, gpu->unfused, &gpu->actions, error));
    PS_TRY(ps_gpu_memory_create(device, plan, &gpu->limits, &gpu->memory, error));
    PS_TRY(ps_gpu_check_plan(plan, &gpu->memory, error));
    PS_TRY(ps_gpu_load_weights(device, plan, &gpu->memory, gpu->n_load_threads, error));

    gpu->graphs = calloc(limits->max_sequences + 1, sizeof(ps_gpu_graph *));
    gpu->page_table = calloc(limits->max_sequences, gpu->memory.page_table_pitch * sizeof(int32_t));
    gpu->slots = calloc(limits->max_sequences, sizeof *gpu->slots);
    gpu->masks = calloc(limits->max_outputs, sizeof(ps_token_set *));
    if (!gpu->graphs || !gpu->page_table || !gpu->slots || !gpu->masks)
        return PS_FAIL_MEMORY(error);
    for (flight *step = gpu->flights; step < gpu->flights + STEPS_IN_FLIGHT; step++) {
        step->description =
            ps_gpu_alloc_pinned(device, ps_gpu_description_bytes(limits, gpu->limits.max_rows));
        step->masked_draws = ps_gpu_alloc_pinned(
            device,
            ps_gpu_masked_draws_bytes(limits->max_outputs, limits->max_outputs, plan->vocab_size));
        step->results = ps_gpu_alloc_pinned(device, limits->max_outputs * sizeof(ps_sampled));
    }
    capture_graphs(gpu);
    return ps_gpu_check(device, error);
}

/* Uploads the span's pages from the first that differs from what the device has. */
static void update_page_table(gpu_backend *gpu, const ps_span *span)
{
    const size_t start = (size_t)span->slot * gpu->memory.page_table_pitch;
    const int32_t n_pages = PS_CEIL_DIV(span->first_position + span->n_rows, PS_PAGE_TOKENS);
    int32_t *known = gpu->page_table + start, first = 0;
    while (first < n_pages && known[first] == span->pages[first])
        first++;
    if (first == n_pages)
        return;
    const size_t size = (n_pages - first) * sizeof(int32_t);
    memcpy(known + first, span->pages + first, size);
    ps_gpu_upload(&gpu->device, gpu->memory.page_table + start + first, known + first, size);
}

/* Comes before describe_rows, while the shape's rows are still those before the span. */
static void describe_outputs(gpu_backend *gpu, const ps_span *span, const ps_gpu_description *to,
                             ps_sampled *results, ps_gpu_step_shape *shape)
{
    const int32_t first = span->n_rows - span->n_outputs;
    ps_gpu_output output = ps_gpu_prepare_draws(&gpu->device, &gpu->memory, gpu->plan->vocab_size,
                                                span, &gpu->slots[span->slot]);
    for (int32_t i = 0; i < span->n_outputs; i++) {
        const int32_t index = shape->n_outputs++;
        output.position = span->first_position + first + i;
        output.target = span->draw.targets ? span->draw.targets[i] : -1;
        output.last_token = i == span->n_outputs - 1 ? gpu->memory.last_tokens + span->slot : NULL;
        output.result = results + index;
        to->outputs[index] = output;
        gpu->masks[index] = span->draw.mask;
        to->output_rows[index] = shape->generated.n_rows + shape->prompt.n_rows + first + i;
    }
}

static void describe_rows(const gpu_backend *gpu, const ps_span *span, const ps_gpu_description *to,
                          ps_gpu_step_shape *shape)
{
    ps_gpu_row *rows = to->rows + shape->generated.n_rows + shape->prompt.n_rows;
    for (int32_t i = 0; i < span->n_rows; i++)
        rows[i] = (ps_gpu_row){span->tokens[i], span->slot, span->first_position + i,
                               span->first_position};
    ps_gpu_rows_shape *of_kind =
        span->kind == PS_ROWS_GENERATED ? &shape->generated : &shape->prompt;
    to->spans[shape->generated.n_spans + shape->prompt.n_spans] = (ps_gpu_span){
        .first_row = of_kind->n_rows,
        .n_rows = span->n_rows,
        .slot = span->slot,
        .first_position = span->first_position,
        .n_accepted = span->state.n_accepted,
        .n_tentative = span->state.n_tentative,
        .save_position = span->state.save_position,
        .save_to = gpu->limits.max_sequences + span->state.save_to,
    };
    of_kind->n_spans++;
    of_kind->n_rows += span->n_rows;
    of_kind->longest_span = PS_MAX(of_kind->longest_span, span->n_rows);
}

static void restore_state(gpu_backend *gpu, const ps_span *span)
{
    const size_t size = gpu->memory.state_floats;
    const size_t snapshot = gpu->limits.max_sequences + span->state.restore_from;
    if (span->state.restores && size > 0)
        ps_gpu_copy(&gpu->device, gpu->memory.states + span->slot * size,
                    gpu->memory.states + snapshot * size, size * sizeof(float));
}

static bool suits_a_graph(const gpu_backend *gpu, const ps_gpu_step_shape *shape)
{
    return !shape->sample_only && shape->prompt.n_rows == 0 && shape->n_outputs > 0 &&
           shape->generated.n_rows <= largest_graph(gpu) &&
           (gpu->memory.state_floats == 0 || shape->generated.longest_span <= PS_SHORT_SPAN_ROWS);
}

static void pad_description(const ps_gpu_description *to, int32_t size, ps_gpu_step_shape *shape)
{
    for (; shape->generated.n_rows < size; shape->generated.n_rows++)
        to->rows[shape->generated.n_rows] = (ps_gpu_row){.position = -1};
    for (; shape->generated.n_spans < size; shape->generated.n_spans++)
        to->spans[shape->generated.n_spans] = (ps_gpu_span){.n_rows = 0};
    for (; shape->n_outputs < size; shape->n_outputs++) {
        to->output_rows[shape->n_outputs] = 0;
        to->outputs[shape->n_outputs] = (ps_gpu_output){.result = NULL};
    }
}

/* The step's own sampler then has nothing to do, and gpu_draw launches it again. */
static void hold_back_draws(flight *own, ps_gpu_output *outputs)
{
    for (int32_t i = 0; i < own->n_outputs; i++) {
        own->masked_draws[i] = outputs[i];
        outputs[i].result = NULL;
    }
}

static ps_status gpu_draw(ps_backend *backend, const ps_token_set *const *masks, ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_device *device = &gpu->device;
    const int32_t mark = (gpu->n_submitted - 1) % STEPS_IN_FLIGHT;
    const flight *own = &gpu->flights[mark];
    ps_gpu_device_select(device);
    ps_gpu_upload_masked_draws(device, &gpu->memory, gpu->plan->vocab_size, own->masked_draws,
                               own->n_outputs, masks);
    ps_gpu_draw(device, gpu->plan, &gpu->memory, gpu->memory.masked_draws, own->n_outputs);
    ps_gpu_mark(device, mark);
    return ps_gpu_check(device, error);
}

static ps_status gpu_submit(ps_backend *backend, const ps_step *step, ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_device *device = &gpu->device;
    const int32_t mark = gpu->n_submitted++ % STEPS_IN_FLIGHT;
    flight *own = &gpu->flights[mark];
    ps_gpu_device_select(device);

    const ps_gpu_description description = ps_gpu_description_at(own->description, &gpu->limits);
    ps_gpu_step_shape shape = {.sample_only = step->sample_only};
    bool has_masks = step->masks_follow;
    for (const ps_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        if (!step->sample_only) {
            update_page_table(gpu, span);
            restore_state(gpu, span);
        }
        if (span->n_outputs > 0)
            describe_outputs(gpu, span, &description, own->results, &shape);
        describe_rows(gpu, span, &description, &shape);
        has_masks |= span->n_outputs > 0 && span->draw.mask;
    }
    own->n_outputs = shape.n_outputs;
    if (has_masks)
        hold_back_draws(own, description.outputs);
    const bool has_graph = suits_a_graph(gpu, &shape);
    if (has_graph)
        pad_description(&description, graph_rows(gpu, shape.generated.n_rows), &shape);

    const int32_t n_rows = shape.generated.n_rows + shape.prompt.n_rows;
    ps_gpu_upload(device, gpu->memory.description.outputs, own->description,
                  ps_gpu_description_bytes(&gpu->limits, n_rows));
    if (has_graph)
        ps_gpu_graph_launch(device, gpu->graphs[n_rows]);
    else
        ps_gpu_forward(device, gpu->plan, &gpu->actions, &gpu->memory, &shape);
    if (has_masks && !step->masks_follow)
        return gpu_draw(backend, gpu->masks, error);
    ps_gpu_mark(device, mark);
    return ps_gpu_check(device, error);
}

static ps_status gpu_collect(ps_backend *backend, ps_sampled *sampled, ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    const int32_t mark = gpu->n_collected++ % STEPS_IN_FLIGHT;
    const flight *own = &gpu->flights[mark];
    ps_gpu_wait(&gpu->device, mark);
    for (int32_t i = 0; i < own->n_outputs; i++)
        sampled[i] = own->results[i];
    return ps_gpu_check(&gpu->device, error);
}

static float *logits_of(const gpu_backend *gpu, int32_t output)
{
    return (float *)gpu->memory.logits.data + (size_t)output * gpu->memory.logits.pitch;
}

static ps_status gpu_read_logits(ps_backend *backend, int32_t output, float *logits,
                                 ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_download(&gpu->device, logits, logits_of(gpu, output),
                    gpu->plan->vocab_size * sizeof(float));
    return ps_gpu_check(&gpu->device, error);
}

static ps_status gpu_write_logits(ps_backend *backend, int32_t output, const float *logits,
                                  ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_upload(&gpu->device, logits_of(gpu, output), logits,
                  gpu->plan->vocab_size * sizeof(float));
    return ps_gpu_check(&gpu->device, error);
}

static ps_status gpu_read_expert_counts(ps_backend *backend, uint32_t *counts, ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_download(&gpu->device, counts, gpu->memory.times_chosen,
                    ps_plan_routed_experts(gpu->plan) * sizeof *counts);
    return ps_gpu_check(&gpu->device, error);
}

static ps_status gpu_measure_bandwidth(ps_backend *backend, double *bytes_per_second,
                                       ps_error *error)
{
    enum { N_TRIES = 3, N_READS = 8 };
    ps_gpu_device *device = &((gpu_backend *)backend)->device;
    /* 16 MiB a multiprocessor is far beyond any cache. */
    const size_t size =
        PS_MIN((size_t)device->n_multiprocessors << 24, ps_gpu_free_bytes(device) / 2);
    void *memory = ps_gpu_alloc(device, size);
    PS_TRY(ps_gpu_check(device, error));
    ps_gpu_zero(device, memory, size);
    *bytes_per_second = 0;
    for (int try = 0; try < N_TRIES; try++) {
        const double start = ps_system_seconds();
        for (int read = 0; read < N_READS; read++)
            ps_gpu_read_zeros(device, memory, size);
        ps_gpu_mark(device, 0);
        ps_gpu_wait(device, 0);
        const double speed = (double)size * N_READS / (ps_system_seconds() - start);
        *bytes_per_second = PS_MAX(*bytes_per_second, speed);
    }
    ps_gpu_free(memory);
    return ps_gpu_check(device, error);
}

static ps_status gpu_list_dispatches(ps_backend *backend, int32_t n_rows, ps_actions *dispatches,
                                     ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_census census = {0};
    gpu->device.census = &census;
    launch_decode(gpu, n_rows <= largest_graph(gpu) ? graph_rows(gpu, n_rows) : n_rows);
    gpu->device.census = NULL;
    *dispatches = census.listed;
    return census.lacks_memory ? PS_FAIL_MEMORY(error) : PS_OK;
}

static ps_status gpu_set_trace(ps_backend *backend, ps_trace *trace, ps_error *error)
{
    return ps_gpu_set_trace(&((gpu_backend *)backend)->device, trace, error);
}

static size_t gpu_free_bytes(const ps_backend *backend)
{
    return ps_gpu_free_bytes(&((const gpu_backend *)backend)->device);
}

static ps_footprint gpu_footprint(const ps_backend *backend, const ps_plan *plan,
                                  const ps_limits *limits)
{
    (void)backend;
    const ps_limits padded = with_graph_rows(limits);
    return ps_gpu_footprint(plan, &padded);
}

static void gpu_destroy(ps_backend *backend)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    for (; gpu->n_collected != gpu->n_submitted; gpu->n_collected++)
        ps_gpu_wait(&gpu->device, gpu->n_collected % STEPS_IN_FLIGHT);
    for (int32_t size = 1; gpu->graphs && size <= largest_graph(gpu); size++)
        ps_gpu_graph_destroy(gpu->graphs[size]);
    for (flight *step = gpu->flights; step < gpu->flights + STEPS_IN_FLIGHT; step++) {
        ps_gpu_free_pinned(step->description);
        ps_gpu_free_pinned(step->masked_draws);
        ps_gpu_free_pinned(step->results);
    }
    ps_gpu_memory_release(&gpu->memory);
    ps_gpu_device_close(&gpu->device);
    free(gpu->actions.actions);
    free(gpu->graphs);
    free(gpu->page_table);
    free(gpu->slots);
    free(gpu->masks);
    free(gpu);
}

static const ps_backend_ops gpu_ops = {
    .destroy = gpu_destroy,
    .free_bytes = gpu_free_bytes,
    .footprint = gpu_footprint,
    .load = gpu_load,
    .submit = gpu_submit,
    .draw = gpu_draw,
    .collect = gpu_collect,
    .read_logits = gpu_read_logits,
    .write_logits = gpu_write_logits,
    .measure_bandwidth = gpu_measure_bandwidth,
    .read_expert_counts = gpu_read_expert_counts,
    .list_dispatches = gpu_list_dispatches,
    .set_trace = gpu_set_trace,
};

ps_status ps_gpu_open(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    gpu_backend *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return PS_FAIL_MEMORY(error);
    gpu->backend =
        (ps_backend){.ops = &gpu_ops, .steps_in_flight = STEPS_IN_FLIGHT, .step_rows = STEP_ROWS};
    gpu->unfused = settings->unfused;
    gpu->n_load_threads = settings->threads ? (int32_t)settings->threads : ps_system_cores();
    if (ps_gpu_device_open(settings->kernels == PS_KERNELS_PORTABLE, &gpu->device, error) !=
        PS_OK) {
        gpu_destroy(&gpu->backend);
        return error->code;
    }
    snprintf(gpu->backend.description, sizeof gpu->backend.description, "%s", gpu->device.name);
    gpu->backend.pci_vendor = gpu->device.pci_vendor;
    memcpy(gpu->backend.pci_address, gpu->device.pci_address, sizeof gpu->backend.pci_address);
    *backend = &gpu->backend;
    return PS_OK;
}
