/* What every back end must do, checked on small models with random weights:
 *   - logits near ref's, for prompt rows and generated rows;
 *   - each sampled token is the one that ps_sample_output draws from the back end's logits,
 *     with penalties and DRY, in reused slots and in requests that start mid-sequence;
 *   - the same bits with other pages and slots, with the prompt cut differently, in multi-row
 *     generated spans, in batches, in mixed steps and, if it says so, for both kinds of row;
 *   - PS_TOKEN_DRAWN, with as many steps in flight as the back end takes;
 *   - with mixers, the same bits after drafts that are partly accepted, and from snapshots;
 *   - with experts, the same counts of their rows as ref's;
 *   - with a window, the same bits with window pages and without, whatever the pages before the
 *     window are, and when the sequence uses those again;
 *   - the same bits with every unit unfused;
 *   - for a plan that pools, rows near ref's, with the same bits alone and in any batch.
 * It reports through ps_error, so it also runs on a machine without a test framework. */
#ifndef PS_MEASURE_SELFTEST_CONFORMANCE_H
#define PS_MEASURE_SELFTEST_CONFORMANCE_H

#include "backends/backend.h"
#include "measure/selftest/test_models.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    ps_status (*open)(const ps_settings *settings, ps_backend **backend, ps_error *error);
    const ps_settings *settings; /* its cache types hold for ref too */
    /* The largest error of one logit, over the root mean square of ref's row. */
    float tolerance;
    int32_t prompt_rows;  /* of the longest sequence */
    ps_integer_list cuts; /* that prompt is run again in chunks of each of these sizes */
    /* A step of each of these many sequences; fastest in rising order. */
    ps_integer_list batch_sizes;
    float *worst_error; /* raised to the largest error from ref that is found; or NULL */
    bool is_brief;      /* only the sequences alone, and the batches */
    size_t copy_bytes;  /* as in ps_limits */
} ps_conformance;

/* What float16 itself costs on these models, whose attention is sharp: rounding the operands of
 * ref's own products moves its worst logit by up to 0.011 in 35 rows. Twice that covers the
 * thousands of rows that a real card runs. */
#define PS_GPU_TOLERANCE 0.022f
/* Float16 products move some keys and values over to the next code, so the logits differ from ref's
 * by a good part of what 8 bits cost. gpu_checks.h checks the codes closely. */
#define PS_GPU_Q8_CACHE_TOLERANCE 0.1f
/* Rounding inputs to int8, for weights of up to 4 bits, moves a product by 0.6%, and two random
 * layers make that about 2% of a logit; test_cpu_products.c checks those kernels closely. Otherwise
 * the error is that of the float16 cache. */
#define PS_CPU_INT8_TOLERANCE 0.2f
#define PS_CPU_TOLERANCE 0.01f

/* The largest error, over the root mean square of `expected`. Infinite if a value isn't finite. */
float ps_conformance_error(const float *found, const float *expected, int32_t size);

/* The message names the model, the check and the row. */
ps_status ps_conformance_check(const ps_conformance *suite, const ps_test_model *model,
                               ps_error *error);
ps_status ps_conformance_check_list(const ps_conformance *suite, ps_model_list list,
                                    ps_error *error);

/* The model is an encoder, or a decoder with a tied head, which gives way to the pool. */
ps_status ps_conformance_check_pooled(const ps_conformance *suite, const ps_test_model *model,
                                      ps_pooling pooling, ps_error *error);
/* Encoders and decoders with each pooling. No weight of theirs has fewer than 8 bits. */
const ps_test_model *ps_test_pooled_model_at(ps_model_list list, size_t index, ps_pooling *pooling);
ps_status ps_conformance_check_pooled_list(const ps_conformance *suite, ps_model_list list,
                                           ps_error *error);

#ifdef __cplusplus
}
#endif

#endif
