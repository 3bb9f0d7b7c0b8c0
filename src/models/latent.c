/* Latent attention and its indexer: their sizes from the config, and a layer's ops. */
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "models/family.h"

static const float INDEX_KEY_EPSILON = 1e-6f; /* no config has it */

static int32_t read_size(const ps_config *config, const char *key, int32_t most)
{
    return ps_config_integer(config, key, PS_REQUIRED, 1, most);
}

ps_latent ps_family_read_latent(ps_builder *builder, const ps_config *config)
{
    ps_latent latent = {.has_bias = ps_config_flag(config, "attention_bias", false)};
    ps_latent_op *op = &latent.attention;
    op->n_heads = read_size(config, "num_attention_heads", PS_MAX_HEADS);
    op->latent_size = read_size(config, "kv_lora_rank", PS_MAX_LATENT_SIZE);
    op->rope_size = read_size(config, "qk_rope_head_dim", PS_MAX_LATENT_ROPE_SIZE);
    op->key_size = read_size(config, "qk_nope_head_dim", PS_MAX_HEAD_SIZE);
    op->value_size = read_size(config, "v_head_dim", PS_MAX_HEAD_SIZE);
    if (ps_config_integer(config, "num_key_value_heads", op->n_heads, 1, INT32_MAX) != op->n_heads)
        ps_config_fail(config, PS_ERROR_FORMAT, "num_key_value_heads", "must equal the %d heads",
                       op->n_heads);
    op->scale = (float)(1 / sqrt(op->key_size + op->rope_size));
    ps_family_latent_rope(builder, config, op);
    const char *key = "q_lora_rank"; /* it must be there, but may be null */
    if (ps_config_has(config, key) || !json_object_object_get_ex(config->object, key, NULL))
        latent.query_rank = read_size(config, key, PS_MAX_WIDTH);
    return latent;
}

void ps_family_read_indexer(const ps_config *config, bool adjacent, ps_latent *latent)
{
    ps_indexer_op *op = &latent->indexer;
    if (!latent->query_rank)
        ps_config_fail(config, PS_ERROR_FORMAT, "q_lora_rank", "the indexer needs a query latent");
    op->n_heads = read_size(config, "index_n_heads", PS_MAX_INDEX_HEADS);
    op->head_size = ps_config_integer(config, "index_head_dim", PS_REQUIRED,
                                      latent->attention.rope_size, PS_MAX_INDEX_HEAD_SIZE);
    op->top_k = latent->attention.top_k = read_size(config, "index_topk", PS_MAX_INDEX_TOP_K);
    op->rope = latent->attention.rope;
    op->rope.adjacent = ps_config_flag(config, "indexer_rope_interleave", adjacent);
    op->gain = (float)(1 / sqrt(op->n_heads * op->head_size));
    const ps_config quantization = ps_config_child(config, "quantization_config");
    op->rounds_scales = strcmp(ps_config_text(&quantization, "scale_fmt", ""), "ue8m0") == 0;
}

/* ---- Each head's key and value weights ---- */

/* Where the heads' matrices lie in a module: head h's start at row first_row + h * pitch. */
typedef struct {
    ps_weight_part part;
    int32_t first_row, pitch;
    bool turned; /* each is stored [columns, rows] */
} head_source;

/* Returns the index of the first. mlx-lm stacks them under `mlx_name`. */
static int32_t add_heads(ps_builder *builder, const char *mlx_name, head_source source,
                         ps_stored_shape heads)
{
    const int32_t first = builder->plan->n_weights;
    for (int32_t head = 0; head < heads.n_stacked; head++) {
        ps_weight_part part =
            ps_weight_part_rows(source.part, source.first_row + head * source.pitch,
                                source.turned ? heads.columns : heads.rows);
        part = source.turned ? ps_weight_part_turned(part, heads.rows) : part;
        ps_builder_weight(builder, ps_builder_stack(&part, 1, heads.columns));
    }
    const ps_mlx_module module = {
        .weight = first, .n_stacked = heads.n_stacked, .n_rows = heads.rows};
    ps_builder_mlx_module(builder, mlx_name, module);
    return first;
}

/* Published files have one matrix, with each head's key rows and then its value rows. Recent MLX
 * files have two stacks that are already as the op needs them, and so do random weights. */
static void add_head_weights(ps_builder *builder, ps_latent_op *op)
{
    const char *key_name = "self_attn.embed_q", *value_name = "self_attn.unembed_out";
    const ps_stored_shape key_shape = {op->latent_size, op->key_size, .n_stacked = op->n_heads};
    const ps_stored_shape value_shape = {op->value_size, op->latent_size, .n_stacked = op->n_heads};
    head_source keys, values;
    if (!builder->source.checkpoint || ps_builder_has_module(builder, key_name)) {
        keys =
            (head_source){ps_builder_part(builder, key_name, key_shape), .pitch = key_shape.rows};
        values = (head_source){ps_builder_part(builder, value_name, value_shape),
                               .pitch = value_shape.rows};
    } else {
        const int32_t pitch = op->key_size + op->value_size;
        const ps_stored_shape shape = {.rows = op->n_heads * pitch, .columns = op->latent_size};
        const ps_weight_part both = ps_builder_part(builder, "self_attn.kv_b_proj", shape);
        keys = (head_source){both, 0, pitch, true};
        values = (head_source){both, op->key_size, pitch, false};
    }
    op->keys = add_heads(builder, key_name, keys, key_shape);
    op->values = add_heads(builder, value_name, values, value_shape);
}

/* ---- A layer ---- */

/* Returns the buffer [latent | rope part | index key | index heads' weights]. */
static int32_t add_latents(ps_builder *builder, const ps_block *block, const ps_latent *latent,
                           bool chooses)
{
    const ps_indexer_op *indexer = &latent->indexer;
    const int32_t width = latent->attention.latent_size + latent->attention.rope_size;
    ps_product product = {
        .role = "kv_latent",
        .input = block->residual,
        .output =
            ps_builder_buffer(builder, "latents", width + indexer->head_size + indexer->n_heads),
        .norm = block->norm,
        .modules = {{"self_attn.kv_a_proj_with_mqa", width}},
        .has_bias = latent->has_bias,
        .first_bias_only = true,
        .precise = true,
    };
    if (chooses) {
        product.modules[1] = (ps_module){"self_attn.indexer.wk", .rows = indexer->head_size};
        product.modules[2] =
            (ps_module){"self_attn.indexer.weights_proj", .rows = indexer->n_heads};
    }
    ps_builder_product(builder, product);
    return product.output;
}

/* Adds the product that gives the query latent, if there is one. Returns the product after it,
 * which gives [queries | index queries]. */
static ps_product begin_queries(ps_builder *builder, const ps_block *block, const ps_latent *latent,
                                bool chooses)
{
    const ps_latent_op *op = &latent->attention;
    const int32_t width = op->n_heads * (op->key_size + op->rope_size), rank = latent->query_rank;
    const int32_t index_width = latent->indexer.n_heads * latent->indexer.head_size;
    ps_product queries = {"queries", block->residual,
                          ps_builder_buffer(builder, "queries", width + index_width), block->norm,
                          .modules = {{"self_attn.q_proj", width}}};
    if (!rank)
        return queries;
    queries.input = ps_builder_buffer(builder, "query_latent", rank);
    ps_builder_product(builder, (ps_product){"q_latent", block->residual, queries.input,
                                             block->norm, .modules = {{"self_attn.q_a_proj", rank}},
                                             .has_bias = latent->has_bias});
    queries.norm =
        ps_builder_norm(builder, PS_NORM_RMS, "self_attn.q_a_layernorm", rank, block->norm.epsilon);
    queries.modules[0].name = "self_attn.q_b_proj";
    if (chooses)
        queries.modules[1] = (ps_module){"self_attn.indexer.wq_b", .rows = index_width};
    return queries;
}

void ps_family_latent(ps_builder *builder, const ps_block *block, const ps_latent *latent,
                      bool chooses)
{
    ps_latent_op op = latent->attention;
    const ps_product queries = begin_queries(builder, block, latent, chooses);
    op.latents = add_latents(builder, block, latent, chooses);
    ps_builder_product(builder, queries);
    if (chooses) {
        ps_indexer_op indexer = latent->indexer;
        indexer.query_column = queries.modules[0].rows;
        indexer.keys = op.latents;
        indexer.key_column = op.latent_size + op.rope_size;
        indexer.key_norm = ps_builder_norm(builder, PS_NORM_LAYER, "self_attn.indexer.k_norm",
                                           indexer.head_size, INDEX_KEY_EPSILON);
        ps_builder_indexer(builder, indexer, queries.output);
    }
    op.latent_norm = ps_builder_norm(builder, PS_NORM_RMS, "self_attn.kv_a_layernorm",
                                     op.latent_size, block->norm.epsilon);
    add_head_weights(builder, &op);
    const ps_product out = {
        .role = "attention_out",
        .input = ps_builder_buffer(builder, "attended", op.n_heads * op.value_size),
        .output = block->residual,
        .modules = {{"self_attn.o_proj", block->width}},
        .has_bias = latent->has_bias,
        .accumulate = true,
        .gain = block->gain,
    };
    ps_builder_latent(builder, op, queries.output, out.input);
    ps_builder_product(builder, out);
}
