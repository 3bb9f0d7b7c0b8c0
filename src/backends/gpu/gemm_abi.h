/* The calls of hipBLASLt that gemm.c makes, as ROCm 6 and 7 declare them. Each gives 0 or a fault.
 * Matrices are stored by columns. */
#ifndef PS_BACKENDS_GPU_GEMM_ABI_H
#define PS_BACKENDS_GPU_GEMM_ABI_H

#include <stddef.h>
#include <stdint.h>

enum {
    PS_LT_FLOAT32 = 0,
    PS_LT_FLOAT16 = 2,
    PS_LT_COMPUTE_FLOAT32 = 2,
    PS_LT_ATTRIBUTE_OF_A = 0, /* whether it is transposed */
    PS_LT_TRANSPOSED = 112,
};

typedef struct {
    uint8_t data[16];
    size_t most_workspace_bytes;
} ps_lt_algorithm;

typedef struct {
    ps_lt_algorithm algorithm;
    size_t workspace_bytes;
    int status;
    float n_waves;
    int reserved[4];
} ps_lt_candidate;

typedef struct {
    int (*create)(void **handle);
    int (*destroy)(void *handle);
    int (*create_layout)(void **layout, int type, uint64_t n_rows, uint64_t n_columns,
                         int64_t pitch);
    int (*destroy_layout)(void *layout);
    int (*create_operation)(void **operation, int compute_type, int scale_type);
    int (*set_attribute)(void *operation, int attribute, const void *value, size_t size);
    int (*destroy_operation)(void *operation);
    int (*create_preference)(void **preference);
    int (*destroy_preference)(void *preference);
    int (*find)(void *handle, void *operation, void *a_layout, void *b_layout, void *c_layout,
                void *d_layout, void *preference, int most, ps_lt_candidate *found, int *n_found);
    /* d = alpha * a * b + beta * c */
    int (*multiply)(void *handle, void *operation, const void *alpha, const void *a, void *a_layout,
                    const void *b, void *b_layout, const void *beta, const void *c, void *c_layout,
                    void *d, void *d_layout, const ps_lt_algorithm *algorithm, void *workspace,
                    size_t workspace_bytes, void *stream);
} ps_lt_calls;

#endif
