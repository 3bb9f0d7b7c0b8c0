/* The GPU back end: describes each step to the device, and replays a graph for it where it can. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/gpu/describe.h"
#include "base/system.h"

enum {
    STEPS_IN_FLIGHT = PS_GPU_MARKS,
    STEP_ROWS = 2048,
    /* Left free for NCCL's or RCCL's own buffers. An allowance: several cards were not measured. */
    LIBRARY_BYTES = 1 << 30,
    /* Enough that the scheduler never finds the oldest still waiting for its upload. */
    DRAFTER_DESCRIPTIONS = (STEPS_IN_FLIGHT + 2) * PS_MAX_DRAFTER_STEPS,
};

typedef enum { TARGET_GRAPH, DRAFTER_GRAPH, REUSING_GRAPH, GRAPH_KINDS } graph_kind;

/* A step between submit and collect. Its memory is pinned. */
typedef struct {
    char *description;
    ps_gpu_output *masked_draws;
    ps_sampled *results; /* [max_outputs] */
    int32_t n_outputs;
    bool may_move; /* some of its held-back draws */
} flight;

typedef struct {
    ps_backend backend;
    ps_gpu_model model;
    ps_gpu_mirror mirror;
    int32_t n_load_threads;
    unsigned unfused;
    size_t reserved_bytes;
    /* [largest_graph + 1], set at the sizes that graph_rows gives */
    ps_gpu_graph *(*graphs)[GRAPH_KINDS];
    flight flights[STEPS_IN_FLIGHT];
    uint32_t n_submitted, n_collected;

    char *drafter_descriptions;                 /* a pinned ring */
    uint32_t followed_by[DRAFTER_DESCRIPTIONS]; /* the number of the target's next step */
    uint64_t n_drafter_steps;
} gpu_backend;

/* Once a rank is lost, the device's work ends without a fault but has no meaning. */
static ps_status check(gpu_backend *gpu, ps_error *error)
{
    ps_gpu_links_check(&gpu->model.links);
    return ps_gpu_check(&gpu->model.device, error);
}

/* ---- Graphs ---- */

/* Any more generated rows occur only when a pre-empted sequence replays its own. */
static int32_t largest_graph(const gpu_backend *gpu)
{
    const ps_limits *limits = &gpu->model.limits;
    if (gpu->unfused & PS_UNFUSED_GRAPHS || gpu->model.offload.split || gpu->model.memory.pooled ||
        ps_gpu_links_use_host(&gpu->model.links))
        return 0;
    return PS_MIN(limits->max_sequences * (limits->max_drafts + 1), limits->max_outputs);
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

static ps_gpu_step_shape graph_shape(const gpu_backend *gpu, graph_kind kind, int32_t n_rows)
{
    const int32_t n_spans = PS_MIN(n_rows, gpu->model.limits.max_sequences);
    return (ps_gpu_step_shape){
        .generated = {n_rows, n_spans, PS_SHORT_SPAN_ROWS},
        .n_outputs = kind == TARGET_GRAPH ? n_rows : n_spans,
        .flags = {.drafts = kind != TARGET_GRAPH, .reuses_choices = kind == REUSING_GRAPH}};
}

static void capture_graphs(gpu_backend *gpu, graph_kind kind, int32_t most_rows)
{
    for (int32_t size = 0; size < PS_MIN(most_rows, largest_graph(gpu));) {
        size = graph_rows(gpu, size + 1);
        const ps_gpu_step_shape shape = graph_shape(gpu, kind, size);
        ps_gpu_capture_begin(&gpu->model.device);
        ps_gpu_forward(&gpu->model, &shape);
        gpu->graphs[size][kind] = ps_gpu_capture_end(&gpu->model.device);
    }
}

/* NULL if none suits the step. Else the shape becomes the graph's. */
static ps_gpu_graph *find_graph(const gpu_backend *gpu, ps_gpu_step_shape *shape)
{
    const ps_step *flags = &shape->flags;
    if (flags->sample_only || flags->scores_only || shape->prompt.n_rows > 0 ||
        shape->n_outputs == 0 || shape->generated.n_rows > largest_graph(gpu) ||
        (gpu->model.memory.state_floats > 0 && shape->generated.longest_span > PS_SHORT_SPAN_ROWS))
        return NULL;
    const graph_kind kind = flags->reuses_choices ? REUSING_GRAPH
                            : flags->drafts       ? DRAFTER_GRAPH
                                                  : TARGET_GRAPH;
    const int32_t size = graph_rows(gpu, shape->generated.n_rows);
    const ps_gpu_step_shape padded = graph_shape(gpu, kind, size);
    if (!gpu->graphs[size][kind] || shape->n_outputs > padded.n_outputs)
        return NULL;
    *shape = padded;
    return gpu->graphs[size][kind];
}

/* ---- Loading ---- */

/* A graph's rows of padding need room too. */
static ps_limits with_graph_rows(const ps_limits *limits)
{
    ps_limits padded = *limits;
    padded.max_rows = PS_MAX(limits->max_rows, limits->max_outputs);
    return padded;
}

static size_t description_room(const ps_limits *limits)
{
    const ps_gpu_counts most = {limits->max_outputs, limits->max_sequences, limits->max_rows};
    return PS_ROUND_UP(ps_gpu_description_bytes(most), sizeof(void *));
}

/* Floats of one row of a stretch's buffers, at most. */
static size_t stretch_floats(const ps_gpu_model *model)
{
    const ps_split *split = model->offload.split;
    size_t most = 0;
    for (int32_t i = 0; i < split->n_stretches; i++) {
        size_t floats = 0;
        for (int32_t j = 0; j < split->stretches[i].n_buffers; j++)
            floats += model->memory.buffers[split->stretches[i].buffers[j]].pitch;
        most = PS_MAX(most, floats);
    }
    return most;
}

/* The CPU must know its rows' positions, and the host waits at every stretch anyway. So a step is
 * planned only when the one before it has ended. */
static void gpu_offload(ps_backend *backend, const ps_split *split, ps_backend *host)
{
    ((gpu_backend *)backend)->model.offload = (ps_gpu_offload){split, .host = host};
    backend->steps_in_flight = 1;
    backend->prompt_rows_beside_replies = host->prompt_rows_beside_replies;
}

static void allocate_pinned(gpu_backend *gpu)
{
    ps_gpu_device *device = &gpu->model.device;
    const ps_limits *limits = &gpu->model.limits;
    const int32_t n_outputs = limits->max_outputs;
    for (flight *step = gpu->flights; step < gpu->flights + STEPS_IN_FLIGHT; step++) {
        step->description = ps_gpu_alloc_pinned(device, description_room(limits));
        step->masked_draws = ps_gpu_alloc_pinned(
            device,
            ps_gpu_masked_draws_bytes(n_outputs, n_outputs, ps_gpu_drawn_tokens(gpu->model.plan)));
        step->results = ps_gpu_alloc_pinned(device, n_outputs * sizeof(ps_sampled));
    }
    if (gpu->model.plan->drafter)
        gpu->drafter_descriptions =
            ps_gpu_alloc_pinned(device, DRAFTER_DESCRIPTIONS * description_room(limits));
    if (gpu->model.offload.split)
        gpu->model.offload.rows = ps_gpu_alloc_pinned(
            device, limits->max_rows * stretch_floats(&gpu->model) * sizeof(float));
}

static ps_status join_ranks(gpu_backend *gpu, ps_error *error)
{
    ps_gpu_model *model = &gpu->model;
    ps_backend *backend = &gpu->backend;
    if (!backend->collectives || backend->collectives->n_ranks != model->plan->n_ranks)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "a shard needs the collectives of its %d ranks",
                       model->plan->n_ranks);
    model->links =
        (ps_gpu_links){.device = &model->device,
                       .host = backend->collectives,
                       .scratch = model->memory.exchanged,
                       .most_floats = ps_gpu_exchange_scratch(model->plan, &model->limits)};
    PS_TRY(ps_gpu_links_open(&model->links, backend->pci_address, error));
    snprintf(backend->description, sizeof backend->description, "%.220s, %s", model->device.name,
             model->links.description);
    return PS_OK;
}

static ps_status gpu_load(ps_backend *backend, const ps_plan *plan, const ps_limits *limits,
                          ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_model *model = &gpu->model;
    ps_gpu_mirror *mirror = &gpu->mirror;
    ps_gpu_device *device = &model->device;
    ps_gpu_device_select(device);
    model->plan = plan;
    model->limits = with_graph_rows(limits);
    PS_TRY(ps_plan_fuse(plan, gpu->unfused, &model->actions, error));
    PS_TRY(ps_gpu_memory_create(device, plan, &model->limits, &model->memory, error));
    PS_TRY(ps_gpu_check_plan(plan, &model->memory, error));
    if (plan->n_ranks)
        PS_TRY(join_ranks(gpu, error));
    PS_TRY(ps_gpu_load_weights(device, plan, &model->memory, gpu->n_load_threads, error));
    PS_TRY(
        ps_gpu_copies_create(device, plan, model->memory.matrices, limits, &model->copies, error));

    gpu->graphs = calloc(largest_graph(gpu) + 1, sizeof *gpu->graphs);
    const size_t table_row_bytes = model->memory.page_table_pitch * sizeof(int32_t);
    mirror->page_table = calloc(limits->max_sequences, table_row_bytes);
    mirror->window_page_table = calloc(limits->max_sequences, table_row_bytes);
    mirror->slots = calloc(limits->max_sequences, sizeof *mirror->slots);
    mirror->masks = calloc(limits->max_outputs, sizeof(ps_token_set *));
    if (!gpu->graphs || !mirror->page_table || !mirror->window_page_table || !mirror->slots ||
        !mirror->masks)
        return PS_FAIL_MEMORY(error);
    allocate_pinned(gpu);
    capture_graphs(gpu, TARGET_GRAPH, INT32_MAX);
    if (plan->drafter)
        capture_graphs(gpu, DRAFTER_GRAPH, INT32_MAX);
    if (plan->drafts_reuse_choices)
        capture_graphs(gpu, REUSING_GRAPH, limits->max_sequences);
    return check(gpu, error);
}

/* ---- Steps ---- */

static void launch_step(gpu_backend *gpu, const ps_step *step, const ps_gpu_step_shape *shape,
                        const char *description, ps_gpu_graph *graph)
{
    ps_gpu_model *model = &gpu->model;
    const ps_gpu_counts counts = ps_gpu_shape_counts(shape);
    ps_gpu_upload(&model->device, model->memory.description, description,
                  ps_gpu_description_bytes(counts));
    int32_t n_to_place = step->sample_only ? 0 : step->n_spans;
    while (n_to_place > 0 && step->spans[n_to_place - 1].drafts.place == PS_PLACE_EXACT)
        n_to_place--;
    const ps_gpu_draft_args args = {ps_gpu_description_at(model->memory.description, counts),
                                    .n_rejected = model->memory.n_rejected};
    if (n_to_place > 0)
        ps_gpu_place_spans(&model->device, &args, n_to_place);
    model->offload.step = step;
    if (graph)
        ps_gpu_graph_launch(&model->device, graph);
    else
        ps_gpu_forward(model, shape);
    gpu->backend.n_copy_hits = model->copies.n_hits;
    gpu->backend.n_copy_misses = model->copies.n_misses;
}

static void submit_drafter(gpu_backend *gpu, const ps_step *step)
{
    ps_gpu_model *model = &gpu->model;
    const size_t index = gpu->n_drafter_steps % DRAFTER_DESCRIPTIONS;
    char *description = gpu->drafter_descriptions + index * description_room(&model->limits);
    const bool may_be_queued = gpu->n_drafter_steps++ >= DRAFTER_DESCRIPTIONS &&
                               (int32_t)(gpu->n_collected - gpu->followed_by[index]) <= 0;
    if (may_be_queued) /* a download waits for the queue */
        ps_gpu_download(&model->device, &(int32_t){0}, model->memory.n_rejected, sizeof(int32_t));
    gpu->followed_by[index] = gpu->n_submitted;

    ps_gpu_step_shape shape = ps_gpu_shape_of(step);
    ps_gpu_graph *graph = find_graph(gpu, &shape);
    ps_gpu_describe(model, &gpu->mirror, step, &shape, model->memory.draft_results, description);
    launch_step(gpu, step, &shape, description, graph);
}

/* The step's own sampler then has nothing to do, and gpu_draw launches it again. */
static void hold_back_draws(flight *own)
{
    ps_gpu_output *outputs = (ps_gpu_output *)own->description;
    own->may_move = false;
    for (int32_t i = 0; i < own->n_outputs; i++) {
        own->may_move |= outputs[i].may_move;
        own->masked_draws[i] = outputs[i];
        outputs[i].result = NULL;
    }
}

static ps_status gpu_draw(ps_backend *backend, const ps_token_set *const *masks, ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_model *model = &gpu->model;
    const int32_t mark = (gpu->n_submitted - 1) % STEPS_IN_FLIGHT;
    const flight *own = &gpu->flights[mark];
    ps_gpu_device_select(&model->device);
    ps_gpu_upload_masked_draws(&model->device, &model->memory, model->plan->vocab_size,
                               own->masked_draws, own->n_outputs, masks);
    const ps_gpu_draft_args args = {{.outputs = model->memory.masked_draws},
                                    .n_rejected = model->memory.n_rejected,
                                    .n_outputs = own->n_outputs};
    if (own->may_move) {
        ps_gpu_place_outputs(&model->device, &args);
        /* The sampler reads its outputs before it waits, so something must come between. */
        ps_gpu_zero(&model->device, model->memory.drawn, sizeof(int32_t));
    }
    ps_gpu_draw(model, model->memory.masked_draws, own->n_outputs, false);
    ps_gpu_mark(&model->device, mark);
    return ps_gpu_check(&model->device, error);
}

static ps_status gpu_submit(ps_backend *backend, const ps_step *step, ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_device *device = &gpu->model.device;
    PS_TRY(check(gpu, error));
    ps_gpu_device_select(device);
    if (step->drafts) {
        submit_drafter(gpu, step);
        return ps_gpu_check(device, error);
    }
    const int32_t mark = gpu->n_submitted++ % STEPS_IN_FLIGHT;
    flight *own = &gpu->flights[mark];
    ps_gpu_step_shape shape = ps_gpu_shape_of(step);
    own->n_outputs = shape.n_outputs;
    ps_gpu_graph *graph = find_graph(gpu, &shape);
    ps_gpu_describe(&gpu->model, &gpu->mirror, step, &shape, own->results, own->description);

    bool has_masks = step->masks_follow;
    for (int32_t i = 0; i < own->n_outputs; i++)
        has_masks |= gpu->mirror.masks[i] != NULL;
    if (has_masks)
        hold_back_draws(own);
    launch_step(gpu, step, &shape, own->description, graph);
    if (has_masks && !step->masks_follow)
        return gpu_draw(backend, gpu->mirror.masks, error);
    ps_gpu_mark(device, mark);
    return ps_gpu_check(device, error);
}

static ps_status gpu_collect(ps_backend *backend, ps_sampled *sampled, ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    const int32_t mark = gpu->n_collected++ % STEPS_IN_FLIGHT;
    const flight *own = &gpu->flights[mark];
    ps_gpu_wait(&gpu->model.device, mark);
    for (int32_t i = 0; i < own->n_outputs; i++)
        sampled[i] = own->results[i];
    return check(gpu, error);
}

static ps_status gpu_read_pooled(ps_backend *backend, float *rows, ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_model *model = &gpu->model;
    const int32_t mark = gpu->n_collected++ % STEPS_IN_FLIGHT;
    const size_t n_floats = gpu->flights[mark].n_outputs * ps_plan_result_width(model->plan);
    ps_gpu_wait(&model->device, mark);
    if (n_floats > 0)
        ps_gpu_download(&model->device, rows, model->memory.pooled, n_floats * sizeof *rows);
    return check(gpu, error);
}

static float *logits_of(const gpu_backend *gpu, int32_t output)
{
    return (float *)gpu->model.memory.logits.data + (size_t)output * gpu->model.memory.logits.pitch;
}

static ps_status gpu_read_logits(ps_backend *backend, int32_t output, float *logits,
                                 ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_download(&gpu->model.device, logits, logits_of(gpu, output),
                    gpu->model.plan->vocab_size * sizeof(float));
    return ps_gpu_check(&gpu->model.device, error);
}

static ps_status gpu_write_logits(ps_backend *backend, int32_t output, const float *logits,
                                  ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    ps_gpu_upload(&gpu->model.device, logits_of(gpu, output), logits,
                  gpu->model.plan->vocab_size * sizeof(float));
    return ps_gpu_check(&gpu->model.device, error);
}

static ps_status gpu_read_expert_counts(ps_backend *backend, uint32_t *counts, ps_error *error)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    const ps_gpu_offload *offload = &gpu->model.offload;
    if (offload->split) { /* the CPU's experts are the first */
        PS_TRY(offload->host->ops->read_expert_counts(offload->host, counts, error));
        counts += ps_plan_routed_experts(&offload->split->host);
    }
    ps_gpu_download(&gpu->model.device, counts, gpu->model.memory.times_chosen,
                    ps_plan_routed_experts(gpu->model.plan) * sizeof *counts);
    return ps_gpu_check(&gpu->model.device, error);
}

static ps_status gpu_fill_cache(ps_backend *backend, ps_error *error)
{
    ps_gpu_model *model = &((gpu_backend *)backend)->model;
    if (model->offload.split)
        PS_TRY(model->offload.host->ops->fill_cache(model->offload.host, error));
    ps_gpu_memory_fill_cache(&model->device, model->plan, &model->memory, &model->limits);
    return ps_gpu_check(&model->device, error);
}

static ps_status gpu_measure_bandwidth(ps_backend *backend, double *bytes_per_second,
                                       ps_error *error)
{
    enum { N_TRIES = 3, N_READS = 8 };
    ps_gpu_device *device = &((gpu_backend *)backend)->model.device;
    /* 16 MiB a multiprocessor is far beyond any cache. */
    const size_t size =
        PS_MIN((size_t)device->n_multiprocessors << 24, ps_backend_bandwidth_room(backend));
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
    gpu->model.device.census = &census;
    const ps_gpu_step_shape shape = graph_shape(
        gpu, TARGET_GRAPH, n_rows <= largest_graph(gpu) ? graph_rows(gpu, n_rows) : n_rows);
    ps_gpu_forward(&gpu->model, &shape);
    gpu->model.device.census = NULL;
    *dispatches = census.listed;
    return census.lacks_memory ? PS_FAIL_MEMORY(error) : PS_OK;
}

static ps_status gpu_set_trace(ps_backend *backend, ps_trace *trace, ps_error *error)
{
    return ps_gpu_set_trace(&((gpu_backend *)backend)->model.device, trace, error);
}

static size_t gpu_free_bytes(const ps_backend *backend)
{
    const gpu_backend *gpu = (const gpu_backend *)backend;
    const size_t size = ps_gpu_free_bytes(&gpu->model.device);
    return size - PS_MIN(size, gpu->reserved_bytes);
}

static ps_footprint gpu_footprint(const ps_backend *backend, const ps_plan *plan,
                                  const ps_limits *limits)
{
    const ps_limits padded = with_graph_rows(limits);
    ps_footprint footprint = ps_gpu_footprint(plan, &padded);
    footprint.cache +=
        ps_gpu_copies_bytes(&((const gpu_backend *)backend)->model.device, plan, limits);
    footprint.scratch += ps_gpu_gemm_bytes(((const gpu_backend *)backend)->model.copies.gemm, plan);
    return footprint;
}

static void gpu_destroy(ps_backend *backend)
{
    gpu_backend *gpu = (gpu_backend *)backend;
    for (; gpu->n_collected != gpu->n_submitted; gpu->n_collected++)
        ps_gpu_wait(&gpu->model.device, gpu->n_collected % STEPS_IN_FLIGHT);
    if (gpu->model.links.nccl) { /* a drafter's steps have no mark */
        ps_gpu_mark(&gpu->model.device, 0);
        ps_gpu_wait(&gpu->model.device, 0);
    }
    for (int32_t size = 1; gpu->graphs && size <= largest_graph(gpu); size++)
        for (int kind = 0; kind < GRAPH_KINDS; kind++)
            ps_gpu_graph_destroy(gpu->graphs[size][kind]);
    ps_gpu_links_close(&gpu->model.links);
    ps_gpu_free_pinned(gpu->drafter_descriptions);
    ps_gpu_free_pinned(gpu->model.offload.rows);
    for (flight *step = gpu->flights; step < gpu->flights + STEPS_IN_FLIGHT; step++) {
        ps_gpu_free_pinned(step->description);
        ps_gpu_free_pinned(step->masked_draws);
        ps_gpu_free_pinned(step->results);
    }
    ps_gpu_copies_release(&gpu->model.copies);
    ps_gpu_memory_release(&gpu->model.memory);
    ps_gpu_device_close(&gpu->model.device);
    free(gpu->model.actions.actions);
    free(gpu->graphs);
    free(gpu->mirror.page_table);
    free(gpu->mirror.window_page_table);
    free(gpu->mirror.slots);
    free(gpu->mirror.masks);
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
    .read_pooled = gpu_read_pooled,
    .measure_bandwidth = gpu_measure_bandwidth,
    .read_expert_counts = gpu_read_expert_counts,
    .fill_cache = gpu_fill_cache,
    .list_dispatches = gpu_list_dispatches,
    .set_trace = gpu_set_trace,
    .offload = gpu_offload,
};

ps_status ps_gpu_open(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    gpu_backend *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return PS_FAIL_MEMORY(error);
    gpu->backend =
        (ps_backend){.ops = &gpu_ops, .steps_in_flight = STEPS_IN_FLIGHT, .step_rows = STEP_ROWS};
    gpu->unfused = settings->unfused;
    gpu->model.indexer_native_rows = (int32_t)settings->indexer_native_rows;
    gpu->n_load_threads = settings->threads ? (int32_t)settings->threads : ps_system_cores();
    ps_gpu_device_choose(settings->local_rank);
    if (ps_gpu_device_open(settings->kernels == PS_KERNELS_PORTABLE, &gpu->model.device, error) !=
        PS_OK) {
        gpu_destroy(&gpu->backend);
        return error->code;
    }
    snprintf(gpu->backend.description, sizeof gpu->backend.description, "%s",
             gpu->model.device.name);
    if (settings->n_ranks > 1 && gpu->model.device.pci_vendor)
        gpu->reserved_bytes = LIBRARY_BYTES;
    gpu->model.copies.gemm = ps_gpu_gemm_open(&gpu->model.device, settings);
    gpu->backend.borrows_ram = gpu->model.device.borrows_ram;
    gpu->backend.pci_vendor = gpu->model.device.pci_vendor;
    memcpy(gpu->backend.pci_address, gpu->model.device.pci_address,
           sizeof gpu->backend.pci_address);
    *backend = &gpu->backend;
    return PS_OK;
}
