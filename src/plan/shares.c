#include "plan/shares.h"

#include <stdio.h>

#include "base/memory.h"
#include "plan/shard.h"

enum {
    /* Kernels take an MLP's columns in blocks of this many. */
    MLP_BLOCK = 32,
    /* A rank's logits start at a multiple of this, unless that adds over 1/16 to its share. */
    VOCABULARY_BLOCK = 128,
};

/* ---- Shares ---- */

static ps_strip one_run(int32_t first, int32_t size)
{
    return (ps_strip){first, size, 1, 0};
}

ps_share ps_share_of_range(ps_range range)
{
    return (ps_share){{one_run(range.first, range.size)}, 1};
}

ps_range ps_share_range(const ps_share *share, int32_t index)
{
    for (const ps_strip *strip = share->strips; strip < share->strips + share->n_strips; strip++) {
        if (index < strip->n_runs)
            return (ps_range){strip->first + index * strip->period, strip->size};
        index -= strip->n_runs;
    }
    return (ps_range){0, 0};
}

int32_t ps_share_below(const ps_share *share, int32_t end)
{
    int32_t count = 0;
    ps_range range;
    for (int32_t i = 0; (range = ps_share_range(share, i)).size > 0 && range.first < end; i++)
        count += PS_MIN(range.size, end - range.first);
    return share->n_strips ? count : end;
}

/* A share that is made field by field, along the row. */
typedef struct {
    ps_share share;
    int32_t width;
} layout;

/* A field of `count` items of `size` elements, of which it keeps these items. */
static void add_field(layout *row, int32_t count, int32_t size, ps_strip items)
{
    row->share.strips[row->share.n_strips++] = (ps_strip){
        row->width + items.first * size, items.size * size, items.n_runs, items.period * size};
    row->width += count * size;
}

/* ---- Heads ---- */

typedef struct {
    int32_t n_heads, n_groups; /* n_heads is 0 for an op without heads */
    int32_t output_size;       /* of a head */
    bool groups_cycle;
    const char *name, *group_name;
} head_shape;

static head_shape shape_of(const ps_op *op)
{
    if (op->kind == PS_OP_ATTENTION)
        return (head_shape){op->attention.n_heads,   op->attention.n_kv_heads,
                            op->attention.head_size, false,
                            "attention heads",       "key-value heads"};
    if (op->kind == PS_OP_LATENT)
        return (head_shape){op->latent.n_heads, 1,        op->latent.value_size, false,
                            "attention heads",  "latents"};
    if (op->kind != PS_OP_MIXER)
        return (head_shape){0};
    const bool is_delta = op->mixer.kind == PS_MIXER_DELTA;
    return (head_shape){op->mixer.n_heads,
                        op->mixer.n_groups,
                        op->mixer.head_size,
                        op->mixer.groups_cycle,
                        is_delta ? "delta net heads" : "Mamba heads",
                        is_delta ? "delta net key heads" : "Mamba groups"};
}

ps_head_share ps_share_heads(const ps_op *op, ps_rank rank)
{
    const head_shape shape = shape_of(op);
    const ps_strip groups =
        one_run(rank.index * shape.n_groups / rank.count, PS_MAX(shape.n_groups / rank.count, 1));
    const int32_t n_heads = shape.n_heads / rank.count;
    if (!shape.groups_cycle)
        return (ps_head_share){one_run(rank.index * n_heads, n_heads), groups};
    return (ps_head_share){{groups.first, groups.size, n_heads / groups.size, shape.n_groups},
                           groups};
}

static void add_convolved(layout *row, const ps_mixer_op *mixer, ps_head_share kept)
{
    add_field(row, mixer->n_heads, mixer->head_size, kept.heads);
    add_field(row, mixer->n_groups, mixer->state_size, kept.groups);
    add_field(row, mixer->n_groups, mixer->state_size, kept.groups);
}

ps_share ps_share_convolved(const ps_op *op, ps_rank rank)
{
    layout row = {0};
    add_convolved(&row, &op->mixer, ps_share_heads(op, rank));
    return row.share;
}

static ps_share share_input(const ps_plan *plan, const ps_op *op, ps_rank rank)
{
    const head_shape shape = shape_of(op);
    const ps_head_share kept = ps_share_heads(op, rank);
    const int32_t width = plan->buffers[op->input].width, size = shape.output_size;
    layout row = {0};
    if (op->kind == PS_OP_ATTENTION) {
        add_field(&row, shape.n_heads, size, kept.heads);
        add_field(&row, shape.n_groups, size, kept.groups);
        add_field(&row, shape.n_groups, size, kept.groups);
        if (row.width < width) /* the gates of its output */
            add_field(&row, shape.n_heads, size, kept.heads);
    } else if (op->kind == PS_OP_LATENT) {
        add_field(&row, shape.n_heads, op->latent.key_size + op->latent.rope_size, kept.heads);
        if (row.width < width) /* the indexer's queries: every rank makes the same choice */
            add_field(&row, 1, width - row.width, one_run(0, 1));
    } else {
        add_field(&row, shape.n_heads, size, kept.heads);
        add_convolved(&row, &op->mixer, kept);
        add_field(&row, shape.n_heads, 1, kept.heads);
        if (op->mixer.kind == PS_MIXER_DELTA)
            add_field(&row, shape.n_heads, 1, kept.heads);
    }
    return row.share;
}

ps_share ps_share_output(const ps_op *op, ps_rank rank)
{
    const head_shape shape = shape_of(op);
    layout row = {0};
    add_field(&row, shape.n_heads, shape.output_size, ps_share_heads(op, rank).heads);
    return row.share;
}

/* ---- Products ---- */

/* The next op of the layer that has the op's output for its input, gates and indexers aside. */
static const ps_op *reader_of(const ps_plan *plan, const ps_op *op)
{
    for (const ps_op *next = op + 1; next < plan->ops + plan->n_ops && next->layer == op->layer;
         next++)
        if (next->input == op->output && next->kind != PS_OP_GATE && next->kind != PS_OP_INDEXER)
            return next;
    return NULL;
}

/* The first ranks get the units that are left over. An MLP with too few stays whole on each. */
static ps_share share_mlp(const ps_weight *down, ps_rank rank)
{
    int32_t unit = ps_weight_column_unit(down);
    if (down->columns / MLP_BLOCK >= rank.count)
        unit = PS_MAX(unit, MLP_BLOCK);
    const int32_t n_units = PS_CEIL_DIV(down->columns, unit);
    const int32_t each = n_units / rank.count, n_larger = n_units % rank.count;
    if (each == 0)
        return (ps_share){0};
    const int32_t first = (rank.index * each + PS_MIN(rank.index, n_larger)) * unit;
    const int32_t size = (each + (rank.index < n_larger)) * unit;
    return ps_share_of_range((ps_range){first, PS_MIN(size, down->columns - first)});
}

ps_share ps_share_results(const ps_plan *plan, const ps_op *product, ps_rank rank)
{
    const ps_op *reader = reader_of(plan, product);
    if (reader && shape_of(reader).n_heads > 0)
        return share_input(plan, reader, rank);
    if (reader && product->product.activation != PS_ACTIVATION_NONE)
        return share_mlp(&plan->weights[reader->product.weight], rank);
    return (ps_share){0};
}

int32_t ps_share_vocabulary(int32_t vocab_size, int32_t n_ranks)
{
    const int32_t even = PS_CEIL_DIV(vocab_size, n_ranks);
    for (int32_t unit = VOCABULARY_BLOCK; unit > 0; unit /= 2) {
        const int32_t share = PS_ROUND_UP(even, unit);
        if (unit <= PS_MAX(even / 16, 1) && (n_ranks - 1) * share < vocab_size)
            return share;
    }
    return 0;
}

/* ---- Which numbers of ranks work ---- */

static ps_status check_heads(const ps_plan *plan, const ps_op *op, int32_t n_ranks, ps_error *error)
{
    const head_shape shape = shape_of(op);
    if (shape.n_heads % n_ranks)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%d %s", shape.n_heads, shape.name);
    if (shape.n_groups % n_ranks && (n_ranks % shape.n_groups || shape.groups_cycle))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%d %s", shape.n_groups, shape.group_name);
    const ps_op *reader = reader_of(plan, op);
    const int32_t unit = reader ? ps_weight_column_unit(&plan->weights[reader->product.weight]) : 1;
    if (ps_share_output(op, (ps_rank){0, n_ranks}).strips[0].size % unit)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "%d %s of size %d, whose weights are quantised in runs of %d", shape.n_heads,
                       shape.name, shape.output_size, unit);
    return PS_OK;
}

/* The message is only what doesn't divide. */
static ps_status check_plan(const ps_plan *plan, int32_t n_ranks, ps_error *error)
{
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        ps_status status = PS_OK;
        if (shape_of(op).n_heads > 0)
            status = check_heads(plan, op, n_ranks, error);
        else if (op->kind == PS_OP_EXPERTS && ps_rule_experts(&op->experts.rule) < n_ranks)
            status = PS_FAIL(error, PS_ERROR_ARGUMENT, "%d experts", op->experts.rule.n_experts);
        if (status != PS_OK) {
            const ps_error what = *error;
            const bool is_drafts =
                plan->drafter == PS_DRAFTER_MODEL && op >= ps_plan_part(plan, true).begin;
            return PS_FAIL(error, status, "the %smodel's %s", is_drafts ? "draft " : "",
                           what.message);
        }
    }
    if (!ps_share_vocabulary(plan->vocab_size, n_ranks))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the model's %d tokens", plan->vocab_size);
    return PS_OK;
}

ps_status ps_plan_check_ranks(const ps_plan *plan, int32_t n_ranks, ps_error *error)
{
    ps_error fault = {.message = "any model"}, ignored;
    if (n_ranks == 1 ||
        (n_ranks > 1 && n_ranks <= PS_MAX_RANKS && check_plan(plan, n_ranks, &fault) == PS_OK))
        return PS_OK;
    char sizes[4 * PS_MAX_RANKS] = "1";
    for (int32_t count = 2, end = 1; count <= PS_MAX_RANKS; count++)
        if (check_plan(plan, count, &ignored) == PS_OK)
            end += snprintf(sizes + end, sizeof sizes - end, ", %d", count);
    return PS_FAIL(error, PS_ERROR_ARGUMENT, "%d ranks can't split %s; the numbers that can: %s",
                   n_ranks, fault.message, sizes);
}
