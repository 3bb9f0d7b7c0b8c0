/* Which of the build's instruction sets runs. */
#include "backends/cpu/kernels.h"

const ps_cpu_kernels *const ps_cpu_sets[] = {
#ifdef __x86_64__
    &ps_cpu_amx,      &ps_cpu_avx512_vnni,
    &ps_cpu_avx512,   &ps_cpu_avx2,
#elif defined(__aarch64__)
    &ps_cpu_neon_i8mm, &ps_cpu_neon_dotprod, &ps_cpu_neon,
#endif
    &ps_cpu_portable, NULL};

ps_status ps_cpu_choose_set(ps_kernels cap, const ps_cpu_kernels **chosen, ps_error *error)
{
    const ps_cpu_kernels *const *set = ps_cpu_sets;
    while (*set && cap != PS_KERNELS_BEST && (*set)->level != cap)
        set++;
    if (!*set)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "--kernels %s, and this one is not",
                       cap == PS_KERNELS_AVX2   ? "avx2 is for an x86-64 processor"
                       : cap == PS_KERNELS_NEON ? "neon is for an Arm processor"
                                                : "dotprod is for an Arm processor");
    while (set[1] && !(*set)->is_supported())
        set++;
    *chosen = *set;
    return PS_OK;
}
