/* Float16 copies of quantised matrices, which spare long prompts the unpacking.
 *
 * A copy holds the very fragments that the product would unpack, so using it changes no bit. Layers
 * come round in a cycle, in which replacing the least recently used would never hit. So the first
 * matrices that fit are copied at load, and stay.
 *
 * Where gemm.h takes a product, its copy has the rows that the library reads. */
#ifndef PS_BACKENDS_GPU_COPIES_H
#define PS_BACKENDS_GPU_COPIES_H

#include "backends/gpu/gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    ps_gpu_gemm *gemm; /* owned; it is set before the copies are created */
    char *block;
    ps_gpu_matrix *matrices; /* [n_ops]; without codes where the op has no copy */
    int64_t n_hits, n_misses;
} ps_gpu_copies;

size_t ps_gpu_copies_bytes(const ps_gpu_device *device, const ps_plan *plan,
                           const ps_limits *limits);
/* `matrices` are the plan's weights, loaded. Release the copies whatever the result. */
ps_status ps_gpu_copies_create(ps_gpu_device *device, const ps_plan *plan,
                               const ps_gpu_matrix *matrices, const ps_limits *limits,
                               ps_gpu_copies *copies, ps_error *error);
void ps_gpu_copies_release(ps_gpu_copies *copies);
/* As ps_gpu_product, for the prompt rows of op `index`. */
void ps_gpu_copies_multiply(ps_gpu_device *device, ps_gpu_copies *copies, int32_t index,
                            const ps_gpu_product_args *args, unsigned stages);

/* Whether kernels/product_prompt.cu takes it. That is faster with the codes than with a copy. */
bool ps_gpu_has_prompt_product(const ps_gpu_device *device, const ps_gpu_matrix *matrix);

/* The kernel. `codes` gets the matrix's float16 tiles. */
void ps_gpu_dequantise(ps_gpu_device *device, const ps_gpu_matrix *matrix, char *codes);

#ifdef __cplusplus
}
#endif

#endif
