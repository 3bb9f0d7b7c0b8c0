/* From a GGUF file's rope keys and tensors to a config's "rope_scaling". */
#include <string.h>

#include "models/gguf/architecture.h"

static const ps_key_rename SCALING_KEYS[] = {
    {"rope.scale_linear", "factor", NULL}, /* of the first files */
    {"rope.scaling.factor", "factor", NULL},
    {"rope.scaling.original_context_length", "original_max_position_embeddings", NULL},
    {"rope.scaling.attn_factor", "attention_factor", NULL},
    {"rope.scaling.yarn_beta_fast", "beta_fast", NULL},
    {"rope.scaling.yarn_beta_slow", "beta_slow", NULL},
    {"rope.scaling.yarn_truncate", "truncate", NULL},
    {0},
};

/* A tensor with a divisor for each frequency becomes a list, of ones if the file is remote.
 * Returns whether the file has it. */
static bool set_divisors(ps_translation *model, const char *own, const char *published)
{
    const ps_tensor *tensor = ps_translate_find(model, "%s", own);
    ps_error *error = model->metadata.error;
    if (!tensor || error->code != PS_OK)
        return false;
    float divisors[PS_MAX_HEAD_SIZE / 2];
    if (tensor->blocks || tensor->rank != 1 || tensor->shape[0] > (int64_t)PS_COUNT(divisors)) {
        ps_error_set(error, PS_ERROR_FORMAT, "%s: tensor %s must be a vector of at most %zu floats",
                     tensor->path, own, PS_COUNT(divisors));
        return false;
    }
    const bool has_values = ps_checkpoint_has_values(model->checkpoint);
    if (has_values && ps_tensor_read_floats(tensor, 0, tensor->shape[0], divisors, error) != PS_OK)
        return false;
    json_object *list = json_object_new_array();
    for (int64_t i = 0; i < tensor->shape[0]; i++)
        list = ps_translate_append(list, json_object_new_double(has_values ? divisors[i] : 1));
    ps_translate_set(model, NULL, published, list);
    ps_translate_name(model, own, published);
    ps_translate_drop(model, "%s", own);
    return true;
}

/* Takes the view that ps_translate_scaling gives. */
static void set_scaling(ps_translation *model)
{
    const char *key = "rope.scaling.type", *kind = ps_config_text(&model->metadata, key, "linear");
    ps_translate_keys(model, SCALING_KEYS);
    const bool has_divisors = set_divisors(model, "rope_freqs.weight", "divisors");
    set_divisors(model, "rope_factors_long.weight", "long_factor");
    if (set_divisors(model, "rope_factors_short.weight", "short_factor")) {
        kind = "longrope";
    } else if (strcmp(kind, "none") == 0 ||
               !json_object_get_boolean(ps_json_get(model->config, "factor"))) {
        kind = has_divisors ? "divisors" : "default";
        json_object_object_del(model->config, "factor");
    }
    ps_translate_set(model, key, "rope_type", json_object_new_string(kind));
}

ps_translation ps_translate_scaling(const ps_translation *model)
{
    ps_translation view = *model;
    view.config = ps_json_get(model->config, "rope_scaling");
    return view;
}

void ps_translate_rope(ps_translation *model)
{
    ps_translate_keys(model, (ps_key_rename[]){{"rope.freq_base", "rope_theta", "10000"}, {0}});
    ps_translate_set(model, NULL, "rope_scaling", json_object_new_object());
    ps_translation scaling = ps_translate_scaling(model);
    if (scaling.config)
        set_scaling(&scaling);
}

void ps_translate_head_rope(ps_translation *model)
{
    const char *key = "rope.dimension_count";
    const int32_t size = model->head_size;
    const int32_t n_turned = ps_config_integer(&model->metadata, key, size, 0, size);
    if (n_turned < size && model->architecture->pairs_rows)
        ps_config_fail(&model->metadata, PS_ERROR_UNSUPPORTED, key,
                       "this architecture's rope is only implemented over whole heads of %d", size);
    if (n_turned % 2)
        ps_config_fail(&model->metadata, PS_ERROR_FORMAT, key, "rope turns pairs, not %d values",
                       n_turned);
    ps_translate_real(model, "partial_rotary_factor", /* the family rounds down */
                      n_turned < size ? (n_turned + 0.5) / size : 1);
    ps_translate_rope(model);
}
