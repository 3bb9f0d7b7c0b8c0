/* Finds a plan's weights and vectors in a checkpoint and checks them, or makes random ones.
 * Errors are sticky, in the config's `error`. */
#ifndef PS_PLAN_TENSORS_H
#define PS_PLAN_TENSORS_H

#include "format/config.h"
#include "format/safetensors.h"

/* What a checkpoint has in place of a decoder's "model.", and before its "lm_head".
 * Both are NULL unless it has a decoder's embedding. */
typedef struct {
    const char *model, *head;
} ps_name_roots;

ps_name_roots ps_checkpoint_roots(const ps_checkpoint *checkpoint);
/* What follows `root` in a name, or NULL. */
const char *ps_name_below(const char *name, const char *root);
bool ps_name_ends_with(const char *name, const char *ending);

typedef struct {
    const ps_config *config;
    const char *folder;
    const ps_checkpoint *checkpoint; /* NULL for random weights */
    bool *used;                      /* for each tensor of the checkpoint */
    ps_weight_format random_format;
    uint64_t next_seed;
    ps_name_roots roots;
} ps_tensor_source;

/* How a module's tensors hold its [rows, columns]. */
typedef struct {
    int32_t rows, columns;
    int32_t n_stacked; /* above 0, a leading axis of so many matrices */
    bool transposed;   /* floats are stored [columns, rows] */
    bool bare; /* the tensor is MODULE itself, or in MXFP4 MODULE_blocks and MODULE_scales */
} ps_stored_shape;

/* Where random values lie. */
typedef struct {
    float centre, spread;
} ps_random_range;

/* NULL when it is missing, or the weights are random. */
const ps_tensor *ps_source_find(const ps_tensor_source *source, const char *name);
/* MODULE.weight, with MODULE.scales and perhaps MODULE.biases if MLX quantised it, or with
 * MODULE.weight_scale_inv if it is FP8. The part has the rows of all stacked matrices;
 * ps_weight_part_rows and ps_weight_part_turned make one head's of it. */
ps_weight_part ps_source_matrix(ps_tensor_source *source, const char *module,
                                ps_stored_shape stored);
/* Takes only the rows of a whole part that `walk` gives. */
void ps_source_walk(const ps_tensor_source *source, ps_weight_part *part, ps_row_walk walk);
/* Reads [size] floats. A remote checkpoint leaves `values` as they are, here and below. */
void ps_source_vector(ps_tensor_source *source, const char *name, int32_t size,
                      ps_random_range range, float *values);
/* Reads [count, size] floats. */
void ps_source_vectors(ps_tensor_source *source, const char *name, int32_t count, int32_t size,
                       ps_random_range range, float *values);
/* Reads a depthwise convolution as [channels, taps], wherever it has an axis of 1. */
void ps_source_taps(ps_tensor_source *source, const char *name, int32_t channels, int32_t taps,
                    float *values);
/* True of a buffer that old checkpoints saved, and that follows from the config. */
bool ps_source_is_derived(const char *name);
/* Lets the tensors whose names start so go unused. */
void ps_source_pass_over(ps_tensor_source *source, const char *prefix);
/* Likewise all but the decoder's: the towers and projectors of a multimodal model. */
void ps_source_pass_over_towers(ps_tensor_source *source);
/* Refuses a tensor that nothing asked for: the model would run without it, and be wrong. */
void ps_source_check_all_used(const ps_tensor_source *source);

#endif
