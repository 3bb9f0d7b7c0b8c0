/* Builds a rank's shard, op by op.
 *
 * A block's first product keeps the rows that the rank's heads or its part of an MLP need. Its last
 * product keeps the matching columns, and gives a partial sum, which an exchange adds up. Whatever
 * is small, or needed in full, runs alike on every rank: norms, routers, latents and indexers. */
#include "plan/shard.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "plan/op_fields.h"
#include "plan/shares.h"

static const ps_norm NO_NORM = {.weight = PS_NONE, .bias = PS_NONE};

/* Errors are sticky. After one, indices may be PS_NONE and nothing more is added. */
typedef struct {
    const ps_plan *whole;
    ps_rank rank;
    ps_plan *plan;
    bool failed; /* to allocate */
    size_t ops_capacity, buffers_capacity, weights_capacity, vectors_capacity, origins_capacity;
    int32_t *origins; /* for each of the shard's buffers: the whole plan's, or PS_NONE */
    /* For each of the whole plan's: */
    ps_share *shares;           /* buffer: what the rank has of its present content */
    int32_t *weights, *vectors; /* the shard's copy that ops have in common, plus 1; or 0 */

    int32_t layer;     /* of the op being cut */
    bool has_partials; /* the experts' sums wait for those of a shared MLP */
} cutter;

/* ---- The shard's lists ---- */

static bool make_room(cutter *cut, void *items, size_t *capacity, int32_t count, size_t item_size)
{
    cut->failed = cut->failed || !ps_array_reserve(items, capacity, count + 1, item_size);
    return !cut->failed;
}

static void add_op(cutter *cut, ps_op op)
{
    ps_plan *plan = cut->plan;
    op.layer = cut->layer;
    if (make_room(cut, &plan->ops, &cut->ops_capacity, plan->n_ops, sizeof op))
        plan->ops[plan->n_ops++] = op;
}

static int32_t add_weight(cutter *cut, const ps_weight *weight)
{
    ps_plan *plan = cut->plan;
    if (!make_room(cut, &plan->weights, &cut->weights_capacity, plan->n_weights, sizeof *weight))
        return PS_NONE;
    plan->weights[plan->n_weights] = *weight;
    return plan->n_weights++;
}

/* A buffer of the whole plan becomes one for each width that it is cut to. */
static int32_t find_buffer(cutter *cut, int32_t origin, ps_activation_buffer buffer)
{
    ps_plan *plan = cut->plan;
    for (int32_t i = 0; i < plan->n_buffers; i++)
        if (cut->origins[i] == origin && plan->buffers[i].width == buffer.width)
            return i;
    if (!make_room(cut, &plan->buffers, &cut->buffers_capacity, plan->n_buffers, sizeof buffer) ||
        !make_room(cut, &cut->origins, &cut->origins_capacity, plan->n_buffers, sizeof origin))
        return PS_NONE;
    cut->origins[plan->n_buffers] = origin;
    plan->buffers[plan->n_buffers] = buffer;
    return plan->n_buffers++;
}

static int32_t share_width(const cutter *cut, int32_t origin)
{
    return ps_share_below(&cut->shares[origin], cut->whole->buffers[origin].width);
}

/* The shard's buffer for the present content of one of the whole plan's. */
static int32_t own_buffer(cutter *cut, int32_t origin)
{
    if (origin == PS_NONE)
        return PS_NONE;
    const char *name = cut->whole->buffers[origin].name;
    return find_buffer(cut, origin, (ps_activation_buffer){share_width(cut, origin), name});
}

static int32_t partial_buffer(cutter *cut, int32_t width)
{
    return find_buffer(cut, PS_NONE, (ps_activation_buffer){width, "partial"});
}

/* Of a vector that is rows of `width`, it keeps the share of each. */
static int32_t add_vector(cutter *cut, int32_t origin, int32_t width, const ps_share *share)
{
    ps_plan *plan = cut->plan;
    if (origin == PS_NONE ||
        !make_room(cut, &plan->vectors, &cut->vectors_capacity, plan->n_vectors, sizeof(ps_vector)))
        return PS_NONE;
    const ps_vector *from = &cut->whole->vectors[origin];
    const int32_t size = from->size ? from->size / width * ps_share_below(share, width) : 0;
    float *values = calloc(PS_MAX(size, 1), sizeof *values);
    if (!values) {
        cut->failed = true;
        return PS_NONE;
    }
    plan->vectors[plan->n_vectors] = (ps_vector){size, values};
    for (const float *row = from->values; row < from->values + from->size; row += width) {
        ps_range range;
        for (int32_t i = 0; (range = ps_share_range(share, i)).size > 0; i++, values += range.size)
            memcpy(values, row + range.first, range.size * sizeof *values);
    }
    return plan->n_vectors++;
}

static int32_t whole_vector(cutter *cut, int32_t origin)
{
    if (origin == PS_NONE)
        return PS_NONE;
    const int32_t size = cut->whole->vectors[origin].size;
    const ps_share all = ps_share_of_range((ps_range){0, size});
    if (!cut->vectors[origin])
        cut->vectors[origin] = add_vector(cut, origin, size, &all) + 1;
    return cut->vectors[origin] - 1;
}

/* Makes an op name the shard's buffers and whole vectors. A vector that is to be cut is set to
 * PS_NONE before, and weights are the caller's task. */
static void renumber(cutter *cut, ps_op *op)
{
    const ps_op_fields fields = ps_op_fields_of(op);
    op->input = own_buffer(cut, op->input);
    op->output = own_buffer(cut, op->output);
    for (int32_t *const *field = fields.buffers; *field; field++)
        **field = own_buffer(cut, **field);
    for (int32_t *const *field = fields.vectors; *field; field++)
        **field = whole_vector(cut, **field);
}

static void add_whole(cutter *cut, ps_op op)
{
    renumber(cut, &op);
    add_op(cut, op);
}

/* `output` is the whole plan's buffer. */
static void add_sum(cutter *cut, int32_t width, int32_t output, bool accumulate)
{
    const ps_exchange_op sum = {PS_EXCHANGE_SUM, width, accumulate, .norm = NO_NORM};
    const int32_t input = partial_buffer(cut, width);
    add_op(cut,
           (ps_op){PS_OP_EXCHANGE, "exchange", 0, input, own_buffer(cut, output), .exchange = sum});
}

/* ---- Rows of a weight ---- */

/* As many of the rows that a share keeps as fit in one weight. */
typedef struct {
    ps_weight weight;
    ps_share rows; /* of the whole weight */
} row_selection;

_Static_assert((int)PS_WEIGHT_MAX_PARTS <= (int)PS_SHARE_MAX_STRIPS, "a strip for each part");

/* The weight's rows are the share's elements from `offset` on. Rows before `first` are left out. */
static row_selection select_rows(const ps_weight *weight, const ps_share *share, int32_t offset,
                                 int32_t first)
{
    row_selection kept = {
        .weight = {.columns = weight->columns, .format = weight->format, .gated = weight->gated}};
    ps_range range;
    for (int32_t i = 0; (range = ps_share_range(share, i)).size > 0; i++) {
        for (int32_t part = 0, start = 0; part < weight->n_parts;
             start += weight->parts[part++].rows) {
            const int32_t begin = PS_MAX(PS_MAX(range.first - offset, first), start);
            const int32_t end =
                PS_MIN(range.first - offset + range.size, start + weight->parts[part].rows);
            if (begin >= end || kept.weight.n_parts == PS_WEIGHT_MAX_PARTS)
                continue;
            kept.weight.parts[kept.weight.n_parts++] =
                ps_weight_part_rows(weight->parts[part], begin - start, end - begin);
            kept.weight.rows += end - begin;
            kept.rows.strips[kept.rows.n_strips++] = (ps_strip){begin, end - begin, 1, 0};
        }
    }
    return kept;
}

/* ---- The vocabulary ---- */

static int32_t tokens_per_rank(const cutter *cut)
{
    return ps_share_vocabulary(cut->whole->vocab_size, cut->rank.count);
}

/* The rank's rows of a table or a head. A tied head and an MTP layer name one weight again. */
static int32_t own_tokens(cutter *cut, int32_t origin)
{
    const int32_t size = tokens_per_rank(cut);
    const ps_share share = ps_share_of_range((ps_range){cut->rank.index * size, size});
    const row_selection kept = select_rows(&cut->whole->weights[origin], &share, 0, 0);
    if (!cut->weights[origin])
        cut->weights[origin] = add_weight(cut, &kept.weight) + 1;
    return cut->weights[origin] - 1;
}

static void cut_embed(cutter *cut, const ps_op *source)
{
    const int32_t width = cut->whole->weights[source->embed.table].columns;
    ps_op op = *source;
    if (cut->rank.index > 0)
        op.embed.position_table = op.embed.segments = PS_NONE;
    renumber(cut, &op);
    op.output = partial_buffer(cut, width);
    op.embed.table = own_tokens(cut, op.embed.table);
    op.embed.first_token = cut->rank.index * tokens_per_rank(cut);
    if (op.embed.position_table != PS_NONE)
        op.embed.position_table = add_weight(cut, &cut->whole->weights[op.embed.position_table]);
    add_op(cut, op);
    add_sum(cut, width, source->output, false);
}

static void cut_head(cutter *cut, ps_op op)
{
    const ps_exchange_op gather = {PS_EXCHANGE_LOGITS, tokens_per_rank(cut), .norm = NO_NORM};
    op.product.weight = own_tokens(cut, op.product.weight);
    op.product.output_column = cut->rank.index * gather.width;
    add_whole(cut, op);
    add_op(cut,
           (ps_op){PS_OP_EXCHANGE, "exchange_logits", 0, PS_NONE, PS_NONE, .exchange = gather});
}

/* ---- Products ---- */

/* A block's first product. It takes several ops if its rows come from many places. */
static void cut_rows(cutter *cut, const ps_op *source)
{
    const ps_product_op *product = &source->product;
    const ps_weight *weight = &cut->whole->weights[product->weight];
    ps_share rows = cut->shares[source->output];
    ps_op op = *source;
    op.product.bias = PS_NONE;
    op.product.output_column = ps_share_below(&rows, product->output_column);
    renumber(cut, &op);
    if (weight->gated) {
        rows.strips[0].n_runs = 2;
        rows.strips[0].period = weight->rows / 2;
    }
    for (int32_t first = 0;;) {
        const row_selection kept = select_rows(weight, &rows, product->output_column, first);
        if (kept.weight.rows == 0)
            return;
        op.product.weight = add_weight(cut, &kept.weight);
        op.product.bias = add_vector(cut, product->bias, weight->rows, &kept.rows);
        add_op(cut, op);
        op.product.output_column += kept.weight.rows;
        const ps_strip *last = &kept.rows.strips[kept.rows.n_strips - 1];
        first = last->first + last->size;
    }
}

/* Mamba's gated norm. A group that lies on several ranks is normed by an exchange. Returns what is
 * left for the product to do. */
static ps_norm cut_norm(cutter *cut, ps_norm norm, int32_t input)
{
    if (norm.kind == PS_NORM_NONE)
        return norm;
    const int32_t n_ranks = cut->rank.count, n_groups = PS_MAX(norm.n_groups, 1);
    norm.weight =
        add_vector(cut, norm.weight, cut->whole->buffers[input].width, &cut->shares[input]);
    norm.n_groups = PS_MAX(n_groups / n_ranks, 1);
    if (n_groups >= n_ranks)
        return norm;
    const ps_exchange_op exchange = {PS_EXCHANGE_NORM, share_width(cut, input), .norm = norm,
                                     .n_sharing = n_ranks / n_groups};
    const int32_t rows = own_buffer(cut, input);
    add_op(cut, (ps_op){PS_OP_EXCHANGE, "exchange_norm", 0, rows, rows, .exchange = exchange});
    return NO_NORM;
}

/* A block's last product. The first rank adds its bias. */
static void cut_columns(cutter *cut, const ps_op *source)
{
    const ps_strip columns = cut->shares[source->input].strips[0];
    ps_weight weight = cut->whole->weights[source->product.weight];
    weight.whole_columns = weight.columns;
    weight.n_sections = columns.n_runs;
    weight.first_column = columns.first;
    weight.columns = columns.n_runs * columns.size;

    ps_op op = *source;
    op.product.norm = NO_NORM;
    if (cut->rank.index > 0)
        op.product.bias = PS_NONE;
    renumber(cut, &op);
    op.output = partial_buffer(cut, weight.rows);
    op.product.norm = cut_norm(cut, source->product.norm, source->input);
    op.product.weight = add_weight(cut, &weight);
    op.product.accumulate = cut->has_partials;
    cut->has_partials = false;
    add_op(cut, op);
    add_sum(cut, weight.rows, source->output, source->product.accumulate);
}

static bool has_cut_input(const cutter *cut, const ps_op *op)
{
    return op->kind == PS_OP_PRODUCT && cut->shares[op->input].n_strips > 0;
}

static void cut_product(cutter *cut, const ps_op *source)
{
    if (has_cut_input(cut, source)) {
        cut_columns(cut, source);
        return;
    }
    cut->shares[source->output] = ps_share_results(cut->whole, source, cut->rank);
    if (cut->shares[source->output].n_strips > 0) {
        cut_rows(cut, source);
        return;
    }
    ps_op op = *source;
    op.product.weight = add_weight(cut, &cut->whole->weights[op.product.weight]);
    add_whole(cut, op);
}

/* ---- Heads ---- */

static int32_t count_of(ps_strip strip)
{
    return strip.n_runs * strip.size;
}

static void cut_attention(cutter *cut, const ps_op *source)
{
    const ps_head_share kept = ps_share_heads(source, cut->rank);
    ps_op op = *source;
    op.attention.sinks = PS_NONE;
    renumber(cut, &op);
    op.attention.sinks = add_vector(cut, source->attention.sinks, source->attention.n_heads,
                                    &(ps_share){{kept.heads}, 1});
    op.attention.n_heads = count_of(kept.heads);
    op.attention.n_kv_heads = count_of(kept.groups);
    add_op(cut, op);
}

/* Some of the weights that follow `origin`. Returns the index of the first. */
static int32_t add_weights(cutter *cut, int32_t origin, ps_strip kept)
{
    const int32_t first = cut->plan->n_weights;
    const ps_weight *run = &cut->whole->weights[origin + kept.first];
    for (int32_t i = 0; i < count_of(kept); i++)
        add_weight(cut, &run[i / kept.size * kept.period + i % kept.size]);
    return first;
}

static void cut_latent(cutter *cut, ps_op op)
{
    const ps_strip heads = ps_share_heads(&op, cut->rank).heads;
    op.latent.keys = add_weights(cut, op.latent.keys, heads);
    op.latent.values = add_weights(cut, op.latent.values, heads);
    op.latent.n_heads = count_of(heads);
    add_whole(cut, op);
}

static void cut_mixer(cutter *cut, const ps_op *source)
{
    const ps_mixer_op *whole = &source->mixer;
    const ps_head_share kept = ps_share_heads(source, cut->rank);
    const ps_share heads = {{kept.heads}, 1}, channels = ps_share_convolved(source, cut->rank);
    ps_op op = *source;
    ps_mixer_op *mixer = &op.mixer;
    mixer->taps = mixer->conv_bias = mixer->step_bias = mixer->rate = mixer->skip = PS_NONE;
    renumber(cut, &op);
    mixer->taps = add_vector(cut, whole->taps, ps_mixer_conv_width(whole), &channels);
    mixer->conv_bias = add_vector(cut, whole->conv_bias, ps_mixer_conv_width(whole), &channels);
    mixer->step_bias = add_vector(cut, whole->step_bias, whole->n_heads, &heads);
    mixer->rate = add_vector(cut, whole->rate, whole->n_heads, &heads);
    mixer->skip = add_vector(cut, whole->skip, whole->n_heads, &heads);
    mixer->n_heads = count_of(kept.heads);
    mixer->n_groups = count_of(kept.groups);
    add_op(cut, op);
}

/* It has a gate for each element of the heads, or one for all of a shared MLP. */
static void cut_gate(cutter *cut, ps_op op)
{
    op.gate.input_column = ps_share_below(&cut->shares[op.input], op.gate.input_column);
    op.gate.run = PS_MIN(op.gate.run, share_width(cut, op.output));
    add_whole(cut, op);
}

/* ---- Experts ---- */

/* The vector has a row of `size` for each expert. */
static int32_t held_biases(cutter *cut, int32_t origin, int32_t size, ps_strip held)
{
    const ps_share rows = {{{held.first * size, size, held.n_runs, held.period * size}}, 1};
    return origin == PS_NONE ? PS_NONE
                             : add_vector(cut, origin, cut->whole->vectors[origin].size, &rows);
}

static void cut_experts(cutter *cut, const ps_op *source)
{
    const ps_experts_op *whole = &source->experts;
    const ps_weight *weights = cut->whole->weights;
    const int32_t width = weights[whole->down].rows;
    ps_op op = *source;
    ps_experts_op *own = &op.experts;
    own->up_bias = own->down_bias = PS_NONE;
    renumber(cut, &op);
    op.output = partial_buffer(cut, width);
    own->rank = cut->rank.index;
    own->n_ranks = cut->rank.count;
    const ps_strip held = {own->rank, 1, ps_experts_held(own), own->n_ranks};
    own->up = add_weights(cut, whole->up, held);
    own->down = add_weights(cut, whole->down, held);
    own->up_bias = held_biases(cut, whole->up_bias, weights[whole->up].rows, held);
    own->down_bias = held_biases(cut, whole->down_bias, width, held);
    add_op(cut, op);
    cut->has_partials = has_cut_input(cut, source + 1);
    if (!cut->has_partials)
        add_sum(cut, width, source->output, true);
}

/* ---- The pass ---- */

static void cut_op(cutter *cut, const ps_op *source)
{
    ps_op op = *source;
    cut->layer = op.layer;
    if (op.kind == PS_OP_ATTENTION || op.kind == PS_OP_LATENT || op.kind == PS_OP_MIXER)
        cut->shares[op.output] = ps_share_output(source, cut->rank);
    switch (op.kind) {
    case PS_OP_EMBED:
        cut_embed(cut, source);
        break;
    case PS_OP_PRODUCT:
        cut_product(cut, source);
        break;
    case PS_OP_ATTENTION:
        cut_attention(cut, source);
        break;
    case PS_OP_LATENT:
        cut_latent(cut, op);
        break;
    case PS_OP_INDEXER:
        op.indexer.query_column = ps_share_below(&cut->shares[op.input], op.indexer.query_column);
        add_whole(cut, op);
        break;
    case PS_OP_MIXER:
        cut_mixer(cut, source);
        break;
    case PS_OP_EXPERTS:
        cut_experts(cut, source);
        break;
    case PS_OP_GATE:
        cut_gate(cut, op);
        break;
    case PS_OP_LOGITS:
        cut_head(cut, op);
        break;
    case PS_OP_NORM:
    case PS_OP_KEEP:
    case PS_OP_RECALL:
    case PS_OP_SAMPLE:
    case PS_OP_POOL:
    case PS_OP_EXCHANGE:
        add_whole(cut, op);
        break;
    }
}

static void cut_plan(cutter *cut)
{
    const ps_plan *whole = cut->whole;
    ps_plan *plan = cut->plan;
    *plan = (ps_plan){.vocab_size = whole->vocab_size,
                      .max_positions = whole->max_positions,
                      .drafter = whole->drafter,
                      .drafter_positions = whole->drafter_positions,
                      .drafts_reuse_choices = whole->drafts_reuse_choices,
                      .rank = cut->rank.index,
                      .n_ranks = cut->rank.count};
    for (int32_t i = 0; i < whole->n_ops; i++) {
        cut_op(cut, &whole->ops[i]);
        if (i + 1 == whole->target.n_ops) {
            plan->target.n_ops = plan->n_ops;
            plan->target.n_buffers = plan->n_buffers;
            plan->target.n_weights = plan->n_weights;
            plan->target.n_vectors = plan->n_vectors;
        }
    }
}

ps_status ps_plan_shard(const ps_plan *plan, int32_t rank, int32_t n_ranks, ps_plan **shard,
                        ps_error *error)
{
    if (n_ranks < 2 || rank < 0 || rank >= n_ranks || plan->n_ranks)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the plan has no shard %d of %d", rank, n_ranks);
    PS_TRY(ps_plan_check_ranks(plan, n_ranks, error));
    ps_arena memory = {0};
    cutter cut = {plan,
                  {rank, n_ranks},
                  calloc(1, sizeof *plan),
                  .shares = ps_arena_alloc(&memory, plan->n_buffers, sizeof(ps_share)),
                  .weights = ps_arena_alloc(&memory, plan->n_weights, sizeof(int32_t)),
                  .vectors = ps_arena_alloc(&memory, plan->n_vectors, sizeof(int32_t))};
    cut.failed = !cut.plan || !cut.shares || !cut.weights || !cut.vectors;
    if (!cut.failed)
        cut_plan(&cut);
    free(cut.origins);
    ps_arena_free(&memory);
    if (cut.failed) {
        ps_plan_destroy(cut.plan);
        return PS_FAIL_MEMORY(error);
    }
    *shard = cut.plan;
    return PS_OK;
}

size_t ps_plan_exchange_floats(const ps_plan *shard, int32_t n_rows, int32_t n_outputs)
{
    size_t most = 0;
    for (const ps_op *op = shard->ops; op < shard->ops + shard->n_ops; op++) {
        if (op->kind != PS_OP_EXCHANGE)
            continue;
        const size_t count = op->exchange.kind == PS_EXCHANGE_LOGITS ? n_outputs : n_rows;
        most = PS_MAX(most, count * ps_exchange_floats(&op->exchange));
    }
    return most;
}
