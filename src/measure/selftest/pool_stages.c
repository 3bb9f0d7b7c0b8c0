/* The conformance suite's stages and models for plans that pool. */
#include "measure/selftest/session.h"

/* The first rows of a text. */
typedef struct {
    int32_t text, n_rows; /* 0 rows: all */
} input;

/* Only the first needs more than a page. */
static const input INPUTS[] = {{0, 0}, {1, 1}, {1, 0}, {2, 5}, {2, 16}, {2, 17}, {2, 0}};

static void add_input(session *run, int32_t slot, size_t index, bool has_output)
{
    const text *source = &run->texts[INPUTS[index].text];
    ps_session_start(run, slot, source);
    ps_session_add(run, slot, INPUTS[index].n_rows ? INPUTS[index].n_rows : source->size,
                   has_output);
}

void ps_session_pool_alone(session *run)
{
    for (size_t i = 0; i < PS_COUNT(INPUTS); i++) {
        ps_session_begin(run, run->stage);
        add_input(run, 0, i, true);
        ps_session_flush(run);
    }
}

/* The long input starts mid-step, and outputs aren't numbered as their spans are. */
void ps_session_pool_ragged(session *run)
{
    ps_session_begin(run, "pooled together");
    add_input(run, 2, 5, true);
    add_input(run, 0, 3, false);
    add_input(run, 3, 0, true);
    add_input(run, 1, 1, true);
    ps_session_flush(run);
}

static void run_batch(session *run, int32_t size)
{
    ps_session_begin(run, "pooled in a batch");
    for (int32_t slot = size - 1; slot >= 0; slot--)
        add_input(run, slot, 1 + ps_session_random(run, PS_COUNT(INPUTS) - 1), true);
    ps_session_flush(run);
}

/* Steps before the last have no output. */
static void run_cut(session *run, int32_t chunk)
{
    ps_session_begin(run, "pooled with the prompt cut");
    const text *source = &run->texts[0];
    ps_session_start(run, 1, source);
    for (int32_t n_left = source->size; n_left > 0; n_left -= chunk)
        ps_session_step(run, 1, PS_MIN(chunk, n_left), n_left <= chunk);
}

ps_status ps_session_check_pooling(session *run)
{
    ps_session_pool_ragged(run);
    for (int32_t i = 0; i < run->suite->batch_sizes.count; i++)
        run_batch(run, run->suite->batch_sizes.values[i]);
    for (int32_t i = 0; i < run->suite->cuts.count && !ps_plan_needs_whole_prompts(run->plan); i++)
        run_cut(run, run->suite->cuts.values[i]);
    return run->error->code;
}

#define POSITIONS ", \"max_position_embeddings\": 640"
#define TIED ", \"tie_word_embeddings\": true"

/* Ordered by list. */
/* clang-format off */
static const struct {
    ps_pooling pooling;
    ps_test_model model;
} MODELS[] = {
    {PS_POOLING_MEAN,  {"bert-mean",   PS_MODELS_SMOKE, {0, 0, .type = PS_F16},  "bert",    64,  48,  61,  2,  2,  32, POSITIONS, false}},
    {PS_POOLING_LAST,  {"qwen3-last",  PS_MODELS_SMOKE, {8, 32, .type = PS_F16}, "qwen3",   64,  32,  50,  2,  1,  32, TIED, false}},
    {PS_POOLING_FIRST, {"bert-first",  PS_MODELS_BASIC, {0, 0, .type = PS_F32},  "bert",    45,  19,  150, 3,  3,  15, POSITIONS, false}},
    {PS_POOLING_MEAN,  {"window-mean", PS_MODELS_BASIC, {0, 0, .type = PS_BF16}, "mistral", 40,  24,  30,  2,  1,  16,
                        TIED ", \"sliding_window\": 9", false}},
    {PS_POOLING_FIRST, {"roberta",     PS_MODELS_FULL,  {0, 0, .type = PS_F16},  "roberta", 64,  48,  61,  2,  2,  32, POSITIONS, false}},
    /* The released models' widths. */
    {PS_POOLING_MEAN,  {"minilm",      PS_MODELS_FULL,  {0, 0, .type = PS_F32},  "bert",    384, 1536, 257, 12, 12, 32, POSITIONS, false}},
    {PS_POOLING_FIRST, {"bert-q8",     PS_MODELS_FULL,  {8, 32, .type = PS_F16}, "bert",    768, 128, 257, 12, 12, 64, POSITIONS, false}},
};
/* clang-format on */

const ps_test_model *ps_test_pooled_model_at(ps_model_list list, size_t index, ps_pooling *pooling)
{
    if (index >= PS_COUNT(MODELS) || MODELS[index].model.list > list)
        return NULL;
    *pooling = MODELS[index].pooling;
    return &MODELS[index].model;
}

ps_status ps_conformance_check_pooled_list(const ps_conformance *suite, ps_model_list list,
                                           ps_error *error)
{
    const ps_test_model *model;
    ps_pooling pooling;
    for (size_t i = 0; (model = ps_test_pooled_model_at(list, i, &pooling)); i++)
        PS_TRY(ps_conformance_check_pooled(suite, model, pooling, error));
    return PS_OK;
}
