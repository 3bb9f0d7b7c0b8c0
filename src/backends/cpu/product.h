/* A product, and the form of its inputs. */
#ifndef PS_BACKENDS_CPU_PRODUCT_H
#define PS_BACKENDS_CPU_PRODUCT_H

#include "backends/cpu/matrix.h"
#include "plan/plan.h"

/* The form in which a product takes its inputs. */
typedef enum {
    PS_CPU_INT8,
    PS_CPU_INT16,
    PS_CPU_FLOAT,
    PS_CPU_BF16, /* with AMX, in place of int8: see simd/amx_inputs.h */
} ps_cpu_input_type;

/* Rounding inputs to int8 costs about what 8-bit weights do, so it is for 4 bits and fewer.
 * docs/cpu.md has the measurements. IQ4's levels take 8 bits, and groups of 16 need half sums. */
static inline ps_cpu_input_type ps_cpu_input_type_of(const ps_weight *weight, bool precise)
{
    const ps_weight_format format = weight->format;
    if (!format.bits || format.type == PS_E4M3)
        return PS_CPU_FLOAT;
    const bool is_coarse = format.bits <= 4 && format.levels != PS_LEVELS_IQ4;
    return is_coarse && format.group_size > 16 && !precise ? PS_CPU_INT8 : PS_CPU_INT16;
}

/* A block of a row's inputs as integers, which follow this header. After int16s comes the sum of
 * the first half's rounded inputs, and in groups of 16 the header has that of the second's. */
typedef struct {
    float scale;
    float sum; /* of the rounded inputs, from the start of the weight's group to this block's end */
} ps_cpu_block_header;

static inline size_t ps_cpu_block_bytes(ps_cpu_input_type type)
{
    if (type == PS_CPU_FLOAT)
        return PS_CPU_BLOCK * sizeof(float);
    if (type == PS_CPU_BF16)
        return sizeof(ps_cpu_block_header) + PS_CPU_BLOCK * sizeof(uint16_t);
    return sizeof(ps_cpu_block_header) +
           (type == PS_CPU_INT8 ? PS_CPU_BLOCK : PS_CPU_BLOCK * sizeof(int16_t) + sizeof(float));
}

static inline size_t ps_cpu_input_row_bytes(ps_cpu_input_type type, int32_t columns)
{
    enum { SPARE_BYTES = 320 }; /* AMX reads 16 rows of a run, however few it has */
    const size_t size = PS_CEIL_DIV(columns, PS_CPU_BLOCK) * ps_cpu_block_bytes(type);
    return type == PS_CPU_BF16 ? PS_ROUND_UP(size, 64) + SPARE_BYTES : size;
}

/* Rows are multiplied in runs that fit the registers: as many of the longest as there are, then
 * powers of two. A row's arithmetic is the same in a run of any length. */
enum { PS_CPU_MAX_RUN = 8, PS_CPU_AMX_RUN = 16 };

static inline int32_t ps_cpu_longest_run(ps_cpu_input_type type)
{
    return type == PS_CPU_BF16 ? PS_CPU_AMX_RUN : PS_CPU_MAX_RUN;
}

/* Columns that can be prepared apart from the rest: whole groups of any weight. */
enum { PS_CPU_SLICE = 128 };

typedef struct {
    const ps_plan *plan;
    const ps_product_op *op;
    const ps_cpu_matrix *matrix;
    ps_cpu_input_type input_type;
    int32_t n_rows;
    float *const *inputs, *const *outputs; /* [n_rows] */
    uint8_t *prepared;                     /* the inputs: [run][block][row of the run] */
    const float *expert_bias;              /* NULL, or the bias where the op has none */
} ps_cpu_product;

#endif
