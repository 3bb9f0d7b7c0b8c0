#include "models/pooling.h"

#include <string.h>

#include "base/file.h"
#include "base/setting.h"
#include "models/modules.h"
#include "plan/drafting.h"

#define TEMPLATE_KEY "rerank_template" /* from a GGUF file */

/* What other tasks left in a checkpoint. */
static const char *const HEADS[] = {"pooler.", "bert.pooler.", "roberta.pooler.", "classifier.",
                                    "cls.",    "lm_head.",     "qa_outputs.",     "score."};

static ps_pooling_choice choice_of(ps_pooling pooling)
{
    return pooling == PS_POOLING_FIRST  ? PS_POOL_CLS
           : pooling == PS_POOLING_MEAN ? PS_POOL_MEAN
                                        : PS_POOL_LAST;
}

/* PS_POOL_AUTO if it says nothing. */
static ps_pooling_choice checkpoints_choice(const ps_builder *builder, const ps_config *config,
                                            const ps_modules *modules)
{
    /* From a GGUF file. A published config may use the key for something else. */
    const char *word = ps_json_get_string(config->object, "pooling");
    const int named = word ? ps_name_index(PS_POOL_WORDS, word) : -1;
    if (named > PS_POOL_AUTO)
        return (ps_pooling_choice)named;
    if (ps_modules_have_pooling(modules))
        return choice_of(ps_modules_pooling(modules));
    const char *architecture = ps_family_word(ps_json_get(config->object, "architectures"), 0);
    const bool classifies = ps_name_ends_with(architecture, "ForSequenceClassification") ||
                            ps_builder_has(builder, "classifier.out_proj.weight");
    return classifies ? PS_POOL_RANK : PS_POOL_AUTO;
}

/* The defaults are sentence-transformers'. */
static ps_pooling pooling_of(ps_pooling_choice choice, bool is_encoder)
{
    switch (choice) {
    case PS_POOL_MEAN:
        return PS_POOLING_MEAN;
    case PS_POOL_CLS:
        return PS_POOLING_FIRST;
    case PS_POOL_LAST:
        return PS_POOLING_LAST;
    case PS_POOL_RANK:
        return is_encoder ? PS_POOLING_FIRST : PS_POOLING_LAST;
    default:
        return is_encoder ? PS_POOLING_MEAN : PS_POOLING_LAST;
    }
}

/* ---- A reranker's head ---- */

static bool has_weight(const ps_builder *builder, const char *module)
{
    return ps_builder_has(builder, ps_family_name("%s.weight", module).text);
}

/* False after an error. */
static bool check_head(const ps_builder *builder, const char *hidden, const char *last,
                       int32_t n_labels)
{
    const ps_tensor_source *source = &builder->source;
    if (ps_builder_failed(builder) || !source->checkpoint)
        return !ps_builder_failed(builder);
    const ps_tensor *tensor =
        ps_checkpoint_find(source->checkpoint, ps_family_name("%s.weight", last).text);
    if (!tensor)
        ps_error_set(source->config->error, PS_ERROR_UNSUPPORTED,
                     "%s: the model can't rerank, since it has no classifier (%s.weight)",
                     source->folder, last);
    else if (tensor->rank == 2 && tensor->shape[0] != n_labels)
        ps_error_set(source->config->error, PS_ERROR_UNSUPPORTED,
                     "%s: the classifier has %lld labels, but a reranker's has one; with --pooling "
                     "the model embeds instead",
                     source->folder, (long long)tensor->shape[0]);
    else if (hidden && !has_weight(builder, hidden))
        ps_error_set(source->config->error, PS_ERROR_FORMAT,
                     "%s: the layer before the classifier is missing, as llama.cpp's converter "
                     "leaves out BERT's pooler; use the safetensors checkpoint",
                     source->folder);
    return !ps_builder_failed(builder);
}

static void read_question(const ps_config *config, ps_readout *readout)
{
    static const char query_mark[] = "{query}", document_mark[] = "{document}";
    const char *text = ps_config_text(config, TEMPLATE_KEY, NULL);
    const char *query = strstr(text, query_mark);
    const char *document = query ? strstr(query, document_mark) : NULL;
    if (!document) {
        ps_config_fail(config, PS_ERROR_FORMAT, TEMPLATE_KEY, "it must have %s, and then %s",
                       query_mark, document_mark);
        return;
    }
    const char *between = query + strlen(query_mark);
    readout->question[0] = strndup(text, query - text);
    readout->question[1] = strndup(between, document - between);
    readout->question[2] = strdup(document + strlen(document_mark));
    if (!readout->question[0] || !readout->question[1] || !readout->question[2])
        (void)PS_FAIL_MEMORY(config->error);
}

static void add_head(ps_builder *builder, bool is_encoder, ps_readout *readout)
{
    const char *hidden = NULL, *last = "score";
    if (has_weight(builder, "classifier.out_proj")) {
        hidden = is_encoder ? "classifier.dense" : NULL;
        last = "classifier.out_proj";
    } else if (is_encoder) {
        hidden = has_weight(builder, "bert.pooler.dense") ? "bert.pooler.dense" : "pooler.dense";
        last = "classifier";
    }
    const ps_config *config = builder->source.config;
    const bool answers = !is_encoder && ps_config_has(config, TEMPLATE_KEY);
    const int32_t n_labels = answers ? 2 : 1; /* "yes" and "no" */
    if (!check_head(builder, hidden, last, n_labels))
        return;
    if (hidden)
        ps_readout_add_dense(readout, &builder->source, hidden, readout->size, true,
                             PS_READOUT_TANH);
    ps_readout_add_dense(readout, &builder->source, last, n_labels, is_encoder,
                         PS_READOUT_IDENTITY);
    if (answers) {
        ps_readout_add_difference(readout, config);
        read_question(config, readout);
    }
}

/* ---- The whole ---- */

static void add_layers(ps_builder *builder, const ps_modules *modules, ps_pooling_choice choice,
                       bool is_encoder, ps_readout *readout)
{
    const ps_config *config = builder->source.config;
    if (choice == PS_POOL_RANK)
        add_head(builder, is_encoder, readout);
    else
        ps_modules_add_layers(modules, readout);
    readout->ranks =
        choice == PS_POOL_RANK || (ps_modules_are_cross_encoder(modules) && readout->size == 1);
    if (readout->ranks)
        ps_modules_add_scoring(modules, config, readout);
    for (size_t i = 0; i < PS_COUNT(HEADS); i++)
        ps_builder_pass_over(builder, HEADS[i]);
}

static bool sees_ahead(const ps_plan *plan)
{
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == PS_OP_ATTENTION && op->attention.bidirectional)
            return true;
    return false;
}

/* Of a plan that is built and pools. */
static ps_readout *finish(ps_builder *builder, const ps_modules *modules, ps_pooling_choice choice)
{
    const ps_config *config = builder->source.config;
    ps_plan *plan = builder->plan;
    ps_plan_drop_drafter(plan);
    ps_op *pool = &plan->ops[plan->n_ops - 1];
    const bool is_encoder = sees_ahead(plan);
    pool->pool.pooling = pooling_of(choice, is_encoder);

    ps_readout *readout = ps_readout_create(plan->buffers[pool->input].width);
    if (!readout) {
        (void)PS_FAIL_MEMORY(config->error);
        return NULL;
    }
    add_layers(builder, modules, choice, is_encoder, readout);
    const int32_t meant_length = ps_modules_read_usage(modules, readout);
    readout->skips_prompts &= pool->pool.pooling != PS_POOLING_LAST;
    /* A user may ask for a longer context, as far as the model has positions. */
    const int32_t length = PS_MAX(meant_length, builder->stretch.context);
    plan->max_positions = PS_MIN(plan->max_positions, length);
    return readout;
}

ps_readout *ps_pooling_build(ps_builder *builder, const ps_config *config, ps_family_fn *family,
                             ps_pooling_wish wish)
{
    const ps_tensor_source *source = &builder->source;
    const bool has_files = wish.choice != PS_POOL_NONE && source->checkpoint &&
                           ps_checkpoint_has_values(source->checkpoint) &&
                           ps_path_is_folder(source->folder);
    ps_modules modules = ps_modules_open(has_files ? source->folder : NULL, config->error);
    const ps_pooling_choice choice = wish.choice == PS_POOL_AUTO
                                         ? checkpoints_choice(builder, config, &modules)
                                         : (ps_pooling_choice)wish.choice;
    builder->pools = choice != PS_POOL_NONE && (choice != PS_POOL_AUTO || wish.must_pool);
    family(builder, config);

    const ps_plan *plan = builder->plan;
    const bool pools = !ps_builder_failed(builder) && ps_plan_count(plan, PS_OP_POOL) > 0;
    if (!ps_builder_failed(builder) && choice == PS_POOL_NONE && (pools || wish.must_pool))
        ps_error_set(
            config->error, PS_ERROR_ARGUMENT,
            "%s: the model can only pool here, so it can't be a draft or have --pooling none; "
            "a vector for each token is not implemented",
            config->path);
    ps_readout *readout =
        pools && !ps_builder_failed(builder) ? finish(builder, &modules, choice) : NULL;
    ps_modules_close(&modules);
    return readout;
}
