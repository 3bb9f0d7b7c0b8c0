#include "plan/builder.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* The largest real models need a tenth of this. */
enum { MAX_VECTOR_BYTES = 256 << 20 };

typedef struct {
    char text[192];
} tensor_name;

static ps_error *error_of(const ps_builder *builder)
{
    return builder->source.config->error;
}

static bool failed(const ps_builder *builder)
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
    return builder->source.checkpoint && ps_checkpoint_find(builder->source.checkpoint, name);
}

/* ---- The plan's lists ---- */

/* Whether the list at `items` can take one more. */
static bool make_room(ps_builder *builder, void *items, size_t *capacity, int32_t count,
                      size_t item_size)
{
    if (!failed(builder) && !ps_array_reserve(items, capacity, count + 1, item_size))
        (void)PS_FAIL_MEMORY(error_of(builder));
    return !failed(builder);
}

static void add_op(ps_builder *builder, ps_op op)
{
    ps_plan *plan = builder->plan;
    op.layer = builder->layer;
    if (make_room(builder, &plan->ops, &builder->ops_capacity, plan->n_ops, sizeof op))
        plan->ops[plan->n_ops++] = op;
}

int32_t ps_builder_buffer(ps_builder *builder, int32_t width)
{
    ps_plan *plan = builder->plan;
    if (!make_room(builder, &plan->buffers, &builder->buffers_capacity, plan->n_buffers,
                   sizeof *plan->buffers))
        return PS_NONE;
    plan->buffers[plan->n_buffers].width = width;
    return plan->n_buffers++;
}

static ps_weight stack(const ps_weight_part *parts, int32_t n_parts, int32_t columns)
{
    ps_weight weight = {.columns = columns, .format = parts[0].format, .n_parts = n_parts};
    for (int32_t i = 0; i < n_parts; i++) {
        weight.parts[i] = parts[i];
        weight.rows += parts[i].rows;
        weight.format = ps_weight_common_format(weight.format, parts[i].format);
    }
    return weight;
}

static int32_t add_weight(ps_builder *builder, ps_weight weight)
{
    ps_plan *plan = builder->plan;
    if (!make_room(builder, &plan->weights, &builder->weights_capacity, plan->n_weights,
                   sizeof weight))
        return PS_NONE;
    plan->weights[plan->n_weights] = weight;
    return plan->n_weights++;
}

/* Returns the new vector's values, or NULL after an error. */
static float *add_vector(ps_builder *builder, int32_t size, int32_t *index)
{
    ps_plan *plan = builder->plan;
    *index = PS_NONE;
    builder->vector_bytes += size * sizeof(float);
    if (!failed(builder) && builder->vector_bytes > MAX_VECTOR_BYTES)
        ps_error_set(error_of(builder), PS_ERROR_UNSUPPORTED,
                     "%s: the model's norms and biases exceed the limit of %d MiB",
                     builder->source.config->path, MAX_VECTOR_BYTES >> 20);
    if (!make_room(builder, &plan->vectors, &builder->vectors_capacity, plan->n_vectors,
                   sizeof *plan->vectors))
        return NULL;
    float *values = malloc(size * sizeof *values);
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

/* One vector that holds MODULE + SUFFIX of each module in turn. */
static int32_t read_vector(ps_builder *builder, const ps_module *modules, int32_t n_modules,
                           const char *suffix, float centre)
{
    int32_t size = 0, index;
    for (int32_t i = 0; i < n_modules; i++)
        size += modules[i].rows;
    float *values = add_vector(builder, size, &index);
    for (int32_t i = 0; values && i < n_modules; values += modules[i++].rows) {
        const tensor_name name = scoped(builder, modules[i].name, suffix);
        ps_source_vector(&builder->source, name.text, modules[i].rows, centre, values);
    }
    return index;
}

static ps_weight_part find_part(ps_builder *builder, ps_module module, int32_t columns,
                                bool transposed)
{
    const tensor_name name = scoped(builder, module.name, "");
    return ps_source_matrix(&builder->source, name.text, module.rows, columns, transposed);
}

int32_t ps_builder_matrix(ps_builder *builder, const char *module, int32_t rows, int32_t columns)
{
    const ps_weight_part part = find_part(builder, (ps_module){module, rows}, columns, false);
    return add_weight(builder, stack(&part, 1, columns));
}

ps_norm ps_builder_norm(ps_builder *builder, ps_norm_kind kind, const char *module, int32_t size,
                        float epsilon)
{
    const ps_module named = {module, size};
    ps_norm norm = {kind, epsilon, read_vector(builder, &named, 1, ".weight", 1), PS_NONE};
    if (kind == PS_NORM_LAYER)
        norm.bias = read_vector(builder, &named, 1, ".bias", 0);
    return norm;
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

void ps_builder_product(ps_builder *builder, ps_product product)
{
    if (failed(builder))
        return;
    const int32_t columns = builder->plan->buffers[product.input].width;
    ps_weight_part parts[PS_WEIGHT_MAX_PARTS];
    int32_t n_parts = 0;
    for (; n_parts < PS_WEIGHT_MAX_PARTS && product.modules[n_parts].name; n_parts++)
        parts[n_parts] = find_part(builder, product.modules[n_parts], columns, product.transposed);

    ps_product_op op = {or_none(product.norm), .bias = PS_NONE, .activation = product.activation,
                        .gated = product.gated, .accumulate = product.accumulate};
    for (int32_t begin = 0, end = 1; begin < n_parts; begin = end++) {
        while (end < n_parts &&
               (product.gated || ps_weight_formats_equal(parts[begin].format, parts[end].format)))
            end++;
        const ps_weight weight = stack(parts + begin, end - begin, columns);
        op.weight = add_weight(builder, weight);
        if (product.has_bias)
            op.bias = read_vector(builder, product.modules + begin, end - begin, ".bias", 0);
        add_op(builder, (ps_op){PS_OP_PRODUCT, product.role, 0, product.input, product.output,
                                .product = op});
        op.output_column += weight.rows;
    }
}

/* Compares rows spread over two matrices of one shape. Training apart changes every row. */
static bool is_copy(ps_builder *builder, const ps_weight *a, const ps_weight *b)
{
    enum { SAMPLES = 16 };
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
    if (failed(builder) || (tied && !ps_builder_has(builder, "lm_head.weight")))
        return table;
    const ps_weight *embedding = &builder->plan->weights[table];
    const ps_module module = {"lm_head", embedding->rows};
    const ps_weight_part part = find_part(builder, module, embedding->columns, false);
    const ps_weight head = stack(&part, 1, embedding->columns);
    if (failed(builder) || (tied && is_copy(builder, embedding, &head)))
        return table;
    return add_weight(builder, head);
}

void ps_builder_head(ps_builder *builder, int32_t input, ps_norm norm, int32_t table, bool tied)
{
    ps_builder_scope(builder, PS_NONE, "%s", "");
    const ps_product_op head = {or_none(norm), head_weight(builder, table, tied), .bias = PS_NONE};
    add_op(builder, (ps_op){PS_OP_LOGITS, "logits", 0, input, PS_NONE, .product = head});
    add_op(builder, (ps_op){PS_OP_SAMPLE, "sample", .input = PS_NONE, .output = PS_NONE});
    if (!failed(builder))
        builder->plan->vocab_size = builder->plan->weights[table].rows;
}

ps_status ps_builder_finish(ps_builder *builder, ps_plan **plan)
{
    ps_source_check_all_used(&builder->source);
    if (failed(builder))
        ps_plan_destroy(builder->plan);
    else
        *plan = builder->plan;
    builder->plan = NULL;
    return error_of(builder)->code;
}
