/* penstock inspect: what a model would take, without loading it. */
#include <stdio.h>

#include "cli/cli.h"
#include "engine/engine.h"

ps_status ps_cli_inspect(const ps_settings *settings, ps_error *error)
{
    ps_engine *engine;
    PS_TRY(ps_engine_open_to_inspect(settings, &engine, error));
    printf("Weights: %.2f GB\n", ps_plan_weight_bytes(engine->plan) / 1e9);
    ps_engine_destroy(engine);
    return PS_OK;
}
