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
    {.model_type = "gemma3_text", .build = ps_gemma3_build},
    {.model_type = "glm_moe_dsa", .build = ps_glm_moe_dsa_build},
    {.model_type = "gpt2", .build = ps_gpt2_build},
    {.model_type = "gpt_oss", .build = ps_gpt_oss_build},
    {.model_type = "granitemoehybrid", .build = ps_granite_hybrid_build},
    {.model_type = "llama", .build = ps_llama_build},
    {.model_type = "mistral", .build = ps_mistral_build},
    {.model_type = "mixtral", .build = ps_mixtral_build},
    {.model_type = "nemotron_h", .build = ps_nemotron_h_build},
    {.model_type = "phi3", .build = ps_phi3_build},
    {.model_type = "qwen2", .build = ps_qwen2_build},
    {.model_type = "qwen3", .build = ps_qwen3_build},
    {.model_type = "qwen3_5_moe_text", .build = ps_qwen3_5_moe_build},
    {.model_type = "qwen3_5_text", .build = ps_qwen3_5_build},
    {.model_type = "qwen3_moe", .build = ps_qwen3_moe_build},
    {.model_type = "qwen3_next", .build = ps_qwen3_next_build},
    {.model_type = "roberta", .build = ps_roberta_build},
    {.model_type = "xlm-roberta", .build = ps_roberta_build},
};

/* Multimodal models whose config may not name the text part's family, and other names of those. */
static const struct {
    const char *model_type, *family;
} ALIASES[] = {
    {"gemma3", "gemma3_text"},
    {"qwen2_5_vl", "qwen2"},
    {"qwen2_vl", "qwen2"},
    {"qwen3_5", "qwen3_5_text"},
    {"qwen3_5_moe", "qwen3_5_moe_text"},
    {"qwen3_vl", "qwen3"},
    {"qwen3_vl_moe", "qwen3_moe"},
};

static ps_family_fn *family_named(const char *model_type)
{
    for (size_t i = 0; i < PS_COUNT(FAMILIES); i++)
        if (strcmp(model_type, FAMILIES[i].model_type) == 0)
            return FAMILIES[i].build;
    return NULL;
}

/* NULL unless the config is of a model with an alias. */
static const char *alias_of(const ps_config *config)
{
    const char *model_type = ps_config_text(config, "model_type", NULL);
    for (size_t i = 0; i < PS_COUNT(ALIASES); i++)
        if (strcmp(model_type, ALIASES[i].model_type) == 0)
            return ALIASES[i].family;
    return NULL;
}

bool ps_family_is_multimodal(const ps_config *config)
{
    return alias_of(config) || (ps_config_has(config, "text_config") &&
                                !family_named(ps_config_text(config, "model_type", NULL)));
}

/* Some multimodal models have the text part's keys at the top level. */
ps_config ps_family_text_config(const ps_config *config)
{
    const bool is_nested = ps_family_is_multimodal(config) && ps_config_has(config, "text_config");
    return is_nested ? ps_config_child(config, "text_config") : *config;
}

const char *ps_family_model_type(const ps_config *config)
{
    const ps_config text = ps_family_text_config(config);
    const char *alias = alias_of(config);
    return alias ? alias : ps_config_text(&text, "model_type", NULL);
}

static void refuse_family(const ps_config *config)
{
    ps_buffer names = {0};
    for (size_t i = 0; i < PS_COUNT(FAMILIES); i++)
        ps_buffer_printf(&names, "%s%s", i ? ", " : "", FAMILIES[i].model_type);
    ps_config_fail(config, PS_ERROR_UNSUPPORTED, "model_type", "the supported families are %s",
                   names.failed ? "others" : names.data);
    ps_buffer_free(&names);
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

static void build_text_part(ps_builder *builder, const ps_config *config)
{
    const ps_config text = ps_family_text_config(config);
    builder->from_gguf = ps_config_flag(config, "from_gguf", false);
    builder->source.roots = ps_checkpoint_roots(builder->source.checkpoint);
    if (ps_family_is_multimodal(config)) {
        builder->ties_head = ps_config_flag(config, "tie_word_embeddings", false);
        ps_source_pass_over_towers(&builder->source);
    }
    ps_family_fn *family = family_named(ps_family_model_type(config));
    if (family)
        family(builder, &text);
}

ps_family_fn *ps_family_find(const ps_config *config)
{
    const ps_config text = ps_family_text_config(config);
    const bool is_known = family_named(ps_family_model_type(config)) != NULL;
    if (!is_known)
        refuse_family(&text);
    refuse_other_attention(&text);
    return is_known ? build_text_part : NULL;
}
