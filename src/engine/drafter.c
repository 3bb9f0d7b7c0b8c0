#include "engine/drafter.h"

#include <string.h>

#include "engine/wanted_model.h"

static ps_status choose(const ps_settings *settings, const ps_plan *plan,
                        ps_speculation *speculation, ps_error *error)
{
    ps_speculate drafter = (ps_speculate)settings->speculate;
    if (ps_plan_pool(plan)) { /* it draws no token */
        *speculation = (ps_speculation){.drafter = PS_SPECULATE_OFF};
        return PS_OK;
    }
    if (drafter == PS_SPECULATE_AUTO)
        drafter = settings->draft_model             ? PS_SPECULATE_DRAFT
                  : plan->drafter == PS_DRAFTER_MTP ? PS_SPECULATE_MTP
                                                    : PS_SPECULATE_OFF;
    if (settings->draft_min > settings->draft_max)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "--draft-min %d is above --draft-max %d",
                       (int)settings->draft_min, (int)settings->draft_max);
    if (drafter == PS_SPECULATE_MTP && plan->drafter != PS_DRAFTER_MTP)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "--speculate mtp: this model has no multi-token-prediction layer; "
                       "try --speculate lookup or --draft-model");
    if (drafter == PS_SPECULATE_DRAFT && !settings->draft_model)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "--speculate draft needs a --draft-model");
    if (settings->draft_model && drafter != PS_SPECULATE_DRAFT && drafter != PS_SPECULATE_OFF)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "--draft-model goes only with --speculate draft");
    if (settings->bench_acceptance.is_set && drafter != PS_SPECULATE_MTP &&
        drafter != PS_SPECULATE_DRAFT)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "--acceptance needs --speculate mtp or a --draft-model");
    if (drafter == PS_SPECULATE_OFF || settings->draft_max == 0)
        *speculation = (ps_speculation){.drafter = PS_SPECULATE_OFF};
    else
        *speculation = (ps_speculation){drafter, (int32_t)settings->draft_min,
                                        (int32_t)settings->draft_max, settings->bench_acceptance};
    return PS_OK;
}

/* Models of one family often differ in their special tokens, and in how many ids they leave spare.
 * A draft is only a guess, so neither matters. */
static ps_status compare_tokens(const ps_tokenizer *target, const ps_tokenizer *draft,
                                ps_error *error)
{
    const int32_t size = PS_MIN(ps_tokenizer_size(target), ps_tokenizer_size(draft));
    ps_buffer bytes = {0};
    int32_t id = 0;
    for (; id < size; id++) {
        if (ps_tokenizer_is_special(target, id) || ps_tokenizer_is_special(draft, id))
            continue;
        ps_buffer_truncate(&bytes, 0);
        ps_tokenizer_token_bytes(target, id, &bytes);
        const size_t length = bytes.size;
        ps_tokenizer_token_bytes(draft, id, &bytes);
        if (bytes.size != 2 * length ||
            (length > 0 && memcmp(bytes.data, bytes.data + length, length) != 0))
            break;
    }
    const bool failed = bytes.failed;
    ps_buffer_free(&bytes);
    if (failed)
        return PS_FAIL_MEMORY(error);
    if (id < size)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "the draft model has another vocabulary: its token %d differs", id);
    return PS_OK;
}

static ps_status open_draft_model(ps_engine *engine, const ps_settings *settings, bool only_plan,
                                  ps_error *error)
{
    ps_path folder;
    ps_tokenizer *tokenizer;
    const ps_wanted_model wanted = {settings->draft_model, .is_draft = true,
                                    .only_plan = only_plan};
    PS_TRY(ps_wanted_model_open(settings, wanted, &engine->draft_model, &folder, error));
    if (!engine->tokenizer || settings->config)
        return PS_OK;
    PS_TRY(ps_tokenizer_load(folder.text, &tokenizer, error));
    const ps_status status = compare_tokens(engine->tokenizer, tokenizer, error);
    ps_tokenizer_destroy(tokenizer);
    return status;
}

ps_status ps_drafter_open(ps_engine *engine, const ps_settings *settings, bool only_plan,
                          ps_error *error)
{
    ps_plan *plan = ps_model_edit_plan(engine->model);
    PS_TRY(choose(settings, plan, &engine->speculation, error));
    if (engine->speculation.drafter != PS_SPECULATE_MTP)
        ps_plan_drop_drafter(plan);
    if (engine->speculation.drafter != PS_SPECULATE_DRAFT)
        return PS_OK;
    PS_TRY(open_draft_model(engine, settings, only_plan, error));
    ps_plan *other = ps_model_edit_plan(engine->draft_model);
    if (ps_plan_pool(other))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "--draft-model %s embeds or scores texts, and can't draft tokens",
                       settings->draft_model);
    ps_plan_drop_drafter(other);
    return ps_plan_add_drafter(plan, other, error);
}
