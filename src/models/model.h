/* From a checkpoint's config and tensors to a plan. */
#ifndef PS_MODELS_MODEL_H
#define PS_MODELS_MODEL_H

#include "format/stretch.h"
#include "plan/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A plan with the open files that its weights are in. */
typedef struct ps_model ps_model;

/* Where a model comes from: the first of `remote`, `folder` and `config_path` that is set. */
typedef struct {
    struct ps_remote_model *remote; /* its plan has every shape and format, but can't be loaded */
    const char *folder;             /* or a GGUF file */
    const char *config_path;        /* its shape, with weights in `random_format` */
    ps_weight_format random_format;
    ps_rope_stretch stretch;
    ps_pooling_wish pooling;
} ps_model_source;

/* Checks the config and every tensor's presence, type and shape. It loads no matrix. */
ps_status ps_model_open_source(const ps_model_source *source, ps_model **model, ps_error *error);
/* A folder or a GGUF file, with the rope that it names. */
ps_status ps_model_open(const char *folder, ps_model **model, ps_error *error);
/* The shape in a config.json, with random weights of one format. As in MLX, a matrix whose width
 * the group size doesn't divide stays in floats. */
ps_status ps_model_open_random(const char *config_path, ps_weight_format format, ps_model **model,
                               ps_error *error);
/* The same from the text of a config. */
ps_status ps_model_open_random_text(const char *config_text, ps_weight_format format,
                                    ps_model **model, ps_error *error);
/* For timing a random model: makes its routers, if any, spread tokens over the experts as trained
 * ones do. Its layers then count for less in the logits, so tests of kernels leave this out. */
void ps_model_spread_experts(ps_model *model);
void ps_model_destroy(ps_model *model);

/* For choosing its drafter, before a back end has it. */
ps_plan *ps_model_edit_plan(ps_model *model);
const ps_plan *ps_model_plan(const ps_model *model);
/* What follows the plan's pool op (models/readout.h). NULL for a model that generates. */
const struct ps_readout *ps_model_readout(const ps_model *model);
/* NULL for random weights. */
const struct ps_checkpoint *ps_model_checkpoint(const ps_model *model);
/* plan/builder.h describes them. */
const struct ps_mlx_module *ps_model_mlx_modules(const ps_model *model, size_t *count);

#ifdef __cplusplus
}
#endif

#endif
