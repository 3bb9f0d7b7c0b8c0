#include "backends/gpu/memory.h"

#include <stdlib.h>

#include "backends/gpu/exchange.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#endif

enum { ALIGNMENT = 256, STAGING_BYTES = 16 << 20 };

/* Hands out consecutive parts of a block. Without a block it only adds up their sizes, so that the
 * footprint can't differ from what is allocated. */
typedef struct {
    char *block;
    size_t used;
} carver;

/* A gap follows each part, in which the sanitizer catches an emulated kernel that overruns. */
static void *carve(carver *from, size_t count, size_t item_size)
{
    const size_t start = from->used, end = start + count * item_size;
    from->used = PS_ROUND_UP(end, ALIGNMENT) + ALIGNMENT;
    if (!from->block)
        return NULL;
    ASAN_POISON_MEMORY_REGION(from->block + end, from->used - end);
    return from->block + start;
}

static int32_t pitch_of(int32_t width)
{
    return PS_ROUND_UP(width, PS_GPU_TILE_COLUMNS);
}

static bool is_product(const ps_op *op)
{
    return op->kind == PS_OP_PRODUCT || op->kind == PS_OP_LOGITS;
}

/* Matrices of one shape and format, such as the experts of an op, lie at equal distances. */
static void carve_weights(carver *from, const ps_plan *plan, ps_gpu_memory *memory)
{
    for (int32_t i = 0; i < plan->n_weights; i++) {
        ps_gpu_matrix matrix = ps_gpu_matrix_shape(&plan->weights[i]);
        const size_t row_tiles = matrix.row_tiles;
        matrix.codes = carve(from, ps_gpu_code_bytes(&matrix), 1);
        matrix.scales = carve(from, ps_gpu_scale_bytes(&matrix), 1);
        matrix.factors = carve(from, row_tiles * PS_GPU_TILE_ROWS, sizeof(float));
        if (from->block)
            memory->matrices[i] = matrix;
    }
    for (int32_t i = 0; i < plan->n_vectors; i++) {
        float *vector = carve(from, pitch_of(plan->vectors[i].size), sizeof(float));
        if (from->block)
            memory->vectors[i] = vector;
    }
}

size_t ps_gpu_page_bytes(const ps_op *op)
{
    if (op->kind == PS_OP_ATTENTION) {
        const ps_attention_op *attention = &op->attention;
        const int32_t size = ps_gpu_padded_head_size(attention->head_size);
        return (ps_cache_head_bytes(attention->key_type, size) +
                ps_cache_head_bytes(attention->value_type, size)) *
               attention->n_kv_heads * PS_PAGE_TOKENS;
    }
    if (op->kind == PS_OP_LATENT)
        return PS_PAGE_TOKENS * sizeof(uint16_t) * ps_gpu_latent_entry_size(op->latent.latent_size);
    return op->kind == PS_OP_INDEXER ? PS_GPU_INDEX_PAGE_BYTES : 0;
}

static int32_t count_pages(const ps_op *op, const ps_limits *limits)
{
    return ps_op_has_window_pages(op, limits) ? limits->n_window_pages : limits->n_pages;
}

static bool is_bidirectional(const ps_op *op)
{
    return op->kind == PS_OP_ATTENTION && op->attention.bidirectional;
}

/* Bidirectional attention reads only what it just stored, so an encoder's layers share pages. */
static void carve_cache(carver *from, const ps_plan *plan, const ps_limits *limits,
                        ps_gpu_memory *memory)
{
    const ps_op *last = NULL;
    uint16_t *cache = NULL;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (!ps_op_has_pages(op))
            continue;
        if (!last || !is_bidirectional(last) || !is_bidirectional(op) ||
            ps_gpu_page_bytes(last) != ps_gpu_page_bytes(op))
            cache = carve(from, count_pages(op, limits), ps_gpu_page_bytes(op));
        if (from->block)
            memory->of_ops[op - plan->ops].cache = cache;
        last = op;
    }
}

static size_t state_floats(const ps_op *op)
{
    return op->kind == PS_OP_MIXER ? ps_gpu_mixer_shape_of(&op->mixer).state_floats : 0;
}

/* The parts of a state lie together, so that one copy restores it. */
static void carve_states(carver *from, const ps_plan *plan, const ps_limits *limits,
                         ps_gpu_memory *memory)
{
    memory->state_floats = 0;
    for (int32_t i = 0; i < plan->n_ops; i++)
        memory->state_floats += state_floats(&plan->ops[i]);
    memory->states = carve(from, (size_t)limits->max_sequences + limits->n_snapshots,
                           memory->state_floats * sizeof(float));
    float *part = memory->states;
    for (int32_t i = 0; i < plan->n_ops && from->block; part += state_floats(&plan->ops[i++]))
        memory->of_ops[i].states = part;
}

static bool writes_floats(const ps_op *op)
{
    return op->kind == PS_OP_NORM || (op->kind == PS_OP_EXCHANGE && op->output != PS_NONE);
}

/* What a product reads without a norm is float16, and all else float32. So is an encoder's
 * residual, which its norm ops write, and what an exchange writes: products read a rounded copy. */
static bool is_half(const ps_plan *plan, int32_t buffer)
{
    bool is_read_as_it_is = false;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (writes_floats(op) && op->output == buffer)
            return false;
        is_read_as_it_is |=
            is_product(op) && op->input == buffer && op->product.norm.kind == PS_NORM_NONE;
    }
    return is_read_as_it_is;
}

static void carve_buffers(carver *from, const ps_plan *plan, const ps_limits *limits,
                          ps_gpu_memory *memory)
{
    for (int32_t i = 0; i < plan->n_buffers; i++) {
        ps_gpu_buffer buffer = {.pitch = pitch_of(plan->buffers[i].width),
                                .is_half = is_half(plan, i)};
        const size_t n_rows = limits->max_rows + (buffer.is_half ? PS_GPU_SPARE_ROWS : 0);
        buffer.data =
            carve(from, n_rows * buffer.pitch, buffer.is_half ? sizeof(uint16_t) : sizeof(float));
        if (from->block)
            memory->buffers[i] = buffer;
    }
    if (ps_plan_pool(plan))
        memory->pooled =
            carve(from, limits->max_outputs * ps_plan_result_width(plan), sizeof(float));
    memory->logits.pitch = pitch_of(ps_gpu_drawn_tokens(plan));
    memory->logits.data =
        carve(from, (size_t)limits->max_outputs * memory->logits.pitch, sizeof(float));
}

static void carve_product_scratch(carver *from, const ps_plan *plan, const ps_limits *limits,
                                  ps_gpu_memory *memory)
{
    size_t normed_width = 0, partial_width = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (writes_floats(op))
            normed_width = PS_MAX(normed_width, (size_t)pitch_of(plan->buffers[op->output].width));
        if (!is_product(op))
            continue;
        const ps_gpu_matrix matrix = ps_gpu_matrix_shape(&plan->weights[op->product.weight]);
        if (op->product.norm.kind != PS_NORM_NONE)
            normed_width = PS_MAX(normed_width, (size_t)pitch_of(matrix.n_inputs));
        if (matrix.n_slices > 1 && !ps_gpu_is_narrow(PS_ROWS_GENERATED, limits->max_outputs))
            partial_width = PS_MAX(partial_width,
                                   (size_t)matrix.n_slices * matrix.row_tiles * PS_GPU_TILE_ROWS);
    }
    memory->normed =
        carve(from, (limits->max_rows + PS_GPU_SPARE_ROWS) * normed_width, sizeof(uint16_t));
    memory->partials = carve(from, limits->max_outputs * partial_width, sizeof(float));
}

static void carve_attention_scratch(carver *from, const ps_plan *plan, const ps_limits *limits,
                                    ps_gpu_memory *memory)
{
    size_t n_heads = 0, head_size = 0;
    bool has_window_pages = false;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        has_window_pages |= ps_op_has_window_pages(op, limits);
        if (op->kind == PS_OP_ATTENTION) {
            n_heads = PS_MAX(n_heads, (size_t)op->attention.n_heads);
            head_size = PS_MAX(head_size, (size_t)ps_gpu_padded_head_size(op->attention.head_size));
        }
    }
    /* The widest heads have the shortest chunks, of two pages. */
    memory->max_splits =
        PS_MIN(PS_CEIL_DIV(limits->max_positions, 2 * PS_PAGE_TOKENS), PS_GPU_MAX_SPLITS);
    memory->queries = carve(from, limits->max_rows * n_heads * head_size, sizeof(uint16_t));
    memory->split_results = carve(from, limits->max_outputs * n_heads * memory->max_splits,
                                  (head_size + PS_GPU_SPLIT_EXTRA_FLOATS) * sizeof(float));
    memory->n_tasks_drawn = carve(from, 1, sizeof(uint32_t));
    memory->page_table_pitch = PS_CEIL_DIV(limits->max_positions, PS_PAGE_TOKENS);
    const size_t n_entries = (size_t)limits->max_sequences * memory->page_table_pitch;
    memory->page_table = carve(from, n_entries, sizeof(int32_t));
    if (has_window_pages)
        memory->window_page_table = carve(from, n_entries, sizeof(int32_t));
}

static void carve_latent_scratch(carver *from, const ps_plan *plan, const ps_limits *limits,
                                 ps_gpu_memory *memory)
{
    size_t n_heads = 0, input_size = 0, latent_size = 0;
    int32_t most_seen = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != PS_OP_LATENT)
            continue;
        const ps_latent_op *latent = &op->latent;
        n_heads = PS_MAX(n_heads, (size_t)latent->n_heads);
        input_size =
            PS_MAX(input_size, (size_t)pitch_of(PS_MAX(latent->key_size, latent->latent_size)));
        latent_size = PS_MAX(latent_size, (size_t)ps_gpu_padded_latent_size(latent->latent_size));
        most_seen = PS_MAX(most_seen, latent->top_k ? latent->top_k : limits->max_positions);
    }
    memory->max_latent_splits =
        PS_MIN(PS_CEIL_DIV(PS_MIN(most_seen, limits->max_positions), PS_GPU_CHUNK_TOKENS),
               PS_GPU_MAX_LATENT_SPLITS);
    const size_t n_splits = limits->max_outputs * n_heads * memory->max_latent_splits;
    memory->head_inputs = carve(from, limits->max_rows * n_heads * input_size, sizeof(uint16_t));
    memory->latent_queries =
        carve(from, limits->max_rows * n_heads * (latent_size + PS_MAX_LATENT_ROPE_SIZE),
              sizeof(uint16_t));
    memory->split_means = carve(from, n_splits * latent_size, sizeof(uint16_t));
    memory->split_weights = carve(from, n_splits, sizeof(float));
}

static void carve_indexer_scratch(carver *from, const ps_plan *plan, const ps_limits *limits,
                                  ps_gpu_memory *memory)
{
    size_t n_heads = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == PS_OP_INDEXER)
            n_heads =
                PS_MAX(n_heads, (size_t)PS_ROUND_UP(op->indexer.n_heads, PS_GPU_INDEX_HEAD_BLOCK));
    const size_t n_rows = n_heads ? limits->max_rows : 0;
    memory->index_queries =
        carve(from, n_rows * n_heads * PS_MAX_INDEX_HEAD_SIZE, sizeof(uint16_t));
    memory->index_weights = carve(from, n_rows * n_heads, sizeof(float));
    memory->index_scores =
        carve(from, PS_MIN(n_rows, PS_GPU_SCORED_ROWS) * memory->page_table_pitch * PS_PAGE_TOKENS,
              sizeof(float));
    memory->choice_pitch = n_heads ? 1 + ps_plan_top_k(plan) : 0;
    memory->row_choices = carve(from, n_rows * memory->choice_pitch, sizeof(int32_t));
}

static void carve_draft_scratch(carver *from, const ps_plan *plan, const ps_limits *limits,
                                ps_gpu_memory *memory)
{
    const size_t width = ps_plan_kept_width(plan), n_slots = limits->max_sequences;
    memory->kept_by_row = carve(from, limits->max_rows * width, sizeof(float));
    memory->kept_by_slot = carve(from, n_slots * PS_KEPT_POSITIONS * width, sizeof(float));
    memory->slot_choices = carve(from, n_slots * memory->choice_pitch, sizeof(int32_t));
    memory->n_rejected = carve(from, n_slots, sizeof(int32_t));
    memory->draft_results =
        carve(from, plan->drafter ? limits->max_outputs : 0, sizeof(ps_sampled));
}

static void carve_mixer_scratch(carver *from, const ps_plan *plan, const ps_limits *limits,
                                ps_gpu_memory *memory)
{
    size_t n_floats = 0;
    int32_t pitch = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != PS_OP_MIXER)
            continue;
        const size_t own =
            ps_gpu_mixer_scratch_floats(&op->mixer, limits->max_rows, limits->max_sequences);
        n_floats = PS_MAX(n_floats, own);
        if (op->mixer.kind == PS_MIXER_DELTA)
            pitch = PS_MAX(pitch, pitch_of(ps_mixer_inner_width(&op->mixer)));
    }
    memory->scanned.pitch = pitch;
    memory->scanned.data = carve(from, (size_t)limits->max_rows * pitch, sizeof(float));
    memory->convolved = carve(from, n_floats, sizeof(float));
}

static ps_gpu_mailbox carve_mailbox(carver *from, const ps_plan *plan, const ps_experts_op *op)
{
    const size_t n_rows = PS_GPU_FUSED_EXPERT_ROWS, n_picks = n_rows * ps_rule_picks(&op->rule);
    const ps_weight *down = &plan->weights[op->down];
    ps_gpu_mailbox mailbox;
    mailbox.logits = carve(from, n_rows * pitch_of(plan->buffers[op->logits].width), sizeof(float));
    mailbox.normed = carve(from, n_rows * pitch_of(down->rows), sizeof(uint16_t));
    mailbox.hidden = carve(from, n_picks * pitch_of(down->columns), sizeof(uint16_t));
    return mailbox;
}

static void carve_expert_scratch(carver *from, const ps_plan *plan, const ps_limits *limits,
                                 ps_gpu_memory *memory)
{
    size_t n_picks = 0, pitch = 0, hidden_pitch = 0, n_groups = 0;
    uint32_t *times_chosen = memory->times_chosen =
        carve(from, ps_plan_routed_experts(plan), sizeof(uint32_t));
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != PS_OP_EXPERTS)
            continue;
        const ps_expert_rule *rule = &op->experts.rule;
        const ps_weight *down = &plan->weights[op->experts.down];
        n_picks = PS_MAX(n_picks, (size_t)limits->max_rows * ps_rule_picks(rule));
        pitch = PS_MAX(pitch, (size_t)pitch_of(down->rows));
        hidden_pitch = PS_MAX(hidden_pitch, (size_t)pitch_of(down->columns));
        n_groups = PS_MAX(n_groups,
                          (size_t)ps_gpu_max_groups(rule, limits->max_rows, PS_GPU_MIN_GROUP_ROWS));
        const ps_gpu_mailbox mailbox = carve_mailbox(from, plan, &op->experts);
        if (from->block) {
            memory->of_ops[op - plan->ops].mailbox = mailbox;
            memory->of_ops[op - plan->ops].times_chosen = times_chosen;
            times_chosen += rule->n_experts;
        }
    }
    memory->picks = carve(from, n_picks, sizeof(ps_gpu_pick));
    memory->gathered = carve(from, (n_picks + PS_GPU_SPARE_ROWS) * pitch, sizeof(uint16_t));
    memory->expert_hidden =
        carve(from, (n_picks + PS_GPU_SPARE_ROWS) * hidden_pitch, sizeof(uint16_t));
    memory->expert_results = carve(from, n_picks * pitch, sizeof(float));
    memory->expert_rows = carve(from, PS_MAX_EXPERTS + PS_MAX_PICKS, sizeof(int32_t));
    memory->groups = carve(from, n_groups, sizeof(ps_gpu_group));
}

static void carve_sampler_scratch(carver *from, const ps_plan *plan, const ps_limits *limits,
                                  ps_gpu_memory *memory)
{
    const size_t n_outputs = limits->max_outputs, n_slots = limits->max_sequences;
    const int32_t vocab_size = ps_gpu_drawn_tokens(plan);
    memory->adjusted = carve(from, n_outputs * memory->logits.pitch, sizeof(float));
    memory->summaries = carve(from, n_outputs * 2 * PS_CEIL_DIV(vocab_size, PS_GPU_SAMPLE_CHUNK),
                              sizeof(ps_gpu_chunk_summary));
    memory->passes = carve(from, n_outputs * PS_GPU_MAX_PASSES, sizeof(ps_gpu_pass));
    memory->drawn = carve(from, n_outputs, sizeof(int32_t));
    memory->history_pitch = limits->max_positions + 1;
    memory->histories = carve(from, n_slots * memory->history_pitch, sizeof(int32_t));
    memory->biases = carve(from, n_slots * vocab_size, sizeof(float));
    memory->token_sets =
        carve(from, n_slots * PS_GPU_SLOT_SETS * PS_CEIL_DIV(vocab_size, 32), sizeof(ps_token_set));
    memory->masked_draws = carve(
        from, ps_gpu_masked_draws_bytes(limits->max_outputs, limits->max_outputs, vocab_size), 1);
}

size_t ps_gpu_masked_draws_bytes(int32_t n_outputs, int32_t n_masks, int32_t vocab_size)
{
    return n_outputs * sizeof(ps_gpu_output) +
           (size_t)n_masks * PS_CEIL_DIV(vocab_size, 32) * sizeof(ps_token_set);
}

size_t ps_gpu_staged_row_bytes(const ps_weight *weight)
{
    return ps_rows_bytes(weight->format, weight->columns);
}

/* Room for a tile of any weight, and for no more than the largest of them. */
static size_t staging_bytes(const ps_plan *plan)
{
    size_t size = 0;
    for (const ps_weight *weight = plan->weights; weight < plan->weights + plan->n_weights;
         weight++) {
        const size_t tile_bytes = ps_gpu_staged_row_bytes(weight) * PS_GPU_TILE_ROWS;
        const size_t n_tiles = PS_MIN(PS_CEIL_DIV((size_t)weight->rows, PS_GPU_TILE_ROWS),
                                      PS_CEIL_DIV(STAGING_BYTES, tile_bytes));
        size = PS_MAX(size, n_tiles * tile_bytes);
    }
    return size;
}

static ps_footprint lay_out(const ps_plan *plan, const ps_limits *limits, ps_gpu_memory *memory)
{
    carver from = {.block = memory->block};
    ps_footprint footprint;
    carve_weights(&from, plan, memory);
    footprint.weights = from.used;
    carve_cache(&from, plan, limits, memory);
    carve_states(&from, plan, limits, memory);
    footprint.cache = from.used - footprint.weights;

    carve_buffers(&from, plan, limits, memory);
    carve_product_scratch(&from, plan, limits, memory);
    carve_attention_scratch(&from, plan, limits, memory);
    carve_latent_scratch(&from, plan, limits, memory);
    carve_indexer_scratch(&from, plan, limits, memory);
    carve_draft_scratch(&from, plan, limits, memory);
    carve_mixer_scratch(&from, plan, limits, memory);
    carve_expert_scratch(&from, plan, limits, memory);
    carve_sampler_scratch(&from, plan, limits, memory);
    if (plan->n_ranks)
        memory->exchanged = carve(
            &from, ps_gpu_exchange_scratch(plan, limits) * (plan->n_ranks + 1), sizeof(float));
    const ps_gpu_counts most = {limits->max_outputs, limits->max_sequences, limits->max_rows};
    memory->description = carve(&from, ps_gpu_description_bytes(most), 1);
    memory->staging_bytes = staging_bytes(plan);
    memory->staging = carve(&from, memory->staging_bytes, 1);
    memory->not_finite = carve(&from, 1, sizeof(int32_t));
    footprint.scratch = from.used - footprint.weights - footprint.cache;
    return footprint;
}

ps_footprint ps_gpu_footprint(const ps_plan *plan, const ps_limits *limits)
{
    return lay_out(plan, limits, &(ps_gpu_memory){0});
}

ps_status ps_gpu_memory_create(ps_gpu_device *device, const ps_plan *plan, const ps_limits *limits,
                               ps_gpu_memory *memory, ps_error *error)
{
    *memory = (ps_gpu_memory){
        .matrices = calloc(plan->n_weights, sizeof *memory->matrices),
        .vectors = calloc(plan->n_vectors, sizeof *memory->vectors),
        .of_ops = calloc(plan->n_ops, sizeof *memory->of_ops),
        .buffers = calloc(plan->n_buffers, sizeof *memory->buffers),
    };
    if (!memory->matrices || !memory->vectors || !memory->of_ops || !memory->buffers)
        return PS_FAIL_MEMORY(error);
    const ps_footprint footprint = ps_gpu_footprint(plan, limits);
    const size_t size = footprint.weights + footprint.cache + footprint.scratch;
    memory->block = ps_gpu_alloc(device, size);
    PS_TRY(ps_gpu_check(device, error));
    ps_gpu_zero(device, memory->block, size);
    lay_out(plan, limits, memory);
    return PS_OK;
}

void ps_gpu_memory_release(ps_gpu_memory *memory)
{
    ps_gpu_free(memory->block);
    free(memory->matrices);
    free(memory->vectors);
    free(memory->of_ops);
    free(memory->buffers);
    *memory = (ps_gpu_memory){0};
}

void ps_gpu_memory_fill_cache(ps_gpu_device *device, const ps_plan *plan,
                              const ps_gpu_memory *memory, const ps_limits *limits)
{
    for (int32_t i = 0; i < plan->n_ops; i++) {
        const ps_op *op = &plan->ops[i];
        const bool has_codes =
            op->kind == PS_OP_ATTENTION &&
            (op->attention.key_type == PS_CACHE_Q8 || op->attention.value_type == PS_CACHE_Q8);
        if (ps_op_has_pages(op))
            ps_gpu_fill_pages(device, memory->of_ops[i].cache, count_pages(op, limits),
                              (int32_t)(ps_gpu_page_bytes(op) / sizeof(uint32_t)),
                              op->kind == PS_OP_INDEXER ? PS_PAGE_TOKENS : 0, has_codes);
    }
}

size_t ps_gpu_description_bytes(ps_gpu_counts counts)
{
    return counts.n_outputs * (sizeof(ps_gpu_output) + sizeof(int32_t)) +
           counts.n_spans * sizeof(ps_gpu_span) + counts.n_rows * sizeof(ps_gpu_row);
}

ps_gpu_description ps_gpu_description_at(char *start, ps_gpu_counts counts)
{
    ps_gpu_description description = {.outputs = (ps_gpu_output *)start};
    description.output_rows = (int32_t *)(description.outputs + counts.n_outputs);
    description.spans = (ps_gpu_span *)(description.output_rows + counts.n_outputs);
    description.rows = (ps_gpu_row *)(description.spans + counts.n_spans);
    return description;
}
