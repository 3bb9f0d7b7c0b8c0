/* The list of families. */
#include <string.h>

#include "models/family.h"

static const struct {
    const char *model_type;
    ps_family_fn *build;
} FAMILIES[] = {
    {.model_type = "bert", .build = ps_bert_build},
    {.model_type = "camembert", .build = ps_roberta_build},
    {.model_type = "deepseek_v3", .build = ps_deepseek_v3_build},
    {.model_type = "deepseek_v32", .build = ps_deepseek_v32_build},
    {.model_type = "glm_moe_dsa", .build = ps_glm_moe_dsa_build},
    {.model_type = "gpt2", .build = ps_gpt2_build},
    {.model_type = "granitemoehybrid", .build = ps_granite_hybrid_build},
    {.model_type = "llama", .build = ps_llama_build},
    {.model_type = "mistral", .build = ps_mistral_build},
    {.model_type = "mixtral", .build = ps_mixtral_build},
    {.model_type = "nemotron_h", .build = ps_nemotron_h_build},
    {.model_type = "qwen2", .build = ps_qwen2_build},
    {.model_type = "qwen3", .build = ps_qwen3_build},
    {.model_type = "qwen3_moe", .build = ps_qwen3_moe_build},
    {.model_type = "roberta", .build = ps_roberta_build},
    {.model_type = "xlm-roberta", .build = ps_roberta_build},
};

/* NULL after an error. */
static ps_family_fn *find_family(const ps_config *config)
{
    const char *model_type = ps_config_text(config, "model_type", NULL);
    for (size_t i = 0; i < PS_COUNT(FAMILIES); i++)
        if (strcmp(model_type, FAMILIES[i].model_type) == 0)
            return FAMILIES[i].build;
    ps_buffer names = {0};
    for (size_t i = 0; i < PS_COUNT(FAMILIES); i++)
        ps_buffer_printf(&names, "%s%s", i ? ", " : "", FAMILIES[i].model_type);
    ps_config_fail(config, PS_ERROR_UNSUPPORTED, "model_type", "the supported families are %s",
                   names.failed ? "others" : names.data);
    ps_buffer_free(&names);
    return NULL;
}

/* What any family's config can ask for, without a tensor to show it. */
static void refuse_other_attention(const ps_config *config)
{
    static const char *const flags[] = {"add_cross_attention", "is_encoder_decoder",
                                        "use_bidirectional_attention"};
    for (size_t i = 0; i < PS_COUNT(flags); i++)
        if (ps_config_flag(config, flags[i], false))
            ps_config_refuse(config, flags[i]);
    if (!ps_config_flag(config, "is_causal", true))
        ps_config_refuse(config, "is_causal");
    if (ps_config_has(config, "dual_chunk_attention_config"))
        ps_config_refuse(config, "dual_chunk_attention_config");
}

ps_family_fn *ps_family_find(const ps_config *config)
{
    ps_family_fn *family = find_family(config);
    refuse_other_attention(config);
    return family;
}
