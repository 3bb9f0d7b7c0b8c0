#include "engine/ranks/fingerprint.h"

#include <errno.h>
#include <string.h>

#include "backends/sampling.h"
#include "base/file.h"
#include "base/system.h"
#include "format/checkpoint.h"

/* Each sample may cost a seek, and a model of experts has tens of thousands of matrices. */
enum { MOST_SAMPLES = 512, SAMPLE_BYTES = 256 };

static void add_bytes(uint64_t *hash, const void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += sizeof *hash) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + at, PS_MIN(sizeof word, size - at));
        *hash = ps_sample_mix(*hash + word + 1);
    }
}

/* Members go one by one, since the padding between them may hold anything. */
#define ADD_NUMBERS(hash, ...)                                                                     \
    add_bytes(hash, (const double[]){__VA_ARGS__}, sizeof((const double[]){__VA_ARGS__}))

ps_status ps_fingerprint_program(uint64_t *fingerprint, ps_error *error)
{
    ps_path path = {"the program's file"};
    FILE *file =
        ps_system_program_path(path.text, sizeof path.text) ? fopen(path.text, "rb") : NULL;
    if (!file)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path.text, strerror(errno));
    char block[1 << 14];
    *fingerprint = 0;
    while (!feof(file) && !ferror(file))
        add_bytes(fingerprint, block, fread(block, 1, sizeof block, file));
    const ps_status status =
        ferror(file) ? PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path.text, strerror(errno)) : PS_OK;
    fclose(file);
    return status;
}

/* What a config can change without changing a matrix or a vector. */
static void add_op(uint64_t *hash, const ps_op *op)
{
    ADD_NUMBERS(hash, op->kind, op->layer, op->input, op->output);
    switch (op->kind) {
    case PS_OP_EMBED:
        ADD_NUMBERS(hash, op->embed.gain);
        break;
    case PS_OP_PRODUCT:
    case PS_OP_LOGITS:
        ADD_NUMBERS(hash, op->product.norm.epsilon, op->product.activation, op->product.gain,
                    op->product.limit);
        break;
    case PS_OP_ATTENTION:
        ADD_NUMBERS(hash, op->attention.n_heads, op->attention.n_kv_heads, op->attention.scale,
                    op->attention.window, op->attention.rope_gain);
        break;
    case PS_OP_LATENT:
        ADD_NUMBERS(hash, op->latent.scale, op->latent.top_k, op->latent.rope.gain,
                    op->latent.rope.adjacent);
        break;
    case PS_OP_MIXER:
        ADD_NUMBERS(hash, op->mixer.n_groups, op->mixer.min_step, op->mixer.max_step);
        break;
    case PS_OP_EXPERTS: {
        const ps_expert_rule *rule = &op->experts.rule;
        ADD_NUMBERS(hash, rule->scoring, rule->n_chosen, rule->n_groups, rule->n_kept_groups,
                    rule->normalise, rule->gain, op->experts.limit);
        break;
    }
    default:
        break;
    }
}

static ps_status add_sample(uint64_t *hash, const ps_tensor *tensor, ps_error *error)
{
    char sample[SAMPLE_BYTES];
    const size_t size = PS_MIN(sizeof sample, tensor->size);
    PS_TRY(ps_tensor_read(tensor, (tensor->size - size) / 2, size, sample, error));
    add_bytes(hash, sample, size);
    return PS_OK;
}

ps_status ps_fingerprint_plan(const ps_plan *plan, uint64_t *fingerprint, ps_error *error)
{
    *fingerprint = 0;
    ADD_NUMBERS(fingerprint, plan->vocab_size, plan->max_positions, plan->drafts_reuse_choices);
    for (int32_t i = 0; i < plan->n_ops; i++)
        add_op(fingerprint, &plan->ops[i]);
    for (const ps_vector *each = plan->vectors; each < plan->vectors + plan->n_vectors; each++)
        add_bytes(fingerprint, each->values, each->size * sizeof *each->values);
    for (int32_t i = 0; i < plan->n_weights; i++) {
        const ps_weight *weight = &plan->weights[i];
        ADD_NUMBERS(fingerprint, weight->rows, weight->columns, weight->format.bits,
                    weight->format.group_size, weight->format.type, weight->format.levels);
        if (!ps_weight_is_random(weight) && i % PS_CEIL_DIV(plan->n_weights, MOST_SAMPLES) == 0)
            PS_TRY(add_sample(fingerprint, weight->parts[0].values, error));
    }
    return PS_OK;
}
