#include "engine/wanted_model.h"

#include <libgen.h>

#include "format/hub.h"

static ps_status open_random(const ps_settings *settings, const char *config,
                             ps_model_source source, ps_model **model, ps_path *folder,
                             ps_error *error)
{
    source.config_path = config;
    source.random_format.type = PS_BF16;
    if (settings->bits != 16) {
        source.random_format.bits = (int32_t)settings->bits;
        source.random_format.group_size = (int32_t)settings->group_size;
    }
    PS_TRY(ps_model_open_source(&source, model, error));
    ps_model_spread_experts(*model);
    ps_path copy;
    snprintf(copy.text, sizeof copy.text, "%s", config);
    snprintf(folder->text, sizeof folder->text, "%s", dirname(copy.text));
    return PS_OK;
}

ps_status ps_wanted_model_open(const ps_settings *settings, ps_wanted_model wanted,
                               ps_model **model, ps_path *folder, ps_error *error)
{
    const double scale = settings->rope_scale.is_set ? settings->rope_scale.value : 0;
    if (settings->rope_scaling == PS_ROPE_SCALING_NONE && scale > 1)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "--rope-scale %g needs --rope-scaling linear or yarn, not none", scale);
    ps_model_source source = {
        .stretch = {settings->rope_scaling, scale, wanted.is_draft, (int)settings->ctx_size},
        .pooling = wanted.is_draft ? (ps_pooling_wish){.choice = PS_POOL_NONE} : settings->pooling};
    if (settings->config)
        return open_random(settings, wanted.name, source, model, folder, error);
    PS_TRY(wanted.only_plan ? ps_hub_find(settings, wanted.name, folder, &source.remote, error)
                            : ps_hub_resolve(settings, wanted.name, folder, error));
    source.folder = folder->text;
    const ps_status status = ps_model_open_source(&source, model, error);
    ps_hub_remote_destroy(source.remote);
    return status;
}
