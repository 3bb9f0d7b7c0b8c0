/* Prints one line of JSON about the plan of a model, or of a config with random weights. */
#include <stdio.h>

#include "format/gguf.h"
#include "models/model.h"

static void print_plan(const ps_plan *plan)
{
    size_t n_weights = 0;
    for (int32_t i = 0; i < plan->n_weights; i++)
        n_weights += (size_t)plan->weights[i].rows * plan->weights[i].columns;
    printf("{\"max_positions\": %d, \"weights\": %zu, \"weight_bytes\": %zu, \"roles\": [",
           plan->max_positions, n_weights, ps_plan_weight_bytes(plan));
    for (int32_t i = 0; i < plan->n_ops; i++)
        printf("%s\"%s\"", i ? ", " : "", plan->ops[i].role);
    puts("]}");
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fputs("usage: plan MODEL | plan CONFIG\n", stderr);
        return 2;
    }
    const ps_weight_format random_format = {4, 64, .type = PS_BF16};
    ps_model *model;
    ps_error error;
    if ((ps_path_is_folder(argv[1]) || ps_path_is_gguf(argv[1])
             ? ps_model_open(argv[1], &model, &error)
             : ps_model_open_random(argv[1], random_format, &model, &error)) != PS_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    print_plan(ps_model_plan(model));
    ps_model_destroy(model);
    return 0;
}
