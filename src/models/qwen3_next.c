/* Qwen3-Next and Qwen3.5: most layers have a gated delta net in place of attention, and attention
 * has gates on its output. The experts, if any, have a shared one with a gate of its own. Every
 * norm but the delta net's multiplies by 1 + its weight. */
#include <float.h>
#include <string.h>

#include "base/memory.h"
#include "models/family.h"

/* The models with experts have no "intermediate_size". */
static const ps_config_default DEFAULTS[] = {
    {"partial_rotary_factor", 0.25}, {"intermediate_size", 5632}, {NULL, 0}};

typedef enum { NEXT, DENSE_3_5, EXPERTS_3_5 } variant;

/* ---- The delta net ---- */

typedef struct {
    ps_mamba sizes;
    bool by_key_head; /* so are the rows of its inputs grouped, as published */
} delta_net;

static delta_net read_delta_net(const ps_builder *builder, const ps_config *config, variant family)
{
    delta_net net = {{.mixer = {.kind = PS_MIXER_DELTA, .max_step = FLT_MAX}}, family == NEXT};
    ps_mixer_op *mixer = &net.sizes.mixer;
    mixer->groups_cycle = builder->from_gguf && family != NEXT; /* llama.cpp reorders the heads */
    mixer->n_heads = ps_config_integer(config, "linear_num_value_heads", 32, 1, PS_MAX_HEADS);
    mixer->head_size = ps_config_integer(config, "linear_value_head_dim", 128, 1, PS_MAX_HEAD_SIZE);
    mixer->n_groups = ps_config_integer(config, "linear_num_key_heads", 16, 1, PS_MAX_NORM_GROUPS);
    mixer->state_size = ps_config_integer(config, "linear_key_head_dim", 128, 1, PS_MAX_STATE_SIZE);
    net.sizes.n_taps = ps_config_integer(config, "linear_conv_kernel_dim", 4, 1, PS_CONV_TAPS);
    if (mixer->n_heads % mixer->n_groups)
        ps_config_fail(config, PS_ERROR_FORMAT, "linear_num_key_heads",
                       "must divide the %d value heads", mixer->n_heads);
    return net;
}

/* The mixer wants [z | values | keys | queries]. Qwen3.5 and GGUF have z apart from [queries | keys
 * | values], and Qwen3-Next has [query | key | its values | their z] for each key head. */
static void name_inputs(const ps_mixer_op *mixer, bool by_key_head, ps_module modules[3])
{
    const int32_t inner = ps_mixer_inner_width(mixer), conv = ps_mixer_conv_width(mixer);
    const int32_t size = mixer->state_size, keys = mixer->n_groups * size;
    const char *name = "linear_attn.in_proj_qkvz";
    if (by_key_head) {
        const int32_t run = inner / mixer->n_groups, period = 2 * (size + run);
        const ps_row_walk backwards = {size, {size, mixer->n_groups}, {1, period, -size}};
        modules[0] =
            (ps_module){name, inner, inner + conv, ps_walk_runs(period - run, run, period)};
        modules[1] = (ps_module){name, inner, inner + conv, ps_walk_runs(2 * size, run, period)};
        modules[2] = (ps_module){name, 2 * keys, inner + conv, backwards};
        return;
    }
    name = "linear_attn.in_proj_qkv";
    modules[0] = (ps_module){"linear_attn.in_proj_z", .rows = inner};
    modules[1] = (ps_module){name, inner, conv, ps_walk_runs(2 * keys, inner, 0)};
    modules[2] = (ps_module){name, 2 * keys, conv, ps_walk_runs(keys, keys, -keys)};
}

/* Then it wants [a | b]. Qwen3-Next has [its heads' b | their a] for each key head. */
static void name_steps(const ps_mixer_op *mixer, bool by_key_head, ps_module modules[2])
{
    const int32_t n_heads = mixer->n_heads, run = n_heads / mixer->n_groups;
    const char *name = "linear_attn.in_proj_ba";
    if (by_key_head) {
        const ps_row_walk backwards = {run, {run, mixer->n_groups}, {1, 2 * run, -run}};
        modules[0] = (ps_module){name, 2 * n_heads, 2 * n_heads, backwards};
        return;
    }
    modules[0] = (ps_module){"linear_attn.in_proj_a", .rows = n_heads};
    modules[1] = (ps_module){"linear_attn.in_proj_b", .rows = n_heads};
}

/* From [queries | keys | values] to the mixer's order. */
static void reorder_taps(ps_builder *builder, const ps_mixer_op *mixer)
{
    if (ps_builder_failed(builder))
        return;
    const size_t inner = ps_mixer_inner_width(mixer), channels = ps_mixer_conv_width(mixer);
    const size_t keys = (channels - inner) / 2;
    ps_arena memory = {0};
    float *stored = ps_arena_alloc(&memory, channels, sizeof *stored);
    if (!stored)
        (void)PS_FAIL_MEMORY(builder->source.config->error);
    float *taps = builder->plan->vectors[mixer->taps].values;
    for (int32_t tap = 0; stored && tap < PS_CONV_TAPS; tap++, taps += channels) {
        memcpy(stored, taps, channels * sizeof *taps);
        memcpy(taps, stored + 2 * keys, inner * sizeof *taps);
        memcpy(taps + inner, stored + keys, keys * sizeof *taps);
        memcpy(taps + inner + keys, stored, keys * sizeof *taps);
    }
    ps_arena_free(&memory);
}

static void add_delta_net(ps_builder *builder, const ps_block *block, const delta_net *net)
{
    ps_mixer_op mixer = ps_family_mixer(builder, "linear_attn", &net->sizes);
    reorder_taps(builder, &mixer);
    const int32_t weight = ps_builder_vector(builder, "linear_attn.norm.weight", mixer.head_size,
                                             (ps_random_range){1, 0.4f});
    mixer.head_norm = (ps_norm){PS_NORM_RMS, block->norm.epsilon, weight, PS_NONE, 1};

    const int32_t inner = ps_mixer_inner_width(&mixer);
    const int32_t input_width = inner + ps_mixer_conv_width(&mixer) + 2 * mixer.n_heads;
    ps_product in = {"ssm_in", block->residual,
                     ps_builder_buffer(builder, "ssm_input", input_width), .norm = block->norm};
    const bool has_qkv = ps_builder_has_module(builder, "linear_attn.in_proj_qkv");
    const bool has_a = ps_builder_has_module(builder, "linear_attn.in_proj_a");
    name_inputs(&mixer, net->by_key_head && !has_qkv, in.modules);
    name_steps(&mixer, net->by_key_head && !has_a, in.modules + 3);
    const ps_product out = {
        "ssm_out", ps_builder_buffer(builder, "ssm_output", inner), block->residual,
        .modules = {{"linear_attn.out_proj", .rows = block->width}}, .accumulate = true};
    ps_builder_product(builder, in);
    ps_builder_mixer(builder, mixer, in.output, out.input);
    ps_builder_product(builder, out);
}

/* ---- The model ---- */

static void add_layer(ps_builder *builder, const ps_decoder *model, int32_t layer, void *user)
{
    const bool has_bias = model->options.qkv_bias;
    const ps_attention_modules modules = {"self_attn", has_bias, has_bias, .head_norms = true,
                                          .gated = true};
    const ps_block block = ps_decoder_block(builder, model, "input_layernorm");
    if (ps_decoder_is_full(model, layer, "linear_attention"))
        ps_family_attention(builder, &block, modules, model->attention);
    else
        add_delta_net(builder, &block, user);
    ps_decoder_feed_forward(builder, model, layer);
}

static ps_mixture read_mixture(const ps_config *config, variant family)
{
    ps_mixture mixture = ps_family_qwen_mixture();
    mixture.activation = PS_ACTIVATION_SILU;
    mixture.shared = (ps_mlp){{.gate = "mlp.shared_expert.gate_proj",
                               .up = "mlp.shared_expert.up_proj",
                               .down = "mlp.shared_expert.down_proj"},
                              .activation = PS_ACTIVATION_SILU};
    mixture.shared_gate = "mlp.shared_expert_gate";
    const bool normalise = family != NEXT || ps_config_flag(config, "norm_topk_prob", true);
    mixture.rule = ps_family_softmax_rule(config, "num_experts", normalise);
    mixture.width = ps_config_integer(config, "moe_intermediate_size", 512, 1, PS_MAX_WIDTH);
    mixture.shared.width =
        ps_config_integer(config, "shared_expert_intermediate_size", 512, 1, PS_MAX_WIDTH);
    return mixture;
}

/* mlx-lm's conversion adds the 1 to the norms' weights. As it does, this knows its files by the
 * order of a convolution's axes. */
static bool is_from_mlx(const ps_builder *builder, const ps_decoder *model)
{
    for (int32_t layer = 0; layer < model->n_layers; layer++) {
        const ps_name name = ps_family_name("model.layers.%d.linear_attn.conv1d.weight", layer);
        const ps_tensor *taps = ps_source_find(&builder->source, name.text);
        if (taps && taps->rank == 3 && taps->shape[1] != taps->shape[2])
            return taps->shape[2] == 1;
    }
    return ps_config_has(builder->source.config, "quantization");
}

static void build(ps_builder *builder, const ps_config *given, variant family)
{
    ps_config config = *given;
    config.defaults = DEFAULTS;
    const ps_mixture mixture =
        family == DENSE_3_5 ? (ps_mixture){0} : read_mixture(&config, family);
    const ps_decoder_options options = {
        .default_positions = 32768,
        .default_head_size = 256,
        .qkv_bias = ps_config_flag(&config, "attention_bias", false),
        .full_period = ps_config_integer(&config, "full_attention_interval", 4, 1, INT32_MAX),
        .mixture = family == DENSE_3_5 ? NULL : &mixture,
        .is_sparse = family == NEXT ? ps_family_qwen_is_sparse : NULL,
    };
    ps_decoder model = ps_decoder_read(builder, &config, options);
    ps_family_rope(builder, &config, 10000, &model.attention);
    if (model.mlp.activation != PS_ACTIVATION_SILU)
        ps_config_refuse(&config, "hidden_act"); /* it would also follow the convolution */
    if (!ps_config_flag(&config, "attn_output_gate", true))
        ps_config_refuse(&config, "attn_output_gate");
    delta_net net = read_delta_net(builder, &config, family);

    builder->norm_offset = builder->from_gguf || is_from_mlx(builder, &model) ? 0 : 1;
    builder->mlx_adds_offset = true;
    ps_builder_pass_over(builder, "mtp.");
    ps_decoder_add(builder, &model, add_layer, &net);
}

void ps_qwen3_next_build(ps_builder *builder, const ps_config *config)
{
    build(builder, config, NEXT);
}

void ps_qwen3_5_build(ps_builder *builder, const ps_config *config)
{
    build(builder, config, DENSE_3_5);
}

void ps_qwen3_5_moe_build(ps_builder *builder, const ps_config *config)
{
    build(builder, config, EXPERTS_3_5);
}
