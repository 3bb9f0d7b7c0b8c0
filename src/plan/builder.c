#include "plan/builder.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* gpt-oss-120b's biases take 153 MiB, and the largest models have a tenth of these weights. */
enum { MAX_VECTOR_BYTES = 256 << 20, MAX_WEIGHTS = 1 << 19 };

typedef struct {
    char text[192];
} tensor_name;

static ps_error *error_of(const ps_builder *builder)
{
    return builder->source.config->error;
}

bool ps_builder_failed(const ps_builder *builder)
{
    return error_of(builder)->code != PS_OK;
}

static tensor_name scoped(const ps_builder *builder, const char *module, const char *suffix)
{
    tensor_name name;
    snprintf(name.text, sizeof name.text, "%s%s%s", builder->scope, module, suffix);
    return name;
}

void ps_builder_scope(ps_builder *builder, int32_t layer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(builder->scope, sizeof builder->scope, format, arguments);
    va_end(arguments);
    builder->layer = layer;
}

bool ps_builder_has(const ps_builder *builder, const char *name)
{
    return ps_source_find(&builder->source, name) != NULL;
}

void ps_builder_pass_over(ps_builder *builder, const char *prefix)
{
    ps_source_pass_over(&builder->source, prefix);
}

const ps_tensor *ps_builder_tensor(const ps_builder *builder, const char *name)
{
    const tensor_name whole = scoped(builder, name, "");
    return ps_source_find(&builder->source, whole.text);
}

bool ps_builder_has_module(const ps_builder *builder, const char *module)
{
    const tensor_name name = scoped(builder, module, ".weight");
    return ps_builder_has(builder, name.text);
}

bool ps_builder_has_bias(const ps_builder *builder, const char *module)
{
    const tensor_name name = scoped(builder, module, ".bias");
    return ps_builder_has(builder, name.text);
}

/* ---- The plan's lists ---- */

/* Whether the list at `items` can take one more. */
static bool make_room(ps_builder *builder, void *items, size_t *capacity, int32_t count,
                      size_t item_size)
{
    if (!ps_builder_failed(builder) && !ps_array_reserve(items, capacity, count + 1, item_size))
        (void)PS_FAIL_MEMORY(error_of(builder));
    return !ps_builder_failed(builder);
}

static void add_op(ps_builder *builder, ps_op op)
{
    ps_plan *plan = builder->plan;
    op.layer = builder->layer;
    if (make_room(builder, &plan->ops, &builder->ops_capacity, plan->n_ops, sizeof op))
        plan->ops[plan->n_ops++] = op;
}

int32_t ps_builder_buffer(ps_builder *builder, const char *name, int32_t width)
{
    ps_plan *plan = builder->plan;
    for (int32_t i = 0; i < plan->n_buffers; i++)
        if (plan->buffers[i].width == width && strcmp(plan->buffers[i].name, name) == 0)
            return i;
    if (!make_room(builder, &plan->buffers, &builder->buffers_capacity, plan->n_buffers,
                   sizeof *plan->buffers))
        return PS_NONE;
    plan->buffers[plan->n_buffers] = (ps_activation_buffer){width, name};
    return plan->n_buffers++;
}

ps_weight ps_builder_stack(const ps_weight_part *parts, int32_t n_parts, int32_t columns)
{
    ps_weight weight = {.columns = columns, .format = parts[0].format, .n_parts = n_parts};
    for (int32_t i = 0; i < n_parts; i++) {
        weight.parts[i] = parts[i];
        weight.rows += parts[i].rows;
        weight.format = ps_weight_common_format(weight.format, parts[i].format);
    }
    return weight;
}

int32_t ps_builder_weight(ps_builder *builder, ps_weight weight)
{
    ps_plan *plan = builder->plan;
    if (!ps_builder_failed(builder) && plan->n_weights == MAX_WEIGHTS)
        ps_error_set(error_of(builder), PS_ERROR_UNSUPPORTED,
                     "%s: the model exceeds the limit of %d matrices", builder->source.config->path,
                     MAX_WEIGHTS);
    if (!make_room(builder, &plan->weights, &builder->weights_capacity, plan->n_weights,
                   sizeof weight))
        return PS_NONE;
    plan->weights[plan->n_weights] = weight;
    return plan->n_weights++;
}

void ps_builder_mlx_module(ps_builder *builder, const char *name, ps_mlx_module module)
{
    snprintf(module.name, sizeof module.name, "%s%s", builder->scope, name);
    if (make_room(builder, &builder->mlx_modules, &builder->mlx_modules_capacity,
                  (int32_t)builder->n_mlx_modules, sizeof module))
        builder->mlx_modules[builder->n_mlx_modules++] = module;
}

/* Returns the new vector's values, or NULL after an error. */
static float *add_vector(ps_builder *builder, int32_t size, int32_t *index)
{
    ps_plan *plan = builder->plan;
    *index = PS_NONE;
    builder->vector_bytes += size * sizeof(float);
    if (!ps_builder_failed(builder) && builder->vector_bytes > MAX_VECTOR_BYTES)
        ps_error_set(error_of(builder), PS_ERROR_UNSUPPORTED,
                     "%s: the model's norms and biases exceed the limit of %d MiB",
                     builder->source.config->path, MAX_VECTOR_BYTES >> 20);
    if (!make_room(builder, &plan->vectors, &builder->vectors_capacity, plan->n_vectors,
                   sizeof *plan->vectors))
        return NULL;
    float *values = calloc(PS_MAX(size, 1), sizeof *values);
    if (!values) {
        (void)PS_FAIL_MEMORY(error_of(builder));
        return NULL;
    }
    *index = plan->n_vectors++;
    plan->vectors[*index] = (ps_vector){size, values};
    return values;
}

int32_t ps_builder_constants(ps_builder *builder, const float *values, int32_t size)
{
    int32_t index;
    float *copy = add_vector(builder, size, &index);
    if (copy)
        memcpy(copy, values, size * sizeof *values);
    return index;
}

int32_t ps_builder_vector(ps_builder *builder, const char *name, int32_t size,
                          ps_random_range range)
{
    int32_t index;
    float *values = add_vector(builder, size, &index);
    if (values && name) {
        const tensor_name whole = scoped(builder, name, "");
        ps_source_vector(&builder->source, whole.text, size, range, values);
    }
    return index;
}

int32_t ps_builder_taps(ps_builder *builder, const char *name, int32_t channels, int32_t n_taps)
{
    int32_t index;
    float *values = add_vector(builder, PS_CONV_TAPS * channels, &index);
    float *stored = values ? calloc((size_t)channels * n_taps, sizeof *stored) : NULL;
    if (values && !stored)
        (void)PS_FAIL_MEMORY(error_of(builder));
    if (!stored)
        return index;
    const tensor_name whole = scoped(builder, name, "");
    ps_source_taps(&builder->source, whole.text, channels, n_taps, stored);
    for (int32_t i = 0; i < channels * n_taps; i++)
        values[(PS_CONV_TAPS - n_taps + i % n_taps) * channels + i / n_taps] = stored[i];
    free(stored);
    return index;
}

/* A tensor's leading axis, or 0 for none, and the distance at which its vectors are wanted. */
typedef struct {
    int32_t count, pitch;
} stacking;

/* Writes the module's rows of each vector in the tensor MODULE + SUFFIX. */
static void gather(ps_builder *builder, const ps_module *module, const char *suffix, stacking stack,
                   float centre, float *values)
{
    const tensor_name name = scoped(builder, module->name, suffix);
    const int32_t size = PS_MAX(module->stored_rows, module->rows), count = PS_MAX(stack.count, 1);
    const ps_random_range range = {centre, 0.4f};
    float *stored = calloc((size_t)count * size, sizeof *stored);
    if (!stored) {
        (void)PS_FAIL_MEMORY(error_of(builder));
        return;
    }
    if (stack.count)
        ps_source_vectors(&builder->source, name.text, count, size, range, stored);
    else
        ps_source_vector(&builder->source, name.text, size, range, stored);
    for (size_t i = 0; i < (size_t)count; i++)
        for (int32_t row = 0; row < module->rows; row++)
            values[i * stack.pitch + row] = stored[i * size + ps_walk_row(&module->walk, row)];
    free(stored);
}

/* One vector that holds MODULE + SUFFIX of each module in turn, or zeros if it has no name. */
static int32_t read_vector(ps_builder *builder, const ps_module *modules, int32_t n_modules,
                           const char *suffix, float centre)
{
    int32_t size = 0, index;
    for (int32_t i = 0; i < n_modules; i++)
        size += modules[i].rows;
    float *values = add_vector(builder, size, &index);
    for (int32_t i = 0; values && i < n_modules; values += modules[i++].rows)
        if (modules[i].name)
            gather(builder, &modules[i], suffix, (stacking){0, size}, centre, values);
    return index;
}

int32_t ps_builder_stacked_biases(ps_builder *builder, const ps_module *tensors, int32_t n_tensors,
                                  int32_t count)
{
    int32_t pitch = 0, index;
    for (int32_t i = 0; i < n_tensors; i++)
        pitch += tensors[i].rows;
    float *values = add_vector(builder, count * pitch, &index);
    for (int32_t i = 0; values && i < n_tensors; values += tensors[i++].rows)
        gather(builder, &tensors[i], "", (stacking){count, pitch}, 0, values);
    return index;
}

ps_weight_part ps_builder_part(ps_builder *builder, const char *module, ps_stored_shape stored)
{
    const tensor_name name = scoped(builder, module, "");
    return ps_source_matrix(&builder->source, name.text, stored);
}

static ps_weight_part find_part(ps_builder *builder, ps_module module, int32_t columns,
                                bool transposed)
{
    const ps_stored_shape stored = {PS_MAX(module.stored_rows, module.rows), columns,
                                    .transposed = transposed};
    ps_weight_part part = ps_builder_part(builder, module.name, stored);
    ps_source_walk(&builder->source, &part, module.walk);
    part.rows = module.rows;
    return part;
}

int32_t ps_builder_matrix(ps_builder *builder, const char *module, int32_t rows, int32_t columns)
{
    const ps_weight_part part =
        find_part(builder, (ps_module){module, .rows = rows}, columns, false);
    return ps_builder_weight(builder, ps_builder_stack(&part, 1, columns));
}

static void add_offset(ps_builder *builder, const char *module, int32_t vector, int32_t size)
{
    for (int32_t i = 0; i < size && !ps_builder_failed(builder); i++)
        builder->plan->vectors[vector].values[i] += builder->norm_offset;
    if (!builder->mlx_adds_offset)
        return;
    char name[sizeof builder->scope];
    snprintf(name, sizeof name, "%s.weight", module);
    const ps_mlx_module sums = {
        .n_rows = size, .source = ps_builder_tensor(builder, name), .vector = vector};
    ps_builder_mlx_module(builder, name, sums);
}

ps_norm ps_builder_norm(ps_builder *builder, ps_norm_kind kind, const char *module, int32_t size,
                        float epsilon)
{
    const ps_module named = {module, .rows = size};
    ps_norm norm = {kind, epsilon, read_vector(builder, &named, 1, ".weight", 1), PS_NONE, 1};
    if (kind == PS_NORM_LAYER)
        norm.bias = read_vector(builder, &named, 1, ".bias", 0);
    else if (builder->source.checkpoint && builder->norm_offset != 0)
        add_offset(builder, module, norm.weight, size);
    return norm;
}

ps_norm ps_builder_norm_pair(ps_builder *builder, const char *first, const char *second,
                             int32_t size, float epsilon)
{
    const ps_module halves[] = {{first, .rows = size}, {second, .rows = size}};
    return (ps_norm){PS_NORM_RMS, epsilon, read_vector(builder, halves, 2, ".weight", 1), PS_NONE,
                     2};
}

/* ---- Ops ---- */

/* A norm that was left zeroed must not seem to name vector 0. */
static ps_norm or_none(ps_norm norm)
{
    return norm.kind == PS_NORM_NONE ? (ps_norm){.weight = PS_NONE, .bias = PS_NONE} : norm;
}

void ps_builder_embed(ps_builder *builder, ps_embed_op embed, int32_t output)
{
    add_op(builder, (ps_op){PS_OP_EMBED, "embed", 0, PS_NONE, output, .embed = embed});
}

void ps_builder_attention(ps_builder *builder, ps_attention_op attention, int32_t input,
                          int32_t output)
{
    attention.query_norm = or_none(attention.query_norm);
    attention.key_norm = or_none(attention.key_norm);
    add_op(builder,
           (ps_op){PS_OP_ATTENTION, "attention", 0, input, output, .attention = attention});
}

void ps_builder_latent(ps_builder *builder, ps_latent_op latent, int32_t input, int32_t output)
{
    add_op(builder, (ps_op){PS_OP_LATENT, "attention", 0, input, output, .latent = latent});
}

void ps_builder_indexer(ps_builder *builder, ps_indexer_op indexer, int32_t input)
{
    add_op(builder, (ps_op){PS_OP_INDEXER, "indexer", 0, input, PS_NONE, .indexer = indexer});
}

void ps_builder_keep(ps_builder *builder, ps_norm norm, int32_t input)
{
    add_op(builder, (ps_op){PS_OP_KEEP, "keep", 0, input, PS_NONE, .keep = {norm}});
}

void ps_builder_recall(ps_builder *builder, ps_recall_op recall, int32_t output)
{
    add_op(builder, (ps_op){PS_OP_RECALL, "recall", 0, PS_NONE, output, .recall = recall});
}

void ps_builder_norm_op(ps_builder *builder, ps_norm_op norm, int32_t input, int32_t output)
{
    add_op(builder, (ps_op){PS_OP_NORM, "post_norm", 0, input, output, .norm = norm});
}

void ps_builder_gate(ps_builder *builder, ps_gate_op gate, int32_t input, int32_t output)
{
    add_op(builder, (ps_op){PS_OP_GATE, "gate", 0, input, output, .gate = gate});
}

void ps_builder_mixer(ps_builder *builder, ps_mixer_op mixer, int32_t input, int32_t output)
{
    mixer.head_norm = or_none(mixer.head_norm);
    add_op(builder, (ps_op){PS_OP_MIXER, "ssm", 0, input, output, .mixer = mixer});
}

void ps_builder_experts(ps_builder *builder, ps_experts_op experts, int32_t residual)
{
    add_op(builder, (ps_op){PS_OP_EXPERTS, "experts", 0, residual, residual, .experts = experts});
}

void ps_builder_product(ps_builder *builder, ps_product product)
{
    if (ps_builder_failed(builder))
        return;
    const int32_t columns = builder->plan->buffers[product.input].width;
    ps_weight_part parts[PS_PRODUCT_MAX_MODULES];
    int32_t n_parts = 0;
    for (; n_parts < PS_PRODUCT_MAX_MODULES && product.modules[n_parts].name; n_parts++)
        parts[n_parts] = find_part(builder, product.modules[n_parts], columns, product.transposed);
    for (int32_t i = 0; i < n_parts && product.is_router && !builder->source.checkpoint; i++)
        parts[i].format = ps_weight_float_format(parts[i].format);
    for (int32_t i = 1; i < n_parts && product.first_bias_only; i++)
        product.modules[i].name = NULL;

    ps_product_op op = {or_none(product.norm),
                        .bias = PS_NONE,
                        .activation = product.activation,
                        .gated = product.gated,
                        .accumulate = product.accumulate,
                        .gain = product.gain == 0 ? 1 : product.gain,
                        .precise = product.precise || product.is_router};
    for (int32_t begin = 0, end = 1; begin < n_parts; begin = end++) {
        while (end < n_parts && end - begin < PS_WEIGHT_MAX_PARTS &&
               (product.gated || ps_weight_formats_equal(parts[begin].format, parts[end].format)))
            end++;
        ps_weight weight = ps_builder_stack(parts + begin, end - begin, columns);
        weight.gated = product.gated;
        op.weight = ps_builder_weight(builder, weight);
        if (product.has_bias)
            op.bias = read_vector(builder, product.modules + begin, end - begin, ".bias", 0);
        add_op(builder, (ps_op){PS_OP_PRODUCT, product.role, 0, product.input, product.output,
                                .product = op});
        op.output_column += weight.rows;
    }
}

/* Compares rows spread over two matrices of one shape. Training apart changes every row. Without
 * values, the config's word stands. */
static bool is_copy(ps_builder *builder, const ps_weight *a, const ps_weight *b)
{
    enum { SAMPLES = 16 };
    if (!ps_checkpoint_has_values(builder->source.checkpoint))
        return true;
    const size_t size = a->columns * sizeof(float);
    float *rows = malloc(2 * size);
    if (!rows) {
        (void)PS_FAIL_MEMORY(error_of(builder));
        return false;
    }
    bool same = true;
    for (int32_t i = 0; i < SAMPLES && same; i++) {
        const int32_t row = (int32_t)((int64_t)(a->rows - 1) * i / (SAMPLES - 1));
        same = ps_weight_read_floats(a, row, 1, rows, error_of(builder)) == PS_OK &&
               ps_weight_read_floats(b, row, 1, rows + a->columns, error_of(builder)) == PS_OK &&
               memcmp((const char *)rows, (const char *)rows + size, size) == 0;
    }
    free(rows);
    return same;
}

/* A tied model may store its head anyway. A copy isn't loaded twice, but one that differs from the
 * table is used, as in transformers. */
static int32_t head_weight(ps_builder *builder, int32_t table, bool tied)
{
    if (ps_builder_failed(builder) || (tied && !ps_builder_has(builder, "lm_head.weight")))
        return table;
    const ps_weight *embedding = &builder->plan->weights[table];
    const ps_module module = {"lm_head", .rows = embedding->rows};
    const ps_weight_part part = find_part(builder, module, embedding->columns, false);
    const ps_weight head = ps_builder_stack(&part, 1, embedding->columns);
    if (ps_builder_failed(builder) || (tied && is_copy(builder, embedding, &head)))
        return table;
    return ps_builder_weight(builder, head);
}

static void add_head(ps_builder *builder, int32_t input, ps_product_op head)
{
    add_op(builder, (ps_op){PS_OP_LOGITS, "logits", 0, input, PS_NONE, .product = head});
    add_op(builder, (ps_op){PS_OP_SAMPLE, "sample", .input = PS_NONE, .output = PS_NONE});
}

static void end_target(ps_builder *builder, int32_t table)
{
    if (ps_builder_failed(builder))
        return;
    ps_plan *plan = builder->plan;
    plan->vocab_size = plan->weights[table].rows;
    plan->target.n_ops = plan->n_ops;
    plan->target.n_buffers = plan->n_buffers;
    plan->target.n_weights = plan->n_weights;
    plan->target.n_vectors = plan->n_vectors;
}

void ps_builder_pool(ps_builder *builder, int32_t input, ps_norm norm, int32_t table)
{
    ps_builder_scope(builder, PS_NONE, "%s", "");
    const ps_pool_op pool = {.norm = or_none(norm)};
    add_op(builder, (ps_op){PS_OP_POOL, "pool", 0, input, PS_NONE, .pool = pool});
    end_target(builder, table);
}

void ps_builder_head(ps_builder *builder, int32_t input, ps_norm norm, int32_t table, bool tied,
                     float gain)
{
    if (builder->pools) {
        ps_builder_pass_over(builder, "lm_head.");
        ps_builder_pool(builder, input, norm, table);
        return;
    }
    ps_builder_scope(builder, PS_NONE, "%s", "");
    const ps_product_op head = {or_none(norm),
                                head_weight(builder, table, tied || builder->ties_head),
                                .bias = PS_NONE, .gain = gain, .precise = true};
    add_head(builder, input, head);
    end_target(builder, table);
}

void ps_builder_cap_logits(ps_builder *builder, float limit)
{
    if (ps_builder_failed(builder) || builder->pools)
        return;
    ps_product_op *head = &builder->plan->ops[builder->plan->n_ops - 2].product;
    head->activation = PS_ACTIVATION_SOFTCAP;
    head->limit = limit;
}

void ps_builder_mtp_head(ps_builder *builder, int32_t input, ps_norm norm, bool reuses_choices)
{
    if (ps_builder_failed(builder))
        return;
    ps_plan *plan = builder->plan;
    ps_product_op head = plan->ops[plan->target.n_ops - 2].product;
    head.norm = norm;
    ps_builder_scope(builder, PS_NONE, "%s", "");
    add_head(builder, input, head);
    plan->drafter = PS_DRAFTER_MTP;
    plan->drafter_positions = plan->max_positions;
    plan->drafts_reuse_choices = reuses_choices;
}

ps_status ps_builder_finish(ps_builder *builder, ps_plan **plan)
{
    ps_source_check_all_used(&builder->source);
    if (ps_builder_failed(builder))
        ps_plan_destroy(builder->plan);
    else
        *plan = builder->plan;
    builder->plan = NULL;
    return error_of(builder)->code;
}
