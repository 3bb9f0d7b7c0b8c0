/* GGUF's quantised types. Each stores a row as blocks that hold their scales beside their codes,
 * and each is read as one of weight.h's formats, with the same values. */
#ifndef PS_FORMAT_BLOCK_TYPES_H
#define PS_FORMAT_BLOCK_TYPES_H

#include "format/weight.h"

struct ps_block_type {
    const char *name; /* "Q4_K" */
    uint32_t id;      /* in a GGUF file */
    int32_t block_weights, block_bytes;
    ps_weight_format format;
    /* Writes a byte for each code, and the scales that `to` starts with. */
    void (*decode)(const uint8_t *block, uint8_t *codes, const ps_weight_rows *to);
};

const ps_block_type *ps_block_types(size_t *count);
/* NULL for any other type, floats included. */
const ps_block_type *ps_block_type_by_id(uint32_t id);

/* `count` weights of a tensor of blocks, from `first` on. Both are whole blocks. */
ps_status ps_block_type_read(const ps_tensor *tensor, size_t first, size_t count, ps_weight_rows to,
                             ps_error *error);

/* The scale of PS_LEVELS_E2M1 for a shared exponent. */
float ps_e2m1_scale(uint8_t exponent);

#endif
