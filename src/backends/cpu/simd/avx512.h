/* What AVX-512 with and without VNNI have in common: all but the integer products. */
#ifndef PS_BACKENDS_CPU_SIMD_AVX512_H
#define PS_BACKENDS_CPU_SIMD_AVX512_H

#include <immintrin.h>

#define LANES 16
#define RUN 8
#include "backends/cpu/simd/vector.h"

static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vfloat v_max(vfloat a, vfloat b)
{
    return _mm512_max_ps(a, b);
}

INLINE vword v_max_words(vword a, vword b)
{
    return (vword)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

INLINE vfloat v_load_f16(const void *halves)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(halves));
}

INLINE void v_store_f16(uint16_t *halves, vfloat values)
{
    _mm256_storeu_si256((void *)halves, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat v_load_int8(const int8_t *codes)
{
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)codes)));
}

INLINE void v_store_int8(void *to, vword values)
{
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)values));
}

INLINE void v_store_int16(uint8_t *block, int first, vword values)
{
    const __m512i ordered = _mm512_shuffle_epi32((__m512i)values, _MM_PERM_DBCA);
    _mm256_storeu_si256((void *)(block + 2 * first), _mm512_cvtepi32_epi16(ordered));
}

INLINE vword v_look_up(const uint8_t table[16], vword codes)
{
    const __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (vword)_mm512_shuffle_epi8(entries, (__m512i)codes);
}

INLINE float v_sum(vfloat values)
{
    return _mm512_reduce_add_ps(values);
}

INLINE float v_largest(vfloat values)
{
    return _mm512_reduce_max_ps(values);
}

INLINE uint32_t v_largest_word(vword words)
{
    return _mm512_reduce_max_epu32((__m512i)words);
}

#endif
