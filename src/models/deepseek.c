/* DeepSeek-V3 and its descendants: latent attention, a few dense layers and then experts, and
 * perhaps an MTP layer. V3.2 adds an indexer to each layer, and GLM-5 lets layers share one. */
#include <string.h>

#include "base/memory.h"
#include "models/family.h"

/* What tells the families apart. The numbers are defaults. */
typedef struct {
    bool is_sparse, shares_indexers, indexer_pairs_adjacent;
    int32_t positions;
    double epsilon;
    ps_sigmoid_defaults routing;
} variant;

typedef struct {
    int32_t width, n_layers, vocab_size;
    float epsilon;
    ps_latent latent;
    ps_mlp mlp;
    ps_mixture mixture;
} decoder;

/* ---- The config ---- */

static void require_text(const ps_config *config, const char *key, const char *only)
{
    if (strcmp(ps_config_text(config, key, only), only) != 0)
        ps_config_refuse(config, key);
}

static ps_mixture read_mixture(const ps_config *config, const variant *family,
                               ps_activation activation)
{
    ps_mixture mixture = {
        .router = "mlp.gate",
        .score_bias = "mlp.gate.e_score_correction_bias",
        .each = "mlp.experts",
        .published = {"gate_proj", "up_proj", "down_proj"},
        .mlx = {"mlp.switch_mlp.gate_proj", "mlp.switch_mlp.up_proj", "mlp.switch_mlp.down_proj"},
        .mlx_router = PS_MLX_FLOATS,
        .activation = activation,
        .shared = {.modules = {"mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj",
                               "mlp.shared_experts.down_proj"},
                   .activation = activation},
    };
    require_text(config, "scoring_func", "sigmoid");
    require_text(config, "topk_method", "noaux_tc");
    if (ps_config_integer(config, "moe_layer_freq", 1, 1, INT32_MAX) != 1)
        ps_config_refuse(config, "moe_layer_freq");
    mixture.rule = ps_family_sigmoid_rule(config, family->routing);
    mixture.width =
        ps_config_integer(config, "moe_intermediate_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    mixture.shared.width = mixture.width * ps_config_integer(config, "n_shared_experts", 1, 0,
                                                             PS_MAX_WIDTH / mixture.width);
    return mixture;
}

/* Whether a list with one of two words for each layer has `yes` for this one. */
static bool is_listed_as(const ps_config *config, const char *key, int32_t n_layers, int32_t layer,
                         const char *yes, const char *no)
{
    json_object *list = ps_json_get(config->object, key);
    const char *word = ps_json_length(list) == (size_t)n_layers ? ps_family_word(list, layer) : "";
    if (strcmp(word, yes) != 0 && strcmp(word, no) != 0)
        ps_config_fail(config, PS_ERROR_FORMAT, key, "must list %s or %s for each of %d layers",
                       yes, no, n_layers);
    return strcmp(word, no) != 0;
}

static bool has_experts(const ps_config *config, int32_t n_layers, int32_t layer)
{
    if (ps_config_has(config, "mlp_layer_types"))
        return is_listed_as(config, "mlp_layer_types", n_layers, layer, "sparse", "dense");
    return layer >= ps_config_integer(config, "first_k_dense_replace", 3, 0, INT32_MAX);
}

static bool is_lettered_full(const ps_config *config, const char *key, int32_t n_layers,
                             int32_t layer)
{
    const char *letters = ps_config_text(config, key, NULL);
    if (strlen(letters) == (size_t)n_layers && strspn(letters, "FS") == (size_t)n_layers)
        return letters[layer] == 'F';
    ps_config_fail(config, PS_ERROR_FORMAT, key, "must have F or S for each of %d layers",
                   n_layers);
    return true;
}

static bool has_own_indexer(const ps_config *config, int32_t n_layers, int32_t layer)
{
    const char *key =
        ps_config_has(config, "indexer_types") ? "indexer_types" : "index_topk_pattern";
    json_object *given = ps_json_get(config->object, key);
    bool is_full;
    if (json_object_is_type(given, json_type_string)) {
        is_full = is_lettered_full(config, key, n_layers, layer);
    } else if (given) {
        is_full = is_listed_as(config, key, n_layers, layer, "full", "shared");
    } else {
        key = "index_skip_topk_offset";
        const int32_t offset = ps_config_integer(config, key, 2, 0, INT32_MAX);
        const int32_t period = ps_config_integer(config, "index_topk_freq", 1, 1, INT32_MAX);
        is_full = PS_MAX(layer - offset + 1, 0) % period == 0;
    }
    if (layer == 0 && !is_full)
        ps_config_fail(config, PS_ERROR_FORMAT, key, "the first layer has no indexer to share");
    return is_full;
}

/* ---- The ops ---- */

static ps_block block(ps_builder *builder, const decoder *model, const char *norm)
{
    return ps_family_block(builder, norm, model->width, model->epsilon, 1);
}

static void add_layer(ps_builder *builder, const decoder *model, bool chooses, bool is_mixture)
{
    const ps_block first = block(builder, model, "input_layernorm");
    ps_family_latent(builder, &first, &model->latent, chooses);
    const ps_block second = block(builder, model, "post_attention_layernorm");
    if (is_mixture)
        ps_family_mixture(builder, &second, &model->mixture);
    else
        ps_family_mlp(builder, &second, &model->mlp);
}

static void enter_layer(ps_builder *builder, int32_t layer)
{
    ps_builder_scope(builder, layer, "model.layers.%d.", layer);
}

/* mlx-lm drops the layer and leaves the config's key, so the tensors decide. */
static bool has_mtp_layer(ps_builder *builder, const ps_config *config, const decoder *model)
{
    const int32_t count = ps_config_integer(config, "num_nextn_predict_layers", 0, 0, INT32_MAX);
    enter_layer(builder, model->n_layers);
    if (!builder->source.checkpoint)
        return count > 0;
    return ps_builder_has_module(builder, "eh_proj") || ps_builder_has_module(builder, "enorm");
}

static void add_mtp_layer(ps_builder *builder, const ps_config *config, const decoder *model,
                          int32_t table)
{
    static const char *const copies[] = {"embed_tokens", "shared_head.head"}; /* of the target's */
    const int32_t width = model->width;
    const bool is_sparse = model->latent.attention.top_k > 0;
    enter_layer(builder, model->n_layers);
    for (size_t i = 0; i < PS_COUNT(copies); i++)
        if (ps_builder_has_module(builder, copies[i]))
            ps_builder_part(builder, copies[i],
                            (ps_stored_shape){.rows = model->vocab_size, .columns = width});

    const ps_block last = block(builder, model, "shared_head.norm");
    ps_product join = {
        .role = "mtp_join", .output = last.residual, .modules = {{"eh_proj", width}}};
    join.input = ps_builder_buffer(builder, "joined", 2 * width);
    join.norm = ps_builder_norm_pair(builder, "enorm", "hnorm", width, model->epsilon);
    ps_builder_embed(builder, (ps_embed_op){table, PS_NONE, 1, .segments = PS_NONE}, join.input);
    ps_builder_recall(builder, (ps_recall_op){width, width}, join.input);
    ps_builder_product(builder, join);
    add_layer(builder, model, is_sparse, true);
    ps_builder_keep(builder, last.norm, last.residual);
    const bool reuses = ps_config_flag(config, "index_share_for_mtp_iteration", false);
    ps_builder_mtp_head(builder, last.residual, last.norm, is_sparse && reuses);
}

static void build(ps_builder *builder, const ps_config *config, variant family)
{
    decoder model = {.mlp = {.modules = {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}}};
    model.vocab_size = ps_config_integer(config, "vocab_size", PS_REQUIRED, 1, PS_MAX_VOCAB);
    model.width = ps_config_integer(config, "hidden_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    model.n_layers = ps_config_integer(config, "num_hidden_layers", PS_REQUIRED, 1, PS_MAX_LAYERS);
    model.epsilon = (float)ps_config_real(config, "rms_norm_eps", family.epsilon, 0, 1);
    model.mlp.width = ps_config_integer(config, "intermediate_size", PS_REQUIRED, 1, PS_MAX_WIDTH);
    model.mlp.activation = ps_family_activation(config, "hidden_act", "silu");
    model.mixture = read_mixture(config, &family, model.mlp.activation);
    builder->plan->max_positions =
        ps_config_integer(config, "max_position_embeddings", family.positions, 1, PS_MAX_POSITIONS);
    model.latent = ps_family_read_latent(builder, config);
    if (family.is_sparse)
        ps_family_read_indexer(config, family.indexer_pairs_adjacent, &model.latent);
    const bool has_mtp = has_mtp_layer(builder, config, &model);

    ps_builder_scope(builder, PS_NONE, "model.");
    const int32_t table = ps_builder_matrix(builder, "embed_tokens", model.vocab_size, model.width);
    const ps_block last = block(builder, &model, "norm");
    ps_builder_embed(builder, (ps_embed_op){table, PS_NONE, 1, .segments = PS_NONE}, last.residual);
    for (int32_t layer = 0; layer < model.n_layers; layer++) {
        const bool chooses = family.shares_indexers ? has_own_indexer(config, model.n_layers, layer)
                                                    : family.is_sparse;
        enter_layer(builder, layer);
        add_layer(builder, &model, chooses, has_experts(config, model.n_layers, layer));
    }
    ps_builder_scope(builder, PS_NONE, "model.");
    if (has_mtp)
        ps_builder_keep(builder, last.norm, last.residual);
    ps_builder_head(builder, last.residual, last.norm, table,
                    ps_config_flag(config, "tie_word_embeddings", false), 1);
    if (has_mtp)
        add_mtp_layer(builder, config, &model, table);
}

void ps_deepseek_v3_build(ps_builder *builder, const ps_config *config)
{
    build(builder, config, (variant){.positions = 4096, .epsilon = 1e-6, .routing = {2.5, 8, 4}});
}

void ps_deepseek_v32_build(ps_builder *builder, const ps_config *config)
{
    const variant family = {
        .is_sparse = true, .positions = 163840, .epsilon = 1e-6, .routing = {2.5, 8, 4}};
    build(builder, config, family);
}

void ps_glm_moe_dsa_build(ps_builder *builder, const ps_config *config)
{
    const variant family = {.is_sparse = true,
                            .shares_indexers = true,
                            .indexer_pairs_adjacent = true,
                            .positions = 202752,
                            .epsilon = 1e-5,
                            .routing = {2.5, 1, 1}};
    build(builder, config, family);
}
