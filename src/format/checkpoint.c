#include "format/checkpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read as they are stored");

enum { MAX_SHARDS = 4096 };

/* ---- Tensors ---- */

uint64_t ps_dtype_bytes(const char *dtype)
{
    if (strcmp(dtype, "F8_E4M3") == 0 || strcmp(dtype, "F8_E8M0") == 0)
        return 1;
    if (strcmp(dtype, "F32") == 0 || strcmp(dtype, "U32") == 0)
        return 4;
    return strcmp(dtype, "F16") == 0 || strcmp(dtype, "BF16") == 0 ? 2 : 0;
}

ps_status ps_file_read_at(int file, uint64_t offset, size_t size, void *bytes, ps_error *error)
{
    for (size_t done = 0; done < size;) {
        const ssize_t count =
            pread(file, (char *)bytes + done, size - done, (off_t)(offset + done));
        if (count == 0)
            return PS_FAIL(error, PS_ERROR_FORMAT, "the file is truncated");
        if (count < 0 && errno != EINTR)
            return PS_FAIL(error, PS_ERROR_FILE, "%s", strerror(errno));
        done += count > 0 ? (size_t)count : 0;
    }
    return PS_OK;
}

ps_status ps_tensor_read(const ps_tensor *tensor, uint64_t first_byte, size_t size, void *bytes,
                         ps_error *error)
{
    const ps_status status =
        ps_file_read_at(tensor->file, tensor->offset + first_byte, size, bytes, error);
    if (status != PS_OK)
        ps_error_prefix(error, "%s", tensor->path);
    return status;
}

const char *ps_float_type_dtype(ps_float_type type)
{
    return type == PS_F32 ? "F32" : type == PS_F16 ? "F16" : "BF16";
}

bool ps_tensor_float_type(const ps_tensor *tensor, ps_float_type *type)
{
    for (ps_float_type candidate = PS_F32; candidate <= PS_BF16; candidate++)
        if (strcmp(tensor->dtype, ps_float_type_dtype(candidate)) == 0) {
            *type = candidate;
            return true;
        }
    return false;
}

static ps_status read_stored_floats(const ps_tensor *tensor, uint64_t first, size_t count,
                                    float *floats, ps_error *error)
{
    ps_float_type type = PS_F32;
    ps_tensor_float_type(tensor, &type);
    if (type == PS_F32)
        return ps_tensor_read(tensor, first * 4, count * 4, floats, error);
    uint16_t halves[8192];
    for (size_t done = 0; done < count; done += PS_COUNT(halves)) {
        const size_t n = PS_MIN(count - done, PS_COUNT(halves));
        PS_TRY(ps_tensor_read(tensor, (first + done) * 2, n * 2, halves, error));
        ps_floats_widen(type, halves, n, floats + done);
    }
    return PS_OK;
}

ps_status ps_tensor_read_floats(const ps_tensor *tensor, uint64_t first, size_t count,
                                float *floats, ps_error *error)
{
    if (tensor->rank != 1 || !tensor->walk.counts[0])
        return read_stored_floats(tensor, first, count, floats, error);
    for (size_t i = 0; i < count; i++)
        PS_TRY(read_stored_floats(tensor, ps_walk_row(&tensor->walk, (int64_t)(first + i)), 1,
                                  floats + i, error));
    return PS_OK;
}

static int compare_spans(const void *left, const void *right)
{
    const ps_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->size > b->size) - (a->size < b->size);
}

void ps_tensors_sort_by_offset(ps_tensor *tensors, size_t count)
{
    qsort(tensors, count, sizeof *tensors, compare_spans);
}

/* ---- The checkpoint ---- */

static const char *keep(ps_checkpoint *checkpoint, const char *text)
{
    return ps_arena_copy(&checkpoint->strings, text, strlen(text));
}

ps_status ps_checkpoint_add_shard(ps_checkpoint *checkpoint, ps_shard *shard, ps_error *error)
{
    const ps_shard kept = {keep(checkpoint, shard->name), keep(checkpoint, shard->path),
                           shard->file};
    if (checkpoint->n_shards < MAX_SHARDS && kept.name && kept.path &&
        ps_array_reserve(&checkpoint->shards, &checkpoint->shards_capacity,
                         checkpoint->n_shards + 1, sizeof kept)) {
        *shard = checkpoint->shards[checkpoint->n_shards++] = kept;
        return PS_OK;
    }
    if (shard->file >= 0)
        close(shard->file);
    if (checkpoint->n_shards < MAX_SHARDS)
        return PS_FAIL_MEMORY(error);
    return PS_FAIL(error, PS_ERROR_FORMAT, "%s: more than %d shards", shard->path, MAX_SHARDS);
}

ps_status ps_checkpoint_add(ps_checkpoint *checkpoint, ps_tensor tensor, ps_error *error)
{
    tensor.name = keep(checkpoint, tensor.name);
    tensor.dtype = keep(checkpoint, tensor.dtype);
    if (!tensor.name || !tensor.dtype ||
        !ps_array_reserve(&checkpoint->tensors, &checkpoint->tensors_capacity,
                          checkpoint->n_tensors + 1, sizeof tensor))
        return PS_FAIL_MEMORY(error);
    checkpoint->tensors[checkpoint->n_tensors++] = tensor;
    return PS_OK;
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const ps_tensor *)left)->name, ((const ps_tensor *)right)->name);
}

ps_status ps_checkpoint_sort(ps_checkpoint *checkpoint, ps_error *error)
{
    ps_tensor *tensors = checkpoint->tensors;
    qsort(tensors, checkpoint->n_tensors, sizeof *tensors, compare_names);
    for (size_t i = 1; i < checkpoint->n_tensors; i++)
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0)
            return PS_FAIL(error, PS_ERROR_FORMAT, "%s: tensor %s is there twice", tensors[i].path,
                           tensors[i].name);
    return PS_OK;
}

void ps_checkpoint_destroy(ps_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->n_shards; i++)
        if (checkpoint->shards[i].file >= 0)
            close(checkpoint->shards[i].file);
    free(checkpoint->shards);
    free(checkpoint->tensors);
    ps_arena_free(&checkpoint->strings);
    free(checkpoint);
}

bool ps_checkpoint_has_values(const ps_checkpoint *checkpoint)
{
    return checkpoint->shards[0].file >= 0;
}

const ps_tensor *ps_checkpoint_tensors(const ps_checkpoint *checkpoint, size_t *count)
{
    *count = checkpoint->n_tensors;
    return checkpoint->tensors;
}

const ps_tensor *ps_checkpoint_find(const ps_checkpoint *checkpoint, const char *name)
{
    const ps_tensor key = {.name = name};
    return bsearch(&key, checkpoint->tensors, checkpoint->n_tensors, sizeof key, compare_names);
}
