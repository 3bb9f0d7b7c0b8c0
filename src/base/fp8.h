/* FP8 of the E4M3 kind: an exponent bias of 7, no infinities, and NaN at 0x7f and 0xff. GPU kernels
 * use these too. */
#ifndef PS_BASE_FP8_H
#define PS_BASE_FP8_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define PS_FP8_FN __host__ __device__ static inline
#else
#define PS_FP8_FN static inline
#endif

#define PS_FP8_MAX 448.f

typedef union {
    float value;
    uint32_t bits;
} ps_fp8_word;

/* NaN's two codes give 480 and -480. */
PS_FP8_FN float ps_fp8_to_float(uint8_t code)
{
    ps_fp8_word normal;
    normal.bits = ((uint32_t)(code & 0x7f) << 20) + ((127 - 7) << 23);
    const float size = code & 0x78 ? normal.value : (float)(code & 7) * 0x1p-9f;
    return code & 0x80 ? -size : size;
}

/* The nearest code, with ties to even. NaN and values that are too large give the largest. */
PS_FP8_FN uint8_t ps_float_to_fp8(float value)
{
    ps_fp8_word word;
    word.value = value;
    const uint32_t sign = word.bits >> 24 & 0x80;
    word.value = fminf(fabsf(value), PS_FP8_MAX);
    if (word.value < 0x1p-6f)
        return (uint8_t)(sign | (uint32_t)rintf(word.value * 0x1p9f));
    const uint32_t rounded = word.bits + 0x7ffff + (word.bits >> 20 & 1);
    return (uint8_t)(sign | ((rounded >> 20) - ((127 - 7) << 3)));
}

/* What an indexer divides a key or a query by, when its largest magnitude is `largest`. */
PS_FP8_FN float ps_fp8_scale(float largest, bool is_power_of_two)
{
    ps_fp8_word scale;
    scale.value = fminf(fmaxf(largest, 1e-4f), 1e30f) / PS_FP8_MAX;
    if (is_power_of_two)
        scale.bits = (scale.bits + 0x7fffff) & 0xff800000;
    return scale.value;
}

#endif
