/* ps_engine_create, which lies above the engine so that it can run the self-test. */
#include "engine/engine.h"
#include "measure/selftest/selftest.h"

/* A library has no program to start, and may not fork its host. */
static ps_status vet_in_this_process(const ps_settings *settings, const char *identity,
                                     ps_error *error)
{
    return ps_selftest_vet(settings, identity, ps_selftest_run_quick, error);
}

ps_status ps_engine_create(const ps_settings *settings, ps_engine **engine, ps_error *error)
{
    ps_settings vetting = *settings;
    if (!vetting.vet_gpu)
        vetting.vet_gpu = vet_in_this_process;
    PS_TRY(ps_engine_open(&vetting, NULL, engine, error));
    const ps_status status = ps_engine_load(*engine, settings, error);
    if (status != PS_OK) {
        ps_engine_destroy(*engine);
        *engine = NULL;
    }
    return status;
}
