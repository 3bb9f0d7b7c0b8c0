/* From a GGUF file's metadata to a config. */
#include <string.h>

#include "base/json_edit.h"
#include "models/gguf/architecture.h"

/* What a list has for all layers that don't have 0, or NULL if all do. A list of different values,
 * and anything but a list, stands for itself. */
static json_object *for_all_layers(json_object *value)
{
    json_object *common = NULL;
    for (size_t i = 0; i < ps_json_length(value); i++) {
        json_object *item = json_object_array_get_idx(value, i);
        if (json_object_get_int64(item) == 0)
            continue;
        if (common && !json_object_equal(common, item))
            return value;
        common = item;
    }
    return ps_json_length(value) ? common : value;
}

/* Takes over `value`. It or `object` is NULL without memory. */
static void add_member(const ps_translation *model, json_object *object, const char *key,
                       json_object *value)
{
    if (!ps_json_add(object, key, value) && model->metadata.error->code == PS_OK)
        (void)PS_FAIL_MEMORY(model->metadata.error);
}

void ps_translate_name(ps_translation *model, const char *own, const char *published)
{
    add_member(model, model->own_names, published, json_object_new_string(own));
}

static void name_key(ps_translation *model, const char *own, const char *published)
{
    ps_translate_name(model, ps_family_name("%s.%s", model->metadata.name, own).text, published);
}

void ps_translate_set(ps_translation *model, const char *own, const char *published,
                      json_object *value)
{
    if (own)
        name_key(model, own, published);
    add_member(model, model->config, published, value);
}

/* Of a table's fallback. NULL without memory. */
static json_object *parsed(const char *text)
{
    json_object *value;
    ps_json_parse(text, strlen(text), &value, &(ps_error){0});
    return value;
}

void ps_translate_keys(ps_translation *model, const ps_key_rename *keys)
{
    for (const ps_key_rename *key = keys; key->own; key++) {
        json_object *value = for_all_layers(ps_json_get(model->metadata.object, key->own));
        if (value || key->fallback)
            ps_translate_set(model, key->own, key->published,
                             value ? json_object_get(value) : parsed(key->fallback));
        else if (!ps_json_get(model->config, key->published))
            name_key(model, key->own, key->published);
    }
}

void ps_translate_integer(ps_translation *model, const char *own, const char *published,
                          int32_t value)
{
    ps_translate_set(model, own, published, json_object_new_int(value));
}

void ps_translate_real(ps_translation *model, const char *published, double value)
{
    ps_translate_set(model, NULL, published, ps_json_new_real(value));
}

void ps_translate_text(ps_translation *model, const char *published, const char *text)
{
    ps_translate_set(model, NULL, published, json_object_new_string(text));
}

void ps_translate_flag(ps_translation *model, const char *published, bool value)
{
    ps_translate_set(model, NULL, published, json_object_new_boolean(value));
}

void ps_translate_presence(ps_translation *model, const char *published, const char *ending)
{
    ps_translate_flag(model, published, ps_translate_has_any(model, ending));
}

json_object *ps_translate_append(json_object *list, json_object *item)
{
    if (ps_json_add(list, NULL, item))
        return list;
    json_object_put(list);
    return NULL;
}

int32_t ps_translate_size(const ps_translation *model, const char *own, int32_t most)
{
    json_object *value = for_all_layers(ps_json_get(model->metadata.object, own));
    const int64_t size = json_object_get_int64(value);
    if (json_object_is_type(value, json_type_int) && size >= 1 && size <= most)
        return (int32_t)size;
    return ps_config_integer(&model->metadata, own, PS_REQUIRED, 1, most); /* for its message */
}

void ps_translate_layers(ps_translation *model, const char *published,
                         bool (*test)(const ps_translation *model, int32_t layer), const char *yes,
                         const char *no)
{
    json_object *list = json_object_new_array();
    for (int32_t layer = 0; layer < model->n_layers; layer++)
        list = ps_translate_append(list, json_object_new_string(test(model, layer) ? yes : no));
    ps_translate_set(model, NULL, published, list);
}

bool ps_translate_layer_flag(const ps_translation *model, const char *own, int32_t layer,
                             bool fallback)
{
    json_object *list = ps_json_get(model->metadata.object, own);
    if (!json_object_is_type(list, json_type_array))
        return fallback;
    if (ps_json_length(list) < (size_t)model->n_layers) {
        ps_config_fail(&model->metadata, PS_ERROR_FORMAT, own, "must list %d layers",
                       model->n_layers);
        return fallback;
    }
    return json_object_get_boolean(json_object_array_get_idx(list, layer));
}

void ps_translate_sigmoid_routing(ps_translation *model)
{
    static const ps_key_rename keys[] = {
        {"expert_count", "n_routed_experts", NULL},
        {"expert_shared_count", "n_shared_experts", "0"},
        {"expert_weights_norm", "norm_topk_prob", "false"},
        {"expert_weights_scale", "routed_scaling_factor", "1"},
        {"expert_group_count", "n_group", "1"},
        {"expert_group_used_count", "topk_group", "1"},
        {0},
    };
    enum { SOFTMAX = 1, SIGMOID };
    const char *key = "expert_gating_func";
    const int32_t implied = ps_translate_has_any(model, ".exp_probs_b.bias") ? SIGMOID : SOFTMAX;
    if (ps_config_integer(&model->metadata, key, implied, 0, INT32_MAX) != SIGMOID)
        ps_config_fail(&model->metadata, PS_ERROR_UNSUPPORTED, key,
                       "only sigmoid scores (2) are implemented here, not DeepSeek-V2's softmax");
    ps_translate_keys(model, keys);
}

/* ---- What all architectures have ---- */

static const ps_key_rename COMMON_KEYS[] = {
    {"context_length", "max_position_embeddings", NULL},
    {"embedding_length", "hidden_size", NULL},
    {"feed_forward_length", "intermediate_size", NULL},
    {"attention.head_count", "num_attention_heads", NULL},
    {"attention.head_count_kv", "num_key_value_heads", NULL},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", NULL},
    {"expert_used_count", "num_experts_per_tok", NULL},
    {"expert_feed_forward_length", "moe_intermediate_size", NULL},
    {0},
};

/* Each changes the arithmetic without a tensor to show it, unless it is 0. */
static const char *const UNIMPLEMENTED_KEYS[] = {
    "attention.clamp_kqv",    "attention.max_alibi_bias", "attention.temperature_scale",
    "attn_logit_softcapping", "moe_latent_size",
};

static void refuse_unimplemented(const ps_translation *model)
{
    const ps_config *metadata = &model->metadata;
    for (size_t i = 0; i < PS_COUNT(UNIMPLEMENTED_KEYS); i++)
        if (json_object_get_boolean(ps_json_get(metadata->object, UNIMPLEMENTED_KEYS[i])))
            ps_config_refuse(metadata, UNIMPLEMENTED_KEYS[i]);
    if (!model->architecture->is_encoder && !ps_config_flag(metadata, "attention.causal", true))
        ps_config_refuse(metadata, "attention.causal");
    for (int32_t layer = 0; layer < model->n_layers; layer++)
        if (!ps_translate_layer_flag(model, "attention.rope_pattern", layer, true))
            ps_config_refuse(metadata, "attention.rope_pattern");
}

/* The families' defaults are those of a config.json, which a GGUF file doesn't rely on. */
static void require_limits(const ps_config *metadata)
{
    const char *epsilon = "attention.layer_norm_epsilon";
    if (!ps_config_has(metadata, epsilon))
        epsilon = "attention.layer_norm_rms_epsilon";
    ps_config_real(metadata, epsilon, PS_REQUIRED, 0, 1);
    ps_config_integer(metadata, "context_length", PS_REQUIRED, 1, PS_MAX_POSITIONS);
}

static void set_vocabulary(ps_translation *model)
{
    const ps_tensor *table = ps_translate_find(model, "token_embd.weight");
    ps_error *error = model->metadata.error;
    if (!table && error->code == PS_OK)
        ps_error_set(error, PS_ERROR_FORMAT, "%s: tensor token_embd.weight is missing",
                     model->metadata.path);
    if (!table)
        return;
    ps_translate_set(model, NULL, "vocab_size", json_object_new_int64(table->shape[0]));
    ps_translate_name(model, "the number of token_embd.weight's rows", "vocab_size");
    ps_translate_flag(model, "tie_word_embeddings", !ps_translate_find(model, "output.weight"));
}

static void set_pooling(ps_translation *model)
{
    static const char *const kinds[] = {NULL, "mean", "cls", "last", "rank"};
    const char *key = "pooling_type";
    const char *kind = kinds[ps_config_integer(&model->metadata, key, 0, 0, PS_COUNT(kinds) - 1)];
    if (kind)
        ps_translate_set(model, key, "pooling", json_object_new_string(kind));

    key = "tokenizer.chat_template.rerank";
    ps_error unused;
    json_object *prompt = ps_json_get(ps_gguf_config(model->gguf, &unused).object, key);
    if (prompt)
        ps_translate_set(model, NULL, "rerank_template", json_object_get(prompt));
    ps_translate_name(model, key, "rerank_template");
}

void ps_translate_common(ps_translation *model)
{
    const ps_config *metadata = &model->metadata;
    const int32_t n_blocks = ps_translate_size(model, "block_count", PS_MAX_LAYERS);
    model->n_layers =
        n_blocks - ps_config_integer(metadata, "nextn_predict_layers", 0, 0, n_blocks - 1);
    model->width = ps_translate_size(model, "embedding_length", PS_MAX_WIDTH);
    const int32_t n_heads = ps_translate_size(model, "attention.head_count", PS_MAX_HEADS);
    model->head_size = ps_config_integer(metadata, "attention.key_length",
                                         PS_MAX(model->width / n_heads, 1), 1, PS_MAX_WIDTH);
    require_limits(metadata);
    refuse_unimplemented(model);

    ps_translate_text(model, "model_type", model->architecture->model_type);
    ps_translate_flag(model, "from_gguf", true);
    ps_translate_keys(model, COMMON_KEYS);
    ps_translate_integer(model, "block_count", "num_hidden_layers", model->n_layers);
    ps_translate_integer(model, "attention.key_length", "head_dim", model->head_size);
    set_pooling(model);
    set_vocabulary(model);
    for (int32_t layer = model->n_layers + model->architecture->has_mtp; layer < n_blocks; layer++)
        ps_translate_drop(model, "blk.%d.", layer);
}
