/* The kernels for AVX-512 without VNNI: Skylake. */
#include "backends/cpu/kernels.h"

#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#include "backends/cpu/simd/avx512.h"

/* Hides a sum's origin. Compilers otherwise reorder integer sums, and run out of registers. */
INLINE vword in_order(vword sums)
{
    __asm__("" : "+v"(sums));
    return sums;
}

INLINE vword v_dot4(vword partial, vword codes, vword inputs)
{
    const __m512i pairs = _mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
    return in_order((vword)((vhalves)partial + (vhalves)pairs));
}

INLINE vword v_dot4_total(vword partial)
{
    return (vword)_mm512_madd_epi16((__m512i)partial, _mm512_set1_epi16(1));
}

INLINE vword v_dot2(vword sums, vword codes, vword inputs)
{
    return in_order(sums + (vword)_mm512_madd_epi16((__m512i)codes, (__m512i)inputs));
}

#include "backends/cpu/simd/kernel_table.h"

const ps_cpu_kernels ps_cpu_avx512 = KERNEL_TABLE("AVX-512", PS_KERNELS_BEST, has_avx512);
#endif
