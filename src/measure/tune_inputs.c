#include "measure/tune_inputs.h"

#include "backends/sampling.h"
#include "engine/engine.h"

enum { CONTEXT = 2 * PS_TUNE_MAX_STEPS };

const char *ps_tune_filters_name(ps_tune_filters filters)
{
    static const char *const names[PS_TUNE_N_FILTERS] = {"top-p", "min-p", "top-k+top-p",
                                                         "top-k+top-p+min-p"};
    return names[filters];
}

const char *ps_tune_shape_name(ps_tune_shape shape)
{
    return shape == PS_TUNE_PEAKED ? "peaked" : "flat";
}

ps_sampling ps_tune_sampling(ps_tune_filters filters)
{
    ps_sampling sampling = ps_sampling_neutral();
    sampling.temperature = 0.8f;
    if (filters == PS_TUNE_JOINT || filters == PS_TUNE_JOINT_MIN_P)
        sampling.top_k = 40;
    if (filters != PS_TUNE_MIN_P)
        sampling.top_p = 0.95f;
    if (filters == PS_TUNE_MIN_P || filters == PS_TUNE_JOINT_MIN_P)
        sampling.min_p = 0.05f;
    return sampling;
}

/* Above 0 and at most 1. */
static float uniform(uint32_t bits)
{
    return (float)((bits >> 8) + 1) * 0x1p-24f;
}

static void write_zipf(uint64_t stream, int32_t vocab_size, float *logits)
{
    /* The first token's share is 1 / zeta(exponent): 32% at 1.4 and 68% at 2.25. */
    const float exponent = 1.4f + 0.85f * uniform((uint32_t)ps_sample_random(stream, -1));
    for (int32_t rank = 0; rank < vocab_size; rank++) { /* a shuffle, from the inside out */
        const uint64_t place = ps_sample_random(stream, rank) % (uint32_t)(rank + 1);
        logits[rank] = -exponent * logf((float)(rank + 1));
        const float displaced = logits[place];
        logits[place] = logits[rank];
        logits[rank] = displaced;
    }
}

static void write_normal(uint64_t stream, int32_t vocab_size, float *logits)
{
    for (int32_t token = 0; token < vocab_size; token++) { /* Box and Muller's transform */
        const uint64_t bits = ps_sample_random(stream, token);
        logits[token] = sqrtf(-2 * logf(uniform((uint32_t)bits))) *
                        cosf(2 * (float)M_PI * uniform((uint32_t)(bits >> 32)));
    }
}

void ps_tune_logits(ps_tune_shape shape, uint64_t seed, int32_t vocab_size, float *logits)
{
    (shape == PS_TUNE_PEAKED ? write_zipf : write_normal)(ps_sample_stream(seed, 0, 0), vocab_size,
                                                          logits);
}

static ps_status open_model(ps_tune_model which, int32_t vocab_size, ps_model **model,
                            ps_error *error)
{
    static const struct {
        int32_t n_layers, width, inner_width, n_heads, n_kv_heads;
    } sizes[] = {
        [PS_TUNE_SMALL_MODEL] = {4, 256, 768, 4, 2},
        [PS_TUNE_REALISTIC_MODEL] = {30, 576, 1536, 9, 3},
    };
    char config[512];
    snprintf(config, sizeof config,
             "{\"model_type\": \"llama\", \"num_hidden_layers\": %d, \"hidden_size\": %d,"
             " \"intermediate_size\": %d, \"num_attention_heads\": %d,"
             " \"num_key_value_heads\": %d, \"vocab_size\": %d,"
             " \"max_position_embeddings\": %d, \"tie_word_embeddings\": false}",
             sizes[which].n_layers, sizes[which].width, sizes[which].inner_width,
             sizes[which].n_heads, sizes[which].n_kv_heads, vocab_size, CONTEXT);
    const ps_weight_format format = {.type = PS_BF16, .bits = 4, .group_size = 64};
    return ps_model_open_random_text(config, format, model, error);
}

/* A random model's logits are standard normal. Scaled by this, their largest follow Zipf's law,
 * and the first token has about half of the mass on average. */
static void sharpen_logits(const ps_plan *plan)
{
    const float scale = 1.25f * sqrtf(2 * logf((float)plan->vocab_size));
    const ps_op *logits = &plan->ops[plan->target.n_ops - 2];
    const ps_vector *norm = &plan->vectors[logits->product.norm.weight];
    for (int32_t i = 0; i < norm->size; i++)
        norm->values[i] *= scale;
}

static ps_status load(const ps_settings *settings, ps_tune_model which, int32_t vocab_size,
                      ps_tune_shape shape, ps_engine **engine, ps_error *error)
{
    ps_model *model;
    PS_TRY(open_model(which, vocab_size, &model, error));
    if (shape == PS_TUNE_PEAKED)
        sharpen_logits(ps_model_plan(model));
    PS_TRY(ps_engine_open_model(settings, model, engine, error));
    return ps_engine_load(*engine, settings, error);
}

ps_status ps_tune_engine(const ps_settings *settings, ps_tune_model model, int32_t vocab_size,
                         ps_tune_shape shape, ps_engine **engine, ps_error *error)
{
    *engine = NULL;
    ps_settings *own = ps_settings_create();
    if (!own)
        return PS_FAIL_MEMORY(error);
    own->device = settings->device;
    own->kernels = settings->kernels;
    own->threads = settings->threads;
    own->parallel = PS_TUNE_MAX_BATCH;
    own->ctx_size = CONTEXT;
    own->cache_tokens = own->parallel * own->ctx_size;
    own->sampling_rejection = false; /* so that no earlier tuning is read */
    const ps_status status = load(own, model, vocab_size, shape, engine, error);
    ps_settings_destroy(own);
    return status;
}
