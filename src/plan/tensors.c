#include "plan/tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "format/block_types.h"
#include "format/blocks.h"
#include "format/random.h"

static const char *const DERIVED_SUFFIXES[] = {"rotary_emb.inv_freq", ".attn.bias",
                                               ".attn.masked_bias"};

typedef struct {
    char text[PS_TENSOR_MAX_RANK * 22 + 3];
} shape_text;

static shape_text describe_shape(const int64_t *shape, int32_t rank)
{
    shape_text out = {"["};
    size_t size = 1;
    for (int32_t i = 0; i < rank; i++)
        size += snprintf(out.text + size, sizeof out.text - size, "%s%" PRId64, i ? ", " : "",
                         shape[i]);
    out.text[size] = ']';
    return out;
}

static bool failed(const ps_tensor_source *source)
{
    return source->config->error->code != PS_OK;
}

/* The tensor NAME + SUFFIX, marked as used, or NULL after an error. `reason` explains the shape. */
static const ps_tensor *require(ps_tensor_source *source, const char *name, const char *suffix,
                                const int64_t *shape, int32_t rank, const char *reason)
{
    if (failed(source))
        return NULL;
    ps_error *error = source->config->error;
    char full_name[256];
    snprintf(full_name, sizeof full_name, "%s%s", name, suffix);
    const ps_tensor *tensor = ps_checkpoint_find(source->checkpoint, full_name);
    if (!tensor) {
        ps_error_set(error, PS_ERROR_FORMAT, "%s: tensor %s is missing", source->folder, full_name);
        return NULL;
    }
    if (tensor->rank != rank || memcmp(tensor->shape, shape, rank * sizeof *shape) != 0) {
        ps_error_set(error, PS_ERROR_FORMAT, "%s: tensor %s has shape %s, but %s implies %s",
                     tensor->path, tensor->name, describe_shape(tensor->shape, tensor->rank).text,
                     reason, describe_shape(shape, rank).text);
        return NULL;
    }
    size_t count;
    source->used[tensor - ps_checkpoint_tensors(source->checkpoint, &count)] = true;
    return tensor;
}

static void refuse_type(const ps_tensor_source *source, const ps_tensor *tensor, const char *wanted)
{
    if (!failed(source))
        ps_error_set(source->config->error, PS_ERROR_UNSUPPORTED,
                     "%s: tensor %s has type %.20s, but must be %s", tensor->path, tensor->name,
                     tensor->dtype, wanted);
}

static ps_float_type float_type_of(const ps_tensor_source *source, const ps_tensor *tensor)
{
    ps_float_type type = PS_F32;
    if (tensor && !ps_tensor_float_type(tensor, &type))
        refuse_type(source, tensor, "F32, F16 or BF16");
    return type;
}

/* A tensor of [rows, columns], or of as many of those as are stacked. */
static const ps_tensor *require_matrix(ps_tensor_source *source, const char *module,
                                       const char *suffix, ps_stored_shape stored,
                                       const char *reason)
{
    const int64_t shape[] = {stored.n_stacked, stored.rows, stored.columns};
    const int32_t rank = stored.n_stacked ? 3 : 2;
    return require(source, module, suffix, shape + 3 - rank, rank, reason);
}

static void find_quantized(ps_tensor_source *source, const char *module, ps_stored_shape stored,
                           ps_weight_part *part)
{
    const int32_t columns = stored.columns;
    const ps_weight_format format = ps_config_quantization(source->config, module);
    if (failed(source))
        return;
    if (!format.bits) {
        ps_config_fail(source->config, PS_ERROR_FORMAT, "quantization",
                       "the weights have %s.scales", module);
        return;
    }
    if (columns % format.group_size) {
        ps_error_set(source->config->error, PS_ERROR_FORMAT,
                     "%s: groups of %d don't divide the %d columns of %s", source->config->path,
                     format.group_size, columns, module);
        return;
    }
    char reason[64];
    snprintf(reason, sizeof reason, "the config (%d bits, groups of %d)", format.bits,
             format.group_size);
    ps_stored_shape words = stored, groups = stored;
    words.columns = columns / 32 * format.bits;
    groups.columns = columns / format.group_size;
    part->values = require_matrix(source, module, ".weight", words, reason);
    if (part->values && strcmp(part->values->dtype, "U32") != 0)
        refuse_type(source, part->values, "U32");
    part->scales = require_matrix(source, module, ".scales", groups, reason);
    part->biases = require_matrix(source, module, ".biases", groups, reason);
    const ps_float_type scales = float_type_of(source, part->scales);
    part->format = format;
    part->format.type = float_type_of(source, part->biases) == scales ? scales : PS_F32;
}

static void find_fp8(ps_tensor_source *source, const char *module, ps_stored_shape stored,
                     ps_weight_part *part)
{
    if (strcmp(part->values->dtype, "F8_E4M3") != 0)
        refuse_type(source, part->values, "F8_E4M3, the one kind of FP8 that is implemented");
    const ps_block_shape block = ps_config_fp8_blocks(source->config);
    if (!block.rows) {
        ps_config_fail(source->config, PS_ERROR_FORMAT, "quantization_config",
                       "%s has type F8_E4M3", part->values->name);
        return;
    }
    part->block = block;
    part->format = ps_blocks_format(block, stored.columns);
    char reason[64];
    snprintf(reason, sizeof reason, "the config (blocks of %d by %d)", block.rows, block.columns);
    stored.rows = PS_CEIL_DIV(stored.rows, block.rows);
    stored.columns = PS_CEIL_DIV(stored.columns, block.columns);
    part->scales = require_matrix(source, module, ".weight_scale_inv", stored, reason);
    ps_float_type type;
    if (part->scales && !ps_tensor_float_type(part->scales, &type) &&
        strcmp(part->scales->dtype, "F8_E8M0") != 0)
        refuse_type(source, part->scales, "F32, F16, BF16 or F8_E8M0");
}

ps_weight_part ps_source_matrix(ps_tensor_source *source, const char *module,
                                ps_stored_shape stored)
{
    ps_weight_part part = {.rows = stored.rows * PS_MAX(stored.n_stacked, 1)};
    if (!source->checkpoint) {
        part.seed = source->next_seed++;
        part.format = source->random_format;
        if (!part.format.bits || !ps_format_divides(part.format, stored.columns))
            part.format = ps_weight_float_format(part.format);
        return part;
    }
    char scales[256];
    snprintf(scales, sizeof scales, "%s.scales", module);
    if (ps_checkpoint_find(source->checkpoint, scales)) {
        find_quantized(source, module, stored, &part);
        return part;
    }
    part.transposed_rows = stored.transposed ? stored.rows : 0;
    if (stored.transposed)
        stored = (ps_stored_shape){stored.columns, stored.rows, .n_stacked = stored.n_stacked};
    part.values = require_matrix(source, module, ".weight", stored, "the config");
    if (part.values)
        part.walk = part.values->walk;
    if (part.values && part.values->blocks)
        part.format = part.values->blocks->format;
    else if (part.values && !part.transposed_rows && strncmp(part.values->dtype, "F8", 2) == 0)
        find_fp8(source, module, stored, &part);
    else
        part.format.type = float_type_of(source, part.values);
    return part;
}

static void read_floats(ps_tensor_source *source, const ps_tensor *tensor, size_t count,
                        float *values)
{
    float_type_of(source, tensor);
    if (!failed(source) && ps_checkpoint_has_values(source->checkpoint))
        ps_tensor_read_floats(tensor, 0, count, values, source->config->error);
}

void ps_source_vector(ps_tensor_source *source, const char *name, int32_t size,
                      ps_random_range range, float *values)
{
    const int64_t shape[] = {size};
    if (source->checkpoint)
        read_floats(source, require(source, name, "", shape, 1, "the config"), size, values);
    else
        ps_random_vector(source->next_seed++, range.centre, range.spread, size, values);
}

void ps_source_taps(ps_tensor_source *source, const char *name, int32_t channels, int32_t taps,
                    float *values)
{
    if (!source->checkpoint) {
        ps_random_vector(source->next_seed++, 0, 0.8f, channels * taps, values);
        return;
    }
    const ps_tensor *found = ps_checkpoint_find(source->checkpoint, name);
    const bool is_mlx = found && found->rank == 3 && found->shape[2] == 1;
    const int64_t shape[] = {channels, is_mlx ? taps : 1, is_mlx ? 1 : taps};
    read_floats(source, require(source, name, "", shape, 3, "the config"), (size_t)channels * taps,
                values);
}

bool ps_source_is_derived(const char *name)
{
    for (size_t i = 0; i < PS_COUNT(DERIVED_SUFFIXES); i++) {
        const size_t size = strlen(name), suffix = strlen(DERIVED_SUFFIXES[i]);
        if (size >= suffix && strcmp(name + size - suffix, DERIVED_SUFFIXES[i]) == 0)
            return true;
    }
    return false;
}

void ps_source_check_all_used(const ps_tensor_source *source)
{
    if (!source->checkpoint)
        return;
    size_t count;
    const ps_tensor *tensors = ps_checkpoint_tensors(source->checkpoint, &count);
    for (size_t i = 0; i < count && !failed(source); i++)
        if (!source->used[i] && !ps_source_is_derived(tensors[i].name))
            ps_error_set(source->config->error, PS_ERROR_FORMAT,
                         "%s: tensor %s has no place in the model that the config describes",
                         tensors[i].path, tensors[i].name);
}
