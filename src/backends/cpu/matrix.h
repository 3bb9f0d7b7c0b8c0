/* A weight in the layout that the kernels read. docs/cpu.md draws it.
 *
 * A tile is the rows of two vectors, a row in each 32-bit lane, so a product needs no sums across
 * lanes. Tiles lie one after another, and each is read once from start to end. */
#ifndef PS_BACKENDS_CPU_MATRIX_H
#define PS_BACKENDS_CPU_MATRIX_H

#include "format/weight.h"

enum {
    PS_CPU_BLOCK = 32, /* columns that are stored together and share the scale of their inputs */
    PS_CPU_QUADS = PS_CPU_BLOCK / 4, /* a quad is four codes, one in each byte of a lane */
};

typedef struct {
    ps_weight_format format;
    int32_t n_outputs; /* rows, or half of them when gated */
    int32_t columns;
    int32_t lanes;
    bool gated; /* a tile's first vector has the gates of its second */
    int32_t n_tiles;
    size_t tile_bytes;
    uint8_t *tiles;
} ps_cpu_matrix;

/* A code is split into its low bits, as many as this, and the rest. Both counts divide 8. */
static inline int ps_cpu_low_bits(int bits)
{
    return bits == 3 ? 2 : bits == 5 || bits == 6 ? 4 : bits;
}

/* Bytes of one float for each row of a tile: a column, or a group's scales or biases. */
static inline size_t ps_cpu_column_bytes(ps_float_type type, int32_t lanes)
{
    return (size_t)lanes * 2 * (type == PS_F32 ? 4 : 2);
}

static inline int32_t ps_cpu_tile_outputs(const ps_cpu_matrix *matrix)
{
    return matrix->gated ? matrix->lanes : 2 * matrix->lanes;
}

/* Everything but `tiles`. */
ps_cpu_matrix ps_cpu_matrix_shape(const ps_weight *weight, bool gated, int32_t lanes);
/* Working memory that packing one tile takes. */
size_t ps_cpu_matrix_staging_bytes(const ps_cpu_matrix *matrix, const ps_weight *weight);
/* Fills tiles that are still zero. `staging` has room for `n_tiles`. */
ps_status ps_cpu_matrix_pack(const ps_cpu_matrix *matrix, const ps_weight *weight,
                             int32_t first_tile, int32_t n_tiles, void *staging, ps_error *error);
/* Adds a row of a matrix that isn't gated to `sums`, [columns]. */
void ps_cpu_matrix_add_row(const ps_cpu_matrix *matrix, int32_t row, float *sums);

#endif
