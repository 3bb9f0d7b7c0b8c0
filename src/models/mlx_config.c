#include "models/mlx_config.h"

#include <string.h>

/* Takes `value`, which is NULL without memory. */
static bool set(json_object *object, const char *key, json_object *value)
{
    if (value && json_object_object_add(object, key, value) == 0)
        return true;
    json_object_put(value);
    return false;
}

static bool set_default(json_object *object, const char *key, json_object *value)
{
    if (!ps_json_get(object, key))
        return set(object, key, value);
    json_object_put(value);
    return true;
}

static bool copy_key(json_object *config, const char *from, const char *to)
{
    json_object *value = ps_json_get(config, from);
    return !value || set(config, to, json_object_get(value));
}

static bool set_format(json_object *object, const char *key, ps_weight_format format)
{
    json_object *entry = json_object_new_object();
    return set(object, key, entry) &&
           set(entry, "group_size", json_object_new_int(format.group_size)) &&
           set(entry, "bits", json_object_new_int(format.bits));
}

/* mlx-lm reads most families' rope only in the older spelling, and defaults to another theta. */
static bool spell_rope(json_object *config, double default_theta)
{
    json_object *saved = ps_json_get(config, "rope_parameters");
    json_object *theta = ps_json_get(ps_json_get(config, "rope_scaling"), "rope_theta");
    theta = theta ? theta : ps_json_get(saved, "rope_theta");
    const char *kind = ps_json_get_string(saved, "rope_type");
    if (kind && strcmp(kind, "default") != 0 &&
        !set_default(config, "rope_scaling", json_object_get(saved)))
        return false;
    return theta ? set(config, "rope_theta", json_object_get(theta))
                 : set_default(config, "rope_theta", json_object_new_double(default_theta));
}

/* To mlx-lm no position_embedding_type means rope, and an MLP without experts takes their width. */
static bool spell_granite(json_object *config, const ps_plan *plan)
{
    json_object *types = json_object_new_array();
    bool ok = set(config, "layer_types", types);
    for (const ps_op *op = plan->ops; ok && op < plan->ops + plan->n_ops; op++) {
        if (op->kind != PS_OP_MIXER && op->kind != PS_OP_ATTENTION)
            continue;
        json_object *type = json_object_new_string(op->kind == PS_OP_MIXER ? "mamba" : "attention");
        ok = type && json_object_array_add(types, type) == 0;
        if (!ok)
            json_object_put(type);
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

static bool spell_family(json_object *config, const ps_plan *plan)
{
    const char *family = ps_json_get_string(config, "model_type");
    if (!family) /* the file has changed since the plan was built */
        return true;
    if (strcmp(family, "gpt2") == 0)
        return set_default(config, "n_ctx", json_object_new_int(plan->max_positions));
    if (strcmp(family, "nemotron_h") == 0)
        return ps_json_get(config, "head_dim") ||
               copy_key(config, "attention_head_dim", "head_dim");
    if (strcmp(family, "granitemoehybrid") == 0 && !spell_granite(config, plan))
        return false;
    if (strcmp(family, "glm_moe_dsa") == 0 && !spell_glm(config))
        return false;
    if (strcmp(family, "qwen3_moe") == 0 && !copy_key(config, "num_local_experts", "num_experts"))
        return false;
    return spell_rope(config, strcmp(family, "mixtral") == 0 ? 1e6 : 10000);
}

bool ps_mlx_config_update(json_object *config, const ps_plan *plan, ps_weight_format format)
{
    const bool tied = plan->ops[plan->target.n_ops - 2].product.weight == plan->ops[0].embed.table;
    return set_format(config, "quantization", format) &&
           set(ps_json_get(config, "quantization"), "mode", json_object_new_string("affine")) &&
           copy_key(config, "quantization", "quantization_config") &&
           set(config, "tie_word_embeddings", json_object_new_boolean(tied)) &&
           spell_family(config, plan);
}

bool ps_mlx_config_override(json_object *config, const char *module, ps_weight_format format)
{
    return set_format(ps_json_get(config, "quantization"), module, format);
}
