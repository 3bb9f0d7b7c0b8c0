/* The kernels for AVX-512 with VNNI: Cascade Lake, Zen 4 and later. The set for AMX, from
 * Sapphire Rapids on, shares most of them. */
#include "backends/cpu/kernels.h"
#include "base/system.h"

#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,prfchw")))
#include "backends/cpu/simd/avx512.h"

static bool has_vnni(void)
{
    return has_avx512() && __builtin_cpu_supports("avx512vnni");
}

INLINE vword v_dot4(vword partial, vword codes, vword inputs)
{
    return (vword)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)codes, (__m512i)inputs);
}

INLINE vword v_dot4_total(vword partial)
{
    return partial;
}

INLINE vword v_dot2(vword sums, vword codes, vword inputs)
{
    return (vword)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
}

#include "backends/cpu/simd/amx.h"
#include "backends/cpu/simd/kernel_table.h"

static bool has_amx(void)
{
    return has_vnni() && ps_system_allow_amx();
}

const ps_cpu_kernels ps_cpu_avx512_vnni = KERNEL_TABLE("AVX-512 VNNI", PS_KERNELS_BEST, has_vnni);
const ps_cpu_kernels ps_cpu_amx = KERNEL_TABLE_WITH(amx_, true, "AMX", PS_KERNELS_BEST, has_amx);
#endif
