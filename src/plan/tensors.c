#include "plan/tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "format/block_types.h"
#include "format/fp8_blocks.h"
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

/* ---- Names ---- */

typedef struct {
    char text[256];
} stored_name;

const char *ps_name_below(const char *name, const char *root)
{
    const size_t size = root ? strlen(root) : 0;
    return root && strncmp(name, root, size) == 0 ? name + size : NULL;
}

bool ps_name_ends_with(const char *name, const char *ending)
{
    const size_t size = strlen(name), ending_size = strlen(ending);
    return size >= ending_size && strcmp(name + size - ending_size, ending) == 0;
}

ps_name_roots ps_checkpoint_roots(const ps_checkpoint *checkpoint)
{
    /* The last two are of a model that was saved without its head. */
    static const ps_name_roots known[] = {{"model.", ""},
                                          {"model.language_model.", ""},
                                          {"model.text_model.", ""},
                                          {"language_model.model.", "language_model."},
                                          {"language_model.", ""},
                                          {"", ""}};
    for (size_t i = 0; checkpoint && i < PS_COUNT(known); i++) {
        stored_name name;
        snprintf(name.text, sizeof name.text, "%sembed_tokens.weight", known[i].model);
        if (ps_checkpoint_find(checkpoint, name.text))
            return known[i];
    }
    return (ps_name_roots){0};
}

/* NAME + SUFFIX as the checkpoint spells it. */
static stored_name name_in(const ps_tensor_source *source, const char *name, const char *suffix)
{
    const ps_name_roots roots = source->roots;
    const char *below = roots.model ? ps_name_below(name, "model.") : NULL;
    const char *root = below ? roots.model : "";
    if (roots.head && ps_name_below(name, "lm_head"))
        root = roots.head;
    stored_name stored;
    snprintf(stored.text, sizeof stored.text, "%s%s%s", root, below ? below : name, suffix);
    return stored;
}

static const ps_tensor *find(const ps_tensor_source *source, const char *name, const char *suffix)
{
    const stored_name stored = name_in(source, name, suffix);
    return source->checkpoint ? ps_checkpoint_find(source->checkpoint, stored.text) : NULL;
}

const ps_tensor *ps_source_find(const ps_tensor_source *source, const char *name)
{
    return find(source, name, "");
}

/* ---- Tensors ---- */

/* The tensor NAME + SUFFIX, marked as used, or NULL after an error. `reason` explains the shape. */
static const ps_tensor *require(ps_tensor_source *source, const char *name, const char *suffix,
                                const int64_t *shape, int32_t rank, const char *reason)
{
    if (failed(source))
        return NULL;
    ps_error *error = source->config->error;
    const ps_tensor *tensor = find(source, name, suffix);
    if (!tensor) {
        ps_error_set(error, PS_ERROR_FORMAT, "%s: tensor %s is missing", source->folder,
                     name_in(source, name, suffix).text);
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

static void require_type(const ps_tensor_source *source, const ps_tensor *tensor, const char *dtype)
{
    if (tensor && strcmp(tensor->dtype, dtype) != 0)
        refuse_type(source, tensor, dtype);
}

static void find_quantized(ps_tensor_source *source, const char *module, ps_stored_shape stored,
                           ps_weight_part *part)
{
    const int32_t columns = stored.columns;
    const stored_name name = name_in(source, module, "");
    const char *scales_suffix = stored.bare ? "_scales" : ".scales";
    const ps_weight_format format = ps_config_quantization(source->config, name.text);
    const bool is_mxfp4 = format.levels == PS_LEVELS_E2M1;
    if (failed(source))
        return;
    if (!format.bits || (stored.bare && !is_mxfp4)) {
        ps_config_fail(source->config, PS_ERROR_FORMAT, "quantization", "the weights have %s%s",
                       name.text, scales_suffix);
        return;
    }
    if (columns % format.group_size) {
        ps_error_set(source->config->error, PS_ERROR_FORMAT,
                     "%s: groups of %d don't divide the %d columns of %s", source->config->path,
                     format.group_size, columns, name.text);
        return;
    }
    char reason[64];
    snprintf(reason, sizeof reason, "the config (%d bits, groups of %d)", format.bits,
             format.group_size);
    ps_stored_shape words = stored, groups = stored;
    words.columns = columns / 32 * format.bits;
    groups.columns = columns / format.group_size;
    const int64_t blocks[] = {stored.n_stacked, stored.rows, groups.columns, format.group_size / 2};
    part->values = stored.bare ? require(source, module, "_blocks", blocks, 4, reason)
                               : require_matrix(source, module, ".weight", words, reason);
    require_type(source, part->values, stored.bare ? "U8" : "U32");
    part->scales = require_matrix(source, module, scales_suffix, groups, reason);
    part->format = format;
    if (is_mxfp4) {
        require_type(source, part->scales, "U8");
        return;
    }
    part->biases = require_matrix(source, module, ".biases", groups, reason);
    const ps_float_type scales = float_type_of(source, part->scales);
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
    part->format = ps_fp8_blocks_format(block, stored.columns);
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
    if (find(source, module, stored.bare ? "_scales" : ".scales")) {
        find_quantized(source, module, stored, &part);
        return part;
    }
    const char *suffix = stored.bare ? "" : ".weight";
    part.transposed_rows = stored.transposed ? stored.rows : 0;
    if (stored.transposed)
        stored = (ps_stored_shape){stored.columns, stored.rows, .n_stacked = stored.n_stacked};
    part.values = require_matrix(source, module, suffix, stored, "the config");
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

void ps_source_walk(const ps_tensor_source *source, ps_weight_part *part, ps_row_walk walk)
{
    if (!walk.counts[0] || failed(source))
        return;
    if (part->walk.counts[0])
        ps_error_set(source->config->error, PS_ERROR_UNSUPPORTED,
                     "%s: tensor %s has its rows in an order that this family doesn't take",
                     part->values->path, part->values->name);
    part->walk = walk;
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

void ps_source_vectors(ps_tensor_source *source, const char *name, int32_t count, int32_t size,
                       ps_random_range range, float *values)
{
    const int64_t shape[] = {count, size};
    if (source->checkpoint)
        read_floats(source, require(source, name, "", shape, 2, "the config"), (size_t)count * size,
                    values);
    else
        ps_random_vector(source->next_seed++, range.centre, range.spread, count * size, values);
}

void ps_source_taps(ps_tensor_source *source, const char *name, int32_t channels, int32_t taps,
                    float *values)
{
    if (!source->checkpoint) {
        ps_random_vector(source->next_seed++, 0, 0.8f, channels * taps, values);
        return;
    }
    const ps_tensor *found = find(source, name, "");
    const int32_t rank = found && found->rank == 2 ? 2 : 3; /* GGUF leaves the axis out */
    const bool taps_first = found && (rank == 2 || (found->rank == 3 && found->shape[2] == 1));
    const int64_t shape[] = {channels, taps_first ? taps : 1, taps_first ? 1 : taps};
    read_floats(source, require(source, name, "", shape, rank, "the config"),
                (size_t)channels * taps, values);
}

/* ---- Tensors that go unused ---- */

bool ps_source_is_derived(const char *name)
{
    for (size_t i = 0; i < PS_COUNT(DERIVED_SUFFIXES); i++)
        if (ps_name_ends_with(name, DERIVED_SUFFIXES[i]))
            return true;
    return false;
}

void ps_source_pass_over(ps_tensor_source *source, const char *prefix)
{
    if (!source->checkpoint)
        return;
    const stored_name stored = name_in(source, prefix, "");
    size_t count;
    const ps_tensor *tensors = ps_checkpoint_tensors(source->checkpoint, &count);
    for (size_t i = 0; i < count; i++)
        source->used[i] |= ps_name_below(tensors[i].name, stored.text) != NULL;
}

void ps_source_pass_over_towers(ps_tensor_source *source)
{
    if (!source->roots.model)
        return;
    const stored_name head = name_in(source, "lm_head.", "");
    size_t count;
    const ps_tensor *tensors = ps_checkpoint_tensors(source->checkpoint, &count);
    for (size_t i = 0; i < count; i++)
        source->used[i] |= !ps_name_below(tensors[i].name, source->roots.model) &&
                           !ps_name_below(tensors[i].name, head.text);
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
