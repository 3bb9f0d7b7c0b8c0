/* The records of a GGUF file's tensors, and of its other parts'. */
#include <inttypes.h>
#include <stdlib.h>

#include "format/block_types.h"
#include "format/gguf/header.h"

enum { MAX_TENSORS = 1 << 16, MAX_NAME_BYTES = 128, MAX_RANK = 4, MAX_ALIGNMENT = 1 << 24 };

/* ---- One record ---- */

/* By their ids, the types that block_types.h doesn't have. */
static const char *const OTHER_TYPES[] = {
    [0] = "F32",       [1] = "F16",       [4] = "Q4_2",     [5] = "Q4_3",     [9] = "Q8_1",
    [15] = "Q8_K",     [16] = "IQ2_XXS",  [17] = "IQ2_XS",  [18] = "IQ3_XXS", [19] = "IQ1_S",
    [21] = "IQ3_S",    [22] = "IQ2_S",    [24] = "I8",      [25] = "I16",     [26] = "I32",
    [27] = "I64",      [28] = "F64",      [29] = "IQ1_M",   [30] = "BF16",    [31] = "Q4_0_4_4",
    [32] = "Q4_0_4_8", [33] = "Q4_0_8_8", [34] = "TQ1_0",   [35] = "TQ2_0",   [40] = "NVFP4",
    [41] = "Q1_0",     [42] = "Q2_0",     [43] = "F8_E4M3",
};

static ps_status set_type(ps_tensor *tensor, uint32_t id, ps_error *error)
{
    ps_float_type floats;
    tensor->blocks = ps_block_type_by_id(id);
    tensor->dtype = tensor->blocks               ? tensor->blocks->name
                    : id < PS_COUNT(OTHER_TYPES) ? OTHER_TYPES[id]
                                                 : NULL;
    if (!tensor->dtype)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "its type, number %" PRIu32 ", is unknown", id);
    if (tensor->blocks || ps_tensor_float_type(tensor, &floats))
        return PS_OK;
    size_t count;
    const ps_block_type *types = ps_block_types(&count);
    ps_buffer names = {0};
    for (size_t i = 0; i < count; i++)
        ps_buffer_printf(&names, ", %s", types[i].name);
    ps_error_set(error, PS_ERROR_UNSUPPORTED, "its type is %s, and those supported are %s%s",
                 tensor->dtype, "F32, F16, BF16", names.failed ? " and others" : names.data);
    ps_buffer_free(&names);
    return PS_ERROR_UNSUPPORTED;
}

/* `sizes` are the file's, innermost first. */
static ps_status set_shape(ps_tensor *tensor, const uint64_t *sizes, ps_error *error)
{
    const ps_block_type *blocks = tensor->blocks;
    const uint64_t block_weights = blocks ? blocks->block_weights : 1;
    if (sizes[0] % block_weights)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "its rows of %" PRIu64 " are not whole blocks of %s, which have %" PRIu64,
                       sizes[0], tensor->dtype, block_weights);
    tensor->size = blocks ? (uint64_t)blocks->block_bytes : ps_dtype_bytes(tensor->dtype);
    for (int32_t i = 0; i < tensor->rank; i++) {
        if (sizes[i] == 0 || sizes[i] > INT32_MAX)
            return PS_FAIL(error, PS_ERROR_FORMAT, "one of its sizes is %" PRIu64 ", not 1 to %d",
                           sizes[i], INT32_MAX);
        if (__builtin_mul_overflow(tensor->size, i ? sizes[i] : sizes[i] / block_weights,
                                   &tensor->size))
            return PS_FAIL(error, PS_ERROR_FORMAT, "its size in bytes overflows");
        tensor->shape[tensor->rank - 1 - i] = (int64_t)sizes[i];
    }
    return PS_OK;
}

/* What follows the name. The offset is from the start of the data. */
static ps_status take_record(ps_gguf *gguf, ps_tensor *tensor, ps_error *error)
{
    uint32_t rank, type;
    uint64_t sizes[MAX_RANK] = {1}; /* a scalar becomes a vector */
    PS_TRY(ps_gguf_take(gguf, &rank, sizeof rank, error));
    if (rank > MAX_RANK)
        return PS_FAIL(error, PS_ERROR_FORMAT, "it has %" PRIu32 " axes, and the limit is %d", rank,
                       MAX_RANK);
    tensor->rank = (int32_t)PS_MAX(rank, 1);
    PS_TRY(ps_gguf_take(gguf, sizes, rank * sizeof *sizes, error));
    PS_TRY(ps_gguf_take(gguf, &type, sizeof type, error));
    PS_TRY(ps_gguf_take(gguf, &tensor->offset, sizeof tensor->offset, error));
    PS_TRY(set_type(tensor, type, error));
    return set_shape(tensor, sizes, error);
}

/* ---- One file ---- */

/* The tensors must cover the data, but for the padding after each. Their offsets are then counted
 * from the start of the file. */
static ps_status place(const ps_gguf *gguf, ps_tensor *tensors, size_t count, ps_error *error)
{
    const ps_config metadata = ps_gguf_config(gguf, error);
    const uint64_t alignment =
        ps_config_integer(&metadata, "general.alignment", 32, 1, MAX_ALIGNMENT);
    if (alignment & (alignment - 1))
        ps_config_fail(&metadata, PS_ERROR_FORMAT, "general.alignment", "must be a power of two");
    PS_TRY(error->code);
    ps_tensors_sort_by_offset(tensors, count);
    const uint64_t data_start = PS_ROUND_UP(gguf->n_parsed, alignment);
    uint64_t start = data_start;
    for (ps_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (tensor->offset != start - data_start)
            return PS_FAIL(error, PS_ERROR_FORMAT,
                           "%s: tensor %s %s: its offset is %" PRIu64 ", and %" PRIu64 " is due",
                           tensor->path, tensor->name,
                           tensor->offset < start - data_start ? "overlaps the one before it"
                                                               : "leaves a gap",
                           tensor->offset, start - data_start);
        if (start > gguf->file_size || tensor->size > gguf->file_size - start)
            return PS_FAIL(error, PS_ERROR_FORMAT,
                           "%s: the file is truncated: it has %" PRIu64
                           " bytes, and tensor %s takes %" PRIu64 " from %" PRIu64 " on",
                           tensor->path, gguf->file_size, tensor->name, tensor->size, start);
        tensor->offset = start;
        start = PS_ROUND_UP(start + tensor->size, alignment);
    }
    if (start < gguf->file_size)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: the file is too long: it has %" PRIu64
                       " bytes, and its header says %" PRIu64,
                       gguf->path.text, gguf->file_size, start);
    return PS_OK;
}

static ps_status add_records(ps_checkpoint *checkpoint, ps_gguf *gguf, ps_error *error)
{
    const size_t first = checkpoint->n_tensors;
    if (gguf->n_tensors > MAX_TENSORS - first)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: counts %" PRIu64 " tensors, and a model's limit is %d", gguf->path.text,
                       gguf->n_tensors, MAX_TENSORS);
    ps_shard shard = {"", gguf->path.text, gguf->file};
    ps_status status = PS_OK;
    for (uint64_t i = 0; i < gguf->n_tensors && status == PS_OK; i++) {
        char name[MAX_NAME_BYTES];
        ps_tensor tensor = {.name = name, .file = shard.file};
        if (ps_gguf_take_name(gguf, name, sizeof name, error) != PS_OK)
            return ps_error_prefix(error, "%s: tensor %" PRIu64 " of %" PRIu64, shard.path, i + 1,
                                   gguf->n_tensors);
        if (take_record(gguf, &tensor, error) != PS_OK)
            return ps_error_prefix(error, "%s: tensor %s", shard.path, name);
        status = ps_checkpoint_add(checkpoint, tensor, error);
    }
    if (status != PS_OK || gguf->n_tensors == 0)
        return status;
    gguf->file = -1;
    PS_TRY(ps_checkpoint_add_shard(checkpoint, &shard, error));
    for (size_t i = first; i < checkpoint->n_tensors; i++)
        checkpoint->tensors[i].path = shard.path;
    return place(gguf, checkpoint->tensors + first, gguf->n_tensors, error);
}

/* ---- The parts ---- */

typedef struct {
    int32_t index, n_parts, n_tensors; /* the index is from 0, and the tensors are all parts' */
} split;

/* A file that was merged again counts 0 parts. */
static ps_status read_split(const ps_gguf *gguf, split *part, ps_error *error)
{
    const ps_config metadata = ps_gguf_config(gguf, error);
    *part = (split){.n_parts = ps_config_integer(&metadata, "split.count", 1, 0, 99999)};
    if (part->n_parts > 1) {
        part->index = ps_config_integer(&metadata, "split.no", PS_REQUIRED, 0, part->n_parts - 1);
        part->n_tensors =
            ps_config_integer(&metadata, "split.tensors.count", PS_REQUIRED, 0, MAX_TENSORS);
    }
    return error->code;
}

static ps_status add_part(ps_checkpoint *checkpoint, ps_gguf *gguf, split due, ps_error *error)
{
    split found;
    PS_TRY(read_split(gguf, &found, error));
    if (found.index != due.index || found.n_parts != due.n_parts ||
        found.n_tensors != due.n_tensors)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: it is part %d of %d with %d tensors in all, but the first part wants "
                       "%d of %d with %d",
                       gguf->path.text, found.index + 1, PS_MAX(found.n_parts, 1), found.n_tensors,
                       due.index + 1, due.n_parts, due.n_tensors);
    return add_records(checkpoint, gguf, error);
}

static ps_status add_parts(ps_checkpoint *checkpoint, ps_gguf *first, ps_error *error)
{
    const char *path = first->path.text;
    split due;
    int32_t number;
    PS_TRY(read_split(first, &due, error));
    if (due.n_parts <= 1)
        return add_records(checkpoint, first, error);
    if (due.index > 0 || ps_gguf_name_parts(path, &number) != due.n_parts || number != 1)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: it is part %d of %d, and the model is opened by its first part, whose "
                       "name must end in -00001-of-%05d.gguf",
                       path, due.index + 1, due.n_parts, due.n_parts);
    PS_TRY(add_records(checkpoint, first, error));
    for (due.index = 1; due.index < due.n_parts; due.index++) {
        const ps_path name = ps_gguf_part_name(first->name, due.index + 1);
        ps_gguf *gguf;
        PS_TRY(ps_gguf_open_part(name.text, first->remote, &gguf, error));
        const ps_status status = add_part(checkpoint, gguf, due, error);
        ps_gguf_destroy(gguf);
        PS_TRY(status);
    }
    if (checkpoint->n_tensors != (size_t)due.n_tensors)
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "%s: split.tensors.count is %d, but the parts have %zu tensors", path,
                       due.n_tensors, checkpoint->n_tensors);
    return PS_OK;
}

ps_status ps_gguf_open_tensors(ps_gguf *gguf, ps_checkpoint **checkpoint, ps_error *error)
{
    *checkpoint = NULL;
    ps_checkpoint *opened = calloc(1, sizeof *opened);
    if (!opened)
        return PS_FAIL_MEMORY(error);
    ps_status status = add_parts(opened, gguf, error);
    if (status == PS_OK && opened->n_tensors == 0)
        status = PS_FAIL(error, PS_ERROR_FORMAT, "%s: holds no tensors", gguf->path.text);
    if (status == PS_OK)
        status = ps_checkpoint_sort(opened, error);
    if (status == PS_OK)
        *checkpoint = opened;
    else
        ps_checkpoint_destroy(opened);
    return status;
}
