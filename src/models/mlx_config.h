/* Edits a config.json for a quantised copy. A function that returns false lacked memory. */
#ifndef PS_MODELS_MLX_CONFIG_H
#define PS_MODELS_MLX_CONFIG_H

#include "base/json.h"
#include "plan/plan.h"

/* Announces `format`, and spells the config of `plan` so that mlx-lm reads the same model. */
bool ps_mlx_config_update(json_object *config, const ps_plan *plan, ps_weight_format format);
/* After that, gives one module a format of its own. */
bool ps_mlx_config_override(json_object *config, const char *module, ps_weight_format format);
/* What mlx-lm has before the names of the text model's modules, under such an updated config. */
const char *ps_mlx_config_prefix(json_object *config);

#endif
