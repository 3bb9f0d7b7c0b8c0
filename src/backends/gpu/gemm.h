/* Products of prompt rows by hipBLASLt, which is loaded if it is there.
 *
 * A row's bits may depend neither on the number of rows nor on its place among them, and the
 * library promises neither. So each shape of matrix keeps one algorithm, calls have only two
 * numbers of rows, and the load tries every place in both. A matrix that passes goes through the
 * library for prompts of any length, with a copy or without. Any other keeps our kernel. */
#ifndef PS_BACKENDS_GPU_GEMM_H
#define PS_BACKENDS_GPU_GEMM_H

#include "backends/gpu/kernels.h"
#include "base/settings.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NULL stands for no library, in all calls but ps_gpu_gemm_multiply. */
typedef struct ps_gpu_gemm ps_gpu_gemm;

/* The device and the settings' log are borrowed. */
ps_gpu_gemm *ps_gpu_gemm_open(ps_gpu_device *device, const ps_settings *settings);
void ps_gpu_gemm_close(ps_gpu_gemm *gemm);
/* The scratch that the load allocates. */
size_t ps_gpu_gemm_bytes(const ps_gpu_gemm *gemm, const ps_plan *plan);
/* Chooses and checks the algorithms, and logs the outcome. `matrices` are the plan's weights,
 * loaded. A fault of the library's is none of the load's. */
ps_status ps_gpu_gemm_load(ps_gpu_gemm *gemm, const ps_plan *plan, const ps_gpu_matrix *matrices,
                           ps_error *error);
bool ps_gpu_gemm_takes(const ps_gpu_gemm *gemm, int32_t op_index);
/* As ps_gpu_product. `unpacked` is what ps_gpu_unpack_rows made of the matrix, or NULL. */
void ps_gpu_gemm_multiply(const ps_gpu_gemm *gemm, int32_t op_index,
                          const ps_gpu_product_args *args, unsigned stages, const void *unpacked);

/* The kernels. `rows` gets float16 [row_tiles * 16, column_tiles * 64], without the factors. */
void ps_gpu_unpack_rows(ps_gpu_device *device, const ps_gpu_matrix *matrix, void *rows);
/* From `sums`, [n_rows, row_tiles * 16], to the product's output from `first_row` on. */
void ps_gpu_finish_sums(ps_gpu_device *device, const ps_gpu_product_args *product,
                        const float *sums, int32_t first_row, int32_t n_rows);

/* Only the emulation has it: the gemm_library of the devices that are opened from now on. */
void ps_gpu_emulate_gemm(const char *library);

#ifdef __cplusplus
}
#endif

#endif
