/* Rotary position embedding: the frequencies and the gain of each scaling. */
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "base/settings.h"
#include "models/family.h"

#define MIN_FACTOR 1e-3
#define MAX_FACTOR 1e6
#define MIN_THETA 1.001
#define MAX_THETA 1e15
#define MAX_DIVISOR 1e38 /* a huge one is how a file says that a pair stands still */

typedef struct {
    const ps_config *config;
    ps_config parameters;
    ps_config saved; /* as transformers writes them, even if "rope_scaling" takes their place */
    const char *theta_key; /* at the config's top level */
    int32_t context;       /* that the user asked for, or 0 */
    double theta;
    int32_t n_pairs;
    float frequencies[PS_MAX_HEAD_SIZE / 2];
    double gain;
    double score_gain; /* only latent attention applies it */
    int32_t max_positions;
} rope;

static double read_factor(const rope *table, const char *key, double fallback)
{
    return ps_config_real(&table->parameters, key, fallback, MIN_FACTOR, MAX_FACTOR);
}

/* The length that the model was trained on before the scaling. A top-level key comes first. */
static int32_t original_positions(const rope *table)
{
    const char *key = "original_max_position_embeddings";
    const ps_config *holder =
        ps_config_has(table->config, key) ? table->config : &table->parameters;
    return ps_config_integer(holder, key, table->max_positions, 2, PS_MAX_POSITIONS);
}

/* Slows pair i by `factor`, as far as `share` says: not at all up to 0, and fully from 1. */
static void slow_down(rope *table, int32_t i, double factor, double share)
{
    const double t = fmin(fmax(share, 0), 1), frequency = table->frequencies[i];
    table->frequencies[i] = (float)(t * frequency / factor + (1 - t) * frequency);
}

static void scale_linear(rope *table, double factor)
{
    for (int32_t i = 0; i < table->n_pairs; i++)
        slow_down(table, i, factor, 1);
}

static void scale_llama3(rope *table)
{
    const double factor = read_factor(table, "factor", PS_REQUIRED);
    const double low = read_factor(table, "low_freq_factor", PS_REQUIRED);
    const double high =
        ps_config_real(&table->parameters, "high_freq_factor", PS_REQUIRED, low, MAX_FACTOR);
    const int32_t original = original_positions(table);
    for (int32_t i = 0; i < table->n_pairs; i++) {
        const double turns = original * (double)table->frequencies[i] / (2 * M_PI);
        slow_down(table, i, factor, (high - turns) / fmax(high - low, 1e-9));
    }
}

static double yarn_magnitude(double factor, double mscale)
{
    return factor <= 1 ? 1 : 1 + 0.1 * mscale * log(factor);
}

/* The fractional index of the pair that turns `turns` times over the original length. */
static double yarn_pair(const rope *table, int32_t original, double turns)
{
    return table->n_pairs * log(original / (2 * M_PI * turns)) / log(table->theta);
}

static void scale_yarn(rope *table, double factor, int32_t original)
{
    const ps_config *parameters = &table->parameters;
    double low = yarn_pair(table, original, read_factor(table, "beta_fast", 32));
    double high = yarn_pair(table, original, read_factor(table, "beta_slow", 1));
    if (ps_config_flag(parameters, "truncate", true)) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmin(high, 2 * table->n_pairs - 1);
    for (int32_t i = 0; i < table->n_pairs; i++)
        slow_down(table, i, factor, (i - low) / (high == low ? 0.001 : high - low));

    const double mscale = ps_config_real(parameters, "mscale", 0, 0, 100);
    const double all_dim = ps_config_real(parameters, "mscale_all_dim", 0, 0, 100);
    const double gain = mscale > 0 && all_dim > 0
                            ? yarn_magnitude(factor, mscale) / yarn_magnitude(factor, all_dim)
                            : yarn_magnitude(factor, 1);
    table->gain *= read_factor(table, "attention_factor", gain);
    table->score_gain = pow(yarn_magnitude(factor, all_dim), 2);
}

static double yarn_factor(const rope *table)
{
    return read_factor(table, "factor", (double)table->max_positions / original_positions(table));
}

static int32_t stretched_positions(double factor, int32_t original)
{
    return (int32_t)fmin(factor * original, PS_MAX_POSITIONS);
}

static void scale_configs_yarn(rope *table)
{
    const int32_t original = original_positions(table);
    const double factor = yarn_factor(table);
    scale_yarn(table, factor, original);
    /* Model cards tell users to add the scaling and leave max_position_embeddings as it is. */
    if (ps_config_has(&table->parameters, "original_max_position_embeddings"))
        table->max_positions = PS_MAX(table->max_positions, stretched_positions(factor, original));
}

/* By the list at `key`, which has a number for each pair. */
static void divide(rope *table, const char *key)
{
    float divisors[PS_MAX_HEAD_SIZE / 2];
    ps_config_reals(&table->parameters, key, MIN_FACTOR, MAX_DIVISOR, table->n_pairs, divisors);
    for (int32_t i = 0; i < table->n_pairs; i++)
        slow_down(table, i, divisors[i], 1);
}

/* Past the original length every position turns by "long_factor" instead, which would make the
 * cached keys stale. So the plan ends there, unless the user asks for a longer context: then all
 * sequences take the long factors, as in llama.cpp. */
static void scale_longrope(rope *table)
{
    const int32_t original = original_positions(table);
    const double factor = read_factor(table, "factor", (double)table->max_positions / original);
    const bool is_long = table->context > original;
    divide(table, is_long ? "long_factor" : "short_factor");
    const double gain = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(original));
    table->gain = read_factor(table, "attention_factor", gain);
    if (!is_long)
        table->max_positions = PS_MIN(table->max_positions, original);
}

static const char *kind_key(const rope *table)
{
    return ps_config_has(&table->parameters, "rope_type") ? "rope_type" : "type";
}

static const char *kind_of(const rope *table)
{
    const char *kind = ps_config_text(&table->parameters, kind_key(table), "default");
    /* The first releases of Phi-3 have two other names for it. */
    if (strcmp(kind, "su") == 0 ||
        (strcmp(kind, "yarn") == 0 && ps_config_has(&table->parameters, "short_factor")))
        return "longrope";
    /* For text, all sections of a multimodal rope have the same position. */
    return strcmp(kind, "mrope") == 0 || strcmp(kind, "divisors") == 0 ? "default" : kind;
}

static void scale_as_configured(rope *table)
{
    const char *key = kind_key(table), *kind = kind_of(table);
    if (strcmp(kind, "linear") == 0)
        scale_linear(table, read_factor(table, "factor", PS_REQUIRED));
    else if (strcmp(kind, "llama3") == 0)
        scale_llama3(table);
    else if (strcmp(kind, "yarn") == 0)
        scale_configs_yarn(table);
    else if (strcmp(kind, "longrope") == 0)
        scale_longrope(table);
    else if (strcmp(kind, "dynamic") == 0)
        return; /* it changes nothing up to max_position_embeddings, where the plan ends */
    else if (strcmp(kind, "default") != 0)
        ps_config_refuse(&table->parameters, key);
    else if (!ps_config_has(&table->parameters, key) && ps_config_has(&table->parameters, "factor"))
        ps_config_fail(&table->parameters, PS_ERROR_FORMAT, "rope_type", "a factor needs one");
}

/* ---- The user's stretch ---- */

/* The config's scaling, where it is one that a stretch replaces. The others, such as llama3, are
 * frequencies that the model was trained with: as in llama.cpp, a stretch goes on top of them. */
static ps_rope_stretch configs_stretch(const rope *table)
{
    const char *kind = kind_of(table);
    if (strcmp(kind, "linear") == 0)
        return (ps_rope_stretch){PS_ROPE_SCALING_LINEAR,
                                 .scale = read_factor(table, "factor", PS_REQUIRED)};
    if (strcmp(kind, "yarn") == 0)
        return (ps_rope_stretch){PS_ROPE_SCALING_YARN, .scale = yarn_factor(table)};
    return (ps_rope_stretch){.kind = PS_ROPE_SCALING_NONE};
}

/* Fills in what the user left out. */
static ps_rope_stretch complete_stretch(const rope *table, ps_rope_stretch asked,
                                        ps_rope_stretch own)
{
    if (asked.kind == PS_ROPE_SCALING_NONE)
        return (ps_rope_stretch){.kind = PS_ROPE_SCALING_NONE};
    if (asked.kind == PS_ROPE_SCALING_AUTO && asked.scale == 0)
        return own;
    if (asked.kind == PS_ROPE_SCALING_AUTO)
        asked.kind = own.kind == PS_ROPE_SCALING_NONE ? PS_ROPE_SCALING_LINEAR : own.kind;
    if (asked.scale == 0)
        asked.scale = own.scale;
    if (asked.scale > 0)
        return asked;
    if (!asked.is_optional && table->config->error->code == PS_OK)
        ps_error_set(table->config->error, PS_ERROR_ARGUMENT,
                     "--rope-scaling needs a --rope-scale, since %s has no linear or yarn factor",
                     table->config->path);
    return own;
}

static void scale(rope *table, ps_rope_stretch asked)
{
    const ps_rope_stretch own = configs_stretch(table);
    const ps_rope_stretch stretch = complete_stretch(table, asked, own);
    if (stretch.kind == own.kind && asked.scale == 0) {
        scale_as_configured(table);
        return;
    }
    if (stretch.scale > 1)
        table->context = 0; /* the stretch, and not longrope, reaches the longer context */
    if (own.kind == PS_ROPE_SCALING_NONE)
        scale_as_configured(table);
    const int32_t trained =
        own.kind == PS_ROPE_SCALING_NONE ? table->max_positions : original_positions(table);
    if (own.kind != PS_ROPE_SCALING_YARN)
        table->parameters.object = NULL; /* only YaRN's own keys tune YaRN */
    if (stretch.kind == PS_ROPE_SCALING_LINEAR)
        scale_linear(table, stretch.scale);
    if (stretch.kind == PS_ROPE_SCALING_YARN)
        scale_yarn(table, stretch.scale, trained);
    table->max_positions = stretched_positions(fmax(stretch.scale, 1), trained);
}

void ps_family_check_stretched(const ps_builder *builder, const ps_config *config)
{
    const ps_rope_stretch asked = builder->stretch;
    const bool stretches = asked.kind == PS_ROPE_SCALING_LINEAR ||
                           asked.kind == PS_ROPE_SCALING_YARN || asked.scale > 1;
    if (stretches && !asked.is_optional && !builder->has_rope && !ps_builder_failed(builder))
        ps_error_set(config->error, PS_ERROR_ARGUMENT,
                     "%s: this model has no rope for --rope-scaling or --rope-scale to stretch",
                     config->path);
}

/* ---- A family's rope ---- */

/* A key in the rope's own object beats one at the top level, which beats a saved one. */
static const ps_config *holder_of(const rope *table, const char *key)
{
    if (ps_config_has(&table->parameters, key))
        return &table->parameters;
    return !ps_config_has(table->config, key) && ps_config_has(&table->saved, key) ? &table->saved
                                                                                   : table->config;
}

static void refuse_other_layouts(const rope *table)
{
    static const char *const adjacent_pairs[] = {"rope_interleaved", "rope_traditional"};
    static const char *const by_layer_type[] = {"full_attention", "sliding_attention"};
    for (size_t i = 0; i < PS_COUNT(adjacent_pairs); i++)
        if (ps_config_flag(table->config, adjacent_pairs[i], false))
            ps_config_refuse(table->config, adjacent_pairs[i]);
    for (size_t i = 0; i < PS_COUNT(by_layer_type); i++)
        if (ps_config_has(&table->parameters, by_layer_type[i]))
            ps_config_refuse(&table->parameters, by_layer_type[i]);
}

/* `layer_type` is NULL unless the family has a rope for each. */
static rope find_parameters(const ps_builder *builder, const ps_config *config,
                            const char *layer_type)
{
    rope table = {config,
                  ps_config_child(config, "rope_scaling"),
                  ps_config_child(config, "rope_parameters"),
                  "rope_theta",
                  builder->stretch.context,
                  .gain = 1,
                  .score_gain = 1,
                  .max_positions = builder->plan->max_positions};
    if (layer_type && ps_config_has(&table.saved, layer_type))
        table.saved = ps_config_child(&table.saved, layer_type);
    if (!table.parameters.object || json_object_object_length(table.parameters.object) == 0)
        table.parameters = table.saved;
    refuse_other_layouts(&table);
    return table;
}

static void find_frequencies(rope *table, double default_theta)
{
    /* A "rope_scaling" added by hand to a config that has "rope_parameters" keeps its theta. */
    const ps_config *holder = &table->parameters;
    if (!ps_config_has(holder, "rope_theta") && !ps_config_has(table->config, table->theta_key))
        holder = &table->saved;
    table->theta =
        ps_config_has(holder, "rope_theta")
            ? ps_config_real(holder, "rope_theta", PS_REQUIRED, MIN_THETA, MAX_THETA)
            : ps_config_real(table->config, table->theta_key, default_theta, MIN_THETA, MAX_THETA);
    for (int32_t i = 0; i < table->n_pairs; i++) /* in float32, to round as transformers does */
        table->frequencies[i] = 1 / powf((float)table->theta, (float)i / (float)table->n_pairs);
    /* GGUF's way to give frequencies such as llama3's. They go with any scaling. */
    const char *kind = ps_config_text(&table->parameters, kind_key(table), "default");
    if (strcmp(kind, "divisors") == 0 || ps_config_has(&table->parameters, "divisors"))
        divide(table, "divisors");
}

/* Returns their vector, or PS_NONE without pairs. */
static int32_t add_frequencies(ps_builder *builder, rope *table, double default_theta,
                               ps_rope_stretch stretch)
{
    find_frequencies(table, default_theta);
    scale(table, stretch);
    builder->has_rope = table->n_pairs > 0;
    builder->plan->max_positions = table->max_positions;
    return table->n_pairs ? ps_builder_constants(builder, table->frequencies, table->n_pairs)
                          : PS_NONE;
}

static void add_rope(ps_builder *builder, rope table, double default_theta, ps_rope_stretch stretch,
                     ps_attention_op *attention)
{
    const char *key = "partial_rotary_factor";
    const double share = ps_config_real(holder_of(&table, key), key, 1, 0, 1);
    const int32_t n_turned = (int32_t)(attention->head_size * share);
    if (n_turned % 2)
        ps_config_fail(holder_of(&table, key), PS_ERROR_UNSUPPORTED, share < 1 ? key : "head_dim",
                       "rope can't turn an odd number (%d) of a head's values", n_turned);
    table.n_pairs = n_turned / 2;
    attention->rope = add_frequencies(builder, &table, default_theta, stretch);
    attention->rope_gain = (float)table.gain;
}

void ps_family_rope(ps_builder *builder, const ps_config *config, double default_theta,
                    ps_attention_op *attention)
{
    add_rope(builder, find_parameters(builder, config, NULL), default_theta, builder->stretch,
             attention);
}

void ps_family_rope_pair(ps_builder *builder, const ps_config *config, ps_attention_op *full,
                         ps_attention_op *windowed)
{
    const ps_config saved = ps_config_child(config, "rope_parameters");
    rope local = {config, .theta_key = "rope_local_base_freq", .gain = 1,
                  .max_positions = builder->plan->max_positions};
    local.parameters = local.saved = ps_config_child(&saved, "sliding_attention");
    const rope global = find_parameters(builder, config, "full_attention");
    add_rope(builder, local, PS_REQUIRED, (ps_rope_stretch){0}, windowed);
    add_rope(builder, global, PS_REQUIRED, builder->stretch, full);
}

void ps_family_latent_rope(ps_builder *builder, const ps_config *config, ps_latent_op *latent)
{
    rope table = find_parameters(builder, config, NULL);
    const char *key = "partial_rotary_factor";
    if (ps_config_real(holder_of(&table, key), key, 1, 0, 1) < 1)
        ps_config_refuse(holder_of(&table, key), key);
    if (latent->rope_size % 2)
        ps_config_fail(config, PS_ERROR_FORMAT, "qk_rope_head_dim", "must be even");
    table.n_pairs = latent->rope_size / 2;
    latent->rope.frequencies = add_frequencies(builder, &table, 10000, builder->stretch);
    latent->rope.gain = (float)table.gain;
    latent->rope.adjacent = ps_config_flag(config, "rope_interleave", true);
    latent->scale *= (float)table.score_gain;
}
