/* Small models of every family with random weights, for the self-test and the C tests. */
#ifndef PS_MEASURE_SELFTEST_TEST_MODELS_H
#define PS_MEASURE_SELFTEST_TEST_MODELS_H

#include "base/memory.h"
#include "plan/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each list includes the ones before it. */
typedef enum {
    PS_MODELS_SMOKE, /* 4 tiny models: qwen3, gpt2, mistral with a window, a granite hybrid */
    PS_MODELS_BASIC, /* every family, bit width, group size and float type once */
    PS_MODELS_FULL,  /* every bit width with every group size, and wider shapes */
} ps_model_list;

typedef struct {
    const char *name;
    ps_model_list list;
    ps_weight_format format;
    const char *family;
    int32_t width, mlp_width, vocab_size, n_heads, n_kv_heads, head_size;
    const char *more_config; /* JSON members, each after a comma; or NULL */
    /* q, k and v differ, as do gate and up, and a router is quantised but for a shared expert's
     * gate; for a model without biases */
    bool mixed_formats;
} ps_test_model;

/* The models of a list, one by one; NULL after the last. */
const ps_test_model *ps_test_model_at(ps_model_list list, size_t index);
/* Those with latent attention. Some have an indexer, and some an MTP layer as their drafter. */
const ps_test_model *ps_test_latent_model_at(ps_model_list list, size_t index);

/* Of PS_MODELS_FULL. NULL if there is none. */
const ps_test_model *ps_test_model_named(const char *name);

/* A test model's plan, for tests of their own. */
typedef struct {
    struct ps_model *model;
    ps_plan plan;
    ps_arena memory;
} ps_test_plan;

/* Two layers, unless its config has a pattern of them. Close it whatever the result. */
ps_status ps_test_plan_open(const ps_test_model *model, ps_test_plan *opened, ps_error *error);
void ps_test_plan_close(ps_test_plan *opened);

#ifdef __cplusplus
}
#endif

#endif
