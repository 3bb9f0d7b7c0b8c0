/* opened (inspect | load) [SETTING=VALUE ...]: prints all that an estimate may read of an engine
 * that is opened for that purpose. */
#include <stdio.h>
#include <string.h>

#include "engine/engine.h"

static void print_engine(const ps_engine *engine)
{
    const ps_plan *plan = engine->plan;
    printf("device %s\n", ps_engine_device(engine));
    printf("speculation %d %d\n", engine->speculation.drafter, engine->speculation.max_drafts);
    printf("plan %d %d %d %d\n", plan->vocab_size, plan->max_positions, plan->drafter,
           plan->drafter_positions);
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        printf("op %s %d %d %d\n", op->role, op->layer, op->input, op->output);
    for (int32_t i = 0; i < plan->n_buffers; i++)
        printf("buffer %d\n", plan->buffers[i].width);
    for (const ps_weight *weight = plan->weights; weight < plan->weights + plan->n_weights;
         weight++)
        printf("weight %d %d %d %d %d\n", weight->rows, weight->columns, weight->format.bits,
               weight->format.group_size, weight->format.type);
    for (int32_t i = 0; i < plan->n_vectors; i++)
        printf("vector %d\n", plan->vectors[i].size);
}

static ps_status run(ps_settings *settings, int argc, char **argv, ps_error *error)
{
    PS_TRY(ps_settings_read_environment(settings, error));
    for (int i = 2; i < argc; i++) {
        char *value = strchr(argv[i], '=');
        if (!value)
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s: expected SETTING=VALUE", argv[i]);
        *value++ = '\0';
        PS_TRY(ps_settings_set(settings, argv[i], value, error));
    }
    ps_engine *engine;
    PS_TRY(strcmp(argv[1], "inspect") == 0 ? ps_engine_open_to_inspect(settings, &engine, error)
                                           : ps_engine_open(settings, NULL, &engine, error));
    print_engine(engine);
    ps_engine_destroy(engine);
    return PS_OK;
}

int main(int argc, char **argv)
{
    ps_settings *settings = argc >= 2 ? ps_settings_create() : NULL;
    if (!settings)
        return 2;
    ps_error error;
    const ps_status status = run(settings, argc, argv, &error);
    if (status != PS_OK)
        fprintf(stderr, "penstock: %s\n", error.message);
    ps_settings_destroy(settings);
    return status != PS_OK;
}
