#include "backends/gpu/draws.h"

#include <string.h>

#include "backends/sampling.h"

static void upload_known(ps_gpu_device *device, int32_t *history, const int32_t *tokens,
                         int32_t count)
{
    int32_t n_known = 0;
    while (n_known < count && tokens[n_known] != PS_TOKEN_DRAWN)
        n_known++;
    if (n_known > 0)
        ps_gpu_upload(device, history, tokens, n_known * sizeof *history);
}

/* Each row adds its token as it runs, so a decoding sequence uploads nothing. */
static void update_history(ps_gpu_device *device, int32_t *history, const ps_span *span,
                           bool sample_only, ps_gpu_slot *slot)
{
    const int32_t known = slot->history_size, first = span->first_position;
    if (known < first)
        upload_known(device, history + known, span->draw.history + known, first - known);
    if (sample_only && !span->draw.skipped)
        upload_known(device, history + first, span->tokens, span->n_rows);
    slot->history_size = PS_MAX(known, first + span->n_rows);
}

/* The device's copy of `data`, or NULL for NULL. */
static const void *copy_once(ps_gpu_device *device, void *copy, const void *data, size_t size,
                             bool *is_there)
{
    if (data && !*is_there)
        ps_gpu_upload(device, copy, data, size);
    *is_there |= data != NULL;
    return data ? copy : NULL;
}

ps_gpu_output ps_gpu_prepare_draws(ps_gpu_device *device, const ps_gpu_memory *memory,
                                   int32_t vocab_size, const ps_span *span, bool sample_only,
                                   ps_gpu_slot *slot)
{
    const ps_draw *draw = &span->draw;
    if (slot->request != draw->request || draw->request == 0)
        *slot = (ps_gpu_slot){.request = draw->request};

    int32_t *history = memory->histories + (size_t)span->slot * memory->history_pitch;
    if (ps_sample_has_penalties(&span->sampling) || ps_sample_has_dry(&span->sampling))
        update_history(device, history, span, sample_only, slot);

    const size_t set_words = PS_CEIL_DIV(vocab_size, 32),
                 set_bytes = set_words * sizeof(ps_token_set);
    ps_token_set *sets = memory->token_sets + span->slot * set_words * PS_GPU_SLOT_SETS;
    return (ps_gpu_output){
        .sampling = span->sampling,
        .route = draw->route,
        .n_top = draw->n_top,
        .history = history,
        .slot = span->slot,
        .bias = copy_once(device, memory->biases + (size_t)span->slot * vocab_size, draw->bias,
                          vocab_size * sizeof(float), &slot->has_bias),
        .breakers = copy_once(device, sets, draw->breakers, set_bytes, &slot->has_breakers),
        .spared = copy_once(device, sets + set_words, draw->spared, set_bytes, &slot->has_spared),
    };
}

void ps_gpu_upload_masked_draws(ps_gpu_device *device, const ps_gpu_memory *memory,
                                int32_t vocab_size, ps_gpu_output *outputs, int32_t n_outputs,
                                const ps_token_set *const *masks)
{
    const size_t mask_bytes = ps_gpu_masked_draws_bytes(0, 1, vocab_size);
    size_t size = ps_gpu_masked_draws_bytes(n_outputs, 0, vocab_size);
    for (int32_t i = 0; i < n_outputs; i++) {
        if (!masks[i])
            continue;
        memcpy((char *)outputs + size, masks[i], mask_bytes);
        outputs[i].mask = (const ps_token_set *)((char *)memory->masked_draws + size);
        size += mask_bytes;
    }
    ps_gpu_upload(device, memory->masked_draws, outputs, size);
}
