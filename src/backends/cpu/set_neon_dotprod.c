/* The kernels for Arm with dot products: Cortex-A55 and A76, Graviton 2, Apple's M1 and later. */
#include "backends/cpu/kernels.h"

#ifdef __aarch64__
#include "backends/cpu/simd/neon_dots.h"

static bool has_dotprod(void)
{
    return ps_system_arm_features().has_dotprod;
}

#include "backends/cpu/simd/kernel_table.h"

const ps_cpu_kernels ps_cpu_neon_dotprod =
    KERNEL_TABLE("NEON dotprod", PS_KERNELS_DOTPROD, has_dotprod);
#endif
