/* What the tuner samples from: settings, logits and random models. */
#ifndef PS_MEASURE_TUNE_INPUTS_H
#define PS_MEASURE_TUNE_INPUTS_H

#include "measure/tune.h"

/* The most steps in a timed run. The tuner's models have the context for them. */
enum { PS_TUNE_MAX_STEPS = 128 };

typedef enum {
    PS_TUNE_SMALL_MODEL,     /* so small that the sampler shows in a step's time */
    PS_TUNE_REALISTIC_MODEL, /* the layers of SmolLM2-135M */
} ps_tune_model;

const char *ps_tune_filters_name(ps_tune_filters filters);
const char *ps_tune_shape_name(ps_tune_shape shape);

/* Temperature 0.8 with those of top-k 40, top-p 0.95 and min-p 0.05 that the combination has. */
ps_sampling ps_tune_sampling(ps_tune_filters filters);

/* One row. Peaked logits follow Zipf's law, with 30 to 70% on the first token; flat ones are
 * standard normal, as a random model's are. */
void ps_tune_logits(ps_tune_shape shape, uint64_t seed, int32_t vocab_size, float *logits);

/* An engine for PS_TUNE_MAX_BATCH sequences of a random model whose logits have that shape. It
 * takes only the device, kernels and threads from the settings. Destroy it whatever the result. */
ps_status ps_tune_engine(const ps_settings *settings, ps_tune_model model, int32_t vocab_size,
                         ps_tune_shape shape, ps_engine **engine, ps_error *error);

#endif
