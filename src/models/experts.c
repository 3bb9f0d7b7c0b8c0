/* A mixture of experts: its rule from the config, and a pair of weights for each expert.
 *
 * A shared MLP that is n times as wide as an expert, and in the same format, becomes n more experts
 * that every row takes. It then needs no launches of its own. */
#include "base/memory.h"
#include "models/family.h"

static ps_expert_rule read_counts(const ps_config *config, const char *count_key)
{
    ps_expert_rule rule = {.n_groups = 1, .n_kept_groups = 1, .gain = 1, .shared_gain = 1};
    rule.n_experts = ps_config_integer(config, count_key, PS_REQUIRED, 1, PS_MAX_EXPERTS);
    rule.n_chosen = ps_config_integer(config, "num_experts_per_tok", PS_REQUIRED, 1,
                                      PS_MIN(rule.n_experts, PS_MAX_PICKS));
    return rule;
}

ps_expert_rule ps_family_softmax_rule(const ps_config *config, const char *count_key,
                                      bool normalise)
{
    ps_expert_rule rule = read_counts(config, count_key);
    rule.scoring = PS_SCORES_SOFTMAX;
    rule.normalise = normalise;
    return rule;
}

ps_expert_rule ps_family_sigmoid_rule(const ps_config *config, ps_sigmoid_defaults defaults)
{
    ps_expert_rule rule = read_counts(config, "n_routed_experts");
    rule.scoring = PS_SCORES_SIGMOID;
    rule.normalise = ps_config_flag(config, "norm_topk_prob", true);
    rule.gain = (float)ps_config_real(config, "routed_scaling_factor", defaults.gain, 0, 1e6);
    rule.n_groups =
        ps_config_integer(config, "n_group", defaults.n_groups, 1, PS_MAX(rule.n_experts / 2, 1));
    if (rule.n_experts % rule.n_groups)
        ps_config_fail(config, PS_ERROR_FORMAT, "n_group", "must divide the %d experts",
                       rule.n_experts);
    const int32_t fewest = PS_CEIL_DIV(rule.n_chosen, rule.n_experts / rule.n_groups);
    rule.n_kept_groups =
        ps_config_integer(config, "topk_group", defaults.n_kept_groups, fewest, rule.n_groups);
    return rule;
}

ps_mixture ps_family_qwen_mixture(void)
{
    return (ps_mixture){
        .router = "mlp.gate",
        .each = "mlp.experts",
        .published = {"gate_proj", "up_proj", "down_proj"},
        .mlx = {"mlp.switch_mlp.gate_proj", "mlp.switch_mlp.up_proj", "mlp.switch_mlp.down_proj"},
        .fused = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"},
        .mlx_router = PS_MLX_8_BITS,
    };
}

bool ps_family_qwen_is_sparse(const ps_config *config, int32_t layer)
{
    json_object *dense = ps_json_get(config->object, "mlp_only_layers");
    bool is_valid = !dense || json_object_is_type(dense, json_type_array), is_listed = false;
    for (size_t i = 0; i < ps_json_length(dense); i++) {
        json_object *entry = json_object_array_get_idx(dense, i);
        is_valid &= json_object_is_type(entry, json_type_int);
        is_listed |= json_object_get_int(entry) == layer;
    }
    if (!is_valid)
        ps_config_fail(config, PS_ERROR_FORMAT, "mlp_only_layers", "must list layers by number");
    const int32_t step = ps_config_integer(config, "decoder_sparse_step", 1, 1, INT32_MAX);
    return !is_listed && (layer + 1) % step == 0;
}

/* The tensors of one MLP, or of several that are stacked. */
typedef struct {
    ps_weight_part gate, up, down;
    bool gated;
    int32_t up_pitch; /* rows from one stacked gate or up matrix to the next */
} mlp_parts;

static ps_weight_part find(ps_builder *builder, const char *prefix, const char *module,
                           ps_stored_shape stored)
{
    const ps_name name = ps_family_name("%s%s", prefix, module);
    return ps_builder_part(builder, name.text, stored);
}

static mlp_parts find_mlp(ps_builder *builder, const char *prefix, const ps_mlp_modules *names,
                          int32_t n_stacked, int32_t inner_width, int32_t width)
{
    mlp_parts parts = {.gated = names->gate || names->joined,
                       .up_pitch = (1 + names->joined) * inner_width};
    const ps_stored_shape up = {parts.up_pitch, width, .n_stacked = n_stacked};
    const ps_stored_shape down = {width, inner_width, .n_stacked = n_stacked};
    parts.gate = parts.up = find(builder, prefix, names->up, up);
    if (names->gate)
        parts.gate = find(builder, prefix, names->gate, up);
    parts.up.first_row = names->joined ? inner_width : 0;
    parts.down = find(builder, prefix, names->down, down);
    return parts;
}

/* Qwen3-VL's releases have [in, out], unlike its text family. One of the two stacks shows it. */
static bool is_transposed(const ps_builder *builder, const ps_mixture *mixture, int32_t width)
{
    const ps_tensor *up = ps_builder_tensor(builder, mixture->fused.up);
    const ps_tensor *down = ps_builder_tensor(builder, mixture->fused.down);
    return mixture->fused.transposed || (up && down && up->rank == 3 && down->rank == 3 &&
                                         up->shape[1] == width && down->shape[1] == mixture->width);
}

static mlp_parts find_fused(ps_builder *builder, const ps_mixture *mixture, int32_t width)
{
    const int32_t inner = mixture->width, n_experts = mixture->rule.n_experts;
    const bool transposed = is_transposed(builder, mixture, width);
    const ps_stored_shape up = {2 * inner, width, n_experts, transposed, .bare = true};
    const ps_stored_shape down = {width, inner, n_experts, transposed, .bare = true};
    mlp_parts parts = {.gated = true, .up_pitch = 2 * inner};
    parts.gate = parts.up = find(builder, "", mixture->fused.up, up);
    parts.down = find(builder, "", mixture->fused.down, down);
    if (!mixture->fused.interleaved) {
        parts.up.first_row = inner;
        return parts;
    }
    ps_source_walk(&builder->source, &parts.gate, ps_walk_runs(0, 1, 2));
    ps_source_walk(&builder->source, &parts.up, ps_walk_runs(1, 1, 2));
    parts.up_pitch = inner;
    return parts;
}

typedef enum { LAYOUT_PUBLISHED, LAYOUT_MLX, LAYOUT_FUSED } layout;

static layout layout_of(const ps_builder *builder, const ps_mixture *mixture)
{
    if (ps_builder_has_module(builder, mixture->mlx.up))
        return LAYOUT_MLX;
    if (!mixture->published.up)
        return builder->source.checkpoint ? LAYOUT_FUSED : LAYOUT_MLX;
    const bool is_fused = mixture->fused.up && ps_builder_tensor(builder, mixture->fused.up);
    return is_fused ? LAYOUT_FUSED : LAYOUT_PUBLISHED;
}

static ps_weight up_weight(const mlp_parts *parts, int32_t first, int32_t n_rows, int32_t width)
{
    const ps_weight_part pair[] = {ps_weight_part_rows(parts->gate, first, n_rows),
                                   ps_weight_part_rows(parts->up, first, n_rows)};
    ps_weight weight = ps_builder_stack(pair, 1 + parts->gated, width);
    weight.gated = parts->gated;
    return weight;
}

/* Each of `ups` and `downs` has room for every expert. */
static void find_routed(ps_builder *builder, const ps_mixture *mixture, int32_t width,
                        ps_weight *ups, ps_weight *downs)
{
    const layout stored = layout_of(builder, mixture);
    const bool is_stacked = stored != LAYOUT_PUBLISHED || !mixture->each;
    const ps_mlp_modules *names = stored == LAYOUT_MLX ? &mixture->mlx : &mixture->published;
    const int32_t n_experts = mixture->rule.n_experts, inner = mixture->width;
    mlp_parts parts = {0};
    if (stored == LAYOUT_FUSED)
        parts = find_fused(builder, mixture, width);
    else if (is_stacked)
        parts = find_mlp(builder, "", names, n_experts, inner, width);
    for (int32_t expert = 0; expert < n_experts; expert++) {
        if (!is_stacked) {
            const ps_name prefix = ps_family_name("%s.%d.", mixture->each, expert);
            parts = find_mlp(builder, prefix.text, names, 0, inner, width);
        }
        const int32_t index = is_stacked ? expert : 0;
        const ps_weight_part down = ps_weight_part_rows(parts.down, index * width, width);
        ups[expert] = up_weight(&parts, index * parts.up_pitch, inner, width);
        downs[expert] = ps_builder_stack(&down, 1, inner);
    }
}

static void share_format(ps_weight *weights, int32_t count)
{
    for (int32_t i = 1; i < count; i++)
        weights[0].format = ps_weight_common_format(weights[0].format, weights[i].format);
    for (int32_t i = 1; i < count; i++)
        weights[i].format = weights[0].format;
}

/* Puts the shared MLP after the routed experts and returns how many it became, or else 0. */
static int32_t find_shared(ps_builder *builder, const ps_mixture *mixture, int32_t width,
                           ps_weight *ups, ps_weight *downs)
{
    const ps_mlp *shared = &mixture->shared;
    const int32_t inner = mixture->width, count = shared->width / inner;
    if (count == 0 || shared->width % inner || shared->has_bias ||
        count + mixture->rule.n_chosen > PS_MAX_PICKS)
        return 0;
    mlp_parts parts = find_mlp(builder, "", &shared->modules, 0, shared->width, width);
    if (!ps_weight_formats_equal(up_weight(&parts, 0, inner, width).format, ups[0].format) ||
        !ps_weight_formats_equal(parts.down.format, downs[0].format) ||
        !ps_format_divides(parts.down.format, inner))
        return 0;
    parts.down.stored_columns = count > 1 ? shared->width : 0;
    for (int32_t i = 0; i < count; i++, parts.down.first_column += inner) {
        ups[mixture->rule.n_experts + i] = up_weight(&parts, i * inner, inner, width);
        downs[mixture->rule.n_experts + i] = ps_builder_stack(&parts.down, 1, inner);
    }
    return count;
}

/* Returns the index of the first. */
static int32_t add_weights(ps_builder *builder, const ps_weight *weights, int32_t count)
{
    const int32_t first = builder->plan->n_weights;
    for (int32_t i = 0; i < count; i++)
        ps_builder_weight(builder, weights[i]);
    return first;
}

static void add_experts(ps_builder *builder, const ps_mixture *mixture, int32_t width,
                        ps_experts_op *op)
{
    const int32_t n_routed = mixture->rule.n_experts, most = n_routed + PS_MAX_PICKS;
    ps_arena memory = {0};
    ps_weight *ups = ps_arena_alloc(&memory, 2 * (size_t)most, sizeof *ups);
    if (!ups) {
        (void)PS_FAIL_MEMORY(builder->source.config->error);
        return;
    }
    ps_weight *downs = ups + most;
    find_routed(builder, mixture, width, ups, downs);
    share_format(ups, n_routed);
    share_format(downs, n_routed);
    op->rule.n_shared = find_shared(builder, mixture, width, ups, downs);
    op->up = add_weights(builder, ups, ps_rule_experts(&op->rule));
    op->down = add_weights(builder, downs, ps_rule_experts(&op->rule));
    ps_family_mlx_mlp(builder, &mixture->mlx, op->up, op->down, n_routed);
    ps_arena_free(&memory);
}

/* `from` names the checkpoint's tensors of biases. */
static void note_mlx_biases(ps_builder *builder, const ps_mixture *mixture, int32_t width,
                            const ps_mlp_modules *from, const ps_experts_op *op)
{
    const int32_t inner = mixture->width;
    const struct {
        const char *module, *source;
        int32_t vector, first, size;
    } biases[] = {{mixture->mlx.gate, from->gate, op->up_bias, 0, inner},
                  {mixture->mlx.up, from->up, op->up_bias, inner, inner},
                  {mixture->mlx.down, from->down, op->down_bias, 0, width}};
    for (size_t i = 0; i < PS_COUNT(biases) && builder->source.checkpoint; i++) {
        const ps_mlx_module module = {.n_stacked = mixture->rule.n_experts,
                                      .first_row = biases[i].first,
                                      .n_rows = biases[i].size,
                                      .source = ps_builder_tensor(builder, biases[i].source),
                                      .vector = biases[i].vector};
        ps_builder_mlx_module(builder, ps_family_name("%s.bias", biases[i].module).text, module);
    }
}

static void add_biases(ps_builder *builder, const ps_mixture *mixture, int32_t width,
                       ps_experts_op *op)
{
    const int32_t inner = mixture->width, n_experts = mixture->rule.n_experts;
    const bool is_fused = layout_of(builder, mixture) == LAYOUT_FUSED;
    const char *joint = is_fused ? "_" : ".";
    const ps_mlp_modules fused = {mixture->fused.up, mixture->fused.up, mixture->fused.down, false};
    const ps_mlp_modules *names = is_fused ? &fused : &mixture->mlx;
    const ps_name gate = ps_family_name("%s%sbias", names->gate, joint);
    const ps_name up = ps_family_name("%s%sbias", names->up, joint);
    const ps_name down = ps_family_name("%s%sbias", names->down, joint);
    ps_module halves[] = {{gate.text, .rows = inner}, {up.text, .rows = inner}};
    for (int32_t i = 0; i < 2 && is_fused; i++) {
        halves[i].stored_rows = 2 * inner;
        halves[i].walk =
            mixture->fused.interleaved ? ps_walk_runs(i, 1, 2) : ps_walk_runs(i * inner, inner, 0);
    }
    op->up_bias = ps_builder_stacked_biases(builder, halves, 2, n_experts);
    op->down_bias =
        ps_builder_stacked_biases(builder, &(ps_module){down.text, .rows = width}, 1, n_experts);
    note_mlx_biases(builder, mixture, width,
                    &(ps_mlp_modules){gate.text, up.text, .down = down.text}, op);
}

/* The shared MLP's gate is the logit after the experts'. */
static void add_router(ps_builder *builder, const ps_block *block, const ps_mixture *mixture,
                       int32_t logits)
{
    const int32_t n_experts = mixture->rule.n_experts;
    ps_mlx_module module = {
        .weight = builder->plan->n_weights, .n_rows = n_experts, .precision = mixture->mlx_router};
    ps_builder_mlx_module(builder, mixture->router, module);
    ps_builder_product(builder, (ps_product){"router", block->residual, logits, block->norm,
                                             .modules = {{mixture->router, .rows = n_experts},
                                                         {mixture->shared_gate, .rows = 1}},
                                             .has_bias = mixture->has_bias, .is_router = true});
    if (!mixture->shared_gate || ps_builder_failed(builder))
        return;
    module.weight = builder->plan->n_weights - 1;
    module.first_row = builder->plan->weights[module.weight].rows - 1;
    module.n_rows = 1;
    ps_builder_mlx_module(builder, mixture->shared_gate, module);
}

void ps_family_mixture(ps_builder *builder, const ps_block *block, const ps_mixture *mixture)
{
    if (ps_builder_failed(builder))
        return;
    const int32_t n_experts = mixture->rule.n_experts;
    const bool is_gated = mixture->shared_gate != NULL;
    ps_experts_op op = {.norm = block->norm,
                        .logits = ps_builder_buffer(builder, "router", n_experts + is_gated),
                        .rule = mixture->rule,
                        .score_bias = PS_NONE,
                        .up_bias = PS_NONE,
                        .down_bias = PS_NONE,
                        .activation = mixture->activation,
                        .limit = mixture->limit};
    op.rule.gain *= block->gain;
    op.rule.shared_gain = block->gain;
    if (mixture->score_bias)
        op.score_bias =
            ps_builder_vector(builder, mixture->score_bias, n_experts, (ps_random_range){0, 0.01f});
    add_router(builder, block, mixture, op.logits);
    add_experts(builder, mixture, block->width, &op);
    op.rule.shared_is_gated = is_gated && op.rule.n_shared > 0;
    if (mixture->has_bias)
        add_biases(builder, mixture, block->width, &op);

    /* A shared MLP of its own must read the residual before the experts add to it. */
    const bool has_mlp = mixture->shared.width > 0 && op.rule.n_shared == 0;
    if (has_mlp)
        ps_family_mlp_up(builder, block, &mixture->shared);
    if (has_mlp && is_gated)
        ps_builder_gate(builder, (ps_gate_op){n_experts, mixture->shared.width}, op.logits,
                        ps_builder_buffer(builder, "hidden", mixture->shared.width));
    ps_builder_experts(builder, op, block->residual);
    if (has_mlp)
        ps_family_mlp_down(builder, block, &mixture->shared);
}
