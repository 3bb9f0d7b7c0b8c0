/* penstock rm: deletes a model from the cache. */
#include "cli/cli.h"
#include "format/hub.h"

ps_status ps_cli_rm(const ps_settings *settings, ps_error *error)
{
    PS_TRY(ps_hub_remove(settings, settings->model, error));
    ps_log(settings, "removed %s", settings->model);
    return PS_OK;
}
