/* A weight in the layout that the kernels read. docs/cpu.md draws it.
 *
 * A strip is as many rows as a vector has 32-bit lanes, a row in each, so a product needs no sums
 * across lanes. A tile is two strips that are multiplied together. All first strips lie one after
 * another, then all second ones: a Skylake core reads two streams about 8% faster than one. */
#ifndef PS_BACKENDS_CPU_MATRIX_H
#define PS_BACKENDS_CPU_MATRIX_H

#include "format/weight.h"

enum {
    PS_CPU_BLOCK = 32, /* columns that are stored together and share the scale of their inputs */
    PS_CPU_QUADS = PS_CPU_BLOCK / 4, /* a quad is four codes, one in each byte of a lane */
    PS_CPU_UNIT = 2 * PS_CPU_BLOCK,  /* columns whose scales GGUF's formats store together */
};

typedef struct {
    ps_weight_format format;
    int32_t n_outputs; /* rows, or half of them when gated */
    int32_t columns;
    int32_t lanes;
    bool gated; /* a tile's first strip has the gates of its second */
    int32_t n_tiles;
    size_t strip_bytes;
    uint8_t *strips; /* [2, n_tiles] */
} ps_cpu_matrix;

/* A code is split into its low bits, as many as this, and the rest. Both counts divide 8. */
static inline int ps_cpu_low_bits(int bits)
{
    return bits == 3 ? 2 : bits == 5 || bits == 6 ? 4 : bits;
}

/* Bytes of two floats for each row of a strip: two columns, or a group's scale and bias. A group of
 * FP8 has a float32 scale there. */
static inline size_t ps_cpu_pair_bytes(ps_float_type type, int32_t lanes)
{
    return (size_t)lanes * 2 * (type == PS_F32 ? 4 : 2);
}

/* Whether a strip is units, as for most of GGUF's formats, rather than groups or floats. */
static inline bool ps_cpu_has_units(ps_weight_format format)
{
    return format.nested || format.levels != PS_LEVELS_UNSIGNED;
}

/* The vectors that a unit starts with. Unless nested, one has its two scales. Otherwise one has a
 * byte for each factor: scale, bias, scale, bias. Groups of 16 have the four factors of their
 * scales there, and any of their biases in a second one. */
static inline int32_t ps_cpu_factor_vectors(ps_weight_format format)
{
    return format.group_size == 16 && format.levels == PS_LEVELS_UNSIGNED ? 2 : 1;
}

/* From a tile's first strip to its second. */
static inline size_t ps_cpu_half_bytes(const ps_cpu_matrix *matrix)
{
    return matrix->n_tiles * matrix->strip_bytes;
}

static inline int32_t ps_cpu_tile_outputs(const ps_cpu_matrix *matrix)
{
    return matrix->gated ? matrix->lanes : 2 * matrix->lanes;
}

/* Everything but `strips`. */
ps_cpu_matrix ps_cpu_matrix_shape(const ps_weight *weight, int32_t lanes);
/* Working memory that packing one tile takes. */
size_t ps_cpu_matrix_staging_bytes(const ps_cpu_matrix *matrix, const ps_weight *weight);
/* Fills tiles that are still zero. `staging` has room for `n_tiles`. */
ps_status ps_cpu_matrix_pack(const ps_cpu_matrix *matrix, const ps_weight *weight,
                             int32_t first_tile, int32_t n_tiles, void *staging, ps_error *error);
/* Adds a row of a matrix that isn't gated to `sums`, [columns]. */
void ps_cpu_matrix_add_row(const ps_cpu_matrix *matrix, int32_t row, float *sums);

#endif
