/* Mamba-2's block, as Granite and Nemotron have it. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "models/family.h"

/* Python writes infinity as a bare word, and transformers as {"__float__": "Infinity"}. */
static double limit_or_nan(json_object *value)
{
    const char *name = ps_json_get_string(value, "__float__");
    if (name && strcmp(name, "Infinity") == 0)
        return INFINITY;
    const bool is_number =
        json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    return is_number ? json_object_get_double(value) : NAN;
}

static void read_step_limits(const ps_config *config, ps_mixer_op *mixer)
{
    json_object *limits = ps_json_get(config->object, "time_step_limit");
    double min = 0, max = INFINITY;
    if (limits) {
        const bool is_pair = ps_json_length(limits) == 2;
        min = is_pair ? limit_or_nan(json_object_array_get_idx(limits, 0)) : NAN;
        max = is_pair ? limit_or_nan(json_object_array_get_idx(limits, 1)) : NAN;
    }
    if (!(min >= 0 && min <= max && min <= FLT_MAX))
        ps_config_fail(config, PS_ERROR_FORMAT, "time_step_limit",
                       "must list a lower and an upper limit, from 0 on");
    mixer->min_step = (float)fmin(min, FLT_MAX);
    mixer->max_step = (float)fmin(max, FLT_MAX);
}

ps_mamba ps_family_read_mamba(const ps_config *config, ps_mamba_keys keys, int32_t head_size)
{
    ps_mamba mamba = {.mixer.head_size = head_size, .norm_groups = 1};
    ps_mixer_op *mixer = &mamba.mixer;
    mixer->n_heads = ps_config_integer(config, keys.n_heads, PS_REQUIRED, 1, PS_MAX_HEADS);
    mixer->n_groups = ps_config_integer(config, keys.n_groups, PS_REQUIRED, 1, PS_MAX_NORM_GROUPS);
    if (mixer->n_heads % mixer->n_groups)
        ps_config_fail(config, PS_ERROR_FORMAT, keys.n_groups, "must divide the %d heads",
                       mixer->n_heads);
    mixer->state_size =
        ps_config_integer(config, keys.state_size, PS_REQUIRED, 1, PS_MAX_STATE_SIZE);
    read_step_limits(config, mixer);
    mamba.n_taps = ps_config_integer(config, keys.n_taps, PS_CONV_TAPS, 1, PS_CONV_TAPS);
    mamba.conv_bias = ps_config_flag(config, keys.conv_bias, true);
    mamba.projection_bias = ps_config_flag(config, keys.projection_bias, false);
    return mamba;
}

static int32_t read_vector(ps_builder *builder, ps_name name, int32_t size, ps_random_range range)
{
    return ps_builder_vector(builder, name.text, size, range);
}

/* Random values give heads that forget within a few tokens and heads that take hundreds. */
ps_mixer_op ps_family_mixer(ps_builder *builder, const char *prefix, const ps_mamba *mamba)
{
    ps_mixer_op mixer = mamba->mixer;
    const int32_t n_heads = mixer.n_heads, channels = ps_mixer_conv_width(&mixer);
    const ps_name taps = ps_family_name("%s.conv1d.weight", prefix);
    const ps_name bias = ps_family_name("%s.conv1d.bias", prefix);
    mixer.taps = ps_builder_taps(builder, taps.text, channels, mamba->n_taps);
    mixer.conv_bias = ps_builder_vector(builder, mamba->conv_bias ? bias.text : NULL, channels,
                                        (ps_random_range){0, 0.4f});
    mixer.step_bias = read_vector(builder, ps_family_name("%s.dt_bias", prefix), n_heads,
                                  (ps_random_range){-3.5f, 2});
    mixer.skip = mixer.kind == PS_MIXER_DELTA ? PS_NONE
                                              : read_vector(builder, ps_family_name("%s.D", prefix),
                                                            n_heads, (ps_random_range){1, 0.4f});
    mixer.rate =
        read_vector(builder, ps_family_name("%s.A_log", prefix), n_heads, (ps_random_range){0, 1});
    if (builder->from_gguf && builder->source.checkpoint)
        return mixer; /* the file has the rates themselves */
    for (int32_t head = 0; head < n_heads && !ps_builder_failed(builder); head++) {
        float *rate = &builder->plan->vectors[mixer.rate].values[head];
        *rate = -expf(*rate);
    }
    return mixer;
}

void ps_family_mamba(ps_builder *builder, const ps_block *block, const char *prefix,
                     const ps_mamba *mamba)
{
    const ps_name input = ps_family_name("%s.in_proj", prefix);
    const ps_name norm = ps_family_name("%s.norm", prefix);
    const ps_name output = ps_family_name("%s.out_proj", prefix);
    const ps_mixer_op mixer = ps_family_mixer(builder, prefix, mamba);
    const int32_t inner_width = ps_mixer_inner_width(&mixer);
    const int32_t input_width = inner_width + ps_mixer_conv_width(&mixer) + mixer.n_heads;
    const ps_product in = {
        .role = "ssm_in",
        .input = block->residual,
        .output = ps_builder_buffer(builder, "ssm_input", input_width),
        .norm = block->norm,
        .modules = {{input.text, input_width}},
        .has_bias = mamba->projection_bias,
    };
    ps_product out = {
        .role = "ssm_out",
        .input = ps_builder_buffer(builder, "ssm_output", inner_width),
        .output = block->residual,
        .norm = ps_builder_norm(builder, PS_NORM_RMS, norm.text, inner_width, block->norm.epsilon),
        .modules = {{output.text, block->width}},
        .has_bias = mamba->projection_bias,
        .accumulate = true,
        .gain = block->gain,
    };
    out.norm.n_groups = mamba->norm_groups;
    ps_builder_product(builder, in);
    ps_builder_mixer(builder, mixer, in.output, out.input);
    ps_builder_product(builder, out);
}
