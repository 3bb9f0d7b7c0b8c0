/* penstock download: fetches a model, or its newer commit, and prints its folder or file. */
#include "cli/cli.h"
#include "format/hub.h"

ps_status ps_cli_download(const ps_settings *settings, ps_error *error)
{
    ps_path folder;
    PS_TRY(ps_hub_download(settings, settings->model, &folder, error));
    puts(folder.text);
    return PS_OK;
}
