/* Laying out the back end's memory, and filling it with the weights. */
#include <stdatomic.h>
#include <stdlib.h>

#include "backends/cpu/cpu.h"
#include "backends/exchange.h"
#include "backends/sampler.h"
#include "base/system.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#endif

enum { CACHE_LINE_BYTES = 64 };

/* The line that follows each piece is there for AddressSanitizer to guard. */
static void *take(ps_cpu_region *region, size_t count, size_t item_size)
{
    const size_t start = region->size, size = count * item_size;
    region->size += PS_ROUND_UP(size, CACHE_LINE_BYTES) + CACHE_LINE_BYTES;
    if (!region->base)
        return NULL;
    ASAN_POISON_MEMORY_REGION(region->base + start + size, region->size - start - size);
    return region->base + start;
}

static int32_t tiles_per_read(const ps_cpu_matrix *matrix, const ps_weight *weight)
{
    return PS_MAX(1, ps_weight_read_bytes(weight) / ps_cpu_matrix_staging_bytes(matrix, weight));
}

/* Returns the most working memory that a thread needs for any weight. */
static size_t lay_out_weights(const ps_cpu *cpu, const ps_plan *plan, ps_cpu_memory *memory)
{
    size_t thread_bytes = 0;
    memory->matrices = take(&memory->weights, plan->n_weights, sizeof(ps_cpu_matrix));
    for (int32_t i = 0; i < plan->n_weights; i++) {
        const ps_weight *weight = &plan->weights[i];
        ps_cpu_matrix matrix = ps_cpu_matrix_shape(weight, cpu->kernels->lanes);
        matrix.strips = take(&memory->weights, 2, ps_cpu_half_bytes(&matrix));
        if (memory->matrices)
            memory->matrices[i] = matrix;
        const size_t tile_bytes = ps_cpu_matrix_staging_bytes(&matrix, weight);
        thread_bytes = PS_MAX(thread_bytes, tiles_per_read(&matrix, weight) * tile_bytes);
        thread_bytes = PS_MAX(thread_bytes, ps_cpu_input_row_bytes(PS_CPU_FLOAT, weight->columns));
    }
    return thread_bytes;
}

/* Returns pointers to `count` rows. */
static float **take_rows(ps_cpu_region *region, size_t count, int32_t width)
{
    float **rows = take(region, count, sizeof *rows);
    float *values = take(region, count * ps_cpu_row_stride(width), sizeof *values);
    for (size_t i = 0; rows && i < count; i++)
        rows[i] = values + i * ps_cpu_row_stride(width);
    return rows;
}

static size_t expert_input_bytes(const ps_cpu *cpu, const ps_weight *weight)
{
    return ps_cpu_input_row_bytes(ps_cpu_weight_input_type(cpu->kernels, weight, false),
                                  weight->columns);
}

static void lay_out_routing(const ps_cpu *cpu, const ps_plan *plan, int32_t n_rows,
                            ps_cpu_memory *memory)
{
    ps_cpu_routing *routing = &memory->routing;
    size_t n_entries = 0;
    int32_t inner_width = 0, width = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != PS_OP_EXPERTS)
            continue;
        const ps_weight *up = &plan->weights[op->experts.up],
                        *down = &plan->weights[op->experts.down];
        const size_t row_bytes = PS_MAX(expert_input_bytes(cpu, up), expert_input_bytes(cpu, down));
        routing->prepared_bytes =
            PS_MAX(routing->prepared_bytes, PS_ROUND_UP(row_bytes, CACHE_LINE_BYTES));
        routing->most_batch_rows = PS_MIN(n_rows, PS_CPU_BATCH_ROWS);
        n_entries = PS_MAX(n_entries, (size_t)n_rows * ps_rule_picks(&op->experts.rule));
        inner_width = PS_MAX(inner_width, down->columns);
        width = PS_MAX(width, down->rows);
    }
    const size_t n_places = PS_MAX(n_entries, (size_t)cpu->n_threads * routing->most_batch_rows);
    ps_cpu_region *scratch = &memory->scratch;
    routing->picks = take(scratch, n_entries, sizeof(ps_pick));
    routing->entries = take(scratch, n_entries, sizeof(int32_t));
    routing->entry_rows = take(scratch, n_entries, sizeof(int32_t));
    routing->batches = take(scratch, n_entries, sizeof(ps_cpu_batch));
    routing->prepared = take(scratch, n_places, routing->prepared_bytes);
    routing->hidden = take_rows(scratch, n_places, inner_width);
    routing->results = take_rows(scratch, n_entries, width);
    routing->counts = take(scratch, ps_plan_routed_experts(plan), sizeof(uint32_t));
}

/* Returns the working memory that a thread needs. */
static size_t lay_out_mixers(const ps_cpu *cpu, const ps_plan *plan, const ps_limits *limits,
                             ps_cpu_memory *memory)
{
    size_t row_bytes = 0;
    memory->state_floats = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != PS_OP_MIXER)
            continue;
        memory->state_floats += ps_cpu_part_floats(cpu, &op->mixer);
        row_bytes = PS_MAX(row_bytes, ps_cpu_row_stride(ps_ring_width(&op->mixer)) * sizeof(float));
    }
    memory->n_slots = limits->max_sequences;
    memory->states.size = ((size_t)limits->max_sequences + limits->n_snapshots) *
                          memory->state_floats * sizeof(float);
    const size_t n_rows = limits->max_rows + (size_t)limits->max_sequences * PS_MAX_TENTATIVE_ROWS;
    if (cpu->unfused & PS_UNFUSED_SSM)
        memory->convolved = take(&memory->scratch, n_rows, row_bytes);
    return PS_CPU_SCAN_ROWS * row_bytes;
}

/* Elements of an op's part of a page, as kernels.h lays it out. */
static size_t part_elements(const ps_op *op, int32_t lanes)
{
    if (op->kind == PS_OP_ATTENTION)
        return op->attention.n_kv_heads * ps_cpu_head_elements(&op->attention, lanes);
    if (op->kind == PS_OP_LATENT)
        return (size_t)PS_PAGE_TOKENS * ps_cpu_entry_width(&op->latent, lanes);
    if (op->kind == PS_OP_INDEXER)
        return PS_PAGE_TOKENS * (sizeof(float) + PS_ROUND_UP(op->indexer.head_size, 2)) /
               sizeof(uint16_t);
    return 0;
}

/* It reads only what it has just stored, so all such ops share the start of a page. */
static bool shares_part(const ps_op *op)
{
    return op->kind == PS_OP_ATTENTION && op->attention.bidirectional;
}

/* Adds the pages of one kind to the cache. */
static void lay_out_pages(const ps_cpu *cpu, const ps_plan *plan, const ps_limits *limits,
                          bool of_windows, ps_cpu_memory *memory)
{
    ps_cpu_page_part part = {.offset = memory->cache.size / sizeof(uint16_t),
                             .n_pages = of_windows ? limits->n_window_pages : limits->n_pages,
                             .is_in_window_pages = of_windows};
    size_t shared_size = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (ps_op_has_window_pages(op, limits) != of_windows)
            continue;
        const size_t size = part_elements(op, cpu->kernels->lanes);
        if (shares_part(op))
            shared_size = PS_MAX(shared_size, size);
        else
            part.page_stride += size;
    }
    part.page_stride += shared_size;
    size_t next_offset = part.offset + shared_size;
    memory->cache.size += part.n_pages * part.page_stride * sizeof(uint16_t);
    for (int32_t i = 0; memory->parts && i < plan->n_ops; i++) {
        if (ps_op_has_window_pages(&plan->ops[i], limits) != of_windows)
            continue;
        part.size = part_elements(&plan->ops[i], cpu->kernels->lanes);
        memory->parts[i] = part;
        if (!shares_part(&plan->ops[i])) {
            memory->parts[i].offset = next_offset;
            next_offset += part.size;
        }
    }
}

/* Also lays out an MTP layer's hidden states. Returns the working memory that a thread needs. */
static size_t lay_out_latents(const ps_cpu *cpu, const ps_plan *plan, const ps_limits *limits,
                              ps_cpu_memory *memory)
{
    int32_t absorbed_width = 0;
    size_t index_floats = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind == PS_OP_LATENT) {
            const int32_t width = ps_cpu_entry_width(&op->latent, cpu->kernels->lanes);
            absorbed_width = PS_MAX(absorbed_width, op->latent.n_heads * width);
        } else if (op->kind == PS_OP_INDEXER) {
            index_floats = PS_MAX(index_floats, ps_cpu_index_floats(&op->indexer));
        }
    }
    ps_cpu_region *scratch = &memory->scratch;
    ps_cpu_latent_memory *latent = &memory->latent;
    const size_t n_rows = limits->max_rows, n_slots = limits->max_sequences;
    const size_t n_batch_rows = PS_MIN(n_rows, PS_CPU_BATCH_ROWS);
    const int32_t kept_width = ps_plan_kept_width(plan);
    latent->rank_stride = index_floats ? PS_ROUND_UP(limits->max_positions, PS_PAGE_TOKENS) : 0;
    latent->choice_size = 1 + ps_plan_top_k(plan);
    latent->absorbed = take_rows(scratch, absorbed_width ? n_rows : 0, absorbed_width);
    latent->index_queries = take(scratch, n_rows * index_floats, sizeof(float));
    latent->ranks = take(scratch, n_batch_rows * latent->rank_stride, sizeof(uint32_t));
    latent->row_choices = take(scratch, n_rows * latent->choice_size, sizeof(int32_t));
    latent->slot_choices = take(scratch, n_slots * latent->choice_size, sizeof(int32_t));
    memory->row_hidden = take_rows(scratch, kept_width ? n_rows : 0, kept_width);
    memory->slot_hidden =
        take_rows(scratch, kept_width ? n_slots * PS_KEPT_POSITIONS : 0, kept_width);
    return absorbed_width ? n_batch_rows * ps_cpu_input_row_bytes(PS_CPU_FLOAT, PS_MAX_LATENT_SIZE)
                          : 0;
}

static void lay_out_rows(const ps_cpu *cpu, const ps_plan *plan, size_t n_rows,
                         ps_cpu_memory *memory)
{
    size_t prepared_bytes = memory->routing.prepared_bytes, n_turns = 0, n_queries = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (ps_cpu_is_product(op)) {
            const size_t row_bytes =
                ps_cpu_input_row_bytes(ps_cpu_product_input_type(cpu->kernels, plan, op),
                                       plan->weights[op->product.weight].columns);
            prepared_bytes = PS_MAX(prepared_bytes, row_bytes);
        } else if (op->kind == PS_OP_ATTENTION) {
            const ps_attention_op *attention = &op->attention;
            n_queries = PS_MAX(n_queries, (size_t)attention->n_heads / attention->n_kv_heads);
            if (attention->rope != PS_NONE)
                n_turns = PS_MAX(n_turns, (size_t)plan->vectors[attention->rope].size);
        } else if (op->kind == PS_OP_LATENT || op->kind == PS_OP_INDEXER) {
            const ps_rope rope = op->kind == PS_OP_LATENT ? op->latent.rope : op->indexer.rope;
            n_turns = PS_MAX(n_turns, (size_t)plan->vectors[rope.frequencies].size);
        }
    }
    ps_cpu_region *scratch = &memory->scratch;
    memory->rows = take(scratch, n_rows, sizeof(ps_cpu_row));
    memory->selected = take(scratch, n_rows, sizeof(int32_t));
    memory->inputs = take(scratch, n_rows, sizeof(float *));
    memory->outputs = take(scratch, n_rows, sizeof(float *));
    memory->prepared = take(scratch, n_rows, prepared_bytes);
    memory->turns = take(scratch, n_rows * 2 * n_turns, sizeof(float));
    memory->queries = take(scratch, n_rows * n_queries, sizeof(ps_cpu_queries));
    memory->buffers = take(scratch, plan->n_buffers, sizeof(float *));
    for (int32_t i = 0; i < plan->n_buffers; i++) {
        float *rows =
            take(scratch, n_rows * ps_cpu_row_stride(plan->buffers[i].width), sizeof *rows);
        if (memory->buffers)
            memory->buffers[i] = rows;
    }
}

/* Runs twice: first on unmapped regions, to find their sizes. */
static void lay_out(const ps_cpu *cpu, const ps_plan *plan, const ps_limits *limits,
                    ps_cpu_memory *memory)
{
    memory->weights.size = memory->cache.size = memory->scratch.size = 0;
    memory->parts = take(&memory->scratch, plan->n_ops, sizeof *memory->parts);
    lay_out_pages(cpu, plan, limits, false, memory);
    lay_out_pages(cpu, plan, limits, true, memory);

    const size_t weight_bytes = lay_out_weights(cpu, plan, memory);
    const size_t sampler_bytes = ps_sample_scratch_bytes(plan->vocab_size);
    const size_t mixer_bytes = lay_out_mixers(cpu, plan, limits, memory);
    const size_t latent_bytes = lay_out_latents(cpu, plan, limits, memory);
    size_t thread_bytes =
        PS_MAX(PS_MAX(weight_bytes, sampler_bytes), PS_MAX(mixer_bytes, latent_bytes));
    for (int32_t i = 0; i < plan->n_buffers; i++) /* for a normed row */
        thread_bytes = PS_MAX(thread_bytes, plan->buffers[i].width * sizeof(float));
    memory->thread_bytes = PS_ROUND_UP(thread_bytes, CACHE_LINE_BYTES);
    lay_out_routing(cpu, plan, limits->max_rows, memory);
    lay_out_rows(cpu, plan, limits->max_rows, memory);

    ps_cpu_region *scratch = &memory->scratch;
    memory->max_outputs = limits->max_outputs;
    memory->span_rows = take(scratch, limits->max_sequences, sizeof(int32_t));
    memory->output_rows = take(scratch, limits->max_outputs, sizeof(int32_t));
    memory->output_spans = take(scratch, limits->max_outputs, sizeof(int32_t));
    memory->sampled = take(scratch, limits->max_outputs, sizeof(ps_sampled));
    memory->drawn = take(scratch, limits->max_sequences, PS_DRAWN_POSITIONS * sizeof(int32_t));
    memory->thread_scratch = take(scratch, cpu->n_threads, memory->thread_bytes);
    memory->exchanged = take(scratch, ps_exchange_memory_floats(plan, limits), sizeof(float));
    memory->results =
        take(scratch, limits->max_outputs, ps_plan_result_width(plan) * sizeof(float));
}

ps_footprint ps_cpu_footprint(const ps_backend *backend, const ps_plan *plan,
                              const ps_limits *limits)
{
    ps_cpu_memory memory = {0};
    lay_out((const ps_cpu *)backend, plan, limits, &memory);
    return (ps_footprint){memory.weights.size, memory.cache.size + memory.states.size,
                          memory.scratch.size};
}

/* Consecutive weights that are cut into tasks alike. Experts are too small for a job each. */
typedef struct {
    const ps_cpu *cpu;
    int32_t first_weight, tasks_per_weight, tiles_per_task;
    atomic_bool failed;
    ps_error *error; /* written by the first task that fails */
} pack_job;

static void pack_task(void *context, int32_t task, int32_t thread)
{
    pack_job *job = context;
    const int32_t index = job->first_weight + task / job->tasks_per_weight;
    const ps_cpu_matrix *matrix = &job->cpu->memory.matrices[index];
    const int32_t first = task % job->tasks_per_weight * job->tiles_per_task;
    const int32_t n_tiles = PS_MIN(job->tiles_per_task, matrix->n_tiles - first);
    ps_error error;
    if (!atomic_load(&job->failed) &&
        ps_cpu_matrix_pack(matrix, &job->cpu->plan->weights[index], first, n_tiles,
                           ps_cpu_thread_scratch(job->cpu, thread), &error) != PS_OK &&
        !atomic_exchange(&job->failed, true))
        *job->error = error;
}

static ps_status pack_weights(const ps_cpu *cpu, ps_error *error)
{
    const ps_cpu_matrix *matrices = cpu->memory.matrices;
    const ps_weight *weights = cpu->plan->weights;
    for (int32_t first = 0, end = 0; first < cpu->plan->n_weights; first = end) {
        const int32_t n_tiles = matrices[first].n_tiles;
        const int32_t per_task = tiles_per_read(&matrices[first], &weights[first]);
        while (end < cpu->plan->n_weights && matrices[end].n_tiles == n_tiles &&
               tiles_per_read(&matrices[end], &weights[end]) == per_task)
            end++;
        pack_job job = {cpu, first, PS_CEIL_DIV(n_tiles, per_task), per_task, .error = error};
        ps_pool_run(cpu->pool, pack_task, &job, (end - first) * job.tasks_per_weight);
        if (job.failed)
            return error->code;
    }
    return PS_OK;
}

static ps_status map_region(ps_cpu_region *region, const char *purpose, ps_error *error)
{
    region->base = ps_system_map(region->size);
    if (!region->base && region->size)
        return PS_FAIL(error, PS_ERROR_MEMORY, "out of memory: cannot map %zu MiB for the %s",
                       region->size >> 20, purpose);
    return PS_OK;
}

ps_status ps_cpu_load(ps_backend *backend, const ps_plan *plan, const ps_limits *limits,
                      ps_error *error)
{
    ps_cpu *cpu = (ps_cpu *)backend;
    PS_TRY(ps_exchange_check_rank(backend, plan, error));
    PS_TRY(ps_plan_fuse(plan, cpu->unfused, &cpu->actions, error));
    cpu->plan = plan;
    lay_out(cpu, plan, limits, &cpu->memory);
    PS_TRY(map_region(&cpu->memory.weights, "weights", error));
    PS_TRY(map_region(&cpu->memory.cache, "cache", error));
    PS_TRY(map_region(&cpu->memory.states, "states", error));
    PS_TRY(map_region(&cpu->memory.scratch, "activations", error));
    lay_out(cpu, plan, limits, &cpu->memory);
    return pack_weights(cpu, error);
}

static void unmap_pieces(ps_cpu_region region)
{
    if (region.base)
        ASAN_UNPOISON_MEMORY_REGION(region.base, region.size);
    ps_system_unmap(region.base, region.size);
}

void ps_cpu_unload(ps_cpu *cpu)
{
    unmap_pieces(cpu->memory.weights);
    unmap_pieces(cpu->memory.scratch);
    ps_system_unmap(cpu->memory.cache.base, cpu->memory.cache.size);
    ps_system_unmap(cpu->memory.states.base, cpu->memory.states.size);
    free(cpu->actions.actions);
}
