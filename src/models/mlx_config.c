#include "models/mlx_config.h"

#include <string.h>

#include "base/json_edit.h"
#include "models/family.h"

static bool set_default(json_object *object, const char *key, json_object *value)
{
    if (!ps_json_get(object, key))
        return ps_json_add(object, key, value);
    json_object_put(value);
    return true;
}

static bool copy_key(json_object *config, const char *from, const char *to)
{
    json_object *value = ps_json_get(config, from);
    return !value || ps_json_add(config, to, json_object_get(value));
}

static bool set_format(json_object *object, const char *key, ps_weight_format format)
{
    json_object *entry = json_object_new_object();
    return ps_json_add(object, key, entry) &&
           ps_json_add(entry, "group_size", json_object_new_int(format.group_size)) &&
           ps_json_add(entry, "bits", json_object_new_int(format.bits));
}

/* mlx-lm reads most families' rope only in the older spelling, and defaults to another theta. */
static bool spell_rope(json_object *config, json_object *saved, double default_theta)
{
    json_object *share = ps_json_get(saved, "partial_rotary_factor");
    if (share && !set_default(config, "partial_rotary_factor", json_object_get(share)))
        return false;
    json_object *theta = ps_json_get(ps_json_get(config, "rope_scaling"), "rope_theta");
    theta = theta ? theta : ps_json_get(saved, "rope_theta");
    const char *kind = ps_json_get_string(saved, "rope_type");
    if (kind && strcmp(kind, "default") != 0 &&
        !set_default(config, "rope_scaling", json_object_get(saved)))
        return false;
    return theta ? ps_json_add(config, "rope_theta", json_object_get(theta))
                 : set_default(config, "rope_theta", json_object_new_double(default_theta));
}

/* To mlx-lm no position_embedding_type means rope, and an MLP without experts takes their width. */
static bool spell_granite(json_object *config, const ps_plan *plan)
{
    json_object *types = json_object_new_array();
    bool ok = ps_json_add(config, "layer_types", types);
    for (const ps_op *op = plan->ops; ok && op < plan->ops + plan->n_ops; op++) {
        const char *type = op->kind == PS_OP_MIXER ? "mamba" : "attention";
        if (op->kind == PS_OP_MIXER || op->kind == PS_OP_ATTENTION)
            ok = ps_json_add(types, NULL, json_object_new_string(type));
    }
    return ok && set_default(config, "position_embedding_type", json_object_new_string("nope")) &&
           (ps_plan_count(plan, PS_OP_EXPERTS) > 0 ||
            copy_key(config, "shared_intermediate_size", "intermediate_size"));
}

/* mlx-lm has no defaults for these, and transformers doesn't save them. */
static bool spell_glm(json_object *config)
{
    return set_default(config, "topk_method", json_object_new_string("noaux_tc")) &&
           set_default(config, "scoring_func", json_object_new_string("sigmoid")) &&
           set_default(config, "moe_layer_freq", json_object_new_int(1));
}

/* mlx-lm takes the period of the layers with full attention in place of "layer_types". */
static bool spell_period(json_object *config, const char *key, const ps_plan *plan)
{
    int32_t n_layers = 0;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind == PS_OP_ATTENTION && op->attention.window == 0)
            return set_default(config, key, json_object_new_int(op->layer + 1));
        n_layers = PS_MAX(n_layers, op->layer + 1);
    }
    return set_default(config, key, json_object_new_int(n_layers + 1));
}

static bool spell_gemma3(json_object *config, const ps_plan *plan)
{
    json_object *saved = ps_json_get(config, "rope_parameters");
    json_object *theta = ps_json_get(ps_json_get(saved, "sliding_attention"), "rope_theta");
    return (!theta || ps_json_add(config, "rope_local_base_freq", json_object_get(theta))) &&
           spell_period(config, "sliding_window_pattern", plan) &&
           spell_rope(config, ps_json_get(saved, "full_attention"), 1e6);
}

static bool spell_phi3(json_object *config)
{
    json_object *scaling = ps_json_get(config, "rope_scaling");
    return copy_key(scaling, "rope_type", "type");
}

static bool spell_qwen3_next(json_object *config, const ps_plan *plan)
{
    return spell_period(config, "full_attention_interval", plan) &&
           set_default(config, "partial_rotary_factor", json_object_new_double(0.25)) &&
           set_default(config, "norm_topk_prob", json_object_new_boolean(true));
}

/* `config` is of the text part. */
static bool spell_family(json_object *config, const char *family, const ps_plan *plan)
{
    if (strcmp(family, "gpt2") == 0)
        return set_default(config, "n_ctx", json_object_new_int(plan->max_positions));
    if (strcmp(family, "nemotron_h") == 0)
        return ps_json_get(config, "head_dim") ||
               copy_key(config, "attention_head_dim", "head_dim");
    if (strcmp(family, "gemma3_text") == 0)
        return spell_gemma3(config, plan);
    const double theta = strcmp(family, "mixtral") == 0   ? 1e6
                         : strcmp(family, "gpt_oss") == 0 ? 150000
                                                          : 10000;
    if (!spell_rope(config, ps_json_get(config, "rope_parameters"), theta))
        return false;
    if (strcmp(family, "granitemoehybrid") == 0)
        return spell_granite(config, plan);
    if (strcmp(family, "glm_moe_dsa") == 0)
        return spell_glm(config);
    if (strcmp(family, "phi3") == 0)
        return spell_phi3(config);
    if (strcmp(family, "qwen3_moe") == 0)
        return copy_key(config, "num_local_experts", "num_experts");
    return ps_plan_count(plan, PS_OP_MIXER) == 0 || spell_qwen3_next(config, plan);
}

/* mlx-lm knows Qwen3.5's text models only by the names of the multimodal ones. */
static bool spell_model_type(json_object *config)
{
    static const char *const names[][2] = {{"qwen3_5_text", "qwen3_5"},
                                           {"qwen3_5_moe_text", "qwen3_5_moe"}};
    const char *model_type = ps_json_get_string(config, "model_type");
    for (size_t i = 0; model_type && i < PS_COUNT(names); i++)
        if (strcmp(model_type, names[i][0]) == 0)
            return ps_json_add(config, "model_type", json_object_new_string(names[i][1]));
    return true;
}

bool ps_mlx_config_update(json_object *config, const ps_plan *plan, ps_weight_format format)
{
    ps_error unused = {0}; /* the config has passed when the plan was built */
    const ps_config whole = {config, "", .error = &unused};
    json_object *text = ps_family_text_config(&whole).object;
    const bool tied = plan->ops[plan->target.n_ops - 2].product.weight == plan->ops[0].embed.table;
    return text && set_format(config, "quantization", format) &&
           ps_json_add(ps_json_get(config, "quantization"), "mode",
                       json_object_new_string("affine")) &&
           copy_key(config, "quantization", "quantization_config") &&
           ps_json_add(config, "tie_word_embeddings", json_object_new_boolean(tied)) &&
           ps_json_add(text, "tie_word_embeddings", json_object_new_boolean(tied)) &&
           ps_json_add(config, "vocab_size", json_object_new_int(plan->vocab_size)) &&
           spell_family(text, ps_family_model_type(&whole), plan) && spell_model_type(config);
}

const char *ps_mlx_config_prefix(json_object *config)
{
    ps_error unused = {0};
    return ps_family_is_multimodal(&(ps_config){config, "", .error = &unused}) ? "language_model."
                                                                               : "";
}

bool ps_mlx_config_override(json_object *config, const char *module, ps_weight_format format)
{
    return set_format(ps_json_get(config, "quantization"), module, format);
}
