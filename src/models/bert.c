/* BERT and RoBERTa: encoders with learned positions and a layer norm after each block. Their plan
 * ends with a pool op; pooling.c reads what follows it. */
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "models/family.h"

enum { N_SEGMENTS = 2 };

typedef struct {
    int32_t width, residual;
    float epsilon;
    ps_attention_op attention;
    ps_mlp mlp;
    const char *norm_weight, *norm_bias; /* the last part of their names */
} encoder;

static void add_norm(ps_builder *builder, const encoder *model, const char *module)
{
    const ps_name weight = ps_family_name("%s.LayerNorm.%s", module, model->norm_weight);
    const ps_name bias = ps_family_name("%s.LayerNorm.%s", module, model->norm_bias);
    ps_norm norm = {PS_NORM_LAYER, model->epsilon, .n_groups = 1};
    norm.weight = ps_builder_vector(builder, weight.text, model->width, (ps_random_range){1, 0.4f});
    norm.bias = ps_builder_vector(builder, bias.text, model->width, (ps_random_range){0, 0.4f});
    ps_builder_norm_op(builder, (ps_norm_op){.norm = norm}, model->residual, model->residual);
}

/* The rows that are added to a first text's tokens and to a second's. A model with only one row
 * adds it to both. */
static int32_t read_segments(ps_builder *builder, const ps_config *config, int32_t width)
{
    const int32_t n_types = ps_config_integer(config, "type_vocab_size", 2, 1, PS_MAX_VOCAB);
    const ps_weight_part part =
        ps_builder_part(builder, "embeddings.token_type_embeddings",
                        (ps_stored_shape){.rows = n_types, .columns = width});
    const ps_weight table = ps_builder_stack(&part, 1, width);
    const int32_t index =
        ps_builder_vector(builder, NULL, N_SEGMENTS * width, (ps_random_range){0});
    const ps_checkpoint *checkpoint = builder->source.checkpoint;
    if (checkpoint && !ps_checkpoint_has_values(checkpoint))
        return index;
    for (int32_t i = 0; i < N_SEGMENTS && !ps_builder_failed(builder); i++) {
        float *row = builder->plan->vectors[index].values + (size_t)i * width;
        ps_weight_read_floats(&table, PS_MIN(i, n_types - 1), 1, row, config->error);
    }
    return index;
}

/* Position 0 has the row `first_position` of its table. Returns the tokens' table. */
static int32_t add_embedding(ps_builder *builder, const ps_config *config, const encoder *model,
                             int32_t first_position)
{
    const int32_t vocab_size = ps_config_integer(config, "vocab_size", 30522, 1, PS_MAX_VOCAB);
    const int32_t n_rows =
        ps_config_integer(config, "max_position_embeddings", 512, first_position + 1, PS_MAX_VOCAB);
    builder->plan->max_positions = n_rows - first_position;

    ps_embed_op embed = {.gain = 1};
    embed.table =
        ps_builder_matrix(builder, "embeddings.word_embeddings", vocab_size, model->width);
    ps_weight_part positions =
        ps_builder_part(builder, "embeddings.position_embeddings",
                        (ps_stored_shape){.rows = n_rows, .columns = model->width});
    positions = ps_weight_part_rows(positions, first_position, n_rows - first_position);
    embed.position_table =
        ps_builder_weight(builder, ps_builder_stack(&positions, 1, model->width));
    embed.segments = read_segments(builder, config, model->width);
    ps_builder_embed(builder, embed, model->residual);
    add_norm(builder, model, "embeddings");
    return embed.table;
}

static void add_layer(ps_builder *builder, const encoder *model)
{
    const int32_t width = model->width;
    const ps_product qkv = {
        .role = "qkv",
        .input = model->residual,
        .output = ps_builder_buffer(builder, "qkv", 3 * width),
        .modules = {{"attention.self.query", width},
                    {"attention.self.key", width},
                    {"attention.self.value", width}},
        .has_bias = true,
    };
    const ps_product out = {
        .role = "attention_out",
        .input = ps_builder_buffer(builder, "attended", width),
        .output = model->residual,
        .modules = {{"attention.output.dense", width}},
        .has_bias = true,
        .accumulate = true,
    };
    ps_builder_product(builder, qkv);
    ps_builder_attention(builder, model->attention, qkv.output, out.input);
    ps_builder_product(builder, out);
    add_norm(builder, model, "attention.output");

    const ps_block block = {.residual = model->residual, .width = width, .gain = 1};
    ps_family_mlp(builder, &block, &model->mlp);
    add_norm(builder, model, "output");
}

static encoder read_encoder(ps_builder *builder, const ps_config *config)
{
    encoder model = {
        .mlp = {.modules = {.up = "intermediate.dense", .down = "output.dense"}, .has_bias = true}};
    model.width = ps_config_integer(config, "hidden_size", 768, 1, PS_MAX_WIDTH);
    model.residual = ps_builder_buffer(builder, "residual", model.width);
    model.epsilon = (float)ps_config_real(config, "layer_norm_eps", 1e-12, 0, 1);
    model.mlp.width = ps_config_integer(config, "intermediate_size", 3072, 1, PS_MAX_WIDTH);
    model.mlp.activation = ps_family_activation(config, "hidden_act", "gelu");

    const int32_t n_heads = ps_config_integer(config, "num_attention_heads", 12, 1, PS_MAX_HEADS);
    const int32_t head_size = ps_family_head_size(config, "hidden_size", model.width, n_heads);
    model.attention = (ps_attention_op){
        n_heads,         n_heads,        head_size,        .scale = (float)(1 / sqrt(head_size)),
        .rope = PS_NONE, .rope_gain = 1, .sinks = PS_NONE, .bidirectional = true};

    if (strcmp(ps_config_text(config, "position_embedding_type", "absolute"), "absolute") != 0)
        ps_config_refuse(config, "position_embedding_type");
    if (ps_config_flag(config, "is_decoder", false))
        ps_config_refuse(config, "is_decoder");
    return model;
}

/* A checkpoint that was saved with a head has its encoder's names after `prefix`. */
static void build(ps_builder *builder, const ps_config *config, const char *prefix,
                  int32_t first_position)
{
    encoder model = read_encoder(builder, config);
    const int32_t n_layers = ps_config_integer(config, "num_hidden_layers", 12, 1, PS_MAX_LAYERS);
    if (!ps_builder_has(builder,
                        ps_family_name("%sembeddings.word_embeddings.weight", prefix).text))
        prefix = "";
    /* The first releases kept TensorFlow's names. */
    const bool is_old =
        ps_builder_has(builder, ps_family_name("%sembeddings.LayerNorm.gamma", prefix).text);
    model.norm_weight = is_old ? "gamma" : "weight";
    model.norm_bias = is_old ? "beta" : "bias";
    ps_builder_pass_over(builder, ps_family_name("%sembeddings.position_ids", prefix).text);

    ps_builder_scope(builder, PS_NONE, "%s", prefix);
    const int32_t table = add_embedding(builder, config, &model, first_position);
    for (int32_t layer = 0; layer < n_layers; layer++) {
        ps_builder_scope(builder, layer, "%sencoder.layer.%d.", prefix, layer);
        add_layer(builder, &model);
    }
    ps_builder_pool(builder, model.residual, (ps_norm){.kind = PS_NORM_NONE}, table);
}

void ps_bert_build(ps_builder *builder, const ps_config *config)
{
    build(builder, config, "bert.", 0);
}

/* Its positions are counted from after the padding's id. */
void ps_roberta_build(ps_builder *builder, const ps_config *config)
{
    build(builder, config, "roberta.", 1 + ps_config_integer(config, "pad_token_id", 1, 0, 1024));
}
