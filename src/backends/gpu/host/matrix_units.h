/* The matrix instructions, as functions of a whole wave's registers: D = A . B + C, with float16
 * operands, of which a register holds two, and float32 sums. Subnormals are kept. The order of
 * additions within one instruction is not documented, and here it is that of k.
 *
 * AMD's layouts are those of its Matrix Instruction Calculator (--detail-instruction), and of the
 * matrix chapters of the RDNA3, CDNA3 and CDNA4 instruction set guides. NVIDIA's is that of the PTX
 * guide's "Matrix Fragments for mma.m16n8k16". */
#ifndef PS_BACKENDS_GPU_HOST_MATRIX_UNITS_H
#define PS_BACKENDS_GPU_HOST_MATRIX_UNITS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One lane's. An instruction uses the first few of each, and D replaces C. */
typedef struct {
    uint32_t a[8], b[8];
    float c[8];
} ps_matrix_registers;

/* mma.m16n8k16, in the layout that portable.cuh describes. */
void ps_emulate_mma(ps_matrix_registers lanes[32]);

/* V_WMMA_F32_16X16X16_F16 in a wave of 32. Lane l has all of A's row l % 16 and of B's column
 * l % 16, and in register r it has C[2 * r + l / 16][l % 16]. Where the two halves of the wave
 * differ in A or B the result is undefined, and here it is NaN. */
void ps_emulate_wmma(ps_matrix_registers lanes[32]);

/* V_MFMA_F32_16X16X16_F16 and CDNA4's V_MFMA_F32_16X16X32_F16, for a `depth` of 16 and 32. Lane l
 * has quarter l / 16 of A's row l % 16 and of B's column l % 16, and in register r it has
 * C[l / 16 * 4 + r][l % 16]. They ignore the execution mask, so all 64 lanes must take part. */
void ps_emulate_mfma(ps_matrix_registers lanes[64], int depth);

#ifdef __cplusplus
}
#endif

#endif
