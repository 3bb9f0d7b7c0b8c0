/* The kernels for AVX2, with the FMA and F16C that come with it. */
#include "backends/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define RUN 4
#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "backends/cpu/simd/vector.h"

static bool has_avx2(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vfloat v_max(vfloat a, vfloat b)
{
    return _mm256_max_ps(a, b);
}

INLINE vword v_max_words(vword a, vword b)
{
    return (vword)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

INLINE vfloat v_load_f16(const void *halves)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(halves));
}

INLINE void v_store_f16(uint16_t *halves, vfloat values)
{
    _mm_storeu_si128((void *)halves, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat v_load_int8(const int8_t *codes)
{
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)codes)));
}

INLINE __m128i narrow_to_int16(__m256i values)
{
    return _mm_packs_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
}

INLINE void v_store_int8(void *to, vword values)
{
    const __m128i halves = narrow_to_int16((__m256i)values);
    _mm_storeu_si64(to, _mm_packs_epi16(halves, halves));
}

INLINE void v_store_int16(uint8_t *block, int first, vword values)
{
    const __m256i ordered = _mm256_shuffle_epi32((__m256i)values, _MM_SHUFFLE(3, 1, 2, 0));
    _mm_storeu_si128((void *)(block + 2 * first), narrow_to_int16(ordered));
}

/* Hides a sum's origin. Compilers otherwise reorder integer sums, and run out of registers. */
INLINE vword in_order(vword sums)
{
    __asm__("" : "+x"(sums));
    return sums;
}

INLINE vword v_dot4(vword partial, vword codes, vword inputs)
{
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
    return in_order((vword)((vhalves)partial + (vhalves)pairs));
}

INLINE vword v_dot4_total(vword partial)
{
    return (vword)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1));
}

INLINE vword v_dot2(vword sums, vword codes, vword inputs)
{
    return in_order(sums + (vword)_mm256_madd_epi16((__m256i)codes, (__m256i)inputs));
}

INLINE vword v_look_up(const uint8_t table[16], vword codes)
{
    const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (vword)_mm256_shuffle_epi8(entries, (__m256i)codes);
}

/* Swaps each lane with the one `distance` away: 4, 2 or 1. */
INLINE vfloat swap_lanes(int distance, vfloat values)
{
    if (distance == 4)
        return _mm256_permute2f128_ps(values, values, 1);
    return distance == 2 ? _mm256_permute_ps(values, _MM_SHUFFLE(1, 0, 3, 2))
                         : _mm256_permute_ps(values, _MM_SHUFFLE(2, 3, 0, 1));
}

INLINE float v_sum(vfloat values)
{
    UNROLL
    for (int distance = 4; distance; distance /= 2)
        values += swap_lanes(distance, values);
    return values[0];
}

INLINE float v_largest(vfloat values)
{
    UNROLL
    for (int distance = 4; distance; distance /= 2)
        values = v_max(values, swap_lanes(distance, values));
    return values[0];
}

INLINE uint32_t v_largest_word(vword words)
{
    UNROLL
    for (int distance = 4; distance; distance /= 2)
        words = v_max_words(words, (vword)swap_lanes(distance, (vfloat)words));
    return words[0];
}

#include "backends/cpu/simd/kernel_table.h"

const ps_cpu_kernels ps_cpu_avx2 = KERNEL_TABLE("AVX2", PS_KERNELS_AVX2, has_avx2);
#endif
