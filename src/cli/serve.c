#include "cli/cli.h"
#include "server/server.h"

ps_status ps_cli_serve(const ps_settings *settings, ps_error *error)
{
    return ps_server_run(settings, ps_engine_create, error);
}
