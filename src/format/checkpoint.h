/* A model's tensors, whatever files they are in. Files are read with pread and never mapped, so
 * loading doesn't count the model twice in resident memory, and a file that shrinks is an error
 * rather than a signal. */
#ifndef PS_FORMAT_CHECKPOINT_H
#define PS_FORMAT_CHECKPOINT_H

#include "base/memory.h"
#include "format/weight.h"

enum { PS_TENSOR_MAX_RANK = 8 };

struct ps_tensor {
    const char *name;
    const char *dtype; /* as the file spells it: "BF16" */
    int32_t rank;
    int64_t shape[PS_TENSOR_MAX_RANK];
    const char *path;
    int file;              /* negative in a remote checkpoint */
    uint64_t offset, size; /* in bytes; the offset is from the start of the file */
    /* Of a GGUF file: NULL for floats, and the walk that puts its rows in the published order. */
    const ps_block_type *blocks;
    ps_row_walk walk;
};

typedef struct {
    const char *name, *path;
    int file;
} ps_shard;

/* Starts zeroed, from calloc. */
typedef struct ps_checkpoint {
    ps_arena strings;
    ps_shard *shards;
    size_t n_shards, shards_capacity;
    ps_tensor *tensors;
    size_t n_tensors, tensors_capacity;
} ps_checkpoint;

void ps_checkpoint_destroy(ps_checkpoint *checkpoint);
/* False of a remote checkpoint. */
bool ps_checkpoint_has_values(const ps_checkpoint *checkpoint);

/* All tensors, ordered by name. */
const ps_tensor *ps_checkpoint_tensors(const ps_checkpoint *checkpoint, size_t *count);
/* One of them, or NULL. */
const ps_tensor *ps_checkpoint_find(const ps_checkpoint *checkpoint, const char *name);

/* Of one element; 0 for a type that no model here uses. */
uint64_t ps_dtype_bytes(const char *dtype);
const char *ps_float_type_dtype(ps_float_type type);
/* False when the tensor holds none of the three float types. */
bool ps_tensor_float_type(const ps_tensor *tensor, ps_float_type *type);

ps_status ps_tensor_read(const ps_tensor *tensor, uint64_t first_byte, size_t size, void *bytes,
                         ps_error *error);
/* Elements of a tensor of floats, widened to float32. A vector's follow its walk. */
ps_status ps_tensor_read_floats(const ps_tensor *tensor, uint64_t first, size_t count,
                                float *floats, ps_error *error);

/* ---- For the reader of a format ---- */

/* Takes the file, even if it fails. The shard's texts become copies that the checkpoint keeps. */
ps_status ps_checkpoint_add_shard(ps_checkpoint *checkpoint, ps_shard *shard, ps_error *error);
/* Copies its name and type. */
ps_status ps_checkpoint_add(ps_checkpoint *checkpoint, ps_tensor tensor, ps_error *error);
/* After the last tensor, of at least one. Refuses a name that two have. */
ps_status ps_checkpoint_sort(ps_checkpoint *checkpoint, ps_error *error);
void ps_tensors_sort_by_offset(ps_tensor *tensors, size_t count);
/* Exactly `size` bytes. The message doesn't name the file. */
ps_status ps_file_read_at(int file, uint64_t offset, size_t size, void *bytes, ps_error *error);

#endif
