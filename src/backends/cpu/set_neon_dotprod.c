/* The kernels for Arm with dot products: Cortex-A55 and A76, Graviton 2, Apple's M1 and later. */
#include "backends/cpu/kernels.h"

#ifdef __aarch64__
#include "backends/cpu/simd/neon_dots.h"

static bool has_dotprod(void)
{
    return ps_system_arm_features().has_dotprod;
}

INLINE int v_rows_at_once(ps_cpu_input_type type, int n_rows)
{
    (void)type, (void)n_rows;
    return 1;
}

INLINE void v_dot_rows(ps_cpu_input_type type, int n_rows, const strip_codes *codes,
                       const uint8_t *integers, vword *dots)
{
    (void)n_rows;
    dots[0] = dot_row(type, codes, integers);
}

#include "backends/cpu/simd/kernel_table.h"

const ps_cpu_kernels ps_cpu_neon_dotprod =
    KERNEL_TABLE("NEON dotprod", PS_KERNELS_DOTPROD, has_dotprod);
#endif
