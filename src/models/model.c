#include "models/model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "format/remote.h"
#include "models/family.h"
#include "models/gguf/translation.h"
#include "models/pooling.h"

struct ps_model {
    ps_checkpoint *checkpoint; /* NULL for random weights */
    ps_plan *plan;
    ps_readout *readout;
    ps_mlx_module *mlx_modules;
    size_t n_mlx_modules;
};

/* `source` has a config, and a folder or else a random format. The model may have its checkpoint
 * already. */
static ps_status build(ps_model *model, ps_tensor_source source, const ps_model_source *from)
{
    ps_error *error = source.config->error;
    ps_family_fn *family = ps_family_find(source.config);
    if (source.folder)
        ps_config_check_quantization(source.config);
    if (!family || error->code != PS_OK)
        return error->code;
    size_t n_tensors = 0;
    if (source.folder && !model->checkpoint)
        PS_TRY(from->remote ? ps_checkpoint_open_remote(from->remote, &model->checkpoint, error)
                            : ps_checkpoint_open(source.folder, &model->checkpoint, error));
    if (model->checkpoint)
        ps_checkpoint_tensors(model->checkpoint, &n_tensors);
    source.checkpoint = model->checkpoint;
    source.used = calloc(n_tensors + 1, sizeof *source.used);
    ps_builder builder = {
        .source = source, .stretch = from->stretch, .plan = calloc(1, sizeof(ps_plan))};
    if (source.used && builder.plan)
        model->readout = ps_pooling_build(&builder, source.config, family, from->pooling);
    else
        (void)PS_FAIL_MEMORY(error);
    ps_family_check_stretched(&builder, source.config);
    model->mlx_modules = builder.mlx_modules;
    model->n_mlx_modules = builder.n_mlx_modules;
    const ps_status status = ps_builder_finish(&builder, &model->plan);
    free(source.used);
    return status;
}

/* Releases the config's object, and takes the checkpoint of a GGUF file. */
static ps_status open_parsed(ps_config config, const ps_model_source *from, ps_checkpoint *of_gguf,
                             ps_model **model)
{
    ps_error *error = config.error;
    error->code = PS_OK;
    const char *folder = from->remote ? from->remote->name : from->folder;
    const ps_tensor_source source = {&config, of_gguf ? config.path : folder,
                                     .random_format = from->random_format};
    ps_model *opened = calloc(1, sizeof *opened);
    if (opened)
        opened->checkpoint = of_gguf;
    else
        ps_checkpoint_destroy(of_gguf);
    const ps_status status = opened ? build(opened, source, from) : PS_FAIL_MEMORY(error);
    json_object_put(config.object);
    if (status == PS_OK)
        *model = opened;
    else
        ps_model_destroy(opened);
    return status;
}

static ps_status read_folders_config(const char *folder, const char *path, json_object **config,
                                     ps_error *error)
{
    if (!ps_path_exists(path)) {
        /* A folder of PyTorch's files may have no config either, and its format is the better
         * cause. */
        ps_checkpoint *checkpoint;
        const ps_status status = ps_checkpoint_open(folder, &checkpoint, error);
        ps_checkpoint_destroy(checkpoint);
        if (status == PS_ERROR_UNSUPPORTED)
            return status;
    }
    return ps_json_read_file(path, config, error);
}

static ps_status open_checkpoint(const ps_model_source *source, ps_model **model, ps_error *error)
{
    const ps_path path = ps_path_join(source->folder, "config.json");
    ps_config config = {.path = path.text, .error = error};
    PS_TRY(read_folders_config(source->folder, path.text, &config.object, error));
    return open_parsed(config, source, NULL, model);
}

static ps_status open_remote(const ps_model_source *source, ps_model **model, ps_error *error)
{
    const ps_path path = ps_path_join(source->remote->name, "config.json");
    const ps_config config = {json_object_get(source->remote->config), path.text, .error = error};
    return open_parsed(config, source, NULL, model);
}

static ps_status open_random(const ps_model_source *source, ps_model **model, ps_error *error)
{
    const ps_weight_format format = source->random_format;
    if (format.bits)
        PS_TRY(ps_weight_check_affine(format.bits, format.group_size, error));
    ps_config config = {.path = source->config_path, .error = error};
    PS_TRY(ps_json_read_file(config.path, &config.object, error));
    return open_parsed(config, source, NULL, model);
}

static ps_status open_gguf(const ps_model_source *source, ps_model **model, ps_error *error)
{
    ps_translation translation;
    ps_status status = ps_translation_open(source->folder, source->remote, &translation, error);
    if (status == PS_OK) {
        const ps_config config = {json_object_get(translation.config), translation.metadata.path,
                                  .error = error};
        status = open_parsed(config, source, translation.checkpoint, model);
        translation.checkpoint = NULL;
        if (status != PS_OK)
            ps_translation_reword(&translation, error);
    }
    ps_translation_free(&translation);
    return status;
}

ps_status ps_model_open_source(const ps_model_source *source, ps_model **model, ps_error *error)
{
    *model = NULL;
    if (source->remote ? source->remote->gguf != NULL
                       : source->folder && ps_path_is_gguf(source->folder))
        return open_gguf(source, model, error);
    if (source->remote)
        return open_remote(source, model, error);
    return source->folder ? open_checkpoint(source, model, error)
                          : open_random(source, model, error);
}

ps_status ps_model_open(const char *folder, ps_model **model, ps_error *error)
{
    return ps_model_open_source(&(ps_model_source){.folder = folder}, model, error);
}

ps_status ps_model_open_random(const char *config_path, ps_weight_format format, ps_model **model,
                               ps_error *error)
{
    const ps_model_source source = {.config_path = config_path, .random_format = format};
    return ps_model_open_source(&source, model, error);
}

ps_status ps_model_open_random_text(const char *config_text, ps_weight_format format,
                                    ps_model **model, ps_error *error)
{
    *model = NULL;
    if (format.bits)
        PS_TRY(ps_weight_check_affine(format.bits, format.group_size, error));
    ps_config config = {.path = "config", .error = error};
    PS_TRY(ps_json_parse(config_text, strlen(config_text), &config.object, error));
    return open_parsed(config, &(ps_model_source){.random_format = format}, NULL, model);
}

/* Random layers add much the same vector to every row, and after a few of them all rows choose the
 * same experts. So the embedding, which differs, is made as large as all that they add. */
void ps_model_spread_experts(ps_model *model)
{
    ps_plan *plan = model->plan;
    if (ps_plan_routed_experts(plan) == 0)
        return;
    float squares = 0; /* a random product's results have a deviation near its gain */
    for (const ps_op *op = plan->ops; op < plan->ops + plan->target.n_ops; op++) {
        if (op->kind == PS_OP_PRODUCT && op->product.accumulate)
            squares += op->product.gain * op->product.gain;
        if (op->kind == PS_OP_EXPERTS)
            squares += op->experts.rule.gain * op->experts.rule.gain;
    }
    ps_embed_op *embed = &plan->ops[0].embed;
    embed->gain = sqrtf(squares * (float)plan->weights[embed->table].columns);
    if (model->readout)
        return;

    /* A tied head would now find the row's own token the likeliest, and repeat it. */
    const ps_vector *last_norm =
        &plan->vectors[plan->ops[plan->target.n_ops - 2].product.norm.weight];
    for (int32_t i = 0; i < last_norm->size; i += 2)
        last_norm->values[i] = -last_norm->values[i];
}

void ps_model_destroy(ps_model *model)
{
    if (!model)
        return;
    ps_plan_destroy(model->plan);
    ps_readout_destroy(model->readout);
    ps_checkpoint_destroy(model->checkpoint);
    free(model->mlx_modules);
    free(model);
}

ps_plan *ps_model_edit_plan(ps_model *model)
{
    return model->plan;
}

const ps_plan *ps_model_plan(const ps_model *model)
{
    return model->plan;
}

const ps_readout *ps_model_readout(const ps_model *model)
{
    return model->readout;
}

const ps_checkpoint *ps_model_checkpoint(const ps_model *model)
{
    return model->checkpoint;
}

const ps_mlx_module *ps_model_mlx_modules(const ps_model *model, size_t *count)
{
    *count = model->n_mlx_modules;
    return model->mlx_modules;
}
